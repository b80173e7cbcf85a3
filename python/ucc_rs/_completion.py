"""The threads that run Python code when a request ends. They move no data, and start on demand."""

import threading
from collections.abc import Callable, Iterable

from . import _native

_lock = threading.Lock()
_threads: list[threading.Thread] = []
_idle_threads = 0


def after_each(requests: Iterable[_native.Request], action: Callable[[], object]) -> None:
    """Call ``action`` on another thread each time that one of ``requests`` ends."""
    _count_idle(0)
    for request in requests:
        request.watch(action)


def stop(seconds: float) -> None:
    """End the threads, so that none wakes in an interpreter that is half gone."""
    with _lock:
        threads = list(_threads)
    for _ in threads:
        _native.announce(None)
    for thread in threads:
        thread.join(seconds)


def _count_idle(change: int) -> None:
    """Keep one thread free: a future's callback may wait for another future, as PowerSGD's does."""
    global _idle_threads
    with _lock:
        _idle_threads += change
        if _idle_threads == 0:
            thread = threading.Thread(target=_serve, name="ucc-completion", daemon=True)
            thread.start()
            _threads.append(thread)
            _idle_threads += 1


def _serve() -> None:
    while (action := _native.next_announced()) is not None:
        _count_idle(-1)
        action()
        del action  # It holds tensors, and the next one may be long in coming.
        _count_idle(+1)
