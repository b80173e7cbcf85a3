from collections.abc import Callable
from typing import Any, TypeAlias, final

import torch
from torch import Tensor

from ._call import Side

_ToException: TypeAlias = Callable[[str, str, int | None], Exception]

@final
class Operation:
    def __new__(cls, collective: str, datatype: str = "uint8", op: str = "sum") -> Operation: ...

@final
class Context:
    def __new__(cls, to_exception: _ToException) -> Context: ...
    def team(
        self, rank: int, size: int, allgather: Callable[[bytes], bytes], to_exception: _ToException
    ) -> Team: ...

@final
class Team:
    def collective(
        self,
        operation: Operation,
        input: Side,
        output: Side,
        root: int,
        timeout: float,
        is_blocking: bool,
        tag: int | None,
    ) -> Call | None: ...
    def skip(self, tag: int | None) -> None: ...
    def transfer(
        self, is_send: bool, tensor: Tensor, peer: int, tag: int, timeout: float
    ) -> Call: ...
    def abort(self, reason: str) -> None: ...

@final
class Call:
    def post(self, stream: int | None = None) -> Request: ...
    @property
    def device(self) -> torch.device | None: ...
    @property
    def held(self) -> list[Tensor]: ...
    @property
    def write_backs(self) -> list[tuple[Tensor, Tensor]]: ...

@final
class Request:
    def wait(self, seconds: float) -> tuple[bool, Exception | None]: ...
    def watch(self, news: object) -> None: ...

def announce(news: object) -> None: ...
def next_announced() -> Any: ...
