"""The store of per-key state: normalized keys, timers for expiry, and the stored form.

A stage creates a `KeyedState` in `start`, and calls its `save` from its own. The stored form is a
list with one row per key, so memory and checkpoints are proportional to the number of live keys.

A large store is encoded by another thread while the stage continues. The stage must therefore
obtain an entry from `get_for_update`, or call `preserve`, before it mutates the entry.
"""

import contextlib
import heapq
import itertools
import math
import weakref
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

from aiopipe.checkpoint.state import StateWriter
from aiopipe.core.stage import Stage
from aiopipe.operators.keyed_snapshot import KeyedSnapshot
from aiopipe.operators.keys import normalize_key

_VALUES_PER_CHUNK = 512  # A stage that updates an entry may have to wait for one chunk.


class KeyedEntry:
    """The state of one key. A subclass sets `key`, and `KeyedState.add` sets the other slots."""

    __slots__ = ("creation_index", "due_time", "key", "queued_time")

    key: Any
    due_time: float
    """The time of the entry's timer, or infinity if it has none. Timers are not saved."""
    queued_time: float
    """The time under which the entry is in the heap: a lower bound of `due_time`."""
    creation_index: int

    def get_saved_row(self) -> Sequence[Any]:
        """Return the key, followed by the values to save. Another thread may call it."""
        raise NotImplementedError


