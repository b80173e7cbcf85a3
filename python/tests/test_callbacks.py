"""Collectives that futures' callbacks post match, whenever each rank's callbacks run."""

import random
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future, collect_all

import ranks


def start_sum(label: int, group: dist.ProcessGroup | None = None) -> Future:
    """All sums have one size, so only their results show whether the right ones have met."""
    return dist.all_reduce(torch.tensor([label]), group=group, async_op=True).get_future()


def dawdle() -> None:
    time.sleep(random.choice([0, 0, 0.001, 0.004]))


def summing(label: int, group: dist.ProcessGroup | None = None) -> Callable[[Future], Tensor]:
    def callback(_future: Future) -> Tensor:
        dawdle()
        assert start_sum(label, group).wait()[0] == 2 * label
        dist.all_reduce(total := torch.tensor([-label]), group=group)
        assert total == -2 * label
        return total

    return callback


def chains_between_the_programs_calls() -> list[Future]:
    futures = []
    for label in range(10, 50, 10):
        futures.append(start_sum(label).then(summing(label + 1)).then(summing(label + 2)))
        dawdle()
    dist.all_reduce(total := torch.tensor([7]))
    assert total == 14
    return futures


def attached_late_and_in_reverse() -> list[Future]:
    started = [start_sum(label) for label in range(4)]
    dawdle()
    return [future.then(summing(10 + index)) for index, future in enumerate(reversed(started))]


def branches_of_one_future() -> list[Future]:
    first = (root := start_sum(1)).then(summing(2))
    root.add_done_callback(summing(3))
    return [first, root.then(summing(5))]


def nested_and_waiting_for_work() -> list[Future]:
    other = dist.all_reduce(torch.tensor([1]), async_op=True)

    def outer(_future: Future) -> None:
        other.wait()
        start_sum(3).then(summing(4)).wait()
        dist.barrier()

    return [start_sum(2).then(outer), other.get_future().then(summing(5)), start_sum(6)]


def collected() -> list[Future]:
    parts = [start_sum(1), start_sum(2).then(summing(3))]
    dawdle()
    return [collect_all(parts).then(summing(4)), parts[1].then(summing(5))]


def from_the_programs_own_futures() -> list[Future]:
    def hook(label: int) -> Future:
        def hand_on(future: Future) -> None:
            mine.set_result(summing(label + 1)(future))

        result = (mine := Future()).then(summing(label + 2))
        start_sum(label).add_done_callback(hand_on)
        dawdle()
        return result

    return [hook(label) for label in (10, 20, 30)]


def after_a_transfer() -> list[Future]:
    work = dist.isend(torch.ones(1), 0) if dist.get_rank() else dist.irecv(torch.ones(1), 1)
    dawdle()
    future = work.get_future().then(summing(1))
    assert start_sum(2).wait()[0] == 4
    return [future]


def beside_callbacks_of_one_rank() -> list[Future]:
    started = [start_sum(label) for label in range(4)]
    if dist.get_rank() == 0:
        started[0] = started[0].then(lambda _: dawdle())
    return [future.then(summing(10 + index)) for index, future in enumerate(started)]


def in_different_functions() -> list[Future]:
    def wrapped(label: int) -> Callable[[Future], Tensor]:
        return lambda future: summing(label)(future)

    make = wrapped if dist.get_rank() else summing
    return [start_sum(label).then(make(label + 1)) for label in (10, 20, 30)]


def through_torchs_own_handles() -> list[Future]:
    """torch's C++ calls the group, as it calls a ``Backend``."""
    world, options = dist.group.WORLD, dist.AllreduceOptions()
    works = [dist.ProcessGroup.allreduce(world, [torch.tensor([n])], options) for n in range(3)]
    assert {type(work) for work in works} == {dist.Work}
    return [work.get_future().then(summing(5 + n)) for n, work in enumerate(works)]


@pytest.mark.parametrize(
    "program",
    [
        chains_between_the_programs_calls,
        attached_late_and_in_reverse,
        branches_of_one_future,
        nested_and_waiting_for_work,
        collected,
        from_the_programs_own_futures,
        after_a_transfer,
        beside_callbacks_of_one_rank,
        in_different_functions,
        through_torchs_own_handles,
    ],
)
def test_collectives_match_whenever_callbacks_run(
    program: Callable[[], list[Future]],
) -> None:
    def body(rank: int, _size: int) -> None:
        random.seed(rank)
        for _ in range(8):
            dawdle()
            for future in program():
                future.wait()

    ranks.run(2, body)


