"""The two ways into torch: as a ``Backend`` where Python can make one, else as a whole group."""

import contextlib
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import AllgatherOptions, AllreduceCoalescedOptions, Backend, Store

from ._group import Group
from ._operations import Operations
from ._work import Work

_ALLREDUCE_OPTIONS = (dist.AllreduceOptions, AllreduceCoalescedOptions)


class UccBackend(Operations, Backend):
    """Serves one or more device types of torch's own process group."""

    def __init__(self, rank: int, size: int) -> None:
        Backend.__init__(self, rank, size)


class UccProcessGroup(Operations, dist.ProcessGroup):
    """Takes the place of torch's process group, so it also answers what that would."""

    supports_coalescing = False
    supports_splitting = False

    def __init__(self, store: Store, rank: int, size: int) -> None:
        dist.ProcessGroup.__init__(self, rank, size)  # type: ignore[call-arg, arg-type]
        self._store = store
        self._name = self._description = ""

    # Programs call these on the group itself, in shorter forms.

    def allreduce(  # type: ignore[override]
        self, tensors: Any, opts: Any = None, timeout: timedelta | None = None, op: Any = None
    ) -> Work:
        if type(opts) not in _ALLREDUCE_OPTIONS:
            opts = _options(dist.AllreduceOptions(), timeout, reduceOp=op if opts is None else opts)
        return Operations.allreduce(self, _listed(tensors), opts)

    def broadcast(  # type: ignore[override]
        self,
        tensors: Any,
        opts: Any = None,
        timeout: timedelta | None = None,
        root: int | None = None,
    ) -> Work:
        if type(opts) is not dist.BroadcastOptions:
            opts = _options(
                dist.BroadcastOptions(), timeout, rootRank=root if opts is None else opts
            )
        return Operations.broadcast(self, _listed(tensors), opts)

    def reduce(  # type: ignore[override]
        self,
        tensors: Any,
        opts: Any = None,
        op: Any = None,
        timeout: timedelta | None = None,
        root: int | None = None,
    ) -> Work:
        if type(opts) is not dist.ReduceOptions:
            root = root if opts is None else opts
            opts = _options(dist.ReduceOptions(), timeout, rootRank=root, reduceOp=op)
        return Operations.reduce(self, _listed(tensors), opts)

    def allgather(  # type: ignore[override]
        self, outputs: Any, inputs: Any, opts: Any = None, timeout: timedelta | None = None
    ) -> Work:
        if isinstance(inputs, Tensor):
            outputs, inputs = [outputs], [inputs]
        if type(opts) is not AllgatherOptions:
            opts = _options(AllgatherOptions(), timeout if opts is None else opts)
        return Operations.allgather(self, outputs, inputs, opts)

    def gather(  # type: ignore[override]
        self,
        outputs: Any,
        inputs: Any,
        opts: Any = None,
        timeout: timedelta | None = None,
        root: int | None = None,
    ) -> Work:
        if isinstance(inputs, Tensor):
            outputs, inputs = [outputs], [inputs]
        if type(opts) is not dist.GatherOptions:
            opts = _options(dist.GatherOptions(), timeout, rootRank=root if opts is None else opts)
        return Operations.gather(self, outputs, inputs, opts)

    def scatter(  # type: ignore[override]
        self,
        outputs: Any,
        inputs: Any,
        opts: Any = None,
        timeout: timedelta | None = None,
        root: int | None = None,
    ) -> Work:
        if isinstance(outputs, Tensor):
            outputs, inputs = [outputs], [inputs]
        if type(opts) is not dist.ScatterOptions:
            opts = _options(dist.ScatterOptions(), timeout, rootRank=root if opts is None else opts)
        return Operations.scatter(self, outputs, inputs, opts)

    def reduce_scatter(  # type: ignore[override]
        self,
        outputs: Any,
        inputs: Any,
        opts: Any = None,
        timeout: timedelta | None = None,
        op: Any = None,
    ) -> Work:
        if isinstance(outputs, Tensor):
            outputs, inputs = [outputs], [inputs]
        if type(opts) is not dist.ReduceScatterOptions:
            op = op if opts is None else opts
            opts = _options(dist.ReduceScatterOptions(), timeout, reduceOp=op)
        return Operations.reduce_scatter(self, outputs, inputs, opts)

    def all_to_all_single(  # type: ignore[override]
        self,
        output: Tensor,
        tensor: Tensor,
        output_splits: Sequence[int],
        input_splits: Sequence[int],
        opts: Any = None,
        timeout: timedelta | None = None,
    ) -> Work:
        if type(opts) is not dist.AllToAllOptions:
            opts = _options(dist.AllToAllOptions(), timeout if opts is None else opts)
        return Operations.all_to_all_single(self, output, tensor, output_splits, input_splits, opts)

    alltoall_base = all_to_all_single  # type: ignore[assignment]

    def barrier(  # type: ignore[override]
        self, opts: Any = None, timeout: timedelta | None = None
    ) -> Work:
        if type(opts) is not dist.BarrierOptions:
            opts = _options(dist.BarrierOptions(), timeout if opts is None else opts)
        return Operations.barrier(self, opts)

    def get_group_store(self) -> Store:
        return self._store

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("cpu"), torch.device("cuda")]

    def _get_backend(self, _device: torch.device) -> Any:
        return self

    def _start_coalescing(self, _device: torch.device) -> None:
        self.start_coalescing()

    def _end_coalescing(self, _device: torch.device) -> Work:
        return self.end_coalescing()

    # torch keeps these in a group's backends, and this group has none.

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description


def create(options: Any, whole_group: bool) -> UccBackend | UccProcessGroup:
    """Join the other ranks of the group that torch describes in ``options``."""
    store, rank, size = options.store, options.group_rank, options.group_size
    backend = None
    if not whole_group:
        with contextlib.suppress(TypeError):  # Earlier releases give Python no constructor.
            backend = UccBackend(rank, size)
    front = UccProcessGroup(store, rank, size) if backend is None else backend
    front._group = Group(store, rank, size, options.timeout, options.global_ranks_in_group)
    return front


def _listed(tensors: Any) -> Any:
    return tensors if type(tensors) is list or not isinstance(tensors, Tensor) else [tensors]


def _options(options: Any, timeout: timedelta | None, **fields: object) -> Any:
    for name, value in {"timeout": timeout, **fields}.items():
        if value is not None:
            setattr(options, name, value)
    return options
