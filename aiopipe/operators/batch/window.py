"""`window`: sliding windows by count."""

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from aiopipe.core.block_stage import BlockResult, BlockStage
from aiopipe.core.call import Call
from aiopipe.core.cardinality import Cardinality, map_finite_cardinality
from aiopipe.core.driver import END, PENDING
from aiopipe.core.plan import AccessLevel, Plan, StageFactory, if_selected
from aiopipe.core.properties import Properties
from aiopipe.core.stage_config import StageConfig
from aiopipe.core.validators import argument, boolean, dataset, optional, positive
from aiopipe.elements.failure import Failure
from aiopipe.elements.stacking import as_windows, get_collated_spec, stack
from aiopipe.elements.structure import SCALAR_TYPES
from aiopipe.indexing.blocks import Block, RowBlock
from aiopipe.indexing.table import Table
from aiopipe.operators.batch.pad import check_collate
from aiopipe.operators.batch.window_blocks import WindowBlockBuffer
from aiopipe.operators.batch.window_copies import WindowCopier, update_window_copier
from aiopipe.operators.batch.window_table import TableWindowStage
from aiopipe.sources.arrays import stores_arrays

_MAX_LAYOUT_CHANGES = 16  # Each converts the buffer twice, so many are slower than the row path.
_MIN_BLOCK_STEP = 32  # A single window with fewer new rows is stacked faster from rows.


