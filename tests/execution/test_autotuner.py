"""`concurrency="auto"` and `prefetch()` without a size, on a virtual clock."""

import asyncio
import os
import random

import pytest

import aiopipe as ap
from aiopipe.execution.backends.process import count_usable_cores
from aiopipe.testing import outcomes

pytestmark = pytest.mark.looptime(noop_cycles=0)
LATENCY = 0.05


def get_loop_time():
    return asyncio.get_running_loop().time()


class Server:
    """Above `capacity` concurrent calls, it rejects calls or divides its throughput among them."""

    def __init__(self, capacity, *, rejects_overload=False, failing=0.0):
        self.capacity = capacity
        self.rejects_overload = rejects_overload
        self.failing = failing
        self.random = random.Random(0)
        self.running = self.peak_count = self.rejected_count = 0

    async def __call__(self, x):
        if self.rejects_overload and self.running >= self.capacity:
            self.rejected_count += 1
            await asyncio.sleep(LATENCY / 10)
            raise ConnectionRefusedError
        self.running += 1
        self.peak_count = max(self.peak_count, self.running)
        await asyncio.sleep(
            LATENCY * self.random.uniform(0.5, 1.5) * max(1, self.running / self.capacity)
        )
        self.running -= 1
        if self.random.random() < self.failing:
            raise ValueError(x)
        return x

    def get_utilization(self, elements, seconds):
        """Return the throughput as a fraction of the server's maximum."""
        return len(elements) / (seconds * self.capacity / LATENCY * (1 - self.failing))


async def consume(iterator, seconds, burst=1, idle_seconds=0):
    elements = []
    end = get_loop_time() + seconds
    while get_loop_time() < end:
        elements += await outcomes(iterator, burst)
        if idle_seconds:
            await asyncio.sleep(idle_seconds)
    return elements


def get_setting(iterator):
    (value,) = next(stage.settings for stage in iterator.stats() if stage.settings).values()
    return value


def create_tuned_iterator(server, **options):
    return ap.count().map(server, concurrency="auto", **options)


RETRY = ap.Retry(20, backoff=0.1, jitter=False)


@pytest.mark.parametrize("capacity", [2, 13, 50])
@pytest.mark.parametrize("rejects_overload", [False, True])
@pytest.mark.slow
async def test_autotuner_converges_to_server_capacity(capacity, rejects_overload):
    server = Server(capacity, rejects_overload=rejects_overload)
    async with create_tuned_iterator(server, retry=RETRY).iterator(stats=True) as iterator:
        early = await consume(iterator, 5)
        later = await consume(iterator, 5)
        assert capacity * 0.7 <= get_setting(iterator) <= capacity * 2
    assert server.get_utilization(later, 5) > 0.9
    assert early + later == list(range(len(early + later)))
    assert server.rejected_count < 0.1 * len(early + later)


@pytest.mark.parametrize("rejects_overload", [False, True], ids=["latency", "errors"])
@pytest.mark.slow
async def test_autotuner_backs_off_on_overload_and_recovers(rejects_overload):
    server = Server(30, rejects_overload=rejects_overload)
    async with create_tuned_iterator(server, retry=RETRY).iterator(stats=True) as iterator:
        await consume(iterator, 4)
        assert get_setting(iterator) > 20
        server.capacity = 4
        await consume(iterator, 10)
        assert get_setting(iterator) <= 8
        server.capacity = 30
        await consume(iterator, 15)
        assert server.get_utilization(await consume(iterator, 3), 3) > 0.85


async def test_autotuner_drops_to_one_call_in_outage_and_recovers():
    server = Server(20, rejects_overload=True)
    async with create_tuned_iterator(server).iterator(stats=True) as iterator:
        await consume(iterator, 2)
        server.capacity = 0
        await consume(iterator, 3)
        assert get_setting(iterator) <= 2
        server.capacity = 20
        await consume(iterator, 6)
        assert get_setting(iterator) >= 14


