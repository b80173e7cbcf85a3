"""Checks CUDA tensors in both flows. It needs no pytest, since scripts/gpu-check runs it too."""

import os

import torch
import torch.distributed as dist
from torch import Tensor

import ranks
import ucc_rs

COUNT = 1 << 18


def late(values: Tensor) -> Tensor:
    """A tensor that gets ``values`` only after the current stream has been busy for a while."""
    source = values.cuda()
    tensor = torch.zeros_like(source)
    torch.cuda._sleep(20_000_000)
    return tensor.copy_(source)


def check_on_current_stream(rank: int, size: int) -> None:
    def table(owner: int) -> Tensor:
        return torch.arange(size * COUNT, dtype=torch.float32).view(size, COUNT) + owner

    def check(tensor: Tensor, expected: Tensor) -> None:
        torch.testing.assert_close(tensor.cpu(), expected, rtol=0, atol=0)

    tables = torch.stack([table(owner) for owner in range(size)])
    output = torch.empty(size, COUNT, device="cuda")

    dist.all_to_all_single(output, source := late(table(rank)))
    source.zero_()  # Later work on the stream may reuse the input at once.
    check(output, tables[:, rank])
    blocks = [torch.empty(COUNT, device="cuda") for _ in range(size)]
    dist.all_to_all(blocks, [late(row) for row in table(rank)])
    check(torch.stack(blocks), tables[:, rank])
    dist.all_gather_single(output.view(-1), late(table(rank)[0]))
    check(output, tables[:, 0])
    dist.reduce_scatter_single(output[0], late(table(rank)).view(-1))
    check(output[0], tables.sum(0)[rank])
    dist.broadcast(strided := late(table(rank)).t(), 1)
    check(strided, table(1).t())

    work = dist.all_reduce(total := late(table(rank)), async_op=True)
    with torch.cuda.stream(torch.cuda.Stream()):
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


def body(rank: int, size: int) -> None:
    torch.cuda.set_device(rank % torch.cuda.device_count())
    check_on_current_stream(rank, size)
    with torch.cuda.stream(torch.cuda.Stream()):
        check_on_current_stream(rank, size)


if __name__ == "__main__":
    ucc_rs.register()
    for flow, setting in [("copy engine", "y"), ("executor", "n")]:
        os.environ["UCC_TL_CUDA_USE_COPY_ENGINE"] = setting
        os.environ["UCC_TL_CUDA_ALLTOALL_USE_COPY_ENGINE"] = setting
        ranks.run(2, body)
        print(f"PyTorch {torch.__version__}, {flow}: passed", flush=True)
