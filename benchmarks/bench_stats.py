"""The overhead of `iterator(stats=True)`: python benchmarks/bench_stats.py [CASE ...]"""

import time

import numpy as np
from harness import compare, select_cases

import aiopipe as ap

ELEMENT_SECONDS = 20e-6


def busy_wait(x):
    """Busy-wait for `ELEMENT_SECONDS`, so that the cost is independent of the machine."""
    deadline = time.perf_counter() + ELEMENT_SECONDS
    while time.perf_counter() < deadline:
        pass
    return x


def compare_stats_overhead(title, ds):
    def make_run(stats):
        async def run():
            count = 0
            async with ds.iterator(stats=stats) as iterator:
                async for _ in iterator:
                    count += 1
            return count

        return run

    implementations = {"without stats": make_run(False), "with stats": make_run(True)}
    baseline_seconds, stats_seconds = compare(
        title, implementations, elements=sum(1 for _ in ds), rounds=15
    ).values()
    print(f"  stats add {stats_seconds / baseline_seconds - 1:.1%}")


def bench_chain():
    ds = ap.range(1, 10**6).map(busy_wait).filter(bool).map(abs).take(4000)
    compare_stats_overhead("range > map of 20 µs > filter > map > take", ds)


def make_columns(count):
    return {"x": np.ones((count, 256), np.float32), "y": np.arange(count)}


def bench_gather():
    ds = ap.from_arrays(make_columns(20_000)).shuffle(seed=0).repeat().batch(200).take(1000)
    compare_stats_overhead("from_arrays > shuffle > repeat > batch(200) > take", ds)


def bench_rebatch():
    ds = ap.from_iterable([make_columns(1000)] * 100).unbatch().batch(256)
    compare_stats_overhead("batches of 1,000 > unbatch > batch(256)", ds)


if __name__ == "__main__":
    for case in select_cases(bench_chain, bench_gather, bench_rebatch):
        case()
