import asyncio
import contextlib

import numpy as np
import pytest

import aiopipe as ap
from aiopipe.operators.combine.merge import MergeStage
from aiopipe.testing import outcomes
from tests.contract.cases_streams import make_queue
from tests.support.helpers import (
    collect_outcomes,
    make_failing,
    run_pending_tasks,
)

virtual_time = pytest.mark.looptime


def get_loop_time():
    return round(asyncio.get_running_loop().time(), 3)


def create_timed_source(*times):
    async def arrive():
        for arrival_time in times:
            await asyncio.sleep(arrival_time - get_loop_time())
            yield arrival_time

    return ap.from_iterable(arrive, resume="replay")


async def collect_with_times(ds):
    return [(get_loop_time(), element) async for element in ds]


@virtual_time
async def test_merge_yields_each_element_on_arrival():
    ds = ap.merge(create_timed_source(1, 4, 50), ap.range(0), create_timed_source(2, 3))
    assert await collect_with_times(ds) == [(time, time) for time in (1, 2, 3, 4, 50)]


async def test_merge_of_nothing_ends_and_has_a_length():
    assert await ap.merge().collect() == await ap.merge(ap.range(0), ap.range(0)).collect() == []
    assert (len(ap.merge()), len(ap.merge(ap.range(2), ap.range(3)))) == (0, 5)
    assert ap.merge(ap.range(2).filter(bool), ap.count()).cardinality() is ap.INFINITE


async def test_merge_starves_no_input_and_reads_only_on_demand():
    calls = []
    inputs = [ap.count(n, 0).map(lambda x: calls.append(x) or x) for n in range(3)]
    async with ap.merge(*inputs).iterator() as iterator:
        results = await outcomes(iterator, 31)
        await run_pending_tasks()
    assert min(map(results.count, range(3))) == 10
    assert len(calls) == 33


async def test_merge_respects_byte_limit():
    created = []
    large = ap.count().map(lambda x: created.append(0) or np.broadcast_to(np.uint8(0), 50_000_000))
    waiting = (
        await ap.merge(large, large).map(lambda _: created.pop() or len(created)).take(20).collect()
    )
    assert max(waiting) * 50_000_000 < 256 << 20


@virtual_time
@pytest.mark.parametrize("exit_reason", ["failure", "break", "cancel"])
async def test_merge_closes_every_source_once(exit_reason):
    closed = []

    async def source():
        try:
            await asyncio.sleep(1)
            yield make_failing("failure")(exit_reason)
            await asyncio.sleep(100)
        finally:
            closed.append(get_loop_time())

    ds = ap.merge(*[ap.from_iterable(source)] * 3)
    with contextlib.suppress(ValueError, TimeoutError):
        async with asyncio.timeout(5), ds.iterator() as iterator:
            async for _ in iterator:
                if exit_reason == "break":
                    break
    assert closed == [5 if exit_reason == "cancel" else 1] * 3


async def test_merge_leaves_unyielded_items_in_queues():
    queues = [make_queue(range(start, start + 5)) for start in (0, 10, 20)]
    async with ap.merge(*map(ap.from_queue, queues)).iterator() as iterator:
        assert await outcomes(iterator, 4) == [0, 10, 20, 1]
        await run_pending_tasks()
    assert [queue.qsize() for queue in queues] == [3, 4, 4]


@virtual_time
async def test_merge_is_not_blocked_by_idle_queue():
    idle = asyncio.Queue()
    full = make_queue(range(300))
    async with ap.merge(ap.from_queue(idle), ap.from_queue(full)).iterator() as iterator:
        assert await outcomes(iterator, 300) == list(range(300))
        asyncio.get_running_loop().call_later(5, idle.put_nowait, "late")
        assert (await anext(iterator), get_loop_time()) == ("late", 5)


async def test_call_before_a_merge_stays_in_one_task():
    async def collate(elements):
        task = asyncio.current_task()
        await asyncio.sleep(0)
        return task is asyncio.current_task()

    assert await ap.merge(ap.range(4).batch(2, collate=collate)).collect() == [True, True]


async def test_take_bounds_the_calls_before_a_merge():
    calls = []
    await ap.merge(*[ap.range(9).map(calls.append)] * 5).take(3).collect()
    assert len(calls) == 3


@pytest.mark.parametrize(
    "wrap", [lambda ds: ds, lambda ds: ds.prefetch(3), lambda ds: ds.map(abs)], ids=range(3)
)
def test_merge_preserves_input_order_across_threads(wrap):
    results = list(ap.merge(*[wrap(ap.range(start, 1500, 3)) for start in range(3)]))
    assert sorted(results, key=lambda x: x % 3) == sorted(range(1500), key=lambda x: x % 3)


@pytest.mark.parametrize(
    "read",
    [ap.merge, lambda ds: ap.range(1).interleave(lambda _: ds, 1, concurrency=1)],
    ids=["merge", "interleave"],
)
@pytest.mark.parametrize("response", ["error", "element", "end"])
async def test_source_that_suppresses_cancellation_leaves_checkpoint_valid(read, response):
    sleep_calls = []

    async def source(delay_seconds):
        yield 0
        sleep_calls.append(delay_seconds)
        try:
            await asyncio.sleep(delay_seconds)
        except asyncio.CancelledError:
            if response == "error":
                raise OSError("in clean-up") from None
            if response == "element":
                yield "made up"
            return
        yield 1

    iterator = read(ap.from_iterable(lambda: source(100), resume="replay")).iterator()
    assert await anext(iterator) == 0
    while not sleep_calls:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(iterator), 0.01)
    with (
        pytest.raises(OSError, match="clean-up")
        if response == "error"
        else contextlib.nullcontext()
    ):
        await iterator.aclose()
    restored = read(ap.from_iterable(lambda: source(0), resume="replay"))
    assert await collect_outcomes(restored, iterator.checkpoint()) == [1]


@pytest.mark.parametrize(
    "create_input",
    [
        lambda: ap.range(500),
        lambda: ap.from_iterable(list(range(500))),
        lambda: ap.from_arrays(np.arange(500)),
    ],
)
async def test_merge_of_in_memory_sources_waits_for_no_worker(create_input, monkeypatch):
    wait_count = 0
    mark_blocked = MergeStage.mark_blocked

    def count_wait(stage):
        nonlocal wait_count
        wait_count += 1
        return mark_blocked(stage)

    monkeypatch.setattr(MergeStage, "mark_blocked", count_wait)
    assert len(await ap.merge(create_input(), create_input()).collect()) == 1000
    assert wait_count == 0


async def test_merge_reads_async_iterator_in_its_own_worker():
    async def yield_task_name():
        yield asyncio.current_task().get_name()

    (task_name,) = await ap.merge(ap.from_iterable(yield_task_name)).collect()
    assert task_name.endswith("::Merge")


async def test_merge_of_suspending_generators_reads_only_while_the_consumer_waits():
    produced = []

    async def generate(name):
        for x in range(20):
            await asyncio.sleep(0)
            produced.append((name, x))
            yield name, x

    consumed = []
    async for element in ap.merge(*(ap.from_iterable(generate(name)) for name in "abc")):
        consumed.append(element)
        for _ in range(10):
            await asyncio.sleep(0)
        assert len(produced) - len(consumed) <= 3  # At most one for each input.
    assert consumed == produced
    assert len(consumed) == 60
