"""Matches the collectives that futures' callbacks post.

A callback runs when its future ends, so on each rank at another point among the program's calls and
the other callbacks. Its collectives therefore have a tag, and the program's never wait for them.
Before each, the ranks exchange which callback is asking, and the one that was attached first goes.
Where their callbacks are not the same, each rank takes its own first that posts.

A rank may also make the call from its program. It then takes no part in the exchange, until its
watchdog reads in the store that the others are waiting. They then post theirs without the tag.
"""

import contextlib
import math
import threading
from collections import Counter
from collections.abc import Callable, Iterator

import torch
from torch._C._distributed_c10d import Store

from . import _NAME, _native
from ._callbacks import Key, listeners, this_thread
from ._errors import CommunicationError

_EXCHANGE_TAG = 0
_CALLBACK_TAG = 1
_ALLGATHER = _native.Operation("allgather")
_NOWHERE = 1 << 62


class Turn:
    """A thread's wish to post a collective."""

    def __init__(self) -> None:
        self.tag: int | None = None
        self.is_granted = False
        self.wakes = threading.Semaphore(0)


class _Origin:
    """The program between two of its calls, or a callback. Either may attach callbacks."""

    def __init__(self, identity: int) -> None:
        self.identity = identity
        self._lines = Counter[int]()

    def attach(self, line: int) -> tuple[int, "_Origin"]:
        """The new callback's position, and its identity on any rank.

        Counting by source line keeps that identity where only some ranks attach a second callback.
        """
        self._lines[line] += 1
        # Hashes of numbers are the same in every process.
        return self._lines.total(), _Origin(hash((self.identity, line, self._lines[line])))


