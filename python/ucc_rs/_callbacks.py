"""Gives each callback of a collective's future its place in the group's order.

The place is where the program attaches the callback, and torch tells a backend nothing of that. Nor
can the futures be of a subclass, since only those that torch makes pass an error on to DDP. So
torch's own methods are wrapped, and do as before for every other future.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch.futures import Future

from . import _completion
from ._order import Order, Reservation, inside_callback, this_thread

_Attach = Callable[[Any, Callable[[Any], Any]], Any]
"""torch's ``then`` or ``add_done_callback``."""

_callbacks_of: "weakref.WeakKeyDictionary[Any, Callbacks]" = weakref.WeakKeyDictionary()
_last_given = threading.local()


class Callbacks:
    """The callbacks of one future, and of the futures that ``then`` derives from it."""

    def __init__(self, order: Order) -> None:
        self.order = order
        self._lock = threading.Lock()
        self._running = threading.RLock()
        # Each callback's future, its place, and the future that torch runs it from.
        self._pending: list[tuple[Any, Reservation, Future[None]]] = []

    def adopt(self, future: Any) -> None:
        _callbacks_of[future] = _last_given.callbacks = self

    def add(self, attach: _Attach, future: Any, callback: Callable[[Any], Any]) -> Any:
        reservations = self.order.reserve()

        def run(_trigger: object) -> Any:
            with inside_callback(reservations):
                return callback(future)

        trigger: Future[None] = Future()
        if (derived := attach(trigger, run)) is not None:
            _callbacks_of[derived] = self
        with self._lock:
            if not future.done():
                self._pending.append((future, reservations[self.order], trigger))
                return derived
        trigger.set_result(None)
        return derived

    def run(self) -> bool:
        """Run those that are due, or wait for the thread that does, and say whether that is done.

        They run in the group's order, since one may wait for its turn. For the same reason a
        callback leaves this to the completion threads.
        """
        if this_thread.reservations:
            return False
        with self._running:
            while (trigger := self._take_next()) is not None:
                trigger.set_result(None)
        return True

    def _take_next(self) -> Future[None] | None:
        with self._lock:
            if not (due := [entry for entry in self._pending if entry[0].done()]):
                return None
            first = min(due, key=lambda entry: self.order.position(entry[1]))
            self._pending.remove(first)
            return first[2]


@functools.cache
def wrap_futures() -> None:
    """Hear of the callbacks that are attached from now on."""
    add_done_callback = torch._C.Future.add_done_callback
    collect_all = torch._C._collect_all

    def ordered(attach: _Attach) -> _Attach:
        @functools.wraps(attach)
        def attach_in_order(future: Any, callback: Callable[[Any], Any]) -> Any:
            if (callbacks := _callbacks_of.get(future)) is None:
                return attach(future, callback)
            return callbacks.add(attach, future, callback)

        return attach_in_order

    @functools.wraps(collect_all)
    def collect_in_order(futures: Iterable[Any]) -> Any:
        collected = collect_all(futures := list(futures))
        parts = [_callbacks_of.get(future) for future in futures]
        orders = {part.order if part else None for part in parts}
        if len(orders) == 1 and (order := orders.pop()) is not None:
            (callbacks := Callbacks(order)).adopt(collected)
            add_done_callback(collected, lambda _: _completion.soon(callbacks.run))
        return collected

    for name in ("then", "add_done_callback"):
        setattr(torch._C.Future, name, ordered(getattr(torch._C.Future, name)))
    torch._C._collect_all = collect_in_order


@functools.cache
def wrap_work() -> None:
    """Behind a ``Backend``, torch gives the program new handles of the work and its future."""
    torchs_get_future = dist.Work.get_future

    # With this name and ``self``, pybind11 does not take it for a subclass's override.
    @functools.wraps(torchs_get_future)
    def get_future(self: dist.Work) -> Any:
        _last_given.callbacks = None
        future = torchs_get_future(self)
        if _last_given.callbacks is not None:
            _last_given.callbacks.adopt(future)
        return future

    dist.Work.get_future = get_future  # type: ignore[method-assign]
