"""Tests of readers with `indexed=True`."""

import gzip
import itertools
import json
import os
import subprocess
import sys
import zlib
from pathlib import Path

import pytest

import aiopipe as ap
from aiopipe.files.file import FileChanged, LocalFile
from aiopipe.files.index import plan as index_plan
from aiopipe.files.index import stage as index_stage
from aiopipe.files.index.file_index import FileIndex
from tests.support.binary_files import make_example, make_parquet, make_tar, make_tfrecord
from tests.support.readers import (
    use_temporary_directory,  # noqa: F401
    write_file,
)
from tests.support.servers import http_server  # noqa: F401

ROW_COUNT = 60
INDEXED = {"indexed": True, "index_directory": "indexes"}
JSONL = b"".join(b'{"id": %d}\n' % number for number in range(ROW_COUNT))
IRREGULAR_TEXT = (
    b'\xef\xbb\xbf{"a": 1}\r\n\r\n# comment\n \xc2\xa0\n[2]\rnot json\n\xff\n"%s"\n' % (b"x" * 99)
) * 5 + b"3"
TFRECORD = make_tfrecord(make_example(id=[number]) for number in range(ROW_COUNT))
TAR = make_tar([(f"{n}.{suffix}", b"%d" % n) for n in range(20) for suffix in ("txt", "cls")])
PARQUET = make_parquet({"id": list(range(ROW_COUNT))}, row_group_size=7)
TEXT_OPTIONS = {"comment": "#", "max_record_size": 50}
FORMATS = {
    "a.jsonl": (ap.read_jsonl, JSONL, {}),
    "irregular.jsonl": (ap.read_jsonl, IRREGULAR_TEXT, TEXT_OPTIONS),
    "irregular.jsonl.gz": (ap.read_jsonl, gzip.compress(IRREGULAR_TEXT), TEXT_OPTIONS),
    "irregular.txt": (ap.read_lines, IRREGULAR_TEXT, TEXT_OPTIONS),
    "utf16.txt": (ap.read_lines, JSONL.decode().encode("utf-16"), {"encoding": "utf-16"}),
    "a.tfrecord": (ap.read_tfrecord, TFRECORD, {"example": True}),
    "zlib.tfrecord": (ap.read_tfrecord, zlib.compress(TFRECORD), {}),
    "a.tar": (ap.read_tar, TAR, {}),
    "a.tar.gz": (ap.read_tar, gzip.compress(TAR), {}),
    "a.parquet": (ap.read_parquet, PARQUET, {}),
    "selected.parquet": (ap.read_parquet, PARQUET, {"row_groups": [5, 1, 2]}),
}


@pytest.fixture(autouse=True)
def use_small_segments(monkeypatch):
    monkeypatch.setattr(index_plan, "SEGMENT_SIZE", 64)
    monkeypatch.setattr(index_stage, "_MAX_WINDOW_LENGTH", 16)


def iter_outcomes(iterator):
    while True:
        try:
            yield repr(next(iterator))
        except StopIteration:
            return
        except (ValueError, EOFError, FileNotFoundError) as error:
            yield repr(error)


def describe_outcomes(ds, checkpoint=None):
    with ds.iterator(checkpoint) as iterator:
        return list(iter_outcomes(iterator))


def checkpoint_after(ds, count):
    with ds.iterator() as iterator:
        list(itertools.islice(iter_outcomes(iterator), count))
        return iterator.checkpoint()


@pytest.mark.parametrize("name", FORMATS)
def test_every_order_has_the_rows_of_a_sequential_read(name):
    reader, content, options = FORMATS[name]
    paths = [write_file(name, content), write_file(f"other-{name}", content)]
    expected = describe_outcomes(reader(paths, **options))
    ds = reader(paths, **options, **INDEXED)
    assert len(ds) == len(expected)
    assert describe_outcomes(ds) == expected
    assert describe_outcomes(ds.skip(23).shard(3, 1)) == expected[24::3]
    order = ap.range(len(ds)).shuffle(seed=1)
    assert describe_outcomes(ds.shuffle(seed=1)) == [expected[index] for index in order]
    shuffled = ds.shuffle(seed=1, block_size=10)
    outcomes = describe_outcomes(shuffled)
    assert outcomes != expected
    assert sorted(outcomes) == sorted(expected)
    assert describe_outcomes(shuffled, checkpoint_after(shuffled, 13)) == outcomes[13:]