async def test_autotuner_ignores_failures_independent_of_concurrency():
    server = Server(30, failing=0.3)
    async with create_tuned_iterator(server).ignore_errors().iterator() as iterator:
        await consume(iterator, 5)
        assert server.get_utilization(await consume(iterator, 3), 3) > 0.9


async def test_slow_consumer_does_not_raise_concurrency():
    async with create_tuned_iterator(Server(999)).iterator(stats=True) as iterator:
        await consume(iterator, 30, idle_seconds=LATENCY / 2)
        assert get_setting(iterator) <= 8
        assert len(await consume(iterator, 5, idle_seconds=LATENCY / 2)) > 0.9 * 200


async def test_autotuner_raises_concurrency_for_bursts():
    async with create_tuned_iterator(Server(999)).iterator() as iterator:
        await consume(iterator, 5, burst=100, idle_seconds=0.25)
        assert len(await consume(iterator, 5, burst=100, idle_seconds=0.25)) > 0.9 * 2000


@pytest.mark.parametrize("bound", [{"max_ahead": 5}, {"max_bytes": 5000}], ids=str)
async def test_autotuner_respects_map_limits(bound):
    server = Server(999)
    dataset = ap.count().map(lambda _: bytes(1000)).map(server, concurrency="auto", **bound)
    async with dataset.iterator(stats=True) as iterator:
        await consume(iterator, 10)
        assert server.peak_count == 5 and get_setting(iterator) <= 16


@pytest.mark.looptime(False)
def test_autotuner_supports_threads_and_processes():
    assert list(ap.range(5000).map(abs, concurrency="auto")) == list(range(5000))
    dataset = ap.range(9).map(
        lambda _: os.getpid(), concurrency="auto", executor="process", max_ahead=2
    )
    with dataset.iterator(stats=True) as iterator:
        assert os.getpid() not in list(iterator)
    assert get_setting(iterator) == min(2, count_usable_cores())


async def test_auto_interleave_reads_entire_cycle():
    server = Server(999)
    dataset = ap.range(9).interleave(lambda _: ap.range(3).map(server), 4, concurrency="auto")
    assert await dataset.collect() == await ap.range(9).interleave(lambda _: range(3), 4).collect()
    assert server.peak_count == 4


def test_concurrency_rejects_strings_other_than_auto():
    with pytest.raises(ValueError, match="map: concurrency must be a number or 'auto', got 'max'"):
        ap.range(3).map(str, concurrency="max")


async def every_millisecond(x):
    await asyncio.sleep(0.001)
    return x


STEADY = ap.count().map(every_millisecond)


async def test_prefetch_grows_to_hold_a_burst():
    async with STEADY.prefetch().iterator(stats=True) as iterator:
        early = await consume(iterator, 2, burst=100, idle_seconds=0.1)
        later = await consume(iterator, 2, burst=100, idle_seconds=0.1)
        assert get_setting(iterator) == 128
    assert len(later) > 0.9 * 2000 and early + later == list(range(len(early + later)))


@pytest.mark.parametrize(
    ("dataset", "burst", "idle_seconds"),
    [(STEADY.prefetch(), 1, 0), (STEADY.prefetch(), 1, 0.002), (STEADY.prefetch(8), 100, 0.1)],
    ids=["a fast consumer", "a slow consumer", "a given size"],
)
async def test_prefetch_does_not_grow_at_steady_rate(dataset, burst, idle_seconds):
    async with dataset.iterator(stats=True) as iterator:
        await consume(iterator, 1, burst, idle_seconds)
        assert get_setting(iterator) == 8


async def test_prefetch_growth_respects_max_bytes():
    dataset = STEADY.map(lambda _: bytes(1000)).prefetch(max_bytes=20_000)
    async with dataset.iterator(stats=True) as iterator:
        await consume(iterator, 2, burst=100, idle_seconds=0.1)
        assert (iterator.stats()[0].buffered_bytes, get_setting(iterator)) == (20_000, 32)
