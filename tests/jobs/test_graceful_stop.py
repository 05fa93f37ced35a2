"""`StopJob`, `run` and the adaptive commit interval: which completed calls a rerun repeats."""

import asyncio
import collections
import signal
import time

import pytest

import aiopipe as ap
from aiopipe.checkpoint.store import CheckpointFile

ROW_COUNT = 40
STOP_INDEX = 17
MAP_OPTIONS = [{}, {"retry": 3}, {"concurrency": 4}, {"concurrency": 4, "retry": 3}]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Service:
    """Counts the calls that it starts, except one for `STOP_INDEX` in which `stop` raises."""

    def __init__(self, stop=None):
        self.stop = stop
        self.start_counts = collections.Counter()

    def call_sync(self, row):
        index = row.pop("index")
        if index == STOP_INDEX and (stop := self.stop):
            self.stop = None
            stop()
        self.start_counts[index] += 1
        time.sleep(0.001)
        return {"index": index}

    async def call_async(self, row):
        result = self.call_sync(row)
        await asyncio.sleep(0.002)
        return result


def raise_stop():
    raise ap.StopJob("the budget is spent")


def build_job(services, method, options):
    dataset = ap.range(ROW_COUNT).map(lambda index: {"index": index})
    for service in services:
        dataset = dataset.map(getattr(service, method), **options)
    return dataset.ignore_errors().write_jsonl("out", checkpoint="ckpt")


@pytest.mark.parametrize("options", MAP_OPTIONS, ids=str)
@pytest.mark.parametrize("method", ["call_sync", "call_async"])
@pytest.mark.parametrize(
    ("stop", "error_type", "message"),
    [
        (raise_stop, ap.StopJob, "budget"),
        (lambda: signal.raise_signal(signal.SIGTERM), SystemExit, "143"),
    ],
)
def test_stop_repeats_no_call(options, method, stop, error_type, message):
    services = [Service(), Service(stop), Service()]
    with pytest.raises(error_type, match=message):
        ap.run(build_job(services, method, options))
    assert len(services[1].start_counts) < ROW_COUNT
    assert ap.run(build_job(services, method, options)) == ROW_COUNT
    assert list(ap.read_jsonl("out")) == [{"index": index} for index in range(ROW_COUNT)]
    for service in services:
        assert service.start_counts == collections.Counter(range(ROW_COUNT))


async def test_element_error_keeps_the_calls_of_a_sequential_map():
    service = Service(lambda: 1 / 0)
    dataset = ap.range(ROW_COUNT).map(lambda index: {"index": index}).map(service.call_sync)
    with pytest.raises(ZeroDivisionError):
        await dataset.write_jsonl("out", checkpoint="ckpt")
    assert await dataset.write_jsonl("out", checkpoint="ckpt") == ROW_COUNT
    assert service.start_counts == collections.Counter(range(ROW_COUNT))


