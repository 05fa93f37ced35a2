"""The Parquet reader."""

import contextlib
import functools
import glob
import io
import os
import posixpath
from collections.abc import Callable, Generator, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from xxhash import xxh3_128

from aiopipe.core.validators import argument, each, natural, optional
from aiopipe.elements.failure import Failure
from aiopipe.elements.fingerprint import get_sample_indices
from aiopipe.files.discovery import FileMatch, resolve_match_path
from aiopipe.files.file import File
from aiopipe.files.index.file_index import FileIndex
from aiopipe.files.index.plan import IndexableReader
from aiopipe.files.index.store import ProgressCallback
from aiopipe.files.integrity.checksums import (
    MAX_VERIFIED_BYTES,
    ChecksumStream,
    read_all_chunks,
    read_range,
)
from aiopipe.files.parallel_map import map_files
from aiopipe.files.reader import (
    BLOCK_SIZE,
    RecordBlock,
    Sliceable,
    make_position_formatter,
)
from aiopipe.files.remote import Storage
from aiopipe.files.urls import is_http, is_remote, redact_url, to_local_path
from aiopipe.formats.columnar import ColumnarRows, check_column_names
from aiopipe.formats.parquet.arrow_values import convert_field, import_arrow, is_number_type
from aiopipe.formats.parquet.directory import is_data_path, reject_table_formats
from aiopipe.formats.parquet.int96 import (
    MicrosecondReader,
    convert_int96_column,
    find_int96_columns,
)
from aiopipe.formats.parquet.parallel_decoder import ParallelDecoder
from aiopipe.formats.parquet.partition_columns import (
    VirtualColumn,
    get_index_column,
    get_partition_columns,
)
from aiopipe.indexing.index_map import Indices

_MAGIC = b"PAR1"
_BATCH_ROWS = 4096
_BATCH_VALUES = 1 << 15
_BATCH_BYTES = 2 * BLOCK_SIZE
_NUMERIC_BATCH_FACTOR = 16
"""Numbers stay in arrays, so this many batches of them are decoded as one, of at most 4 MiB."""
_SAMPLE_SIZE = 1 << 14
_SAMPLE_COUNT = 64
_GROUP_SIZE_MARGIN = 1.1  # The stored size of a row group is estimated from its row count.
_TRAILER_SIZE = 8
"""The length of the footer as four bytes, and the magic bytes."""


def _check_row_groups(name: str, value: Any) -> Any:
    return each(natural)(name, list(value) if isinstance(value, range) else value)


