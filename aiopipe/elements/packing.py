"""Conversion of elements to segments, and of segments to one packed row.

A segment is the list of an element's leaves. Packed leaves are converted to arrays and validated
against the layout when the element arrives, so building a row cannot fail.
"""

from collections.abc import Sequence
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
from aiopipe.elements.structure import combine_rows, is_structure, iter_leaves, map_leaves

type Segment = list[Any]
ID_DTYPE = np.int32


class PackLayout:
    """The structure of a stream's elements and the leaves to pack, set by the first element."""

    def __init__(self, example: Any, length: Any, value: Any) -> None:
        lengths = PerLeafOption("pack: length", length)
        self._values = PerLeafOption("pack: value", value, 0)
        lengths.check_paths(example)
        self._values.check_paths(example)
        leaves = dict(iter_leaves(example))
        self._paths = list(leaves)
        self.packed = [
            index
            for index, (path, leaf) in enumerate(leaves.items())
            if lengths.get_value(path) and (lengths.is_structure or is_sequence(leaf))
        ]
        """The indices of the packed leaves within a segment."""
        if not self.packed:
            raise ValueError(f"cannot pack {example!r:.100}: it has no array, list or Window")
        self.lengths: list[int] = [lengths.get_value(self._paths[index]) for index in self.packed]
        self._structure = combine_rows([example], lambda column, path: None)
        is_flat = type(example) is dict and not any(map(is_structure, map(type, example.values())))
        self._flat_structure = self._structure if is_flat else None
        self._prototypes: dict[int, Array] = {}
        """A zero-length array with the dtype and item shape of each packed leaf seen so far."""
        placeholders: list[Any] = [None] * len(leaves)
        for index in self.packed:
            placeholders[index] = AuxiliaryArrays(values=None, segment_ids=None, positions=None)
        expand_auxiliary_arrays(
            self._assemble_row(placeholders)
        )  # Raises if their keys are in use.
        self.create_segment(example)

    def create_example(self) -> Any:
        """Return an element without data from which this layout can be rebuilt."""
        parts: list[Any] = [None] * len(self._paths)
        for index in self.packed:
            parts[index] = self._prototypes.get(index, [])
        return self._assemble_row(parts)

    def _assemble_row(self, parts: Sequence[Any]) -> Any:
        if self._flat_structure:
            return dict(zip(self._flat_structure, parts, strict=True))
        remaining = iter(parts)
        return map_leaves(lambda _: next(remaining), self._structure)

    def create_segment(self, element: Any) -> Segment:
        segment = self._flatten_element(element)
        prototypes = self._prototypes
        for index in self.packed:
            leaf = segment[index]
            prototype = prototypes.get(index)
            if not (
                type(leaf) is np.ndarray
                and prototype is not None
                and leaf.dtype == prototype.dtype
                and leaf.ndim == prototype.ndim == 1
            ):
                segment[index] = self._convert_leaf(leaf, index)
        return segment

    def validate_segment(self, segment: Any) -> Segment:
        """Validate a restored segment in the same way as a new element."""
        if type(segment) is not list or len(segment) != len(self._paths):
            raise ValueError(f"expected a list of {len(self._paths)} leaves, got {segment!r:.100}")
        for index in self.packed:
            if len(segment[index]):
                segment[index] = self._convert_leaf(segment[index], index)
        return segment

    def _flatten_element(self, element: Any) -> list[Any]:
        if (
            self._flat_structure
            and type(element) is dict
            and element.keys() == self._flat_structure.keys()
        ):
            return [element[key] for key in self._flat_structure]
        if self._structure is None and not is_structure(type(element)):
            return [element]
        leaves = dict(iter_leaves(element))
        if leaves.keys() != set(self._paths):
            raise ValueError(
                f"cannot pack: the first element had the leaves {', '.join(self._paths)}, "
                f"but this one has {', '.join(leaves)}; give the elements one structure"
            )
        return [leaves[path] for path in self._paths]

    def _convert_leaf(self, leaf: Any, index: int) -> Array:
        path = self._paths[index]
        action = f"pack {path}"
        prototype = self._prototypes.get(index)
        array = as_numeric_array(leaf, "pack", path) if is_sequence(leaf) else None
        if array is None:
            raise ValueError(
                f"cannot {action}: {leaf!r:.60} is not a sequence of numbers; "
                "name the leaves to pack, as in length={'tokens': 512}"
            )
        if not len(array) and (prototype is not None or isinstance(leaf, LIST_TYPES)):
            return array if prototype is None else prototype  # An empty list has no dtype.
        if prototype is None:
            # Validate the padding value before a row depends on it.
            fill_padding(np.zeros((), array.dtype), self._values.get_value(path), action)
            prototype = np.empty((0, *array.shape[1:]), array.dtype)
            self._prototypes[index] = prototype
        if array.shape[1:] != prototype.shape[1:]:
            raise ValueError(
                f"cannot {action}: it has shape {array.shape}, but the first element's items had "
                f"shape {prototype.shape[1:]}; only the first axis may differ"
            )
        return lossless_cast.cast_losslessly(array, prototype.dtype, action)

    def get_packed_path(self, number: int) -> str:
        """Return the path of the leaf `self.packed[number]`."""
        return self._paths[self.packed[number]]

    def build_row(self, segments: list[Segment]) -> Any:
        parts: list[Any] = [list(column) for column in zip(*segments, strict=True)]
        for index, length in zip(self.packed, self.lengths, strict=True):
            parts[index] = self._pack_leaf(parts[index], index, length)
        return expand_auxiliary_arrays(self._assemble_row(parts))

    def _pack_leaf(self, pieces: list[Array], index: int, length: int) -> AuxiliaryArrays:
        path = self._paths[index]
        value = self._values.get_value(path)
        prototype = self._prototypes[index] if index in self._prototypes else np.array([value])
        shape = (length, *prototype.shape[1:])
        values = lossless_cast.allocate_zeros(shape, prototype.dtype, pieces)
        segment_ids = np.zeros(length, ID_DTYPE)
        positions = np.zeros(length, ID_DTYPE)
        offsets = np.arange(length, dtype=ID_DTYPE)
        start = 0
        for segment_id, piece in enumerate(pieces, 1):
            if size := len(piece):
                span = slice(start, start + size)
                values[span] = piece
                segment_ids[span] = segment_id
                positions[span] = offsets[:size]
                start += size
        fill_padding(values[start:], value, f"pack {path}")
        return AuxiliaryArrays(values=values, segment_ids=segment_ids, positions=positions)


def get_packed_spec(spec: Any, length: Any) -> Any:
    """Return the spec of the rows packed from elements of `spec`."""
    if not all(isinstance(leaf, Spec) and leaf.shape is not None for _, leaf in iter_leaves(spec)):
        return Spec()
    lengths = PerLeafOption("pack: length", length)

    def get_leaf_spec(column: Sequence[Spec], path: str) -> Any:
        leaf = column[0]
        size = lengths.get_value(path)
        if not (size and leaf.shape):
            return Spec()
        segment_ids = Spec(ID_DTYPE, (size,))
        values = Spec(leaf.dtype, (size, *leaf.shape[1:]))
        return AuxiliaryArrays(values=values, segment_ids=segment_ids, positions=segment_ids)

    return expand_auxiliary_arrays(combine_rows([spec], get_leaf_spec))
