"""Every operation gives what Gloo gives."""

import functools
import itertools
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pytest
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ReduceOp

import ranks

DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
DTYPES += [torch.int64, torch.int32, torch.int8, torch.uint8, torch.bool]


@dataclass
class Case:
    """Makes the tensors of one call, and makes the call."""

    group: dist.ProcessGroup
    dtype: torch.dtype = torch.float32
    rows: int = 5
    is_strided: bool = False
    is_async: bool = False

    def __post_init__(self) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.root = self.size - 1
        self.random = torch.Generator().manual_seed(self.rank)

    def tensor(self, rows: int | None = None) -> Tensor:
        """Small whole numbers, whose sums and products are exact in any order."""
        shape = (self.rows if rows is None else rows, 3)
        tensor = torch.randint(0, 4, shape, generator=self.random).to(self.dtype)
        return tensor.t().contiguous().t() if self.is_strided else tensor

    def whole(self) -> Tensor:
        return self.tensor(self.rows * self.size)

    def tensors(self) -> list[Tensor]:
        return [self.tensor() for _ in range(self.size)]

    def __call__(self, operation: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        work = operation(*args, **kwargs, group=self.group, async_op=self.is_async)
        assert (work is not None) == self.is_async
        if self.is_async:
            work.wait()

    def splits(self) -> tuple[list[int], list[int]]:
        """Rows to receive and to send. Some are 0."""
        table = [[(2 * i + j) % 3 * self.rows for j in range(self.size)] for i in range(self.size)]
        return [sent[self.rank] for sent in table], table[self.rank]


def all_reduce(case: Case, op: ReduceOp = ReduceOp.SUM) -> list[Tensor]:
    case(dist.all_reduce, tensor := case.tensor(), op)
    return [tensor]


def broadcast(case: Case) -> list[Tensor]:
    case(dist.broadcast, tensor := case.tensor(), case.root)
    return [tensor]


def reduce(case: Case, op: ReduceOp = ReduceOp.SUM) -> list[Tensor]:
    case(dist.reduce, tensor := case.tensor(), case.root, op)
    return [tensor] if case.rank == case.root else []


def gather(case: Case) -> list[Tensor]:
    outputs = case.tensors() if case.rank == case.root else None
    case(dist.gather, case.tensor(), outputs, case.root)
    return outputs or []


def scatter(case: Case) -> list[Tensor]:
    inputs = case.tensors() if case.rank == case.root else None
    case(dist.scatter, output := case.tensor(), inputs, case.root)
    return [output]


def all_gather(case: Case) -> list[Tensor]:
    case(dist.all_gather, outputs := case.tensors(), tensor := case.tensor())
    return [*outputs, tensor]


def all_gather_single(case: Case) -> list[Tensor]:
    case(dist.all_gather_single, output := case.whole(), tensor := case.tensor())
    return [output, tensor]


def reduce_scatter(case: Case, op: ReduceOp = ReduceOp.SUM) -> list[Tensor]:
    case(dist.reduce_scatter, output := case.tensor(), case.tensors(), op)
    return [output]


def reduce_scatter_single(case: Case, op: ReduceOp = ReduceOp.SUM) -> list[Tensor]:
    case(dist.reduce_scatter_single, output := case.tensor(), tensor := case.whole(), op)
    return [output, tensor]


def all_to_all(case: Case) -> list[Tensor]:
    case(dist.all_to_all, outputs := case.tensors(), inputs := case.tensors())
    return [*outputs, *inputs]


def all_to_all_single(case: Case) -> list[Tensor]:
    case(dist.all_to_all_single, output := case.whole(), tensor := case.whole())
    return [output, tensor]


def all_to_all_single_uneven(case: Case) -> list[Tensor]:
    received, sent = case.splits()
    output = case.tensor(sum(received))
    case(dist.all_to_all_single, output, case.tensor(sum(sent)), received, sent)
    return [output]


def all_to_all_single_with_splits_on_one_rank(case: Case) -> list[Tensor]:
    splits = [case.rows] * case.size if case.rank == case.root else None
    case(dist.all_to_all_single, output := case.whole(), case.whole(), splits, splits)
    return [output]


def short_forms(case: Case) -> list[Tensor]:
    """The group's own methods, with bare tensors and without options."""
    group, root, limit = case.group, case.root, ranks.TIMEOUT
    total, largest, scattered, part, least = (case.tensor() for _ in range(5))
    gathered, everyone, swapped = case.tensors(), case.tensors(), case.whole()

    def at_root(tensors: list[Tensor]) -> list[Tensor]:
        return tensors if case.rank == root else []

    group.reduce(total, root).wait()
    group.reduce(largest, root=root, op=ReduceOp.MAX, timeout=limit).wait()
    group.gather(at_root(gathered), case.tensor(), root).wait()
    group.scatter(scattered, at_root(case.tensors()), root, limit).wait()
    group.reduce_scatter(part, case.tensors()).wait()
    group.reduce_scatter(least, case.tensors(), ReduceOp.MIN, limit).wait()
    group.allgather(everyone, case.tensor(), timeout=limit).wait()
    group.alltoall_base(swapped, case.whole(), [], [], limit).wait()
    group.barrier(timeout=limit).wait()
    group.barrier(limit).wait()
    return [*at_root([total, largest, *gathered]), scattered, part, least, *everyone, swapped]


def ring(case: Case) -> list[Tensor]:
    """Receives are posted in the opposite order to the sends, so only tags can pair them."""
    after, before = (case.rank + 1) % case.size, (case.rank - 1) % case.size
    inputs, outputs = [case.tensor(), case.tensor()], [case.tensor(), case.tensor()]
    calls = [dist.P2POp(dist.irecv, outputs[tag], before, case.group, tag) for tag in (1, 0)]
    calls += [dist.P2POp(dist.isend, inputs[tag], after, case.group, tag) for tag in (0, 1)]
    if case.is_async:
        works = [call.op(call.tensor, call.peer, call.group, call.tag) for call in calls]
    else:
        works = dist.batch_isend_irecv(calls)
    for work in works:
        work.wait()
    return outputs


def coalesced(case: Case) -> list[Tensor]:
    tensors = [case.tensor(), case.tensor(2)]
    outputs = [[case.tensor(), case.tensor(2)] for _ in range(case.size)]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        case(dist.all_gather_coalesced, outputs, tensors)
        case(dist.all_reduce_coalesced, tensors)
    return [*tensors, *itertools.chain(*outputs)]


HAS_OLD_GLOO = torch.__version__ < "2.13"
REDUCTIONS = [all_reduce, reduce, reduce_scatter, reduce_scatter_single]
OPERATIONS = [*REDUCTIONS, broadcast, gather, scatter, all_gather, all_gather_single, all_to_all]
OPERATIONS += [all_to_all_single, all_to_all_single_uneven, ring, coalesced]
OPERATIONS += [all_to_all_single_with_splits_on_one_rank, short_forms]


def assert_same(ours: list[Tensor], theirs: list[Tensor], what: object) -> None:
    assert len(ours) == len(theirs), what
    for mine, expected in zip(ours, theirs, strict=True):
        assert mine.dtype == expected.dtype, what
        assert torch.equal(mine, expected), (what, mine, expected)


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("operation", OPERATIONS)
def test_operation(operation: Callable[[Case], list[Tensor]], size: int) -> None:
    if HAS_OLD_GLOO and operation in (all_to_all, short_forms):
        pytest.skip("this release's Gloo has no such call to compare with")

    def body(_rank: int, _size: int) -> None:
        gloo = dist.new_group(backend="gloo")
        shapes = [(dtype, 5) for dtype in DTYPES] + [(torch.float32, n) for n in (0, 1, 50_001)]
        for dtype, rows in shapes:
            expected = operation(Case(gloo, dtype, rows))
            for is_strided, is_async in itertools.product([False, True], repeat=2):
                case = Case(dist.group.WORLD, dtype, rows, is_strided, is_async)
                assert_same(operation(case), expected, case)

    ranks.run(size, body)


@pytest.mark.parametrize("size", [2, 3])
def test_reduce_ops(size: int) -> None:
    def body(_rank: int, _size: int) -> None:
        gloo = dist.new_group(backend="gloo")
        ordered = [ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX]
        bitwise = [ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR]
        pairs = [*itertools.product(ordered, [torch.float32, torch.int64, torch.bool])]
        pairs += [*itertools.product(bitwise, [torch.int32, torch.bool])]
        for operation, (op, dtype) in itertools.product(REDUCTIONS, pairs):
            if HAS_OLD_GLOO and operation in (reduce_scatter, reduce_scatter_single):
                continue  # Gloo's ignores the operation.
            run = functools.partial(operation, op=op)
            case = Case(dist.group.WORLD, dtype)
            assert_same(run(case), run(Case(gloo, dtype)), (operation, op, case))
        for operation in REDUCTIONS:
            averages = [total / size for total in operation(Case(gloo))[:1]]
            assert_same(operation(Case(dist.group.WORLD), ReduceOp.AVG)[:1], averages, operation)
        ours, theirs = (all_reduce(Case(it, torch.complex64)) for it in (dist.group.WORLD, gloo))
        assert_same(ours, theirs, "complex")

    ranks.run(size, body)


@pytest.mark.parametrize("size", [2, 3])
def test_objects_and_sparse_tensors(size: int) -> None:
    def exchange(rank: int, group: dist.ProcessGroup) -> list[Any]:
        mine = {"rank": rank, "text": "x" * 1000 * rank}
        everyone, at_root, scattered = [None] * size, [None] * size, [None]
        dist.all_gather_object(everyone, mine, group)
        dist.gather_object(mine, at_root if rank == 1 else None, 1, group)
        dist.scatter_object_list(scattered, everyone[::-1] if rank == 1 else None, 1, group)
        dist.broadcast_object_list(shared := [mine, rank], 1, group)
        passed = [mine]
        if rank == 0:
            dist.send_object_list(passed, 1, group)
        elif rank == 1:
            dist.recv_object_list(passed, 0, group)
        sparse = (torch.eye(4) * rank).roll(rank, 0).to_sparse(1)
        dist.all_reduce(sparse, group=group)
        return [everyone, at_root, scattered, shared, passed, sparse.to_dense().tolist()]

    def body(rank: int, _size: int) -> None:
        assert exchange(rank, dist.group.WORLD) == exchange(rank, dist.new_group(backend="gloo"))

    ranks.run(size, body)
