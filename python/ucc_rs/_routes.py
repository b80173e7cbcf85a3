"""The two ways into torch: in place of its process group, or as a backend of one.

The first is the faster, and until PyTorch 2.14 the only one. The second can share a group.
"""

import itertools
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _len_torch_dispatch_stack
from torch._C._distributed_c10d import Backend, DebugLevel, PrefixStore, Store, get_debug_level

from . import _callbacks, _gloo, _mending
from ._compile import hide_from_dynamo
from ._errors import invalid, unsupported
from ._front import Front
from ._group import Group
from ._meeting import Meeting
from ._parameters import Timeout, seconds
from ._release import HAS_PYTHON_BACKENDS
from ._short_forms import ShortForms
from ._work import Work

_Type = dist.ProcessGroup.BackendType
_UNUSED_DEVICE = torch.device("ideep")


class UccBackend(ShortForms, Backend):  # type: ignore[misc]
    """Serves one or more device types of a process group."""

    def __init__(self, group: Group) -> None:
        Backend.__init__(self, group.rank, group.size)
        self._serve(group)
        group.backends.append(self)

    def prepare(self, torchs: Any, devices: Sequence[str]) -> None:
        """Get ready to be added to a group of torch's own."""
        _mending.mend()
        if self.name() == "gloo" == torchs.name():
            # DDP's logger would cast this backend to Gloo's class.
            torchs._register_backend(torch.device(devices[0]), _Type.UCC, self)
            torchs._set_default_backend(_Type.UCC)

    @property
    def options(self) -> Any:
        return Backend.Options(self.name(), timedelta(seconds=self._group.timeout))

    def split(self, store: Store, ranks: Sequence[int], opts: Any) -> Backend:
        if (group := _split(self._group, store, ranks, opts._timeout)) is None:
            return _mending.Outsider()
        return UccBackend(group)._named(opts.group_name)

    def merge(self, store: Store, opts: Any, rank: int, size: int) -> "UccBackend":
        group = Group(Meeting(store, rank, size, opts._timeout), self._group.backend)
        return UccBackend(group)._named(opts.group_name)

    def _named(self, name: str) -> "UccBackend":
        self._group.name = name
        self._set_group_uid(name)  # type: ignore[attr-defined]
        return self


class _Options:
    """What Gloo's options tell of a group."""

    def __init__(self, group: Group, backend: str) -> None:
        self._group = group
        self.backend = backend
        self.global_ranks_in_group = group.global_ranks
        self.group_name = group.name

    @property
    def _timeout(self) -> timedelta:
        return timedelta(seconds=self._group.timeout)

    @_timeout.setter
    def _timeout(self, timeout: timedelta) -> None:
        self._group.timeout = seconds(timeout)


