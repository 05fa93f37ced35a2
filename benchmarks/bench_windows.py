"""Incremental windows and keyed `scan`.

    python benchmarks/bench_windows.py [--bytewax-python PATH] [--released PATH] [CASE ...]

`--bytewax-python` is a Python 3.12 interpreter that has Bytewax. `--released` is a checkout of an
earlier version, whose materialized windows are then timed too.
"""

import argparse
import asyncio
import itertools
import json
import operator
import os
import subprocess
import sys
import tempfile
import time
from operator import itemgetter
from pathlib import Path

import bytewax_windows
from bytewax_windows import add_value
from harness import compare, measure_call, select_cases

import aiopipe as ap

get_time = itemgetter(0)
get_key = itemgetter(1)
get_value = itemgetter(2)
SUM = {"initial": 0, "reduce": add_value, "combine": operator.add}
SLIDING_KEY_COUNT = 200
SLIDING_EVENT_COUNT = 400_000


def run_process(arguments, **environment):
    """Return the JSON output of a process."""
    environment = os.environ | environment
    return json.loads(subprocess.check_output(list(map(str, arguments)), env=environment))


def print_peer(name, seconds, own_seconds, element_count):
    cost = f"{seconds / element_count * 1e9:>14,.0f} ns per element"
    print(f"  {name:<28}{cost}   incremental is {seconds / own_seconds:.2f}x", flush=True)


def sum_values(events):
    return sum(map(get_value, events))


def make_sliding_sum(size, **options):
    """Return a function that sums the windows of 200 keys, each with one event per second."""
    events = [
        (index // SLIDING_KEY_COUNT, f"sensor-{index % SLIDING_KEY_COUNT}", index % 97)
        for index in range(SLIDING_EVENT_COUNT)
    ]
    windows = ap.from_iterable(events).time_window(size, 10, time=get_time, key=get_key, **options)
    return lambda: sum(window[3] for window in windows)


def bench_sliding():
    implementations = {
        "incremental": make_sliding_sum(600, **SUM),
        "materialized": make_sliding_sum(600, collate=sum_values),
    }
    title = "sliding sums, 200 keys, 600 s every 10 s"
    seconds = compare(title, implementations, elements=SLIDING_EVENT_COUNT, rounds=2)
    if OPTIONS.released:
        command = [sys.executable, __file__, "--print-materialized"]
        released_seconds, total = run_process(command, PYTHONPATH=OPTIONS.released)
        assert total == implementations["incremental"]()
        name = "materialized, released"
        print_peer(name, released_seconds, seconds["incremental"], SLIDING_EVENT_COUNT)


def bench_sliding_growth():
    print("\nincremental sliding sums every 10 s, by size (larger sizes also yield more windows)")
    for size in (20, 100, 600):
        seconds, _ = measure_call(make_sliding_sum(size, **SUM))
        print(f"  {size:<28}{seconds / SLIDING_EVENT_COUNT * 1e9:>14,.0f} ns per element")


def bench_tumbling():
    event_count = 180_000
    for key_count in (100, 10_000):
        source = ap.from_iterable(bytewax_windows.make_events(event_count, key_count))
        options = {"size": bytewax_windows.WINDOW_SIZE, "time": get_time, "key": get_key}
        datasets = {
            "incremental": source.time_window(**options, **SUM),
            "materialized": source.time_window(**options, collate=sum_values),
        }
        implementations = {name: dataset.collect for name, dataset in datasets.items()}
        title = f"tumbling sums of datetimes, {key_count:,} keys"
        seconds = compare(title, implementations, elements=event_count, rounds=3)
        if OPTIONS.bytewax_python:
            command = [OPTIONS.bytewax_python, bytewax_windows.__file__, event_count, key_count]
            peer_seconds, sums = run_process(command)
            assert sums == sorted([window.key, window.value] for window in datasets["incremental"])
            print_peer("Bytewax", peer_seconds, seconds["incremental"], event_count)


def count_element(count, element):
    return count + 1, count


async def count_element_async(count, element):
    return count + 1, count


async def measure_scan(function, key_count, element_count):
    """Return the seconds for `element_count` elements, once every key has a state."""
    keys = [index * 7919 % key_count for index in range(key_count + element_count)]
    counts = ap.from_iterable(keys).scan(0, function, key=operator.pos)
    start_time = None
    async for count in counts:
        if count and start_time is None:
            start_time = time.perf_counter()
        if start_time and (element_count := element_count - 1) == 0:
            break
    return time.perf_counter() - start_time


def bench_scan():
    element_count = 300_000
    print("\nkeyed scan, keys in a scattered order")
    functions = {"sync": count_element, "async": count_element_async}
    for name, key_count in itertools.product(functions, (1_000, 1_000_000)):
        seconds = asyncio.run(measure_scan(functions[name], key_count, element_count))
        label = f"{name}, {key_count:,} keys"
        print(f"  {label:<28}{seconds / element_count * 1e9:>14,.0f} ns per element", flush=True)


async def measure_save(build, path):
    """Return the longest stall of a busy event loop during one save, and the save's duration."""
    value_count = 1_000_000
    is_state_complete = asyncio.Event()

    def detect_complete_state(x):
        if x == value_count:
            is_state_complete.set()
        return x

    async def consume(elements):
        async for _ in elements:
            pass

    dataset = build(ap.range(10**9).map(detect_complete_state), value_count)
    async with dataset.resumable(path, every=3600) as elements:
        consumer = asyncio.create_task(consume(elements))
        await is_state_complete.wait()
        save = asyncio.create_task(elements._checkpointer.save())
        start_time = time.perf_counter()
        max_stall = 0
        while not save.done():
            iteration_start_time = time.perf_counter()
            await asyncio.sleep(0)
            max_stall = max(max_stall, time.perf_counter() - iteration_start_time)
        await save
        save_seconds = time.perf_counter() - start_time
        consumer.cancel()
        await asyncio.wait([consumer])
    assert path.stat().st_size > value_count
    return max_stall, save_seconds


async def delay_element(x, first_delayed):
    if x >= first_delayed:
        await asyncio.sleep(0.001)
    return x


def build_keyed_scan(source, count):
    return source.scan(0, count_element, key=lambda x: x % count)


def build_aggregates(source, count):
    return source.time_window(10**9, time=int, key=lambda x: x % count, initial=0, reduce=max)


def build_one_large_window(source, count):
    rows = source.map(lambda x: delay_element(x, count)).map(lambda x: {"time": x})
    return rows.time_window(10**9, time=itemgetter("time"))


def bench_save():
    print("\nlongest event loop stall during a save of a million keys or elements")
    for build in (build_keyed_scan, build_aggregates, build_one_large_window):
        with tempfile.TemporaryDirectory() as directory:
            max_stall, seconds = asyncio.run(measure_save(build, Path(directory, "checkpoint")))
        label = build.__name__.removeprefix("build_")
        print(
            f"  {label:<28}{max_stall * 1000:>14,.0f} ms in a save of {seconds:.1f} s", flush=True
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bytewax-python")
    parser.add_argument("--released")
    parser.add_argument("--print-materialized", action="store_true", help=argparse.SUPPRESS)
    OPTIONS, sys.argv[1:] = parser.parse_known_args()
    if OPTIONS.print_materialized:
        run = make_sliding_sum(600, collate=sum_values)
        json.dump(min(measure_call(run) for _ in range(2)), sys.stdout)
    else:
        cases = (bench_sliding, bench_sliding_growth, bench_tumbling, bench_scan, bench_save)
        for case in select_cases(*cases):
            case()
