"""Tests of `parallel` with worker processes. tests/integration has the slower fault tests."""

import gc
import itertools
import os
import random
import signal
import sys
import threading
import time

import numpy as np
import pytest

import aiopipe as ap
from aiopipe.elements import stacking
from aiopipe.parallel import shared_memory
from aiopipe.parallel.shared_memory import ArenaReader, ArenaWriter, create_arena_file
from aiopipe.testing import Raised
from tests.support.helpers import collect_outcomes

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs memfd_create and /proc")


def is_running(pid):
    try:
        with open(f"/proc/{pid}/stat") as file:
            return file.read().rpartition(")")[2].split()[0] != "Z"
    except FileNotFoundError, ProcessLookupError:
        return False


def wait_until(condition, timeout=10):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@linux_only
def test_workers_persist_reuse_memory_and_end_with_the_dataset():
    rows = ap.range(60).map(lambda x: (os.getpid(), random.random(), np.full((2, 30_000), x).T[1:]))
    dataset = rows.parallel(2, partitions=3)
    pids, numbers, arrays = zip(*dataset, strict=True)
    assert len(set(pids) - {os.getpid()}) == 2
    assert len(set(numbers)) == 60
    views = [array[5:, 1] for array in arrays]
    del arrays
    addresses = set()
    for expected, (pid, _, array) in enumerate(dataset):
        assert (pid, array[-1, -1]) == (pids[expected], expected)
        addresses.add(array.ctypes.data)
        array[:] = -1
    assert len(addresses) < 30
    with dataset.iterator() as first, dataset.iterator() as second:
        assert [next(it)[2][0, 0] for it in (first, first, second)] == [0, 1, 0]
        assert len(first.checkpoint()) < 10_000
    del dataset, first, second
    wait_until(lambda: not any(map(is_running, pids)))
    assert [set(view.tolist()) for view in views] == [{x} for x in range(60)]


async def test_stream_and_checkpoints_do_not_depend_on_workers():
    def convert(x):
        if x == 7:
            raise ValueError("seven")
        return x

    rows = ap.range(40).filter(lambda x: x % 5).shuffle(3, seed=0).map(convert)
    in_process = rows.parallel(0, partitions=3)
    multiprocess = rows.parallel(1, partitions=3)
    expected = await collect_outcomes(in_process)
    assert Raised("ValueError", "seven") in expected
    for saving, restoring in itertools.product((in_process, multiprocess), repeat=2):
        for position in (0, 1, 5, len(expected)):
            async with saving.iterator() as iterator:
                prefix = await ap.testing.outcomes(iterator, position)
                blob = iterator.checkpoint()
            assert prefix + await collect_outcomes(restoring, blob) == expected


@linux_only
async def test_worker_that_dies_in_a_batch_is_replaced(tmp_path, caplog):
    def kill_once(x):
        marker = tmp_path / "killed"
        if x == 21 and not marker.exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return np.full(10_000, x)

    batches = ap.range(48).map(kill_once).batch(4).parallel(1, partitions=2)
    rows = np.concatenate(await batches.collect())
    np.testing.assert_equal(rows, np.arange(48)[:, None].repeat(10_000, axis=1))
    assert "died with exit code -9; resuming partition" in caplog.text


def test_unpicklable_pipeline_is_fatal():
    lock = threading.Lock()
    with pytest.raises(TypeError, match="could not be pickled for a worker"):
        list(ap.range(2).map(lambda _: lock.locked()).parallel(1))


@linux_only
def test_arena_reuses_only_dropped_blocks_and_frees_surplus_pages(monkeypatch):
    monkeypatch.setattr(shared_memory, "_MIN_EXTENT_BYTES", 1 << 16)
    monkeypatch.setattr(shared_memory, "_MAX_FREE_BYTES", 1 << 17)
    descriptor = create_arena_file()
    writer = ArenaWriter(descriptor)
    reader = ArenaReader(descriptor)
    generator = random.Random(0)
    views = {}
    for step in range(250):
        data = bytes([step]) * generator.randrange(1, 100_000)
        views[data] = reader.create_view(writer.share_buffer(memoryview(data)))[:]
        if generator.random() < 0.7:
            del views[generator.choice(list(views))]
        writer.release_blocks(reader.take_dropped_blocks())
    assert all(view.tobytes() == data for data, view in views.items())
    views.clear()
    writer.release_blocks(reader.take_dropped_blocks())
    assert 0 < os.fstat(descriptor).st_blocks * 512 <= 1 << 17
    reader.close()


