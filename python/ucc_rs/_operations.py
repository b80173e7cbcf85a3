"""The methods that torch calls, whichever of its classes they are mixed into."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from . import NAME
from ._call import Blocks, Call, Span, overwrite
from ._errors import invalid, unsupported
from ._group import Group
from ._native import Operation
from ._reductions import reduction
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


class Operations:
    """Every call of ``torch.distributed``. Ranks are those of the group."""

    _group: Group

    def allreduce(self, tensors: _Tensors, opts: Any = None) -> Work:
        tensor = _only(tensors)
        op = _SUM if opts is None else opts.reduceOp
        if tensor.is_sparse:
            return self._allreduce_sparse(tensor, op)
        call = Call(self._group, opts, tensor)
        both = call.span(tensor, reads=True, writes=True)
        call.issue(reduction("allreduce", tensor.dtype, op), None, both)
        return call.end([tensor])

    def reduce(self, tensors: _Tensors, opts: Any) -> Work:
        tensor, root = _only(tensors), self._rank("root", opts.rootRank)
        call = Call(self._group, opts, tensor)
        both = call.span(tensor, reads=True, writes=root == self._group.rank)
        call.issue(reduction("reduce", tensor.dtype, opts.reduceOp), both, both, root)
        return call.end([tensor])

    def broadcast(self, tensors: _Tensors, opts: Any) -> Work:
        tensor, root = _only(tensors), self._rank("root", opts.rootRank)
        call = Call(self._group, opts, tensor)
        is_root = root == self._group.rank
        call.issue(_BCAST, None, call.span(tensor, reads=is_root, writes=not is_root), root)
        return call.end([tensor])

    def allgather(self, outputs: list[_Tensors], inputs: _Tensors, opts: Any = None) -> Work:
        tensor = _only(inputs)
        blocks = self._one_for_each_rank(_only(outputs), tensor)
        call = Call(self._group, opts, tensor)
        source = call.span(_unshared([tensor], blocks)[0], reads=True)
        call.issue(_ALLGATHERV, source, call.blocks(blocks, writes=True))
        return call.end(blocks)

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        call, source, destination = self._between(output, tensor, opts)
        address, length = source
        if destination == (address - self._group.rank * length, self._group.size * length):
            call.issue(_ALLGATHER, None, destination)
        else:
            call.issue(_ALLGATHER, call.apart(tensor, source, destination), destination)
        return call.end([output])

    def gather(self, outputs: list[_Tensors], inputs: _Tensors, opts: Any) -> Work:
        tensor, root = _only(inputs), self._rank("root", opts.rootRank)
        blocks = self._one_for_each_rank(_only(outputs), tensor) if root == self._group.rank else []
        call = Call(self._group, opts, tensor)
        source = call.span(_unshared([tensor], blocks)[0], reads=True)
        call.issue(_GATHERV, source, call.blocks(blocks, writes=True) if blocks else None, root)
        return call.end(blocks)

    def gather_single(self, output: Tensor, tensor: Tensor, opts: Any) -> Work:
        root = self._rank("root", opts.rootRank)
        if root == self._group.rank:
            call, source, destination = self._between(output, tensor, opts)
            call.issue(_GATHER, call.apart(tensor, source, destination), destination, root)
            return call.end([output])
        call = Call(self._group, opts, tensor)
        call.issue(_GATHER, call.span(tensor, reads=True), None, root)
        return call.end([])

    def scatter(self, outputs: _Tensors, inputs: list[_Tensors], opts: Any) -> Work:
        tensor, root = _only(outputs), self._rank("root", opts.rootRank)
        blocks = self._one_for_each_rank(_only(inputs), tensor) if root == self._group.rank else []
        call = Call(self._group, opts, tensor)
        source = call.blocks(_unshared(blocks, [tensor]), reads=True) if blocks else None
        call.issue(_SCATTERV, source, call.span(tensor, writes=True), root)
        return call.end([tensor])

    def reduce_scatter(self, outputs: _Tensors, inputs: list[_Tensors], opts: Any = None) -> Work:
        output = _only(outputs)
        blocks = self._one_for_each_rank(_only(inputs), output)
        counts = [block.numel() for block in blocks]
        if (own := counts[self._group.rank]) != output.numel():
            raise invalid(f"the output has {output.numel()} elements, but this rank's input {own}")
        op = _SUM if opts is None else opts.reduceOp
        call = Call(self._group, opts, output)
        source = call.span(torch.cat([block.detach().reshape(-1) for block in blocks]), reads=True)
        address, _ = call.span(output, writes=True)
        call.issue(reduction("reduce_scatterv", output.dtype, op), source, (address, counts, None))
        return call.end([output])

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        operation = reduction(
            "reduce_scatter", output.dtype, _SUM if opts is None else opts.reduceOp
        )
        call, source, destination = self._between(output, tensor, opts)
        call.issue(operation, call.apart(tensor, source, destination), destination)
        return call.end([output])

    def alltoall(self, outputs: _Tensors, inputs: _Tensors, opts: Any = None) -> Work:
        inputs = self._one_for_each_rank(inputs, None)
        outputs = self._one_for_each_rank(outputs, inputs[0])
        call = Call(self._group, opts, inputs[0])
        source = call.blocks(_unshared(inputs, outputs), reads=True)
        call.issue(_ALLTOALLV, source, call.blocks(outputs, writes=True))
        return call.end(outputs)

    def all_to_all_single(
        self,
        output: Tensor,
        tensor: Tensor,
        output_splits: Sequence[int],
        input_splits: Sequence[int],
        opts: Any = None,
    ) -> Work:
        call, source, destination = self._between(output, tensor, opts)
        source = call.apart(tensor, source, destination)
        if len(output_splits) or len(input_splits):
            sent = self._split("input", tensor, source, input_splits)
            received = self._split("output", output, destination, output_splits)
        else:
            # Still an alltoallv, since another rank may give split sizes.
            self._rows_for_each_rank("input", tensor)
            if source[1] != destination[1]:
                sizes = f"{tensor.numel()} elements, but the output {output.numel()}"
                raise invalid(f"there are no split sizes, and the input has {sizes}")
            counts = [source[1] // self._group.size] * self._group.size
            sent, received = (source[0], counts, None), (destination[0], counts, None)
        call.issue(_ALLTOALLV, sent, received)
        return call.end([output])

    def barrier(self, opts: Any = None) -> Work:
        # As on Gloo and NCCL, it also waits for the rank's earlier collectives.
        earlier = self._group.running_collectives()
        call = Call(self._group, opts, None)
        if opts is not None and not opts.asyncOp:
            while earlier:
                earlier.pop().advance(float("inf"))
        call.issue(_BARRIER, None, None)
        work = call.end([])
        return Work.joining([*earlier, work])

    def send(self, tensors: _Tensors, peer: int, tag: int) -> Work:
        tensor, peer = _only(tensors), self._rank("destination", peer)
        return Call(self._group, None, tensor).transfer(tensor, peer, tag, is_send=True)

    def recv(self, tensors: _Tensors, peer: int, tag: int) -> Work:
        tensor, peer = _only(tensors), self._rank("source", peer)
        return Call(self._group, None, tensor).transfer(tensor, peer, tag, is_send=False)

    def recv_anysource(self, _tensors: _Tensors, _tag: int) -> Work:
        raise unsupported("cannot receive from any source: give recv or irecv its src")

    def allreduce_coalesced(self, tensors: _Tensors, opts: Any = None) -> Work:
        return _each(self.allreduce, opts, [[tensor] for tensor in tensors])

    def allgather_coalesced(
        self, outputs: list[_Tensors], inputs: _Tensors, opts: Any = None
    ) -> Work:
        by_input = [[list(blocks)] for blocks in zip(*outputs, strict=True)]
        return _each(self.allgather, opts, by_input, [[tensor] for tensor in inputs])

    def all_gather_single_coalesced(
        self, outputs: _Tensors, inputs: _Tensors, opts: Any = None
    ) -> Work:
        return _each(self.all_gather_single, opts, outputs, inputs)

    def reduce_scatter_single_coalesced(
        self, outputs: _Tensors, inputs: _Tensors, opts: Any = None
    ) -> Work:
        return _each(self.reduce_scatter_single, opts, outputs, inputs)

    def start_coalescing(self) -> None:
        self._group.batch = []

    def end_coalescing(self) -> Work:
        works, self._group.batch = self._group.batch or [], None
        return Work.joining(works)

    def set_timeout(self, timeout: timedelta) -> None:
        self._group.timeout = timeout.total_seconds()

    def abort(self) -> None:
        self._group.abort("the process group's abort() was called")
        self._group.close()

    def shutdown(self) -> None:
        self._group.close()

    def getBackendName(self) -> str:
        return NAME

    # The names of earlier releases of PyTorch.
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    alltoall_base = all_to_all_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced

    def _allreduce_sparse(self, tensor: Tensor, op: ReduceOp) -> Work:
        """Every rank gathers all entries and adds them in rank order. It blocks, to learn sizes."""
        if op != _SUM:
            raise unsupported("sparse tensors can only be summed")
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

    def _between(self, output: Tensor, tensor: Tensor, opts: Any) -> tuple[Call, Span, Span]:
        if output.dtype is not tensor.dtype:
            raise invalid(f"the input is {tensor.dtype} but the output {output.dtype}")
        call = Call(self._group, opts, tensor)
        return call, call.span(tensor, reads=True), call.span(output, writes=True)

    def _rank(self, role: str, rank: int) -> int:
        if not 0 <= rank < self._group.size:
            raise invalid(f"the {role} {rank} is not in a group of {self._group.size}")
        return rank

    def _one_for_each_rank(self, tensors: _Tensors, like: Tensor | None) -> _Tensors:
        if len(tensors) != self._group.size:
            raise invalid(f"a list has {len(tensors)} tensors for {self._group.size} ranks")
        dtype = (tensors[0] if like is None else like).dtype
        if any(tensor.dtype is not dtype for tensor in tensors):
            raise invalid(f"a list has a tensor that is not {dtype}")
        return list(tensors)

    def _rows_for_each_rank(self, role: str, tensor: Tensor) -> int:
        shape, size = tensor.shape, self._group.size
        if not shape or shape[0] % size:
            raise invalid(f"an {role} of shape {list(shape)} does not divide among {size} ranks")
        return shape[0] // size

    def _split(self, role: str, tensor: Tensor, span: Span, splits: Sequence[int]) -> Blocks:
        size = self._group.size
        if not len(splits):
            splits = [self._rows_for_each_rank(role, tensor)] * size
        rows = len(tensor)
        if len(splits) != size or sum(splits) != rows or min(splits) < 0:
            problem = f"do not divide its {rows} rows among {size} ranks"
            raise invalid(f"the {role}'s split sizes {list(splits)} {problem}")
        row_bytes = span[1] // rows if rows else 0
        return span[0], [int(split) * row_bytes for split in splits], None


def _only(items: Sequence[_Item]) -> _Item:
    if len(items) != 1:
        raise invalid(f"a call takes one tensor from each process, not {len(items)}")
    return items[0]


def _unshared(inputs: _Tensors, outputs: _Tensors) -> _Tensors:
    """``inputs``, with a copy for each one that writing ``outputs`` might change."""
    written = {_storage(tensor) for tensor in outputs}
    return [tensor.detach().clone() if _storage(tensor) in written else tensor for tensor in inputs]


def _storage(tensor: Tensor) -> int:
    is_plain = tensor.layout is torch.strided and type(tensor) in (Tensor, torch.nn.Parameter)
    return tensor.untyped_storage().data_ptr() if is_plain else id(tensor)


def _each(operation: Callable[..., Work], opts: Any, *columns: Sequence[Any]) -> Work:
    """A coalesced call: ``operation`` on each row of arguments."""
    if len({len(column) for column in columns}) > 1:
        raise invalid("a coalesced call needs as many outputs as inputs")
    works = [operation(*row, opts) for row in zip(*columns, strict=True)]
    return DONE if all(work is DONE for work in works) else Work.joining(works)
