"""`stack`, the default collate function, and the declarations that collate functions make."""

import contextlib
import struct
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import numpy as np

from aiopipe.elements import lossless_cast
from aiopipe.elements.lossless_cast import Array
from aiopipe.elements.nested import WindowItems
from aiopipe.elements.spec import DatasetSpec, Spec
from aiopipe.elements.structure import (
    combine_columns,
    combine_rows,
    get_types,
    is_structure,
    map_leaves,
)

_DTYPES: dict[type, Any] = {np.dtype(code).type: np.dtype(code) for code in "?bhilqBHILQefdFD"}
_DTYPES |= {bool: np.bool_, complex: np.complex128}
_LOSSLESS_PROMOTION_DTYPES = frozenset(map(np.dtype, "?bhiqBHIQefF"))
"""If numpy promotes mixed dtypes to one of these, it represents all their values exactly."""
_MAX_EXACT_FLOAT = 2**53
_DEFAULT_ARRAY_FUNCTION = np.ndarray.__array_function__
_MIN_ALLOCATOR_BYTES = 256 << 10

_batch_allocator: Callable[[int], Array] | None = None


def set_batch_allocator(allocate_bytes: Callable[[int], Array] | None) -> None:
    """Have `stack` build this process's large batches in the byte arrays of `allocate_bytes`."""
    global _batch_allocator
    _batch_allocator = allocate_bytes


def declare_sync[F: Callable[..., Any]](fn: F) -> F:
    """Declare that `fn` never returns an awaitable, even if its argument contains one."""
    fn.__aiopipe_sync__ = True  # type: ignore[attr-defined]
    return fn


def declare_batch_spec[F: Callable[..., Any]](
    leaf_spec: Callable[[Any, int | None], Any],
) -> Callable[[F], F]:
    """Declare a collate function's output per leaf as `leaf_spec(input_spec, row_count)`."""

    def batch_spec(spec: Any, rows: int | None) -> Any:
        return map_leaves(lambda leaf: leaf if leaf == Spec() else leaf_spec(leaf, rows), spec)

    def decorate(collate: F) -> F:
        collate.batch_spec = batch_spec  # type: ignore[attr-defined]
        return collate

    return decorate


def get_collated_spec(collate: Callable[..., Any], spec: Any, rows: int | None) -> Any:
    """Return the spec of `collate`'s result for `rows` elements of `spec`."""
    batch_spec = getattr(collate, "batch_spec", None)
    return Spec() if batch_spec is None else batch_spec(spec, rows)


@declare_sync
@declare_batch_spec(lambda leaf, rows: DatasetSpec(leaf))
def as_windows(rows: Sequence[Any]) -> Any:
    """Turn rows of one structure into that structure, with a `Window` at each leaf."""
    return combine_rows(rows, lambda column, path: WindowItems.window_class(column))


def _get_stacked_spec(leaf: Spec | DatasetSpec, rows: int | None) -> Any:
    if isinstance(leaf, DatasetSpec):
        return get_collated_spec(stack, get_collated_spec(stack, leaf.element_spec, None), rows)
    return Spec(leaf.dtype, None if leaf.shape is None else (rows, *leaf.shape))


@declare_sync
@declare_batch_spec(_get_stacked_spec)
def stack(rows: Sequence[Any]) -> Any:
    """Turn rows of one structure into that structure, with a new first axis on each leaf.

    Numbers, arrays, tensors and windows of them become one numpy array per leaf. Strings, bytes,
    lists and other objects are collected in a list. No value is changed.

    Args:
        rows: Elements of one structure.

    Returns:
        The batch, in the structure of a row.

    Raises:
        ValueError: The rows differ in structure or shape, or no dtype represents all values of a
            leaf exactly.

    >>> ap.stack([{"id": 1, "text": "a"}, {"id": 2, "text": "b"}])
    {'id': array([1, 2]), 'text': ['a', 'b']}
    """
    return stack_column(rows, "element")


def stack_column(column: Sequence[Any], path: str) -> Any:
    """Stack the values that the rows have at `path`."""
    value_types = get_types(column)
    if len(value_types) == 1:
        cls = type(column[0])
        if cls is dict or cls is tuple:
            return combine_columns(column, value_types, path, stack_column)
        if (stacked := _stack_homogeneous(column, cls)) is not None:
            return stacked
    if any(map(is_structure, value_types)):
        return combine_columns(column, value_types, path, stack_column)
    if not any(map(is_numeric, value_types)):
        return list(column)
    if not all(map(is_numeric, value_types)):
        raise lossless_cast.make_mixed_types_error(
            f"stack {path}", [cls.__name__ for cls in value_types]
        )
    if all(issubclass(cls, WindowItems) for cls in value_types):
        return _stack_windows(column, path)
    if value_types == {int, float}:  # Common in a JSON column.
        with contextlib.suppress(OverflowError):
            floats = np.fromiter(column, np.float64, len(column))
            if not (abs(floats) >= _MAX_EXACT_FLOAT).any() or floats.tolist() == list(column):
                return floats
    return _stack_arrays([_as_array(value, path) for value in column], path)


