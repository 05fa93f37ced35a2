"""Checksums of whole values, equal in every process.

They do not depend on the order of a set or a dict, on an object's address or on an array's memory
layout. Checkpoints store them, so the encoding is part of the checkpoint format.
"""

import dataclasses
import datetime
import decimal
import enum
import fractions
import functools
import io
import marshal
import numbers
import pathlib
import uuid
import zlib
from collections.abc import Buffer, Callable, Mapping, Sequence, Set
from typing import Any

import msgpack
import numpy as np

from aiopipe.elements.fingerprint import get_sample_indices
from aiopipe.elements.records import get_attributes, is_record
from aiopipe.elements.structure import SCALAR_TYPES
from aiopipe.elements.tensors import is_tensor

MAX_DATA_BYTES = 256 << 20
"""The number of bytes of a source's data that are read in full. The remainder is sampled."""
MARSHAL_VERSION = 2
"""The last version whose output depends on the values alone, not on reference counts."""

_SAMPLE_BYTES = 256 << 10
_SAMPLE_BLOCK_COUNT = 64
_SAMPLE_ITEM_COUNT = 256
_CHUNK_BYTES = 1 << 20
_MAX_CHUNK_LENGTH = 1024
_MAX_DEPTH = 32
_TEXT_TYPES = (
    datetime.date,
    datetime.time,
    datetime.timedelta,
    decimal.Decimal,
    fractions.Fraction,
    pathlib.PurePath,
    range,
    uuid.UUID,
)
_pack_plain_data = msgpack.Packer().pack


@functools.cache
def _load_sorting_encoder() -> Callable[[Any], bytes]:
    import msgspec.msgpack

    return msgspec.msgpack.Encoder(order="deterministic").encode


def compute_checksum(value: Any) -> int:
    """Return the CRC-32 of `value`, in full up to `MAX_DATA_BYTES` and sampled beyond that."""
    if type(value) is list or type(value) is tuple:
        return compute_sequence_checksum(value)
    return zlib.crc32(encode_value(value, _Normalizer(MAX_DATA_BYTES)))


