"""Codecs for standard library types, named tuples and exceptions."""

import builtins
import collections
import datetime as dt
import decimal
import fractions
import functools
import pathlib
import types
import uuid
import weakref
import zoneinfo
from collections.abc import Callable
from typing import Any

from aiopipe import errors
from aiopipe.checkpoint.codecs.pandas import convert_to_stdlib_timezone, get_timezone_name
from aiopipe.elements.failure import INPUT_ATTRIBUTE, get_failed_input, set_failed_input
from aiopipe.elements.records import iter_subclasses, set_attributes
from aiopipe.elements.redaction import redact_error_message, redact_text, redact_value
from aiopipe.elements.registry import (
    Encoding,
    get_builtin_base,
    get_error_state,
    get_qualified_name,
    make_error,
)
from aiopipe.elements.structure import FROZEN_DICT_TYPES
from aiopipe.errors import CheckpointError, SavedError

_FACTORIES: dict[str | None, Any] = {
    None: None,
    **{cls.__name__: cls for cls in (int, float, str, list, dict, set, collections.Counter)},
}


def _encode_dict(mapping: dict[Any, Any]) -> list[list[Any]]:
    return [list(mapping), list(mapping.values())]


def _decode_dict(columns: list[list[Any]]) -> dict[Any, Any]:
    return dict(zip(*columns, strict=True))


def _encode_defaultdict(value: collections.defaultdict[Any, Any]) -> list[Any]:
    for name, factory in _FACTORIES.items():
        if value.default_factory is factory:
            return [name, dict(value)]
    raise CheckpointError(
        f"it holds a defaultdict of {value.default_factory!r}, which is code; use a dict, "
        "or a subclass given to aiopipe.register"
    )


def _encode_time_fields(value: dt.time | dt.datetime) -> list[Any]:
    value = convert_to_stdlib_timezone(value)
    return [value.hour, value.minute, value.second, value.microsecond, value.tzinfo, value.fold]


def _make_decoder(cls: Callable[..., Any]) -> Callable[[Any], Any]:
    return lambda parts: cls(*parts)


CODECS_BY_CLASS: dict[type, Encoding] = {
    tuple: Encoding("tuple", list, tuple),
    set: Encoding("set", list, set),
    frozenset: Encoding("frozenset", list, frozenset),
    dict: Encoding("dict", _encode_dict, _decode_dict),
    bytearray: Encoding("bytearray", bytes, lambda data: bytearray(memoryview(data))),
    complex: Encoding("complex", lambda z: [z.real, z.imag], _make_decoder(complex)),
    range: Encoding("range", lambda r: [r.start, r.stop, r.step], _make_decoder(range)),
    slice: Encoding("slice", lambda s: [s.start, s.stop, s.step], _make_decoder(slice)),
    collections.deque: Encoding(
        "deque", lambda d: [list(d), d.maxlen], _make_decoder(collections.deque)
    ),
    **{cls: Encoding("frozendict", dict, cls) for cls in FROZEN_DICT_TYPES},
    collections.OrderedDict: Encoding("OrderedDict", dict, collections.OrderedDict),
    collections.Counter: Encoding("Counter", dict, collections.Counter),
    collections.defaultdict: Encoding(
        "defaultdict",
        _encode_defaultdict,
        lambda parts: collections.defaultdict(_FACTORIES[parts[0]], parts[1]),
    ),
    types.SimpleNamespace: Encoding("namespace", vars, lambda d: types.SimpleNamespace(**d)),
    dt.date: Encoding("date", dt.date.toordinal, dt.date.fromordinal),
    dt.time: Encoding(
        "time", _encode_time_fields, lambda parts: dt.time(*parts[:-1], fold=parts[-1])
    ),
    dt.datetime: Encoding(
        "datetime",
        lambda t: [t.year, t.month, t.day, *_encode_time_fields(t)],
        lambda parts: dt.datetime(*parts[:-1], fold=parts[-1]),
    ),
    dt.timedelta: Encoding(
        "timedelta", lambda t: [t.days, t.seconds, t.microseconds], _make_decoder(dt.timedelta)
    ),
    dt.timezone: Encoding(
        "timezone", lambda z: list(z.__getinitargs__()), _make_decoder(dt.timezone)
    ),
    zoneinfo.ZoneInfo: Encoding("ZoneInfo", get_timezone_name, zoneinfo.ZoneInfo),
    decimal.Decimal: Encoding("Decimal", str, decimal.Decimal),
    fractions.Fraction: Encoding(
        "Fraction",
        lambda f: [f.numerator, f.denominator],
        lambda parts: fractions.Fraction(parts[0], parts[1]),
    ),
    uuid.UUID: Encoding("UUID", lambda u: u.bytes, lambda data: uuid.UUID(bytes=data)),
    type(pathlib.Path()): Encoding("Path", str, pathlib.Path),
    pathlib.PurePosixPath: Encoding("PurePosixPath", str, pathlib.PurePosixPath),
    pathlib.PureWindowsPath: Encoding("PureWindowsPath", str, pathlib.PureWindowsPath),
}

