"""Tables: random access to stored data, without state, errors or calls to the user's code."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from aiopipe.elements.stacking import as_windows, stack_column
from aiopipe.elements.structure import combine_rows, get_types, map_leaves
from aiopipe.indexing.index_map import Affine, IndexFunction, Indices, make_index_range


class Table:
    """A subclass implements `read_rows`, and `read_columns` if it `is_stackable`.

    The other methods have general implementations, which a subclass can override for speed.
    """

    is_stackable = False
    """Whether `read_columns` is supported."""
    is_numeric = False
    """Whether every leaf of `read_columns` is an array, so that `read_windows` is supported."""

    def read_rows(self, indices: Indices) -> Iterator[Any]:
        """Iterate over the elements at `indices`."""
        raise NotImplementedError

    def read_columns(self, indices: Indices) -> Any:
        """Return `stack` of the rows at `indices`, in newly allocated memory."""
        raise NotImplementedError

    def resolve_indices(self, indices: Indices) -> tuple[Table, Indices]:
        """Return a table that is faster to read, and the indices in it of a prefix of the rows."""
        return self, indices

    def count_stackable(self, indices: Indices) -> int:
        """Return the length of the longest prefix of `indices` that `read_columns` accepts."""
        return len(indices)

    def read_window(self, indices: Indices) -> Any:
        """Return `as_windows` of the rows at `indices`."""
        return as_windows(list(self.read_rows(indices)))

    def read_windows(self, starts: Indices, size: int, stride: int) -> Any:
        """Return `stack` of the full windows that begin at `starts`."""
        indices = starts[:, None] + make_index_range(0, size * stride, stride)
        columns = self.read_columns(indices.ravel())
        return map_leaves(lambda leaf: leaf.reshape(len(starts), size, *leaf.shape[1:]), columns)


class MappedTable(Table):
    """The rows of another table at `mapping(indices)`."""

    def __init__(self, table: Table, mapping: IndexFunction) -> None:
        self._table = table
        self._mapping = mapping
        self.is_stackable = table.is_stackable
        self.is_numeric = table.is_numeric

    def read_rows(self, indices: Indices) -> Iterator[Any]:
        return self._table.read_rows(self._mapping(indices))

    def read_columns(self, indices: Indices) -> Any:
        return self._table.read_columns(self._mapping(indices))

    def resolve_indices(self, indices: Indices) -> tuple[Table, Indices]:
        return self._table.resolve_indices(self._mapping(indices))

    def read_window(self, indices: Indices) -> Any:
        return self._table.read_window(self._mapping(indices))

    def read_windows(self, starts: Indices, size: int, stride: int) -> Any:
        mapping = self._mapping
        if isinstance(mapping, Affine):
            return self._table.read_windows(mapping(starts), size, stride * mapping.step)
        return super().read_windows(starts, size, stride)


class JoinedTable(Table):
    """A concatenation of tables. A subclass implements `locate_indices` and `get_part`."""

    def locate_indices(self, indices: Indices) -> tuple[Indices, Indices]:
        """Return the number of the part that holds each index, and its index within that part."""
        raise NotImplementedError

    def get_part(self, part_number: int, /) -> Table:
        raise NotImplementedError

    def read_rows(self, indices: Indices) -> Iterator[Any]:
        part_numbers, local_indices = self.locate_indices(indices)
        read_order = part_numbers.tolist()
        rows_by_part = {
            number: self.get_part(number).read_rows(local_indices[part_numbers == number])
            for number in set(read_order)
        }
        return (next(rows_by_part[number]) for number in read_order)

    def read_columns(self, indices: Indices) -> Any:
        part_numbers, local_indices = self.locate_indices(indices)
        order = np.argsort(part_numbers, kind="stable")
        groups = np.split(order, np.flatnonzero(np.diff(part_numbers[order])) + 1)
        parts = [
            self.get_part(part_numbers.item(group[0])).read_columns(local_indices[group])
            for group in groups
        ]
        inverse_order = np.argsort(order)
        return map_leaves(lambda leaf: leaf[inverse_order], join_columns(parts))

    def resolve_indices(self, indices: Indices) -> tuple[Table, Indices]:
        part_numbers, local_indices = self.locate_indices(indices)
        if (part_numbers[1:] < part_numbers[:-1]).any():
            return self, indices  # They are shuffled, so the runs within one part are short.
        first_part = self.get_part(part_numbers.item(0))
        return first_part.resolve_indices(local_indices[part_numbers == part_numbers[0]])

    def read_windows(self, starts: Indices, size: int, stride: int) -> Any:
        ends = Affine((size - 1) * stride)(starts)
        part_numbers, local_indices = self.locate_indices(np.concatenate([starts, ends]))
        if (part_numbers == part_numbers[0]).all():
            part = self.get_part(part_numbers.item(0))
            return part.read_windows(local_indices[: len(starts)], size, stride)
        return super().read_windows(starts, size, stride)


def describe_layout(columns: Any) -> str:
    """Return a text that is equal for the structures that `join_columns` can concatenate."""
    return repr(
        map_leaves(lambda leaf: type(leaf) is list or (leaf.dtype, leaf.shape[1:]), columns)
    )


def join_columns(parts: Sequence[Any]) -> Any:
    """Concatenate structures of columns into what `stack` makes of all their rows.

    It raises `TypeError` or `ValueError` unless each column is numeric with one dtype and row shape
    in all `parts`, or is a list in all of them, of values that `stack` accepts.
    """
    return combine_rows(parts, _join_column)


def _join_column(chunks: Sequence[Any], path: str) -> Any:
    chunk_types = get_types(chunks)
    if chunk_types == {np.ndarray} and is_numeric_array(chunks[0]):
        return np.concatenate(chunks, casting="no") if len(chunks) > 1 else chunks[0]
    if chunk_types == {list}:
        return stack_column(list(itertools.chain.from_iterable(chunks)), path)
    raise TypeError(f"{path} must be numeric arrays or lists, got {chunk_types}")


def is_numeric_array(array: Any) -> bool:
    """Return whether `stack` of the rows of `array` equals `array`."""
    return type(array) is np.ndarray and array.dtype.kind in "biufcmM" and array.dtype.isnative
