"""The library's errors as Python exceptions."""

from collections.abc import Sequence

import torch.distributed as dist

from . import _NAME


class CommunicationError(dist.DistBackendError):
    """A failure of the group or of a call that had started."""

    __module__ = _NAME

    def __init__(self, message: str, kind: str = "Transport", rank: int | None = None) -> None:
        super().__init__(message)
        self.kind = kind
        """PeerLost, TimedOut, Deadlock, Mismatch, Aborted, Transport, NoResource or Config."""
        self.rank = rank
        """The global rank at fault, if one is known."""


def to_exception(
    global_ranks: Sequence[int], kind: str, message: str, rank: int | None
) -> Exception:
    """The exception for an error of the group of ``global_ranks``, which counts its own ranks."""
    message = f"{_NAME}: {message}"
    if kind == "InvalidArgument":
        return ValueError(message)
    if kind == "NotSupported":
        return NotImplementedError(message)
    if kind == "TimedOut":
        message += " (the timeout has run out)"  # Handlers that are written for Gloo look for it.
    if rank is not None and rank < len(global_ranks) and global_ranks[rank] != rank:
        message += f" (rank {rank} of this group is global rank {global_ranks[rank]})"
        rank = global_ranks[rank]
    return CommunicationError(message, kind, rank)


def invalid(message: str) -> Exception:
    return to_exception((), "InvalidArgument", message, None)


def unsupported(message: str) -> Exception:
    return to_exception((), "NotSupported", message, None)
