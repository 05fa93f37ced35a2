"""What a job and `resumable` keep when an error or the end of a live source stops them."""

import asyncio
import collections
import json
import shutil
import threading
from pathlib import Path

import pytest

import aiopipe as ap
from aiopipe.execution import call_log
from aiopipe.execution.graceful_stop import GRACE_PERIOD_SECONDS

ROW_COUNT = 200


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_job(dataset, **options):
    return dataset.write_jsonl("out.jsonl", checkpoint="job.ckpt", **options)


def read_output():
    return [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()]


class Service:
    """An async identity function that counts its calls, and raises `errors[index]`."""

    def __init__(self, errors=(), latencies=()):
        self.errors = dict(errors)
        self.latencies = dict(latencies)
        self.start_counts = collections.Counter()

    async def call(self, index):
        self.start_counts[index] += 1
        await asyncio.sleep(self.latencies.get(index, 1 + index % 7 / 10))
        if index in self.errors:
            raise self.errors[index](index)
        return index

    def get_repeated_indices(self):
        return sorted(index for index, count in self.start_counts.items() if count > 1)


def reraise_permission_error(error, _):
    if isinstance(error, PermissionError):
        raise error


def wrap_permission_error(error, _):
    if isinstance(error, PermissionError):
        raise RuntimeError("the key has expired")


@pytest.mark.looptime
@pytest.mark.parametrize("every", [0, 3, 1000])
@pytest.mark.parametrize("ordered", [True, False])
@pytest.mark.parametrize("on_error", [None, reraise_permission_error, wrap_permission_error])
@pytest.mark.slow
async def test_rerun_retries_only_the_failed_element(every, ordered, on_error):
    first = Service({50: PermissionError})
    second = Service(latencies={40: 20})
    dataset = ap.range(ROW_COUNT).map(first.call, concurrency=8, ordered=ordered)
    dataset = dataset.map(second.call, concurrency=8, retry=2)
    if on_error:
        dataset = dataset.ignore_errors(on_error=on_error).prefetch(4)
    for _ in range(2):
        with pytest.raises((PermissionError, RuntimeError)):
            await run_job(dataset, every=every)
    first.errors.clear()
    assert await run_job(dataset, every=every) == ROW_COUNT
    output = read_output()
    assert (output if ordered else sorted(output)) == list(range(ROW_COUNT))
    assert first.get_repeated_indices() == [50]
    assert first.start_counts[50] == 3
    assert second.get_repeated_indices() == []


@pytest.mark.looptime
async def test_rerun_keeps_batch_boundaries_and_unmutated_results():
    service = Service({21: PermissionError})

    async def fetch_row(index):
        return {"values": [await service.call(index)]}

    def append_marker(row):
        row["values"].append(-1)
        return row

    dataset = ap.range(40).map(fetch_row, concurrency=8).map(append_marker)
    dataset = dataset.batch(4, collate=list).prefetch(5)
    with pytest.raises(PermissionError):
        await run_job(dataset)
    service.errors.clear()
    await run_job(dataset)
    rows = [{"values": [index, -1]} for index in range(40)]
    assert read_output() == [rows[start : start + 4] for start in range(0, 40, 4)]
    assert service.get_repeated_indices() == [21]


@pytest.mark.looptime
async def test_equal_inputs_keep_their_separate_results():
    results = []
    failing_indices = {3}

    async def draw_sample(_):
        results.append(result := len(results))
        await asyncio.sleep(1 + result)
        return result

    def validate_sample(result):
        if result in failing_indices:
            raise ValueError(result)
        return result

    dataset = ap.from_iterable(["prompt"] * 12).map(draw_sample, concurrency=6).map(validate_sample)
    with pytest.raises(ValueError, match="3"):
        await run_job(dataset)
    failing_indices.clear()
    await run_job(dataset)
    assert sorted(read_output()) == results == list(range(12))


