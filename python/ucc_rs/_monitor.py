"""``monitored_barrier``, and the checks of ``TORCH_DISTRIBUTED_DEBUG=DETAIL``.

Programs and PyTorch's tests look for Gloo's phrases in these errors.
"""

import time
import zlib
from collections.abc import Sequence

import torch
from torch import Tensor

from . import _NAME
from ._call import collective, transfer
from ._errors import CommunicationError
from ._group import Group
from ._native import Operation

_TAG = (1 << 32) - 1
"""torch's own tags are C ints, and never reach it."""
_ALLGATHER = Operation("allgather")
_DESCRIPTION_BYTES = 256
_SAME_SHAPES = ("all_reduce", "broadcast", "reduce")


def monitored_barrier(group: Group, seconds: float, waits_for_all: bool) -> None:
    """Each rank reports to rank 0, which names those that are late and fails the group."""
    nothing = torch.empty(0, device="cpu")
    if group.rank > 0:
        try:
            transfer(group, nothing, 0, _TAG, is_send=True).wait()
            answer = transfer(group, nothing, 0, _TAG, is_send=False)
            answer.advance(seconds)
            answer.wait()
        except CommunicationError as error:
            message = (
                f"{_NAME}: Rank {group.rank} successfully reached monitoredBarrier, but received "
                f"errors while waiting for send/recv from rank 0: {error}"
            )
            raise CommunicationError(message, error.kind, error.rank) from None
        return
    deadline, peers = time.monotonic() + seconds, range(1, group.size)
    reports = {peer: transfer(group, nothing, peer, _TAG, is_send=False) for peer in peers}
    late = [
        peer
        for peer, report in reports.items()
        if not (report.advance(deadline - time.monotonic()) and report.is_success())
    ]
    if late:
        raise _fail(group, late, seconds, waits_for_all, reports[late[0]].exception())
    for answer in [transfer(group, nothing, peer, _TAG, is_send=True) for peer in peers]:
        answer.wait()


def _fail(
    group: Group, late: list[int], seconds: float, names_all: bool, cause: Exception | None
) -> Exception:
    kind, culprit = "TimedOut", group.global_ranks[late[0]]
    if isinstance(cause, CommunicationError) and cause.rank in group.global_ranks:
        kind, culprit = cause.kind, cause.rank
    first = group.global_ranks.index(culprit)
    who = f"Ranks {', '.join(map(str, late))}" if names_all else f"Rank {first}"
    message = f"{who} failed to pass monitoredBarrier in {seconds * 1000:.0f} ms"
    if seconds <= 0:
        message = f"Rank 0 timed out in monitoredBarrier at once. {message}"
    group.abort(message)
    return CommunicationError(f"{_NAME}: {message}{f': {cause}' if cause else ''}", kind, culprit)


def check_agreement(group: Group, call: str, tensors: Sequence[Tensor]) -> None:
    """Raise unless all ranks come, and make the same call with the same types and shapes."""
    monitored_barrier(group, group.timeout, waits_for_all=True)
    parts = [call, *sorted({str(tensor.dtype) for tensor in tensors})]
    if call in _SAME_SHAPES:
        parts += [str(list(tensor.shape)) for tensor in tensors]
    text = " ".join(parts).encode()
    if len(text) > _DESCRIPTION_BYTES:
        text = text[: _DESCRIPTION_BYTES - 20] + b"... (%08x)" % zlib.crc32(text)
    mine = torch.frombuffer(bytearray(text.ljust(_DESCRIPTION_BYTES)), dtype=torch.uint8)
    everyones = mine.new_empty(group.size, _DESCRIPTION_BYTES)
    collective(group, _ALLGATHER, mine, everyones, None).wait()
    for rank, row in enumerate(everyones):
        if not row.equal(mine):
            message = (
                f"{_NAME}: Detected mismatch between collectives on ranks. Rank {group.rank} runs "
                f"{text.decode()}, but rank {rank} runs {bytes(row.tolist()).decode().rstrip()}"
            )
            raise CommunicationError(message, "Mismatch", group.global_ranks[rank])
