"""`time_window`."""

import asyncio
import datetime as dt
import math
from operator import itemgetter

import numpy as np
import pytest

import aiopipe as ap
from aiopipe import testing
from tests.support.helpers import collect_outcomes

MINUTE = dt.timedelta(minutes=1)


def create_windows(times, *durations, **options):
    return ap.from_iterable(times).time_window(*durations, time=lambda time: time, **options)


def create_events(seed):
    """Return 40 tuples of time, key and index, slightly out of order."""
    rng = np.random.default_rng(seed)
    times = np.cumsum(rng.integers(0, 4, 40)) + rng.integers(-6, 6, 40) - 10
    return list(zip(times.tolist(), rng.choice([*"abc"], 40).tolist(), range(40), strict=True))


def collect_windows_and_late_rows(rows, **options):
    late = []
    dataset = ap.from_iterable(rows).time_window(time=itemgetter(0), key=itemgetter(1), **options)
    actual = list(dataset.ignore_errors(ap.LateError, on_error=lambda _, row: late.append(row)))
    assert [window.end for window in actual] == sorted(window.end for window in actual)
    return sorted(actual), late


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize(("size", "shift"), [(5, 5), (7, 2), (2, 5)])
def test_windows_match_their_definition(seed, size, shift):
    rows = create_events(seed)
    expected = {}
    late = []
    for index, row in enumerate(rows):
        watermark = max([time for time, *_ in rows[:index]], default=-math.inf) - 2
        starts = [s for s in range(row[0] - size + 1, row[0] + 1) if s % shift == 1]
        if any(start + size <= watermark for start in starts):
            late.append(row)
        else:
            for start in starts:
                expected.setdefault((start, start + size, row[1]), []).append(row)
    expected = sorted((*header, sorted(group)) for header, group in expected.items())
    assert collect_windows_and_late_rows(rows, size=size, shift=shift, lateness=2, origin=1) == (
        expected,
        late,
    )


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("lateness", [0, 3, 12])
def test_sessions_equal_those_of_sorted_on_time_elements(seed, lateness):
    actual, late = collect_windows_and_late_rows(create_events(seed), gap=4, lateness=lateness)
    expected = []
    for row in sorted({*create_events(seed)} - {*late}, key=itemgetter(1, 0, 2)):
        if not expected or expected[-1][2] != row[1] or row[0] >= expected[-1][1]:
            expected.append([row[0], None, row[1], []])
        expected[-1][1] = row[0] + 4
        expected[-1][3].append(row)
    assert actual == sorted(map(tuple, expected))
    assert lateness < 12 or not late


@pytest.mark.parametrize("options", [{"size": 7, "shift": 2}, {"size": 2, "shift": 5}, {"gap": 4}])
async def test_out_of_order_and_late_elements_resume_exactly(options):
    dataset = ap.from_iterable(create_events(1)[:25])
    await testing.check_resume(
        lambda: dataset.time_window(time=itemgetter(0), key=itemgetter(1), lateness=2, **options)
    )


async def test_late_element_raises_in_stream_order():
    first, error, last = await collect_outcomes(create_windows([1, 12, 9, 11], 10))
    assert (first.elements, error.name, last.elements) == ([1], "LateError", [11, 12])
    assert "at 9 came after one at 12" in error.message


def test_element_before_the_watermark_joins_an_open_session():
    assert list(create_windows([1, 4, 7, 2], gap=5)) == [(1, 12, None, [1, 2, 4, 7])]


def test_decimal_durations_have_exact_bounds():
    times = [n / 10 for n in range(-50, 300)]
    assert list(create_windows(times, 0.1)) == [(t, round(t + 0.1, 1), None, [t]) for t in times]
    assert [window.elements for window in create_windows([1e30], 0.1)] == [[1e30]]


NOON = dt.datetime(2024, 3, 1, 12)


