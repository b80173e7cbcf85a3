"""CUDA tensors on the stand-in driver, whose counts of calls carry over to hardware.

cuda_check.py is the test for a GPU.
"""

import ctypes
import functools
import os
import random
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import pytest
import torch
import torch.distributed as dist

import stand_in
import ucc_rs
from stand_in import COUNT, DEFAULT, DeviceTensor, Stream, busy, counted, filled, on

pytestmark = pytest.mark.skipif(
    "UCC_TEST_STAND_IN" not in os.environ, reason="needs the stand-in driver (scripts/test-python)"
)

IN_PLACE = {"UCC_TORCH_REPEAT_MAX": "0"}
ONE_QUEUE = {"FAKE_CUDA_MODES": "one-queue,driver-lock"}
STAGED = {"UCC_TLS": "shm"}


def options(kind: Any, **fields: object) -> Any:
    made = kind()
    for name, value in fields.items():
        setattr(made, name, value)
    return made


def in_turn(rank: int, store: dist.Store, name: str, action: Callable[[], Any]) -> Any:
    """No rank begins ``action`` before those below it have returned from theirs."""
    store.wait([f"{name} {earlier}" for earlier in range(rank)], timedelta(seconds=30))
    result = action()
    store.set(f"{name} {rank}", "")
    return result


@pytest.mark.parametrize(
    "env", [{}, IN_PLACE, STAGED, {**IN_PLACE, "UCC_TL_CUDA_ALLTOALL_USE_COPY_ENGINE": "n"}]
)
def test_each_collective_gives_its_result_each_time(env: dict[str, str]) -> None:
    def body(backend: Any, rank: int, _store: dist.Store) -> None:
        for k in range(0, 300, 100):
            whole = filled(-1, 3 * COUNT)
            backend.all_to_all_single(whole, filled(k + rank, 3 * COUNT), [], []).wait()
            assert whole.tolist()[::COUNT] == [k, k + 1, k + 2]
            blocks = [filled(-1) for _ in range(3)]
            backend.alltoall(blocks, [filled(k + 10 * rank + to) for to in range(3)]).wait()
            assert [it.values() for it in blocks] == [{k + 10 * peer + rank} for peer in range(3)]
            uneven = [filled(-1, 10 * peer + 1) for peer in range(3)]
            backend.allgather([uneven], [filled(k + rank, 10 * rank + 1)]).wait()
            assert [block.values() for block in uneven] == [{k}, {k + 1}, {k + 2}]
            backend.all_gather_single(whole, filled(k - rank)).wait()
            assert whole.tolist()[::COUNT] == [k, k - 1, k - 2]
            backend.reduce_scatter_single(part := filled(-1), whole).wait()
            assert part.values() == {3 * (k - rank)}
            root = options(dist.BroadcastOptions, rootRank=1)
            backend.broadcast([tensor := filled(k + rank)], root).wait()
            assert tensor.values() == {k + 1}
            root = options(dist.ReduceOptions, rootRank=2)
            backend.reduce([tensor := filled(k + rank)], root).wait()
            assert tensor.values() == {3 * k + 3 if rank == 2 else k + rank}
            root = options(dist.ScatterOptions, rootRank=0)
            backend.scatter([part], [blocks] if rank == 0 else [], root).wait()
            assert part.values() == {k + 10 * rank}

            work = backend.allreduce_coalesced(totals := [filled(k + rank), filled(rank, 7)])
            with on(Stream()):
                work.wait()
                assert [total.values() for total in totals] == [{3 * k + 3}, {3}]
        dist.barrier()

    stand_in.run(3, body, **env)


