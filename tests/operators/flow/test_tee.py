"""Tests of `tee`, and of `prefetch(overflow="drop_oldest")`."""

import asyncio
import itertools
import time

import pytest

import aiopipe as ap
from aiopipe.planning.partition import partition_plan
from aiopipe.testing import check_resume


def is_large(x):
    return x >= 50


def is_multiple_of_ten(x):
    return x % 10 == 0


def make_inner_range(x):
    return ap.range(1 + 4 * (x % 2))


async def sleep_briefly(x):
    await asyncio.sleep(1)
    return x


def test_branches_share_one_read_and_no_mutation():
    rows = ({"values": [x]} for x in range(600))
    first, second = ap.from_iterable(rows).tee()
    pairs = ap.zip(first.map(lambda row: row["values"].pop()), second)
    assert list(pairs) == [(x, {"values": [x]}) for x in range(600)]


def test_buffered_element_is_saved_once():
    first, second, third = ap.range(4).map(lambda x: f"element-{x}").tee(3)
    with ap.zip(first, second, third).iterator() as iterator:
        next(iterator)
        assert iterator.checkpoint().count(b"element-3") == 1


def test_branches_of_an_unseeded_shuffle_are_aligned():
    assert all(x == y for x, y in ap.zip(*ap.range(50).shuffle().tee()).repeat(2))


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("is_join_partitioned", [False, True])
def test_branches_are_aligned_with_parallel_and_after_a_restore(is_join_partitioned, workers):
    source = ap.range(30).shuffle()
    if is_join_partitioned:
        dataset = ap.zip(*source.tee()).parallel(workers, partitions=2)
    else:
        dataset = ap.zip(*source.parallel(workers, partitions=2).tee())
    with dataset.iterator() as iterator:
        pairs = list(itertools.islice(iterator, 7))
        checkpoint = iterator.checkpoint()
    with dataset.iterator(checkpoint) as iterator:
        pairs += iterator
    assert sorted(pairs) == [(x, x) for x in range(30)]


def build_nested_joins():
    first, second, third = ap.range(6).tee(3)
    fourth, fifth = ap.zip(first, second).map(sum).tee()
    return ap.zip(ap.zip(fourth, third), fifth)


async def test_nested_tees_resume():
    assert await build_nested_joins().collect() == [((2 * x, x), 2 * x) for x in range(6)]
    await check_resume(build_nested_joins)


def test_rewritten_plan_keeps_one_tee():
    calls = []
    source = ap.range(4).flat_map(lambda x: calls.append(x) or [x])
    partition = ap.Dataset(partition_plan(ap.zip(*source.tee())._plan, 2, 1, 0))
    assert list(partition) == [(1, 1), (3, 3)]
    assert calls == [0, 1, 2, 3]


DEADLOCKS = {
    "zip": lambda a, b: ap.zip(a.filter(is_large), b),
    "prefetched": lambda a, b: ap.zip(a.filter(is_large).prefetch(2), b.prefetch(2)),
    "threads": lambda a, b: ap.zip(a.filter(is_large).prefetch(thread=True), b),
    "concurrent map": lambda a, b: ap.zip(a.filter(is_large).map(abs, concurrency=2), b),
    "inner merge": lambda a, b: ap.zip(ap.merge(a.filter(is_large), ap.range(1)), b),
    "timed batch": lambda a, b: ap.zip(a.filter(is_large).batch(2, max_wait=0.01), b),
    "second tee": lambda a, b: ap.zip(ap.zip(*a.filter(is_large).tee()), b),
    "interleave": lambda a, b: ap.zip(
        a.filter(lambda x: x < 2 or is_large(x)).interleave(make_inner_range, 2, concurrency=2), b
    ),
    "idle window": lambda a, b: ap.zip(
        a.filter(is_large).time_window(5, time=abs, idle_timeout=0.01), b
    ),
    "concatenate": lambda a, b: a.concatenate(b),
    "sorted merge": lambda a, b: ap.merge(a.filter(is_large), b, order_by=abs),
}


