"""The base of the outputs that are a directory of numbered parts.

A new part is written to a hidden staging directory, under a unique name. A commit records that
name, and only then is the part moved to its final name; a rerun completes the move. So readers see
only committed parts, and a run that has been fenced off cannot add or replace one.
"""

import os
import re
from pathlib import Path
from typing import Any

from aiopipe.elements.fields import convert_to_dict
from aiopipe.errors import CheckpointError
from aiopipe.jobs.options import JobConfig
from aiopipe.jobs.output import Output
from aiopipe.jobs.parts.partition_names import get_partition_directory
from aiopipe.jobs.parts.storage import STAGING_DIRECTORY, LocalStorage, RemoteStorage

_REMOTE_COMMIT_INTERVAL_SECONDS = 10.0  # Each commit creates an object.


class PartsOutput[F: Output](Output):
    """Writes the records of `file_format`, each of which it pairs with a partition directory.

    Its state is the part sizes of each partition, and the staged name of each unpublished part.
    """

    def __init__(self, file_format: F, config: JobConfig) -> None:
        super().__init__(file_format.method, file_format.url or file_format.path)
        self.chunk_bytes = file_format.chunk_bytes
        self.min_commit_interval = file_format.min_commit_interval
        self._storage: LocalStorage | RemoteStorage = LocalStorage(self.path)
        if self.url:
            self._storage = RemoteStorage(self.url, config.storage_options)
            self.min_commit_interval = max(
                self.min_commit_interval, _REMOTE_COMMIT_INTERVAL_SECONDS
            )
        self._format = file_format
        self._suffix = file_format.get_part_suffix()
        self._part_pattern = re.compile(rf"(?:[^/]+=[^/]*/)*part-\d{{8}}{re.escape(self._suffix)}")
        self._max_file_bytes = config.max_file_bytes
        self._partition_columns = config.partition_by or ()
        self._part_sizes: dict[str, list[int]] = {}
        self._folded_directories: set[str] = set()
        self._staged_names: dict[str, str] = {}
        """The latest staged file of each unpublished part, by the part's final name."""
        self._staged_files: set[str] = set()
        """All files in the staging directory, including those of earlier runs."""
        self._is_temporary = False

    @property
    def inferred_schema(self) -> Any:
        return self._format.inferred_schema

    @inferred_schema.setter
    def inferred_schema(self, schema: Any) -> None:
        self._format.inferred_schema = schema

    def get_fingerprint(self) -> dict[str, Any]:
        return {**self._format.get_fingerprint(), "partition_by": list(self._partition_columns)}

    def get_sample_paths(self) -> list[Path]:
        directory = "".join(f"{column}=value/" for column in self._partition_columns)
        return [self.path, self.path / self._get_part_name(directory, 0)]

    def _get_directory(self, element: Any) -> str:
        if not self._partition_columns:
            return ""
        row = element if type(element) is dict else convert_to_dict(element, "partition_by")
        return get_partition_directory(row, self._partition_columns)

    def open(self) -> bytes | None:
        data = super().open()
        self._storage.open()
        # Listed before the first commit, so that none of these belongs to a later run.
        names = self._storage.list_sizes()
        self._staged_files = {name for name in names if name.startswith(STAGING_DIRECTORY)}
        return data

    def exists(self) -> bool:
        for name in self._storage.list_sizes():
            is_visible = not any(part.startswith((".", "_")) for part in name.split("/"))
            if is_visible and name.endswith(self._suffix) and not self._is_part(name):
                raise FileExistsError(
                    f"{self.method}: {self} holds {name}, which readers would treat as a part of "
                    f"this output; choose a directory without other {self._suffix} files"
                )
        return self._storage.is_in_use() or not self.is_empty()

    def is_empty(self) -> bool:
        return not self._find_parts()

    def verify(self, state: Any) -> None:
        if not _is_valid_state(state):
            raise CheckpointError(
                "cannot restore the output: its state must be [part sizes, staged names], got "
                f"{state!r:.100}"
            )
        part_sizes, staged_names = state
        actual_sizes = self._storage.list_sizes()
        expected_names = set()
        for directory, sizes in part_sizes.items():
            for index, size in enumerate(sizes):
                name = self._get_part_name(directory, index)
                expected_names.add(name)
                actual_size = actual_sizes.get(staged_names.get(name, ""), actual_sizes.get(name))
                if actual_size is None:
                    raise CheckpointError(f"{self} lacks {name}, which its checkpoint records")
                may_have_grown = index == len(sizes) - 1 and not self.url
                if actual_size < size or (actual_size > size and not may_have_grown):
                    raise CheckpointError(
                        f"{name} in {self} has {actual_size} bytes, but its checkpoint says {size}"
                    )
        if extra_names := sorted(set(filter(self._is_part, actual_sizes)) - expected_names):
            raise CheckpointError(
                f"{self} holds {extra_names[0]}, which its checkpoint does not record: another "
                "job is writing it, or the checkpoint is of an earlier run"
            )

    def recover(self, state: Any) -> None:
        self._storage.take_over()
        self._remove_staged_files()
        if state is None:
            self._storage.remove(self._find_parts())
            return
        self._part_sizes = {directory: list(sizes) for directory, sizes in state[0].items()}
        self._folded_directories = set(map(str.casefold, self._part_sizes))
        actual_sizes = self._storage.list_sizes()
        for directory, sizes in self._part_sizes.items():
            name = self._get_part_name(directory, len(sizes) - 1)
            if actual_sizes[name] > sizes[-1]:
                self._storage.truncate(name, sizes[-1])

    def open_temporary(self) -> None:
        if self.path.is_file():
            raise FileExistsError(f"{self.method}: {self} must be a directory; delete the file")
        self._is_temporary = True
        self._storage.take_over()

    def sync(self, *, last: bool) -> Any:
        self._storage.sync()
        part_sizes = {directory: list(sizes) for directory, sizes in self._part_sizes.items()}
        return [part_sizes, dict(self._staged_names)]

    def publish(self, state: Any) -> None:
        moves = {staged: name for name, staged in state[1].items() if staged in self._staged_files}
        self._storage.move(moves)
        for staged_name, name in moves.items():
            self._staged_files.remove(staged_name)
            if self._staged_names.get(name) == staged_name:
                del self._staged_names[name]
        if not self._staged_names and self._part_sizes:  # The rest are superseded copies.
            self._remove_staged_files()

    def publish_temporary(self) -> None:
        self._storage.remove(self._find_parts())
        self.publish(self.sync(last=True))

    def _close_files(self) -> None:
        if self._is_temporary:
            self._remove_staged_files()
        self._storage.close()

    def _remove_staged_files(self) -> None:
        self._storage.remove(self._staged_files)
        self._staged_files = set()

    def _is_part(self, name: str) -> bool:
        return self._part_pattern.fullmatch(name) is not None

    def _find_parts(self) -> list[str]:
        return list(filter(self._is_part, self._storage.list_sizes()))

    def _get_part_name(self, directory: str, index: int) -> str:
        return f"{directory}part-{index:08d}{self._suffix}"

    def _get_file_name(self, directory: str, index: int) -> str:
        """Return the current name of a part, which is staged or final."""
        name = self._get_part_name(directory, index)
        return self._staged_names.get(name, name)

    def _add_part(self, directory: str, data: bytes) -> None:
        if directory not in self._part_sizes:
            is_duplicate = directory.casefold() in self._folded_directories
            if is_duplicate and not self._storage.is_case_sensitive():
                raise ValueError(
                    f"partition_by: {directory} differs from another partition only in case, "
                    f"which the file system of {self} ignores"
                )
            self._folded_directories.add(directory.casefold())
        sizes = self._part_sizes.setdefault(directory, [])
        sizes.append(0)
        self._replace_part(directory, len(sizes) - 1, data)

    def _replace_part(self, directory: str, index: int, data: bytes) -> None:
        staged_name = f"{STAGING_DIRECTORY}/{os.urandom(12).hex()}"
        self._staged_files.add(staged_name)
        self._staged_names[self._get_part_name(directory, index)] = staged_name
        self._part_sizes[directory][index] = len(data)
        self._storage.append(staged_name, data)


def group_by_directory[T](records: list[tuple[str, T]]) -> dict[str, list[T]]:
    groups: dict[str, list[T]] = {}
    for directory, record in records:
        groups.setdefault(directory, []).append(record)
    return groups


def _is_valid_state(state: Any) -> bool:
    if type(state) is not list or [*map(type, state)] != [dict, dict]:
        return False
    part_sizes, staged_names = state
    names = [*part_sizes, *staged_names, *staged_names.values()]
    return all(type(name) is str for name in names) and all(
        type(sizes) is list and {*map(type, sizes)} == {int} and min(sizes) >= 0
        for sizes in part_sizes.values()
    )
