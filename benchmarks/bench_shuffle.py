"""The shuffle buffer, compared with peers: python benchmarks/bench_shuffle.py [CASE ...]"""

import itertools
import random
import tempfile

import numpy as np
from harness import compare, select_cases

import aiopipe as ap

BUFFER_SIZE = 10_000
BATCH_SIZE = 128


def make_rows(count):
    return [
        {"id": index, "score": index / 2, "features": np.full(16, index, np.float32)}
        for index in range(count)
    ]


def to_columns(rows):
    return {key: np.array([row[key] for row in rows]) for key in rows[0]}


def sum_ids(batches):
    """Return a sum that does not depend on a library's shuffle order."""
    return sum(int(batch["id"].sum()) for batch in batches)


def bench_rows():
    import grain
    import tensorflow as tf
    import torch

    data = make_rows(50_000)
    slices = tf.data.Dataset.from_tensor_slices(to_columns(data))

    def with_aiopipe():
        return sum_ids(ap.from_iterable(data).shuffle(BUFFER_SIZE, seed=0).batch(BATCH_SIZE))

    def tf_from_columns():  # The fastest variant. Conversion to columns is not timed.
        return sum_ids(slices.shuffle(BUFFER_SIZE, seed=0).batch(BATCH_SIZE).as_numpy_iterator())

    def tf_from_rows():
        source = tf.data.Dataset.from_tensor_slices(to_columns(data))
        return sum_ids(source.shuffle(BUFFER_SIZE, seed=0).batch(BATCH_SIZE).as_numpy_iterator())

    def with_grain():
        source = grain.MapDataset.source(data).to_iter_dataset(grain.ReadOptions(0, 0))
        shuffled = grain.experimental.WindowShuffleIterDataset(
            source, window_size=BUFFER_SIZE, seed=0
        )
        return sum_ids(shuffled.batch(BATCH_SIZE))

    def with_torch():
        source = torch.utils.data.datapipes.iter.IterableWrapper(data, deepcopy=False)
        shuffled = source.shuffle(buffer_size=BUFFER_SIZE)
        return sum_ids(torch.utils.data.DataLoader(shuffled, BATCH_SIZE, shuffle=True))

    def with_plain_loop():
        def shuffled(buffer):
            for row in data[BUFFER_SIZE:]:
                slot = int(random.random() * BUFFER_SIZE)
                yield buffer[slot]
                buffer[slot] = row
            random.shuffle(buffer)
            yield from buffer

        order = list(shuffled(data[:BUFFER_SIZE]))
        return sum_ids(
            to_columns(order[start : start + BATCH_SIZE])
            for start in range(0, len(order), BATCH_SIZE)
        )

    implementations = {
        "aiopipe": with_aiopipe,
        "tf.data, from rows": tf_from_rows,
        "tf.data, from ready columns": tf_from_columns,
        "Grain": with_grain,
        "DataLoader": with_torch,
        "by hand": with_plain_loop,
    }
    compare("dict rows > shuffle buffer > batch", implementations, elements=len(data), rounds=4)


def bench_saving():
    import tensorflow as tf

    data = make_rows(2 * BUFFER_SIZE)
    ds = ap.from_iterable(data).shuffle(BUFFER_SIZE, seed=0)
    iterator = ds.iterator()
    # Rows are generated, because tf.data would save an in-memory source in its checkpoint.
    slices = tf.data.Dataset.range(len(data)).map(
        lambda index: {
            "id": index,
            "score": tf.cast(index, tf.float64) / 2,
            "features": tf.fill([16], tf.cast(index, tf.float32)),
        }
    )
    tf_iterator = iter(slices.shuffle(BUFFER_SIZE, seed=0))
    next(iterator)
    next(tf_iterator)
    checkpoint = tf.train.Checkpoint(iterator=tf_iterator)

    with tempfile.TemporaryDirectory() as directory:

        def with_aiopipe():
            with open(f"{directory}/aiopipe", "w+b") as file:
                file.write(iterator.checkpoint())
                file.seek(0)
                return sorted(next(ds.iterator(file.read())))

        def with_tf():
            checkpoint.read(checkpoint.write(f"{directory}/tf")).assert_consumed()
            return sorted(next(tf_iterator))

        title = f"saving to a file and restoring a buffer of {BUFFER_SIZE:,} dict rows"
        compare(
            title, {"aiopipe": with_aiopipe, "tf.data": with_tf}, elements=BUFFER_SIZE, rounds=5
        )


def bench_sizes():
    """Time a full buffer. The hand-written loop shows the cost of CPU cache misses alone."""

    def with_plain_loop(size):
        buffer = list(range(size))
        draw = random.random
        for element in itertools.count(size):
            slot = int(draw() * size)
            yield buffer[slot]
            buffer[slot] = element

    def make_counter(stream):
        next(stream)
        return lambda: sum(1 for _ in itertools.islice(stream, count))

    count = 200_000
    for size in (10, 1000, 10_000, 100_000, 1_000_000):
        iterator = iter(ap.count().shuffle(size, seed=0))
        runs = {"aiopipe": make_counter(iterator), "by hand": make_counter(with_plain_loop(size))}
        compare(f"a shuffle buffer of {size:,}", runs, elements=count, rounds=4)


if __name__ == "__main__":
    for case in select_cases(bench_rows, bench_saving, bench_sizes):
        case()
