"""Runs PyTorch's own distributed tests on 3 ranks, with ucc_rs in Gloo's place.

    python torch_suite.py [--gloo] [CASE ...]

A case that fails is tried on Gloo too, and counts as failed only if it passes there. Importing the
tests takes seconds, so that is done once and the ranks are forked.
"""

import argparse
import faulthandler
import multiprocessing
import os
import sys
import tempfile
import time
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

RANKS = 3
WATCHDOG_SECONDS = 100
FEWEST_PASSES = 112
"""Fewer would mean that the cases are being skipped for a wrong reason."""

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("cases", nargs="*", help="by default all")
parser.add_argument("--gloo", action="store_true", help="run them on Gloo instead")
parser.add_argument("--jobs", type=int, default=4, help="cases at a time; they mostly sleep")
options = parser.parse_args()
del sys.argv[1:]

os.environ.pop("UCC_TORCH_REPLACE", None)
os.environ.update(BACKEND="gloo", WORLD_SIZE=str(RANKS), INIT_METHOD="file://")
os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1", MASTER_ADDR="127.0.0.1")

import torch._dynamo  # noqa: E402  Most cases would each import it.
import torch.distributed as dist  # noqa: E402
from torch.testing._internal import common_distributed  # noqa: E402

# It asks for 8 ranks, though the cases with a subgroup need only 3.
common_distributed.skip_if_small_worldsize = lambda case: case

from torch.testing._internal.distributed import distributed_test as suite  # noqa: E402

import ucc_rs  # noqa: E402

FORK = multiprocessing.get_context("fork")
SKIP_CODES = {skip.exit_code for skip in common_distributed.TEST_SKIPS.values()}


class Cases(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
    is_switched = False

    def run_test(self, *args: object) -> None:
        assert type(dist.group.WORLD).__module__.startswith("ucc_rs") == self.is_switched
        super().run_test(*args)


def run_rank(name: str, rank: int, folder: str, is_switched: bool) -> None:
    log = os.open(f"{folder}/log", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.dup2(log, 1), os.dup2(log, 2)
    faulthandler.enable()
    faulthandler.dump_traceback_later(WATCHDOG_SECONDS, exit=True)
    suite.INIT_METHOD = f"file://{folder}/init"
    os.environ.update(TEMP_DIR=folder, INIT_METHOD=suite.INIT_METHOD)
    if is_switched:
        warnings.filterwarnings("error", "ucc_rs: ")
        ucc_rs.register("gloo")
    Cases.is_switched = is_switched
    _ours, theirs = FORK.Pipe()
    Cases._run(rank, name, f"{folder}/store", theirs)


class Run:
    """One case on all ranks."""

    def __init__(self, name: str, is_switched: bool) -> None:
        self.name = name
        self._folder = tempfile.TemporaryDirectory()
        for part in ("barrier", "test_dir"):
            Path(self._folder.name, part).mkdir()
        arguments = [(name, rank, self._folder.name, is_switched) for rank in range(RANKS)]
        self._ranks = [FORK.Process(target=run_rank, args=its) for its in arguments]
        for rank in self._ranks:
            rank.start()

    def outcome(self) -> str | None:
        codes = {rank.exitcode for rank in self._ranks}
        if codes - SKIP_CODES - {0, None}:
            return "failed"
        if codes & SKIP_CODES:
            return "skipped"
        return None if None in codes else "passed"

    def close(self) -> str:
        """Returns what the ranks have printed."""
        for rank in self._ranks:
            rank.kill()
            rank.join()
        with self._folder:
            return Path(self._folder.name, "log").read_text(errors="replace")


def run_all(names: Iterable[str], is_switched: bool) -> Iterator[tuple[str, str, str]]:
    """Each case's name, outcome and output."""
    waiting, running = list(names), list[Run]()
    while waiting or running:
        while waiting and len(running) < options.jobs:
            name = waiting.pop(0)
            if getattr(getattr(Cases, name), "__unittest_skip__", False):
                yield name, "skipped", ""
            else:
                running.append(Run(name, is_switched))
        time.sleep(0.02)
        for run in running.copy():
            if outcome := run.outcome():
                running.remove(run)
                yield run.name, outcome, run.close()


def main() -> int:
    names = options.cases or [name for name in dir(Cases) if name.startswith("test_")]
    counts, logs = Counter[str](), {}
    for name, outcome, log in run_all(names, is_switched=not options.gloo):
        if outcome == "failed":
            logs[name] = log
        else:
            counts[outcome] += 1
    for name, outcome, _ in run_all(logs, is_switched=False):
        if outcome == "passed":
            counts["failed"] += 1
            print(f"FAILED {name}\n{logs[name]}")
        else:
            counts["skipped"] += 1
            print(f"skipped {name}, which Gloo does not pass either")
    print("PyTorch", torch.__version__)
    print(", ".join(f"{counts[it]} {it}" for it in ("passed", "failed", "skipped")))
    return counts["failed"] > 0 or counts["passed"] < (1 if options.cases else FEWEST_PASSES)


if __name__ == "__main__":
    sys.exit(main())
