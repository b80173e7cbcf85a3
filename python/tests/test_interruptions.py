"""Ctrl-C, and restarts on the store of a job that has died."""

import os
import signal
import tempfile
import threading
import time

import pytest
import torch
import torch.distributed as dist

import marks
import ranks


def press_ctrl_c_soon() -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()


@marks.each_route
def test_ctrl_c_interrupts_a_blocked_call_which_goes_on(whole_group: bool) -> None:
    def body(rank: int, _size: int) -> None:
        store, tensors = dist.distributed_c10d._get_default_store(), torch.ones(4, 1 << 16)
        calls = [
            lambda: dist.all_reduce(tensors[0]),
            lambda: dist.all_reduce(tensors[1], async_op=True).wait(),
            lambda: dist.all_reduce(tensors[2], async_op=True).wait(ranks.TIMEOUT),
            lambda: dist.send(tensors[0].new_zeros(1), 0) if rank else dist.recv(tensors[3], 1),
            dist.barrier,
        ]
        if rank == 0:
            for call in calls:
                press_ctrl_c_soon()
                with pytest.raises(KeyboardInterrupt):
                    call()
            store.set("interrupted", "")
        else:
            store.wait(["interrupted"])
            for call in calls[:-1]:
                call()
        while rank == 0 and tensors[0].ne(2).any():
            time.sleep(0.01)
        dist.barrier()
        assert tensors[:3].eq(2).all()

    ranks.run(2, body, whole_group=whole_group)


@pytest.mark.parametrize("present", [0, 1])
def test_ctrl_c_interrupts_the_wait_for_other_ranks(present: int) -> None:
    def body(_rank: int, store: dist.Store) -> None:
        press_ctrl_c_soon()
        with pytest.raises(KeyboardInterrupt):
            dist.init_process_group("ucc_rs", store=store, rank=present, world_size=2)

    ranks.run_bare(1, body)


class DyingStore(dist.Store):
    """Ends the process just before one of its writes."""

    def __init__(self, store: dist.Store, writes: int) -> None:
        super().__init__()
        self.store, self.writes = store, writes

    def set(self, key: str, value: bytes) -> None:
        if self.writes == 0:
            os._exit(1)
        self.writes -= 1
        self.store.set(key, value)

    def get(self, key: str) -> bytes:
        return self.store.get(key)

    def check(self, keys: list[str]) -> bool:
        return self.store.check(keys)

    def wait(self, keys: list[str], *timeout: object) -> None:
        self.store.wait(keys, *timeout)


@pytest.mark.parametrize("victim", [0, 1])
def test_a_restart_recovers_wherever_a_rank_died(victim: int) -> None:
    def attempt(path: str, writes: int | None) -> None:
        def body(rank: int, _store: dist.Store) -> None:
            store = dist.FileStore(path, -1)
            if writes is not None and rank == victim:
                store = DyingStore(store, writes)
            if writes is not None:
                signal.setitimer(signal.ITIMER_REAL, 0.4)  # The launcher ends the survivors.
            dist.init_process_group(
                "ucc_rs", store=store, rank=rank, world_size=3, timeout=ranks.TIMEOUT
            )
            dist.all_reduce(total := torch.ones(1))
            assert total == 3
            if writes is not None:
                os._exit(1)

        ranks.run_bare(3, body, dying=() if writes is None else range(3))

    with tempfile.TemporaryDirectory() as folder:
        for writes in range(5):
            attempt(f"{folder}/store", writes)
            attempt(f"{folder}/store", None)