@linux_only
@pytest.mark.parametrize("first_to_drop", ["worker", "parent"])
def test_stacked_batch_is_shared_in_place_until_both_sides_drop_it(monkeypatch, first_to_drop):
    descriptor = create_arena_file()
    writer = ArenaWriter(descriptor)
    reader = ArenaReader(descriptor)
    monkeypatch.setattr(stacking, "_batch_allocator", writer.allocate_bytes)

    def stack_rows(value):
        writer.release_blocks(reader.take_dropped_blocks())
        return ap.stack([np.full((100, 200), value)] * 2)

    views = {"worker": stack_rows(1)}
    address = views["worker"].ctypes.data
    views["parent"] = reader.create_view(writer.share_buffer(views["worker"].data)).view(int)
    views["worker"] += 1
    del views[first_to_drop]
    other = stack_rows(7)
    assert set(views.popitem()[1].flat) == {2}
    assert stack_rows(8).ctypes.data == address != other.ctypes.data
    reader.close()


@linux_only
@pytest.mark.parametrize(
    "add_consumer",
    [
        lambda dataset: dataset.prefetch(2, thread=True),
        lambda dataset: dataset.prefetch(2).take(30),
        lambda dataset: dataset.map(abs, concurrency=2),
        lambda dataset: dataset.batch(2).unbatch().shuffle(2).repeat(2),
    ],
)
@pytest.mark.slow
def test_workers_end_without_a_garbage_collection(add_consumer):
    gc.disable()
    try:
        dataset = add_consumer(ap.range(20).map(lambda _: os.getpid()).parallel(1))
        (pid,) = set(dataset)
        assert next(iter(dataset)) == pid
        del dataset
        wait_until(lambda: not is_running(pid))
    finally:
        gc.enable()


def describe_worker(_):
    return os.getppid(), os.environ.get("CORPUS"), os.getcwd(), np.random.random()


@linux_only
@pytest.mark.slow
def test_fork_server_is_reused_until_an_inherited_setting_changes(monkeypatch, tmp_path):
    rows = ap.range(2).map(describe_worker)
    first_dataset = rows.parallel(2)
    server_pids, _, _, numbers = zip(*first_dataset, *rows.parallel(2), strict=True)
    (server_pid,) = set(server_pids) - {os.getpid()}
    assert len(set(numbers)) == 4
    monkeypatch.setenv("CORPUS", "books")
    monkeypatch.chdir(tmp_path)
    assert {row[1:3] for row in rows.parallel(2)} == {("books", str(tmp_path))}
    assert {row[0] for row in first_dataset} == {server_pid}
    del first_dataset
    wait_until(lambda: not is_running(server_pid))


@linux_only
@pytest.mark.slow
def test_killed_fork_server_loses_no_element():
    dataset = ap.range(40).map(lambda x: (os.getppid(), np.full(5000, x))).parallel(2)
    values = []
    for server_pid, array in dataset:
        values.append(array[0])
        if len(values) == 5:
            assert server_pid != os.getpid()
            os.kill(server_pid, signal.SIGKILL)
    assert values == list(range(40))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    "create_changed",
    [
        lambda: ap.from_iterable(list(range(30))).take(25).batch(2),
        lambda: ap.from_iterable(list(range(20))).take(25).batch(3),
        lambda: ap.from_iterable(list(range(20))).map(abs).take(25).batch(2),
    ],
)
def test_rejected_upstream_change_does_not_suggest_allow_changes(workers, create_changed):
    saved = ap.from_iterable(list(range(20))).take(25).batch(2)
    with saved.parallel(0, partitions=2).iterator() as iterator:
        next(iterator)
        blob = iterator.checkpoint()
    for allow_changes in (False, True):
        with pytest.raises(ap.CheckpointError) as caught:
            list(create_changed().parallel(workers).iterator(blob, allow_changes=allow_changes))
        assert "pass allow_changes" not in str(caught.value)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.slow
def test_rank_of_unknown_length_warns_once_at_its_end(workers, caplog):
    list(ap.range(8).parallel(workers, world_size=2))
    list(ap.range(8).filter(bool).parallel(workers))
    dataset = ap.range(8).filter(bool).parallel(workers, world_size=2)
    assert list(dataset) == list(dataset) == [2, 4, 6]
    (message,) = caplog.messages
    assert "rank 0 of 2 has ended after 3 elements" in message


@pytest.mark.slow
def test_iterator_of_a_temporary_dataset_keeps_its_workers():
    iterator = iter(ap.range(2).map(lambda _: os.getpid()).parallel(1).repeat(3))
    assert len(set(iterator)) == 1
