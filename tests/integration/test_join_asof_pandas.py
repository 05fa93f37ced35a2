"""Seeded comparisons of `join_asof` and the sorted merge with pandas."""

import datetime as dt
import random
from operator import itemgetter
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pytest

import aiopipe as ap

ZONE = ZoneInfo("America/Los_Angeles")
SPRING_FORWARD = dt.datetime(2024, 3, 10, 8, tzinfo=dt.UTC)
FALL_BACK = dt.datetime(2024, 11, 3, 7, tzinfo=dt.UTC)
MINUTE = dt.timedelta(minutes=1)
TIME_AXES = {
    "integer": (lambda step: step, 1),
    "float": (lambda step: step * 0.1, 0.1),
    "numpy": (
        lambda step: np.datetime64("2024-01-01T00:00:00") + np.timedelta64(step, "m"),
        MINUTE,
    ),
    "spring forward": (lambda step: (SPRING_FORWARD + step * MINUTE).astimezone(ZONE), MINUTE),
    "fall back": (lambda step: (FALL_BACK + step * MINUTE).astimezone(ZONE), MINUTE),
    "pandas fall back": (
        lambda step: pd.Timestamp(FALL_BACK + step * MINUTE).tz_convert(ZONE),
        MINUTE,
    ),
}


def generate_rows(generator, to_time, first_id):
    steps = sorted(generator.choices(range(0, 240, 3), k=generator.randrange(1, 60)))
    return [
        {"time": to_time(step), "key": generator.choice("abc"), "id": row_id}
        for row_id, step in enumerate(steps, first_id)
    ]


def read_with_restore(dataset, position):
    with dataset.iterator() as iterator:
        prefix = [next(iterator) for _ in range(position)]
        return prefix + list(dataset.iterator(iterator.checkpoint()))


@pytest.mark.parametrize("axis", TIME_AXES)
def test_join_and_merge_equal_pandas(axis):
    to_time, unit = TIME_AXES[axis]
    for seed in range(30):
        generator = random.Random(seed)
        left = generate_rows(generator, to_time, 0)
        right = generate_rows(generator, to_time, 1000)
        key_name = generator.choice([None, "key"])
        tolerance = generator.choice([None, 0 * unit, 3 * unit, 21 * unit, 75 * unit])
        datasets = ap.from_iterable(left), ap.from_iterable(right)
        frames = pd.DataFrame(left), pd.DataFrame(right)

        expected = pd.merge_asof(*frames, on="time", by=key_name, tolerance=tolerance)
        key = key_name and itemgetter(key_name)
        joined = ap.join_asof(*datasets, time=itemgetter("time"), key=key, tolerance=tolerance)
        pairs = read_with_restore(joined, generator.randrange(len(left)))
        assert [row["id"] for row, _ in pairs] == expected["id_x"].tolist(), seed
        match_ids = [match["id"] if match else -1 for _, match in pairs]
        assert match_ids == expected["id_y"].fillna(-1).tolist(), seed

        expected = pd.concat(frames).sort_values("time", kind="stable")
        merged = ap.merge(*datasets, order_by=itemgetter("time"))
        rows = read_with_restore(merged, generator.randrange(len(left)))
        assert [row["id"] for row in rows] == expected["id"].tolist(), seed
