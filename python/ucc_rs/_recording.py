"""Shows calls to torch's profiler and execution traces."""

import contextlib
import ctypes
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C._autograd import _record_function_with_args_enter, _record_function_with_args_exit
from torch.futures import Future

from . import _completion, _native
from ._work import Work

# at::hasCallbacks(). Python cannot ask whether an execution trace is recording.
_HAS_CALLBACKS = ctypes.CDLL(torch._C.__file__)["_ZN2at12hasCallbacksEv"]

is_recording: Callable[[], bool] = _native.Predicate(
    ctypes.cast(_HAS_CALLBACKS, ctypes.c_void_p).value or 0
).ask


def record(name: str, inputs: Sequence[Tensor], start: Callable[[], Work]) -> Work:
    """Start a call under an event that lasts until its end, as Gloo's and NCCL's do."""
    event, ended = _record_function_with_args_enter(name, *inputs), Future[None]()
    # This takes the profiler's state along to the thread that completes the future.
    torch.ops.profiler._call_end_callbacks_on_jit_fut._RecordFunction(event, ended)
    is_over = threading.Event()

    def complete(_kept: object = event) -> None:
        ended.set_result(None)
        is_over.set()

    def end() -> None:
        # The profiler takes an event to be asynchronous if another thread ends it.
        _completion.soon(complete)
        is_over.wait()

    try:
        work = start()
    except BaseException:
        end()
        raise
    work.at_end(end)
    return work


@contextlib.contextmanager
def node(name: str, *arguments: Any) -> Iterator[None]:
    """An event with all that it takes to replay a call."""
    event = _record_function_with_args_enter(name, *arguments)
    try:
        yield
    finally:
        _record_function_with_args_exit(event)
