"""Traversal of nested structures. Tuples, named tuples and dicts are nodes; the rest are leaves."""

import builtins
import copy
import sys
from collections import UserDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import countOf, itemgetter
from typing import Any

SCALAR_TYPES = frozenset({int, float, bool, str, bytes, complex, type(None)})
"""Immutable types that contain no other values."""
DICT_TYPES = (dict, UserDict)
"""Hugging Face tokenizers and processors return a `UserDict`."""
FROZEN_DICT_TYPES: tuple[Any, ...] = (
    (vars(builtins)["frozendict"],) if sys.version_info >= (3, 15) else ()
)


def is_structure(cls: type) -> bool:
    """Return whether values of `cls` have components."""
    return cls is tuple or issubclass(cls, DICT_TYPES) or is_named_tuple(cls)


def is_named_tuple(cls: type) -> bool:
    return issubclass(cls, tuple) and hasattr(cls, "_fields")


def get_keys(structure: Any) -> Iterable[Any]:
    """Return the keys of a dict, or the indices of a tuple."""
    return structure if isinstance(structure, DICT_TYPES) else range(len(structure))


def rebuild_structure(template: Any, components: Iterable[Any]) -> Any:
    """Return a structure of `components` with the type and keys of `template`."""
    cls = type(template)
    if cls is dict:
        return dict(zip(template, components, strict=True))
    if isinstance(template, tuple):
        return tuple.__new__(cls, components)
    result = copy.copy(template)
    for key, component in zip(template, components, strict=True):
        result[key] = component
    return result


def unwrap_user_dict(structure: Any) -> Any:
    """Convert a `UserDict` to a dict. Its attributes, such as token offsets, describe one row."""
    return dict(structure) if isinstance(structure, UserDict) else structure


def map_leaves(fn: Callable[[Any], Any], value: Any) -> Any:
    """Return the structure of `value` with `fn` applied to each leaf."""
    if not is_structure(type(value)):
        return fn(value)
    return rebuild_structure(value, [map_leaves(fn, value[key]) for key in get_keys(value)])


def iter_leaves(value: Any, path: str = "element") -> Iterator[tuple[str, Any]]:
    """Yield each leaf with its path, such as `element['image'][0]`."""
    if is_structure(type(value)):
        for key in get_keys(value):
            yield from iter_leaves(value[key], f"{path}[{key!r}]")
    else:
        yield path, value


def describe_structure(value: Any) -> str:
    """Describe the top level of the structure of `value` for an error message."""
    if isinstance(value, DICT_TYPES):
        return f"a dict with keys {', '.join(sorted(map(repr, value))) or '(none)'}"
    if is_named_tuple(type(value)):
        return f"a {type(value).__name__} with fields {', '.join(value._fields) or '(none)'}"
    return f"a tuple of {len(value)}" if type(value) is tuple else "a leaf"


def get_types(values: Sequence[Any]) -> set[type]:
    """Return the set of types in `values`."""
    # Usually there is one type, and counting is faster than building a set.
    if values and countOf(map(type, values), type(values[0])) == len(values):
        return {type(values[0])}
    return set(map(type, values))


def combine_rows(
    rows: Sequence[Any], merge: Callable[[Sequence[Any], str], Any], path: str = "element"
) -> Any:
    """Turn rows of one structure into that structure, with `merge(column, path)` at each leaf."""
    row_types = get_types(rows)
    if row_types <= SCALAR_TYPES or not any(map(is_structure, row_types)):
        return merge(rows, path)
    return combine_columns(
        rows, row_types, path, lambda column, path: combine_rows(column, merge, path)
    )


def combine_columns(
    rows: Sequence[Any], row_types: set[type], path: str, merge: Callable[[Sequence[Any], str], Any]
) -> Any:
    """Apply one level of `combine_rows`. At least one of `row_types` must be a structure."""
    first = unwrap_user_dict(rows[0])
    # An extra key in a plain dict changes the total length, or causes a LookupError below.
    if row_types not in ({dict}, {tuple}) or sum(map(len, rows)) != len(first) * len(rows):
        _check_same_components(rows, path)
    try:
        columns = [(key, list(map(itemgetter(key), rows))) for key in get_keys(first)]
    except LookupError:
        _check_same_components(rows, path)
        raise
    return rebuild_structure(first, [merge(column, f"{path}[{key!r}]") for key, column in columns])


def _check_same_components(rows: Sequence[Any], path: str) -> None:
    expected = _get_component_keys(rows[0])
    for index, row in enumerate(rows):
        if _get_component_keys(row) != expected:
            raise ValueError(
                f"{path} is {describe_structure(rows[0])} in row 0 but {describe_structure(row)} "
                f"in row {index}; "
                "give the elements one structure, or keep them whole with collate=list"
            )


def _get_component_keys(value: Any) -> Any:
    if isinstance(value, DICT_TYPES):
        return value.keys()
    if type(value) is tuple:
        return len(value)
    # Compare by name, since a restored named tuple may have a placeholder class.
    return (type(value).__name__, value._fields) if is_named_tuple(type(value)) else None
