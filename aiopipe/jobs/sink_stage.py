"""The last stage of every job, which a final `ignore_errors` replaces.

An element's error that stops a job is raised again by each rerun. Since the pipeline has the same
stages with `ignore_errors` added at its end, the job can then resume from its checkpoint.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from aiopipe.core.block_stage import BlockStage, supports_block_reads
from aiopipe.core.change_rules import ChangeRules
from aiopipe.core.driver import END, PENDING
from aiopipe.core.plan import Plan
from aiopipe.core.stage import Stage
from aiopipe.core.validators import argument
from aiopipe.formats.block_columns import read_named_columns
from aiopipe.indexing.blocks import Block
from aiopipe.jobs.failure_log import FailureLog
from aiopipe.operators.transform.ignore_errors import IgnoreErrors, IgnoreErrorsStage

_MIN_BLOCK_ROWS = 8  # After a smaller block, the row path is likely to be faster.
_ROWS_PER_POLL = 256  # Amortizes a switch to the row path.


class _NeverRaised(Exception):
    pass


class BlockElement(NamedTuple):
    """What `Write` yields in place of a block's elements. An exact type is the fastest to test."""

    block: Block


class Write(IgnoreErrors):
    name = graph_name = "Write"
    change_rules = ChangeRules(optional_inputs=(IgnoreErrors.name,))

    failures: FailureLog | None = argument(default=None, tuning=True)
    """Receives each error that is not ignored."""
    max_block_rows: int | None = argument(default=None, tuning=True)
    """If it is set, the stage may yield a `BlockElement` for up to this many elements."""

    def get_label(self) -> str:
        return "the job" if self.types == (_NeverRaised,) else super().get_label()

    def stage(self) -> type[Stage]:
        if self.failures:  # A dead letter has the exact position of its element.
            return DeadLetterStage
        return BlockWriteStage if self.max_block_rows else super().stage()


class BlockWriteStage(IgnoreErrorsStage):
    plan: Write
    _has_named_columns: bool | None = None
    """Whether the first block had columns that an output can encode."""

    def poll_input(self) -> Iterator[Any]:
        # The element after consecutive failures is saved, so it must not be a block.
        needs_rows = self.plan.max_consecutive or self.streak or self._has_named_columns is False
        if needs_rows or not supports_block_reads(self.input):
            return self.input.poll()
        return self._poll_blocks(self.input)

    def describe_earlier_position(self, distance: int) -> str | None:
        return self.input.describe_earlier_position(distance)

    def _poll_blocks(self, source: BlockStage) -> Iterator[Any]:
        assert self.plan.max_block_rows
        while self._has_named_columns is not False and source.can_read_blocks():
            # The first read is of one element, since no short block of windows may be yielded.
            is_first_read = self._has_named_columns is None
            result = source.read_block(1 if is_first_read else self.plan.max_block_rows)
            if result is END:
                return
            if isinstance(result, Block):
                if is_first_read:
                    self._has_named_columns = read_named_columns(result) is not None
                if self.metrics:
                    self.metrics.elements += result.row_count - 1
                yield BlockElement(result)
                yield from self.next_slice()
                if is_first_read or result.row_count >= _MIN_BLOCK_ROWS:
                    continue
            elif result is not None:
                yield from result
                continue
            remaining_count = _ROWS_PER_POLL
            for element in source.poll():
                yield element
                remaining_count -= element is not PENDING
                if not remaining_count:
                    break
            else:
                return
        yield from source.poll()


class DeadLetterStage(IgnoreErrorsStage):
    plan: Write

    def start(self) -> None:
        super().start()
        assert self.plan.failures
        self._failures = self.plan.failures
        if self._failures.policy.max_consecutive:
            self.context.runtime.orders_failures = True

    def poll(self) -> Iterator[Any]:
        while True:
            try:
                yield from super().poll()
                return
            except Exception as error:
                if not self._failures.add_stage_failure(error):
                    raise
            yield from self.next_slice()


def append_sink_stage(plan: Plan, failures: FailureLog | None, max_block_rows: int | None) -> Plan:
    if isinstance(plan, IgnoreErrors):
        return Write(
            plan.input,
            plan.types,
            plan.on_error,
            max_consecutive=plan.max_consecutive,
            failures=failures,
            max_block_rows=max_block_rows,
        )
    return Write(plan, (_NeverRaised,), failures=failures, max_block_rows=max_block_rows)
