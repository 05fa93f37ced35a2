"""JSON Lines from columns of numbers and strings, byte for byte as from their rows."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from aiopipe.elements.structure import get_types
from aiopipe.formats.block_columns import NumberArray

type Encode = Callable[[Any], bytes]

_LIST_VALUE_TYPES = frozenset({str, int, bool, type(None)})


def encode_json_lines(columns: dict[str, Any], encode: Encode) -> bytes | None:
    """Return a line for each row, or `None` if a value needs the row encoder.

    Args:
        columns: A result of `read_named_columns`.
        encode: The `encode` method of a msgspec JSON encoder.
    """
    if not all(map(_is_encodable, columns.values())):
        return None
    # `json` encodes a row that has a numpy scalar, and writes exponents differently.
    uses_repr = any(map(_has_numpy_scalars, columns.values()))
    try:
        fields = [encode(name).replace(b"%", b"%%") + b":%b" for name in columns]
        cells = [_encode_column(column, encode, uses_repr) for column in columns.values()]
        template = b"{" + b",".join(fields) + b"}\n"
        return b"".join(map(template.__mod__, zip(*cells, strict=True)))
    except ValueError:  # A string has a lone surrogate, or an integer has too many digits.
        return None


def _is_encodable(column: Any) -> bool:
    if type(column) is NumberArray:
        return bool(np.isfinite(column.array).all())
    if type(column) is not list:
        return False
    value_types = get_types(column)
    return value_types <= _LIST_VALUE_TYPES or value_types == {np.str_}


def _has_numpy_scalars(column: Any) -> bool:
    return column.has_numpy_scalars if type(column) is NumberArray else type(column[0]) is np.str_


def _encode_column(column: Any, encode: Encode, uses_repr: bool) -> Iterable[bytes]:
    if type(column) is list:
        return map(encode, map(str.__str__, column) if type(column[0]) is np.str_ else column)
    values = column.array.tolist()
    if uses_repr and column.array.dtype.kind == "f":
        return repr(values).encode()[1:-1].split(b", ")
    return encode(values)[1:-1].split(b",")
