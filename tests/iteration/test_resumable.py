import asyncio
import contextlib
import errno
import os
import threading
import time

import anyio
import pytest

import aiopipe as ap
from aiopipe.checkpoint.store import CheckpointFile
from tests.support.helpers import make_async, make_failing


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state" / "loop.ckpt"


@pytest.fixture
def saves(monkeypatch):
    """The thread of each save that has reached the disk."""
    threads = []
    save = CheckpointFile.save

    def record_call(self, blob):
        save(self, blob)
        threads.append(threading.current_thread())

    monkeypatch.setattr(CheckpointFile, "save", record_call)
    return threads


def read_remaining(path, ds):
    """Return the elements that a rerun would yield if the process were killed at this point."""
    return list(ds.iterator(path.read_bytes()))


def create_idle_source(position, seconds=1000):
    async def call(x):
        if x == position:
            await asyncio.sleep(seconds)
        return x

    return ap.range(6).map(call)


QUICK = ap.range(6).map(int)


async def test_finished_resumable_yields_nothing(path):
    for expected in ([0, 1, 2, 3, 4, 5], []):
        async with QUICK.resumable(path) as iterator:
            assert [x async for x in iterator] == expected


@pytest.mark.parametrize("exit_kind", ["break", "raise", "cancel"])
async def test_unacknowledged_element_is_repeated(path, exit_kind):
    with anyio.CancelScope() as scope, contextlib.suppress(KeyError):
        async with QUICK.resumable(path, every=0) as iterator:
            async for x in iterator:
                if x == 3:
                    if exit_kind == "break":
                        break
                    if exit_kind == "raise":
                        raise KeyError
                    scope.cancel()
                    await asyncio.sleep(1)
    async with QUICK.resumable(path) as iterator:
        assert [x async for x in iterator] == [3, 4, 5]


@pytest.mark.looptime
async def test_resumable_saves_periodically_and_never_during_loop_body(path):
    left = []
    async with QUICK.resumable(path, every=25) as iterator:
        async for _ in iterator:
            await asyncio.sleep(10)
            left.append(len(read_remaining(path, QUICK)))
    assert left == [6, 6, 6, 3, 3, 3]


@pytest.mark.looptime
@pytest.mark.parametrize("every", [0, 5])
async def test_resumable_saves_changes_while_source_is_idle(path, every, saves):
    async def consume():
        async with create_idle_source(4).resumable(path, every=every) as iterator:
            return [x async for x in iterator]

    task = asyncio.create_task(consume())
    await asyncio.sleep(4.9)
    assert read_remaining(path, QUICK)[0] == (0 if every else 4)
    await asyncio.sleep(0.2)
    assert read_remaining(path, QUICK) == [4, 5]
    count = len(saves)
    await asyncio.sleep(20)
    assert len(saves) == count
    assert threading.current_thread() not in saves
    task.cancel()
    await asyncio.wait([task])


@pytest.mark.looptime
async def test_resumable_continues_and_saves_after_wait_times_out(path):
    received = []
    async with create_idle_source(2, 8).prefetch(1).resumable(path, every=5) as iterator:
        while len(received) < 3:
            with contextlib.suppress(TimeoutError):
                received.append(await asyncio.wait_for(anext(iterator), 1.5))
    assert received == [0, 1, 2]
    assert read_remaining(path, QUICK.prefetch(1)) == [2, 3, 4, 5]


@pytest.mark.parametrize("buffered", [False, True])
async def test_unhandled_error_is_retried_by_rerun(path, buffered):
    def build(*failing):
        ds = ap.range(8).map(make_async(make_failing(*failing)))
        return ds.prefetch(3) if buffered else ds

    done = []
    with pytest.raises(ValueError, match="bad 5"):
        async with build(5).resumable(path, every=0) as iterator:
            async for x in iterator:
                done.append(x)
    rerun_elements = read_remaining(path, build())
    assert done == [0, 1, 2, 3, 4]
    assert rerun_elements == list(range(rerun_elements[0], 8))
    assert rerun_elements[0] == 5 or (buffered and rerun_elements[0] < 5)


async def test_handled_error_is_skipped_by_rerun(path):
    async with ap.range(6).map(make_failing(1)).resumable(path, every=0) as iterator:
        await anext(iterator)
        with pytest.raises(ValueError, match="bad 1"):
            await anext(iterator)
        assert read_remaining(path, QUICK)[0] == 1
        await anext(iterator)
        assert read_remaining(path, QUICK)[0] == 2


@pytest.mark.looptime
@pytest.mark.parametrize("every", [0, 3])
async def test_shared_resumable_saves_without_skipping_elements(path, every):
    ds = ap.range(60)
    done = set()
    lags = []

    async def consume(seconds):
        async for x in iterator:
            await asyncio.sleep(seconds)
            left = set(read_remaining(path, ds))
            assert done | left == set(range(60))
            lags.append(len(done & left))
            done.add(x)

    async with ds.resumable(path, every=every) as iterator:
        await asyncio.gather(consume(1.01), consume(1.37), consume(2.93))
    assert max(lags) < 25
    assert read_remaining(path, ds) == []


