"""The ``ucc_rs`` backend of ``torch.distributed``.

Installing the package is enough for ``dist.init_process_group("ucc_rs")``.
"""

# `import torch` runs this file, so it loads the rest of the package only when a group is made.

import atexit
import logging
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._errors import CommunicationError

__all__ = ["CommunicationError", "empty_cache", "register"]

_NAME = "ucc_rs"


def register(name: str = _NAME, *, whole_group: bool = False) -> None:
    """Offer the backend under ``name``, such as ``"ucc"`` for a program that insists on it.

    With ``whole_group`` it replaces torch's process group even where it could be a part of one.
    Calls then skip torch's dispatcher and hooks, and the group can have no second backend.
    """
    import torch.distributed as dist

    def create(options: Any, _backend_options: Any) -> Any:
        from . import _routes

        return _routes.create(options, whole_group)

    dist.Backend.register_backend(name, create, extended_api=True, devices=["cpu", "cuda"])


def empty_cache() -> None:
    """Give back GPU memory that this process has freed while other ranks had it mapped.

    That happens by itself within a second. To have it at once, as after an ``OutOfMemoryError``,
    call this after ``torch.cuda.empty_cache()``. The other ranks need not call it.
    """
    from . import _native

    _native.empty_cache()


def _autoload() -> None:
    """The entry point. An exception here would break ``import torch``."""
    try:
        import torch.distributed as dist

        if dist.is_available():
            register()
    except Exception as error:
        logging.getLogger(_NAME).warning("cannot register the %s backend: %r", _NAME, error)


@atexit.register
def _close_groups() -> None:
    """Registered as torch loads, so it runs after the program's handlers, which may communicate."""
    if (groups := sys.modules.get(f"{__name__}._group")) is not None:
        groups.close_all()


def __getattr__(name: str) -> Any:
    if name == "CommunicationError":
        from ._errors import CommunicationError

        return CommunicationError
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