async def test_stop_waits_for_calls_on_threads():
    start_counts = collections.Counter()
    all_started = threading.Barrier(4)
    failing_indices = {1}

    def call_service(index):
        start_counts[index] += 1
        if failing_indices and 1 <= index <= 4:
            all_started.wait(10)
        if index in failing_indices:
            raise PermissionError
        threading.Event().wait(0.05 * (index > 0 and bool(failing_indices)))
        return index

    dataset = ap.range(30).map(call_service, concurrency=4)
    with pytest.raises(PermissionError):
        await run_job(dataset)
    failing_indices.clear()
    await run_job(dataset)
    assert read_output() == list(range(30))
    assert start_counts == collections.Counter([*range(30), 1])


@pytest.mark.looptime
async def test_stop_does_not_wait_for_a_rate_limit():
    service = Service({1: PermissionError})
    loop = asyncio.get_running_loop()
    start_time = loop.time()
    dataset = ap.range(50).map(service.call, concurrency=20, rate=ap.RateLimit(1, per=5))
    with pytest.raises(PermissionError):
        await run_job(dataset)
    assert list(service.start_counts) == [0, 1]
    assert loop.time() - start_time < 7


@pytest.mark.looptime
async def test_stop_abandons_a_call_after_the_grace_period():
    service = Service({1: PermissionError}, latencies={2: 1000})
    loop = asyncio.get_running_loop()
    start_time = loop.time()
    dataset = ap.range(10).map(service.call, concurrency=4)
    with pytest.raises(PermissionError):
        await run_job(dataset)
    assert GRACE_PERIOD_SECONDS < loop.time() - start_time < GRACE_PERIOD_SECONDS + 5
    service.errors.clear()
    assert await run_job(dataset) == 10
    assert service.get_repeated_indices() == [1, 2]


@pytest.mark.looptime
async def test_full_call_log_only_repeats_calls(monkeypatch):
    monkeypatch.setattr(call_log, "MAX_CALL_COUNT", 5)
    service = Service({10: PermissionError})
    dataset = ap.range(60).map(service.call, concurrency=8)
    dataset = dataset.map(Service(latencies={5: 20}).call, concurrency=8)
    with pytest.raises(PermissionError):
        await run_job(dataset)
    service.errors.clear()
    await run_job(dataset)
    assert read_output() == list(range(60))
    assert len(service.get_repeated_indices()) > 1


@pytest.mark.looptime
@pytest.mark.parametrize("uses_convert", [True, False])
async def test_calls_before_an_unwritable_element_are_reused_only_with_convert(uses_convert):
    service = Service()
    unwritable_indices = {20}

    async def fetch_value(index):
        await service.call(index)
        return {index} if index in unwritable_indices else index

    dataset = ap.range(40).map(fetch_value, concurrency=4)
    with pytest.raises(TypeError, match="record 20"):
        await run_job(dataset, every=1000)
    unwritable_indices.clear()
    convert = (lambda value: min(value) if type(value) is set else value) if uses_convert else None
    await run_job(dataset, convert=convert)
    assert read_output() == list(range(40))
    assert (20 in service.get_repeated_indices()) is not uses_convert
    assert bool(service.get_repeated_indices()) is not uses_convert


def build_pipeline_with_frequent_errors(service):
    """Some failed element is in a buffer at every moment."""
    dataset = ap.range(ROW_COUNT).map(service.call, concurrency=4)
    dataset = dataset.map(Service().call, concurrency=4)
    return dataset.ignore_errors(on_error=reraise_permission_error)


@pytest.mark.looptime
async def test_job_commits_while_handled_errors_are_always_buffered(tmp_path_factory, monkeypatch):
    errors = dict.fromkeys(range(0, ROW_COUNT, 3), ValueError)
    task = asyncio.create_task(run_job(build_pipeline_with_frequent_errors(Service(errors))))
    await asyncio.sleep(52)
    crash_directory = shutil.copytree(".", tmp_path_factory.mktemp("crash") / "job")
    await task
    monkeypatch.chdir(crash_directory)
    service = Service(errors)
    await run_job(build_pipeline_with_frequent_errors(service))
    assert read_output() == [index for index in range(ROW_COUNT) if index % 3]
    assert min(service.start_counts) > 100


