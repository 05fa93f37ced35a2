"""The disk cache stage.

The stream never depends on the temporary file: a restore resumes from the input's own state, and
continues the fill only if that file still exists. Each file operation is one job on a thread. The
state changes only after its result arrives, so a cancelled wait repeats the same job.
"""

import contextlib
import os
import weakref
from collections import deque
from collections.abc import Callable, Collection, Generator, Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import Any, cast

import msgpack

from aiopipe.checkpoint.codecs.core import Encoder, decode
from aiopipe.core.blocking_reader import Feed
from aiopipe.core.driver import END, PENDING
from aiopipe.core.runtime import Runtime
from aiopipe.core.stage import Stage, saved
from aiopipe.core.validators import argument, optional, string
from aiopipe.errors import CheckpointError
from aiopipe.operators.cache.base import CachePlan, CacheStageBase
from aiopipe.operators.cache.file_format import (
    CACHE_FILE_NAME,
    CacheReader,
    CacheWriter,
    WritePosition,
)
from aiopipe.operators.cache.header import (
    FileRecorder,
    FileVerifier,
    create_header,
    find_header_difference,
)
from aiopipe.operators.cache.signature import Fingerprints, compute_fingerprints

BLOCK_BYTES = 1 << 20


def _check_directory(name: str, value: Any) -> str:
    path = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(path, str):
        raise TypeError(f"{name} must be the path of a directory, got {value!r:.100}")
    if not path or "://" in path:
        raise ValueError(f"{name} must be the path of a local directory, got {value!r:.100}")
    return path


class FingerprintMemo(weakref.WeakKeyDictionary[Runtime, Fingerprints]):
    """The state handle of a disk cache. An iterator fingerprints once for all of its passes."""

    def __reduce__(self) -> tuple[Any, ...]:
        return FingerprintMemo, ()


class DiskCachePlan(CachePlan):
    """A disk cache. The concrete plan is in the `files` layer, and supplies the `FileVerifier`."""

    path: str = argument(_check_directory, tuning=True)
    version: str | None = argument(optional(string), default=None, tuning=True)

    @cached_property
    def fingerprints(self) -> FingerprintMemo:
        return FingerprintMemo()

    def create_file_verifier(self) -> FileVerifier:
        raise NotImplementedError

    def get_cache_identity(self) -> dict[str, Any]:
        return {} if self.version is None else {"version": self.version}

    def stage(self) -> type[Stage]:
        return DiskCacheStage


