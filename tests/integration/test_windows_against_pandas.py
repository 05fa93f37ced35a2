"""`time_window` against pandas, on out-of-order input and across clock changes."""

import datetime as dt
import operator
import random
from operator import itemgetter
from zoneinfo import ZoneInfo

import pandas as pd
import pytest

import aiopipe as ap

HOUR = dt.timedelta(hours=1)
MAX_DELAY = 5 * HOUR
CLOCK_CHANGES = [
    ("America/Los_Angeles", dt.date(2010, 3, 14)),
    ("America/Los_Angeles", dt.date(2010, 11, 7)),
    ("Europe/Berlin", dt.date(2026, 10, 25)),
    ("Australia/Lord_Howe", dt.date(2026, 4, 5)),
]
SUMS = {
    "elements": {"collate": lambda rows: sum(row[2] for row in rows)},
    "aggregates": {
        "initial": 0,
        "reduce": lambda total, row: total + row[2],
        "combine": operator.add,
    },
}

pytestmark = [
    pytest.mark.parametrize(("zone_name", "date"), CLOCK_CHANGES),
    pytest.mark.parametrize("watermark", ["global", "key"]),
    pytest.mark.parametrize("mode", SUMS),
]


def make_rows(zone_name, date, seed):
    """Return a local midnight, and rows of the following 8 days in a delayed order."""
    rng = random.Random(f"{zone_name} {date} {seed}")
    zone = ZoneInfo(zone_name)
    origin = dt.datetime.combine(date - dt.timedelta(days=4), dt.time(), zone)
    start = origin.astimezone(dt.UTC)
    times = [start + rng.randrange(8 * 24 * 4) * HOUR / 4 for _ in range(300)]
    times.sort(key=lambda time: time + rng.random() * MAX_DELAY)
    rows = [(time.astimezone(zone), rng.choice("abc"), rng.randint(1, 99)) for time in times]
    return origin, rows


def get_series_by_key(rows):
    frame = pd.DataFrame(rows, columns=["time", "key", "value"]).set_index("time").sort_index()
    return {key: group["value"] for key, group in frame.groupby("key")}


def compute_sums(rows, mode, **options):
    windows = ap.from_iterable(rows).time_window(
        time=itemgetter(0), key=itemgetter(1), lateness=MAX_DELAY, **SUMS[mode], **options
    )
    return sorted((window.key, window.start.timestamp(), window.value) for window in windows)


@pytest.mark.parametrize(("rule", "size"), [("1D", 24 * HOUR), ("90min", 1.5 * HOUR)])
@pytest.mark.parametrize("pane_count", [1, 3])
def test_fixed_windows_equal_resample(zone_name, date, watermark, mode, rule, size, pane_count):
    origin, rows = make_rows(zone_name, date, pane_count)
    expected = []
    for key, series in get_series_by_key(rows).items():
        # An early zero makes pandas emit the windows that start before the first row.
        earlier = pd.Series([0], index=[origin - dt.timedelta(days=3)])
        panes = pd.concat([earlier, series]).resample(rule).sum()
        sums = panes[::-1].rolling(pane_count, min_periods=1).sum()[::-1]
        expected += [(key, start.timestamp(), total) for start, total in sums.items() if total]
    options = {"size": pane_count * size, "shift": size, "origin": origin, "watermark": watermark}
    assert compute_sums(rows, mode, **options) == expected


def test_sessions_equal_groups_between_gaps(zone_name, date, watermark, mode):
    _, rows = make_rows(zone_name, date, 0)
    expected = []
    for key, series in get_series_by_key(rows).items():
        session_ids = (series.index.to_series().diff() >= 2 * HOUR).cumsum().to_numpy()
        for _, session in series.groupby(session_ids):
            expected.append((key, session.index[0].timestamp(), session.sum()))
    assert compute_sums(rows, mode, gap=2 * HOUR, watermark=watermark) == expected
