"""Handles the tensors that the native module cannot tell are plain and on the host."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ._errors import invalid, unsupported

PLAIN_TYPES = (Tensor, torch.nn.Parameter)
"""A subclass may keep its values elsewhere than at its ``data_ptr``."""

_NO_MEMORY = "a tensor has no memory: its storage is freed, or it is fake or inside torch.func"


def locate(tensor: Tensor, reads: bool, writes: bool) -> tuple[Tensor, int, int, int | None]:
    """The tensor, or else a copy that stands in for it, with its address, bytes and rows."""
    _check(tensor)
    if not (
        type(tensor) in PLAIN_TYPES
        and tensor.is_contiguous()
        and not tensor.is_neg()
        and not tensor.is_conj()
    ):
        tensor = _stand_in(tensor, reads, writes)
    return tensor, tensor.data_ptr(), tensor.nbytes, shape[0] if (shape := tensor.shape) else None


def _check(tensor: Tensor) -> None:
    """Refuse a tensor without memory for each element. Even torch's own copy may crash on it."""
    if tensor.layout is not torch.strided:
        raise unsupported(f"this call takes dense tensors, not {tensor.layout}")
    if tensor.is_quantized:
        raise unsupported("cannot take a quantized tensor: pass its int_repr() or dequantize()")
    kind = type(tensor)
    if kind not in PLAIN_TYPES and kind.__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return  # A wrapper, whose copy knows where the values are.
    try:
        base = tensor.data_ptr() - tensor.storage_offset() * tensor.element_size()
    except RuntimeError as error:
        raise invalid(_NO_MEMORY) from error
    if base == 0 and tensor.nbytes:
        raise invalid(_NO_MEMORY)


def _stand_in(tensor: Tensor, reads: bool, writes: bool) -> Tensor:
    if writes and any(
        n > 1 and not step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
    ):
        raise invalid("cannot write to an expanded tensor, whose elements share memory")
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    if type(copy) is not Tensor:  # As under FakeTensorMode.
        raise invalid(_NO_MEMORY)
    _check(copy)
    if reads:
        overwrite(copy, tensor)
    return copy


def joined(blocks: Sequence[Tensor]) -> Tensor:
    for block in blocks:
        _check(block)
    return torch.cat([block.detach().reshape(-1) for block in blocks])


def overwrite(target: Tensor, source: Tensor) -> None:
    """Copy behind autograd's back, on any thread, and to any kind of tensor."""
    if target.is_inference():
        with torch.inference_mode():
            target.copy_(source)
    else:
        # ``data`` has a version counter of its own. A sparse tensor's also has its own entries.
        with torch.no_grad():
            (target if target.is_sparse else target.data).copy_(source)
