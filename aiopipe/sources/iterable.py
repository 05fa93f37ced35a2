"""Sequential sources: iterables, async iterables, and functions that return one.

A one-shot iterator belongs to the user and is never closed. An iterator that the stage created is.
"""

import asyncio
import functools
import inspect
import itertools
import time
from collections import deque
from collections.abc import (
    AsyncIterable,
    AsyncIterator,
    Awaitable,
    Callable,
    Collection,
    Coroutine,
    Iterable,
    Iterator,
    Mapping,
)
from typing import Any

from aiopipe.checkpoint.state import StateReader
from aiopipe.core.background_reader import BackgroundReader, DirectSource
from aiopipe.core.bounded_buffer import BoundedBuffer
from aiopipe.core.call import Call, is_cancelling, wrap_unexpected_cancellation
from aiopipe.core.driver import LOOP_YIELD_INTERVAL_SECONDS, PENDING
from aiopipe.core.fusion import flatten_chunks
from aiopipe.core.introspection import get_function_name
from aiopipe.core.plan import Plan, SharedSource
from aiopipe.core.properties import ONE_SHOT_BLOCKER, Properties
from aiopipe.core.source_state import SourceState
from aiopipe.core.stage import Stage
from aiopipe.core.validators import argument, boolean, natural, one_of, optional
from aiopipe.elements.isolation import copy_element
from aiopipe.elements.size import allocated_bytes
from aiopipe.errors import CheckpointError, ExternalStateError
from aiopipe.integrations.source_adapters import (
    check_not_self_sharding,
    get_state_limitation,
    is_pydantic_model,
)
from aiopipe.sources.eager_reader import EagerReader, pause_reading
from aiopipe.sources.iterator_cursor import IteratorCursor, has_state
from aiopipe.sources.protocols import IterableSource
from aiopipe.sources.stateful_source import EpochManager

MAX_READ_AHEAD = 1024
MAX_READ_AHEAD_BYTES = 16 << 20
_MAX_POLLED_DEMAND = 16  # For more elements, one wait costs less than single reads in a poll.
_MAX_UNCHECKED_READS = 128  # Bounds the elements read between two checks of time and size.

_REPLAY_HINT = 'pass resume="replay" to open it again and skip what was read'
_CANNOT_SEEK = (
    f"it cannot seek; {_REPLAY_HINT}, or "
    'resume="live" to continue from its current position, or give it state_dict and load_state_dict'
)


def _is_stateful_iterable(source: Any) -> bool:
    return has_state(source) and not isinstance(source, Iterator | AsyncIterator)


def _read_source_state(reader: StateReader, prefix: str) -> SourceState | None:
    if f"{prefix}:source" not in reader.state:
        return None
    states = reader.read(prefix, "source", [])
    return SourceState(states[0] if states else None, reader.read(prefix, "ended", False))


