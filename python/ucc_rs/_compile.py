"""Keeps ``torch.compile`` out of the package.

Dynamo compiles any Python function that starts while compiled code runs, also one that torch's C++
calls, as DDP's reducer does. ``torch.compiler.disable`` would cost each call, and import Dynamo.
"""

import inspect
from typing import Any

import torch


def hide_from_dynamo(*classes: type) -> None:
    """Make their methods graph breaks, that run with all that they call as plain Python."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    for kind in classes:
        for member in vars(kind).values():
            if inspect.isfunction(function := getattr(member, "fget", member)):
                frames.set_code_exec_strategy(function.__code__, skip)
                if not function.__name__.startswith("_") and function is member:
                    vars(function).update(_torchdynamo_disable=True, _torchdynamo_disable_msg=None)
