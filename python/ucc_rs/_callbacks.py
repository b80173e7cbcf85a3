"""Tells where each callback of a future was attached, and which one a thread is running.

torch tells a backend neither. Nor can the futures be of a subclass, since a program makes its own.
So torch's methods are wrapped. Callbacks still run when and where torch runs them.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any, Protocol

import torch

Key = tuple[float, ...]
"""Sorts a group's callbacks in the order of attaching."""


class Listener(Protocol):
    """A group's order."""

    def add(self, line: int, parent: Key | None) -> Key: ...
    def remove(self, key: Key) -> None: ...


listeners: list[Listener] = []
torchs_then: Callable[[Any, Callable[[Any], Any]], Any] = torch._C.Future.then


class Callback:
    """A function from when it is attached until it returns, or its future is dropped."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function = function
        line = getattr(getattr(function, "__code__", None), "co_firstlineno", 0)
        parents = {} if (parent := this_thread.callback) is None else parent.keys
        self.keys: dict[Listener, Key] = {
            order: order.add(line, parents.get(order)) for order in listeners.copy()
        }

    def __call__(self, future: Any) -> Any:
        outer, this_thread.callback = this_thread.callback, self
        try:
            return self._function(future)
        finally:
            this_thread.callback = outer
            self._end()

    def _end(self) -> None:
        while self.keys:
            order, key = self.keys.popitem()
            order.remove(key)

    __del__ = _end


class _Thread(threading.local):
    callback: Callback | None = None


this_thread = _Thread()


@functools.cache
def wrap_futures() -> None:
    """Hear of the callbacks that are attached from now on."""

    def noting(attach: Callable[[Any, Callback], Any]) -> Callable[..., Any]:
        @functools.wraps(attach)
        def attach_noted(future: Any, function: Callable[[Any], Any]) -> Any:
            return attach(future, Callback(function))

        return attach_noted

    for name in ("then", "add_done_callback"):
        setattr(torch._C.Future, name, noting(getattr(torch._C.Future, name)))
