"""The output of `write_parquet`.

A Parquet file is unreadable until it is closed, so each commit adds a part file to a directory. A
part is written under a hidden name, which readers ignore, and then renamed.
"""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from aiopipe.checkpoint.durable import copy_mode, replace_file, sync_directory, sync_file
from aiopipe.core.validators import one_of
from aiopipe.errors import CheckpointError
from aiopipe.formats.parquet.arrow_values import import_arrow
from aiopipe.formats.parquet.chunk_builder import build_chunk_table, copy_columns
from aiopipe.formats.parquet.directory import is_data_path
from aiopipe.formats.parquet.row_packing import RowPacker
from aiopipe.formats.parquet.table_builder import (
    check_schema_readable,
    convert_table,
    widen_fields,
)
from aiopipe.iteration.periodic_checkpoint import PART_INTERVAL_SECONDS
from aiopipe.jobs.output import EncodedRows, Output, make_temporary_path

_PART_NAME = re.compile(r"part-\d{8}\.parquet")
_JOB_KEY = b"aiopipe.job"
_check_compression = one_of("zstd", "snappy", "gzip", "brotli", "lz4", None)


class ParquetOutput(Output):
    """Its state is the part count, the row count and a token in the metadata of each part."""

    chunk_bytes = 32 << 20  # One row group.
    max_block_rows = 8192
    min_commit_interval = PART_INTERVAL_SECONDS

    def __init__(self, path: Any, schema: Any, compression: Any) -> None:
        super().__init__("write_parquet", path)
        self.is_schema_inferred = schema is None
        self.schema = _check_schema(schema)
        self.compression = _check_compression("write_parquet: compression", compression)
        self._packer = RowPacker()
        self._token: str | None = None
        self._part_count = 0
        self._row_count = 0
        self._part_writer: _PartWriter | None = None

    def get_sample_paths(self) -> list[Path]:
        return [self.path, self._get_part_path(0)]

    def get_part_suffix(self) -> str:
        return ".parquet"

    def encode(self, element: Any) -> tuple[Any, int]:
        return self._packer.pack_row(element)

    def encode_columns(self, columns: dict[str, Any], row_count: int) -> EncodedRows | None:
        return copy_columns(columns, row_count)

    def exists(self) -> bool:
        if other := next(self._find_other_parquet_files(), None):
            raise FileExistsError(
                f"write_parquet: {self.path} holds {other.relative_to(self.path)}, which "
                "readers would treat as a part of this output; "
                "choose a directory without other Parquet files"
            )
        return self.path.is_file() or bool(self._find_parts())

    def _find_other_parquet_files(self) -> Iterator[Path]:
        for path in self.path.rglob("*"):
            relative_path = str(path.relative_to(self.path))
            if _PART_NAME.fullmatch(relative_path) or not is_data_path(relative_path):
                continue
            if path.is_file() and (path.suffix == ".parquet" or _has_parquet_header(path)):
                yield path

    def verify(self, state: Any) -> None:
        if type(state) is not list or [*map(type, state)] != [int, int, str]:
            raise CheckpointError(
                "cannot restore the output: its state must be [part count, row count, token], "
                f"got {state!r:.100}"
            )
        part_count, row_count, token = state
        part_paths = self._find_parts()
        row_counts = [_count_rows(part, token) for part in part_paths]
        if (
            part_paths[:part_count] != list(map(self._get_part_path, range(part_count)))
            or sum(row_counts[:part_count]) != row_count
        ):
            raise CheckpointError(
                f"{self.path} lacks some of the {row_count} rows in {part_count} parts that the "
                "checkpoint "
                "records"
            )

    def recover(self, state: Any) -> None:
        self._part_count, self._row_count, self._token = state or (0, 0, os.urandom(8).hex())
        self._truncate_parts(self._part_count)
        if self.is_schema_inferred:  # A crash may have interrupted the widening of the parts.
            for part in self._find_parts():
                schema = import_arrow("pyarrow.parquet").read_schema(part)
                self.schema = import_arrow().schema(widen_fields(self.schema, schema))
        self._conform_parts()

    def open_temporary(self) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)

    def append(self, records: list[Any]) -> None:
        table = build_chunk_table(
            records, self.schema, widen=self.is_schema_inferred, row_offset=self._row_count
        )
        if table.schema != self.schema:
            self.schema = table.schema
            if previous_writer := self._part_writer:
                with contextlib.closing(previous_writer):
                    previous_writer.finish()
                    self._part_writer = self._copy_part(previous_writer.path)
            self._conform_parts()
        self._part_writer = self._part_writer or self._create_part_writer()
        self._part_writer.write(table)
        self._row_count += len(records)

    def sync(self, *, last: bool) -> Any:
        if (
            last and not self._part_count
        ):  # An output without rows must still be a readable dataset.
            self._part_writer = self._part_writer or self._create_part_writer()
        if self._part_writer:
            self._part_writer.finish()
            if self._token:
                self._add_part()
        return [self._part_count, self._row_count, self._token]

    def publish_temporary(self) -> None:
        assert self._part_writer
        copy_mode(self._get_part_path(0), self._part_writer.path)
        self._truncate_parts(0)
        self._add_part()

    def _close_files(self) -> None:
        if self._part_writer:
            self._part_writer.close()

    def _get_part_path(self, index: int) -> Path:
        return self.path / f"part-{index:08d}.parquet"

    def _find_parts(self) -> list[Path]:
        return sorted(path for path in self.path.glob("part-*") if _PART_NAME.fullmatch(path.name))

    def _truncate_parts(self, part_count: int) -> None:
        if self.path.is_file():
            self.path.unlink()
        self.path.mkdir(parents=True, exist_ok=True)
        sync_directory(self.path.parent)
        for part in self._find_parts()[part_count:]:
            part.unlink()
        for temporary_path in self.path.glob(".part.*.tmp"):
            if not (self._part_writer and temporary_path.name == self._part_writer.path.name):
                temporary_path.unlink()

    def _add_part(self) -> None:
        assert self._part_writer
        self._part_writer.move_to(self._get_part_path(self._part_count))
        self._part_writer = None
        self._part_count = self._part_count + 1

    def _create_part_writer(self) -> _PartWriter:
        metadata = {**(self.schema.metadata or {}), _JOB_KEY: self._token or ""}
        path = make_temporary_path(self.path / "part" if self.path.is_dir() else self.path)
        return _PartWriter(path, self.schema.with_metadata(metadata), self.compression)

    def _conform_parts(self) -> None:
        """Rewrite the parts that have another schema. Their rows, and so the state, are unchanged.

        No part is replaced until all are copied: a value that the schema cannot represent would
        otherwise leave parts with two schemas, which no rerun could reconcile.
        """
        with contextlib.ExitStack() as stack:
            copies = {}
            for part in map(self._get_part_path, range(self._part_count)):
                if import_arrow("pyarrow.parquet").read_schema(part) != self.schema:
                    copies[part] = stack.enter_context(contextlib.closing(self._copy_part(part)))
                    copies[part].finish()
            for part, copy in copies.items():
                copy.move_to(part)

    def _copy_part(self, path: Path) -> _PartWriter:
        copy = self._create_part_writer()
        row_offset = 0
        try:
            copy_mode(path, copy.path)
            with import_arrow("pyarrow.parquet").ParquetFile(path) as source:
                for index in range(source.num_row_groups):
                    group = source.read_row_group(index)
                    copy.write(convert_table(group, self.schema, row_offset))
                    row_offset += len(group)
        except BaseException as error:
            error.add_note(f"in the rows written earlier to {path}")
            copy.close()
            raise
        return copy


