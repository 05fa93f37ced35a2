"""Copies of the elements of overlapping windows, so that mutating one window affects no other.

Nothing is copied if the elements are immutable, or if `collate` copies them anyway.
"""

import gc
from collections.abc import Callable
from typing import Any

import numpy as np

from aiopipe.elements.isolation import are_immutable, copy_elements
from aiopipe.elements.padding import Padder
from aiopipe.elements.stacking import as_windows, stack
from aiopipe.elements.structure import SCALAR_TYPES

type WindowCopier = Callable[[list[Any]], list[Any]]

_TUPLE_TYPE = frozenset({tuple})


def are_flat_tuples(elements: list[Any]) -> bool:
    """Return whether all `elements` are tuples of scalars, without a Python call for each."""
    if not _TUPLE_TYPE.issuperset(map(type, elements)):
        return False
    # This lists the items faster than `itertools.chain`, which creates an iterator for each tuple.
    return SCALAR_TYPES.issuperset(map(type, gc.get_referents(*elements)))


def update_window_copier(
    copier: WindowCopier | None, element: Any, collate: Any
) -> WindowCopier | None:
    """Return the cheapest copier that isolates `element` and everything that `copier` isolates."""
    if copier is copy_elements:
        return copier
    if type(element) is dict and SCALAR_TYPES.issuperset(map(type, element.values())):
        return copier or (None if _rebuilds_structures(collate) else _copy_flat_dicts)
    return copy_elements if _is_exposed(element, collate) else copier


def _copy_flat_dicts(window: list[Any]) -> list[Any]:
    """Copy a window in which the only mutable elements are dicts of immutable values."""
    try:
        return [*map(dict.copy, window)]
    except TypeError:  # Some items are immutable values, not dicts.
        return copy_elements(window)


def _is_exposed(value: Any, collate: Any) -> bool:
    """Return whether `collate`, or code that receives its result, could mutate `value`."""
    value_type = type(value)
    if value_type is np.ndarray and _copies_arrays(collate):
        return bool(value.dtype.hasobject)
    if value_type is tuple or (value_type is dict and _rebuilds_structures(collate)):
        for component in value.values() if value_type is dict else value:
            if type(component) not in SCALAR_TYPES and _is_exposed(component, collate):
                return True
        return False
    return not (isinstance(value, np.number) or are_immutable((value,)))


def _copies_arrays(collate: Any) -> bool:
    return collate is stack or type(collate) is Padder


def _rebuilds_structures(collate: Any) -> bool:
    return collate is as_windows or _copies_arrays(collate)