@pytest.mark.parametrize("size", [MINUTE, np.timedelta64(1, "m"), 60])
@pytest.mark.parametrize(
    "convert",
    [
        lambda time: time,
        lambda time: time.replace(tzinfo=dt.timezone(dt.timedelta(hours=2))),
        lambda time: np.datetime64(time, "ns"),
        lambda time: np.datetime64(time.replace(year=2500), "ms"),
    ],
)
async def test_windows_preserve_each_kind_of_time(convert, size):
    times = [convert(NOON + dt.timedelta(seconds=n)) for n in (0, 59.999, 60)]
    first, second = create_windows(times, size)
    assert first == (times[0], times[2], None, times[:2])
    assert (type(second.end), second.elements) == (type(times[0]), times[2:])
    await testing.check_resume(lambda: create_windows(times, size))


def test_time_accepts_pandas_times_dates_and_numpy_numbers():
    pd = pytest.importorskip("pandas")
    [window] = create_windows(list(pd.date_range(NOON, periods=3, freq="s")), pd.Timedelta("1min"))
    assert (window.start, len(window.elements)) == (NOON, 3)
    [window] = create_windows([NOON.date()], dt.timedelta(days=1))
    assert window.end == dt.datetime(2024, 3, 2)
    [window] = create_windows(np.array([250, 255], np.uint8), np.int8(10))
    assert (window.start, window.end) == (250, 260)
    with pytest.raises(ValueError, match="missing"):
        list(create_windows([pd.NaT], 1))


def test_origin_aligns_days_to_a_time_zone():
    midnight = dt.datetime(2024, 3, 2, tzinfo=dt.timezone(dt.timedelta(hours=14)))
    [window] = create_windows([NOON.replace(tzinfo=dt.UTC)], dt.timedelta(days=1), origin=midnight)
    assert window.start.isoformat() == midnight.isoformat()


@pytest.mark.parametrize(
    "invalid_time", [math.nan, math.inf, None, "5", True, NOON, np.datetime64("NaT", "s")]
)
async def test_invalid_time_raises_an_element_error(invalid_time):
    error, window = await collect_outcomes(create_windows([1.0, invalid_time, 2.0], 10))
    assert error.name in ("TypeError", "ValueError")
    assert window.elements == [1, 2]


def test_mismatched_time_kinds_are_rejected():
    with pytest.raises(TypeError, match="got a timedelta"):
        list(create_windows([1], MINUTE))
    with pytest.raises(TypeError, match="first time was a naive datetime"):
        list(create_windows([NOON, NOON.replace(tzinfo=dt.UTC)], MINUTE))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"size": 1, "gap": 1},
        {"gap": 1, "shift": 1},
        {"size": 0},
        {"size": math.inf},
        {"size": math.nan},
        {"size": "1s"},
        {"size": np.timedelta64(1, "M")},
        {"size": np.timedelta64("NaT", "s")},
        {"size": 1, "lateness": -MINUTE},
        {"size": 1, "origin": "noon"},
    ],
)
def test_invalid_arguments_raise_at_build_time(options):
    with pytest.raises((TypeError, ValueError), match="time_window: "):
        create_windows([], **options)


async def test_other_keys_advance_the_watermark_of_an_idle_key():
    queue = asyncio.Queue()
    for row in [(1, "quiet"), (10, "busy")]:
        queue.put_nowait(row)
    dataset = ap.from_queue(queue).time_window(10, time=itemgetter(0), key=itemgetter(1))
    assert (await asyncio.wait_for(dataset.first(), 5)).key == "quiet"


@pytest.mark.parametrize("options", [{"size": 10, "shift": 1}, {"gap": 3}])
def test_state_size_is_constant_with_changing_keys(options):
    dataset = ap.count(1000).time_window(time=int, key=lambda x: x // 2, **options)
    sizes = []
    with dataset.iterator() as iterator:
        for _ in range(3):
            for _ in range(1100):
                next(iterator)
            sizes.append(len(iterator.checkpoint()))
    assert max(sizes) < min(sizes) + 50


async def test_nan_keys_are_one_key_after_restore():
    def build():
        dataset = ap.range(6).time_window(4, 2, time=int, key=lambda _: ("id", float("nan")))
        return dataset.map(lambda window: window.elements)

    assert await collect_outcomes(build()) == [[0, 1], [0, 1, 2, 3], [2, 3, 4, 5], [4, 5]]
    await testing.check_resume(build)
