"""What programs rely on Gloo for, beyond its collectives."""

import multiprocessing
import os
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _set_pg_timeout

import marks
import ranks
from ucc_rs import CommunicationError

SHORT = timedelta(milliseconds=300)
LENGTHS = [0, 1, 1000, 1 << 20]


@marks.each_route
def test_receives_from_any_rank_keep_each_senders_order(whole_group: bool) -> None:
    def body(rank: int, _size: int) -> None:
        early = dist.irecv(first := torch.zeros(1), tag=1) if rank == 0 else None
        dist.all_reduce(torch.ones(1))
        if rank > 0:
            sends = [dist.isend(torch.full((n,), rank + 0.0), 0) for n in LENGTHS]
            dist.barrier()
            assert all(send.wait() for send in sends)
            if rank == 2:
                dist.send(torch.ones(1), 0, tag=1)
            return
        dist.barrier()
        lengths: dict[int, list[int]] = {1: [], 2: []}
        for _ in range(2 * len(LENGTHS)):
            source = dist.recv(room := torch.zeros(max(LENGTHS)))
            lengths[source].append(length := int(room.count_nonzero()))
            assert room[:length].eq(source).all()
        assert lengths == {1: LENGTHS, 2: LENGTHS}
        early.wait()
        assert (early._source_rank(), early.is_completed(), first) == (2, True, 1)

    ranks.run(3, body, whole_group=whole_group)


def test_a_receive_from_any_rank_lasts_while_a_sender_does() -> None:
    def body(rank: int, _size: int) -> None:
        if rank == 2:
            time.sleep(0.6)
            dist.send(torch.ones(1), 0)
        if rank > 0:
            os._exit(1)
        assert dist.recv(torch.empty(1)) == 2
        with pytest.raises(CommunicationError, match="is gone"):
            dist.recv(torch.empty(1))

    ranks.run(3, body, dying=[1, 2])


def test_a_rank_may_leave_with_a_receive_standing() -> None:
    def body(rank: int, _size: int) -> None:
        store, group = dist.distributed_c10d._get_default_store(), dist.new_group()
        if rank == 2:
            dist.irecv(torch.empty(1), group=group)
            dist.destroy_process_group(group)
            store.set("left", "")
        else:
            store.wait(["left"])
            (dist.send if rank else dist.recv)(value := torch.tensor(rank), 1 - rank, group)
            assert value == 1
        dist.barrier()

    ranks.run(3, body)


def test_arguments_may_have_torchs_names_and_timeouts_be_seconds() -> None:
    def body(rank: int, _size: int) -> None:
        world, both, mine = dist.group.WORLD, torch.zeros(2), torch.tensor([rank + 1.0])
        world.set_timeout(30.0)
        world._allgather_base(input=mine, output=both).wait(timeout=30.0)
        assert both.tolist() == [1, 2]
        send = world.send(tag=3, dstRank=1 - rank, tensors=[both * (rank + 1)])
        world.recv(tag=3, tensors=[got := torch.zeros(2)], srcRank=1 - rank).wait()
        send.wait()
        assert got.equal(both * (2 - rank))
        world.monitored_barrier(30.0)
        options = world._get_backend(torch.device("cpu")).options
        options._timeout = timedelta(seconds=31)
        assert world._get_backend(torch.device("cpu")).options._timeout.total_seconds() == 31

    ranks.run(2, body)


def test_a_receive_takes_a_shorter_message_and_no_longer_one() -> None:
    def body(rank: int, _size: int) -> None:
        for length in LENGTHS:
            for room in torch.zeros(length + 5), torch.zeros(length + 5, 2)[:, 0]:
                if rank == 0:
                    dist.send(torch.ones(length), 1)
                else:
                    dist.recv(room.fill_(7), 0)
                    assert room[:length].eq(1).all()
                    assert room[length:].eq(7).all()
        if rank == 0:
            dist.send(torch.ones(3), 1)
        with pytest.raises(CommunicationError, match="sent 12 bytes"):
            dist.recv(torch.ones(2), 1 - rank)

    ranks.run(2, body)


@marks.each_name
def test_the_timeout_of_a_transfer_counts_from_its_wait(backend: str) -> None:
    def body(rank: int, _size: int) -> None:
        group = dist.new_group()
        _set_pg_timeout(timedelta(seconds=1), group)
        assert group._get_backend(torch.device("cpu")).options._timeout == timedelta(seconds=1)
        large = torch.ones(1 << 22)
        receive = dist.irecv(stop := torch.zeros(1), 1 - rank, group)
        send = dist.isend(large, 1 - rank, group, tag=1)
        time.sleep(1.3)
        dist.barrier()
        dist.send(torch.ones(1), 1 - rank, group)
        dist.recv(large.clone(), 1 - rank, group, tag=1)
        assert receive.wait()
        assert send.wait()
        assert stop == 1
        dist.barrier()
        if rank == 0:
            with pytest.raises(CommunicationError, match=r"timed out after 1s.*any rank"):
                dist.recv(stop, group=group)
        dist.barrier()

    ranks.run(2, body, backend=backend)


