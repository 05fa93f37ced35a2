"""Timer-driven checkpoint writes, for `resumable` and jobs.

A position is captured between two steps. The writer thread encodes its large buffers and stores it,
so neither blocks the event loop.
"""

import asyncio
import contextlib
import os
import time
import weakref
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path
from typing import Any, Protocol

from aiopipe.checkpoint.store import CheckpointFile
from aiopipe.core.notifier import call_soon, get_running_loop_or_none
from aiopipe.errors import CheckpointError
from aiopipe.files import urls
from aiopipe.iteration.pipeline_iterator import PipelineIterator
from aiopipe.iteration.save_schedule import SaveSchedule
from aiopipe.iteration.write_queue import Write, WriteQueue

DEFAULT_INTERVAL_SECONDS = 0.5
"""The shortest adaptive interval, for a local file."""
PART_INTERVAL_SECONDS = 30.0  # For Parquet, where each commit creates a file.
_MIN_TIMER_DELAY_SECONDS = 0.1  # Between saves in one wait, if they are continuously due.


def check_writable_path(name: str, value: Any) -> Path:
    """Validate a local path. It is made absolute, since the working directory may change."""
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"{name} must be a path, got {value!r:.100}")
    text = os.fsdecode(value)
    if not text:
        raise ValueError(f"{name} must be a path, got ''")
    if urls.is_remote(text):
        raise ValueError(
            f"{name} must be a local path, got {urls.redact_url(text)}: a remote store "
            "cannot be locked, synced and truncated; write to a local path, and upload the result"
        )
    return Path(urls.to_local_path(text)).absolute()


@contextlib.contextmanager
def add_restart_hint(file: CheckpointFile) -> Iterator[None]:
    """Add a note that names `file` to a `CheckpointError`."""
    try:
        yield
    except CheckpointError as error:
        error.add_note(f"to start again from the beginning, delete {file.path}")
        raise


class SavePolicy(Protocol):
    """Decides what a `PeriodicCheckpointer` saves. Both methods are called between two steps."""

    def prepare_save(self) -> Write | None:
        """Return the blocking function that stores a position, or `None` if none is safe."""

    def on_wait_finished(self) -> None:
        """Called after each wait of the iterator."""


class PeriodicCheckpointer:
    """Saves every `interval` seconds while `iterator` waits. Between waits, its owner must save.

    With `interval=None` it adapts to the cost of a save, and is at least `min_interval`.
    """

    def __init__(
        self,
        iterator: PipelineIterator,
        policy: SavePolicy,
        writes: WriteQueue,
        interval: float | None,
        min_interval: float = DEFAULT_INTERVAL_SECONDS,
    ) -> None:
        self.interval = min_interval if interval is None else interval
        self.clock = time.monotonic
        self.due_time = 0.0
        """When the next save is due, by `clock`, unless `is_due` postpones it."""
        self._is_adaptive = interval is None
        self._schedule = SaveSchedule()
        self._interval_start_time = 0.0
        self._iterator = iterator
        self._policy = policy
        self._writes = writes
        self._timer: asyncio.TimerHandle | None = None
        self._timer_loop: asyncio.AbstractEventLoop | None = None
        self._is_saving = False
        self._is_waiting = False
        iterator.wait_listener = weakref.ref(self)
        iterator.reopens_live_sources = True

    def is_due(self) -> bool:
        """Return whether to save. Call it between two steps."""
        return self.clock() >= self.due_time and not self._postpone_save()

    def restart_interval(self) -> None:
        self._interval_start_time = self.clock()
        self.due_time = self._interval_start_time + self.interval

    def _postpone_save(self) -> bool:
        """Move `due_time` if the interval is too short for the cost of a save."""
        if not self._is_adaptive:
            return False
        with self._iterator.runtime.pause_threads():
            stages = (stage for stage in self._iterator.root.walk() if not stage.is_substage)
            element_count = sum(len(stage.get_buffered_elements()) for stage in stages)
        due_time = self._interval_start_time + self._schedule.get_interval(element_count)
        if due_time <= max(self.due_time, self.clock()):
            return False
        self.due_time = due_time
        return True

    def start_save(self) -> None:
        """Queue a save. If the previous one is unfinished, this one remains due instead."""
        if self._is_saving:
            return
        start_time = time.thread_time()
        try:
            write = self._policy.prepare_save()
        finally:
            self.restart_interval()
        if write:
            self._is_saving = True
            self._writes.schedule(self._run_save, write, time.thread_time() - start_time)

    async def save(self) -> None:
        """Save, and wait for the write."""
        while self._is_saving:
            await self._writes.flush()
        self.start_save()
        await self._writes.flush()

    def save_blocking(self) -> None:
        """Save on the calling thread, for a plain `for`."""
        start_time = time.perf_counter()
        if write := self._policy.prepare_save():
            write()
        self._schedule.record_cost(time.perf_counter() - start_time)
        self.restart_interval()

    def _run_save(self, write: Write, capture_seconds: float) -> None:
        # The pipeline runs while this thread waits for I/O, so only CPU time is a cost.
        start_time = time.thread_time()
        try:
            write()
        finally:
            self._schedule.record_cost(capture_seconds + time.thread_time() - start_time)
            self._is_saving = False

    # The `WaitListener` protocol.

    async def run_wait(self, wait: Callable[[], Awaitable[None]]) -> None:
        if self._timer is None:
            self._start_timer()
        self._is_waiting = True
        try:
            await wait()
        finally:
            self._is_waiting = False
        self._policy.on_wait_finished()
        if self._iterator.context.blocking:
            await self._writes.join()  # An older save must not overwrite the caller's next one.

    def on_blocking_wait(self) -> None:
        self._policy.on_wait_finished()
        if self.is_due():
            self.save_blocking()

    def on_close(self) -> None:
        if self._timer and self._timer_loop:
            if self._timer_loop is get_running_loop_or_none():
                self._timer.cancel()
            else:
                call_soon(self._timer_loop, self._timer.cancel)
        self._timer = None

    def _start_timer(self) -> None:
        # One timer serves many waits, because most are much shorter than `interval`.
        min_delay = _MIN_TIMER_DELAY_SECONDS if self._is_saving or not self.interval else 0
        delay = max(self.due_time - self.clock(), min_delay)
        self._timer_loop = asyncio.get_running_loop()
        self._timer = self._timer_loop.call_later(delay, self._on_timer, self.due_time)

    def _on_timer(self, due_time: float) -> None:
        self._timer = None
        if not self._is_waiting or self._iterator.is_closed:
            return
        try:
            # If the times differ, a save has restarted the interval.
            if due_time == self.due_time and not self._postpone_save():
                self.start_save()
        except Exception as error:
            self._writes.set_error(error)
        else:
            self._start_timer()
