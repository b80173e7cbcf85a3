"""Times Gloo and ucc_rs by turns in one job, and prints a Markdown table.

torchrun --standalone --nproc-per-node 2 python/benchmarks/against_gloo.py
"""

import argparse
import functools
import math
import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

import ucc_rs

Call = Callable[[], object]

# Older releases have only the older names.
ALL_GATHER = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
REDUCE_SCATTER = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def all_reduce(count: int, group: dist.ProcessGroup) -> Call:
    return functools.partial(dist.all_reduce, torch.zeros(count), group=group)


def all_to_all_single(count: int, group: dist.ProcessGroup) -> Call:
    count += -count % group.size()
    return functools.partial(
        dist.all_to_all_single, torch.ones(count), torch.ones(count), group=group
    )


def all_gather_single(count: int, group: dist.ProcessGroup) -> Call:
    block = torch.ones(math.ceil(count / group.size()))
    return functools.partial(ALL_GATHER, block.repeat(group.size()), block, group)


def reduce_scatter_single(count: int, group: dist.ProcessGroup) -> Call:
    block = torch.ones(math.ceil(count / group.size()))
    whole = block.repeat(group.size())
    return functools.partial(REDUCE_SCATTER, block, whole, group=group)


def all_reduce_async(count: int, group: dist.ProcessGroup) -> Call:
    tensor = torch.zeros(count)
    return lambda: dist.all_reduce(tensor, group=group, async_op=True).wait()


def all_reduce_future(count: int, group: dist.ProcessGroup) -> Call:
    tensor = torch.zeros(count)
    return lambda: dist.all_reduce(tensor, group=group, async_op=True).get_future().wait()


OPERATIONS = {
    operation.__name__: operation
    for operation in [
        all_reduce,
        all_to_all_single,
        all_gather_single,
        reduce_scatter_single,
        all_reduce_async,
        all_reduce_future,
    ]
}


def turn(call: Call, repeats: int) -> float:
    """The slowest rank's median time for a call, in seconds."""
    call()
    dist.barrier()
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    median = torch.tensor(statistics.median(times), dtype=torch.float64)
    dist.all_reduce(median, dist.ReduceOp.MAX)
    return float(median)


def compare(calls: list[Call], turns: int, seconds: float) -> list[float]:
    """For each call, the median of its turns."""
    repeats = [max(5, math.ceil(seconds / turn(call, 5))) for call in calls]
    rounds = [list(map(turn, calls, repeats)) for _ in range(turns)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def size_name(size: int) -> str:
    units = [("MiB", 1 << 20), ("KiB", 1 << 10), ("B", 1)]
    return next(f"{size // scale} {unit}" for unit, scale in units if size % scale == 0)


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--operations", nargs="+", choices=OPERATIONS, default=list(OPERATIONS))
    sizes = [8, 4 << 10, 64 << 10, 1 << 20, 8 << 20]
    parser.add_argument(
        "--bytes", nargs="+", type=positive, default=sizes, help="of the larger tensor"
    )
    parser.add_argument("--turns", type=positive, default=7)
    parser.add_argument("--turn-ms", type=positive, default=30)
    parser.add_argument(
        "--whole-group", action=argparse.BooleanOptionalAction, help="see ucc_rs.register"
    )
    arguments = parser.parse_args()

    ucc_rs.register(whole_group=arguments.whole_group)
    dist.init_process_group("ucc_rs")
    groups = [dist.new_group(backend="gloo"), dist.group.WORLD]
    show = functools.partial(print, flush=True) if dist.get_rank() == 0 else str
    show(f"PyTorch {torch.__version__}, {dist.get_world_size()} ranks, float32\n")
    show("| Call | Tensor | Gloo, µs | ucc_rs, µs | Ratio |\n|---|---:|---:|---:|---:|")
    for name in arguments.operations:
        for size in arguments.bytes:
            calls = [OPERATIONS[name](math.ceil(size / 4), group) for group in groups]
            gloo, ours = (
                1e6 * it for it in compare(calls, arguments.turns, arguments.turn_ms / 1e3)
            )
            show(f"| {name} | {size_name(size)} | {gloo:.0f} | {ours:.1f} | {gloo / ours:.1f} |")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