@pytest.mark.looptime
@pytest.mark.parametrize("exit_kind", ["break", "raise"])
async def test_task_that_exits_with_element_blocks_checkpoint(path, exit_kind):
    async def exit_loop_early():
        async for _ in iterator:
            if exit_kind == "raise":
                raise KeyError
            break

    async with QUICK.resumable(path, every=0) as iterator:
        await anext(iterator)
        await asyncio.gather(exit_loop_early(), return_exceptions=True)
        assert [x async for x in iterator] == [2, 3, 4, 5]
    assert 1 in read_remaining(path, QUICK)


async def test_element_read_through_wait_for_belongs_to_calling_task(path):
    async def others():
        return [x async for x in iterator]

    async with QUICK.resumable(path, every=0) as iterator:
        assert await asyncio.wait_for(anext(iterator), 5) == 0
        assert await asyncio.create_task(others()) == [1, 2, 3, 4, 5]
    assert read_remaining(path, QUICK)[0] == 0


async def test_resumable_supports_one_task_per_element(path):
    async def step():
        return await anext(iterator)

    async with QUICK.resumable(path, every=0) as iterator:
        assert [await asyncio.create_task(step()) for _ in range(3)] == [0, 1, 2]
    assert read_remaining(path, QUICK) == [2, 3, 4, 5]


@pytest.mark.looptime
@pytest.mark.parametrize("tasks", [1, 3])
async def test_user_state_is_consistent_with_position(path, tasks):
    ds = ap.range(12)

    async def consume(seconds):
        async for x in iterator:
            await asyncio.sleep(seconds)
            iterator.user_state["total"] = iterator.user_state.get("total", 0) + x
            rerun = ds.iterator(path.read_bytes())
            assert rerun.user_state.get("total", 0) + sum(rerun) == 66

    async with ds.resumable(path, every=0) as iterator:
        await asyncio.gather(*(consume(1 + n / 3) for n in range(tasks)))
    async with ds.resumable(path) as iterator:
        assert iterator.user_state == {"total": 66}


def test_resumable_supports_plain_for(path):
    with QUICK.resumable(path, every=0) as iterator:
        for x in iterator:
            if x == 3:
                break
            iterator.user_state["last"] = x
    for last, expected in [(2, [3, 4, 5]), (2, [])]:
        with QUICK.resumable(path) as iterator:
            assert (iterator.user_state["last"], list(iterator)) == (last, expected)


@pytest.mark.parametrize("prefetched", [False, True])
def test_plain_for_saves_during_wait(path, prefetched):
    def build(fn):
        return ap.range(6).map(fn).prefetch(1) if prefetched else ap.range(6).map(fn)

    async def until_saved(x):
        async with asyncio.timeout(10):
            while x == 4 and await asyncio.to_thread(read_remaining, path, build(int)) != [4, 5]:
                await asyncio.sleep(0.01)
        return x

    with build(until_saved).resumable(path, every=0.05) as iterator:
        assert list(iterator) == [0, 1, 2, 3, 4, 5]
    assert read_remaining(path, build(int)) == []


def test_stats_count_from_restored_position(path):
    with ap.range(5).resumable(path, every=0) as iterator:
        assert [next(iterator) for _ in range(3)] == [0, 1, 2]
    with ap.range(5).resumable(path, stats=True) as iterator:
        assert list(iterator) == [2, 3, 4]
    assert [stage.elements for stage in iterator.stats()] == [3]


async def test_early_close_saves_nothing(path):
    async with QUICK.resumable(path, every=0) as iterator:
        await anext(iterator)
        await iterator.aclose()
        assert [x async for x in iterator] == []
    with QUICK.resumable(path, every=0) as iterator:
        assert next(iterator) == 0
        iterator.close()
        assert list(iterator) == []
    assert read_remaining(path, QUICK)[0] == 0


