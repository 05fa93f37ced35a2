"""The binary formats under crashes, and from servers."""

import asyncio
import errno
import gzip
import io
import itertools
import os
import random
import subprocess
import sys
import time
import zlib
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import aiopipe as ap
from tests.support.binary_files import make_parquet, make_tar, make_tfrecord, read_outcomes
from tests.support.helpers import make_failing, save_checkpoint_after, to_lists
from tests.support.servers import http_server, s3  # noqa: F401

OUTPUTS = ["parquet", "a.tfrecord", "a.tfrecord.gz"]


def create_row(n):
    """Parquet's schema is widened twice."""
    return {"n": n, "x": n if n < 2 else n + 0.5, **({"text": "t"} if n > 2 else {})}


def create_float_row(n):
    """A TFRecord feature cannot be widened."""
    return create_row(n) | {"x": n + 0.5}


async def run_job(directory, name, dataset=None, **options):
    dataset = (ap.range(5) if dataset is None else dataset).map(
        create_row if name == "parquet" else create_float_row
    )
    write = dataset.write_parquet if name == "parquet" else dataset.write_tfrecord
    return await write(directory / name, **{"checkpoint": directory / "job", "every": 0, **options})


def assert_complete(directory, name, count=5):
    if name == "parquet":
        assert all(path.name.startswith("part-") for path in (directory / name).iterdir())
        expected = [{"text": None, **create_row(n)} for n in range(count)]
        assert pq.read_table(directory / name).to_pylist() == expected
    else:
        actual = ap.read_tfrecord(directory / name, example={"n": ap.Spec(int, ())})
        assert to_lists(list(actual)) == [{"n": n} for n in range(count)]


@pytest.mark.parametrize("name", OUTPUTS)
@pytest.mark.slow
async def test_job_writes_each_row_once_after_crash_at_any_sync_or_rename(
    tmp_path, monkeypatch, name
):
    def inject_crash(action):
        def call(*arguments):
            if next(steps) >= fatal:
                raise OSError(errno.ENOSPC, "No space left on device")
            return action(*arguments)

        return call

    monkeypatch.setattr(os, "fsync", inject_crash(lambda descriptor: None))
    monkeypatch.setattr(os, "replace", inject_crash(os.replace))
    for step in itertools.count():
        directory = tmp_path / str(step)
        steps = itertools.count()
        fatal = step
        try:
            await run_job(directory, name)
            break
        except OSError:
            fatal = float("inf")
        assert await run_job(directory, name) == 5
        assert_complete(directory, name)
    assert step > 20


CHILD = """
import asyncio, sys
from pathlib import Path
import aiopipe as ap

def announce(n):
    print(flush=True)
    x = n if n < 2 and out.name == "parquet" else n + 0.5
    return {"n": n, "x": x, **({"text": "t"} if n > 2 else {})}

ds, out = ap.range(300).map(announce), Path(sys.argv[1])
write = ds.write_parquet if out.name == "parquet" else ds.write_tfrecord
asyncio.run(write(out, checkpoint=out.with_name("job"), every=0))
"""


@pytest.mark.parametrize("name", ["parquet", "a.tfrecord.gz"])
def test_job_survives_sigkill(tmp_path, name):
    command = [sys.executable, "-c", CHILD, tmp_path / name]
    for _ in range(int(os.environ.get("AIOPIPE_TEST_KILLS", 2))):
        with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=Path(__file__).parents[2]) as c:
            assert c.stdout.readline()
            time.sleep(random.uniform(0, 0.02))
            c.kill()
    assert asyncio.run(run_job(tmp_path, name, ap.range(300), every=60)) == 300
    assert_complete(tmp_path, name, 300)


async def run_until_stopped(directory, **options):
    with pytest.raises(ValueError, match="bad 3"):
        await run_job(directory, "parquet", ap.range(5).map(make_failing(3)), **options)


async def resume_job(directory, **options):
    return await run_job(directory, "parquet", ap.range(5).map(make_failing()), **options)


async def test_finished_job_is_unchanged_and_foreign_output_is_rejected(tmp_path):
    await run_job(tmp_path, "parquet")
    parts = {path: path.stat().st_mtime_ns for path in (tmp_path / "parquet").iterdir()}
    assert await run_job(tmp_path, "parquet") == 5
    for checkpoint in (None, tmp_path / "other"):
        with pytest.raises(FileExistsError, match="overwrite=True"):
            await run_job(tmp_path, "parquet", checkpoint=checkpoint)
    assert parts == {path: path.stat().st_mtime_ns for path in (tmp_path / "parquet").iterdir()}
    await run_job(tmp_path, "parquet", checkpoint=tmp_path / "other", overwrite=True)
    with pytest.raises(ap.CheckpointError, match="not written by the job of this checkpoint"):
        await run_job(tmp_path, "parquet")