class SlidingWindow(Plan):
    name = graph_name = "Window"

    input: Plan = argument(dataset)
    size: int = argument(positive)
    shift: int | None = argument(optional(positive), default=None)
    stride: int = argument(positive, default=1)
    drop_remainder: bool = argument(boolean, default=False)
    collate: Callable[[list[Any]], Any] = argument(check_collate, default=as_windows)

    @property
    def span(self) -> int:
        """The number of inputs from the first element of a full window to its last."""
        return (self.size - 1) * self.stride + 1

    @property
    def step(self) -> int:
        return self.shift or self.size

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.size, self.step, self.stride

    @property
    def overlaps(self) -> bool:
        """Whether an element can be in more than one window."""
        return math.lcm(self.step, self.stride) < self.span

    def create_input_tables(self, config: StageConfig) -> list[Table]:
        return super().create_input_tables(
            config._replace(is_repeated=config.is_repeated or self.overlaps)
        )

    def cardinality(self) -> Cardinality:
        min_span = self.span if self.drop_remainder else 1
        return map_finite_cardinality(
            self.input.cardinality(), lambda count: max(0, (count - min_span) // self.step + 1)
        )

    def element_spec(self) -> Any:
        row_count = self.size if self.drop_remainder else None
        return get_collated_spec(self.collate, self.input.element_spec(), row_count)

    def get_fingerprint(self) -> dict[str, Any]:
        return {**super().get_fingerprint(), "shift": self.step}

    def get_access_level(self) -> AccessLevel:
        return (
            AccessLevel.INDEXED
            if self.input.get_access_level() is AccessLevel.STORED
            else AccessLevel.NONE
        )

    def get_properties(self) -> Properties:
        return Properties(is_positional=True)

    def stage(self) -> StageFactory:
        return (
            TableWindowStage
            if stores_arrays(self.input)
            else if_selected(TableWindowStage, WindowStage)
        )


class SlidingWindowBuffer:
    """The inputs of the open windows of one stream or key. A `Failure` counts as an input."""

    __slots__ = (
        "_collate",
        "_copy_window",
        "_head",
        "_items",
        "_last_failure_index",
        "_overlaps",
        "_span",
        "_step",
        "_stride",
        "missing_count",
    )

    def __init__(self, plan: SlidingWindow, items: list[Any], skip_count: int) -> None:
        self._span = plan.span
        self._step = plan.step
        self._stride = plan.stride
        self._collate = plan.collate
        self._overlaps = plan.overlaps
        self._copy_window: WindowCopier | None = None
        self._items = items
        self._head = 0
        """The start of the next window. Deleting after each window would take O(span) time."""
        self._last_failure_index = len(items) - 1
        self.missing_count = self._span - len(items) + skip_count
        """The number of inputs that the next full window still needs."""
        for item in items:
            if self._overlaps and type(item) is not Failure:
                self._copy_window = update_window_copier(self._copy_window, item, self._collate)

    def get_items(self) -> list[Any]:
        return self._items[self._head :]

    def get_skip_count(self) -> int:
        """Return how many inputs remain to be discarded, if the shift exceeds the span."""
        return max(0, self.missing_count - self._span)

    def add_item(self, item: Any) -> None:
        if self.missing_count <= self._span:
            if type(item) is Failure:
                self._last_failure_index = len(self._items)
            elif self._overlaps and type(item) not in SCALAR_TYPES:
                self._copy_window = update_window_copier(self._copy_window, item, self._collate)
            self._items.append(item)
        self.missing_count -= 1

    def iter_full_windows(self, items: Iterator[Any]) -> Iterator[Any]:
        """Add each of `items`, and yield each window that becomes full. It forwards `PENDING`."""
        for item in items:
            if type(item) in SCALAR_TYPES and self.missing_count <= self._span:
                self._items.append(item)  # The most common case of `add_item`, without a call.
                self.missing_count -= 1
            elif item is PENDING:
                yield PENDING
                continue
            elif type(item) is dict and self._copy_window and self.missing_count <= self._span:
                for value in item.values():  # Every copier isolates a dict of scalars.
                    if type(value) not in SCALAR_TYPES:
                        self.add_item(item)
                        break
                else:
                    self._items.append(item)
                    self.missing_count -= 1
            else:
                self.add_item(item)
            if not self.missing_count:
                yield self.pop_window()

    def pop_window(self) -> list[Any]:
        """Advance by one step, and return the window that was next or raise its first error."""
        items = self._items
        head = self._head
        window = items[head :: self._stride]
        may_have_failure = self._last_failure_index >= head
        self.missing_count += self._step
        head += self._step
        if 2 * head >= len(items):
            del items[:head]
            self._last_failure_index -= head
            head = 0
        self._head = head
        if may_have_failure:
            for item in window:
                if type(item) is Failure:
                    item.throw()
        return window if self._copy_window is None else self._copy_window(window)

    def __bool__(self) -> bool:
        return self._head < len(self._items)


class WindowStage(BlockStage):
    plan: SlidingWindow

    def start(self) -> None:
        plan = self.plan
        items = self.read_saved_field("buffer", [])
        self._buffer = SlidingWindowBuffer(plan, items, self.read_saved_field("owed", 0))
        self.check_restored_state(
            self._buffer.missing_count > 0, "buffer", "shorter than a window", items
        )
        self._block_buffer: WindowBlockBuffer | None = None
        """It replaces `_buffer` during block reads."""
        self._unread_rows: deque[Any] = self.read_optional_field("unread", deque())
        """The rest of a block read that met another layout. The row path takes them first."""
        self._layout_change_count = 0
        self._has_one_position = False
        """Whether the unread rows all have the input's position."""
        self._is_stackable = plan.step <= plan.span and (
            plan.collate is as_windows or plan.collate is stack
        )
        self.collate = Call(self, plan.collate)

    def get_state(self) -> dict[str, Any]:
        state = {
            "buffer": self._get_window_rows(),
            "owed": self._buffer.get_skip_count(),
            **super().get_state(),
        }
        return {**state, "unread": self._unread_rows} if self._unread_rows else state

    def _get_window_rows(self) -> list[Any]:
        return self._block_buffer.get_rows() if self._block_buffer else self._buffer.get_items()

    def get_buffered_elements(self) -> list[Any]:
        return [*self._get_window_rows(), *self._unread_rows]

    def poll(self) -> Iterator[Any]:
        plan = self.plan
        if plan.collate is stack and plan.step >= _MIN_BLOCK_STEP and self.can_read_blocks():
            return self._poll_blocks()
        return self._poll_rows()

    def _poll_blocks(self) -> Iterator[Any]:
        """Stack each window from blocks. A window for which that fails takes the row path."""
        while self.can_read_blocks():
            for _ in range((yield from self.next_slice())):
                result = self._read_windows(1)
                if isinstance(result, Block):
                    yield from result.iter_rows()
                elif result is END:
                    return
                elif result is not None:
                    yield from result
                else:
                    for window in self._poll_rows():
                        yield window
                        if window is not PENDING:
                            break
                    else:
                        return
        yield from self._poll_rows()

    def _poll_rows(self) -> Iterator[Any]:
        self._switch_to_rows()
        items = self.input.outcomes()
        if self._unread_rows:
            items = itertools.chain(self._pop_unread_rows(), items)
        full_windows = self._buffer.iter_full_windows(items)
        return self.collate.over(itertools.chain(full_windows, self._iter_short_windows()))

    def _pop_unread_rows(self) -> Iterator[Any]:
        while self._unread_rows:
            yield self._unread_rows.popleft()

    def _iter_short_windows(self) -> Iterator[Any]:
        buffer = self._buffer
        while buffer and not self.plan.drop_remainder:
            yield from self.next_slice()
            yield buffer.pop_window()

    def creates_columns(self) -> bool:
        return False

    def describe_position(self) -> str | None:
        distance = 0 if self._has_one_position else len(self._unread_rows)
        return self.input.describe_earlier_position(distance)

    def can_read_blocks(self) -> bool:
        return self._is_stackable and super().can_read_blocks()

    def read_block(self, max_count: int) -> BlockResult:
        return self._read_windows(max_count)  # `poll` must bypass the metered `read_block`.

    def _read_windows(self, max_count: int) -> BlockResult:
        buffer = self._block_buffer or self._switch_to_blocks()
        if buffer is None:
            return None
        required_count = buffer.count_required_rows(max_count)
        read_input = self.input.read_block
        while buffer.row_count < required_count:
            result = read_input(required_count - buffer.row_count)
            if not isinstance(result, Block):
                if buffer.has_full_window():
                    break  # A checkpoint in a wait must not find a full window here.
                return None if result is END and not self.plan.drop_remainder else result
            if not buffer.add_block(result):
                self._layout_change_count += 1
                is_stable = self._layout_change_count < _MAX_LAYOUT_CHANGES
                self._is_stackable = buffer.has_layout() and is_stable
                self._has_one_position = result.has_one_position
                self._switch_to_rows()
                return None
        return buffer.pop_windows()

    def _switch_to_blocks(self) -> WindowBlockBuffer | None:
        has_row_state = self._unread_rows or self.collate.pending_args
        if has_row_state or self._buffer.get_skip_count() or not self._is_stackable:
            return None
        buffer = WindowBlockBuffer(self.plan)
        if self._buffer and not buffer.add_block(RowBlock(self._buffer.get_items())):
            return None
        self._buffer = SlidingWindowBuffer(self.plan, [], 0)
        self._block_buffer = buffer
        return buffer

    def _switch_to_rows(self) -> None:
        if self._block_buffer:
            rows = self._block_buffer.get_rows()
            self._block_buffer = None
            self._buffer = SlidingWindowBuffer(self.plan, rows[: self.plan.span - 1], 0)
            self._unread_rows.extend(rows[self.plan.span - 1 :])

    def propagate_demand(self, min_count: float, max_count: float) -> None:
        missing_count = self._buffer.missing_count
        if self._block_buffer:
            missing_count -= self._block_buffer.row_count
        step = self.plan.step
        self.input.propagate_demand(
            missing_count + (min_count - 1) * step, missing_count + (max_count - 1) * step
        )
