"""What it takes to stand where torch expects Gloo. ``import torch`` may load this file."""

import ctypes
import functools
import os
import sys
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch._C._distributed_c10d import HashStore
from torch.distributed import distributed_c10d as c10d

from ._release import HAS_PYTHON_BACKENDS

Gloo: Any = getattr(dist, "ProcessGroupGloo", None)
"""The real one, unless torch was built without it."""

_GROUP_MAKERS = ("_new_process_group_helper", "_create_gloo_process_group")
_replacement: Callable[..., Any] | None = None


class GlooLike:
    """Passes torch's checks for Gloo's class."""


def replace(create: Callable[..., Any]) -> None:
    """Let ``create`` make each backend that torch would have Gloo make for a new group."""
    global _replacement
    _replacement = create
    vars(dist)["ProcessGroupGloo"] = _cover_class()


@functools.cache
def _cover_class() -> Any:
    """torch calls the class by its name, and before 2.14 no registry comes between."""

    class Choosing(type(Gloo)):  # type: ignore[misc]
        def __call__(cls, *args: Any, **keywords: Any) -> Any:
            if cls is not cover:  # A program's subclass.
                return super().__call__(*args, **keywords)
            is_for_group = sys._getframe(1).f_code.co_name in _GROUP_MAKERS
            return (_replacement if _replacement and is_for_group else Gloo)(*args, **keywords)

        def __instancecheck__(cls, instance: object) -> bool:
            if cls is not cover:
                return type.__instancecheck__(cls, instance)
            return isinstance(instance, (Gloo, GlooLike))

    cover: Any = Choosing("ProcessGroupGloo", (Gloo,), {})
    vars(c10d)["ProcessGroupGloo"] = cover
    return cover


@functools.cache
def share_privileges() -> None:
    """Before 2.14, torch changes only Gloo's timeout, and lets only Gloo monitor a barrier."""
    if HAS_PYTHON_BACKENDS or Gloo is None:
        return
    _cover_class()
    torchs: Callable[..., None] = dist.monitored_barrier

    @functools.wraps(torchs)
    def monitored_barrier(
        group: Any = None, timeout: timedelta | float | None = None, wait_all_ranks: bool = False
    ) -> None:
        if isinstance(used := group or dist.group.WORLD, GlooLike):
            used.monitored_barrier(timeout, wait_all_ranks)  # type: ignore[attr-defined]
        else:
            torchs(group, timeout, wait_all_ranks)

    vars(dist)["monitored_barrier"] = vars(c10d)["monitored_barrier"] = monitored_barrier


@functools.cache
def idle_backend() -> Any:
    """A Gloo of this rank alone, which carries nothing.

    DDP's logger casts the backend of any group that is called "gloo" to Gloo's class.
    """
    options = Gloo._Options()
    options._devices = [Gloo.create_device(hostname="127.0.0.1")]
    backend = Gloo(HashStore(), 0, 1, options)
    # Its destructor joins its threads, which a forked child does not have.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(backend))
    return backend


os.register_at_fork(after_in_child=idle_backend.cache_clear)
