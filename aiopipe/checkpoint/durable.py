"""Writes that survive a power failure, on every platform. Everything here blocks."""

import contextlib
import errno
import os
import stat
import sys
from pathlib import Path
from typing import IO, Any

# How fsync(2) and fcntl(2) report that a file system does not implement the operation.
_UNSUPPORTED_ERRNOS = frozenset({errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.ENOTTY})


def sync_file(file: IO[Any]) -> None:
    """Flush `file` to permanent storage."""
    file.flush()
    _sync_descriptor(file.fileno())


def sync_directory(directory: Path) -> None:
    """Flush the entries of `directory`, unless its platform or file system cannot."""
    if os.name != "posix":
        return
    try:
        descriptor = os.open(directory, os.O_RDONLY)
    except PermissionError:  # A directory can be writable without being readable.
        return
    try:
        _sync_descriptor(descriptor)
    except OSError as error:
        # Some systems return EBADF because the descriptor is not open for writing.
        if error.errno not in _UNSUPPORTED_ERRNOS and error.errno != errno.EBADF:
            raise
    finally:
        os.close(descriptor)


def copy_mode(source: Path, destination: Path) -> None:
    """Give `destination` the permissions of `source`, if that is a regular file.

    Call it on a temporary file before writing, so that private data is never readable by others.
    """
    if source.is_file() and source.stat().st_mode != destination.stat().st_mode:
        # FAT and some network mounts reject chmod, and have one mode for all their files.
        with contextlib.suppress(PermissionError):
            destination.chmod(stat.S_IMODE(source.stat().st_mode))


def replace_file(source: Path, destination: Path) -> None:
    """Rename the synced file `source` atomically and durably. `destination` keeps its mode."""
    copy_mode(destination, source)
    source.replace(destination)
    sync_directory(destination.parent)


def _sync_descriptor(descriptor: int) -> None:
    if sys.platform == "darwin":
        import fcntl

        # On macOS, fsync leaves the data in the drive's volatile cache.
        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
        except OSError as error:
            if error.errno not in _UNSUPPORTED_ERRNOS:
                raise
        else:
            return
    os.fsync(descriptor)
