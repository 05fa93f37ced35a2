"""`from_queue`: a source that reads an `asyncio.Queue` or an anyio receive stream.

The queue belongs to the user, so the stage removes only requested items and never closes it.
"""

import asyncio
from collections import deque
from collections.abc import Iterator
from typing import Any, Final

import anyio

from aiopipe.core.driver import PENDING
from aiopipe.core.plan import Plan
from aiopipe.core.properties import ONE_SHOT_BLOCKER, Properties
from aiopipe.core.stage import Stage, saved
from aiopipe.core.validators import argument, boolean, one_of
from aiopipe.elements.structure import SCALAR_TYPES
from aiopipe.errors import CheckpointError
from aiopipe.sources.replay_checksum import ReplayChecksum

NO_END_MARKER: Final[Any] = object()

_END_ERRORS = (anyio.EndOfStream, asyncio.QueueShutDown)


def _check_queue(name: str, value: Any) -> Any:
    if not isinstance(value, asyncio.Queue) and not hasattr(value, "receive"):
        raise TypeError(
            f"{name} must be an asyncio.Queue or an anyio receive stream, got {value!r:.100}"
        )
    return value


class FromQueue(Plan):
    name = graph_name = "FromQueue"

    queue: Any = argument(_check_queue, tuning=True)
    end: Any = argument(default=NO_END_MARKER, tuning=True)
    resume: str | None = argument(one_of(None, "replay", "live"), default=None)
    verify: bool = argument(boolean, default=True, tuning=True)

    def get_checkpoint_blocker(self, *, running: bool) -> str | None:
        if self.resume:
            return None
        return (
            'a queue cannot seek; pass resume="live" to continue with its current items, or '
            'resume="replay" if its producer starts again from the first item'
        )

    def get_properties(self) -> Properties:
        return Properties(
            partition_blocker=ONE_SHOT_BLOCKER,
            is_live=self.resume == "live",
            one_shot_source=self.queue,
        )

    def stage(self) -> type[Stage]:
        return QueueStage if isinstance(self.queue, asyncio.Queue) else ReceiveStreamStage