async def test_overwriting_removes_only_parts_and_only_on_success(tmp_path):
    await run_job(tmp_path, "parquet")
    await run_until_stopped(tmp_path, checkpoint=None, overwrite=True)
    assert_complete(tmp_path, "parquet")
    (notes := tmp_path / "parquet/notes.txt").touch()
    await run_job(tmp_path, "parquet", ap.range(4), checkpoint=None, overwrite=True)
    notes.rename(foreign_path := notes.with_name("theirs.parquet"))
    with pytest.raises(FileExistsError, match=r"theirs\.parquet"):
        await run_job(tmp_path, "parquet", checkpoint=None, overwrite=True)
    foreign_path.unlink()
    assert_complete(tmp_path, "parquet", 4)


@pytest.mark.parametrize("corrupt", [Path.unlink, lambda path: path.write_bytes(b"PAR1")])
async def test_missing_part_is_rejected(tmp_path, corrupt):
    await run_until_stopped(tmp_path)
    corrupt(tmp_path / "parquet/part-00000001.parquet")
    with pytest.raises(ap.CheckpointError, match="parquet"):
        await resume_job(tmp_path)


async def test_rerun_accepts_schema_compatible_with_written_rows(tmp_path):
    await run_until_stopped(tmp_path)
    schema = pa.schema({"text": pa.string(), "x": pa.float32(), "n": pa.int8()})
    with pytest.raises(ValueError, match="have the column 'n'"):
        await resume_job(tmp_path, schema=schema.remove(2))
    await resume_job(tmp_path, schema=schema)
    assert_complete(tmp_path, "parquet")
    assert all(pq.read_schema(part) == schema for part in (tmp_path / "parquet").iterdir())


async def test_write_parquet_resumes_after_disk_full_error(tmp_path, monkeypatch):
    class Full(io.FileIO):
        def write(self, data):
            if self.tell() > 50:
                raise OSError(errno.ENOSPC, "No space left on device")
            return super().write(data)

    def open_with_fault(path, *arguments, original=Path.open, **options):
        return Full(path, "x") if ".part" in path.name else original(path, *arguments, **options)

    await run_until_stopped(tmp_path)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(Path, "open", open_with_fault)
        await resume_job(tmp_path)
    await resume_job(tmp_path)
    assert_complete(tmp_path, "parquet")


VALUES = [random.Random(n).randbytes(20_000) for n in range(80)]
FILES = {
    "a.tfrecord": (lambda: make_tfrecord(VALUES), ap.read_tfrecord),
    "zlib.tfrecord": (lambda: zlib.compress(make_tfrecord(VALUES), 0), ap.read_tfrecord),
    "gzip.tfrecord": (lambda: gzip.compress(make_tfrecord(VALUES), 0), ap.read_tfrecord),
    "a.tar": (lambda: make_tar((f"{n}.v", value) for n, value in enumerate(VALUES)), ap.read_tar),
    "a.parquet": (lambda: make_parquet({"v": VALUES}, row_group_size=10), ap.read_parquet),
}


def read_values(url, name, **options):
    return FILES[name][1](url, **options).map(lambda x: x if type(x) is bytes else x["v"])


async def assert_reads_and_resumes(dataset):
    assert await dataset.collect() == VALUES
    assert [x async for x in dataset.iterator(await save_checkpoint_after(dataset, 75))] == VALUES[
        75:
    ]


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(
    "fault",
    [{}, {"truncate_after": 300_000}, {"max_body_length": 300_000}, {"supports_ranges": False}],
    ids=str,
)
async def test_binary_formats_resume_over_http(http_server, name, fault):  # noqa: F811
    vars(http_server).update(fault)
    await assert_reads_and_resumes(read_values(http_server.put(name, FILES[name][0]()), name))


@pytest.mark.parametrize("name", ["a.tfrecord", "a.tar", "a.parquet"])
async def test_binary_formats_resume_from_s3(s3, name):  # noqa: F811
    url = s3.put(f"{name}-directory/{name}", FILES[name][0]())
    url = s3.url(f"{name}-directory/") if name == "a.parquet" else url
    await assert_reads_and_resumes(read_values(url, name, storage_options=s3.options))


def test_http_error_in_parquet_file_is_not_reported_as_corruption(http_server):  # noqa: F811
    dataset = read_values(http_server.put("a.parquet", FILES["a.parquet"][0]()), "a.parquet")
    assert list(dataset) == VALUES
    last = 2 * len(http_server.requests)
    http_server.on_request = lambda name: (
        len(http_server.requests) < last or http_server.files.clear()
    )
    assert isinstance(read_outcomes(dataset)[1], OSError)


@pytest.mark.parametrize("name", [name for name in FILES if name != "a.parquet"])
def test_binary_formats_are_read_from_pipe(tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name][0]())
    with subprocess.Popen(["cat", tmp_path / name], stdout=subprocess.PIPE) as cat:
        assert list(read_values(f"/dev/fd/{cat.stdout.fileno()}", name)) == VALUES
