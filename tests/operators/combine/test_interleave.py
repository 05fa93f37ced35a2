import asyncio
import itertools

import numpy as np
import pytest

import aiopipe as ap
from aiopipe import testing
from aiopipe.testing import Raised, outcomes
from tests.support.helpers import collect_outcomes, make_async, make_failing, run_pending_tasks


def compute_expected_order(lists, cycle_length, block_length):
    """The order that tf.data documents."""
    waiting = [*map(iter, lists)]
    slots = [None] * cycle_length
    results = []
    for slot_index in itertools.cycle(range(cycle_length)):
        if not waiting and not any(slots):
            return results
        if slots[slot_index] is None and waiting:
            slots[slot_index] = waiting.pop(0)
        block = list(itertools.islice(slots[slot_index] or (), block_length))
        results += block
        if len(block) < block_length:
            slots[slot_index] = None


def create_delayed_stream(times):
    async def ticks(x):
        for index, delay in enumerate(times[x]):
            await asyncio.sleep(delay)
            yield x, index

    return ticks


@pytest.mark.looptime
@pytest.mark.parametrize("seed", range(25))
async def test_order_does_not_depend_on_timing_or_concurrency(seed):
    random = np.random.default_rng(seed)
    times = [random.integers(0, 4, random.integers(0, 6)).tolist() for _ in range(seed % 12)]
    lists = [[(x, index) for index in range(len(t))] for x, t in enumerate(times)]
    cycle, block = random.integers(1, 5, 2)
    for concurrency in (None, 1, 2, 9):
        for fn in (create_delayed_stream(times), lists.__getitem__):
            ds = ap.range(len(times)).interleave(fn, cycle, block, concurrency=concurrency)
            assert await ds.collect() == compute_expected_order(lists, cycle, block)


@pytest.mark.parametrize("ordered", [True, False])
@pytest.mark.parametrize("concurrency", [None, 2])
async def test_empty_inputs_end_cleanly(concurrency, ordered):
    for ds in (ap.range(0), ap.range(5)):
        ds = ds.interleave(lambda x: [], 10**12, concurrency=concurrency, ordered=ordered)
        assert await ds.collect() == []


@pytest.mark.looptime
@pytest.mark.parametrize("concurrency", [1, 2, 4, 8])
async def test_concurrency_is_reached_and_never_exceeded(concurrency):
    running = 0
    peak = 0

    async def rows(x):
        nonlocal running, peak
        for index in range(3):
            running += 1
            peak = max(peak, running)
            await asyncio.sleep(1)
            running -= 1
            yield index

    await ap.range(16).interleave(rows, 4, concurrency=concurrency).collect()
    assert (peak, asyncio.get_running_loop().time()) == (concurrency, 48 / concurrency)


@pytest.mark.looptime
async def test_unordered_interleave_skips_and_saves_stalled_stream():
    times = [[100], [1, 1], [1]]
    ds = ap.range(3).interleave(create_delayed_stream(times), 2, concurrency=2, ordered=False)
    async with ds.iterator() as iterator:
        assert await outcomes(iterator, 3) == [(1, 0), (1, 1), (2, 0)]
        assert asyncio.get_running_loop().time() == 3
        assert await collect_outcomes(ds, iterator.checkpoint()) == [(0, 0)]


@pytest.mark.parametrize("concurrency", [None, 1, 3])
async def test_errors_are_raised_in_stream_order(concurrency):
    def inner(x):
        return ap.range(10 * make_failing(2)(x), 10 * x + 2).map(make_async(make_failing(0)))

    def build():
        return ap.range(4).map(make_failing(1)).interleave(inner, 2, concurrency=concurrency)

    errors = [Raised("ValueError", f"bad {x}") for x in range(3)]
    assert await collect_outcomes(build()) == [*errors, 30, 1, 31]
    await testing.check_resume(build)


async def test_unreported_failed_call_is_repeated_after_restore():
    def build(fn):
        return ap.range(3).interleave(lambda x: [fn(x)], 3, concurrency=3)

    async with build(make_failing(2)).iterator() as iterator:
        assert await anext(iterator) == 0
        await run_pending_tasks()
        assert await collect_outcomes(build(make_failing(0, 1)), iterator.checkpoint()) == [1, 2]