def _stack_homogeneous(column: Sequence[Any], cls: type) -> Any:
    """Stack values of one common type. Return `None` if the general path is required."""
    if cls is int:
        return lossless_cast.convert_integers(column)
    if cls is float:
        floats = np.empty(len(column), np.float64)
        struct.pack_into(f"{len(column)}d", floats.data, 0, *column)  # Twice as fast as numpy.
        return floats
    if cls is str:
        return list(column)
    if cls in _DTYPES:
        return np.fromiter(column, _DTYPES[cls], len(column))
    if cls is np.ndarray and _batch_allocator and _is_large_uniform_column(column):
        buffer = _batch_allocator(len(column) * column[0].nbytes).view(column[0].dtype)
        return np.stack(column, out=buffer.reshape(len(column), *column[0].shape))
    if (cls is np.ndarray and column[0].ndim) or cls in (np.datetime64, np.timedelta64):
        with contextlib.suppress(ValueError, TypeError, OverflowError):
            stacked = np.array(column)
            if (
                stacked.dtype in _LOSSLESS_PROMOTION_DTYPES
                or len({row.dtype for row in column}) == 1
            ):
                return stacked
    return None


def _is_large_uniform_column(arrays: Sequence[Array]) -> bool:
    return (
        len(arrays) * arrays[0].nbytes >= _MIN_ALLOCATOR_BYTES
        and arrays[0].dtype in _DTYPES.values()
        and len({(array.shape, array.dtype) for array in arrays}) == 1
    )


def is_numeric(cls: type) -> bool:
    """Return whether `stack` converts values of `cls` to an array."""
    if issubclass(cls, str | bytes):
        return False
    return (
        cls in (int, float, bool, complex)
        or issubclass(cls, np.ndarray | np.generic | WindowItems)
        or hasattr(cls, "__dlpack__")
    )


def _as_array(value: Any, path: str) -> Array:
    if isinstance(value, WindowItems):
        value = stack_column(value._items, path)
        if len(value) and not isinstance(value, np.ndarray):
            raise lossless_cast.make_mixed_types_error(
                f"stack {path}", ["arrays", "windows of other values"]
            )
    return lossless_cast.as_array(value, f"stack {path}")


def _stack_windows(windows: Sequence[WindowItems[Any]], path: str) -> Any:
    contents = [window._items for window in windows]
    flat = stack_column(list(chain.from_iterable(contents)), path)
    if isinstance(flat, list):
        return list(windows)
    if len(set(map(len, contents))) > 1:
        hint = "window with drop_remainder=True, pad them with collate=ap.pad()"
        raise _make_shape_error(path, [(len(items),) for items in contents], hint)
    count = len(contents)
    length = len(contents[0])

    def split_into_windows(leaf: Any) -> Any:
        if isinstance(leaf, list):
            return [leaf[start : start + length] for start in range(0, len(leaf), length)]
        return leaf.reshape(count, length, *leaf.shape[1:])

    return map_leaves(split_into_windows, flat)


def _stack_arrays(arrays: Sequence[Array], path: str) -> Array:
    if len({array.shape for array in arrays}) > 1:
        raise _make_shape_error(
            path, [array.shape for array in arrays], "pad them with collate=ap.pad()"
        )
    dtype = lossless_cast.find_common_dtype(arrays, f"stack {path}")
    if any(type(array).__array_function__ is not _DEFAULT_ARRAY_FUNCTION for array in arrays):
        return np.stack(arrays)  # A subclass may carry metadata, such as a unit.
    stacked = lossless_cast.allocate_zeros((len(arrays), *arrays[0].shape), dtype, arrays)
    for index, array in enumerate(arrays):
        stacked[index, ...] = array
    return stacked


def _make_shape_error(path: str, shapes: list[tuple[int, ...]], hint: str) -> ValueError:
    index = next(index for index, shape in enumerate(shapes) if shape != shapes[0])
    problem = f"row 0 has shape {shapes[0]} but row {index} has {shapes[index]}"
    return lossless_cast.make_collate_error(f"stack {path}", problem, hint)
