"""Retries, timeouts and rate limits."""

import asyncio
import collections
import datetime
import email.utils
import itertools
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
from pytest import approx

import aiopipe as ap
from aiopipe.elements.failure import get_failed_input
from aiopipe.execution.retry import get_retry_after
from aiopipe.testing import Raised
from tests.support.helpers import collect_outcomes, make_async

virtual_time = pytest.mark.looptime
any_concurrency = pytest.mark.parametrize("concurrency", [None, 3])


class Server:
    """Records the time of each call, and raises the given errors before it succeeds."""

    def __init__(self, *errors):
        self.errors = list(errors)
        self.times = []
        self.seen = []
        self.clock = asyncio.get_running_loop().time
        self.start_time = self.clock()

    async def __call__(self, x):
        self.times.append(self.clock() - self.start_time)
        self.seen.append(x)
        if self.errors:
            raise self.errors.pop(0)
        return x


def create_error(**attributes):
    error = ConnectionError("busy")
    vars(error).update(attributes)
    return error


def get_peak_load(times, per, costs=None):
    charges = list(zip(times, costs or itertools.repeat(1), strict=False))
    return max(sum(c for t, c in charges if start <= t < start + per - 1e-5) for start in times)


@virtual_time
@any_concurrency
async def test_backoff_doubles_to_maximum_and_raises_last_error(concurrency):
    server = Server(*map(OSError, "abcde"))
    retry = ap.Retry(5, backoff=1, max_backoff=5, jitter=False)
    with pytest.raises(OSError, match="e") as caught:
        await ap.range(1).map(server, retry=retry, concurrency=concurrency).collect()
    assert server.times == approx([0, 1, 3, 7, 12])
    assert caught.value.__notes__[0] == "gave up after 5 attempts"


async def test_jitter_never_shortens_retry_after():
    retry = ap.Retry(backoff=2)
    delays = {await retry.get_retry_delay(OSError(), 1) for _ in range(50)}
    retry_after_delays = {
        await retry.get_retry_delay(create_error(retry_after=9), 1) for _ in range(50)
    }
    assert len(delays) == len(retry_after_delays) == 50
    assert (
        1 <= min(delays) < max(delays) <= 2
        and 9 <= min(retry_after_delays) < max(retry_after_delays) <= 10
    )


@virtual_time
@pytest.mark.parametrize(
    "on",
    [
        OSError,
        (OSError, EOFError),
        OSError | EOFError,
        lambda e: e.args,
        make_async(lambda e: e.args),
    ],
)
async def test_retry_applies_only_to_selected_errors(on):
    server = Server(ConnectionError("once"), KeyError())
    assert await collect_outcomes(ap.range(2).map(server, retry=ap.Retry(9, on=on))) == [
        Raised("KeyError", ""),
        1,
    ]
    assert server.seen == [0, 0, 1]


@virtual_time
async def test_retry_honors_retry_after_up_to_maximum():
    server = Server(create_error(headers={"retry-after": "90"}), create_error(retry_after=4000))
    with pytest.raises(ConnectionError, match="above max_retry_after"):
        await ap.range(1).map(server, retry=ap.Retry(9, jitter=False)).collect()
    assert server.times == approx([0, 90])


def test_get_retry_after_reads_common_attributes_and_formats():
    future_date = datetime.datetime.now(datetime.UTC) + datetime.timedelta(seconds=100)
    http_date = create_error(
        headers={"Retry-After": email.utils.format_datetime(future_date, usegmt=True)}
    )
    assert 90 < get_retry_after(http_date) <= 100
    wrapped = RuntimeError()
    wrapped.__cause__ = create_error(response=types.SimpleNamespace(headers={"RETRY-AFTER": b"3"}))
    assert get_retry_after(wrapped) == 3
    assert get_retry_after(create_error(retry_after=datetime.timedelta(minutes=1))) == 60
    assert get_retry_after(create_error(retry_after=-5)) == 0
    for headers in (None, {}, {"Retry-After": "soon"}, {"Retry-After": "nan"}):
        assert get_retry_after(create_error(headers=headers)) is None


