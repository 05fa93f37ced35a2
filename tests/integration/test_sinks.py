"""Tests of the sinks against PostgreSQL and moto's S3, and of every sink under SIGKILL."""

import asyncio
import contextlib
import json
import os
import pwd
import random
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

import pytest

import aiopipe as ap
from aiopipe.jobs.status import read_status
from tests.support.servers import s3  # noqa: F401
from tests.support.sql_cases import (
    SqlCases,
    execute_sql,
    read_table,
    reject_call,
    take_over_job,
    write_rows,
)

PASSWORD = "hunter2"
ROW_COUNT = 300

# It imports once, and forks a run for each line of input, which is much faster than a new process.
JOB_SERVER = """
import asyncio, json, os, sys, tempfile, traceback
import pyarrow.parquet, s3fs, sqlalchemy
import aiopipe as ap, aiopipe.jobs.writers

async def call(n):
    await asyncio.sleep(0.01)
    if n % 17 in (3, 4):
        raise ValueError(n)
    return {"n": n, "group": n % 2}

def run_job(method, arguments, options, failed):
    ds = ap.range(int(sys.argv[1])).map(call, concurrency=4, ordered=False)
    report = lambda commit: print("commit", flush=True)
    errors = ap.DeadLetter(failed)
    job = getattr(ds, method)(*arguments, errors=errors, every=0.02, on_commit=report, **options)
    asyncio.run(job)

for line in sys.stdin:
    with tempfile.TemporaryDirectory() as empty_directory:
        if not (pid := os.fork()):
            os.chdir(empty_directory)
            tempfile.tempdir = empty_directory
            print(os.getpid(), flush=True)
            try:
                run_job(*json.loads(line))
                os._exit(0)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
        print("exit", os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
"""


@pytest.fixture(scope="module")
def postgres():
    """The URL of a new server's superuser. PostgreSQL does not run as root."""
    with tempfile.TemporaryDirectory() as directory, socket.socket() as probe:
        user = pwd.getpwnam("nobody").pw_uid if os.geteuid() == 0 else None
        if user is not None:
            os.chown(directory, user, -1)
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
        probe.close()
        Path(directory, "password").write_text(PASSWORD)

        def run_program(name, *arguments):
            assert shutil.which(name), f"{name} must be on PATH; install PostgreSQL"
            command = [shutil.which(name), "-D", "data", *arguments]
            subprocess.run(command, cwd=directory, user=user, check=True)

        run_program("initdb", "-NU", "admin", "-A", "password", "-E", "UTF8", "--pwfile=password")
        run_program("pg_ctl", "start", "-l", "log", "-o", f"-h 127.0.0.1 -p {port} -k '' -F")
        try:
            yield f"postgresql+psycopg://admin:{PASSWORD}@127.0.0.1:{port}/postgres"
        finally:
            run_program("pg_ctl", "stop", "-m", "immediate")


@pytest.fixture
def url(postgres):
    execute_sql(postgres, "DROP SCHEMA public CASCADE; CREATE SCHEMA public")
    return postgres


class TestPostgres(SqlCases):
    @pytest.mark.parametrize("has_table", [False, True])
    async def test_missing_permission_is_rejected_before_any_call(self, url, has_table):
        role = f"reader_{has_table}".lower()
        await write_rows(url, [{"n": 1}], "results" if has_table else "other")
        execute_sql(
            url,
            f"CREATE ROLE {role} LOGIN PASSWORD '{PASSWORD}';"
            f"GRANT USAGE ON SCHEMA public TO {role}; GRANT ALL ON aiopipe_checkpoints TO {role}",
        )
        ds = ap.range(1).map(reject_call)
        with pytest.raises(PermissionError, match="permission denied"):
            await ds.write_sql(url.replace("admin", role), "results", job_name="new")

    async def test_password_is_in_no_error_or_checkpoint(self, url):
        with pytest.raises(ConnectionError, match="authentication failed") as error:
            await write_rows(url.replace(PASSWORD, f"{PASSWORD}x"), [])
        assert PASSWORD not in "".join(traceback.format_exception(error.value))
        await write_rows(url, [{"n": 1}])
        (row,) = read_table(url, "aiopipe_checkpoints")
        assert PASSWORD.encode() not in row["checkpoint"]
        assert read_status(url, "job")[:2] == ("finished", 1)

    async def test_status_reads_a_checkpoint_in_another_schema(self, url):
        execute_sql(url, "CREATE SCHEMA other")
        await write_rows(url, [{"n": 1}], schema="other")
        assert read_status(url, "job", "other")[:2] == ("finished", 1)


