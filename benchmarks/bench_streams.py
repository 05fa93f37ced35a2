"""Live and merged streams, compared with peers: python benchmarks/bench_streams.py [CASE ...]"""

import asyncio
import collections
import datetime as dt
from operator import itemgetter

import aiostream
from harness import compare, select_cases
from streamable import stream

import aiopipe as ap

ELEMENT_COUNT = 40_000


def make_summing_run(build):
    async def run():
        result = 0
        async for element in build():
            result += element
        return result

    return run


def make_aiostream_run(build):
    async def run():
        async with build().stream() as elements:
            return await make_summing_run(lambda: elements)()

    return run


async def generate_numbers(count, delay=None):
    for x in range(count):
        if delay is not None:
            await asyncio.sleep(delay)
        yield x


def triple(x):
    return [x, x, x]


def generate_triple(x):
    yield from (x, x, x)


def bench_flat_map():
    for title, aiopipe_fn, streamable_fn in [
        ("lists", triple, triple),
        ("generators", generate_triple, generate_triple),
        ("ranges as datasets", lambda x: ap.range(3), lambda x: stream(range(3))),
        ("pipelines", lambda x: ap.range(3).map(abs), lambda x: stream(range(3)).map(abs)),
    ]:
        count = ELEMENT_COUNT // 8
        implementations = {
            "aiopipe": make_summing_run(lambda fn=aiopipe_fn, n=count: ap.range(n).flat_map(fn)),
            "streamable": make_summing_run(
                lambda fn=streamable_fn, n=count: stream(range(n)).map(fn).flatten()
            ),
        }
        compare(f"flat_map, {title} of 3", implementations, elements=3 * count, rounds=3)


