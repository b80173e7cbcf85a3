"""Handles the tensors that the native module cannot tell are plain and on the host."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ._errors import invalid, unsupported

PLAIN_TYPES = (Tensor, torch.nn.Parameter)
"""A subclass may keep its values elsewhere than at its ``data_ptr``."""


def locate(tensor: Tensor, reads: bool, writes: bool) -> tuple[Tensor, int, int, int | None]:
    """The tensor, or else a copy that stands in for it, with its address, bytes and rows."""
    if not (
        type(tensor) in PLAIN_TYPES
        and tensor.layout is torch.strided
        and tensor.is_contiguous()
        and not tensor.is_neg()
        and not tensor.is_conj()
    ):
        tensor = _stand_in(tensor, reads, writes)
    return tensor, tensor.data_ptr(), tensor.nbytes, shape[0] if (shape := tensor.shape) else None


def _stand_in(tensor: Tensor, reads: bool, writes: bool) -> Tensor:
    if tensor.layout is not torch.strided:
        raise unsupported(f"this call takes dense tensors, not {tensor.layout}")
    if writes and any(
        n > 1 and not step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
    ):
        raise invalid("cannot write to an expanded tensor, whose elements share memory")
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    if reads:
        overwrite(copy, tensor)
    return copy


def joined(blocks: Sequence[Tensor]) -> Tensor:
    return torch.cat([block.detach().reshape(-1) for block in blocks])


def overwrite(target: Tensor, source: Tensor) -> None:
    """Copy behind autograd's back, on any thread, and to any kind of tensor."""
    with torch.inference_mode() if target.is_inference() else torch.no_grad():
        target.copy_(source)
