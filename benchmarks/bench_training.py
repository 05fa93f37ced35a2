"""Data loading in a sync training loop: python benchmarks/bench_training.py [CASE ...]"""

import time
from functools import partial

import numpy as np
from harness import compare, select_cases

import aiopipe as ap

STEP_SECONDS = 0.010
STEP_COUNT = 150
BATCH_SIZE = 16


def double(x):
    return x * 2


def is_not_multiple_of_three(x):
    return x % 3


def bench_plain_for():
    from streamable import stream

    items = list(range(300_000))

    def get_last(batches):
        for batch in batches:  # noqa: B007
            pass
        return batch

    implementations = {
        "aiopipe": lambda: get_last(
            ap.from_iterable(items)
            .map(double)
            .filter(is_not_multiple_of_three)
            .batch(64, collate=list)
        ),
        "streamable": lambda: get_last(
            stream(items).map(double).filter(is_not_multiple_of_three).group(64)
        ),
    }
    compare("plain for: list > map > filter > lists of 64", implementations, elements=len(items))


class Images:
    """A map-style dataset that simulates 0.2 ms of I/O and a normalization for each image."""

    def __len__(self):
        return STEP_COUNT * BATCH_SIZE

    def __getitem__(self, index):
        time.sleep(0.0002)
        return np.full((3, 32, 32), index % 256, np.uint8) / np.float32(255)


def make_aiopipe_loader(prefetch=True):
    from aiopipe.torch import collate

    batches = ap.from_iterable(Images()).batch(BATCH_SIZE, collate=collate)
    return batches.prefetch(4) if prefetch else batches


def make_data_loader(worker_count):
    from torch.utils.data import DataLoader

    context = "fork" if worker_count else None  # The fastest start method.
    return DataLoader(
        Images(), BATCH_SIZE, num_workers=worker_count, multiprocessing_context=context
    )


def bench_waiting():
    """Print the fraction of time, from the first batch to the last, spent waiting for data."""
    import torch

    torch.set_num_threads(1)
    weights = torch.ones(256, 256)

    def compute_step():
        deadline = time.perf_counter() + STEP_SECONDS
        while time.perf_counter() < deadline:
            weights @ weights

    loaders = {
        "aiopipe": make_aiopipe_loader,
        "aiopipe without prefetch": partial(make_aiopipe_loader, prefetch=False),
        "DataLoader, 1 worker": partial(make_data_loader, 1),
        "DataLoader, 2 workers": partial(make_data_loader, 2),
    }
    steps = {
        "waits for a device": partial(time.sleep, STEP_SECONDS),
        "computes on the CPU": compute_step,
    }
    totals = set()
    for title, step in steps.items():
        print(f"\ntime spent waiting for data, with a 10 ms step that {title}")
        for name, loader in loaders.items():
            spans = []
            total = 0.0
            for batch in loader():
                start_time = time.perf_counter()
                total += float(batch[-1, 0, 0, 0])
                step()
                spans.append((start_time, time.perf_counter()))
            step_seconds = sum(end - start_time for start_time, end in spans)
            print(
                f"  {name:<28}{1 - step_seconds / (spans[-1][1] - spans[0][0]):>8.2%}", flush=True
            )
            totals.add(total)
    assert len(totals) == 1, totals


def bench_first_batch():
    """Time from the loader's construction to its first batch. Shutdown is not timed."""
    loaders = {
        "aiopipe": make_aiopipe_loader,
        "DataLoader, 1 worker": partial(make_data_loader, 1),
        "DataLoader, 2 workers": partial(make_data_loader, 2),
    }
    min_seconds = dict.fromkeys(loaders, float("inf"))
    totals = set()
    for _ in range(5):
        for name, loader in loaders.items():
            start_time = time.perf_counter()
            iterator = iter(loader())
            batch = next(iterator)
            min_seconds[name] = min(min_seconds[name], time.perf_counter() - start_time)
            totals.add(float(batch.sum()))
            del iterator
            time.sleep(0.05)
    assert len(totals) == 1, totals
    print("\ntime to the first batch")
    for name, seconds in min_seconds.items():
        print(f"  {name:<28}{seconds * 1e3:>8.1f} ms")


if __name__ == "__main__":
    for case in select_cases(bench_plain_for, bench_waiting, bench_first_batch):
        case()
