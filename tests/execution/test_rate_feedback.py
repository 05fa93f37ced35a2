"""What a rate limit and a retry policy learn from results and errors."""

import asyncio
import datetime

import pytest

import aiopipe as ap

pytestmark = pytest.mark.looptime


class ThrottledError(Exception):
    status_code = 429

    def __init__(self, retry_after=None):
        self.retry_after = retry_after


def get_time():
    return round(asyncio.get_running_loop().time(), 3)


@pytest.mark.parametrize("concurrency", [None, 8])
@pytest.mark.parametrize("estimate", [2, 10, 40])
async def test_actual_cost_fills_each_window(estimate, concurrency):
    async def call(_):
        start_time = get_time()
        await asyncio.sleep(0.01)
        return start_time

    limit = ap.RateLimit(100, per=10, cost=lambda _: estimate, actual_cost=lambda _: 10)
    start_times = await ap.range(100).map(call, concurrency=concurrency, rate=limit).collect()
    start_times = start_times[20:]  # The first calls have only their estimates.
    window_counts = [
        sum(start <= other < start + 9.99 for other in start_times) for start in start_times
    ]
    # The last call of a window needs capacity for its estimate.
    assert max(window_counts) == min(10, 1 + (100 - estimate) // 10)


async def test_invalid_actual_cost_is_the_elements_error():
    limit = ap.RateLimit(10, actual_cost=lambda _: -1)
    with pytest.raises(ValueError, match="the cost of a result must be finite"):
        await ap.range(1).map(str, rate=limit).collect()


@pytest.mark.parametrize(("retry_after", "expected_time"), [(30, 30), (None, 0), (9999, 0)])
async def test_retry_after_pauses_every_stage_of_the_limit(retry_after, expected_time):
    async def reject(_):
        raise ThrottledError(retry_after)

    limit = ap.RateLimit(1000)
    start_time = get_time()
    await ap.range(1).map(reject, rate=limit).ignore_errors().collect()
    await ap.range(2).map(str, rate=limit).collect()
    assert get_time() - start_time == pytest.approx(expected_time)


@pytest.mark.parametrize(
    ("delay", "expected_delay"), [(7, 7), (datetime.timedelta(seconds=8), 8), (None, 3), (-1, 1)]
)
async def test_delay_function_replaces_retry_after(delay, expected_delay):
    retry = ap.Retry(2, backoff=1, jitter=False, delay=lambda _: delay)
    assert await retry.get_retry_delay(ThrottledError(3), 1) == expected_delay
