"""`from_arrays`: the rows of in-memory arrays. Every row and batch is a copy."""

import copy
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from itertools import repeat
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from aiopipe.core.block_stage import TableStage
from aiopipe.core.plan import AccessLevel, Plan, StageFactory, iter_plans
from aiopipe.core.properties import Properties
from aiopipe.core.stage_config import StageConfig
from aiopipe.core.validators import argument
from aiopipe.elements.fingerprint import hash_sample, sample_value
from aiopipe.elements.isolation import copy_element
from aiopipe.elements.lossless_cast import Array
from aiopipe.elements.nested import WindowItems
from aiopipe.elements.spec import Spec
from aiopipe.elements.stacking import stack_column
from aiopipe.elements.structure import (
    get_keys,
    is_structure,
    iter_leaves,
    map_leaves,
    rebuild_structure,
    unwrap_user_dict,
)
from aiopipe.indexing.index_map import Indices
from aiopipe.indexing.table import Table, is_numeric_array
from aiopipe.sources.appended_rows import APPENDED_ROWS_RULES, Appendable
from aiopipe.sources.content_checksum import compute_arrays_checksum
from aiopipe.sources.protocols import InMemorySource

type Gather = Callable[[Indices], Any]

_MAX_ITEM_BYTES = 2**31  # The limit of numpy.


def _check_arrays(name: str, value: Any) -> Any:
    """Return `value` with an array at each leaf. Arrays and memory maps are not copied."""
    if is_structure(type(value)) and len(value):
        value = unwrap_user_dict(value)
        return rebuild_structure(
            value, [_check_arrays(f"{name}[{key!r}]", value[key]) for key in get_keys(value)]
        )
    array = None
    if isinstance(value, list | range):
        array = _convert_list(name, value)
    elif hasattr(value, "__array__"):
        array = value if isinstance(value, np.ndarray) else _convert_array_like(name, value)
    if array is None or array.ndim == 0:
        raise TypeError(
            f"{name} must be an array with an axis or more, a list, or a tuple or dict of those, "
            f"got {value!r:.100}"
        )
    return array


def _convert_array_like(name: str, value: Any) -> Array:
    """Reject a lossy conversion: data frames and nullable integer columns can become floats."""
    array = np.asarray(value)
    if array.dtype != np.float64 or "float" in str(getattr(value, "dtype", "")).lower():
        return array
    if (np.isfinite(array) & (abs(array) >= 2**53)).any():
        raise ValueError(
            f"{name} is a {type(value).__name__} whose large numbers may not fit exactly in "
            "float64; pass a dict of its columns as numpy arrays"
        )
    return array


def _convert_list(name: str, items: Any) -> Array:
    """Unlike `np.array`, this changes no value: items that are not all numeric stay objects."""
    if len(items) and isinstance(stacked := stack_column(items, name), np.ndarray):
        return stacked
    if {*map(type, items)} == {list} and len({*map(len, items)}) == 1:
        flat = _convert_list(name, [item for row in items for item in row])
        if not flat.dtype.hasobject:
            return flat.reshape(len(items), -1, *flat.shape[1:])
    return np.fromiter(items, object, len(items))


class FromArrays(InMemorySource, Appendable):
    name = graph_name = "FromArrays"
    change_rules = APPENDED_ROWS_RULES

    structure: Any = argument(_check_arrays)

    def validate_arguments(self) -> None:
        (first_path, array), *others = iter_leaves(self.structure, "structure")
        for path, other in others:
            if len(other) != len(array):
                raise ValueError(
                    "from_arrays: the arrays must have one length, "
                    f"got {len(array)} for {first_path} and {len(other)} for {path}"
                )

    def cardinality(self) -> int:
        return len(next(iter_leaves(self.structure))[1])

    def element_spec(self) -> Any:
        return map_leaves(get_array_row_spec, self.structure)

    def get_fingerprint(self) -> dict[str, Any]:
        samples = sorted((path, sample_value(array)) for path, array in iter_leaves(self.structure))
        return {"length": self.cardinality(), "content": hash_sample(tuple(samples))}

    def get_data(self) -> Any:
        return self.structure

    def compute_data_checksum(self, excluded: Any = None) -> int:
        return compute_arrays_checksum(self.structure)

    def truncate_rows(self, length: int) -> Plan:
        return FromArrays(map_leaves(lambda array: array[:length], self.structure))

    def get_access_level(self) -> AccessLevel:
        return AccessLevel.STORED

    def create_table(self, config: StageConfig) -> Table:
        return ArrayTable(self.structure)

    def get_properties(self) -> Properties:
        return Properties(holds_arrays=True)

    def stage(self) -> StageFactory:
        return TableStage


