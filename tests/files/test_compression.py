"""Compressed input files."""

import re

import pytest

import aiopipe as ap
from aiopipe.formats import text
from tests.support.readers import (  # noqa: F401
    compress,
    read_restoring_at_each_step,
    use_temporary_directory,
    write_file,
)

SUFFIXES = [".gz", ".ZST", ".bz2", ".Xz"]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_compressed_members_are_one_stream(monkeypatch, suffix):
    monkeypatch.setattr(text, "BLOCK_SIZE", 4)
    name = "a.txt" + suffix
    dataset = ap.read_lines(
        write_file(name, compress(name, b"one\ntw") + compress(name, b"o\nthree\n"))
    )
    assert read_restoring_at_each_step(dataset) == ["one", "two", "three"]


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("fault", ["truncated", "corrupt", "empty"])
def test_corrupt_compressed_file_is_fatal_after_valid_lines(suffix, fault):
    name = "a" + suffix
    first = compress(name, b"one\ntw")
    second = compress(name, b"o\n")
    content = {"truncated": first + second[:10], "corrupt": first + b"?" + second, "empty": b""}
    actual = []
    with pytest.raises(ValueError if fault == "corrupt" else EOFError, match=re.escape(name)):
        actual.extend(ap.read_lines(write_file(name, content[fault])).ignore_errors())
    assert actual == ([] if fault == "empty" else ["one"])
