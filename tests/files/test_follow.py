"""Tests of `follow=True` and `watch=True`."""

import asyncio
import gzip
import logging.handlers
import os
import shutil
import time

import pytest

import aiopipe as ap
from aiopipe.checkpoint.blob import unpack
from aiopipe.files.watch import WatchFilesStage
from aiopipe.formats.follow import FollowStage


@pytest.fixture(autouse=True)
def shorten_intervals(monkeypatch):
    monkeypatch.setattr(FollowStage, "interval_seconds", 0.001)
    monkeypatch.setattr(WatchFilesStage, "interval_seconds", 0.001)
    monkeypatch.setattr("aiopipe.files.log_follower.GAP_CONFIRMATION_SECONDS", 0)


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "app.log"
    path.write_text("one\ntwo\n")
    return path


def append_bytes(path, data):
    with path.open("ab") as file:
        file.write(data)


async def read_elements(iterator, count):
    async with asyncio.timeout(20):
        return [await anext(iterator) for _ in range(count)]


async def assert_no_element(iterator):
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(anext(iterator), 0.03)


def rotate_by_rename(path):
    path.rename(f"{path}.1")


def rotate_by_copy(path):
    shutil.copy(path, f"{path}.1")
    os.truncate(path, 0)


def rotate_by_compression(path):
    path.with_suffix(".log.1.gz").write_bytes(gzip.compress(path.read_bytes()))
    path.unlink()


def rotate_to_other_name(path):
    path.rename(path.with_name("old.txt"))


async def test_partial_line_is_yielded_only_when_complete(path):
    async with ap.read_lines(path, follow=True).iterator() as iterator:
        append_bytes(path, b"caf\xc3")
        assert await read_elements(iterator, 2) == ["one", "two"]
        await assert_no_element(iterator)
        append_bytes(path, b"\xa9\r")
        assert await read_elements(iterator, 1) == ["café"]
        iterator.load_state_dict(iterator.state_dict())
        append_bytes(path, b"\nPAR1\n")
        assert await read_elements(iterator, 1) == ["PAR1"]


