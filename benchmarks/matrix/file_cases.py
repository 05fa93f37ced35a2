"""The cases of the readers and writers. A writer's output is verified by reading it back."""

import contextlib
import csv
import functools
import glob
import io
import itertools
import json
import operator
import pickle
import sqlite3
import struct
import tarfile
from pathlib import Path

import msgspec
import numpy as np
from common import (
    COLUMN_BATCH_SIZE,
    INTS,
    ROWS,
    Case,
    WriterCase,
    convert_to_columns,
    flatten,
    iter_chunks,
    iter_datasets_batches,
    iter_datasets_rows,
    make_failing,
    sort_by_repr,
    stack_rows,
)

import aiopipe as ap

SHUFFLE_BLOCK_SIZE = 20_000


def write_jsonl(data, path):
    with open(path, "w") as file:
        file.writelines(json.dumps(row) + "\n" for row in data.items)


def write_csv(data, path):
    with open(path, "w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(data.items[0])
        writer.writerows(map(dict.values, data.items))


def write_parquet(data, path):
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(data.items), path, compression="zstd")


def write_tfrecord(data, path):
    import google_crc32c

    def compute_masked_crc(content):
        crc = google_crc32c.value(content)
        return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)

    with open(path, "wb") as file:
        for content in map(as_record, data.items):
            length = struct.pack("<Q", len(content))
            file.write(length + compute_masked_crc(length) + content + compute_masked_crc(content))


def as_record(item):
    return item["name"].encode() if isinstance(item, dict) else item.tobytes()


def write_tar(data, path):
    with tarfile.open(path, "w") as archive:
        for index, content in enumerate(map(as_record, data.items)):
            member = tarfile.TarInfo(f"{index}.bin")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


def create_empty_files(data, path):
    path.mkdir()
    for index in range(len(data)):
        (path / f"{index}.txt").touch()


def read_text(path, parse):
    with open(path, newline="") as file:
        yield from parse(file)


def read_parquet(path):
    import pyarrow.parquet

    return flatten(batch.to_pylist() for batch in pyarrow.parquet.ParquetFile(path).iter_batches())


def read_records(path):
    with open(path, "rb") as file:
        while header := file.read(12):
            yield file.read(int.from_bytes(header[:8], "little") + 4)[:-4]


def read_tar(path):
    with tarfile.open(path) as archive:
        for member in archive:
            yield {"bin": archive.extractfile(member).read()}


def iter_datasets_lines(dataset):
    return flatten(batch["text"] for batch in dataset.iter(COLUMN_BATCH_SIZE))


def make_datasets_reader(kind, path, iterate=iter_datasets_rows):
    def run(data):
        import datasets

        make = getattr(datasets.IterableDataset, f"from_{kind}")
        return iterate(make(path(data), cache_dir=str(data.directory)))

    return {"datasets": run}


def make_datasets_shuffler(kind, path):
    """The first run converts the file to an Arrow cache, as aiopipe's builds an index."""

    def run(data):
        import datasets

        datasets.disable_progress_bars()
        make = getattr(datasets.Dataset, f"from_{kind}")
        dataset = make(path(data), cache_dir=str(data.directory))
        return iter_datasets_rows(dataset.shuffle(seed=0, keep_in_memory=True))

    return {"datasets": run}


def read_indexed(read, path):
    return read(path, indexed=True, index_directory=Path(path).with_name("indexes"))


@functools.cache
def get_line_offsets(path):
    with open(path, "rb") as file:
        return list(itertools.accumulate(map(len, file), initial=0))[:-1]


def read_random_lines(path):
    with open(path, "rb") as file:
        for offset in np.random.default_rng(0).permutation(get_line_offsets(path)).tolist():
            file.seek(offset)
            yield msgspec.json.decode(file.readline())


def shuffle_blocks(rows):
    rng = np.random.default_rng(0)
    for block in iter_chunks(rows, SHUFFLE_BLOCK_SIZE):
        yield from map(block.__getitem__, rng.permutation(len(block)).tolist())


def read_jsonl(path):
    return read_text(path, lambda file: map(msgspec.json.decode, file))


