"""Mends how PyTorch 2.14's own process groups treat a Python backend.

Such a group wraps a Python backend's work in a handle that passes on only ``wait`` and
``get_future``. So ``is_completed`` would never be true, and a receive would have no source. It also
crashes if the backend's ``split`` gives ``None``, as it must for a rank that is left out.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist
from torch._C._distributed_c10d import Backend

from ._work import Work, probe

_METHODS = ("is_completed", "is_success", "exception", "result", "source_rank", "_source_rank")


class Outsider(Backend):
    """Stands for that ``None``, until the group round it is dropped."""

    def __init__(self) -> None:
        super().__init__(0, 1)


@functools.cache
def mend() -> None:
    """Change torch's classes. They act as before for other backends."""
    for name in (*_METHODS, "synchronize", "get_future_result"):
        setattr(dist.Work, name, _asking_wrapped(name, getattr(dist.Work, name)))
    torchs = dist.ProcessGroup.split_group

    @functools.wraps(torchs)
    def split_group(group: Any, ranks: Sequence[int], *args: Any, **keywords: Any) -> Any:
        part = torchs(group, list(ranks), *args, **keywords)
        return part if group.rank() in ranks else None

    dist.ProcessGroup.split_group = split_group  # type: ignore[method-assign, assignment]


def _asking_wrapped(name: str, torchs: Callable[[Any], Any]) -> Callable[[Any], Any]:
    @functools.wraps(torchs)
    def method(handle: Any) -> Any:
        work = _wrapped(handle) if type(handle) is dist.Work else None
        return torchs(handle) if work is None else getattr(work, name)()

    return method


def _wrapped(handle: Any) -> Work | None:
    found: list[Work] = []
    probe.found = found
    try:
        with contextlib.suppress(RuntimeError):  # Some of Gloo's works have no future.
            handle.get_future()
    finally:
        probe.found = None
    return found[0] if found else None
