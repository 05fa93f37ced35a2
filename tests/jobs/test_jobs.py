"""The guarantees of every writer, through `write_jsonl`. test_crashes.py kills real processes."""

import asyncio
import collections
import errno
import gzip
import json
import os
import shutil
import threading

import anyio
import pytest

import aiopipe as ap
from aiopipe.checkpoint.store import CheckpointFile
from aiopipe.files.file import LocalFile
from aiopipe.jobs.outputs.file import FileOutput
from tests.support.helpers import make_async, make_failing


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def run_job(ds, path="out.jsonl", **options):
    return ds.write_jsonl(path, checkpoint="job.ckpt", **options)


def read_output(path="out.jsonl"):
    with LocalFile(str(path)).open() as content:
        return [json.loads(line) for line in content]


def create_numbers(*failing):
    return ap.range(10).map(make_failing(*failing))


async def stop_job_at_six(path="out.jsonl"):
    with pytest.raises(ValueError, match="bad 6"):
        await run_job(create_numbers(6), path, every=0)


def count_calls(calls, seconds=lambda x: 1, failing=()):
    async def call(x):
        await asyncio.sleep(seconds(x))
        calls[x] += 1
        return make_failing(*failing)(x)

    return call


TEN = list(range(10))


@pytest.mark.parametrize("suffix", ["", ".gz", ".ZST", ".bz2", ".xz"])
async def test_rerun_truncates_uncommitted_output(suffix):
    path = f"new/out.jsonl{suffix}"
    await stop_job_at_six(path)
    assert read_output(path) == TEN[:6]
    with open(path, "ab") as file:
        file.write(b'6\n{"partial')
    assert await run_job(create_numbers(0, 5), path) == 10
    assert read_output(path) == TEN


@pytest.mark.parametrize("checkpoint", [None, "job.ckpt"])
async def test_empty_compressed_output_is_valid(working_directory, checkpoint):
    assert await ap.range(0).write_jsonl("out.gz", checkpoint=checkpoint) == 0
    content = (working_directory / "out.gz").read_bytes()
    assert content
    assert gzip.decompress(content) == b""


async def test_rerun_of_finished_job_does_nothing(working_directory):
    await run_job(create_numbers())
    with open("out.jsonl", "a") as file:
        file.write('"mine"\n')
    files = [working_directory / "out.jsonl", working_directory / "job.ckpt"]
    before = [file.stat().st_mtime_ns for file in files]
    assert (
        await run_job(create_numbers(*TEN))
        == await run_job(create_numbers(*TEN), overwrite=True)
        == 10
    )
    assert [file.stat().st_mtime_ns for file in files] == before
    assert read_output() == [*TEN, "mine"]


@pytest.mark.parametrize("checkpoint", [None, "job.ckpt"])
async def test_existing_output_without_checkpoint_is_rejected(working_directory, checkpoint):
    (working_directory / "out.jsonl").write_text("precious\n" * 9)
    for _ in range(2):
        with pytest.raises(FileExistsError, match="overwrite=True"):
            await create_numbers(0).write_jsonl("out.jsonl", checkpoint=checkpoint)
    assert (working_directory / "out.jsonl").read_text() == "precious\n" * 9
    await create_numbers().write_jsonl("out.jsonl", checkpoint=checkpoint, overwrite=True)
    assert read_output() == TEN


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
@pytest.mark.parametrize("rows", [[], [{"n": 1}]])
async def test_old_output_is_kept_until_first_record(kind, rows):
    def write(ds, **options):
        return getattr(ds, f"write_{kind}")("out", **options)

    old = getattr(ap, f"read_{kind}")("out")
    new = ap.read_jsonl("in.jsonl")
    await write(ap.from_iterable([{"n": 0}]))
    for overwrite, error in [(True, FileNotFoundError), (False, FileExistsError)] * 2:
        with pytest.raises(error):
            await write(new, checkpoint="job.ckpt", every=0, overwrite=overwrite)
        assert await old.collect() == [{"n": 0}]
    await ap.from_iterable(rows).write_jsonl("in.jsonl")
    for overwrite in (True, False):
        assert await write(new, checkpoint="job.ckpt", overwrite=overwrite) == len(rows)
        assert await old.collect() == rows


