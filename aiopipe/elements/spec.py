"""Dtypes and partly known shapes of elements."""

import dataclasses
import functools
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np

from aiopipe.elements.nested import DatasetBase
from aiopipe.elements.registry import register
from aiopipe.elements.structure import (
    DICT_TYPES,
    describe_structure,
    get_keys,
    is_structure,
    iter_leaves,
    map_leaves,
    rebuild_structure,
    unwrap_user_dict,
)
from aiopipe.elements.tensors import is_tensor
from aiopipe.errors import SpecError


class Spec:
    """The dtype and shape of one leaf.

    Python's `int`, `float` and `bool` count as int64, float64 and bool, and `str` and `bytes` are
    text of any length. `Spec()` matches any element, structured or not.

    Args:
        dtype: A numpy dtype, or `None` for any dtype.
        shape: The dimensions, or `None` for any shape. A dimension of `None` matches any size.

    Raises:
        TypeError: `dtype` is not a dtype, or `shape` is not an iterable of integers and `None`.
        ValueError: A dimension is negative.

    >>> ap.Spec(np.float32, (None, 3))
    Spec(float32, (None, 3))
    """

    __slots__ = ("_dtype", "_shape")

    def __init__(self, dtype: Any = None, shape: Iterable[int | None] | None = None) -> None:
        self._dtype = None if dtype is None else _normalize_dtype(dtype)
        self._shape = None if shape is None else _normalize_shape(shape)

    @property
    def dtype(self) -> np.dtype[Any] | None:
        return self._dtype

    @property
    def shape(self) -> tuple[int | None, ...] | None:
        return self._shape

    def __eq__(self, value: object) -> bool:
        # numpy treats `None` as float64, so dtypes are compared by name.
        return isinstance(value, Spec) and repr(self) == repr(value)

    def __hash__(self) -> int:
        return hash(repr(self))

    def __repr__(self) -> str:
        # Checkpoints store this text in the identity of a stage, so its format is fixed.
        return f"Spec({_format_dtype(self.dtype)}, {self.shape})"


@dataclasses.dataclass(frozen=True)
class DatasetSpec:
    """The spec of an element that is itself a dataset, such as a `Window`."""

    element_spec: Any


register(
    Spec, lambda spec: (spec.dtype, spec.shape), lambda parts: Spec(*parts), name="aiopipe.Spec"
)
register(DatasetSpec, name="aiopipe.DatasetSpec")


def as_spec(name: str, spec: Any) -> Any:
    """Return `spec`, or raise `TypeError` if the argument `name` is not a structure of specs."""
    for _, leaf in iter_leaves(spec):
        if not isinstance(leaf, Spec | DatasetSpec):
            raise TypeError(f"{name} must be a Spec, or a tuple or dict of them, got {spec!r}")
    return spec


def get_value_spec(value: Any) -> Any:
    """Return the exact spec of `value`, in its structure."""
    return map_leaves(_get_leaf_spec, unwrap_user_dict(value))


def merge_specs(specs: Iterable[Any]) -> Any:
    """Return the most specific spec that matches every value that any of `specs` matches."""
    specs = list(specs)
    return functools.reduce(_merge_pair, specs) if specs else Spec()


def check_spec(spec: Any, value: Any, path: str = "element") -> None:
    """Raise `SpecError`, naming the component, unless `value` matches `spec`."""
    if isinstance(spec, Spec) and spec.dtype is None and spec.shape is None:
        return
    if is_structure(type(spec)) or is_structure(type(value)):
        if not _have_same_structure(spec, value):
            raise SpecError(
                f"{path}: expected {describe_structure(spec)}, got {describe_structure(value)}"
            )
        for key in get_keys(spec):
            check_spec(spec[key], value[key], f"{path}[{key!r}]")
    elif message := _find_conflict(spec, _get_leaf_spec(value)):
        raise SpecError(f"{path}: {message}")


def _have_same_structure(first: Any, second: Any) -> bool:
    if is_structure(type(first)) and is_structure(type(second)):
        same_container = isinstance(first, DICT_TYPES) == isinstance(second, DICT_TYPES)
        return same_container and {*get_keys(first)} == {*get_keys(second)}
    return False


