"""Concurrent maps, compared with peers: python benchmarks/bench_concurrency.py [CASE ...]

Every implementation preserves order, and its time includes starting and stopping its workers.
"""

import asyncio
import functools
import importlib
import io
import itertools
import multiprocessing
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
from harness import compare, select_cases

import aiopipe as ap

CORE_COUNT = 2


async def collect(elements):
    return [element async for element in elements]


# Each peer takes a function, the inputs or their count, and a concurrency, and returns the results.


def map_with_spdl(fn, items, concurrency, executor=None):
    from spdl.pipeline import PipelineBuilder

    builder = PipelineBuilder().add_source(items)
    builder = builder.pipe(fn, concurrency=concurrency, executor=executor, output_order="input")
    pipeline = builder.add_sink(1024 if len(items) > 1000 else 8).build(
        num_threads=min(concurrency, 8)
    )
    with pipeline.auto_stop():
        yield from pipeline


def map_with_torchdata(fn, n, concurrency, **options):
    from torchdata.nodes import IterableWrapper, Loader, ParallelMapper

    return Loader(ParallelMapper(IterableWrapper(range(n)), fn, concurrency, **options))


def map_with_grain(fn, n, concurrency):
    import grain

    options = grain.ReadOptions(num_threads=concurrency, prefetch_buffer_size=64)
    return grain.MapDataset.range(n).map(fn).to_iter_dataset(options)


class FunctionDataset:
    def __init__(self, fn, n):
        self.fn = fn
        self.n = n

    def __len__(self):
        return self.n

    def __getitem__(self, index):
        return self.fn(index)


def map_with_data_loader(fn, n, concurrency, batch):
    from torch.utils.data import DataLoader

    # The fastest start method.
    workers = {"num_workers": concurrency, "multiprocessing_context": "fork"}
    if batch == 1:  # Arrays are then converted to tensors, which use shared memory.
        return DataLoader(FunctionDataset(fn, n), None, **workers)
    batches = DataLoader(FunctionDataset(fn, n), batch, collate_fn=list, **workers)
    return itertools.chain.from_iterable(batches)


def map_with_streamable(fn, n, concurrency):
    from streamable import stream

    return stream(range(n)).map(fn, concurrency=concurrency)


def run_with_pool(pool, run):
    with pool:
        yield from run(pool)


def make_async_implementations(fn, items, concurrency):
    import streamable
    from aiostream import stream

    async def with_aiopipe():
        return await collect(ap.from_iterable(items).map(fn, concurrency=concurrency))

    async def with_streamable():
        return await collect(streamable.stream(items).map(fn, concurrency=concurrency))

    async def with_aiostream():
        async with stream.map(stream.iterate(items), fn, task_limit=concurrency).stream() as it:
            return await collect(it)

    async def with_worker_pool():
        """A baseline with unbounded memory, which returns no result before the end."""
        results = [None] * len(items)
        indices = iter(range(len(items)))

        async def work():
            for index in indices:
                results[index] = await fn(items[index])

        await asyncio.gather(*(work() for _ in range(concurrency)))
        return results

    return {
        "aiopipe": with_aiopipe,
        "streamable": with_streamable,
        "aiostream": with_aiostream,
        "SPDL": lambda: list(map_with_spdl(fn, items, concurrency)),
        "bare worker pool": with_worker_pool,
    }


def bench_suspending():
    async def call(x):
        await asyncio.sleep(0)
        return x

    title = "Calls that suspend once, 200 in flight"
    compare(title, make_async_implementations(call, range(4000), 200), elements=4000, rounds=2)
    rows = [{"id": n, "score": n / 4, "name": f"row {n}"} for n in range(100_000)]
    for kind, items in ("integers", range(100_000)), ("dict rows", rows):
        for count, rounds in (4000, 15), (100_000, 3):
            fastest = make_async_implementations(call, items[:count], 200)
            del fastest["aiostream"], fastest["SPDL"]
            compare(f"{title}: {count:,} {kind}", fastest, elements=count, rounds=rounds)


def bench_stragglers():
    async def call(x):
        await asyncio.sleep(0.1 if x % 50 == 7 else 0.005)
        return x

    n = 3000
    title = "Calls of 5 ms with one in fifty at 100 ms, 32 in flight"
    compare(title, make_async_implementations(call, range(n), 32), elements=n, rounds=1)


