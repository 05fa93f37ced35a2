"""`shuffle` through a buffer.

Each element is drawn from `buffer_size` candidates: the newest input, and those that the buffer
holds. The newest replaces the drawn one, so no element moves and no input is read early.
An input's error is raised immediately, and takes no slot. A block read makes the same draws with
array operations, and keeps the elements of a columnar input in a `ColumnBuffer`.
"""

from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from aiopipe.checkpoint.state import StateWriter
from aiopipe.core.block_stage import BlockResult, BlockStage
from aiopipe.core.cardinality import Cardinality
from aiopipe.core.change_rules import ChangeRules, Effect, SavedOperator
from aiopipe.core.driver import END, PENDING
from aiopipe.core.plan import Plan, has_live_source
from aiopipe.core.properties import Partitioning, Properties, Randomness
from aiopipe.core.randomness import (
    Words,
    check_seed,
    derive_stream_key,
    generate_words,
    iter_random_values,
)
from aiopipe.core.retained_inputs import RetainingStage
from aiopipe.core.stage import Stage, saved
from aiopipe.core.validators import argument, boolean, dataset, optional, positive
from aiopipe.indexing.blocks import Block
from aiopipe.operators.select.column_buffer import ColumnBuffer

_MIN_BLOCK_LENGTH = 16
"""For shorter blocks, the fixed cost of the array operations exceeds that of the rows."""


class _BufferShuffleRules(ChangeRules):
    def extend_input(self, operator: SavedOperator, index: int, effect: Effect) -> Effect:
        operator.write_field("ended", False)
        return super().extend_input(operator, index, effect)


class BufferShuffle(Plan):
    name = graph_name = "BufferShuffle"
    method = "shuffle"
    change_rules = _BufferShuffleRules(continues_after_end=True)

    input: Plan = argument(dataset)
    buffer_size: int = argument(positive)
    seed: int | None = argument(check_seed, default=None)
    reshuffle: bool | None = argument(optional(boolean), default=None)

    def cardinality(self) -> Cardinality:
        return self.input.cardinality()

    def element_spec(self) -> Any:
        return self.input.element_spec()

    def get_fingerprint(self) -> dict[str, Any]:
        return {**super().get_fingerprint(), "reshuffle": self.reshuffle is not False}

    def get_properties(self) -> Properties:
        return Properties(
            partitioning=Partitioning.PUSH_DOWN,
            randomness=Randomness.create_for_shuffle(self.seed, self.reshuffle),
        )

    def stage(self) -> type[Stage]:
        return BufferShuffleStage


