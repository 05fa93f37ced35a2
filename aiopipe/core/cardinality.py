"""Cardinality: the number of elements in a dataset."""

import enum
from collections.abc import Callable
from typing import Final


class SpecialCardinality(enum.Enum):
    """A cardinality that is not a number."""

    INFINITE = "INFINITE"
    UNKNOWN = "UNKNOWN"

    def __repr__(self) -> str:
        return self.name

    __str__ = __repr__


INFINITE: Final = SpecialCardinality.INFINITE
UNKNOWN: Final = SpecialCardinality.UNKNOWN

type Cardinality = int | SpecialCardinality


def map_finite_cardinality(cardinality: Cardinality, fn: Callable[[int], int]) -> Cardinality:
    """Apply `fn` to a finite cardinality. `INFINITE` and `UNKNOWN` are returned unchanged."""
    return fn(cardinality) if isinstance(cardinality, int) else cardinality


def get_length(cardinality: Cardinality) -> int:
    """Return the result of `len`, or raise `TypeError` if the cardinality is not a number."""
    if not isinstance(cardinality, int):
        message = f"this dataset has no len(): its cardinality is {cardinality}"
        if cardinality is UNKNOWN:
            message += (
                "; a length requires a source with one, such as a list or a reader with "
                "indexed=True, and no operator such as filter or pack after it"
            )
        raise TypeError(message)
    return cardinality
