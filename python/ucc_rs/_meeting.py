"""Ranks meet through torch's store. It needs no native code, so a rank without that can say so.

A store outlives its groups and, under torchrun, the ranks that died with their keys half written.
So each meeting has keys of its own, under a random name of rank 0's. Another rank asks for that
name with a random word, which no earlier answer can match.
"""

import itertools
import secrets
import time
from collections.abc import Callable, Sequence
from datetime import timedelta

from torch._C._distributed_c10d import PrefixStore, Store

from . import _NAME
from ._errors import to_exception
from ._parameters import Timeout, seconds

_LONGEST_NAP_SECONDS = 0.2


class Meeting:
    """One attempt to make a group. The constructor returns once all ranks have come."""

    def __init__(
        self,
        store: Store,
        rank: int,
        size: int,
        timeout: Timeout,
        global_ranks: Sequence[int] = (),
        problem: str = "",
    ) -> None:
        self.rank = rank
        self.size = size
        self.timeout = timedelta(seconds=seconds(timeout))
        self.global_ranks = list(global_ranks or range(size))
        self._rounds = itertools.count()
        self._deadline = time.monotonic() + seconds(timeout)
        lobby, word = PrefixStore(_NAME, store), secrets.token_hex(8)
        if rank > 0:
            lobby.set(f"question {rank}", word)
            if not self._poll(lambda: lobby.check([f"answer {word}"])):
                raise self._late(0)
            word = lobby.get(f"answer {word}").decode()
        self.store: Store = PrefixStore(word, lobby)
        """Holds no key of another meeting."""
        keys = self._post(problem.encode())
        absent = dict.fromkeys(range(1, size), b"")

        def have_all_come() -> bool:
            for peer, answered in list(absent.items()) if rank == 0 else ():
                if self.store.check([keys[peer]]):
                    del absent[peer]
                elif lobby.check([key := f"question {peer}"]):
                    absent[peer] = question = lobby.get(key)
                    if question != answered:
                        lobby.set(f"answer {question.decode()}", word)
            return self.store.check(keys)

        if not self._poll(have_all_come):
            self._name_a_late_rank(keys)
        self.problems = [it.decode() for it in self.store.multi_get(keys)]
        """Why each rank cannot take part, if it cannot."""

    def allgather(self, mine: bytes) -> bytes:
        keys = self._post(mine)
        try:
            self.store.wait(keys, self.timeout)
        except RuntimeError:
            self._name_a_late_rank(keys)
            raise
        return b"".join(self.store.multi_get(keys))

    def _post(self, mine: bytes) -> list[str]:
        number = next(self._rounds)
        keys = [f"{number}/rank {peer}" for peer in range(self.size)]
        self.store.set(keys[self.rank], mine)  # type: ignore[arg-type]
        return keys

    def _poll(self, is_done: Callable[[], bool]) -> bool:
        """Unlike the store's own wait, this lets Ctrl-C in."""
        start = time.monotonic()
        while not is_done():
            if (now := time.monotonic()) >= self._deadline:
                return False
            time.sleep(min(0.001 + (now - start) / 8, _LONGEST_NAP_SECONDS))
        return True

    def _name_a_late_rank(self, keys: list[str]) -> None:
        for peer, key in enumerate(keys):
            if not self.store.check([key]):
                raise self._late(peer)

    def _late(self, rank: int) -> Exception:
        message = f"rank {rank} did not join the group within {self.timeout}"
        return to_exception(self.global_ranks, "TimedOut", message, rank)
