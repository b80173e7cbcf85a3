"""Runs a function as the ranks of a job, under a watchdog.

The ranks are forked, so a job does not pay for importing torch.
"""

import contextlib
import faulthandler
import multiprocessing
import multiprocessing.connection
import os
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Iterator
from datetime import timedelta

import torch
import torch.distributed as dist

WATCHDOG_SECONDS = 60
TIMEOUT = timedelta(seconds=40)

Body = Callable[[int, int], None]
"""Gets the rank and the number of ranks."""


def run_bare(
    size: int, body: Callable[[int, dist.Store], None], dying: Collection[int] = ()
) -> None:
    """Run ``body(rank, store)`` on each rank. All but the ``dying`` must succeed."""

    def main(rank: int, path: str) -> None:
        faulthandler.dump_traceback_later(WATCHDOG_SECONDS - 1, file=sys.__stderr__)
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        torch.set_num_threads(1)
        body(rank, dist.FileStore(path, -1))

    fork = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder:
        ranks = [fork.Process(target=main, args=(rank, f"{folder}/store")) for rank in range(size)]
        with _started(ranks):
            deadline = time.monotonic() + WATCHDOG_SECONDS
            running = {process.sentinel: rank for rank, process in enumerate(ranks)}
            while running:
                ended = multiprocessing.connection.wait(running, deadline - time.monotonic())
                assert ended, f"ranks {sorted(running.values())} hang"
                for rank in map(running.pop, ended):
                    ranks[rank].join()
                    status = ranks[rank].exitcode
                    assert (status != 0) == (rank in dying), f"rank {rank} ended with {status}"


def run(size: int, body: Body, dying: Collection[int] = ()) -> None:
    """Run ``body`` on each rank, with ucc_rs as the default group."""

    def in_group(rank: int, store: dist.Store) -> None:
        dist.init_process_group("ucc_rs", store=store, rank=rank, world_size=size, timeout=TIMEOUT)
        body(rank, size)
        dist.destroy_process_group()

    run_bare(size, in_group, dying)


@contextlib.contextmanager
def _started(processes: list[multiprocessing.Process]) -> Iterator[None]:
    try:
        for process in processes:
            process.start()
        yield
    finally:
        for process in filter(multiprocessing.Process.is_alive, processes):
            process.kill()
            process.join()
