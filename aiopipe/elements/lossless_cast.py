"""Conversion of values to numpy arrays without loss.

`action` names the operation and the leaf in error messages, as in `stack element['id']`.
"""

import contextlib
import functools
import struct
from array import array as typed_array
from collections.abc import Sequence
from operator import countOf, iadd
from typing import Any

import numpy as np

type Array = np.ndarray[Any, Any]

_CONVERSION_HINT = "convert the values to one dtype first"


def make_collate_error(action: str, problem: str, hint: str) -> ValueError:
    if not action.startswith("pack"):  # `stack` and `pad` are collate functions; `pack` is not.
        hint += ", or keep the elements as they are with collate=list"
    return ValueError(f"cannot {action}: {problem}; {hint}")


def make_mixed_types_error(action: str, names: Sequence[str]) -> ValueError:
    return make_collate_error(action, f"it mixes {' and '.join(sorted(names))}", _CONVERSION_HINT)


def convert_integers(values: Sequence[Any]) -> Array | None:
    """Return an int64 array, or `None` if a value is not an integer in its range."""
    array = np.empty(len(values), np.int64)
    try:
        struct.pack_into(f"{len(values)}q", array.data, 0, *values)  # Twice as fast as numpy.
    except struct.error, TypeError:
        return None
    return array


def convert_integer_lists(rows: Sequence[list[Any]]) -> Array | None:
    """Return `convert_integers` of the concatenation of `rows`."""
    unsigned = typed_array("Q")  # Python converts to this type three times as fast as to others.
    with contextlib.suppress(OverflowError, TypeError):
        for row in rows:
            unsigned.fromlist(row)
        joined = np.frombuffer(unsigned, np.int64)
        if joined.min(initial=0) >= 0:
            return joined
    return convert_integers(functools.reduce(iadd, rows, []))


def as_array(value: Any, action: str) -> Array:
    """Convert a number, array or tensor to an array, which may share memory with `value`."""
    try:
        array: Array = np.asanyarray(value)
    except (TypeError, RuntimeError) as error:
        raise make_collate_error(
            action,
            f"numpy cannot read this {type(value).__name__} ({error})",
            "convert it first, or pass its own library's function as collate",
        ) from error
    if type(value) is int and array.dtype.hasobject:
        raise _make_precision_error(action, value, "64 bits")
    return array


def allocate_zeros(shape: tuple[int, ...], dtype: np.dtype[Any], parts: Sequence[Array]) -> Array:
    """Allocate the destination for `parts`. It is a masked array if any part is masked."""
    zeros = np.zeros(shape, dtype)
    if countOf(map(type, parts), np.ndarray) == len(parts):
        return zeros
    masked = [part for part in parts if isinstance(part, np.ma.MaskedArray)]
    if not masked:
        return zeros
    fill_values = (
        part.fill_value for part in masked if part.dtype == dtype and part is not np.ma.masked
    )
    return np.ma.MaskedArray(zeros, mask=False, fill_value=next(fill_values, None))


def find_common_dtype(arrays: Sequence[Array], action: str) -> np.dtype[Any]:
    """Return a dtype that represents every value exactly, ignoring empty arrays."""
    dtypes: set[np.dtype[Any]] = {array.dtype for array in arrays}
    if len(dtypes) > 1:
        arrays = [a for a in arrays if a.size and a is not np.ma.masked] or arrays[:1]
        dtypes = {array.dtype for array in arrays}
    if len(dtypes) == 1:
        return dtypes.pop()
    kinds = {dtype.kind for dtype in dtypes}
    common_dtype = None
    if kinds <= set("biufc") or (len(kinds) == 1 and kinds != {"V"}):
        # For example, timedelta months and days.
        with contextlib.suppress(TypeError, OverflowError):
            common_dtype = np.result_type(*dtypes)
    if common_dtype is None:
        raise make_mixed_types_error(action, list(map(str, dtypes)))
    # numpy promotes uint64 with a signed type to float64.
    if kinds <= set("biu") and common_dtype.kind == "f":
        common_dtype = np.dtype(
            np.int64 if any((array < 0).any() for array in arrays) else np.uint64
        )
    for array in arrays:
        cast_losslessly(array, common_dtype, action)
    return common_dtype


def cast_losslessly(array: Array, dtype: np.dtype[Any], action: str) -> Array:
    """Cast `array` to `dtype`, or raise `ValueError` if that would change a value."""
    if array.dtype == dtype or not array.size:
        return array.astype(dtype, copy=False)
    kinds = {array.dtype.kind, dtype.kind}
    if len(kinds) > 1 and not kinds <= set("biufc"):
        raise make_mixed_types_error(action, [str(array.dtype), str(dtype)])
    if dtype.kind in "biu" and np.can_cast(array.dtype, dtype):
        return array.astype(dtype)
    try:
        result = _cast_silently(array, dtype)
        round_trip = _cast_silently(result, array.dtype)
    except OverflowError:
        raise _make_precision_error(action, array.flat[0], str(dtype)) from None
    changed = (round_trip != array) & (array == array)  # NaN and NaT are unequal to themselves.
    if array.dtype.kind in "iu":  # An integer can wrap or saturate and still round-trip.
        changed |= result.astype(object) != array.astype(object)
    elif dtype.kind in "biu":
        changed |= array != array
    if np.any(changed):
        raise _make_precision_error(action, array[changed].flat[0], str(dtype))
    return result


def _cast_silently(array: Array, dtype: np.dtype[Any]) -> Array:
    """Return `array.astype(dtype)` without warnings about overflow or imaginary parts."""
    with np.errstate(all="ignore"):
        return (array.real if array.dtype.kind == "c" != dtype.kind else array).astype(dtype)


def _make_precision_error(action: str, value: Any, target: str) -> ValueError:
    return make_collate_error(action, f"{value} does not fit exactly in {target}", _CONVERSION_HINT)
