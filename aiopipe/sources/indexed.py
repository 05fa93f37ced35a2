"""Random-access sources: ranges and sequences."""

import functools
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from aiopipe.core.block_stage import TableStage
from aiopipe.core.cardinality import INFINITE, Cardinality
from aiopipe.core.fusion import flatten_chunks
from aiopipe.core.introspection import get_function_name
from aiopipe.core.plan import AccessLevel, Plan, StageFactory, if_selected
from aiopipe.core.properties import ElementErrors, Properties
from aiopipe.core.runtime import Runtime
from aiopipe.core.stage import Stage, saved
from aiopipe.core.stage_config import StageConfig
from aiopipe.core.validators import argument, boolean, integer
from aiopipe.elements.fingerprint import hash_sample, sample_value
from aiopipe.elements.isolation import copy_element, select_copier
from aiopipe.elements.nested import WindowItems
from aiopipe.elements.spec import Spec, get_value_spec, merge_specs
from aiopipe.elements.structure import SCALAR_TYPES
from aiopipe.elements.tensors import is_tensor
from aiopipe.indexing.index_map import INT64_LIMIT, Affine, IndexMap, Indices
from aiopipe.indexing.table import Table
from aiopipe.integrations.source_adapters import HuggingFaceRowCache, get_subset_indices
from aiopipe.sources.appended_rows import APPENDED_ROWS_RULES, RANGE_RULES, Appendable
from aiopipe.sources.arrays import ArrayTable, get_array_row_spec
from aiopipe.sources.content_checksum import compute_items_checksum, has_mutable_items, is_immutable
from aiopipe.sources.position_counter import PositionCounter
from aiopipe.sources.protocols import Inlinable, InMemorySource, IterableSource
from aiopipe.sources.read_log import ReadLog

_BUILT_IN_SEQUENCES = (list, tuple, str, bytes)
_DATA_TYPES = (list, tuple, np.ndarray, Sequence)  # Concrete types first: an ABC check is slow.