def test_empty_files_have_no_rows():
    paths = [write_file("a", b""), write_file("b", b"\n \n"), write_file("c", b"1\n")]
    assert list(ap.read_jsonl(paths, **INDEXED).shuffle(block_size=4)) == [1]
    assert list(ap.read_jsonl(paths[:2], **INDEXED).shuffle(block_size=4)) == []


@pytest.mark.parametrize("supports_ranges", [True, False])
def test_remote_rows_equal_local_ones(http_server, supports_ranges):  # noqa: F811
    http_server.supports_ranges = supports_ranges
    for name, reader in {"a.jsonl": ap.read_jsonl, "a.parquet": ap.read_parquet}.items():
        ds = reader(http_server.put(name, FORMATS[name][1]), **INDEXED)
        ids = [row["id"] for row in ds.shuffle(seed=0, block_size=20)]
        assert sorted(ids) == list(range(ROW_COUNT))
        http_server.put(name, FORMATS[name][1].replace(b"id", b"ID"))
        with pytest.raises(FileChanged):
            list(ds)


def test_stored_index_is_reused_until_the_file_changes(monkeypatch):
    path = write_file("a.jsonl", JSONL)
    ap.read_jsonl(path, **INDEXED)
    with monkeypatch.context() as patch:
        patch.delattr(LocalFile, "open_stored")
        patch.setattr(LocalFile, "open_raw", None)
        assert len(ap.read_jsonl(path, **INDEXED)) == ROW_COUNT
    status = os.stat(path)
    write_file(path, JSONL.replace(b'{"id": 7}\n', b"1\n2\n3\n4\n5\n"))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert len(ap.read_jsonl(path, **INDEXED)) == ROW_COUNT + 4


def test_corrupt_index_is_rebuilt():
    path = write_file("a.jsonl", JSONL)
    ap.read_jsonl(path, **INDEXED)
    (entry,) = Path("indexes").iterdir()
    content = entry.read_bytes()
    entry.write_bytes(content[:-1] + b"\1")
    assert len(list(ap.read_jsonl(path, **INDEXED))) == ROW_COUNT
    assert entry.read_bytes() == content
    index = FileIndex.decode(content)
    with pytest.raises(ValueError, match="offsets"):
        FileIndex.decode(index._replace(offsets=index.offsets[::-1]).encode())


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "a.tar"])
def test_edit_after_indexing_raises(name):
    reader, content, _ = FORMATS[name]
    ds = reader(write_file(name, content), **INDEXED)
    checkpoint = checkpoint_after(ds, 3)
    edited = bytearray(content)
    edited[{"a.jsonl": 7, "a.parquet": 40, "a.tar": 512}[name]] ^= 1
    write_file(name, bytes(edited))
    with pytest.raises(FileChanged, match="create the dataset again"):
        list(ds)
    for restored in (ds, reader(name, **INDEXED)):
        with pytest.raises(ap.CheckpointError):
            list(restored.iterator(checkpoint))


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_touched_or_copied_file_stays_valid(name):
    reader, content, _ = FORMATS[name]
    ds = reader(write_file(name, content), **INDEXED)
    expected = list(ds)[3:]
    checkpoint = checkpoint_after(ds, 3)
    os.utime(name, (1, 1.5))
    assert list(ds.iterator(checkpoint)) == expected
    os.mkdir("copy")
    copy = reader(write_file(f"copy/{name}", content), **INDEXED)
    assert list(copy.iterator(checkpoint)) == expected


def test_error_names_file_and_row():
    ds = ap.read_jsonl(write_file("a.jsonl", b"1\n2\nx\n"), **INDEXED)
    with pytest.raises(ValueError, match=r"a\.jsonl, row 3"):
        list(ds.shuffle(seed=0))


def test_concurrent_processes_build_the_index_once():
    write_file("a.jsonl", JSONL)
    script = """
import time, aiopipe as ap
from aiopipe.files.index.plan import IndexableReader
build_index = IndexableReader.build_index
def build_with_delay(*args):
    print("built")
    time.sleep(0.3)
    return build_index(*args)
IndexableReader.build_index = build_with_delay
print(len(ap.read_jsonl("a.jsonl", indexed=True, index_directory="indexes")))
"""
    environment = os.environ | {"PYTHONPATH": str(Path(ap.__file__).parents[1])}
    command = [sys.executable, "-c", script]
    children = [subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) for _ in "abc"]
    words = itertools.chain.from_iterable(child.communicate()[0].split() for child in children)
    assert sorted(words) == [b"60", b"60", b"60", b"built"]


