"""Atomic storage of a checkpoint in a file. All operations block."""

import threading
from pathlib import Path
from typing import TYPE_CHECKING

from aiopipe.checkpoint.blob import HEADER_SIZE, check_magic
from aiopipe.checkpoint.durable import copy_mode, replace_file, sync_file
from aiopipe.checkpoint.locks import acquire_lock

if TYPE_CHECKING:
    from filelock import BaseFileLock


def read_checkpoint_file(path: str) -> bytes:
    """Read a checkpoint without its lock. An unrelated file is rejected before it is read whole."""
    with open(path, "rb") as file:
        header = file.read(HEADER_SIZE)
        check_magic(header)
        return header + file.read()


class CheckpointFile:
    """A file that contains either the previous blob or the new one after a crash at any point.

    A file lock restricts it to one owner at a time.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock: BaseFileLock | None = None
        self._write_lock = threading.Lock()

    def acquire_and_read(self) -> bytes | None:
        """Acquire the lock, and return the stored blob or `None`."""
        self.path = self.path.resolve()  # All aliases of the file must share one lock.
        self._lock = acquire_lock(Path(f"{self.path}.lock"), f"the checkpoint {self.path}")
        return self.path.read_bytes() if self.path.exists() else None

    def save(self, blob: bytes) -> None:
        """Replace the blob. After `release` this has no effect."""
        temporary_path = self.path.with_name(f"{self.path.name}.tmp")
        with self._write_lock:
            if self._lock is None:
                return
            try:
                with temporary_path.open("wb") as file:
                    copy_mode(self.path, temporary_path)
                    file.write(blob)
                    sync_file(file)
                replace_file(temporary_path, self.path)
            finally:
                temporary_path.unlink(missing_ok=True)

    def release(self) -> None:
        with self._write_lock:
            if self._lock is not None:
                self._lock.release()
                self._lock = None
