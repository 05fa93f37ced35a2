"""`allow_changes` with bytes appended to input files, and files added after the last."""

import bz2
import functools
import gzip
import lzma

import pytest

import aiopipe as ap
from aiopipe.files.integrity.checksums import CHUNK_SIZE
from aiopipe.files.reader import BLOCK_SIZE
from tests.support import binary_files
from tests.support.servers import http_server, s3  # noqa: F401


def append_bytes(path, data):
    with path.open("ab") as file:
        file.write(data)


def read_and_save(dataset, checkpoint=None, count=None):
    with dataset.iterator(checkpoint, allow_changes=True) as iterator:
        rows = list(iterator) if count is None else [next(iterator) for _ in range(count)]
        return rows, iterator.checkpoint()


@pytest.mark.parametrize(
    ("name", "encode"),
    [("a.txt", bytes), ("a.gz", gzip.compress), ("a.bz2", bz2.compress), ("a.xz", lzma.compress)],
)
@pytest.mark.parametrize(
    ("content", "appended"), [(b"1\n2\n", b"3\n"), (b"1\n2", b"\n3"), (b"1\r\n2\r", b"\n3\r\n")]
)
def test_appended_rows_are_read(tmp_path, name, encode, content, appended):
    path = tmp_path / name
    path.write_bytes(encode(content))
    _, checkpoint = read_and_save(ap.read_lines(path))
    append_bytes(path, encode(appended))
    with pytest.raises(ap.CheckpointError, match="allow_changes=True"):
        list(ap.read_lines(path).iterator(checkpoint))
    rows, checkpoint = read_and_save(ap.read_lines(path), checkpoint)
    assert rows == ["3"]
    assert list(ap.read_lines(path).iterator(checkpoint)) == []


def test_continued_last_line_is_rejected_once_it_was_yielded(tmp_path):
    path = tmp_path / "a.txt"
    path.write_bytes(b"1\n2")
    _, early_checkpoint = read_and_save(ap.read_lines(path), count=1)
    _, late_checkpoint = read_and_save(ap.read_lines(path))
    append_bytes(path, b"3\n")
    assert read_and_save(ap.read_lines(path), early_checkpoint)[0] == ["23"]
    with pytest.raises(ap.CheckpointError, match="continue that record"):
        read_and_save(ap.read_lines(path), late_checkpoint)


