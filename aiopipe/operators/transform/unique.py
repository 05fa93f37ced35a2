"""`unique`: drops the elements whose key has been seen."""

import dataclasses
import hashlib
import math
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import numpy as np

from aiopipe.checkpoint.state import StateWriter
from aiopipe.core.call import Call
from aiopipe.core.change_rules import CONTINUES_AFTER_END
from aiopipe.core.driver import PENDING
from aiopipe.core.plan import Plan
from aiopipe.core.stage import Stage, saved
from aiopipe.core.validators import argument, dataset, function, optional
from aiopipe.elements import registry
from aiopipe.elements.nested import WindowItems

_PRIMITIVE_TYPES = frozenset({int, str, bytes, bool, type(None)})


class Unique(Plan):
    name = graph_name = "Unique"
    change_rules = CONTINUES_AFTER_END

    input: Plan = argument(dataset)
    key: Callable[[Any], Any] | None = argument(optional(function), default=None)

    def element_spec(self) -> Any:
        return self.input.element_spec()

    def stage(self) -> type[Stage]:
        return UniqueStage


class UniqueStage(Stage):
    plan: Unique
    seen: set[Hashable] = saved(set(), key="seen")

    def start(self) -> None:
        self.call = Call(self, self.plan.key or _get_element)

    def poll(self) -> Iterator[Any]:
        seen = self.seen
        for pair in self.call.pairs(self.input.poll()):
            if pair is PENDING:
                yield PENDING
                continue
            element, key = pair
            try:
                token = key if type(key) in _PRIMITIVE_TYPES else _make_token(key)
                if token in seen:
                    continue
            except Exception as error:
                raise self.blame(error, element=element)
            seen.add(token)
            yield element

    def save(self, writer: StateWriter) -> None:
        writer.defer_buffer(self.prefix, "seen", self.seen)  # The tokens are immutable.
        super().save(writer)

    def get_buffered_elements(self) -> set[Hashable]:
        return self.seen

    def propagate_demand(self, min_count: float, max_count: float) -> None:
        self.input.propagate_demand(min_count, math.inf)


def _get_element(element: Any) -> Any:
    return element


def _make_token(value: Any) -> Hashable:
    """Return a hashable token that is equal for equal values, also after a restore.

    A compound value becomes a tuple that starts with a type tag, so different types never collide.
    """
    value_type: Any = type(value)
    if value_type in _PRIMITIVE_TYPES:
        return value  # type: ignore[no-any-return]
    if isinstance(value, tuple):
        return ("tuple", *map(_make_token, value))
    if isinstance(value, list | deque | WindowItems):
        return ("list", *map(_make_token, value))
    if isinstance(value, Mapping):
        return (
            "dict",
            frozenset((_make_token(key), _make_token(part)) for key, part in value.items()),
        )
    if isinstance(value, set | frozenset):
        return ("set", frozenset(map(_make_token, value)))
    if isinstance(value, bytearray):
        return bytes(value)
    if isinstance(value, np.generic) and value.dtype.kind in "biufcSU":
        value = value.item()
    elif hasattr(value_type, "__array__"):
        # Checked first, because a torch tensor hashes by identity.
        return _make_array_token(np.asanyarray(value))
    elif dataclasses.is_dataclass(value_type):
        compared_fields = [
            getattr(value, field.name) for field in dataclasses.fields(value_type) if field.compare
        ]
        return ("object", type(value).__qualname__, _make_token(compared_fields))
    elif value_type.__hash__ in (None, object.__hash__) and (
        encoding := registry.encodings_by_class.get(value_type)
    ):
        return ("object", encoding.name, _make_token(encoding.encode(value)))
    if not isinstance(value, Hashable):
        raise TypeError(
            f"unique cannot compare values of type {value_type.__name__}; give it a key"
        )
    # A set matches NaN only by identity, which a checkpoint does not preserve.
    return value if value == value else ("nan",)


def _make_array_token(array: np.ndarray[Any, Any]) -> Hashable:
    if array.dtype.hasobject or array.dtype.kind in "SU" or np.ma.isMaskedArray(array):
        return ("array", array.shape, _make_token(array.tolist()))
    digest = hashlib.blake2b(array.tobytes(), digest_size=16).digest()
    return ("array", array.shape, array.dtype.str, digest)
