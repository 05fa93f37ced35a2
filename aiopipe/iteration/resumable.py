"""An iterator that periodically stores its checkpoint in a file.

It saves only while the next element is being requested, because only then is the previous one known
to be processed. A crash or a `break` therefore repeats elements, and never skips one.
"""

import asyncio
import contextlib
import functools
import os
import time
import weakref
from collections.abc import Coroutine, Mapping
from typing import TYPE_CHECKING, Any, Self

from aiopipe.checkpoint import blob
from aiopipe.checkpoint.state import StateReader
from aiopipe.checkpoint.store import CheckpointFile
from aiopipe.core.plan import Plan, has_live_source
from aiopipe.core.validators import boolean, natural, optional, seconds
from aiopipe.elements.failure import is_stop_error
from aiopipe.errors import CheckpointError
from aiopipe.execution.graceful_stop import handle_stop_requests
from aiopipe.iteration.checkpointer import ROOT_PREFIX
from aiopipe.iteration.commit_callback import CommitCallback, OnCommit
from aiopipe.iteration.iterator import DatasetIterator
from aiopipe.iteration.periodic_checkpoint import (
    PeriodicCheckpointer,
    add_restart_hint,
    check_writable_path,
)
from aiopipe.iteration.pipeline_iterator import PipelineIterator
from aiopipe.iteration.position import Position, capture_position
from aiopipe.iteration.write_queue import Write, WriteQueue

if TYPE_CHECKING:
    from aiopipe.inspection.stats import Stats

_FINISHED_KEY = f"{ROOT_PREFIX}:finished"
_TRIAL_SAVE_BUDGET_SECONDS = 0.02