class _PartWriter:
    """A part file under a hidden name. `close` deletes it unless it was moved."""

    def __init__(self, path: Path, schema: Any, compression: str | None) -> None:
        self.path = path
        self._file = self.path.open("xb", buffering=1 << 20)
        self._writer: Any = None
        try:
            self._writer = import_arrow("pyarrow.parquet").ParquetWriter(
                self._file, schema, compression=compression, write_page_checksum=True
            )
        except import_arrow().ArrowException as error:
            self.close()
            raise ValueError(f"write_parquet: {error}; pass a schema= that Parquet holds") from None

    def write(self, table: Any) -> None:
        self._writer.write_table(table)

    def finish(self) -> None:
        self._writer.close()
        sync_file(self._file)
        self._file.close()

    def move_to(self, path: Path) -> None:
        replace_file(self.path, path)

    def close(self) -> None:
        # On a full disk these calls fail too, and only the first error should be reported.
        with contextlib.suppress(OSError, ValueError), self._file:
            if self._writer:
                try:
                    self._writer.close()
                finally:
                    self._writer.is_open = False  # Otherwise its finalizer would retry.
        self.path.unlink(missing_ok=True)


def _check_schema(schema: Any) -> Any:
    pa = import_arrow()
    try:
        checked = pa.schema([] if schema is None else schema)
    except TypeError, ValueError:
        checked = None
    if checked is None or len(set(checked.names)) < len(checked):
        raise TypeError(
            "write_parquet: schema must be a pyarrow.Schema or a dict of pyarrow types, "
            f"with distinct names, got {schema!r:.100}"
        )
    try:
        if len(checked):
            check_schema_readable(checked)
    except ValueError as error:
        raise ValueError(f"write_parquet: schema= is not valid: {error}") from None
    return checked


def _has_parquet_header(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"PAR1"


def _count_rows(part: Path, token: str) -> int:
    """Return the row count of `part`, which must have been written with `token`."""
    try:
        footer = import_arrow("pyarrow.parquet").read_metadata(part)
    except (OSError, import_arrow().ArrowException) as error:
        raise CheckpointError(f"{part} cannot be read: {error}") from None
    if (footer.metadata or {}).get(_JOB_KEY) != token.encode():
        raise CheckpointError(f"{part} was not written by the job of this checkpoint")
    return int(footer.num_rows)
