"""`map(order_key=)`: the calls of one key are sequential."""

import asyncio
import random
import time

import pytest

import aiopipe as ap

KEY_COUNT = 3


def get_key(index):
    return index % KEY_COUNT


def assert_sequential_by_key(events, indices):
    for key in range(KEY_COUNT):
        expected = [(kind, index) for index in indices if get_key(index) == key for kind in "se"]
        assert [event for event in events if get_key(event[1]) == key] == expected


@pytest.mark.looptime
@pytest.mark.parametrize("ordered", [True, False])
async def test_keys_overlap_and_retries_preserve_order(ordered, looptime):
    events = []
    failing_indices = {3, 4, 10}

    async def call(index):
        events.append(("s", index))
        await asyncio.sleep(1)
        events.append(("e", index))
        if index in failing_indices:
            failing_indices.remove(index)
            raise ConnectionError
        return index

    retry = ap.Retry(2, backoff=2, jitter=False)
    dataset = ap.range(30).map(call, concurrency=8, ordered=ordered, retry=retry, order_key=get_key)
    assert sorted(await dataset.collect()) == list(range(30))
    assert_sequential_by_key(events, sorted([*range(30), 3, 4, 10]))
    assert looptime == 12 + 2 * 2


def test_calls_on_threads_continue_after_ignored_errors():
    events = []
    generator = random.Random(0)

    def call(index):
        events.append(("s", index))
        time.sleep(generator.random() / 1000)
        events.append(("e", index))
        return 1 // (index % 7) * 0 + index

    dataset = ap.range(60).map(call, concurrency=4, order_key=get_key).ignore_errors()
    assert list(dataset) == [index for index in range(60) if index % 7]
    assert_sequential_by_key(events, range(60))


@pytest.mark.parametrize("thread", [False, True])
@pytest.mark.parametrize("is_async", [False, True])
async def test_downstream_buffers_resume_after_each_handled_error(thread, is_async):
    def fail_on_multiples_of_seven(index):
        return index // bool(index % 7)

    dataset = ap.range(99).map(fail_on_multiples_of_seven, concurrency=4, order_key=get_key)
    dataset = dataset.prefetch(4, thread=thread).map(int, concurrency=2).prefetch(4, thread=thread)
    dataset = dataset.ignore_errors(ZeroDivisionError)
    results = await dataset.collect() if is_async else await asyncio.to_thread(list, dataset)
    assert results == [index for index in range(99) if index % 7]


async def return_after_delay(index):
    await asyncio.sleep(5)
    return index


DOWNSTREAM_STAGES = {
    "none": lambda dataset: dataset,
    "prefetch": lambda dataset: dataset.prefetch(20).map(return_after_delay),
    "two prefetches": lambda dataset: dataset.prefetch(20).prefetch(20).map(return_after_delay),
    "map": lambda dataset: dataset.map(return_after_delay, concurrency=8),
    "unordered map": lambda dataset: dataset.map(return_after_delay, concurrency=8, ordered=False),
    "map, prefetch": lambda dataset: dataset.map(return_after_delay, concurrency=8).prefetch(20),
}


@pytest.mark.looptime
@pytest.mark.parametrize("ordered", [True, False])
@pytest.mark.parametrize("downstream", DOWNSTREAM_STAGES)
async def test_rerun_retries_a_failed_call_before_the_rest_of_its_key(
    ordered, downstream, tmp_path
):
    applied = []
    failing_indices = {7}

    async def apply_event(index):
        await asyncio.sleep(10 if index == 0 else 1)
        if index in failing_indices:
            raise PermissionError
        applied.append(index)
        return index

    dataset = ap.range(30).map(apply_event, concurrency=8, ordered=ordered, order_key=get_key)
    dataset = DOWNSTREAM_STAGES[downstream](dataset)
    with pytest.raises(PermissionError):
        await dataset.write_jsonl(tmp_path / "out", checkpoint=tmp_path / "ckpt", every=1000)
    failing_indices.clear()
    await dataset.write_jsonl(tmp_path / "out", checkpoint=tmp_path / "ckpt", every=1000)
    assert sorted(applied, key=get_key) == sorted(range(30), key=get_key)


def test_key_error_belongs_to_its_element():
    dataset = ap.from_iterable([1, [], 2]).map(str, concurrency=2, order_key=lambda key: key)
    assert list(dataset.ignore_errors(TypeError)) == ["1", "2"]


def test_timeout_on_a_thread_is_rejected():
    with pytest.raises(ValueError, match="keeps running after its timeout"):
        ap.range(3).map(str, concurrency=2, order_key=get_key, timeout=1)
