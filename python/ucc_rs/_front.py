"""The methods that torch calls on a backend and on a whole group alike."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _len_torch_dispatch_stack
from torch._C._distributed_c10d import Backend, ErrorType

from . import _NAME, _monitor, _recording
from ._callbacks import this_thread
from ._gloo import GlooLike
from ._group import Group
from ._operations import Operations
from ._parameters import Timeout, by_position, seconds
from ._recording import is_recording
from ._work import Work


class _Kind(NamedTuple):
    label: str
    """What Gloo calls it in a profile."""
    inputs: int | None
    outputs: int | None
    """Positions among the arguments."""
    older_name: str | None = None


_CALLS = {
    "allreduce": _Kind("all_reduce", 0, 0),
    "allreduce_sparse": _Kind("all_reduce", 0, 0),
    "allreduce_coalesced": _Kind("all_reduce", 0, 0),
    "reduce": _Kind("reduce", 0, 0),
    "broadcast": _Kind("broadcast", 0, 0),
    "allgather": _Kind("all_gather", 1, 0),
    "allgather_coalesced": _Kind("all_gather", 1, 0),
    "all_gather_single": _Kind("all_gather", 1, 0, "_allgather_base"),
    "all_gather_single_coalesced": _Kind("all_gather", 1, 0, "allgather_into_tensor_coalesced"),
    "gather": _Kind("gather", 1, 0),
    "gather_single": _Kind("gather", 1, 0, "gather_into_tensor"),
    "scatter": _Kind("scatter", 1, 0),
    "reduce_scatter": _Kind("reduce_scatter", 1, 0),
    "reduce_scatter_single": _Kind("reduce_scatter", 1, 0, "_reduce_scatter_base"),
    "reduce_scatter_single_coalesced": _Kind(
        "reduce_scatter", 1, 0, "reduce_scatter_tensor_coalesced"
    ),
    "alltoall": _Kind("all_to_all", 1, 0),
    "all_to_all_single": _Kind("all_to_all", 1, 0, "alltoall_base"),
    "barrier": _Kind("barrier", None, None),
    "send": _Kind("send", 0, None),
    "recv": _Kind("recv", None, 0),
    "recv_anysource": _Kind("recvAnySource", None, 0),
}
_TRANSFERS = ("send", "recv", "recv_anysource")


class Front(GlooLike):
    """Hands each call to ``Operations``, by way of whatever watches or checks calls."""

    _is_checked = False
    """Whether the ranks compare each collective before they make it."""
    _may_divert = False
    """Whether ``_other_group`` must see each call."""

    def _serve(self, group: Group) -> None:
        self._group = group
        self._operations = Operations(group)

    def _other_group(self, _tensors: Sequence[Tensor]) -> dist.ProcessGroup | None:
        """The group of torch's own that is to take a call."""
        return None

    def _call_observed(self, name: str, called: str, args: Sequence[Any], keywords: Any) -> Any:
        kind, group, given = _CALLS[name], self._group, [*args, *keywords.values()]
        inputs, outputs = (
            () if at is None else tuple(_flattened(given[at : at + 1]))
            for at in (kind.inputs, kind.outputs)
        )
        if (other := self._other_group(inputs + outputs)) is not None:
            method = getattr(other, called, None) or getattr(other, kind.older_name or name)
            return method(*args, **keywords)
        if self._is_checked and name not in _TRANSFERS and this_thread.callback is None:
            _monitor.check_agreement(group, kind.label, inputs or outputs)
        start = functools.partial(getattr(self._operations, name), *args, **keywords)
        if not is_recording():
            return start()

        def start_in_node() -> Any:
            details = _details(name, given)
            with _recording.node(f"ucc:{kind.label}", inputs, outputs, group.name, *details):
                return start()

        return _recording.record(f"{group.backend}:{kind.label}", inputs or outputs, start_in_node)

    def monitored_barrier(self, timeout: Any = None, wait_all_ranks: bool = False) -> None:
        timeout = getattr(timeout, "timeout", timeout)  # torch's C++ passes options.
        is_given = timeout is not None and seconds(timeout) >= 0
        limit = seconds(timeout) if is_given else self._group.timeout
        with _recording.node("ucc:monitored_barrier", (), (), self._group.name, -1, 0, False):
            _monitor.monitored_barrier(self._group, limit, wait_all_ranks)

    def start_coalescing(self, device_type: torch.device | None = None) -> None:
        self._group.batch = []

    def end_coalescing(self, device_type: torch.device | None = None) -> Work:
        works, self._group.batch = self._group.batch or [], None
        return Work.joining(works)

    _start_coalescing = start_coalescing
    _end_coalescing = end_coalescing

    def set_timeout(self, timeout: Timeout) -> None:
        self._group.timeout = seconds(timeout)

    def _set_default_timeout(self, timeout: Timeout) -> None:
        self.set_timeout(timeout)

    def abort(self) -> None:
        self._group.abort("the process group's abort() was called")
        self._group.close()

    def shutdown(self) -> None:
        self._group.close()

    def name(self) -> str:
        return "gloo" if self._group.backend == "gloo" else _NAME

    def getBackendName(self) -> str:
        return self.name()

    _get_backend_name = name

    def get_error(self) -> ErrorType:
        has_failed = (team := self._group.team) is not None and team.has_failed()
        return ErrorType.COMM_ERROR if has_failed else ErrorType.SUCCESS

    def _get_sequence_number_for_group(self) -> int:
        return self._group.order.program_calls

    def _set_sequence_number_for_group(self) -> None:
        """The ranks count from 0 together."""

    def eager_connect_single_device(self, _device: torch.device, /) -> None:
        """A group is connected when it is made."""

    def perform_nocolor_split(self, _device: torch.device, /) -> None:
        """Only its members make a group."""

    def supports_tensor_alloc(self, device: object) -> bool:
        return False


def _forwarding(name: str, called: str) -> Callable[..., Any]:
    operation = getattr(Operations, name)

    def call(self: Front, *args: Any, **keywords: Any) -> Any:
        if keywords:
            args = by_position(args, keywords)
        if self._may_divert or self._is_checked or is_recording() or _len_torch_dispatch_stack():
            return self._call_observed(name, called, args, keywords)
        return operation(self._operations, *args, **keywords)

    return call


for _name, _kind in _CALLS.items():
    for _called in filter(None, (_name, _kind.older_name)):
        setattr(Front, _called, _forwarding(_name, _called))

# On a Backend, torch's own property would ask Python's, which is itself, until the stack overflows.
for _name in ("supports_coalescing", "supports_splitting", *vars(Backend)):
    if _name.startswith("supports_") and not hasattr(Front, _name):
        setattr(Front, _name, _name == "supports_splitting")


def _flattened(items: Any) -> Iterator[Tensor]:
    for item in items:
        if isinstance(item, Tensor):
            yield item
        elif isinstance(item, list | tuple):
            yield from _flattened(item)


def _details(name: str, given: Sequence[Any]) -> list[Any]:
    """The root or peer, the tag, whether it is asynchronous, and an all_to_all's split sizes."""
    if name in _TRANSFERS:
        return [-1 if name == "recv_anysource" else given[1], given[-1], True]
    opts = given[-1] if given else None
    details = [getattr(opts, "rootRank", -1), 0, getattr(opts, "asyncOp", True)]
    if name == "all_to_all_single":
        return [*details, tuple(given[3]), tuple(given[2])]
    return [*details, (), ()] if name == "alltoall" else details
