"""Large saves stay off the event loop, and a blocked loop does not time out a healthy call."""

import asyncio
import threading
import time
import types

import pytest

import aiopipe as ap
from aiopipe.checkpoint import buffer_snapshot, gil
from aiopipe.checkpoint.buffer_snapshot import BufferSnapshot
from aiopipe.iteration.position import capture_position
from aiopipe.iteration.write_queue import WriteQueue


@pytest.fixture(autouse=True)
def small_thresholds(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(buffer_snapshot, "MIN_LENGTH", 10)
    monkeypatch.setattr(BufferSnapshot, "chunk_length", 8)


def append_marker(row):
    row["tags"].append("seen")
    return row


def build_mutating_pipeline(row_count=120):
    rows = ap.range(row_count).map(lambda index: {"index": index, "tags": []})
    rows = rows.unique(lambda row: (row["index"] % (row_count - 10),))
    return rows.shuffle(50, seed=0).map(append_marker)


@pytest.mark.parametrize("saved_count", [1, 30, 60, 80])
def test_position_is_unaffected_by_later_mutation(saved_count):
    dataset = build_mutating_pipeline()
    with dataset.iterator() as iterator:
        for _ in range(saved_count):
            next(iterator)
        position = capture_position(iterator)
        expected = list(iterator)
    assert position.has_large_buffers
    assert list(dataset.iterator(position.pack_checkpoint())) == expected


@pytest.mark.parametrize("add_buffer", [lambda rows: rows.prefetch(100), ap.Dataset.cache])
async def test_prefetch_and_cache_defer_their_elements(add_buffer):
    rows = ap.range(200).map(lambda index: {"index": index, "tags": []})
    dataset = add_buffer(rows).map(append_marker)
    async with dataset.iterator() as iterator:
        for _ in range(20):
            await anext(iterator)
            await asyncio.sleep(0)
        position = capture_position(iterator)
        expected = [row async for row in iterator]
    assert position.has_large_buffers
    assert [row async for row in dataset.iterator(position.pack_checkpoint())] == expected


@pytest.mark.parametrize("failing_count", [40, 700, 1980])
async def test_job_encodes_large_buffers_on_its_writer_thread(failing_count, monkeypatch):
    threads = set()
    encode_values = BufferSnapshot.encode_values

    def record_thread(self):
        threads.add(threading.current_thread())
        return encode_values(self)

    monkeypatch.setattr(BufferSnapshot, "encode_values", record_thread)
    expected = list(build_mutating_pipeline(2000))
    failing_rows = [expected[failing_count]]

    async def call_service(row):
        await asyncio.sleep(0)
        if row in failing_rows:
            raise PermissionError
        return row

    dataset = build_mutating_pipeline(2000).map(call_service)
    with pytest.raises(PermissionError):
        await dataset.write_jsonl("out", checkpoint="job.ckpt", every=0.001)
    failing_rows.clear()
    await dataset.write_jsonl("out", checkpoint="job.ckpt", every=0.001)
    assert await ap.read_jsonl("out").collect() == expected
    assert threads
    assert threading.current_thread() not in threads


async def test_unsupported_value_in_a_large_buffer_is_reported():
    dataset = ap.range(100).map(lambda _: object()).shuffle(50).map(id)
    with pytest.raises(ap.CheckpointError, match=r"cannot save the buffer of .*BufferShuffle"):
        await dataset.write_jsonl("out", checkpoint="job.ckpt", every=0)


@pytest.mark.parametrize("executor", [None, "thread"])
async def test_blocked_loop_does_not_time_out_a_call(executor):
    loop = asyncio.get_running_loop()
    has_response = threading.Event()

    def block_loop():
        time.sleep(0.8)
        loop.call_later(0.01, has_response.set)

    async def call_on_loop(index):
        loop.call_soon(block_loop)
        while not has_response.is_set():
            await asyncio.sleep(0.005)
        return index

    def call_on_thread(index):
        loop.call_soon_threadsafe(block_loop)
        has_response.wait(10)
        return index

    function = call_on_thread if executor else call_on_loop
    assert await ap.range(1).map(function, executor=executor, timeout=0.5).collect() == [0]


async def test_call_times_out_on_a_loop_that_is_always_late():
    async def block_loop_repeatedly(_):
        for _ in range(500):
            time.sleep(0.008)
            await asyncio.sleep(0)

    with pytest.raises(TimeoutError, match=r"timeout=0\.02"):
        await ap.range(1).map(block_loop_repeatedly, timeout=0.02).collect()


async def test_busy_loop_hands_the_gil_to_an_unfinished_write(monkeypatch):
    handoff_durations = []
    has_three_handoffs = threading.Event()

    def record_handoff(seconds):
        handoff_durations.append(seconds)
        if len(handoff_durations) == 3:
            has_three_handoffs.set()

    monkeypatch.setattr(gil, "time", types.SimpleNamespace(sleep=record_handoff))
    writes = WriteQueue()
    write = asyncio.create_task(writes.run(lambda: has_three_handoffs.wait(10)))
    while not write.done():
        await asyncio.sleep(0)
    await writes.aclose()
    assert write.result()
    assert min(handoff_durations) > 0
    handoff_durations.clear()
    await asyncio.sleep(0.02)
    assert not handoff_durations


def test_encoding_thread_releases_the_gil_once_per_time_slice(monkeypatch):
    items = []
    release_counts = []
    clock = types.SimpleNamespace(
        monotonic=lambda: len(items) * 0.0007, sleep=lambda _: release_counts.append(len(items))
    )
    monkeypatch.setattr(gil, "time", clock)
    for item in gil.iter_with_gil_releases(range(10)):
        items.append(item)
    assert items == list(range(10))
    assert release_counts == [3, 6, 9]
