"""The registry of user classes and their checkpoint encodings."""

import contextlib
import enum
from collections.abc import Callable
from typing import Any, NamedTuple

from aiopipe.elements.records import (
    get_attributes,
    get_field_classes,
    is_struct,
    is_written_in_python,
    set_attributes,
)


class Encoding(NamedTuple):
    name: str
    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]


encodings_by_class: dict[type, Encoding] = {}
encodings_by_name: dict[str, Encoding] = {}
_stored_names: dict[type, str] = {}


def register[T](
    cls: type[T],
    encode: Callable[[T], Any] | None = None,
    decode: Callable[[Any], T] | None = None,
    *,
    name: str | None = None,
) -> type[T]:
    """Allow instances of `cls` in checkpoints. It can be used as a class decorator.

    Enums are saved by value. Records (dataclasses, and pydantic, attrs and msgspec classes),
    exceptions and other classes written in Python are saved by their attributes, and are restored
    without validation. Any other class requires `encode` and `decode`.

    Registering a record also registers the records and enums in its field annotations, so one call
    covers an SDK's whole response. Register the class in each process, before restoring.

    Args:
        cls: The class to register.
        encode: Converts an instance to values that a checkpoint supports.
        decode: The inverse of `encode`.
        name: Identifies the class in checkpoints. The default is its module and qualified name,
            so pass one if the class may move.

    Returns:
        `cls`.

    Raises:
        TypeError: `cls` is not a class, or it requires `encode` and `decode` and one is missing.

    >>> from dataclasses import dataclass
    >>> @ap.register
    ... @dataclass
    ... class Point:
    ...     x: int
    >>> it = ap.range(3).iterator()
    >>> it.user_state["best"] = Point(7)
    >>> ap.range(3).iterator(it.checkpoint()).user_state
    {'best': Point(x=7)}
    """
    if not isinstance(cls, type):
        raise TypeError(f"register: cls must be a class, got {cls!r}")
    if encode is None and decode is None:
        encode, decode = _get_default_codec(cls)
    if not callable(encode) or not callable(decode):
        raise TypeError(
            f"register: encode and decode must both be functions, got {encode!r} and {decode!r}"
        )
    encoding = Encoding(name or get_qualified_name(cls), encode, decode)
    encodings_by_class[cls] = encodings_by_name[encoding.name] = encoding
    for field_class in get_field_classes(cls):
        if field_class not in encodings_by_class:
            # Saving an instance reports the missing encoding.
            with contextlib.suppress(TypeError):
                register(field_class)
    return cls


def stored_as[C: type](name: str) -> Callable[[C], C]:
    """Return a class decorator that fixes the stored name, so that the class can be moved."""

    def set_stored_name(cls: C) -> C:
        _stored_names[cls] = name
        return cls

    return set_stored_name


def get_qualified_name(cls: type) -> str:
    """Return the stored name of `cls`: from `stored_as`, or its module and qualified name."""
    return _stored_names.get(cls) or f"{cls.__module__}.{cls.__qualname__}"


def _get_default_codec(cls: Any) -> tuple[Callable[[Any], Any], Callable[[Any], Any]]:
    if issubclass(cls, enum.Enum):
        return lambda member: member.value, cls
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return _encode_named_tuple, lambda state: _decode_named_tuple(cls, state)
    if issubclass(cls, BaseException):
        return get_error_state, lambda parts: make_error(cls, *parts)
    if is_struct(cls):  # A msgspec Struct can be created only by its constructor.
        if not hasattr(cls, "__post_init__"):
            return get_attributes, lambda state: _make_struct(cls, state)
    elif all(map(is_written_in_python, cls.__mro__[:-1])):
        return get_attributes, lambda state: set_attributes(object.__new__(cls), state)
    raise TypeError(
        f"register: {cls.__qualname__} may hold more than its attributes; give encode and decode"
    )


def _encode_named_tuple(value: Any) -> Any:
    state = get_attributes(value)
    return {"fields": list(value), "attributes": state} if state else list(value)


def _decode_named_tuple(cls: Any, state: Any) -> Any:
    if isinstance(state, dict):
        return set_attributes(tuple.__new__(cls, state["fields"]), state["attributes"])
    return tuple.__new__(cls, state)


def _make_struct(cls: Any, state: dict[str, Any]) -> Any:
    fields = {name: item for name, item in state.items() if name in cls.__struct_fields__}
    return set_attributes(cls(**fields), state)  # It may have a `__dict__` too.


def get_error_state(error: BaseException) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return the arguments that the built-in base of `error` pickles, and its attributes."""
    reduced: Any = get_builtin_base(type(error)).__reduce__(error)
    return reduced[1], dict(reduced[2]) if len(reduced) > 2 else {}


def make_error(cls: type[BaseException], args: tuple[Any, ...], state: dict[str, Any]) -> Any:
    """Invert `get_error_state` without calling `cls.__init__`, whose signature is unknown."""
    base = get_builtin_base(cls)
    error = base.__new__(cls, *args)
    base.__init__(error, *args)
    for name, item in state.items():
        object.__setattr__(error, name, item)
    return error


def get_builtin_base(cls: type[BaseException]) -> type[BaseException]:
    return next(base for base in cls.__mro__ if base.__module__ == "builtins")
