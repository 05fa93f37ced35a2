"""`follow=True` of `read_lines` and `read_jsonl`: the records of a growing file."""

import contextlib
import glob
import io
import os
from collections.abc import Generator, Iterator
from typing import Any, NamedTuple

from aiopipe.core.cardinality import INFINITE, Cardinality
from aiopipe.core.change_rules import DEFAULT_RULES
from aiopipe.core.properties import Properties
from aiopipe.core.stage import Stage, saved
from aiopipe.elements.failure import Failure
from aiopipe.errors import CheckpointError
from aiopipe.files.compression import get_compression, select_compression
from aiopipe.files.file import File
from aiopipe.files.log_follower import LogCursor, LogFollower
from aiopipe.files.polling import PollingStage
from aiopipe.files.reader import SKIPPED_RECORD
from aiopipe.files.urls import is_remote, redact_url, to_local_path
from aiopipe.formats.jsonl.reader import ReadJsonl
from aiopipe.formats.lines import LineReader, ReadLines

_UNSUPPORTED_FIELDS = ("indexed", "file_errors")


class _FollowingReader(LineReader):
    change_rules = DEFAULT_RULES

    def validate_arguments(self) -> None:
        requirement = f"{self.method}: follow=True requires"
        for field in self.fields:
            value = getattr(self, field.name)
            if field.name in _UNSUPPORTED_FIELDS and value != field.default:
                raise ValueError(f"{requirement} {field.name}={field.default!r}, got {value!r}")
        super().validate_arguments()
        path = self.get_pattern(0)
        is_glob = glob.escape(path) != path and not os.path.exists(path)
        if len(self.paths) > 1 or is_remote(path) or is_glob:
            paths = [redact_url(self.get_pattern(index)) for index in range(len(self.paths))]
            raise ValueError(
                f"{requirement} the path of one local file, got {paths!r:.200}; "
                "to follow several files, merge their datasets"
            )
        if select_compression(self.compression, get_compression(path)):
            raise ValueError(f"{requirement} an uncompressed file, got {path!r}")
        if "\n".encode(self.encoding) != b"\n":
            raise ValueError(f"{requirement} an ASCII-compatible encoding, got {self.encoding!r}")

    def cardinality(self) -> Cardinality:
        return INFINITE

    def get_properties(self) -> Properties:
        return Properties(is_live=True, partition_blocker="follows a file that can be rotated")

    def _format_arguments(self, *, with_inputs: bool) -> Any:
        return [*super()._format_arguments(with_inputs=with_inputs), "follow=True"]

    def stage(self) -> type[Stage]:
        return FollowStage


class FollowLines(_FollowingReader, ReadLines):
    name = graph_name = "FollowLines"
    method = "read_lines"


class FollowJsonl(_FollowingReader, ReadJsonl):
    name = graph_name = "FollowJsonl"
    method = "read_jsonl"


class _Chunk(NamedTuple):
    records: list[Any]
    first_line_number: int
    cursor: LogCursor
    gap: str | None = None


class FollowStage(PollingStage):
    plan: _FollowingReader
    cursor: list[Any] = saved([], key="cursor")
    """The `LogCursor` after the buffered records, or nothing until the file has been opened."""
    line_number: int = saved(0, key="line")
    """The number of the latest line that has left the buffer, in its own file."""
    skipped_lines: set[int] = saved(set(), key="skipped")
    """The numbers of the buffered lines that are comments or blank."""
    gap: str = saved("", key="gap")
    """Why lines may be missing before the buffered ones, until that error has been raised."""
    interval_seconds = 0.1

    def start(self) -> None:
        is_valid = tuple(map(type, self.cursor)) in ((), (int, int, bytes, list))
        if is_valid and self.cursor:
            is_valid = LogCursor(*self.cursor).offset in range(1 << 62)
        self.check_restored_state(is_valid, "cursor", "a LogCursor", self.cursor)
        self.path = os.path.abspath(to_local_path(self.plan.get_pattern(0)))
        super().start()

    def verify(self) -> None:
        if self.cursor:
            self._open_follower().close()

    def _open_follower(self) -> LogFollower:
        follower = LogFollower(self.path, self.plan.max_record_size)
        if not self.cursor:
            follower.open_file(self.path)
            return follower
        cursor = LogCursor(*self.cursor)
        if follower.seek_cursor(cursor):
            return follower
        follower.close()
        raise CheckpointError(
            f"cannot restore {self.prefix}: neither {self.path} nor a rotated file in its "
            f"directory starts with the {cursor.offset} bytes that were read; the file was "
            "deleted, truncated or rewritten, so lines may be lost"
        )

    def read_updates(self) -> Generator[Any]:
        with contextlib.closing(self._open_follower()) as follower:
            line_number = self.line_number + 1
            yield _Chunk([], line_number, follower.get_cursor())
            while True:
                if not (data := follower.read_lines()):
                    yield _Chunk([], 1, follower.get_cursor(), follower.gap) if follower.gap else ()
                    continue
                is_first = follower.chunk_offset == 0
                if is_first:
                    line_number = 1
                records = self._parse_records(data, line_number, is_first=is_first)
                yield _Chunk(records, line_number, follower.get_cursor(), follower.gap)
                line_number += len(records)

    def _parse_records(self, data: bytes, line_number: int, *, is_first: bool) -> list[Any]:
        # At offset 0 a reader checks the file's format and encoding, so later chunks are padded.
        padding = b"" if is_first else b"\n"
        position = ((len(padding), 0, 0), line_number)
        file = File(self.path, os.path.basename(self.path), None)
        records = []
        for block in self.plan.read_blocks(io.BytesIO(padding + data), file, position):
            records += block.parse(block.records[:]) if block.parse else block.records[:]
        return records

    def apply_update(self, update: _Chunk) -> None:
        self.cursor = list(update.cursor)
        self.gap = update.gap or ""
        self.line_number = update.first_line_number - 1
        for line_number, record in enumerate(update.records, update.first_line_number):
            if record is SKIPPED_RECORD:
                self.skipped_lines.add(line_number)
                self.buffer.append(None)
            else:
                self.buffer.append(record)

    def poll_buffer(self) -> Iterator[Any]:
        buffer = self.buffer
        if gap := self.gap:
            self.gap = ""
            raise self.blame(OSError(f"lines of {self.path} may have been lost: {gap}"))
        while buffer:
            for _ in range(min((yield from self.next_slice()), len(buffer))):
                record = buffer.popleft()
                self.line_number += 1
                if type(record) is Failure:
                    raise self.blame(record.take())
                if self.line_number in self.skipped_lines:
                    self.skipped_lines.remove(self.line_number)
                else:
                    yield record

    def describe_position(self) -> str | None:
        return f"{self.path}, line {self.line_number}" if self.line_number else None