class UccProcessGroup(ShortForms, dist.ProcessGroup):  # type: ignore[misc]
    """Takes the place of torch's process group, and answers for its backend too."""

    def __init__(self, group: Group, devices: Sequence[str], rest: Any = None) -> None:
        """``rest`` is a group of torch's own, with the backends of the other devices."""
        dist.ProcessGroup.__init__(self, group.rank, group.size)  # type: ignore[call-arg, arg-type]
        self._serve(group)
        self._devices = [torch.device(device) for device in devices]
        self._rest = rest
        self._description = ""
        self._splits = itertools.count()
        self._has_hooks_of_calls = False
        self._may_divert = rest is not None
        self._is_checked = get_debug_level() == DebugLevel.DETAIL
        self._dispatching: Any = None
        """A group of torch's own round the same ranks, whose calls pass its dispatcher."""
        if HAS_PYTHON_BACKENDS:
            self._backend = backend = UccBackend(group)
            self._dispatching = dist.ProcessGroup(group.store, group.rank, group.size)
            for torchs in (self, self._dispatching):
                for device in self._devices:
                    torchs._register_backend(device, _Type.CUSTOM, backend)
                torchs._set_default_backend(_Type.CUSTOM)

    def _other_group(self, tensors: Sequence[Tensor]) -> Any:
        if self._rest is not None and tensors and self._is_rests(tensors[0].device):
            return self._rest
        if self._dispatching and (self._has_hooks_of_calls or _len_torch_dispatch_stack()):
            _mending.mend()
            return self._dispatching
        return None

    def _is_rests(self, device: torch.device) -> bool:
        return self._rest is not None and torch.device(device.type) in self._rest._device_types

    @property
    def _device_types(self) -> list[torch.device]:
        return self._devices + (self._rest._device_types if self._rest else [])

    def _get_backend(self, device: torch.device) -> Any:
        return self._rest._get_backend(device) if self._is_rests(torch.device(device)) else self

    get_backend = _get_backend

    @property
    def options(self) -> Any:
        return _Options(self._group, self.name())

    def get_group_store(self) -> Store:
        return self._group.store

    def split_group(
        self,
        ranks: Sequence[int],
        timeout: timedelta | None = None,
        opts: Any = None,
        group_name: str | None = None,
        group_desc: str | None = None,
        device_types: Sequence[torch.device] | None = None,
    ) -> "UccProcessGroup | None":
        devices = [device.type for device in device_types or self._device_types]
        if any(self._is_rests(torch.device(device)) for device in devices):
            raise invalid("cannot split another backend of the group: give device_types")
        name = group_name or f"{self.getGroupName()}:split:{list(ranks)}"
        timeout = timeout or getattr(opts, "_timeout", None) or self.options._timeout
        description = group_desc or f"{self._description}:split:{next(self._splits)}"
        group = _split(self._group, PrefixStore(name, self._group.store), ranks, timeout)
        return None if group is None else _named(UccProcessGroup(group, devices), name, description)

    def merge_remote_group(
        self,
        store: Store,
        size: int,
        timeout: timedelta = dist.default_pg_timeout,
        group_name: str | None = None,
        group_desc: str | None = None,
    ) -> "UccProcessGroup":
        meeting = Meeting(store, (store.add("merged ranks", 1) - 1) % size, size, timeout)
        devices = [device.type for device in self._devices]
        merged = UccProcessGroup(Group(meeting, self._group.backend), devices)
        name = group_name or f"{self.getGroupName()}:merge"
        return _named(merged, name, group_desc or f"{self._description}:merge")

    def set_timeout(self, timeout: Timeout) -> None:
        super().set_timeout(timeout)
        if hasattr(self._rest, "set_timeout"):
            self._rest.set_timeout(timeout)

    def abort(self) -> None:
        super().abort()
        if self._rest is not None:
            self._rest.abort()

    def shutdown(self) -> None:
        super().shutdown()
        if self._rest is not None:
            self._rest.shutdown()

    def _has_hooks(self) -> bool:
        return False

    def _wait_for_pending_works(self) -> None:
        for work in self._group.running_collectives():
            work.wait()

    def register_pre_hook(self, hook_id: int, hook: Any) -> None:
        self._dispatching.register_pre_hook(hook_id, hook)
        self._has_hooks_of_calls = self._may_divert = True

    def register_post_hook(self, hook_id: int, hook: Any) -> None:
        self._dispatching.register_post_hook(hook_id, hook)
        self._has_hooks_of_calls = self._may_divert = True

    def unregister_pre_hook(self, hook_id: int) -> None:
        self._dispatching.unregister_pre_hook(hook_id)

    def unregister_post_hook(self, hook_id: int) -> None:
        self._dispatching.unregister_post_hook(hook_id)

    # torch's C++ calls these.

    def getBackendName(self) -> str:
        if self.name() == "gloo":
            self._register_backend(_UNUSED_DEVICE, _Type.GLOO, _gloo.idle_backend())
        return self.name()

    def getGroupName(self) -> str:
        return self._group.name

    def setGroupName(self, name: str) -> None:
        self._group.name = name
        for torchs in filter(None, (self._rest, self._dispatching)):
            torchs._set_group_name(name)

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def recvAnysource(self, tensors: list[Tensor], tag: int) -> Any:
        return self.recv_anysource(tensors, tag)


def _of_backend(name: str) -> Any:
    """A member that only torch's backends have, for the group that answers for its own."""

    def find(front: UccProcessGroup) -> Any:
        if not HAS_PYTHON_BACKENDS:
            raise unsupported(f"{name} needs PyTorch 2.14")
        return getattr(front._backend, name)

    if isinstance(vars(Backend)[name], property):
        return property(find)
    return lambda front, *args, **keywords: find(front)(*args, **keywords)


for _name, _member in vars(Backend).items():
    if not (hasattr(UccProcessGroup, _name) or isinstance(_member, type)):
        setattr(UccProcessGroup, _name, _of_backend(_name))


def _split(parent: Group, store: Store, ranks: Sequence[int], timeout: timedelta) -> Group | None:
    """The group of these ranks of ``parent``, if this rank is one. Only they take part."""
    if len(set(ranks)) < len(ranks) or not ranks or not set(ranks) <= set(range(parent.size)):
        raise invalid(f"cannot split the ranks {list(ranks)} from a group of {parent.size}")
    if parent.rank not in ranks:
        return None
    global_ranks = [parent.global_ranks[rank] for rank in ranks]
    meeting = Meeting(store, list(ranks).index(parent.rank), len(ranks), timeout, global_ranks)
    return Group(meeting, parent.backend)


def _named(front: UccProcessGroup, name: str, description: str) -> UccProcessGroup:
    front.setGroupName(name)
    front.setGroupDesc(description)
    return front


hide_from_dynamo(Front, ShortForms, UccBackend, UccProcessGroup, _callbacks.Callback)
hide_from_dynamo(Work, *Work.__subclasses__())
