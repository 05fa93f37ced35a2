"""`ensure_spec`: validates each element against a spec."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from aiopipe.core.cardinality import Cardinality
from aiopipe.core.change_rules import ChangeRules
from aiopipe.core.driver import PENDING
from aiopipe.core.plan import Plan
from aiopipe.core.properties import Properties
from aiopipe.core.stage import Stage
from aiopipe.core.validators import argument, dataset
from aiopipe.elements.spec import Spec, as_spec, check_spec
from aiopipe.elements.structure import get_keys, is_structure
from aiopipe.indexing.index_map import INT64_LIMIT

_TYPES_WITH_FIXED_SPEC = frozenset(
    {float, bool, str, bytes, *(np.dtype(code).type for code in "?bhilBHILefd")}
)


class EnsureSpec(Plan):
    name = graph_name = "EnsureSpec"
    change_rules = ChangeRules(placeholder_arguments={"spec": Spec()})

    input: Plan = argument(dataset)
    spec: Any = argument(as_spec, tuning=True)

    def cardinality(self) -> Cardinality:
        return self.input.cardinality()

    def element_spec(self) -> Any:
        return self.spec

    def get_properties(self) -> Properties:
        return Properties(preserves_indices=True, preserves_sequence=True, is_elementwise=True)

    def stage(self) -> type[Stage]:
        return EnsureSpecStage


class EnsureSpecStage(Stage):
    plan: EnsureSpec

    def start(self) -> None:
        self.check = _make_validator(self.plan.spec, "element")

    def poll(self) -> Iterator[Any]:
        check = self.check
        for element in self.input.poll():
            if element is not PENDING:
                try:
                    check(element)
                except Exception as error:
                    raise self.blame(error, element=element)
            yield element

    def propagate_demand(self, min_count: float, max_count: float) -> None:
        self.input.propagate_demand(min_count, max_count)


def _make_validator(spec: Any, path: str) -> Callable[[Any], None]:
    """Return a memoized `check_spec`, which skips a leaf of the last valid type and shape."""
    if not is_structure(type(spec)):
        return _make_leaf_validator(spec, path)
    field_validators = [
        (key, _make_validator(spec[key], f"{path}[{key!r}]")) for key in get_keys(spec)
    ]
    structure_type = type(spec)
    keys = set(get_keys(spec))

    def check(value: Any) -> None:
        if (
            type(value) is not structure_type
            or len(value) != len(field_validators)
            or (isinstance(value, dict) and value.keys() != keys)
        ):
            check_spec(spec, value, path)
            return
        for key, check_field in field_validators:
            check_field(value[key])

    return check


def _make_leaf_validator(spec: Any, path: str) -> Callable[[Any], None]:
    valid_signature: object = None

    def check(value: Any) -> None:
        nonlocal valid_signature
        signature: object = type(value)
        if signature is np.ndarray:
            signature = value.dtype, value.shape
        elif signature not in _TYPES_WITH_FIXED_SPEC and not (
            signature is int and -INT64_LIMIT <= value < INT64_LIMIT
        ):
            check_spec(spec, value, path)
            return
        if signature != valid_signature:
            check_spec(spec, value, path)
            valid_signature = signature

    return check