def _find_conflict(expected: Any, actual: Any) -> str | None:
    """Return why no value can match both specs, or `None` if one can."""
    if isinstance(expected, Spec) and isinstance(actual, Spec):
        if (
            expected.dtype is not None
            and actual.dtype is not None
            and expected.dtype != actual.dtype
        ):
            return (
                f"expected dtype {_format_dtype(expected.dtype)}, got {_format_dtype(actual.dtype)}"
            )
        if expected.shape is None or actual.shape is None:
            return None
        pairs = zip(expected.shape, actual.shape, strict=False)
        has_size_conflict = any(None not in pair and pair[0] != pair[1] for pair in pairs)
        if len(expected.shape) != len(actual.shape) or has_size_conflict:
            return f"expected shape {expected.shape}, got {actual.shape}"
        return None
    if isinstance(expected, DatasetSpec) and isinstance(actual, DatasetSpec):
        return _find_conflict(expected.element_spec, actual.element_spec)
    if _have_same_structure(expected, actual):
        conflicts = (_find_conflict(expected[key], actual[key]) for key in get_keys(expected))
        return next(filter(None, conflicts), None)
    return None if Spec() in (expected, actual) else f"expected {expected}, got {actual}"


def _get_leaf_spec(value: Any) -> Spec | DatasetSpec:
    if isinstance(value, DatasetBase):
        return DatasetSpec(value.element_spec)
    if isinstance(value, str | bytes):
        return Spec(str if isinstance(value, str) else bytes, ())
    if isinstance(value, list):
        item = merge_specs(map(_get_leaf_spec, value))
        if not isinstance(item, Spec):
            return Spec(object, (len(value),))
        dtype = object if value and item.dtype is None else item.dtype
        return Spec(dtype, (len(value), *(item.shape or ())))
    # numpy cannot read a tensor that requires gradients or is on another device.
    if is_tensor(value):
        name = str(value.dtype).removeprefix("torch.")
        return Spec(name if name in np.sctypeDict else object, value.shape)
    if isinstance(value, int | float | complex) or hasattr(value, "__array__"):
        array = np.asarray(value)
        return Spec(array.dtype, array.shape)
    return Spec(object, ())


def _merge_pair(first: Any, second: Any) -> Any:
    if isinstance(first, Spec) and isinstance(second, Spec):
        dtype = first.dtype if _format_dtype(first.dtype) == _format_dtype(second.dtype) else None
        if first.shape is None or second.shape is None or len(first.shape) != len(second.shape):
            return Spec(dtype)
        return Spec(
            dtype, [a if a == b else None for a, b in zip(first.shape, second.shape, strict=True)]
        )
    if isinstance(first, DatasetSpec) and isinstance(second, DatasetSpec):
        return DatasetSpec(_merge_pair(first.element_spec, second.element_spec))
    if _have_same_structure(first, second):
        return rebuild_structure(
            first, [_merge_pair(first[key], second[key]) for key in get_keys(first)]
        )
    return Spec()


def _normalize_dtype(value: Any) -> np.dtype[Any]:
    try:
        dtype: np.dtype[Any] = np.dtype(value)
    except TypeError, ValueError:
        raise TypeError(f"Spec: dtype must be a numpy dtype or None, got {value!r}") from None
    if dtype.kind in "UT":
        return np.dtype(str)
    return np.dtype(bytes) if dtype.kind == "S" else dtype


def _normalize_shape(value: Any) -> tuple[int | None, ...]:
    message = f"Spec: shape must be a tuple of sizes that are None or at least 0, got {value!r}"
    try:
        shape = tuple(None if size is None else operator.index(size) for size in value)
    except TypeError:
        raise TypeError(message) from None
    if any(size is not None and size < 0 for size in shape):
        raise ValueError(message)
    return shape


def _format_dtype(dtype: np.dtype[Any] | None) -> str:
    if dtype is None:
        return "None"
    return dtype.name if dtype.kind in "US" else str(dtype)
