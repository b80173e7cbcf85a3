"""Each call of ``torch.distributed`` in the library's terms."""

from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from ._call import collective, transfer
from ._errors import invalid, unsupported
from ._group import Group
from ._native import Operation
from ._reductions import reduction
from ._tensors import overwrite
from ._work import DONE, Work

_Item = TypeVar("_Item")
_Tensors = list[Tensor]

_ALLGATHER = Operation("allgather")
_ALLGATHERV = Operation("allgatherv")
_ALLTOALLV = Operation("alltoallv")
_BARRIER = Operation("barrier")
_BCAST = Operation("bcast")
_GATHER = Operation("gather")
_GATHERV = Operation("gatherv")
_SCATTERV = Operation("scatterv")
_SUM = ReduceOp(ReduceOp.SUM)
_SUM_NUMBER = hash(_SUM)
_PREMUL_SUM = ReduceOp.PREMUL_SUM.value


class Operations:
    """Every call of ``torch.distributed``. Ranks are those of the group."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._sums: dict[torch.dtype, Operation] = {}
        """The commonest allreduces, which this finds faster than ``reduction``."""

    def allreduce(self, tensors: _Tensors, opts: Any = None) -> Work:
        tensor = tensors[0] if len(tensors) == 1 else self._only(tensors)
        op = _SUM if opts is None else opts.reduceOp
        if tensor.is_sparse:
            return self._allreduce_sparse(tensor, op)
        if hash(op) == _SUM_NUMBER and (operation := self._sums.get(tensor.dtype)):
            return collective(self._group, operation, None, tensor, opts)
        operation = reduction(self._group, "allreduce", tensor.dtype, op)
        if hash(op) == _SUM_NUMBER:
            self._sums[tensor.dtype] = operation
        return collective(self._group, operation, None, self._scaled(tensor, op, True), opts)

    def reduce(self, tensors: _Tensors, opts: Any) -> Work:
        tensor, root = self._only(tensors), self._root(opts.rootRank)
        operation = reduction(self._group, "reduce", tensor.dtype, opts.reduceOp)
        tensor = self._scaled(tensor, opts.reduceOp, in_place=root == self._group.rank)
        return collective(self._group, operation, None, tensor, opts, root)

    def broadcast(self, tensors: _Tensors, opts: Any) -> Work:
        tensor, root = self._only(tensors), self._root(opts.rootRank)
        return collective(self._group, _BCAST, None, tensor, opts, root)

    def allgather(self, outputs: list[_Tensors], inputs: _Tensors, opts: Any = None) -> Work:
        return collective(
            self._group, _ALLGATHERV, self._only(inputs), list(self._only(outputs)), opts
        )

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        return collective(self._group, _ALLGATHER, tensor, output, opts)

    def gather(self, outputs: list[_Tensors], inputs: _Tensors, opts: Any) -> Work:
        tensor, root = self._only(inputs), self._root(opts.rootRank)
        blocks = list(self._only(outputs)) if root == self._group.rank else None
        return collective(self._group, _GATHERV, tensor, blocks, opts, root)

    def gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        root = 0 if opts is None else self._root(opts.rootRank)
        whole = output if root == self._group.rank else None
        return collective(self._group, _GATHER, tensor, whole, opts, root)

    def scatter(self, outputs: _Tensors, inputs: list[_Tensors], opts: Any) -> Work:
        tensor, root = self._only(outputs), self._root(opts.rootRank)
        blocks = list(self._only(inputs)) if root == self._group.rank else None
        return collective(self._group, _SCATTERV, blocks, tensor, opts, root)

    def reduce_scatter(self, outputs: _Tensors, inputs: list[_Tensors], opts: Any = None) -> Work:
        output, op = self._only(outputs), _SUM if opts is None else opts.reduceOp
        operation = reduction(self._group, "reduce_scatterv", output.dtype, op)
        blocks = [self._scaled(block, op) for block in self._only(inputs)]
        return collective(self._group, operation, blocks, output, opts)

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        op = _SUM if opts is None else opts.reduceOp
        operation = reduction(self._group, "reduce_scatter", output.dtype, op)
        return collective(self._group, operation, self._scaled(tensor, op), output, opts)

    def alltoall(self, outputs: _Tensors, inputs: _Tensors, opts: Any = None) -> Work:
        return collective(self._group, _ALLTOALLV, list(inputs), list(outputs), opts)

    def all_to_all_single(
        self,
        output: Tensor,
        tensor: Tensor,
        output_splits: Sequence[int],
        input_splits: Sequence[int],
        opts: Any = None,
    ) -> Work:
        # An alltoallv even without split sizes, since another rank may give some.
        sent, received = (tensor, input_splits), (output, output_splits)
        return collective(self._group, _ALLTOALLV, sent, received, opts)

    def barrier(self, opts: Any = None) -> Work:
        # As on Gloo and NCCL, it also waits for the rank's earlier collectives.
        earlier = self._group.running_collectives()
        if earlier and opts is not None and not opts.asyncOp:
            while earlier:
                earlier.pop().advance(float("inf"))
        return Work.joining([*earlier, collective(self._group, _BARRIER, None, None, opts)])

    def send(self, tensors: _Tensors, peer: int, tag: int) -> Work:
        return self._transfer(tensors, peer, tag, is_send=True)

    def recv(self, tensors: _Tensors, peer: int, tag: int) -> Work:
        return self._transfer(tensors, peer, tag, is_send=False)

    def recv_anysource(self, tensors: _Tensors, tag: int) -> Work:
        return self._transfer(tensors, None, tag, is_send=False)

    def allreduce_coalesced(self, tensors: _Tensors, opts: Any = None) -> Work:
        return self._each(self.allreduce, opts, [[tensor] for tensor in tensors])

    def allgather_coalesced(
        self, outputs: list[_Tensors], inputs: _Tensors, opts: Any = None
    ) -> Work:
        by_input = [[[it for it in row if it is not None]] for row in zip_longest(*outputs)]
        return self._each(self.allgather, opts, by_input, [[tensor] for tensor in inputs])

    def all_gather_single_coalesced(
        self, outputs: _Tensors, inputs: _Tensors, opts: Any = None
    ) -> Work:
        return self._each(self.all_gather_single, opts, outputs, inputs)

    def reduce_scatter_single_coalesced(
        self, outputs: _Tensors, inputs: _Tensors, opts: Any = None
    ) -> Work:
        return self._each(self.reduce_scatter_single, opts, outputs, inputs)

    allreduce_sparse = allreduce

    def _scaled(self, tensor: Tensor, op: ReduceOp, in_place: bool = False) -> Tensor:
        """The input of a sum, which ``PREMUL_SUM`` first multiplies."""
        if hash(op) != _PREMUL_SUM:
            return tensor
        factor = op.__getstate__()[1]  # type: ignore[index]
        if isinstance(factor, Tensor):
            factor = factor.reshape(())
        try:
            product = tensor.detach().clone().mul_(factor)
        except (RuntimeError, TypeError) as error:
            problem = f"PREMUL_SUM cannot multiply {tensor.dtype} by {factor}: {error}"
            raise self._group.refuse(invalid(problem)) from None
        if in_place:
            overwrite(tensor, product)
        return tensor if in_place else product

    def _allreduce_sparse(self, tensor: Tensor, op: ReduceOp) -> Work:
        """Every rank gathers all entries and adds them in rank order. It blocks, to learn sizes."""
        if op != _SUM:
            raise self._group.refuse(unsupported("sparse tensors can only be summed"))
        mine = tensor.detach().coalesce()
        indices, values = mine.indices().t(), mine.values()
        counts = indices.new_empty(self._group.size)
        self.all_gather_single(counts, indices.new_tensor([len(values)])).wait()
        rows = counts.tolist()
        joined = [part.new_empty(sum(rows), *part.shape[1:]) for part in (indices, values)]
        for whole, part in zip(joined, (indices, values), strict=True):
            self.allgather([list(torch.split(whole, rows))], [part]).wait()
        total = torch.sparse_coo_tensor(joined[0].t(), joined[1], mine.shape, check_invariants=True)
        overwrite(tensor, total.coalesce())
        return Work((), [tensor])

    def _root(self, rank: int) -> int:
        if not 0 <= rank < self._group.size:
            raise self._group.refuse(self._outside("root", rank))
        return rank

    def _only(self, items: Sequence[_Item]) -> _Item:
        if len(items) != 1:
            raise self._group.refuse(_not_one(items))
        return items[0]

    def _transfer(self, tensors: _Tensors, peer: int | None, tag: int, is_send: bool) -> Work:
        if len(tensors) != 1:
            raise _not_one(tensors)
        if peer is not None and not 0 <= peer < self._group.size:
            raise self._outside("destination" if is_send else "source", peer)
        return transfer(self._group, tensors[0], peer, tag, is_send)

    def _outside(self, role: str, rank: int) -> Exception:
        return invalid(f"the {role} {rank} is not in a group of {self._group.size}")

    def _each(self, operation: Callable[..., Work], opts: Any, *columns: Sequence[Any]) -> Work:
        """A coalesced call: ``operation`` on each row of arguments, whose last is the input."""
        works: list[Work] = []
        skipped = len(columns[-1])
        try:
            if len({len(column) for column in columns}) > 1:
                raise invalid("a coalesced call needs as many outputs as inputs")
            for row in zip(*columns, strict=True):
                skipped -= 1
                works.append(operation(*row, opts))
        except (ValueError, NotImplementedError) as error:
            for _ in range(skipped):
                self._group.refuse(error)
            raise
        return DONE if all(work is DONE for work in works) else Work.joining(works)


def _not_one(items: Sequence[object]) -> Exception:
    return invalid(f"a call takes one tensor from each process, not {len(items)}")
