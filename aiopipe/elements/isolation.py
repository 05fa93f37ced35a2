"""Copies of an element that is yielded more than once, so that mutating one affects no other."""

import asyncio
import copy
import datetime as dt
import enum
import functools
import gc
import itertools
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from decimal import Decimal
from pathlib import PurePath
from typing import Any

import numpy as np

from aiopipe.elements.copying import snapshot
from aiopipe.elements.structure import SCALAR_TYPES, is_named_tuple

_IMMUTABLE_TYPES: tuple[Any, ...] = (
    *SCALAR_TYPES,
    *(np.number, np.bool, np.datetime64),
    *(dt.date, dt.time, dt.timedelta, dt.tzinfo),
    *(Decimal, PurePath, enum.Enum, range),
)
_RESOURCE_TYPES = (AbstractAsyncContextManager, Awaitable, asyncio.Event, asyncio.Queue)


def copy_element(element: Any) -> Any:
    """Return a deep copy of `element` that shares only immutable values and resources."""
    return snapshot(element, _copy_object)


def copy_elements(elements: list[Any]) -> list[Any]:
    """Return `copy_element` of each element, or `elements` itself if all are immutable."""
    copier = select_copier(elements)
    return elements if copier is None else list(map(copier, elements))


def select_copier(elements: Sequence[Any]) -> Callable[[Any], Any] | None:
    """Return the fastest `copy_element` for all `elements`, or `None` if they are immutable."""
    element_types = set(map(type, elements))
    if element_types <= SCALAR_TYPES:
        return None
    if element_types == {dict}:
        # This lists the values, and any keys other than strings, faster than `dict.values`.
        values = gc.get_referents(*elements)
        return dict.copy if are_immutable(values) else copy_element
    return None if are_immutable(elements) else copy_element


def are_immutable(values: Sequence[Any]) -> bool:
    """Return whether all `values` are known to be immutable, including the items of tuples."""
    while not (value_types := set(map(type, values))) <= SCALAR_TYPES:
        other_types = set(itertools.filterfalse(_is_immutable_type, value_types))
        if not other_types:
            return True
        if not all(cls is tuple or is_named_tuple(cls) for cls in other_types):
            return False
        if other_types != value_types:
            values = [value for value in values if type(value) in other_types]
        values = list(itertools.chain.from_iterable(values))
    return True


@functools.lru_cache(256)
def _is_immutable_type(value_type: Any) -> bool:
    return value_type is object or issubclass(value_type, _IMMUTABLE_TYPES)


def deepcopy_or_share(value: Any) -> Any:
    """Return a deep copy of `value`, or `value` itself if it holds a lock, socket or file."""
    try:
        return copy.deepcopy(value)
    except Exception:  # The error type depends on the resource.
        return value


def _copy_object(value: Any) -> Any:
    """Copy a value for which `snapshot` has no rule."""
    value_type: Any = type(value)
    if isinstance(value, np.ndarray) or _is_immutable_type(value_type):
        return value  # `snapshot` passes only read-only arrays.
    # A model, client or semaphore depends on its identity. A finalizer would close the original.
    if callable(value) or isinstance(value, _RESOURCE_TYPES) or hasattr(value_type, "__del__"):
        return value
    return deepcopy_or_share(value)
