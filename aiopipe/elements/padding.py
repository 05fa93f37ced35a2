"""The collate function that `pad` returns."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from aiopipe.elements import lossless_cast
from aiopipe.elements.lossless_cast import Array
from aiopipe.elements.sequences import (
    LIST_TYPES,
    AuxiliaryArrays,
    PerLeafOption,
    as_numeric_array,
    expand_auxiliary_arrays,
    fill_padding,
    is_sequence,
)
from aiopipe.elements.spec import Spec
from aiopipe.elements.stacking import get_collated_spec, stack, stack_column
from aiopipe.elements.structure import combine_rows, get_types, iter_leaves


@dataclasses.dataclass(frozen=True, repr=False)
class Padder:
    """Stacks rows, and pads the leaves that are sequences of numbers to one shape."""

    length: Any = None
    value: Any = 0
    multiple_of: Any = 1
    side: str = "right"
    truncate: bool = False
    mask: Any = False
    __aiopipe_sync__ = True

    def __repr__(self) -> str:
        values = ((field, getattr(self, field.name)) for field in dataclasses.fields(self))
        arguments = (f"{field.name}={value!r}" for field, value in values if value != field.default)
        return f"pad({', '.join(arguments)})"

    __name__ = property(__repr__)

    @functools.cached_property
    def _options(self) -> dict[str, PerLeafOption]:
        return {
            field.name: PerLeafOption(
                f"pad: {field.name}", getattr(self, field.name), field.default
            )
            for field in dataclasses.fields(self)
            if field.name not in ("side", "truncate")
        }

    def __call__(self, rows: Sequence[Any], length: int | None = None) -> Any:
        """Return the padded batch. `length` applies to leaves without a length of their own."""
        batch = combine_rows(rows, functools.partial(self._pad_leaf, length))
        if rows:
            for option in self._options.values():
                option.check_paths(rows[0])
        return expand_auxiliary_arrays(batch) if self.mask else batch

    def _pad_leaf(self, length: int | None, column: Sequence[Any], path: str) -> Any:
        if not column or not is_sequence(column[0]):
            return stack_column(column, path)
        options = self._options
        length = options["length"].get_value(path) or length
        value = options["value"].get_value(path)
        padded = self._pad_vectors(column, length, value, path)
        if padded is None:
            padded = self._pad_arrays(column, length, value, path)
        if padded is None:
            return list(column)
        if not options["mask"].get_value(path):
            return padded
        mask = np.arange(padded.shape[1]) < np.array(list(map(len, column)))[:, None]
        return AuxiliaryArrays(
            values=padded, mask=mask[:, ::-1].copy() if self.side == "left" else mask
        )

    def _pad_vectors(
        self, column: Sequence[Any], length: Any, value: Any, path: str
    ) -> Array | None:
        """Pad one-dimensional rows of one dtype. Return `None` if `_pad_arrays` is required."""
        if isinstance(length, list) or (vectors := _as_vectors(column)) is None:
            return None
        rows, dtype = vectors
        # A memoryview copies faster than numpy, and raises for a row of another dtype or shape.
        with contextlib.suppress(ValueError, TypeError, NotImplementedError):
            sizes = list(map(len, rows))
            max_size = max(sizes)
            (width,) = self._compute_shape([(max_size,)], length, path)
            if max_size > width:
                rows = [row[:width] for row in rows]
                sizes = [min(size, width) for size in sizes]
            padded = np.zeros((len(rows), width), dtype)
            fill_padding(padded, value, path)
            flat_view: Any = padded.ravel().data
            starts: Iterable[int] = range(0, padded.size, width)
            if self.side == "left":
                starts = [start + width - size for start, size in zip(starts, sizes, strict=True)]
            for start, size, row in zip(starts, sizes, rows, strict=True):
                flat_view[start : start + size] = row
            return padded
        return None

    def _pad_arrays(
        self, column: Sequence[Any], length: Any, value: Any, path: str
    ) -> Array | None:
        """Pad rows of any shape. Return `None` if they are not numeric."""
        arrays = _as_arrays(column, value, path)
        if arrays is None:
            return None
        action = f"pad {path}"
        shapes = [array.shape for array in arrays]
        shape = self._compute_shape(shapes, length, path)
        dtype = lossless_cast.find_common_dtype(arrays, action)
        padded = lossless_cast.allocate_zeros((len(arrays), *shape), dtype, arrays)
        if shapes.count(shape) < len(shapes):
            fill_padding(padded, value, action)
        self._copy_rows(arrays, padded)
        return padded

    def _compute_shape(
        self, shapes: list[tuple[int, ...]], length: Any, path: str
    ) -> tuple[int, ...]:
        """Return the shape to which each row is padded."""
        max_sizes = [max(sizes) for sizes in zip(*shapes, strict=True)]
        requested_sizes = _expand_length(length, len(max_sizes), path)
        shape = list(max_sizes)
        shape[0] += -shape[0] % self._options["multiple_of"].get_value(path)
        for axis, size in enumerate(requested_sizes):
            if size is not None:
                if max_sizes[axis] > size and not self.truncate:
                    row = [sizes[axis] for sizes in shapes].index(max_sizes[axis])
                    raise ValueError(
                        f"cannot pad {path} to {length}: row {row} has shape {shapes[row]}; "
                        "raise the length, filter such rows out, or pass truncate=True"
                    )
                shape[axis] = size
        return tuple(shape)

    def _copy_rows(self, arrays: Sequence[Array], padded: Array) -> None:
        if self.truncate:
            bounds = tuple(map(slice, padded.shape[1:]))
            arrays = [array[bounds] for array in arrays]
        width = padded.shape[1]
        pads_left = self.side == "left"
        for index, array in enumerate(arrays):
            span = slice(width - len(array), None) if pads_left else slice(len(array))
            if array.ndim == 1:
                padded[index, span] = array
            else:
                padded[index][(span, *map(slice, array.shape[1:]))] = array

    def batch_spec(self, spec: Any, rows: int | None) -> Any:
        """Return the spec of a batch of `rows` elements of `spec`."""

        def get_leaf_spec(column: Sequence[Any], path: str) -> Any:
            stacked = get_collated_spec(stack, column[0], rows)
            if not isinstance(stacked, Spec) or stacked.dtype == np.dtype(object):
                return Spec()
            if stacked.shape is None or len(stacked.shape) == 1:
                return Spec() if stacked.shape is None and self.mask else stacked
            _, first, *others = stacked.shape
            if first is not None:
                first += -first % self._options["multiple_of"].get_value(path)
            requested_sizes = _expand_length(
                self._options["length"].get_value(path), len(others) + 1, path
            )
            shape = [
                size or input_size
                for size, input_size in zip(requested_sizes, (first, *others), strict=True)
            ]
            padded = Spec(stacked.dtype, (rows, *shape))
            if self._options["mask"].get_value(path):
                return AuxiliaryArrays(values=padded, mask=Spec(bool, (rows, shape[0])))
            return padded

        specs = combine_rows([spec], get_leaf_spec)
        # Whether a leaf of unknown shape gets a mask is unknown too.
        unknown = self.mask and any(leaf == Spec() for _, leaf in iter_leaves(specs))
        return Spec() if unknown else expand_auxiliary_arrays(specs)


def _expand_length(length: Any, axes: int, path: str) -> list[int | None]:
    """Expand a length, or a list of lengths, to one size or `None` per axis."""
    sizes = length if isinstance(length, list) else [length]
    if len(sizes) > axes:
        raise ValueError(f"cannot pad {path} to {length}: it has only {axes} axes")
    return sizes + [None] * (axes - len(sizes))


def _as_vectors(column: Sequence[Any]) -> tuple[Sequence[Any], np.dtype[Any]] | None:
    """Return numeric arrays or integer lists as buffers, with the dtype of the first."""
    row_types = get_types(column)
    first = column[0]
    if row_types == {np.ndarray} and first.ndim == 1 and first.dtype.kind in "biuf":
        return column, first.dtype
    if row_types != {list} or not first or type(first[0]) is not int:
        return None
    joined = lossless_cast.convert_integer_lists(column)
    if joined is None:
        return None
    flat_view = joined.data
    bounds = accumulate(map(len, column), initial=0)
    return [flat_view[start:stop] for start, stop in pairwise(bounds)], joined.dtype


def _as_array(row: Any, value: Any, path: str) -> Array | None:
    if isinstance(row, LIST_TYPES) and row and is_sequence(row[0]):  # Its items may be ragged too.
        padded = Padder(value=value)._pad_leaf(None, list(row), path)
        return padded if isinstance(padded, np.ndarray) else None
    return as_numeric_array(row, "pad", path)


def _as_arrays(column: Sequence[Any], value: Any, path: str) -> Sequence[Array] | None:
    """Convert sequences to arrays of equal rank. Return `None` if they are not numeric."""
    arrays: Sequence[Any] = column
    if get_types(column) != {np.ndarray}:
        if not all(map(is_sequence, column)):
            raise lossless_cast.make_mixed_types_error(
                f"pad {path}", [cls.__name__ for cls in get_types(column)]
            )
        arrays = [_as_array(row, value, path) for row in column]
        if any(array is None for array in arrays):
            return None
    axes = {array.ndim for array in arrays}
    if len(axes) > 1:
        # An empty list is compatible with any rank.
        empty_array = np.empty((0,) * max(axes))
        pairs = zip(arrays, column, strict=True)
        arrays = [
            empty_array if isinstance(row, LIST_TYPES) and not row else array
            for array, row in pairs
        ]
        axes = {array.ndim for array in arrays}
        if len(axes) > 1:
            problem = f"its rows have {' and '.join(map(str, sorted(axes)))} axes"
            raise lossless_cast.make_collate_error(f"pad {path}", problem, "reshape them first")
    return arrays


DEFAULT_PADDER = Padder()
