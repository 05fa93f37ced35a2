"""Copies of buffered rows, in types that pyarrow accepts, with estimates of their size.

Both are computed in one pass when the row arrives, since the pipeline may mutate it afterwards.
"""

import datetime
import decimal
from collections.abc import Mapping
from typing import Any

import numpy as np

from aiopipe.elements.copying import snapshot
from aiopipe.elements.fields import get_fields, has_fields
from aiopipe.elements.size import allocated_bytes

OVERHEAD_BYTES = 100  # The approximate bytes of a container, or of one entry with a small value.
SMALL_TYPES = frozenset(
    {int, float, bool, type(None), datetime.datetime, datetime.date, decimal.Decimal}
    | {np.dtype(code).type for code in "?bBhHiIlLqQefd"}
)
"""Immutable types whose size is within `OVERHEAD_BYTES`."""


def copy_row(element: Any) -> tuple[dict[Any, Any], int]:
    """Return a deep copy of `element` and its approximate size in bytes."""
    if type(element) is not dict:
        if has_fields(element):
            element = get_fields(element)
        if not isinstance(element, Mapping):
            raise TypeError(f"write_parquet: each element must be a dict, got {element!r:.100}")
        element = dict(element.items())
    copy = element.copy()
    size = OVERHEAD_BYTES * (len(element) + 1)
    for name in element:
        value = element[name]
        if type(value) is str:
            size += len(value)
        elif type(value) not in SMALL_TYPES:
            copy[name], value_size = copy_value(value)
            size += value_size
    return copy, size


def copy_value(value: Any) -> tuple[Any, int]:
    """Return a deep copy of `value`, and the approximate bytes that it adds to its entry."""
    if type(value) in SMALL_TYPES:
        return value, 0
    if type(value) is dict:
        return copy_row(value)
    if isinstance(value, (list, tuple)):
        items = list(value)
        size = OVERHEAD_BYTES + 8 * len(value)
        if not SMALL_TYPES.issuperset(map(type, items)):
            for index, item in enumerate(items):
                items[index], value_size = copy_value(item)
                size += value_size
        return tuple(items) if isinstance(value, tuple) else items, size
    if isinstance(value, (str, bytes)):
        return value, len(value)
    if isinstance(value, Mapping) or has_fields(value):
        return copy_row(value)
    if hasattr(value, "__dlpack__") and not isinstance(value, np.generic):
        array = np.asanyarray(value)
        if array.ndim == 1 and array.dtype.kind in "biufmM" and not np.ma.is_masked(array):
            return np.array(array, array.dtype.newbyteorder("=")), OVERHEAD_BYTES + array.nbytes
        if array.ndim == 0 and not np.ma.is_masked(array):
            return copy_value(array[()])
        # pyarrow has no multidimensional arrays.
        return copy_value(list(array) if array.ndim > 1 else array.tolist())
    return snapshot(value), allocated_bytes(value)