@pytest.mark.looptime
async def test_commits_before_first_record_keep_old_output(working_directory):
    async def answer(x):
        await asyncio.sleep(10 if x else 20)
        if not x and not is_fixed:
            raise KeyError(x)
        return x

    (working_directory / "out.jsonl").write_text("7\n")
    ds = ap.range(3).map(answer, concurrency=3)
    is_fixed = False
    with pytest.raises(KeyError):
        await run_job(ds, every=1, overwrite=True)
    assert read_output() == [7]
    is_fixed = True
    assert await run_job(ds, overwrite=True) == 3
    assert read_output() == [0, 1, 2]


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize(
    ("content", "message"),
    [(b"0\n1\n", "shorter.*4 bytes, not 12"), (b"other\n" * 9, "not the file"), (None, "missing")],
)
async def test_modified_output_is_rejected(working_directory, content, message, overwrite):
    await stop_job_at_six()
    output = working_directory / "out.jsonl"
    output.unlink() if content is None else output.write_bytes(content)
    with pytest.raises(ap.CheckpointError, match=message):
        await run_job(create_numbers(), overwrite=overwrite)
    assert (output.read_bytes() if output.exists() else None) == content


async def test_checkpoint_without_records_does_not_own_another_file(working_directory):
    with pytest.raises(ValueError, match="bad 0"):
        await run_job(create_numbers(0))
    (working_directory / "other.jsonl").write_text("precious")
    with pytest.raises(FileExistsError):
        await run_job(create_numbers(), "other.jsonl")
    assert await run_job(create_numbers()) == 10


async def test_different_pipeline_or_format_is_rejected():
    await stop_job_at_six()
    with pytest.raises(ap.CheckpointError, match="another pipeline"):
        await run_job(create_numbers().take(9))
    with pytest.raises(ap.CheckpointError, match="method was 'write_jsonl'"):
        await create_numbers().write_csv("out.jsonl", checkpoint="job.ckpt")
    with pytest.raises(ap.CheckpointError, match="compression"):
        await run_job(create_numbers(), "out.jsonl.gz")
    with pytest.raises(ap.CheckpointError), create_numbers().resumable("job.ckpt"):
        pass
    assert read_output() == TEN[:6]


async def test_job_resumes_after_move_to_another_directory(
    working_directory, tmp_path_factory, monkeypatch
):
    await stop_job_at_six()
    monkeypatch.chdir(shutil.copytree(working_directory, tmp_path_factory.mktemp("moved") / "job"))
    await run_job(create_numbers(0))
    assert read_output() == TEN


@pytest.mark.looptime
async def test_second_job_on_same_checkpoint_is_rejected():
    ds = ap.range(10).map(count_calls(collections.Counter()))
    first = asyncio.create_task(run_job(ds))
    await asyncio.sleep(7)
    with pytest.raises(ap.CheckpointError, match="in use"):
        await run_job(ds)
    assert (await first, read_output()) == (10, TEN)


@pytest.mark.parametrize(
    ("pattern", "output"),
    [
        ("in.jsonl", "./in.jsonl"),
        ("*.jsonl", "out.jsonl"),
        ("**/*.jsonl", "new/out.jsonl"),
        ("**", "../out.jsonl"),  # It would read the checkpoint.
    ],
)
async def test_job_rejects_reading_its_own_output(working_directory, pattern, output):
    await create_numbers().write_jsonl("in.jsonl")
    with pytest.raises(ValueError, match=r"which read_jsonl.* reads"):
        await run_job(ap.read_jsonl(pattern), output, overwrite=True)
    assert (os.listdir(), read_output("in.jsonl")) == (["in.jsonl"], TEN)
    assert await run_job(ap.read_jsonl("*.jsonl"), "new/out.jsonl") == 10


async def test_atomic_job_rejects_glob_that_matches_previous_output():
    await create_numbers().write_jsonl("in.jsonl")
    assert await ap.read_jsonl("*.jsonl").write_jsonl("out.jsonl", overwrite=True) == 10
    with pytest.raises(ValueError, match=r"which read_jsonl.* reads"):
        await ap.read_jsonl("*.jsonl").write_jsonl("out.jsonl", overwrite=True)
    assert read_output() == TEN


