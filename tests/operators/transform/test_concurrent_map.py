import asyncio
import contextvars
import gc
import random
import threading
import time
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import aiopipe as ap
from aiopipe.elements.failure import get_failed_input
from aiopipe.execution.backends.thread import IS_FREE_THREADED
from aiopipe.testing import Raised, outcomes
from tests.support.helpers import collect_outcomes, make_async, make_failing, run_pending_tasks

REQUEST = contextvars.ContextVar("request")


class CallRecorder:
    """An async identity function that records calls, and blocks on some until `release_event`."""

    def __init__(self, *blocked, seconds=0):
        self.blocked = blocked
        self.seconds = seconds
        self.release_event = asyncio.Event()
        self.produced = []
        self.running = 0
        self.most = 0

    async def __call__(self, x):
        self.produced.append(x)
        self.running += 1
        self.most = max(self.most, self.running)
        try:
            await (self.release_event.wait() if x in self.blocked else asyncio.sleep(self.seconds))
        finally:
            self.running -= 1
        return x


async def test_unordered_map_checkpoints_blocked_call():
    async with (
        ap.range(6).map(CallRecorder(0), concurrency=3, ordered=False).iterator() as iterator
    ):
        before = await outcomes(iterator, 3)
        await run_pending_tasks(50)
        blob = iterator.checkpoint()
    again = CallRecorder()
    after = await collect_outcomes(ap.range(6).map(again, concurrency=3, ordered=False), blob)
    assert (before, after, again.produced) == ([1, 2, 3], [4, 5, 0], [0])


async def test_calls_continue_behind_blocked_call_up_to_max_ahead():
    calls = CallRecorder(0)
    async with ap.range(100).map(calls, concurrency=4, max_ahead=16).iterator() as iterator:
        first = asyncio.ensure_future(anext(iterator))
        await run_pending_tasks(200)
        assert (calls.produced, calls.most, first.done()) == (list(range(16)), 4, False)
        calls.release_event.set()
        assert [await first, *await outcomes(iterator)] == list(range(100))


@pytest.mark.looptime
async def test_buffer_does_not_grow_for_idle_consumer():
    calls = CallRecorder(seconds=1)
    async with ap.count().map(calls, concurrency=4).iterator() as iterator:
        await anext(iterator)
        await asyncio.sleep(99)
    assert 4 < len(calls.produced) <= 12


@pytest.mark.parametrize("options", [{"concurrency": 2}, {}, {"retry": 2}], ids=str)
async def test_checkpoint_restores_at_different_concurrency(options):
    async with ap.range(200).map(CallRecorder(10, 30), concurrency=50).iterator() as iterator:
        before = await outcomes(iterator, 10)
        await run_pending_tasks(50)
        blob = iterator.checkpoint()
    again = CallRecorder()
    dataset = ap.range(200).map(again, **options)
    async with dataset.iterator(blob) as iterator:
        before += await outcomes(iterator, 5)
        blob = iterator.checkpoint()
    assert before + await collect_outcomes(dataset, blob) == list(range(200))
    assert {x for x in again.produced if x < 100} == {10, 30}


async def test_failed_call_is_saved_as_original_input():
    async def raise_error(row):
        await asyncio.sleep(0)
        return 1 // (1 - row.pop("x"))

    rows = ap.range(3).map(lambda x: {"x": x})
    async with rows.map(raise_error, concurrency=3).iterator() as iterator:
        await anext(iterator)
        await run_pending_tasks()
        blob = iterator.checkpoint()
        with pytest.raises(ZeroDivisionError) as caught:
            await anext(iterator)
    assert get_failed_input(caught.value) == {"x": 1}
    assert "at element 1 of range(3)" in caught.value.__notes__[0]
    assert await collect_outcomes(rows.map(lambda row: row), blob) == [{"x": 1}, -1]


