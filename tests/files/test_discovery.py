"""Expansion and validation of `paths`."""

import io
import os
import re
from pathlib import Path

import pytest

import aiopipe as ap
from tests.support.readers import read_outcomes, use_temporary_directory, write_file  # noqa: F401


def test_globs_are_sorted_and_lists_keep_their_order():
    for name in ["d/b.txt", "d/a.txt", "d/.hidden.txt", "d/e.txt/c.txt", "odd[1].txt", "odd1.txt"]:
        write_file(name, name)
    paths = ["odd[1].txt", Path("d/**/*.txt"), "file://" + os.path.abspath("odd1.txt")]
    assert read_outcomes(ap.read_lines(paths)) == [
        "odd[1].txt",
        "d/a.txt",
        "d/b.txt",
        "d/e.txt/c.txt",
        "odd1.txt",
    ]
    assert read_outcomes(ap.list_files("d/?.txt")) == ["d/a.txt", "d/b.txt"]


@pytest.mark.parametrize("reader", [ap.list_files, ap.read_lines, ap.read_jsonl, ap.read_csv])
@pytest.mark.parametrize(
    ("path", "error_type"),
    [("none", FileNotFoundError), ("*.none", FileNotFoundError), (".", IsADirectoryError)],
)
def test_missing_file_is_fatal_before_first_element(reader, path, error_type):
    with reader([write_file("a", "1\n2\n"), path]).ignore_errors().iterator() as iterator:
        for _ in range(2):
            with pytest.raises(error_type, match=re.escape(path)):
                next(iterator)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"paths": []}, "paths must name at least one file"),
        ({"paths": 3}, "paths must be a path"),
        ({"paths": Path().glob("*")}, r"paths must have a fixed order.*sorted"),
        ({"paths": io.StringIO()}, "paths must be a path, got an open file"),
        ({"encoding": "hex"}, "encoding must be the name of a text encoding, got 'hex'"),
        ({"max_record_size": 0}, "max_record_size must be at least 1, got 0"),
        ({"storage_options": "key"}, "storage_options must be a dict"),
    ],
)
def test_invalid_argument_is_rejected_at_construction(arguments, message):
    with pytest.raises((TypeError, ValueError), match=f"read_lines: {message}"):
        ap.read_lines(**{"paths": "a", **arguments})
