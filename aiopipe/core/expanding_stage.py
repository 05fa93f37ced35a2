"""The base of stages that expand each input element to many, and emit those as blocks."""

from collections.abc import Iterator
from typing import Any, Final

from aiopipe.core.block_stage import BlockStage
from aiopipe.core.driver import END, PENDING
from aiopipe.elements.failure import Failure

LOADED: Final[Any] = object()
"""Signals that the stage holds rows for a block."""


class ExpandingStage(BlockStage):
    """Polls its input on behalf of `read_block`, which can neither yield nor raise.

    A subclass defines `iter_loads`. Its `read_block` calls `load_rows`, and its `poll` begins with
    `finish_load`.
    """

    _loads: Iterator[Any] | None = None
    """The generator of `iter_loads` between block reads, unless it is suspended at `PENDING`."""
    _suspended_load: tuple[Iterator[Any], Any] | None = None
    """That generator at a `PENDING` whose wait has not begun, and the object that it waits for."""
    _load_failure: Failure | None = None
    """The error of a load, until `poll` raises it."""
    _has_unreported_end = False
    """Whether the input ended during a wait. Polling it again could require another wait."""

    def start(self) -> None:
        self._load_failure = self.read_optional_field("error", None)
        is_valid = self._load_failure is None or type(self._load_failure) is Failure
        self.check_restored_state(is_valid, "error", "an error", self._load_failure)

    def get_state(self) -> dict[str, Any]:
        return {"error": self._load_failure} if self._load_failure else {}

    def iter_loads(self) -> Iterator[Any]:
        """Poll the input, and yield `LOADED`, `PENDING`, or `None` for the row path."""
        raise NotImplementedError

    def load_rows(self) -> Any:
        """Load the next rows. Return `LOADED`, or the result for `read_block` to return."""
        if self._suspended_load:
            return self._wait_for_load()
        if self._load_failure:
            return None
        if self._has_unreported_end:
            self._has_unreported_end = False
            return END
        loads = self._loads or self.iter_loads()
        signal = self._advance_load(loads)
        if signal is not PENDING:
            return signal
        self._suspended_load = (loads, self.context.blocked)
        self.context.blocked = None
        return self._wait_for_load()

    def finish_load(self) -> Iterator[Any]:
        """Switch to the row path: complete a suspended load, and raise the error of a load."""
        if self._suspended_load:
            yield from self._wait_for_load()
        self._loads = None
        self._has_unreported_end = False
        if failure := self._load_failure:
            self._load_failure = None
            failure.throw()

    def _advance_load(self, loads: Iterator[Any]) -> Any:
        self._loads = None
        try:
            signal = next(loads, END)
        except Exception as error:
            self._load_failure = Failure(error)
            return None
        if signal is LOADED:
            self._loads = loads
        return signal

    def _wait_for_load(self) -> Iterator[Any]:
        # This frame owns the generator during the wait, so a cancellation discards both.
        assert self._suspended_load
        loads, self.context.blocked = self._suspended_load
        self._suspended_load = None
        yield PENDING
        while (signal := self._advance_load(loads)) is PENDING:
            yield PENDING
        self._has_unreported_end = signal is END

    def creates_columns(self) -> bool:
        return False

    def can_read_blocks(self) -> bool:
        return True

    def release(self) -> None:
        self._loads = None
        self._suspended_load = None
