"""A restore verifies the bytes that readers have consumed."""

import bz2
import gzip
import io
import os
import random
import shutil
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import aiopipe as ap
from aiopipe.checkpoint import migrations
from aiopipe.files import file
from aiopipe.files.file import LocalFile
from aiopipe.files.integrity import checksums, consumed_files
from aiopipe.files.integrity.checksums import (
    CHUNK_SIZE,
    ChecksumStream,
    ChecksumTracker,
    FileChecksum,
)
from aiopipe.files.integrity.fingerprint import (
    InputFiles,
    compute_files_fingerprint,
    find_files_difference,
)
from aiopipe.files.integrity.manifest import create_manifest
from aiopipe.formats.tfrecord.framing import frame_record

ROW_COUNT = 1500
ROWS = [random.Random(index).randbytes(500).hex() for index in range(ROW_COUNT)]
CHANGED = "has changed since it was read"


def replace_row(index, rows=ROWS):
    return [*rows[:index], rows[index][::-1], *rows[index + 1 :]]


def encode_lines(rows):
    return "".join(f"{row}\n" for row in rows).encode()


def encode_tar(rows):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for index, row in enumerate(rows):
            info = tarfile.TarInfo(f"{index}.txt")
            info.size = len(row)
            archive.addfile(info, io.BytesIO(row.encode()))
    return buffer.getvalue()


def encode_parquet(rows):
    table = pa.table({"text": rows, "unread": ROWS})
    options = {"compression": "none", "use_dictionary": False, "write_statistics": False}
    pq.write_table(table, buffer := io.BytesIO(), row_group_size=700, **options)
    return buffer.getvalue()


def encode_gzip(rows):
    """Put the edited row in a middle member, so that the length and final CRC-32 are unchanged."""
    parts = [rows[:100], rows[100:400], rows[400:]]
    return b"".join(gzip.compress(encode_lines(part), 0, mtime=0) for part in parts)


FORMATS = {
    "a.txt": (ap.read_lines, encode_lines),
    "a.txt.gz": (ap.read_lines, encode_gzip),
    "a.jsonl": (ap.read_jsonl, lambda rows: encode_lines(f'"{row}"' for row in rows)),
    "a.csv": (ap.read_csv, lambda rows: encode_lines(["text", *rows])),
    "a.tar": (lambda path: ap.read_tar(path).map(lambda sample: sample["txt"]), encode_tar),
    "a.tfrecord": (
        ap.read_tfrecord,
        lambda rows: b"".join(frame_record(row.encode()) for row in rows),
    ),
    "a.parquet": (ap.read_parquet, encode_parquet),
    "columns.parquet": (lambda path: ap.read_parquet(path, columns=["text"]), encode_parquet),
}


def save_after(dataset, element_count, checkpoint=None):
    with dataset.iterator(checkpoint) as iterator:
        for _ in range(element_count):
            next(iterator)
        return iterator.checkpoint()


def write_shards(directory, count, row_count=20):
    directory.mkdir(exist_ok=True)
    for index in range(count):
        (directory / f"{index:04}.txt").write_bytes(encode_lines(ROWS[:row_count]))
    return directory / "*.txt"


def edit_shard(directory, index, row_count=20):
    (directory / f"{index:04}.txt").write_bytes(encode_lines(replace_row(6)[:row_count]))


@pytest.fixture
def opened_names(monkeypatch):
    """Collect the names of the files whose content is read. Fresh files get a version."""
    monkeypatch.setattr(file, "_CLOCK_TICK_NS", 0)
    names = []

    def record_calls(method):
        def record_call(self, *arguments):
            names.append(self.name)
            return method(self, *arguments)

        return record_call

    for name in ("open_raw", "read_sample_at"):
        monkeypatch.setattr(LocalFile, name, record_calls(getattr(LocalFile, name)))
    return names


