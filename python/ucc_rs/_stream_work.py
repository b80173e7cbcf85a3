"""The handles of calls on CUDA streams."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor
from torch.futures import Future

from . import _completion, _inflight, _native
from ._completion import Awaitable
from ._parameters import Timeout
from ._work import Finisher, Work

NAP_SECONDS = 50e-6


class Part(Awaitable, Protocol):
    """One call of a handle."""

    def hold(self) -> None:
        """Make the current stream wait for it, and raise any error that the group has."""


class Point:
    """The end of what has been enqueued on a stream.

    ``wait`` asks the driver, which would spoil a capture on any thread. So only the program's own
    questions lead to it.
    """

    def __init__(
        self, native: _native.Streams, stream: torch.cuda.Stream, is_captured: bool
    ) -> None:
        self._native = native
        self._device = stream.device
        self._event = stream.record_event()
        self._is_captured = is_captured

    def wait(self, seconds: float) -> tuple[bool, Exception | None]:
        deadline = time.monotonic() + seconds
        try:
            while not (self._is_captured or self._event.query()):
                if time.monotonic() >= deadline:
                    return False, None
                time.sleep(NAP_SECONDS)
        except RuntimeError as fault:
            return True, fault
        # A stream that a failure has released gets here too.
        return True, self._native.failure()

    def watch(self, news: Callable[[], object]) -> None:
        _completion.soon(lambda: (self.wait(math.inf), news()))

    def hold(self) -> None:
        torch.cuda.current_stream(self._device).wait_event(self._event)
        if (error := self._native.failure()) is not None:
            raise error


class StreamWork(Work):
    """Waiting for it orders the current stream, and not the host."""

    def __init__(
        self,
        parts: Sequence[Part],
        results: list[Tensor],
        *,
        on_host: Sequence[Awaitable],
        stream: torch.cuda.Stream | None = None,
        source: int | None = None,
    ) -> None:
        """``on_host`` is what the group may poll. With ``stream``, all parts are on it already."""
        super().__init__(parts, results, source=source)
        self._parts = parts
        self._on_host = on_host
        self._stream = stream

    def joined(self, works: Sequence[Work], /) -> Work | None:
        alike = [work for work in works if isinstance(work, StreamWork)]
        if len(alike) < len(works):
            return None
        return StreamWork(
            [part for work in alike for part in work._parts],
            [tensor for work in alike for tensor in work._results],
            on_host=(),
            stream=self._stream if all(work._stream == self._stream for work in alike) else None,
        )

    def wait(self, timeout: Timeout | None = None) -> bool:
        if timeout:
            return super().wait(timeout)
        for part in self._parts:
            part.hold()
        _inflight.unregister(self)
        return True

    def at_end(self, action: Finisher) -> None:
        action()  # For the host, the call is over.

    def _results_future(self) -> Future[list[Tensor]]:
        if self._stream is None:
            return super()._results_future()
        # A CUDA future stands for the point on the current stream at which it gets its value.
        with torch.cuda.stream(self._stream):
            self.wait()
            future = self._new_future()
            future.set_result(self._results)
        return future

    def enter(self, registry: dict[Work, bool], is_collective: bool) -> None:
        # Without the results: the registry must not delay the reuse of GPU memory.
        if self._on_host:
            twin = Work(self._on_host, [])
            twin.place = self.place
            twin.enter(registry, is_collective)
