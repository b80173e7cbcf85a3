"""Stand-ins for torch's CUDA classes, on the stand-in driver."""

import collections
import contextlib
import ctypes
import threading
from collections.abc import Callable, Iterator
from ctypes import byref, c_size_t, c_uint64, c_void_p

import pytest
import torch
import torch.distributed as dist

import ranks
from ucc_rs import _tensors

DEVICE = torch.device("cuda", 0)
COUNT = 5000
NON_BLOCKING = 1
NOT_READY = 600
COUNTERS = ["cuMemcpyAsync", "cuMemcpyBatchAsync", "cuLaunchKernel", "cuMemAlloc"]
COUNTERS += ["cuStreamSynchronize", "cuEventSynchronize", "cuIpcOpenMemHandle"]

_this_thread = threading.local()


def status(name: str, *arguments: object) -> int:
    library = ctypes.CDLL("libcuda.so.1")
    if not hasattr(_this_thread, "stream"):  # As the CUDA runtime does on a thread's first call.
        _this_thread.stream, context = DEFAULT, c_void_p()
        library.cuInit(0)
        library.cuDevicePrimaryCtxRetain(byref(context), 0)
        library.cuCtxSetCurrent(context)
    return getattr(library, name)(*arguments)


def driver(name: str, *arguments: object) -> None:
    assert status(name, *arguments) == 0, name


def create(name: str, *arguments: object) -> c_void_p:
    driver(name, byref(handle := c_void_p()), *arguments)
    return handle


@contextlib.contextmanager
def counted() -> Iterator[collections.Counter[str]]:
    """The driver calls that the process makes meanwhile. It is filled at the end."""

    def read() -> collections.Counter[str]:
        zero = c_uint64(0)
        counts = {it: status("fake_cuda_count", it.encode(), zero, zero) for it in COUNTERS}
        return collections.Counter(counts)

    before, made = read(), collections.Counter[str]()
    yield made
    made.update(read() - before)


class Event:
    def __init__(self) -> None:
        self.handle = create("cuEventCreate", 0)

    def query(self) -> bool:
        code = status("cuEventQuery", self.handle)
        assert code in (0, NOT_READY)
        return code == 0

    def synchronize(self) -> None:
        driver("cuEventSynchronize", self.handle)


class Stream:
    device = DEVICE

    def __init__(self, device: torch.device | None = DEVICE, priority: int = 0) -> None:
        """Without a device it is the legacy default stream."""
        make = ("cuStreamCreateWithPriority", NON_BLOCKING, priority)
        self.handle = c_void_p(0) if device is None else create(*make)
        self.cuda_stream = self.handle.value or 0

    def synchronize(self) -> None:
        driver("cuStreamSynchronize", self.handle)

    def record_event(self) -> Event:
        driver("cuEventRecord", (event := Event()).handle, self.handle)
        return event

    def wait_event(self, event: Event) -> None:
        driver("cuStreamWaitEvent", self.handle, event.handle, 0)

    def wait_stream(self, other: "Stream") -> None:
        self.wait_event(other.record_event())


DEFAULT = Stream(None)


def current_stream(_device: torch.device = DEVICE) -> Stream:
    driver("cuInit", 0)
    return _this_thread.stream


@contextlib.contextmanager
def on(stream: Stream) -> Iterator[None]:
    before, _this_thread.stream = current_stream(), stream
    try:
        yield
    finally:
        _this_thread.stream = before


def is_capturing() -> bool:
    driver("cuStreamIsCapturing", current_stream().handle, byref(state := ctypes.c_uint()))
    return state.value != 0


def capture(enqueue: Callable[[], None]) -> Callable[[], None]:
    """Captures in the global mode, as torch does, and returns what replays the graph."""
    with on(stream := Stream()):
        driver("cuStreamBeginCapture_v2", stream.handle, 0)
        enqueue()
        driver("cuStreamEndCapture", stream.handle, byref(graph := c_void_p()))
    executable = create("cuGraphInstantiateWithFlags", graph, c_uint64(0))
    return lambda: driver("cuGraphLaunch", executable, current_stream().handle)


