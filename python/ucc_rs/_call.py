"""One call: it turns tensors into addresses, and runs or posts the library's operations on them."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._errors import invalid, unsupported
from ._group import Group
from ._native import Operation, Request
from ._work import DONE, Finisher, StreamWork, Work

Span = tuple[int, int]
"""An address and a length in bytes."""
Blocks = tuple[int, Sequence[int], Sequence[int] | None]
"""An address, and each rank's count and displacement."""

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_TAG_LIMIT = 1 << 32


class Call:
    """Make one, name its tensors, ``issue`` or ``transfer``, and return what ``end`` gives."""

    __slots__ = (
        "_finishers",
        "_group",
        "_held",
        "_is_blocking",
        "_requests",
        "_stream",
        "_team",
        "_timeout",
    )

    def __init__(self, group: Group, opts: Any, tensor: Tensor | None) -> None:
        """``tensor`` is any one of the call's. Without ``opts`` the call is asynchronous."""
        if group.team is None:
            raise invalid("the process group has been destroyed")
        self._group = group
        self._team = group.team
        self._timeout = group.timeout
        self._is_blocking = False
        if opts is not None:
            self._is_blocking = not opts.asyncOp
            if (timeout := opts.timeout).days >= 0 and timeout:  # torch's "none" is -1 ms
                self._timeout = timeout.total_seconds()
        self._stream = None
        if tensor is not None and not tensor.is_cpu:
            if not tensor.is_cuda:
                raise unsupported(f"tensors must be on cpu or cuda, not on {tensor.device}")
            self._stream = torch.cuda.current_stream(tensor.device)
        self._held: list[Tensor] = []
        self._finishers: list[Finisher] = []
        self._requests: list[Request] = []

    def span(self, tensor: Tensor, *, reads: bool = False, writes: bool = False) -> Span:
        """Where the elements lie in order: in the tensor, or else in a copy that stands in."""
        stream = self._stream
        if not (tensor.is_cpu if stream is None else tensor.device == stream.device):
            raise invalid(f"a call's tensors must share a device, but one is on {tensor.device}")
        if not (
            tensor.layout is torch.strided
            and tensor.is_contiguous()
            and type(tensor) in _PLAIN_TYPES
            and not tensor.is_neg()
            and not tensor.is_conj()
        ):
            tensor = self._stand_in(tensor, reads, writes)
        self._held.append(tensor)
        return tensor.data_ptr(), tensor.nbytes

    def blocks(self, tensors: Sequence[Tensor], **use: bool) -> Blocks:
        """One tensor for each rank, used where it lies: the displacements are addresses."""
        addresses, lengths = zip(*(self.span(tensor, **use) for tensor in tensors), strict=True)
        return 0, lengths, addresses

    def apart(self, tensor: Tensor, source: Span, destination: Span) -> Span:
        """``source``, which is where ``tensor`` lies, or a copy if ``destination`` overlaps it."""
        if -destination[1] < destination[0] - source[0] < source[1]:
            return self.span(tensor.detach().clone())
        return source

    def issue(
        self,
        operation: Operation,
        source: Span | Blocks | None,
        destination: Span | Blocks | None,
        root: int = 0,
    ) -> None:
        sides, stream = (source, destination), self._stream
        if stream is not None:
            with torch.cuda.device(stream.device):
                request = self._team.post(operation, sides, root, self._timeout, stream.cuda_stream)
        elif self._is_blocking:
            return self._team.run(operation, sides, root, self._timeout)
        else:
            request = self._team.post(operation, sides, root, self._timeout, None)
        return self._requests.append(request)

    def end(self, results: list[Tensor]) -> Work:
        if self._stream is None and not self._is_blocking:
            return self._hand_over(results, is_collective=True)
        for finisher in self._finishers:
            finisher()
        if self._stream is None:
            return DONE
        for tensor in self._held:
            tensor.record_stream(self._stream)
        work = StreamWork(self._requests, results, self._stream)
        self._group.track(work, is_collective=True)
        return work

    def transfer(self, tensor: Tensor, peer: int, tag: int, *, is_send: bool) -> Work:
        """The whole of a send or a receive."""
        if not 0 <= tag < _TAG_LIMIT:
            raise invalid(f"the tag {tag} is not between 0 and {_TAG_LIMIT - 1}")
        span = self.span(tensor, reads=is_send, writes=not is_send)
        stream = self._stream
        if stream is None:
            request = self._team.post_transfer(is_send, peer, tag, span, self._timeout, False)
        else:
            # On the stream, a send would hold up the receive behind it, and both ranks with it.
            stream.synchronize()
            with torch.cuda.device(stream.device):
                request = self._team.post_transfer(is_send, peer, tag, span, self._timeout, True)
            if self._finishers:
                self._finishers.append(
                    lambda: torch.cuda.current_stream(stream.device).synchronize()
                )
        self._requests.append(request)
        return self._hand_over([tensor], is_collective=False, source=None if is_send else peer)

    def _hand_over(
        self, results: list[Tensor], is_collective: bool, source: int | None = None
    ) -> Work:
        work = Work(self._requests, results, self._held, self._finishers, source)
        self._group.track(work, is_collective)
        if self._finishers:
            work.finish_unattended()
        return work

    def _stand_in(self, tensor: Tensor, reads: bool, writes: bool) -> Tensor:
        if tensor.layout is not torch.strided:
            raise unsupported(f"this call takes dense tensors, not {tensor.layout}")
        if writes and any(
            n > 1 and not step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
        ):
            raise invalid("cannot write to an expanded tensor, whose elements share memory")
        copy = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
        if reads:
            overwrite(copy, tensor)
        if writes:
            self._finishers.append(functools.partial(overwrite, tensor, copy))
        return copy


def overwrite(target: Tensor, source: Tensor) -> None:
    """Copy behind autograd's back, on any thread, and to any kind of tensor."""
    with torch.inference_mode() if target.is_inference() else torch.no_grad():
        target.copy_(source)
