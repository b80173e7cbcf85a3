"""The shorter forms in which programs call the methods of a process group or backend."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch._C import _len_torch_dispatch_stack
from torch._C._distributed_c10d import AllgatherOptions, AllreduceCoalescedOptions

from ._front import Front
from ._parameters import with_torchs_names
from ._recording import is_recording

_ALLREDUCE_OPTIONS = (dist.AllreduceOptions, AllreduceCoalescedOptions)
_front: Any = Front


class ShortForms(Front):
    """A tensor may stand for a list of one, and options may be given one by one."""

    def allreduce(
        self,
        tensors: Any = None,
        opts: Any = None,
        timeout: timedelta | None = None,
        op: Any = None,
        tensor: Any = None,
    ) -> Any:
        if type(opts) not in _ALLREDUCE_OPTIONS:
            opts = _options(dist.AllreduceOptions(), timeout, reduceOp=op if opts is None else opts)
        if type(tensors) is not list:
            tensors = _listed(tensor if tensors is None else tensors)
        if self._may_divert or self._is_checked or is_recording() or _len_torch_dispatch_stack():
            return _front.allreduce(self, tensors, opts)
        return self._operations.allreduce(tensors, opts)  # Each frame shows in a small call's time.

    @with_torchs_names
    def broadcast(
        self,
        tensors: Any,
        opts: Any = None,
        timeout: timedelta | None = None,
        root: int | None = None,
    ) -> Any:
        if type(opts) is not dist.BroadcastOptions:
            opts = _options(
                dist.BroadcastOptions(), timeout, rootRank=root if opts is None else opts
            )
        return _front.broadcast(self, _listed(tensors), opts)

    @with_torchs_names
    def reduce(
        self,
        tensors: Any,
        opts: Any = None,
        op: Any = None,
        timeout: timedelta | None = None,
        root: int | None = None,
    ) -> Any:
        if type(opts) is not dist.ReduceOptions:
            root = root if opts is None else opts
            opts = _options(dist.ReduceOptions(), timeout, rootRank=root, reduceOp=op)
        return _front.reduce(self, _listed(tensors), opts)

    @with_torchs_names
    def allgather(
        self, outputs: Any, inputs: Any, opts: Any = None, timeout: timedelta | None = None
    ) -> Any:
        if isinstance(inputs, Tensor):
            outputs, inputs = [outputs], [inputs]
        if type(opts) is not AllgatherOptions:
            opts = _options(AllgatherOptions(), timeout if opts is None else opts)
        return _front.allgather(self, outputs, inputs, opts)

    @with_torchs_names
    def gather(
        self,
        outputs: Any,
        inputs: Any,
        opts: Any = None,
        timeout: timedelta | None = None,
        root: int | None = None,
    ) -> Any:
        if isinstance(inputs, Tensor):
            outputs, inputs = [outputs], [inputs]
        if type(opts) is not dist.GatherOptions:
            opts = _options(dist.GatherOptions(), timeout, rootRank=root if opts is None else opts)
        return _front.gather(self, outputs, inputs, opts)

    @with_torchs_names
    def scatter(
        self,
        outputs: Any,
        inputs: Any,
        opts: Any = None,
        timeout: timedelta | None = None,
        root: int | None = None,
    ) -> Any:
        if isinstance(outputs, Tensor):
            outputs, inputs = [outputs], [inputs]
        if type(opts) is not dist.ScatterOptions:
            opts = _options(dist.ScatterOptions(), timeout, rootRank=root if opts is None else opts)
        return _front.scatter(self, outputs, inputs, opts)

    @with_torchs_names
    def reduce_scatter(
        self,
        outputs: Any,
        inputs: Any,
        opts: Any = None,
        timeout: timedelta | None = None,
        op: Any = None,
    ) -> Any:
        if isinstance(outputs, Tensor):
            outputs, inputs = [outputs], [inputs]
        if type(opts) is not dist.ReduceScatterOptions:
            op = op if opts is None else opts
            opts = _options(dist.ReduceScatterOptions(), timeout, reduceOp=op)
        return _front.reduce_scatter(self, outputs, inputs, opts)

    @with_torchs_names
    def all_to_all_single(
        self,
        output: Tensor,
        tensor: Tensor,
        output_splits: Sequence[int],
        input_splits: Sequence[int],
        opts: Any = None,
        timeout: timedelta | None = None,
    ) -> Any:
        if type(opts) is not dist.AllToAllOptions:
            opts = _options(dist.AllToAllOptions(), timeout if opts is None else opts)
        return _front.all_to_all_single(self, output, tensor, output_splits, input_splits, opts)

    alltoall_base = all_to_all_single

    def barrier(self, opts: Any = None, timeout: timedelta | None = None) -> Any:
        if type(opts) is not dist.BarrierOptions:
            opts = _options(dist.BarrierOptions(), timeout if opts is None else opts)
        return _front.barrier(self, opts)


def _listed(tensors: Any) -> Any:
    return tensors if type(tensors) is list or not isinstance(tensors, Tensor) else [tensors]


def _options(options: Any, timeout: timedelta | None, **fields: object) -> Any:
    for name, value in {"timeout": timeout, **fields}.items():
        if value is not None:
            setattr(options, name, value)
    return options
