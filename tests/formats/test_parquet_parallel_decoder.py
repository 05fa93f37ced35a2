"""Parquet columns that are decoded on threads keep the guarantees of the sequential path."""

import itertools
import os
import struct
import threading

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import aiopipe as ap
from aiopipe.formats.parquet import parallel_decoder
from aiopipe.formats.parquet import reader as parquet_reader

ROW_COUNT = 200_000
BATCH_SIZE = 4096


@pytest.fixture(autouse=True)
def set_cpu_count(monkeypatch):
    monkeypatch.setattr(pa, "cpu_count", lambda: 2)


@pytest.fixture
def decoded_row_counts(monkeypatch):
    """The row count of each batch that the threads have supplied."""
    row_counts = []
    read_batches = parallel_decoder.ParallelDecoder.read_batches

    def count_rows(*args):
        for batch in read_batches(*args):
            row_counts.append(len(batch))
            yield batch

    monkeypatch.setattr(parallel_decoder.ParallelDecoder, "read_batches", count_rows)
    return row_counts


def write_numbers(path, row_group_size=50_000, first_id=0):
    ids = np.arange(first_id, first_id + ROW_COUNT)
    table = pa.table({"id": ids, "half": ids / 2, "negated": -ids})
    options = {"use_dictionary": False, "compression": None, "write_page_checksum": True}
    pq.write_table(table, path, row_group_size=row_group_size, **options)
    return path


def overwrite_id(path, row_index):
    offset = path.read_bytes().index(struct.pack("2q", row_index, row_index + 1))
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(bytes(8))


def concatenate_ids(batches):
    return np.concatenate([batch["id"] for batch in batches]).tolist()


@pytest.mark.parametrize("max_unbuffered_bytes", [0, 1 << 30])
@pytest.mark.parametrize("row_group_size", [50_000, ROW_COUNT])
def test_threads_decode_every_row(
    tmp_path, monkeypatch, decoded_row_counts, row_group_size, max_unbuffered_bytes
):
    monkeypatch.setattr(parallel_decoder, "_MAX_UNBUFFERED_GROUP_BYTES", max_unbuffered_bytes)
    path = write_numbers(tmp_path / "a.parquet", row_group_size)
    batches = list(ap.read_parquet(path).batch(BATCH_SIZE))
    assert sum(decoded_row_counts) == ROW_COUNT
    assert concatenate_ids(batches) == list(range(ROW_COUNT))
    for batch in batches:
        assert list(batch) == ["id", "half", "negated"]
        assert (batch["negated"] == -2 * batch["half"]).all()
        assert all(array.flags.owndata and array.flags.writeable for array in batch.values())


def test_selected_row_groups_and_columns_keep_their_order(tmp_path, decoded_row_counts):
    path = write_numbers(tmp_path / "a.parquet")
    group_indices = [3, 3, 0, 2, 1, 0]
    ds = ap.read_parquet(path, columns=["negated", "id"], row_groups=group_indices).batch(50_000)
    batches = list(ds)
    assert sum(decoded_row_counts) == 300_000
    assert [batch["id"][0] // 50_000 for batch in batches] == group_indices
    assert list(batches[0]) == ["negated", "id"]


@pytest.mark.parametrize("row_group_size", [50_000, ROW_COUNT])
def test_restore_verifies_the_bytes_that_threads_read(tmp_path, row_group_size):
    path = write_numbers(tmp_path / "a.parquet", row_group_size)
    ds = ap.read_parquet(path).batch(10_000)
    with ds.iterator() as iterator:
        list(itertools.islice(iterator, 13))
        checkpoint = iterator.checkpoint()
    path.write_bytes(path.read_bytes())  # A new modification time forces the verification.
    assert concatenate_ids(ds.iterator(checkpoint)) == list(range(130_000, ROW_COUNT))
    overwrite_id(path, 125_000)
    with pytest.raises(ap.CheckpointError):
        next(ds.iterator(checkpoint))


def test_rows_before_corrupt_page_equal_sequential_path(tmp_path, monkeypatch, decoded_row_counts):
    path = write_numbers(tmp_path / "a.parquet")
    overwrite_id(path, 145_000)

    def read_until_error():
        batches = []
        with pytest.raises(ValueError, match="checksum") as raised:
            batches.extend(ap.read_parquet(path).batch(100))
        return concatenate_ids(batches), str(raised.value), raised.value.__notes__

    actual = read_until_error()
    assert sum(decoded_row_counts) == 100_000
    assert len(actual[0]) > 100_000
    monkeypatch.setattr(pa, "cpu_count", lambda: 1)
    assert actual == read_until_error()


def test_edit_discards_the_batches_that_were_read_ahead(tmp_path, decoded_row_counts):
    path = write_numbers(tmp_path / "a.parquet")
    os.utime(path, (0, 0))
    with ap.read_parquet(path).batch(50_000).iterator() as iterator:
        next(iterator)
        overwrite_id(path, 99_000)
        with pytest.raises(ValueError, match="checksum"):
            next(iterator)
    assert decoded_row_counts == [50_000]


def test_threads_do_not_read_a_file_that_replaced_the_open_one(tmp_path, monkeypatch):
    path = write_numbers(tmp_path / "a.parquet")
    replacement = write_numbers(tmp_path / "b.parquet", first_id=7)
    find_int96_columns = parquet_reader.find_int96_columns

    def replace_file(source):
        replacement.replace(path)
        return find_int96_columns(source)

    monkeypatch.setattr(parquet_reader, "find_int96_columns", replace_file)
    assert concatenate_ids(ap.read_parquet(path).batch(BATCH_SIZE)) == list(range(ROW_COUNT))


def test_close_ends_the_threads_and_closes_their_files(tmp_path, monkeypatch):
    raw_files = []
    create_worker = parallel_decoder._ColumnWorker

    def record_file(raw, batches):
        raw_files.append(raw)
        return create_worker(raw, batches)

    monkeypatch.setattr(parallel_decoder, "_ColumnWorker", record_file)
    with ap.read_parquet(write_numbers(tmp_path / "a.parquet")).iterator() as iterator:
        next(iterator)
        threads = [thread for thread in threading.enumerate() if "parquet decoder" in thread.name]
    assert threads
    for thread in threads:
        thread.join(timeout=30)
        assert not thread.is_alive()
    assert [raw.closed for raw in raw_files] == [True, True]