def bench_interleave():
    import grain

    def with_grain():
        open_sources = [
            grain.MapDataset.range(ELEMENT_COUNT // 40).to_iter_dataset(unbuffered)
            for _ in range(40)
        ]
        return sum(grain.experimental.InterleaveIterDataset(open_sources, cycle_length=8))

    def with_aiopipe(**options):
        return make_summing_run(
            lambda: ap.range(40).interleave(lambda _: ap.range(ELEMENT_COUNT // 40), 8, **options)
        )

    unbuffered = grain.ReadOptions(0, 0)
    implementations = {
        "aiopipe": with_aiopipe(),
        "aiopipe, concurrent": with_aiopipe(concurrency=8),
        "streamable, concurrent": make_summing_run(
            lambda: (
                stream(range(40))
                .map(lambda _: generate_numbers(ELEMENT_COUNT // 40))
                .flatten(concurrency=8)
            )
        ),
        "grain": with_grain,
    }
    compare("interleave, 8 of 40 ready streams", implementations, elements=ELEMENT_COUNT, rounds=2)
    for title, length, delay in [("suspend once", 200, 0), ("take 2 ms", 20, 0.002)]:
        compare_suspending_interleave(f"interleave, 16 of 64 streams that {title}", length, delay)


def compare_suspending_interleave(title, length, delay):
    def open_inner(_):
        return generate_numbers(length, delay)

    def with_aiopipe(**options):
        return make_summing_run(
            lambda: ap.range(64).interleave(open_inner, 16, concurrency=16, **options)
        )

    implementations = {
        "aiopipe": with_aiopipe(),
        "aiopipe, unordered": with_aiopipe(ordered=False),
        "streamable": make_summing_run(
            lambda: stream(range(64)).map(open_inner).flatten(concurrency=16)
        ),
        "aiostream, unordered": make_aiostream_run(
            lambda: aiostream.stream.flatmap(generate_numbers(64), open_inner, task_limit=16)
        ),
    }
    compare(title, implementations, elements=64 * length, rounds=2)


def bench_merge():
    def open_sources():
        return [generate_numbers(ELEMENT_COUNT // 16, 0) for _ in range(4)]

    async def merge_by_hand():
        """Like `merge`, read each source in a task, and only while the consumer waits."""
        loop = asyncio.get_running_loop()
        elements = collections.deque()
        idle_readers = []
        consumer_wakeup = loop.create_future()

        def wake_consumer(_=None):
            if not consumer_wakeup.done():
                consumer_wakeup.set_result(None)

        async def read_source(source):
            async for element in source:
                elements.append(element)
                wake_consumer()
                idle_readers.append(loop.create_future())
                await idle_readers[-1]

        tasks = {asyncio.create_task(read_source(source)) for source in open_sources()}
        for task in tasks:
            task.add_done_callback(tasks.discard)
            task.add_done_callback(wake_consumer)
        while tasks:
            consumer_wakeup = loop.create_future()
            while idle_readers:
                idle_readers.pop().set_result(None)
            await consumer_wakeup
            while elements:
                yield elements.popleft()

    implementations = {
        "aiopipe": make_summing_run(lambda: ap.merge(*map(ap.from_iterable, open_sources()))),
        "streamable": make_summing_run(lambda: stream(open_sources()).flatten(concurrency=4)),
        "aiostream": make_aiostream_run(lambda: aiostream.stream.merge(*open_sources())),
        "by hand, no read-ahead": make_summing_run(merge_by_hand),
    }
    compare(
        "merge of 4 generators that suspend", implementations, elements=ELEMENT_COUNT // 4, rounds=3
    )


def bench_from_queue():
    async def iterate_queue(queue):
        while (item := await queue.get()) is not None:
            yield item

    def make_queue_run(read, size):
        async def produce(queue):
            for item in (*range(ELEMENT_COUNT), None):
                await queue.put(item)

        async def run():
            queue = asyncio.Queue(size)
            return (await asyncio.gather(produce(queue), make_summing_run(lambda: read(queue))()))[
                1
            ]

        return run

    for size in (100, 1):
        implementations = {
            "aiopipe": make_queue_run(lambda queue: ap.from_queue(queue, end=None), size),
            "a bare generator": make_queue_run(iterate_queue, size),
        }
        compare(f"from_queue, a queue of {size}", implementations, elements=ELEMENT_COUNT, rounds=3)


def bench_unfold():
    async def fetch(offset):
        await asyncio.sleep(0)
        return offset + 50 if offset + 50 < ELEMENT_COUNT else None, list(
            range(offset, offset + 50)
        )

    async def generate_pages():
        cursor = 0
        while cursor is not None:
            cursor, items = await fetch(cursor)
            yield items

    implementations = {
        "aiopipe": make_summing_run(lambda: ap.unfold(0, fetch)),
        "streamable": make_summing_run(lambda: stream(generate_pages()).flatten()),
    }
    compare("unfold, pages of 50", implementations, elements=ELEMENT_COUNT, rounds=3)


def bench_throttle():
    second = dt.timedelta(seconds=1)
    implementations = {
        "aiopipe": make_summing_run(lambda: ap.range(ELEMENT_COUNT).throttle(10**6)),
        "streamable": make_summing_run(
            lambda: stream(range(ELEMENT_COUNT)).throttle(10**6, per=second)
        ),
    }
    compare("throttle, under its limit", implementations, elements=ELEMENT_COUNT, rounds=3)


def bench_ignore_errors():
    for failure_interval in (100, 2):

        def invert(x, failure_interval=failure_interval):
            return 1 // (x % failure_interval)

        implementations = {
            "aiopipe": make_summing_run(
                lambda fn=invert: ap.range(ELEMENT_COUNT).map(fn).ignore_errors()
            ),
            "streamable": make_summing_run(
                lambda fn=invert: stream(range(ELEMENT_COUNT)).map(fn).catch(Exception)
            ),
        }
        compare(
            f"ignore_errors, one in {failure_interval} fails",
            implementations,
            elements=ELEMENT_COUNT,
            rounds=3,
        )


def bench_time_window():
    origin = dt.datetime(2024, 1, 1, tzinfo=dt.UTC)
    minute = dt.timedelta(minutes=1)
    rows = [(origin + x * minute / 200, f"key {x % 20}") for x in range(ELEMENT_COUNT)]
    time = itemgetter(0)
    key = itemgetter(1)

    def with_aiopipe():
        windows = ap.from_iterable(rows).time_window(minute, time=time, key=key)
        return sorted(len(window.elements) for window in windows)

    def with_plain_loop():  # Assumes sorted times. No peer has event-time windows.
        sizes = []
        windows = {}
        end = origin + minute
        for row in rows:
            if time(row) >= end:
                sizes += map(len, windows.values())
                windows = {}
                end = end + minute
            windows.setdefault(key(row), []).append(row)
        return sorted([*sizes, *map(len, windows.values())])

    implementations = {"aiopipe": with_aiopipe, "by hand": with_plain_loop}
    compare("time_window, datetimes and 20 keys", implementations, elements=ELEMENT_COUNT, rounds=3)


if __name__ == "__main__":
    cases = select_cases(
        bench_flat_map,
        bench_interleave,
        bench_merge,
        bench_from_queue,
        bench_unfold,
        bench_throttle,
        bench_ignore_errors,
        bench_time_window,
    )
    for case in cases:
        case()
