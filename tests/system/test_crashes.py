"""Recovery of jobs whose process is killed. Run as a script, this module is the job."""

import asyncio
import itertools
import json
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import aiopipe as ap
from aiopipe.files.file import LocalFile
from aiopipe.jobs.outputs.file import FileOutput

RECORD_COUNT = 400


def write_records(name, terminates=True, **options):
    async def make_record(n):
        if n == RECORD_COUNT - 1 and not terminates:
            await asyncio.Event().wait()
        await asyncio.sleep(0.001 * (n % 5 == 0))
        return {"n": n, "text": "é" * (n % 50)}

    ds = ap.range(RECORD_COUNT).map(make_record).prefetch(4)
    return ds.write_jsonl(name, checkpoint=f"{name}.ckpt", **options)


def inject_fault(point, call_number):
    """Kill this process when it reaches `point` for the `call_number`th time."""
    calls = itertools.count(1)

    def patch_to_kill(owner, name, before_kill=lambda *args: None):
        original = getattr(owner, name)

        def kill_or_call(*args, **options):
            if next(calls) == call_number:
                before_kill(*args)
                os.kill(os.getpid(), signal.SIGKILL)
            return original(*args, **options)

        setattr(owner, name, kill_or_call)

    def append_partial_record(output, records, append=FileOutput.append):
        append(output, records)
        os.truncate(output.path, output.path.stat().st_size - 5)

    match point:
        case "before the output exists":
            patch_to_kill(FileOutput, "recover")
        case "before a write":
            patch_to_kill(FileOutput, "append")
        case "in mid-record":
            patch_to_kill(FileOutput, "append", append_partial_record)
        case "between write and checkpoint":
            patch_to_kill(FileOutput, "sync", lambda output: os.fsync(output._file.fileno()))
        case "in mid-checkpoint":
            patch_to_kill(os, "replace", lambda temporary_path, _: os.truncate(temporary_path, 40))
        case "full disk":
            import resource

            resource.setrlimit(resource.RLIMIT_FSIZE, (call_number, call_number))


pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL and resource limits")


def start_job_process(output, point="", call_number=0):
    environment = {**os.environ, "PYTHONPATH": str(Path(ap.__file__).parents[1])}
    command = [sys.executable, "-B", __file__, output, point, str(call_number)]
    child = subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    assert child.stdout.readline() == b"ready\n", child.communicate()
    return child


async def assert_rerun_completes(output):
    assert await write_records(output) == RECORD_COUNT
    with LocalFile(str(output)).open() as file:
        rows = [json.loads(line) for line in file]
    assert rows == [{"n": n, "text": "é" * (n % 50)} for n in range(RECORD_COUNT)]


@pytest.mark.parametrize(
    ("point", "call_number", "name"),
    [
        ("before the output exists", 1, "out.jsonl"),
        ("before a write", 3, "out.jsonl"),
        ("in mid-record", 1, "out.jsonl"),
        ("in mid-record", 3, "out.jsonl.gz"),
        ("between write and checkpoint", 3, "out.jsonl"),
        ("in mid-checkpoint", 1, "out.jsonl"),
        ("in mid-checkpoint", 3, "out.jsonl"),
    ],
)
@pytest.mark.slow
async def test_job_resumes_after_crash(point, call_number, name, tmp_path):
    with start_job_process(tmp_path / name, point, call_number) as child:
        assert child.wait() == -signal.SIGKILL, child.stdout.read()
    await assert_rerun_completes(tmp_path / name)


@pytest.mark.parametrize("size_limit", [100, 9001], ids=["in the checkpoint", "in the output"])
async def test_job_resumes_after_disk_full_error(size_limit, tmp_path):
    with start_job_process(tmp_path / "out.jsonl", "full disk", size_limit) as child:
        assert b"OSError" in child.stdout.read()
    await assert_rerun_completes(tmp_path / "out.jsonl")


def wait_for_growth(output, size, timeout):
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline and not (output.exists() and output.stat().st_size > size):
        time.sleep(0.0005)


@pytest.mark.parametrize("name", ["out.jsonl", "out.jsonl.gz"])
@pytest.mark.slow
async def test_job_resumes_after_kills_at_random_times(name, tmp_path):
    output = tmp_path / name
    for _ in range(3):
        with start_job_process(output, "never ends") as child:
            wait_for_growth(output, output.stat().st_size if output.exists() else 0, timeout=1)
            time.sleep(random.uniform(0, 0.015))
            child.kill()
        assert child.returncode == -signal.SIGKILL
    await assert_rerun_completes(output)


async def test_second_process_is_rejected_until_first_exits(tmp_path):
    output = tmp_path / "out.jsonl"
    with start_job_process(output, "never ends") as child:
        try:
            wait_for_growth(output, 0, timeout=60)
            with pytest.raises(ap.CheckpointError, match="in use by another job"):
                await write_records(output)
        finally:
            child.kill()
    await assert_rerun_completes(output)


if __name__ == "__main__":
    inject_fault(sys.argv[2], int(sys.argv[3]))
    print("ready", flush=True)
    # On a slow disk, timed commits may be too few to reach the third.
    every = 0 if sys.argv[3] == "3" else 0.004
    asyncio.run(write_records(sys.argv[1], terminates=sys.argv[2] != "never ends", every=every))
