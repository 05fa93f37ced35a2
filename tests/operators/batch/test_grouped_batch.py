"""`batch` with `max_wait`, and `bucket_by_length`."""

import asyncio
import math
import threading

import numpy as np
import pytest

import aiopipe as ap
from tests.support.helpers import (
    collect_outcomes,
    make_failing,
    run_pending_tasks,
    to_lists,
)


def create_timed_source(*times):
    """Return a source that yields each of `times` at that loop time."""

    async def items():
        loop = asyncio.get_running_loop()
        for time in times:
            await asyncio.sleep(time - loop.time())
            yield time

    return ap.from_iterable(items, resume="replay")


async def collect_with_times(dataset, delay_seconds=0):
    actual = []
    async for batch in dataset:
        actual.append((round(asyncio.get_running_loop().time(), 3), to_lists(batch)))
        await asyncio.sleep(delay_seconds)
    return actual


@pytest.mark.looptime
async def test_short_batch_is_emitted_after_max_wait_without_losing_elements():
    assert await collect_with_times(create_timed_source(0, 0.1, 5).batch(10, max_wait=1)) == [
        (1, [0, 0.1]),
        (5, [5]),
    ]


@pytest.mark.looptime
async def test_max_wait_starts_at_the_first_element_of_each_batch():
    actual = await collect_with_times(
        create_timed_source(3, 3.2, 3.4, 3.6, 4.5, 9).batch(3, max_wait=1)
    )
    assert actual == [(3.4, [3, 3.2, 3.4]), (4.6, [3.6, 4.5]), (9, [9])]


@pytest.mark.looptime
async def test_frequent_key_does_not_delay_a_rare_key():
    dataset = create_timed_source(0, 0.2, 0.4, 0.6, 0.8, 0.9, 1.1, 9).batch(2, key=bool, max_wait=1)
    assert await collect_with_times(dataset) == [
        (0.4, [0.2, 0.4]),
        (0.8, [0.6, 0.8]),
        (1, [0]),
        (1.1, [0.9, 1.1]),
        (9, [9]),
    ]


@pytest.mark.looptime
async def test_slow_consumer_receives_accumulated_elements_immediately():
    actual = await collect_with_times(
        create_timed_source(0, 1.5, 2, 3, 20).batch(10, max_wait=1), delay_seconds=4
    )
    assert actual == [(1, [0]), (5, [1.5, 2, 3]), (20, [20])]


@pytest.mark.looptime
async def test_zero_max_wait_emits_available_elements():
    assert await collect_with_times(create_timed_source(1, 1, 1, 2, 3).batch(9, max_wait=0)) == [
        (1, [1, 1, 1]),
        (2, [2]),
        (3, [3]),
    ]


@pytest.mark.looptime
async def test_cancellation_does_not_reset_the_deadline():
    batch = None
    async with create_timed_source(0, 0.1, 5).batch(10, max_wait=1).iterator() as iterator:
        while batch is None:
            try:
                batch = await asyncio.wait_for(anext(iterator), 0.3)
            except TimeoutError:
                continue
        assert (asyncio.get_running_loop().time(), to_lists(batch)) == (1, [0, 0.1])


@pytest.mark.looptime
async def test_error_is_raised_immediately_and_the_deadline_is_unchanged():
    async with (
        create_timed_source(0, 0.1, 5)
        .map(make_failing(0.1))
        .batch(9, max_wait=1)
        .iterator() as iterator
    ):
        with pytest.raises(ValueError, match=r"bad 0\.1"):
            await anext(iterator)
        assert asyncio.get_running_loop().time() == 0.1
        assert (to_lists(await anext(iterator)), asyncio.get_running_loop().time()) == ([0], 1)


@pytest.mark.looptime
async def test_timer_does_not_cancel_an_upstream_call():
    calls = []

    async def delay_element(x):
        calls.append(x)
        return await asyncio.sleep(0.7, x)

    assert await collect_with_times(ap.range(3).map(delay_element).batch(9, max_wait=1)) == [
        (1.7, [0, 1]),
        (2.1, [2]),
    ]
    assert calls == [0, 1, 2]


@pytest.mark.looptime
async def test_restored_batch_is_emitted_while_the_source_is_idle():
    async with create_timed_source(0, 99).batch(9, max_wait=5).iterator() as iterator:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(iterator), 2)
        checkpoint = iterator.checkpoint()
    restored = create_timed_source(0, 99).batch(9, max_wait=1).iterator(checkpoint)
    assert await collect_with_times(restored) == [(3, [0]), (99, [99])]


async def test_timed_batch_reads_only_requested_elements():
    calls = []
    async with ap.count().map(calls.append).batch(3, max_wait=60).iterator() as iterator:
        await anext(iterator)
        await run_pending_tasks()
        assert len(calls) == 3


def test_max_wait_works_under_plain_for():
    resume_event = threading.Event()

    async def items():
        yield 1
        await asyncio.to_thread(resume_event.wait, 10)
        yield 2

    with ap.from_iterable(items).batch(9, max_wait=0.01, collate=list).iterator() as iterator:
        assert next(iterator) == [1]
        resume_event.set()
        assert list(iterator) == [[2]]


def create_sequences(*lengths):
    return ap.from_iterable([{"x": np.ones(n, "int8"), "id": "name"} for n in lengths])


def get_shapes(dataset):
    return [batch["x"].shape for batch in dataset]


def test_boundary_belongs_to_the_upper_bucket():
    dataset = create_sequences(2, 3, 5, 0, 4, 1).bucket_by_length([3, 5], [3, 2, 1])
    assert get_shapes(dataset) == [(1, 5), (2, 4), (3, 2)]


def test_bucket_by_length_honors_length_collate_and_drop_remainder():
    dataset = ap.range(5).bucket_by_length(np.array([2]), 2, True, length=np.int64, collate=sum)
    assert list(dataset) == [1, 5]


async def test_pad_to_boundary_fixes_the_width_of_each_bucket():
    error, *batches = await collect_outcomes(
        create_sequences(1, 8, 4, 2).bucket_by_length([4, 8], 2, pad_to_boundary=True)
    )
    assert "below the last boundary, 8, got 8" in error.message
    assert get_shapes(batches) == [(2, 3), (1, 7)]


def test_element_without_length_raises_with_a_hint():
    with pytest.raises(ValueError, match="pass a function as length"):
        list(ap.from_iterable([{"text": "abc"}]).bucket_by_length([2], 2))


@pytest.mark.parametrize(
    ("build_dataset", "message"),
    [
        (lambda dataset: dataset.batch(2, max_wait=-1), "batch: max_wait must be .* got -1"),
        (lambda dataset: dataset.batch(2, max_wait=math.inf), "batch: max_wait must be a finite"),
        (lambda dataset: dataset.batch(2, True, max_wait=1), "batch: drop_remainder must be False"),
        (lambda dataset: dataset.batch(2, key="id"), "batch: key must be a function, got 'id'"),
        (lambda dataset: dataset.window(2, key="id"), "window: key must be a function, got 'id'"),
        (lambda dataset: dataset.window(0, key=id), "window: size must be at least 1"),
        (lambda dataset: dataset.bucket_by_length([3, 3], 2), r"increasing, got \[3, 3\]"),
        (lambda dataset: dataset.bucket_by_length([3], [2]), r"batch_sizes must be .* 2 of them"),
        (
            lambda dataset: dataset.bucket_by_length([3], 2, collate=list, pad_to_boundary=True),
            "ap.pad",
        ),
    ],
)
def test_invalid_arguments_raise_at_build_time(build_dataset, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build_dataset(ap.range(3))