class ReadParquet(IndexableReader):
    name = graph_name = "ReadParquet"

    columns: Sequence[str] | None = argument(optional(check_column_names), default=None)
    row_groups: Sequence[int] | None = argument(optional(_check_row_groups), default=None)

    initial_position = (0, 0)
    """An index into the selected row groups, and a row index within that group."""

    def validate_arguments(self) -> None:
        super().validate_arguments()
        import_arrow("pyarrow.parquet")

    def is_columnar(self) -> bool:
        return True

    def get_fingerprint(self) -> dict[str, Any]:
        return super().get_fingerprint() | {"columns": self.columns, "row_groups": self.row_groups}

    def get_pattern(self, index: int) -> str:
        """Expand a directory, such as the output of `write_parquet`, to a glob of its files."""
        path = super().get_pattern(index)
        if not self._is_directory(index):
            return path
        if is_remote(path):
            return f"{path}**/*"
        return os.path.join(glob.escape(to_local_path(path)), "**", "*")

    def _is_directory(self, index: int) -> bool:
        path = super().get_pattern(index)
        return path.endswith("/") if is_remote(path) else os.path.isdir(to_local_path(path))

    def includes_file(self, index: int, path: str) -> bool:
        """Exclude a directory's hidden entries, such as Spark's `_temporary` and `_SUCCESS`."""
        if not self._is_directory(index):
            return True
        if is_http(path) and path.endswith("/"):  # An index page links to itself with a query.
            return False
        return is_data_path(
            os.path.relpath(path, redact_url(to_local_path(super().get_pattern(index))))
        )

    def check_matches(self, matches: list[FileMatch], storage: Storage) -> None:
        if matches[0].part is None:  # A file that the user named is read whatever surrounds it.
            return
        index = matches[0].pattern
        root = resolve_match_path(self.get_pattern(index), "")
        relative_paths = [Path(match.part or "").as_posix() for match in matches]
        if is_remote(root):
            list_directory = functools.partial(_list_remote_directory, storage, root)
            root_path = storage.resolve_url(root)[1].rstrip("/")
            reject_table_formats(root_path, relative_paths, list_directory)
        else:
            reject_table_formats(Path(os.path.abspath(root)).as_posix(), relative_paths, os.listdir)
        if self._is_directory(index):  # Fail before the first row, not when such a file is reached.
            files = [match.file for match in matches if ".parquet" not in match.file.name.lower()]
            list(map_files(_check_parquet_file, files))

    @functools.cached_property
    def _given_paths(self) -> frozenset[Path]:
        paths = map(super().get_pattern, range(len(self.paths)))
        return frozenset(Path(redact_url(to_local_path(path))) for path in paths)

    def _get_depth(self, path: str) -> int:
        """Return the number of directories between the file and its ancestor in `paths`."""
        is_root = [parent in self._given_paths for parent in Path(path).parents]
        return is_root.index(True) if any(is_root) else 0

    def read_blocks(self, stream: BinaryIO, file: File, position: Any) -> Iterator[RecordBlock]:
        group_position, first_row = position
        with (
            _open_parquet(stream, file, None, checks_start=True) as open_source,
            _open_parallel_decoder(stream, file) as decoder,
        ):
            yield from self._read_row_groups(
                open_source, str(file), group_position, first_row, decoder
            )

    def get_index_settings(self) -> list[Any]:
        return [self.row_groups]

    def build_index(self, file: File, row_counts: list[int], report: ProgressCallback) -> FileIndex:
        with _open_for_seeking(file) as stream, _open_parquet(stream, file, None) as open_source:
            footer = open_source().metadata
            groups = [footer.row_group(index) for index in self._select_row_groups(footer)]
            counts = np.array([group.num_rows for group in groups], np.int64)
            content_size = sum(max(0, group.total_byte_size) for group in groups)
            if (counts < 0).any():
                raise ValueError(f"the footer must have non-negative row counts, got {counts}")
        digest = _compute_digest(file, counts, report)
        return FileIndex(file.size, file.version, digest, content_size, counts)

    def stream_segments(
        self, file: File, segment: int, first_row: int, footers: dict[str, Any]
    ) -> tuple[int, Generator[RecordBlock]]:
        def read_file() -> Generator[RecordBlock]:
            footer = footers.get(file.get_location())
            with _open_for_seeking(file) as stream, _open_parquet(stream, file, footer) as opener:
                footer = footers[file.get_location()] = footer or opener().metadata
                if self.columns is None:
                    group = footer.row_group(self._select_row_groups(footer)[segment])
                    fraction = _GROUP_SIZE_MARGIN * group.num_rows / max(1, footer.num_rows)
                    file.expected_read_size = max(0, int(fraction * (file.size or 0)))
                open_source = functools.partial(opener, metadata=footer)
                yield from self._read_row_groups(open_source, str(file), segment, first_row)

        return first_row, read_file()

    def _select_row_groups(self, footer: Any) -> Sequence[int]:
        group_indices = range(footer.num_row_groups) if self.row_groups is None else self.row_groups
        if max(group_indices, default=-1) >= footer.num_row_groups:
            raise ValueError(
                f"row_groups must be below the file's row group count {footer.num_row_groups}, "
                f"got {max(group_indices)}"
            )
        return group_indices

    def _read_row_groups(
        self,
        open_source: Any,
        path: str,
        first_group_position: int,
        first_row: int,
        decoder: ParallelDecoder | None = None,
    ) -> Iterator[RecordBlock]:
        source = open_source()
        footer = source.metadata
        stored_names = source.schema_arrow.names
        may_have_partitions = "=" in path or "%" in path
        virtual_columns = (
            get_partition_columns(path, self._get_depth(path)) if may_have_partitions else {}
        )
        virtual_columns |= get_index_column(source.schema_arrow, footer.num_rows)
        virtual_columns = {
            name: column for name, column in virtual_columns.items() if name not in stored_names
        }
        names = self._select_columns([*stored_names, *virtual_columns])
        group_indices = self._select_row_groups(footer)
        int96_names = sorted(find_int96_columns(source).intersection(names))
        stored_selection = [name for name in names if name not in virtual_columns]
        is_numeric = self._has_numeric_batches(source.schema_arrow, stored_selection)
        if decoder and is_numeric:
            batch_size = _NUMERIC_BATCH_FACTOR * _get_max_batch_size(stored_selection)
            remaining_groups = group_indices[first_group_position:]
            decoder.start(open_source, footer, remaining_groups, stored_selection, batch_size)
        row_offsets = [0]
        for group_index in range(footer.num_row_groups):
            row_offsets.append(row_offsets[-1] + footer.row_group(group_index).num_rows)
        for group_position, group_index in enumerate(
            group_indices[first_group_position:], first_group_position
        ):
            row_index = first_row if group_position == first_group_position else 0
            int96_reader = MicrosecondReader(
                open_source, footer, group_index, int96_names, row_index
            )
            for batch in self._read_batches(
                source, group_index, stored_selection, row_index, is_numeric, decoder
            ):
                int96_columns = int96_reader.read(0 if batch is None else len(batch))
                rows = self._convert_batch(
                    batch,
                    int96_columns,
                    names,
                    virtual_columns,
                    row_offsets[group_index] + row_index,
                )
                yield RecordBlock(
                    (group_position, row_index),
                    rows,
                    make_position_formatter("row", row_offsets[group_index] + row_index),
                )
                row_index += len(rows)
            if row_index != row_offsets[group_index + 1] - row_offsets[group_index]:
                raise ValueError(
                    f"row group {group_index} must have "
                    f"{row_offsets[group_index + 1] - row_offsets[group_index]} rows according "
                    f"to the footer, got {row_index}"
                )

    def _select_columns(self, available_names: list[str]) -> list[str]:
        names = list(self.columns or available_names)
        for name in names:
            if name not in available_names:  # pyarrow would silently omit it.
                raise ValueError(
                    f"columns must be among the file's {available_names!r:.500}, got {name!r}"
                )
            if available_names.count(name) > 1:
                raise ValueError(
                    f"column names must be distinct, got {name!r} twice; omit it with columns="
                )
        return names

    def _has_numeric_batches(self, schema: Any, names: list[str]) -> bool:
        """Return whether the columns `names` can be decoded in long batches of numbers."""
        if self.max_record_size < 8 * _NUMERIC_BATCH_FACTOR * _BATCH_VALUES:
            return False
        return all(is_number_type(schema.field(name).type) for name in names)

    def _read_batches(
        self,
        source: Any,
        group_index: int,
        names: list[str],
        first_row: int,
        is_numeric: bool,
        decoder: ParallelDecoder | None,
    ) -> Iterator[Any]:
        """Yield the batches of one row group from `first_row`. An oversized row is `None`."""
        # Only the group's total size is safe to read: pyarrow's `group.column` aborts the process
        # if a column's metadata is corrupt.
        group = source.metadata.row_group(group_index)
        row_size = max(0, group.total_byte_size) // max(1, group.num_rows)
        if row_size > self.max_record_size and len(names) == len(source.schema_arrow):
            if group.num_rows > 1:  # Its other rows may be valid, and must not be dropped with it.
                raise ValueError(f"in row group {group_index}, {self.create_size_error()}")
            yield from [None][first_row:]
            return
        max_batch_size = _get_max_batch_size(names)
        batch_size = min(max_batch_size, _BATCH_BYTES // (row_size + 1)) or 1
        columns = names if self.columns else None
        row_count = 0

        def skip_to_first_row(batches: Iterator[Any]) -> Iterator[Any]:
            """Yield the rows from `first_row`, and advance it so that another pass can continue."""
            nonlocal first_row, row_count
            row_count = 0
            for batch in batches:
                skip_count = first_row - row_count
                row_count += len(batch)
                if first_row < row_count:
                    first_row = row_count
                    yield batch[skip_count:]

        if decoder:
            yield from skip_to_first_row(decoder.read_batches(group_index, group.num_rows))
            if 0 < row_count == group.num_rows:
                return
        if is_numeric:
            long_size = _NUMERIC_BATCH_FACTOR * batch_size
            try:
                yield from skip_to_first_row(
                    source.iter_batches(long_size, [group_index], columns, use_threads=False)
                )
                return
            except Exception as error:  # Short batches get closer to the error.
                if not _is_decode_error(error):
                    raise
        for batch in source.iter_batches(batch_size, [group_index], columns, use_threads=False):
            if first_row < len(batch):
                yield batch[first_row:]
            first_row = max(0, first_row - len(batch))
            size_limit = _BATCH_BYTES * len(batch) // (_count_batch_bytes(batch) + 1)
            source.reader.set_batch_size(min(max_batch_size, 4 * len(batch), size_limit) or 1)

    def _convert_batch(
        self,
        batch: Any,
        int96_columns: dict[str, Any],
        names: list[str],
        virtual_columns: dict[str, VirtualColumn],
        first_row: int,
    ) -> Sliceable:
        """Return dicts, with a `Failure` for each row that is oversized or cannot be converted."""
        failure = self.create_size_error()
        if batch is not None and _fits_size(batch, self.max_record_size):
            row_indices = range(first_row, first_row + len(batch))
            try:
                columns = [
                    virtual_columns[name](row_indices)
                    if name in virtual_columns
                    else _convert_column(batch, name, int96_columns)
                    for name in names
                ]
                return ColumnarRows(names, columns, len(batch))
            except (
                import_arrow().ArrowException,
                ArithmeticError,
                LookupError,
                ValueError,
            ) as error:
                failure = ValueError(f"a value of the row cannot be converted to Python: {error}")
        if batch is None or len(batch) == 1:
            return [Failure(failure)]
        middle = len(batch) // 2
        rows = []
        for part in (slice(0, middle), slice(middle, None)):
            int96_part = {name: column[part] for name, column in int96_columns.items()}
            rows += self._convert_batch(
                batch[part], int96_part, names, virtual_columns, first_row + part.start
            )[:]
        return rows


@contextlib.contextmanager
def _open_parquet(
    stream: BinaryIO, file: File, footer: Any, *, checks_start: bool = False
) -> Iterator[Callable[..., Any]]:
    """Yield a function that creates a `ParquetFile`. `footer` is the file's, if it is known."""
    if file.is_pipe:
        raise ValueError("Parquet requires a seekable file, got a pipe")
    with contextlib.ExitStack() as stack:
        # A name such as `a.parquet.gzip` usually denotes the compression of the pages.
        if file.compression and file.read_sample_at(0).startswith(_MAGIC):
            stream = stack.enter_context(file.open_stored())
        # Reading the start of a remote file would also transfer its first row groups.
        if checks_start or not (footer or _read_tail(stream, len(_MAGIC)) == _MAGIC):
            stream.seek(0)
            _check_magic_bytes(stream)
        try:
            # Without a buffer a column chunk is read whole, which saves requests.
            yield functools.partial(
                import_arrow("pyarrow.parquet").ParquetFile,
                source=stream,
                metadata=footer,
                pre_buffer=False,
                buffer_size=0 if file.is_remote else BLOCK_SIZE,
                page_checksum_verification=True,
            )
        except Exception as error:
            if not _is_decode_error(error):
                raise
            raise ValueError(f"the Parquet data cannot be decoded: {error}") from None


def _open_parallel_decoder(
    stream: Any, file: File
) -> contextlib.AbstractContextManager[ParallelDecoder | None]:
    """Return a decoder if `stream` has the stored bytes of a local file."""
    if file.is_remote or file.compression or not isinstance(stream.raw, ChecksumStream):
        return contextlib.nullcontext()
    return contextlib.closing(ParallelDecoder(file, stream.raw))


def _get_max_batch_size(names: list[str]) -> int:
    return min(_BATCH_ROWS, _BATCH_VALUES // (len(names) or 1)) or 1


def _is_decode_error(error: Exception) -> bool:
    if isinstance(error, OSError):  # Unlike storage, pyarrow reports corrupt data as a plain one.
        return type(error) is OSError and not error.errno
    return isinstance(error, import_arrow().ArrowException | UnicodeError)


def _open_for_seeking(file: File) -> contextlib.AbstractContextManager[BinaryIO]:
    file.load_metadata()
    return file.open() if file.compression or file.content_coding else file.open_without_prefetch()


def _compute_digest(file: File, row_counts: Indices, report: ProgressCallback) -> str:
    """Identify the content by its remote version, else in full up to 1 GiB, else by sample.

    The footer alone cannot: it has no checksum of the pages.
    """
    size = file.size or 0
    hasher = xxh3_128(f"{size} {row_counts.tolist()}".encode())
    if file.is_remote and file.version:
        hasher.update(file.version.encode())
        report(size)
        return hasher.hexdigest()
    with file.open_raw() as raw:
        if size <= MAX_VERIFIED_BYTES:
            for chunk in read_all_chunks(raw):
                hasher.update(chunk.digest.to_bytes(8))
                report(chunk.length)
            return hasher.hexdigest()
        for number in get_sample_indices(-(-size // _SAMPLE_SIZE), _SAMPLE_COUNT):
            hasher.update(read_range(raw, number * _SAMPLE_SIZE, _SAMPLE_SIZE))
        footer_size = int.from_bytes(_read_tail(raw, _TRAILER_SIZE)[:4], "little")
        hasher.update(_read_tail(raw, footer_size + _TRAILER_SIZE))
    report(size)
    return hasher.hexdigest()


def _read_tail(stream: Any, count: int) -> bytes:
    size = stream.seek(0, io.SEEK_END)
    return read_range(stream, max(0, size - count), count)


def _convert_column(batch: Any, name: str, int96_columns: dict[str, Any]) -> Sliceable:
    if name in int96_columns:
        return convert_int96_column(batch[name], int96_columns[name])
    return convert_field(batch[name], batch.field(name))


def _list_remote_directory(storage: Storage, url: str, directory: str) -> list[str]:
    file_system, _ = storage.resolve_url(url)
    paths = storage.call_with_retries(url, lambda: file_system.ls(f"{directory}/", detail=False))
    return [posixpath.basename(path.rstrip("/")) for path in paths]


def _check_parquet_file(file: File) -> None:
    if file.is_pipe or not file.read_sample_at(0).startswith(_MAGIC):
        raise ValueError(
            f"read_parquet: {file} is in the directory but is not a Parquet file; start its name "
            "with '_' or '.', or pass paths= as a glob such as 'directory/**/*.parquet'"
        )


def _fits_size(batch: Any, max_bytes: int) -> bool:
    # The size of the buffers is an upper bound, and is many times faster to compute.
    return bool(
        batch.get_total_buffer_size() <= max_bytes or _count_batch_bytes(batch) <= max_bytes
    )


def _count_batch_bytes(batch: Any) -> int:
    """Return the bytes of `batch`, excluding dictionaries, which it shares with other batches."""
    return sum(getattr(column, "indices", column).nbytes for column in batch.columns)


def _check_magic_bytes(stream: BinaryIO) -> None:
    start = stream.read(len(_MAGIC))
    if not _MAGIC.startswith(start):
        raise ValueError(f"a plain Parquet file must start with {_MAGIC!r}, got {start!r}")
    size = stream.seek(0, io.SEEK_END)
    stream.seek(max(len(_MAGIC), size - len(_MAGIC)))
    if stream.read() != _MAGIC:
        raise EOFError("the file has no Parquet footer: it is truncated, or still being written")
