"""Locks, permissions and syncing of checkpoints and outputs."""

import asyncio
import errno
import os
import stat
import sys
from pathlib import Path

import pytest

import aiopipe as ap
from aiopipe.checkpoint import durable

fcntl = pytest.importorskip("fcntl")

ROWS = [{"index": index} for index in range(3)]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


async def start_blocked_job(method, path, **options):
    """Return the task of a job that waits before its last row, and the event that releases it."""
    is_blocked = asyncio.Event()
    may_continue = asyncio.Event()

    async def wait_at_last_row(row):
        if row == ROWS[-1]:
            is_blocked.set()
            await may_continue.wait()
        return row

    write = getattr(ap.from_iterable(ROWS).map(wait_at_last_row), method)
    task = asyncio.create_task(write(path, every=0, **options))
    await asyncio.wait_for(is_blocked.wait(), 30)
    return task, may_continue


def create_failing_call(error_number):
    def raise_error(*_):
        raise OSError(error_number, os.strerror(error_number))

    return raise_error


@pytest.mark.parametrize("name", ["jsonl", "parquet"])
@pytest.mark.parametrize("first_checkpoint", [None, "first.ckpt"])
@pytest.mark.parametrize("second_checkpoint", [None, "second.ckpt"])
async def test_second_job_cannot_write_the_output(name, first_checkpoint, second_checkpoint):
    Path("link").symlink_to("data/out")
    Path("directory_link").symlink_to("data")
    method = f"write_{name}"
    task, may_continue = await start_blocked_job(method, "data/out", checkpoint=first_checkpoint)
    write = getattr(ap.from_iterable([{"index": 9}]), method)
    for path in ("data/out", "link", "directory_link/out", "data/../data/out"):
        with pytest.raises(ap.CheckpointError, match=r"the output .* is in use"):
            await write(path, checkpoint=second_checkpoint, overwrite=True)
    may_continue.set()
    await task
    assert await getattr(ap, f"read_{name}")("data/out").collect() == ROWS
    assert await write("link", checkpoint=second_checkpoint, overwrite=True) == 1
    assert list(Path("data").rglob("*.lock")) == []


async def test_overwriting_a_hard_link_leaves_the_running_job_intact():
    task, may_continue = await start_blocked_job("write_jsonl", "out", checkpoint="first.ckpt")
    os.link("out", "link")
    await ap.range(1).write_jsonl("link", checkpoint="second.ckpt", overwrite=True)
    may_continue.set()
    await task
    assert await ap.read_jsonl("out").collect() == ROWS
    assert Path("link").read_text() == "0\n"


async def test_output_may_have_the_longest_file_name():
    assert await ap.range(1).write_jsonl("x" * 255, checkpoint="job.ckpt") == 1


async def test_checkpoint_cannot_be_a_link_to_the_output():
    Path("job.ckpt").symlink_to("out")
    with pytest.raises(ValueError, match="must differ"):
        await ap.range(1).write_jsonl("out", checkpoint="job.ckpt")


@pytest.mark.filterwarnings("ignore:flock not supported")
@pytest.mark.parametrize("error_number", [errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP])
async def test_file_system_without_flock_uses_a_marker_file(error_number, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", create_failing_call(error_number))
    task, may_continue = await start_blocked_job("write_jsonl", "out", checkpoint="job.ckpt")
    for checkpoint in ("job.ckpt", None):
        with pytest.raises(ap.CheckpointError, match="no flock") as caught:
            await ap.range(1).write_jsonl("out", checkpoint=checkpoint, overwrite=True)
        assert Path(str(caught.value).rpartition("delete ")[2]).exists()
    may_continue.set()
    await task
    assert await ap.range(1).write_jsonl("out", overwrite=True) == 1


async def test_checkpoint_keeps_its_mode():
    task, may_continue = await start_blocked_job("write_jsonl", "out", checkpoint="job.ckpt")
    Path("job.ckpt").chmod(0o604)
    may_continue.set()
    await task
    assert stat.S_IMODE(Path("job.ckpt").stat().st_mode) == 0o604


@pytest.mark.parametrize("error_number", [errno.EINVAL, errno.EBADF, errno.ENOTSUP])
def test_unsupported_directory_sync_is_ignored_but_not_an_io_error(error_number, monkeypatch):
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setattr(os, "fsync", create_failing_call(error_number))
    durable.sync_directory(Path())
    monkeypatch.setattr(os, "fsync", create_failing_call(errno.EIO))
    with pytest.raises(OSError, match=os.strerror(errno.EIO)):
        durable.sync_directory(Path())


def test_macos_uses_full_fsync_where_the_file_system_has_it(monkeypatch):
    calls = []
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", "F_FULLFSYNC", raising=False)
    monkeypatch.setattr(os, "fsync", lambda _: calls.append("fsync"))
    with Path("file").open("wb") as file:
        monkeypatch.setattr(fcntl, "fcntl", lambda _, command: calls.append(command))
        durable.sync_file(file)
        monkeypatch.setattr(fcntl, "fcntl", create_failing_call(errno.ENOTSUP))
        durable.sync_file(file)
        monkeypatch.setattr(fcntl, "fcntl", create_failing_call(errno.EIO))
        with pytest.raises(OSError, match=os.strerror(errno.EIO)):
            durable.sync_file(file)
    assert calls == ["F_FULLFSYNC", "fsync"]
