"""With a zoned origin, windows of whole days follow the local calendar."""

import datetime as dt
from zoneinfo import ZoneInfo

import pytest

import aiopipe as ap
from aiopipe import testing
from aiopipe.operators.batch import window_assigners

HOUR = dt.timedelta(hours=1)
DAY = dt.timedelta(days=1)
BERLIN = ZoneInfo("Europe/Berlin")
CLOCK_CHANGES = [
    ("Europe/Berlin", "2026-03-29"),
    ("Europe/Berlin", "2026-10-25"),
    ("America/Sao_Paulo", "2018-11-04"),  # Midnight is skipped.
    ("America/Havana", "2026-11-01"),  # Midnight occurs twice.
    ("Australia/Lord_Howe", "2026-04-05"),  # By 30 minutes.
]


def create_times(date):
    start = dt.datetime.fromisoformat(date).replace(tzinfo=dt.UTC) - 4 * DAY
    return [start + index * HOUR / 4 for index in range(8 * 96)]


def create_windows(times, origin, *lengths):
    return ap.from_iterable(times).time_window(*lengths, time=lambda time: time, origin=origin)


@pytest.mark.parametrize(("zone_name", "date"), CLOCK_CHANGES)
@pytest.mark.parametrize("origin_month", [1, 7])
def test_daily_windows_match_pandas(zone_name, date, origin_month):
    pandas = pytest.importorskip("pandas")
    times = create_times(date)
    index = pandas.DatetimeIndex(times).tz_convert(zone_name)
    counts = pandas.Series(1, index).groupby(index.date).count()
    origin = pandas.Timestamp(2020, origin_month, 1, tz=zone_name)
    windows = create_windows(times, origin, DAY)
    assert {window.start.date(): len(window.elements) for window in windows} == counts.to_dict()


@pytest.mark.parametrize(("zone_name", "date"), [*CLOCK_CHANGES, ("Pacific/Apia", "2011-12-30")])
@pytest.mark.parametrize(("size", "shift"), [(1, 1), (7, 7), (3, 1), (1, 2)])
def test_each_window_holds_whole_local_days(zone_name, date, size, shift):
    zone = ZoneInfo(zone_name)
    origin = dt.datetime(2020, 1, 6, tzinfo=zone)
    times = create_times(date)
    expected = {}
    for time in times:
        day = (time.astimezone(zone).date() - origin.date()).days
        for start_day in range(day - size + 1, day + 1):
            if start_day % shift == 0:
                expected.setdefault(start_day, []).append(time)
    windows = list(create_windows(times, origin, size * DAY, shift * DAY))
    assert [window.elements for window in windows] == [expected[day] for day in sorted(expected)]
    for window in windows:
        assert window.start.timestamp() <= window.elements[0].timestamp()
        assert window.elements[-1].timestamp() < window.end.timestamp()


def test_partial_day_starts_at_the_local_time_of_the_origin():
    origin = dt.datetime(2026, 1, 1, 9, tzinfo=BERLIN)
    windows = list(create_windows(create_times("2026-03-29"), origin, 8 * HOUR, DAY))
    assert {(window.start.hour, window.end.hour) for window in windows} == {(9, 17)}


def test_hours_are_elapsed_time():
    origin = dt.datetime(2026, 3, 25, 1, tzinfo=BERLIN)
    windows = create_windows(create_times("2026-03-29"), origin, 6 * HOUR)
    assert {len(window.elements) for window in windows} == {24}


async def test_calendar_windows_resume():
    origin = dt.datetime(2026, 1, 1, tzinfo=BERLIN)
    times = create_times("2026-10-25")[::23]
    await testing.check_resume(lambda: create_windows(times, origin, 2 * DAY, DAY))


@pytest.mark.parametrize("origin_month", [1, 7])
@pytest.mark.parametrize("date", ["2026-03-29", "2026-10-25"])
def test_checkpoint_of_24_hour_windows_loses_no_element(origin_month, date, monkeypatch):
    """Version 1 used a constant UTC offset, and stored the same fields."""
    times = create_times(date)
    dataset = create_windows(times, dt.datetime(2026, origin_month, 1, tzinfo=BERLIN), DAY)
    for window_count in (2, 6):
        with monkeypatch.context() as patch:
            patch.setattr(window_assigners, "DAY", 7)  # No shift is a multiple of it.
            with dataset.iterator() as iterator:
                windows = [next(iterator) for _ in range(window_count)]
                checkpoint = iterator.checkpoint()
        windows += dataset.iterator(checkpoint)
        assert [time for window in windows for time in window.elements] == times