class DiskCacheStage(CacheStageBase):
    """Reads the cache if `offset` is set, fills it if `token` is, and else forwards its input."""

    plan: DiskCachePlan
    end_position: WritePosition = saved((0, b""), key="mark")
    """The end of the cache being read, or of the temporary file being written."""
    offset: int = saved(0, key="offset")
    """The offset of the current block."""
    block_offset: int = saved(0, key="taken")
    """The number of elements of the current block that have been yielded."""
    token: str = saved("", key="token")
    """The unique part of the temporary file's name."""
    write_buffer: list[bytes] = saved([], key="unwritten")
    pending_elements: list[Any] = saved([], key="held")
    """An element that was read from the input and has not been yielded."""
    inner_files: list[bytes] = saved([], key="inner_files")
    """The packed fingerprints of the files that inner datasets have opened during the fill."""

    def start(self) -> None:
        if self.restoring:
            self._check_saved_fields()
        self.verifier = self.plan.create_file_verifier()
        self.recorder = self.verifier.create_recorder(self, self.inner_files)
        if self.token:
            self.context.runtime.file_listeners.append(self.recorder)
        self.directory = Path(self.plan.path).absolute()
        self.write_buffer_bytes = sum(map(len, self.write_buffer))
        self.block: deque[Any] = deque()
        self.needs_decoding = True
        self.next_offset: int | None = None
        """The end offset of the current block, once it is loaded."""
        self.reader: CacheReader | None = None
        self.writer: CacheWriter | None = None
        self.files = contextlib.ExitStack()
        self.job: Callable[[], Any]
        self.feed = Feed(self, self._run_jobs())

    def _check_saved_fields(self) -> None:
        check = self.check_restored_state
        position = self.end_position
        check(tuple(map(type, position)) == (int, bytes), "mark", "an offset and a CRC", position)
        for field, items in (("unwritten", self.write_buffer), ("inner_files", self.inner_files)):
            check(all(type(item) is bytes for item in items), field, "a list of bytes", items)
        if self.token:
            check(self.token.isalnum(), "token", "alphanumeric", self.token)
            check(position[0] > 4, "mark", "after the file's header", position)

    def verify(self) -> None:
        if self.offset:
            with contextlib.ExitStack() as files:
                self._reopen_cache(files)

    def poll(self) -> Iterator[Any]:
        self.raise_if_failed()
        if not self.has_started:
            opened_file = yield from self._run_on_thread(self._open_or_begin)
            self.has_started = True
            self.end_position = opened_file.end_position
            if isinstance(opened_file, CacheWriter):
                self.writer = opened_file
                self.token = opened_file.token
                self.context.runtime.file_listeners.append(self.recorder)
            else:
                self.reader = opened_file
                self.offset = opened_file.start
                self.verifier.record_input_files(opened_file.header, self)
                self.mark_complete()
        if self.offset:
            yield from self._read_cache()
        if self.token and self.writer is None:
            self.writer = yield from self._run_on_thread(self._resume_writer)
            if self.writer is None:
                self._stop_filling()
        if self.token and not self.is_complete:
            yield from self._fill_cache()
        if self.token:
            yield from self._run_on_thread(self._commit_cache)
            self._stop_filling()
        while self.pending_elements:
            yield self.pending_elements.pop()
        if not self.is_complete:
            yield from self.input.poll()

    def get_buffered_elements(self) -> Collection[Any]:
        return self.block or self.write_buffer

    def release(self) -> None:
        self._remove_recorder()
        self.feed.close()

    # On the event loop.

    def _read_cache(self) -> Iterator[Any]:
        if self.reader is None:
            self.reader = yield from self._run_on_thread(lambda: self._reopen_cache(self.files))
        while self.offset < self.reader.end:
            if self.next_offset is None:
                load = partial(self.reader.read_block, self.offset)
                block, self.needs_decoding, self.next_offset = yield from self._run_on_thread(load)
                self.block.extend(block[self.block_offset :])
            needs_decoding = self.needs_decoding
            pop_element = self.block.popleft
            while self.block:
                slice_size = yield from self.next_slice()
                for _ in range(min(slice_size, len(self.block))):
                    element = pop_element()
                    if needs_decoding:
                        try:
                            element = decode(element)
                        except Exception as error:
                            raise self._fail_stream(f"cannot read element {self.position}", error)
                    self.block_offset += 1
                    self.position += 1
                    yield element
            self.offset = self.next_offset
            self.next_offset = None
            self.block_offset = 0
        self.offset = 0

    def _fill_cache(self) -> Iterator[Any]:
        encode = Encoder().encode
        pack = msgpack.Packer().pack
        # `zip` and `take` stop at the last element, without polling for the end.
        element_count = self.plan.cardinality()
        elements = self.input.poll()
        while True:
            if self.write_buffer_bytes >= BLOCK_BYTES:
                writer = yield from self._run_on_thread(self._write_block)
                self.end_position = writer.end_position
                self.write_buffer = []
                self.write_buffer_bytes = 0
            try:
                element = (
                    self.pending_elements.pop() if self.pending_elements else next(elements, END)
                )
            except Exception:
                self._stop_filling()
                raise
            if element is END:
                break
            if element is not PENDING:
                try:
                    packed = pack(encode(element))
                except Exception as error:
                    self.pending_elements.append(element)
                    raise self._fail_stream(f"cannot store element {self.position}", error)
                self.write_buffer.append(packed)
                self.write_buffer_bytes += len(packed)
                self.position += 1
                if self.position == element_count:
                    self.pending_elements.append(element)
                    break
            yield element
        self.mark_complete()

    def _stop_filling(self) -> None:
        self.token = ""
        self.write_buffer = []
        self.inner_files = []
        self._remove_recorder()

    def _remove_recorder(self) -> None:
        with contextlib.suppress(ValueError):
            self.context.runtime.file_listeners.remove(self.recorder)

    def _fail_stream(self, problem: str, cause: Exception) -> BaseException:
        error = CheckpointError(f"{self.plan.get_label()} {problem}: {cause}")
        error.__cause__ = cause
        return self.set_fatal_error(error)

    def _run_on_thread[T](self, job: Callable[[], T]) -> Generator[Any, None, T]:
        self.job = job
        try:
            outcome = yield from self.feed.next()
        except Exception as error:
            raise self.set_fatal_error(self.blame(error, str(self.directory)))
        return cast(tuple[T], outcome)[0]

    # On a thread.

    def _run_jobs(self) -> Generator[tuple[Any]]:
        with self.files:
            while True:
                yield (self.job(),)

    def _open_or_begin(self) -> CacheReader | CacheWriter:
        if reader := self._open_cache(self.files):
            return reader
        fingerprints = self._update_fingerprints()
        header = create_header(self.plan.input, self.plan.version, fingerprints, self.verifier)
        writer = self._create_writer(os.urandom(16).hex())
        writer.begin(header)
        return writer

    def _update_fingerprints(self) -> Fingerprints:
        fingerprints = compute_fingerprints(self.plan.input, self.plan.version)
        self.plan.fingerprints[self.context.runtime] = fingerprints
        return fingerprints

    def _find_difference(self, header: dict[str, Any]) -> str | None:
        fingerprints = (
            self.plan.fingerprints.get(self.context.runtime) or self._update_fingerprints()
        )
        try:
            return find_header_difference(
                header, self.plan.input, self.plan.version, fingerprints, self.verifier
            )
        except (AttributeError, LookupError, TypeError) as error:
            raise CheckpointError(
                f"the header of the cache in {self.directory} is corrupt; "
                "delete the cache to fill it again"
            ) from error

    def _open_cache(self, files: contextlib.ExitStack) -> CacheReader | None:
        try:
            reader = CacheReader(files.enter_context((self.directory / CACHE_FILE_NAME).open("rb")))
        except FileNotFoundError:
            return None
        if difference := self._find_difference(reader.header):
            raise CheckpointError(
                f"the cache in {self.directory} {difference}; delete it, or give cache another path"
            )
        for listener in list(self.context.runtime.file_listeners):
            if isinstance(listener, FileRecorder):
                listener.add_cache_inputs(self, reader.header)
        return reader

    def _reopen_cache(self, files: contextlib.ExitStack) -> CacheReader:
        reader = self._open_cache(files)
        if reader is None or reader.end_position != self.end_position:
            raise CheckpointError(
                f"the checkpoint does not match {self.prefix}: it was reading a cache, and the one "
                f"in {self.directory} {'has other elements' if reader else 'is gone'}"
            )
        if not reader.start <= self.offset <= reader.end:
            expected = f"from {reader.start} to {reader.end}"
            self.check_restored_state(False, "offset", expected, self.offset)
        return reader

    def _create_writer(self, token: str) -> CacheWriter:
        return self.files.enter_context(contextlib.closing(CacheWriter(self.directory, token)))

    def _resume_writer(self) -> CacheWriter | None:
        """Reopen the checkpoint's temporary file, unless it is missing, locked or outdated."""
        writer = self._create_writer(self.token)
        if writer.resume(self.end_position) and not self._find_difference(writer.header):
            return writer
        writer.close()
        return None

    def _write_block(self) -> CacheWriter:
        assert self.writer is not None
        self.writer.append(self.write_buffer)
        return self.writer

    def _commit_cache(self) -> None:
        writer = self._write_block()
        after = compute_fingerprints(self.plan.input, self.plan.version)
        fingerprints = [*writer.header["fingerprints"], after]
        writer.commit({"fingerprints": fingerprints, "inner_files": self.inner_files})
