"""Checksums of the content of lists and arrays, and the mutability of their items."""

import contextlib
import datetime
import decimal
import enum
import itertools
import pathlib
import uuid
from collections import UserList, deque
from collections.abc import Buffer
from typing import Any

import numpy as np

from aiopipe.elements.checksum import compute_checksum, compute_sequence_checksum
from aiopipe.elements.copying import snapshot
from aiopipe.elements.nested import WindowItems
from aiopipe.elements.structure import SCALAR_TYPES, iter_leaves
from aiopipe.elements.tensors import is_tensor
from aiopipe.integrations.source_adapters import get_subset_indices, sample_hugging_face_rows

_LIST_TYPES = (list, tuple, deque, UserList, WindowItems)
_IMMUTABLE_TYPES: tuple[Any, ...] = (
    *SCALAR_TYPES,
    datetime.date,
    datetime.time,
    datetime.timedelta,
    decimal.Decimal,
    enum.Enum,
    np.number,
    np.bool_,
    np.datetime64,
    pathlib.PurePath,
    uuid.UUID,
)


def compute_arrays_checksum(structure: Any) -> int:
    return compute_checksum({path: _mask_shared(array) for path, array in iter_leaves(structure)})


def compute_items_checksum(items: Any, excluded: Any = None) -> int:
    """Return the checksum of a sequence, without the list items in the mask `excluded`."""
    if isinstance(items, _LIST_TYPES):
        if excluded is not None:
            items = itertools.compress(items, (~excluded).tolist())
        return compute_checksum(_strip_directory(items if type(items) is list else list(items)))
    if isinstance(items, np.ndarray):
        return compute_checksum(_mask_shared(items))
    if isinstance(items, str | Buffer) or is_tensor(items):
        return compute_checksum(items)
    if hasattr(type(items), "__array__"):  # A column of polars or Arrow, or an HDF5 dataset.
        with contextlib.suppress(TypeError):  # It takes no slice.
            return compute_sequence_checksum(items)
    # Any other `__getitem__` may load files or augment at random, so it is not called.
    return compute_checksum((get_subset_indices(items), sample_hugging_face_rows(items)))


def is_immutable(value: Any) -> bool:
    if isinstance(value, tuple | frozenset):
        return all(map(is_immutable, value))
    return isinstance(value, _IMMUTABLE_TYPES)


def has_mutable_items(items: Any) -> bool:
    """Return whether `items` is a list of which a consumer could mutate an item."""
    return isinstance(items, _LIST_TYPES) and not (
        SCALAR_TYPES.issuperset(map(type, items)) or all(map(is_immutable, items))
    )


def _strip_directory(items: list[Any]) -> list[Any]:
    """Make a list of paths relative to their common directory, which may move between runs."""
    if not (items and all(isinstance(item, pathlib.PurePath) for item in items)):
        return items
    parts = [path.parts for path in items]
    levels = zip(*(path[:-1] for path in parts), strict=False)
    common_length = len(list(itertools.takewhile(lambda names: len(set(names)) == 1, levels)))
    return [path[common_length:] for path in parts]


def _mask_shared(array: Any) -> Any:
    """Replace each object that rows share with the source, and could mutate, by its type's name."""
    if array.dtype != object or SCALAR_TYPES.issuperset(map(type, array.flat)):
        return array

    def mask_object(value: Any) -> Any:
        is_constant = is_immutable(value) or isinstance(value, np.ndarray)
        return value if is_constant else type(value).__name__

    return snapshot(array.tolist(), mask_object)
