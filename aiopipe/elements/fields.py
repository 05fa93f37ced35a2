"""The declared fields of a record, as the writers store them."""

import collections
import dataclasses
from collections.abc import Mapping
from typing import Any

from aiopipe.elements.records import get_attributes, is_record, is_struct


def has_fields(value: Any) -> bool:
    """Return whether `value` is a record, other than a `UserDict` or `UserList`."""
    return is_record(type(value)) and not isinstance(value, Mapping | collections.UserList)


def get_fields(record: Any) -> dict[str, Any]:
    """Return the fields of an instance for which `has_fields` is true, by attribute name.

    Private attributes, cached properties and pydantic fields with `exclude=True` are omitted.
    """
    cls = type(record)
    if dataclasses.is_dataclass(cls):
        names = [field.name for field in dataclasses.fields(cls)]
    elif is_struct(cls):
        names = cls.__struct_fields__
    elif hasattr(cls, "__attrs_attrs__"):
        names = [field.name for field in cls.__attrs_attrs__]
    elif hasattr(cls, "model_fields"):
        excluded = {name for name, field in cls.model_fields.items() if field.exclude}
        return {name: value for name, value in record if name not in excluded}
    else:
        return get_attributes(record)
    return {name: getattr(record, name) for name in names}


def convert_to_dict(element: Any, needed_by: str) -> dict[str, Any]:
    """Return a mapping, a named tuple or a record as a dict, without copying its values."""
    if isinstance(element, Mapping):
        return dict(element)
    if isinstance(element, tuple) and hasattr(element, "_fields"):
        return dict(zip(element._fields, element, strict=True))
    if has_fields(element):
        return get_fields(element)
    raise TypeError(f"{needed_by} needs dicts or records, got {element!r:.100}")