def compare_streams(title, streams, n, rounds, summarize=lambda result: result):
    implementations = {
        name: lambda make=make: [summarize(result) for result in make()]
        for name, make in streams.items()
    }
    compare(title, implementations, elements=n, rounds=rounds)


def sum_small_range(x):
    return sum(range(x % 2, 400))


def bench_small_calls():
    title = "A function of a few microseconds, on threads"
    small_count = 4000
    n = 50_000
    unbatched = {
        "aiopipe": lambda: ap.range(small_count).map(sum_small_range, concurrency=CORE_COUNT),
        "torchdata": lambda: map_with_torchdata(sum_small_range, small_count, CORE_COUNT),
        "streamable": lambda: map_with_streamable(sum_small_range, small_count, CORE_COUNT),
        "SPDL": lambda: map_with_spdl(sum_small_range, range(small_count), CORE_COUNT),
        "Grain": lambda: map_with_grain(sum_small_range, small_count, CORE_COUNT),
    }
    compare_streams(title, unbatched, small_count, 1)
    batched = {
        "aiopipe": lambda: ap.range(n).map(sum_small_range, concurrency=CORE_COUNT),
        **{
            f"torchdata, prebatch={size}": functools.partial(
                map_with_torchdata, sum_small_range, n, CORE_COUNT, prebatch=size
            )
            for size in (16, 256, 4096)
        },
        "no threads": lambda: map(sum_small_range, range(n)),
    }
    compare_streams(f"{title}, against batches", batched, n, 3)


def bench_jpeg():
    from PIL import Image

    pixels = np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8)
    file = io.BytesIO()
    Image.fromarray(pixels).resize((640, 480)).save(file, "JPEG", quality=90)
    data = file.getvalue()
    n = 400

    def decode(_):
        return np.asarray(Image.open(io.BytesIO(data)))

    streams = {
        "aiopipe": lambda: ap.range(n).map(decode, concurrency=CORE_COUNT),
        "torchdata": lambda: map_with_torchdata(decode, n, CORE_COUNT),
        "streamable": lambda: map_with_streamable(decode, n, CORE_COUNT),
        "SPDL": lambda: map_with_spdl(decode, range(n), CORE_COUNT),
        "Grain": lambda: map_with_grain(decode, n, CORE_COUNT),
        "bare pool": lambda: run_with_pool(
            ThreadPoolExecutor(CORE_COUNT), lambda p: p.map(decode, range(n))
        ),
    }
    compare_streams("JPEG decoding on threads", streams, n, 3, lambda image: int(image[9, 9, 0]))


def run_python_loop(x):
    total = 0
    for i in range(40_000):
        total += i * x % 7
    return total


def make_large_array(x):
    return np.full(4_000_000, x, np.float32)


def make_process_implementations(fn, n, batch):
    """The peers use fork, their fastest start method. aiopipe starts new interpreters."""
    pool = functools.partial(ProcessPoolExecutor, CORE_COUNT, multiprocessing.get_context("fork"))
    return {
        "aiopipe": lambda: ap.range(n).map(fn, concurrency=CORE_COUNT, executor="process"),
        "DataLoader": lambda: map_with_data_loader(fn, n, CORE_COUNT, batch),
        "torchdata": lambda: map_with_torchdata(
            fn, n, CORE_COUNT, method="process", multiprocessing_context="fork", prebatch=batch
        ),
        "streamable": lambda: run_with_pool(pool(), lambda p: map_with_streamable(fn, n, p)),
        "bare pool": lambda: run_with_pool(pool(), lambda p: p.map(fn, range(n), chunksize=batch)),
    }


def bench_processes():
    n = 8000
    compare_streams(
        "Pure Python on processes", make_process_implementations(run_python_loop, n, 16), n, 1
    )


def bench_arrays():
    n = 250
    title = "Arrays of 16 MB from processes"
    compare_streams(
        title,
        make_process_implementations(make_large_array, n, 1),
        n,
        1,
        lambda array: float(array[-1]),
    )


if __name__ == "__main__":
    for peer in ("grain", "spdl.pipeline", "streamable", "torchdata.nodes"):
        importlib.import_module(peer)  # Exclude import time from the measurements.
    for case in select_cases(
        bench_suspending,
        bench_stragglers,
        bench_small_calls,
        bench_jpeg,
        bench_processes,
        bench_arrays,
    ):
        case()
