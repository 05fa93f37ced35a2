"""Key normalization, for the operators that keep state per key."""

import math
from typing import Any

import numpy as np

from aiopipe.elements.structure import map_leaves


def normalize_key(key: Any) -> Any:
    """Return a key that equals itself and its restored copy. All NaNs become one key."""
    return key if type(key) in (int, str) else map_leaves(_normalize_leaf, key)


def _normalize_leaf(leaf: Any) -> Any:
    # A tensor is hashed by identity, not by value.
    if hasattr(leaf, "__dlpack__") and not isinstance(leaf, np.generic):
        raise TypeError(f"a key cannot be a {type(leaf).__name__}; return its .item() or a tuple")
    return leaf if leaf == leaf else math.nan
