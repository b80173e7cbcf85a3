"""The ``ucc_rs`` backend of ``torch.distributed``.

Installing the package is enough for ``dist.init_process_group("ucc_rs")``. With
``UCC_TORCH_REPLACE=gloo`` it also serves the groups of a program that asks for Gloo.
"""

# `import torch` runs this file, so it loads the rest of the package only when a group is made.

import atexit
import logging
import os
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._errors import CommunicationError

__all__ = ["CommunicationError", "empty_cache", "register"]

_NAME = "ucc_rs"


def register(name: str = _NAME, *, whole_group: bool | None = None) -> None:
    """Offer the backend under ``name``, such as ``"ucc"`` for a program that insists on it.

    Under ``"gloo"`` it serves each later group that would be Gloo's.

    By default it takes the place of torch's process group, which spares each call the dispatcher,
    unless that has other backends too. With ``whole_group`` it always does. With
    ``whole_group=False`` it is a backend of torch's group, where the release allows that.
    """
    import torch.distributed as dist

    def create(options: Any, _backend_options: Any) -> Any:
        from . import _creation

        return _creation.create(options, name.lower(), whole_group)

    def create_for_gloo(*args: Any, **keywords: Any) -> Any:
        from . import _creation

        return _creation.create_for_gloo(whole_group, *args, **keywords)

    if name.lower() == "gloo":
        from . import _gloo

        _gloo.replace(create_for_gloo)
    else:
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
    log = logging.getLogger(_NAME)
    try:
        import torch.distributed as dist

        if dist.is_available():
            register()
            if (replaced := os.environ.get("UCC_TORCH_REPLACE", "")).lower() == "gloo":
                register("gloo")
            elif replaced:
                log.warning("UCC_TORCH_REPLACE=%r is ignored: only gloo can be replaced", replaced)
    except Exception as error:
        log.warning("cannot register the %s backend: %r", _NAME, error)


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
