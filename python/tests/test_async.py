"""Work handles, futures, and progress in the background."""

import contextlib
import gc
import sys
import threading
import time
import weakref
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import ranks
import ucc_rs
from ucc_rs import _group

LARGE = 1 << 20


def test_calls_move_while_their_rank_is_elsewhere() -> None:
    def body(rank: int, _size: int) -> None:
        store = dist.distributed_c10d._get_default_store()
        work = dist.all_reduce(tensor := torch.ones(LARGE), async_op=True)
        if rank == 0:
            store.wait(["done"])
        work.wait()
        store.set("done", "")
        assert tensor.eq(2).all()
        assert work.is_completed()
        assert work.result()[0].data_ptr() == tensor.data_ptr()

    ranks.run(2, body)


def test_idle_threads_sleep() -> None:
    def wakeups() -> list[str]:
        tasks = Path("/proc/self/task").iterdir()
        ours = [task for task in tasks if (task / "comm").read_text() == "ucc-progress\n"]
        return [(task / "status").read_text().split("voluntary_ctxt", 1)[1] for task in ours]

    def body(_rank: int, _size: int) -> None:
        dist.all_reduce(torch.ones(LARGE), async_op=True).get_future().wait()
        before = None
        while before != (before := wakeups()):
            time.sleep(0.3)
        assert len(before) == 1

    ranks.run(2, body)


def test_waiting_releases_the_gil() -> None:
    def body(rank: int, _size: int) -> None:
        # Rank 1 joins the allreduce only after a message from rank 0's other thread.
        if rank == 0:
            threading.Timer(0.1, dist.send, (torch.ones(1), 1)).start()
        else:
            dist.recv(torch.empty(1), 0)
        dist.all_reduce(tensor := torch.ones(1))
        assert tensor == 2

    ranks.run(2, body)