@pytest.mark.parametrize("exit_mode", ["two errors", "break", "cancel"])
async def test_source_is_closed_once_on_every_exit_path(exit_mode):
    closed = []
    tasks = asyncio.all_tasks()
    failing = (1, 2) if exit_mode == "two errors" else ()

    async def numbers():
        try:
            for x in range(10_000):
                yield x
        finally:
            closed.append(1)

    async def consume():
        calls = make_async(make_failing(*failing)) if failing else CallRecorder(1)
        async for _ in ap.from_iterable(numbers).map(calls, concurrency=4):
            if exit_mode == "break":
                break

    task = asyncio.create_task(consume())
    await run_pending_tasks(50)
    task.cancel()
    (outcome,) = await asyncio.gather(task, return_exceptions=True)
    expected = {"two errors": ValueError, "break": type(None), "cancel": asyncio.CancelledError}
    assert type(outcome) is expected[exit_mode]
    del task, outcome
    await run_pending_tasks(50)
    gc.collect()
    await run_pending_tasks(50)
    assert (closed, asyncio.all_tasks()) == ([1], tasks)


@pytest.mark.parametrize(
    "options", [{"concurrency": 2}, {"concurrency": 2, "retry": 1}, {"retry": 1}], ids=str
)
@pytest.mark.parametrize(
    "fn", [make_failing(0), make_async(make_failing(0))], ids=["sync", "async"]
)
async def test_map_error_does_not_keep_dropped_iterator_alive(fn, options):
    iterator = ap.count().map(fn, **options).iterator()
    gc.disable()
    try:
        assert await outcomes(iterator, 1) == [Raised("ValueError", "bad 0")]
        reference = weakref.ref(iterator)
        iterator = None
        await asyncio.sleep(0.01)
        assert reference() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    "kind", ["results", "threads", "threads with retry", "slow threads", "inputs", "sudden"]
)
async def test_large_elements_respect_max_bytes_with_slow_consumer(kind):
    def make(x):
        return np.empty(0 if kind == "sudden" and x < 50 else 50_000_000, np.uint8)

    def make_slowly(x):
        time.sleep(0.1 * (x % 6 == 5))  # Its thread frees nothing meanwhile, if free-threaded.
        return make(x)

    dataset = {
        "slow threads": ap.range(20).map(make_slowly, concurrency=2),
        "results": ap.range(20).map(make_async(make), concurrency=5),
        "threads": ap.range(20).map(make, concurrency=2),
        "threads with retry": ap.range(20).map(make, concurrency=2, retry=2),
        "inputs": ap.range(20)
        .map(lambda _: bytes(50_000_000))
        .map(make_async(len), concurrency=16),
        "sudden": ap.range(70).map(make_async(make), concurrency=4),
    }[kind]
    tracemalloc.start()
    try:
        async for element in dataset:
            del element
            await asyncio.sleep(0.002)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    # The consumer holds one result. So does a free-threaded worker that is descheduled in a call.
    extra_count = 2 if IS_FREE_THREADED and "threads" in kind else 1
    assert 100_000_000 < peak < (256 << 20) + extra_count * 50_000_000


async def test_slightly_smaller_results_release_all_their_bytes():
    rows = [{"id": n, "name": "x" * (n % 50), "note": "é" * (n % 2)} for n in range(500)]
    dataset = ap.from_iterable(rows).map(make_async(), concurrency=8)
    async with dataset.iterator() as iterator:
        assert [row async for row in iterator] == rows
        assert iterator.root.buffer.get_free_bytes() == 256 << 20


@pytest.mark.looptime
async def test_large_elements_within_max_bytes_run_concurrently():
    calls = CallRecorder(seconds=1)
    start_time = asyncio.get_running_loop().time()
    await ap.range(12).map(lambda _: bytes(100)).map(calls, concurrency=4, max_bytes=450).collect()
    assert asyncio.get_running_loop().time() - start_time == pytest.approx(3)


@pytest.mark.parametrize("wrap", [lambda fn: fn, make_async], ids=["threads", "loop"])
async def test_take_limits_calls_of_all_upstream_maps(wrap):
    first = []
    second = []
    dataset = ap.count().map(wrap(lambda x: first.append(x) or x), concurrency=8)
    async with dataset.map(wrap(second.append), concurrency=8).take(3).iterator() as iterator:
        while await outcomes(iterator, 1):
            await asyncio.sleep(0.005)
    assert sorted(first) == sorted(second) == [0, 1, 2]