class Resumable[T]:
    """The result of `Dataset.resumable`. Enter it with `async with` or `with`, then iterate it.

    It has the methods of `DatasetIterator`.
    """

    def __init__(
        self,
        plan: Plan,
        path: str | os.PathLike[str],
        every: float | None,
        epoch: int | None,
        stats: bool,
        allow_changes: bool,
        on_commit: OnCommit | None,
    ) -> None:
        self._epoch: int | None = optional(natural)("resumable: epoch", epoch)
        self._file = CheckpointFile(check_writable_path("resumable: path", path))
        interval = optional(seconds)("resumable: every", every)
        stats = boolean("resumable: stats", stats)
        allow_changes = boolean("resumable: allow_changes", allow_changes)
        self._iterator = DatasetIterator[T](plan, None, epoch, stats, allow_changes)
        self._callback = CommitCallback("resumable: on_commit", on_commit, plan)
        self._policy = _AtLeastOncePolicy(self._iterator, self._file, self._callback)
        self._writes = WriteQueue()
        self._checkpointer = PeriodicCheckpointer(
            self._iterator, self._policy, self._writes, interval
        )
        self._stop_scope = contextlib.AsyncExitStack()
        self._is_entered = False

    def __repr__(self) -> str:
        return repr(self._iterator)

    @property
    def user_state(self) -> dict[Any, Any]:
        """The caller's own values, saved and restored with the position."""
        return self._iterator.user_state

    @user_state.setter
    def user_state(self, user_state: dict[Any, Any]) -> None:
        self._iterator.user_state = user_state

    def checkpoint(self) -> bytes:
        """See `DatasetIterator.checkpoint`."""
        return self._iterator.checkpoint()

    def state_dict(self) -> dict[str, bytes]:
        """See `DatasetIterator.state_dict`."""
        return self._iterator.state_dict()

    def load_state_dict(self, state: Mapping[str, bytes]) -> None:
        """See `DatasetIterator.load_state_dict`."""
        self._iterator.load_state_dict(state)

    def stats(self) -> Stats:
        """See `DatasetIterator.stats`."""
        return self._iterator.stats()

    def _mark_entered(self) -> None:
        if self._is_entered or self._iterator.is_closed:
            raise RuntimeError("a resumable can be entered only once; call resumable again")
        self._is_entered = True

    def _should_save(self) -> bool:
        return not self._iterator.is_closed and self._checkpointer.is_due()

    def _check_entered(self) -> None:
        if not self._is_entered:
            raise RuntimeError("enter it first: `async with dataset.resumable(path) as iterator:`")

    def _select_epoch(self, checkpoint: bytes | None) -> None:
        """Handle the restored epoch. One file serves a loop over epochs, which reruns from 0."""
        self._policy.stored_checkpoint = checkpoint
        if checkpoint is None:
            return
        iterator = self._iterator
        reader = StateReader(blob.unpack(checkpoint).state)
        saved_epoch = reader.read(ROOT_PREFIX, "epoch", 0)
        is_finished = _FINISHED_KEY in reader.state
        if self._epoch is None or self._epoch == saved_epoch:
            self._policy.was_finished = is_finished and not (
                iterator.is_extended or has_live_source(iterator.plan)
            )
        elif self._epoch < saved_epoch:
            self._policy.is_read_only = True
            iterator.close_stages()
        elif is_finished:
            iterator.open_stages(None, self._epoch)  # This keeps `user_state`.
        else:
            raise CheckpointError(
                f"epoch {self._epoch} cannot begin, as the checkpoint is not at the end of epoch "
                f"{saved_epoch}; to make an epoch shorter, use take instead of break"
            )

    # Async iteration.

    async def __aenter__(self) -> Self:
        self._mark_entered()
        self._callback.loop = asyncio.get_running_loop()
        self._checkpointer.clock = self._callback.loop.time
        try:
            # The queue orders this before the release, even if this task is cancelled.
            checkpoint = await self._writes.run(self._file.acquire_and_read)
            with add_restart_hint(self._file):
                if checkpoint is not None:
                    await self._iterator.open_stages_on_thread(checkpoint)
                self._select_epoch(checkpoint)
                await self._iterator.verify_state_on_thread()
            tracker = self._iterator.runtime.call_tracker
            tracker.set_busy_consumers(self._policy.busy_tasks)
            await self._checkpointer.save()  # An impossible save fails before any work is done.
            await self._stop_scope.enter_async_context(handle_stop_requests(tracker))
        except BaseException:
            await self.aclose()
            raise
        return self

    async def __aexit__(self, *exception_info: Any) -> None:
        try:
            await self._stop_scope.__aexit__(*exception_info)
        finally:
            await self.aclose()

    def __aiter__(self) -> Self:
        self._policy.looping_tasks.add(asyncio.current_task())
        return self

    def __anext__(self) -> Coroutine[Any, Any, T]:
        # Not a coroutine function, which `wait_for` and `gather` would run in a different task.
        self._check_entered()
        task = asyncio.current_task()
        self._policy.busy_tasks.discard(task)
        self._policy.awaited_tasks.discard(task)
        return self._read_element(task)

    async def _read_element(self, task: asyncio.Task[Any] | None) -> T:
        self._writes.raise_error()
        tracker = self._iterator.runtime.call_tracker
        if tracker.is_stop_requested:
            tracker.set_busy_consumers(self._policy.busy_tasks)
            await asyncio.Event().wait()  # The stop cancels this task.
        checkpointer = self._checkpointer
        if checkpointer.clock() >= checkpointer.due_time and self._should_save():
            if checkpointer.interval:
                checkpointer.start_save()
            else:
                await checkpointer.save()
        try:
            element = await self._iterator.__anext__()
        except StopAsyncIteration:
            pass
        except Exception as error:
            self._policy.busy_tasks.add(task)
            self._policy.is_read_only |= is_stop_error(error)
            raise
        else:
            self._policy.busy_tasks.add(task)
            return element
        if self._iterator.is_exhausted:
            await checkpointer.save()
        raise StopAsyncIteration

    async def aclose(self) -> None:
        """Stop the pipeline, finish the queued writes, and unlock the checkpoint file."""
        tracker = self._iterator.runtime.call_tracker
        tracker.set_busy_consumers(())
        try:
            if tracker.is_stop_requested and not self._iterator.is_closed:
                await self._checkpointer.save()
        finally:
            self._writes.schedule(self._file.release)
            try:
                await self._iterator.aclose()
            finally:
                await self._writes.aclose()

    # Sync iteration. The calling thread writes, except during a wait on the private loop.

    def __enter__(self) -> Self:
        self._mark_entered()
        try:
            checkpoint = self._file.acquire_and_read()
            with add_restart_hint(self._file):
                if checkpoint is not None:
                    self._iterator.open_stages(checkpoint)
                self._select_epoch(checkpoint)
                self._iterator.verify_state()
            self._checkpointer.save_blocking()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        self._check_entered()
        self._writes.raise_error()
        checkpointer = self._checkpointer
        if checkpointer.clock() >= checkpointer.due_time and self._should_save():
            checkpointer.save_blocking()
        try:
            return self._iterator.__next__()
        except StopIteration:
            pass
        except Exception as error:
            self._policy.is_read_only |= is_stop_error(error)
            raise
        if self._iterator.is_exhausted:
            checkpointer.save_blocking()
        raise StopIteration

    def close(self) -> None:
        """Close the iterator, like `aclose`, for a plain `for`."""
        try:
            self._iterator.close()
        finally:
            self._file.release()
            self._writes.close()
        self._writes.raise_error()