class FromIterable(Plan, IterableSource, SharedSource):
    name = graph_name = "FromIterable"

    items: Any = argument()
    resume: str | None = argument(one_of(None, "replay", "live"), default=None)
    read_ahead: int | None = argument(optional(natural), default=None, tuning=True)
    verify: bool = argument(boolean, default=True, tuning=True)

    @functools.cached_property
    def is_function(self) -> bool:
        return isinstance(self.items, type) or not isinstance(self.items, Iterable | AsyncIterable)

    # `items` is mutable and outlives stages. One of these two handles tracks its position.

    @functools.cached_property
    def shared_cursor(self) -> IteratorCursor | None:
        if not isinstance(self.items, Iterator | AsyncIterator):
            return None
        return IteratorCursor(
            self.resume, self.verify, self.items if has_state(self.items) else None
        )

    def get_read_ahead(self) -> int:
        """Return `read_ahead`. Its default is 0 if unused elements would be lost on close."""
        if self.read_ahead is not None:
            return self.read_ahead
        can_reopen = self.is_function or self.resume == "replay" or self.epoch_manager
        return MAX_READ_AHEAD if can_reopen and self.shared_cursor is None else 0

    @functools.cached_property
    def epoch_manager(self) -> EpochManager | None:
        return (
            EpochManager(self.items)
            if not self.is_function and _is_stateful_iterable(self.items)
            else None
        )

    def get_fingerprint(self) -> dict[str, Any]:
        return {"resume": self.resume}

    def get_reader_name(self) -> str:
        items = self.items
        if code := getattr(items, "gi_code", None) or getattr(items, "ag_code", None):
            return str(code.co_name)
        return get_function_name(
            getattr(items, "__aiter__", None) or getattr(items, "__iter__", items)
        )

    def get_checkpoint_blocker(self, *, running: bool) -> str | None:
        if not (self.resume or running):
            if not has_state(self.items):
                return _CANNOT_SEEK
            if limitation := get_state_limitation(self.items):
                return f"{limitation}, or {_REPLAY_HINT}"
        return super().get_checkpoint_blocker(running=running)

    def save_idle_state(self) -> Any:
        """Return the state to save while no stage is open, as in `take(n).repeat()`."""
        cursor = self.shared_cursor
        if cursor is None:
            return self.epoch_manager.previous_epoch_state if self.epoch_manager else None
        if not (cursor.state and isinstance(self.items, AsyncIterator)):
            cursor.capture_state()
        if cursor.position and not (cursor.state or self.resume):
            raise ExternalStateError(f"{self.get_label()} cannot be saved: {_CANNOT_SEEK}")
        return cursor.export_state()

    def restore_idle_state(self, state: Any) -> None:
        types = tuple(map(type, state))
        if self.epoch_manager and types[1:] == (bool,):
            self.epoch_manager.restore(*state)
        elif self.shared_cursor and types == (int, list, list, list) and state[0] >= 0:
            self.shared_cursor.restore(self.get_label(), *state)
        else:
            raise CheckpointError(
                f"cannot restore {self.get_label()}: saved field 'idle' must be a position of "
                f"this kind of source, got {state!r:.100}"
            )

    def get_properties(self) -> Properties:
        is_iterator = isinstance(self.items, Iterator | AsyncIterator)
        # A connection such as a websocket is iterable without being an iterator.
        is_connection = self.resume == "live" and not self.is_function
        blocker = None
        if is_iterator:
            blocker = ONE_SHOT_BLOCKER
        elif self.resume != "replay":
            blocker = (
                'may give each of them other elements; if it gives the same, pass resume="replay"'
            )
        return Properties(
            partition_blocker=blocker,
            is_live=self.resume == "live",
            one_shot_source=self.items if is_iterator or is_connection else None,
            read_source_state=_read_source_state,
        )

    def stage(self) -> type[Stage]:
        return IterableStage


def is_unverified_generator(plan: Plan) -> bool:
    return isinstance(plan, FromIterable) and not plan.verify and inspect.isgenerator(plan.items)


def has_finished_replay(stage: Stage) -> bool:
    """Return whether `stage` reads an iterable, and has skipped all that a restore requires."""
    return (
        isinstance(stage, IterableStage) and stage.cursor.position >= stage.cursor.replay_position
    )


