from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, final

_ToException: TypeAlias = Callable[[str, str, int | None], Exception]
_Side: TypeAlias = tuple[int, int] | tuple[int, Sequence[int], Sequence[int] | None] | None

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
    def run(
        self, operation: Operation, sides: tuple[_Side, _Side], root: int, timeout: float
    ) -> None: ...
    def post(
        self,
        operation: Operation,
        sides: tuple[_Side, _Side],
        root: int,
        timeout: float,
        stream: int | None,
    ) -> Request: ...
    def post_transfer(
        self,
        is_send: bool,
        peer: int,
        tag: int,
        buffer: tuple[int, int],
        timeout: float,
        on_device: bool,
    ) -> Request: ...
    def abort(self, reason: str) -> None: ...

@final
class Request:
    def wait(self, seconds: float) -> bool: ...
    def watch(self, news: object) -> None: ...

def announce(news: object) -> None: ...
def next_announced() -> Any: ...
