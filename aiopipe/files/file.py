"""The interface of an input file, and its local implementation."""

import contextlib
import errno
import hashlib
import io
import os
import stat
import time
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

from aiopipe.files.compression import (
    Compression,
    CompressionName,
    get_compression,
    select_compression,
    translate_decompression_errors,
)
from aiopipe.files.integrity.checksums import (
    MAX_VERIFIED_BYTES,
    ChecksumStream,
    ChecksumTracker,
    Chunk,
    FileChecksum,
    matches_chunks,
)

SAMPLE_SIZE = 4096
_BUFFER_SIZE = 1 << 17
_SECOND_NS = 10**9
_CLOCK_TICK_NS = 20_000_000


class FileChanged(OSError):
    """A file was modified while it was being read."""

    def __init__(self, message: str = "the file changed while it was being read") -> None:
        super().__init__(message)


class FileSample(NamedTuple):
    """The name, size and sampled digests of a file. A field is `None` if it is unavailable."""

    name: str
    size: int | None
    head_digest: str | None
    tail_digest: str | None
    version: str | None = None

    def matches_sample(self, other: FileSample) -> bool:
        pairs = zip(self[:4], other[:4], strict=True)  # A copy has another `version`.
        return all(a == b or a is None or b is None for a, b in pairs)

    def __str__(self) -> str:
        size = "size unknown" if self.size is None else f"{self.size} bytes"
        return f"{self.name} ({size}, sample {self.head_digest}{self.tail_digest or ''})"


