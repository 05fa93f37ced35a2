"""Files at fsspec URLs, with retries that resume a lost connection at its offset.

The errors of HTTP and storage clients contain URLs, so each is replaced by a redacted error.
"""

import contextlib
import errno
import io
import posixpath
import re
import threading
import urllib.parse
from collections.abc import Callable, Iterator, Mapping
from typing import Any, BinaryIO

from aiopipe.core.optional_imports import import_optional
from aiopipe.elements.redaction import redact_error_message
from aiopipe.execution.retry import get_retry_after
from aiopipe.files.connections import (
    INITIAL_REQUEST_SIZE,
    Connection,
    FileSystemConnection,
    HttpConnection,
    UnusableResponse,
)
from aiopipe.files.file import SAMPLE_SIZE, File, FileChanged
from aiopipe.files.page_cache import PAGE_SIZE, CachedStream, PageCache
from aiopipe.files.urls import is_http, redact_url

RETRY_DELAYS_SECONDS = (0.0, 0.25, 1.0, 2.0, 4.0, 8.0)
"""The delay before each retry. Any successful read resets the sequence."""
MAX_RETRY_AFTER = 600.0
"""The longest Retry-After that is honored, in seconds. A longer one raises immediately."""
_SOCKET_TIMEOUT_SECONDS = 60
_PERMANENT_ERRORS = (FileNotFoundError, PermissionError, IsADirectoryError, ImportError)


