"""The public functions that read files."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, overload

from aiopipe.core.validators import boolean
from aiopipe.dataset import Dataset
from aiopipe.elements.spec import Spec
from aiopipe.files.compression import CompressionName
from aiopipe.files.discovery import Paths
from aiopipe.files.listing import ListFiles
from aiopipe.files.reader import MAX_RECORD_SIZE, FileErrors, FileReader
from aiopipe.files.watch import WatchFiles
from aiopipe.formats.csv.reader import ReadCsv
from aiopipe.formats.follow import FollowJsonl, FollowLines
from aiopipe.formats.jsonl.reader import ReadJsonl
from aiopipe.formats.lines import ReadLines
from aiopipe.formats.parquet.reader import ReadParquet
from aiopipe.formats.tar.reader import ReadTar
from aiopipe.formats.tfrecord.reader import ReadTfrecord

type Directory = str | os.PathLike[str] | None


def list_files(
    paths: Paths, *, watch: bool = False, storage_options: Mapping[str, Any] | None = None
) -> Dataset[str]:
    """Create a dataset of the paths or URLs of files.

    Use it to shuffle, shard and interleave whole files: `shuffle()` needs no buffer here. The files
    are listed when the first element is requested. A missing file, or a glob without matches,
    breaks the stream. A restore rejects a different set of files. Paths that downstream stages have
    buffered remain valid if their directory is moved, and are saved without a URL's password or
    query string.

    Args:
        paths: A path, a glob or an fsspec URL, or a list of them, as in `read_lines`.
        watch: If true, the dataset never ends, and yields each matching file once, when it
            has been unmodified for a second. A checkpoint stores the listed names that still exist.
        storage_options: Options for fsspec. They are never displayed or saved.

    Returns:
        A dataset of strings.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If `paths` is empty.

    >>> for name in "ab":
    ...     _ = Path(f"{name}.log").write_text(f"{name}1\\n{name}2\\n")
    >>> list(ap.list_files("*.log"))
    ['a.log', 'b.log']
    >>> list(ap.list_files("*.log").interleave(ap.read_lines, 2))
    ['a1', 'b1', 'a2', 'b2']
    """
    plan_class = WatchFiles if boolean("list_files: watch", watch) else ListFiles
    return Dataset(plan_class(paths, storage_options))


def read_lines(
    paths: Paths,
    *,
    follow: bool = False,
    comment: str | None = None,
    encoding: str = "utf-8",
    compression: CompressionName = "infer",
    max_record_size: int = MAX_RECORD_SIZE,
    indexed: bool = False,
    index_directory: Directory = None,
    file_errors: FileErrors = "raise",
    cache_directory: Directory = None,
    cache_max_bytes: int | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Dataset[str]:
    """Read the lines of text files.

    A line that cannot be decoded, or exceeds `max_record_size`, is an element error. A missing or
    truncated file breaks the stream, as does one that is rewritten while it is read. One block of
    one file is in memory at a time. A restore verifies the names, the sizes and the bytes already
    read, in any directory, and then seeks.

    Args:
        paths: A path, a glob or an fsspec URL, or a list of them. The matches of a glob are sorted.
            Braces are expanded, as in `"shard-{000..012}.txt"` or `"{train,test}.txt"`.
        follow: If true, the dataset never ends, and yields each line of one local file when it is
            complete. It continues across rotation and truncation, as does a restore after rotation.
        comment: A prefix, such as `"#"`, of lines to skip.
        encoding: The text encoding of the files.
        compression: `"gzip"`, `"zstd"`, `"bz2"`, `"xz"` or `None`. `"infer"` decompresses files
            that end in .gz, .zst, .bz2 or .xz.
        max_record_size: The maximum size of one line, in bytes.
        indexed: Whether to index the files, which gives the dataset `len` and random access for
            `shuffle`, `split`, `shard` and `skip`. This call then blocks until the index is loaded,
            or built for the files that are new or changed.
        index_directory: Where indexes are stored. By default, `~/.cache/aiopipe/indexes`.
        file_errors: With `"element"`, a corrupt or missing file is one element error after its
            valid rows, and reading continues with the next file.
        cache_directory: A local directory that caches remote files. Processes can share it.
        cache_max_bytes: The maximum size of that cache. By default, 10 GiB.
        storage_options: Options for fsspec. They are never displayed or saved.

    Returns:
        A dataset of lines without their endings (LF, CRLF or CR). Blank lines are kept.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If an argument is invalid.

    >>> _ = Path("notes.txt").write_text("one\\ntwo\\n")
    >>> list(ap.read_lines("*.txt"))
    ['one', 'two']
    """
    plan_class = FollowLines if boolean("read_lines: follow", follow) else ReadLines
    plan = plan_class(
        paths,
        storage_options=storage_options,
        max_record_size=max_record_size,
        indexed=indexed,
        index_directory=index_directory,
        file_errors=file_errors,
        cache_directory=cache_directory,
        cache_max_bytes=cache_max_bytes,
        compression=compression,
        encoding=encoding,
        comment=comment,
    )
    return _create_dataset(plan)


def read_jsonl(
    paths: Paths,
    *,
    follow: bool = False,
    allow_single_array: bool = False,
    comment: str | None = None,
    encoding: str = "utf-8",
    compression: CompressionName = "infer",
    max_record_size: int = MAX_RECORD_SIZE,
    indexed: bool = False,
    index_directory: Directory = None,
    file_errors: FileErrors = "raise",
    cache_directory: Directory = None,
    cache_max_bytes: int | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Dataset[Any]:
    """Read JSON Lines files.

    Blank lines are skipped. A malformed line is an element error: a `ValueError` whose note names
    the file and line. A file that is one JSON document breaks the stream. Memory use and
    checkpoints are as in `read_lines`.

    Args:
        paths: A path, a glob or an fsspec URL, or a list of them, as in `read_lines`.
        follow: Whether to wait for more lines, as in `read_lines`.
        allow_single_array: Whether a file whose only value is an array is one record. By default it
            counts as a JSON document if it has no final newline or is named `.json`.
        comment: A prefix, such as `"#"`, of lines to skip.
        encoding: The text encoding of the files.
        compression: `"gzip"`, `"zstd"`, `"bz2"`, `"xz"` or `None`. `"infer"` selects by suffix.
        max_record_size: The maximum size of one record, in bytes.
        indexed: Whether the dataset has `len` and random access, as in `read_lines`.
        index_directory: Where indexes are stored. By default, `~/.cache/aiopipe/indexes`.
        file_errors: With `"element"`, a corrupt or missing file is one element error.
        cache_directory: A local directory that caches remote files. Processes can share it.
        cache_max_bytes: The maximum size of that cache. By default, 10 GiB.
        storage_options: Options for fsspec. They are never displayed or saved.

    Returns:
        A dataset of the value on each line, as `json.loads` returns it.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If an argument is invalid.

    >>> _ = Path("rows.jsonl").write_text('{"id": 1}\\n\\n{"id": 2, "score": NaN}\\n')
    >>> list(ap.read_jsonl("rows.jsonl"))
    [{'id': 1}, {'id': 2, 'score': nan}]
    """
    plan_class = FollowJsonl if boolean("read_jsonl: follow", follow) else ReadJsonl
    plan = plan_class(
        paths,
        storage_options=storage_options,
        max_record_size=max_record_size,
        indexed=indexed,
        index_directory=index_directory,
        file_errors=file_errors,
        cache_directory=cache_directory,
        cache_max_bytes=cache_max_bytes,
        compression=compression,
        encoding=encoding,
        comment=comment,
        allow_single_array=allow_single_array,
    )
    return _create_dataset(plan)


def read_csv(
    paths: Paths,
    *,
    types: Mapping[str, Callable[[str], Any]] | None = None,
    delimiter: str | None = None,
    quote: str | None = '"',
    skip_lines: int = 0,
    header: bool | None = None,
    columns: Sequence[str] | None = None,
    keep_empty_rows: bool = False,
    comment: str | None = None,
    encoding: str = "utf-8",
    compression: CompressionName = "infer",
    max_record_size: int = MAX_RECORD_SIZE,
    file_errors: FileErrors = "raise",
    cache_directory: Directory = None,
    cache_max_bytes: int | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Dataset[dict[str, Any]]:
    """Read CSV files.

    Blank lines are skipped. A row with the wrong field count, or a value that fails to convert, is
    an element error. An ambiguous header breaks the stream, as does a row whose end cannot be
    found. Each error names the line and the parameter to pass. Memory use and checkpoints are as in
    `read_lines`.

    Args:
        paths: A path, a glob or an fsspec URL, or a list of them, as in `read_lines`.
        types: Maps column names to synchronous converters such as `int`, `float` or `bool`. An
            empty cell in such a column is `None`. Other values are strings.
        delimiter: One character. By default, each file's first rows select comma, semicolon, tab or
            vertical bar.
        quote: The quote character, or `None` if quotes are ordinary characters.
        skip_lines: The number of lines to skip at the start of each file, such as a title.
        header: Whether the first row is the header. With `None` it is, unless it could be a title,
            a comment or data, which breaks the stream.
        columns: Names that replace the header's. They are required with `header=False`.
        keep_empty_rows: Whether to keep rows that consist only of delimiters.
        comment: A prefix, such as `"#"`, of rows to skip.
        encoding: The text encoding of the files.
        compression: `"gzip"`, `"zstd"`, `"bz2"`, `"xz"` or `None`. `"infer"` selects by suffix.
        max_record_size: The maximum size of one record, in bytes.
        file_errors: With `"element"`, a corrupt or missing file is one element error.
        cache_directory: A local directory that caches remote files. Processes can share it.
        cache_max_bytes: The maximum size of that cache. By default, 10 GiB.
        storage_options: Options for fsspec. They are never displayed or saved.

    Returns:
        A dataset of dicts, keyed by the column names of each file.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If an argument is invalid, or `header` is false without `columns`.

    >>> _ = Path("pets.csv").write_text("name;age\\nRex;3\\nTom;\\n")
    >>> list(ap.read_csv("pets.csv", types={"age": int}))
    [{'name': 'Rex', 'age': 3}, {'name': 'Tom', 'age': None}]
    """
    plan = ReadCsv(
        paths,
        storage_options=storage_options,
        max_record_size=max_record_size,
        file_errors=file_errors,
        cache_directory=cache_directory,
        cache_max_bytes=cache_max_bytes,
        compression=compression,
        encoding=encoding,
        comment=comment,
        delimiter=delimiter,
        quote=quote,
        skip_lines=skip_lines,
        header=header,
        columns=columns,
        types=types,
        keep_empty_rows=keep_empty_rows,
    )
    return _create_dataset(plan)


def read_parquet(
    paths: Paths,
    *,
    columns: Sequence[str] | None = None,
    row_groups: Sequence[int] | None = None,
    max_record_size: int = MAX_RECORD_SIZE,
    indexed: bool = False,
    index_directory: Directory = None,
    file_errors: FileErrors = "raise",
    cache_directory: Directory = None,
    cache_max_bytes: int | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Dataset[dict[str, Any]]:
    """Read Parquet files.

    Partition directories such as `year=2020` become string columns. Nanosecond times are numpy
    scalars, and tensors are nested lists. A row that has no Python representation, or exceeds
    `max_record_size`, is an element error. A truncated or corrupt file breaks the stream, and so
    does a Delta Lake, Iceberg or Hudi table (`ValueError`). A restore seeks to the row group.

    Args:
        paths: As in `read_lines`. A directory denotes the files below it, except paths with a
            component that starts with `.` or `_`.
        columns: The columns to read, in order. By default, all.
        row_groups: The indices of the row groups to read from each file, in order. By default, all.
        max_record_size: The maximum size of one record, in bytes.
        indexed: Whether the dataset has `len` and random access, as in `read_lines`.
        index_directory: Where indexes are stored. By default, `~/.cache/aiopipe/indexes`.
        file_errors: With `"element"`, a corrupt or missing file is one element error.
        cache_directory: A local directory that caches remote files. Processes can share it.
        cache_max_bytes: The maximum size of that cache. By default, 10 GiB.
        storage_options: Options for fsspec. They are never displayed or saved.

    Returns:
        A dataset of dicts of Python values.

    Raises:
        ImportError: If the `parquet` extra is not installed.
        TypeError: If an argument has the wrong type.
        ValueError: If an argument is invalid.

    >>> await ap.from_iterable([{"id": 1, "tags": ["a"]}, {"id": 2}]).write_parquet("rows")
    2
    >>> list(ap.read_parquet("rows", columns=["tags"]))
    [{'tags': ['a']}, {'tags': None}]
    """
    plan = ReadParquet(
        paths,
        storage_options=storage_options,
        max_record_size=max_record_size,
        indexed=indexed,
        index_directory=index_directory,
        file_errors=file_errors,
        cache_directory=cache_directory,
        cache_max_bytes=cache_max_bytes,
        columns=columns,
        row_groups=row_groups,
    )
    return _create_dataset(plan)


@overload
def read_tfrecord(
    paths: Paths,
    *,
    example: Literal[False] = False,
    compression: CompressionName = ...,
    max_record_size: int = ...,
    indexed: bool = False,
    index_directory: Directory = None,
    file_errors: FileErrors = "raise",
    cache_directory: Directory = None,
    cache_max_bytes: int | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Dataset[bytes]: ...
@overload
def read_tfrecord(
    paths: Paths,
    *,
    example: Literal[True] | Mapping[str, Spec],
    compression: CompressionName = ...,
    max_record_size: int = ...,
    indexed: bool = False,
    index_directory: Directory = None,
    file_errors: FileErrors = "raise",
    cache_directory: Directory = None,
    cache_max_bytes: int | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Dataset[dict[str, Any]]: ...
def read_tfrecord(
    paths: Paths,
    *,
    example: bool | Mapping[str, Spec] = False,
    compression: CompressionName = "infer",
    max_record_size: int = MAX_RECORD_SIZE,
    indexed: bool = False,
    index_directory: Directory = None,
    file_errors: FileErrors = "raise",
    cache_directory: Directory = None,
    cache_max_bytes: int | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Dataset[Any]:
    """Read TFRecord files, and verify their checksums.

    TensorFlow's GZIP and ZLIB files are detected by content. A record that is corrupt, fails to
    parse or exceeds `max_record_size` is an element error. Truncation (`EOFError`) or a corrupt
    length breaks the stream. A restore seeks.

    Args:
        paths: A path, a glob or an fsspec URL, or a list of them, as in `read_lines`.
        example: If true, each record is parsed as a `tf.train.Example`. A dict of `Spec`s also
            selects and reshapes features, and decodes those with the dtype `str`.
        compression: `"gzip"`, `"zstd"`, `"bz2"`, `"xz"` or `None`. `"infer"` selects by suffix.
        max_record_size: The maximum size of one record, in bytes.
        indexed: Whether the dataset has `len` and random access, as in `read_lines`.
        index_directory: Where indexes are stored. By default, `~/.cache/aiopipe/indexes`.
        file_errors: With `"element"`, a corrupt or missing file is one element error.
        cache_directory: A local directory that caches remote files. Processes can share it.
        cache_max_bytes: The maximum size of that cache. By default, 10 GiB.
        storage_options: Options for fsspec. They are never displayed or saved.

    Returns:
        A dataset of bytes, or with `example`, of dicts of int64 arrays, float32 arrays and lists of
        bytes.

    Raises:
        ImportError: If the `tfrecord` extra is not installed.
        TypeError: If an argument has the wrong type.
        ValueError: If an argument is invalid.

    >>> await ap.from_iterable([{"label": 3, "text": "cat"}]).write_tfrecord("a.tfrecord")
    1
    >>> list(ap.read_tfrecord("a.tfrecord", example=True))
    [{'label': array([3]), 'text': [b'cat']}]
    >>> list(ap.read_tfrecord("a.tfrecord", example={"text": ap.Spec(str, ())}))
    [{'text': 'cat'}]
    """
    plan = ReadTfrecord(
        paths,
        storage_options=storage_options,
        max_record_size=max_record_size,
        indexed=indexed,
        index_directory=index_directory,
        file_errors=file_errors,
        cache_directory=cache_directory,
        cache_max_bytes=cache_max_bytes,
        compression=compression,
        example=example,
    )
    return _create_dataset(plan)


def read_tar(
    paths: Paths,
    *,
    compression: CompressionName = "infer",
    max_record_size: int = MAX_RECORD_SIZE,
    indexed: bool = False,
    index_directory: Directory = None,
    file_errors: FileErrors = "raise",
    cache_directory: Directory = None,
    cache_max_bytes: int | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Dataset[dict[str, Any]]:
    """Read WebDataset tar archives.

    Consecutive members whose paths are equal up to the first dot of their names form one sample. A
    sample that repeats a suffix, or exceeds `max_record_size`, is an element error. Truncation
    (`EOFError`) or a corrupt header breaks the stream. A restore seeks.

    Args:
        paths: A path, a glob or an fsspec URL, or a list of them, as in `read_lines`.
        compression: `"gzip"`, `"zstd"`, `"bz2"`, `"xz"` or `None`. `"infer"` selects by suffix.
        max_record_size: The maximum size of one sample, in bytes.
        indexed: Whether the dataset has `len` and random access, as in `read_lines`.
        index_directory: Where indexes are stored. By default, `~/.cache/aiopipe/indexes`.
        file_errors: With `"element"`, a corrupt or missing file is one element error.
        cache_directory: A local directory that caches remote files. Processes can share it.
        cache_max_bytes: The maximum size of that cache. By default, 10 GiB.
        storage_options: Options for fsspec. They are never displayed or saved.

    Returns:
        A dataset of dicts that map suffixes to bytes, with the keys `__key__` and `__url__`.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If an argument is invalid.

    >>> import tarfile
    >>> with tarfile.open("shard.tar", "w") as archive:
    ...     for name, text in {"a.txt": "cat", "a.cls": "3"}.items():
    ...         _ = Path(name).write_text(text)
    ...         archive.add(name)
    >>> list(ap.read_tar("shard.tar"))
    [{'__key__': 'a', '__url__': 'shard.tar', 'txt': b'cat', 'cls': b'3'}]
    """
    plan = ReadTar(
        paths,
        storage_options=storage_options,
        max_record_size=max_record_size,
        indexed=indexed,
        index_directory=index_directory,
        file_errors=file_errors,
        cache_directory=cache_directory,
        cache_max_bytes=cache_max_bytes,
        compression=compression,
    )
    return _create_dataset(plan)


def _create_dataset(plan: FileReader) -> Dataset[Any]:
    plan.cardinality()  # This loads any index, which would otherwise block a running pipeline.
    return Dataset(plan)
