"""The handles of calls that have been started."""

import math
import threading
import time
from collections.abc import Callable, Sequence
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from . import _NAME, _completion, _fp16_hook, _inflight
from ._callbacks import this_thread, torchs_then
from ._completion import Awaitable
from ._errors import CommunicationError
from ._native import Request
from ._parameters import Timeout, seconds

Finisher = Callable[[], object]

_SUCCESS, _TIMEOUT, _COMM_ERROR = range(3)
"""The values of torch's ``WorkResult``."""

ANY = -1
"""The source of a receive from any rank, until it has ended."""


class _Probe(threading.local):
    found: list["Work"] | None = None
    """While it is a list, ``get_future`` only adds its work to it."""


probe = _Probe()


class Work(dist.Work):
    """Requests that count as one call. Whichever thread first sees them ended finishes it."""

    place = 0
    """How many collectives the program had made with this one. 0 for that of a callback."""
    _error: Exception | None = None
    _promise: Future[list[Tensor]] | None = None
    _future: Future[list[Tensor]] | None = None
    _registry: dict["Work", bool] | None = None
    # The outcome is known first. The work has ended when the future's callbacks have run too.
    _has_outcome = False
    _has_ended = False
    _is_watched = False
    _at_end: Sequence[Finisher] = ()
    _resolving: "threading.RLock"

    def __init__(
        self,
        requests: Sequence[Awaitable],
        results: list[Tensor],
        finishers: Sequence[Finisher] = (),
        source: int | None = None,
    ) -> None:
        super().__init__()
        self._requests = requests
        self._results = results
        self._finishers = finishers
        self._source = source
        self._lock = threading.RLock()

    @staticmethod
    def joining(works: Sequence["Work"]) -> "Work":
        """The work that ends when all of ``works`` have."""
        if len(works) == 1:
            return works[0]
        if works and (joined := works[0].joined(works)) is not None:
            return joined
        requests = [request for work in works for request in work._requests]
        results = [tensor for work in works for tensor in work._results]
        return Work(requests, results, finishers=[work.wait for work in works])

    def joined(self, _works: Sequence["Work"], /) -> "Work | None":
        """A subclass's own way to join."""
        return None

    def wait(self, timeout: Timeout | None = None) -> bool:
        if not self._has_ended and not self.advance(seconds(timeout) if timeout else math.inf):
            message = f"{_NAME}: the wait timed out after {timeout}, and the call goes on"
            raise CommunicationError(message, "TimedOut")
        if _inflight.registered:
            _inflight.unregister(self)
        if self._error is not None:
            raise self._error
        return True

    def synchronize(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        return self.advance(0)

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Exception | None:
        self.advance(0)
        return self._error

    def result(self) -> list[Tensor]:
        self.wait()
        return self._results

    def source_rank(self) -> int:
        if self._source is None:
            raise RuntimeError(f"{_NAME}: only a receive has a source rank")
        if self._source == ANY and not self.is_completed():
            raise RuntimeError(f"{_NAME}: a receive from any rank has no source before its end")
        if self._source == ANY:
            self.wait()  # It has failed.
        return self._source

    _source_rank = source_rank

    def block_current_stream(self) -> None:
        self.wait()

    def get_future(self) -> Future[list[Tensor]]:
        if probe.found is not None:
            probe.found.append(self)
            return Future()
        if _fp16_hook.may_be_asking(self._results):
            # It insists on a list of torch's own type, which Python can put only in a future that
            # is complete.
            self.wait()
            return torch._C.fork(lambda: self._results)  # type: ignore[return-value]
        return self._results_future()

    def get_future_result(self) -> Future[int]:
        def outcome(_future: object) -> int:
            if self._error is None:
                return _SUCCESS
            return _TIMEOUT if getattr(self._error, "kind", None) == "TimedOut" else _COMM_ERROR

        return torchs_then(self._results_future(), outcome)  # type: ignore[no-any-return]

    def _results_future(self) -> Future[list[Tensor]]:
        self.advance(0)
        with self._lock:
            if self._future is None:
                self._resolving = threading.RLock()
                promise = self._new_future()
                # DDP crashes on a future whose exception was set from Python. A future whose
                # callback raised gives it a proper error.
                self._future = torchs_then(promise, lambda promise: promise.value())
                if self._has_outcome:
                    self._resolve(promise)
                else:
                    self._promise = promise
                    self.finish_unattended()
            return self._future

    def advance(self, seconds: float) -> bool:
        """Drive progress for at most ``seconds``, and say whether the work has ended."""
        deadline = time.monotonic() + seconds
        error = None
        for request in self._requests:
            has_ended, its_error = request.wait(deadline - time.monotonic())
            if not has_ended:
                return False
            error = error or its_error
        self._finish(error)
        if (promise := self._promise) is not None:
            # One callback must not wait for another, whose collectives may come after its own.
            if this_thread.callback is not None:
                return True
            with self._resolving:
                if not promise.done():
                    self._resolve(promise)
        self._has_ended = True
        return True

    def is_idle(self) -> bool:
        """Whether its requests have ended. Unlike ``advance``, this runs no callback."""
        return all(request.wait(0)[0] for request in self._requests)

    def enter(self, registry: dict["Work", bool], is_collective: bool) -> None:
        """Stay in ``registry`` until the end, so that barriers and closing can wait for it."""
        self._registry = registry
        registry[self] = is_collective
        _inflight.register(self, self._results)

    def is_host_receive(self) -> bool:
        return self._source is not None and self._results[0].is_cpu

    def abandon(self, reason: str) -> None:
        """End it with an error. Its requests go on alone, and keep their tensors."""
        self._finish(CommunicationError(f"{_NAME}: {reason}", "Aborted"))
        self.advance(0)

    def finish_unattended(self) -> None:
        """Finish as soon as the requests end, even if nobody asks."""
        if not self._is_watched:
            self._is_watched = True
            _completion.after_each(self._requests, self.is_completed)

    def at_end(self, action: Finisher) -> None:
        """Call ``action`` once the outcome is known, and before any wait returns."""
        with self._lock:
            if self._has_outcome or not self._requests:
                action()
            else:
                self._at_end = [*self._at_end, action]
                self.finish_unattended()

    def tidy(self) -> None:
        """Let go of the tensors if the call is over, and no other thread is going to."""
        if not self._is_watched:
            self.advance(0)

    def _finish(self, error: Exception | None) -> None:
        with self._lock:
            if self._has_outcome:
                return
            try:
                for finisher in self._finishers if error is None else ():
                    finisher()
            except Exception as raised:
                error = raised
            for action in self._at_end:
                action()
            if self._source == ANY and error is None:
                self._source = cast(Request, self._requests[0]).source()
            self._error = error
            self._has_outcome = True
            self._requests, self._finishers, self._at_end = (), (), ()
            if self._registry is not None:
                self._registry.pop(self, None)

    def _new_future(self) -> Future[list[Tensor]]:
        return Future(devices=list({tensor.device for tensor in self._results if tensor.is_cuda}))

    def _resolve(self, promise: Future[list[Tensor]]) -> None:
        if self._error is None:
            promise.set_result(self._results)
        else:
            promise.set_exception(self._error)  # type: ignore[arg-type]


DONE = Work((), [])
"""What a blocking call returns. torch only waits on it."""
DONE.wait()