@pytest.mark.parametrize(("env", "batches"), [(IN_PLACE, 1), ({}, 3)])
def test_an_alltoall_is_one_batch_beside_the_default_stream(
    env: dict[str, str], batches: int
) -> None:
    """Through the group's buffer it has a local batch on either side."""

    def body(backend: Any, rank: int, store: dist.Store) -> None:
        source, output = filled(-1, 8 * COUNT), filled(-1, 8 * COUNT)
        with counted() as calls, busy():
            source.fill(rank)
            work = backend.all_to_all_single(output, source, [], [])
            assert not work.is_completed()
            if rank == 0:  # Its stream holds every rank's call up, but no default stream.
                store.wait([f"went on {peer}" for peer in range(1, 8)])
        DEFAULT.synchronize()
        store.set(f"went on {rank}", "")
        work.wait()
        source.fill(-2)
        assert output.tolist()[::COUNT] == list(range(8))
        assert (calls["cuMemcpyBatchAsync"], calls["cuMemcpyAsync"]) == (batches, 0)
        assert calls["cuLaunchKernel"] == calls["cuStreamSynchronize"] == 0
        assert len(source.streams - {DEFAULT}) == len(output.streams - {DEFAULT}) == 1

    stand_in.run(8, body, **env)


def test_a_blocking_call_orders_its_stream_and_leaves_the_allocator_free() -> None:
    def body(backend: Any, rank: int, _store: dist.Store) -> None:
        tensor = filled(-1)
        with busy():
            tensor.fill(rank + 1)
            backend.allreduce([tensor], options(dist.AllreduceOptions, asyncOp=False))
        assert tensor.values() == {3}
        assert tensor.streams == {DEFAULT}

    stand_in.run(2, body)


@pytest.mark.parametrize("env", [{}, ONE_QUEUE, STAGED])
def test_a_step_that_repeats_waits_for_no_peer(env: dict[str, str]) -> None:
    def body(backend: Any, rank: int, store: dist.Store) -> None:
        def tensors() -> list[DeviceTensor]:
            return [filled(0, count) for count in [3 * COUNT, 3 * COUNT, *[1, COUNT, 99] * 7]]

        def step(number: int) -> list[Any]:
            for tensor in [source, *buckets]:
                tensor.fill(number + rank)
            works = [backend.allreduce([bucket]) for bucket in buckets]
            return [*works, backend.all_to_all_single(output, source, [], [])]

        output, source, *buckets = tensors()
        for number in range(4):
            if (number, rank) == (2, 1):  # The others cannot know that this is no repeat.
                output, source, *buckets = tensors()
            with counted() as calls:
                act = functools.partial(step, number)
                works = in_turn(rank, store, f"step {number}", act) if number else act()
            for work in works:
                work.wait()
            assert all(bucket.values() == {3 * number + 3} for bucket in buckets)
            assert output.tolist()[::COUNT] == [number, number + 1, number + 2]
            if number and env is not STAGED:
                assert set(calls) == {"cuMemcpyBatchAsync", "cuLaunchKernel"}

    stand_in.run(3, body, **env)


def test_an_alltoall_may_repeat_for_some_ranks_only() -> None:
    def body(backend: Any, rank: int, _store: dist.Store) -> None:
        chance = random.Random(1)
        for number in range(30):
            base = chance.choice([0, 4, 9])
            counts = [[base] * 4 for _ in range(4)]
            for _ in range(chance.choice([0, 0, 1, 2])):
                counts[chance.randrange(4)][chance.randrange(4)] = chance.randrange(12)
            sent, received = counts[rank], [row[rank] for row in counts]
            values = [100.0 * number + 10 * rank + to for to in range(4) for _ in range(sent[to])]
            source, output = DeviceTensor(torch.tensor(values)), filled(-1, sum(received))
            backend.all_to_all_single(output, source, received, sent).wait()
            expected = [
                100 * number + 10 * it + rank for it in range(4) for _ in range(received[it])
            ]
            assert output.tolist() == expected

    stand_in.run(4, body, **ONE_QUEUE)


def test_more_shapes_than_are_kept_and_larger_ones_than_the_limit() -> None:
    def body(backend: Any, rank: int, _store: dist.Store) -> None:
        for count in [*range(1, 300), 1, 299, 1000, 1000]:
            backend.allreduce([tensor := filled(rank + count, count)]).wait()
            assert tensor.values() == {2 * count + 1}

    stand_in.run(2, body, UCC_TORCH_REPEAT_MAX="2K", FAKE_CUDA_DELAY_US="0")