def test_futures_end_in_any_order_and_may_wait_for_each_other() -> None:
    def reduce_again(future: torch.futures.Future) -> torch.Tensor:
        return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

    def body(rank: int, _size: int) -> None:
        late = dist.irecv(torch.empty(1), 1 - rank, tag=2**31 - 1).get_future()
        for _ in range(20):
            first = dist.all_reduce(torch.ones(LARGE // 8), async_op=True).get_future()
            assert first.then(reduce_again).wait().eq(4).all()
        assert not late.done()
        dist.barrier()
        dist.send(torch.tensor([rank + 0.0]), 1 - rank, tag=2**31 - 1)
        assert late.wait()[0] == 1 - rank

    ranks.run(2, body)


def test_dropped_handles_keep_their_tensors_until_the_end_and_no_longer() -> None:
    def body(rank: int, _size: int) -> None:
        if rank == 0:
            for number in range(20):
                dist.isend(torch.full((LARGE // 8,), number), 1)
            gc.collect()
        dist.barrier()
        for number in range(20 if rank == 1 else 0):
            assert dist.recv(received := torch.empty(LARGE // 8, dtype=torch.int64), 0) == 0
            assert received.eq(number).all()

        dist.all_reduce(strided := torch.ones(LARGE, 2)[:, 0], async_op=True)
        dist.barrier(async_op=True).wait()
        assert strided.eq(2).all()

        alive = weakref.WeakSet()
        for _ in range(200):
            alive.add(tensor := torch.ones(1))
            dist.all_reduce(tensor, async_op=True)
            dist.all_reduce(torch.ones(1))
        assert len(alive) < 50

    ranks.run(2, body)


@contextlib.contextmanager
def interrupted(error: type[BaseException], native_method: str, delay: int) -> Iterator[None]:
    """Raise as a signal handler would, ``delay`` calls and returns after the method's return."""
    events = []

    def profile(_frame: object, event: str, function: object) -> None:
        if events or (event == "c_return" and function.__qualname__ == native_method):
            events.append(event)
        if len(events) > delay:
            raise error

    sys.setprofile(profile)
    with pytest.raises(error):
        yield
    assert sys.getprofile() is None


def test_an_interrupted_call_keeps_its_tensor_until_the_end_and_no_longer() -> None:
    def body(rank: int, _size: int) -> None:
        group, alive = dist.new_group(), weakref.WeakSet()
        buffers = [bytearray(1) for _ in range(16)]
        for tag, buffer in enumerate(buffers):
            alive.add(tensor := torch.frombuffer(buffer, dtype=torch.uint8))
            with interrupted(KeyboardInterrupt, "Call.post", delay=tag):
                dist.irecv(tensor, 1 - rank, group, tag)
        del tensor
        gc.collect()
        assert len(alive) == len(buffers)

        work = dist.irecv(torch.empty(1), 1 - rank)
        with interrupted(TimeoutError, "Request.wait", delay=0):
            work.is_completed()
        assert not work.is_completed()
        dist.barrier()
        dist.send(torch.ones(1), 1 - rank)
        assert work.result()[0] == 1

        for tag in range(len(buffers)):
            dist.send(torch.ones(1, dtype=torch.uint8), 1 - rank, group, tag)
        dist.barrier(group)
        dist.destroy_process_group(group)
        left = torch.tensor(1)
        while left:
            dist.all_reduce(left.fill_(len(alive)))
        assert b"".join(buffers) == b"\1" * len(buffers)

    ranks.run(2, body)


def test_the_exit_waits_for_callbacks_and_leaves_no_thread() -> None:
    def body(rank: int, _size: int) -> None:
        has_begun, ended = threading.Event(), []

        def slow(_future: torch.futures.Future) -> None:
            has_begun.set()
            time.sleep(0.3)
            ended.append(True)

        dist.irecv(torch.empty(1), 1 - rank).get_future().then(slow)
        dist.barrier()
        dist.isend(torch.ones(1), 1 - rank)
        has_begun.wait()
        # These end while the group closes, and each wakes a thread.
        for _ in range(6):
            dist.all_reduce(torch.ones(1 << 14, 2)[:, 0], async_op=True)
        store = dist.distributed_c10d._get_default_store()
        store.set(f"posted {rank}", "")
        store.wait([f"posted {1 - rank}"])
        _group.GRACE_SECONDS = 0.1
        ucc_rs._close_groups()
        assert ended
        assert "ucc-completion" not in [thread.name for thread in threading.enumerate()]

    ranks.run(2, body)


def test_a_wait_that_times_out_can_be_repeated() -> None:
    def body(rank: int, _size: int) -> None:
        work = dist.irecv(tensor := torch.empty(1), 1 - rank)
        with pytest.raises(ucc_rs.CommunicationError, match="timed out"):
            work.wait(timedelta(milliseconds=30))
        assert not work.is_completed()
        dist.barrier()
        dist.send(torch.ones(1), 1 - rank)
        assert work.wait(ranks.TIMEOUT)
        assert tensor == 1

    ranks.run(2, body)


def test_coalescing_and_calls_on_the_group_itself() -> None:
    def body(rank: int, _size: int) -> None:
        tensors = [torch.ones(LARGE), torch.ones(3)]
        with dist._coalescing_manager(device=torch.device("cpu"), async_ops=True) as manager:
            for tensor in tensors:
                dist.all_reduce(tensor)
        manager.wait()
        assert all(tensor.eq(2).all() for tensor in tensors)

        world, mine = dist.group.WORLD, torch.tensor([rank + 1])
        world.allgather(outputs := [mine.clone(), mine.clone()], mine).wait()
        world.allreduce(greatest := mine.clone(), op=dist.ReduceOp.MAX).wait()
        world.allreduce([total := mine.clone()]).wait()
        world.broadcast(mine, 1).wait()
        world.barrier().wait()
        assert torch.cat([*outputs, greatest, total, mine]).tolist() == [1, 2, 2, 3, 2]

    ranks.run(2, body)
