"""Deep copies of data that share immutable values and resources with the original."""

import copy
import itertools
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from aiopipe.elements import registry
from aiopipe.elements.nested import DatasetBase, WindowItems
from aiopipe.elements.records import get_attributes, is_record, set_attributes, shallow_copy
from aiopipe.elements.structure import (
    FROZEN_DICT_TYPES,
    SCALAR_TYPES,
    get_keys,
    is_structure,
    rebuild_structure,
)
from aiopipe.elements.tensors import clone_tensor, is_tensor

type CopyMemo = dict[int, tuple[Any, Any]]
"""Maps `id(record)` to the record and its copy. Holding the record prevents reuse of its id."""


def snapshot(value: Any, fallback: Callable[[Any], Any] | None = None) -> Any:
    """Copy the containers, writable arrays, tensors, records and registered classes in `value`.

    Immutable values are shared. A read-only array or any other object is passed to `fallback`, or
    shared if `fallback` is `None`.
    """
    if type(value) is dict:
        for item in value.values():
            if type(item) not in SCALAR_TYPES:
                break
        else:
            return value.copy()
    elif type(value) in SCALAR_TYPES:
        return value
    memo: CopyMemo = {}
    try:
        copied = _copy_value(value, fallback, memo)
        if memo:
            _copy_record_attributes(memo, fallback)
    except RecursionError:  # A container contains itself.
        return copy.deepcopy(value)
    return copied


def _copy_record_attributes(memo: CopyMemo, fallback: Callable[[Any], Any] | None) -> None:
    """Copy the attributes of the records in `memo` iteratively, as they may form long chains."""
    processed_count = 0
    while count := len(memo) - processed_count:
        processed_count += count
        for record, duplicate in list(itertools.islice(reversed(memo.values()), count)):
            attributes = {
                name: item
                for name, item in get_attributes(record).items()
                if type(item) not in SCALAR_TYPES
            }
            set_attributes(duplicate, _copy_value(attributes, fallback, memo))


def _copy_record(record: Any, memo: CopyMemo) -> Any:
    if id(record) not in memo:
        memo[id(record)] = (record, shallow_copy(record))
    return memo[id(record)][1]


def _restore_attributes(
    copied: Any, original: Any, fallback: Callable[[Any], Any] | None, memo: CopyMemo
) -> Any:
    """Give `copied` the attributes of a subclass, which the base class's copy method drops."""
    if state := get_attributes(original):
        missing = {name: state[name] for name in state.keys() - get_attributes(copied).keys()}
        set_attributes(copied, _copy_value(missing, fallback, memo))
    return copied


def _copy_value(value: Any, fallback: Callable[[Any], Any] | None, memo: CopyMemo) -> Any:
    cls = type(value)
    if cls is dict:
        row = value.copy()
        for key, item in value.items():
            if type(item) not in SCALAR_TYPES:
                row[key] = _copy_value(item, fallback, memo)
        return row
    if cls is list or cls is tuple:
        if SCALAR_TYPES.issuperset(map(type, value)):
            return value[:]
        return cls(
            [
                item if type(item) in SCALAR_TYPES else _copy_value(item, fallback, memo)
                for item in value
            ]
        )
    if isinstance(value, np.ndarray):
        if not value.flags.writeable:
            return fallback(value) if fallback else value
        if cls is np.ndarray:
            return value.copy()
        return _restore_attributes(value.copy(), value, fallback, memo)
    if cls in SCALAR_TYPES or isinstance(value, str):
        return value
    if cls is set or cls is bytearray:
        return value.copy()
    if cls is deque:
        return deque(_copy_value(list(value), fallback, memo), value.maxlen)
    if cls in FROZEN_DICT_TYPES:
        return cls(_copy_value(dict(value), fallback, memo))
    if is_structure(cls):
        items = [_copy_value(value[key], fallback, memo) for key in get_keys(value)]
        rebuilt = rebuild_structure(value, items)
        return _restore_attributes(rebuilt, value, fallback, memo)
    if isinstance(value, DatasetBase) and not isinstance(value, WindowItems):
        return value
    if encoding := registry.encodings_by_class.get(cls):
        if encoding.encode is get_attributes:
            return _copy_record(value, memo)
        inner_memo: CopyMemo = {}  # These copies must be complete before `decode` reads them.
        encoded = _copy_value(encoding.encode(value), fallback, inner_memo)
        _copy_record_attributes(inner_memo, fallback)
        return encoding.decode(encoded)
    if is_tensor(value):
        return _restore_attributes(clone_tensor(value), value, fallback, memo)
    if isinstance(value, list | deque | set):  # A subclass.
        duplicate = copy.copy(value)
        items = _copy_value(list(value), fallback, memo)
        if not isinstance(duplicate, set):
            duplicate.clear()
            duplicate.extend(items)
        return _restore_attributes(duplicate, value, fallback, memo)
    # The finalizer of a copy would close resources shared with the original.
    if is_record(cls) and not hasattr(cls, "__del__"):
        return _copy_record(value, memo)
    if hasattr(cls, "iloc") and not fallback:  # A pandas Series or DataFrame.
        return value.copy()
    return fallback(value) if fallback else value
