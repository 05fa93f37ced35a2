"""Pipelines that risk a pathological cost per element.

    python benchmarks/bench_worst_cases.py [CASE_PREFIX ...]

Each runs under `async for` at two sizes. A cost per element that grows with the size is a bug.
"""

import asyncio
import functools
import sys

import numpy as np
from harness import measure_call

import aiopipe as ap

ELEMENT_COUNT = 10_000


def identity(x):
    return x


def raise_error(x):
    raise ValueError(x)


async def suspend_once(x):
    await asyncio.sleep(0)
    return x


async def generate_numbers(n):
    for x in range(n):
        yield x


def make_table(n):
    return ap.from_arrays({"x": np.zeros((n, 8), np.float32), "y": np.arange(n)})


def create_rows(row_count):
    return [{"id": index, "text": "a"} for index in range(row_count)]


def make_deep_pipeline(step, depth):
    return lambda n: functools.reduce(lambda ds, _: step(ds), range(depth), ap.range(n // depth))


def concatenate_many(n):
    return functools.reduce(ap.Dataset.concatenate, [ap.range(10)] * (n // 100))


CASES = {
    "arrays > batch, one gather": lambda n: make_table(n).batch(32),
    "arrays > map > batch, by rows": lambda n: make_table(n).map(identity).batch(32),
    "arrays > filter > batch, by rows": lambda n: make_table(n).filter(identity).batch(32),
    "async function": lambda n: ap.from_iterable(lambda: generate_numbers(n)),
    "one-shot async iterator": lambda n: ap.from_iterable(generate_numbers(n)),
    "flat_map of lists of one": lambda n: ap.range(n).flat_map(lambda x: [x]),
    "flat_map of datasets of one": lambda n: ap.range(n).flat_map(lambda x: ap.range(1)),
    "flat_map of mapped datasets": lambda n: ap.range(n).flat_map(lambda x: ap.range(1).map(abs)),
    "flat_map of windows": lambda n: ap.range(n).window(1).flat_map(identity),
    "interleave of datasets of one": lambda n: ap.range(n).interleave(lambda x: ap.range(1), 8),
    "repeat of one element": lambda n: ap.range(1).repeat(n),
    "repeat of one shuffled element": lambda n: ap.range(1).shuffle(seed=0).repeat(n),
    "errors only": lambda n: ap.range(n).map(raise_error).ignore_errors(),
    "errors only, concurrent": lambda n: (
        ap.range(n).map(raise_error).map(suspend_once, concurrency=8).ignore_errors()
    ),
    "errors only, in windows": lambda n: ap.range(n).map(raise_error).window(8, 1).ignore_errors(),
    "200 maps deep, per stage": make_deep_pipeline(lambda ds: ds.map(identity), 200),
    "200 takes deep, per stage": make_deep_pipeline(lambda ds: ds.take(10**9), 200),
    "200 prefetches deep, per stage": make_deep_pipeline(lambda ds: ds.prefetch(8), 200),
    "200 async maps deep, per stage": make_deep_pipeline(lambda ds: ds.map(suspend_once), 200),
    "concatenate of many, per tenth": concatenate_many,
    "mix of many": lambda n: ap.mix([ap.range(100)] * (n // 100), seed=0),
    "mix of many short inputs": lambda n: ap.mix([ap.range(10)] * (n // 10), seed=0),
    "choose of many": lambda n: ap.choose(
        [ap.range(10)] * (n // 10), ap.range(n // 10).repeat(11), stop_on_empty=False
    ),
    "zip of many": lambda n: ap.zip(*[ap.range(100)] * (n // 100)),
    "merge of many": lambda n: ap.merge(*[ap.range(100)] * (n // 100)),
    "interleave of many": lambda n: ap.range(n // 100).interleave(lambda x: range(100), n // 100),
    "one large batch": lambda n: ap.range(n).filter(bool).batch(n),
    "one large window": lambda n: ap.range(n).filter(bool).window(n // 2, n // 4),
    "one large prefetch": lambda n: ap.range(n).prefetch(n),
    "every element a key": lambda n: ap.range(n).batch(2, key=identity, collate=list),
    "every element a session": lambda n: ap.range(n).time_window(
        time=identity, gap=n, key=identity
    ),
    "sessions, newest first": lambda n: ap.range(n).time_window(
        time=lambda index: -2 * index, gap=1, lateness=4 * n
    ),
    "one session, newest first": lambda n: ap.range(n).time_window(
        time=lambda index: -index, gap=2, lateness=n
    ),
    "all time windows open": lambda n: ap.range(n).time_window(1, time=identity, lateness=n),
    "repeat of a list of dicts": lambda n: ap.from_iterable(create_rows(n // 10)).repeat(10),
    "overlapping windows of dicts": lambda n: ap.from_iterable(create_rows(n)).window(
        8, 1, collate=list
    ),
    "unique rows": lambda n: ap.range(n).map(lambda x: {"id": x}).unique(),
    "concurrency as large as the input": lambda n: ap.range(n).map(suspend_once, concurrency=n),
}


def measure_nanoseconds(build, n):
    async def run():
        async for _ in build(n):
            pass

    return min(measure_call(run)[0] for _ in range(2)) / n * 1e9


if __name__ == "__main__":
    print(f"{'ns per element, at':<38}{ELEMENT_COUNT:>10,}{10 * ELEMENT_COUNT:>10,}")
    for name, build in CASES.items():
        if name.startswith(tuple(sys.argv[1:] or [""])):
            small = measure_nanoseconds(build, ELEMENT_COUNT)
            large = measure_nanoseconds(build, 10 * ELEMENT_COUNT)
            print(f"  {name:<36}{small:>10,.0f}{large:>10,.0f}", flush=True)