class Storage:
    """The fsspec options and cache of one stage, and the event that cancels its retries."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self.options = options
        self.cache: PageCache | None = None
        self.closed = threading.Event()

    def resolve_url(self, url: str) -> tuple[Any, str]:
        """Return the file system of `url` and the path within it."""
        fsspec = import_optional("fsspec", "remote", "reading a URL")
        if is_http(url):
            import_optional("aiohttp", "remote", "reading a URL")
            return fsspec.filesystem(
                "http", **{"get_client": _create_http_client, **self.options}
            ), url
        if url.startswith("s3://"):
            import_optional("s3fs", "s3", "reading from S3")
        return fsspec.core.url_to_fs(url, **self.options)  # type: ignore[no-any-return]

    def call_with_retries[T](self, url: str, action: Callable[[], T]) -> T:
        """Return `action()`, retrying after transient errors."""
        backoff_delays = iter(RETRY_DELAYS_SECONDS)
        while True:
            try:
                return action()
            except Exception as error:
                backoff = next(backoff_delays, None) if _is_transient(error) else None
                retry_after = get_retry_after(error) or 0.0
                is_retried = backoff is not None and retry_after <= MAX_RETRY_AFTER
                if is_retried and not self.closed.wait(max(backoff or 0.0, retry_after)):
                    continue
                redacted_error = self._create_redacted_error(url, error)
                if retry_after > MAX_RETRY_AFTER:
                    redacted_error.add_note(
                        f"Retry-After is {retry_after:g} s, above {MAX_RETRY_AFTER:g} s"
                    )
            raise redacted_error  # Outside the handler, so that it has no `__context__`.

    def _create_redacted_error(self, url: str, error: Exception) -> Exception:
        if isinstance(error, FileNotFoundError):
            return FileNotFoundError(errno.ENOENT, "No such file", redact_url(url))
        cause = redact_error_message(error)
        for secret in _iter_strings(self.options):
            cause = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "...", cause)
        error_type: type[Exception] = ConnectionError if _is_transient(error) else OSError
        if getattr(error, "status", None) in (401, 403):
            error_type = PermissionError
        error_type = next(
            (
                permanent_type
                for permanent_type in _PERMANENT_ERRORS
                if isinstance(error, permanent_type)
            ),
            error_type,
        )
        return error_type(f"cannot read {redact_url(url)}: {type(error).__name__}: {cause}")


def _is_transient(error: Exception) -> bool:
    if isinstance(status := getattr(error, "status", None), int) and status >= 400:
        return status >= 500 or status in (408, 429)
    if type(error).__name__ == "NoCredentialsError" or getattr(error, "errno", 0) == errno.EINVAL:
        return False
    # Clients share no base class for network errors, so the permanent errors are listed instead.
    permanent = (
        *_PERMANENT_ERRORS,
        FileChanged,
        UnusableResponse,
        ValueError,
        TypeError,
        LookupError,
    )
    return not isinstance(error, permanent)


def _iter_strings(value: Any) -> Iterator[str]:
    if isinstance(value, str) and value:
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _iter_strings(item)


async def _create_http_client(**options: Any) -> Any:
    import aiohttp

    # An open file holds its connection for as long as its consumer takes, so aiohttp's limits on
    # the number and duration of connections would stall or abort a healthy stream.
    if "connector" not in options:
        options["connector"] = aiohttp.TCPConnector(limit=0)
    options.setdefault(
        "timeout",
        aiohttp.ClientTimeout(
            sock_connect=_SOCKET_TIMEOUT_SECONDS, sock_read=_SOCKET_TIMEOUT_SECONDS
        ),
    )
    return aiohttp.ClientSession(**options)


class RemoteFile(File):
    is_remote = True

    def __init__(
        self, url: str, storage: Storage, size: int | None = None, version: str | None = None
    ) -> None:
        display_path = redact_url(url)
        name = posixpath.basename(next(part for part in display_path.split("::") if "://" in part))
        super().__init__(display_path, urllib.parse.unquote(name) if is_http(url) else name, size)
        self.url = url
        self.storage = storage
        self.version = version
        self._head: bytes | None = None
        self._is_connected = False
        """Whether the first response has set the metadata, which later ones must repeat."""
        self._validator: str | None = None

    def get_location(self) -> str:
        return self.url

    def connect(self, offset: int, end: int | None) -> Connection:
        file_system, path = self.storage.resolve_url(self.url)
        file_system.invalidate_cache(path)
        connection: Connection
        if is_http(self.url):
            connection = HttpConnection(file_system, path, offset, end)
        else:
            connection = FileSystemConnection(
                file_system, path, offset, end, self.expected_read_size
            )
        if not self._is_connected:
            self._is_connected = True
            self._validator = connection.validator
            self.size = connection.size
            self.version = connection.version
            self.can_seek = connection.can_seek
            self.content_coding = connection.content_coding
        elif not self._is_same_representation(connection):
            connection.close()
            raise FileChanged
        return connection

    def _is_same_representation(self, connection: Connection) -> bool:
        if None not in (self.size, connection.size) and self.size != connection.size:
            return False
        return connection.is_past_end or (
            connection.validator == self._validator
            and connection.content_coding == self.content_coding
        )

    def load_metadata(self) -> None:
        if not self._is_connected and (self.version is None or self.size is None):
            self._request_metadata()

    def _request_metadata(self) -> None:
        self.storage.call_with_retries(self.url, lambda: self.connect(0, 1).close())

    def _create_stream(self, head: bytes, end: int | None) -> io.RawIOBase:
        """Return a stream of at least the bytes before `end`, from the cache if there is one."""
        cache = self.storage.cache
        if cache and not self._is_connected:
            self._request_metadata()
        if not (cache and self.size and self.version):  # Without them a page could be stale.
            return _RemoteStream(self, head, end)
        identity = ascii([self.url, self.size, self.version])
        page_end = end and end + -end % PAGE_SIZE
        return CachedStream(cache, identity, self.size, _RemoteStream(self, b"", page_end))

    def open_without_prefetch(self) -> BinaryIO:
        self.load_metadata()
        return io.BufferedReader(self._create_stream(b"", None))

    def read_range(self, offset: int, count: int) -> bytes:
        with io.BufferedReader(self._create_stream(b"", offset + count)) as stream:
            stream.raw.seek(offset)
            return stream.read(count)

    def _fetch_head(self) -> bytes:
        if self._head is None:
            self._head = self.read_range(0, INITIAL_REQUEST_SIZE)
        return self._head

    def read_sample_at(self, offset: int) -> bytes:
        head = self._fetch_head()
        if len(head) < INITIAL_REQUEST_SIZE or offset + SAMPLE_SIZE <= INITIAL_REQUEST_SIZE:
            return head[offset : offset + SAMPLE_SIZE]
        return self.read_range(offset, SAMPLE_SIZE)

    def prefetch(self) -> None:
        with contextlib.suppress(FileNotFoundError):  # `open` reports it, for this file alone.
            self._fetch_head()

    def open_raw(self) -> Any:
        head = self._fetch_head()
        self._head = None
        if len(head) < INITIAL_REQUEST_SIZE:
            return io.BytesIO(head)
        # Two responses may be joined only if a validator shows that they are of one version.
        can_join = self.can_seek and self._validator is not None
        return self._create_stream(head if can_join else b"", None)


class _RemoteStream(io.RawIOBase):
    """A raw stream of a remote file's bytes before `end`, which reconnects as needed."""

    def __init__(self, file: RemoteFile, head: bytes, end: int | None) -> None:
        self._file = file
        self._end = end
        self._offset = 0
        self._buffer = memoryview(head)
        self._buffer_offset = 0
        self._connection: Connection | None = None
        self._was_interrupted = False

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origin = (0, self._offset, self._file.size)[whence]
        if origin is None:
            raise OSError(f"the server does not report the size of {self._file}")
        self._offset = origin + offset
        return self._offset

    def readinto(self, buffer: Any) -> int:
        while not 0 <= (start := self._offset - self._buffer_offset) < len(self._buffer):
            if self._is_at_end() or not self._file.storage.call_with_retries(
                self._file.url, self._receive_bytes
            ):
                return 0
        data = self._buffer[start : start + len(buffer)]
        buffer[: len(data)] = data
        self._offset += len(data)
        return len(data)

    def _is_at_end(self) -> bool:
        return any(end and self._offset >= end for end in (self._end, self._file.size))

    def _receive_bytes(self) -> bool:
        """Buffer the next bytes, which may precede the offset. Return `False` at EOF."""
        if connection := self._connection:
            gap = self._offset - connection.offset
            if gap < 0 or (gap > INITIAL_REQUEST_SIZE and connection.can_seek):
                self._close_connection()
        try:
            connection = self._connection or self._open_connection()
            self._connection = connection
            data_offset = connection.offset
            data = connection.read()
            if data_offset > self._offset or (
                not data and data_offset < (connection.end or self._file.size or 0)
            ):
                raise ConnectionError(f"the response was interrupted at byte {data_offset}")
        except Exception:
            self._was_interrupted |= self._connection is not None
            self._close_connection()
            raise
        if connection.can_seek and connection.offset == connection.end:
            self._was_interrupted = False  # The range is complete, but the file may be longer.
            self._close_connection()
        self._buffer = memoryview(data)
        self._buffer_offset = data_offset
        return bool(data)

    def _open_connection(self) -> Connection:
        # aiohttp discards the buffered part of an interrupted response, which may be all of it. If
        # every long response is interrupted, only a short range guarantees progress.
        short_end = self._offset + INITIAL_REQUEST_SIZE
        end = min(short_end, self._end or short_end) if self._was_interrupted else self._end
        return self._file.connect(self._offset, end)

    def _close_connection(self) -> None:
        connection = self._connection
        self._connection = None
        if connection:
            with contextlib.suppress(OSError):
                connection.close()

    def close(self) -> None:
        self._close_connection()
        super().close()
