"""Checksums of the local files that inner readers open from a list of paths.

In `from_iterable(paths).flat_map(read_lines)`, a reader is dropped from checkpoints once it ends.
The list lets a later run find its file again, as `list_files` does.
"""

import contextlib
import os
from collections.abc import Callable, Sequence
from typing import Any

from aiopipe.core.plan import Plan, iter_plans
from aiopipe.core.runtime import Runtime
from aiopipe.errors import CheckpointError
from aiopipe.files.file import File, LocalFile
from aiopipe.files.integrity.consumed_files import ConsumedFiles, FileListing
from aiopipe.files.urls import to_local_path
from aiopipe.sources.protocols import InMemorySource


def register_path_lists(runtime: Runtime, reader: Plan) -> None:
    """If `reader` is an inner dataset, index the pipeline's lists of paths, once for each run."""
    if runtime.plan is None or runtime.has_indexed_path_lists:
        return
    plans = list(iter_plans(runtime.plan))
    if reader in plans:
        return
    for plan in plans:
        if isinstance(plan, InMemorySource) and _is_path_list(items := plan.get_data()):
            consumed = runtime.path_list_checksums.setdefault(plan, ConsumedFiles(len(items)))
            paths = [
                os.fspath(item) if isinstance(item, str | os.PathLike) else "" for item in items
            ]
            runtime.file_listings[plan] = _PathListing(paths, consumed)
    runtime.has_indexed_path_lists = True


def restore_path_list(runtime: Runtime, plan: Any, prefix: str, encoded: Any) -> Callable[[], None]:
    """Restore the checksums of the files that `plan.items` names, and return what verifies them."""
    consumed = ConsumedFiles.decode(encoded, min(encoded["file_count"], len(plan.items)))
    consumed.extend(len(plan.items))  # `allow_changes` accepts appended paths.
    runtime.path_list_checksums[plan] = consumed

    def verify() -> None:
        # Their readers have ended or verify them separately, so the files may have been deleted.
        with contextlib.suppress(FileNotFoundError):
            if problem := consumed.find_difference(_LazyFiles(plan.items)):
                raise CheckpointError(f"the checkpoint does not match {prefix}: {problem}")

    return verify


def _is_path_list(items: Any) -> bool:
    return isinstance(items, list | tuple) and any(
        isinstance(item, str | os.PathLike) for item in items[:1]
    )


class _PathListing(FileListing):
    """Matches local paths as the user wrote them. A URL would need its reader's options."""

    def get_index(self, file: File) -> int | None:
        return None if file.is_remote else self.build_index().get(str(file))


class _LazyFiles(Sequence[File]):
    """Opens only the items that are looked up: the others need not be paths of existing files."""

    def __init__(self, paths: Sequence[Any]) -> None:
        self._paths = paths
        self._files: dict[int, File] = {}

    def __len__(self) -> int:
        return len(self._paths)

    def __getitem__(self, index: Any) -> Any:
        if index not in self._files:
            self._files[index] = LocalFile(to_local_path(self._paths[index]))
        return self._files[index]