@pytest.mark.parametrize("step", ["fsync", "replace"])
async def test_failed_save_is_raised_and_keeps_previous_checkpoint(path, step, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    async with QUICK.resumable(path, every=0) as iterator:
        assert [await anext(iterator), await anext(iterator)] == [0, 1]
        with monkeypatch.context() as patch:
            patch.setattr(os, step, full)
            with pytest.raises(OSError, match="No space"):
                await anext(iterator)
        assert read_remaining(path, QUICK) == [1, 2, 3, 4, 5]
        assert not list(path.parent.glob("*.tmp"))
        assert [x async for x in iterator] == [2, 3, 4, 5]


async def test_slow_disk_does_not_block_event_loop(path, monkeypatch):
    writing = threading.Event()
    may_finish = threading.Event()
    save = CheckpointFile.save

    def save_when_released(self, blob):
        writing.set()
        assert may_finish.wait(10)
        save(self, blob)

    async with ap.count().resumable(path, every=1e-9) as iterator:
        monkeypatch.setattr(CheckpointFile, "save", save_when_released)
        received = [await anext(iterator)]
        while not writing.is_set():
            await asyncio.sleep(0.001)
            received.append(await anext(iterator))
        received += [await anext(iterator) for _ in range(5)]
        may_finish.set()
    assert received == list(range(len(received)))


async def test_unsaveable_pipeline_fails_on_entry(path):
    source = iter("abc")
    with pytest.raises(ap.ExternalStateError, match="resume"):
        async with ap.from_iterable(source).resumable(path):
            pass
    with (
        pytest.raises(ap.ExternalStateError, match="resume"),
        ap.from_iterable(source).resumable(path),
    ):
        pass
    assert (list(source), path.exists()) == (["a", "b", "c"], False)


@pytest.mark.parametrize("other", [ap.range(7).map(int), None])
async def test_mismatched_checkpoint_is_rejected_and_kept(path, other):
    with QUICK.resumable(path):
        pass
    if other is None:
        path.write_bytes(path.read_bytes()[:-9])
    before = path.read_bytes()
    for _ in range(2):  # The first error must release the lock.
        with pytest.raises(ap.CheckpointError, match="start again from the beginning, delete"):
            async with (other or QUICK).resumable(path):
                pass
    assert path.read_bytes() == before


async def test_checkpoint_lock_covers_every_path_to_file(path, tmp_path):
    (tmp_path / "link").symlink_to(path)
    async with QUICK.resumable(path):
        for name in (path, tmp_path / "link"):
            with pytest.raises(ap.CheckpointError, match="in use"), QUICK.resumable(name):
                pass
    with QUICK.resumable(tmp_path / "link") as iterator:
        assert len(list(iterator)) == 6
    assert read_remaining(path, QUICK) == []


async def test_cancelled_entry_releases_lock(path, monkeypatch):
    claim = CheckpointFile.acquire_and_read
    monkeypatch.setattr(
        CheckpointFile, "acquire_and_read", lambda self: time.sleep(0.05) or claim(self)
    )
    first = QUICK.resumable(path)
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(0.01), first:
            pass
    async with QUICK.resumable(path) as iterator:
        assert await anext(iterator) == 0


async def test_resumable_rejects_invalid_arguments_and_usage(path):
    with pytest.raises(RuntimeError, match="enter it first"):
        await anext(QUICK.resumable(path))
    async with QUICK.resumable(path) as iterator:
        with pytest.raises(RuntimeError, match="only once"):
            await iterator.__aenter__()
    with pytest.raises(TypeError, match="resumable: path must be a path, got b"):
        QUICK.resumable(b"blob")
    with pytest.raises(ValueError, match="must be a local path"):
        QUICK.resumable("memory://loop.ckpt")
    with pytest.raises(ValueError, match="resumable: every"):
        QUICK.resumable(path, every=-1)


def run_sync_epochs(ds, path, stop):
    for epoch in range(3):
        with ds.resumable(path, every=0, epoch=epoch) as it:
            for x in it:
                if len(seen := it.user_state.setdefault("seen", [])) == stop:
                    return seen
                seen.append(x)
    return it.user_state["seen"]


async def run_async_epochs(ds, path, stop):
    for epoch in range(3):
        async with ds.resumable(path, every=0, epoch=epoch) as it:
            async for x in it:
                if len(seen := it.user_state.setdefault("seen", [])) == stop:
                    return seen
                seen.append(x)
    return it.user_state["seen"]


@pytest.mark.parametrize("plain", [False, True])
def test_one_file_serves_loop_over_epochs(path, plain):
    ds = ap.range(4).shuffle(seed=0).prefetch(2)
    whole = [x for epoch in range(3) for x in ds.iterator(epoch=epoch)]
    run = run_sync_epochs if plain else lambda *given: asyncio.run(run_async_epochs(*given))
    for stop in [*range(12), None, None]:
        assert run(ds, path, stop) == whole[:stop]


def test_epoch_starts_only_after_previous_epoch_ends(path):
    ds = ap.range(3)
    with ds.resumable(path, every=0, epoch=1) as it:
        assert (next(it), next(it)) == (0, 1)
    rejection = pytest.raises(ap.CheckpointError, match="not at the end of epoch 1")
    with rejection, ds.resumable(path, epoch=2):
        pass
    with ds.resumable(path) as it:
        assert list(it) == [1, 2]
    with ds.resumable(path):  # Entering saves, and must preserve the finished flag.
        pass
    with ds.resumable(path, epoch=2) as it:
        assert list(it) == [0, 1, 2]
