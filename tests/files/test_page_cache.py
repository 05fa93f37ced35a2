"""Tests of `cache_directory`."""

import random
from pathlib import Path

import pytest

import aiopipe as ap
from aiopipe.files.page_cache import PAGE_SIZE
from tests.support.binary_files import make_parquet
from tests.support.readers import use_temporary_directory, write_file  # noqa: F401
from tests.support.servers import http_server as server  # noqa: F401

# ruff: noqa: F811


def make_lines(seed, count=2500):
    rng = random.Random(seed)
    return [rng.randbytes(500).hex() for _ in range(count)]


def put_lines(server, name, lines):
    return server.put(name, "\n".join(lines).encode())


def count_content_requests(server):
    count = sum(headers.get("Range") != "bytes=0-0" for _, headers in server.requests)
    server.requests.clear()
    return count


@pytest.mark.parametrize("options", [{}, {"indexed": True, "index_directory": "indexes"}])
def test_second_read_requests_only_metadata_until_the_file_changes(server, options):
    for seed in range(2):
        lines = make_lines(seed)
        url = put_lines(server, "a.txt", lines)
        assert list(ap.read_lines(url, cache_directory="cache", **options)) == lines
        assert count_content_requests(server) > 0
        assert list(ap.read_lines(url, cache_directory="cache", **options)) == lines
        assert count_content_requests(server) == 0


def test_parquet_is_cached(server):
    url = server.put("a.parquet", make_parquet({"text": make_lines(0)}, row_group_size=500))
    expected = list(ap.read_parquet(url, cache_directory="cache"))
    server.requests.clear()
    assert list(ap.read_parquet(url, cache_directory="cache")) == expected
    assert count_content_requests(server) == 0


@pytest.mark.parametrize("max_bytes", [100, 2 * PAGE_SIZE])
def test_size_is_bounded_and_other_files_are_kept(server, max_bytes):
    write_file("cache/empty.txt", "")
    lines = make_lines(0)
    urls = [put_lines(server, name, lines) for name in "ab"]
    ds = ap.read_lines(urls, cache_directory="cache", cache_max_bytes=max_bytes)
    assert list(ds) == lines * 2
    assert sum(path.stat().st_size for path in Path("cache").iterdir()) <= max_bytes
    assert Path("cache/empty.txt").exists()


def test_partial_page_is_fetched_again(server):
    lines = make_lines(0)
    ds = ap.read_lines(put_lines(server, "a.txt", lines), cache_directory="cache")
    list(ds)
    pages = list(Path("cache").glob("*.aiopipe-page"))
    assert len(pages) == 3
    for path, size in zip(pages, [0, 16, 1000], strict=True):
        path.write_bytes(path.read_bytes()[:size])
    assert list(ds) == lines


def test_file_without_a_version_is_not_cached(server):
    server.has_etags = False
    for lines in (["old"], ["new"]):
        assert list(ap.read_lines(put_lines(server, "a", lines), cache_directory="cache")) == lines


def test_unwritable_directory_only_warns(server, caplog):
    directory = write_file("file", "") + "/cache"
    assert list(ap.read_lines(put_lines(server, "a", ["x"]), cache_directory=directory)) == ["x"]
    assert "cannot write to cache_directory" in caplog.text
