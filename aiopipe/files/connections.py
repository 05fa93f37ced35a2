"""One connection to a remote file: an HTTP response (RFC 9110), or an open fsspec file."""

import contextlib
import errno
import io
import re
from collections.abc import Mapping
from typing import Any

from aiopipe.files.compression import GZIP, Compression, select_compression
from aiopipe.files.file import FileChanged

INITIAL_REQUEST_SIZE = 1 << 18
"""The length of the first range request, so that a small file takes one request."""
_MAX_REQUEST_SIZE = 8 << 20
_VERSION_KEYS = ("ETag", "etag", "generation", "mtime", "LastModified", "last_modified")
_CONTENT_RANGE = re.compile(r"bytes (\d+)-(\d+)/(\d+|\*)", re.IGNORECASE)
_UNSATISFIED_RANGE = re.compile(r"bytes \*/(\d+)", re.IGNORECASE)
_CONTENT_STATUSES = (200, 203, 206)
_CONTENT_CODINGS = {
    "": None,
    "identity": None,
    "gzip": GZIP,
    "x-gzip": GZIP,
    "zstd": select_compression("zstd", None),
}


class UnusableResponse(OSError):
    """A response that is neither an error nor the content of a file. It is not retried."""


def get_version(info: Mapping[str, Any]) -> str | None:
    """Return the ETag or modification time in an fsspec `info` dict."""
    return next((str(info[key]) for key in _VERSION_KEYS if info.get(key)), None)


class Connection:
    """A sequential reader of a remote file, which is positioned at `offset`."""

    offset = 0
    end: int | None = None
    """The offset at which this connection's bytes end, if known. The file may be longer."""
    size: int | None = None
    can_seek = True
    is_past_end = False
    """The file ends before the requested offset, and the response has no other metadata."""
    validator: str | None = None
    """Connections with different validators are to different versions of the file."""
    version: str | None = None
    """`validator`, if it is strong: an equal one also proves that the bytes are equal."""
    content_coding: Compression | None = None

    def read(self) -> bytes:
        """Return the next bytes, or `b""` at the end."""
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError


class FileSystemConnection(Connection):
    """A file of any fsspec file system."""

    def __init__(
        self, file_system: Any, path: str, offset: int, end: int | None, first_request_size: int = 0
    ) -> None:
        self._file_system = (
            file_system  # An archive's file system closes its files when it is collected.
        )
        self._path = path
        self._request_size = INITIAL_REQUEST_SIZE
        self._first_request_size = min(first_request_size, _MAX_REQUEST_SIZE)
        self._file = file_system.open(path, "rb", cache_type="none")
        if isinstance(self._file, io.BytesIO):  # memory:// gives every reader the same object.
            self._file = io.BytesIO(self._file.getvalue())
        info = getattr(self._file, "details", None) or file_system.info(path)
        # An object store opens a prefix as an empty file.
        if info.get("type") == "directory" or (not info["size"] and path.endswith("/")):
            self._file.close()
            raise IsADirectoryError(errno.EISDIR, "Is a directory; for its files, append '/*'")
        self.size = info["size"]
        self.version = get_version(info)
        self.validator = self.version
        self.offset = offset
        self.end = end if end is None or self.size is None else min(end, self.size)

    def read(self) -> bytes:
        self._request_size = min(2 * self._request_size, _MAX_REQUEST_SIZE)
        size = self._first_request_size or self._request_size
        self._first_request_size = 0
        self._file.seek(self.offset)
        data: bytes = self._file.read(self.end - self.offset if self.end else size)
        if self.offset:
            self._check_version()
        self.offset += len(data)
        return data

    def _check_version(self) -> None:
        """Each read is a separate request, which s3fs makes conditional and others may not."""
        if self.validator and "IfMatch" not in getattr(self._file, "read_kw", ()):
            self._file_system.invalidate_cache(self._path)
            if get_version(self._file_system.info(self._path)) != self.validator:
                raise FileChanged

    def close(self) -> None:
        self._file.close()


