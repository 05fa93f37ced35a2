"""`window` with `key`: one sliding window for each key."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

from aiopipe.checkpoint.state import StateWriter
from aiopipe.core.call import Call
from aiopipe.core.driver import PENDING
from aiopipe.core.plan import Plan
from aiopipe.core.stage import Stage
from aiopipe.core.validators import argument, boolean, dataset, function, optional, positive
from aiopipe.elements.stacking import as_windows
from aiopipe.operators.batch.pad import check_collate
from aiopipe.operators.batch.window import SlidingWindow, SlidingWindowBuffer
from aiopipe.operators.keyed_state import KeyedEntry, KeyedState
from aiopipe.operators.keys import normalize_key


def make_window_plan(*arguments: Any, key: Any) -> Plan:
    """Return a `SlidingWindow` of `arguments`, or a `KeyedWindow` if there is a `key`."""
    return SlidingWindow(*arguments) if key is None else KeyedWindow(*arguments, key=key)  # type: ignore[misc]


class KeyedWindow(Plan):
    name = "Window"
    graph_name = "KeyedWindow"

    input: Plan = argument(dataset)
    size: int = argument(positive)
    shift: int | None = argument(optional(positive), default=None)
    stride: int = argument(positive, default=1)
    drop_remainder: bool = argument(boolean, default=False)
    collate: Callable[[list[Any]], Any] = argument(check_collate, default=as_windows)
    key: Any = argument(function, default=None)

    @functools.cached_property
    def unkeyed_plan(self) -> SlidingWindow:
        """The plan that applies to the elements of each key."""
        return SlidingWindow(
            self.input, self.size, self.shift, self.stride, self.drop_remainder, self.collate
        )

    def element_spec(self) -> Any:
        return self.unkeyed_plan.element_spec()

    def get_fingerprint(self) -> dict[str, Any]:
        return super().get_fingerprint() | self.unkeyed_plan.get_fingerprint()

    def stage(self) -> type[Stage]:
        return KeyedWindowStage


class _WindowEntry(KeyedEntry):
    __slots__ = ("buffer",)

    def __init__(self, key: Any, buffer: SlidingWindowBuffer) -> None:
        self.key = key
        self.buffer = buffer

    def get_saved_row(self) -> tuple[Any, ...]:
        return self.key, self.buffer.get_items(), self.buffer.get_skip_count()


class KeyedWindowStage(Stage):
    plan: KeyedWindow

    def start(self) -> None:
        self.windows = KeyedState(self, "windows", self._restore_entry, is_fifo=True)
        self.key = Call(self, self.plan.key, "key")
        self.collate = Call(self, self.plan.collate)

    def _restore_entry(self, key: Any, items: Any, skip_count: Any) -> _WindowEntry:
        self.check_restored_state(
            type(items) is list and len(items) < self.plan.unkeyed_plan.span + skip_count,
            "windows",
            "lists that are shorter than a window",
            items,
        )
        is_count = type(skip_count) is int and skip_count >= 0
        self.check_restored_state(is_count, "windows", "nonnegative skip counts", skip_count)
        return _WindowEntry(key, SlidingWindowBuffer(self.plan.unkeyed_plan, items, skip_count))

    def save(self, writer: StateWriter) -> None:
        # An upper bound, since counting the elements would take time for each key.
        self.windows.save(writer, len(self.windows.entries) * self.plan.unkeyed_plan.span)
        super().save(writer)

    def poll(self) -> Iterator[Any]:
        return self.collate.over(self._iter_windows())

    def _iter_windows(self) -> Iterator[Any]:
        windows = self.windows
        get_entry = windows.entries.get
        snapshots = windows.snapshots
        span = self.plan.unkeyed_plan.span
        for pair in self.key.pairs(self.input.poll()):
            if pair is PENDING:
                yield PENDING
                continue
            element, key = pair
            try:
                entry = get_entry(key) or self._get_or_create_entry(normalize_key(key))
            except Exception as error:
                raise self.blame(error)
            if snapshots:
                windows.preserve_row(entry)
            buffer = entry.buffer
            buffer.add_item(element)
            if not buffer.missing_count:
                if snapshots:
                    windows.preserve(entry)
                window = buffer.pop_window()
                if buffer.missing_count == span:
                    windows.remove(entry)  # It equals a new entry.
                yield window
            elif buffer.missing_count == span:  # It has skipped the inputs between two windows.
                windows.remove(entry)
        if self.plan.drop_remainder:
            windows.entries.clear()
        while windows.entries:
            yield from self.next_slice()
            entry = windows.get_oldest()
            if entry.buffer:
                windows.preserve(entry)
                yield entry.buffer.pop_window()
            else:
                windows.remove(entry)

    def _get_or_create_entry(self, key: Any) -> _WindowEntry:
        return self.windows.entries.get(key) or self.windows.add(
            _WindowEntry(key, SlidingWindowBuffer(self.plan.unkeyed_plan, [], 0))
        )

    def propagate_demand(self, min_count: float, max_count: float) -> None:
        self.input.propagate_demand(min_count, math.inf)