@pytest.mark.parametrize("join", DEADLOCKS.values(), ids=DEADLOCKS)
def test_deadlock_raises_and_a_larger_buffer_resolves_it(join):
    dataset = join(*ap.range(60).tee(max_buffer=8)).ignore_errors()
    with pytest.raises(RuntimeError, match="branch 1 has max_buffer=8"):
        list(dataset)
    with pytest.raises(RuntimeError, match="branch 1 has max_buffer=8"):
        asyncio.run(dataset.collect())
    assert list(join(*ap.range(60).tee(max_buffer=61)))


async def test_deadlock_across_two_tees_raises():
    first, second = ap.range(60).tee(max_buffer=8)
    third, fourth = ap.range(60).tee(max_buffer=8)
    pairs = ap.zip(first.filter(is_large), fourth), ap.zip(third.filter(is_large), second)
    with pytest.raises(RuntimeError, match="branch 1 has max_buffer=8"):
        await ap.merge(*pairs).collect()


@pytest.mark.looptime
async def test_slow_branch_is_backpressure():
    fast, slow = ap.range(20).tee(max_buffer=2)
    merged = ap.merge(fast, slow.map(sleep_briefly))
    assert sorted(await merged.collect()) == sorted([*range(20)] * 2)
    fast, slow = ap.range(20).tee(max_buffer=2)
    slow = slow.map(sleep_briefly).filter(is_multiple_of_ten).prefetch()
    assert await ap.zip(fast.filter(is_multiple_of_ten), slow).collect() == [(0, 0), (10, 10)]


async def test_closed_branch_is_not_buffered():
    def build():
        first, second = ap.range(20).tee(max_buffer=2)
        return ap.merge(first.take(1), second, order_by=abs)

    assert await build().collect() == [0, *range(20)]
    await check_resume(build)


def test_one_shot_source_requires_all_branches_in_one_pipeline():
    source = ap.from_iterable(iter(range(3)))
    first, second, _ = source.tee(3)
    with pytest.raises(ValueError, match="joins 1 of count=3 branches"):
        list(first)
    with pytest.raises(ValueError, match="joins 2 of count=3 branches"):
        list(ap.zip(first, second))
    with pytest.raises(ValueError, match="inputs 0 and 1 both read"):
        ap.zip(first, source)
    assert list(ap.range(3).tee()[1]) == [0, 1, 2]


def test_branch_must_be_read_exactly_once():
    first, second = ap.range(3).tee()
    with pytest.raises(ValueError, match="is read twice"):
        ap.zip(first, first)
    with pytest.raises(ValueError, match="put repeat before tee"):
        ap.zip(first.repeat(2), second)
    with pytest.raises(ValueError, match="put parallel before tee"):
        ap.zip(first.parallel(2), second)
    with pytest.raises(ValueError, match="count must be at least 2"):
        ap.range(3).tee(1)


@pytest.mark.looptime
async def test_drop_oldest_keeps_the_newest_elements_and_counts_the_others():
    dataset = ap.range(10).map(sleep_briefly).prefetch(2, overflow="drop_oldest")
    elements = []
    async with dataset.iterator(stats=True) as iterator:
        async for element in iterator:
            elements.append(element)
            await asyncio.sleep(5.5)
    assert elements == [0, 4, 8, 9]
    assert iterator.stats()[0].dropped == 6


def test_drop_oldest_on_a_thread_yields_an_increasing_subsequence():
    elements = []
    for element in ap.range(20_000).prefetch(4, thread=True, overflow="drop_oldest"):
        elements.append(element)
        time.sleep(0.0001)
    assert all(x < y for x, y in itertools.pairwise(elements))
    assert elements[-1] == 19_999


def test_invalid_overflow_is_rejected():
    with pytest.raises(ValueError, match="requires a size"):
        ap.range(3).prefetch(overflow="drop_oldest")
    with pytest.raises(ValueError, match="overflow must be one of"):
        ap.range(3).prefetch(2, overflow="drop")
