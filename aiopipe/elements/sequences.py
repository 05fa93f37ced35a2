"""Helpers of `pad` and `pack`: sequence leaves, per-leaf options, padding and auxiliary arrays."""

import contextlib
from typing import Any

import numpy as np

from aiopipe.elements import lossless_cast
from aiopipe.elements.lossless_cast import Array
from aiopipe.elements.nested import WindowItems
from aiopipe.elements.stacking import declare_sync, is_numeric, stack_column
from aiopipe.elements.structure import get_keys, is_structure, iter_leaves, rebuild_structure

LIST_TYPES = (list, range, WindowItems)


def is_sequence(leaf: Any) -> bool:
    """Return whether `leaf` is a list, a window, or an array or tensor of rank 1 or more."""
    return isinstance(leaf, LIST_TYPES) or (
        hasattr(leaf, "__dlpack__") and getattr(leaf, "ndim", 0) > 0
    )


@declare_sync
def sequence_length(element: Any) -> int:
    """Return the length of a string, or of the longest array, list or window in `element`."""
    if isinstance(element, list | str | bytes):
        return len(element)
    lengths = [len(leaf) for _, leaf in iter_leaves(element) if is_sequence(leaf)]
    if not lengths:
        raise ValueError(
            f"{element!r:.100} has no array, list or Window to measure; pass a function as length"
        )
    return max(lengths)


def as_numeric_array(sequence: Any, operation: str, path: str) -> Array | None:
    """Convert `sequence` to an array. Return `None` for a list of non-numeric items."""
    if not isinstance(sequence, LIST_TYPES):
        return lossless_cast.as_array(sequence, f"{operation} {path}")
    items: Any = sequence
    item_type = type(items[0]) if items else int
    if item_type is int and (integers := lossless_cast.convert_integers(items)) is not None:
        return integers
    if issubclass(item_type, LIST_TYPES):
        items = [as_numeric_array(item, operation, path) for item in items]
    elif not is_numeric(item_type):
        return None
    stacked = stack_column(items, path)
    return stacked if isinstance(stacked, np.ndarray) else None


class PerLeafOption:
    """An option: one value for all leaves, or a structure with values for some of them."""

    def __init__(self, name: str, option: Any, default: Any = None) -> None:
        self._name = name
        self._default = default
        self._values = dict(iter_leaves(option))
        self.is_structure = is_structure(type(option))

    def get_value(self, path: str) -> Any:
        """Return the value for the leaf at `path`, or for a structure that contains it."""
        for option_path, value in self._values.items():
            if path.startswith(option_path):
                return value
        return self._default

    def check_paths(self, element: Any) -> None:
        """Raise `ValueError` if the option names a leaf that `element` lacks."""
        if self.is_structure:
            paths = [path for path, _ in iter_leaves(element)]
            for option_path in self._values:
                if not any(path.startswith(option_path) for path in paths):
                    raise ValueError(
                        f"{self._name} names {option_path}, but the leaves are {', '.join(paths)}"
                    )


def fill_padding(zeros: Array, value: Any, action: str) -> None:
    """Fill an array of zeros with `value`. Only a float value may be rounded."""
    if type(value) is not int or value:
        zeros[...] = _cast_padding(value, zeros.dtype, action)


def _cast_padding(value: Any, dtype: np.dtype[Any], action: str) -> Any:
    if dtype.hasobject:
        return value
    array = np.asarray(value)
    with contextlib.suppress(ValueError, FloatingPointError), np.errstate(over="raise"):
        if array.dtype.kind == dtype.kind == "f":
            return array.astype(dtype)
        return lossless_cast.cast_losslessly(array, dtype, action)
    raise ValueError(
        f"cannot {action}: the padding {value!r} does not fit in {dtype}; "
        "give each leaf a value of its own, as in value={'labels': -100}"
    )


class AuxiliaryArrays(dict[str, Any]):
    """A leaf under `values`, and arrays that describe it, such as its `mask`."""


def expand_auxiliary_arrays(element: Any) -> Any:
    """Merge each `AuxiliaryArrays` into its parent dict, or convert it to a plain dict."""
    if type(element) is AuxiliaryArrays:
        return dict(element)
    if not is_structure(type(element)):
        return element
    components = [expand_auxiliary_arrays(element[key]) for key in get_keys(element)]
    expanded = rebuild_structure(element, components)
    if isinstance(element, dict):
        for key, component in element.items():
            if type(component) is AuxiliaryArrays:
                expanded[key] = component.pop("values")
                for suffix, auxiliary in component.items():
                    name = f"{key}_{suffix}"
                    if name in expanded:
                        raise ValueError(f"cannot add {name!r}: the element has that key already")
                    expanded[name] = auxiliary
    return expanded