@marks.each_route
def test_a_monitored_barrier_names_the_late_ranks(whole_group: bool) -> None:
    def body(rank: int, _size: int) -> None:
        one_late, two_late = dist.new_group(), dist.new_group()
        dist.monitored_barrier(timeout=ranks.TIMEOUT)
        if rank < 2:
            with pytest.raises(RuntimeError, match="Rank 2 failed to pass monitoredBarrier"):
                dist.monitored_barrier(one_late, timedelta(seconds=1))
        if rank == 0:
            with pytest.raises(RuntimeError, match="Ranks 1, 2 failed to pass"):
                dist.monitored_barrier(two_late, SHORT, wait_all_ranks=True)
        dist.barrier()

    ranks.run(3, body, whole_group=whole_group)


@marks.each_route
@marks.each_name
def test_detailed_debugging_compares_shapes(backend: str, whole_group: bool) -> None:
    def body(rank: int, _size: int) -> None:
        dist.set_debug_level(dist.DebugLevel.DETAIL)
        group = dist.new_group()
        model = torch.nn.parallel.DistributedDataParallel(
            torch.nn.Linear(4, 1), process_group=group
        )
        model(torch.full((1, 4), rank + 1.0)).sum().backward()
        assert model.module.weight.grad.eq(1.5).all()
        dist.all_gather_object(both := [None, None], "x" * rank, group)
        assert both == ["", "x"]
        with pytest.raises(RuntimeError, match="Detected mismatch between collectives"):
            dist.all_reduce(torch.ones((2, 3) if rank else (3, 2)), group=group)
        dist.barrier()

    ranks.run(2, body, backend=backend, whole_group=whole_group)


@marks.each_route
@pytest.mark.parametrize("hook", ["ALLREDUCE", "FP16_COMPRESS"])
def test_ddps_built_in_hooks(hook: str, whole_group: bool) -> None:
    def body(rank: int, _size: int) -> None:
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
        model._register_builtin_comm_hook(getattr(dist.BuiltinCommHookType, hook))
        for _ in range(3):
            model.zero_grad()
            model(torch.full((1, 4), rank + 1.0)).sum().backward()
            assert model.module.weight.grad.eq(1.5).all()

    ranks.run(2, body, whole_group=whole_group)


@pytest.mark.skipif(not hasattr(dist.ProcessGroup, "split_group"), reason="needs PyTorch 2.9")
@marks.each_route
def test_splitting_and_merging(whole_group: bool) -> None:
    def body(rank: int, _size: int) -> None:
        for _ in range(2):
            part = dist.group.WORLD.split_group([0, 2], group_name="even")
            assert (part is None) == (rank == 1)
            if part is not None:
                part.allreduce(total := torch.tensor(rank)).wait()
                assert (part.rank(), part.size(), part.group_name) == (rank // 2, 2, "even")
                assert total == 2
        alone = dist.group.WORLD.split_group([rank])
        store = dist.PrefixStore("merge", dist.distributed_c10d._get_default_store())
        merged = alone.merge_remote_group(store, 3, ranks.TIMEOUT, "merged")
        merged.allreduce(total := torch.tensor(rank)).wait()
        assert total == 3

    ranks.run(3, body, whole_group=whole_group)


def test_premul_sum() -> None:
    def body(rank: int, _size: int) -> None:
        for factor in 0.5, torch.tensor([0.5]):
            op, mine = dist._make_nccl_premul_sum(factor), torch.full((4,), 4.0 * rank + 2)
            dist.all_reduce(everywhere := mine.clone(), op)
            dist.reduce(at_root := mine.clone(), 1, op)
            dist.reduce_scatter_tensor(half := torch.empty(2), mine, op)
            dist.reduce_scatter(listed := torch.empty(2), list(mine.chunk(2)), op)
            assert torch.cat([everywhere, half, listed]).eq(4).all()
            assert at_root.eq(4 if rank else 2).all()
            assert mine.eq(4 * rank + 2).all()
            dist.all_reduce(loss := mine[0].clone(), op)
            assert loss == 4
        with pytest.raises(ValueError, match=r"cannot multiply torch\.int64"):
            dist.all_reduce(torch.tensor([1]), op)
        dist.barrier()

    ranks.run(2, body)


def test_a_forked_child_makes_groups_of_its_own() -> None:
    def child(rank: int, store: dist.Store) -> None:
        dist.destroy_process_group()
        dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=ranks.TIMEOUT)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
        model(torch.full((1, 4), rank + 1.0)).sum().backward()
        assert model.module.weight.grad.eq(1.5).all()
        dist.destroy_process_group()

    def body(rank: int, _size: int) -> None:
        standing = dist.irecv(torch.empty(1), 1 - rank).get_future()
        store = dist.PrefixStore("children", dist.distributed_c10d._get_default_store())
        fork = multiprocessing.get_context("fork")
        (process := fork.Process(target=child, args=(rank, store), daemon=True)).start()
        process.join(ranks.TIMEOUT.total_seconds())
        assert process.exitcode == 0
        dist.send(torch.ones(1), 1 - rank)
        assert standing.wait()[0] == 1

    ranks.run(2, body, backend="gloo")


@marks.each_route
def test_batches_of_sends_and_receives(whole_group: bool) -> None:
    def body(rank: int, _size: int) -> None:
        sent, received = torch.full((1 << 20,), rank + 1.0), torch.zeros(1 << 20)
        both = [dist.P2POp(dist.isend, sent, 1 - rank), dist.P2POp(dist.irecv, received, 1 - rank)]
        works = dist.batch_isend_irecv(both)
        while not all(work.is_completed() for work in works):
            time.sleep(0.001)
        assert received.eq(2 - rank).all()

    ranks.run(2, body, whole_group=whole_group)
