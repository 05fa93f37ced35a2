"""Type dispatch for `from_iterable`: selecting the source plan for an argument."""

import inspect
from collections.abc import AsyncIterable, Iterable, Mapping, MappingView, Sequence, Set
from typing import Any

from aiopipe.core.introspection import accepts_arg_count
from aiopipe.core.plan import Plan
from aiopipe.core.validators import function
from aiopipe.elements.nested import DatasetBase
from aiopipe.elements.tensors import is_tensor
from aiopipe.integrations.source_adapters import (
    has_skipped_indices,
    is_data_frame,
    is_pydantic_model,
)
from aiopipe.sources.indexed import FromSequence, Range
from aiopipe.sources.iterable import FromIterable
from aiopipe.sources.iterator_cursor import has_state


def make_source_plan(
    items: Any, resume: str | None = None, read_ahead: int | None = None, verify: bool = True
) -> Plan:
    """Return the plan that reads `items`."""
    if resume is not None or read_ahead is not None or verify is not True:
        FromIterable(items, resume, read_ahead, verify)  # Validates them for any kind of items.
    if type(items) in (list, tuple):
        return FromSequence(items, verify)
    if isinstance(items, DatasetBase):
        return items._plan  # type: ignore[no-any-return]
    if isinstance(items, range):
        return Range(items.start, items.stop, items.step)
    if inspect.iscoroutine(items):
        function("from_iterable: items", items)
    if isinstance(items, type) or (callable(items) and not is_iterable(items)):
        return FromIterable(_check_factory(items), resume, read_ahead, verify)
    check_ordered_iterable("from_iterable: items", items)
    if _is_indexed(items) and not has_skipped_indices(items):
        return FromSequence(items, verify)
    return FromIterable(items, resume, read_ahead, verify)


def is_iterable(items: Any) -> bool:
    return isinstance(items, Iterable | AsyncIterable) or _is_indexed(items)


def check_ordered_iterable(name: str, items: Any) -> None:
    """Raise `TypeError` unless `items` is iterable, with one unambiguous order of elements."""
    type_name = type(items).__name__
    if isinstance(items, Set) and not isinstance(items, MappingView):
        raise TypeError(
            f"{name} must have a fixed order, got a {type_name}; pass sorted(...) of it"
        )
    if is_data_frame(items):
        raise TypeError(
            f"{name} must be a sequence or an iterable, got a {type_name}, which is read by "
            "column; pass it to from_dataframe, or give from_arrays a dict of its columns"
        )
    if is_pydantic_model(items):
        raise TypeError(
            f"{name} must be a sequence or an iterable, got a {type_name}, which is read by field; "
            "pass the field that holds its items"
        )
    if isinstance(items, Mapping) or (hasattr(items, "keys") and hasattr(items, "__getitem__")):
        raise TypeError(
            f"{name} must be a sequence or an iterable, got a {type_name}, which is read by key; "
            "pass a list of its keys, values or rows"
        )
    if not is_iterable(items) or getattr(items, "ndim", None) == 0:
        message = f"{name} must be a sequence or an iterable, got {items!r:.100}"
        if hasattr(items, "__getitem__") and getattr(items, "ndim", None) != 0:
            message += "; to read it by position, use ap.range(length).map(items.__getitem__)"
        raise TypeError(message)


def _is_indexed(items: Any) -> bool:
    if isinstance(items, Sequence) or is_tensor(items):
        return True
    if not hasattr(items, "__len__") or has_state(items):
        return False
    # PyTorch's IterableDataset inherits a `__getitem__` that only raises, so the most derived of
    # these methods determines how the class is read.
    for base in type(items).__mro__:
        if "__getitem__" in vars(base):
            return True
        if "__iter__" in vars(base) or "__aiter__" in vars(base):
            break
    return False


def _check_factory(fn: Any) -> Any:
    if not accepts_arg_count(fn, 0):
        raise TypeError(
            f"from_iterable: items must be a function without arguments, got {fn!r:.100}"
        )
    return fn