def read_parquet_batches(path):
    import pyarrow.parquet

    return map(
        convert_to_columns, pyarrow.parquet.ParquetFile(path).iter_batches(COLUMN_BATCH_SIZE)
    )


def read_csv_batches(path):
    import pyarrow.csv

    table = pyarrow.csv.read_csv(path)
    for start in range(0, len(table), COLUMN_BATCH_SIZE):
        yield convert_to_columns(table.slice(start, COLUMN_BATCH_SIZE))


def read_with_tf_data(data):
    import tensorflow as tf

    batches = tf.data.TFRecordDataset(get_tfrecord_path(data)).batch(
        4096 if data.kind == "rows" else 4
    )
    return flatten(batch.tolist() for batch in batches.as_numpy_iterator())


def read_with_webdataset(data):
    import webdataset

    return webdataset.WebDataset(get_tar_path(data), shardshuffle=False)


def make_path_getter(name, write):
    return lambda data: data.get_file(name, write)


get_jsonl_path = make_path_getter("rows.jsonl", write_jsonl)
get_csv_path = make_path_getter("rows.csv", write_csv)
get_parquet_path = make_path_getter("rows.parquet", write_parquet)
get_tfrecord_path = make_path_getter("records", write_tfrecord)
get_tar_path = make_path_getter("samples.tar", write_tar)
get_files_directory = make_path_getter("files", create_empty_files)
TYPES = {"id": int, "score": float}

