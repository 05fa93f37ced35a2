"""Text readers, remote files and memory use, compared with Hugging Face datasets and tf.data.

    python benchmarks/bench_readers.py [CASE ...]

Every implementation yields each row to Python. The peers are fastest when they read batches, which
Python then splits into rows.
"""

import asyncio
import sys
import tracemalloc
from pathlib import Path

from bench_formats import (
    iter_rows,
    make_aiopipe_implementations,
    make_row,
    run_cases,
    write_records,
    write_rows,
    write_samples,
)
from harness import compare

import aiopipe as ap

sys.path.insert(0, str(Path(__file__).parents[1]))  # For the tests' HTTP server.


def make_flat_row(n):
    return {"id": n, "score": n / 4, "name": f"name {n}", "text": f"row {n}, " * 8}


def write_json(path, count):
    asyncio.run(ap.range(count).map(make_row).write_jsonl(path))


def write_csv(path, count):
    asyncio.run(ap.range(count).map(make_flat_row).write_csv(path))


def make_datasets_implementations(kind, path, directory, measure, **options):
    import datasets

    ds = getattr(datasets.IterableDataset, f"from_{kind}")(path, cache_dir=directory, **options)
    return {
        "datasets, rows": lambda: sum(map(measure, ds)),
        "datasets, batched": lambda: sum(
            sum(map(measure, iter_rows(batch))) for batch in ds.iter(1024)
        ),
    }


def bench_jsonl(directory, name="rows.jsonl", count=60_000):
    def measure(row):
        return row["id"] + len(row["text"]) + len(row["tokens"])

    path = f"{directory}/{name}"
    write_json(path, count)
    implementations = {
        **make_aiopipe_implementations(ap.read_jsonl(path), measure),
        **make_datasets_implementations("json", path, directory, measure),
    }
    compare(f"JSON Lines, 4 keys, {name}", implementations, elements=count, rounds=3)


def bench_gzip(directory):
    bench_jsonl(directory, "rows.jsonl.gz")


def bench_lines(directory, count=150_000):
    import tensorflow as tf

    path = f"{directory}/rows.txt"
    write_json(path, count)
    batches = tf.data.TextLineDataset(path, buffer_size=1 << 20).batch(4096).prefetch(2)
    implementations = {
        **make_aiopipe_implementations(ap.read_lines(path), len),
        **make_datasets_implementations("text", path, directory, lambda row: len(row["text"])),
        "tf.data, batched, as bytes": lambda: sum(
            sum(map(len, batch)) for batch in batches.as_numpy_iterator()
        ),
    }
    compare("Lines", implementations, elements=count, rounds=3)


def bench_csv(directory, count=60_000):
    import tensorflow as tf

    def measure(row):
        return int(row["id"]) + len(row["text"])

    path = f"{directory}/rows.csv"
    write_csv(path, count)
    names = list(make_flat_row(0))
    types = [tf.int64, tf.float64, tf.string, tf.string]
    batches = tf.data.experimental.CsvDataset(path, types, header=True).batch(4096).prefetch(2)
    typed = ap.read_csv(path, types={"id": int, "score": float})
    implementations = {
        **make_aiopipe_implementations(typed, measure),
        "aiopipe, as strings": lambda: sum(map(measure, ap.read_csv(path))),
        **make_datasets_implementations("csv", path, directory, measure),
        "tf.data, batched": lambda: sum(
            sum(map(measure, iter_rows(dict(zip(names, batch, strict=True)))))
            for batch in batches.as_numpy_iterator()
        ),
    }
    compare("CSV, 2 numbers and 2 strings", implementations, elements=count, rounds=3)


def bench_remote(directory, count=200, latency=0.02):
    import fsspec

    from tests.support.servers import serve_http

    with serve_http() as server:
        server.latency = latency
        urls = [server.put(f"{n}.txt", b"a line of text\n" * 100) for n in range(count)]
        http = fsspec.filesystem("http")

        def count_characters(contents):
            return sum(len(line) for content in contents for line in content.decode().splitlines())

        implementations = {
            **make_aiopipe_implementations(ap.read_lines(urls), len),
            "fsspec, one by one": lambda: count_characters(map(http.cat, urls)),
            "fsspec, all in memory": lambda: count_characters(http.cat(urls).values()),
        }
        compare(f"Small files, {latency} s a request", implementations, elements=count, rounds=2)


def bench_memory(directory):
    import pyarrow as pa

    print("\nPeak memory in Python and Arrow, for a file and for one ten times the size")
    for reader, write, count in (
        (ap.read_lines, write_json, 5000),
        (ap.read_jsonl, write_json, 5000),
        (ap.read_csv, write_csv, 5000),
        (ap.read_tfrecord, lambda path, count: write_records(path, count, 1000), 5000),
        (ap.read_parquet, write_rows, 15_000),
        (ap.read_tar, write_samples, 500),
    ):
        peaks = []
        for size in (count, 10 * count):
            path = f"{directory}/{reader.__name__}{size}"
            write(path, size)
            next(iter(reader(path)))  # Exclude lazy imports from the measurement.
            tracemalloc.start()
            arrow_bytes = max(pa.total_allocated_bytes() for _ in reader(path))
            peaks.append(f"{(tracemalloc.get_traced_memory()[1] + arrow_bytes) / 1e6:8.1f} MB")
            tracemalloc.stop()
        print(f"  {reader.__name__:<28}{''.join(peaks)}")


if __name__ == "__main__":
    run_cases(bench_jsonl, bench_gzip, bench_lines, bench_csv, bench_remote, bench_memory)