class HttpConnection(Connection):
    """One streamed response. If the server ignores ranges, `offset` starts at zero."""

    _file: Any = None

    def __init__(self, file_system: Any, url: str, offset: int, end: int | None) -> None:
        self._file_system = file_system
        self._url = url
        try:
            self._open_range({"Range": f"bytes={offset}-{end - 1 if end else ''}"})
        except Exception as error:
            if getattr(error, "status", None) != 416:
                raise
            if offset:
                self._set_past_end(offset, getattr(error, "headers", None) or {})
                return
            self._open_range({})  # An empty file has no range.
        try:
            self._parse_response(self._file.r)
        except UnusableResponse:
            self.close()
            raise

    def _open_range(self, range_header: dict[str, str]) -> None:
        self._send_request({**range_header, "Accept-Encoding": "identity"})
        headers = self._file.r.headers
        # Unless gzip is accepted, Cloud Storage decompresses such an object and ignores ranges.
        is_stored_as_gzip = headers.get("x-goog-stored-content-encoding") == "gzip"
        if is_stored_as_gzip and "Content-Encoding" not in headers:
            self.close()
            self._send_request({**range_header, "Accept-Encoding": "gzip"})

    def _send_request(self, headers: dict[str, str]) -> None:
        # With `size`, fsspec omits its size request, which would report any error as a 404. Ranges
        # count encoded bytes, so aiohttp must not decode them.
        self._file = self._file_system.open(
            self._url,
            "rb",
            headers={**self._file_system.kwargs.get("headers", {}), **headers},
            block_size=0,
            size=1,
            auto_decompress=False,
        )

    def _set_past_end(self, offset: int, headers: Mapping[str, str]) -> None:
        """Handle status 416, which marks the end of a file of unknown length."""
        self.is_past_end = True
        self.offset = offset
        range_match = _UNSATISFIED_RANGE.fullmatch(headers.get("Content-Range", ""))
        self.size = int(range_match[1]) if range_match else offset
        self.end = self.size

    def _parse_response(self, response: Any) -> None:
        headers = response.headers
        if response.status not in _CONTENT_STATUSES:
            raise UnusableResponse(f"expected HTTP status 200 or 206, got {response.status}")
        coding = headers.get("Content-Encoding", "").strip().lower()
        if coding not in _CONTENT_CODINGS:
            raise UnusableResponse(
                f"expected Content-Encoding identity, gzip or zstd, got {coding!r:.100}"
            )
        self.content_coding = _CONTENT_CODINGS[coding]
        self.validator = headers.get("ETag") or headers.get("Last-Modified")
        self.version = self.validator if _has_strong_validator(headers) else None
        content_range = headers.get("Content-Range", "")
        range_match = _CONTENT_RANGE.fullmatch(content_range)
        self.can_seek = range_match is not None
        if range_match:
            self.offset = int(range_match[1])
            self.end = int(range_match[2]) + 1
            self.size = None if range_match[3] == "*" else int(range_match[3])
        elif response.status == 206:
            raise UnusableResponse(
                f"expected a Content-Range of bytes with status 206, got {content_range!r:.100}"
            )
        else:
            self.size = response.content_length

    def read(self) -> bytes:
        data: bytes = self._file.read(4 * INITIAL_REQUEST_SIZE) if self._file else b""
        self.offset += len(data)
        return data

    def close(self) -> None:
        if self._file:
            self._file.close()


def _has_strong_validator(headers: Mapping[str, str]) -> bool:
    if "ETag" in headers:
        return not headers["ETag"].startswith("W/")
    from email.utils import parsedate_to_datetime  # Slow to import, and seldom needed.

    # A file can be edited twice within the second of its Last-Modified (RFC 9110, 8.8.2.2).
    with contextlib.suppress(KeyError, ValueError, TypeError):
        modified = parsedate_to_datetime(headers["Last-Modified"])
        return parsedate_to_datetime(headers["Date"]) > modified
    return False
