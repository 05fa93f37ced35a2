"""Autotuning, compared with fixed settings: python benchmarks/bench_autotune.py [CASE ...]

Each setting runs a new pipeline. The autotuned one is timed after `TUNING_SECONDS`, and the others
after `WARM_UP_SECONDS`, when their buffers have filled.
"""

import asyncio
import hashlib
import itertools
import time

from harness import select_cases

import aiopipe as ap

TUNING_SECONDS = 3.0
WARM_UP_SECONDS = 0.3
MEASUREMENT_SECONDS = 2.5
BURST_SIZE = 200


async def measure_throughput(ds, warm_up, pause):
    """Return the elements per second, and the final settings."""
    async with ds.iterator() as iterator:
        expected_values = itertools.count()
        clock = time.perf_counter

        async def consume(seconds):
            count = 0
            start_time = clock()
            while clock() - start_time < seconds:
                for _ in range(BURST_SIZE if pause else 1):
                    assert await anext(iterator) == next(expected_values)
                    count += 1
                if pause:
                    await asyncio.sleep(pause)
            return count / (clock() - start_time)

        await consume(warm_up)
        return await consume(MEASUREMENT_SECONDS), iterator.root.get_runtime_settings()


def compare_settings(title, build, fixed_values, tuned="auto", pause=0):
    throughput, settings = asyncio.run(measure_throughput(build(tuned), TUNING_SECONDS, pause))
    throughputs = {
        value: asyncio.run(measure_throughput(build(value), WARM_UP_SECONDS, pause))[0]
        for value in fixed_values
    }
    print(f"\n{title}")
    for value, per_second in throughputs.items():
        print(f"  {value:<8}{per_second:>10,.0f} per second")
    ratio = throughput / max(throughputs.values())
    print(f"  {'tuned':<8}{throughput:>10,.0f} per second   {ratio:.2f} of the best, at {settings}")


def bench_network():
    def build(concurrency):
        server = asyncio.Semaphore(100)

        async def call(x):
            async with server:
                await asyncio.sleep(0.01 + x * 7 % 20 / 1000)
            return x

        return ap.count().map(call, concurrency=concurrency)

    compare_settings(
        "Calls of 10 to 30 ms to a server with 100 concurrent slots", build, (32, 128, 512)
    )


def bench_rejections():
    def build(concurrency):
        server = asyncio.Semaphore(40)

        async def call(x):
            if server.locked():
                raise ConnectionRefusedError
            async with server:
                await asyncio.sleep(0.01 + x * 7 % 20 / 1000)
            return x

        return ap.count().map(call, concurrency=concurrency, retry=ap.Retry(20, backoff=0.1))

    compare_settings(
        "The same calls to a server that rejects more than 40 concurrently", build, (40, 64)
    )


def compare_cpu_bound(title, fn, **options):
    compare_settings(title, lambda n: ap.count().map(fn, concurrency=n, **options), (1, 2, 8))


def hash_buffer(x, data=bytes(1_000_000)):
    hashlib.sha256(data).digest()
    return x


def compute(x):
    sum(i * i for i in range(20_000))
    return x


def bench_threads():
    compare_cpu_bound("Hashing on threads", hash_buffer)


def bench_gil():
    compare_cpu_bound("Pure Python on threads", compute)


def bench_processes():
    compare_cpu_bound("Pure Python on processes", compute, executor="process")


def bench_bursty_calls():
    async def call(x):
        await asyncio.sleep(0.02)
        return x

    def build(concurrency):
        return ap.count().map(call, concurrency=concurrency)

    compare_settings("Calls of 20 ms, taken 200 at a time with pauses", build, (32, 256), pause=0.1)


def bench_bursty_prefetch():
    async def read(x):
        if x % 4 == 0:
            await asyncio.sleep(0.001)
        return x

    compare_settings(
        "A steady source, taken 200 at a time with pauses",
        lambda size: ap.count().map(read).prefetch(size),
        (8, 256),
        tuned=None,
        pause=0.1,
    )


if __name__ == "__main__":
    cases = select_cases(
        bench_network,
        bench_rejections,
        bench_threads,
        bench_gil,
        bench_processes,
        bench_bursty_calls,
        bench_bursty_prefetch,
    )
    for case in cases:
        case()
