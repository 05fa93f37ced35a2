"""Incremental windows, per-key watermarks and idle timeouts of `time_window`."""

import asyncio
import datetime as dt
import operator
import random
from operator import itemgetter
from zoneinfo import ZoneInfo

import pytest

import aiopipe as ap
from aiopipe import testing
from tests.support.helpers import collect_outcomes, make_async, save_checkpoint_after

get_time = itemgetter(0)
get_key = itemgetter(1)
SUM = {"initial": 0, "reduce": operator.add, "combine": operator.add}


def append_in_place(events, event):
    events.append(event)
    return events


def extend_in_place(earlier, later):
    assert max(map(get_time, earlier)) < min(map(get_time, later))
    earlier += later
    later.clear()
    return earlier


def make_events(rng, count):
    return [(index + rng.randint(-9, 9), rng.choice("abc")) for index in range(0, 2 * count, 2)]


def draw_options(rng):
    shapes = [
        {"size": rng.randint(1, 9)},
        {"size": rng.randint(1, 30), "shift": rng.randint(1, 7), "origin": rng.randint(0, 3)},
        {"size": rng.randint(1, 90) / 10, "shift": rng.randint(5, 30) / 10},
        {"gap": rng.randint(1, 8)},
    ]
    watermarks = [{}, {"watermark": "key"}, {"watermark": "key", "max_skew": rng.randint(0, 20)}]
    return {
        **rng.choice(shapes),
        **rng.choice(watermarks),
        "time": get_time,
        "key": rng.choice([None, get_key]),
        "lateness": rng.choice([0, 4, 20]),
    }


async def collect_sorted_windows(dataset):
    return [
        outcome if isinstance(outcome, testing.Raised) else (*outcome[:3], sorted(outcome.value))
        for outcome in await collect_outcomes(dataset)
    ]


async def test_aggregates_equal_materialized_windows_on_out_of_order_input():
    for seed in range(150):
        rng = random.Random(seed)
        events = ap.from_iterable(make_events(rng, 40))
        options = draw_options(rng)
        aggregated = events.time_window(
            **options, initial=[], reduce=append_in_place, combine=extend_in_place
        )
        expected = await collect_sorted_windows(events.time_window(**options))
        assert await collect_sorted_windows(aggregated) == expected, seed


@pytest.mark.parametrize("zone", [None, dt.UTC, ZoneInfo("Europe/Berlin")], ids=str)
async def test_aggregates_of_datetimes_equal_materialized_windows_at_a_clock_change(zone):
    def get_datetime(event):
        time = dt.datetime(2026, 10, 24, 23, tzinfo=dt.UTC) + dt.timedelta(minutes=3 * event[0])
        return time.astimezone(zone) if zone else time.replace(tzinfo=None)

    for seed in range(20):
        rng = random.Random(seed)
        events = ap.from_iterable(make_events(rng, 40))
        size, shift, lateness = (900 * rng.randint(1, 6) for _ in range(3))
        options = {"time": get_datetime, "key": get_key, "lateness": lateness}
        aggregated = events.time_window(
            size, shift, **options, initial=[], reduce=append_in_place, combine=extend_in_place
        )
        expected = await collect_sorted_windows(events.time_window(size, shift, **options))
        assert await collect_sorted_windows(aggregated) == expected, seed


async def test_key_watermarks_equal_a_separate_stream_for_each_key():
    for seed in range(40):
        rng = random.Random(seed)
        events = [(time + 1000 * (key == "a"), key) for time, key in make_events(rng, 40)]
        options = draw_options(rng) | {"key": get_key, "watermark": "key", "max_skew": None}
        windows = list(ap.from_iterable(events).time_window(**options).ignore_errors(ap.LateError))
        for key in "abc":
            source = ap.from_iterable([event for event in events if get_key(event) == key])
            separate = source.time_window(**options | {"watermark": "global"})
            expected = list(separate.ignore_errors(ap.LateError))
            assert [window for window in windows if window.key == key] == expected, seed


@pytest.mark.parametrize("watermark", ["global", "key"])
@pytest.mark.parametrize("shape", [{"size": 11, "shift": 3}, {"gap": 5}], ids=str)
async def test_async_functions_that_mutate_survive_restores_and_cancellation(shape, watermark):
    async def reduce(events, event):
        events.append(event)
        await asyncio.sleep(0)
        if get_time(event) % 7 == 0:
            raise ValueError(event)
        return events

    def build(reduce=reduce):
        return ap.from_iterable(make_events(random.Random(3), 12)).time_window(
            **shape,
            time=get_time,
            key=lambda event: get_key(event) == "a",
            lateness=12,
            watermark=watermark,
            initial=[],
            reduce=reduce,
            combine=make_async(extend_in_place),
        )

    windows = await build().ignore_errors(ValueError).collect()
    assert windows == list(build().ignore_errors(ValueError))
    assert all(get_time(event) % 7 for window in windows for event in window.value)
    await testing.check_resume(build)
    await testing.check_cancellation(build)


