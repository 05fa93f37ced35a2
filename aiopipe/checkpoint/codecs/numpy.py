"""Codecs for numpy types. Each decoded array is writable and owns its memory."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from aiopipe.checkpoint.size_limits import MAX_IMPLIED_LENGTH
from aiopipe.errors import CheckpointError

type Array = np.ndarray[Any, Any]

# Records with object fields are allocated before their content is validated.
_MAX_OBJECT_RECORD_BYTES = 1 << 12


def encode_numpy_value(value: Any) -> tuple[str, Any] | None:
    """Return the tag and payload of a numpy value, or `None` for any other value."""
    if isinstance(value, np.dtype):
        return "dtype", _encode_dtype(value)
    if isinstance(value, np.generic):
        return None if _is_scalar_subclass(value) else ("scalar", np.asarray(value))
    if type(value) is np.ndarray or type(value) is np.memmap:
        if value.dtype.hasobject and value.itemsize > _MAX_OBJECT_RECORD_BYTES:
            return None
        if not value.itemsize and value.size > MAX_IMPLIED_LENGTH:
            return None
        content = value.ravel().tolist() if value.dtype.hasobject else value.tobytes()
        return "array", [_encode_dtype(value.dtype), list(value.shape), content]
    if isinstance(value, np.ndarray) and type(value) is np.ma.MaskedArray:
        fill_value = value.fill_value
        # numpy rejects its own default fill value for such a dtype.
        if _is_third_party(value.dtype) and isinstance(fill_value, bytes):
            fill_value = None
        parts = [value.data, np.ma.getmaskarray(value), fill_value]
        return "masked", [*parts, True] if value.hardmask else parts
    if type(value).__module__.startswith("numpy.random") and type(value) is np.random.Generator:
        return "generator", value.bit_generator.state
    return None


def encode_array_list(rows: list[Any]) -> tuple[str, list[Any]] | None:
    """Return one tag and payload for a list of arrays or scalars of one dtype, or `None`."""
    dtype = rows[0].dtype
    if dtype.hasobject or not dtype.itemsize or len({row.dtype for row in rows}) > 1:
        return None
    content = b"".join([row.tobytes() for row in rows])
    if isinstance(rows[0], np.generic):
        return (
            None if _is_scalar_subclass(rows[0]) else ("scalars", [_encode_dtype(dtype), content])
        )
    shapes = [row.shape for row in rows]
    if len(set(shapes)) == 1 and rows[0].size and rows[0].ndim:
        return "arrays", [_encode_dtype(dtype), [len(rows), *shapes[0]], content]
    return "ragged", [_encode_dtype(dtype), shapes, content]


def _is_scalar_subclass(value: np.generic) -> bool:
    return type(value) is not value.dtype.type or type(value) is np.record


def _encode_dtype(dtype: np.dtype[Any]) -> Any:
    if not _is_third_party(dtype):
        return "T" if dtype.kind == "T" else dtype_to_descr(dtype)
    # For example, bfloat16 after ml_dtypes is imported.
    if np.sctypeDict.get(dtype.name) == dtype:
        return dtype.name
    raise CheckpointError(
        f"it holds an array of {dtype}, which numpy cannot name; convert it with astype, or keep "
        "its bits with view, before it is buffered"
    )


def _is_third_party(dtype: np.dtype[Any]) -> bool:
    """Return whether `dtype` contains a third-party type, which numpy describes as raw bytes."""
    if dtype.fields:
        return any(_is_third_party(field[0].base) for field in dtype.fields.values())
    return dtype.type.__module__ != "numpy" and not dtype.hasobject


def _view_buffer(descr: Any, shape: list[int], content: bytes) -> Array:
    dtype = descr_to_dtype(descr)
    if dtype.itemsize == 0:
        if math.prod(map(int, shape)) > MAX_IMPLIED_LENGTH:
            raise ValueError(f"an array of zero-size items exceeds {MAX_IMPLIED_LENGTH} items")
        return np.ndarray(shape, dtype)
    return np.frombuffer(content, dtype).reshape(shape)


def _make_array(descr: Any, shape: list[int], content: bytes | list[Any]) -> Array:
    if isinstance(content, bytes):
        return _view_buffer(descr, shape, content).copy()
    dtype = descr_to_dtype(descr)
    if not dtype.hasobject or dtype.itemsize > _MAX_OBJECT_RECORD_BYTES:
        raise ValueError(f"expected an object dtype of bounded item size, got {dtype!s:.100}")
    array = np.empty(len(content), dtype)
    for index, item in enumerate(content):
        array[index] = item
    return array.reshape(shape)


def _make_arrays(descr: Any, shape: list[int], content: bytes) -> list[Array]:
    rows = _view_buffer(descr, shape, content)
    if not rows.nbytes:
        raise ValueError(f"expected non-empty stacked arrays, got shape {shape!r:.100}")
    return list(map(np.ndarray.copy, rows))


def _make_ragged(descr: Any, shapes: list[Any], content: bytes) -> list[Array]:
    flat = np.frombuffer(content, descr_to_dtype(descr))
    start = 0
    rows = []
    for shape in shapes:
        stop = start + math.prod(map(int, shape))
        rows.append(flat[start:stop].reshape(shape).copy())
        start = stop
    return rows


def _make_masked_array(data: Array, mask: Array, fill_value: Any, hard_mask: bool = False) -> Any:
    return np.ma.MaskedArray(data, mask, fill_value=fill_value, hard_mask=hard_mask)


def _make_generator(state: Any) -> np.random.Generator:
    generator_classes = (
        np.random.PCG64,
        np.random.PCG64DXSM,
        np.random.MT19937,
        np.random.Philox,
        np.random.SFC64,
    )
    bit_generator = {cls.__name__: cls for cls in generator_classes}[state["bit_generator"]](0)
    bit_generator.state = state
    return np.random.Generator(bit_generator)


DECODERS: dict[str, Callable[[Any], Any]] = {
    "dtype": descr_to_dtype,
    "scalar": lambda array: array[()],
    "scalars": lambda parts: list(np.frombuffer(parts[1], descr_to_dtype(parts[0])).copy()),
    "array": lambda parts: _make_array(*parts),
    "arrays": lambda parts: _make_arrays(*parts),
    "ragged": lambda parts: _make_ragged(*parts),
    "masked": lambda parts: _make_masked_array(*parts),
    "generator": _make_generator,
}
