"""Per-element overhead, compared with streamable and hand-written loops.

python benchmarks/bench_engine.py [CASE ...]
"""

import asyncio
import queue
import threading
from functools import partial

import numpy as np
from harness import compare, measure_call, select_cases
from streamable import stream

import aiopipe as ap

ELEMENT_COUNT = 300_000


def double(x):
    return x * 2


def is_not_multiple_of_three(x):
    return x % 3 != 0


def add_one(x):
    return x + 1


def accumulate_total(total, x):
    total += x
    return total, total


async def double_async(x):
    return x * 2


async def double_after_suspension(x):
    await asyncio.sleep(0)
    return x * 2


async def generate_numbers(count=ELEMENT_COUNT):
    for x in range(count):
        yield x


async def generate_after_suspension(count):
    for x in range(count):
        await asyncio.sleep(0)
        yield x


async def get_last(elements):
    element = None
    async for element in elements:  # noqa: B007
        pass
    return element


def compare_pipelines(title, pipelines, elements):
    """Verify that all outputs are equal, then time them. A timed run keeps only the last."""

    async def check():
        expected, *others = [[element async for element in build()] for build in pipelines.values()]
        if any(other != expected for other in others):
            raise AssertionError(f"{title}: the outputs of the implementations differ")

    async def run(build):
        return await get_last(build())

    asyncio.run(check())
    implementations = {name: partial(run, build) for name, build in pipelines.items()}
    compare(title, implementations, elements=elements)


def compare_sync_pipelines(title, pipelines, elements):
    """Like `compare_pipelines`, under a plain `for`."""

    def run(build):
        element = None
        for element in build():  # noqa: B007
            pass
        return element

    expected, *others = [list(build()) for build in pipelines.values()]
    if any(other != expected for other in others):
        raise AssertionError(f"{title}: the outputs of the implementations differ")
    implementations = {name: partial(run, build) for name, build in pipelines.items()}
    compare(title, implementations, elements=elements)


def bench_sync_chain():
    take_count = ELEMENT_COUNT * 2 // 3 - 1

    def with_aiopipe():
        ds = (
            ap.range(ELEMENT_COUNT)
            .map(double)
            .filter(is_not_multiple_of_three)
            .scan(0, accumulate_total)
            .map(add_one)
        )
        return ds.take(take_count)

    def with_streamable():
        total = 0

        def accumulate(x):  # streamable has no scan; a closure is the fastest substitute.
            nonlocal total
            total += x
            return total

        chain = (
            stream(range(ELEMENT_COUNT))
            .map(double)
            .filter(is_not_multiple_of_three)
            .map(accumulate)
            .map(add_one)
        )
        return chain.take(take_count)

    async def with_fused_loop():
        total = count = 0
        for x in range(ELEMENT_COUNT):
            if is_not_multiple_of_three(x := double(x)):
                total, output = accumulate_total(total, x)
                yield add_one(output)
                count += 1
                if count == take_count:
                    return

    implementations = {
        "aiopipe": with_aiopipe,
        "streamable": with_streamable,
        "one hand-fused loop": with_fused_loop,
    }
    compare_pipelines(
        "range > map > filter > scan > map > take", implementations, elements=ELEMENT_COUNT
    )


def bench_async_source():
    def with_aiopipe():
        return (
            ap.from_iterable(generate_numbers)
            .map(double)
            .filter(is_not_multiple_of_three)
            .batch(64, collate=list)
        )

    def with_streamable():
        return stream(generate_numbers()).map(double).filter(is_not_multiple_of_three).group(64)

    async def with_fused_loop():
        batch = []
        async for x in generate_numbers():
            if is_not_multiple_of_three(x := double(x)):
                batch.append(x)
                if len(batch) == 64:
                    yield batch
                    batch = []
        if batch:
            yield batch

    implementations = {
        "aiopipe": with_aiopipe,
        "streamable": with_streamable,
        "one hand-fused loop": with_fused_loop,
    }
    compare_pipelines(
        "async generator > map > filter > lists of 64", implementations, elements=ELEMENT_COUNT
    )


def bench_plain_for():
    def with_aiopipe():
        ds = ap.range(ELEMENT_COUNT).map(double).filter(is_not_multiple_of_three)
        return ds.batch(64, collate=list)

    def with_streamable():
        return stream(range(ELEMENT_COUNT)).map(double).filter(is_not_multiple_of_three).group(64)

    def with_fused_loop():
        batch = []
        for x in range(ELEMENT_COUNT):
            if is_not_multiple_of_three(x := double(x)):
                batch.append(x)
                if len(batch) == 64:
                    yield batch
                    batch = []
        if batch:
            yield batch

    implementations = {
        "aiopipe": with_aiopipe,
        "streamable": with_streamable,
        "one hand-fused loop": with_fused_loop,
    }
    compare_sync_pipelines(
        "plain for over range > map > filter > lists of 64", implementations, ELEMENT_COUNT
    )