def get_array_row_spec(array: Array) -> Spec:
    if array.dtype == object and array.ndim == 1:
        return Spec()
    return Spec(array.dtype, array.shape[1:])


def stores_arrays(plan: Plan) -> bool:
    """Return whether `plan` only selects from stored data that includes arrays."""
    return plan.get_access_level() is AccessLevel.STORED and any(
        upstream.get_properties().holds_arrays for upstream in iter_plans(plan)
    )


class ArrayTable(Table):
    def __init__(self, structure: Any) -> None:
        self._structure = map_leaves(_strip_subclass, structure)
        arrays = [array for _, array in iter_leaves(self._structure)]
        self.is_numeric = all(map(is_numeric_array, arrays))
        self.is_stackable = all(is_numeric_array(array) or _is_text(array) for array in arrays)
        self._window_gathers: dict[tuple[int, int], Gather] = {}

    def read_rows(self, indices: Indices) -> Iterator[Any]:
        return _iter_rows(self._structure, np.asarray(indices, np.intp))

    @cached_property
    def _gather_rows(self) -> Gather:
        return _create_gather(self._structure, _create_row_gather)

    def read_columns(self, indices: Indices) -> Any:
        return self._gather_rows(np.asarray(indices, np.intp))

    def read_window(self, indices: Indices) -> Any:
        if self.is_numeric:
            return map_leaves(WindowItems.window_class, self.read_columns(indices))
        return super().read_window(indices)

    def read_windows(self, starts: Indices, size: int, stride: int) -> Any:
        gather = self._window_gathers.get((size, stride))
        if gather is None:
            gather = _create_gather(self._structure, partial(_create_window_gather, size, stride))
            self._window_gathers[size, stride] = gather
        return gather(np.asarray(starts, np.intp))


def _strip_subclass(array: Array) -> Array:
    """Return a view without the subclass, whose methods are slower. A masked array is kept."""
    return array if hasattr(array, "mask") else np.asarray(array)


def _is_text(array: Array) -> bool:
    if type(array) is not np.ndarray or array.ndim > 1:
        return False
    return array.dtype.kind in "SUT"


def _iter_rows(structure: Any, indices: Indices) -> Iterator[Any]:
    if is_structure(type(structure)):
        parts = zip(
            *[_iter_rows(structure[key], indices) for key in get_keys(structure)], strict=True
        )
        if type(structure) is dict:
            return map(dict, map(zip, repeat(tuple(structure)), parts))
        return (
            parts if type(structure) is tuple else map(partial(rebuild_structure, structure), parts)
        )
    if structure.ndim == 1:
        values = structure[indices]
        return map(copy_element, values) if structure.dtype == object else iter(values)
    # Each row is copied separately, since a view of a shared copy would keep all rows alive.
    rows = map(structure.__getitem__, indices.tolist())
    return map(copy.deepcopy if structure.dtype.hasobject else type(structure).copy, rows)


def _create_gather(structure: Any, create_leaf_gather: Callable[[Array], Gather]) -> Gather:
    """Return a function from indices to a batch. The structure is traversed only once."""
    if not is_structure(type(structure)):
        return create_leaf_gather(structure)
    parts = {key: _create_gather(structure[key], create_leaf_gather) for key in get_keys(structure)}
    if type(structure) is dict:
        return lambda indices: {key: part(indices) for key, part in parts.items()}
    return lambda indices: rebuild_structure(structure, [part(indices) for part in parts.values()])


def _create_row_gather(array: Array) -> Gather:
    if _is_text(array):
        return lambda indices: list(array[indices])
    # `take` is faster, but it first makes a full copy of a strided or unaligned array.
    if array.flags.c_contiguous and array.flags.aligned:
        return lambda indices: array.take(indices, 0)
    return lambda indices: np.ascontiguousarray(array[indices])


def _create_window_gather(size: int, stride: int, array: Array) -> Gather:
    """Return a function from start indices to a batch of windows."""
    shape = (size, *array.shape[1:])
    row_bytes = array[:1].nbytes
    if stride == 1 and array.flags.c_contiguous and 0 < size * row_bytes < _MAX_ITEM_BYTES:
        # As one opaque item, a window is copied without numpy's per-axis overhead.
        memory = array.reshape(-1).view(np.uint8)
        dtype = array.dtype
        items = np.ndarray(len(array) - size + 1, f"V{size * row_bytes}", memory, 0, (row_bytes,))
        return lambda starts: np.ndarray((len(starts), *shape), dtype, items[starts])
    view = sliding_window_view(array, (size - 1) * stride + 1, axis=0)
    return _create_row_gather(np.moveaxis(view[..., :: stride if size > 1 else 1], -1, 1))