class KeyedState[E: KeyedEntry]:
    """The entries of a stage by normalized key, in order of creation.

    Args:
        stage: The stage that is starting.
        field: The checkpoint key of the rows.
        restore_entry: Creates an entry from the items of a saved row. It may reject them with
            `TypeError`, `ValueError` or `LookupError`.
        is_fifo: Whether `get_oldest` must take constant time, which costs memory.

    Raises:
        CheckpointError: If a saved row is invalid, or two have the same key.
    """

    def __init__(
        self, stage: Stage, field: str, restore_entry: Callable[..., E], *, is_fifo: bool = False
    ) -> None:
        self.entries: dict[Any, E] = OrderedDict() if is_fifo else {}
        self.timers: list[tuple[float, int, int, E]] = []
        """A heap. No entry is due before `timers[0][0]`."""
        self.snapshots: list[weakref.ref[KeyedSnapshot]] = []
        """The unfinished saves. While there is none, `preserve` may be skipped."""
        self.element_count = 0
        """The number of elements in the entries. A stage that calls `get_elements` updates it."""
        self._prefix = stage.prefix
        self._field = field
        self._counter = itertools.count()
        rows = stage.read_saved_field(field, [])
        # A malformed or duplicate row makes `entries` shorter than `rows`.
        with contextlib.suppress(TypeError, ValueError, LookupError):
            for row in rows:
                if type(row) in (tuple, list):
                    self.add(restore_entry(normalize_key(row[0]), *row[1:]))
        stage.check_restored_state(
            len(self.entries) == len(rows), field, "a list of valid rows with distinct keys", rows
        )

    def get_for_update(self, key: Any) -> E | None:
        """Return the entry of the normalized `key`, which the caller may then mutate."""
        entry = self.entries.get(key)
        if self.snapshots and entry is not None:
            self.preserve(entry)
        return entry

    def get_oldest(self) -> E:
        """Return the entry that was added first. The store must not be empty."""
        return next(iter(self.entries.values()))

    def add(self, entry: E) -> E:
        """Add and return an entry, without a timer. Its key must be normalized and absent."""
        self.entries[entry.key] = entry
        entry.creation_index = next(self._counter)
        entry.due_time = entry.queued_time = math.inf
        return entry

    def remove(self, entry: E) -> None:
        """Remove `entry` and cancel its timer. The caller may then mutate its values."""
        if self.snapshots:
            self.preserve(entry)
        del self.entries[entry.key]
        entry.due_time = math.inf

    def set_timer(self, entry: E, due_time: float) -> None:
        """Replace the timer of `entry`. Postponing takes constant time, and infinity cancels."""
        entry.due_time = due_time
        if due_time < entry.queued_time:
            entry.queued_time = due_time
            heapq.heappush(
                self.timers, (due_time, entry.creation_index, next(self._counter), entry)
            )

    def iter_due(self, time: float) -> Iterator[E | None]:
        """Yield the entries that are due by `time`, by due time and then by creation.

        An entry is yielded until the caller removes it or postpones its timer. `None` is yielded
        after each heap operation, so that the caller can limit its work per time slice.
        """
        timers = self.timers
        while timers and timers[0][0] <= time:
            queued_time, creation_index, sequence_number, entry = timers[0]
            if queued_time != entry.queued_time:  # An earlier timer has replaced this item.
                heapq.heappop(timers)
            elif queued_time == entry.due_time:
                if self.snapshots:
                    self.preserve(entry)
                yield entry
                due_time = entry.due_time
                if due_time > queued_time and timers[0][2] == sequence_number:
                    # It was removed or postponed, which is common enough to save a step.
                    entry.queued_time = due_time
                    if due_time == math.inf:
                        heapq.heappop(timers)
                    else:
                        item = (due_time, creation_index, sequence_number, entry)
                        heapq.heapreplace(timers, item)
                continue
            elif entry.due_time == math.inf:
                entry.queued_time = math.inf
                heapq.heappop(timers)
            else:
                entry.queued_time = entry.due_time
                heapq.heapreplace(timers, (entry.due_time, creation_index, sequence_number, entry))
            yield None

    def remove_expired(self, time: float, max_step_count: int = 1024) -> None:
        """Remove entries that are due by `time`. If there are very many, some remain."""
        for entry in itertools.islice(self.iter_due(time), max_step_count):
            if entry is not None:
                self.remove(entry)

    def preserve(self, entry: E) -> None:
        """Make the unfinished saves independent of later mutations of `entry`."""
        for reference in self.snapshots[:]:  # Another thread may drop a snapshot.
            if keyed_snapshot := reference():
                keyed_snapshot.preserve_entry(entry)

    def preserve_row(self, entry: E) -> None:
        """Like `preserve`, before a change that neither mutates nor releases an element.

        It copies no element, and requires that `entry.get_saved_row` copies its lists.
        """
        for reference in self.snapshots[:]:
            if keyed_snapshot := reference():
                keyed_snapshot.preserve_row(entry)

    def save(self, writer: StateWriter, value_count: int = 0) -> None:
        """Write the rows. `value_count` is the number of elements in them, if they hold any."""
        entries = dict.values(self.entries)  # An `OrderedDict` would look up each key.
        value_count = max(value_count, len(entries))
        if writer.should_defer(value_count):
            keyed_snapshot = KeyedSnapshot(entries)
            keyed_snapshot.chunk_length = max(1, _VALUES_PER_CHUNK * len(entries) // value_count)
            writer.buffer_snapshots[self._prefix, self._field] = keyed_snapshot
            self.snapshots.append(weakref.ref(keyed_snapshot, self.snapshots.remove))
        else:
            writer.write(self._prefix, self._field, [entry.get_saved_row() for entry in entries])

    def get_elements(self, get_entry_elements: Callable[[E], Iterable[Any]]) -> Collection[Any]:
        """Return a view for `Stage.get_buffered_elements`, whose length is `element_count`."""
        return _ElementView(self.element_count, self.entries, get_entry_elements)

    def get_rows(self) -> Collection[Any]:
        """Like `get_elements`, for entries that hold no elements: each row counts as one."""
        return _ElementView(len(self.entries), self.entries, lambda entry: [entry.get_saved_row()])


class _ElementView(Collection[Any]):
    def __init__(
        self, length: int, entries: dict[Any, Any], get_elements: Callable[[Any], Iterable[Any]]
    ) -> None:
        self._length = length
        self._entries = entries
        self._get_elements = get_elements

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        entries = list(dict.values(self._entries))
        return itertools.chain.from_iterable(map(self._get_elements, entries))

    def __contains__(self, element: object) -> bool:
        return element in iter(self)
