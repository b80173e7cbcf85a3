"""Collectives that futures' callbacks post match, whenever each rank's callbacks run."""

import random
import threading
import time
from collections.abc import Callable
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future, collect_all

import ranks
import ucc_rs
from ucc_rs import _callbacks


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
    return [first.then(summing(4)), root.then(summing(5))]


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


def in_a_callback_on_one_rank_only() -> list[Future]:
    first = start_sum(1)
    if dist.get_rank() == 0:
        first = first.then(summing(2))
    else:
        summing(2)(first)
    return [first, start_sum(3).then(summing(4))]


def through_torchs_own_handles() -> list[Future]:
    """torch's C++ calls the group, as it calls a ``Backend``."""
    _callbacks.wrap_work()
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
        in_a_callback_on_one_rank_only,
        through_torchs_own_handles,
    ],
)
def test_collectives_match_as_if_callbacks_ran_where_they_are_attached(
    program: Callable[[], list[Future]],
) -> None:
    def body(rank: int, _size: int) -> None:
        random.seed(rank)
        for _ in range(15):
            dawdle()
            for future in program():
                future.wait()

    ranks.run(2, body)


def test_callbacks_use_another_group_in_order() -> None:
    def body(rank: int, _size: int) -> None:
        random.seed(rank)
        other = dist.new_group()
        for _ in range(15):
            started = [start_sum(label) for label in range(4)]
            dawdle()
            for future in [it.then(summing(n + 5, other)) for n, it in enumerate(started)]:
                future.wait()

    ranks.run(2, body)


def test_a_call_behind_a_callback_starts_without_blocking() -> None:
    def body(rank: int, _size: int) -> None:
        if rank == 1:
            dist.recv(torch.empty(1), 0)
        ran = threading.Event()
        (first := dist.all_reduce(torch.ones(1), async_op=True)).get_future().then(
            lambda _: ran.set()
        )
        second = dist.all_reduce(total := torch.ones(1), async_op=True)
        if rank == 0:
            assert not second.is_completed()
            dist.send(torch.ones(1), 1)
        first.wait()
        assert ran.is_set()
        second.wait()
        assert total == 2

    ranks.run(2, body)


def test_a_callback_that_raises_or_never_returns_ends_in_an_error() -> None:
    def body(rank: int, _size: int) -> None:
        with pytest.raises(RuntimeError, match="division by zero"):
            start_sum(1).then(lambda _: 1 / 0).wait()
        group = dist.new_group()
        if rank == 0:
            may_return = threading.Event()
            stuck = start_sum(1, group).then(lambda _: may_return.wait())
            dist.send(torch.ones(1), 1)
            group.set_timeout(timedelta(milliseconds=100))
            work = dist.all_reduce(torch.ones(1), group=group, async_op=True)
            with pytest.raises(ucc_rs.CommunicationError, match="callback of an earlier future"):
                work.wait()
            may_return.set()
            stuck.wait()
        else:
            dist.recv(torch.empty(1), 0)
            with pytest.raises(RuntimeError, match="callback of an earlier future"):  # noqa: PT012
                start_sum(1, group).wait()
                dist.barrier(group)

    ranks.run(2, body)
