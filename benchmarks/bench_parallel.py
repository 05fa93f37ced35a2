"""`parallel` beside other multiprocess loaders.

    python benchmarks/bench_parallel.py [--workers N] [--scale X] [--only-torch] [CASE ...]

Each time covers one whole run: construction, start-up and every epoch. Imports of the parent are
excluded. "aiopipe" includes the start of the fork server, as the first `parallel` of a program
does, and "aiopipe, server running" is any later one. The work grows with `--workers` and `--scale`.
"""

import argparse
import compileall
import functools
import mmap
import multiprocessing
import os
import statistics
import sys
import tempfile
import time

import numpy as np
from harness import compare, select_cases
from parallel_workloads import (
    IMAGE_SHAPE,
    DecodedImages,
    FloatImages,
    TokenizedTexts,
)

import aiopipe as ap

BATCH_SIZE = 32
FORK = multiprocessing.get_context("fork")


def create_aiopipe_loader(rows):
    return ap.range(len(rows)).map(rows.__getitem__).batch(BATCH_SIZE).parallel(options.workers)


def create_first_aiopipe_loader(rows):
    os.environ["BENCHMARK_RUN_ID"] = str(time.time_ns())  # A new environment needs a new server.
    return create_aiopipe_loader(rows)


def create_data_loader(rows):
    from torch.utils.data import DataLoader

    return DataLoader(
        rows,
        BATCH_SIZE,
        num_workers=options.workers,
        multiprocessing_context="fork",
        persistent_workers=True,
    )


def create_grain_loader(rows):
    import grain

    batches = grain.MapDataset.source(rows).to_iter_dataset(grain.ReadOptions(0, 0))
    # Grain gives each worker every n-th row, so its batches have the same rows in another order.
    return batches.batch(BATCH_SIZE).mp_prefetch(grain.MultiprocessingOptions(options.workers))


class SpdlLoader:
    """Threads, which is SPDL's design: these workloads release the GIL for most of their time."""

    def __init__(self, rows):
        self.rows = rows

    def load_batch(self, start):
        return np.stack([self.rows[index] for index in range(start, start + BATCH_SIZE)])

    def __iter__(self):
        from spdl.pipeline import PipelineBuilder

        pipeline = (
            PipelineBuilder()
            .add_source(range(0, len(self.rows), BATCH_SIZE))
            .pipe(self.load_batch, concurrency=options.workers, output_order="input")
            .add_sink(2 * options.workers)
            .build(num_threads=options.workers)
        )
        with pipeline.auto_stop():
            yield from pipeline


class SharedRing:
    """Forked workers that stack into a ring of shared slots. A batch is valid for one step."""

    slot_count = 3

    def __init__(self, rows):
        self.rows = rows

    def fill_slots(self, worker, slots, free, filled):
        starts = range(worker * BATCH_SIZE, len(self.rows), options.workers * BATCH_SIZE)
        for step, start in enumerate(starts):
            batch = [self.rows[index] for index in range(start, start + BATCH_SIZE)]
            free.acquire()
            np.stack(batch, out=slots[step % self.slot_count])
            filled.release()

    def __iter__(self):
        shape = (self.slot_count, BATCH_SIZE, *IMAGE_SHAPE)
        rings = [
            (
                np.ndarray(shape, np.float32, mmap.mmap(-1, 4 * np.prod(shape))),
                FORK.Semaphore(self.slot_count),
                FORK.Semaphore(0),
            )
            for _ in range(options.workers)
        ]
        processes = [
            FORK.Process(target=self.fill_slots, args=(worker, *ring))
            for worker, ring in enumerate(rings)
        ]
        for process in processes:
            process.start()
        for index in range(len(self.rows) // BATCH_SIZE):
            step, worker = divmod(index, options.workers)
            slots, free, filled = rings[worker]
            filled.acquire()
            yield slots[step % self.slot_count]
            free.release()
        for process in processes:
            process.join()


def get_loader_factories():
    factories = {
        "aiopipe": create_first_aiopipe_loader,
        "aiopipe, server running": create_aiopipe_loader,
        "DataLoader": create_data_loader,
    }
    if not options.only_torch:
        factories |= {"Grain": create_grain_loader, "SPDL": SpdlLoader}
    return factories


def count_rows(batches_per_worker):
    return max(1, round(batches_per_worker * options.scale)) * options.workers * BATCH_SIZE


def compare_loaders(title, rows, factories):
    """Compare whole runs. The consumer reads one value of each page, as a device copy would."""
    parent_cores = {}

    def run_loader(name):
        start_time = time.perf_counter()
        start_cpu_time = time.process_time()
        total = 0
        for batch in factories[name](rows):
            values = np.asarray(batch).reshape(BATCH_SIZE, -1)
            total += int(values[:, :: mmap.PAGESIZE // values.itemsize].sum(dtype=np.float64))
        cpu_seconds = time.process_time() - start_cpu_time
        parent_cores[name] = cpu_seconds / (time.perf_counter() - start_time)
        return total

    implementations = {name: functools.partial(run_loader, name) for name in factories}
    title = f"{title}, {options.workers} workers"
    compare(title, implementations, elements=len(rows), rounds=options.rounds)
    print("  parent's cores:", ", ".join(f"{name} {n:.2f}" for name, n in parent_cores.items()))


def bench_floats():
    factories = get_loader_factories()
    if not options.only_torch:
        factories["hand-written ring"] = SharedRing
    compare_loaders("19 MB float batches", FloatImages(count_rows(120)), factories)


def bench_tokenize():
    with tempfile.TemporaryDirectory() as directory:
        rows = TokenizedTexts(count_rows(60), directory)
        compare_loaders("tokenize text", rows, get_loader_factories())


def bench_jpeg():
    compare_loaders("decode JPEG", DecodedImages(count_rows(25)), get_loader_factories())


def bench_second_epoch():
    """The median time from the start of a later epoch to its first batch."""
    row_count = 2 * options.workers * BATCH_SIZE
    for title, rows in [("float", FloatImages(row_count)), ("JPEG", DecodedImages(row_count))]:
        print(f"\nfirst {title} batch of a later epoch, {options.workers} workers")
        loaders = {"aiopipe": create_aiopipe_loader(rows), "DataLoader": create_data_loader(rows)}
        delays = {name: [] for name in loaders}
        totals = set()
        for _ in range(8):
            for name, loader in loaders.items():
                start_time = time.perf_counter()
                iterator = iter(loader)
                first = next(iterator)
                delays[name].append(time.perf_counter() - start_time)
                totals.add((int(np.asarray(first).sum(dtype=np.float64)), sum(1 for _ in iterator)))
        assert len(totals) == 1, totals
        for name, seconds in delays.items():
            print(f"  {name:<28}{statistics.median(seconds[1:]) * 1e3:>8.1f} ms")


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--scale", type=float, default=1, help="multiplies the number of rows")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--only-torch", action="store_true", help="compare with DataLoader only")
    parsed, sys.argv[1:] = parser.parse_known_args()
    return parsed


if __name__ == "__main__":
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    options = parse_options()
    compileall.compile_dir(ap.__path__[0], quiet=1)  # As installed, or each worker would compile.
    import torch.utils.data  # noqa: F401  # Import the peers before anything is timed.

    if not options.only_torch:
        import grain  # noqa: F401
        import spdl.pipeline  # noqa: F401
        from absl import flags

        flags.FLAGS.mark_as_parsed()
    for case in select_cases(bench_floats, bench_tokenize, bench_jpeg, bench_second_epoch):
        case()
