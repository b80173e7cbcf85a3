"""The threads that run Python code when a request ends. They move no data, and start on demand."""

import logging
import os
import threading
from collections.abc import Callable, Iterable
from typing import Protocol

from . import _NAME, _native

_Action = Callable[[], object]

_FEW_THREADS = 8
_PATIENCE_SECONDS = 0.02


class Awaitable(Protocol):
    """A request of the native module, or what stands for a call on a stream."""

    def wait(self, seconds: float) -> tuple[bool, Exception | None]: ...

    def watch(self, news: Callable[[], object]) -> None: ...


class _Pool:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._threads: list[threading.Thread] = []
        self._busy_threads = 0
        self._is_stopping = False

    def start(self) -> None:
        if not self._threads:
            self.keep_one_free()

    def keep_one_free(self) -> None:
        """A future's callback may wait for another future, as PowerSGD's does."""
        with self._lock:
            if self._busy_threads >= len(self._threads) and not self._is_stopping:
                thread = threading.Thread(target=self._serve, name="ucc-completion", daemon=True)
                thread.start()
                self._threads.append(thread)

    def stop(self) -> None:
        with self._lock:
            self._changed.wait_for(lambda: self._busy_threads == 0)
            self._is_stopping = True
        while alive := [thread for thread in self._threads if thread.is_alive()]:
            for _ in alive:
                _native.announce(lambda: None)
            alive[0].join(0.1)

    def _serve(self) -> None:
        # No variable holds the action, and with it tensors, while the next one is awaited.
        while self._run(_native.next_announced()):
            pass

    def _run(self, action: _Action) -> bool:
        with self._lock:
            if self._is_stopping:
                return False
            self._busy_threads += 1
            # While the busy ones keep ending, one more would only wait with them.
            is_last_of_many = self._busy_threads >= max(len(self._threads), _FEW_THREADS)
            is_relieved = is_last_of_many and self._changed.wait(_PATIENCE_SECONDS)
        try:
            if not is_relieved:
                self.keep_one_free()
            action()
        except Exception:
            logging.getLogger(_NAME).exception("cannot finish a call")
        finally:
            with self._lock:
                self._busy_threads -= 1
                self._changed.notify_all()
        return True


_pool = _Pool()


def after_each(requests: Iterable[Awaitable], action: _Action) -> None:
    """Call ``action`` on another thread each time that one of ``requests`` ends."""
    _pool.start()
    for request in requests:
        request.watch(action)


def soon(action: _Action) -> None:
    """Call ``action`` on another thread."""
    _pool.start()
    _native.announce(action)


def stop() -> None:
    """Let callbacks finish and end the threads: none may run in a half-gone interpreter."""
    _pool.stop()
    _forget_threads()


def _forget_threads() -> None:
    global _pool
    _pool = _Pool()


os.register_at_fork(after_in_child=_forget_threads)
