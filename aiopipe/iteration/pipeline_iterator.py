"""The iterator over a stage tree, with the interface that jobs and terminal operations use."""

import asyncio
import functools
import itertools
import math
import operator
import os
import time
import weakref
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from typing import TYPE_CHECKING, Any, Protocol, Self

import anyio.to_thread

from aiopipe.checkpoint.blob import unpack
from aiopipe.checkpoint.state import StateWriter
from aiopipe.core.driver import END, PENDING, UNSTARTED, FatalStreamError, PollDriver
from aiopipe.core.lease import acquire_leases
from aiopipe.core.metrics import PipelineMetrics
from aiopipe.core.notifier import get_running_loop_or_none
from aiopipe.core.plan import Plan, check_external_state
from aiopipe.core.runtime import THREAD_JOIN_TIMEOUT_SECONDS, Runtime
from aiopipe.core.stage import Stage
from aiopipe.core.tracebacks import detach_traceback
from aiopipe.errors import CheckpointError
from aiopipe.iteration.checkpointer import INTERRUPTED_MESSAGE, ROOT_PREFIX, Checkpointer, Verifier
from aiopipe.iteration.sync_bridge import SyncBridge

if TYPE_CHECKING:
    from aiopipe.planning.changes import AdaptedCheckpoint

_is_not_pending = functools.partial(operator.is_not, PENDING)


class WaitListener(Protocol):
    """Observes the waits of an iterator, during which its state can be saved."""

    def run_wait(self, wait: Callable[[], Awaitable[None]]) -> Coroutine[Any, Any, None]:
        """Await `wait()`, on an event loop."""

    def on_blocking_wait(self) -> None:
        """Called periodically on the thread of a plain `for`, in a wait that uses no loop."""

    def on_close(self) -> None:
        """Called before the stages are closed."""