READERS = [
    Case(
        "list_files",
        lambda d: ap.list_files(f"{get_files_directory(d)}/*.txt"),
        lambda d: sorted(glob.glob(f"{get_files_directory(d)}/*.txt")),
        kinds=INTS,
    ),
    Case(
        "read_lines",
        lambda d: ap.read_lines(get_jsonl_path(d)),
        lambda d: read_text(get_jsonl_path(d), lambda file: (line[:-1] for line in file)),
        make_datasets_reader("text", get_jsonl_path, iter_datasets_lines),
        ROWS,
    ),
    Case(
        "read_jsonl",
        lambda d: ap.read_jsonl(get_jsonl_path(d)),
        lambda d: read_jsonl(get_jsonl_path(d)),
        make_datasets_reader("json", get_jsonl_path),
        ROWS,
    ),
    Case(
        "read_csv",
        lambda d: ap.read_csv(get_csv_path(d), types=TYPES),
        lambda d: (
            {"id": int(get_index), "score": float(score), "name": name}
            for get_index, score, name in itertools.islice(
                read_text(get_csv_path(d), csv.reader), 1, None
            )
        ),
        make_datasets_reader("csv", get_csv_path),
        ROWS,
    ),
    Case(
        "read_parquet",
        lambda d: ap.read_parquet(get_parquet_path(d)),
        lambda d: read_parquet(get_parquet_path(d)),
        make_datasets_reader("parquet", get_parquet_path),
        ROWS,
    ),
    Case(
        "read_tfrecord",
        lambda d: ap.read_tfrecord(get_tfrecord_path(d)),
        lambda d: read_records(get_tfrecord_path(d)),
        {"tf.data": read_with_tf_data},
        ("rows", "arrays"),
    ),
    Case(
        "read_tar",
        lambda d: ap.read_tar(get_tar_path(d)),
        lambda d: read_tar(get_tar_path(d)),
        {"webdataset": read_with_webdataset},
        ("rows", "arrays"),
        lambda samples: [sample["bin"] for sample in samples],
    ),
    Case(
        "read_jsonl > batch",
        lambda d: ap.read_jsonl(get_jsonl_path(d)).batch(COLUMN_BATCH_SIZE),
        lambda d: map(stack_rows, iter_chunks(read_jsonl(get_jsonl_path(d)), COLUMN_BATCH_SIZE)),
        make_datasets_reader("json", get_jsonl_path, iter_datasets_batches),
        ROWS,
    ),
    Case(
        "read_csv > batch",
        lambda d: ap.read_csv(get_csv_path(d), types=TYPES).batch(COLUMN_BATCH_SIZE),
        lambda d: read_csv_batches(get_csv_path(d)),
        make_datasets_reader("csv", get_csv_path, iter_datasets_batches),
        ROWS,
    ),
    Case(
        "read_parquet > batch",
        lambda d: ap.read_parquet(get_parquet_path(d)).batch(COLUMN_BATCH_SIZE),
        lambda d: read_parquet_batches(get_parquet_path(d)),
        make_datasets_reader("parquet", get_parquet_path, iter_datasets_batches),
        ROWS,
    ),
    Case(
        "read_jsonl, follow",
        lambda d: ap.read_jsonl(get_jsonl_path(d), follow=True).take(len(d)),
        lambda d: read_jsonl(get_jsonl_path(d)),
        kinds=ROWS,
    ),
    Case(
        "read_jsonl, indexed",
        lambda d: read_indexed(ap.read_jsonl, get_jsonl_path(d)),
        lambda d: read_jsonl(get_jsonl_path(d)),
        make_datasets_reader("json", get_jsonl_path),
        ROWS,
    ),
    Case(
        "read_jsonl, full shuffle",
        lambda d: read_indexed(ap.read_jsonl, get_jsonl_path(d)).shuffle(seed=0),
        lambda d: read_random_lines(get_jsonl_path(d)),
        make_datasets_shuffler("json", get_jsonl_path),
        ROWS,
        sort_by_repr,
    ),
    Case(
        "read_jsonl, block shuffle",
        lambda d: read_indexed(ap.read_jsonl, get_jsonl_path(d)).shuffle(
            seed=0, block_size=SHUFFLE_BLOCK_SIZE
        ),
        lambda d: shuffle_blocks(read_jsonl(get_jsonl_path(d))),
        make_datasets_shuffler("json", get_jsonl_path),
        ROWS,
        sort_by_repr,
    ),
    Case(
        "read_parquet, block shuffle",
        lambda d: read_indexed(ap.read_parquet, get_parquet_path(d)).shuffle(
            seed=0, block_size=SHUFFLE_BLOCK_SIZE
        ),
        lambda d: shuffle_blocks(read_parquet(get_parquet_path(d))),
        make_datasets_shuffler("parquet", get_parquet_path),
        ROWS,
        sort_by_repr,
    ),
    Case(
        "read_tfrecord, full shuffle",
        lambda d: read_indexed(ap.read_tfrecord, get_tfrecord_path(d)).shuffle(seed=0),
        lambda d: shuffle_blocks(read_records(get_tfrecord_path(d))),
        kinds=("rows", "arrays"),
        normalize=sorted,
    ),
    Case(
        "read_tar, full shuffle",
        lambda d: read_indexed(ap.read_tar, get_tar_path(d)).shuffle(seed=0),
        lambda d: shuffle_blocks(read_tar(get_tar_path(d))),
        {"webdataset": lambda d: read_with_webdataset(d).shuffle(1000)},
        ("rows", "arrays"),
        lambda samples: sorted(sample["bin"] for sample in samples),
    ),
]


def make_datasets_writer(method):
    def run(data, path):
        import datasets

        datasets.disable_progress_bars()
        getattr(datasets.Dataset.from_list(data.items), method)(path)

    return {"datasets": run}


def write_with_tf(data, path):
    import tensorflow as tf

    with tf.io.TFRecordWriter(str(path)) as writer:
        for content in map(as_record, data.items):
            writer.write(content)


class PickleSink(ap.Sink):
    def __init__(self, path):
        self._path = path

    def open(self):
        return None

    def commit(self, records, checkpoint):
        append_pickle(self._path, records)


def append_pickle(path, records):
    with open(path, "ab") as file:
        pickle.dump(records, file)


def read_pickles(path):
    with open(path, "rb") as file:
        while file.peek(1):
            yield from pickle.load(file)


def write_sqlite(data, path):
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        database.execute("CREATE TABLE results (id BIGINT, score FLOAT, name TEXT)")
        database.executemany("INSERT INTO results VALUES (:id, :score, :name)", data.items)


def write_sql_with_pandas(data, path):
    import pandas

    with contextlib.closing(sqlite3.connect(path)) as database:
        pandas.DataFrame(data.items).to_sql("results", database, index=False)


