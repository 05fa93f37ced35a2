"""The time to import, build, start, save and restore: python benchmarks/bench_startup.py"""

import os
import subprocess
import sys
import tempfile

from harness import measure_call

import aiopipe as ap

IMPORT_SCRIPT = """
import time, asyncio, anyio.to_thread, msgpack, numpy
start_time = time.perf_counter()
import aiopipe
print(time.perf_counter() - start_time)
"""


def bench_import():
    """Time the import from cached bytecode, as after an installation."""
    with tempfile.TemporaryDirectory() as cache_directory:
        env = {**os.environ, "PYTHONPYCACHEPREFIX": cache_directory, "PYTHONDONTWRITEBYTECODE": ""}
        runs = (
            subprocess.check_output([sys.executable, "-c", IMPORT_SCRIPT], env=env)
            for _ in range(8)
        )
        print(f"import aiopipe, beyond its dependencies: {min(map(float, runs)) * 1e3:.0f} ms")


def build_aiopipe():
    return ap.range(10**6).shuffle(seed=0).map(abs).filter(bool).batch(32)


def build_grain():
    import grain

    shuffled = grain.MapDataset.range(10**6).shuffle(seed=0).map(abs).filter(bool)
    return shuffled.to_iter_dataset(grain.ReadOptions(0, 0)).batch(32)


def print_timings(name, build, save, restore):
    ds = build()
    iterator = iter(ds)
    next(iterator)
    state = save(iterator)
    steps = [build, lambda: next(iter(ds)), lambda: save(iterator), lambda: restore(ds, state)]
    times = (min(measure_call(step)[0] for _ in range(9)) for step in steps)
    print(f"  {name:<10}" + "".join(f"{seconds * 1e6:>14,.0f}" for seconds in times))


def restore_grain(ds, state):
    iterator = iter(ds)
    iterator.set_state(state)
    return next(iterator)


if __name__ == "__main__":
    bench_import()
    print("\nrange > shuffle > map > filter > batch, in microseconds; a restore includes one batch")
    print(f"  {'':<10}" + "".join(f"{h:>14}" for h in ("build", "first batch", "save", "restore")))
    print_timings(
        "aiopipe",
        build_aiopipe,
        lambda it: it.checkpoint(),
        lambda ds, blob: next(ds.iterator(blob)),
    )
    print_timings("Grain", build_grain, lambda it: it.get_state(), restore_grain)
