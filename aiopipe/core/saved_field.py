"""The declaration of a stage attribute that is stored in checkpoints."""

import copy
import functools
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from aiopipe.elements.copying import snapshot
from aiopipe.elements.structure import SCALAR_TYPES


class SavedField(NamedTuple):
    initial: Any
    key: str | None
    copy_initial: Callable[[], Any] | None
    """`None` if `initial` is immutable."""
    attribute: str = ""


def saved(initial: Any, *, key: str | None = None) -> Any:
    """Declare an attribute of a stage that is saved and restored.

    Args:
        initial: A new stage starts with a copy of this value. Unless it is `None`, the attribute
            must keep its type, and an integer must not become negative.
        key: The name of the field in checkpoints. The default is the name of the attribute.
            Statistics report the field with the key `"buffer"` as the stage's buffer.

    Returns:
        A marker to assign in the body of a `Stage` subclass.
    """
    return SavedField(initial, key, get_copy_function(initial))


def get_copy_function(value: Any) -> Callable[[], Any] | None:
    """Return the cheapest function that deep-copies `value`, or `None` if it needs no copy."""
    if type(value) in SCALAR_TYPES:
        return None
    if type(value) in (list, dict, set, deque) and not value:
        return value.copy  # type: ignore[no-any-return]
    return functools.partial(snapshot, value, copy.deepcopy)
