"""`aiopipe status`: the progress of a job, from its checkpoint."""

import datetime
import os
import sys
import time
from pathlib import Path
from typing import NamedTuple

from aiopipe.checkpoint import blob
from aiopipe.checkpoint.locks import is_locked
from aiopipe.checkpoint.state import StateReader
from aiopipe.checkpoint.store import read_checkpoint_file
from aiopipe.errors import CheckpointError
from aiopipe.files.urls import is_remote, to_local_path
from aiopipe.jobs.commit_store import JOB_PREFIX
from aiopipe.jobs.remote_checkpoint import open_file_system

_MAX_TIMESTAMP = 1e11  # In the year 5138, which `datetime` can represent.


class JobStatus(NamedTuple):
    state: str
    record_count: int
    failure_count: int
    records_per_second: float | None
    """The mean of the latest run, up to its last commit."""
    commit_time: float | None
    """A version 1 checkpoint has none."""


def read_status(location: str, job_name: str | None, schema: str | None = None) -> JobStatus:
    """Read a checkpoint file or URL, or with `job_name`, the checkpoint in a database."""
    is_running = None
    if job_name is not None:
        from aiopipe.jobs.sql.checkpoint_table import read_checkpoint

        data = read_checkpoint(location, job_name, schema)
    elif is_remote(location):
        file_system, key = open_file_system(location, None)
        data = file_system.cat_file(key)
    else:
        path = os.path.realpath(to_local_path(location))
        is_running = is_locked(Path(f"{path}.lock"))
        data = read_checkpoint_file(path)
    return _parse_status(data, is_running)


def _parse_status(data: bytes, is_running: bool | None) -> JobStatus:
    contents = blob.unpack(data)
    if f"{JOB_PREFIX}:records" not in contents.state:
        raise CheckpointError("it is not the checkpoint of a writer; use aiopipe inspect")
    reader = StateReader(contents.state)
    if is_running:
        state = "running"
    elif reader.read(JOB_PREFIX, "finished", False):
        state = "finished"
    elif is_running is False or reader.read(JOB_PREFIX, "stopped", False):
        state = "stopped"
    else:
        state = "running, or killed"  # Only a local checkpoint has a lock.
    record_count = reader.read(JOB_PREFIX, "records", 0)
    commit_time = reader.read(JOB_PREFIX, "commit_time", 0.0)
    start_time = reader.read(JOB_PREFIX, "run_start_time", 0.0)
    start_count = reader.read(JOB_PREFIX, "run_start_records", 0)
    failure_count = reader.read(JOB_PREFIX, "failures", 0)
    if max(record_count, start_count, failure_count) > sys.maxsize:
        raise CheckpointError(f"it is corrupt: a count exceeds {sys.maxsize}")
    if not 0 <= commit_time <= _MAX_TIMESTAMP:
        raise CheckpointError(f"it is corrupt: commit_time must be a timestamp, got {commit_time}")
    run_seconds = commit_time - start_time
    rate = (record_count - start_count) / run_seconds if run_seconds > 0 else None
    return JobStatus(state, record_count, failure_count, rate, commit_time or None)


def format_status(status: JobStatus) -> str:
    fields = [
        status.state,
        f"{status.record_count:,} records",
        f"{status.failure_count:,} failures",
    ]
    if status.records_per_second is not None:
        fields.append(f"{status.records_per_second:,.1f} records/s")
    if status.commit_time is not None:
        local_time = datetime.datetime.fromtimestamp(status.commit_time)
        age = datetime.timedelta(seconds=max(0, round(time.time() - status.commit_time)))
        fields.append(f"last commit {local_time:%Y-%m-%d %H:%M:%S} ({age} ago)")
    return " | ".join(fields)
