"""From a file to batches of 1024 rows, compared with Hugging Face datasets and hand-written code.

    python benchmarks/bench_columnar.py [CASE ...]

Every implementation yields batches of columns, and sums the column `id`. The peer's fastest form
streams views of Arrow tables, whereas aiopipe returns new numpy arrays. For Parquet, the peer is
also timed with the conversion to numpy, and the hand-written limit with and without that copy.
"""

import gc
import importlib
import itertools
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
from harness import compare, select_cases

import aiopipe as ap

os.environ.update(HF_HUB_OFFLINE="1", HF_DATASETS_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")

BATCH_SIZE = 1024
SMALL_ROW_COUNT = 5000


def create_table(row_count):
    """Return 13 numeric columns: an ID, six of counts and six of measurements."""
    rng = np.random.default_rng(0)
    counts = {f"count{n}": rng.integers(0, 10**n, row_count) for n in range(1, 7)}
    measurements = {f"value{n}": rng.normal(size=row_count).round(n + 2) for n in range(1, 7)}
    return pa.table({"id": np.arange(row_count), **counts, **measurements})


def sum_ids(batches):
    return sum(int(np.asarray(batch["id"]).sum()) for batch in batches)


def compare_batches(title, ds, peers, row_count):
    """`peers` maps names to functions that return batches."""

    async def run_async():
        total = 0
        async for batch in ds:
            total += int(batch["id"].sum())
        return total

    implementations = {
        "aiopipe, async for": run_async,
        "aiopipe, for": lambda: sum_ids(ds),
        **{name: lambda read=read: sum_ids(read()) for name, read in peers.items()},
    }
    return compare(f"{title}, {row_count:,} rows", implementations, elements=row_count, rounds=5)


def stream_tables(streaming):
    return lambda: streaming.with_format("arrow").iter(BATCH_SIZE)


def convert_to_numpy(table):
    return {name: table[name].to_numpy() for name in table.column_names}


def decode_row_groups(path):
    """The limit: each core decodes whole row groups ahead of the consumer, without checksums."""
    footer = pq.read_metadata(path)

    def decode_row_group(index):
        source = pq.ParquetFile(path, metadata=footer, pre_buffer=False)
        return source.read_row_group(index, use_threads=False)

    with ThreadPoolExecutor(pa.cpu_count()) as executor:
        indices = range(footer.num_row_groups)
        yield from executor.map(decode_row_group, indices, buffersize=pa.cpu_count() + 1)


def slice_views(tables):
    for table in tables:
        yield from table.to_batches(BATCH_SIZE)


def copy_batches(tables):
    for table in tables:
        columns = convert_to_numpy(table)
        for start in range(0, len(table), BATCH_SIZE):
            rows = slice(start, start + BATCH_SIZE)
            yield {name: column[rows].copy() for name, column in columns.items()}


def compare_parquet(directory, row_count):
    import datasets

    path = f"{directory}/{row_count}.parquet"
    pq.write_table(create_table(row_count), path, row_group_size=100_000)
    read_tables = stream_tables(datasets.IterableDataset.from_parquet(path, cache_dir=directory))
    peers = {
        "datasets, Arrow": read_tables,
        "datasets, Arrow to numpy": lambda: map(convert_to_numpy, read_tables()),
        "pyarrow, iter_batches": lambda: pq.ParquetFile(path).iter_batches(BATCH_SIZE),
        "pyarrow on threads, views": lambda: slice_views(decode_row_groups(path)),
        "pyarrow on threads, copies": lambda: copy_batches(decode_row_groups(path)),
    }
    ds = ap.read_parquet(path).batch(BATCH_SIZE)
    compare_batches("Parquet, 13 numeric columns > batch", ds, peers, row_count)


def bench_parquet(directory):
    for row_count in (SMALL_ROW_COUNT, 1_000_000):
        compare_parquet(directory, row_count)


def bench_shuffle(directory, row_count=100_000, buffer_size=10_000):
    import datasets

    path = f"{directory}/shuffled.parquet"
    pq.write_table(create_table(row_count), path, row_group_size=buffer_size)
    streaming = datasets.IterableDataset.from_parquet(path, cache_dir=directory)

    def shuffle_row_groups():
        """The limit, which mixes rows only within each row group."""
        rng = np.random.default_rng(0)
        for table in pq.ParquetFile(path).iter_batches(buffer_size):
            yield from pa.table(table.take(rng.permutation(len(table)))).to_batches(BATCH_SIZE)

    peers = {
        "datasets, Arrow": stream_tables(streaming.shuffle(seed=0, buffer_size=buffer_size)),
        "pyarrow, take": shuffle_row_groups,
    }
    ds = ap.read_parquet(path).shuffle(buffer_size, seed=0).batch(BATCH_SIZE)
    compare_batches(f"Parquet > shuffle({buffer_size}) > batch", ds, peers, row_count)


def compare_csv(directory, row_count):
    import datasets

    path = f"{directory}/{row_count}.csv"
    table = create_table(row_count)
    pyarrow.csv.write_csv(table, path)
    options = pyarrow.csv.ConvertOptions(column_types=table.schema)

    def read_with_pyarrow():
        for batch in pyarrow.csv.open_csv(path, convert_options=options):
            yield from pa.table(batch).to_batches(BATCH_SIZE)

    peers = {
        "datasets, Arrow": stream_tables(
            datasets.IterableDataset.from_csv(path, cache_dir=directory)
        ),
        "pyarrow.csv": read_with_pyarrow,
    }
    types = {field.name: int if field.type == pa.int64() else float for field in table.schema}
    ds = ap.read_csv(path, types=types).batch(BATCH_SIZE)
    compare_batches("CSV, 13 typed columns > batch", ds, peers, row_count)


def bench_csv(directory):
    for row_count in (SMALL_ROW_COUNT, 300_000):
        compare_csv(directory, row_count)


def extract_features(row):
    return {"id": row["id"], "length": len(row["text"]), "score": 2 * row["score"]}


def extract_batch_features(batch):
    return {
        "id": batch["id"],
        "length": list(map(len, batch["text"])),
        "score": [2 * score for score in batch["score"]],
    }


def compare_jsonl(directory, row_count):
    import datasets

    path = f"{directory}/{row_count}.jsonl"
    rows = [{"id": n, "score": n / 4, "text": f"row {n} " * 12} for n in range(row_count)]
    with open(path, "wb") as file:
        file.write(msgspec.json.Encoder().encode_lines(rows))
    del rows
    streaming = datasets.IterableDataset.from_json(path, cache_dir=directory)
    batched = streaming.map(
        extract_batch_features, batched=True, batch_size=BATCH_SIZE, remove_columns="text"
    )
    tables = streaming.with_format("arrow").map(
        lambda table: pa.table(extract_batch_features(table.to_pydict())),
        batched=True,
        batch_size=BATCH_SIZE,
    )

    def read_with_msgspec():
        with open(path, "rb") as file:
            rows = map(extract_features, map(msgspec.json.Decoder().decode, file))
            for group in itertools.batched(rows, BATCH_SIZE, strict=False):
                yield {name: np.array([row[name] for row in group]) for name in group[0]}

    peers = {
        "datasets, batched map": lambda: batched.iter(BATCH_SIZE),
        "datasets, map of tables": stream_tables(tables),
        "msgspec, by hand": read_with_msgspec,
    }
    ds = ap.read_jsonl(path).map(extract_features).batch(BATCH_SIZE)
    compare_batches("JSON Lines > map > batch", ds, peers, row_count)


def bench_jsonl(directory):
    for row_count in (SMALL_ROW_COUNT, 100_000):
        compare_jsonl(directory, row_count)


if __name__ == "__main__":
    importlib.import_module("datasets")
    gc.freeze()  # The collection before each timing would otherwise scan all the peer's modules.
    with tempfile.TemporaryDirectory() as root:
        for case in select_cases(bench_parquet, bench_shuffle, bench_csv, bench_jsonl):
            case(root)
