"""Starts calls: to their end, in the background, or on a CUDA stream."""

import functools
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch._C import _is_tracing

from ._callbacks import this_thread
from ._errors import invalid, unsupported
from ._group import Group
from ._native import Call, Operation, Request
from ._order import Turn
from ._tensors import overwrite
from ._work import ANY, DONE, Finisher, Work

Side = Tensor | list[Tensor] | tuple[Tensor, Sequence[int]] | None
"""A tensor, one for each rank, or one with its split sizes."""

_DESTROYED = "the process group has been destroyed"
_TRACING = "torch.jit.trace cannot record this call, and would leave it out"
_NO_TIME = timedelta()
_TAG_LIMIT = 1 << 32


def collective(
    group: Group,
    operation: Operation,
    source: Side,
    output: Side,
    opts: Any,
    root: int = 0,
    turn: Turn | None = None,
) -> Work:
    """Without ``opts`` the call is asynchronous."""
    if (team := group.team) is None:
        raise invalid(_DESTROYED)
    if _is_tracing():
        raise group.refuse(unsupported(_TRACING))
    seconds, is_blocking = group.timeout, False
    if opts is not None:
        is_blocking = not opts.asyncOp
        if (timeout := opts.timeout) > _NO_TIME:  # torch's "none" is -1 ms
            seconds = timeout.total_seconds()
    order = group.order
    if turn is not None:
        tag = turn.tag
    elif this_thread.callback is None:
        tag = None
        order.program_calls += 1
    else:
        with order.turn(seconds) as turn:
            return collective(group, operation, source, output, opts, root, turn)
    try:
        order.is_in_call = True
        call = team.collective(operation, source, output, root, seconds, is_blocking, tag)
    finally:
        order.is_in_call = False
    if call is None:
        return DONE
    if type(output) is tuple:
        output = output[0]
    results: Any = [] if output is None else output if type(output) is list else [output]
    if (device := call.device) is None:
        return _hand_over(group, call, call.post(), results, is_collective=True)
    work = group.streams.collective(call, device, results, is_blocking, tag is not None)
    group.track(work, is_collective=True)
    return work


def transfer(group: Group, tensor: Tensor, peer: int | None, tag: int, is_send: bool) -> Work:
    """A send, or a receive from ``peer`` or else from any rank. It times out only in ``wait``."""
    if (team := group.team) is None:
        raise invalid(_DESTROYED)
    if _is_tracing():
        raise unsupported(_TRACING)
    if not 0 <= tag < _TAG_LIMIT:
        raise invalid(f"the tag {tag} is not between 0 and {_TAG_LIMIT - 1}")
    call = team.transfer(is_send, tensor, peer, tag, group.timeout)
    if (device := call.device) is None:
        request = call.post()
    elif peer is not None and group.streams.orders_transfers_with(peer):
        work = group.streams.transfer(call, tensor, peer, tag, is_send)
        group.track(work, is_collective=False)
        return work
    else:
        torch.cuda.current_stream(device).synchronize()
        with torch.cuda.device(device):
            request = call.post()
    source = ANY if peer is None else peer
    return _hand_over(group, call, request, [tensor], False, None if is_send else source)


def _hand_over(
    group: Group,
    call: Call,
    request: Request,
    results: list[Tensor],
    is_collective: bool,
    source: int | None = None,
) -> Work:
    """The handle of a call that the host waits for."""
    finishers: list[Finisher] = [functools.partial(overwrite, *pair) for pair in call.write_backs]
    if finishers and (device := call.device) is not None:
        finishers.append(lambda: torch.cuda.current_stream(device).synchronize())
    work = Work((request,), results, finishers, source)
    group.track(work, is_collective)
    if finishers:
        work.finish_unattended()
    return work
