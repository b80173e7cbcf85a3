"""Lets a compiled graph wait for a call by its tensors, as it can on torch's own groups."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import _allow_inflight_collective_as_graph_input, _register_work

registered: dict[dist.Work, dict[int, Tensor]] = {}
"""The calls that nobody has waited for, with a tensor of each storage."""


def register(work: dist.Work, tensors: Sequence[Tensor]) -> None:
    if _allow_inflight_collective_as_graph_input():
        registered[work] = {it.untyped_storage()._cdata: it for it in tensors}
        for tensor in registered[work].values():
            _register_work(tensor, work)


def unregister(work: dist.Work) -> None:
    """torch forgets a storage's calls only by waiting for them all, so the last one does that."""
    for storage, tensor in registered.pop(work, {}).items():
        if not any(storage in others for others in list(registered.values())):
            torch.ops._c10d_functional.wait_tensor(tensor)