@pytest.mark.parametrize("second_checkpoint", ["ckpt", "other.ckpt"])
async def test_second_s3_writer_is_rejected_or_fences_off_the_first(s3, second_checkpoint):  # noqa: F811
    root = s3.url(f"fencing-{second_checkpoint}")
    is_paused = asyncio.Event()
    may_continue = asyncio.Event()

    async def call(n):
        if n == 2 and not is_paused.is_set():
            is_paused.set()
            await may_continue.wait()
        return n

    def write(checkpoint, every):
        options = {"checkpoint": f"{root}/{checkpoint}", "storage_options": s3.options}
        return ap.range(5).map(call).write_jsonl(f"{root}/out", every=every, **options)

    first = asyncio.create_task(write("ckpt", 0))
    await is_paused.wait()
    if second_checkpoint == "ckpt":
        assert await take_over_job(lambda: write("ckpt", None)) == 5
        outcome = pytest.raises(ap.CheckpointError, match="another job")
    else:
        with pytest.raises(FileExistsError):
            await write(second_checkpoint, None)
        outcome = contextlib.nullcontext()
    may_continue.set()
    with outcome:
        await first
    assert await ap.read_jsonl(f"{root}/out/*", storage_options=s3.options).collect() == [*range(5)]


async def test_missing_s3_permission_is_rejected_before_any_call(s3):  # noqa: F811
    s3.system.mkdir("read-only")
    denial = {"Effect": "Deny", "Principal": "*", "Action": "s3:PutObject"}
    policy = {"Statement": [{**denial, "Resource": "arn:aws:s3:::read-only/*"}]}
    s3.system.call_s3("put_bucket_policy", Bucket="read-only", Policy=json.dumps(policy))
    ds = ap.range(1).map(reject_call)
    for path, checkpoint in [("s3://read-only/out", None), (s3.url("out"), "s3://read-only/ckpt")]:
        with pytest.raises(PermissionError):
            await ds.write_jsonl(path, checkpoint=checkpoint, storage_options=s3.options)


@pytest.mark.parametrize("initial", [None, b"old"])
def test_s3_checkpoint_write_is_conditional(s3, initial):  # noqa: F811
    from aiopipe.jobs.remote_checkpoint import RemoteCheckpoint

    key = s3.put("existing", initial) if initial else s3.url("missing")
    first = RemoteCheckpoint(key, s3.options)
    second = RemoteCheckpoint(key, s3.options)
    assert first.acquire_and_read() == second.acquire_and_read() == initial
    second.save(b"second")
    with pytest.raises(ap.CheckpointError, match="another job"):
        first.save(b"first")
    assert s3.system.cat_file(key) == b"second"


@pytest.fixture(scope="module")
def job_server():
    command = [sys.executable, "-W", "ignore", "-c", JOB_SERVER, str(ROW_COUNT)]
    environment = {**os.environ, "PYTHONPATH": str(Path(ap.__file__).parents[1])}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=environment, **pipes) as server:
        yield server


def run_with_kills(server, job, max_delay):
    """Kill up to six runs, each at a random time after a commit, and then let one finish."""
    generator = random.Random(0)
    exit_codes = []
    while 0 not in exit_codes:
        print(json.dumps(job), file=server.stdin, flush=True)
        pid = int(server.stdout.readline())
        line = server.stdout.readline()
        if len(exit_codes) < 6 and line == "commit\n":
            time.sleep(generator.uniform(0, max_delay))
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        while "exit" not in line:
            line = server.stdout.readline()
        exit_codes.append(int(line.split()[-1]))
        assert exit_codes[-1] in (0, -signal.SIGKILL)
    assert len(exit_codes) > 1


def assert_each_row_once(rows, letters):
    failing = [n for n in range(ROW_COUNT) if n % 17 in (3, 4)]
    assert sorted(letter["input"] for letter in letters) == failing
    assert sorted([*(int(row["n"]) for row in rows), *failing]) == list(range(ROW_COUNT))


