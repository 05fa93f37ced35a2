"""Formatting and fingerprinting of one argument value of a plan."""

import reprlib
from typing import Any

from aiopipe.core.introspection import get_function_name
from aiopipe.elements.fingerprint import hash_sample, sample_value
from aiopipe.elements.redaction import redact_value
from aiopipe.elements.registry import get_qualified_name
from aiopipe.elements.spec import DatasetSpec, Spec
from aiopipe.elements.structure import SCALAR_TYPES, iter_leaves

_TRUNCATING_REPR = reprlib.Repr(maxstring=80)


class DisplayedOptions:
    """The base of options classes, such as `Retry`, whose `repr` may appear in a plan's label."""

    __slots__ = ()


def format_argument(value: Any) -> str:
    """Return a short text for `value`. Labels go into checkpoints and logs, so data is omitted."""
    if type(value) in SCALAR_TYPES:
        return _TRUNCATING_REPR.repr(redact_value(value))
    if callable(value):
        return get_function_name(value)
    if isinstance(value, DisplayedOptions) or _is_spec(value):
        return repr(value)
    if isinstance(value, list | tuple) and len(value) <= 8 and {*map(type, value)} <= {int, float}:
        return repr(value)
    return f"<{type(value).__name__}>"


def fingerprint_argument(value: Any) -> Any:
    """Return what a checkpoint stores to identify `value`. The result is part of its format."""
    if type(value) in SCALAR_TYPES:
        return value
    if callable(value):
        return "a function"
    if _is_spec(value):
        return repr(value)
    class_name = get_qualified_name(type(value)).rpartition(".")[2]
    return f"{class_name} {hash_sample(sample_value(value))}"


def _is_spec(value: Any) -> bool:
    matches = (isinstance(leaf, Spec | DatasetSpec) for _, leaf in iter_leaves(value))
    return next(matches, False) and all(matches)
