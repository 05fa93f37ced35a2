"""Argument validators. Each takes a parameter name and a value, and returns the value to store."""

import dataclasses
import inspect
import math
import numbers
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from aiopipe.elements.nested import DatasetBase

type Check = Callable[[str, Any], Any]


def argument(
    check: Check | None = None,
    *,
    default: Any = dataclasses.MISSING,
    tuning: bool = False,
    key: str | None = None,
) -> Any:
    """Declare a field of a plan.

    Args:
        check: The validator, which runs when the pipeline is built.
        default: The value if none is given. Without it the argument is required.
        tuning: The argument cannot change the stream, so it may differ between a checkpoint and
            the pipeline that restores it.
        key: The name of the field in checkpoints and graphs. It defaults to the field name.

    Returns:
        The declaration to assign to the field.
    """
    return dataclasses.field(
        default=default, metadata={"check": check, "tuning": tuning, "key": key}
    )


def integer(name: str, value: Any) -> int:
    """Accept an integer, including a numpy integer but not a `bool`."""
    if not isinstance(value, bool):
        try:
            return operator.index(value)
        except TypeError:
            pass
    raise TypeError(f"{name} must be an integer, got {value!r:.100}")


def at_least(minimum: int) -> Check:
    """Return a validator of integers that are `minimum` or more."""

    def check(name: str, value: Any) -> int:
        number = integer(name, value)
        if number < minimum:
            raise ValueError(f"{name} must be at least {minimum}, got {number}")
        return number

    return check


positive = at_least(1)
natural = at_least(0)


def seconds(name: str, value: Any) -> float:
    """Accept a finite, non-negative duration in seconds."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number of seconds, got {value!r:.100}")
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} must be a finite number of seconds, at least 0, got {value}")
    return float(value)


def boolean(name: str, value: Any) -> bool:
    """Accept `True` or `False`, including the numpy values."""
    if type(value) is not bool and not isinstance(value, np.bool_):
        raise TypeError(f"{name} must be True or False, got {value!r:.100}")
    return bool(value)


def string(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, got {value!r:.100}")
    return value


def function(name: str, value: Any) -> Any:
    """Accept a sync or async callable."""
    if callable(value):
        return value
    if inspect.iscoroutine(value):
        value.close()
        raise TypeError(
            f"{name} must be a function, got the coroutine {value.__qualname__}(...); "
            "pass the function itself, without calling it"
        )
    raise TypeError(f"{name} must be a function, got {value!r:.100}")


def dataset(name: str, value: Any) -> Any:
    """Accept a `Dataset`, and return its plan."""
    if not isinstance(value, DatasetBase):
        raise TypeError(
            f"{name} must be a Dataset, got {value!r:.100}; from_iterable makes one of an iterable"
        )
    return value._plan


def each(check: Check) -> Check:
    """Return a validator of sequences whose items pass `check`. It returns a tuple."""

    def check_each(name: str, values: Any) -> tuple[Any, ...]:
        if not isinstance(values, list | tuple | np.ndarray):
            raise TypeError(f"{name} must be a list or tuple, got {values!r:.100}")
        return tuple(check(f"{name}[{index}]", value) for index, value in enumerate(values))

    return check_each


def one_of(*choices: Any) -> Check:
    """Return a validator of the values that equal one of `choices` and have its type."""

    def check(name: str, value: Any) -> Any:
        if not any(isinstance(value, type(choice)) and value == choice for choice in choices):
            expected = ", ".join(map(repr, choices))
            raise ValueError(f"{name} must be one of {expected}, got {value!r:.100}")
        return value

    return check


def optional(check: Check) -> Check:
    """Return a validator that accepts `None` and whatever `check` accepts."""
    return lambda name, value: None if value is None else check(name, value)
