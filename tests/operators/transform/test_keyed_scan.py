"""`scan` with `key`, `ttl` and `time`."""

import asyncio
import datetime as dt
import math
from operator import itemgetter

import pytest

import aiopipe as ap
from aiopipe import testing
from aiopipe.operators.transform import keyed_scan
from tests.support.helpers import collect_outcomes, make_async, save_checkpoint_after


def count_elements(count, element):
    return count + 1, count + 1


def scan_events(events, ttl):
    dataset = ap.from_iterable(events)
    return dataset.scan(0, count_elements, time=itemgetter(0), key=itemgetter(1), ttl=ttl)


def test_each_key_starts_from_its_own_copy_and_outputs_are_isolated():
    def append(items, x):
        items.append(x)
        return items, items

    assert list(ap.range(4).scan([], append, key=lambda x: x % 2)) == [[0], [1], [0, 2], [1, 3]]


async def test_nan_is_one_key_and_an_unhashable_key_fails_its_element():
    dataset = ap.from_iterable([math.nan, [], float("nan")])
    first, error, last = await collect_outcomes(dataset.scan(0, count_elements, key=lambda x: x))
    assert (first, last) == (1, 2)
    assert "unhashable" in repr(error)


async def test_state_expires_ttl_after_the_last_element_of_its_key():
    events = [(0, "a"), (9, "a"), (12, "b"), (18, "a"), (22, "b"), (28, "a"), (25, "a")]
    assert list(scan_events(events, 10)) == [1, 2, 1, 3, 1, 1, 2]
    await testing.check_resume(lambda: scan_events(events, 10))
    dated = [(dt.datetime(2024, 1, 1 + day), key) for day, key in events]
    assert list(scan_events(dated, dt.timedelta(days=10))) == [1, 2, 1, 3, 1, 1, 2]


def test_clock_with_a_constant_offset_does_not_expire_other_keys():
    events = [(time + offset, offset) for time in range(3) for offset in (1000, 0)]
    assert list(scan_events([*events, (12, 0)], 10)) == [1, 1, 2, 2, 3, 3, 1]


def test_ttl_without_time_uses_the_system_clock_across_a_restore(monkeypatch):
    times = iter([0.0, 50.0, 200.0])
    monkeypatch.setattr(keyed_scan, "_read_wall_clock", lambda _: next(times))
    dataset = ap.range(3).scan(0, count_elements, ttl=dt.timedelta(minutes=1))
    with dataset.iterator() as iterator:
        assert next(iterator) == 1
        checkpoint = iterator.checkpoint()
    assert list(dataset.iterator(checkpoint)) == [2, 1]


async def test_checkpoint_size_follows_the_live_keys():
    dataset = ap.range(9000).scan(0, count_elements, key=int, time=int, ttl=20)
    early_size = len(await save_checkpoint_after(dataset, 500))
    assert len(await save_checkpoint_after(dataset, 8000)) < early_size + 20


async def test_failed_or_interrupted_async_step_does_not_change_the_state():
    async def append(items, x):
        items.append(x)
        await asyncio.sleep(0)
        if x == 2:
            raise ValueError(x)
        return items, items

    def build():
        key = make_async(lambda x: x % 2)
        return ap.range(6).scan([], append, key=key, time=make_async(), ttl=5)

    assert list(build().ignore_errors()) == [[0], [1], [1, 3], [0, 4], [1, 3, 5]]
    await testing.check_resume(build)
    await testing.check_cancellation(build)


def test_end_of_stream_ends_all_keys():
    def stop_at_two(count, x):
        if count == 2:
            raise ap.EndOfStream
        return count + 1, x

    dataset = ap.range(9).scan(0, stop_at_two, key=lambda x: x % 2, preserve_cardinality=False)
    assert list(dataset) == [0, 1, 2, 3]


def test_invalid_arguments_are_rejected():
    with pytest.raises(TypeError, match="ttl must be given"):
        ap.range(3).scan(0, count_elements, time=int)
    with pytest.raises(ValueError, match="ttl must be above 0"):
        ap.range(3).scan(0, count_elements, ttl=0)
    with pytest.raises(TypeError, match=r"must return \(state, output\)"):
        list(ap.range(3).scan(0, lambda *_: (1, 2, 3), key=int))