async def test_job_rejects_reading_its_own_parts():
    await ap.from_iterable([{"n": 1}]).write_parquet("in")
    for pattern, output in [
        ("in", "in"),
        ("in", "in/k=1"),
        ("in", "in/out"),
        ("*/*.parquet", "out"),
    ]:
        with pytest.raises(ValueError, match=r"which read_parquet.* reads"):
            await ap.read_parquet(pattern).write_parquet(output, checkpoint="job.ckpt")
    assert await ap.read_parquet("in").write_parquet("out", checkpoint="job.ckpt") == 1
    assert await ap.read_parquet("in").write_parquet("in", overwrite=True) == 1


async def test_atomic_job_can_rewrite_its_input():
    await create_numbers().write_jsonl("out.jsonl")
    await ap.read_jsonl("out.jsonl").skip(4).write_jsonl("out.jsonl", overwrite=True)
    assert read_output() == TEN[4:]


async def test_changed_input_is_rejected_before_output_is_truncated():
    await create_numbers().write_jsonl("in.jsonl")
    with pytest.raises(ValueError, match="bad 6"):
        await run_job(ap.read_jsonl("in.jsonl").map(make_failing(6)), every=0)
    await ap.range(3).write_jsonl("in.jsonl", overwrite=True)
    with pytest.raises(ap.CheckpointError, match=r"in\.jsonl"):
        await run_job(ap.read_jsonl("in.jsonl").map(int))
    assert read_output() == TEN[:6]


@pytest.mark.looptime
@pytest.mark.parametrize("ordered", [True, False])
@pytest.mark.parametrize("stop", [ValueError, TimeoutError])
async def test_completed_concurrent_calls_are_not_repeated(ordered, stop):
    calls = collections.Counter()

    def build(*failing):
        call = count_calls(calls, lambda x: 20 if x == 2 else 1 + x / 100, failing)
        return ap.range(10).map(call, concurrency=4, ordered=ordered, max_ahead=20)

    with pytest.raises(stop):
        await asyncio.wait_for(run_job(build(2), every=1000), 99 if stop is ValueError else 9)
    assert await run_job(build()) == 10
    assert sorted(read_output()) == TEN
    assert calls == collections.Counter(TEN + [2] * (stop is ValueError))


async def test_unsaveable_pipeline_fails_at_start(working_directory):
    (working_directory / "out.jsonl").write_text("precious")
    source = iter(TEN)
    with pytest.raises(ap.ExternalStateError):
        await run_job(ap.from_iterable(source), overwrite=True)
    assert (working_directory / "out.jsonl").read_text() == "precious"
    assert await ap.from_iterable(source).write_jsonl("plain.jsonl") == 10


@pytest.mark.looptime
async def test_job_commits_while_pipeline_waits():
    calls = collections.Counter()
    task = asyncio.create_task(
        run_job(ap.range(10).map(count_calls(calls, lambda x: 99 * (x == 4))))
    )
    await asyncio.sleep(0.4)
    assert read_output() == []
    await asyncio.sleep(0.2)
    assert read_output() == TEN[:4]
    assert await task == 10


async def test_job_commits_when_pipeline_never_waits(working_directory):
    def until_committed(x):
        if (working_directory / "out.jsonl").stat().st_size:
            raise KeyError
        return x

    with pytest.raises(KeyError):
        await run_job(ap.range(50_000).map(until_committed), every=0.01)


@pytest.mark.looptime
@pytest.mark.parametrize("stop", ["error", "cancel", "scope"])
async def test_stopped_job_keeps_completed_calls(stop):
    calls = collections.Counter()
    with pytest.raises((ValueError, TimeoutError)):
        ds = ap.range(10).map(count_calls(calls, failing=[6] * (stop == "error")))
        with anyio.fail_after(6.5 if stop == "scope" else None):
            await asyncio.wait_for(run_job(ds, every=1000), 6.5 if stop == "cancel" else None)
    assert read_output() == TEN[:6]
    await run_job(ap.range(10).map(count_calls(calls)))
    assert read_output() == TEN
    assert calls == collections.Counter(TEN + [6] * (stop == "error"))


