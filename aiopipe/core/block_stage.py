"""Block reads: the protocol by which a consumer takes many elements from a stage in one call.

A block read changes a stage's state exactly as polling for as many elements would. A checkpoint
therefore does not show which was used, and a consumer may alternate between them.
"""

import time
from collections.abc import Callable, Iterator
from typing import Any, TypeGuard

from aiopipe.core.driver import END
from aiopipe.core.stage import MeteredStage, Stage, saved
from aiopipe.indexing.blocks import Block, TableBlock
from aiopipe.indexing.index_map import INDEX_CHUNK_SIZE, NO_INDICES, Indices
from aiopipe.indexing.table import Table

type BlockResult = Block | Iterator[Any] | None
"""The result of a block read. A stage returns its input's result unchanged unless it is a `Block`.

- A `Block`: at least one element.
- `END`: the stream has ended.
- An iterator of `PENDING`: the stage must load data. Run it with `yield from`, then read again.
- `None`: the next element or error needs the row path, so call `poll`.

A stage that has gathered elements may emit them instead of one of the last three results, which the
next read repeats. A consumer therefore follows a block of fewer than `max_count` windows with
another read before it awaits anything else: the discarded wait may belong to a started call.

A block read never raises an element's error, so only the row path has to count and drop errors.
"""


class BlockStage(Stage):
    """A stage that can support block reads. A subclass overrides `read_block`."""

    input: BlockStage

    def creates_columns(self) -> bool:
        """Return whether its blocks can have a `get_block_factory`. By default, an input's can."""
        return any(
            isinstance(stage, BlockStage) and stage.creates_columns() for stage in self.inputs
        )

    def wait_after_block(self, block: Block, max_count: int) -> Iterator[Any]:
        """Return the result of a read that has consumed `block` and emits nothing.

        It lets the event loop run, except after a short block, which another read must follow.
        """
        return self.next_slice() if block.row_count == max_count else iter(())

    def can_read_blocks(self) -> bool:
        """Return whether `read_block` may be called. By default, all inputs must support it.

        It may become false once the stage has seen elements that need the row path. Later block
        reads remain valid.
        """
        return all(map(supports_block_reads, self.inputs))

    def read_block(self, max_count: int) -> BlockResult:
        """Emit at most `max_count` elements. By default they are the input's.

        The call invalidates the generators that `poll` has returned.
        """
        return self.input.read_block(max_count)


class _MeteredBlockStage(MeteredStage):
    def read_block(self, max_count: int) -> BlockResult:
        # No trace span is recorded, because a small block takes only microseconds.
        start_time = time.perf_counter()
        result: BlockResult = super().read_block(max_count)  # type: ignore[misc]
        self.metrics.polled += time.perf_counter() - start_time
        if isinstance(result, Block):
            self.metrics.elements += result.row_count
        elif result is not None and result is not END:
            return self.metrics.measure(result, self)
        return result


BlockStage.metered_mixin = _MeteredBlockStage


def supports_block_reads(stage: Stage) -> TypeGuard[BlockStage]:
    return isinstance(stage, BlockStage) and stage.can_read_blocks()


class TableStage(BlockStage):
    """Reads its plan's table through the index map. The plan's inputs get no stages."""

    is_passive = True
    position: int = saved(0, key="position")
    """The next read position in the index map."""
    _resolved: tuple[int, Table, Indices] | None = None
    """A read position, and the table and indices from there on. Resolving per block is slow."""

    def open_inputs(self) -> None:
        self.table: Table = self.create_table()
        self.index_map = self.config.index_map.bound_length(self.plan.get_known_length())

    def create_table(self) -> Table:
        return self.plan.create_table(self.config)  # type: ignore[no-any-return]

    def poll(self) -> Iterator[Any]:
        return self.iter_remaining(self.table.read_rows)

    def iter_remaining(self, read_rows: Callable[[Indices], Iterator[Any]]) -> Iterator[Any]:
        """Yield the results of `read_rows` for the remaining indices."""
        while True:
            slice_size = yield from self.next_slice()
            next_positions, indices = self.index_map.read_indices(self.position, slice_size)
            if not next_positions:
                return
            for self.position, row in zip(next_positions, read_rows(indices), strict=True):
                yield row

    def can_read_blocks(self) -> bool:
        return self.table.is_stackable

    def read_block(self, max_count: int) -> BlockResult:
        start, table, resolved = self._resolved or (self.position, self.table, NO_INDICES)
        offset = self.position - start
        indices = resolved[offset : offset + max_count]
        if len(indices) < max_count:
            unresolved = self.index_map.get_indices(self.position, max(max_count, INDEX_CHUNK_SIZE))
            if not len(unresolved):
                return END  # type: ignore[no-any-return]
            table, resolved = self.table.resolve_indices(unresolved)
            self._resolved = (self.position, table, resolved)
            indices = resolved[:max_count]
        row_count = table.count_stackable(indices)
        if row_count < len(indices):
            indices = indices[:row_count]
        self.position += row_count
        return TableBlock(table, indices) if row_count else None

    def describe_position(self) -> str:
        return self._format_position(self.position)

    def _format_position(self, position: int) -> str:
        return f"element {self.index_map.get_previous_index(position)} of {self.label}"

    def get_position_tracker(self) -> tuple[Callable[[], Any], Callable[[Any], str | None]]:
        return lambda: self.position, self._format_position