@pytest.mark.parametrize("size", [0, CHUNK_SIZE, BLOCK_SIZE, BLOCK_SIZE + 1024])
@pytest.mark.parametrize("has_next_file", [False, True])
def test_append_at_chunk_boundary_keeps_detecting_edits(tmp_path, size, has_next_file):
    path = tmp_path / "a.txt"
    path.write_bytes((b"x" * 1023 + b"\n") * (size // 1024))
    dataset = ap.read_lines(tmp_path / "*.txt")
    _, checkpoint = read_and_save(dataset)
    append_bytes(path, b"y\n")
    if has_next_file:
        (tmp_path / "b.txt").write_bytes(b"z\n")
    rows, later_checkpoint = read_and_save(dataset, checkpoint)
    assert rows == ["y", "z"][: 1 + has_next_file]
    if size:
        with path.open("r+b") as file:
            file.seek(size - 9000)
            file.write(b"!")
        for saved in (checkpoint, later_checkpoint):
            with pytest.raises(ap.CheckpointError, match="has changed since it was read"):
                read_and_save(dataset, saved)


@pytest.mark.parametrize("is_edited", [False, True])
def test_append_to_current_file_before_the_last(tmp_path, is_edited):
    content = b"1\n" + b"2" * 20_000 + b"\n"
    (tmp_path / "a.txt").write_bytes(content)
    (tmp_path / "b.txt").write_bytes(b"4\n")
    dataset = ap.read_lines(tmp_path / "*.txt")
    _, checkpoint = read_and_save(dataset, count=2)
    _, final_checkpoint = read_and_save(dataset)
    edited = content[:5000] + b"!" + content[5001:]
    (tmp_path / "a.txt").write_bytes((edited if is_edited else content) + b"3\n")
    if is_edited:
        with pytest.raises(ap.CheckpointError, match="edited"):
            read_and_save(dataset, checkpoint)
    else:
        assert read_and_save(dataset, checkpoint)[0] == ["3", "4"]
        with pytest.raises(ap.CheckpointError, match="would be lost"):
            read_and_save(dataset, final_checkpoint)


@pytest.mark.parametrize(
    "build_dataset", [ap.read_lines, lambda glob: ap.list_files(glob).flat_map(ap.read_lines)]
)
def test_many_files_are_added_after_the_last(tmp_path, build_dataset):
    dataset = build_dataset(tmp_path / "*.txt")
    checkpoint = None
    for numbers in (range(10, 13), range(13, 50), range(50, 99)):
        for number in numbers:
            (tmp_path / f"{number}.txt").write_text(str(number))
        rows, checkpoint = read_and_save(dataset, checkpoint)
        assert rows == list(map(str, numbers))
    (tmp_path / "0.txt").write_text("0")
    with pytest.raises(ap.CheckpointError, match="edited"):
        read_and_save(dataset, checkpoint)
    (tmp_path / "0.txt").unlink()
    (tmp_path / "11.txt").write_text("xx")
    with pytest.raises(ap.CheckpointError, match="has changed since it was read"):
        read_and_save(dataset, checkpoint)


def test_shuffled_listing_rejects_added_files(tmp_path):
    for name in "abc":
        (tmp_path / name).touch()
    dataset = ap.list_files(tmp_path / "*").shuffle(seed=0)
    _, checkpoint = read_and_save(dataset, count=1)
    (tmp_path / "d").touch()
    with pytest.raises(ap.CheckpointError, match="cannot change length"):
        read_and_save(dataset, checkpoint)


INDIRECT_READERS = {
    "parallel": lambda: ap.read_lines("*.txt").parallel(0, partitions=2),
    "closed parallel": lambda: ap.read_lines("*.txt").parallel(0).shuffle(9, seed=0),
    "parallel listing": lambda: ap.list_files("*.txt").flat_map(ap.read_lines).parallel(0),
    "disk cache": lambda: ap.read_lines("*.txt").cache("cache"),
    "memory cache": lambda: ap.read_lines("*.txt").cache(),
}


@pytest.mark.parametrize("name", INDIRECT_READERS)
@pytest.mark.parametrize("appended_path", ["b.txt", "c.txt"])
async def test_finished_job_reports_input_that_it_cannot_continue(
    tmp_path, monkeypatch, caplog, name, appended_path
):
    monkeypatch.chdir(tmp_path)
    append_bytes(tmp_path / "a.txt", b"1\n2\n")
    append_bytes(tmp_path / "b.txt", b"3\n")
    dataset = INDIRECT_READERS[name]()
    await dataset.collect()  # It fills a cache.
    write_output = functools.partial(dataset.write_jsonl, "out.jsonl", checkpoint="ckpt")
    for _ in range(2):
        assert await write_output(allow_changes=True) == 3
    assert not caplog.text
    append_bytes(tmp_path / appended_path, b"4\n")
    with pytest.raises(ap.CheckpointError, match="it had"):
        await write_output()
    with pytest.raises(ap.CheckpointError, match="has appended input"):
        await write_output(allow_changes=True)


def create_tar(numbers):
    return binary_files.make_tar([(f"{number}.txt", b"text") for number in numbers])


def create_tfrecord(numbers):
    return binary_files.make_tfrecord([b"%d" % number for number in numbers])


@pytest.mark.parametrize("count", [1, 3, None])
@pytest.mark.parametrize("encode", [bytes, gzip.compress])
def test_records_are_appended_to_tfrecord_file(tmp_path, count, encode):
    path = tmp_path / ("a.tfrecord" if encode is bytes else "a.tfrecord.gz")
    path.write_bytes(encode(create_tfrecord(range(3))))
    first_rows, checkpoint = read_and_save(ap.read_tfrecord(path), count=count)
    append_bytes(path, encode(create_tfrecord(range(3, 5))))
    rows, _ = read_and_save(ap.read_tfrecord(path), checkpoint)
    assert first_rows + rows == [b"0", b"1", b"2", b"3", b"4"]


@pytest.mark.parametrize("count", [1, None])
def test_tar_file_is_added(tmp_path, count):
    dataset = ap.read_tar(tmp_path / "*.tar")
    (tmp_path / "a.tar").write_bytes(create_tar(range(3)))
    first_rows, checkpoint = read_and_save(dataset, count=count)
    (tmp_path / "b.tar").write_bytes(create_tar(range(3, 5)))
    assert first_rows + read_and_save(dataset, checkpoint)[0] == list(dataset)


@pytest.mark.parametrize("count", [1, None])
@pytest.mark.parametrize("member_count", [4, 30])
def test_members_appended_to_tar_file_are_rejected(tmp_path, count, member_count):
    """They overwrite the end marker, which is an edit, and may leave the size unchanged."""
    path = tmp_path / "a.tar"
    path.write_bytes(create_tar(range(3)))
    _, checkpoint = read_and_save(ap.read_tar(path), count=count)
    path.write_bytes(create_tar(range(member_count)))
    with pytest.raises(ap.CheckpointError, match="it had"):
        read_and_save(ap.read_tar(path), checkpoint)


@pytest.mark.parametrize("count", [1, None])
@pytest.mark.parametrize("server_name", ["http_server", "s3"])
def test_rows_are_appended_to_remote_file(request, server_name, count):
    server = request.getfixturevalue(server_name)
    options = server.options if server_name == "s3" else None
    dataset = ap.read_lines(server.put("a.txt", b"1\n2\n"), storage_options=options)
    first_rows, checkpoint = read_and_save(dataset, count=count)
    server.put("a.txt", b"1\n2\n3\n")
    assert first_rows + read_and_save(dataset, checkpoint)[0] == ["1", "2", "3"]
    server.put("a.txt", b"0\n2\n3\n")
    with pytest.raises(ap.CheckpointError, match="edited"):
        read_and_save(dataset, checkpoint)


def test_parquet_file_is_added(tmp_path):
    dataset = ap.read_parquet(tmp_path / "*.parquet")
    checkpoint = None
    for number in range(2):
        (tmp_path / f"{number}.parquet").write_bytes(binary_files.make_parquet({"n": [number]}))
        rows, checkpoint = read_and_save(dataset, checkpoint)
        assert rows == [{"n": number}]


async def test_buffered_paths_follow_a_moved_directory_after_a_change(tmp_path):
    (tmp_path / "old").mkdir()
    for name in "abc":
        (tmp_path / "old" / name).write_text(name)
    _, checkpoint = read_and_save(ap.list_files(tmp_path / "old/*").shuffle(3, seed=0), count=1)
    (tmp_path / "old").rename(tmp_path / "new")
    dataset = ap.list_files(tmp_path / "new/*").shuffle(3, seed=0).prefetch(1)
    assert [path[-5:-2] async for path in dataset.iterator(checkpoint)] == ["new", "new"]
