"""The checkpoint overhead of jobs, and the writers compared with peers.

    python benchmarks/bench_writers.py [CASE ...]

Every implementation fsyncs its file. It receives the rows as Python dicts, except in `columns`.
"""

import asyncio
import csv
import functools
import json
import os
import tempfile
import time
from pathlib import Path

import numpy as np
from harness import compare, select_cases

import aiopipe as ap

TEXT = "A train leaves at noon, and a second one follows it an hour later. " * 2


def make_row(n):
    return {"id": n, "question": TEXT, "answer": "four", "score": n / 8}


async def make_row_after_suspension(n):
    await asyncio.sleep(0)
    return make_row(n)


def sync_and_remove(path):
    """Fsync and delete the output, and return its size, by which the outputs are compared."""
    with open(path, "rb") as file:
        os.fsync(file.fileno())
    size = path.stat().st_size
    for written in path.parent.iterdir():
        written.unlink()
    return size


def compare_checkpoint_overhead(title, ds, count):
    def make_job(**options):
        async def run():
            await ds.write_jsonl(OUTPUT, **options)
            return sync_and_remove(OUTPUT)

        return run

    checkpoint = OUTPUT.with_name("job.ckpt")
    implementations = {
        "no checkpoint": make_job(),
        "checkpoint": make_job(checkpoint=checkpoint),
        "checkpoint, every=0.1": make_job(checkpoint=checkpoint, every=0.1),
    }
    compare(title, implementations, elements=count)


def bench_sync(count=500_000):
    compare_checkpoint_overhead("range > map > write_jsonl", ap.range(count).map(make_row), count)


def bench_concurrent(count=100_000):
    ds = ap.range(count).map(make_row_after_suspension, concurrency=50)
    compare_checkpoint_overhead("range > map(concurrency=50) > write_jsonl", ds, count)


async def measure_save_stall(title, dataset):
    """Print the longest event-loop stall during one save, and the save's CPU time."""
    gaps = []

    async def record_gaps():
        while True:
            start_time = time.perf_counter()
            await asyncio.sleep(0.001)
            gaps.append(time.perf_counter() - start_time)

    with tempfile.TemporaryDirectory() as directory:
        async with dataset.resumable(Path(directory, "loop.ckpt"), every=0) as iterator:
            await anext(iterator)
            heartbeat = asyncio.create_task(record_gaps())
            await asyncio.sleep(0.01)
            start_cpu_time = time.process_time()
            await anext(iterator)
            cpu_time = time.process_time() - start_cpu_time
            await asyncio.sleep(0.01)
            heartbeat.cancel()
    print(f"{title}: longest stall {max(gaps) * 1e3:.0f} ms, CPU time {cpu_time * 1e3:.0f} ms")


def bench_stall(count=1_000_000):
    shuffled = ap.count().map(make_row).shuffle(count, seed=0)
    asyncio.run(measure_save_stall(f"save of shuffle({count})", shuffled))
    distinct = ap.count().map(str).unique().skip(count)
    asyncio.run(measure_save_stall(f"save of unique with {count} keys", distinct))


def compare_writers(kind, loops, options, count=100_000):
    import datasets
    import pandas

    datasets.disable_progress_bars()
    rows = [make_row(n) for n in range(count)]

    async def with_aiopipe():
        await getattr(ap.from_iterable(rows), f"write_{kind}")(OUTPUT)
        return sync_and_remove(OUTPUT)

    def make_run(write):
        def run():
            write(rows)
            return sync_and_remove(OUTPUT)

        return run

    def make_table_writer(make_table):
        method = "to_json" if kind == "jsonl" else "to_csv"
        return lambda rows: getattr(make_table(rows), method)(OUTPUT, **options)

    peers = {
        "pandas": make_table_writer(pandas.DataFrame),
        "datasets": make_table_writer(datasets.Dataset.from_list),
    }
    others = {name: make_run(write) for name, write in {**loops, **peers}.items()}
    compare(f"write_{kind}", {"aiopipe": with_aiopipe, **others}, elements=count, rounds=5)


def bench_jsonl():
    import msgspec

    def with_json(rows):
        dumps = json.JSONEncoder(separators=(",", ":")).encode
        with open(OUTPUT, "w") as file:
            for row in rows:
                file.write(dumps(row) + "\n")

    def with_msgspec(rows):
        dumps = msgspec.json.Encoder().encode
        with open(OUTPUT, "wb") as file:
            for row in rows:
                file.write(dumps(row) + b"\n")

    loops = {"loop with json": with_json, "loop with msgspec (inexact)": with_msgspec}
    compare_writers("jsonl", loops, {"orient": "records", "lines": True})