@pytest.mark.parametrize("name", FORMATS)
def test_restore_accepts_copy_and_rejects_same_size_edit(tmp_path, name):
    read, encode = FORMATS[name]
    (tmp_path / name).write_bytes(encode(ROWS))
    expected = list(read(tmp_path / name))
    # The second run must continue the checksum of the first.
    checkpoint = save_after(read(tmp_path / name), 600, save_after(read(tmp_path / name), 700))
    (tmp_path / "copy").mkdir()
    path = shutil.copy(tmp_path / name, tmp_path / "copy")
    assert list(read(path).iterator(checkpoint)) == expected[1300:]
    for index in (200, 1299):
        (tmp_path / name).write_bytes(encode(replace_row(index)))
        with pytest.raises(ap.CheckpointError, match=name):
            next(read(tmp_path / name).iterator(checkpoint))


def test_edit_that_preserves_modification_time_is_rejected(tmp_path):
    path = tmp_path / "a.txt"
    path.write_bytes(encode_lines(ROWS))
    os.utime(path, (1e9, 1e9))
    checkpoint = save_after(ap.read_lines(path), 1000)
    path.write_bytes(encode_lines(replace_row(200)))
    os.utime(path, (1e9, 1e9))
    iterator = ap.read_lines(path).iterator(checkpoint)
    for _ in range(2):
        with pytest.raises(ap.CheckpointError, match=CHANGED):
            next(iterator)
    with pytest.raises(ap.CheckpointError, match=CHANGED):
        next(ap.read_lines(path).iterator(iterator.checkpoint()))


def test_unmodified_files_are_not_read_and_copies_are_read_once(tmp_path, opened_names):
    checkpoint = save_after(ap.read_lines(write_shards(tmp_path / "a", 100)), 1010)
    opened_names.clear()
    save_after(ap.read_lines(tmp_path / "a/*.txt"), 1, checkpoint)
    assert opened_names == ["0050.txt"]
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    checkpoint = save_after(ap.read_lines(tmp_path / "b/*.txt"), 1, checkpoint)
    assert set(opened_names) >= {f"{index:04}.txt" for index in range(51)}
    opened_names.clear()
    save_after(ap.read_lines(tmp_path / "b/*.txt"), 1, checkpoint)
    assert opened_names == ["0050.txt"]


def test_restore_of_unmodified_file_seeks(tmp_path, monkeypatch, opened_names):
    path = tmp_path / "a.txt"
    path.write_bytes(encode_lines(ROWS * 4))
    checkpoint = save_after(ap.read_lines(path), 5900)
    read_sizes = []

    class CountingFile(io.FileIO):
        def readinto(self, buffer):
            read_sizes.append(super().readinto(buffer))
            return read_sizes[-1]

        read = io.RawIOBase.read

    monkeypatch.setattr(LocalFile, "open_raw", lambda _: CountingFile(path))
    assert list(ap.read_lines(path).iterator(checkpoint)) == ROWS[1400:]
    assert 0 < sum(read_sizes) < 4 * CHUNK_SIZE


PIPELINES = {
    "reader": ap.read_lines,
    "shard": lambda paths: ap.read_lines(paths).shard(2, 0),
    "shuffle": lambda paths: ap.read_lines(paths).shuffle(50, seed=0),
    "take": lambda paths: ap.read_lines(paths).take(500),
    "concatenate": lambda paths: ap.read_lines(paths).concatenate(ap.from_iterable("ab")),
    "repeat": lambda paths: ap.read_lines(paths).repeat(2),
    "flat_map": lambda paths: ap.list_files(paths).flat_map(ap.read_lines),
    "path list": lambda paths: ap.from_iterable(sorted(paths.parent.iterdir())).flat_map(
        ap.read_lines
    ),
    "inner take": lambda paths: ap.list_files(paths).flat_map(lambda p: ap.read_lines(p).take(9)),
    "interleave": lambda paths: (
        ap.list_files(paths).map(str).shuffle(9, seed=0).interleave(ap.read_lines, 3)
    ),
}


