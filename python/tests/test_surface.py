"""Every member of torch's group, backend and work classes ends well or raises cleanly."""

import inspect
import re
import sys
import warnings
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

import marks
import ranks

CPU = torch.device("cpu")
INTERNAL = re.compile(
    "INTERNAL ASSERT|report a bug|pure virtual|recursion|"
    "unexpected keyword|positional argument|has no attribute",
    re.IGNORECASE,
)


def sample(annotation: str) -> Any:
    """A value for a parameter of this type, as pybind11 prints it."""
    depth = len(re.findall(r"(?:list|List|Sequence)\[", annotation))
    kind = re.sub(r"^(Optional|typing.Optional)\[", "", annotation)
    name = re.findall(r"\w+", kind.split("|")[0])[-1]
    values = {
        "Tensor": lambda: torch.ones(2),
        "device": lambda: CPU,
        "timedelta": lambda: timedelta(seconds=1),
        "Store": dist.HashStore,
        "ReduceOp": lambda: dist.ReduceOp.SUM,
        "BackendType": lambda: dist.ProcessGroup.BackendType.MPI,
        "Options": lambda: c10d.Backend.Options("ucc_rs", timedelta(seconds=1)),
        "dtype": lambda: torch.float32,
        "str": lambda: "name",
        "bool": lambda: False,
    }
    if "Callable" in annotation or name == "object":
        return lambda *_: None
    if name in ("int", "SupportsInt"):
        value: Any = 0
    elif name in values or (name.endswith("Options") and hasattr(c10d, name)):
        value = (values.get(name) or getattr(c10d, name))()
    else:
        return None
    for _ in range(depth):
        value = [value]
    return value


def argument_lists(method: Any) -> list[tuple[list[Any], dict[str, Any]]]:
    """For each overload, its required arguments, and all of them by position and by name."""
    lists: list[tuple[list[Any], dict[str, Any]]] = []
    for parameters in re.findall(
        r"^(?:\d+\. )?\w+\(self: (.*)\) -> ", inspect.getdoc(method), re.M
    ):
        parts = [part.split(" = ") for part in re.split(r", (?:\*, )?\w+: ", parameters)[1:]]
        for used in ([part for part in parts if len(part) == 1], parts):
            lists.append(([sample(part[0]) for part in used], {}))
        names = re.findall(r", (?:\*, )?(\w+): ", parameters)
        if names and "arg0" not in names:
            lists.append(([], {name: sample(it[0]) for name, it in zip(names, parts, strict=True)}))
    return lists


def walk(kind: type, make: Any) -> int:
    """Use each member of ``kind`` on an object of its own. Returns how many uses went well."""
    successes, errors = 0, []
    for name in list(vars(kind)):
        member = inspect.unwrap(getattr(kind, name))
        if name.startswith(("__", "_pybind")) or isinstance(member, type):
            continue
        is_property = isinstance(member, property)
        for arguments, keywords in (
            [([], {})] if is_property else argument_lists(member) if callable(member) else []
        ):
            print(kind.__name__, name, *keywords, file=sys.stderr, flush=True)  # For a crash.
            try:
                found = getattr(make(), name)
                if not is_property:
                    found(*arguments, **keywords)
                successes += 1
            except Exception as error:
                errors.append(f"{kind.__name__}.{name}: {error!r}")
    assert not (faults := list(filter(INTERNAL.search, errors))), "\n".join(faults)
    return successes


@marks.each_route
@marks.each_name
def test_every_member(backend: str, whole_group: bool) -> None:
    def body(_rank: int, _size: int) -> None:
        warnings.simplefilter("ignore")
        groups = []

        def group() -> dist.ProcessGroup:
            # A send that nothing matches would hold up the closing.
            while groups:
                groups.pop().abort()
            groups.append(dist.new_group(timeout=timedelta(seconds=1)))
            return groups[0]

        def failed() -> dist.Work:
            work = group().recv([torch.ones(1)], 0, 0)
            groups[0].abort()
            return work

        works = [
            lambda: group().allreduce([torch.ones(1)]),
            lambda: group().send([torch.ones(1)], 0, 0),
            lambda: group().barrier(),
            failed,
        ]
        assert walk(dist.ProcessGroup, group) > 60
        assert walk(c10d.Backend, lambda: group()._get_backend(CPU)) > 50
        assert sum(walk(dist.Work, work) for work in works) > 30
        group().abort()

    ranks.run(1, body, backend=backend, whole_group=whole_group)
