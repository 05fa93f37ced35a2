"""Fingerprints of values, computed from a sample of bounded size.

Checkpoints store the digests, so the sampling and serialization are part of the checkpoint format.
"""

import dataclasses
import datetime
import decimal
import enum
import functools
import hashlib
import pathlib
import uuid
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from aiopipe.elements.records import get_attributes, is_record
from aiopipe.elements.structure import SCALAR_TYPES
from aiopipe.elements.tensors import is_tensor

_SAMPLE_SIZES = (32, 16, 8, 4)  # By depth.
_ARRAY_SAMPLE_SIZE = 256
_TEXT_SAMPLE_SIZE = 1024
_NUMPY_TYPES = (np.ndarray, np.generic)
_TEXT_TYPES = (datetime.date, datetime.time, datetime.timedelta, decimal.Decimal, uuid.UUID)


def get_sample_indices(length: int, count: int) -> Sequence[int]:
    """Return at most `count` evenly spaced indices, including 0 and `length - 1`."""
    if length <= count:
        return range(length)
    return [index * (length - 1) // (count - 1) for index in range(count)]


@functools.lru_cache(maxsize=64)
def _get_array_indices(size: int) -> Any:
    return np.array(get_sample_indices(size, _ARRAY_SAMPLE_SIZE), np.intp)


def sample_value(value: Any, depth: int = 0) -> Any:
    """Return a small immutable sample of `value` that is equal in every process."""
    if type(value) in SCALAR_TYPES:
        return value
    if depth < len(_SAMPLE_SIZES):
        if type(value) is dict:
            return _sample_mapping(value, depth)
        if type(value) is list or type(value) is tuple:
            return _sample_sequence(value, depth)
    if isinstance(value, _NUMPY_TYPES):
        sample = np.asarray(value).flat[_get_array_indices(value.size)]
        content = (
            sample_value(sample.tolist(), depth) if value.dtype.hasobject else sample.tobytes()
        )
        return (value.dtype.str, value.shape, content)
    if is_tensor(value) and _is_dense(value):
        flat = value.detach().reshape(-1)[
            list(get_sample_indices(value.numel(), _ARRAY_SAMPLE_SIZE))
        ]
        return (str(value.dtype), tuple(value.shape), tuple(flat.tolist()))
    if isinstance(value, enum.Enum | pathlib.PurePath):
        return value.name  # The parent directory may differ between machines.
    if isinstance(value, _TEXT_TYPES):
        return str(value)
    if depth < len(_SAMPLE_SIZES):
        if dataclasses.is_dataclass(type(value)):
            value = {
                field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)
            }
        elif is_record(type(value)) and not isinstance(value, Mapping | Sequence):
            value = {name: item for name, item in get_attributes(value).items() if name[:1] != "_"}
        if isinstance(value, Mapping):
            return _sample_mapping(value, depth)
        if isinstance(value, set | frozenset) and value:
            value = _sort_scalars(value)
        if isinstance(value, Sequence):
            return _sample_sequence(value, depth)
    return type(value).__name__


def _sample_mapping(value: Mapping[Any, Any], depth: int) -> Any:
    names = sorted([key for key in value if type(key) is str]) or _sort_scalars(value)
    if len(names) > _SAMPLE_SIZES[0]:
        names = [names[index] for index in get_sample_indices(len(names), _SAMPLE_SIZES[0])]
    return (len(value), *[(name, sample_value(value[name], depth + 1)) for name in names])


def _sample_sequence(value: Sequence[Any], depth: int) -> Any:
    items = value
    if type(value) is not list or len(value) > _SAMPLE_SIZES[depth]:
        items = [value[index] for index in get_sample_indices(len(value), _SAMPLE_SIZES[depth])]
    return (
        len(value),
        *[item if type(item) in SCALAR_TYPES else sample_value(item, depth + 1) for item in items],
    )


def _is_dense(tensor: Any) -> bool:
    return str(tensor.layout) == "torch.strided" and not (tensor.is_nested or tensor.is_meta)


def _sort_scalars(keys: Iterable[Any]) -> list[Any]:
    return sorted((key for key in keys if type(key) in SCALAR_TYPES), key=_serialize_sample)


def hash_sample(sample: Any) -> str:
    """Return a 64-bit hexadecimal digest of a result of `sample_value`."""
    return hashlib.blake2b(_serialize_sample(sample).encode(), digest_size=8).hexdigest()


def _serialize_sample(sample: Any) -> str:
    if isinstance(sample, tuple):
        return f"({','.join(map(_serialize_sample, sample))})"
    if isinstance(sample, str | bytes) and len(sample) > 4 * _TEXT_SAMPLE_SIZE:
        return ascii(
            (len(sample), sample[:_TEXT_SAMPLE_SIZE], sample[:: len(sample) // _TEXT_SAMPLE_SIZE])
        )
    return hex(sample) if type(sample) is int else ascii(sample)
