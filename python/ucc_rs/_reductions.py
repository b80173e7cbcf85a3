"""torch's element types and reduce operations in the library's terms."""

import torch
from torch.distributed import ReduceOp

from ._errors import unsupported
from ._group import Group
from ._native import Operation

_DATATYPES = {
    **{f"{sign}int{bits}": f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)},
    **{name: name for name in ("float16", "bfloat16", "float32", "float64")},
    "bool": "uint8",
    "complex64": "float32_complex",
    "complex128": "float64_complex",
}
_OPS = {
    "SUM": "sum",
    "PREMUL_SUM": "sum",
    "AVG": "avg",
    "PRODUCT": "prod",
    "MIN": "min",
    "MAX": "max",
    "BAND": "band",
    "BOR": "bor",
    "BXOR": "bxor",
}
# A bool must stay 0 or 1.
_BOOL_OPS = {name: op for name, op in _OPS.items() if name not in ("AVG", "PREMUL_SUM")} | {
    "SUM": "lor"
}

_known: dict[tuple[str, torch.dtype, int], Operation] = {}


def reduction(group: Group, collective: str, dtype: torch.dtype, op: ReduceOp) -> Operation:
    # The hash of a ReduceOp is its number, and is the quickest way to get at that.
    key = (collective, dtype, hash(op))
    return _known.get(key) or _known.setdefault(key, _translate(group, collective, dtype, op))


def _translate(group: Group, collective: str, dtype: torch.dtype, op: ReduceOp) -> Operation:
    name: str = op.op.name  # type: ignore[attr-defined]
    datatype = _DATATYPES.get(str(dtype).removeprefix("torch."))
    native_op = (_BOOL_OPS if dtype is torch.bool else _OPS).get(name)
    if datatype is None or native_op is None:
        raise group.refuse(unsupported(f"cannot reduce {dtype} with ReduceOp.{name}"))
    return Operation(collective, datatype, native_op)
