"""Tests of same-size edits of indexed Parquet files, which leave the footer unchanged."""

import random

import pytest

import aiopipe as ap
from aiopipe.files.file import FileChanged
from aiopipe.formats.parquet import reader
from tests.support.binary_files import make_parquet

VALUES = [random.Random(seed).randbytes(100_000) for seed in range(30)]


def read_indexed(path):
    return ap.read_parquet(path, indexed=True, index_directory=path.parent / "indexes")


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "rows.parquet"
    options = {"compression": "none", "write_statistics": False, "row_group_size": 3}
    path.write_bytes(make_parquet({"value": VALUES}, **options))
    return path


def save_checkpoint(dataset):
    with dataset.iterator() as iterator:
        next(iterator)
        return iterator.checkpoint()


def flip_byte(path, offset):
    content = bytearray(path.read_bytes())
    content[offset] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("row_index", [1, 8, 15, 22, 28])
def test_edit_of_any_byte_is_detected(path, row_index):
    dataset = read_indexed(path)
    blob = save_checkpoint(dataset)
    flip_byte(path, path.read_bytes().index(VALUES[row_index]))
    with pytest.raises(FileChanged):
        list(dataset)
    for restored in (dataset, read_indexed(path)):
        with pytest.raises(ap.CheckpointError):
            list(restored.iterator(blob))


def test_file_above_the_limit_is_sampled(path, monkeypatch):
    monkeypatch.setattr(reader, "MAX_VERIFIED_BYTES", 1000)
    blob = save_checkpoint(read_indexed(path))
    path.write_bytes(path.read_bytes())
    assert len(list(read_indexed(path).iterator(blob))) == len(VALUES) - 1
    flip_byte(path, 5000)
    with pytest.raises(ap.CheckpointError):
        read_indexed(path).iterator(blob)
