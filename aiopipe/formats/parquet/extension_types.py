"""Arrow extension types whose stored form is not their value: tensors and pandas periods.

pyarrow returns a tensor as a flat list, and a period as its ordinal. The tensor layouts follow
Arrow's "Canonical Extension Types": logical axis `i` is physical axis `permutation[i]`.
"""

import importlib
import json
import re
from typing import Any

import numpy as np

_FIXED_TENSOR = "arrow.fixed_shape_tensor"
_VARIABLE_TENSOR = "arrow.variable_shape_tensor"
_PERIOD = "pandas.period"
_PERMUTATION = re.compile(r"permutation=(\[[\d,]*\])")


def is_encoded(field: Any) -> bool:
    """Return whether `field` has one of these extension types."""
    return _get_extension_name(field) in (_FIXED_TENSOR, _VARIABLE_TENSOR, _PERIOD)


def decode_values(stored_values: list[Any], field: Any) -> list[Any]:
    """Convert stored values: a tensor to nested lists, and a period to text such as "2020Q1"."""
    if _get_extension_name(field) == _PERIOD:
        period = _import_period_class(field)
        frequency = _get_frequency(field)
        return [
            None if ordinal is None else str(period(ordinal=ordinal, freq=frequency))
            for ordinal in stored_values
        ]
    permutation = _get_permutation(field.type)
    if _get_extension_name(field) == _FIXED_TENSOR:
        shape = field.type.shape
        return [
            None if items is None else _build_tensor(items, shape, permutation)
            for items in stored_values
        ]
    return [
        None if tensor is None else _build_tensor(tensor["data"], tensor["shape"], permutation)
        for tensor in stored_values
    ]


def encode_value(value: Any, field: Any) -> Any:
    """The inverse of `decode_values` for one value. A value in its stored form is unchanged."""
    if _get_extension_name(field) == _PERIOD:
        return _encode_period(value, field) if isinstance(value, str) else value
    return value if value is None or isinstance(value, dict) else _encode_tensor(value, field)


def _get_extension_name(field: Any) -> str:
    """pyarrow leaves the name in the field's metadata if no imported library has registered it."""
    unregistered_name = (field.metadata or {}).get(b"ARROW:extension:name", b"")
    return str(getattr(field.type, "extension_name", unregistered_name.decode()))


def _get_permutation(tensor_type: Any) -> list[int] | None:
    """pyarrow has no Python class for a variable-shape tensor, so only the type's text has it."""
    match = _PERMUTATION.search(str(tensor_type))
    return json.loads(match[1]) if match else None


def _build_tensor(items: list[Any], shape: list[int], permutation: list[int] | None) -> Any:
    tensor = np.fromiter(items, object, len(items)).reshape(shape)
    return (tensor.transpose(permutation) if permutation else tensor).tolist()


def _encode_tensor(value: Any, field: Any) -> Any:
    tensor = np.array(value, object)
    is_fixed = _get_extension_name(field) == _FIXED_TENSOR
    if is_fixed and tensor.ndim == 1:
        return value
    if permutation := _get_permutation(field.type):
        tensor = tensor.transpose(np.argsort(permutation).tolist())
    shape = list(tensor.shape)
    if not is_fixed:
        return {"data": tensor.ravel().tolist(), "shape": shape}
    if shape != field.type.shape:
        raise ValueError(f"expected a tensor of physical shape {field.type.shape}, got {shape}")
    return tensor.ravel().tolist()


def _get_frequency(field: Any) -> Any:
    if hasattr(field.type, "freq"):
        return field.type.freq
    return json.loads(field.metadata[b"ARROW:extension:metadata"])["freq"]


def _import_period_class(field: Any) -> Any:
    try:
        return importlib.import_module("pandas").Period
    except ImportError:
        raise ImportError(
            f"the Parquet field {field.name!r} holds pandas periods; "
            "install pandas, or omit its column with columns="
        ) from None


def _encode_period(text: str, field: Any) -> Any:
    period = _import_period_class(field)(text, freq=_get_frequency(field))
    if str(period) != text:
        raise ValueError(f"{text!r} would be read back as the period {str(period)!r}")
    return period.ordinal
