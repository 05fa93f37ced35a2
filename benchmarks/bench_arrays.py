"""Batching of arrays, compared with peers and numpy.

    python benchmarks/bench_arrays.py [CASE ...] [--numpy-only]

The cases are the keys of `CASES`. Times are per row or window. Each peer reads one row or window at
a time, as its documentation recommends; the variants named "by index batches" use one numpy gather
per batch instead.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from harness import compare
from numpy.lib.stride_tricks import sliding_window_view

import aiopipe as ap

ROW_COUNT = 30_000
WIDTH = 16
WINDOW_SIZE = 32
BATCH_SIZE = 128
WINDOW_COUNT = ROW_COUNT - WINDOW_SIZE + 1
DATA = np.random.default_rng(0).integers(0, 100, (ROW_COUNT, WIDTH)).astype(np.float32)


def load_memory_map():
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        np.save(path := Path(directory, "rows.npy"), DATA)
        return np.load(path, mmap_mode="r")


def make_dict_data():
    return {"x": DATA, "y": np.arange(ROW_COUNT)}


# Each case has a data factory, whether to apply `window`, and the step before `batch`.
CASES = {
    "windows": (lambda: DATA, True, None),
    "windows-skip": (lambda: DATA, True, "skip"),
    "windows-take": (lambda: DATA, True, "take"),
    "windows-shard": (lambda: DATA, True, "shard"),
    "windows-repeat": (lambda: DATA, True, "repeat"),
    "windows-shuffle": (lambda: DATA, True, "shuffle"),
    "windows-dict": (make_dict_data, True, None),
    "windows-mapped": (load_memory_map, True, None),
    "shuffle": (lambda: DATA, False, "shuffle"),
    "shuffle-dict": (make_dict_data, False, "shuffle"),
    "shuffle-mapped": (load_memory_map, False, "shuffle"),
}
STEP_ARGUMENTS = {None: (), "skip": (1000,), "take": (20_000,), "shard": (2, 1), "repeat": (2,)}
INDICES = {
    None: np.arange,
    "skip": lambda n: np.arange(1000, n),
    "take": lambda n: np.arange(20_000),
    "shard": lambda n: np.arange(1, n, 2),
    "repeat": lambda n: np.tile(np.arange(n), 2),
    "shuffle": lambda n: np.random.default_rng(0).permutation(n),
}


def map_leaves(fn, data):
    return {key: fn(array) for key, array in data.items()} if isinstance(data, dict) else fn(data)


def summarize_batches(batches):
    """Return the batch sizes and a sum, which do not depend on a library's shuffle order."""
    samples = []
    for batch in batches:
        array = np.asarray(batch["x"] if isinstance(batch, dict) else batch)
        samples.append(array.reshape(len(array), -1)[:, -1].copy())
    return list(map(len, samples)), np.concatenate(samples).sum(dtype=np.float64)


def count_batches(batches):
    return sum(1 for _ in batches)


def make_local_implementations(data, windowed, step):
    length = WINDOW_COUNT if windowed else ROW_COUNT

    def with_aiopipe():
        ds = ap.from_arrays(data)
        ds = ds.window(WINDOW_SIZE, 1, drop_remainder=True) if windowed else ds
        if step:
            ds = (
                ds.shuffle(seed=0)
                if step == "shuffle"
                else getattr(ds, step)(*STEP_ARGUMENTS[step])
            )
        return ds.batch(BATCH_SIZE)

    def with_plain_loop():
        gather = make_gather(data, windowed)
        order = INDICES[step](length)
        return (
            gather(order[start : start + BATCH_SIZE]) for start in range(0, len(order), BATCH_SIZE)
        )

    return {"aiopipe": with_aiopipe, "numpy by hand": with_plain_loop}


