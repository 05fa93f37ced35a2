"""Errors, cancellation, threads and cleanup that the contract suite does not cover."""

import asyncio
import contextvars
import queue
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import aiopipe as ap
from aiopipe.testing import Raised, check_cancellation, outcomes
from tests.support.helpers import collect_outcomes, make_async, make_failing, run_pending_tasks


@pytest.mark.parametrize("signal", [StopIteration, StopAsyncIteration])
@pytest.mark.parametrize("wrap", [lambda fn: fn, make_async])
@pytest.mark.parametrize(
    "apply",
    [
        lambda ds, fn: ds.map(fn),
        lambda ds, fn: ds.filter(fn),
        lambda ds, fn: ds.flat_map(fn),
        lambda ds, fn: ds.scan(0, fn),
        lambda ds, fn: ds.batch(1, collate=fn),
    ],
)
async def test_leaked_stop_iteration_becomes_runtime_error(signal, wrap, apply):
    def leak(*_):
        raise signal

    assert [error.name for error in await collect_outcomes(apply(ap.range(2), wrap(leak)))] == [
        "RuntimeError"
    ] * 2


async def test_externally_cancelled_call_fails_one_element():
    async def wait_for_cancelled(x):
        future = asyncio.get_running_loop().create_future()
        asyncio.get_running_loop().call_soon(
            future.cancel if x == 1 else lambda: future.set_result(x)
        )
        return await future

    first, error, last = await collect_outcomes(ap.range(3).map(wait_for_cancelled).prefetch(2))
    assert (first, error.name, last) == (0, "RuntimeError", 2)


@pytest.mark.looptime
async def test_sequential_call_runs_in_callers_task_and_is_cancelled_with_it():
    events = []

    async def call(row):
        events.append((row.pop("x"), asyncio.current_task()))
        try:
            async with asyncio.timeout(5):
                await asyncio.sleep(60)
        except TimeoutError:
            return "its own timeout"

    async with ap.from_iterable([{"x": 1}]).map(call).iterator() as iterator:
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(1):
                await anext(iterator)
        assert await anext(iterator) == "its own timeout"
    assert events == [(1, asyncio.current_task())] * 2


async def test_exception_object_can_be_an_element():
    errors = [ValueError("a"), ValueError("b")]
    assert await ap.from_iterable(errors).prefetch(2).window(2).collect() == [errors]


async def test_shared_error_object_does_not_accumulate_notes():
    shared = ValueError()

    def raise_error(x):
        raise shared

    await collect_outcomes(ap.range(50).map(raise_error))
    assert len(shared.__notes__) == 1


async def test_close_ends_wait_of_another_task():
    async def generate_then_stall():
        yield await asyncio.Event().wait()

    iterator = ap.from_iterable(generate_then_stall).prefetch(1).iterator()
    waiters = [asyncio.create_task(outcomes(iterator)) for _ in range(2)]
    await run_pending_tasks()
    await iterator.aclose()
    assert await asyncio.gather(*waiters) == [[], []]


async def test_prefetch_is_bounded_by_size_bytes_and_demand():
    async def count_produced(shape):
        calls = []
        ds = shape(ap.count().map(lambda x: calls.append(x) or np.zeros(1000, np.uint8)))
        async with ds.iterator() as iterator:
            await anext(iterator)
            await run_pending_tasks()
        return len(calls)

    assert await count_produced(lambda ds: ds.prefetch(5)) == 1 + 5
    assert await count_produced(lambda ds: ds.prefetch(50, max_bytes=3500)) == 1 + 3
    assert await count_produced(lambda ds: ds.prefetch(50, max_bytes=1)) == 1 + 1
    assert await count_produced(lambda ds: ds.prefetch(50).take(3)) == 3


@pytest.mark.looptime
async def test_prefetch_overlaps_with_consumer():
    async for _ in ap.range(10).map(lambda x: asyncio.sleep(1)).prefetch(2):
        await asyncio.sleep(1)
    assert asyncio.get_running_loop().time() == pytest.approx(11)


async def test_filter_that_rejects_everything_can_be_cancelled():
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(0.01):
            await ap.count().filter(lambda x: False).first()


async def test_externally_cancelled_worker_does_not_hang_consumer():
    async with ap.count().map(make_async()).prefetch(1).iterator() as iterator:
        await anext(iterator)
        for task in asyncio.all_tasks() - {asyncio.current_task()}:
            task.cancel()
        assert (await outcomes(iterator, 3))[-1].name == "RuntimeError"


def test_plain_for_polls_on_calling_thread_without_extra_threads():
    def thread_name(_):
        return threading.current_thread().name

    threads = threading.active_count()
    assert list(ap.range(2).map(lambda _: threading.active_count())) == [threads] * 2
    ds = ap.range(1).map(thread_name).prefetch(1).map(lambda name: (name, thread_name(name)))
    assert list(ds) == [("aiopipe loop", "MainThread")]