class File:
    """An input file. Its methods block, and `str` returns its path or URL without secrets."""

    is_remote = False
    is_pipe = False
    """Whether it can be read only once, and a read may wait for a writer."""
    can_seek = True
    """Whether a seek is cheaper than reading up to the offset."""
    block_size = 0
    """If set, the approximate bytes in each block of records, instead of the format's default."""
    expected_read_size = 0
    """If set, about how many consecutive bytes will be read, so that one request can fetch them."""

    def __init__(self, display_path: str, name: str, size: int | None) -> None:
        self.display_path = display_path
        self.name = name
        self.size = size
        self.compression: Compression | None = get_compression(name)
        self.content_coding: Compression | None = None
        """The `Content-Encoding` of the stored bytes. It is known once the file has been opened."""
        self.version: str | None = None
        """A modification time or ETag that any edit changes, or `None` if there is none."""
        self.tracker: ChecksumTracker | None = None
        """If set, it receives the bytes that are read through `open` and `open_stored`."""
        self._sample: FileSample | None = None

    def __str__(self) -> str:
        return self.display_path

    def get_location(self) -> str:
        """Return the absolute path, or the URL with its secrets."""
        raise NotImplementedError

    def load_metadata(self) -> None:
        """Set `size` and `version`, if finding the file did not."""

    def has_metadata(self, size: int | None, version: str | None) -> bool:
        """Return whether the metadata shows that the file is unchanged. It reads no content."""
        if version is None:
            return False
        self.load_metadata()
        return (self.size, self.version) == (size, version)

    def open_raw(self) -> Any:
        """Open an unbuffered stream of the stored bytes, which `tracker` does not receive."""
        raise NotImplementedError

    def open_stored(self) -> BinaryIO:
        """Open a buffered stream of the stored bytes, without decompression."""
        raw = self.open_raw()
        if self.tracker:
            raw = ChecksumStream(raw, self.tracker)
        return io.BufferedReader(raw, _BUFFER_SIZE)

    def open_without_prefetch(self) -> BinaryIO:
        """Like `open_stored`, for a reader that does not start at the first bytes."""
        return self.open_stored()

    def read_range(self, offset: int, count: int) -> bytes:
        """Return `count` stored bytes from `offset`, or fewer at the end of the file."""
        with self.open_stored() as stream:
            stream.seek(offset)
            return stream.read(count)

    def stop_tracking(self) -> None:
        """Release the state of a finished read, since a reader keeps all its `File` objects."""
        self.tracker = None

    def check_resumable(self, checksum: FileChecksum, samples: list[Chunk]) -> None:
        """Raise `FileChanged` if the open file was edited after a restore verified `checksum`."""
        if (self.size, self.version) == (checksum.size, checksum.version):
            return
        with self.open_raw() as raw:
            if checksum.count_bytes() <= MAX_VERIFIED_BYTES:
                is_equal = checksum.matches_content(raw)
            else:
                is_equal = matches_chunks(raw, samples)
        if not is_equal:
            raise FileChanged

    def check_unchanged(self, *, at_end: bool = False) -> None:
        """Raise `FileChanged` if the open file differs from the bytes that `tracker` received."""

    @contextlib.contextmanager
    def open(self, compression_name: CompressionName = "infer") -> Iterator[BinaryIO]:
        """Open the content, decompressed according to `compression_name`."""
        with self.open_stored() as stream, translate_decompression_errors():
            compression = select_compression(compression_name, self.compression)
            if not (compression or self.content_coding):
                yield stream
                return
            if self.size == 0:  # The gzip module accepts an empty file as valid.
                raise EOFError(f"{self} has no bytes, so it is a truncated compressed file")
            with contextlib.ExitStack() as stack:
                # Servers label a stored `.gz` file with `Content-Encoding: gzip`: it is one layer.
                for layer in dict.fromkeys(filter(None, [self.content_coding, compression])):
                    # A decompressor would wait for a buffered pipe to fill its request.
                    source = getattr(stream, "raw", stream) if self.is_pipe else stream
                    stream = stack.enter_context(layer.open(source))
                yield stream

    def get_sample(self) -> FileSample:
        """Return the name, the size and digests of the first, middle and last bytes."""
        if self._sample is None:
            head_digest = None
            tail_digest = None
            if not self.is_pipe:
                head_digest = _compute_digest(self.read_sample_at(0))
                if self.size is not None and self.can_seek:
                    offsets = (
                        (self.size // 2, self.size - SAMPLE_SIZE) if self.size > SAMPLE_SIZE else ()
                    )
                    tail_digest = _compute_digest(b"".join(map(self.read_sample_at, offsets)))
            self._sample = FileSample(self.name, self.size, head_digest, tail_digest, self.version)
        return self._sample

    def read_sample_at(self, offset: int) -> bytes:
        """Return `SAMPLE_SIZE` stored bytes from `offset`, or fewer at the end of the file."""
        raise NotImplementedError

    def prefetch(self) -> None:
        """Perform the slow part of `open` in advance. It may be called on another thread."""


class LocalFile(File):
    def __init__(self, path: str, location: str | None = None) -> None:
        """`location` is the absolute form of `path`, if the working directory may have changed."""
        status = os.stat(location or path)
        if stat.S_ISDIR(status.st_mode):
            hint = f"Is a directory; for its files, pass {os.path.join(path, '*')!r}"
            raise IsADirectoryError(errno.EISDIR, hint, path)
        self.is_pipe = not stat.S_ISREG(status.st_mode)
        super().__init__(path, os.path.basename(path), None if self.is_pipe else status.st_size)
        self._path = location or (path if os.path.isabs(path) else os.path.join(os.getcwd(), path))
        self.version = _get_version(status)
        self._open_file: tuple[io.FileIO, os.stat_result] | None = None
        """The stream that `tracker` follows, and its status at the latest check."""
        self._has_grown = False

    def get_location(self) -> str:
        return os.path.normpath(self._path)

    def open_raw(self) -> Any:
        return io.FileIO(self._path)

    def open_stored(self) -> BinaryIO:
        if not self.tracker:
            return open(self._path, "rb")
        raw = self.open_raw()
        status = os.fstat(raw.fileno())
        self._open_file = (raw, status)
        self.size = status.st_size
        self.version = _get_version(status)
        return io.BufferedReader(ChecksumStream(raw, self.tracker), _BUFFER_SIZE)

    def check_unchanged(self, *, at_end: bool = False) -> None:
        """Accept appends, and replacement by rename, which leaves the open file as it is."""
        if not (self.tracker and self._open_file) or self._open_file[0].closed:
            return
        raw, previous = self._open_file
        status = os.fstat(raw.fileno())
        growth = status.st_size - previous.st_size
        is_rewritten = growth == 0 and status.st_mtime_ns != previous.st_mtime_ns
        self._open_file = (raw, status)
        self._has_grown |= growth > 0
        # A full comparison after each append would take quadratic time, so it waits for the end.
        compare_all = is_rewritten or (at_end and self._has_grown)
        if growth or compare_all:
            checksum = self.tracker.get_checksum(self.size, self.version)
            if growth < 0 or not self._matches_content(raw, checksum, compare_all):
                raise FileChanged

    def stop_tracking(self) -> None:
        super().stop_tracking()
        self._open_file = None

    def _matches_content(self, raw: io.FileIO, checksum: FileChecksum, compare_all: bool) -> bool:
        assert self.tracker
        offset = raw.tell()
        if compare_all and checksum.count_bytes() <= MAX_VERIFIED_BYTES:
            is_equal = checksum.matches_content(raw)
        else:
            chunks = [*self.tracker.boundary_chunks, checksum.partial_chunk]
            is_equal = matches_chunks(raw, filter(None, chunks))
        raw.seek(offset)
        return is_equal

    def read_sample_at(self, offset: int) -> bytes:
        with io.FileIO(self._path) as file:
            file.seek(offset)
            return file.read(SAMPLE_SIZE)


class MissingFile(File):
    """A path that does not exist. It is fingerprinted as empty, and opening it raises."""

    def __init__(self, display_path: str, location: str) -> None:
        super().__init__(display_path, os.path.basename(display_path), 0)
        self._location = location

    def get_location(self) -> str:
        return self._location

    def open_raw(self) -> Any:
        return io.BytesIO()

    def open_stored(self) -> BinaryIO:
        raise FileNotFoundError(errno.ENOENT, "No such file", self.display_path)

    def read_sample_at(self, offset: int) -> bytes:
        return b""


def _get_version(status: os.stat_result) -> str | None:
    """Return the file's times, unless an edit could still fall within the same clock tick."""
    # The change time reveals an edit that preserves the modification time, as `cp -p` does.
    times = (status.st_mtime_ns, status.st_ctime_ns)
    now = time.time_ns()
    for timestamp in times:
        resolution = _CLOCK_TICK_NS if timestamp % _SECOND_NS else 2 * _SECOND_NS
        if abs(now - timestamp) < resolution:
            return None
    return f"{times[0]:x}-{times[1]:x}"


def _compute_digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:12]
