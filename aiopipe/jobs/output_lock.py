"""The lock that gives an output one writer at a time. Everything here blocks."""

import contextlib
import os
import zlib
from pathlib import Path

from aiopipe.checkpoint.locks import acquire_lock, remove_lock

_DIRECTORY_LOCK_NAME = ".aiopipe.lock"
_MAX_NAME_BYTES = 200  # Leaves room for the suffixes within the usual limit of 255.


def lock_output(path: Path, method: str) -> contextlib.ExitStack:
    """Lock the output at `path` until the returned stack is closed.

    Raises:
        CheckpointError: Another job is writing the output.
    """
    with contextlib.ExitStack() as stack:
        for lock_path in _get_lock_paths(path.resolve()):
            lock = acquire_lock(lock_path, f"{method}: the output {path}")
            stack.callback(remove_lock, lock)
        return stack.pop_all()


def _get_lock_paths(target: Path) -> list[Path]:
    name = target.name
    if len(os.fsencode(name)) > _MAX_NAME_BYTES:
        name = f"{name[:40]}.{zlib.crc32(os.fsencode(name.casefold())):08x}"
    sibling = target.parent / f".{name}.lock"
    if not target.is_dir():
        return [sibling]
    # A directory may be a mount point, whose parent is read-only or differs between containers.
    child = target / _DIRECTORY_LOCK_NAME
    return [sibling, child] if os.access(target.parent, os.W_OK) else [child]
