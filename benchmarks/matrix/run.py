"""Times every source, operator and writer in each interface, against peers and a plain loop.

    python benchmarks/matrix/run.py [NAME ...] [--kinds ints rows arrays] [--seconds S] [--csv FILE]

Each case runs on 10 elements and on a million (100 for arrays of 1 MB), or on as many as fit in
`--seconds`. Times are per input element, and include building the pipeline.

A peer is timed in the same interface as aiopipe if it supports it, and otherwise in its own.
"""

import argparse
import asyncio
import csv
import functools
import gc
import inspect
import itertools
import operator
import os
import shutil
import tempfile
import time
from collections.abc import AsyncIterable, Iterable
from pathlib import Path

import numpy as np
from call_cases import CALL_CASES
from common import ALL_KINDS, ITEM_FACTORIES, InputData, WriterCase
from file_cases import FILE_CASES
from operator_cases import OPERATOR_CASES
from stream_cases import STREAM_CASES

import aiopipe as ap

# The cases with persistent worker processes are last, so that they cannot disturb the others.
CASES = [*OPERATOR_CASES, *STREAM_CASES, *FILE_CASES, *CALL_CASES]
LARGE_COUNTS = {"ints": 1_000_000, "rows": 1_000_000, "arrays": 100}
SMALL_COUNT = 10
PILOT_COUNTS = {"ints": 1000, "rows": 1000, "arrays": 10}
INDEX_GETTERS = {
    "ints": operator.index,
    "rows": operator.itemgetter("id"),
    "arrays": lambda a: a.item(0),
}
INTERFACES = ("async for", "for", "collect")


@functools.cache
def get_items(kind):
    items = list(map(ITEM_FACTORIES[kind], range(LARGE_COUNTS[kind])))
    gc.collect()
    gc.freeze()  # Otherwise every garbage collection would traverse the inputs.
    return items


@functools.cache
def get_data(kind, count, root):
    directory = Path(root, f"{kind}{count}")
    directory.mkdir()
    return InputData(kind, get_items(kind)[:count], INDEX_GETTERS[kind], directory)


def run_for(elements, interface):
    if interface == "collect":
        return list(elements)
    for _ in elements:
        pass


class Timer:
    """Times implementations. A sync `for` runs outside any event loop, as in a user's script."""

    def __init__(self, runner, root):
        self.runner = runner
        self.root = root

    def measure_once(self, case, implementation, data, interface):
        """Return the duration of one run in seconds and, for `collect`, its elements."""
        if isinstance(case, WriterCase):
            return self._write(case, implementation, data, interface)
        start_time = time.perf_counter()
        elements = implementation(data)
        build_seconds = time.perf_counter() - start_time
        if isinstance(elements, AsyncIterable) and not (
            interface == "for" and isinstance(elements, Iterable)
        ):
            seconds, result = self.runner.run(measure_awaitable(run_async(elements, interface)))
            return build_seconds + seconds, result[0]
        result = run_for(elements, interface)
        return time.perf_counter() - start_time, result

    def _write(self, case, implementation, data, interface):
        path = Path(tempfile.mkdtemp(dir=self.root), "output")
        start_time = time.perf_counter()
        job = implementation(data, path)
        if inspect.isawaitable(job):
            self.runner.run(job)
        else:
            for output_path in filter(Path.is_file, path.parent.rglob("*")):
                with open(output_path, "rb") as file:
                    os.fsync(file.fileno())  # aiopipe's writers also fsync.
        seconds = time.perf_counter() - start_time
        result = list(case.read(path)) if interface == "collect" else None
        shutil.rmtree(path.parent)
        return seconds, result

    def measure_per_element(self, case, implementation, kind, interface, size, budget_seconds):
        """Return the minimum nanoseconds per element, and the element count."""

        def measure_min_seconds(count, seconds):
            data = get_data(kind, count, self.root)
            times = []
            while len(times) < 2 or (sum(times) < seconds and len(times) < 100):
                times.append(self.measure_once(case, implementation, data, interface)[0])
            return min(times)

        if size == "small":
            return measure_min_seconds(SMALL_COUNT, 0.01) / SMALL_COUNT * 1e9, SMALL_COUNT
        # The fixed cost of a run must not stop the count from growing.
        fixed_seconds = measure_min_seconds(SMALL_COUNT, 0) if kind != "arrays" else 0
        count = PILOT_COUNTS[kind]
        seconds = measure_min_seconds(count, 0)
        while count < LARGE_COUNTS[kind] and (seconds - fixed_seconds) * 10 < budget_seconds:
            count *= 10
            seconds = measure_min_seconds(count, 0)
        return seconds / count * 1e9, count


async def run_async(elements, interface):
    if interface == "collect":
        if isinstance(elements, ap.Dataset):
            return await elements.collect()
        return [element async for element in elements]
    async for _ in elements:
        pass


