"""The inverse of `stack`: the rows of a batch."""

from collections.abc import Iterator
from itertools import repeat
from typing import Any

import numpy as np

from aiopipe.elements.sequences import is_sequence
from aiopipe.elements.spec import DatasetSpec, Spec
from aiopipe.elements.structure import (
    get_keys,
    is_structure,
    iter_leaves,
    rebuild_structure,
    unwrap_user_dict,
)


def count_rows(batch: Any) -> int:
    """Return the common length of the leaves of `batch`, or raise `ValueError`."""
    if type(batch) is list or (type(batch) is np.ndarray and batch.ndim):
        return len(batch)
    if type(batch) is tuple or type(batch) is dict:  # The common structures need no paths.
        columns = batch.values() if isinstance(batch, dict) else batch
        counts = {len(column) if _is_plain_column(column) else None for column in columns}
        if len(counts) == 1 and (common_count := counts.pop()) is not None:
            return common_count
    lengths = {path: _count_leaf_rows(leaf, path) for path, leaf in iter_leaves(batch)}
    if not lengths:
        raise ValueError(f"cannot unbatch {batch!r}: it has no leaves")
    (first_path, count), *others = lengths.items()
    for path, length in others:
        if length != count:
            raise ValueError(
                f"cannot unbatch: {first_path} has {count} rows but {path} has {length}; "
                "give the leaves one length, or make the rows with flat_map"
            )
    return count


def _is_plain_column(value: Any) -> bool:
    return type(value) is list or (type(value) is np.ndarray and value.ndim > 0)


def _count_leaf_rows(leaf: Any, path: str) -> int:
    if is_sequence(leaf):
        return len(leaf)
    raise ValueError(
        f"cannot unbatch {path}: this {type(leaf).__name__} has no rows; "
        "make it an array, a list or a Window, or make the rows with flat_map"
    )


def unstack(batch: Any) -> Iterator[Any]:
    """Lazily yield the rows of a batch that `count_rows` accepts.

    Rows of numpy arrays are copies: a view in a buffer would keep its whole batch in memory.
    """
    batch = unwrap_user_dict(batch)
    cls = type(batch)
    if is_structure(cls):
        columns = [unstack(batch[key]) for key in get_keys(batch)]
        parts = zip(*columns, strict=False) if columns else repeat(())
        if cls is dict:
            return map(dict, map(zip, repeat(tuple(batch)), parts))
        return parts if cls is tuple else map(rebuild_structure, repeat(batch), parts)
    if not isinstance(batch, np.ndarray):
        rows: Iterator[Any] = iter(batch)
        return rows
    if cls is not np.ndarray and np.ma.isMaskedArray(batch):
        # Plain indexing would return the constant `np.ma.masked`, which loses the dtype.
        return (batch[index, ...].copy() for index in range(len(batch)))
    batch = np.asarray(batch)
    if batch.ndim > 1:
        return map(np.ndarray.copy, batch)
    return map(np.void.copy, batch) if batch.dtype.type is np.void else iter(batch.flat)


def get_row_spec(leaf: Spec | DatasetSpec) -> Any:
    """Return the spec of one row of `leaf`."""
    if isinstance(leaf, DatasetSpec):
        return leaf.element_spec
    if leaf.dtype == np.dtype(object):  # Its items may be structures.
        return Spec()
    return Spec(leaf.dtype, leaf.shape[1:] if leaf.shape else None)
