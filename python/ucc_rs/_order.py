"""Keeps a group's collectives in one order on all ranks, though futures' callbacks post some.

A callback runs when its future ends, so on each rank at another point among the program's calls.
Its collectives are therefore ordered as if it ran where it was attached, which is what happens on
NCCL. The callback reserves that place, and later collectives are deferred until it has returned.
"""

import contextlib
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator

from . import _NAME, _native
from ._errors import CommunicationError


class Reservation:
    """The place of a callback that has not returned. Its collectives go just before it."""


Reservations = dict["Order", Reservation]


class _Thread(threading.local):
    def __init__(self) -> None:
        self.reservations: Reservations = {}
        """Those of the callback that the thread is running."""


this_thread = _Thread()


class Order:
    """What must happen before a group's next collective starts."""

    def __init__(self, abort: Callable[[str], None]) -> None:
        self.queue: deque[Reservation | Deferred] = deque()
        self._abort = abort
        self._changed = threading.Condition()
        self._is_released = False

    def post(self, call: _native.Call, timeout: float) -> "_native.Request | Deferred":
        """Start ``call`` when its turn comes, without waiting for that."""
        place = self._place(timeout)
        with self._changed:
            if self._has_turn(place):
                return call.post()
            self._insert(deferred := Deferred(self, call, timeout), place)
            return deferred

    def wait_for_turn(self, timeout: float) -> None:
        """Wait until this thread may start a collective."""
        place = self._place(timeout)
        with self._changed:
            limit = min(timeout, threading.TIMEOUT_MAX)
            if not self._changed.wait_for(lambda: self._has_turn(place), limit):
                raise self.time_out(timeout)

    def reserve(self) -> Reservations:
        """A new callback's places: here, and wherever the callback that attaches it has one."""
        places = {**this_thread.reservations, self: self._place(math.inf)}
        return {order: order._insert_reservation(place) for order, place in places.items()}

    def position(self, reservation: Reservation) -> int:
        with self._changed:
            return self.queue.index(reservation)

    def time_out(self, timeout: float) -> Exception:
        """Fail the group, since its order can no longer be kept."""
        reason = f"a collective waited for {timeout:g} s for the callback of an earlier future"
        self._abort(reason)
        return CommunicationError(f"{_NAME}: {reason}", "TimedOut")

    def release(self) -> None:
        """Hold nothing back any more. The group has failed, so each call ends with that error."""
        with self._changed:
            self._is_released = True
            for deferred in [entry for entry in self.queue if isinstance(entry, Deferred)]:
                deferred.start()
                self.queue.remove(deferred)
            self._changed.notify_all()

    def _place(self, timeout: float) -> Reservation | None:
        """What this thread's next entry goes before. ``None`` is the end of the queue."""
        reservations = this_thread.reservations
        if self not in reservations:
            # The callbacks of another group come here in that group's order.
            for order in reservations:
                order.wait_for_turn(timeout)
        return reservations.get(self)

    def _has_turn(self, place: Reservation | None) -> bool:
        return self._is_released or (self.queue[0] if self.queue else None) is place

    def _insert(self, entry: "Reservation | Deferred", place: Reservation | None) -> None:
        self.queue.insert(len(self.queue) if place is None else self.queue.index(place), entry)

    def _insert_reservation(self, place: Reservation | None) -> Reservation:
        with self._changed:
            self._insert(reservation := Reservation(), place)
            return reservation

    def _give_up(self, reservation: Reservation) -> None:
        with self._changed:
            # The queue is read without the lock, so it is empty only once all have been started.
            self.queue.remove(reservation)
            while self.queue and isinstance(first := self.queue[0], Deferred):
                first.start()
                self.queue.popleft()
            self._changed.notify_all()


@contextlib.contextmanager
def inside_callback(reservations: Reservations) -> Iterator[None]:
    """Give this thread's collectives the reserved places, and then let the later ones start."""
    outer, this_thread.reservations = this_thread.reservations, reservations
    try:
        yield
    finally:
        this_thread.reservations = outer
        for order, reservation in reservations.items():
            order._give_up(reservation)


class Deferred:
    """Stands in for the request of a call whose turn has not come."""

    def __init__(self, order: Order, call: _native.Call, timeout: float) -> None:
        self._order = order
        self._call: _native.Call | None = call
        self._timeout = timeout
        self._deadline = time.monotonic() + timeout
        self._request: _native.Request | None = None
        self._error: Exception | None = None
        self._watchers: list[Callable[[], object]] = []

    @property
    def has_started(self) -> bool:
        return self._call is None

    def start(self) -> None:
        """The caller holds the order's lock."""
        assert self._call is not None
        try:
            self._request = self._call.post()
        except Exception as error:
            self._error = error
        self._call = None
        while self._watchers:
            self.watch(self._watchers.pop())

    def wait(self, seconds: float) -> tuple[bool, Exception | None]:
        """As the request's."""
        end = time.monotonic() + seconds
        with self._order._changed:
            limit = min(min(end, self._deadline) - time.monotonic(), threading.TIMEOUT_MAX)
            if not self._order._changed.wait_for(lambda: self.has_started, limit):
                if time.monotonic() < self._deadline:
                    return False, None
                self._error = self._order.time_out(self._timeout)
        if self._request is None:
            return True, self._error
        return self._request.wait(end - time.monotonic())

    def watch(self, news: Callable[[], object]) -> None:
        """As the request's."""
        with self._order._changed:
            if not self.has_started:
                self._watchers.append(news)
            elif self._request is None:
                _native.announce(news)
            else:
                self._request.watch(news)


Request = _native.Request | Deferred
