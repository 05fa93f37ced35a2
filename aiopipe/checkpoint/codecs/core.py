"""The codec between Python values and msgpack data. It preserves exact types.

Scalars, lists and dicts with text keys are stored natively. Any other value is a map of two
entries, `{"$": tag, "v": payload}`. Long homogeneous lists are stored by column, so that the work
per value is done in C. Decoding creates only the types listed here and registered ones.
"""

import enum
from collections.abc import Callable, Mapping
from operator import itemgetter
from typing import Any

import msgpack
import numpy as np

from aiopipe.checkpoint import size_limits
from aiopipe.checkpoint.codecs import jax, numpy, pandas, stdlib, torch
from aiopipe.elements import registry
from aiopipe.elements.failure import Failure
from aiopipe.elements.records import get_generic_origin, is_record
from aiopipe.elements.structure import is_named_tuple
from aiopipe.elements.tensors import is_tensor, is_tensor_subclass, is_wrapper_subclass
from aiopipe.errors import CheckpointError

MAX_DEPTH = 100
"""The maximum nesting depth of a saved value."""

_NATIVE_TYPES = frozenset({int, float, bool, str, bytes, type(None)})
_PACKED_TAG_PREFIX = b"\x82\xa1$"  # A map of two entries, and its first key.
_MIN_COLUMNAR_LENGTH = 8  # Shorter lists gain nothing from a columnar layout.


class EncodingError(CheckpointError):
    """A value cannot be saved. The caller adds its location to the message."""


def _wrap_payload(tag: str, payload: Any) -> dict[str, Any]:
    return {"$": tag, "v": payload}


def may_need_decoding(packed: bytes) -> bool:
    """Return whether `decode` could change a value in `packed`, msgpack of `Encoder`'s output."""
    return _PACKED_TAG_PREFIX in packed


class Encoder:
    """Encodes values, and collects the buffered errors among them in `failures`."""

    def __init__(self) -> None:
        self.failures: list[Failure] = []

    def encode(self, value: Any, depth: int = 0) -> Any:
        cls = type(value)
        if cls in _NATIVE_TYPES:
            if cls is int and not -(2**63) <= value < 2**64:
                return _wrap_payload("int", hex(value))
            if cls is str and not value.isascii() and not _is_packable(value):
                return _wrap_payload("str", value.encode(errors="surrogatepass"))
            return value
        if depth >= MAX_DEPTH:
            raise EncodingError(f"it contains itself, or nests deeper than {MAX_DEPTH} levels")
        if cls is list:
            return self._encode_list(value, depth + 1)
        if cls is dict and _has_plain_keys(value):
            return {key: self.encode(item, depth + 1) for key, item in value.items()}
        tag, payload = self.encode_tagged(value)
        return _wrap_payload(tag, self.encode(payload, depth + 1))

    def encode_tagged(self, value: Any) -> tuple[str, Any]:
        """Return the tag and payload of a value that msgpack cannot store natively."""
        cls = type(value)
        if encoding := registry.encodings_by_class.get(cls):
            if encoding.encode is registry.get_error_state:
                return "registered", [encoding.name, stdlib.redact_error_parts(value)]
            return "registered", [encoding.name, encoding.encode(value)]
        if encoding := stdlib.CODECS_BY_CLASS.get(cls):
            return encoding.name, encoding.encode(value)
        if cls is Failure:
            self.failures.append(value)
            return "failure", value.error
        if is_named_tuple(cls):
            return "namedtuple", stdlib.encode_named_tuple(value)
        if isinstance(value, BaseException):
            return "error", stdlib.encode_saved_error(value, _can_encode, _can_encode_attribute)
        if is_tensor_subclass(value):
            if not is_wrapper_subclass(value):
                return "tensor subclass", torch.encode_subclass(value)
        elif is_tensor(value):
            return "tensor", torch.encode_tensor(value)
        if parts := numpy.encode_numpy_value(value):
            return parts
        cls = get_generic_origin(cls)
        if encoding := registry.encodings_by_class.get(cls):
            return "registered", [encoding.name, encoding.encode(value)]
        if payload := pandas.encode_pandas_value(value):
            return "pandas", payload
        if jax.is_jax_array(value):
            return "jax array", jax.encode_jax_array(value)
        raise EncodingError(
            f"it holds a value of type {registry.get_qualified_name(cls)}, which has no encoding; "
            + _get_error_hint(cls)
        )

    def _encode_list(self, values: list[Any], depth: int) -> Any:
        if len(values) >= _MIN_COLUMNAR_LENGTH:
            value_types = set(map(type, values))
            if value_types <= _NATIVE_TYPES and _is_packable(values):
                return values
            if len(value_types) == 1 and (columns := _encode_columnar(values)):
                tag, parts = columns
                return _wrap_payload(tag, [self.encode(item, depth) for item in parts])
        return [self.encode(value, depth) for value in values]


def _get_error_hint(cls: type) -> str:
    if is_record(cls) or issubclass(cls, enum.Enum):
        return f"call aiopipe.register({cls.__name__}) first"
    return (
        "turn it into plain values or arrays in the function that makes it, as with "
        "response.json(), dict(row) or np.asarray(image), or call "
        f"aiopipe.register({cls.__name__}), with encode and decode if the class is a library's"
    )


