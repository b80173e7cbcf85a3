"""Sends and receives on CUDA streams.

Each end needs the other's answer before it can enqueue, and a program may post them in any order.
So a thread of the package enqueues each once both ends have been posted.

Streams can share a hardware queue, so all ranks must enqueue in one order. Both ends therefore hold
their process's lock meanwhile, and the lower global rank takes its own first:

    lower rank                        higher rank
               <- "here", a serial    matched by the program's tag
    locks      "go" ->                locks
               <- "go"
    enqueues                          enqueues

Each "go" has the transfer's place among the group's collectives, or none if the process has made a
collective since. Unless both have the same, the hosts drive it: then no stream waits for a peer.

A transfer's driver calls can block behind a collective on the GPU, and its threads then answer no
peer, which may need that answer to reach the collective. So a process never has both an unfinished
transfer and a collective that some rank has yet to call: whichever is second waits for the peers.
"""

import itertools
import math
import threading
import time
from collections.abc import Callable

import torch

from . import _completion, _native
from ._stream_work import NAP_SECONDS, Point
from ._tensors import overwrite

# The side teams. "Here" goes on one for each direction, since both may have the same tag.
_UPWARD, _DOWNWARD, _DATA = range(3)
_SERIAL_LIMIT = _NO_PLACE = 1 << 31

_lock = threading.Lock()
_collectives = 0
_serials = itertools.count()
_captured: list[threading.Event] = []
_unfinished: set["StreamTransfer"] = set()


def note_collective() -> bool:
    """Call it before a collective is enqueued. It says whether that may be ahead of the peers."""
    global _collectives
    while _captured:  # The hosts cannot drive a transfer in a graph, so it keeps its place.
        _captured.pop().wait()
    with _lock:
        _collectives += 1
    return not _unfinished


class _OnHost:
    """What the host can tell of a transfer without asking the driver."""

    def __init__(self) -> None:
        self.is_enqueued = threading.Event()
        self.request: _native.Request | None = None
        self.error: Exception | None = None

    def wait(self, seconds: float) -> tuple[bool, Exception | None]:
        deadline = time.monotonic() + seconds
        if not self.is_enqueued.wait(min(seconds, threading.TIMEOUT_MAX)):
            return False, None
        if self.request is None:
            return True, self.error
        return self.request.wait(deadline - time.monotonic())

    def watch(self, news: Callable[[], object]) -> None:
        _completion.soon(lambda: (self.wait(math.inf), news()))


class StreamTransfer:
    """One end. It follows what the current stream has been given when it is made."""

    def __init__(
        self,
        native: _native.Streams,
        call: _native.Call,
        stream: torch.cuda.Stream,
        is_lower: bool,
        place: int,
    ) -> None:
        self.on_host = _OnHost()
        self._native = native
        self._call: _native.Call | None = call
        self._stream = stream
        self._is_lower = is_lower
        self._ready = torch.cuda.current_stream(stream.device).record_event()
        with torch.cuda.device(stream.device):
            self._is_captured = torch.cuda.is_current_stream_capturing()
        self._place = place % _SERIAL_LIMIT
        self._collectives = _collectives
        self._serial = _native.Word(next(_serials) % _SERIAL_LIMIT)
        self._peers_place = _native.Word(0)
        self._end: Point | None = None

    def start(self, tag: int, is_send: bool) -> None:
        _unfinished.add(self)
        try:
            while _native.is_ahead_of_peers() and self._native.failure() is None:
                time.sleep(NAP_SECONDS)
            side = _UPWARD if is_send == self._is_lower else _DOWNWARD
            first = self._signal(not self._is_lower, self._serial, side, tag)
            if not self._is_lower:
                first = self._signal(False, self._peers_place)
        except BaseException:
            _unfinished.discard(self)
            raise
        _completion.after_each([first], lambda: self._finish(first))
        if self._is_captured:
            _captured.append(self.on_host.is_enqueued)

    def wait(self, seconds: float) -> tuple[bool, Exception | None]:
        deadline = time.monotonic() + seconds
        has_ended, error = self.on_host.wait(seconds)
        if not has_ended or error is not None or self._end is None:
            return has_ended, error
        return self._end.wait(deadline - time.monotonic())

    def watch(self, news: Callable[[], object]) -> None:
        _completion.soon(lambda: (self.wait(math.inf), news()))

    def hold(self) -> None:
        self.on_host.is_enqueued.wait()
        if self._end is not None:
            self._end.hold()
        if self.on_host.error is not None:
            raise self.on_host.error

    def _finish(self, first: _native.Request) -> None:
        try:
            _wait(first)
            with torch.cuda.stream(self._stream):
                self._enqueue()
        except Exception as error:
            self.on_host.error = error
            self._native.abort(f"a send or receive failed: {error}")
        finally:
            self._call = None
            _unfinished.discard(self)
            self.on_host.is_enqueued.set()

    def _enqueue(self) -> None:
        assert self._call is not None
        call, tag = self._call, self._serial.value
        with _lock:
            place = self._place if self._collectives == _collectives else _NO_PLACE
            _wait(self._signal(True, _native.Word(place)))
            if self._is_lower:
                _wait(self._signal(False, self._peers_place))
            if is_on_stream := place == self._peers_place.value != _NO_PLACE:
                self._stream.wait_event(self._ready)
                stream = self._stream.cuda_stream
                self.on_host.request = self._native.transfer(call, tag, stream)
        if not is_on_stream:
            self._ready.synchronize()
            _wait(self._native.transfer(call, tag))
        for tensor, copy in call.write_backs:
            overwrite(tensor, copy)
        if is_on_stream or call.write_backs:
            self._end = Point(self._native, self._stream, self._is_captured)

    def _signal(
        self, is_send: bool, word: _native.Word, side: int = _DATA, tag: int | None = None
    ) -> _native.Request:
        assert self._call is not None
        tag = self._serial.value if tag is None else tag
        return self._native.signal(self._call, is_send, word, side, tag)


def _wait(request: _native.Request) -> None:
    if (error := request.wait(math.inf)[1]) is not None:
        raise error