@pytest.mark.parametrize("size", [10, 1000])
def test_combine_calls_per_window_do_not_grow_with_the_size(size):
    calls = []

    def combine(first, second):
        calls.append(None)
        return first + second

    windows = list(ap.range(3000).time_window(size, 1, time=int, **SUM | {"combine": combine}))
    assert windows[size + 5].value == sum(range(6, size + 6))
    assert len(calls) <= 3 * len(windows)


async def test_failed_combine_affects_only_the_windows_of_its_pane():
    def combine(first, second):
        if "bad" in (first, second):
            raise ValueError
        return first + second

    def reduce(total, x):
        return "bad" if x == 5 else x

    dataset = ap.range(12).time_window(3, 1, time=int, initial=0, reduce=reduce, combine=combine)
    outcomes = await collect_outcomes(dataset)
    actual = [getattr(outcome, "value", None) for outcome in outcomes]
    assert actual == [0, 1, 3, 6, 9, None, None, None, 21, 24, 27, 30, 21, 11]


@pytest.mark.parametrize("shape", [{"size": 10}, {"size": 10, "shift": 5}, {"gap": 1}], ids=str)
async def test_checkpoint_size_follows_the_live_keys(shape):
    dataset = ap.range(5000).time_window(**shape, time=int, key=lambda x: x // 3, **SUM)
    early_size = len(await save_checkpoint_after(dataset, 200))
    assert len(await save_checkpoint_after(dataset, 1500)) < early_size + 100


def test_window_is_still_a_tuple_of_four_fields():
    (window,) = ap.range(3).time_window(5, time=int, initial=None, reduce=lambda _, x: x)
    assert window == (0, 5, None, 2)
    assert window.value == 2


@pytest.mark.parametrize("options", [{}, SUM], ids=["elements", "aggregates"])
@pytest.mark.parametrize("invalid_time", [None, float("nan")])
async def test_missing_time_is_the_error_of_its_element(options, invalid_time):
    dataset = ap.range(3).time_window(5, time=lambda x: invalid_time if x == 1 else x, **options)
    error, window = await collect_outcomes(dataset)
    assert f"got {invalid_time}" in repr(error)
    assert window.value in (2, [0, 2])


def test_max_skew_of_zero_equals_the_global_watermark():
    for seed in range(60):
        rng = random.Random(seed)
        events = ap.from_iterable(make_events(rng, 40))
        options = draw_options(rng) | {"watermark": "global", "max_skew": None}
        expected = list(events.time_window(**options).ignore_errors(ap.LateError))
        windows = events.time_window(**options | {"watermark": "key", "max_skew": 0})
        assert list(windows.ignore_errors(ap.LateError)) == expected, seed


@pytest.mark.parametrize("shape", [{"size": 10}, {"size": 3, "shift": 10}, {"gap": 8}], ids=str)
@pytest.mark.parametrize("options", [{}, SUM], ids=["elements", "aggregates"])
def test_max_skew_closes_and_releases_stopped_keys(options, shape):
    def get_device_time(index):
        return index + 100 * (index % 50 == 0)  # These devices have fast clocks.

    def get_device(index):
        return index // 25, index % 50 == 0

    options = options | shape | {"time": get_device_time, "key": get_device, "watermark": "key"}
    with ap.range(10_000).time_window(**options, max_skew=100).iterator() as iterator:
        windows = []
        checkpoint_sizes = []
        for window in iterator:
            windows.append(window)
            if len(windows) % 100 == 0:
                checkpoint_sizes.append(len(iterator.checkpoint()))
    assert max(checkpoint_sizes) < 1.5 * checkpoint_sizes[0]
    assert sorted(windows) == sorted(ap.range(10_000).time_window(**options))


def test_element_beyond_max_skew_is_late_and_names_it():
    events = ap.from_iterable([(1, "a"), (100, "b"), (2, "a")])
    dataset = events.time_window(10, time=get_time, key=get_key, watermark="key", max_skew=20)
    with dataset.iterator() as iterator:
        assert next(iterator) == (0, 10, "a", [(1, "a")])
        with pytest.raises(ap.LateError, match=r"at 2 came after one at 100.*max_skew to 98"):
            next(iterator)


def test_many_keys_without_max_skew_warn(monkeypatch):
    monkeypatch.setattr("aiopipe.operators.batch.time_window._KEY_COUNT_WARNING_THRESHOLD", 5)
    with pytest.warns(RuntimeWarning, match="holds 5 keys.*max_skew"):
        list(ap.range(9).time_window(2, time=int, key=int, watermark="key"))


def test_late_error_names_the_options_and_is_counted():
    dataset = ap.from_iterable([(100, "a"), (3, "b")]).time_window(10, time=get_time, key=get_key)
    with dataset.iterator(stats=True) as iterator:
        with pytest.raises(ap.LateError, match=r'lateness to 97.*watermark="key".*order_by'):
            next(iterator)
        assert iterator.stats().last_save_time is None
        iterator.checkpoint()
        stats = iterator.stats()
    assert (stats[0].late, stats[0].watermark) == (1, 100)
    assert all(word in repr(stats) for word in ("late", "watermark", "Last save"))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"initial": 0}, TypeError, "no reduce"),
        ({"reduce": max}, TypeError, "no initial"),
        ({"shift": 1, "initial": 0, "reduce": max}, TypeError, "need combine"),
        ({"collate": len, **SUM}, TypeError, "either collate or reduce"),
        ({"watermark": "keys"}, ValueError, "watermark must be one of"),
        ({"max_skew": 1}, TypeError, 'max_skew=1 requires watermark="key"'),
        ({"idle_timeout": 0}, ValueError, "idle_timeout must be above 0"),
    ],
)
def test_invalid_arguments_are_rejected(options, error, message):
    with pytest.raises(error, match=message):
        ap.range(3).time_window(5, time=int, **options)


