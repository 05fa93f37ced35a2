"""The benchmark harness: times implementations in alternation, and prints their ratios."""

import asyncio
import gc
import inspect
import sys
import time


def measure_call(run):
    """Return the duration of `run()` in seconds, and its result.

    An async function runs on a new event loop.
    """

    async def run_async():
        start_time = time.perf_counter()
        result = await run()
        return time.perf_counter() - start_time, result

    gc.collect()
    if inspect.iscoroutinefunction(run):
        return asyncio.run(run_async())
    start_time = time.perf_counter()
    result = run()
    return time.perf_counter() - start_time, result


def compare(title, implementations, *, elements, rounds=7):
    """Time each implementation `rounds` times, and print its minimum time per element.

    `implementations` maps names to functions, and the first is the baseline. All must return equal
    results. Returns the minimum seconds by name.
    """
    min_seconds = dict.fromkeys(implementations, float("inf"))
    baseline = next(iter(implementations))
    for _ in range(rounds):
        results = {}
        for name, run in implementations.items():
            seconds, results[name] = measure_call(run)
            min_seconds[name] = min(min_seconds[name], seconds)
        mismatched = [name for name in results if results[name] != results[baseline]]
        if mismatched:
            raise AssertionError(f"{title}: {mismatched} differ from {baseline}: {results!r:.500}")
    print(f"\n{title}")
    for name, seconds in min_seconds.items():
        ratio = (
            "" if name == baseline else f"   {baseline} is {seconds / min_seconds[baseline]:.2f}x"
        )
        print(f"  {name:<28}{seconds / elements * 1e9:>14,.0f} ns per element{ratio}", flush=True)
    return min_seconds


def select_cases(*cases):
    """Return the functions named on the command line, or all of them.

    A case's name is that of its function, without the prefix `bench_`.
    """
    by_name = {case.__name__.removeprefix("bench_"): case for case in cases}
    unknown = [name for name in sys.argv[1:] if name not in by_name]
    if unknown:
        sys.exit(f"CASE must be one of {', '.join(by_name)}, got {', '.join(unknown)}")
    return [by_name[name] for name in sys.argv[1:] or by_name]
