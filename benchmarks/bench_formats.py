"""Readers of binary formats, compared with tf.data, Hugging Face datasets and webdataset.

    python benchmarks/bench_formats.py [CASE ...]

Every implementation yields each row to Python. The peers are fastest when they read batches, which
Python then splits into rows.
"""

import asyncio
import io
import os
import random
import tarfile
import tempfile
from pathlib import Path

import numpy as np
from harness import compare, select_cases

import aiopipe as ap

os.environ.update(HF_HUB_OFFLINE="1", HF_DATASETS_OFFLINE="1", TF_CPP_MIN_LOG_LEVEL="3")


def make_row(n):
    return {"id": n, "score": n / 4, "text": f"row {n} " * 12, "tokens": list(range(n, n + 16))}


def make_aiopipe_implementations(ds, measure):
    async def run_async():
        total = 0
        async for element in ds:
            total += measure(element)
        return total

    return {"aiopipe, for": lambda: sum(map(measure, ds)), "aiopipe, async for": run_async}


def write_records(path, count, size):
    rng = random.Random(0)
    records = ap.range(count).map(lambda n: rng.randbytes(size + n % 50))
    asyncio.run(records.write_tfrecord(path))


def write_rows(path, count):
    asyncio.run(ap.range(count).map(make_row).write_parquet(path, compression="snappy"))


def write_samples(path, count, size=5000):
    with tarfile.open(path, "w") as archive:
        for n in range(count):
            for suffix, content in (("jpg", bytes(size + n % 50)), ("cls", b"7")):
                info = tarfile.TarInfo(f"{n:08d}.{suffix}")
                info.size = len(content)
                info.mtime = 1.5  # A fractional mtime adds pax headers, as webdataset does.
                archive.addfile(info, io.BytesIO(content))


def bench_tfrecord(directory):
    import tensorflow as tf

    for count, size, batch in ((200_000, 100, 4096), (1000, 100_000, 16)):
        path = f"{directory}/{size}.tfrecord"
        write_records(path, count, size)
        batches = tf.data.TFRecordDataset(path, buffer_size=1 << 20).batch(batch).prefetch(2)

        def peer(batches=batches):
            return sum(sum(map(len, batch)) for batch in batches.as_numpy_iterator())

        implementations = {
            **make_aiopipe_implementations(ap.read_tfrecord(path), len),
            "tf.data, batched": peer,
        }
        compare(f"TFRecord, {size:,} bytes each", implementations, elements=count, rounds=5)


def bench_example(directory, count=50_000):
    import tensorflow as tf

    path = f"{directory}/examples"
    asyncio.run(ap.range(count).map(make_row).write_tfrecord(path))
    shapes = {
        "id": (np.int64, ()),
        "score": (np.float32, ()),
        "text": (bytes, ()),
        "tokens": (np.int64, (16,)),
    }
    features = {
        name: tf.io.FixedLenFeature(shape, tf.string if dtype is bytes else dtype)
        for name, (dtype, shape) in shapes.items()
    }
    batches = tf.data.TFRecordDataset(path, buffer_size=1 << 20).batch(2048)
    batches = batches.map(lambda batch: tf.io.parse_example(batch, features)).prefetch(2)

    def measure(row):
        return int(row["id"]) + len(row["text"]) + len(row["tokens"])

    def peer():
        return sum(sum(map(measure, iter_rows(batch))) for batch in batches.as_numpy_iterator())

    ds = ap.read_tfrecord(path, example={name: ap.Spec(*spec) for name, spec in shapes.items()})
    implementations = {**make_aiopipe_implementations(ds, measure), "tf.data, batched": peer}
    compare("tf.train.Example, 4 features", implementations, elements=count, rounds=5)


def iter_rows(batch):
    return (dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True))


def bench_parquet(directory, count=100_000):
    import datasets
    import pyarrow.parquet as pq

    write_rows(f"{directory}/rows", count)
    (path,) = map(str, Path(directory, "rows").iterdir())
    streaming = datasets.IterableDataset.from_parquet(path, cache_dir=directory)

    def measure(row):
        return row["id"] + len(row["text"]) + len(row["tokens"])

    implementations = {
        **make_aiopipe_implementations(ap.read_parquet(path), measure),
        "datasets, rows": lambda: sum(map(measure, streaming)),
        "datasets, batched": lambda: sum(
            sum(map(measure, iter_rows(batch))) for batch in streaming.iter(1024)
        ),
        "pyarrow, to_pylist": lambda: sum(
            sum(map(measure, batch.to_pylist()))
            for batch in pq.ParquetFile(path).iter_batches(1024)
        ),
    }
    compare("Parquet, 4 columns", implementations, elements=count, rounds=3)


def bench_tar(directory, count=4000):
    import webdataset

    path = f"{directory}/shard.tar"
    write_samples(path, count)
    peer = webdataset.WebDataset(path, shardshuffle=False)

    def measure(sample):
        return len(sample["jpg"])

    implementations = {
        **make_aiopipe_implementations(ap.read_tar(path), measure),
        "webdataset": lambda: sum(map(measure, peer)),
    }
    compare("WebDataset, 2 files a sample", implementations, elements=count, rounds=3)


def run_cases(*cases):
    for case in select_cases(*cases):
        with tempfile.TemporaryDirectory() as directory:
            case(directory)


if __name__ == "__main__":
    run_cases(bench_tfrecord, bench_example, bench_parquet, bench_tar)
