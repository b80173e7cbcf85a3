"""What the profiler, execution traces, dispatch modes and hooks see of calls."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import marks
import ranks
from ucc_rs._release import HAS_PYTHON_BACKENDS

PERFTEST = os.environ.get("UCC_TEST_PERFTEST", "")
needs_perftest = pytest.mark.skipif(not PERFTEST, reason="needs UCC_TEST_PERFTEST")


@marks.each_route
def test_the_profiler_sees_each_call(whole_group: bool) -> None:
    def body(rank: int, _size: int) -> None:
        with torch.profiler.profile(record_shapes=True) as profile:
            dist.all_reduce(torch.ones(2, 3))
            dist.all_to_all_single(torch.ones(4), torch.ones(4), async_op=True).wait()
            (dist.send if rank else dist.recv)(torch.ones(5), 1 - rank)
        events = [(it.name, it.input_shapes) for it in profile.events() if "ucc_rs:" in it.name]
        assert events == [
            ("ucc_rs:all_reduce", [[2, 3]]),
            ("ucc_rs:all_to_all", [[4]]),
            ("ucc_rs:send" if rank else "ucc_rs:recv", [[5]]),
        ]

    ranks.run(2, body, whole_group=whole_group)


@pytest.mark.skipif(not HAS_PYTHON_BACKENDS, reason="needs PyTorch 2.14")
def test_dispatch_modes_and_hooks_see_calls() -> None:
    from torch.distributed.tensor.debug import CommDebugMode

    def body(_rank: int, _size: int) -> None:
        with CommDebugMode() as mode:
            dist.all_reduce(total := torch.ones(1))
        assert (mode.get_total_counts(), total) == (1, 2)
        dist.group.WORLD.register_pre_hook(0, (seen := []).append)
        dist.all_reduce(total)
        assert (len(seen), total) == (1, 4)

    ranks.run(2, body)


ONCE = "allreduce bcast reduce allgather gather scatter reduce_scatter alltoallv send recv"
RECORDED = dict.fromkeys(ONCE.split(), 1) | {"barrier": 2}


def record(folder: Path, subgroup: dist.ProcessGroup | None = None) -> None:
    """Trace each kind of call on 3 ranks."""
    rank = dist.get_rank()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    observer = torch.profiler.ExecutionTraceObserver()
    observer.register_callback(str(folder / f"rank{rank}.json")).start()
    model(torch.ones(1, 4)).sum().backward()
    dist.broadcast(torch.ones(3, dtype=torch.int64), 1)
    dist.reduce(torch.ones(7), 2)
    dist.all_gather(list(torch.ones(3, 2)), torch.ones(2), async_op=True).wait()
    dist.gather(torch.ones(9), list(torch.ones(3, 9)) if rank == 1 else None, 1)
    dist.scatter(torch.ones(8), list(torch.ones(3, 8)) if rank == 2 else None, 2)
    dist.reduce_scatter_tensor(torch.ones(4), torch.ones(12))
    dist.all_to_all_single(torch.ones(3 + 3 * rank, 2), torch.ones(6, 2), [1 + rank] * 3, [1, 2, 3])
    if rank == 0:
        dist.send(torch.ones(11), 2, tag=4)
    if rank == 2:
        dist.recv(torch.ones(20), 0, tag=4)
    if subgroup is not None and rank > 0:
        dist.all_reduce(torch.ones(13, dtype=torch.bfloat16), group=subgroup)
    dist.monitored_barrier()
    dist.barrier()
    observer.unregister_callback()


def replayed_calls(folder: Path) -> dict[str, int]:
    """How many calls of each kind ``ucc_perftest replay`` makes."""
    command = [PERFTEST, "replay", folder, "--iterations=1", "--memory=host", "--format=json"]
    report = json.loads(subprocess.check_output(command, timeout=ranks.WATCHDOG_SECONDS))
    return {it["collective"]: it["calls"] for it in report["collectives"]}


@needs_perftest
@marks.each_route
def test_an_execution_trace_is_replayed(whole_group: bool, tmp_path: Path) -> None:
    ranks.run(
        3,
        lambda *_: record(tmp_path, dist.new_group([1, 2])),
        backend="gloo",
        whole_group=whole_group,
    )
    assert '"ucc:all_reduce"' in (tmp_path / "rank0.json").read_text()
    assert replayed_calls(tmp_path) == RECORDED | {"allreduce": 2}


@needs_perftest
def test_an_execution_trace_of_gloo_is_replayed(tmp_path: Path) -> None:
    def body(rank: int, store: dist.Store) -> None:
        dist.init_process_group("gloo", store=store, rank=rank, world_size=3, timeout=ranks.TIMEOUT)
        record(tmp_path)
        dist.destroy_process_group()

    ranks.run_bare(3, body)
    assert '"ucc:' not in (tmp_path / "rank0.json").read_text()
    assert replayed_calls(tmp_path) == RECORDED


@pytest.mark.skipif(not HAS_PYTHON_BACKENDS, reason="needs PyTorch 2.14")
def test_torchs_check_for_nan_sees_calls(monkeypatch: pytest.MonkeyPatch) -> None:
    def body(_rank: int, _size: int) -> None:
        with pytest.raises(RuntimeError, match="NaN"):
            dist.all_reduce(torch.tensor([float("nan")]))

    monkeypatch.setenv("TORCH_DIST_NAN_CHECK", "1")
    ranks.run(2, body, backend="gloo")