@pytest.mark.parametrize("name", PIPELINES)
async def test_finished_job_rejects_edit_of_any_consumed_file(tmp_path, name):
    dataset = PIPELINES[name](write_shards(tmp_path / "in", 40))
    for _ in range(2):
        await dataset.write_jsonl(tmp_path / "out.jsonl", checkpoint=tmp_path / "job")
    edit_shard(tmp_path / "in", 14)
    with pytest.raises(ap.CheckpointError, match=r"001[45]\.txt"):
        await dataset.write_jsonl(tmp_path / "out.jsonl", checkpoint=tmp_path / "job")


def test_edit_between_verification_and_first_read_breaks_stream(tmp_path, opened_names):
    dataset = ap.read_lines(write_shards(tmp_path, 1))
    with dataset.iterator(save_after(dataset, 10)) as iterator:
        edit_shard(tmp_path, 0)
        os.utime(tmp_path / "0000.txt", (1e9, 1e9))
        with pytest.raises(OSError, match="changed while it was being read"):
            next(iterator)


@pytest.mark.parametrize("file_count", [3, 70])
def test_version_1_identity_is_migrated_whole(tmp_path, file_count):
    write_shards(tmp_path, file_count)
    (tmp_path / "z to (1 bytes).txt").write_text("a")
    files = [LocalFile(str(path)) for path in sorted(tmp_path.iterdir())]
    key = "Iterator::ReadLines:files"
    state = {key: migrations.encode_file_identity_as_version_1(create_manifest(files).encode())}
    assert state[key][2][0].startswith("0000.txt (20020 bytes)")
    migrations.migrate_checkpoint(1, [], state)
    assert InputFiles.decode(state[key], key).find_difference(files) is None
    (tmp_path / "0001.txt").write_text("shorter")
    files[1] = LocalFile(str(tmp_path / "0001.txt"))
    assert "it had 000" in InputFiles.decode(state[key], key).find_difference(files)


def test_open_inner_reader_rejects_edit(tmp_path):
    write_shards(tmp_path, 2)
    paths = sorted(map(str, tmp_path.iterdir()))
    dataset = ap.from_iterable(paths).interleave(ap.read_lines, 2)
    checkpoint = save_after(dataset, 20)
    edit_shard(tmp_path, 1)
    with pytest.raises(ap.CheckpointError, match=CHANGED):
        list(dataset.iterator(checkpoint))


def test_path_list_keeps_checksums_across_restores_and_accepts_deleted_files(tmp_path):
    write_shards(tmp_path, 4)
    dataset = ap.from_iterable(sorted(map(str, tmp_path.iterdir()))).flat_map(ap.read_lines)
    checkpoint = save_after(dataset, 40, save_after(dataset, 30))
    edit_shard(tmp_path, 0)
    with pytest.raises(ap.CheckpointError, match=r"content of 0000\.txt"):
        next(dataset.iterator(checkpoint))
    (tmp_path / "0000.txt").unlink()
    assert list(dataset.iterator(checkpoint)) == ROWS[10:20]


def test_files_of_closed_reader_may_be_deleted(tmp_path):
    dataset = ap.read_lines(write_shards(tmp_path / "in", 1)).concatenate(ap.from_iterable("ab"))
    checkpoint = save_after(dataset, 21)
    shutil.rmtree(tmp_path / "in")
    assert list(dataset.iterator(checkpoint)) == ["b"]


def test_checkpoint_size_does_not_grow_with_file_count(tmp_path):
    dataset = ap.read_lines(write_shards(tmp_path, 2000, row_count=1))
    assert len(save_after(dataset, 2000)) < 8000


