import asyncio
import threading
import time

import pytest

import aiopipe as ap
from tests.support.helpers import (
    collect_outcomes,
)

virtual_time = pytest.mark.looptime


def get_loop_time():
    return round(asyncio.get_running_loop().time(), 3)


async def collect_with_times(ds):
    return [(get_loop_time(), element) async for element in ds]


@virtual_time
@pytest.mark.parametrize(
    ("rate", "times"),
    [
        (2, [0, 0, 1, 1, 2]),
        (0.5, [0, 2, 4, 6, 8]),
        (ap.RateLimit(4, per=10, cost=int), [0, 0, 0, 10, 20]),
        ([ap.RateLimit(1, per=1), ap.RateLimit(3, per=10)], [0, 1, 2, 10, 11]),
    ],
)
async def test_throttle_delays_elements_to_rate(rate, times):
    assert await collect_with_times(ap.range(5).throttle(rate)) == list(
        zip(times, range(5), strict=True)
    )
    assert get_loop_time() == times[-1]


@virtual_time
async def test_throttle_saves_and_keeps_the_element_that_waits():
    async with ap.range(3).throttle(0.1).iterator() as iterator:
        await anext(iterator)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(iterator), 1)
        blob = iterator.checkpoint()
        assert (await anext(iterator), get_loop_time()) == (1, 10)
    assert await collect_outcomes(ap.range(3).throttle(100), blob) == [1, 2]


async def test_element_that_costs_more_than_the_limit_fails_alone():
    results = await collect_outcomes(
        ap.from_iterable([1, 9, 1]).throttle(ap.RateLimit(5, cost=int))
    )
    assert [getattr(outcome, "name", outcome) for outcome in results] == [1, "ValueError", 1]


def test_plain_for_is_throttled_and_needs_no_thread_until_it_must_wait():
    start_time = time.monotonic()
    with ap.range(6).throttle(ap.RateLimit(5, per=0.5)).iterator() as iterator:
        assert [next(iterator) for _ in range(5)] == [0, 1, 2, 3, 4]
        assert not [thread for thread in threading.enumerate() if "aiopipe" in thread.name]
        assert next(iterator) == 5 and time.monotonic() - start_time >= 0.5
