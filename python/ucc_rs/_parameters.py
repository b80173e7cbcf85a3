"""Takes arguments as the methods of torch's own classes do."""

import functools
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

Timeout = timedelta | float

# torch's names differ between calls and releases, but always come in this order.
_PLACES = {
    name: place
    for place, names in enumerate(
        [
            "output outputs output_tensor output_tensors output_lists outputTensor",
            "input inputs input_tensor input_tensors input_list inputTensor tensor tensors",
            "output_split_sizes dstRank srcRank",
            "input_split_sizes tag",
        ]
    )
    for name in names.split()
}


def seconds(timeout: Timeout) -> float:
    return timeout.total_seconds() if isinstance(timeout, timedelta) else timeout


def by_position(args: Sequence[Any], keywords: dict[str, Any]) -> tuple[Any, ...]:
    """``args``, and the tensors, ranks, sizes and tag that it takes out of ``keywords``."""
    names = sorted(keywords.keys() & _PLACES, key=_PLACES.__getitem__)
    return (*args, *map(keywords.pop, names))


def with_torchs_names(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(*args: Any, **keywords: Any) -> Any:
        return method(*by_position(args, keywords), **keywords) if keywords else method(*args)

    return call