@contextlib.contextmanager
def busy() -> Iterator[None]:
    """Holds the current stream meanwhile, as a long kernel would."""
    flag = create("cuMemHostAlloc", c_size_t(4), 0)
    word = ctypes.c_uint32.from_address(flag.value)
    word.value = 0
    driver("cuStreamWaitValue32_v2", current_stream().handle, flag, 1, 1)
    try:
        yield
    finally:
        word.value = 1


class DeviceTensor:
    """Device memory that is filled and read on the current stream, through pinned memory."""

    device, layout = DEVICE, torch.strided
    is_cuda, is_cpu, is_sparse, is_quantized = True, False, False, False

    def __init__(self, values: torch.Tensor) -> None:
        self.dtype, self.shape, self.nbytes = values.dtype, values.shape, values.nbytes
        self.streams: set[Stream] = set()
        """Those that the caching allocator would wait for before it reuses the memory."""
        self.memory = create("cuMemAlloc_v2", c_size_t(self.nbytes + 4))
        self.pinned = create("cuMemHostAlloc", c_size_t(self.nbytes + 4), 0)
        mirror = (ctypes.c_char * (self.nbytes + 4)).from_address(self.pinned.value)
        self.mirror = torch.frombuffer(mirror, dtype=self.dtype)[: len(values)].copy_(values)
        self.copy(self.memory, self.pinned)

    def copy(self, to: c_void_p, source: c_void_p) -> None:
        driver("cuMemcpyAsync", to, source, c_size_t(self.nbytes), current_stream().handle)

    def fill(self, value: float) -> None:
        bits = torch.tensor(float(value)).view(torch.int32).item()
        count, stream = c_size_t(self.shape.numel()), current_stream().handle
        driver("cuMemsetD32Async", self.memory, bits, count, stream)

    def numel(self) -> int:
        return self.shape.numel()

    def values(self) -> set[float]:
        return set(self.tolist())

    def tolist(self) -> list[float]:
        self.copy(self.pinned, self.memory)
        current_stream().synchronize()
        return self.mirror.tolist()

    def data_ptr(self) -> int:
        return self.memory.value

    def storage_offset(self) -> int:
        return 0

    def element_size(self) -> int:
        return self.dtype.itemsize

    def is_contiguous(self) -> bool:
        return True

    def is_neg(self) -> bool:
        return False

    is_conj = is_neg

    def record_stream(self, stream: Stream) -> None:
        self.streams.add(stream)


def filled(value: float, count: int = COUNT) -> DeviceTensor:
    return DeviceTensor(torch.full((count,), float(value)))


def run(size: int, body: Callable[[dist.ProcessGroup, int, dist.Store], None], **env: str) -> None:
    """Runs ``body(backend, rank, store)`` on each rank, with these variables."""

    def in_group(rank: int, store: dist.Store) -> None:
        limit = ranks.TIMEOUT
        dist.init_process_group("ucc_rs", store=store, rank=rank, world_size=size, timeout=limit)
        body(dist.group.WORLD._get_backend(DEVICE), rank, store)
        dist.destroy_process_group()

    with pytest.MonkeyPatch.context() as patch:
        for name, value in env.items():
            patch.setenv(name, value)
        patch.setattr(_tensors, "PLAIN_TYPES", (DeviceTensor,))
        patch.setattr(torch.cuda, "Stream", Stream)
        patch.setattr(torch.cuda, "current_stream", current_stream)
        patch.setattr(torch.cuda, "stream", on)
        patch.setattr(torch.cuda, "device", contextlib.nullcontext)
        patch.setattr(torch.cuda, "is_current_stream_capturing", is_capturing)
        ranks.run_bare(size, in_group)
