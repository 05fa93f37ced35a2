"""Tests of indexed readers and the page cache on moto's S3, and across killed processes."""

import json
import os
import random
import subprocess
import sys
import time
import zlib
from pathlib import Path

import pytest

import aiopipe as ap
from aiopipe.files.connections import FileSystemConnection
from aiopipe.files.file import FileChanged
from aiopipe.files.page_cache import PAGE_SIZE
from tests.support.binary_files import make_parquet
from tests.support.readers import checkpoint_after, use_temporary_directory  # noqa: F401
from tests.support.servers import http_server, s3  # noqa: F401

# ruff: noqa: F811

ROW_COUNT = 3000
READER_SCRIPT = """
import sys, zlib, aiopipe as ap
ds = ap.read_lines(sys.argv[2:], cache_directory="cache", cache_max_bytes=int(sys.argv[1]))
while True:
    print(zlib.crc32("".join(ds).encode()), flush=True)
"""


def encode_rows(suffix, seed):
    rng = random.Random(seed)
    columns = {
        "id": list(range(seed * ROW_COUNT, (seed + 1) * ROW_COUNT)),
        "text": [rng.randbytes(300).hex() for _ in range(ROW_COUNT)],
    }
    if suffix == "parquet":
        return make_parquet(columns, row_group_size=500)
    rows = zip(*columns.values(), strict=True)
    return "".join(json.dumps({"id": id, "text": text}) + "\n" for id, text in rows).encode()


@pytest.fixture
def received_sizes(monkeypatch):
    """The length of each response with content."""
    sizes = []
    read = FileSystemConnection.read

    def record_size(connection):
        data = read(connection)
        sizes.append(len(data))
        return data

    monkeypatch.setattr(FileSystemConnection, "read", record_size)
    return sizes


@pytest.mark.parametrize("cache_directory", [None, "cache"])
@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_block_shuffle_resumes_and_detects_edits(s3, received_sizes, suffix, cache_directory):
    def create_dataset():
        return getattr(ap, f"read_{suffix}")(
            s3.url(f"*.{suffix}"),
            indexed=True,
            index_directory="indexes",
            cache_directory=cache_directory,
            storage_options=s3.options,
        ).shuffle(seed=0, block_size=2000)

    for seed in range(2):
        s3.put(f"{seed}.{suffix}", encode_rows(suffix, seed))
    ds = create_dataset()
    if suffix == "parquet" and not cache_directory:
        assert 0 < sum(received_sizes) < 200_000
    received_sizes.clear()
    assert len(create_dataset()) == 2 * ROW_COUNT
    assert received_sizes == []
    rows = list(ds)
    assert sorted(row["id"] for row in rows) == list(range(2 * ROW_COUNT))
    received_sizes.clear()
    checkpoint = checkpoint_after(ds, 4321)
    assert list(create_dataset().iterator(checkpoint)) == rows[4321:]
    assert bool(received_sizes) != bool(cache_directory)

    s3.put(f"1.{suffix}", encode_rows(suffix, 2))
    with pytest.raises(FileChanged):
        list(ds)
    with pytest.raises(ap.CheckpointError):
        list(create_dataset().iterator(checkpoint))
    assert max(row["id"] for row in create_dataset()) == 3 * ROW_COUNT - 1


def test_shared_cache_stays_correct_and_bounded_when_its_processes_are_killed(http_server):
    urls = [http_server.put(f"{seed}.txt", encode_rows("jsonl", seed)) for seed in range(3)]
    expected = b"%d\n" % zlib.crc32("".join(ap.read_lines(urls)).encode())
    max_bytes = 4 * PAGE_SIZE
    command = [sys.executable, "-c", READER_SCRIPT, str(max_bytes), *urls]
    environment = os.environ | {"PYTHONPATH": str(Path(ap.__file__).parents[1])}
    rng = random.Random(0)
    for _ in range(3):
        children = [
            subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) for _ in "ab"
        ]
        try:
            assert [child.stdout.readline() for child in children] == [expected] * 2
            time.sleep(rng.random() / 10)
        finally:
            for child in children:
                child.kill()
                child.communicate()
        assert 0 < sum(path.stat().st_size for path in Path("cache").iterdir()) <= max_bytes
