"""Exclusive locks on checkpoints and outputs. Everything here blocks."""

import contextlib
import errno
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from aiopipe.errors import CheckpointError

if TYPE_CHECKING:
    from filelock import BaseFileLock

# filelock handles ENOSYS itself. NFS without a lock manager and some FUSE mounts return these.
_NO_FLOCK_ERRNOS = frozenset({errno.ENOLCK, errno.ENOTSUP, errno.EOPNOTSUPP})
_PROBE_SECONDS = 0.05  # `is_locked` holds a free lock for an instant.
_POLL_INTERVAL_SECONDS = 0.005


def acquire_lock(lock_path: Path, description: str) -> BaseFileLock:
    """Lock `lock_path` without waiting for its owner.

    The lock is the operating system's, and ends with its process. On a file system without
    `flock` it is a marker file, which filelock reclaims only on the host that created it.

    Raises:
        CheckpointError: The lock is held. The message starts with `description`.
    """
    import filelock

    lock_path.parent.mkdir(parents=True, exist_ok=True)
    lock: BaseFileLock = filelock.FileLock(lock_path, thread_local=False)
    try:
        try:
            lock.acquire(timeout=_PROBE_SECONDS, poll_interval=_PROBE_SECONDS / 5)
        except OSError as error:
            if error.errno not in _NO_FLOCK_ERRNOS:
                raise
            # The failed attempt leaves an empty file, which would read as a held marker.
            lock_path = lock_path.with_name(f"{lock_path.name}.soft")
            lock = filelock.SoftFileLock(lock_path, thread_local=False)
            lock.acquire(blocking=False)
    except filelock.Timeout:
        message = (
            f"{description} is in use by another job, in this process or another; "
            "wait for that job to end, or use another path"
        )
        if _is_soft_lock(lock):
            message += (
                ". This file system has no flock, so a crash on another host leaves the lock "
                f"behind: if no such job is running, delete {lock_path}"
            )
        raise CheckpointError(message) from None
    return lock


@contextlib.contextmanager
def wait_for_lock(lock_path: Path) -> Iterator[None]:
    """Hold the lock of `acquire_lock`, after waiting for as long as another owner holds it."""
    while True:
        with contextlib.suppress(CheckpointError):
            lock = acquire_lock(lock_path, str(lock_path))
            break
        time.sleep(_POLL_INTERVAL_SECONDS)
    try:
        yield
    finally:
        remove_lock(lock)


def is_locked(lock_path: Path) -> bool | None:
    """Return whether a process holds the lock, or `None` if that cannot be determined."""
    if sys.platform == "win32":
        return None
    import fcntl

    try:
        with lock_path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        return False
    except OSError:
        return None
    return False


def remove_lock(lock: BaseFileLock) -> None:
    """Release `lock` and delete its file."""
    # A soft lock and a Windows lock delete their own file. A flock's file must be deleted while it
    # is held: filelock then rejects the inode that another process had already opened.
    if os.name == "posix" and not _is_soft_lock(lock):
        with contextlib.suppress(OSError):  # A remaining file is harmless.
            Path(lock.lock_file).unlink()
    lock.release()


def _is_soft_lock(lock: BaseFileLock) -> bool:
    return hasattr(lock, "pid")  # filelock documents this attribute for marker files only.