async def test_rerun_recomputes_the_input_of_the_failed_call():
    def run_job(parse):
        dataset = ap.range(3).map(parse).map(lambda divisor: 6 // divisor)
        return dataset.write_jsonl("out", checkpoint="ckpt")

    with pytest.raises(ZeroDivisionError):
        await run_job(lambda index: (index + 1) % 3)
    await run_job(lambda index: index + 1)
    assert await ap.read_jsonl("out").collect() == [6, 3, 2]


@pytest.mark.parametrize(("grace_period", "signal_count"), [(0.01, 1), (3600, 2)])
def test_stuck_call_is_cancelled(grace_period, signal_count):
    async def hang(_):
        for _ in range(signal_count):
            signal.raise_signal(signal.SIGTERM)
        await asyncio.Event().wait()

    handler = signal.getsignal(signal.SIGTERM)
    with pytest.raises(SystemExit, match="143"):
        ap.run(ap.range(1).map(hang).write_jsonl("out", checkpoint="c"), grace_period=grace_period)
    assert signal.getsignal(signal.SIGTERM) == handler


@pytest.mark.parametrize("options", MAP_OPTIONS, ids=str)
def test_resumable_finishes_its_loop_body_and_saves(options):
    service = Service(lambda: signal.raise_signal(signal.SIGTERM))
    dataset = ap.range(ROW_COUNT).map(lambda index: {"index": index})
    processed = []

    async def consume():
        async with dataset.map(service.call_async, **options).resumable("ckpt") as rows:
            async for row in rows:
                processed.append(row["index"])
                await asyncio.sleep(0.001)

    with pytest.raises(SystemExit):
        ap.run(consume())
    ap.run(consume())
    assert processed == list(range(ROW_COUNT))
    assert service.start_counts == collections.Counter(range(ROW_COUNT))


async def test_run_works_inside_a_running_loop():
    assert ap.run(ap.range(3).collect()) == [0, 1, 2]
    with pytest.raises(TypeError, match="call the function"):
        ap.run(ap.range(3).collect)


@pytest.mark.looptime
@pytest.mark.parametrize(("buffer_size", "min_count", "max_count"), [(1, 5, 13), (80_000, 2, 4)])
async def test_interval_grows_with_the_state(buffer_size, min_count, max_count, monkeypatch):
    checkpoints = []
    monkeypatch.setattr(CheckpointFile, "save", lambda _, data: checkpoints.append(data))
    dataset = ap.from_iterable(iter(range(100_000)), resume="live").shuffle(buffer_size).take(50)
    async with dataset.resumable("ckpt") as elements:
        async for _ in elements:
            await asyncio.sleep(0.1)
    assert min_count <= len(checkpoints) <= max_count


@pytest.mark.parametrize("options", [*MAP_OPTIONS, {"concurrency": 4, "ordered": False}], ids=str)
async def test_stop_job_in_resumable_repeats_no_call(options):
    services = [Service(), Service(raise_stop), Service()]
    dataset = ap.range(ROW_COUNT).map(lambda index: {"index": index})
    for service in services:
        dataset = dataset.map(service.call_async, **options)
    processed = []

    async def consume():
        async with dataset.prefetch(3).ignore_errors().resumable("ckpt") as rows:
            async for row in rows:
                processed.append(row["index"])
                await asyncio.sleep(0.001)

    with pytest.raises(ap.StopJob, match="budget"):
        await consume()
    await consume()
    assert sorted(processed) == list(range(ROW_COUNT))
    for service in services:
        assert service.start_counts == collections.Counter(range(ROW_COUNT))


def test_resumable_never_saves_past_a_caught_stop_job():
    service = Service(raise_stop)
    dataset = ap.range(ROW_COUNT).map(lambda index: {"index": index}).map(service.call_sync)
    with dataset.resumable("ckpt", every=0) as rows:
        with pytest.raises(ap.StopJob):
            list(rows)
        list(rows)
    with dataset.resumable("ckpt") as rows:
        assert next(rows) == {"index": STOP_INDEX}


@pytest.mark.parametrize("is_async", [False, True])
async def test_stop_job_repeats_no_call_of_a_fast_map(is_async):
    calls = []
    budgets = [20_000, 15_000]

    def call_sync(index):
        if len(calls) == budgets[-1]:
            raise ap.StopJob
        calls.append(index)
        return index

    async def call_async(index):
        return call_sync(index)

    dataset = ap.range(20_000).map(call_async if is_async else call_sync)
    with pytest.raises(ap.StopJob):
        await dataset.write_jsonl("out", checkpoint="ckpt")
    budgets.pop()
    assert await dataset.write_jsonl("out", checkpoint="ckpt") == 20_000
    assert calls == list(range(20_000))


@pytest.mark.parametrize("options", MAP_OPTIONS, ids=str)
async def test_stop_job_from_convert_repeats_no_call(options):
    service = Service()
    dataset = ap.range(ROW_COUNT).map(lambda index: {"index": index})
    dataset = dataset.map(service.call_async, **options)
    convert = Service(raise_stop).call_sync
    with pytest.raises(ap.StopJob):
        await dataset.write_jsonl("out", checkpoint="ckpt", convert=convert)
    assert await dataset.write_jsonl("out", checkpoint="ckpt", convert=convert) == ROW_COUNT
    assert service.start_counts == collections.Counter(range(ROW_COUNT))


async def test_finished_job_with_order_key_continues():
    for count in (3, 5):
        dataset = ap.range(count).map(str, concurrency=2, order_key=bool)
        await dataset.write_jsonl("out", checkpoint="ckpt", allow_changes=True)
    assert await ap.read_jsonl("out").collect() == list("01234")


@pytest.mark.parametrize("options", MAP_OPTIONS, ids=str)
async def test_stop_job_in_a_task_group_is_not_dropped(options):
    service = Service(raise_stop)

    async def call_in_group(index):
        async with asyncio.TaskGroup() as group:
            task = group.create_task(service.call_async({"index": index}))
        return task.result()

    dataset = ap.range(ROW_COUNT).map(call_in_group, **options).ignore_errors()
    errors = ap.DeadLetter("failed")
    with pytest.RaisesGroup(ap.StopJob):
        await dataset.write_jsonl("out", checkpoint="ckpt", errors=errors)
    assert await dataset.write_jsonl("out", checkpoint="ckpt", errors=errors) == ROW_COUNT
    service.stop = raise_stop
    with pytest.RaisesGroup(ap.StopJob):
        await dataset.collect()