def make_open_generator_pipelines(generate, count):
    return {
        "aiopipe": lambda: (
            ap.from_iterable(generate(count)).map(double).filter(is_not_multiple_of_three)
        ),
        "streamable": lambda: stream(generate(count)).map(double).filter(is_not_multiple_of_three),
    }


def bench_open_generator():
    async def with_eager_tasks(generate, count):
        """Read in tasks, so that cancelling the consumer cannot cancel the generator."""
        generator = generate(count)
        loop = asyncio.get_running_loop()
        while True:
            task = asyncio.Task(anext(generator, None), loop=loop, eager_start=True)
            x = task.result() if task.done() else await asyncio.shield(task)
            if x is None:
                return
            if is_not_multiple_of_three(x := double(x)):
                yield x

    for title, generate, count in [
        ("an open async generator", generate_numbers, ELEMENT_COUNT // 4),
        ("one that suspends for each element", generate_after_suspension, ELEMENT_COUNT // 60),
    ]:
        implementations = make_open_generator_pipelines(generate, count)
        implementations["a task for each read"] = partial(with_eager_tasks, generate, count)
        compare_pipelines(f"{title} > map > filter", implementations, count)


def bench_async_map():
    def compare_maps(title, fn, count):
        implementations = {
            "aiopipe": lambda: ap.range(count).map(fn),
            "streamable": lambda: stream(range(count)).map(fn),
        }
        compare_pipelines(f"range > {title}", implementations, count)
        chains = {
            name: lambda build=build: build().map(add_one).filter(is_not_multiple_of_three)
            for name, build in implementations.items()
        }
        compare_pipelines("the same > map > filter", chains, count)

    compare_maps("async map", double_async, ELEMENT_COUNT // 3)
    compare_maps("async map whose calls suspend", double_after_suspension, ELEMENT_COUNT // 30)


def map_on_loop_thread(fn, count):
    """Await each call on another thread, whose loop keeps running while the caller blocks."""
    loop = asyncio.new_event_loop()
    results = queue.SimpleQueue()

    async def put_result(x):
        results.put(await fn(x))

    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    try:
        for x in range(count):
            start_task = partial(asyncio.Task, put_result(x), loop=loop, eager_start=True)
            loop.call_soon_threadsafe(start_task)
            yield results.get()
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


def bench_async_under_plain_for():
    count = ELEMENT_COUNT // 150
    for title, fn in [("never suspends", double_async), ("suspends", double_after_suspension)]:
        implementations = {
            "aiopipe": lambda fn=fn: ap.range(count).map(fn),
            "streamable": lambda fn=fn: stream(range(count)).map(fn),
            "by hand, on a loop's thread": partial(map_on_loop_thread, fn, count),
        }
        compare_sync_pipelines(f"plain for over an async map that {title}", implementations, count)
    implementations = make_open_generator_pipelines(generate_numbers, count)
    compare_sync_pipelines("plain for over an open async generator", implementations, count)


def bench_short_pipelines():
    run_count = 1000

    def make_run(build):
        async def run():
            return [await get_last(build()) for _ in range(run_count)]

        return run

    implementations = {
        "aiopipe": make_run(lambda: ap.range(10).map(double).filter(is_not_multiple_of_three)),
        "streamable": make_run(
            lambda: stream(range(10)).map(double).filter(is_not_multiple_of_three)
        ),
    }
    compare(
        "build and run range(10) > map > filter, per pipeline", implementations, elements=run_count
    )


def bench_checkpoints():
    rows = [np.full(16, index, np.float32) for index in range(10_001)]
    ds = ap.from_iterable(rows).window(10_001, shift=1, collate=len)
    with ds.iterator() as iterator:
        next(iterator)
        save_seconds, blob = min(measure_call(iterator.checkpoint) for _ in range(7))
    restore_seconds = min(measure_call(lambda: ds.iterator(blob))[0] for _ in range(7))
    print("\na buffer of 10,000 arrays of 16 floats")
    print(
        f"  save {save_seconds * 1e3:.1f} ms, restore {restore_seconds * 1e3:.1f} ms, "
        f"{len(blob):,} bytes"
    )


if __name__ == "__main__":
    cases = select_cases(
        bench_sync_chain,
        bench_async_source,
        bench_plain_for,
        bench_open_generator,
        bench_async_map,
        bench_async_under_plain_for,
        bench_short_pipelines,
        bench_checkpoints,
    )
    for case in cases:
        case()
