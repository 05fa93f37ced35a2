"""`read_jsonl`."""

import json
import math

import pytest

import aiopipe as ap
from tests.support.readers import (  # noqa: F401
    read_outcomes,
    read_restoring_at_each_step,
    use_temporary_directory,
    write_file,
)


def test_json_values_are_exact():
    values = [2**70, -(2**64), 0.1, 1e-320, -0.0, math.inf, "\u2028", "\ud800", None, {"a": [{}]}]
    content = "".join(f"{json.dumps(value)}\n" for value in [*values, math.nan]) + '"\u2028"\n1e999'
    assert repr(read_outcomes(ap.read_jsonl(write_file("a", content)))) == repr(
        [*values, math.nan, "\u2028", math.inf]
    )


def test_malformed_json_line_is_element_error():
    lines = [
        b"\xef\xbb\xbf1",
        b" ",
        b"{",
        b"2 3",
        b'"\xe9"',
        b"[" * 100_000,
        b"",
        b"\xef\xbb\xbf4",
        b'{"a',
    ]
    dataset = ap.read_jsonl(write_file("a", b"\r\n".join(lines)))
    errors = [f"error at line {number}" for number in (3, 4, 5, 6)]
    assert (
        read_outcomes(dataset)
        == read_restoring_at_each_step(dataset)
        == [1, *errors, 4, "error at line 9"]
    )


def test_indented_json_document_is_rejected():
    with pytest.raises(ValueError, match=r"json\.load"):
        list(ap.read_jsonl(write_file("a", json.dumps([1, 2], indent=1))).ignore_errors())