# Idle timeouts.

COUNTERS = [{"collate": len}, SUM | {"reduce": lambda count, _: count + 1}]


async def read_until_idle(iterator, seconds):
    """Return the outcomes of `seconds`, read with timeouts that are shorter than the idle one."""
    outcomes = []
    for _ in range(seconds * 4):
        try:
            outcomes.append(await asyncio.wait_for(anext(iterator), 0.25))
        except TimeoutError:
            continue
        except ap.LateError as error:
            outcomes.append("idle_timeout=5" in str(error))
    return outcomes


@pytest.mark.looptime
@pytest.mark.parametrize(
    "watermark", [{}, {"watermark": "key"}, {"watermark": "key", "max_skew": 3}], ids=str
)
@pytest.mark.parametrize("shape", [{"size": 10}, {"gap": 8}], ids=str)
@pytest.mark.parametrize("counter", COUNTERS, ids=["elements", "aggregates"])
async def test_idle_timeout_closes_each_window_once(counter, shape, watermark):
    queue = asyncio.Queue()
    dataset = ap.from_queue(queue, resume="live").time_window(
        **shape, **counter, **watermark, time=get_time, key=get_key, idle_timeout=5
    )
    async with dataset.iterator() as iterator:
        for event in [(0, "a"), (2, "a")]:
            queue.put_nowait(event)
            assert await read_until_idle(iterator, 4) == []
        assert await read_until_idle(iterator, 2) == [(0, 10, "a", 2)]
        checkpoint = iterator.checkpoint()
    async with dataset.iterator(checkpoint) as iterator:
        for event in [(3, "a"), (4, "b"), (10, "a")]:
            queue.put_nowait(event)
        is_late, *windows = await read_until_idle(iterator, 20)
    assert is_late is True
    assert [(window.key, window.value) for window in windows] == [("b", 1), ("a", 1)]


@pytest.mark.looptime
async def test_window_that_timed_out_stays_closed_when_another_key_opens_its_pane():
    queue = asyncio.Queue()
    dataset = ap.from_queue(queue, resume="live").time_window(
        10, **COUNTERS[1], time=get_time, key=get_key, idle_timeout=5
    )
    async with dataset.iterator() as iterator:
        queue.put_nowait((0, "a"))
        assert await read_until_idle(iterator, 6) == [(0, 10, "a", 1)]
        for event in [(3, "b"), (4, "a")]:
            queue.put_nowait(event)
        assert await read_until_idle(iterator, 6) == [True, (0, 10, "b", 1)]


@pytest.mark.looptime
async def test_slow_consumer_does_not_trigger_the_idle_timeout():
    values = []
    async for window in ap.range(1000).time_window(400, time=int, idle_timeout=1, **SUM):
        values.append(window.value)
        await asyncio.sleep(5)
    assert values == [sum(range(400)), sum(range(400, 800)), sum(range(800, 1000))]


@pytest.mark.looptime
async def test_keys_that_timed_out_are_removed_when_the_watermark_passes():
    async def generate():
        for x in range(0, 500, 10):
            await asyncio.sleep(2)
            yield x

    dataset = ap.from_iterable(generate).time_window(10, time=int, key=int, idle_timeout=1, **SUM)
    async with dataset.iterator(stats=True) as iterator:
        assert len(await testing.outcomes(iterator, 40)) == 40
        assert iterator.stats()[0].buffered == 1


def test_idle_timeout_works_in_a_plain_for():
    async def generate():
        yield 1
        await asyncio.Event().wait()

    with ap.from_iterable(generate).time_window(10, time=int, idle_timeout=0.01).iterator() as it:
        assert next(it) == (0, 10, None, [1])
