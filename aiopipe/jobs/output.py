"""The base of the sinks that write files.

A job without a checkpoint replaces the output at its end, with these calls:

    open, exists, open_temporary, append*, sync(last=True), publish_temporary, close

After `sync(last=True)`, a job with a live source may be resumed from the commit before it.
"""

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from aiopipe.checkpoint.store import CheckpointFile
from aiopipe.files.urls import is_remote, redact_url
from aiopipe.iteration.periodic_checkpoint import check_writable_path
from aiopipe.jobs.output_lock import lock_output
from aiopipe.jobs.remote_checkpoint import RemoteCheckpoint
from aiopipe.jobs.sink import Sink

type EncodedRows = tuple[list[Any], int]
"""One record for each row, and their size in bytes. They are appended and committed together."""


class Output(Sink[Any]):
    """One file that grows, or a directory of parts. The checkpoint is a separate file."""

    chunk_bytes = 1 << 20
    is_staged = True
    max_block_rows: int | None = None
    """The maximum row count of one `encode_columns` call, or `None` to read no blocks."""

    def __init__(self, method: str, path: Any) -> None:
        self.method = method
        self.url: str | None = path if _is_url(path) else None
        self.path = (
            Path(redact_url(path)) if self.url else check_writable_path(f"{method}: path", path)
        )
        """For a URL, it serves only for its suffix and for comparisons with other paths."""
        self.checkpoint_file: CheckpointFile | RemoteCheckpoint | None = None
        self._resources = contextlib.ExitStack()

    def __str__(self) -> str:
        return redact_url(self.url or self.path)

    def set_checkpoint(self, path: Any, storage_options: Mapping[str, Any] | None) -> None:
        if _is_url(path):
            self.checkpoint_file = RemoteCheckpoint(path, storage_options)
        else:
            local_path = check_writable_path(f"{self.method}: checkpoint", path)
            self.checkpoint_file = CheckpointFile(local_path)

    def describe_checkpoint(self) -> str:
        file = self.checkpoint_file
        return file.label if isinstance(file, RemoteCheckpoint) else str(file and file.path)

    def get_part_suffix(self) -> str:
        """Return the suffix of this format's files, in a directory of parts."""
        raise NotImplementedError

    def encode_columns(self, columns: dict[str, Any], row_count: int) -> EncodedRows | None:
        """Encode a result of `read_named_columns`, or return `None` to `encode` each row."""
        return None

    def is_empty(self) -> bool:
        """Return whether an existing output has no content."""
        return False

    def get_sample_paths(self) -> list[Path]:
        """Return representative output paths, to be matched against a reader's glob."""
        return [self.path]

    def get_location(self) -> str:
        """Return an identifier that is unchanged if the output moves with its checkpoint."""
        if self.url or not isinstance(self.checkpoint_file, CheckpointFile):
            return str(self)
        return os.path.relpath(self.path, self.checkpoint_file.path.parent)

    def open(self) -> bytes | None:
        data = None
        if file := self.checkpoint_file:
            self._resources.callback(file.release)
            data = file.acquire_and_read()
        if not self.url:
            self._resources.enter_context(lock_output(self.path, self.method))
        return data

    def commit(self, records: list[Any], checkpoint: bytes) -> None:
        assert self.checkpoint_file
        self.checkpoint_file.save(checkpoint)

    def close(self) -> None:
        with self._resources:
            self._close_files()

    def open_temporary(self) -> None:
        """Start an empty output under a hidden name, and leave `path` as it is."""
        raise NotImplementedError

    def publish_temporary(self) -> None:
        """Rename the temporary output to `path`, replacing what is there."""
        raise NotImplementedError

    def _close_files(self) -> None:
        """Close any open files, and delete an unpublished temporary output."""


def _is_url(path: Any) -> bool:
    return isinstance(path, str) and is_remote(path)


def make_temporary_path(path: Path) -> Path:
    """Return a unique hidden path in the directory of `path`, after resolving links."""
    target = path.resolve()
    return target.with_name(f".{target.name[:50]}.{os.urandom(4).hex()}.tmp")
