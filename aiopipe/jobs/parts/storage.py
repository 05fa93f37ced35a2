"""The directory that holds an output's parts. Names are relative to it. Everything here blocks."""

import contextlib
import os
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from aiopipe.checkpoint.durable import replace_file, sync_directory, sync_file
from aiopipe.errors import CheckpointError
from aiopipe.files.urls import redact_url
from aiopipe.jobs.remote_checkpoint import open_file_system, read_object

STAGING_DIRECTORY = ".aiopipe.staging"
_WRITER_MARKER = ".aiopipe.writer"
_MAX_BUFFER_BYTES = 64 << 20
_REQUEST_CONCURRENCY = 16


class LocalStorage:
    """A local directory, which the output's file lock protects."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._unsynced_names: set[str] = set()

    def open(self) -> None:
        """Raise `PermissionError` unless the directory can be written."""
        if self._root.is_dir() and not os.access(self._root, os.W_OK):
            raise PermissionError(f"the output directory {self._root} is not writable")

    def is_in_use(self) -> bool:
        """Return whether `take_over` would replace a file or fence off a writer."""
        return self._root.is_file()

    def take_over(self) -> None:
        if self._root.is_file():
            self._root.unlink()
        (self._root / STAGING_DIRECTORY).mkdir(parents=True, exist_ok=True)
        sync_directory(self._root.parent)
        sync_directory(self._root)

    def is_case_sensitive(self) -> bool:
        return not (self._root / STAGING_DIRECTORY.upper()).exists()

    def list_sizes(self) -> dict[str, int]:
        files = filter(Path.is_file, self._root.rglob("*"))
        return {path.relative_to(self._root).as_posix(): path.stat().st_size for path in files}

    def read(self, name: str) -> bytes:
        return (self._root / name).read_bytes()

    def can_append(self, name: str) -> bool:
        """Return whether the existing file `name` can still grow."""
        return True

    def append(self, name: str, data: bytes) -> None:
        # No file stays open, since there may be more partitions than file descriptors.
        with (self._root / name).open("ab") as file:
            file.write(data)
        self._unsynced_names.add(name)

    def truncate(self, name: str, size: int) -> None:
        os.truncate(self._root / name, size)

    def sync(self) -> None:
        for name in self._unsynced_names:
            with (self._root / name).open("ab") as file:
                sync_file(file)
        if self._unsynced_names:
            sync_directory(self._root / STAGING_DIRECTORY)
        self._unsynced_names.clear()

    def move(self, destinations: Mapping[str, str]) -> None:
        for source, destination in destinations.items():
            for directory in reversed(Path(destination).parents):
                if not (self._root / directory).exists():
                    (self._root / directory).mkdir()
                    sync_directory((self._root / directory).parent)
            replace_file(self._root / source, self._root / destination)
            if source in self._unsynced_names:
                self._unsynced_names.remove(source)
                self._unsynced_names.add(destination)

    def remove(self, names: Collection[str]) -> None:
        for name in names:
            (self._root / name).unlink(missing_ok=True)
        self._unsynced_names.difference_update(names)

    def close(self) -> None:
        with contextlib.suppress(OSError):  # It is missing, or holds parts for a rerun.
            (self._root / STAGING_DIRECTORY).rmdir()


class RemoteStorage:
    """A prefix in an object store, with the interface of `LocalStorage`.

    An object is buffered in memory until it is uploaded, and cannot grow afterwards. A marker
    object names the current writer, which fences off a job that has another checkpoint.
    """

    def __init__(self, url: str, options: Mapping[str, Any] | None) -> None:
        self._url = url
        self._options = options
        self._writer_id = os.urandom(8).hex().encode()
        self._has_taken_over = False
        self._buffers: dict[str, bytearray] = {}
        self._buffer_bytes = 0

    def open(self) -> None:
        self._file_system, self._root = open_file_system(self._url, self._options)
        name = f"{STAGING_DIRECTORY}/{self._writer_id.decode()}"
        try:
            self._file_system.pipe_file(self._get_key(name), b"")
            self.remove([name])
        except OSError as error:
            error.add_note(f"while testing write access to {redact_url(self._url)}")
            raise

    def is_in_use(self) -> bool:
        return self._read_writer_id() not in (None, self._writer_id)

    def take_over(self) -> None:
        self._file_system.pipe_file(self._get_key(_WRITER_MARKER), self._writer_id)
        self._has_taken_over = True

    def is_case_sensitive(self) -> bool:
        return True

    def list_sizes(self) -> dict[str, int]:
        prefix = self._get_key("")
        entries = self._file_system.find(prefix, detail=True).items()
        return {key[len(prefix) :]: info["size"] for key, info in entries if key.startswith(prefix)}

    def read(self, name: str) -> bytes:
        if name in self._buffers:
            return bytes(self._buffers[name])
        return self._file_system.cat_file(self._get_key(name))  # type: ignore[no-any-return]

    def can_append(self, name: str) -> bool:
        return name in self._buffers

    def append(self, name: str, data: bytes) -> None:
        self._buffers.setdefault(name, bytearray()).extend(data)
        self._buffer_bytes += len(data)
        if self._buffer_bytes >= _MAX_BUFFER_BYTES:
            self.sync()

    def truncate(self, name: str, size: int) -> None:
        raise CheckpointError(f"{name} in {redact_url(self._url)} was edited")

    def sync(self) -> None:
        _run_requests(self._upload_object, self._buffers)
        self._buffers.clear()
        self._buffer_bytes = 0
        if self._read_writer_id() != self._writer_id:
            raise CheckpointError(
                f"another job has taken over the output {redact_url(self._url)}, so this one "
                "stopped; run one job at a time, or use another path"
            )

    def move(self, destinations: Mapping[str, str]) -> None:
        _run_requests(lambda source: self._move_object(source, destinations[source]), destinations)

    def remove(self, names: Collection[str]) -> None:
        _run_requests(self._remove_object, names)

    def close(self) -> None:
        with contextlib.suppress(OSError):  # A rerun replaces a remaining marker.
            if self._has_taken_over and self._read_writer_id() == self._writer_id:
                self.remove([_WRITER_MARKER])

    def _get_key(self, name: str) -> str:
        return f"{self._root}/{name}"

    def _read_writer_id(self) -> bytes | None:
        return read_object(self._file_system, self._get_key(_WRITER_MARKER))

    def _upload_object(self, name: str) -> None:
        self._file_system.pipe_file(self._get_key(name), bytes(self._buffers[name]))

    def _move_object(self, source: str, destination: str) -> None:
        try:
            self._file_system.cp_file(self._get_key(source), self._get_key(destination))
        except FileNotFoundError:
            # Two runs may publish the same commit at the same time.
            if not self._file_system.exists(self._get_key(destination)):
                raise
        self._remove_object(source)

    def _remove_object(self, name: str) -> None:
        if self._buffers.pop(name, None) is None:
            with contextlib.suppress(FileNotFoundError):
                self._file_system.rm_file(self._get_key(name))


def _run_requests(request: Callable[[str], None], names: Collection[str]) -> None:
    with ThreadPoolExecutor(_REQUEST_CONCURRENCY, "aiopipe request") as executor:
        list(executor.map(request, names))