def test_job_stays_consistent_when_event_loop_ends(monkeypatch):
    monkeypatch.setattr(FileOutput, "chunk_bytes", 8)
    ds = ap.range(60).map(make_async())

    async def exit_after(iteration_count):
        task = asyncio.create_task(run_job(ds, every=1e-4))
        for _ in range(iteration_count):
            await asyncio.sleep(1e-4)
        return task

    for iteration_count in range(25):
        asyncio.run(exit_after(iteration_count))
    assert asyncio.run(run_job(ds)) == 60
    assert read_output() == list(range(60))


@pytest.mark.parametrize("every", [0, 1000])
@pytest.mark.parametrize("chunk_bytes", [5, 1000])
@pytest.mark.parametrize("failing", [0, 4, 9])
async def test_buffered_error_is_never_saved(every, chunk_bytes, failing, monkeypatch):
    monkeypatch.setattr(FileOutput, "chunk_bytes", chunk_bytes)
    for _ in range(2):
        with pytest.raises(ValueError, match=f"bad {failing}"):
            await run_job(create_numbers(failing).prefetch(3), every=every)
    assert await run_job(create_numbers().prefetch(3)) == 10
    assert read_output() == TEN


async def test_failed_source_does_not_finish_job():
    def source(fails):
        yield from TEN[:4]
        if fails:
            raise ConnectionError
        yield from TEN[4:]

    with pytest.raises(ConnectionError):
        await run_job(ap.from_iterable(lambda: source(True), resume="replay"))
    await run_job(ap.from_iterable(lambda: source(False), resume="replay"))
    assert read_output() == TEN


async def test_unwritable_element_is_recomputed_or_converted():
    unwritable = b"4"
    ds = ap.range(10).map(lambda x: unwritable if x == 4 else x).prefetch(8)
    with pytest.raises(TypeError, match=r"(?s)bytes.*in write_jsonl, record 4"):
        await run_job(ds)
    assert await run_job(create_numbers().prefetch(8)) == 10

    with pytest.raises(TypeError, match="convert"):
        await ds.write_jsonl("b.jsonl", checkpoint="b.ckpt", every=0)
    replacements = {unwritable: 4}
    await (
        create_numbers()
        .prefetch(8)
        .write_jsonl("b.jsonl", checkpoint="b.ckpt", convert=lambda x: replacements.pop(x, x))
    )
    assert (read_output("b.jsonl"), replacements) == (TEN, {})


@pytest.mark.parametrize("call", range(1, 14))
@pytest.mark.parametrize("owner", [FileOutput, os], ids=["append", "fsync"])
async def test_rerun_recovers_from_full_disk(owner, call, monkeypatch):
    """The disk is full for one call only, so a later commit would succeed over the gap."""
    name = "append" if owner is FileOutput else "fsync"
    original = getattr(owner, name)
    calls = iter(range(1, 999))

    def once_full(*args):
        if next(calls) == call:
            raise OSError(errno.ENOSPC, "No space left on device")
        return original(*args)

    monkeypatch.setattr(owner, name, once_full)
    with pytest.raises(OSError, match="No space"):
        await run_job(ap.range(13), every=0)
    assert await run_job(ap.range(13)) == 13
    assert read_output() == list(range(13))