def bench_csv():
    def with_csv(rows):
        with open(OUTPUT, "w", newline="") as file:
            writer = csv.DictWriter(file, list(rows[0]))
            writer.writeheader()
            writer.writerows(rows)

    compare_writers(
        "csv", {"loop with DictWriter": with_csv}, {"index": False, "lineterminator": "\r\n"}
    )


def make_chat(n):
    messages = [{"role": "user", "content": f"{n}: {TEXT}"}, {"role": "model", "content": str(n)}]
    return {"id": n, "messages": messages, "usage": {"in": n, "out": 3}}


def make_embedding(n):
    return {"id": n, "vector": np.random.default_rng(n).random(768, np.float32)}


def compare_parquet_writers(make, count):
    import datasets
    import pyarrow as pa
    import pyarrow.parquet as pq

    datasets.disable_progress_bars()
    rows = [make(n) for n in range(count)]

    def count_rows_and_remove(path):
        written = pq.read_metadata(path).num_rows
        sync_and_remove(path)
        return written

    async def with_aiopipe():
        await ap.from_iterable(rows).write_parquet(OUTPUT, compression="snappy")
        written = count_rows_and_remove(*OUTPUT.iterdir())
        OUTPUT.rmdir()
        return written

    def peer():
        datasets.Dataset.from_list(rows).to_parquet(OUTPUT)
        return count_rows_and_remove(OUTPUT)

    def with_pyarrow():
        pq.write_table(pa.Table.from_pylist(rows), OUTPUT)
        return count_rows_and_remove(OUTPUT)

    implementations = {"aiopipe": with_aiopipe, "datasets": peer, "pyarrow (inexact)": with_pyarrow}
    compare(
        f"write_parquet, {count:,} of {make.__name__.removeprefix('make_')}",
        implementations,
        elements=count,
        rounds=5,
    )


def bench_parquet():
    compare_parquet_writers(make_row, 300_000)
    compare_parquet_writers(make_chat, 1000)
    compare_parquet_writers(make_chat, 50_000)
    compare_parquet_writers(make_embedding, 10_000)


def compare_column_writers(count):
    import datasets
    import pyarrow as pa
    import pyarrow.csv
    import pyarrow.parquet as pq

    datasets.disable_progress_bars()
    rng = np.random.default_rng(0)
    columns = {f"x{index}": rng.integers(10_000, size=count) / 16 for index in range(6)}
    columns |= {f"n{index}": rng.integers(10_000, size=count) for index in range(7)}
    source = OUTPUT.with_name("input.parquet")
    pq.write_table(pa.table(columns), source)
    row_counters = {
        "parquet": lambda path: pq.read_metadata(path).num_rows,
        "csv": lambda path: path.read_bytes().count(b"\n") - 1,
        "jsonl": lambda path: path.read_bytes().count(b"\n"),
    }

    def count_rows_and_remove(kind):
        path = next(OUTPUT.iterdir()) if OUTPUT.is_dir() else OUTPUT
        with open(path, "rb") as file:
            os.fsync(file.fileno())
        row_count = row_counters[kind](path)
        path.unlink()
        if OUTPUT.is_dir():
            OUTPUT.rmdir()
        return row_count

    def compare_format(title, kind, ds, peers, **options):
        async def with_aiopipe():
            await getattr(ds, f"write_{kind}")(OUTPUT, **options)
            return count_rows_and_remove(kind)

        def run_peer(write):
            write()
            return count_rows_and_remove(kind)

        others = {name: functools.partial(run_peer, write) for name, write in peers.items()}
        title = f"{title} > write_{kind}, {count:,} rows of 13 numbers"
        compare(title, {"aiopipe": with_aiopipe, **others}, elements=count, rounds=3)

    arrays = ap.from_arrays(columns)
    table = datasets.Dataset.from_dict(columns)
    peers = {"pyarrow": lambda: pq.write_table(pq.read_table(source), OUTPUT)}
    compare_format("read_parquet", "parquet", ap.read_parquet(source), peers, compression="snappy")
    peers = {
        "datasets": lambda: table.to_parquet(OUTPUT),
        "pyarrow": lambda: pq.write_table(pa.table(columns), OUTPUT),
    }
    compare_format("from_arrays", "parquet", arrays, peers, compression="snappy")
    peers = {
        "datasets": lambda: table.to_csv(OUTPUT),
        "pyarrow": lambda: pyarrow.csv.write_csv(pa.table(columns), OUTPUT),
    }
    compare_format("from_arrays", "csv", arrays, peers)
    compare_format("from_arrays", "jsonl", arrays, {"datasets": lambda: table.to_json(OUTPUT)})
    source.unlink()


def bench_columns():
    compare_column_writers(1000)
    compare_column_writers(100_000)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        OUTPUT = Path(directory, "out")
        cases = select_cases(
            bench_sync,
            bench_concurrent,
            bench_stall,
            bench_jsonl,
            bench_csv,
            bench_parquet,
            bench_columns,
        )
        for case in cases:
            case()
