"""`read_lines`: line endings, encodings and block boundaries."""

import random

import pytest

import aiopipe as ap
from aiopipe.formats import text
from tests.support.readers import (  # noqa: F401
    compress,
    read_outcomes,
    read_restoring_at_each_step,
    use_temporary_directory,
    write_file,
)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32-be", "iso2022_jp"])
@pytest.mark.parametrize("block_size", [4, 7, 1000])
def test_read_lines_resumes_at_any_block_size(monkeypatch, encoding, block_size):
    monkeypatch.setattr(text, "BLOCK_SIZE", block_size)
    generator = random.Random(block_size)
    content = "first" + "".join(generator.choices(["a", "日本", "\n", "\r\n", "\r", "x" * 9], k=80))
    lines = content.splitlines()
    expected = [
        line if len(line.encode()) <= 12 else f"error at line {number}"
        for number, line in enumerate(lines, 1)
    ]
    dataset = ap.read_lines(
        write_file("a", content.encode(encoding)), encoding=encoding, max_record_size=12
    )
    assert read_outcomes(dataset) == read_restoring_at_each_step(dataset) == expected


def test_only_cr_and_lf_end_a_line():
    line = "a\u2028b\x0b\x0c\x1c\x85\ufeff c "
    assert read_outcomes(ap.read_lines(write_file("a", f"\ufeff{line}\r\n\n"))) == [line, ""]


def test_undecodable_bytes_fail_only_their_line():
    dataset = ap.read_lines(write_file("a", b"a\ncaf\xe9\n\x81\nb"))
    assert read_outcomes(dataset) == ["a", "error at line 2", "error at line 3", "b"]
    assert read_outcomes(ap.read_lines("a", encoding="cp1252")) == [
        "a",
        "café",
        "error at line 3",
        "b",
    ]
    with pytest.raises(ValueError, match=r"(?s)not valid utf-8.*encoding=.*a, line 2"):
        list(dataset)


@pytest.mark.parametrize(
    ("content", "encoding", "message"),
    [
        ("a\nb\n".encode("utf-16"), "utf-8", "pass encoding='utf-16'"),
        ("a\nb\n".encode("utf-16-le"), "utf-8", "pass encoding='utf-16-le'"),
        ("a\nb\n".encode("utf-8-sig"), "cp1252", "pass encoding='utf-8'"),
        (compress("a.gz", b"a"), "utf-8", "compressed or binary"),
    ],
)
def test_wrong_encoding_or_binary_file_is_fatal(content, encoding, message):
    with pytest.raises(ValueError, match=message):
        list(ap.read_lines(write_file("a", content), encoding=encoding).ignore_errors())
