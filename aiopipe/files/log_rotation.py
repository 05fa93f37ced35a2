"""The files into which a log may have been rotated, and the gaps in their sequence."""

import contextlib
import os
import re
import stat
from typing import NamedTuple

_ROTATION_SUFFIX = re.compile(r"[.-](\d[\d_-]*)(?:\.(?:gz|zst|bz2|xz))?")
_MAX_INDEX_DIGITS = 5  # A longer suffix is a date, which increases where an index decreases.


class SiblingFile(NamedTuple):
    """A file whose name starts with the stem of a log's name. They sort from oldest to newest."""

    modified_ns: int
    suffix_rank: int
    inode: int
    path: str
    size: int
    is_rotated: bool
    """Whether its name is that of the log with an index or a date."""
    rotation_index: int | None


def list_siblings(path: str) -> list[SiblingFile]:
    """Return the siblings of the log at `path`, from oldest to newest."""
    directory, log_name = os.path.split(path)
    stem = os.path.splitext(log_name)[0]
    siblings = []
    for name in os.listdir(directory):
        if name == log_name or not name.startswith(stem):
            continue
        match = name.startswith(log_name) and _ROTATION_SUFFIX.fullmatch(name, len(log_name))
        digits = re.sub(r"\D", "", match[1]) if match else ""
        index = int(digits) if 0 < len(digits) <= _MAX_INDEX_DIGITS else None
        rank = int(digits or 0) if index is None else -index
        sibling_path = os.path.join(directory, name)
        with contextlib.suppress(FileNotFoundError):
            status = os.lstat(sibling_path)
            if stat.S_ISREG(status.st_mode):
                fields = (status.st_ino, sibling_path, status.st_size, bool(match), index)
                siblings.append(SiblingFile(status.st_mtime_ns, rank, *fields))
    return sorted(siblings)


def select_rotated_files(siblings: list[SiblingFile]) -> list[SiblingFile]:
    """Return the siblings that have a rotated name and data."""
    return [file for file in siblings if file.is_rotated and file.size]


def find_missing_index(
    siblings: list[SiblingFile], current: SiblingFile, successor: SiblingFile | None
) -> int | None:
    """Return an index between those of two files that no sibling has. `None` is the log itself."""
    start = current.rotation_index
    end = successor.rotation_index if successor else 0
    if start is None or end is None:
        return None
    indexed = [file for file in siblings if file.rotation_index is not None]
    older_indices = [file.rotation_index or 0 for file in indexed if file < current and file.size]
    if successor is None and any(index < start for index in older_indices):
        return None  # The indices increase, so the highest precedes the log itself.
    between = set(range(min(start, end) + 1, max(start, end)))
    return min(between - {file.rotation_index or 0 for file in indexed}, default=None)
