"""The life of a group: joining, calls in flight, and closing."""

import contextlib
import functools
import os
import threading
import time
import weakref
from collections.abc import Callable

from . import _callbacks, _completion, _fp16_hook, _native
from ._errors import to_exception
from ._meeting import Meeting
from ._order import Order
from ._streams import Streams
from ._work import Work

GRACE_SECONDS = 5.0
"""How long a closing group waits for calls that are still running."""
_RECEIVE_GRACE_SECONDS = 0.1
_FIRST_SWEEP = 8
_WATCHDOG_SECONDS = 0.2

_lock = threading.Lock()
_context: Callable[[], _native.Context | None] = lambda: None  # noqa: E731
_open_groups: dict["Group", None] = {}
_watchdog: "_Watchdog | None" = None


class Group:
    """One rank's part in a process group."""

    def __init__(self, meeting: Meeting, backend: str) -> None:
        self.rank = meeting.rank
        self.size = meeting.size
        self.global_ranks = meeting.global_ranks
        self.timeout = meeting.timeout.total_seconds()
        self.store = meeting.store
        self.backend = backend
        """The name that the program has asked for."""
        self.name = ""
        self.backends: list[object] = []
        """torch may hold only their C++ parts."""
        self.batch: list[Work] | None = None
        """The calls so far, inside torch's coalescing manager."""
        self._process = os.getpid()
        self._pending: dict[Work, bool] = {}
        self._next_sweep = _FIRST_SWEEP
        self._context: _native.Context | None = shared_context()
        make_exception = functools.partial(to_exception, self.global_ranks)
        team = self._context.team(self.rank, self.size, meeting.allgather, make_exception)
        # The rank that serves the store may exit once all the others have read it.
        team.collective(_native.Operation("barrier"), None, None, 0, self.timeout, True, None)
        self.team: _native.Team | None = team
        self.streams = Streams(team, self.rank, self.global_ranks)
        self.order = Order(team, self.size, self.store, "stalled callback")
        _callbacks.wrap_futures()
        _fp16_hook.listen()
        _set_open(self, True)

    def refuse(self, error: Exception) -> Exception:
        """Give a refused collective its place, so that the next does not meet its peers."""
        if (team := self.team) is not None:
            with self.order.turn(self.timeout) as turn:
                team.skip(turn.tag)
        return error

    def has_running_calls(self) -> bool:
        return self.streams.awaits_peers() or not all(it.is_idle() for it in list(self._pending))

    def track(self, work: Work, is_collective: bool) -> None:
        """Keep ``work`` until it ends."""
        if len(self._pending) >= self._next_sweep:
            for earlier in list(self._pending):
                earlier.tidy()
            self._next_sweep = max(_FIRST_SWEEP, 2 * len(self._pending))
        if _callbacks.this_thread.callback is None:
            work.place = self.order.program_calls
        work.enter(self._pending, is_collective)
        if self.batch is not None:
            self.batch.append(work)

    def running_collectives(self) -> list[Work]:
        """In a callback, not those that the program made after attaching it: peers may not have."""
        works = [work for work, is_collective in self._pending.copy().items() if is_collective]
        callback = _callbacks.this_thread.callback
        if callback is None or (key := callback.keys.get(self.order)) is None:
            return works + self.streams.repeats()
        return [work for work in works if work.place <= key[0]]

    def abort(self, reason: str) -> None:
        """Fail the group on every rank."""
        if self.team is not None:
            self.streams.abort(reason)

    def close(self) -> None:
        """Let running calls end, or else stop them.

        A receive that nothing has matched is left standing, since only an abort could stop it, and
        the other ranks may go on without this one.
        """
        if self._process != os.getpid():
            return
        start = time.monotonic()
        for work in [*self._pending, *self.streams.repeats()]:
            if work.is_host_receive():
                if not work.advance(start + _RECEIVE_GRACE_SECONDS - time.monotonic()):
                    work.abandon("this rank closed the process group before the message came")
            elif not work.advance(start + GRACE_SECONDS - time.monotonic()):
                self.abort("it closed the process group while a call was still running")
                work.advance(float("inf"))
        self.team = self._context = None
        self.streams.close()
        self.order.close()
        _set_open(self, False)


class _Watchdog(threading.Thread):
    def __init__(self) -> None:
        super().__init__(name="ucc-watchdog", daemon=True)
        self.must_stop = threading.Event()

    def run(self) -> None:
        while not self.must_stop.wait(_WATCHDOG_SECONDS):
            for group in list(_open_groups):
                with contextlib.suppress(RuntimeError):  # The group's own calls report its failure.
                    group.order.look_for_stall(group.has_running_calls, group.timeout)


def _set_open(group: Group, is_open: bool) -> None:
    """The watchdog runs while this process has an open group."""
    global _watchdog
    with _lock:
        if is_open:
            _open_groups[group] = None
            if _watchdog is None:
                (_watchdog := _Watchdog()).start()
            return
        _open_groups.pop(group, None)
        if _watchdog is not None and not _open_groups:
            _watchdog.must_stop.set()
            _watchdog.join()
            _watchdog = None


def shared_context() -> _native.Context:
    """The context of the open groups, or a new one with the environment's present settings."""
    global _context
    with _lock:
        context = _context() or _native.Context(functools.partial(to_exception, ()))
        _context = weakref.ref(context)
        return context


def close_all() -> None:
    """Get ready for the interpreter's exit."""
    for group in reversed(list(_open_groups)):
        group.close()
    _completion.stop()


def _leave_to_parent() -> None:
    """A forked child makes groups of its own, and has none of its parent's threads."""
    global _lock, _context, _watchdog
    _lock, _context, _watchdog = threading.Lock(), lambda: None, None
    _open_groups.clear()
    _callbacks.listeners.clear()


os.register_at_fork(after_in_child=_leave_to_parent)