def test_graph_round_trips():
    ds = ap.read_jsonl(write_file("a.jsonl", JSONL), **INDEXED).shuffle(seed=0, block_size=9)
    assert list(ap.from_graph(json.loads(json.dumps(ds.to_graph())))) == list(ds)


@pytest.mark.parametrize("options", [{}, INDEXED])
def test_corrupt_and_missing_files_are_one_element_error_each(options, http_server):  # noqa: F811
    truncated = gzip.compress(b"2\n3\n4", 0)[:-8]
    paths = [write_file("a", b"1\n"), "missing", write_file("b.gz", truncated)]
    paths += [http_server.put("c", b"5\n") + "-missing", write_file("d", b"6\n")]
    ds = ap.read_jsonl(paths, file_errors="element", **options)
    with ds.iterator() as iterator:
        assert next(iterator) == 1
        with pytest.raises(FileNotFoundError, match="missing"):
            next(iterator)
    assert list(ds.ignore_errors()) == [1, 2, 3, 6]
    outcomes = describe_outcomes(ds)
    assert len(outcomes) == 7
    for count in range(8):
        assert describe_outcomes(ds, checkpoint_after(ds, count)) == outcomes[count:]
    with pytest.raises(FileNotFoundError):
        list(ap.read_jsonl(paths, **options))


@pytest.mark.parametrize("options", [{}, INDEXED])
def test_parquet_file_without_footer_is_one_element_error(options):
    paths = [write_file("a.parquet", PARQUET[:-9]), write_file("b.parquet", PARQUET)]
    ds = ap.read_parquet(paths, file_errors="element", **options)
    assert len(describe_outcomes(ds)) == ROW_COUNT + 1
    assert len(list(ds.ignore_errors(EOFError))) == ROW_COUNT


@pytest.mark.parametrize(
    "options",
    [
        {"index_directory": "indexes"},
        {"indexed": True, "index_directory": "s3://bucket/indexes"},
        {"cache_max_bytes": 5},
        {"file_errors": "skip"},
    ],
)
def test_invalid_options_are_rejected(options):
    with pytest.raises(ValueError, match=list(options)[-1]):
        ap.read_lines("a.txt", **options)


@pytest.mark.parametrize("content", [JSONL + b"1\n", JSONL.replace(b"59", b"95")])
def test_allow_changes_does_not_accept_other_indexed_files(content):
    def create_dataset():
        return ap.read_jsonl("a.jsonl", **INDEXED).shuffle(seed=0, block_size=8)

    write_file("a.jsonl", JSONL)
    checkpoint = checkpoint_after(create_dataset(), 3)
    write_file("a.jsonl", content)
    with pytest.raises(ap.CheckpointError, match="digest of the indexed files"):
        list(create_dataset().iterator(checkpoint, allow_changes=True))


def test_resharding_over_an_edited_file_raises():
    ds = ap.read_jsonl(write_file("a.jsonl", JSONL), **INDEXED)
    checkpoints = [checkpoint_after(ds.shard(2, rank), 3) for rank in range(2)]
    assert next(ds.shard(3, 0).iterator(checkpoints)) == {"id": 6}
    write_file("a.jsonl", JSONL.replace(b"59", b"95"))
    with pytest.raises(ap.CheckpointError):
        ap.read_jsonl("a.jsonl", **INDEXED).shard(3, 0).iterator(checkpoints)


def test_disk_cache_of_indexed_files_detects_an_edit():
    write_file("a.jsonl", JSONL)
    for _ in range(2):
        assert len(list(ap.read_jsonl("a.jsonl", **INDEXED).cache("rows.cache"))) == ROW_COUNT
    write_file("a.jsonl", JSONL.replace(b"59", b"95"))
    with pytest.raises(ap.CheckpointError):
        list(ap.read_jsonl("a.jsonl", **INDEXED).cache("rows.cache"))


def test_corrupt_row_group_fails_only_its_own_rows():
    content = bytearray(PARQUET)
    content[4:12] = b"\xff" * 8
    ds = ap.read_parquet(write_file("a.parquet", bytes(content)), file_errors="element", **INDEXED)
    assert [row["id"] for row in ds.ignore_errors(ValueError)] == list(range(7, ROW_COUNT))


def test_slow_scan_shows_progress(monkeypatch, capsys):
    monkeypatch.setattr("aiopipe.files.index.store._PROGRESS_DELAY_SECONDS", 0)
    ap.read_jsonl(write_file("a.jsonl", JSONL), **INDEXED)
    assert "indexing read_jsonl: 100%" in capsys.readouterr().err
    ap.read_jsonl("a.jsonl", **INDEXED)
    assert not capsys.readouterr().err
