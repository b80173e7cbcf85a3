"""The path of CUDA tensors, on the stand-in driver and with stand-ins for torch's CUDA classes.

It shows that addresses, streams and events are wired up. cuda_check.py is the test for a GPU.
"""

import contextlib
import ctypes
import os
from ctypes import byref, c_size_t, c_void_p

import pytest
import torch
import torch.distributed as dist

import ranks
from ucc_rs import _tensors

pytestmark = pytest.mark.skipif(
    "UCC_TEST_STAND_IN" not in os.environ, reason="needs the stand-in driver (scripts/test-python)"
)

DEVICE = torch.device("cuda", 0)
COUNT = 5000
NON_BLOCKING = 1


def driver(name: str, *arguments: object) -> None:
    assert getattr(ctypes.CDLL("libcuda.so.1"), name)(*arguments) == 0, name


def create(name: str, *arguments: object) -> c_void_p:
    driver(name, byref(handle := c_void_p()), *arguments)
    return handle


class Stream:
    device = DEVICE
    current: "Stream"

    def __init__(self) -> None:
        self.handle = create("cuStreamCreate", NON_BLOCKING)
        self.cuda_stream = self.handle.value

    def synchronize(self) -> None:
        driver("cuStreamSynchronize", self.handle)

    def record_event(self) -> c_void_p:
        driver("cuEventRecord", event := create("cuEventCreate", 0), self.handle)
        return event

    def wait_event(self, event: c_void_p) -> None:
        driver("cuStreamWaitEvent", self.handle, event, 0)


class DeviceTensor:
    """Device memory that is filled and read on the current stream, through pinned memory."""

    device, layout = DEVICE, torch.strided
    is_cuda, is_cpu, is_sparse, is_quantized = True, False, False, False

    def __init__(self, values: torch.Tensor) -> None:
        self.dtype, self.shape, self.nbytes = values.dtype, values.shape, values.nbytes
        self.memory = create("cuMemAlloc_v2", c_size_t(self.nbytes))
        self.pinned = create("cuMemHostAlloc", c_size_t(self.nbytes), 0)
        mirror = (ctypes.c_char * self.nbytes).from_address(self.pinned.value)
        self.mirror = torch.frombuffer(mirror, dtype=self.dtype).copy_(values)
        self.copy(self.memory, self.pinned)

    def copy(self, to: c_void_p, source: c_void_p) -> None:
        driver("cuMemcpyAsync", to, source, c_size_t(self.nbytes), Stream.current.handle)

    def values(self) -> set[float]:
        self.copy(self.pinned, self.memory)
        Stream.current.synchronize()
        return set(self.mirror.tolist())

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
        assert stream is Stream.current


def filled(value: float, count: int = COUNT) -> DeviceTensor:
    return DeviceTensor(torch.full((count,), float(value)))


@pytest.mark.parametrize("copy_engine", ["y", "n"])
def test_calls_follow_the_current_stream(copy_engine: str, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("UCC_TL_CUDA_ALLTOALL_USE_COPY_ENGINE", copy_engine)
    monkeypatch.setattr(_tensors, "PLAIN_TYPES", (DeviceTensor,))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _device: Stream.current)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)

    def body(rank: int, size: int) -> None:
        driver("cuInit", 0)
        driver("cuCtxSetCurrent", create("cuDevicePrimaryCtxRetain", 0))
        Stream.current = Stream()
        backend, other = dist.group.WORLD._get_backend(DEVICE), 1 - rank

        whole = filled(-1, size * COUNT)
        backend.all_to_all_single(whole, filled(rank, size * COUNT), [], [])
        assert whole.values() == {0, 1}
        blocks = [filled(-1), filled(-1)]
        backend.alltoall(blocks, [filled(10 * rank + peer) for peer in range(size)])
        assert [block.values() for block in blocks] == [{rank}, {10 + rank}]
        backend.allgather([blocks], [filled(rank + 5)])
        assert [block.values() for block in blocks] == [{5}, {6}]

        work = backend.allreduce_coalesced(totals := [filled(rank + 1), filled(rank + 2)])
        Stream.current = Stream()
        work.wait()
        assert [total.values() for total in totals] == [{3}, {5}]

        received = filled(-1)
        for work in [backend.send([filled(rank)], other, 0), backend.recv([received], other, 0)]:
            work.wait()
        assert received.values() == {other}
        dist.barrier()

    ranks.run(2, body)