async def test_checkpoint_at_high_concurrency_restores_with_less_or_none():
    def build(concurrency):
        return ap.range(80).interleave(lambda x: ap.range(20).map(str), 3, concurrency=concurrency)

    async with build(50).iterator() as iterator:
        before = await outcomes(iterator, 7)
        await run_pending_tasks()
        blob = iterator.checkpoint()
    for concurrency in (2, None):
        rest = [x async for x in build(concurrency).iterator(blob)]
        assert before + rest == list(build(None))


async def test_take_limits_the_work():
    calls = []
    ds = ap.count().interleave(make_async(lambda x: calls.append(x) or [x]), 8, concurrency=8)
    assert await ds.take(3).collect() == calls == [0, 1, 2]


async def test_slow_consumer_of_large_elements_stays_under_the_byte_bound():
    created = []

    def images(x):
        while True:
            created.append(x)
            yield np.broadcast_to(np.uint8(0), 50_000_000)

    async with ap.count().interleave(images, 2, concurrency=2).iterator() as iterator:
        await anext(iterator)
        await run_pending_tasks(100)
    assert (len(created) - 1) * 50_000_000 < 256 << 20


@pytest.mark.looptime
@pytest.mark.parametrize("exit_reason", ["failure", "break", "cancel"])
async def test_every_inner_stream_is_closed_once(exit_reason):
    opened = []
    closed = []

    async def rows(x):
        opened.append(x)
        try:
            await asyncio.sleep(1)
            yield make_failing(0, 1)(x) if exit_reason == "failure" else x
            await asyncio.sleep(100)
        finally:
            closed.append(x)

    with pytest.raises(
        {"failure": ValueError, "break": KeyError, "cancel": TimeoutError}[exit_reason]
    ):
        async with (
            asyncio.timeout(5),
            ap.count().interleave(rows, 3, concurrency=3).iterator() as iterator,
        ):
            async for _ in iterator:
                if exit_reason == "break":
                    raise KeyError
    assert sorted(closed) == sorted(opened) != []


async def test_fatal_inner_error_is_raised_in_stream_order():
    def numbers():
        yield 1
        raise OSError("lost")

    inner = [ap.range(5).map(make_async()), ap.from_iterable(numbers)]
    async with ap.range(2).interleave(inner.__getitem__, 2, concurrency=2).iterator() as iterator:
        assert await outcomes(iterator, 5) == [0, 1, 1, *[Raised("OSError", "lost")] * 2]


@pytest.mark.looptime
@pytest.mark.parametrize("concurrency", [None, 1, 2, 3, 4])
async def test_stalled_streams_do_not_block_earlier_elements(concurrency):
    inner = create_delayed_stream([[1, 1, 1], [1000], [1000], [1000]])
    ds = ap.range(4).interleave(inner, 4, 3, concurrency=concurrency)
    assert await ds.take(3).collect() == [(0, 0), (0, 1), (0, 2)]
    async with ds.iterator() as iterator:
        assert await outcomes(iterator, 3) == [(0, 0), (0, 1), (0, 2)]
    assert asyncio.get_running_loop().time() == 6


@pytest.mark.parametrize("concurrency", [1, 2, 5])
def test_plain_for_gets_the_same_order_while_workers_race(concurrency):
    lists = [[(x, index) for index in range(x % 23)] for x in range(60)]
    inner = create_delayed_stream([[0] * len(items) for items in lists])
    assert list(
        ap.range(60).interleave(inner, 5, 2, concurrency=concurrency)
    ) == compute_expected_order(lists, 5, 2)


@pytest.mark.looptime
async def test_cycle_wraps_around_when_slow_input_ends():
    async def yield_two_then_stall():
        for x in range(2):
            yield x
        await asyncio.sleep(10)

    ds = ap.from_iterable(yield_two_then_stall).interleave(
        create_delayed_stream([[1, 1], [1, 1]]), 3, concurrency=1
    )
    assert await asyncio.wait_for(ds.collect(), 60) == [(0, 0), (1, 0), (0, 1), (1, 1)]
