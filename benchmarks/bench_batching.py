"""Batching, padding and packing, compared with tf.data, Grain and the PyTorch DataLoader.

    python benchmarks/bench_batching.py [CASE ...]

Pipeline construction is not timed. tf.data receives tensors, and the others receive rows.
"""

import collections
import functools
import itertools

import numpy as np
from harness import compare, measure_call, select_cases

import aiopipe as ap

ELEMENT_COUNT = 40_960
BATCH_SIZE = 64
ROW_LENGTH = 1024
BIN_COUNT = 32
ROUND_COUNT = 5


@functools.cache
def get_sequences():
    rng = np.random.default_rng(0)
    return [rng.integers(1, 50_000, n, np.int32) for n in rng.integers(8, 256, ELEMENT_COUNT)]


@functools.cache
def get_columns():
    rng = np.random.default_rng(0)
    return {
        "x": rng.random((ELEMENT_COUNT, 16), np.float32),
        "y": np.arange(ELEMENT_COUNT),
        "w": rng.random(ELEMENT_COUNT),
    }


def make_rows():
    x, y, w = get_columns().values()
    return [{"x": x, "y": y, "w": w} for x, y, w in zip(x, y.tolist(), w.tolist(), strict=True)]


def compare_datasets(title, leaf, datasets):
    """Time each dataset while counting the values of `leaf` that are not padding."""

    def count_values(ds):
        return sum(np.count_nonzero(np.asarray(element[leaf])) for element in ds)

    runs = {name: functools.partial(count_values, ds) for name, ds in datasets.items()}
    compare(title, runs, elements=ELEMENT_COUNT, rounds=ROUND_COUNT)


def make_grain_dataset(rows):
    import grain

    no_threads = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
    return grain.MapDataset.source(rows).to_iter_dataset(no_threads)


def bench_stack():
    from torch.utils.data import DataLoader

    rows = make_rows()
    compare_datasets(
        f"dict rows > batch({BATCH_SIZE})",
        "y",
        {
            "aiopipe": ap.from_iterable(rows).batch(BATCH_SIZE),
            "Grain": make_grain_dataset(rows).batch(BATCH_SIZE),
            "DataLoader": DataLoader(rows, BATCH_SIZE),
        },
    )


def bench_pad():
    import tensorflow as tf
    import torch
    from torch.nn.utils.rnn import pad_sequence

    def collate(rows):
        return {"x": pad_sequence([row["x"] for row in rows], batch_first=True)}

    ragged = tf.RaggedTensor.from_row_lengths(
        np.concatenate(get_sequences()), list(map(len, get_sequences()))
    )
    cached = tf.data.Dataset.from_tensor_slices(ragged).map(lambda x: {"x": x}).cache()
    cached.reduce(0, lambda count, _: count + 1)
    tensors = [{"x": torch.from_numpy(x)} for x in get_sequences()]
    compare_datasets(
        f"arrays of 8 to 255 tokens > padded batches of {BATCH_SIZE}",
        "x",
        {
            "aiopipe": ap.from_iterable([{"x": x} for x in get_sequences()]).batch(
                BATCH_SIZE, collate=ap.pad()
            ),
            "tf.data, from its cache": cached.padded_batch(BATCH_SIZE),
            "DataLoader": torch.utils.data.DataLoader(tensors, BATCH_SIZE, collate_fn=collate),
        },
    )


def bench_pad_lists():
    import torch
    from torch.nn.utils.rnn import pad_sequence

    def collate(rows):
        tensors = [torch.from_numpy(np.fromiter(row["x"], np.int64, len(row["x"]))) for row in rows]
        return {"x": pad_sequence(tensors, batch_first=True)}

    rows = [{"x": x.tolist()} for x in get_sequences()]
    compare_datasets(
        f"lists of 8 to 255 tokens > padded batches of {BATCH_SIZE}",
        "x",
        {
            "aiopipe": ap.from_iterable(rows).batch(BATCH_SIZE, collate=ap.pad()),
            "DataLoader": torch.utils.data.DataLoader(rows, BATCH_SIZE, collate_fn=collate),
        },
    )


def bench_pack():
    from grain.experimental import ConcatThenSplitIterDataset

    rows = [{"x": x} for x in get_sequences()]
    compare_datasets(
        f"concatenate and split into rows of {ROW_LENGTH}",
        "x",
        {
            "aiopipe": ap.from_iterable(rows).pack(ROW_LENGTH),
            "Grain": ConcatThenSplitIterDataset(
                make_grain_dataset(rows), length_struct={"x": ROW_LENGTH}
            ),
        },
    )


def bench_first_fit():
    from grain.experimental import FirstFitPackIterDataset

    rows = [{"x": x} for x in get_sequences()]
    datasets = {
        "aiopipe": ap.from_iterable(rows).pack(ROW_LENGTH, "first_fit", bins=BIN_COUNT),
        "Grain": FirstFitPackIterDataset(
            make_grain_dataset(rows),
            length_struct={"x": ROW_LENGTH},
            num_packing_bins=BIN_COUNT,
            shuffle_bins=False,
        ),
    }
    counts = ", ".join(f"{name} {sum(1 for _ in ds)}" for name, ds in datasets.items())
    compare_datasets(
        f"first fit into {BIN_COUNT} bins of {ROW_LENGTH} (rows: {counts})", "x", datasets
    )


def bench_rebatch():
    import tensorflow as tf
    from grain.experimental import RebatchIterDataset

    slices = tf.data.Dataset.from_tensor_slices(get_columns()).batch(256)
    compare_datasets(
        f"arrays > batch(256) > unbatch > batch({BATCH_SIZE})",
        "y",
        {
            "aiopipe": ap.from_arrays(get_columns()).batch(256).unbatch().batch(BATCH_SIZE),
            "aiopipe, from dict rows": ap.from_iterable(make_rows())
            .batch(256)
            .unbatch()
            .batch(BATCH_SIZE),
            "tf.data": slices.unbatch().batch(BATCH_SIZE),
            "tf.data rebatch": slices.rebatch(BATCH_SIZE),
            "Grain rebatch": RebatchIterDataset(
                make_grain_dataset(make_rows()).batch(256), BATCH_SIZE
            ),
        },
    )


def bench_window():
    """The cost of a window should depend on its size, and not on its stride."""
    count = 20_000
    print("\na stream > window(size, shift=1, stride)")
    for size, stride in (8, 1), (8, 100), (8, 10_000), (64, 1), (512, 1):
        windows = ap.from_iterable(itertools.count).window(size, 1, stride).iterator()
        next(windows)
        read = functools.partial(collections.deque, maxlen=0)
        seconds = min(
            measure_call(functools.partial(read, itertools.islice(windows, count)))[0]
            for _ in range(ROUND_COUNT)
        )
        print(f"  size {size:<4} stride {stride:<11,}{seconds / count * 1e9:>14,.0f} ns per window")


if __name__ == "__main__":
    cases = select_cases(
        bench_stack,
        bench_pad,
        bench_pad_lists,
        bench_pack,
        bench_first_fit,
        bench_rebatch,
        bench_window,
    )
    for case in cases:
        case()
