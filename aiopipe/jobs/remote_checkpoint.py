"""A job's checkpoint in an object store. Everything here blocks."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from aiopipe.core.optional_imports import import_optional
from aiopipe.errors import CheckpointError
from aiopipe.files.urls import is_http, redact_url

_MAX_PUT_BYTES = 5 << 30  # s3fs cannot make a multipart upload conditional on an ETag.


def open_file_system(url: str, storage_options: Mapping[str, Any] | None) -> tuple[Any, str]:
    """Return an uncached fsspec file system for `url`, and the path within it."""
    if is_http(url):
        raise ValueError(f"a job cannot write to an HTTP URL, got {redact_url(url)}")
    fsspec = import_optional("fsspec", "remote", "writing to a URL")
    if url.startswith("s3://"):
        import_optional("s3fs", "s3", "writing to S3")
    options = {**(storage_options or {}), "use_listings_cache": False}
    file_system, path = fsspec.core.url_to_fs(url, **options)
    return file_system, path.rstrip("/")


def read_object(file_system: Any, path: str) -> bytes | None:
    try:
        return file_system.cat_file(path)  # type: ignore[no-any-return]
    except FileNotFoundError:
        return None


class RemoteCheckpoint:
    """Has the interface of `CheckpointFile`. Instead of a lock, each write is conditional.

    A write succeeds only if the object is the one that this run last read or wrote. On S3 the
    server checks that atomically. On another store, a read precedes the write.
    """

    def __init__(self, url: str | os.PathLike[str], options: Mapping[str, Any] | None) -> None:
        self.label = redact_url(url)
        self.path = Path(self.label)
        """Only for comparisons with the job's other paths."""
        self._url = os.fspath(url)
        self._options = options
        self._etag: str | None = None
        self._data: bytes | None = None

    def acquire_and_read(self) -> bytes | None:
        self._file_system, self._key = open_file_system(self._url, self._options)
        self._is_s3 = "s3" in self._file_system.protocol
        if self._is_s3:
            # If the object changes before it is read, the ETag is stale and every write fails.
            try:
                self._etag = self._file_system.info(self._key).get("ETag")
            except FileNotFoundError:
                return None
        self._data = read_object(self._file_system, self._key)
        return self._data

    def save(self, blob: bytes) -> None:
        if self._is_s3:
            self._put_if_unchanged(blob)
        elif read_object(self._file_system, self._key) == self._data:
            self._file_system.pipe_file(self._key, blob)
            self._data = blob
        else:
            raise self._create_fenced_error()

    def _put_if_unchanged(self, blob: bytes) -> None:
        condition = {"IfMatch": self._etag} if self._etag else {"IfNoneMatch": "*"}
        try:
            response = self._file_system.pipe_file(
                self._key, blob, chunksize=_MAX_PUT_BYTES, **condition
            )
        except OSError as error:
            metadata = getattr(error.__cause__, "response", {}).get("ResponseMetadata", {})
            if isinstance(error, FileExistsError) or metadata.get("HTTPStatusCode") in (409, 412):
                raise self._create_fenced_error() from None
            error.add_note(f"while writing the checkpoint {self.label}")
            raise
        self._etag = response["ETag"]

    def release(self) -> None:
        """Do nothing, since there is no lock."""

    def _create_fenced_error(self) -> CheckpointError:
        return CheckpointError(
            f"another job has written the checkpoint {self.label}, so this one stopped; "
            "run one job at a time, or use another checkpoint"
        )
