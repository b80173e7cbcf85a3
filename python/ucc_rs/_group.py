"""The life of a group: meeting through torch's store, calls in flight, and closing."""

import functools
import itertools
import os
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta

from torch._C._distributed_c10d import Store

from . import _NAME, _callbacks, _completion, _native
from ._errors import to_exception
from ._order import Order, this_thread
from ._work import Work

GRACE_SECONDS = 5.0
"""How long a closing group waits for calls that are still running."""
_FIRST_SWEEP = 8

_lock = threading.Lock()
_context: Callable[[], _native.Context | None] = lambda: None  # noqa: E731
_open_groups: dict["Group", None] = {}


class Group:
    """One rank's part in a process group."""

    def __init__(
        self,
        store: Store,
        rank: int,
        size: int,
        timeout: timedelta,
        global_ranks: Sequence[int],
    ) -> None:
        self.rank = rank
        self.size = size
        self.timeout = timeout.total_seconds()
        self.batch: list[Work] | None = None
        """The calls so far, inside torch's coalescing manager."""
        self._process = os.getpid()
        self._pending: dict[Work, bool] = {}
        self._next_sweep = _FIRST_SWEEP
        self._context: _native.Context | None = _shared_context()
        make_exception = functools.partial(to_exception, global_ranks)
        allgather = _store_allgather(store, rank, size, timeout, make_exception)
        team = self._context.team(rank, size, allgather, make_exception)
        # The rank that serves the store may exit once all the others have read it.
        team.collective(_native.Operation("barrier"), None, None, 0, self.timeout, True)
        self.team: _native.Team | None = team
        self.order = Order(self.abort)
        _callbacks.wrap_futures()
        _open_groups[self] = None

    def track(self, work: Work, is_collective: bool) -> None:
        """Keep ``work`` until it ends."""
        if len(self._pending) >= self._next_sweep:
            for earlier in list(self._pending):
                earlier.tidy()
            self._next_sweep = max(_FIRST_SWEEP, 2 * len(self._pending))
        work.enter(self._pending, is_collective)
        if self.batch is not None:
            self.batch.append(work)

    def running_collectives(self) -> list[Work]:
        """Those that come before this thread's next."""
        works = [work for work, is_collective in self._pending.copy().items() if is_collective]
        if not this_thread.reservations:
            return works
        self.order.wait_for_turn(self.timeout)
        return [work for work in works if not work.is_deferred()]

    def abort(self, reason: str) -> None:
        """Fail the group on every rank."""
        if self.team is not None:
            self.team.abort(reason)
        self.order.release()

    def close(self) -> None:
        """Let running calls end, or else stop them. Afterwards nothing touches their tensors."""
        if self._process != os.getpid():
            return
        deadline = time.monotonic() + GRACE_SECONDS
        for work in list(self._pending):
            if not work.advance(deadline - time.monotonic()):
                self.abort("it closed the process group while a call was still running")
                work.advance(float("inf"))
        self.team = self._context = None
        _open_groups.pop(self, None)


def _shared_context() -> _native.Context:
    """The context of the open groups, or a new one with the environment's present settings."""
    global _context
    with _lock:
        context = _context() or _native.Context(functools.partial(to_exception, ()))
        _context = weakref.ref(context)
        return context


def _store_allgather(
    store: Store,
    rank: int,
    size: int,
    timeout: timedelta,
    make_exception: Callable[[str, str, int], Exception],
) -> Callable[[bytes], bytes]:
    # A store can outlive its groups, and torch gives the old names to new ones.
    generation = store.add(f"{_NAME}/generation/{rank}", 1)
    rounds = itertools.count()

    def allgather(mine: bytes) -> bytes:
        prefix = f"{_NAME}/{generation}/{next(rounds)}"
        keys = [f"{prefix}/rank {peer}" for peer in range(size)]
        store.set(keys[rank], mine)  # type: ignore[arg-type]
        try:
            store.wait(keys, timeout)
        except RuntimeError as error:
            late = [peer for peer, key in enumerate(keys) if not store.check([key])]
            if not late:
                raise
            message = f"rank {late[0]} did not join the group within {timeout}"
            raise make_exception("TimedOut", message, late[0]) from error
        return b"".join(store.multi_get(keys))

    return allgather


def close_all() -> None:
    """Get ready for the interpreter's exit."""
    for group in reversed(list(_open_groups)):
        group.close()
    _completion.stop()
