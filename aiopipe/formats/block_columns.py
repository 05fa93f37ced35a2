"""The columns of a block of dicts, in the form that the encoders of the writers take."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from aiopipe.elements.lossless_cast import Array
from aiopipe.indexing.blocks import Block
from aiopipe.indexing.table import is_numeric_array


@dataclass(frozen=True, slots=True)
class NumberArray:
    """A column of booleans or real numbers."""

    array: Array
    has_numpy_scalars: bool
    """Whether the rows hold numpy scalars, and not Python's numbers."""

    def to_list(self) -> list[Any]:
        return list(self.array) if self.has_numpy_scalars else self.array.tolist()


def read_named_columns(block: Block) -> dict[str, Any] | None:
    """Return a dict of `NumberArray`, list and such dicts, or `None` if `block` has other rows."""
    try:
        columns = block.read_columns()
        if type(columns) is not dict:
            return None
        first_row = next(block.select_rows(slice(0, 1)).iter_rows())
        return _convert_column(columns, first_row)  # type: ignore[no-any-return]
    except TypeError, ValueError:
        return None


def _convert_column(column: Any, first_value: Any) -> Any:
    if type(column) is list:
        return column
    if type(column) is dict and column and all(type(name) is str for name in column):
        return {name: _convert_column(column[name], first_value[name]) for name in column}
    if type(column) is np.ndarray and column.ndim == 1:
        if is_numeric_array(column) and (column.dtype.kind in "biu" or column.dtype.char in "efd"):
            return NumberArray(column, isinstance(first_value, np.generic))
        return list(column)
    raise TypeError(f"a column must be a list or a vector, got {type(column).__name__}")