class Order:
    """A group's callbacks. A key begins with its place: the program's calls before the attaching.

    One waiting thread at a time is the leader. It runs the exchange, and hands the lead to the
    thread whose turn it is.
    """

    def __init__(self, team: _native.Team, size: int, store: Store, store_key: str) -> None:
        self.program_calls = 0
        self.is_in_call = False
        self._team: _native.Team | None = team
        self._size = size
        self._store = store
        self._store_key = store_key
        self._changed = threading.Condition()
        self._attached: dict[Key, _Origin] = {}
        self._program = _Origin(0)
        self._waiting: dict[Key, Turn] = {}
        self._has_leader = False
        self._exchanges = 0
        self._offer: str | None = None
        self._last_look: tuple[int, int] | None = None
        listeners.append(self)

    def close(self) -> None:
        if self._team is not None:
            self._team = None
            listeners.remove(self)

    def add(self, line: int, parent: Key | None) -> Key:
        """The key of a new callback. It sorts before the callback that attaches it."""
        with self._changed:
            if self._program.identity != self.program_calls:
                self._program = _Origin(self.program_calls)
            position, new = (self._attached[parent] if parent else self._program).attach(line)
            key = (*(parent[:-1] if parent else [self._program.identity]), position, math.inf)
            self._attached[key] = new
            return key

    def remove(self, key: Key) -> None:
        with self._changed:
            del self._attached[key]
            self._changed.notify()

    @contextlib.contextmanager
    def turn(self, timeout: float) -> Iterator[Turn]:
        """Wait until this thread may post one collective."""
        callback = this_thread.callback
        if callback is None or (key := callback.keys.get(self)) is None:
            self.program_calls += 1
            yield Turn()
            return
        turn = Turn()
        with self._changed:
            self._waiting[key] = turn
            self._changed.notify()
            is_leader, self._has_leader = not self._has_leader, True
        try:
            while not turn.is_granted:
                if not is_leader:
                    is_leader = turn.wakes.acquire()
                elif (chosen := self._choose(timeout)) is not None and chosen is not turn:
                    is_leader = False
                    chosen.wakes.release()
            is_leader = is_leader or turn.wakes.acquire()
            yield turn
        except BaseException:
            if not turn.is_granted:
                self._abort("a callback's collective was interrupted")
            raise
        finally:
            with self._changed:
                del self._waiting[key]
                if is_leader or turn.wakes.acquire(blocking=False):
                    self._pass_lead()

    def look_for_stall(self, has_running_calls: Callable[[], bool], timeout: float) -> None:
        """Tell of an exchange that has stalled, or join one if the program has made its call."""
        offer, last_look = self._offer, self._last_look
        self._last_look = (self.program_calls, self._exchanges)
        if offer is not None and last_look is not None and last_look[1] == self._exchanges:
            self._store.set(self._store_key, offer)
        if last_look != self._last_look or not (self.is_in_call or has_running_calls()):
            return
        if not self._store.check([self._store_key]):
            return
        exchange, place, calls = map(int, self._store.get(self._store_key).split())
        with self._changed:
            if self._has_leader or exchange != self._exchanges or not self._is_past(place, calls):
                return
            self._has_leader = True
        try:
            self._exchange([_NOWHERE, 0, 0, 0], timeout)
            self._exchange([True, False], timeout)
        finally:
            with self._changed:
                self._pass_lead()

    def _choose(self, timeout: float) -> Turn | None:
        """Agree with the other ranks on the next turn. ``None`` if this rank has had its call."""
        with self._changed:
            turn = self._waiting[key := min(self._waiting)]
        place, calls, identity = int(key[0]), self.program_calls, self._attached[key].identity
        self._offer = f"{self._exchanges} {place} {calls}"
        try:
            offers = self._exchange([place, int(key[1]), identity, calls], timeout)
        finally:
            self._offer = None
        tag: int | None = _CALLBACK_TAG
        if any(offer[2] != identity for offer in offers):
            place, _, identity, calls = min(offers)
            keys = (key for key, it in self._attached.copy().items() if it.identity == identity)
            same, is_past = next(keys, None), self._is_past(place, calls)
            answers = self._exchange([is_past, same is not None], timeout)
            if is_past:
                return None
            if any(answer[0] for answer in answers):
                tag = None
                self.program_calls += 1
            elif all(answer[1] for answer in answers):
                turn = self._wait_for(lambda: same, timeout)
            else:
                turn = self._wait_for(lambda: self._first_from(place), timeout)
        turn.tag, turn.is_granted = tag, True
        return turn

    def _is_past(self, place: int, calls: int) -> bool:
        """Whether the program has made more than ``calls``, with no callback left at ``place``."""
        return self.program_calls > calls and all(key[0] != place for key in self._attached.copy())

    def _first_from(self, place: int) -> Key:
        return min(key for key in self._attached.copy() if key[0] >= place)

    def _wait_for(self, callback: Callable[[], Key | None], timeout: float) -> Turn:
        with self._changed:
            limit = min(timeout, threading.TIMEOUT_MAX)
            if turn := self._changed.wait_for(lambda: self._waiting.get(callback() or ()), limit):
                return turn
        reason = f"a callback's collective waited for {timeout:g} s for an earlier callback"
        self._abort(reason)
        raise CommunicationError(f"{_NAME}: {reason}", "TimedOut")

    def _exchange(self, mine: list[int], timeout: float) -> list[list[int]]:
        if (team := self._team) is None:
            raise CommunicationError(f"{_NAME}: the process group has been destroyed", "Aborted")
        sent = torch.tensor(mine, dtype=torch.int64, device="cpu")
        everyones = sent.new_empty(self._size, len(mine))
        self._exchanges += 1
        team.collective(_ALLGATHER, sent, everyones, 0, timeout, True, _EXCHANGE_TAG)
        return everyones.tolist()

    def _pass_lead(self) -> None:
        if self._waiting:
            next(iter(self._waiting.values())).wakes.release()
        else:
            self._has_leader = False

    def _abort(self, reason: str) -> None:
        if (team := self._team) is not None:
            team.abort(reason)
