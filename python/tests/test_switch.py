"""Standing in for Gloo, falling back to it, and sharing a group with another backend."""

import os
import sys
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed import fake_pg  # noqa: F401  It registers "fake".

import marks
import ranks
import ucc_rs
from ranks import is_ours
from ucc_rs._release import HAS_PYTHON_BACKENDS

PROGRAM = """
import os, sys, torch, torch.distributed as dist
attempt, rank = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), int(os.environ["RANK"])
if (attempt, rank) == (0, 1):
    import time
    time.sleep(1)
    os._exit(1)
dist.init_process_group("gloo")
dist.all_reduce(total := torch.tensor(rank + 1))
if rank == 0:
    print(attempt, dist.get_backend(), type(dist.group.WORLD).__name__, int(total))
dist.destroy_process_group()
"""


def start(backend: str | None, rank: int, store: dist.Store, size: int = 2) -> list[str]:
    """Make the default group, check that it works, and return the package's warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        dist.init_process_group(
            backend, store=store, rank=rank, world_size=size, timeout=ranks.TIMEOUT
        )
    dist.all_reduce(total := torch.ones(1))
    assert total == size
    return [text for it in caught if (text := str(it.message)).startswith("ucc_rs")]


def train_a_step() -> torch.nn.parallel.DistributedDataParallel:
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1, bias=False))
    model(torch.full((1, 4), dist.get_rank() + 1.0)).sum().backward()
    assert model.module.weight.grad.eq(1.5).all()
    return model


def test_the_variable_switches_an_unchanged_job_that_restarts(tmp_path: Path) -> None:
    (program := tmp_path / "program.py").write_text(PROGRAM)
    output = ranks.torchrun("--max-restarts=1", program, UCC_TORCH_REPLACE="gloo")
    assert output == "1 gloo UccProcessGroup 3\n"


def test_another_value_of_the_variable_is_reported(
    monkeypatch: pytest.MonkeyPatch, caplog: pytest.LogCaptureFixture
) -> None:
    monkeypatch.setenv("UCC_TORCH_REPLACE", "nccl")
    ucc_rs._autoload()
    assert "only gloo can be replaced" in caplog.text


@marks.each_route
def test_every_way_to_ask_for_gloo(whole_group: bool) -> None:
    def body(rank: int, store: dist.Store) -> None:
        assert not start("ucc_rs", rank, store)
        assert not is_ours(dist.new_group(backend="gloo"))
        dist.barrier()
        dist.destroy_process_group()
        ucc_rs.register("gloo", whole_group=whole_group)
        default = [] if torch.accelerator.current_accelerator() else [None]
        for backend in ["gloo", "cpu:gloo", "cpu:gloo,cuda:gloo", *default]:
            assert not start(backend, rank, store)
            groups = [dist.group.WORLD, dist.new_group(), dist.new_group(backend="gloo")]
            groups.append(dist.init_device_mesh("cpu", (1, 2)).get_group(1))
            assert all(map(is_ours, groups))
            assert dist.get_backend(groups[2]) == "gloo"
            assert isinstance(groups[2]._get_backend(torch.device("cpu")), dist.ProcessGroupGloo)
            logged = train_a_step()._get_ddp_logging_data()["backend_name"]
            assert not whole_group or logged == groups[0].name() == "gloo"
            dist.destroy_process_group()

    ranks.run_bare(2, body)


@pytest.mark.parametrize("cause", ["no transport", "UCC_TIMEOUT", "_native"])
def test_all_ranks_fall_back_with_one_warning(cause: str) -> None:
    def body(rank: int, store: dist.Store) -> None:
        ucc_rs.register("gloo")
        if cause == "no transport":
            os.environ.update(UCC_TLS="shm", UCC_NODE_ID=str(rank // 2))
        elif rank == 2 and cause == "UCC_TIMEOUT":
            os.environ["UCC_TIMEOUT"] = "soon"
        elif rank == 2:
            for name in ("_group", "_native"):
                vars(ucc_rs).pop(name, None)
                sys.modules.pop(f"ucc_rs.{name}", None)
            sys.modules["ucc_rs._native"] = None
        warned = start("gloo", rank, store, size=3)
        assert not is_ours(dist.group.WORLD)
        assert len(warned) == (rank == 0)
        assert all("fall back to Gloo" in text and cause in text for text in warned)
        within_node = dist.new_group([0, 1])
        assert rank == 2 or is_ours(within_node)
        dist.barrier()

    ranks.run_bare(3, body)


@pytest.mark.parametrize("backends", ["cpu:gloo,cuda:fake", "cuda:fake,cpu:gloo"])
def test_the_switch_takes_the_host_half_of_a_group_or_warns(backends: str) -> None:
    def body(rank: int, store: dist.Store) -> None:
        ucc_rs.register("gloo")
        warned = start(backends, rank, store)
        assert is_ours(dist.group.WORLD) == HAS_PYTHON_BACKENDS
        assert len(warned) == (rank == 0 and not HAS_PYTHON_BACKENDS)
        assert "Fake" in type(dist.group.WORLD._get_backend(torch.device("cuda"))).__name__
        if HAS_PYTHON_BACKENDS:
            train_a_step()
        dist.all_reduce(torch.ones(1))

    ranks.run_bare(2, body)


def test_a_mixed_string_is_honoured_or_warned_of() -> None:
    def body(rank: int, store: dist.Store) -> None:
        assert not start("cpu:gloo,cuda:ucc_rs", rank, store)
        assert not is_ours(dist.group.WORLD)
        with torch.profiler.profile() as profile:
            train_a_step()
            dist.all_gather_into_tensor(both := torch.empty(2), torch.tensor([rank + 0.0]))
        assert both.tolist() == [0, 1]
        assert {it.name.split(":")[0] for it in profile.events()} & {"gloo", "ucc_rs"} == {"gloo"}
        dist.destroy_process_group()
        assert len(start("cpu:ucc_rs,cuda:gloo", rank, store)) == (not HAS_PYTHON_BACKENDS)
        assert is_ours(dist.group.WORLD)

    ranks.run_bare(2, body)
