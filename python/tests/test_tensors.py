"""Tensors that Gloo does not take, or that overlap, and arguments that are wrong."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch._subclasses import FakeTensorMode
from torch.distributed import ReduceOp

import ranks
from ucc_rs._release import HAS_PYTHON_BACKENDS


class Subclass(torch.Tensor):
    pass


def freed(view: torch.Tensor) -> torch.Tensor:
    view.untyped_storage().resize_(0)
    return view


def test_uneven_lists() -> None:
    def body(rank: int, size: int) -> None:
        expected = [torch.full((peer,), 10 * peer) for peer in range(size)]
        outputs = [torch.empty_like(block) for block in expected]
        dist.all_gather(outputs, expected[rank])
        torch.testing.assert_close(outputs, expected)
        dist.reduce_scatter(output := torch.empty_like(expected[rank]), expected)
        torch.testing.assert_close(output, size * expected[rank])
        dist.all_to_all(outputs, [torch.full((rank,), 10 * rank + peer) for peer in range(size)])
        torch.testing.assert_close(outputs, [block + rank for block in expected])

    ranks.run(3, body)


@pytest.mark.parametrize("count", [2, 100_000])
def test_overlapping_inputs_and_outputs(count: int) -> None:
    def body(rank: int, size: int) -> None:
        def table() -> torch.Tensor:
            return (10 * rank + torch.arange(size)).repeat_interleave(count).view(size, count)

        def column(index: int) -> torch.Tensor:
            return (table() - 10 * rank) * 10 + index

        whole = table()
        dist.all_gather_single(whole.view(-1), whole[rank])
        assert torch.equal(whole, column(0) // 10 * 11)
        whole = table()
        dist.all_gather_single(whole.view(-1), whole[1])
        assert torch.equal(whole, column(1))
        dist.all_to_all_single(whole := table(), whole)
        assert torch.equal(whole, column(rank))
        whole = table()
        dist.all_to_all(list(whole), list(whole))
        assert torch.equal(whole, column(rank))
        whole = table()
        dist.all_gather(list(whole), whole[1])
        assert torch.equal(whole, column(1))
        whole = table()
        dist.reduce_scatter_single(whole[rank], whole.view(-1))
        assert torch.equal(whole[rank], column(rank).sum(0))

    ranks.run(3, body)


def test_split_sizes_may_be_any_sequence_of_integers() -> None:
    def body(rank: int, _size: int) -> None:
        for make in [tuple, lambda splits: list(torch.tensor(splits).numpy()), torch.tensor]:
            output, tensor = torch.empty(2 + 2 * rank), torch.full((3,), float(rank))
            dist.all_to_all_single(output, tensor, make([1 + rank] * 2), make([1, 2]))
            assert output.tolist() == [0] * (1 + rank) + [1] * (1 + rank)

    ranks.run(2, body)


@pytest.mark.parametrize("has_dlpack", [True, False])
def test_views_parameters_and_inference_tensors(
    has_dlpack: bool, monkeypatch: pytest.MonkeyPatch
) -> None:
    if not has_dlpack:
        monkeypatch.delattr(torch.Tensor, "__dlpack_c_exchange_api__", raising=False)

    def body(rank: int, _size: int) -> None:
        grid = torch.full((3, 4), rank + 1.0)
        dist.all_reduce(grid[:, 1])
        assert grid.tolist() == [[rank + 1, 3, rank + 1, rank + 1]] * 3
        dist.all_reduce(scalar := torch.tensor(rank + 1))
        assert scalar == 3
        negated = torch.tensor([1j * (rank + 1)]).conj().imag
        dist.all_gather_single(output := torch.empty(2), negated)
        assert output.tolist() == [-1, -2]
        dist.all_gather_single(output := torch.empty(4), torch.tensor([rank + 0.0]).expand(2))
        assert output.tolist() == [0, 0, 1, 1]
        conjugated = torch.tensor([1j * (rank + 1)]).conj()
        dist.group.WORLD.allreduce([conjugated]).wait()
        assert conjugated.tolist() == [-3j]
        original = torch.ones(2)
        dist.all_reduce(shared := original._lazy_clone())
        assert (original.tolist(), shared.tolist()) == ([1, 1], [2, 2])
        row = torch.arange(8.0).view(4, 2)[rank::4].t()
        dist.all_to_all_single(output := torch.empty(2, 1), row)
        assert output.tolist() == [[rank], [2 + rank]]
        weights = torch.nn.Parameter(torch.full((2, 3), rank + 1.0).t())
        dist.broadcast(weights, 1, async_op=True).get_future().wait()
        assert weights.eq(2).all()
        with torch.inference_mode():
            frozen = torch.ones(2, 3).t()
            dist.all_reduce(frozen, async_op=True).get_future().wait()
        assert frozen.eq(2).all()
        dist.all_reduce(flags := torch.tensor([True, rank == 0, False]))
        assert flags.view(torch.uint8).tolist() == [1, 1, 0]
        # As on Gloo, autograd does not learn of a write.
        leaf = torch.zeros(2, 3, requires_grad=True)
        for saved in [leaf.exp(), leaf.t().exp(), leaf.as_subclass(Subclass).exp()]:
            dist.all_reduce(saved)
            dist.all_reduce(saved, async_op=True).wait()
            assert torch.autograd.grad(saved.sum(), leaf)[0].eq(4).all()
        for hollow in [
            freed(torch.ones(8)),
            freed(torch.ones(8)[2:]),
            freed(torch.ones(8)[2::2]),
            freed(torch.ones(8)[2:].as_subclass(Subclass)),
            torch._efficientzerotensor(8)[2:5],
        ]:
            with pytest.raises(ValueError, match="no memory"):
                dist.all_reduce(hollow)
            with pytest.raises(ValueError, match="no memory"):
                dist.reduce_scatter(torch.empty(hollow.shape), [hollow, hollow])

    ranks.run(2, body)


def test_bad_arguments_are_refused_and_the_group_stays_usable() -> None:
    def reduce_tail(tensor: torch.Tensor) -> torch.Tensor:
        dist.all_reduce(tail := (tensor + 1)[1:])
        return tail.sum()

    def body(rank: int, _size: int) -> None:
        one, two, three = torch.ones(1), torch.ones(2), torch.ones(3)
        other, world = 1 - rank, dist.group.WORLD
        invalid = {
            "does not fit": lambda: dist.all_gather_single(three, one),
            "but the output torch.int64": lambda: dist.all_gather_single(two.long(), one),
            "1 tensors for 2 ranks": lambda: dist.all_to_all([one], [one]),
            "does not divide among 2": lambda: dist.all_to_all_single(three, three.clone()),
            "2 elements, but the output 3": lambda: dist.all_to_all_single(three, two),
            r"sizes \[1, 1\] do not": lambda: dist.all_to_all_single(three, two, [1, 1], [1, 1]),
            r"sizes \[3, -1\] do not": lambda: dist.all_to_all_single(two, two, [3, -1], [1, 1]),
            r"output of shape \[3\] does not": lambda: dist.all_to_all_single(
                three, two, [], [1, 1]
            ),
            r"input of shape \[\] does not": lambda: dist.all_to_all_single(
                two, one[0], [1, 1], [1, 0]
            ),
            r"sizes \[2\] do not": lambda: dist.all_to_all_single(two, two, [2], [2]),
            "not torch.float32": lambda: world.alltoall([one, one], [one, one.long()]),
            "share a device": lambda: dist.all_gather_single(two.to("meta"), one),
            "this rank's input 2": lambda: dist.reduce_scatter(one, [two, two]),
            "root 2 is not in a group of 2": lambda: dist.broadcast(one, 2),
            "destination 5": lambda: dist.isend(one, 5),
            "the tag -1": lambda: dist.isend(one, other, tag=-1),
            "expanded": lambda: dist.all_reduce(one.expand(2)),
        }
        unsupported = {
            "torch.bool with ReduceOp.AVG": lambda: dist.all_reduce(one.bool(), ReduceOp.AVG),
            "float8": lambda: dist.all_reduce(one.to(torch.float8_e5m2)),
            "band": lambda: dist.all_reduce(one, ReduceOp.BAND),
            "not on meta": lambda: dist.all_reduce(one.to("meta")),
            "dense tensors": lambda: dist.broadcast(one.to_sparse(), 0),
            "quantized": lambda: dist.broadcast(
                torch.quantize_per_tensor(two, 0.5, 0, torch.quint4x2), 0
            ),
            "jit.trace": lambda: torch.jit.trace(reduce_tail, two),
            "leave it out": lambda: torch.jit.trace(lambda it: dist.send(it, other), two),
            "only be summed": lambda: dist.all_reduce(one.to_sparse(), ReduceOp.MAX),
        }
        for kind, calls in [(ValueError, invalid), (NotImplementedError, unsupported)]:
            for message, call in calls.items():
                with pytest.raises(kind, match=message):
                    call()
        for transform in [torch.func.functionalize, torch.func.grad]:
            with pytest.raises(ValueError, match="no memory"):
                transform(reduce_tail)(three)
        # Through torch's dispatcher, the mode takes the call and nothing is sent.
        refusal = pytest.raises(ValueError, match="no memory")
        with FakeTensorMode(), contextlib.nullcontext() if HAS_PYTHON_BACKENDS else refusal:
            dist.all_reduce(torch.ones(2))
        dist.all_reduce(one)
        assert one == 2

    ranks.run(2, body)