class _AtLeastOncePolicy:
    """The `SavePolicy` that stores a position only if all elements before it are processed."""

    def __init__(
        self, iterator: PipelineIterator, file: CheckpointFile, callback: CommitCallback
    ) -> None:
        self.was_finished = False
        """Whether the iterator was restored at the end of its epoch."""
        self.is_read_only = False
        """Whether the file must not be replaced: it belongs to a later epoch, or the position is
        past an element that raised `StopJob`."""
        self.stored_checkpoint: bytes | None = None
        self.busy_tasks: set[Any] = set()
        """The tasks that are processing an element or an error."""
        self.looping_tasks: weakref.WeakSet[Any] = weakref.WeakSet()
        """The tasks that use `async for`."""
        self.awaited_tasks: set[Any] = set()
        """The tasks that must request another element before `_deferred_position` is safe."""
        self._iterator = iterator
        self._file = file
        self._callback = callback
        self._trial_budget_seconds = _TRIAL_SAVE_BUDGET_SECONDS
        self._stored_position: Position | None = None
        self._unconfirmed_position: Position | None = None  # It contains buffered errors.
        self._deferred_position: Position | None = None

    def prepare_save(self) -> Write | None:
        if self.is_read_only:
            return None
        self.busy_tasks -= {task for task in self.busy_tasks if self._has_completed(task)}
        self.awaited_tasks &= self.busy_tasks
        position = None
        if not self.busy_tasks:
            position = self._select_position()
            self._deferred_position = None
        elif self._iterator.user_state:
            self._deferred_position = None  # It would lack the busy tasks' updates of `user_state`.
        elif not self.awaited_tasks:
            # The tasks may never all be idle simultaneously. A position is safe once each has been.
            position = self._deferred_position
            self._deferred_position = self._select_position()
            self.awaited_tasks = set(self.busy_tasks)
        if position is None:
            return None
        # With busy tasks, `position` is an earlier one, from before the end.
        is_finished = self.was_finished or (self._iterator.is_exhausted and not self.busy_tasks)
        return functools.partial(self._store_position, position, is_finished=is_finished)

    def on_wait_finished(self) -> None:
        # A trial save detects an unserializable element early, and not at a save hours later.
        if self._trial_budget_seconds > 0 and not self._iterator.is_closed:
            start_time = time.perf_counter()
            capture_position(self._iterator)
            self._trial_budget_seconds -= time.perf_counter() - start_time

    def _select_position(self) -> Position | None:
        """Return the latest position whose buffered errors have all been handled."""
        position = capture_position(self._iterator)
        earlier = self._unconfirmed_position
        # An error that is still buffered at the end was never requested.
        if not position.errors or self._iterator.is_exhausted:
            self._unconfirmed_position = None
            return position
        if earlier and not earlier.is_confirmed_by(position):
            return None
        self._unconfirmed_position = position
        return earlier

    def _has_completed(self, task: asyncio.Task[Any]) -> bool:
        """Return whether `task` read an element and returned, and did not `break` from a loop."""
        if not task.done() or task.cancelled() or task in self.looping_tasks:
            return False
        return task.exception() is None

    def _store_position(self, position: Position, *, is_finished: bool) -> None:
        if not is_finished and self._stored_position and position.is_same_as(self._stored_position):
            return
        checkpoint = position.pack_checkpoint()
        if is_finished:
            contents = blob.unpack(checkpoint)
            checkpoint = blob.pack(contents._replace(state={**contents.state, _FINISHED_KEY: True}))
        if checkpoint != self.stored_checkpoint:
            self._file.save(checkpoint)
            self.stored_checkpoint = checkpoint
        # Also for a restored checkpoint, since a crash may have prevented its acknowledgement.
        self._callback.notify(checkpoint)
        self._stored_position = position
