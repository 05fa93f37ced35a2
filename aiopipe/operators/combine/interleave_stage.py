"""The sequential stage of `interleave`.

The cycle is a list of slots, each empty or holding an open inner stream. Streams fill empty slots
in the order of their input elements, so opening and reading them ahead preserves the order.
"""

import math
from collections import deque
from collections.abc import Collection, Generator, Iterator
from typing import TYPE_CHECKING, Any

from aiopipe.core.bounded_buffer import BoundedBuffer
from aiopipe.core.driver import END, PENDING
from aiopipe.core.runtime import PollContext
from aiopipe.core.stage import Stage, saved
from aiopipe.elements.failure import Failure
from aiopipe.operators.combine.inner_stream import InnerStreamStage

if TYPE_CHECKING:
    from aiopipe.operators.combine.interleave import Interleave

_EMPTY_ITERATOR: Iterator[Any] = iter(())


class InterleavedStream(InnerStreamStage):
    """An inner stream whose `elements` also holds what was read ahead, including errors."""

    call_failure: Failure | None = None
    """The error of a failed call. Until it is raised, the input element is saved instead."""
    buffer: BoundedBuffer
    """With `concurrency`, the buffer around `elements`. It is finished while nothing reads."""

    def report_call_error(self, error: Exception) -> None:
        self.call_failure = Failure(error)