async def measure_awaitable(awaitable):
    start_time = time.perf_counter()
    result = await awaitable
    return time.perf_counter() - start_time, OpaqueList([result])


class OpaqueList(list):
    """A list with a cheap repr, because `asyncio.Runner` formats the result of its task."""

    __repr__ = object.__repr__


def to_plain(value):
    """Convert containers and arrays to plain lists, so that only values are compared."""
    if isinstance(value, dict):
        return {key: to_plain(item) for key, item in sorted(value.items())}
    if isinstance(value, np.ndarray) and value.shape[-1:] == (1 << 18,):
        return to_plain(value[..., 0])
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return list(map(to_plain, value)) if isinstance(value, list | tuple) else value


def verify_outputs(timer, case, kind, implementations):
    data = get_data(kind, PILOT_COUNTS[kind], timer.root)
    normalize = list if isinstance(case, WriterCase) else case.normalize
    results = {
        name: normalize(to_plain(timer.measure_once(case, implementation, data, "collect")[1]))
        for name, implementation in implementations.items()
    }
    if mismatched := [name for name, result in results.items() if result != results["aiopipe"]]:
        raise AssertionError(f"{case.name} on {kind}: {mismatched} differ from aiopipe")


def measure(timer, case, kind, budget_seconds):
    peers = {
        name: run for name, run in case.peers.items() if kind in getattr(run, "kinds", ALL_KINDS)
    }
    verify_outputs(
        timer, case, kind, {"aiopipe": case.with_aiopipe, "": case.hand_written, **peers}
    )
    sample = get_data(kind, SMALL_COUNT, timer.root)

    @functools.cache
    def measure_cost(implementation, interface, size):
        return timer.measure_per_element(
            case, implementation, kind, interface, size, budget_seconds
        )

    def measure_peer(implementation, interface, size):
        """Time a peer. One that supports a single iteration protocol is timed only once."""
        if interface != "collect" and not isinstance(case, WriterCase):
            elements = implementation(sample)
            supports_both = isinstance(elements, Iterable) and isinstance(elements, AsyncIterable)
            interface = interface if supports_both else "for"
        return measure_cost(implementation, interface, size)[0]

    interfaces = ("await",) if isinstance(case, WriterCase) else INTERFACES
    for size, interface in itertools.product(("small", "large"), interfaces):
        nanoseconds, count = measure_cost(case.with_aiopipe, interface, size)
        peer_nanoseconds = {name: measure_peer(run, interface, size) for name, run in peers.items()}
        peer = min(peer_nanoseconds, key=peer_nanoseconds.get, default="")
        yield {
            "case": case.name,
            "kind": kind,
            "elements": count,
            "interface": interface,
            "ns": round(nanoseconds),
            "peer": peer,
            "ratio to peer": round_ratio(peer_nanoseconds[peer] / nanoseconds) if peer else "",
            "ratio to hand": round_ratio(
                measure_peer(case.hand_written, interface, size) / nanoseconds
            ),
        }


def round_ratio(ratio):
    return float(f"{ratio:.2g}")


def print_row(row):
    print("{:<34}{:<7}{:>9,}  {:<10}{:>12,}  {:<11}{:>8}{:>9}".format(*row.values()), flush=True)


def verify_coverage():
    members = [*inspect.getmembers(ap.Dataset), *inspect.getmembers(ap)]
    returns = {name: getattr(m, "__annotations__", {}).get("return") for name, m in members}
    names = {
        name for name in returns if "Dataset[" in str(returns[name]) or name.startswith("write")
    }
    covered = {case.name.split()[0].rstrip(",") for case in CASES}
    if missing := {name for name in names - covered - {"from_graph"} if name[0] != "_"}:
        raise AssertionError(f"the matrix lacks {missing}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help="prefixes of the names of the cases to run")
    parser.add_argument("--kinds", nargs="+", default=ALL_KINDS, choices=ALL_KINDS)
    parser.add_argument("--seconds", type=float, default=0.2)
    parser.add_argument("--csv", type=argparse.FileType("w"))
    options = parser.parse_args()
    rows = []
    verify_coverage()
    print(f"{'':<41}elements  interface   ns/element  best peer    x peer   x hand")
    with tempfile.TemporaryDirectory() as root, asyncio.Runner() as runner:
        for case, kind in itertools.product(CASES, options.kinds):
            if case.name.startswith(tuple(options.names or [""])) and kind in case.kinds:
                for row in measure(Timer(runner, root), case, kind, options.seconds):
                    print_row(row)
                    rows.append(row)
    print("\nThe widest gaps to a peer")
    rows_with_peer = [row for row in rows if row["peer"]]
    rows_with_peer.sort(key=operator.itemgetter("ratio to peer"))
    for row in rows_with_peer[:20]:
        print_row(row)
    if options.csv:
        writer = csv.DictWriter(options.csv, rows[0], lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


if __name__ == "__main__":
    main()
