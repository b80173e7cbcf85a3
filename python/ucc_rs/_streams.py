"""Puts a group's calls on CUDA streams of its own, between events."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from . import _native, _stream_transfers
from ._errors import invalid
from ._stream_transfers import StreamTransfer
from ._stream_work import Point, StreamWork
from ._tensors import overwrite
from ._work import Work


def _urgent_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-1)  # type: ignore[no-untyped-call]


class Streams:
    """It touches CUDA only once a call has CUDA tensors."""

    def __init__(self, team: _native.Team, rank: int, global_ranks: Sequence[int]) -> None:
        self._team_and_buffers: _native.Streams | None = _native.Streams(team)
        self._rank = rank
        self._global_ranks = global_ranks
        self._own: torch.cuda.Stream | None = None
        self._collectives = 0
        self._last_repeat: Point | None = None
        # One for each peer and direction, so that a late peer delays no other.
        self._for_transfers = functools.cache(lambda device, _peer, _way: _urgent_stream(device))

    def collective(
        self,
        call: _native.Call,
        device: torch.device,
        results: list[Tensor],
        is_blocking: bool,
        is_tagged: bool,
    ) -> Work:
        current = torch.cuda.current_stream(device)
        if self._own is None:
            self._own = _urgent_stream(device)
        # A callback's calls have another place among the program's on each rank.
        stream = current if is_tagged else self._own
        # A blocking call's tensors are safe once the current stream waits, and are reused sooner.
        _protect(call, [current] if is_blocking else [current, stream])
        may_lead = _stream_transfers.note_collective()
        self._collectives += 1
        with torch.cuda.device(device):
            is_captured = torch.cuda.is_current_stream_capturing()
        stream.wait_stream(current)
        try:
            with torch.cuda.stream(stream):
                is_repeat = self._open.repeat(call, stream.cuda_stream, may_lead)
                requests = [] if is_repeat else [call.post(stream.cuda_stream)]
                for tensor, copy in call.write_backs:
                    overwrite(tensor, copy)
        finally:
            if is_blocking:
                current.wait_stream(stream)
        point = Point(self._open, stream, is_captured)
        if is_repeat:
            self._last_repeat = point
        return StreamWork([point], results, on_host=requests, stream=stream)

    def orders_transfers_with(self, peer: int) -> bool:
        return self._open.orders_transfers and peer != self._rank

    def transfer(
        self, call: _native.Call, tensor: Tensor, peer: int, tag: int, is_send: bool
    ) -> Work:
        if (error := self._open.failure()) is not None:
            raise error
        stream = self._for_transfers(tensor.device, peer, is_send)
        _protect(call, [torch.cuda.current_stream(tensor.device), stream])
        ours, theirs = (self._global_ranks[rank] for rank in (self._rank, peer))
        transfer = StreamTransfer(self._open, call, stream, ours < theirs, self._collectives)
        transfer.start(tag, is_send)
        source = None if is_send else peer
        return StreamWork([transfer], [tensor], on_host=[transfer.on_host], source=source)

    def repeats(self) -> list[Work]:
        """What ends with the repeated calls so far, which the group's registry does not have."""
        return [] if self._last_repeat is None else [Work([self._last_repeat], [])]

    def awaits_peers(self) -> bool:
        return (native := self._team_and_buffers) is not None and native.awaits_peers()

    def abort(self, reason: str) -> None:
        self._open.abort(reason)

    def close(self) -> None:
        """Let go of the team and the buffers. No call is running."""
        self._team_and_buffers = self._last_repeat = None

    @property
    def _open(self) -> _native.Streams:
        if (native := self._team_and_buffers) is None:
            raise invalid("the process group has been destroyed")
        return native


def _protect(call: _native.Call, streams: list[torch.cuda.Stream]) -> None:
    """Keep the caching allocator from reusing the call's memory before ``streams`` are through."""
    for tensor in [*call.held, *(output for output, _ in call.write_backs)]:
        for stream in streams:
            tensor.record_stream(stream)