def read_sqlite(path):
    with contextlib.closing(sqlite3.connect(path)) as database:
        return database.execute("SELECT id, score, name FROM results").fetchall()


def write_jsonl_parts(data, path):
    path.mkdir()
    for index, rows in enumerate(iter_chunks(data.items, 20_000)):  # About 1 MB each.
        (path / f"{index:05}.jsonl").write_bytes(msgspec.json.Encoder().encode_lines(rows))


def add_group(row):
    return {**row, "group": row["id"] % 8}


def write_partitions_with_pyarrow(data, path):
    import pyarrow.parquet

    table = pyarrow.Table.from_pylist(list(map(add_group, data.items)))
    pyarrow.parquet.write_to_dataset(table, path, ["group"], compression="zstd")


def write_partitions_with_polars(data, path):
    import polars

    polars.DataFrame(list(map(add_group, data.items))).write_parquet(path, partition_by="group")


def read_partitions(path):
    rows = ap.read_parquet(f"{path}/*/*.parquet", columns=["id", "score", "name"])
    return sorted(rows, key=operator.itemgetter("id"))


def write_jsonl_with_dead_letters(data, path):
    check = make_failing(data)
    with open(path, "w") as file, open(path.with_name("failed.jsonl"), "w") as dead_letters:
        for row in data.items:
            try:
                file.write(json.dumps(check(row)) + "\n")
            except ValueError as error:
                dead_letters.write(json.dumps({"input": row, "error": repr(error)}) + "\n")


WRITERS = [
    WriterCase(
        "write_jsonl",
        lambda d, path: d.ds.write_jsonl(path),
        write_jsonl,
        make_datasets_writer("to_json"),
        ap.read_jsonl,
    ),
    WriterCase(
        "write_csv",
        lambda d, path: d.ds.write_csv(path),
        write_csv,
        make_datasets_writer("to_csv"),
        ap.read_csv,
    ),
    WriterCase(
        "write_parquet",
        lambda d, path: d.ds.write_parquet(path),
        write_parquet,
        make_datasets_writer("to_parquet"),
        ap.read_parquet,
    ),
    WriterCase(
        "write_tfrecord",
        lambda d, path: d.ds.map(as_record).write_tfrecord(path),
        write_tfrecord,
        {"tf.data": write_with_tf},
        ap.read_tfrecord,
        ("rows", "arrays"),
    ),
    WriterCase(
        "write_jsonl, with a checkpoint",
        lambda d, path: d.ds.write_jsonl(path, checkpoint=path.with_name("checkpoint")),
        write_jsonl,
        make_datasets_writer("to_json"),
        ap.read_jsonl,
    ),
    WriterCase(
        "write_jsonl, dead letters",
        lambda d, path: d.ds.map(make_failing(d)).write_jsonl(
            path, errors=ap.DeadLetter(path.with_name("failed.jsonl"))
        ),
        write_jsonl_with_dead_letters,
        {},
        ap.read_jsonl,
    ),
    WriterCase(
        "write_jsonl, max_file_bytes",
        lambda d, path: d.ds.write_jsonl(path, max_file_bytes=1 << 20),
        write_jsonl_parts,
        {},
        lambda path: ap.read_jsonl(f"{path}/*.jsonl"),
    ),
    WriterCase(
        "write_parquet, partition_by",
        lambda d, path: d.ds.map(add_group).write_parquet(path, partition_by="group"),
        write_partitions_with_pyarrow,
        {"polars": write_partitions_with_polars},
        read_partitions,
    ),
    WriterCase(
        "write_sql",
        lambda d, path: d.ds.write_sql(f"sqlite:///{path}", "results", job_name="matrix"),
        write_sqlite,
        {"pandas": write_sql_with_pandas},
        read_sqlite,
    ),
    WriterCase(
        "write, a custom sink",
        lambda d, path: d.ds.write(PickleSink(path)),
        lambda d, path: append_pickle(path, d.items),
        {},
        read_pickles,
    ),
]


FILE_CASES = [*READERS, *WRITERS]