@pytest.mark.looptime
async def test_failed_commit_stops_waiting_job(monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(FileOutput, "append", full)
    ds = ap.range(10).map(count_calls(collections.Counter(), lambda x: 999 * (x == 4))).prefetch()
    with pytest.raises(OSError, match="No space") as caught:
        await asyncio.wait_for(run_job(ds), 6)
    assert caught.value.__context__ is None


async def test_job_does_no_file_io_on_event_loop(monkeypatch):
    threads = collections.defaultdict(set)

    def watch(owner, name):
        original = getattr(owner, name)

        def record_call(*args, **options):
            threads[name].add(threading.current_thread())
            return original(*args, **options)

        monkeypatch.setattr(owner, name, record_call)

    on_output = [
        "exists",
        "verify",
        "recover",
        "open_temporary",
        "append",
        "sync",
        "publish_temporary",
    ]
    on_output += ["close"]
    for owner, names in [
        (FileOutput, on_output),
        (CheckpointFile, ["acquire_and_read", "save", "release"]),
    ]:
        for name in names:
            watch(owner, name)
    await stop_job_at_six()
    await run_job(create_numbers())
    await create_numbers().write_jsonl("plain.jsonl")
    assert len(threads) == 11
    assert not [name for name in threads if threading.current_thread() in threads[name]]


async def test_slow_disk_applies_backpressure(monkeypatch):
    produced = []
    unwritten_counts = []
    append = FileOutput.append

    def slow(self, records):
        threading.Event().wait(0.002)
        unwritten_counts.append(len(produced) - json.loads(records[0]))
        append(self, records)

    monkeypatch.setattr(FileOutput, "chunk_bytes", 50)
    monkeypatch.setattr(FileOutput, "append", slow)
    await ap.range(500).map(lambda x: produced.append(x) or x).write_jsonl("out.jsonl")
    assert max(unwritten_counts) <= 50


async def test_atomic_job_publishes_only_complete_output(working_directory, monkeypatch):
    monkeypatch.setattr(FileOutput, "chunk_bytes", 1)
    output = working_directory / "out.jsonl"
    await ap.range(9).map(lambda _: output.exists()).write_jsonl(output)
    assert read_output() == [False] * 9
    with pytest.raises(ValueError, match="bad 6"):
        await create_numbers(6).write_jsonl(output, overwrite=True)
    assert (read_output(), os.listdir()) == ([False] * 9, ["out.jsonl"])


async def test_atomic_job_keeps_concurrently_created_file(working_directory):
    with pytest.raises(FileExistsError):
        await (
            ap.range(1)
            .map(lambda _: (working_directory / "out").write_text("1"))
            .write_jsonl("out")
        )
    assert os.listdir() == ["out"]


async def test_overwrite_keeps_symlink_and_permissions(working_directory):
    (working_directory / "real").touch(0o600)
    (working_directory / "link").symlink_to("real")
    await create_numbers().write_jsonl("link", overwrite=True)
    assert (read_output("real"), (working_directory / "real").stat().st_mode & 0o777) == (
        TEN,
        0o600,
    )


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"path": "http://127.0.0.1/out"}, ValueError, "an HTTP URL"),
        ({"checkpoint": "http://127.0.0.1/job"}, ValueError, "an HTTP URL"),
        ({"checkpoint": b"blob"}, TypeError, "checkpoint must be a path"),
        ({"checkpoint": "./out"}, ValueError, "must differ"),
        ({"path": ""}, ValueError, "must be a path"),
        ({"path": ".", "overwrite": True}, ValueError, "regular file"),
        ({"every": -1}, ValueError, "write_jsonl: every"),
        ({"overwrite": "yes"}, TypeError, "write_jsonl: overwrite"),
        ({"convert": make_async()}, TypeError, "convert must not be async"),
    ],
)
async def test_job_rejects_invalid_arguments(options, error, message):
    with pytest.raises(error, match=message):
        await create_numbers(0).write_jsonl(**{"path": "out", **options})
    assert os.listdir() == []


@pytest.mark.looptime
async def test_job_resumes_past_invalid_record_after_ignore_errors_is_added(working_directory):
    (working_directory / "in.jsonl").write_text("0\n1\n2\n{\n3\n4\n")
    calls = collections.Counter()
    dropped = []
    ds = ap.read_jsonl("in.jsonl").map(count_calls(calls))
    for dataset_variant in (ds, ds, ds.ignore_errors(KeyError)):
        with pytest.raises(ValueError, match="line 4"):
            await run_job(dataset_variant, every=0)
    assert await run_job(ds.ignore_errors(on_error=lambda error, _: dropped.append(error))) == 5
    assert (read_output(), calls, len(dropped)) == ([*range(5)], dict.fromkeys(range(5), 1), 1)


async def test_job_writes_same_random_order_as_iterator():
    ds = ap.range(20).shuffle(seed=1).shuffle(5, seed=2)
    await run_job(ds)
    assert read_output() == await ds.collect()