@pytest.mark.parametrize(
    ("file_format", "pattern", "options"),
    [
        ("jsonl", "", {}),
        ("tfrecord", "", {}),
        ("parquet", "", {}),
        ("csv", "/*/*", {"partition_by": "group", "max_file_bytes": 100}),
        ("parquet", "", {"partition_by": "group"}),
    ],
)
def test_local_files_survive_kills(job_server, tmp_path, file_format, pattern, options):
    path = f"{tmp_path}/out"
    options = {"checkpoint": f"{tmp_path}/ckpt", **options}
    run_with_kills(job_server, [f"write_{file_format}", [path], options, f"{path}.failed"], 0.1)
    if file_format == "tfrecord":
        rows = [{"n": row["n"][0]} for row in ap.read_tfrecord(path, example=True)]
    else:
        rows = getattr(ap, f"read_{file_format}")(path + pattern)
    assert_each_row_once(rows, ap.read_jsonl(f"{path}.failed"))


@pytest.mark.parametrize("database", ["sqlite", "postgresql"])
def test_sql_survives_kills(job_server, tmp_path, url, database):
    url = f"sqlite:///{tmp_path}/db" if database == "sqlite" else url
    failed = f"{tmp_path}/failed"
    run_with_kills(job_server, ["write_sql", [url, "results"], {"job_name": "job"}, failed], 0.1)
    assert_each_row_once(read_table(url), ap.read_jsonl(failed))


@pytest.mark.parametrize("file_format", ["jsonl", "parquet"])
def test_s3_survives_kills_without_local_files(job_server, s3, file_format):  # noqa: F811
    root = s3.url(f"kills-{file_format}")
    options = {"checkpoint": f"{root}/ckpt", "storage_options": s3.options}
    job = [f"write_{file_format}", [f"{root}/out"], options, f"{root}/failed"]
    run_with_kills(job_server, job, 0.5)
    assert_each_row_once(
        getattr(ap, f"read_{file_format}")(
            f"{root}/out/*.{file_format}", storage_options=s3.options
        ),
        ap.read_jsonl(f"{root}/failed/*.jsonl", storage_options=s3.options),
    )


@pytest.mark.parametrize("stop_error", [ap.StopJob, SystemExit])
@pytest.mark.parametrize("destination", ["postgresql", "s3", "partitions"])
def test_stopped_job_continues_with_changes(url, s3, tmp_path, destination, stop_error):  # noqa: F811
    root = s3.url(f"stop-{stop_error.__name__}") if destination == "s3" else str(tmp_path)
    remote = {"storage_options": s3.options} if destination == "s3" else {}
    stop_indices = {50, 250}
    completed_calls = []

    async def call(n):
        if n in stop_indices:
            stop_indices.remove(n)
            if stop_error is ap.StopJob:
                raise ap.StopJob
            signal.raise_signal(signal.SIGTERM)
        await asyncio.sleep(0.001 * (n % 3))
        if n % 17 in (3, 4):
            raise ValueError(n)
        completed_calls.append(n)
        return {"n": n, "group": n % 2}

    def run_job(ds):
        options = {"errors": ap.DeadLetter(f"{root}/failed"), "allow_changes": True, **remote}
        if destination == "postgresql":
            return ap.run(ds.write_sql(url, "results", job_name="job", **options))
        options |= {"checkpoint": f"{root}/ckpt", "partition_by": "group"}
        return ap.run(ds.write_jsonl(f"{root}/out", **options))

    for ds in (
        ap.range(100).map(call, concurrency=8, ordered=False).prefetch(4),
        ap.range(ROW_COUNT).map(call, concurrency=4, ordered=False).filter(bool),
    ):
        with pytest.raises(stop_error):
            run_job(ds)
        run_job(ds)
    is_sql = destination == "postgresql"
    rows = read_table(url) if is_sql else ap.read_jsonl(f"{root}/out/*/*.jsonl", **remote)
    letters = ap.read_jsonl(f"{root}/failed" + ("/*.jsonl" if remote else ""), **remote)
    assert_each_row_once(rows, letters)
    assert len(completed_calls) == len(set(completed_calls))
