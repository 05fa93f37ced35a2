"""Estimation of the memory that an element's data occupies."""

import gc
import sys
import types
from collections import deque
from collections.abc import Buffer, Iterable
from typing import Any

import numpy as np

from aiopipe.elements.nested import DatasetBase, WindowItems
from aiopipe.elements.records import get_attributes, is_record
from aiopipe.elements.structure import FROZEN_DICT_TYPES
from aiopipe.elements.tensors import count_tensor_bytes, is_tensor

_SCALAR_SIZES = {int: 8, float: 8, bool: 1, complex: 16, type(None): 0}
_NUMBER_TYPES = frozenset({int, float})
# Deeper attributes usually reference the application, not the element's data.
_ATTRIBUTE_DEPTH = 4
_COLLECTION_TYPES = (list, tuple, set, frozenset, deque, WindowItems)
_CODE_TYPES = (
    type,
    types.ModuleType,
    types.FunctionType,
    types.BuiltinFunctionType,
    types.MethodType,
    types.FrameType,
    types.TracebackType,
)

type _Pending = deque[tuple[Iterable[Any], int]]
"""Values yet to be counted, with the number of levels of attributes to follow from them."""


def allocated_bytes(element: Any) -> int:
    """Return the bytes of data in an element, as `max_bytes` counts them.

    Arrays, tensors and buffers count their `nbytes`, text its UTF-8 length, Python numbers 8 each,
    and data frames what their library reports. Containers, records and nested datasets are followed
    to any depth, and other objects through four levels of attributes. A class can state its size
    with `nbytes` or `__sizeof__`. Dict keys and the overhead of Python's objects are left out.

    Args:
        element: Any value.

    Returns:
        The number of bytes. A container that occurs more than once is counted once.

    >>> ap.allocated_bytes({"image": np.zeros((2, 3), np.float32), "label": "cat"})
    27
    """
    if type(element) is dict:
        flat_size = count_flat_row_bytes(element)
        return _count_bytes(element.values(), element) if flat_size is None else flat_size
    scalar_size = _SCALAR_SIZES.get(type(element))
    return _count_bytes((element,), None) if scalar_size is None else scalar_size


def count_flat_row_bytes(row: dict[Any, Any]) -> int | None:
    """Return `allocated_bytes(row)` if its values are all numbers or ASCII text, else `None`."""
    total = 0
    for value in row.values():
        cls = type(value)
        if cls is int or cls is float:
            total += 8
        elif cls is str and value.isascii():
            total += len(value)
        elif cls in _SCALAR_SIZES:
            total += _SCALAR_SIZES[cls]
        else:
            return None
    return total


def _count_bytes(values: Iterable[Any], parent: object) -> int:
    """The traversal is breadth-first, so no nesting reaches the recursion limit."""
    total = 0
    depth = _ATTRIBUTE_DEPTH
    pending: _Pending | None = None
    while True:
        for value in values:
            cls = type(value)
            if cls in _SCALAR_SIZES:
                total += _SCALAR_SIZES[cls]
            elif cls is str and value.isascii():
                total += len(value)
            elif cls is np.ndarray and not value.dtype.hasobject:
                total += value.nbytes
            elif isinstance(value, (str, bytes, bytearray)):
                total += len(value.encode(errors="replace") if isinstance(value, str) else value)
            else:
                if pending is None:
                    pending = deque()
                    visited = {id(parent): parent}  # It holds the values, so no ID is reused.
                if id(value) not in visited:
                    visited[id(value)] = value
                    try:
                        total += _count_compound_bytes(value, pending, depth)
                    except Exception:  # An element of unknown size must not break its stream.
                        total += object.__sizeof__(value)
        if not pending:
            return total
        values, depth = pending.popleft()


def _count_compound_bytes(value: Any, pending: _Pending, depth: int) -> int:
    """Return the bytes that `value` holds directly, and add its children to `pending`."""
    children: Iterable[Any]
    if isinstance(value, dict) or type(value) in FROZEN_DICT_TYPES:
        children = value.values()
    elif isinstance(value, _COLLECTION_TYPES):
        if _NUMBER_TYPES.issuperset(map(type, value)):
            return 8 * len(value)
        children = value
    elif isinstance(value, DatasetBase):
        children = value._plan.get_in_memory_data()
    elif isinstance(value, np.ndarray) and value.dtype.hasobject:
        children = value.ravel().tolist()
    elif is_tensor(value):
        return count_tensor_bytes(value)
    elif is_record(type(value)):
        children = get_attributes(value).values()
    elif isinstance(value, _CODE_TYPES):
        return 0
    elif (size := _get_reported_size(value)) is not None:
        return size
    elif depth and (children := gc.get_referents(value)):
        depth -= 1
    else:
        return sys.getsizeof(value)
    pending.append((tuple(children), depth))  # A copy, since another thread may modify it.
    return 0


def _get_reported_size(value: Any) -> int | None:
    """Return the size of an object that reports it, or `None`."""
    cls: Any = type(value)
    if isinstance(cls.__sizeof__, types.FunctionType):  # pandas' `nbytes` omits object columns.
        return sys.getsizeof(value)
    if isinstance(nbytes := getattr(value, "nbytes", None), int):
        return nbytes
    if isinstance(value, Buffer):
        with memoryview(value) as view:
            return view.nbytes
    if hasattr(cls, "estimated_size"):  # polars
        return int(value.estimated_size())
    if hasattr(cls, "getbands"):  # PIL
        band_size = 2 if ";16" in value.mode else 4 if value.mode in ("I", "F") else 1
        return int(value.width * value.height * len(value.getbands()) * band_size)
    if cls.__sizeof__ is not object.__sizeof__:  # An extension type, such as `io.BytesIO`.
        return sys.getsizeof(value)
    return None