_named_tuples: weakref.WeakValueDictionary[tuple[str, ...], type] = weakref.WeakValueDictionary()


def encode_named_tuple(value: Any) -> list[Any]:
    key = (get_qualified_name(type(value)), *value._fields)
    _named_tuples[key] = type(value)
    parts = [list(key), list(value)]
    return [*parts, vars(value)] if getattr(value, "__dict__", None) else parts


def decode_named_tuple(
    names: list[str], parts: list[Any], state: dict[str, Any] | None = None
) -> Any:
    """Return an instance of the loaded class with these `names`, or else of a placeholder."""
    key = tuple(names)
    if len(parts) != len(key) - 1:
        raise ValueError(f"a named tuple must have {len(key) - 1} fields, got {len(parts)}")
    cls = _named_tuples.get(key)
    if cls is None:
        for subclass in iter_subclasses(tuple):
            names = [get_qualified_name(subclass), *getattr(subclass, "_fields", ())]
            if tuple(names) == key and "_is_placeholder" not in vars(subclass):
                cls = _named_tuples[key] = subclass
    if not state:
        return tuple.__new__(cls or _make_placeholder_namedtuple(key), parts)
    if cls is None:
        raise CheckpointError(f"it holds a {key[0]}; import that class before restoring")
    return set_attributes(tuple.__new__(cls, parts), state)


@functools.lru_cache(maxsize=256)
def _make_placeholder_namedtuple(key: tuple[str, ...]) -> type:
    module, _, name = key[0].rpartition(".")
    cls = collections.namedtuple(name, key[1:], rename=True, module=module)  # type: ignore[misc]
    cls._is_placeholder = True  # type: ignore[attr-defined]
    return cls


_KNOWN_ERRORS: dict[str, type[BaseException]] = {
    get_qualified_name(cls): cls
    for cls in (*vars(builtins).values(), *vars(errors).values())
    if isinstance(cls, type) and issubclass(cls, Exception) and cls is not SavedError
}


def encode_saved_error(
    error: BaseException,
    can_encode: Callable[[Any], bool],
    can_encode_attribute: Callable[[Any], bool],
) -> list[Any]:
    """Return the redacted class lineage, message, notes and encodable state of `error`."""
    if isinstance(error, SavedError):
        lineage = list(error.lineage)
    else:
        lineage = [get_qualified_name(cls) for cls in type(error).__mro__[:-1]]
    all_args, attributes = get_error_state(error)
    args = all_args if lineage[0] in _KNOWN_ERRORS else None
    public_attributes = {
        name: item
        for name, item in attributes.items()
        if _is_public(name) and can_encode_attribute(item)
    }
    element = get_failed_input(error)
    return [
        lineage,
        redact_error_message(error),
        [redact_text(str(note)) for note in getattr(error, "__notes__", ())],
        redact_value(args) if can_encode(args) else None,
        element if can_encode(element) else None,
        redact_value(public_attributes),
    ]


def redact_error_parts(error: BaseException) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return the redacted `get_error_state` of a registered error. Its failed input is data."""
    args, attributes = get_error_state(error)
    failed = {name: attributes.pop(name) for name in attributes.keys() & {INPUT_ATTRIBUTE}}
    return redact_value(args), redact_value(attributes) | failed


def decode_saved_error(
    lineage: list[str],
    message: str,
    notes: list[str],
    args: Any,
    element: Any,
    public_attributes: Any,
) -> Any:
    if args is None:
        error = make_error(_make_placeholder_error(tuple(lineage)), (message,), {})
    else:
        error = make_error(_KNOWN_ERRORS[lineage[0]], args, {})
    for note in notes:
        error.add_note(note)
    set_failed_input(error, element)
    vars(error).update({name: item for name, item in public_attributes.items() if _is_public(name)})
    return error


def _is_public(name: str) -> bool:
    # `SavedError` defines `lineage` itself.
    return not name.startswith("_") and name != "lineage"


@functools.lru_cache(maxsize=256)
def _make_placeholder_error(lineage: tuple[str, ...]) -> type[BaseException]:
    known = (_KNOWN_ERRORS[name] for name in lineage if name in _KNOWN_ERRORS)
    base = next((cls for cls in known if _accepts_message(cls)), Exception)
    bases = (SavedError,) if base is Exception else (SavedError, base)
    return type(lineage[0].rpartition(".")[2], bases, {"lineage": lineage})


def _accepts_message(cls: type[BaseException]) -> bool:
    return not issubclass(get_builtin_base(cls), UnicodeError | BaseExceptionGroup)
