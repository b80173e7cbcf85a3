"""Runs a function as the ranks of a job, under a watchdog.

The ranks are forked, so a job does not pay for importing torch.
"""

import contextlib
import faulthandler
import multiprocessing
import multiprocessing.connection
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Iterator
from datetime import timedelta

import torch
import torch.distributed as dist

import ucc_rs

WATCHDOG_SECONDS = 60
TIMEOUT = timedelta(seconds=40)

Body = Callable[[int, int], None]
"""Gets the rank and the number of ranks."""


def run_bare(
    size: int, body: Callable[[int, dist.Store], None], dying: Collection[int] = ()
) -> None:
    """Run ``body(rank, store)`` on each rank. All but the ``dying`` must succeed."""

    def main(rank: int, path: str) -> None:
        faulthandler.enable(sys.__stderr__)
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


def run(
    size: int,
    body: Body,
    dying: Collection[int] = (),
    backend: str = "ucc_rs",
    whole_group: bool | None = None,
) -> None:
    """Run ``body`` on each rank, with ucc_rs as the default group under the name ``backend``."""

    def in_group(rank: int, store: dist.Store) -> None:
        ucc_rs.register(backend, whole_group=whole_group)
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=TIMEOUT)
        body(rank, size)
        dist.destroy_process_group()

    run_bare(size, in_group, dying)


def python(*arguments: object, **environment: str) -> str:
    """The output of a new interpreter."""
    # On SIGTERM torchrun ends its ranks, which it cannot do on the SIGKILL of subprocess's timeout.
    command = ["timeout", "-k", "35", str(3 * WATCHDOG_SECONDS), sys.executable, *arguments]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"} | environment
    return subprocess.check_output(list(map(str, command)), text=True, env=environment)


def torchrun(*arguments: object, **environment: str) -> str:
    """The output of a job of 2 ranks."""
    options = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    return python("-m", "torch.distributed.run", *options, *arguments, **environment)


def is_ours(group: dist.ProcessGroup) -> bool:
    """Whether ucc_rs serves the group's host tensors."""
    return type(group._get_backend(torch.device("cpu"))).__module__.startswith("ucc_rs")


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