def test_callbacks_and_the_program_share_another_group() -> None:
    def body(rank: int, _size: int) -> None:
        random.seed(rank)
        other = dist.new_group()
        for _ in range(8):
            started = [start_sum(label) for label in range(4)]
            dawdle()
            futures = [it.then(summing(n + 5, other)) for n, it in enumerate(started)]
            assert start_sum(20, other).wait()[0] == 40
            for future in futures:
                future.wait()

    ranks.run(2, body)


def start_sum_that_rank_0_attaches_to(callback: Callable[[Future], object]) -> Future:
    """The sum cannot end before the callback is attached, so that runs on another thread."""
    if dist.get_rank() == 1:
        dist.recv(torch.empty(1), 0)
        return start_sum(1)
    future = start_sum(1).then(callback)
    dist.send(torch.ones(1), 1)
    return future


def test_a_callback_may_wait_for_the_programs_later_calls() -> None:
    def body(_rank: int, _size: int) -> None:
        with (lock := threading.Lock()):
            locking = start_sum_that_rank_0_attaches_to(lambda _: lock.acquire())
            dist.all_reduce(total := torch.tensor([2]))
        locking.wait()
        assert total == 4

        later = Future()
        waiting = start_sum_that_rank_0_attaches_to(lambda _: later.wait().wait())
        later.set_result(start_sum(1))
        assert waiting.wait()[0] == later.wait().wait()[0] == 2

        with ThreadPoolExecutor(1) as pool:
            start_sum(1).then(lambda _: pool.submit(dist.all_reduce, total).result()).wait()
        assert total == 8

    ranks.run(2, body)


@pytest.mark.parametrize("size", [2, 3])
def test_a_callbacks_call_meets_that_of_another_ranks_program(size: int) -> None:
    def body(rank: int, _size: int) -> None:
        first = start_sum(1)
        second = start_sum(2) if rank == 0 else first.then(lambda _: start_sum(2)).wait()
        third = start_sum(3)
        fourth = third.then(lambda _: start_sum(4).wait())
        sums = [future.wait()[0] for future in (first, second, third, fourth)]
        assert sums == [size, 2 * size, 3 * size, 4 * size]

    ranks.run(size, body)


def test_many_callbacks_share_few_threads() -> None:
    def body(rank: int, _size: int) -> None:
        if rank == 1:
            dist.recv(torch.empty(1), 0)
        totals = [torch.tensor([label]) for label in range(400)]
        futures = [start_sum(0).then(lambda _, it=it: dist.all_reduce(it)) for it in totals]
        if rank == 0:
            dist.send(torch.ones(1), 1)
        torch.futures.wait_all(futures)
        assert torch.cat(totals).equal(2 * torch.arange(400))
        assert threading.active_count() < 200

    ranks.run(2, body)


def test_a_callback_that_raises_or_never_posts_ends_in_an_error() -> None:
    def body(rank: int, _size: int) -> None:
        with pytest.raises(RuntimeError, match="division by zero"):
            start_sum(1).then(lambda _: 1 / 0).wait()
        first = start_sum(1, group := dist.new_group())
        first.wait()
        if rank == 0:
            group.set_timeout(timedelta(milliseconds=100))
            with pytest.raises(RuntimeError, match="timed out"):
                first.then(summing(2, group)).wait()
        dist.barrier()

    ranks.run(2, body)


def gather(dtype: torch.dtype = torch.float32) -> None:
    dist.all_gather_single(torch.zeros(2, dtype=dtype), torch.ones(1))


def exchange(splits: tuple[int, int] = (1, 1)) -> None:
    dist.all_to_all_single(torch.zeros(2), torch.ones(2), [1, 1], list(splits))


def add(dtype: torch.dtype = torch.float32) -> None:
    dist.all_reduce(torch.ones(1).to(dtype))


def add_some(count: int = 1) -> None:
    dist.group.WORLD.allreduce([torch.ones(1)] * count).wait()


@pytest.mark.parametrize("is_in_callback", [False, True])
@pytest.mark.parametrize(
    ("call", "wrong"),
    [(gather, torch.float64), (exchange, (1, 2)), (add, torch.float8_e5m2), (add_some, 2)],
)
def test_a_call_that_one_rank_refuses_keeps_its_place(
    call: Callable[..., None], wrong: object, is_in_callback: bool
) -> None:
    def calls(_future: Future) -> None:
        if dist.get_rank() == 0:
            with pytest.raises((ValueError, NotImplementedError)):
                call(wrong)
        with pytest.raises(dist.DistBackendError, match="a call that was refused"):
            call()

    def body(_rank: int, _size: int) -> None:
        (first := start_sum(1)).wait()
        if is_in_callback:
            first.then(calls).wait()
        else:
            calls(first)

    ranks.run(2, body)