async def test_take_compensates_for_failed_calls():
    dataset = ap.count().map(make_async(make_failing(1)), concurrency=8).take(3)
    assert await collect_outcomes(dataset) == [0, Raised("ValueError", "bad 1"), 2, 3]


@pytest.mark.parametrize("options", [{"executor": "thread"}, {"timeout": 9}], ids=str)
def test_map_without_concurrency_does_not_read_ahead(options):
    produced = []
    with ap.count().map(produced.append, **options).iterator() as iterator:
        next(iterator), next(iterator)
        time.sleep(0.02)
    assert produced == [0, 1]


async def test_function_runs_on_threads_until_it_returns_awaitable():
    threads = []

    def call(x):
        threads.append(threading.current_thread())
        return make_async()(x)

    assert await ap.range(20).map(call, concurrency=2).collect() == list(range(20))
    assert threads[0] is not threading.current_thread()
    assert threads.count(threading.current_thread()) >= 18  # Each worker may start on a thread.
    threads.clear()
    assert await ap.range(9).map(call, concurrency=2, executor="thread").collect() == [*range(9)]
    assert threading.current_thread() not in threads


def test_blocked_thread_does_not_block_other_threads():
    barrier = threading.Barrier(40)
    release_event = threading.Event()
    assert len(list(ap.range(40).map(lambda _: barrier.wait(10), concurrency=40))) == 40

    dataset = ap.range(3000).map(
        lambda x: release_event.wait(10) if x == 2000 else x, concurrency=2, ordered=False
    )
    with dataset.iterator() as iterator:
        assert {next(iterator) for _ in range(2999)} == set(range(3000)) - {2000}
        release_event.set()
        assert list(iterator) == [True]


@pytest.mark.parametrize("ordered", [True, False])
def test_checkpoints_are_exact_while_threads_race(ordered):
    dataset = ap.range(6000).map(lambda x: [x]).map(list.pop, concurrency=3, ordered=ordered)
    seen = []
    blob = None
    while len(seen) < 6000:
        with dataset.iterator(blob) as iterator:
            seen += [next(iterator) for _ in range(500)]
            blob = iterator.checkpoint()
    assert (seen if ordered else sorted(seen), list(dataset.iterator(blob))) == (
        list(range(6000)),
        [],
    )


@pytest.mark.parametrize("where", ["loop", "thread", "pool", "attempts"])
def test_context_variables_reach_calls(where):
    def read(_):
        return REQUEST.get()

    def main():
        REQUEST.set("ours")
        with ThreadPoolExecutor(2) as pool:
            options = {"pool": {"executor": pool}, "attempts": {"timeout": 9}}.get(where, {})
            dataset = ap.range(3).map(
                make_async(read) if where == "loop" else read, concurrency=2, **options
            )
            return list(dataset), asyncio.run(dataset.collect())

    assert contextvars.copy_context().run(main) == (["ours"] * 3,) * 2


@pytest.mark.parametrize("error", [StopIteration, StopAsyncIteration, asyncio.CancelledError])
@pytest.mark.parametrize("wrap", [lambda fn: fn, make_async], ids=["sync", "async"])
@pytest.mark.parametrize("options", [{"concurrency": 2}, {"retry": 1}, {"timeout": 9}], ids=str)
async def test_leaked_stop_signal_fails_its_element(error, wrap, options):
    first, failed, last = await collect_outcomes(
        ap.range(3).map(wrap(make_failing(1, error=error)), **options)
    )
    assert (first, failed.name, last) == (0, "RuntimeError", 2)


async def test_result_returned_after_cancellation_is_not_saved():
    async def suppress_cancellation(x):
        try:
            await asyncio.sleep(x * 99)
        except asyncio.CancelledError:
            return "cancelled"
        return x

    async with ap.range(3).map(suppress_cancellation, concurrency=3).iterator() as iterator:
        await anext(iterator)
    assert await collect_outcomes(ap.range(3).map(str), iterator.checkpoint()) == ["1", "2"]


async def test_shut_down_executor_is_fatal():
    with ThreadPoolExecutor(1) as pool:
        dataset = ap.range(3).map(str, concurrency=2, executor=pool)
        assert await dataset.collect() == await dataset.collect() == ["0", "1", "2"]
    async with dataset.iterator() as iterator:
        assert [outcome.name for outcome in await outcomes(iterator, 5)] == ["RuntimeError"] * 5
        assert await collect_outcomes(ap.range(3).map(str), iterator.checkpoint()) == [
            "0",
            "1",
            "2",
        ]


