"""Tests of `merge(order_by=)` and `join_asof`."""

import asyncio
import datetime as dt
import heapq
import math
import random
from operator import itemgetter

import pytest

import aiopipe as ap
from aiopipe.testing import Raised, outcomes

get_time = itemgetter(0)


def merge_rows(left, right):
    return ap.merge(left, right, order_by=get_time)


def join_rows(left, right):
    return ap.join_asof(left, right, time=get_time)


def make_timed_source(*delays_and_values):
    async def generate_values():
        for delay, value in delays_and_values:
            await asyncio.sleep(delay)
            yield value

    return ap.from_iterable(generate_values)


async def collect_with_times(dataset):
    clock = asyncio.get_running_loop().time
    start_time = clock()
    return [(value, round(clock() - start_time)) async for value in dataset]


@pytest.mark.parametrize("idle_timeout", [None, 60])
def test_merge_equals_a_stable_sort(idle_timeout):
    generator = random.Random(0)
    for input_count in range(6):
        streams = [
            sorted((generator.randrange(50), index) for _ in range(generator.randrange(400)))
            for index in range(input_count)
        ]
        datasets = map(ap.from_iterable, streams)
        merged = ap.merge(*datasets, order_by=get_time, idle_timeout=idle_timeout)
        assert list(merged) == list(heapq.merge(*streams, key=get_time))


def test_merge_orders_strings_and_tuples():
    datasets = ap.from_iterable(["a", "ab"]), ap.from_iterable(["b"])
    assert list(ap.merge(*datasets, order_by=str)) == ["a", "ab", "b"]
    assert list(ap.merge(*datasets, order_by=lambda text: (len(text), text))) == ["a", "b", "ab"]


@pytest.mark.parametrize("combine", [merge_rows, join_rows])
@pytest.mark.parametrize(
    ("time", "error_name", "reason"),
    [
        (3, "ValueError", "must be sorted"),
        (math.nan, "ValueError", "must be finite"),
        (None, "TypeError", "must be a number"),
        (dt.date(2024, 1, 1), "TypeError", "expected a number"),
    ],
)
async def test_invalid_time_is_an_element_error_that_names_both_values(
    combine, time, error_name, reason
):
    left = ap.from_iterable([(5,), (time,), (6,)])
    async with combine(left, ap.from_iterable([(9,)])).iterator() as iterator:
        await anext(iterator)
        iterator.load_state_dict(iterator.state_dict())
        error, following = await outcomes(iterator, 2)
    assert isinstance(error, Raised)
    assert error.name == error_name
    assert f"returned {time} after 5" in str(error)
    assert reason in str(error)
    assert following in [(6,), ((6,), None)]


@pytest.mark.looptime
async def test_idle_input_delays_the_merge_once_and_rejoins_it():
    busy = make_timed_source((0, 1), (0, 2), (20, 5), (20, 8), (0, 9))
    idle = make_timed_source((30, 3), (15, 7))
    merged = ap.merge(busy, idle, order_by=abs, idle_timeout=12)
    expected = [(1, 12), (2, 12), (5, 20), (3, 32), (8, 44), (9, 44), (7, 45)]
    assert await collect_with_times(merged) == expected


@pytest.mark.looptime
async def test_slow_consumer_makes_no_input_idle():
    slow = make_timed_source((0, 1), (25, 2))
    merged = ap.merge(slow, ap.range(3, 5), order_by=abs, idle_timeout=10)
    values = []
    async for value in merged:
        values.append(value)
        await asyncio.sleep(20)
    assert values == [1, 2, 3, 4]


def test_invalid_idle_timeout_is_rejected():
    with pytest.raises(ValueError, match="requires order_by"):
        ap.merge(ap.range(1), idle_timeout=1)
    with pytest.raises(ValueError, match="idle_timeout must be greater than 0"):
        ap.merge(ap.range(1), order_by=abs, idle_timeout=0)


def test_join_yields_a_copy_of_each_match():
    joined = join_rows(ap.from_iterable([[1], [2]]), ap.from_iterable([[0, "value"]]))
    assert [match.pop() for _, match in joined] == ["value", "value"]


def test_join_checkpoint_holds_only_the_keys_within_tolerance():
    joined = ap.join_asof(ap.count(), ap.count(), time=abs, key=abs, tolerance=5)
    sizes = []
    with joined.iterator() as iterator:
        for index, _ in zip(range(3001), iterator, strict=False):
            if index in (300, 3000):
                sizes.append(len(iterator.checkpoint()))
    assert sizes[1] - sizes[0] < 16  # The times have more digits.


def test_join_rejects_a_timedelta_tolerance_for_numbers():
    joined = ap.join_asof(ap.range(2), ap.range(2), time=abs, tolerance=dt.timedelta(1))
    with pytest.raises(TypeError, match="tolerance must be a number"):
        list(joined.ignore_errors())