@any_concurrency
@pytest.mark.parametrize("wrap", [lambda fn: fn, make_async], ids=["sync", "async"])
async def test_each_attempt_receives_original_argument(concurrency, wrap):
    def pop(row):
        raise OSError(row.pop("x"))

    dataset = ap.from_iterable([{"x": 1}])
    with pytest.raises(OSError) as caught:
        await dataset.map(
            wrap(pop), retry=ap.Retry(3, backoff=0), concurrency=concurrency
        ).collect()
    assert get_failed_input(caught.value) == {"x": 1}


def test_sync_iteration_retries_on_calling_thread():
    threads = []

    def call(x):
        threads.append(threading.current_thread())
        return 1 // (len(threads) - 1)

    assert list(ap.range(1).map(call, retry=ap.Retry(backoff=0), rate=100)) == [1]
    assert threads == [threading.current_thread()] * 2


@virtual_time
@any_concurrency
async def test_failed_task_group_is_retried(concurrency):
    server = Server(OSError(), OSError())

    async def call(x):
        async with asyncio.TaskGroup() as group:
            task = group.create_task(server(x))
        return task.result()

    assert await ap.range(1).map(call, retry=3, concurrency=concurrency).collect() == [0]


@virtual_time
async def test_close_does_not_retry_cancellation_converted_to_error():
    calls = []

    async def call(x):
        calls.append(x)
        try:
            await asyncio.sleep(x)
        except asyncio.CancelledError:
            raise OSError from None

    async with ap.range(2).map(call, concurrency=2, retry=9).iterator() as iterator:
        await anext(iterator)
    assert calls == [0, 1]


@virtual_time
@any_concurrency
async def test_timeout_applies_per_attempt_and_excludes_delays(concurrency):
    calls = collections.Counter()

    async def call(x):
        calls[x] += 1
        await asyncio.sleep(3 if x == 1 or calls[x] == 1 else 1.5)
        return x

    options = {"timeout": 2, "retry": 2, "rate": ap.RateLimit(1, 10), "concurrency": concurrency}
    late_error = Raised("TimeoutError", "the call took longer than timeout=2 seconds")
    assert await collect_outcomes(ap.range(3).map(call, **options)) == [0, late_error, 2]


@any_concurrency
def test_blocking_function_times_out_and_is_retried(concurrency):
    release_event = threading.Event()
    calls = itertools.count()
    options = {"timeout": 0.3, "retry": ap.Retry(backoff=0), "concurrency": concurrency}
    assert list(ap.range(1).map(lambda _: next(calls) or release_event.wait(30), **options)) == [1]
    release_event.set()


@virtual_time
@any_concurrency
async def test_rate_limit_counts_every_attempt_in_every_window(concurrency):
    server = Server(*[OSError()] * 3)
    options = {"rate": ap.RateLimit(5, per=2), "retry": ap.Retry(9, backoff=0.1)}
    assert len(await ap.range(17).map(server, concurrency=concurrency, **options).collect()) == 17
    assert (len(server.times), get_peak_load(server.times, 2)) == (20, 5)
    assert server.times[-1] < 7


@virtual_time
async def test_rate_limit_window_slides():
    async def generate_arrivals():
        yield 0
        await asyncio.sleep(0.9)
        for x in range(5):
            yield x

    server = Server()
    await (
        ap.from_iterable(generate_arrivals)
        .map(server, concurrency=9, rate=ap.RateLimit(3))
        .collect()
    )
    assert server.times == approx([0, 0.9, 0.9, 1, 1.9, 1.9], abs=1e-4)


@virtual_time
async def test_stages_share_rate_limit():
    server = Server()
    limit = ap.RateLimit(4)
    await ap.range(10).map(server, concurrency=8, rate=limit).map(server, rate=limit).collect()
    assert (get_peak_load(server.times, 1), server.times[-1]) == (4, approx(4, abs=1e-4))


@virtual_time
async def test_cost_and_count_limits_combine_in_fifo_order():
    server = Server()
    costs = [6, 10, 1, 1, 1, 1, 1, 9, 0, 2]
    rate = [ap.RateLimit(3), ap.RateLimit(10, per=2, cost=make_async())]
    await ap.from_iterable(costs).map(server, concurrency=10, rate=rate).collect()
    assert (get_peak_load(server.times, 1), get_peak_load(server.times, 2, server.seen)) == (3, 10)
    assert server.seen[:7] == costs[:7]