class PipelineIterator(PollDriver):
    """A sync and async iterator over the stages of `plan`. It closes them when it is dropped.

    Call `open_stages` before any other method.
    """

    root: Stage
    runtime: Runtime
    reopens_live_sources = False
    """Whether `open_stages` reopens a live source that had ended in the checkpoint."""
    wait_listener: weakref.ref[WaitListener] | None = None
    """A weak reference, since the listener owns the iterator."""
    is_extended = False
    """Whether the restored pipeline has more input than the saved one, so that it can continue."""
    _is_open = False
    _verifiers: list[Verifier]
    _unverified_checkpoint: bytes | None
    """It is kept to tell whether `allow_changes` would avoid a failed verification."""

    def __init__(
        self,
        plan: Plan,
        *,
        is_repeated: bool = False,
        stats: bool = False,
        allow_changes: bool = False,
    ) -> None:
        self.plan = plan
        self._leases = acquire_leases(plan)
        self.allow_changes = allow_changes
        self.user_state: dict[Any, Any] = {}
        """The caller's own values, saved and restored with the position."""
        self._collects_stats = stats
        self._checkpointer = Checkpointer(plan, is_repeated=is_repeated)

    def open_stages(self, checkpoint: bytes | None = None, epoch: int | None = None) -> None:
        """Replace the stages with new ones. If `checkpoint` is rejected, nothing changes."""
        self._replace_stages(
            None if checkpoint is None else self._load_checkpoint(checkpoint), epoch
        )
        if self._verifiers and not self.allow_changes:
            self._unverified_checkpoint = checkpoint

    def _load_checkpoint(self, checkpoint: bytes) -> AdaptedCheckpoint:
        return self._checkpointer.load_checkpoint(checkpoint, allow_changes=self.allow_changes)

    def _replace_stages(self, checkpoint: AdaptedCheckpoint | None, epoch: int | None) -> None:
        runtime = Runtime(self.plan)
        runtime.reopens_live_sources = self.reopens_live_sources
        if self._collects_stats:
            runtime.metrics = PipelineMetrics()
        root, user_state, verifiers = self._checkpointer.open_pipeline(runtime, checkpoint, epoch)
        if self._is_open:
            self.close_stages()
            runtime.tasks |= self.runtime.tasks  # `aclose` must join the old tasks too.
        if user_state is not None:
            self.user_state = user_state
        self.is_extended = checkpoint is not None and checkpoint.is_extended
        self._renamed_prefixes = checkpoint.prefixes if checkpoint else {}
        self._unverified_checkpoint = None
        self.root = root
        self.runtime = runtime
        PollDriver.__init__(self, root.config.context)
        self.demand = (1, math.inf)
        self.is_closed = False
        self.is_exhausted = False
        """Whether the latest step reached the end of the stream."""
        self._sync_steps = UNSTARTED  # Separate, so that a switch to `for` takes the slow path.
        self._verifiers = verifiers
        self._loop: asyncio.AbstractEventLoop | None = None
        self._bridge: SyncBridge | None = None
        self._process_id = os.getpid()
        self._start_time: float | None = None
        self._close_time: float | None = None
        self._is_open = True

    async def open_stages_on_thread(self, checkpoint: bytes) -> None:
        """Like `open_stages`, but look for appended input on a thread."""
        if self.allow_changes:
            adapted = await anyio.to_thread.run_sync(
                self._load_checkpoint, checkpoint, abandon_on_cancel=True
            )
            self._replace_stages(adapted, None)
        else:
            self.open_stages(checkpoint)

    async def restore_checkpoint(self, checkpoint: bytes) -> None:
        """Call `open_stages` and `verify_state`, with the blocking reads on a thread."""
        await self.open_stages_on_thread(checkpoint)
        await self.verify_state_on_thread()

    def rename_prefix(self, saved_prefix: str) -> str | None:
        """Return the prefix of a stage of the restored checkpoint, or `None` if it was removed."""
        from aiopipe.planning.state_renaming import rename_prefix

        return rename_prefix(self._renamed_prefixes, saved_prefix)

    def save_checkpoint(self, writer: StateWriter) -> bytes:
        """Return a checkpoint. `writer.failures` receives the errors that are buffered in it."""
        check_external_state(self.plan, running=True)
        if self._is_inside_step():
            raise CheckpointError(
                "checkpoint() was called in the middle of a step, as from a signal handler or one "
                "of the pipeline's own functions; set a flag there, and save in the loop's body"
            )
        return self._checkpointer.save_checkpoint(self.user_state, writer)

    def _is_inside_step(self) -> bool:
        if get_running_loop_or_none() and asyncio.current_task() in self.runtime.tasks:
            return True
        return any(getattr(steps, "gi_running", False) for steps in (self._steps, self._sync_steps))

    def verify_state(self) -> None:
        """Check the restored state against external data, unless that is done. It blocks."""
        if not self.is_closed:
            try:
                for verify in self._verifiers:
                    verify()
            except CheckpointError as error:
                from aiopipe.planning.changes import ALLOW_CHANGES_HINT, has_appended_input

                checkpoint = self._unverified_checkpoint
                if checkpoint and has_appended_input(unpack(checkpoint), self.plan, ROOT_PREFIX):
                    raise CheckpointError(f"{error}\n{ALLOW_CHANGES_HINT}") from None
                raise
        self._verifiers = []
        self._unverified_checkpoint = None

    async def verify_state_on_thread(self) -> None:
        if self._verifiers:
            await anyio.to_thread.run_sync(self.verify_state, abandon_on_cancel=True)

    # Polling.

    def _poll(self) -> Iterator[Any]:
        return self.root.poll()

    def propagate_demand(self, min_count: float, max_count: float) -> None:
        self.root.propagate_demand(min_count, max_count)

    def step(self) -> Any:
        if self.is_closed:
            return END
        if self.runtime.interrupted and self._steps is UNSTARTED:
            raise RuntimeError(f"cannot continue: {INTERRUPTED_MESSAGE}; restore a checkpoint")
        try:
            element = PollDriver.step(self)
        except FatalStreamError as error:
            failure = error.failure
        else:
            self.is_exhausted = element is END
            return element
        failure.throw()

    def _bind_to_loop(self, loop: asyncio.AbstractEventLoop | None) -> None:
        """Record the loop from which polls come, or `None` for a plain `for`."""
        is_running = self._start_time is not None and not self.is_closed
        if is_running and any(stage.worker_loop for stage in self.root.walk()):
            raise RuntimeError(
                "this iterator has workers on another event loop; use one iterator for one loop "
                "or one plain `for`, and move between them with a checkpoint"
            )
        self._loop = loop
        self.context.blocking = loop is None
        self._steps = self._sync_steps = UNSTARTED
        self._start_time = self._start_time or time.perf_counter()

    def _wait_for_blocked_stage(self) -> Coroutine[Any, Any, None]:
        if self.wait_listener and (listener := self.wait_listener()):
            return listener.run_wait(super()._wait_for_blocked_stage)
        return PollDriver._wait_for_blocked_stage(self)

    # Async iteration.

    def _needs_preparation(self) -> bool:
        return self._loop is not asyncio.get_running_loop() or bool(self._verifiers)

    async def _prepare_to_wait(self) -> None:
        loop = asyncio.get_running_loop()
        if self._loop is not loop:
            self._bind_to_loop(loop)
        await self.verify_state_on_thread()

    async def _on_end(self) -> None:
        await self.aclose()

    async def read_available(self, consume: Callable[[Any, Iterator[Any]], object]) -> bool:
        """Wait for an element, and call `consume(element, following_elements)`.

        `following_elements` yields the elements that are available without a wait, which saves one
        coroutine for each. `consume` may stop early. No other task may be using the iterator.

        Returns:
            False at the end of the stream.
        """
        try:
            element = await self._wait_for_element()
        except StopAsyncIteration:
            return False
        try:
            consume(element, itertools.takewhile(_is_not_pending, self._steps))
        except FatalStreamError:
            self._steps = UNSTARTED  # The next step raises it again, and reports it.
        except BaseException as error:
            self._reset_after_error(error)
            raise
        return True

    async def aclose(self) -> None:
        """Stop all tasks and close the opened sources. Afterwards the iterator is exhausted."""
        self.close_stages()
        await self.runtime.join()
        self._raise_cleanup_error()

    async def __aenter__(self) -> Self:
        await self.verify_state_on_thread()
        return self

    async def __aexit__(self, *exception_info: object) -> None:
        await self.aclose()

    # Sync iteration.

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        try:
            for element in self._sync_steps:
                if element is PENDING:
                    break
                return element
        except FatalStreamError:
            self._sync_steps = UNSTARTED
        except BaseException as error:
            self._sync_steps = UNSTARTED
            self._reset_after_error(error)
            del self  # The traceback references this frame.
            raise
        try:
            return self._block_for_element()
        except StopIteration:
            raise
        except BaseException as error:
            detach_traceback(error, self)
            del self
            raise

    def _block_for_element(self) -> Any:
        if not self.context.blocking:
            self._bind_to_loop(None)
        if self._verifiers:
            self.verify_state()
        self._steps = self._sync_steps
        self._sync_steps = UNSTARTED
        try:
            while True:
                bridge = self._bridge
                if self.context.blocked is not None or (bridge and bridge.unfinished_wait):
                    self._wait_on_bridge()
                element = self.step()
                if element is END:
                    self.close()
                    raise StopIteration
                if element is not PENDING:
                    self._sync_steps = self._steps
                    return element
        finally:
            self._steps = UNSTARTED

    def _wait_on_bridge(self) -> None:
        if self._bridge and self._process_id != os.getpid():
            raise RuntimeError("this iterator was started before a fork; make a new one after it")
        if not self.is_closed:
            self._bridge = self._bridge or SyncBridge(self.runtime)
            self._bridge.wait(self)

    def unblock_on_bridge(self) -> Coroutine[Any, Any, None]:
        """Wait for the blocked stage, as a task of the `SyncBridge`."""
        return self._wait_for_blocked_stage()

    def report_blocking_wait(self) -> None:
        """Tell the listener that the `SyncBridge` is blocking the calling thread."""
        if self.wait_listener and (listener := self.wait_listener()):
            listener.on_blocking_wait()

    def close(self) -> None:
        """Close the iterator, like `aclose`. On an event loop it cannot join cancelled tasks."""
        self.close_stages()
        if self.context.blocking:
            for thread in list(self.runtime.threads):
                thread.join(THREAD_JOIN_TIMEOUT_SECONDS)
        self._raise_cleanup_error()

    def __enter__(self) -> Self:
        self.verify_state()
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    # Closing.

    def close_stages(self) -> None:
        """End the stream and cancel the workers, without waiting for them."""
        self.is_closed = True
        self._close_time = self._close_time or time.perf_counter()
        self._steps = self._sync_steps = UNSTARTED
        if self._process_id != os.getpid():  # The tasks and threads belong to the parent process.
            return
        if self.wait_listener and (listener := self.wait_listener()):
            listener.on_close()
        if self._bridge:
            self._bridge.cancel_wait()
        for thread in list(self.runtime.threads):
            thread.announce_stop()
        self.root.close()
        if self._bridge:
            self._bridge.stop_loop()

    def _raise_cleanup_error(self) -> None:
        if self.runtime.cleanup_errors:
            raise self.runtime.cleanup_errors.pop(0)

    def __del__(self) -> None:
        if self._is_open and not self.is_closed:
            self.runtime.dropped = True
            self.close_stages()
