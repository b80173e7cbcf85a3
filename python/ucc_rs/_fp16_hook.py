"""Recognises DDP's built-in FP16 hook, which is C++ and cannot use a future of Python's."""

import functools
import sys
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import BuiltinCommHookType

_is_registered = False


@functools.cache
def listen() -> None:
    """Hear of such hooks from now on."""
    torchs = vars(dist)["_register_builtin_comm_hook"]

    def register(reducer: Any, comm_hook_type: Any) -> None:
        global _is_registered
        _is_registered |= comm_hook_type == BuiltinCommHookType.FP16_COMPRESS
        torchs(reducer, comm_hook_type)

    vars(dist)["_register_builtin_comm_hook"] = register


def may_be_asking(results: Sequence[torch.Tensor]) -> bool:
    """Whether the ``get_future`` that calls this may have been called by the hook."""
    if not (_is_registered and results and results[0].dtype is torch.float16):
        return False
    caller = sys._getframe(1).f_back
    return caller is None or "get_future" not in caller.f_code.co_names