@pytest.mark.parametrize("bom", ["", "\ufeff"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("chunk_size", [1, 2, 5, 100])
def test_line_ends_and_bom_give_the_same_lines(path, monkeypatch, chunk_size, line_end, bom):
    monkeypatch.setattr("aiopipe.files.log_follower._CHUNK_SIZE", chunk_size)
    expected = ["café", "", "two", "three"]
    path.write_bytes((bom + line_end.join([*expected, "partial"])).encode())
    assert list(ap.read_lines(path, follow=True).take(4)) == expected


@pytest.mark.parametrize("is_restored", [False, True])
@pytest.mark.parametrize(
    "rotate", [rotate_by_rename, rotate_by_copy, rotate_by_compression, rotate_to_other_name]
)
async def test_rotation_loses_and_repeats_no_line(path, rotate, is_restored):
    dataset = ap.read_lines(path, follow=True)
    async with dataset.iterator() as iterator:
        assert await read_elements(iterator, 1) == ["one"]
        append_bytes(path, b"three\nunterminated")
        rotate(path)
        path.write_text("a first line that is longer than the whole old file\n")
        if is_restored:
            iterator.load_state_dict(iterator.state_dict())
        lines = await read_elements(iterator, 4)
        assert lines == ["two", "three", "unterminated", path.read_text().strip()]
        await assert_no_element(iterator)


@pytest.mark.parametrize("is_restored", [False, True])
async def test_several_rotations_between_two_reads_are_followed_in_order(path, is_restored):
    handler = logging.handlers.RotatingFileHandler(path, maxBytes=20, backupCount=20)
    expected = [f"line {index}" for index in range(30)]
    async with ap.read_lines(path, follow=True).iterator() as iterator:
        await read_elements(iterator, 2)
        for line in expected:
            handler.emit(logging.makeLogRecord({"msg": line}))
        handler.close()
        if is_restored:
            iterator.load_state_dict(iterator.state_dict())
        assert await read_elements(iterator, 30) == expected
        await assert_no_element(iterator)


async def test_old_file_is_read_until_the_new_one_has_data(path):
    async with ap.read_lines(path, follow=True).iterator() as iterator:
        await read_elements(iterator, 2)
        rotate_by_rename(path)
        path.touch()
        await assert_no_element(iterator)
        append_bytes(path.with_suffix(".log.1"), b"three\n")
        assert await read_elements(iterator, 1) == ["three"]


async def test_truncation_restarts_a_live_read_and_rejects_a_restore(path):
    dataset = ap.read_lines(path, follow=True)
    async with dataset.iterator() as iterator:
        await read_elements(iterator, 2)
        checkpoint = iterator.checkpoint()
        path.write_text("ONE\nTWO\nTHREE\n")
        assert await read_elements(iterator, 3) == ["ONE", "TWO", "THREE"]
    with pytest.raises(ap.CheckpointError, match="deleted, truncated or rewritten"):
        await anext(dataset.iterator(checkpoint))


def rotate_through_names(path, names):
    """Rename the log to each name in turn. The next log has one line: that name."""
    for index, name in enumerate(names, 1):
        path.rename(path.with_name(name))
        path.write_text(f"after {name}\n")
        set_age(path, -index)


@pytest.mark.parametrize("is_restored", [False, True])
@pytest.mark.parametrize(
    ("names", "deleted_name", "message"),
    [
        (["app.log.3", "app.log.2", "app.log.1"], "app.log.2", "rotated file 2 between"),
        (["app.log.7", "app.log.8", "app.log.9"], "app.log.8", "rotated file 8 between"),
        (["app.log.2", "app.log.1"], "app.log.1", "rotated file 1 between"),
        (["app.log.1", "app.log.old"], None, "app.log.old was written between"),
        (["app-0800.log", "app-0900.log"], None, "app-0900.log was written between"),
    ],
)
async def test_skipped_rotated_file_is_one_error(path, names, deleted_name, message, is_restored):
    async with ap.read_lines(path, follow=True).iterator() as iterator:
        await read_elements(iterator, 2)
        rotate_through_names(path, names)
        if deleted_name:
            path.with_name(deleted_name).unlink()
        if is_restored:
            iterator.load_state_dict(iterator.state_dict())
        with pytest.raises(OSError, match=f"may have been lost.*{message}"):
            await read_elements(iterator, 1)
        iterator.load_state_dict(iterator.state_dict())
        expected = [f"after {name}" for name in names[1:]]
        assert await read_elements(iterator, len(expected)) == expected
        await assert_no_element(iterator)


async def test_falling_behind_the_retained_files_is_an_error(path):
    handler = logging.handlers.RotatingFileHandler(path, maxBytes=8, backupCount=1)
    async with ap.read_lines(path, follow=True).iterator() as iterator:
        await read_elements(iterator, 2)
        for index in range(4):
            handler.emit(logging.makeLogRecord({"msg": f"line {index}"}))
        handler.close()
        with pytest.raises(OSError, match="keep more rotated files"):
            await read_elements(iterator, 1)
        assert await read_elements(iterator, 2) == ["line 2", "line 3"]


async def test_other_logs_and_expired_indices_are_no_gap(path):
    other_log = path.with_name("app-errors.log")
    other_log.touch()
    async with ap.read_lines(path, follow=True).iterator() as iterator:
        await read_elements(iterator, 2)
        append_bytes(other_log, b"unrelated\n")
        shutil.copy(path, f"{path}.backup")
        rotate_through_names(path, ["app.log.8", "app.log.9"])
        assert await read_elements(iterator, 2) == ["after app.log.8", "after app.log.9"]


async def test_gap_of_a_rotation_in_progress_is_awaited(path, monkeypatch):
    monkeypatch.setattr("aiopipe.files.log_follower.GAP_CONFIRMATION_SECONDS", 1000)
    async with ap.read_lines(path, follow=True).iterator() as iterator:
        await read_elements(iterator, 2)
        rotate_through_names(path, ["app.log.2"])
        await assert_no_element(iterator)
        rotate_through_names(path, ["app.log.1"])
        assert await read_elements(iterator, 2) == ["after app.log.2", "after app.log.1"]


async def test_truncation_of_unread_data_is_an_error(path):
    append_bytes(path, b"partial")
    async with ap.read_lines(path, follow=True).iterator() as iterator:
        await read_elements(iterator, 2)
        path.write_text("new\n")
        with pytest.raises(OSError, match="truncated after 8 of at least 15 bytes"):
            await read_elements(iterator, 1)
        assert await read_elements(iterator, 1) == ["new"]


async def test_copy_and_truncation_before_the_first_line_is_an_error(path):
    path.write_text("")
    dataset = ap.read_lines(path, follow=True)
    async with dataset.iterator() as iterator:
        while not unpack(iterator.checkpoint()).state["Iterator::FollowLines:cursor"]:
            await assert_no_element(iterator)
        checkpoint = iterator.checkpoint()
    append_bytes(path, b"one\n")
    rotate_by_copy(path)
    append_bytes(path, b"two\n")
    async with dataset.iterator(checkpoint) as iterator:
        with pytest.raises(OSError, match=r"copied to .*app\.log\.1 and truncated"):
            await read_elements(iterator, 1)
        assert await read_elements(iterator, 1) == ["two"]


def test_invalid_lines_are_element_errors_with_their_numbers(path):
    path.write_bytes(b'1\n\n# note\nnull\n{bad\n"' + b"x" * 200_000 + b'"\n2\n')
    dataset = ap.read_jsonl(path, follow=True, comment="#", max_record_size=100)
    with dataset.iterator() as iterator:
        assert next(iterator) == 1
        iterator.load_state_dict(iterator.state_dict())
        assert next(iterator) is None
        with pytest.raises(ValueError, match=r"(?s)not JSON.*line 5"):
            next(iterator)
        with pytest.raises(ValueError, match=r"(?s)max_record_size=100.*line 6"):
            next(iterator)
        assert next(iterator) == 2


@pytest.mark.parametrize(
    ("paths", "options"),
    [
        ("*.log", {}),
        (["a.log", "b.log"], {}),
        ("memory://a.log", {}),
        ("a.log.gz", {}),
        ("a.log", {"encoding": "utf-16"}),
        ("a.log", {"indexed": True}),
    ],
)
def test_unsupported_file_is_rejected(paths, options):
    with pytest.raises(ValueError, match="read_lines: follow=True requires"):
        ap.read_lines(paths, follow=True, **options)


def test_missing_path_raises(tmp_path):
    with pytest.raises(FileNotFoundError):
        list(ap.read_lines(tmp_path / "missing", follow=True).take(1))
    with pytest.raises(FileNotFoundError):
        list(ap.list_files(tmp_path / "missing" / "*", watch=True).take(1))


def set_age(path, seconds):
    os.utime(path, (time.time() - seconds,) * 2)


def create_settled_file(path):
    path.touch()
    set_age(path, 10)
    return str(path)


async def test_watch_lists_each_settled_file_once(tmp_path, monkeypatch):
    monkeypatch.setattr("aiopipe.files.watch.SETTLE_SECONDS", 1000)
    dataset = ap.list_files(tmp_path / "*.{csv,txt}", watch=True)
    async with dataset.iterator() as iterator:
        await assert_no_element(iterator)
        create_settled_file(tmp_path / "b.csv")
        await assert_no_element(iterator)
        monkeypatch.setattr("aiopipe.files.watch.SETTLE_SECONDS", 1)
        assert await read_elements(iterator, 1) == [str(tmp_path / "b.csv")]
        checkpoint = iterator.checkpoint()
    expected = [create_settled_file(tmp_path / name) for name in ("a.csv", "c.txt")]
    async with dataset.iterator(checkpoint) as iterator:
        assert await read_elements(iterator, 2) == expected
        await assert_no_element(iterator)
        os.remove(expected[0])
        marker_path = create_settled_file(tmp_path / "d.csv")
        assert await read_elements(iterator, 1) == [marker_path]
        create_settled_file(tmp_path / "a.csv")
        assert await read_elements(iterator, 1) == expected[:1]


async def test_watch_lists_a_replaced_file_again_but_not_an_appended_one(path):
    dataset = ap.list_files(path.parent / "*.log", watch=True)
    set_age(path, 30)
    async with dataset.iterator() as iterator:
        assert await read_elements(iterator, 1) == [str(path)]
        append_bytes(path, b"three\n")
        set_age(path, 20)
        await asyncio.sleep(0.03)  # A file has no version within one clock tick of a change.
        await assert_no_element(iterator)
        checkpoint = iterator.checkpoint()
    path.write_text("another file\n")
    set_age(path, 10)
    async with dataset.iterator(checkpoint) as iterator:
        assert await read_elements(iterator, 1) == [str(path)]
        await assert_no_element(iterator)


def test_watch_rejects_a_full_shuffle():
    with pytest.raises(ValueError, match="buffer_size is required"):
        ap.list_files("*", watch=True).shuffle()