def compute_sequence_checksum(items: Any) -> int:
    """Return `compute_checksum` of any object that has a length and can be sliced."""
    checksum = start = 0
    chunk_length = 1
    remaining_bytes = MAX_DATA_BYTES
    while start < len(items) and remaining_bytes > 0:
        normalizer = _Normalizer(remaining_bytes)
        encoded = encode_value(items[start : start + chunk_length], normalizer)
        checksum = zlib.crc32(encoded, checksum)
        start += chunk_length
        chunk_bytes = len(encoded) + remaining_bytes - normalizer.remaining_bytes
        remaining_bytes -= chunk_bytes
        fitting_length = max(1, chunk_length * _CHUNK_BYTES // chunk_bytes)
        chunk_length = min(4 * chunk_length, fitting_length, _MAX_CHUNK_LENGTH)
    for offset in get_sample_indices(len(items) - start, _SAMPLE_ITEM_COUNT):
        checksum = zlib.crc32(encode_value(items[start + offset]), checksum)
    return checksum


def encode_value(value: Any, normalizer: _Normalizer | None = None) -> bytes:
    """Return canonical bytes of `value`. Without `normalizer`, arrays over 256 KiB are sampled."""
    cls = type(value)
    if cls is dict or cls is list or cls is tuple:
        try:
            # msgspec sorts dict keys in C, but it orders a set of sets by `<`, which is not a
            # total order. msgpack raises for a set, and for any object that could contain one.
            _pack_plain_data(value)
            return _load_sorting_encoder()(value)
        except Exception:
            pass
    normalizer = normalizer or _Normalizer(0)
    return marshal.dumps(normalizer.normalize(value, 0), MARSHAL_VERSION)


class _Normalizer:
    """Converts one value to nested tuples and lists of scalars."""

    __slots__ = ("_inside_object", "_visited", "remaining_bytes")

    def __init__(self, remaining_bytes: int) -> None:
        self.remaining_bytes = remaining_bytes
        """The remaining budget of bytes to read in full."""
        self._visited: dict[int, tuple[Any, Any]] = {}
        """By id: the value, which keeps the id in use, and its normalized form."""
        self._inside_object = False

    def normalize(self, value: Any, depth: int) -> Any:
        if type(value) in SCALAR_TYPES:
            return value
        if id(value) in self._visited:
            return self._visited[id(value)][1]
        result: Any = type(value).__name__
        if depth < _MAX_DEPTH:
            self._visited[id(value)] = value, result  # A cycle ends at the type's name.
            try:
                parts = self._normalize_parts(value, depth + 1)
            except Exception:  # A value that cannot be inspected must not break its stream.
                return result
            encoded = marshal.dumps(parts, MARSHAL_VERSION)
            self.remaining_bytes -= len(encoded)
            result = (zlib.crc32(encoded),)
            self._visited[id(value)] = value, result
        return result

    def _normalize_parts(self, value: Any, depth: int) -> Any:
        cls = type(value)
        if cls is dict:
            return self._normalize_mapping(value, depth)
        if cls is list or cls is tuple:
            return self._normalize_items(value, depth)
        if isinstance(value, np.ndarray | np.generic):
            return self._normalize_array(value, depth)
        if is_tensor(value):
            return self._normalize_tensor(value)
        if isinstance(value, enum.Enum):
            return value.name
        if isinstance(value, _TEXT_TYPES):
            return str(value)
        if isinstance(value, str):
            return str.__str__(value)
        if isinstance(value, numbers.Number):
            return int(value) if isinstance(value, int) else complex(value)  # type: ignore[call-overload]
        if _is_array_like(value):
            return self._normalize_array(np.asarray(value), depth)
        if isinstance(value, Buffer):
            return self._normalize_array(np.asarray(memoryview(value)), depth)
        if isinstance(value, io.BytesIO | io.StringIO):
            return value.getvalue()
        if isinstance(value, functools.partial):
            return self._normalize_items([value.func, value.args, value.keywords], depth)
        if dataclasses.is_dataclass(cls):
            fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(cls)}
            return self._normalize_mapping(fields, depth)
        if isinstance(value, Mapping):
            return self._normalize_mapping(value, depth)
        if isinstance(value, Set):
            return sorted([self._encode_key(item, depth) for item in value])
        if isinstance(value, Sequence):
            return self._normalize_items(list(value), depth)
        return cls.__name__, self._normalize_attributes(value, depth)

    def _encode_key(self, key: Any, depth: int) -> bytes:
        return marshal.dumps(self.normalize(key, depth), MARSHAL_VERSION)

    def _normalize_items(self, items: Sequence[Any], depth: int) -> Any:
        if SCALAR_TYPES.issuperset(map(type, items)):
            return items
        return [self.normalize(item, depth) for item in items]

    def _normalize_mapping(self, mapping: Mapping[Any, Any], depth: int) -> Any:
        if {str}.issuperset(map(type, mapping)):
            return [(key, self.normalize(mapping[key], depth)) for key in sorted(mapping)]
        return sorted(
            self._encode_key(key, depth) + self._encode_key(item, depth)
            for key, item in mapping.items()
        )

    def _normalize_attributes(self, value: Any, depth: int) -> Any:
        """Normalize the public attributes of `value`, or its private ones if it has no others.

        An object that is not a record may reference a client or a model, so other such objects
        nested in it contribute only their type.
        """
        if isinstance(value, type) or callable(value):
            return getattr(value, "__name__", None)
        was_inside_object = self._inside_object
        if not is_record(type(value)):
            if was_inside_object:
                return None
            self._inside_object = True
        try:
            attributes = get_attributes(value)
            public = {name: item for name, item in attributes.items() if name[:1] != "_"}
            return self._normalize_mapping(public or attributes, depth)
        finally:
            self._inside_object = was_inside_object

    def _normalize_array(self, array: Any, depth: int) -> Any:
        if type(array) is not np.ndarray:
            if hasattr(array, "mask"):
                return self._normalize_items([array.filled(), array.mask], depth)
            array = np.asarray(array)
        dtype = array.dtype
        if dtype.names:  # The padding between fields is uninitialized.
            return self._normalize_mapping({name: array[name] for name in dtype.names}, depth)
        indices = self._select_sample(array.size, array.itemsize)
        values = array.ravel() if indices is None else array.flat[indices]
        if dtype.hasobject:
            return array.shape, self._checksum_objects(values.tolist(), depth)
        if dtype.char in "gG":  # Extended precision is padded too.
            values = values.astype(np.complex128)
        return dtype.str, array.shape, zlib.crc32(values.view(np.uint8))

    def _checksum_objects(self, items: list[Any], depth: int) -> Any:
        # Only a top-level array is chunked: a nested one could be part of a cycle.
        if depth <= 2 and len(items) > _MAX_CHUNK_LENGTH:
            return compute_sequence_checksum(items)
        return self._normalize_items(items, depth)

    def _normalize_tensor(self, tensor: Any) -> Any:
        import torch

        header = str(tensor.dtype), tuple(tensor.shape)
        tensor = tensor.detach()
        if tensor.layout != torch.strided:
            entries = tensor.to_sparse_coo().coalesce()
            return header, [*map(self._normalize_tensor, (entries.indices(), entries.values()))]
        values = tensor.reshape(-1)
        indices = self._select_sample(len(values), tensor.element_size())
        if indices is not None:
            values = values[torch.from_numpy(indices)]
        values = values.cpu().resolve_conj().resolve_neg().contiguous()
        # `contiguous` keeps any stride in a tensor of one element, and `view` requires stride 1.
        values = values.as_strided(values.shape, (1,))
        return header, zlib.crc32(values.view(torch.uint8).numpy())

    def _select_sample(self, item_count: int, item_bytes: int) -> Any:
        """Return indices of evenly spaced blocks, or `None` to read the whole array."""
        total_bytes = item_count * item_bytes
        if total_bytes <= max(self.remaining_bytes, _SAMPLE_BYTES):
            self.remaining_bytes -= total_bytes
            return None
        self.remaining_bytes -= _SAMPLE_BYTES
        block_length = max(1, _SAMPLE_BYTES // _SAMPLE_BLOCK_COUNT // item_bytes)
        starts = np.array(
            get_sample_indices(item_count - block_length + 1, _SAMPLE_BLOCK_COUNT), np.intp
        )
        return (starts[:, None] + np.arange(block_length)).ravel()


def _is_array_like(value: Any) -> bool:
    """Return whether `value` converts to an array without I/O, as a decoded image does."""
    cls = type(value)
    if hasattr(cls, "__array_interface__"):
        return not getattr(value, "tile", None)  # Pillow's list of parts still to decode.
    markers = "to_numpy", "columns", "__dlpack__"
    return hasattr(cls, "__array__") and any(hasattr(cls, name) for name in markers)