class IterableStage(DirectSource):
    """Polls a sync iterator inline, and reads an async iterator in a worker task.

    The worker keeps the cancellation of a consumer from reaching the async iterator.
    """

    plan: FromIterable
    uses_demand = True
    waits_on_loop = True
    demand_range = (1.0, 1.0)
    requested_count = 0
    """How many elements the worker is to buffer. It is 0 unless the consumer waits."""
    read_deadline = 0.0
    """When to stop reading ahead, by `time.perf_counter`."""
    eager_reader: EagerReader | None = None
    """Set while the worker runs."""
    reads_in_poll = False
    """Whether a poll reads single elements of an async iterator, instead of waiting for several."""

    def start(self) -> None:
        plan = self.plan
        self.cursor = plan.shared_cursor or IteratorCursor(plan.resume, plan.verify)
        # A class default would keep CPython from specializing the stores of each element.
        self.unchecked_count = 0
        """How many more elements the read loop may buffer without checking its limits."""
        self.iterator: Any = None
        self.owned_streams: list[Any] = []
        self.call = Call(self, lambda _: plan.items(), None) if plan.is_function else None
        has_ended = self.cursor.is_exhausted and bool(self.cursor.elements)
        if self.restoring:
            has_ended = self._restore_cursor()
        self.buffer = BoundedBuffer(
            self, max_bytes=None, key=None, position_key=None, elements=self.cursor.elements
        )
        self.buffer.is_finished = has_ended
        self.lock = self.buffer.lock

    def _restore_cursor(self) -> bool:
        """Restore the cursor, and return whether the source had ended."""
        plan = self.plan
        has_ended: bool = self.read_saved_field("ended", False)
        if self.context.runtime.reopens_live_sources and plan.resume == "live":
            has_ended = False
        position = self.read_saved_field("position", 0)
        state = self.read_saved_field("source", [])
        elements = self.read_saved_field("buffer", [])
        checksum = self.read_saved_field("checksum", [])
        if has_ended and plan.resume == "replay" and not state:  # Nothing is read again.
            self.cursor = IteratorCursor(plan.resume, plan.verify)
            self.cursor.end_position = position
            checksum = []
        self.cursor.restore(self.label, position, elements, state, checksum)
        if plan.epoch_manager and state:  # The stage may close before it reads the source.
            plan.epoch_manager.restore(state[0], has_ended)
        return has_ended

    def _get_checksum_function(self) -> Callable[[Any], Any] | None:
        """Return the function that every yielded element must pass through, if there is one."""
        # A later iterator may save the position of a one-shot source.
        is_needed = self.context.runtime.is_saveable or self.plan.shared_cursor
        return self.cursor.checksum.add if self.cursor.checksum and is_needed else None

    def describe_position(self) -> str:
        return f"element {self.cursor.position - 1} of {self.label}"

    def get_buffered_elements(self) -> Collection[Any]:
        return self.buffer.elements

    def propagate_demand(self, min_count: float, max_count: float) -> None:
        skip_count = max(0, self.cursor.replay_position - self.cursor.position)
        # A stream may mutate what it has yielded, so a verified replay does not read further
        # ahead than the original run did.
        if not self.cursor.checksum:
            min_count += skip_count
        self.demand_range = (min_count, max_count + skip_count)

    def poll(self) -> Iterator[Any]:
        return (
            self._replay_to_position()
            if self.cursor.position < self.cursor.replay_position
            else flatten_chunks(self._poll_slices())
        )

    def _replay_to_position(self) -> Iterator[Any]:
        elements = flatten_chunks(self._poll_slices())
        for element in elements:
            if element is PENDING:
                yield PENDING
                continue
            if self.cursor.checksum:
                self.cursor.checksum.record_skipped(element, self.cursor.position)
            if self.cursor.position == self.cursor.replay_position:
                self._verify_replay()
                yield from elements
                return
        self.buffer.is_finished = False
        raise self.set_fatal_error(
            CheckpointError(
                f"cannot replay {self.prefix} to element {self.cursor.replay_position}: "
                f"the source now ends after {self.cursor.position}"
            )
        )

    def _verify_replay(self) -> None:
        try:
            if self.cursor.checksum:
                self.cursor.checksum.finish_replay(self.prefix, self.cursor.replay_position)
        except CheckpointError as error:
            # Discard what was read ahead, which would be yielded before the error is raised again.
            self.cursor.elements = self.buffer.elements = deque()
            self.cursor.has_failed = True
            self.buffer.is_finished = False
            raise self.set_fatal_error(error)

    def _poll_slices(self) -> Iterator[Iterable[Any]]:
        buffer = self.buffer
        add_to_checksum = self._get_checksum_function()
        while buffer.elements or not buffer.is_exhausted():
            if buffer.elements:
                slice_size = yield from self.next_slice()
                elements = self.cursor.take(buffer.elements, slice_size)
            elif self.iterator is None:
                yield from self._open_source()
                continue
            elif self.reads_in_poll and self.eager_reader and self.eager_reader.is_paused:
                slice_size = yield from self.next_slice()
                if not (self.eager_reader and self.eager_reader.is_paused):
                    continue  # The worker was cancelled during that wait.
                elements = self.eager_reader.read_slice(slice_size, self.cursor)
            elif self.eager_reader or isinstance(self.iterator, AsyncIterator):
                yield self.mark_blocked()
                continue
            else:
                elements = self._read_slice((yield from self.next_slice()))
            yield map(add_to_checksum, elements) if add_to_checksum else elements

    def _read_slice(self, slice_size: int) -> Iterator[Any]:
        cursor = self.cursor
        end_position = cursor.position + slice_size
        try:
            for element in itertools.islice(self.iterator, slice_size):
                cursor.end_position += 1
                yield element
        except Exception as error:
            self._fail_stream(error)
        else:
            self.buffer.is_finished = cursor.is_exhausted = cursor.position < end_position

    def _open_source(self) -> Iterator[Any]:
        source = self.plan.items
        if self.call:
            self.call.pending_args.clear()
        try:
            if self.call:
                source = yield from self.call.settle(self.call.start(None), None)
            self._create_iterator(source)
        except Exception as error:
            self._fail_stream(error)

    def _create_iterator(self, source: Any) -> None:
        """Create `self.iterator`, and load any restored state into the source."""
        if isinstance(source, set | frozenset | Mapping) or is_pydantic_model(source):
            raise TypeError(f"the function returned a {type(source).__name__}; return a list")
        if self.cursor.is_exhausted or self.cursor.has_failed or _is_finished_generator(source):
            raise RuntimeError(
                f"this {type(source).__name__} can be read only once, and is exhausted; "
                "give from_iterable a function that makes a new one for each pass"
            )
        check_not_self_sharding(source)
        if _is_stateful_iterable(source):
            epoch_manager = self.plan.epoch_manager or EpochManager(source)
            self.iterator = self.cursor.begin_epoch(source, epoch_manager)
            self.owned_streams = [self.iterator]
            return
        self.cursor.load_state(source)
        self.iterator = aiter(source) if isinstance(source, AsyncIterable) else iter(source)
        if not self.plan.shared_cursor:
            # A streamed response returns a generator, and closing that leaves the response open.
            is_stream = isinstance(source, Iterator | AsyncIterator) and source is not self.iterator
            self.owned_streams = [self.iterator, source] if is_stream else [self.iterator]
        if self.cursor.stateful_source is None:
            self.cursor.load_state(self.iterator)
        if self.cursor.stateful_source is None and self.cursor.state:
            raise CheckpointError("the checkpoint holds a state, but the source has no state_dict")
        if isinstance(self.iterator, AsyncIterator):
            self.cursor.capture_state()
        elif self.config.is_repeated and isinstance(source, Collection):
            self.iterator = map(copy_element, self.iterator)

    def _fail_stream(self, error: Exception) -> None:
        self.cursor.has_failed = True
        position = self.cursor.position + len(self.cursor.elements)
        self.set_fatal_error(self.blame(error, f"element {position}"))

    # Reading an async iterator.

    async def wait_for_data(self) -> None:
        min_count, max_count = self.demand_range
        read_ahead = min(self.plan.get_read_ahead(), max_count)
        self.requested_count = int(max(1, min(min_count, MAX_READ_AHEAD), read_ahead))
        self.reads_in_poll = not (
            read_ahead or min_count > _MAX_POLLED_DEMAND or self.context.blocking
        )
        self.read_deadline = time.perf_counter() + LOOP_YIELD_INTERVAL_SECONDS
        try:
            if self.worker_loop is None:
                self.spawn(lambda: self._read_and_close(self._run_eager_reader()))
            elif self.eager_reader:
                await self.eager_reader.fill_buffer()
            if not self.buffer.elements:
                await self.wait_until(self.buffer.is_readable)
        finally:
            # The read loop is suspended in a read or has paused, so it stops after that read.
            self.requested_count = self.unchecked_count = 0

    async def _run_eager_reader(self) -> None:
        self.eager_reader = EagerReader(self._fill_buffer(), self.buffer.elements)
        try:
            await self.eager_reader.run()
        finally:
            self.eager_reader = None

    async def _fill_buffer(self) -> None:
        cursor = self.cursor
        elements = self.buffer.elements
        notifier = self.notifier
        append = elements.append if cursor.stateful_source is None else self._append_with_state
        check_interval = 0
        try:
            async for element in self.iterator:
                append(element)
                if self.unchecked_count:  # Never true for the first element of a wait.
                    self.unchecked_count -= 1
                    continue
                if notifier.waiters:
                    notifier.notify_all()
                if self.closed:
                    return
                if len(elements) < self.requested_count:
                    check_interval = self._get_check_interval(element, check_interval)
                    if check_interval:
                        self.unchecked_count = check_interval - 1
                        continue
                del element
                await pause_reading()
            cursor.is_exhausted = True
            if not self.closed:  # The iterator may have ended because it was cancelled.
                cursor.capture_state()
                self.buffer.finish()
        except (Exception, asyncio.CancelledError) as error:
            if not self._report_read_error(error):
                raise

    def _append_with_state(self, element: Any) -> None:
        self.cursor.capture_state()  # The state is not valid during a read.
        self.buffer.elements.append(element)

    def _get_check_interval(self, latest_element: Any, previous_interval: int) -> int:
        """Return how many elements to read before the next check of time and size, or 0."""
        if time.perf_counter() > self.read_deadline:
            return 0
        capacity = MAX_READ_AHEAD_BYTES // (allocated_bytes(latest_element) or 1)
        remaining_count = min(capacity, self.requested_count) - len(self.buffer.elements)
        if remaining_count < 1:
            return 0
        return min(2 * previous_interval or 1, _MAX_UNCHECKED_READS, remaining_count)

    def supports_direct_reads(self) -> bool:
        needs_poll = (
            self.metrics or self.cursor.replay_position or self.cursor.stateful_source is not None
        )
        return not (needs_poll or self.plan.read_ahead or self.worker_loop)

    async def read_directly(self, reader: BackgroundReader) -> None:
        try:
            await self._read_and_close(self._store_elements(reader))
        except Exception as error:  # Raised while closing.
            if self.closed:
                self.context.runtime.cleanup_errors.append(error)
            else:
                self._fail_stream(error)
        if self.closed:  # The iterator has suppressed or replaced the cancellation.
            raise asyncio.CancelledError

    async def _store_elements(self, reader: BackgroundReader) -> None:
        cursor = self.cursor
        add_to_checksum = self._get_checksum_function()
        store = reader.store
        get_time = time.perf_counter
        next_yield_time = get_time() + LOOP_YIELD_INTERVAL_SECONDS
        try:
            async for element in self.iterator:
                if self.closed:
                    return
                cursor.end_position += 1
                has_capacity = store(add_to_checksum(element) if add_to_checksum else element)
                del element
                if not has_capacity:
                    await reader.wait_for_capacity()
                if get_time() > next_yield_time:
                    await asyncio.sleep(0)
                    next_yield_time = get_time() + LOOP_YIELD_INTERVAL_SECONDS
            self.buffer.is_finished = cursor.is_exhausted = not self.closed
        except (Exception, asyncio.CancelledError) as error:
            if not self._report_read_error(error):
                raise

    def _report_read_error(self, error: Exception | asyncio.CancelledError) -> bool:
        """Make `error` fatal to the stream and return true, unless the reader is being stopped."""
        if isinstance(error, asyncio.CancelledError):
            if is_cancelling():
                return False
            error = wrap_unexpected_cancellation(error)
        elif self.closed:
            return False
        self._fail_stream(error)
        return True

    async def _read_and_close(self, read_loop: Awaitable[None]) -> None:
        """Await `read_loop`, then close the owned streams."""
        try:
            await read_loop
        finally:
            for stream in self.owned_streams:
                close = getattr(stream, "aclose", None) or getattr(stream, "close", None)
                result = close() if close else None
                if inspect.isawaitable(result):
                    await result

    # Saving and closing.

    def get_state(self) -> dict[str, Any]:
        cursor = self.cursor
        plan = self.plan
        if not (plan.resume or cursor.state or cursor.state_limitation or has_state(plan.items)):
            self._open_source_for_state()
            if cursor.stateful_source is None:
                raise ExternalStateError(f"{self.label} cannot be saved: {_CANNOT_SEEK}")
        is_async = any(isinstance(source, AsyncIterator) for source in (self.iterator, plan.items))
        if not (cursor.state and (self.closed or is_async)):
            cursor.capture_state()
        if cursor.state_limitation and not (plan.resume or self.buffer.is_finished):
            raise ExternalStateError(
                f"{self.label} cannot be saved: {cursor.state_limitation}, or {_REPLAY_HINT}"
            )
        position, buffer, state, checksum = cursor.export_state()
        ended = (
            self.buffer.is_finished and len(buffer) == len(cursor.elements) and not self.fatal_error
        )
        saved = {"position": position, "buffer": buffer, "ended": ended, "source": state}
        saved["checksum"] = checksum
        if plan.epoch_manager and plan.epoch_manager.previous_epoch_state and not state:
            saved["idle"] = plan.epoch_manager.previous_epoch_state
        return saved

    def get_source_state(self) -> SourceState:
        states = self.cursor.state
        has_ended = self.buffer.is_finished and not self.fatal_error
        return SourceState(states[0] if states else None, has_ended)

    def _open_source_for_state(self) -> None:
        """Create the iterator before the first poll, since it may have a `state_dict`."""
        items = self.plan.items
        if self.iterator is not None or self.fatal_error:
            return
        if inspect.isgeneratorfunction(items) or inspect.isasyncgenfunction(items):
            return
        try:
            source = items() if self.plan.is_function else items
            if not (self.plan.is_function and inspect.isawaitable(source)):
                self._create_iterator(source)
            elif isinstance(source, Coroutine):
                source.close()
            if self.closed:
                self.release()
        except Exception as error:
            self._fail_stream(error)

    def release(self) -> None:
        if self.iterator is not None and not isinstance(self.iterator, AsyncIterator):
            self.cursor.capture_state()
            for stream in self.owned_streams:
                if hasattr(stream, "close"):
                    stream.close()
        if self.plan.epoch_manager and self.cursor.state and self.cursor.is_source_current():
            self.plan.epoch_manager.previous_epoch_state = (
                self.cursor.state[0],
                self.buffer.is_finished,
            )


def _is_finished_generator(source: Any) -> bool:
    return getattr(source, "gi_frame", True) is None or getattr(source, "ag_frame", True) is None
