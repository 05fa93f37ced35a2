"""Size limits for decoded values whose length is not bounded by the size of their encoding.

`range(10**15)` takes a few bytes and is a valid value to save. Where a decoder expects a list and
iterates over it, it would exhaust memory like a decompression bomb.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from aiopipe.elements.structure import SCALAR_TYPES
from aiopipe.errors import CheckpointError

MAX_IMPLIED_LENGTH = 1 << 16
"""The maximum number of items to iterate over that occupy no bytes in the blob."""

_ITERATED_PARTS: dict[str, Callable[[Any], Iterable[Any]]] = {
    **dict.fromkeys(("tuple", "set", "frozenset", "slice", "OrderedDict", "Counter"), lambda _: ()),
    **dict.fromkeys(("dict", "dicts", "tuples", "defaultdict"), lambda parts: parts),
    "array": lambda parts: itertools.chain(iter_nested_values(parts[:2]), parts[2:]),
    "deque": lambda parts: parts[:1],
    "error": lambda parts: itertools.chain(parts[:4], parts[3] or ()),
    **dict.fromkeys(("failure", "namespace", "frozendict"), lambda _: ()),
    "namedtuple": lambda parts: itertools.chain(parts, parts[0]),
    "tensor subclass": lambda parts: parts[2:],
    "registered": lambda parts: parts[1:],
}
"""Selects the parts that a decoder iterates over, for payloads that contain user values."""


def check_payload(tag: str, payload: Any) -> None:
    check_size_limit([payload])
    check_size_limit(_ITERATED_PARTS.get(tag, iter_nested_values)(payload))


def iter_nested_values(value: Any) -> Iterator[Any]:
    """Yield the non-scalar values in `value`, at any depth."""
    if isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            if type(item) not in SCALAR_TYPES:
                yield item
                yield from iter_nested_values(item)


def check_size_limit(values: Iterable[Any]) -> None:
    for value in values:
        if type(value) is range:
            exceeds_limit = bool(value[MAX_IMPLIED_LENGTH:])
        elif isinstance(value, np.ndarray) and not value.nbytes:
            exceeds_limit = math.prod(filter(None, value.shape)) > MAX_IMPLIED_LENGTH
        else:
            continue
        if exceeds_limit:
            raise CheckpointError(
                f"expected a list, got a {type(value).__name__} with an implied length above "
                f"{MAX_IMPLIED_LENGTH}"
            )
