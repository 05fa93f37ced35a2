"""Reflection on records: instances of classes whose attributes are all declared to be data.

Any other object may be a resource, such as a client, a file or a lock.
"""

import collections
import copy
import enum
import functools
import types
import typing
from annotationlib import Format
from collections.abc import Callable, Iterable, Iterator
from typing import Any

_RECORD_BASES = frozenset({types.SimpleNamespace, collections.UserDict, collections.UserList})
# Class attributes set by dataclasses, attrs, pydantic 2 and pydantic 1.
_RECORD_MARKERS = frozenset(
    {"__dataclass_fields__", "__attrs_attrs__", "model_fields_set", "__fields_set__"}
)


def _cache_per_class[T](fn: Callable[[type], T]) -> Callable[[type], T]:
    return functools.lru_cache(maxsize=1024)(fn)


@_cache_per_class
def is_record(cls: type) -> bool:
    """Return whether `cls` is a dataclass, a pydantic, attrs or msgspec class, or a namespace."""
    has_marker = any(
        base in _RECORD_BASES or not _RECORD_MARKERS.isdisjoint(vars(base)) for base in cls.__mro__
    )
    return (has_marker or is_struct(cls)) and not issubclass(cls, BaseException | enum.Enum)


def is_struct(cls: type) -> bool:
    return any((base.__module__, base.__name__) == ("msgspec", "Struct") for base in cls.__mro__)


def get_generic_origin(cls: type) -> type:
    """Return `Page` for the pydantic model `Page[Row]`, and any other class unchanged."""
    return vars(cls).get("__pydantic_generic_metadata__", {}).get("origin") or cls


def get_field_classes(cls: type) -> Iterator[type]:
    """Yield the record and enum classes in the field annotations of `cls`."""
    return _iter_annotated_classes(_get_annotations(cls), set()) if is_record(cls) else iter(())


def _get_annotations(cls: Any) -> Iterable[Any]:
    if hasattr(cls, "model_fields"):
        return [field.annotation for field in cls.model_fields.values()]
    try:
        names = {cls.__name__: cls}
        return typing.get_type_hints(cls, localns=names, format=Format.FORWARDREF).values()
    except Exception:  # Evaluating a string annotation can raise anything.
        return ()


def _iter_annotated_classes(annotations: Iterable[Any], visited_ids: set[int]) -> Iterator[type]:
    for annotation in annotations:
        if isinstance(annotation, enum.Enum):  # In a `Literal`.
            yield type(annotation)
        elif origin := typing.get_origin(annotation):
            yield from _iter_annotated_classes([origin, *typing.get_args(annotation)], visited_ids)
        elif isinstance(annotation, type):
            if is_record(annotation) or issubclass(annotation, enum.Enum):
                yield from {annotation, get_generic_origin(annotation)}
        elif (
            hasattr(annotation, "__value__") and id(annotation) not in visited_ids
        ):  # A type alias.
            visited_ids.add(id(annotation))
            yield from _iter_annotated_classes([annotation.__value__], visited_ids)


def get_attributes(value: Any) -> dict[str, Any]:
    """Return the contents of the `__dict__` and slots of `value`."""
    state: Any = object.__getstate__(value)
    if isinstance(state, tuple):
        return {**(state[0] or {}), **state[1]}
    return dict(state or {})


def set_attributes(value: Any, attributes: dict[str, Any]) -> Any:
    """Invert `get_attributes`, bypassing properties, validators and `frozen=True`."""
    slots = _get_slots(type(value))
    for name, item in attributes.items():
        if name in slots:
            slots[name].__set__(value, item)
        else:
            object.__getattribute__(value, "__dict__")[name] = item
    return value


def shallow_copy(value: Any) -> Any:
    """Copy `value` without running code of its class, unless that extends an extension type."""
    cls = type(value)
    allocate = _get_allocator(cls)
    if allocate is None:
        return copy.copy(value)
    return set_attributes(allocate(cls), get_attributes(value))


@_cache_per_class
def _get_allocator(cls: type) -> Callable[[type], Any] | None:
    base = next(base for base in cls.__mro__ if not is_written_in_python(base))
    return base.__new__ if base in (object, types.SimpleNamespace) and not is_struct(cls) else None


def is_written_in_python(cls: type) -> bool:
    return not isinstance(vars(cls).get("__new__"), types.BuiltinFunctionType)


def iter_subclasses[T](base: type[T]) -> Iterator[type[T]]:
    """Yield the loaded direct and indirect subclasses of `base`, depth first."""
    for subclass in type.__subclasses__(base):
        yield subclass
        yield from iter_subclasses(subclass)


@_cache_per_class
def _get_slots(cls: type) -> dict[str, Any]:
    return {
        name: slot
        for base in reversed(cls.__mro__)
        for name, slot in vars(base).items()
        if type(slot) is types.MemberDescriptorType
    }