def test_plain_for_keeps_context_variables_and_prefetches_while_body_blocks():
    variable = contextvars.ContextVar("variable")
    third_produced = threading.Event()
    variable.set("set")

    async def make(x):
        if x == 2:
            third_produced.set()
        return variable.get()

    for value in ap.range(3).map(make).prefetch(2):
        assert (value, third_produced.wait(10)) == ("set", True)


def test_plain_for_yields_ready_element_while_worker_blocks():
    lines = queue.Queue()
    with ap.from_iterable(iter(lines.get, None)).prefetch(4).iterator() as iterator:
        for line in "abc":
            threading.Timer(0.01, lines.put, [line]).start()
            assert next(iterator) == line
        lines.put(None)


async def test_plain_for_works_inside_running_loop():
    assert list(ap.range(3).map(make_async()).prefetch(2)) == [0, 1, 2]


async def test_prefetch_thread_continues_while_loop_is_blocked():
    third_produced = threading.Event()
    async for _ in (
        ap.range(3).map(lambda x: x == 2 and third_produced.set()).prefetch(2, thread=True)
    ):
        assert third_produced.wait(10)


async def test_checkpoints_of_busy_thread_are_exact():
    def build():
        ds = ap.range(400).map(lambda x: time.sleep(0) or x).batch(3, collate=list)
        return ds.prefetch(4, thread=True).flat_map(list).prefetch(5, thread=True)

    async with build().iterator() as iterator:
        blobs = [iterator.checkpoint() async for _ in iterator]
    for position in range(0, 400, 7):
        assert list(build().iterator(blobs[position])) == list(range(position + 1, 400))


def test_checkpoint_is_rejected_after_ctrl_c_interrupts_step():
    iterator = ap.range(5).map(make_failing(1, error=KeyboardInterrupt)).iterator()
    assert next(iterator) == 0
    with pytest.raises(KeyboardInterrupt):
        next(iterator)
    with pytest.raises(ap.CheckpointError, match="interrupted in the middle of a step"):
        iterator.checkpoint()
    with pytest.raises(RuntimeError, match="interrupted in the middle of a step"):
        next(iterator)


@pytest.mark.parametrize("ending", [lambda ds: ds, lambda ds: ds.prefetch(2)])
async def test_checkpoint_inside_step_is_rejected(ending):
    iterator = ending(ap.range(1).map(lambda _: iterator.checkpoint())).iterator()
    [error] = await outcomes(iterator)
    assert isinstance(error, Raised) and "middle of a step" in error.message


def test_iterator_with_workers_rejects_another_loop():
    with ap.range(9).prefetch(1).iterator() as iterator:
        next(iterator)
        with pytest.raises(RuntimeError, match="another event loop"):
            asyncio.run(iterator.__anext__())


ABANDONED = """
import asyncio, time, aiopipe as ap

async def generate_numbers():
    try:
        while True:
            yield await asyncio.sleep(0, 1)
    finally:
        print("closed")

async def main():
    async for _ in ap.from_iterable(generate_numbers).prefetch(2):
        break
    global kept
    kept = ap.from_iterable(generate_numbers).prefetch(2).iterator()
    await anext(kept)

asyncio.run(main())
stalled = ap.count().map(lambda x: time.sleep(0.01 if x == 0 else 600)).prefetch(2).iterator()
next(stalled)
"""


def test_abandoned_iterators_neither_warn_nor_block_exit():
    command = [sys.executable, "-W", "error", "-c", ABANDONED]
    child = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, timeout=60)
    assert (child.returncode, child.stdout.split(), child.stderr) == (0, [b"closed"] * 2, b"")


@pytest.mark.looptime
async def test_load_state_dict_is_rejected_while_task_waits():
    async with ap.range(3).map(asyncio.sleep).skip(1).iterator() as iterator:
        state = iterator.state_dict()
        waiting = asyncio.create_task(outcomes(iterator))
        await run_pending_tasks()
        with pytest.raises(RuntimeError, match="while a task waits"):
            iterator.load_state_dict(state)
        assert await waiting == [None, None]


@pytest.mark.parametrize("outcome", [str, int])
@pytest.mark.looptime
async def test_call_that_suppresses_cancellation_at_close_is_repeated(outcome):
    calls = []

    async def suppress_cancellation(x):
        calls.append(x)
        try:
            return await asyncio.sleep(x, x)
        except asyncio.CancelledError:
            return outcome("made up")

    ds = ap.range(4).map(suppress_cancellation).prefetch(4)
    async with ds.iterator() as iterator:
        await anext(iterator)
        await run_pending_tasks()
    assert calls == [0, 1]
    async with ds.iterator(iterator.checkpoint()) as restored:
        assert await outcomes(restored) == [1, 2, 3]


@pytest.mark.looptime
async def test_repeated_call_receives_unmodified_list_subclass():
    class Tokens(list):
        pass

    async def last(tokens):
        return await asyncio.sleep(1, tokens.pop())

    await check_cancellation(lambda: ap.range(3).map(lambda x: Tokens([x])).map(last))
