"""The handles of calls that have been started."""

import math
import threading
import time
from collections.abc import Callable, Sequence
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from . import _NAME, _completion
from ._callbacks import Callbacks
from ._errors import CommunicationError
from ._order import Deferred, Order, Request

Finisher = Callable[[], object]


class Work(dist.Work):
    """Requests that count as one call. Whichever thread first sees them ended finishes it."""

    _error: Exception | None = None
    _promise: Future[list[Tensor]] | None = None
    _future: Future[list[Tensor]] | None = None
    _callbacks: Callbacks | None = None
    _registry: dict["Work", bool] | None = None
    # The outcome is known first. The work has ended when the future's callbacks have run too.
    _has_outcome = False
    _has_ended = False
    _is_watched = False

    def __init__(
        self,
        requests: Sequence[Request],
        results: list[Tensor],
        finishers: Sequence[Finisher] = (),
        source: int | None = None,
        order: Order | None = None,
    ) -> None:
        """A collective has the ``order`` of its group."""
        super().__init__()
        self._order = order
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
        requests = [request for work in works for request in work._requests]
        results = [tensor for work in works for tensor in work._results]
        streams = {work.stream if isinstance(work, StreamWork) else None for work in works}
        if len(streams) == 1 and (stream := streams.pop()) is not None:
            return StreamWork(requests, results, stream)
        orders = {work._order for work in works if work is not DONE}
        order = orders.pop() if len(orders) == 1 else None
        return Work(requests, results, [work.wait for work in works], order=order)

    def wait(self, timeout: timedelta | None = None) -> bool:
        if not self._has_ended and not self.advance(
            timeout.total_seconds() if timeout else math.inf
        ):
            message = f"{_NAME}: the wait timed out after {timeout}, and the call goes on"
            raise CommunicationError(message, "TimedOut")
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
        return self._source

    _source_rank = source_rank

    def get_future(self) -> Future[list[Tensor]]:
        self.advance(0)
        with self._lock:
            if self._future is None:
                self._promise = self._new_future()
                # DDP crashes on a future whose exception was set from Python. A future whose
                # callback raised gives it a proper error.
                self._future = self._promise.then(lambda promise: promise.value())
                if self._order is not None:
                    self._callbacks = Callbacks(self._order)
                if self._has_outcome:
                    self._resolve(self._promise)
                else:
                    self.finish_unattended()
            if self._callbacks is not None:
                self._callbacks.adopt(self._future)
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
        if self._callbacks is None or self._callbacks.run():
            self._has_ended = True
        return True

    def is_deferred(self) -> bool:
        """Whether it still waits for a callback that comes before it in its group's order."""
        return any(type(it) is Deferred and not it.has_started for it in self._requests)

    def enter(self, registry: dict["Work", bool], is_collective: bool) -> None:
        """Stay in ``registry`` until the end, so that barriers and closing can wait for it."""
        self._registry = registry
        registry[self] = is_collective

    def finish_unattended(self) -> None:
        """Finish as soon as the requests end, even if nobody asks."""
        if not self._is_watched:
            self._is_watched = True
            _completion.after_each(self._requests, self.is_completed)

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
            self._error = error
            self._has_outcome = True
            self._requests, self._finishers = (), ()
            if self._registry is not None:
                self._registry.pop(self, None)
            if self._promise is not None:
                self._resolve(self._promise)

    def _new_future(self) -> Future[list[Tensor]]:
        return Future(devices=list({tensor.device for tensor in self._results if tensor.is_cuda}))

    def _resolve(self, promise: Future[list[Tensor]]) -> None:
        if self._error is None:
            promise.set_result(self._results)
        else:
            promise.set_exception(self._error)  # type: ignore[arg-type]


class StreamWork(Work):
    """A collective that is queued on a CUDA stream. Waiting orders streams, and not the host."""

    def __init__(
        self, requests: Sequence[Request], results: list[Tensor], stream: torch.cuda.Stream
    ) -> None:
        super().__init__(requests, results)
        self.stream = stream
        self._event = stream.record_event()

    def wait(self, timeout: timedelta | None = None) -> bool:
        if timeout or self.advance(0):
            super().wait(timeout)
        torch.cuda.current_stream(self.stream.device).wait_event(self._event)
        return True

    def get_future(self) -> Future[list[Tensor]]:
        # A CUDA future stands for the point on the current stream at which it gets its value.
        self.wait()
        future = self._new_future()
        future.set_result(self._results)
        return future

    def enter(self, registry: dict[Work, bool], is_collective: bool) -> None:
        # The registry must not delay the reuse of GPU memory, which the stream protects.
        Work(self._requests, []).enter(registry, is_collective)


DONE = Work((), [])
"""What a blocking call returns. torch only waits on it."""
DONE.wait()
