"""torch.compile round each kind of call."""

import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional

import marks
import ranks


def capturable(x: torch.Tensor) -> list[torch.Tensor]:
    world = dist.group.WORLD
    total, gathered, half, swapped = x + 1, x.new_empty(8), x.new_empty(2), x.new_empty(4)
    dist.all_reduce(total)
    dist.all_gather_into_tensor(gathered, x * 2, group=world)
    dist.reduce_scatter_tensor(half, x * 3)
    dist.all_to_all_single(swapped, x * 4)
    dist.all_gather(listed := [x.new_empty(4), x.new_empty(4)], x * 5)
    return [total, gathered, half, swapped, *listed, functional.all_reduce(x, "max", world) + 1]


def with_graph_breaks(x: torch.Tensor) -> list[torch.Tensor]:
    rank, (first, reduced, later, received, part) = dist.get_rank(), (x + 1).repeat(5, 1)
    dist.broadcast(first, 1)
    dist.reduce(reduced, 0)
    work = dist.all_reduce(later, async_op=True)
    send = dist.isend(x * 2, 1 - rank)
    dist.recv(received)
    send.wait()
    dist.scatter(part, [x * 3, x * 4] if rank == 0 else None)
    dist.gather(x, blocks := [x * 0, x * 0] if rank == 0 else None)
    dist.barrier()
    doubled = work.get_future().then(lambda future: future.value()[0] * 2).wait()
    return [first + 1, received, part, doubled, *([reduced, *blocks] if rank == 0 else [])]


@marks.each_route
@pytest.mark.parametrize("function", [capturable, with_graph_breaks])
def test_compiled_calls_give_the_same_values(function: object, whole_group: bool) -> None:
    def body(rank: int, _size: int) -> None:
        compiled = torch.compile(function, backend="aot_eager", fullgraph=function is capturable)
        for step in range(2):
            x = torch.arange(4.0) + 10 * rank + step
            torch.testing.assert_close(compiled(x), function(x))

    ranks.run(2, body, whole_group=whole_group)


@marks.each_route
def test_a_graph_can_wait_for_a_call_that_was_made_outside(whole_group: bool) -> None:
    def body(rank: int, _size: int) -> None:
        with functional.allow_inflight_collective_as_graph_input_ctx():
            time.sleep(0.2 * rank)
            dist.all_reduce(total := torch.ones(4), async_op=True)
            assert torch.ops._c10d_functional.wait_tensor(total).eq(2).all()
            dist.all_reduce(total, async_op=True).wait()
            assert not whole_group or torch._C._distributed_c10d._get_work_registry_size() == 0

    ranks.run(2, body, whole_group=whole_group)


@marks.each_name
def test_compiled_ddp(backend: str) -> None:
    def body(rank: int, _size: int) -> None:
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1, bias=False))
        compiled = torch.compile(model, backend="aot_eager")
        for _ in range(3):
            model.zero_grad()
            compiled(torch.full((1, 4), rank + 1.0)).sum().backward()
            assert model.module.weight.grad.eq(1.5).all()

    ranks.run(2, body, backend=backend)