def test_content_beyond_limit_is_verified_by_sample(tmp_path, monkeypatch, opened_names):
    monkeypatch.setattr(checksums, "MAX_VERIFIED_BYTES", 100_000)
    monkeypatch.setattr(consumed_files, "SAMPLE_COUNT", 8)
    checkpoint = save_after(ap.read_lines(write_shards(tmp_path / "a", 200)), 3990)
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    opened_names.clear()
    assert len(list(ap.read_lines(tmp_path / "b/*.txt").iterator(checkpoint))) == 10
    assert len(set(opened_names)) < 50
    for index in range(200):
        edit_shard(tmp_path / "b", index)
    with pytest.raises(ap.CheckpointError, match=CHANGED):
        next(ap.read_lines(tmp_path / "b/*.txt").iterator(checkpoint))


def test_sample_detects_edit_of_file_beyond_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(checksums, "MAX_VERIFIED_BYTES", 0)
    path = tmp_path / "a.txt"
    path.write_bytes(encode_lines(ROWS))
    checkpoint = save_after(ap.read_lines(path), 1000)
    path.write_bytes(encode_lines(replace_row(200)))
    with pytest.raises(ap.CheckpointError, match=CHANGED):
        next(ap.read_lines(path).iterator(checkpoint))


@pytest.mark.parametrize(
    "rows",
    [replace_row(200), [*replace_row(200), "more"], ROWS[:900]],
    ids=["same", "grown", "cut"],
)
def test_rewrite_during_read_breaks_stream(tmp_path, rows):
    path = tmp_path / "a.txt"
    path.write_bytes(encode_lines(ROWS))
    os.utime(path, (1e9, 1e9))
    with ap.read_lines(path).ignore_errors().iterator() as iterator:
        next(iterator)
        path.write_bytes(encode_lines(rows))
        with pytest.raises(OSError, match="changed while it was being read"):
            list(iterator)


def test_append_touch_and_rename_during_read_are_accepted(tmp_path):
    path = tmp_path / "a.txt"
    path.write_bytes(encode_lines(ROWS))
    with ap.read_lines(path).iterator() as iterator:
        actual = [next(iterator)]
        os.utime(path, (1e9, 1e9))
        actual += [next(iterator) for _ in range(600)]
        with path.open("ab") as stream:
            stream.write(b"more\n")
        (tmp_path / "new").write_bytes(bz2.compress(b"other"))
        os.replace(tmp_path / "new", path)
        assert actual + list(iterator) == [*ROWS, "more"]


@pytest.mark.parametrize("seed", range(20))
def test_checksum_covers_every_byte_of_random_reads(seed):
    generator = random.Random(seed)
    size = generator.choice([0, 5, CHUNK_SIZE, 3 * CHUNK_SIZE, 6 * CHUNK_SIZE + 77])
    content = generator.randbytes(size)
    tracker = ChecksumTracker(FileChecksum())
    stream = ChecksumStream(io.BytesIO(content), tracker)
    for _ in range(8):
        offset = stream.seek(generator.randrange(size + CHUNK_SIZE))
        length = generator.choice([1, 1000, CHUNK_SIZE, 2 * CHUNK_SIZE])
        data = stream.read(length)
        assert data == content[offset : offset + length]
        checksum = tracker.get_checksum(size, None)
        assert checksum.end_offset in (None, size)
        assert checksum.matches_content(io.BytesIO(content + b"appended"))
        if data:
            edited = bytearray(content)
            edited[offset + generator.randrange(len(data))] ^= 1
            assert not checksum.matches_content(io.BytesIO(edited))


def test_fingerprint_accepts_copy_and_detects_edit(tmp_path):
    def list_local_files(name):
        return [LocalFile(str(path)) for path in sorted((tmp_path / name).iterdir())]

    write_shards(tmp_path / "a", 70)
    fingerprint = compute_files_fingerprint(list_local_files("a"))
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    assert find_files_difference(fingerprint, list_local_files("b")) is None
    edit_shard(tmp_path / "b", 34)
    assert "0033.txt to 0035.txt" in find_files_difference(fingerprint, list_local_files("b"))
