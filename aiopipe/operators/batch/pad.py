"""`pad`, and validators for its arguments and those of `pack`, which can differ per leaf."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from aiopipe.core.validators import Check, boolean, each, function, one_of, optional, positive
from aiopipe.elements.padding import Padder
from aiopipe.elements.structure import combine_rows


def check_per_leaf(check: Check) -> Check:
    """Return a validator that applies `check` to a value, or to each leaf of a structure."""
    return lambda name, value: combine_rows(
        [value], lambda column, path: check(path, column[0]), name
    )


def check_padding_value(name: str, value: Any) -> Any:
    if not isinstance(value, int | float | complex | str | bytes | np.generic):
        raise TypeError(f"{name} must be a number or a string, got {value!r:.100}")
    return value


def _check_length(name: str, value: Any) -> Any:
    check_size = optional(positive)
    return (
        list(each(check_size)(name, value)) if isinstance(value, list) else check_size(name, value)
    )


def check_collate(name: str, value: Any) -> Any:
    if value is pad:
        raise TypeError(f"{name} must be the result of pad, got pad itself; write ap.pad()")
    return function(name, value)


def pad(
    length: Any = None,
    *,
    value: Any = 0,
    multiple_of: Any = 1,
    side: Literal["right", "left"] = "right",
    truncate: bool = False,
    mask: Any = False,
) -> Callable[[Sequence[Any]], Any]:
    """Return a collate like `stack` that pads arrays, and lists and windows of numbers.

    `length`, `value`, `multiple_of` and `mask` may each be a dict or tuple with entries for some of
    the leaves.

    Args:
        length: The size of the first axis, or a list with a size or `None` for each axis. An axis
            without a size is padded to the batch's longest row.
        value: The padding value.
        multiple_of: Without a `length`, the first axis is rounded up to a multiple of this.
        side: The end of the first axis at which padding is added.
        truncate: Whether to truncate a row that is longer than `length`.
        mask: Whether to add a mask that is true where the first axis has data. A padded leaf `x` of
            a dict gets a sibling `x_mask`. Any other becomes a dict of `values` and `mask`.

    Returns:
        A function for the `collate` parameter. It raises `ValueError` for a row that is longer than
        `length`, unless `truncate` is true.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If a size is not positive, or `side` is neither `"right"` nor `"left"`.

    >>> rows = ap.from_iterable([{"ids": [5, 6]}, {"ids": [7]}])
    >>> await rows.batch(2, collate=ap.pad(3, value=-1)).first()
    {'ids': array([[ 5,  6, -1],
           [ 7, -1, -1]])}
    """
    return Padder(
        check_per_leaf(_check_length)("pad: length", length),
        check_per_leaf(check_padding_value)("pad: value", value),
        check_per_leaf(positive)("pad: multiple_of", multiple_of),
        one_of("right", "left")("pad: side", side),
        boolean("pad: truncate", truncate),
        check_per_leaf(boolean)("pad: mask", mask),
    )
