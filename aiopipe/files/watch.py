"""`list_files(watch=True)`: yields each file that matches a pattern once, as it appears."""

import contextlib
import os
import time
import zlib
from collections.abc import Generator
from typing import Any, NamedTuple

from aiopipe.core.cardinality import INFINITE, Cardinality
from aiopipe.core.change_rules import ChangeRules
from aiopipe.core.plan import Plan
from aiopipe.core.properties import Order, Properties
from aiopipe.core.stage import Stage, saved
from aiopipe.files.braces import expand_braces
from aiopipe.files.discovery import FileMatch, find_files, resolve_match_path
from aiopipe.files.file import File
from aiopipe.files.listing import ListedPath, ListFiles
from aiopipe.files.polling import PollingStage
from aiopipe.files.urls import is_remote

SETTLE_SECONDS = 1.0
"""How long a local file must be unmodified to be listed, so that a copy is not read in part."""

type _FileKey = tuple[int, int, str | None]
"""The index of a pattern, the index of its brace member, and `FileMatch.part`."""
type _FileSignature = tuple[str | None, int, int]
"""`File.version`, and the length and checksum of the first bytes, which an append preserves."""


class _Update(NamedTuple):
    paths: list[ListedPath]
    signatures: dict[_FileKey, _FileSignature]
    removed_keys: list[_FileKey]


class WatchFiles(ListFiles):
    name = graph_name = "WatchFiles"
    method = "list_files"
    change_rules = ChangeRules(is_named_in_values=True)

    def cardinality(self) -> Cardinality:
        return INFINITE

    def get_properties(self) -> Properties:
        return Properties(
            order=Order.ARRIVAL,
            is_live=True,
            partition_blocker="may list the files in another order for each of them",
        )

    def create_shuffle(self, seed: int | None, reshuffle: bool | None) -> Plan:
        raise ValueError(f"shuffle: buffer_size is required, since {self.get_label()} never ends")

    def _format_arguments(self, *, with_inputs: bool) -> Any:
        return [*super()._format_arguments(with_inputs=with_inputs), "watch=True"]

    def stage(self) -> type[Stage]:
        return WatchFilesStage


class WatchFilesStage(PollingStage):
    plan: WatchFiles
    listed: dict[_FileKey, _FileSignature] = saved({}, key="listed")
    """The files that have been listed and still exist."""
    interval_seconds = 0.5

    def start(self) -> None:
        self.storage = self.plan.create_storage()
        self.patterns = {
            (pattern_index, member_index): member
            for pattern_index in range(len(self.plan.paths))
            for member_index, member in enumerate(
                expand_braces(self.plan.get_pattern(pattern_index))
            )
        }
        super().start()

    def read_updates(self) -> Generator[Any]:
        while True:
            matches = {
                (*indices, match.part): match
                for indices, pattern in self.patterns.items()
                for match in self._find_matches(pattern)
            }
            update = _Update([], {}, [])
            for key, match in matches.items():
                with contextlib.suppress(FileNotFoundError):  # It was removed after the search.
                    self._check_file(key, match, update)
            update.removed_keys.extend(filter(self._is_removed, self.listed.keys() - matches))
            yield update if any(update) else ()

    def _check_file(self, key: _FileKey, match: FileMatch, update: _Update) -> None:
        """Add a file to `update` if it is new, or has replaced a listed one of the same name."""
        file = match.file
        previous = self.listed.get(key)
        if (previous and file.version in (None, previous[0])) or not _has_settled(file):
            return
        # A remote object cannot be appended to, so its version alone identifies it.
        head = b"" if file.is_remote or file.is_pipe else file.read_sample_at(0)
        update.signatures[key] = (file.version, len(head), zlib.crc32(head))
        if not previous or file.is_remote or zlib.crc32(head[: previous[1]]) != previous[2]:
            update.paths.append(self._create_path(key, match))

    def _find_matches(self, pattern: str) -> list[FileMatch]:
        try:
            return find_files(self.plan.replace_paths([pattern]), self.storage)
        except FileNotFoundError:  # Nothing matches yet, or a file was removed during the search.
            if not is_remote(pattern):
                # A missing directory is a typo or an unmounted volume, so it raises.
                os.stat(os.path.dirname(resolve_match_path(pattern, "")) or os.curdir)
            return []

    def _is_removed(self, key: _FileKey) -> bool:
        """Confirm that a file is gone, since one vanishing file makes a local search fail."""
        pattern = self.patterns[key[:2]]
        return is_remote(pattern) or not os.path.lexists(resolve_match_path(pattern, key[2]))

    def _create_path(self, key: _FileKey, match: FileMatch) -> ListedPath:
        file = match.file
        pattern_index, member_index, part = key
        path = ListedPath(file.get_location() if file.is_remote else file.display_path)
        path.origin = [self.prefix, pattern_index, part, member_index]
        return path

    def apply_update(self, update: _Update) -> None:
        for key in update.removed_keys:
            del self.listed[key]
        self.listed.update(update.signatures)
        self.buffer.extend(update.paths)

    def release(self) -> None:
        self.storage.closed.set()
        super().release()


def _has_settled(file: File) -> bool:
    if file.is_remote:  # An object is not visible until its upload is complete.
        return True
    return abs(time.time() - os.stat(file.get_location()).st_mtime) >= SETTLE_SECONDS
