"""The SQLite file of a `CallCache`: packed results by the digest of their request.

A row's id is the first 8 bytes of the digest, so that a lookup searches one B-tree. Its record is
the whole digest, the CRC-32 of the packed result, and the packed result.

The write-ahead log lets processes share the file, and a commit survives a kill without an fsync.
"""

import contextlib
import errno
import os
import sqlite3
import threading
import time
import zlib
from collections.abc import Iterator
from pathlib import Path

from aiopipe.errors import CheckpointError

APPLICATION_ID = int.from_bytes(b"aioc")
VERSION = 1
DIGEST_SIZE = 16

_HEADER_SIZE = DIGEST_SIZE + 4
_BUSY_TIMEOUT_SECONDS = 60.0
_BUSY_RETRY_SECONDS = 0.005
_MAX_CHECKED_BYTES = 256 << 20  # Checking a larger file's structure would take several seconds.
_MMAP_BYTES = 1 << 30
_SCHEMA = (
    "CREATE TABLE results (id INTEGER PRIMARY KEY, record BLOB NOT NULL)",
    "CREATE TABLE functions (name TEXT PRIMARY KEY, fingerprint TEXT NOT NULL)",
    f"PRAGMA application_id = {APPLICATION_ID}",
    f"PRAGMA user_version = {VERSION}",
)

_checked_files: dict[Path, tuple[int, int, int]] = {}
"""The inode, size and modification time of each file when its structure was last checked."""


class ResultStore:
    """A connection to the file at `path`, which is created if necessary. It is thread-safe.

    Raises:
        CheckpointError: The file is corrupt, has a newer format, or is not a call cache.
        OSError: The file or its directory is not writable.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = threading.RLock()  # A finalizer may close the store during a statement.
        _check_access(path)
        with self._translate_errors():
            self._connection = sqlite3.connect(
                path, timeout=_BUSY_TIMEOUT_SECONDS, autocommit=True, check_same_thread=False
            )
            try:
                self._execute = self._connection.cursor().execute
                self._initialize_database()
            except BaseException:
                self._connection.close()
                raise

    def read_result(self, digest: bytes) -> bytes | None:
        """Return the packed result that is stored for `digest`, if there is one."""
        row_id = int.from_bytes(digest[:8], signed=True)
        try:
            with self._lock:
                row = self._execute("SELECT record FROM results WHERE id = ?", (row_id,)).fetchone()
        except sqlite3.Error as error:
            raise self._create_error(error) from error
        if row is None:
            return None
        record = row[0]
        if type(record) is bytes:
            packed_result = record[_HEADER_SIZE:]
            stored_digest = record[:DIGEST_SIZE]
            if record[DIGEST_SIZE:_HEADER_SIZE] == _compute_checksum(stored_digest, packed_result):
                return packed_result if stored_digest == digest else None
        raise self._create_corruption_error("a result does not match its checksum")

    def write_result(self, digest: bytes, packed_result: bytes) -> None:
        record = digest + _compute_checksum(digest, packed_result) + packed_result
        row_id = int.from_bytes(digest[:8], signed=True)
        with self._translate_errors(), self._lock:
            self._execute("REPLACE INTO results VALUES (?, ?)", (row_id, record))

    def replace_fingerprint(self, name: str, fingerprint: str) -> str | None:
        """Store the latest fingerprint of the functions called `name`, and return the previous."""
        with self._translate_errors(), self._lock:
            query = "SELECT fingerprint FROM functions WHERE name = ?"
            row = self._execute(query, (name,)).fetchone()
            if row != (fingerprint,):
                self._execute("REPLACE INTO functions VALUES (?, ?)", (name, fingerprint))
        return row[0] if row else None

    def close(self) -> None:
        with self._lock:
            self._connection.close()

    def _initialize_database(self) -> None:
        """Validate the file before anything is written to it."""
        is_new = self._check_format()
        if not is_new:
            self._check_structure()
        self._enable_write_ahead_log()
        self._execute("PRAGMA synchronous = NORMAL")
        self._execute(f"PRAGMA mmap_size = {_MMAP_BYTES}").fetchall()
        if is_new:
            self._execute("BEGIN IMMEDIATE")
            if self._check_format():  # Another process may have created the tables.
                for statement in _SCHEMA:
                    self._execute(statement)
            self._execute("COMMIT")

    def _check_format(self) -> bool:
        """Return whether the database is empty."""
        application_id, version, table_count = self._execute(
            "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_schema) "
            "FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if application_id == version == table_count == 0:
            return True
        if application_id != APPLICATION_ID:
            raise CheckpointError(
                f"CallCache: {self.path} is a database of another program; choose another path"
            )
        if version > VERSION:
            raise CheckpointError(
                f"CallCache: {self.path} has format version {version}, which is newer than the "
                f"{VERSION} that this aiopipe reads; upgrade aiopipe"
            )
        return False

    def _check_structure(self) -> None:
        status = self.path.stat()
        signature = (status.st_ino, status.st_size, status.st_mtime_ns)
        if status.st_size <= _MAX_CHECKED_BYTES and _checked_files.get(self.path) != signature:
            (report,) = self._execute("PRAGMA quick_check(1)").fetchone()
            if report != "ok":
                raise self._create_corruption_error(" ".join(report.split()))
            _checked_files[self.path] = signature

    def _enable_write_ahead_log(self) -> None:
        # SQLite does not apply its busy timeout when two connections change the journal mode.
        deadline = time.monotonic() + _BUSY_TIMEOUT_SECONDS
        while True:
            try:
                self._execute("PRAGMA journal_mode = WAL").fetchall()
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise
                time.sleep(_BUSY_RETRY_SECONDS)
            else:
                return

    @contextlib.contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            raise self._create_error(error) from error

    def _create_error(self, error: sqlite3.Error) -> Exception:
        if type(error) is sqlite3.DatabaseError:  # SQLITE_CORRUPT or SQLITE_NOTADB.
            return self._create_corruption_error(str(error))
        return OSError(f"CallCache: cannot use {self.path}: {error}")

    def _create_corruption_error(self, reason: str) -> CheckpointError:
        return CheckpointError(
            f"CallCache: {self.path} is corrupt or is not a call cache ({reason}); "
            "restore it, delete it, or choose another path"
        )


def _compute_checksum(digest: bytes, packed_result: bytes) -> bytes:
    return zlib.crc32(packed_result, zlib.crc32(digest)).to_bytes(4)


def _check_access(path: Path) -> None:
    """SQLite would open a read-only file, and fail only after the first call."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.is_dir():
        raise IsADirectoryError(errno.EISDIR, "CallCache: path must be a file", str(path))
    # Opening and closing the file would release the POSIX locks of this process's connections.
    for target in (path.parent, path):
        if target.exists() and not os.access(target, os.R_OK | os.W_OK):
            message = "CallCache: the file and its directory must be readable and writable"
            raise PermissionError(errno.EACCES, message, str(target))
    if path.exists() and path.stat().st_size == 1:  # SQLite treats it as empty, and overwrites it.
        raise CheckpointError(f"CallCache: {path} is not a call cache; choose another path")
