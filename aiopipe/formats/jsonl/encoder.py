"""A JSON encoder that rejects any value that it cannot represent exactly."""

import collections
import datetime
import enum
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from aiopipe.elements.fields import get_fields, has_fields
from aiopipe.elements.nested import WindowItems
from aiopipe.elements.registry import get_qualified_name

_EXACT_TYPES = frozenset({str, int, float, bool, type(None)})
_dumps = json.JSONEncoder(ensure_ascii=False, check_circular=False, separators=(",", ":")).encode


def encode_json(value: Any, location: str = "element") -> str:
    """Return `value` as JSON, or raise an error that names the inexact item of `location`."""
    return _dumps(convert_to_json_value(value, location))


def convert_to_json_value(value: Any, location: str) -> Any:
    """Return a copy of `value` that consists of dicts, lists and scalars, as for `encode_json`."""
    try:
        return _to_json_value(value)
    except _InexactValueError as error:
        path = "".join(f"[{key!r}]" for key in reversed(error.keys))
        raise TypeError(f"{location}{path} {error}; convert it first") from None
    except RecursionError:
        raise ValueError(f"{location} contains itself, or nests too deeply for JSON") from None


class _InexactValueError(Exception):
    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.keys: list[Any] = []


def _to_json_value(value: Any) -> Any:
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        for key in value:
            if not isinstance(key, str):
                raise _InexactValueError(
                    f"has the key {key!r:.50}, and a JSON key must be a string"
                )
        return {
            key: item if type(item) in _EXACT_TYPES else _convert_item(key, item)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple | WindowItems | collections.UserList):
        return [
            item if type(item) in _EXACT_TYPES else _convert_item(index, item)
            for index, item in enumerate(value)
        ]
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.kind in "biuUT" or value.dtype.char in "efd":
            return value.tolist()
        if value.dtype.kind == "O":
            return _to_json_value(value.tolist())
        raise _InexactValueError(f"has dtype {value.dtype}, which JSON cannot hold exactly")
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, enum.Enum):
        return _to_json_value(value.value)
    if has_fields(value):
        return _to_json_value(get_fields(value))
    raise _InexactValueError(
        f"is of type {get_qualified_name(type(value))}, which JSON cannot hold exactly"
    )


def _convert_item(key: Any, value: Any) -> Any:
    try:
        return _to_json_value(value)
    except _InexactValueError as error:
        error.keys.append(key)
        raise