@pytest.mark.parametrize("odd_count", [20, 30])
def test_a_repeat_that_meets_another_call_fails_at_once(odd_count: int) -> None:
    """The other rank repeats too, or makes a new call."""

    def body(backend: Any, rank: int, _store: dist.Store) -> None:
        for count in [10, 20]:
            backend.allreduce([filled(0, count)]).wait(timedelta(seconds=30))
        with pytest.raises(ucc_rs.CommunicationError, match=f"of {4 * odd_count} bytes") as error:
            backend.allreduce([filled(0, odd_count if rank else 10)]).wait(timedelta(seconds=30))
        assert error.value.kind == "Mismatch"

    stand_in.run(2, body)


def test_a_repeat_that_no_peer_makes_times_out_and_releases_its_stream() -> None:
    def body(backend: Any, rank: int, store: dist.Store) -> None:
        backend.allreduce([tensor := filled(1)]).wait(timedelta(seconds=30))
        if rank == 0:
            soon = options(dist.AllreduceOptions, timeout=timedelta(seconds=0.3))
            (work := backend.allreduce([tensor], soon)).wait()
            DEFAULT.synchronize()
            assert work.exception().kind == "TimedOut"
            store.set("over", "")
        store.wait(["over"])

    stand_in.run(2, body)


def test_a_future_stands_for_the_stream_of_the_group(monkeypatch: pytest.MonkeyPatch) -> None:
    class Future:
        def set_result(self, _value: object) -> None:
            self.event = stand_in.current_stream().record_event()

    monkeypatch.setattr("ucc_rs._work.Work._new_future", lambda _work: Future())

    def body(backend: Any, rank: int, store: dist.Store) -> None:
        backend.allreduce([tensor := filled(rank)]).wait()

        def start() -> Future:
            future = backend.allreduce([tensor]).get_future()
            DEFAULT.synchronize()  # It would hang on rank 0 if the future had made it wait.
            return future

        DEFAULT.wait_event(in_turn(rank, store, "start", start).event)
        assert tensor.values() == {2}

    stand_in.run(2, body)


@pytest.mark.parametrize("env", [{}, {"FAKE_CUDA_MODES": "one-queue"}])
def test_a_pipeline_is_enqueued_while_its_streams_are_busy(env: dict[str, str]) -> None:
    def body(backend: Any, rank: int, _store: dist.Store) -> None:
        batches = [filled(-1) for _ in range(6)]
        with counted() as calls, busy():
            for number, batch in enumerate(batches):
                batch.fill(number) if rank == 0 else backend.recv([batch], rank - 1, 0).wait()
                if rank < 2:
                    backend.send([batch], rank + 1, 0).wait()
                    batch.fill(-2)
        assert calls["cuStreamSynchronize"] == calls["cuEventSynchronize"] == 0
        assert [it.values() for it in batches] == [{n if rank == 2 else -2} for n in range(6)]
        assert all(batch.streams - {DEFAULT} for batch in batches)

    stand_in.run(3, body, **env)