class InterleaveStage(Stage):
    plan: Interleave
    input_count: int = saved(0, key="position")
    """The number of input elements that have been read."""
    slot_index: int = saved(0, key="turn")
    """The current slot. The list of slots grows during the first cycle."""
    block_offset: int = saved(0, key="given")
    """The number of elements that the current slot has yielded in this block."""

    def open_inputs(self) -> None:
        self.source = self.open(self.plan.input, context=self._create_input_context())

    def _create_input_context(self) -> PollContext:
        return self.context

    def start(self) -> None:
        self.streams: list[InterleavedStream] = []
        self.slots: list[InterleavedStream | None] = []
        self.free_streams: deque[InterleavedStream] = deque()
        self.buffer = BoundedBuffer(self, max_bytes=None, key=None, position_key=None)
        """The open streams that wait for a slot, and the input's errors among them."""
        self._latest_stream: InterleavedStream | None = None
        if self.restoring:
            self._restore_streams()

    def _restore_streams(self) -> None:
        for _ in range(self.read_saved_field("lanes", 0)):
            self._add_stream()
        unused = dict(enumerate(self.streams))

        def claim_stream(key: str, index: Any) -> InterleavedStream:
            is_valid = type(index) is int and index in unused
            self.check_restored_state(is_valid, key, "a list of distinct stream indices", index)
            return unused.pop(index)

        for index in self.read_saved_field("slots", []):
            self.slots.append(None if index is None else claim_stream("slots", index))
        for entry in self.read_saved_field("ahead", []):
            self.buffer.put(entry if type(entry) is Failure else claim_stream("ahead", entry))
        self.free_streams.extend(unused.values())
        plan = self.plan
        slot_count = len(self.slots)
        check = self.check_restored_state
        check(slot_count <= plan.cycle_length, "slots", "at most cycle_length long", slot_count)
        check(self.slot_index <= slot_count, "turn", f"at most {slot_count}", self.slot_index)
        offset = self.block_offset
        check(offset < plan.block_length, "given", "less than block_length", offset)

    def get_state(self) -> dict[str, Any]:
        indices: dict[Any, int] = {stream: index for index, stream in enumerate(self.streams)}
        return {
            "lanes": len(self.streams),
            "slots": [indices.get(stream) for stream in self.slots],
            "ahead": [indices.get(entry, entry) for entry in self.buffer.elements],
            **super().get_state(),
        }

    def _add_stream(self) -> InterleavedStream:
        config = self.config._replace(context=self._create_input_context())
        prefix = f"{self.prefix}[{len(self.streams)}]"
        stream = InterleavedStream(self.plan, config, self.restoring, prefix)
        stream.siblings = self.streams
        self.streams.append(stream)
        self.inputs.append(stream)
        return stream

    def poll(self) -> Iterator[Any]:
        slots = self.slots
        block_length = self.plan.block_length
        read_element = self._read_element
        self._input_iterator = self.source.poll()
        self._iterators: dict[InterleavedStream, Iterator[Any]] = {}
        while True:
            for _ in range((yield from self.next_slice())):
                if self.slot_index == len(slots):
                    if self._can_add_slot():
                        slots.append(None)
                    elif not slots:
                        return
                    else:
                        self.slot_index = 0
                stream = slots[self.slot_index]
                if stream is None:
                    yield from self._fill_slot()
                    # A call that has just started must be awaited before any other wait.
                    stream = self._get_current_stream()
                    if stream is None:
                        continue
                if stream.elements:
                    element = stream.elements.popleft()
                    if stream.notifier.waiters:
                        stream.notifier.notify_all()
                else:
                    element = read_element(stream)
                    if element is PENDING:
                        element = yield from self._wait_for_stream(stream)
                        if element is PENDING:
                            continue
                    if element is END:
                        if not stream.elements:
                            self._clear_slot(stream)
                        continue
                self.block_offset += 1
                if self.block_offset == block_length:
                    self.slot_index += 1
                    self.block_offset = 0
                self._latest_stream = stream
                if type(element) is Failure:
                    element.throw()
                yield element

    def _can_add_slot(self) -> bool:
        if len(self.slots) >= self.plan.cycle_length:
            return False
        return not self.buffer.is_finished or bool(self.buffer.elements)

    def _fill_slot(self) -> Iterator[Any]:
        """Put the next stream into the current slot, or remove the slot if the input has ended."""
        if self.buffer.is_exhausted():
            del self.slots[self.slot_index]
        elif self.buffer.elements:
            entry = self.buffer.elements.popleft()
            if type(entry) is Failure:
                self.buffer.not_full.notify_all()
                entry.throw()
            self.slots[self.slot_index] = entry
        else:
            return self._read_input()
        return _EMPTY_ITERATOR

    def _clear_slot(self, stream: InterleavedStream) -> None:
        failure = stream.call_failure
        stream.call_failure = None
        stream.saved_input = []
        self.slots[self.slot_index] = None
        self._iterators.pop(stream, None)
        self.free_streams.append(stream)
        self.buffer.not_full.notify_all()
        if failure:  # As with an error of the input, the cycle stays at this slot.
            failure.throw()
        self.slot_index += 1
        self.block_offset = 0

    def _read_input(self) -> Iterator[Any]:
        try:
            while (element := next(self._input_iterator, END)) is PENDING:
                yield PENDING
        except Exception:
            self.input_count += 1
            raise
        if element is END:
            self.buffer.finish()
            return
        stream = self.free_streams.pop() if self.free_streams else self._add_stream()
        self.slots[self.slot_index] = stream
        stream.input_index = self.input_count
        self.input_count += 1
        self._iterators[stream] = stream.call_function(element) or _EMPTY_ITERATOR

    def _read_element(self, stream: InterleavedStream) -> Any:
        """Return what follows `stream.elements`: an element, a `Failure`, `PENDING` or `END`."""
        iterator = self._iterators.get(stream)
        if iterator is None:
            iterator = _EMPTY_ITERATOR if stream.call_failure else stream.poll()
            self._iterators[stream] = iterator
        try:
            return next(iterator, END)
        except Exception as error:
            return Failure(error)

    def _wait_for_stream(self, stream: InterleavedStream) -> Generator[Any, None, Any]:
        """Wait, then return as `_read_element`. `PENDING` means to examine the slots again."""
        element = PENDING
        while element is PENDING:
            yield PENDING
            element = self._read_element(stream)
        return element

    def _get_current_stream(self) -> InterleavedStream | None:
        return self.slots[self.slot_index] if self.slot_index < len(self.slots) else None

    def get_buffered_elements(self) -> Collection[Any]:
        return [element for stream in self.streams for element in stream.elements]

    def describe_position(self) -> str | None:
        return self._latest_stream.describe_position() if self._latest_stream else None

    def propagate_demand(self, min_count: float, max_count: float) -> None:
        reads_all = min_count == math.inf
        self.source.propagate_demand(min_count if reads_all else 1, math.inf)
        if not reads_all:
            min_count = min(min_count, self.plan.block_length - self.block_offset)
        if stream := self._get_current_stream():
            stream.propagate_demand(min_count, max_count)
