"""Checks CUDA tensors in both flows. It needs no pytest, since scripts/gpu-check runs it too.

With the argument ``cpu`` it makes the same calls on CPU tensors.
"""

import contextlib
import functools
import os
import sys
from collections.abc import Callable
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor

import ranks
import ucc_rs

COUNT = 1 << 18


def either(name: str, older_name: str) -> Callable[[Tensor, Tensor], object]:
    """A function of torch.distributed that PyTorch 2.11 knows only by its older name."""
    return getattr(dist, name, None) or getattr(dist, older_name)


def side_stream(device: str) -> contextlib.AbstractContextManager[object]:
    return torch.cuda.stream(torch.cuda.Stream()) if device == "cuda" else contextlib.nullcontext()


def check_on_current_stream(device: str, rank: int, size: int) -> None:
    def late(values: Tensor) -> Tensor:
        """A tensor that gets ``values`` only after the current stream has been busy for a while."""
        source = values.to(device)
        tensor = torch.zeros_like(source)
        if device == "cuda":
            torch.cuda._sleep(20_000_000)
        return tensor.copy_(source)

    def table(owner: int) -> Tensor:
        return torch.arange(size * COUNT, dtype=torch.float32).view(size, COUNT) + owner

    def check(tensor: Tensor, expected: Tensor) -> None:
        torch.testing.assert_close(tensor.cpu(), expected, rtol=0, atol=0)

    tables = torch.stack([table(owner) for owner in range(size)])
    output = torch.empty(size, COUNT, device=device)

    dist.all_to_all_single(output, source := late(table(rank)))
    source.zero_()  # Later work on the stream may reuse the input at once.
    check(output, tables[:, rank])
    blocks = [torch.empty(COUNT, device=device) for _ in range(size)]
    dist.all_to_all(blocks, [late(row) for row in table(rank)])
    check(torch.stack(blocks), tables[:, rank])
    either("all_gather_single", "all_gather_into_tensor")(output.view(-1), late(table(rank)[0]))
    check(output, tables[:, 0])
    either("reduce_scatter_single", "reduce_scatter_tensor")(output[0], late(table(rank)).view(-1))
    check(output[0], tables.sum(0)[rank])
    dist.broadcast(strided := late(table(rank)).t(), 1)
    check(strided, table(1).t())

    work = dist.all_reduce(total := late(table(rank)), async_op=True)
    with side_stream(device):
        work.wait()
        check(total, tables.sum(0))
    future = dist.all_reduce(late(table(rank)), async_op=True).get_future()
    check(future.wait()[0], tables.sum(0))

    after, before = (rank + 1) % size, (rank - 1) % size
    calls = [
        dist.P2POp(dist.isend, late(table(rank)), after),
        dist.P2POp(dist.irecv, output, before),
    ]
    for work in dist.batch_isend_irecv(calls):
        work.wait()
    check(output, table(before))
    dist.barrier()

    # A call that repeats, with the host ahead of the GPU, and on other tensors on one rank only.
    same, sums = torch.empty(size, COUNT, device=device), []
    for step in range(4):
        tensor = late(table(rank) + step) if rank == 0 else same.copy_(table(rank) + step)
        dist.all_reduce(tensor, async_op=True).wait()
        sums.append(tensor.clone())
    for step, total in enumerate(sums):
        check(total, tables.sum(0) + size * step)

    # The allocator must not hand out the input while the group's stream has yet to read it.
    work = dist.all_to_all_single(output, late(table(rank)), async_op=True)
    torch.full_like(output, -1)
    work.wait()
    check(output, tables[:, rank])


def check_graph(rank: int, size: int) -> None:
    total, graph = torch.zeros(COUNT, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        dist.all_reduce(total, async_op=True).wait()
    for step in range(3):
        total.fill_(rank + step)
        graph.replay()
        assert set(total.tolist()) == {sum(range(size)) + size * step}


def body(device: str, rank: int, size: int) -> None:
    if device == "cuda":
        torch.cuda.set_device(rank % torch.cuda.device_count())
    check_on_current_stream(device, rank, size)
    with side_stream(device):
        check_on_current_stream(device, rank, size)
    if device == "cuda":
        check_graph(rank, size)


def main(device: str = "cuda") -> None:
    settings = ["UCC_TL_CUDA_USE_COPY_ENGINE", "UCC_TL_CUDA_ALLTOALL_USE_COPY_ENGINE"]
    for flow, answer in [("copy engine", "y"), ("executor", "n")]:
        # CUDA tensors go through the group's buffer, and then are read in place.
        for limit in ["32M", "0"] if device == "cuda" else ["0"]:
            variables = {**dict.fromkeys(settings, answer), "UCC_TORCH_REPEAT_MAX": limit}
            with mock.patch.dict(os.environ, variables):
                ranks.run(2, functools.partial(body, device))
        print(f"PyTorch {torch.__version__}, {device}, {flow}: passed", flush=True)


if __name__ == "__main__":
    ucc_rs.register()
    main(*sys.argv[1:])