@pytest.mark.parametrize(
    "env", [{}, {"UCC_TORCH_STREAM_TRANSFERS": "n"}, ONE_QUEUE, {**STAGED, **ONE_QUEUE}]
)
def test_sends_and_receives_may_be_posted_in_any_order(env: dict[str, str]) -> None:
    def body(backend: Any, rank: int, _store: dist.Store) -> None:
        chance, count = random.Random(rank), 100_000
        for number in range(12):
            ends = [(peer, tag) for peer in range(3) for tag in range(2) if peer != rank]
            received = {end: [filled(-1, count), filled(-1, count)] for end in ends}
            sent = {end: [filled(10 * rank + end[1] + it, count) for it in (0, 5)] for end in ends}
            total = filled(rank)
            posts = [(backend.send, sent, end) for end in ends]
            posts += [(backend.recv, received, end) for end in ends]
            chance.shuffle(posts)
            calls = [
                functools.partial(post, [it], *end) for post, of, end in posts for it in of[end]
            ]
            if reduces := number % 3:  # It overtakes some of them, and others on each rank.
                place = len(calls) if reduces == 1 else chance.randrange(len(calls))
                calls.insert(place, functools.partial(backend.allreduce, [total]))
            works = [call() for call in calls]
            chance.shuffle(works)
            for work in works:
                work.wait()
            for (peer, tag), pair in received.items():
                assert [it.values() for it in pair] == [{10 * peer + tag}, {10 * peer + tag + 5}]
            assert total.values() == {3 if reduces else rank}

    stand_in.run(3, body, **env)


def test_a_receive_may_stand_across_collectives_and_a_send_needs_no_wait() -> None:
    def body(backend: Any, rank: int, _store: dist.Store) -> None:
        message, total = filled(7 * rank), filled(1)
        work = backend.recv([message], 1, 3) if rank == 0 else None
        for _ in range(3):
            backend.allreduce([total]).wait()
        assert total.values() == {8}
        backend.send([message], 0, 3) if work is None else work.wait()
        assert message.values() == {7}

    stand_in.run(2, body, **ONE_QUEUE)


def test_the_ends_of_a_transfer_may_be_on_either_side_of_a_repeat() -> None:
    def body(backend: Any, rank: int, store: dist.Store) -> None:
        message, total = filled(7 * rank), filled(1)
        backend.allreduce([total]).wait()
        if rank == 0:
            works = [backend.allreduce([total])]
            store.set("posted", "")
            works.append(backend.recv([message], 1, 0))
        else:
            store.wait(["posted"])
            works = [backend.send([message], 0, 0)]
            time.sleep(0.3)  # The other rank is in its receive by now.
            works.append(backend.allreduce([total]))
        for work in works:
            work.wait()
        assert (message.values(), total.values()) == ({7}, {4})

    stand_in.run(2, body, FAKE_CUDA_MODES="one-queue")


def test_a_receive_of_another_size_fails_the_group() -> None:
    def body(backend: Any, rank: int, _store: dist.Store) -> None:
        post = backend.recv if rank else backend.send
        with pytest.raises(ucc_rs.CommunicationError, match="sent 40 bytes"):
            post([filled(0, 10 + rank)], 1 - rank, 0).wait()
        with pytest.raises(ucc_rs.CommunicationError):
            dist.barrier()

    stand_in.run(2, body)


def test_calls_are_captured_and_replayed_between_repeats() -> None:
    def body(backend: Any, rank: int, _store: dist.Store) -> None:
        total, received = filled(0), filled(-1)

        def step() -> None:
            backend.allreduce([total]).wait()
            works = [backend.send([total], 1 - rank, 0), backend.recv([received], 1 - rank, 0)]
            for work in works:
                work.wait()

        step()
        DEFAULT.synchronize()
        replay = stand_in.capture(step)
        for number, run in enumerate([replay, step, replay, replay, step]):
            total.fill(number + rank)
            run()
            assert received.values() == {2 * number + 1}

    stand_in.run(2, body)


def test_one_rank_gets_freed_memory_back_at_once() -> None:
    def device_bytes() -> int:
        zero = ctypes.c_uint64(0)
        return stand_in.status("fake_cuda_count", b"device bytes", zero, zero)

    def body(backend: Any, rank: int, _store: dist.Store) -> None:
        before, tensor = device_bytes(), filled(rank, 1 << 20)
        backend.allreduce([tensor]).wait(timedelta(seconds=30))
        dist.barrier()
        if rank == 0:
            stand_in.driver("cuMemFree_v2", tensor.memory)
            ucc_rs.empty_cache()
            assert device_bytes() - before < tensor.nbytes
        dist.barrier()

    stand_in.run(2, body, **IN_PLACE)