@pytest.mark.looptime
@pytest.mark.parametrize("every", [0, 2])
async def test_resumable_retries_an_error_that_on_error_reraises(every):
    errors = dict.fromkeys(range(0, ROW_COUNT, 3), ValueError)
    service = Service({**errors, 100: PermissionError})
    dataset = build_pipeline_with_frequent_errors(service)
    elements = []

    async def consume_elements():
        async with dataset.resumable("loop.ckpt", every=every) as iterator:
            async for element in iterator:
                elements.append(element)

    with pytest.raises(PermissionError):
        await consume_elements()
    del service.errors[100]
    await consume_elements()
    assert sorted(set(elements)) == [index for index in range(ROW_COUNT) if index % 3]
    assert len(elements) - len(set(elements)) < 30


def create_queue_source(values):
    queue = asyncio.Queue()
    for value in [*values, None]:
        queue.put_nowait(value)
    return ap.from_queue(queue, end=None, resume="live")


def create_iterator_source(values):
    async def generate_values():
        for value in values:
            yield value

    return ap.from_iterable(generate_values(), resume="live")


LIVE_PIPELINES = {
    "source": lambda source: source,
    "buffers": lambda source: source.map(int, concurrency=2).prefetch().batch(2).unbatch().map(int),
    "shuffle": lambda source: source.shuffle(3, seed=0),
    "zip": lambda source: ap.zip(ap.count(), source).map(lambda pair: pair[1]),
    "concatenate": lambda source: ap.range(0).concatenate(source),
    "merge": lambda source: ap.merge(ap.range(0), source),
    "mix": lambda source: ap.mix([ap.range(0), source], seed=0),
}


@pytest.mark.parametrize("create_source", [create_queue_source, create_iterator_source])
@pytest.mark.parametrize("build_pipeline", LIVE_PIPELINES.values(), ids=LIVE_PIPELINES)
async def test_live_source_is_read_again_after_its_end(create_source, build_pipeline):
    elements = []
    for values in ([], [0, 1, 2], [], [3, 4]):
        await run_job(build_pipeline(create_source(values)))
        async with build_pipeline(create_source(values)).resumable("loop.ckpt") as iterator:
            elements += [element async for element in iterator]
    assert sorted(read_output()) == sorted(elements) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("count", [None, 2])
async def test_repeated_live_source_is_read_again_after_its_end(count):
    messages = []

    def receive_messages():
        while messages:
            yield messages.pop(0)

    for values in ([0, 1], [2]):
        messages += values
        await run_job(ap.from_iterable(receive_messages, resume="live").repeat(count))
    assert read_output() == [0, 1, 2]


@pytest.mark.parametrize("name", ["csv", "parquet"])
async def test_live_job_without_records_leaves_a_readable_output(name):
    options = {"columns": ["text"]} if name == "csv" else {}
    for rows in ([], [{"text": "a"}]):
        write = getattr(create_queue_source(rows), f"write_{name}")
        assert await write("out", checkpoint="job.ckpt", **options) == len(rows)
        assert await getattr(ap, f"read_{name}")("out").collect() == rows


def test_call_log_keeps_indices_and_frees_capacity_after_discard(monkeypatch):
    monkeypatch.setattr(call_log, "MAX_CALL_COUNT", 4)
    monkeypatch.setattr(call_log, "MAX_BYTES", 50)
    log = call_log.CallLog()
    indices = [log.record_call("Map", n, [n], 10) for n in range(5)]
    assert indices == [0, 1, 2, 3, None]
    log.indices_in_use.update({0, 3})
    log.discard_calls(2)
    log.discard_calls(1)
    assert log.indices_in_use == {3}
    assert log.record_call("Map", 4, [4], 31) is None
    assert [log.record_call("Map", n, [n], 15) for n in (4, 5)] == [4, 5]
    restored = call_log.CallLog()
    restored.restore_calls(log.encode_calls(1, 5))
    results = [restored.take_result("Map", n) for n in range(6)]
    assert [result for result in results if type(result) is list] == [[2], [4]]
