"""Decides what serves a group that torch is making."""

import os
import sys
import warnings
from collections.abc import Sequence
from datetime import timedelta
from types import FrameType
from typing import Any

from torch._C._distributed_c10d import Store

from . import _NAME, _gloo
from ._errors import CommunicationError, to_exception
from ._meeting import Meeting
from ._release import HAS_PYTHON_BACKENDS

_GLOO_WOULD_FAIL_TOO = ("TimedOut", "PeerLost")


class _Site:
    """The group that torch is making. A backend is told too little, so this reads its frame."""

    def __init__(self, name: str) -> None:
        frame: FrameType | None = sys._getframe()
        while frame is not None and frame.f_code.co_name != "_new_process_group_helper":
            frame = frame.f_back
        variables = {} if frame is None else frame.f_locals
        config = variables.get("backend_config")
        backends = config.get_device_backend_map() if config else {"cpu": name, "cuda": name}
        self.name = name
        self.group_name: str = variables.get("group_name", "")
        self.group: Any = variables.get("pg")
        self.global_ranks: Sequence[int] = variables.get("global_ranks_in_group", ())
        self.devices = [device for device, backend in backends.items() if backend == name]
        self.others = {device: str(it) for device, it in backends.items() if it != name}


def create(options: Any, name: str, whole_group: bool | None) -> Any:
    """The backend that is registered under ``name``."""
    site = _Site(name)
    place = (options.store, options.group_rank, options.group_size, options.timeout)
    meeting, failure = _meet(*place, options.global_ranks_in_group)
    if failure is not None:
        raise failure
    return _join(meeting, site, whole_group)


def create_for_gloo(
    whole_group: bool | None, store: Store, rank: int, size: int, timeout: timedelta, **rest: Any
) -> Any:
    """Takes the arguments of Gloo's class too. Either all ranks get ucc_rs, or all get Gloo."""
    site, failure = _Site("gloo"), None
    if rest.get("enable_reconfigure"):
        failure = Exception("it cannot reconfigure a group")
    elif site.others and (whole_group or not HAS_PYTHON_BACKENDS):
        failure = Exception("sharing a group with another backend needs PyTorch 2.14")
    else:
        meeting, failure = _meet(store, rank, size, timeout, site.global_ranks)
        store = meeting.store
    if failure is None:
        try:
            return _join(meeting, site, whole_group)
        except CommunicationError as error:
            if error.kind in _GLOO_WOULD_FAIL_TOO:
                raise
            failure = error
    if rank == 0:
        reason = str(failure).removeprefix(f"{_NAME}: ")
        _warn(f"all ranks of a group fall back to Gloo: {reason}")
    return _gloo.Gloo(store, rank, size, timeout=timeout, **rest)


def _meet(
    store: Store, rank: int, size: int, timeout: timedelta, global_ranks: Sequence[int]
) -> tuple[Meeting, Exception | None]:
    """The meeting, and what keeps this or another rank from joining."""
    failure: Exception | None = None
    try:
        from . import _group, _routes  # noqa: F401

        _group.shared_context()
    except Exception as error:
        failure = error
    problem = "" if failure is None else str(failure).removeprefix(f"{_NAME}: ") or repr(failure)
    meeting = Meeting(store, rank, size, timeout, global_ranks, problem)
    for peer, problem in enumerate(meeting.problems):
        if problem and failure is None:
            failure = to_exception(global_ranks, "Config", f"on rank {peer}: {problem}", peer)
    return meeting, failure


def _join(meeting: Meeting, site: _Site, whole_group: bool | None) -> Any:
    from ._group import Group
    from ._routes import UccBackend, UccProcessGroup

    group = Group(meeting, site.name)
    group.name = site.group_name
    _gloo.share_privileges()
    if whole_group is None:
        whole_group = not site.others and not _wants_torchs_hooks()
    if HAS_PYTHON_BACKENDS and not whole_group:
        backend = UccBackend(group)
        if site.group is not None:
            backend.prepare(site.group, site.devices)
        return backend
    made = [device.type for device in site.group._device_types] if site.others else []
    if taken := [f"{device}:{it}" for device, it in site.others.items() if device not in made]:
        _warn(
            f"it serves the devices of {','.join(taken)} too. To share a group, put {site.name} "
            "last in the backend string, or use PyTorch 2.14 or later without whole_group"
        )
    devices = site.devices + [device for device in site.others if device not in made]
    front = UccProcessGroup(group, devices, site.group if made else None)
    if site.name == "gloo" and site.group is not None:
        front.bound_device_id = site.group.bound_device_id
    return front


def _wants_torchs_hooks() -> bool:
    """Whether the NaN check or flight recorder is asked for, which only torch's groups have."""
    names = ("TORCH_DIST_NAN_CHECK", "TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")
    return any(os.environ.get(name, "0") != "0" for name in names)


def _warn(message: str) -> None:
    warnings.warn(f"{_NAME}: {message}", RuntimeWarning, stacklevel=2)