def make_gather(data, windowed):
    """Return a gather function: `take` for rows, or indexing of `sliding_window_view`."""
    arrays = map_leaves(np.asarray, data)
    if not windowed:
        return lambda index: map_leaves(lambda array: array.take(index, 0), arrays)
    views = map_leaves(
        lambda array: np.moveaxis(sliding_window_view(array, WINDOW_SIZE, 0), -1, 1), arrays
    )
    return lambda index: map_leaves(lambda view: view[index], views)


def make_peer_implementations(data, windowed, step):
    import grain
    import tensorflow as tf
    import torch

    length = WINDOW_COUNT if windowed else ROW_COUNT
    tensors = map_leaves(tf.constant, data)
    gather = make_gather(data, windowed)
    torch_data = map_leaves(lambda array: torch.from_numpy(np.array(array)), data)

    class ItemSource:
        def __init__(self, arrays):
            self.arrays = arrays

        def __len__(self):
            return length

        def __getitem__(self, start):
            return map_leaves(
                lambda array: array[start : start + WINDOW_SIZE] if windowed else array[start],
                self.arrays,
            )

    class BatchSource:
        __getitem__ = staticmethod(gather)

    def apply_tf_step(ds):
        if step == "shuffle":
            return ds.shuffle(length, seed=0)
        return getattr(ds, step)(*STEP_ARGUMENTS[step]) if step else ds

    def tf_gather(index):
        index = index[:, None] + tf.range(WINDOW_SIZE, dtype=tf.int64) if windowed else index
        return map_leaves(lambda tensor: tf.gather(tensor, index), tensors)

    if windowed:  # As in Keras's timeseries_dataset_from_array; `window` is much slower.
        by_row = apply_tf_step(tf.data.Dataset.range(length)).map(
            lambda start: map_leaves(lambda tensor: tensor[start : start + WINDOW_SIZE], tensors)
        )
    else:
        by_row = apply_tf_step(tf.data.Dataset.from_tensor_slices(tensors))
    by_index = apply_tf_step(tf.data.Dataset.range(length)).batch(BATCH_SIZE).map(tf_gather)

    def with_grain():
        ds = grain.MapDataset.source(ItemSource(map_leaves(np.asarray, data)))
        slices = {"skip": slice(1000, None), "take": slice(20_000), "shard": slice(1, None, 2)}
        ds = ds[slices[step]] if step in slices else ds.repeat(2) if step == "repeat" else ds
        ds = ds.shuffle(seed=0) if step == "shuffle" else ds
        return ds.batch(BATCH_SIZE).to_iter_dataset(grain.ReadOptions(0, 0))

    def with_data_loader():
        return torch.utils.data.DataLoader(
            ItemSource(torch_data), BATCH_SIZE, sampler=INDICES[step](length).tolist()
        )

    def with_data_loader_by_index():
        order = INDICES[step](length)
        batches = np.split(order, range(BATCH_SIZE, len(order), BATCH_SIZE))
        return torch.utils.data.DataLoader(BatchSource(), batch_size=None, sampler=batches)

    return {
        "tf.data": lambda: by_row.batch(BATCH_SIZE).prefetch(2),
        "Grain": with_grain,
        "DataLoader": with_data_loader,
        "tf.data by index batches": lambda: by_index.prefetch(2),
        "DataLoader by index batches": with_data_loader_by_index,
    }


def main(names, is_numpy_only):
    for name in names:
        make_data, windowed, step = CASES[name]
        data = make_data()
        builders = make_local_implementations(data, windowed, step) | (
            {} if is_numpy_only else make_peer_implementations(data, windowed, step)
        )
        expected = summarize_batches(builders["aiopipe"]())
        for label, build in builders.items():
            assert summarize_batches(build()) == expected, label
        runs = {
            label: lambda build=build: count_batches(build()) for label, build in builders.items()
        }
        compare(name, runs, elements=sum(expected[0]), rounds=25 if is_numpy_only else 3)


if __name__ == "__main__":
    main(
        [name for name in sys.argv[1:] if name != "--numpy-only"] or CASES,
        "--numpy-only" in sys.argv,
    )