class QueueStage(Stage):
    plan: FromQueue
    is_passive = True
    waits_on_loop = True
    position: int = saved(0, key="position")
    has_ended: bool = saved(False, key="ended")

    def start(self) -> None:
        self.received_items: deque[Any] = self.read_saved_field("arrived", deque())
        """The item that ended a wait, until it is yielded."""
        self.skip_count = self.position if self.plan.resume == "replay" else 0
        if self.context.runtime.reopens_live_sources and self.plan.get_properties().is_live:
            self.has_ended = False
        self._get_timeout: asyncio.Timeout | None = None
        is_verified = self.plan.resume == "replay" and self.plan.verify
        self.checksum = ReplayChecksum() if is_verified else None
        if self.checksum and self.skip_count:
            self.checksum.start_replay(self.read_saved_field("checksum", []))

    def get_state(self) -> dict[str, Any]:
        is_live = self.plan.resume == "live"
        received_items = deque(
            item for item in self.received_items if is_live and not self._is_end_marker(item)
        )
        ended = self.has_ended or (is_live and len(received_items) < len(self.received_items))
        checksum = self.checksum.export_state() if self.checksum else []
        return {
            **super().get_state(),
            "arrived": received_items,
            "ended": ended,
            "checksum": checksum,
        }

    def poll(self) -> Iterator[Any]:
        received_items = self.received_items
        get_nowait = self._get_nowait
        has_marker = self.plan.end is not NO_END_MARKER
        checksum = self.checksum if self.context.runtime.is_saveable else None
        while not self.has_ended:
            slice_size = yield from self.next_slice()
            self.raise_if_failed()
            for _ in range(slice_size):
                if received_items:
                    item = received_items.popleft()
                elif (item := get_nowait()) is PENDING:
                    if not (self.has_ended or self.fatal_error):
                        yield self.mark_blocked()
                    if not received_items:
                        break
                    item = received_items.popleft()
                if has_marker and self._is_end_marker(item):
                    self._mark_task_done()
                    self._finish_stream()
                    break
                if checksum:
                    checksum.add(item)
                if self.skip_count:
                    self._skip_item()
                else:
                    self.position += 1
                    yield item

    def _skip_item(self) -> None:
        self.skip_count -= 1
        self._mark_task_done()
        if self.checksum and not self.skip_count:
            try:
                self.checksum.finish_replay(self.prefix, self.position)
            except CheckpointError as error:
                raise self.set_fatal_error(error)

    def _get_nowait(self) -> Any:
        """Return an item if one is available, and otherwise `PENDING`."""
        try:
            return self.plan.queue.get_nowait()
        except asyncio.QueueEmpty:
            pass
        except Exception as error:
            self._handle_error(error)
        return PENDING

    async def wait_for_data(self) -> None:
        if any(
            thread.loop is asyncio.get_running_loop() for thread in self.context.runtime.threads
        ):
            message = (
                "from_queue can wait only on the event loop of its producer; use `async for`, "
                "and no prefetch(thread=True) after it"
            )
            self.set_fatal_error(RuntimeError(message))
        elif not (self.received_items or self.has_ended or self.closed):
            await self._wait_for_item()

    async def _wait_for_item(self) -> None:
        """Wait in the consumer's task, which is safe because a cancelled `get` removes nothing."""
        self.worker_loop = asyncio.get_running_loop()
        try:
            async with asyncio.timeout(None) as self._get_timeout:
                self.received_items.append(await self.plan.queue.get())
        except Exception as error:
            if not self.closed:
                self._handle_error(error)
        finally:
            self._get_timeout = None

    def release(self) -> None:
        if self._get_timeout and self.worker_loop and not self.worker_loop.is_closed():
            self._get_timeout.reschedule(0)

    def _is_end_marker(self, item: Any) -> bool:
        end = self.plan.end
        return item is end or (
            type(item) is type(end) and type(end) in SCALAR_TYPES and item == end
        )

    def _mark_task_done(self) -> None:
        """Call `task_done` for an item that the consumer will not receive."""
        self.plan.queue.task_done()

    def _handle_error(self, error: Exception) -> None:
        if isinstance(error, _END_ERRORS):
            self._finish_stream()
        else:
            self.set_fatal_error(self.blame(error, f"element {self.position}"))

    def _finish_stream(self) -> None:
        if self.skip_count:
            message = (
                f"cannot replay {self.prefix} to element {self.position}: "
                f"the queue now ends after {self.position - self.skip_count}"
            )
            self.set_fatal_error(CheckpointError(message))
        else:
            self.has_ended = True

    def describe_position(self) -> str:
        return f"element {self.position - 1} of {self.label}"


class ReceiveStreamStage(QueueStage):
    """Receives in a worker, since `Task.cancel` can arrive after a stream has removed an item."""

    def start(self) -> None:
        super().start()
        self.receive_scope: anyio.CancelScope | None = None
        self.is_memory_stream = hasattr(self.plan.queue, "receive_nowait")

    def _get_nowait(self) -> Any:
        if self.is_memory_stream and not self.receive_scope:
            try:
                return self.plan.queue.receive_nowait()
            except anyio.WouldBlock:
                pass
            except Exception as error:
                self._handle_error(error)
        return PENDING

    async def _wait_for_item(self) -> None:
        if self.worker_loop is None:
            self.spawn(self._run_worker)
        self.receive_scope = self.receive_scope or anyio.CancelScope()
        self.notifier.notify_all()
        try:
            await self.wait_until(lambda: not self.receive_scope)
        finally:
            # Only a memory stream is known to lose no item when its cancel scope is cancelled.
            if self.receive_scope and self.is_memory_stream:
                self.receive_scope.cancel()

    async def _run_worker(self) -> None:
        while not self.closed:
            await self.notifier.wait_until(lambda: self.receive_scope)
            assert self.receive_scope
            with self.receive_scope:
                try:
                    self.received_items.append(await self.plan.queue.receive())
                except Exception as error:
                    self._handle_error(error)
            self.receive_scope = None
            self.notifier.notify_all()

    def _mark_task_done(self) -> None:
        pass