class BufferShuffleStage(BlockStage, RetainingStage):
    plan: BufferShuffle
    buffer: list[Any] = saved([], key="buffer")
    """The rows of `column_buffer`, with `None` for each element that it holds in columns."""
    position: int = saved(0, key="position")
    """The number of elements yielded."""
    ended: bool = saved(False, key="ended")
    """Whether the input has ended, and is closed."""
    _is_buffer_deferred = False
    """Whether the current save takes the buffer from a snapshot, and not from `get_state`."""

    def open_inputs(self) -> None:
        is_valid = len(self.buffer) < self.plan.buffer_size
        self.check_restored_state(is_valid, "buffer", "shorter than buffer_size", len(self.buffer))
        if not self.ended:
            self.open(self.plan.input)
        else:
            self.restore_closed_inputs([0])

    def start(self) -> None:
        self.key = derive_stream_key(self.plan, self.config, per_shard=True)
        self.slots = iter_random_values(self.key, self.position, self._compute_slots)
        self.column_buffer = ColumnBuffer(self.buffer)

    def _compute_slots(self, words: Words) -> Words:
        return _truncate_words(words) % np.uint64(self.plan.buffer_size)

    def get_buffered_elements(self) -> Collection[Any]:
        return self.column_buffer

    def get_state(self) -> dict[str, Any]:
        buffer = [] if self._is_buffer_deferred else list(self.column_buffer)
        return {**super().get_state(), "buffer": buffer}

    def save(self, writer: StateWriter) -> None:
        self._is_buffer_deferred = writer.should_defer(len(self.buffer))
        try:
            if self._is_buffer_deferred:
                buffer_snapshot = self.column_buffer.create_snapshot()
                writer.buffer_snapshots[self.prefix, "buffer"] = buffer_snapshot
            super().save(writer)
        finally:
            self._is_buffer_deferred = False

    def creates_columns(self) -> bool:
        return self.column_buffer.columnar_count > 0 or super().creates_columns()

    def can_read_blocks(self) -> bool:
        # Elements that exist as objects are shuffled faster by `poll`.
        is_columnar = self.creates_columns() and super().can_read_blocks()
        return is_columnar and not has_live_source(self.plan)

    def read_block(self, max_count: int) -> BlockResult:
        if max_count < _MIN_BLOCK_LENGTH and not self.column_buffer.columnar_count:
            return None
        if not self.ended:
            missing_count = self.plan.buffer_size - 1 - len(self.buffer)
            read_count = min(max_count, missing_count or max_count)
            block = self.input.read_block(read_count)
            if isinstance(block, Block):
                self.column_buffer.append_block(block)
                if missing_count:
                    return self.wait_after_block(block, read_count)
                return self._draw_block(block.row_count)
            if block is not END:
                return block
            self._end_input()
        return self._drain_block(min(max_count, len(self.buffer))) if self.buffer else END

    def _take_words(self, count: int) -> Words:
        """Return the random words of the next `count` elements, and advance past them."""
        indices = np.arange(self.position, self.position + count, dtype=np.uint64)
        self.position += count
        self.slots = iter_random_values(self.key, self.position, self._compute_slots)
        return generate_words(self.key, indices)

    def _draw_block(self, count: int) -> Block:
        """Draw as `poll` does for each of the `count` inputs that follow the full buffer."""
        capacity = self.plan.buffer_size - 1
        slots = self._compute_slots(self._take_words(count)).astype(np.int64)
        # Sorting these keys is several times faster than a stable `argsort` of the slots.
        index_bits = count.bit_length()
        keys = np.sort(slots << index_bits | np.arange(count))
        order = keys & ((1 << index_bits) - 1)
        slots = keys >> index_bits
        inputs = capacity + order
        is_replaced = slots != capacity
        # A slot that is drawn again holds the input of its previous draw.
        is_drawn_again = slots[1:] == slots[:-1]
        sources = np.append(slots[0], np.where(is_drawn_again, inputs[:-1], slots[1:]))
        drawn = np.empty_like(slots)
        drawn[order] = np.where(is_replaced, sources, inputs)
        is_retained = is_replaced & np.append(~is_drawn_again, True)
        return self.column_buffer.remove_slots(drawn, inputs[is_retained], slots[is_retained])

    def _drain_block(self, count: int) -> Block:
        """Draw as `poll` does after the input's end, where the last element fills each gap."""
        last_slots = range(len(self.buffer) - 1, len(self.buffer) - 1 - count, -1)
        sizes = np.arange(len(self.buffer), len(self.buffer) - count, -1).astype(np.uint64)
        slots = _truncate_words(self._take_words(count)) % sizes
        drawn = []
        sources: dict[int, int] = {}
        for slot, last_slot in zip(slots.tolist(), last_slots, strict=True):
            drawn.append(sources.get(slot, slot))
            sources[slot] = sources.get(last_slot, last_slot)
            sources.pop(last_slot, None)
        return self.column_buffer.remove_slots(
            np.array(drawn), np.fromiter(sources.values(), np.int64), np.fromiter(sources, np.int64)
        )

    def _end_input(self) -> None:
        self.ended = True
        self.retain_input(self.input)
        self.close_input(self.input)

    def poll(self) -> Iterator[Any]:
        start = 0
        while self.column_buffer.columnar_count:
            stop = start + (yield from self.next_slice())
            self.column_buffer.convert_to_rows(start, stop)
            start = stop
        buffer = self.buffer
        snapshots = self.column_buffer.snapshots
        if not self.ended:
            capacity = self.plan.buffer_size - 1
            slots = self.slots
            elements = self.input.poll()
            for element in elements if len(buffer) < capacity else ():
                if element is PENDING:
                    yield PENDING
                    continue
                buffer.append(element)
                if len(buffer) == capacity:
                    break
            for element in elements:
                if element is not PENDING:
                    if (slot := next(slots)) != capacity:
                        if snapshots:
                            snapshots.preserve_value(slot)
                        buffer[slot], element = element, buffer[slot]
                    self.position += 1
                yield element
            if not has_live_source(self.plan):  # A later run reads a live source again.
                self._end_input()
        words = iter_random_values(self.key, self.position, _truncate_words)
        while buffer:
            count = yield from self.next_slice()
            for size in range(len(buffer), max(0, len(buffer) - count), -1):
                slot = next(words) % size
                if snapshots:
                    snapshots.preserve_value(slot)
                    snapshots.preserve_value(size - 1)
                element = buffer[slot]
                buffer[slot] = buffer[-1]
                del buffer[-1]
                self.position += 1
                yield element

    def describe_position(self) -> str:
        return f"element {self.position - 1} of {self.plan.get_label()}"

    def get_runtime_settings(self) -> dict[str, Any]:
        return {"size": self.plan.buffer_size}

    def propagate_demand(self, min_count: float, max_count: float) -> None:
        if not self.ended:
            missing = self.plan.buffer_size - 1 - len(self.buffer)
            self.input.propagate_demand(min_count + missing, max_count + missing)


def _truncate_words(words: Words) -> Words:
    """Keep 60 bits, which Python divides faster. No buffer is long enough to show the bias."""
    return words >> np.uint64(4)