def _is_packable(value: Any) -> bool:
    """Return whether msgpack accepts `value`. It rejects big integers and lone surrogates."""
    try:
        msgpack.packb(value)
    except OverflowError, UnicodeEncodeError:
        return False
    return True


def _has_plain_keys(value: dict[Any, Any]) -> bool:
    for key in value:
        if type(key) is not str or not (key.isascii() or _is_packable(key)):
            return False
    return "$" not in value


def _can_encode(value: Any) -> bool:
    try:
        Encoder().encode(value)
    except CheckpointError, RecursionError:
        return False
    return True


class _AttributeEncoder(Encoder):
    """Rejects nested errors, since each reference between errors would double the encoding work."""

    def encode_tagged(self, value: Any) -> tuple[str, Any]:
        if isinstance(value, BaseException):
            raise EncodingError("it holds another error")
        return super().encode_tagged(value)


def _can_encode_attribute(value: Any) -> bool:
    try:
        # Reserve half of the depth for the containers around the error.
        _AttributeEncoder().encode(value, MAX_DEPTH // 2)
    # An unsupported attribute is dropped, and must not fail the checkpoint.
    except Exception:
        return False
    return True


def _encode_columnar(rows: list[Any]) -> tuple[str, list[Any]] | None:
    first = rows[0]
    if type(first) is dict and first and _has_plain_keys(first):
        if len(set(map(tuple, rows))) == 1:
            return "dicts", [list(first), *(list(map(itemgetter(key), rows)) for key in first)]
    elif type(first) is tuple and 0 < len(first) <= len(rows) and len(set(map(len, rows))) == 1:
        return "tuples", [list(column) for column in zip(*rows, strict=True)]
    elif type(first) is np.ndarray or isinstance(first, np.generic):
        return numpy.encode_array_list(rows)
    return None


def _decode_dicts(keys: list[str], *columns: list[Any]) -> list[dict[str, Any]]:
    """Build rows by filling copies of one dict by column, which is twice as fast as by row."""
    rows = list(map(dict.copy, [dict.fromkeys(keys)] * len(columns[0])))
    for key, column in zip(keys, columns, strict=True):
        for row, value in zip(rows, column, strict=True):
            row[key] = value
    return rows


def _decode_chunks(chunks: list[bytes]) -> list[Any]:
    """Decode a list that `BufferSnapshot` packed in chunks."""
    return [value for chunk in chunks for value in decode(msgpack.unpackb(chunk))]


def _decode_registered(payload: Any) -> Any:
    name, parts = payload
    if name not in registry.encodings_by_name:
        raise CheckpointError(f"it holds a {name}; call aiopipe.register on that class first")
    return registry.encodings_by_name[name].decode(parts)


def _decode_failure(error: Any) -> Failure:
    if not isinstance(error, Exception):
        raise TypeError(f"a failure must hold an Exception, got {type(error).__name__}")
    return Failure(error)


_DECODERS: dict[str, Callable[[Any], Any]] = {
    "int": lambda digits: int(digits, 16),
    "str": lambda data: data.decode(errors="surrogatepass"),
    "dicts": lambda parts: _decode_dicts(*parts),
    "tuples": lambda columns: list(zip(*columns, strict=True)),
    "chunks": _decode_chunks,
    "registered": _decode_registered,
    "failure": _decode_failure,
    "namedtuple": lambda parts: stdlib.decode_named_tuple(*parts),
    "error": lambda parts: stdlib.decode_saved_error(*parts),
    "tensor": lambda parts: torch.decode_tensor(*parts),
    "tensor subclass": lambda parts: torch.decode_subclass(*parts),
    "pandas": lambda parts: pandas.decode_pandas_value(*parts),
    "jax array": lambda parts: jax.decode_jax_array(*parts),
    **numpy.DECODERS,
    **{encoding.name: encoding.decode for encoding in stdlib.CODECS_BY_CLASS.values()},
}


def decode(
    data: Any, depth: int = 0, extra_decoders: Mapping[str, Callable[[Any], Any]] = _DECODERS
) -> Any:
    """Invert `Encoder.encode`. Malformed data can raise any exception.

    `extra_decoders` has decoders for the tags that a subclass of `Encoder` adds.
    """
    cls = type(data)
    if cls in _NATIVE_TYPES:
        return data
    if depth > 2 * MAX_DEPTH:
        raise CheckpointError(f"it nests deeper than {MAX_DEPTH} levels")
    if cls is list:
        if _NATIVE_TYPES.issuperset(map(type, data)):
            return data[:]
        return [decode(item, depth + 1, extra_decoders) for item in data]
    if "$" in data:
        tag = data["$"]
        payload = decode(data["v"], depth + 1, extra_decoders)
        size_limits.check_payload(tag, payload)
        return (extra_decoders.get(tag) or _DECODERS[tag])(payload)
    return {
        key: item if type(item) in _NATIVE_TYPES else decode(item, depth + 1, extra_decoders)
        for key, item in data.items()
    }
