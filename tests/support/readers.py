"""Helpers for the tests of file readers."""

import re
from pathlib import Path

import pytest

from aiopipe.files.compression import get_compression


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_file(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def compress(name, data):
    """Return `data` as one member in the compression that the suffix of `name` selects."""
    compression = get_compression(name)
    return compression.compress(data) if compression else data


def read_outcome(iterator):
    """Return the next element, or the line number of an element error."""
    try:
        return next(iterator)
    except ValueError as error:
        return f"error at {re.search(r'line [0-9]+', error.__notes__[-1])[0]}"


def read_outcomes(dataset, checkpoint=None):
    with dataset.iterator(checkpoint) as iterator:
        return list(iter(lambda: read_outcome(iterator), object()))


def read_restoring_at_each_step(dataset):
    actual = []
    checkpoint = None
    while True:
        with dataset.iterator(checkpoint) as iterator:
            try:
                actual.append(read_outcome(iterator))
            except StopIteration:
                return actual
            checkpoint = iterator.checkpoint()


def checkpoint_after(dataset, count):
    with dataset.iterator() as iterator:
        for _ in range(count):
            next(iterator)
        return iterator.checkpoint()