@virtual_time
async def test_waiting_for_one_limit_does_not_block_another():
    slow = Server()
    fast = Server()
    shared = ap.RateLimit(10)
    await asyncio.gather(
        ap.range(5).map(slow, concurrency=5, rate=[shared, ap.RateLimit(1, per=60)]).collect(),
        ap.range(29).map(fast, concurrency=5, rate=shared).collect(),
    )
    assert (slow.times[-1], fast.times[-1]) == approx((240, 2), abs=1e-3)


@virtual_time
async def test_cancelled_wait_is_not_charged_and_does_not_block():
    server = Server()
    async with ap.range(2).map(server, rate=0.1).iterator() as iterator:
        await anext(iterator)
        for _ in range(3):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(anext(iterator), 1)
        assert await anext(iterator) == 1
    assert server.times == approx([0, 10])


@virtual_time
async def test_cost_above_limit_fails_its_element():
    dataset = ap.from_iterable([11, -1, "a", 10]).map(str, rate=ap.RateLimit(10, cost=lambda x: x))
    *errors, last = await collect_outcomes(dataset)
    assert ([e.name for e in errors], last) == (["ValueError", "ValueError", "TypeError"], "10")


def test_threads_and_event_loops_share_rate_limit():
    times = []
    start_time = time.monotonic()
    rate = ap.RateLimit(5, per=0.05)
    dataset = ap.range(10).map(make_async(lambda _: times.append(time.monotonic())), rate=rate)
    runs = [lambda: list(dataset), lambda: asyncio.run(dataset.collect())]
    threads = [threading.Thread(target=runs[index % 2]) for index in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(times) == 30
    assert all(at - start_time >= index // 5 * 0.05 for index, at in enumerate(sorted(times)))


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: ap.Retry(0), ValueError, "Retry: attempts must be at least 1, got 0"),
        (lambda: ap.Retry(on=KeyboardInterrupt), TypeError, "Retry: on must be"),
        (lambda: ap.Retry(on=()), TypeError, "Retry: on must be"),
        (lambda: ap.Retry(backoff=-1), ValueError, "Retry: backoff must be"),
        (lambda: ap.RateLimit(0.5), ValueError, "RateLimit: limit must be at least 1, got 0.5"),
        (lambda: ap.RateLimit("1"), TypeError, "RateLimit: limit must be a number"),
        (lambda: ap.RateLimit(1, per=0), ValueError, "RateLimit: per must be above 0"),
        (lambda: ap.RateLimit(1, cost=2), TypeError, "RateLimit: cost must be a function"),
    ],
)
def test_invalid_argument_is_rejected(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_options_have_short_labels():
    dataset = ap.range(1).map(str, retry=ap.Retry(5, on=OSError), rate=ap.RateLimit(600, per=60))
    assert repr(dataset).endswith(
        "map(str, retry=Retry(5, on=OSError), rate=RateLimit(600, per=60))"
    )


async def test_timeout_excludes_time_in_executor_queue():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(time.sleep, 0.7)
        dataset = ap.range(3).map(abs, concurrency=3, executor=pool, timeout=0.5)
        assert await collect_outcomes(dataset) == [0, 1, 2]


async def test_rate_limit_spaces_calls_queued_for_thread():
    rate = ap.RateLimit(2, per=0.1)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(time.sleep, 0.3)
        dataset = ap.range(6).map(
            lambda _: time.monotonic(), concurrency=6, executor=pool, rate=rate
        )
        starts = sorted(await dataset.collect())
    assert min(later - first for first, later in zip(starts, starts[2:], strict=False)) > 0.05


async def test_unstarted_call_releases_its_reservation():
    rate = ap.RateLimit(1, per=0.01)
    release_event = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(release_event.wait)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(ap.range(2).map(abs, executor=pool, rate=rate).collect(), 0.02)
        release_event.set()
    assert await asyncio.wait_for(ap.range(2).throttle(rate).collect(), 5) == [0, 1]