class Range(Plan, Inlinable):
    name = graph_name = "Range"
    change_rules = RANGE_RULES

    start: int = argument(integer)
    stop: int = argument(integer)
    step: int = argument(integer)

    def validate_arguments(self) -> None:
        if self.step == 0:
            raise ValueError("range: step must not be zero, got 0")

    def cardinality(self) -> int:
        return max(0, -((self.start - self.stop) // self.step))

    def element_spec(self) -> Spec:
        return Spec(np.int64, ())

    def get_label(self) -> str:
        values = repr(range(self.start, self.stop, self.step))
        return f"range({self.stop})" if (self.start, self.step) == (0, 1) else values

    __repr__ = get_label

    def get_access_level(self) -> AccessLevel:
        return AccessLevel.STORED

    def create_table(self, config: StageConfig) -> Table:
        return RangeTable(self.start, self.step, self.cardinality())

    def get_slice(self, position: int, max_count: int) -> Sequence[int]:
        return range(self.start, self.stop, self.step)[position : position + max_count]

    def get_scalar_items(self, max_length: int) -> range | None:
        is_short = self.cardinality() <= max_length
        return range(self.start, self.stop, self.step) if is_short else None

    def stage(self) -> StageFactory:
        return if_selected(TableStage, SequenceSliceStage)


class Count(Plan):
    name = graph_name = "Count"

    start: int = argument(integer, default=0)
    step: int = argument(integer, default=1)

    def cardinality(self) -> Cardinality:
        return INFINITE

    def element_spec(self) -> Spec:
        return Spec(np.int64, ())

    def get_access_level(self) -> AccessLevel:
        return AccessLevel.STORED

    def create_table(self, config: StageConfig) -> Table:
        return RangeTable(self.start, self.step, None)

    def get_slice(self, position: int, max_count: int) -> Sequence[int]:
        step = self.step
        start = self.start + position * step
        return range(start, start + max_count * step, step) if step else [start] * max_count

    def stage(self) -> StageFactory:
        return if_selected(TableStage, SequenceSliceStage)


class RangeTable(Table):
    def __init__(self, start: int, step: int, length: int | None) -> None:
        self._values = Affine(start, step)
        self.is_stackable = self.is_numeric = (
            length is not None and abs(start) + abs(step) * max(1, length) < INT64_LIMIT
        )

    def read_rows(self, indices: Indices) -> Iterator[Any]:
        values: list[int] = self._values(indices).tolist()
        return iter(values)

    def read_columns(self, indices: Indices) -> Any:
        # The table is stackable only if nothing overflows, so the check in `Affine` is redundant.
        return np.asarray(indices, np.int64) * self._values.step + self._values.offset


class SequenceUsage:
    """The mutable record that all iterators of one `FromSequence` share."""

    iterator_count = 0
    """The number of iterators that have opened the sequence."""
    sampled_length = -1
    sample: Any = None


class FromSequence(InMemorySource, IterableSource, Appendable, Inlinable):
    name = graph_name = "FromSequence"
    method = "from_iterable"
    change_rules = APPENDED_ROWS_RULES
    checksum_hint = "; if only values differ, pass verify=False to from_iterable"

    items: Any = argument()
    verify: bool = argument(boolean, default=True, tuning=True)

    @functools.cached_property
    def usage(self) -> SequenceUsage:
        return SequenceUsage()

    def cardinality(self) -> int:
        return len(self.items)

    def element_spec(self) -> Any:
        if isinstance(self.items, np.ndarray):
            return get_array_row_spec(self.items)
        if isinstance(self.items, WindowItems):
            return merge_specs(map(get_value_spec, self.items))
        return Spec()

    def get_sample(self) -> Any:
        """Return a sample of the items, taken before any function could mutate them.

        An object that only has `__getitem__` is not sampled: that would run its code for elements
        that were not requested, and random augmentation never gives the same sample twice. A subset
        of such an object is identified by its row indices.
        """
        usage = self.usage
        items = self.items
        length = len(items)
        if length != usage.sampled_length:
            is_data = isinstance(items, _DATA_TYPES) or is_tensor(items)
            usage.sample = sample_value(items if is_data else get_subset_indices(items))
            usage.sampled_length = length
        return usage.sample

    def get_data(self) -> Any:
        return self.items

    def requires_checksum(self) -> bool:
        return self.verify

    def compute_data_checksum(self, excluded: Any = None) -> int:
        return compute_items_checksum(self.items, excluded)

    def was_mutated_by_consumer(self) -> bool:
        if not (self.usage.iterator_count and has_mutable_items(self.items)):
            return False
        return hash_sample(sample_value(self.items)) != hash_sample(self.get_sample())

    def find_exposed_items(self, runtime: Runtime) -> list[Any]:
        items = self.items
        if not has_mutable_items(items):
            return []
        log = runtime.read_logs.get(weakref.ref(self))
        if (log and log.is_first_read) or not self.was_mutated_by_consumer():
            items = itertools.compress(items, log.get_read_mask(len(items)) if log else ())
        return [item for item in items if not is_immutable(item)]

    def get_reader_name(self) -> str | None:
        is_data = isinstance(self.items, _DATA_TYPES)
        return None if is_data else get_function_name(self.items.__getitem__)

    def get_scalar_items(self, max_length: int) -> Sequence[Any] | None:
        items: Sequence[Any] = self.items
        is_short_list = type(items) in (list, tuple) and len(items) <= max_length
        return items if is_short_list and SCALAR_TYPES.issuperset(map(type, items)) else None

    def open_read_log(self, runtime: Runtime) -> ReadLog:
        """Prepare for `runtime` to yield items, which its consumers may mutate."""
        self.get_sample()
        logs = runtime.read_logs
        log = logs.get(weakref.ref(self))
        if log is None:
            # The entry is removed with an inner dataset. A WeakKeyDictionary is slow to create.
            log = logs[weakref.ref(self, logs.pop)] = ReadLog(not self.usage.iterator_count)
            self.usage.iterator_count += 1
        return log

    def get_fingerprint(self) -> dict[str, Any]:
        return {"length": len(self.items), "content": hash_sample(self.get_sample())}

    def get_access_level(self) -> AccessLevel:
        is_built_in = type(self.items) in _BUILT_IN_SEQUENCES or isinstance(self.items, WindowItems)
        return AccessLevel.STORED if is_built_in or self.holds_arrays() else AccessLevel.INDEXED

    def truncate_rows(self, length: int) -> Plan | None:
        can_slice = self.get_access_level() is AccessLevel.STORED or is_tensor(self.items)
        return FromSequence(self.items[:length], self.verify) if can_slice else None

    def holds_arrays(self) -> bool:
        return isinstance(self.items, np.ndarray)

    def create_table(self, config: StageConfig) -> Table:
        log = self.open_read_log(config.context.runtime)
        if self.holds_arrays():
            return ArrayTable(self.items)
        return SequenceTable(self.items, log, yields_copies=config.is_repeated)

    def get_slice(self, position: int, max_count: int) -> Sequence[Any]:
        return self.items[position : position + max_count]  # type: ignore[no-any-return]

    def get_properties(self) -> Properties:
        is_stored = (
            self.get_access_level() is AccessLevel.STORED
        )  # Otherwise it calls `__getitem__`.
        return Properties(
            element_errors=ElementErrors.FORWARDED if is_stored else ElementErrors.RAISED,
            holds_arrays=isinstance(self.items, np.ndarray),
        )

    def stage(self) -> StageFactory:
        if type(self.items) in _BUILT_IN_SEQUENCES:
            return if_selected(SequenceStage, ListSliceStage)
        return TableStage if self.holds_arrays() else SequenceStage


class SequenceTable(Table):
    def __init__(self, items: Sequence[Any], log: ReadLog, *, yields_copies: bool) -> None:
        self._yields_copies = yields_copies
        self._items = items
        self._log = log

    def read_rows(self, indices: Indices) -> Iterator[Any]:
        rows = map(self._items.__getitem__, self._log.track_indices(indices, len(self._items)))
        if not self._yields_copies:
            return rows
        copier = select_copier(list(map(self._items.__getitem__, indices.tolist())))
        return map(copier, rows) if copier else rows


class SequenceSliceStage(TableStage):
    """Reads a range or a list in order, in slices, and runs no Python code per element."""

    plan: Range | Count | FromSequence
    yields_chunks = True

    def open_inputs(self) -> None:
        """Defer the table to the first block read, since setup dominates a short iteration."""

    @functools.cached_property
    def table(self) -> Table:  # type: ignore[override]
        return self.create_table()

    @functools.cached_property
    def index_map(self) -> IndexMap:  # type: ignore[override]
        return self.config.index_map.bound_length(self.plan.get_known_length())

    @property
    def position(self) -> int:
        return self.counter.position

    @position.setter
    def position(self, position: int) -> None:
        self.counter = PositionCounter(position)

    def poll(self) -> Iterator[Any]:
        return flatten_chunks(self._iter_chunks())

    def get_position_tracker(self) -> tuple[Callable[[], Any], Callable[[Any], str | None]]:
        return itertools.count(self.position + 1).__next__, self._format_position

    def _iter_chunks(self) -> Iterator[Any]:
        is_list = isinstance(self.plan, FromSequence)
        yields_copies = is_list and self.config.is_repeated
        while True:
            slice_size = yield from self.next_slice()
            items = self.plan.get_slice(self.counter.position, slice_size)
            if not items:
                return
            elements = self.counter.count(iter(items))
            copier = select_copier(items) if yields_copies else None
            yield map(copier, elements) if copier else elements
            if len(items) < slice_size and not is_list:  # A list may have grown meanwhile.
                return


class ListSliceStage(SequenceSliceStage):
    """A list has no block reads."""

    plan: FromSequence

    def open_inputs(self) -> None:
        self.log = self.plan.open_read_log(self.context.runtime)
        self.log.counters.add(self.counter)

    def can_read_blocks(self) -> bool:
        return False

    def release(self) -> None:
        self.log.close_counter(self.counter)


class SequenceStage(Stage):
    """Calls `__getitem__` for each element. Even for a list that can fail, if it has shrunk."""

    plan: FromSequence
    position: int = saved(0, key="position")
    """The next read position in the index map."""

    def start(self) -> None:
        self.log = self.plan.open_read_log(self.context.runtime)
        has_cache = HuggingFaceRowCache.supports_source(self.plan.items)
        self._row_cache = HuggingFaceRowCache(self.plan.items) if has_cache else None

    def poll(self) -> Iterator[Any]:
        items = self.plan.items
        row_cache = self._row_cache
        rows = row_cache or items
        # Indexing a tensor returns a view.
        yields_copies = self.config.is_repeated or is_tensor(items)
        while True:
            slice_size = yield from self.next_slice()
            if row_cache:
                slice_size = min(slice_size, row_cache.max_count)
            item_count = len(items)
            index_map = self.config.index_map.bound_length(item_count)
            next_positions, indices = index_map.read_indices(self.position, slice_size)
            if not next_positions:
                return
            if row_cache:
                row_cache.load_rows(indices.tolist())
            tracked_indices = self.log.track_indices(indices, item_count)
            for self.position, index in zip(next_positions, tracked_indices, strict=True):
                try:
                    item = rows[index]
                except Exception as error:
                    raise self.blame(error)
                if yields_copies and type(item) not in SCALAR_TYPES:
                    item = copy_element(item)
                yield item

    def describe_position(self) -> str:
        return f"element {self.config.index_map.get_previous_index(self.position)} of {self.label}"