@pytest.mark.looptime
async def test_concurrency_can_change_while_running():
    calls = CallRecorder(seconds=1)
    async with ap.count().map(calls, concurrency=2).iterator() as iterator:
        for concurrency in (2, 6, 1):
            iterator.root.pool.set_concurrency(concurrency)
            await outcomes(iterator, 20)
            calls.most = 0
            await outcomes(iterator, 20)
            assert calls.most == concurrency


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.slow
async def test_no_deadlock_or_loss_while_concurrency_and_sizes_change(seed):
    rng = random.Random(seed)
    delay, count = rng.choice([(0, 1500), (0, 1500), (0.0002, 150)])

    def call(x):
        if delay:
            time.sleep(delay)
        return x, bytes(rng.randrange(3000) if seed % 2 else 0)

    ordered = seed % 3 > 0
    max_bytes = rng.choice([2000, 20_000, 1 << 28])
    dataset = ap.range(count).map(call, concurrency=8, ordered=ordered, max_bytes=max_bytes)
    seen = []
    blob = None
    while len(seen) < count:
        async with asyncio.timeout(20), dataset.iterator(blob) as iterator:
            async for x, _ in iterator:
                seen.append(x)
                if rng.random() < 0.03:
                    iterator.root.pool.set_concurrency(rng.choice([1, 2, 16]))
                if rng.random() < 0.004:
                    break
            blob = iterator.checkpoint()
    assert (seen if ordered else sorted(seen)) == list(range(count))


async def test_calls_that_never_suspend_yield_to_event_loop():
    async def work(x):
        time.sleep(0.002)
        produced.append(x)

    produced = []
    async with ap.count().map(work, concurrency=1, max_ahead=99).iterator() as iterator:
        await anext(iterator)
        assert len(produced) <= 4


def test_starmap_unpacks_tuples_and_dicts():
    async def power(base, exp):
        return base**exp

    dataset = ap.from_iterable([(2, 3), [3, 2], {"exp": 2, "base": 5}])
    assert list(dataset.starmap(pow)) == list(dataset.starmap(power, concurrency=2)) == [8, 9, 25]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"concurrency": 0}, ValueError, "map: concurrency must be at least 1, got 0"),
        ({"ordered": 0}, TypeError, "map: ordered must be True or False"),
        ({"executor": "gpu"}, ValueError, "map: executor must be 'thread', 'process' or"),
        ({"executor": ThreadPoolExecutor}, TypeError, "map: executor must be"),
        ({"retry": 0}, ValueError, "map: retry must be at least 1"),
        ({"retry": True}, TypeError, "map: retry must be a number of attempts or a Retry"),
        ({"timeout": 0}, ValueError, "map: timeout must be above 0"),
        ({"rate": []}, TypeError, "map: rate must be a RateLimit"),
        ({"rate": -1}, ValueError, "map: rate must be a finite number above 0"),
        ({"concurrency": 4, "max_ahead": 3}, ValueError, r"at least concurrency \(4\), got 3"),
    ],
)
def test_invalid_option_raises_at_construction(options, error, message):
    with pytest.raises(error, match=message):
        ap.range(3).map(str, **options)


@pytest.mark.parametrize("entry", [1, (1, 2, None), (True, 2), (False, 2, 3)])
@pytest.mark.parametrize("concurrency", [None, 2])
def test_corrupt_saved_buffer_is_rejected(entry, concurrency):
    dataset = ap.range(3).map(str, concurrency=concurrency)
    iterator = dataset.iterator()
    iterator.root.get_state = lambda: {"buffer": [entry]}
    with pytest.raises(ap.CheckpointError, match="Iterator::Map"):
        dataset.iterator(iterator.checkpoint())


async def test_missing_event_loop_error_suggests_async_def():
    dataset = ap.range(1).map(lambda x: asyncio.get_running_loop().create_future(), concurrency=2)
    with pytest.raises(RuntimeError, match="must be `async def`"):
        await dataset.collect()
