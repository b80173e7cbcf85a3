"""Times bfloat16 collectives through torch.distributed, by turns with another backend.

scripts/gpu-check runs it, against NCCL where each rank has a GPU.
"""

import argparse
import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

import ranks
import ucc_rs

TURNS = 5
CALLS_PER_TURN = 5

Call = Callable[[Tensor, Tensor, dist.ProcessGroup | None], object]
"""Gets an output, a source and a group."""

CALLS: dict[str, Call] = {
    "alltoall": lambda output, source, group: dist.all_to_all_single(output, source, group=group),
    "allreduce": lambda output, _, group: dist.all_reduce(output, group=group),
}


def turn(call: Call, output: Tensor, source: Tensor, group: dist.ProcessGroup | None) -> float:
    """Microseconds per call on the slowest rank, with the calls queued one behind the other."""

    def settle() -> None:
        if output.is_cuda:
            torch.cuda.synchronize()

    output.copy_(source)
    settle()
    dist.all_reduce(torch.zeros(1))
    start = time.perf_counter()
    for _ in range(CALLS_PER_TURN):
        call(output, source, group)
    settle()
    mean = torch.tensor([(time.perf_counter() - start) * 1e6 / CALLS_PER_TURN])
    dist.all_reduce(mean, dist.ReduceOp.MAX)
    return mean.item()


def measure(options: argparse.Namespace, rank: int, size: int) -> None:
    if options.device == "cuda":
        torch.cuda.set_device(rank % torch.cuda.device_count())
    groups: dict[str, dist.ProcessGroup | None] = {"ucc_rs": None}
    if options.vs:
        groups[options.vs] = dist.new_group(backend=options.vs)

    def show(*cells: str) -> None:
        if rank == 0:
            print("".join(f"{cell:>14}" for cell in cells), flush=True)

    show("Collective", "Tensor, bytes", *(f"{name}, us" for name in groups))
    for name, call in CALLS.items():
        for count in (-(-length // (2 * size)) * size for length in options.bytes):
            # Sums of 0 and 1 are exact in bfloat16.
            ramp = torch.arange(count, device=options.device)
            sources = [(ramp % (owner + 2) == 0).bfloat16() for owner in range(size)]
            blocks = [source.view(size, -1)[rank] for source in sources]
            expected = torch.cat(blocks) if name == "alltoall" else torch.stack(sources).sum(0)
            source, output = sources[rank], torch.empty_like(expected)
            for backend, group in groups.items():
                call(output.copy_(source), source, group)
                assert torch.equal(output, expected), f"wrong result of {name} from {backend}"
            turns = [
                [turn(call, output, source, it) for it in groups.values()] for _ in range(TURNS)
            ]
            medians = map(statistics.median, zip(*turns, strict=True))
            show(name, str(2 * count), *(f"{median:.1f}" for median in medians))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--vs", metavar="BACKEND", help="such as nccl")
    parser.add_argument("--bytes", type=int, nargs="+", default=[1 << n for n in range(12, 29, 4)])
    options = parser.parse_args()
    ucc_rs.register()
    ranks.run(options.ranks, lambda rank, size: measure(options, rank, size))
