"""Soak tests that detect leaks of memory, tasks, threads and file descriptors.

    python -m tests.system.soak [ELEMENT_COUNT [ITERATOR_COUNT]]

The memory limit applies to allocated bytes. Resident memory is only reported: it includes freed
memory that the allocator retains, which varies by megabytes with thread timing. It and the file
descriptors are read from /proc, so this requires Linux.
"""

import asyncio
import gc
import logging
import os
import sys
import tempfile
import threading
import tracemalloc
from pathlib import Path

import aiopipe as ap

ROUND_COUNT = 10
GROWTH_LIMITS = {"used MB": 2, "objects": 2_000, "tasks": 0, "threads": 4, "descriptors": 0}
"""The permitted growth after the second round. The number of idle pool threads varies, and resizing
one of the interpreter's internal tables allocates a megabyte.
"""


def measure_usage():
    gc.collect()
    page_count = int(Path("/proc/self/statm").read_text().split()[1])
    return {
        "used MB": round(tracemalloc.get_traced_memory()[0] / 1e6, 2),
        "resident MB": round(page_count * os.sysconf("SC_PAGE_SIZE") / 1e6, 1),
        "objects": len(gc.get_objects()),
        "tasks": len(asyncio.all_tasks()),
        "threads": threading.active_count(),
        "descriptors": len(os.listdir("/proc/self/fd")),
    }


async def process_element(x):
    if x % 16 == 0:
        await asyncio.sleep(0)
    if x % 1000 == 0:
        raise ValueError(x)
    return {"x": x}


async def run_long_stream(element_count):
    ds = (
        ap.count()
        .map(process_element, concurrency=32)
        .ignore_errors(ValueError)
        .shuffle(1000, seed=0)
    )
    ds = ds.batch(100).map(lambda batch: len(batch["x"]), concurrency=2).prefetch(4)
    async with ds.iterator() as iterator:
        for _ in range(ROUND_COUNT):
            for _ in range(element_count // ROUND_COUNT // 100):
                assert await anext(iterator) == 100
            iterator.checkpoint()
            yield


async def abandon_iterators(iterator_count, path):
    async def generate_indefinitely():
        while True:
            yield await asyncio.sleep(0, 1)

    lines = ap.read_lines(path).map(int)
    pipelines = [
        ap.from_iterable(generate_indefinitely).map(process_element, concurrency=4).prefetch(2),
        lines.map(abs, concurrency=2).prefetch(2),
        ap.count(1).map(process_element).prefetch(2, thread=True),
        ap.range(9).interleave(lambda _: lines, 2, concurrency=2),
        ap.merge(ap.from_iterable(generate_indefinitely), lines).batch(2, max_wait=1),
    ]
    for _ in range(ROUND_COUNT):
        for index in range(iterator_count // ROUND_COUNT):
            ds = pipelines[index % len(pipelines)]
            if index % 4:
                async for _ in ds:
                    break
            else:
                for _ in ds:
                    break
        for _ in range(500):  # Dropped iterators close asynchronously.
            await asyncio.sleep(0.01)
            worker_threads = [
                thread for thread in threading.enumerate() if "aiopipe" in thread.name
            ]
            if len(asyncio.all_tasks()) == 1 and not worker_threads:
                break
        yield


async def check_usage_is_bounded(title, rounds):
    samples = [measure_usage() async for _ in rounds]
    print(f"{title}\n  after round 2:  {samples[1]}\n  after round {ROUND_COUNT}: {samples[-1]}")
    return all(
        samples[-1][name] <= samples[1][name] + limit for name, limit in GROWTH_LIMITS.items()
    )


async def main(element_count=10_000_000, iterator_count=10_000):
    tracemalloc.start()
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "lines.txt")
        path.write_text("1\n" * 200_000)
        is_stream_bounded = await check_usage_is_bounded(
            f"{element_count:,} elements", run_long_stream(element_count)
        )
        iterator_rounds = abandon_iterators(iterator_count, path)
        return (
            await check_usage_is_bounded(f"{iterator_count:,} iterators", iterator_rounds)
            and is_stream_bounded
        )


if __name__ == "__main__":
    logging.getLogger("aiopipe").setLevel(logging.ERROR)  # The soak drops elements on purpose.
    sys.exit(not asyncio.run(main(*map(int, sys.argv[1:]))))
