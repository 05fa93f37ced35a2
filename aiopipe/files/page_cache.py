"""A bounded directory of pages of remote files, shared between processes. Everything blocks.

A page's name is a digest of its URL, the file's size and version, and its number, so it is never
stale. It starts with a checksum, so a partial page is a miss. Writers hold a lock, and add a page's
size to a counter before they write it: after a kill the counter is too high, never too low.
"""

import contextlib
import io
import logging
import os
import time
from pathlib import Path
from typing import Any

from xxhash import xxh3_128_digest, xxh3_128_hexdigest

from aiopipe.checkpoint.locks import wait_for_lock

PAGE_SIZE = 1 << 20
DEFAULT_MAX_BYTES = 10 << 30
_CHECKSUM_SIZE = 16
_COUNTER_SIZE = 8
_PAGE_SUFFIX = ".aiopipe-page"
_FILL_AFTER_EVICTION = 0.9  # An eviction lists the directory, so it frees space for many pages.
_logger = logging.getLogger("aiopipe")


class PageCache:
    """Pages by key, of which the least recently used are evicted."""

    def __init__(self, directory: str, max_bytes: int) -> None:
        self._directory = Path(directory)
        self._max_bytes = max_bytes
        self._has_warned = False

    def _get_path(self, key: bytes) -> Path:
        return self._directory / f"{xxh3_128_hexdigest(key)}{_PAGE_SUFFIX}"

    def read_page(self, key: bytes) -> bytes | None:
        """Return the page, or `None` if it is missing or corrupt."""
        path = self._get_path(key)
        try:
            with path.open("rb") as file:
                checksum = file.read(_CHECKSUM_SIZE)
                page = file.read()
        except OSError:
            return None
        _mark_used(path)
        return page if checksum == xxh3_128_digest(page) else None

    def write_page(self, key: bytes, page: bytes) -> None:
        """Store the page if it fits. A full or read-only disk only disables the cache."""
        content = xxh3_128_digest(page) + page
        if len(content) + _COUNTER_SIZE > self._max_bytes:
            return
        try:
            with wait_for_lock(self._directory / "aiopipe-pages.lock"):
                self._reserve_bytes(len(content))
                with open(self._get_path(key), "wb", opener=_open_private) as file:
                    file.write(content)
            _mark_used(self._get_path(key))
        except OSError as error:
            if not self._has_warned:
                _logger.warning("cannot write to cache_directory=%s: %s", self._directory, error)
            self._has_warned = True

    def _reserve_bytes(self, byte_count: int) -> None:
        counter_path = self._directory / "aiopipe-pages.size"
        counter_path.touch()
        with counter_path.open("r+b") as counter:
            used_bytes = int.from_bytes(counter.read(_COUNTER_SIZE))
            if not used_bytes or used_bytes + byte_count > self._max_bytes:
                target_bytes = int(self._max_bytes * _FILL_AFTER_EVICTION)
                used_bytes = self._evict_pages(min(target_bytes, self._max_bytes - byte_count))
            counter.seek(0)
            counter.write((used_bytes + byte_count).to_bytes(_COUNTER_SIZE))

    def _evict_pages(self, target_bytes: int) -> int:
        """Delete pages until at most `target_bytes` are used, and return how many are."""
        pages = [(path.stat(), path) for path in self._directory.glob(f"*{_PAGE_SUFFIX}")]
        used_bytes = _COUNTER_SIZE + sum(status.st_size for status, _ in pages)
        for status, path in sorted(pages, key=lambda page: page[0].st_mtime_ns):
            if used_bytes <= target_bytes:
                break
            path.unlink()
            used_bytes -= status.st_size
        return used_bytes


def _open_private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)  # The remote file may require credentials.


def _mark_used(path: Path) -> None:
    now = time.time_ns()  # The file system's own clock is too coarse to order pages.
    with contextlib.suppress(OSError):
        os.utime(path, ns=(now, now))


class CachedStream(io.RawIOBase):
    """A raw stream of a file of `size` bytes, which reads the pages that `cache` lacks.

    `identity` must differ between files and between the versions of one.
    """

    def __init__(self, cache: PageCache, identity: str, size: int, source: Any) -> None:
        self._cache = cache
        self._identity = identity
        self._size = size
        self._source = io.BufferedReader(source)
        self._offset = 0
        self._page_number = -1
        self._page = memoryview(b"")

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._offset = (0, self._offset, self._size)[whence] + offset
        return self._offset

    def readinto(self, buffer: Any) -> int:
        if self._offset >= self._size:
            return 0
        page_number, start = divmod(self._offset, PAGE_SIZE)
        if page_number != self._page_number:
            self._page = memoryview(self._load_page(page_number))
            self._page_number = page_number
        data = self._page[start : start + len(buffer)]
        buffer[: len(data)] = data
        self._offset += len(data)
        return len(data)

    def _load_page(self, page_number: int) -> bytes:
        key = f"{self._identity} {page_number}".encode()
        page = self._cache.read_page(key)
        if page is None:
            self._source.seek(page_number * PAGE_SIZE)
            page = self._source.read(PAGE_SIZE)
            self._cache.write_page(key, page)
        return page

    def close(self) -> None:
        self._source.close()
        super().close()
