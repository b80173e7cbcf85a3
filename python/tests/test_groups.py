"""Making and closing groups, and what happens when a rank fails."""

import os
import signal
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import ranks
import ucc_rs
from ucc_rs import CommunicationError, _group

SHORT = timedelta(milliseconds=300)


def sum_of_ranks(group: dist.ProcessGroup | None = None) -> int:
    dist.all_reduce(total := torch.tensor(dist.get_rank()), group=group)
    return int(total)


def die() -> None:
    os.kill(os.getpid(), signal.SIGKILL)


def test_subgroups() -> None:
    def body(rank: int, _size: int) -> None:
        members = [[0, 1], [1, 2], [0, 2], [1], [0, 1, 2], [1, 2]]
        for group, its_ranks in [(dist.new_group(listed), listed) for listed in members]:
            if rank in its_ranks:
                assert dist.get_backend(group) == "ucc_rs"
                assert sum_of_ranks(group) == sum(its_ranks)
                dist.broadcast(last := torch.tensor(rank), its_ranks[-1], group)
                assert last == its_ranks[-1]
                dist.destroy_process_group(group)
                with pytest.raises(ValueError, match="destroyed"):
                    group.allreduce([last])
        assert sum_of_ranks() == 3

    ranks.run(3, body)


def test_a_store_serves_one_group_after_another() -> None:
    def body(rank: int, store: dist.Store) -> None:
        ucc_rs.register("ucc_alias", whole_group=True)
        for backend in ["ucc_rs", "ucc_rs", "cpu:ucc_rs", "ucc_alias", "gloo"]:
            dist.init_process_group(backend, store=store, rank=rank, world_size=2)
            assert sum_of_ranks() == sum_of_ranks(dist.new_group(backend="ucc_rs")) == 1
            dist.destroy_process_group()

    ranks.run_bare(2, body)


def test_setting_up_fails_with_the_cause() -> None:
    def body(rank: int, store: dist.Store) -> None:
        def join(name: str, timeout: timedelta = ranks.TIMEOUT) -> None:
            own = dist.PrefixStore(name, store)
            dist.init_process_group("ucc_rs", store=own, rank=rank, world_size=2, timeout=timeout)

        os.environ["UCC_TLS"] = ["shm", "all"][rank]
        with pytest.raises(CommunicationError, match="UCC_TLS differs"):
            join("differs")
        os.environ["UCC_TIMEOUT"] = "soon"
        with pytest.raises(CommunicationError, match="UCC_TIMEOUT"):
            join("bad value")
        del os.environ["UCC_TIMEOUT"]
        if rank == 0:
            with pytest.raises(CommunicationError, match="rank 1 did not join"):
                join("alone", SHORT)

    ranks.run_bare(2, body)


@pytest.mark.parametrize("how", ["blocking", "wait", "future"])
def test_a_dead_rank_is_named(how: str) -> None:
    def body(rank: int, _size: int) -> None:
        if rank == 1:
            die()
        calls = {
            "blocking": lambda: dist.all_reduce(torch.ones(9)),
            "wait": lambda: dist.irecv(torch.ones(9), 1).wait(),
            "future": lambda: dist.all_reduce(torch.ones(9), async_op=True).get_future().wait(),
        }
        with pytest.raises(RuntimeError, match="rank 1"):
            calls[how]()
        with pytest.raises(dist.DistBackendError) as later:
            dist.barrier()
        assert (later.value.kind, later.value.rank) == ("PeerLost", 1)

    ranks.run(3, body, dying=[1])


def test_a_subgroup_names_the_global_rank_and_survivors_go_on() -> None:
    def body(rank: int, _size: int) -> None:
        doomed, survivors = dist.new_group([1, 2]), dist.new_group([0, 1])
        if rank == 2:
            die()
        if rank == 1:
            with pytest.raises(CommunicationError, match="global rank 2") as raised:
                sum_of_ranks(doomed)
            assert raised.value.rank == 2
        assert sum_of_ranks(survivors) == 1

    ranks.run(3, body, dying=[2])


def test_timeouts_and_mismatches_fail_only_their_group() -> None:
    def body(rank: int, _size: int) -> None:
        slow, direct, unheard, mismatched = (dist.new_group() for _ in range(4))
        unheard.set_timeout(SHORT)
        if rank == 0:
            (options := dist.BarrierOptions()).timeout = SHORT
            for call in [
                lambda: slow.barrier(options).wait(),
                lambda: direct.barrier(timeout=SHORT).wait(),
                lambda: sum_of_ranks(unheard),
            ]:
                with pytest.raises(CommunicationError, match="rank 1") as raised:
                    call()
                assert raised.value.kind == "TimedOut"
        with pytest.raises(CommunicationError) as raised:
            dist.all_reduce(torch.ones(1 + rank), group=mismatched)
        assert raised.value.kind == "Mismatch"
        assert sum_of_ranks() == 1

    ranks.run(2, body)


def test_abort_and_closing_stop_running_calls() -> None:
    def body(rank: int, _size: int) -> None:
        aborted, closed = dist.new_group(), dist.new_group()
        if rank == 0:
            aborted.abort()
        else:
            with pytest.raises(CommunicationError, match="rank 0 aborted"):
                sum_of_ranks(aborted)
        _group.GRACE_SECONDS = 0.1
        works = [dist.irecv(torch.empty(1), 1 - rank, closed)]
        works.append(dist.isend(torch.empty(1 << 23), 1 - rank, closed, tag=1))
        dist.barrier()
        dist.destroy_process_group(closed)
        for work in works:
            with pytest.raises(CommunicationError, match="closed the process group"):
                work.wait()

    ranks.run(2, body)
