"""`scan`: a map with an accumulator."""

import copy
import enum
import math
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from aiopipe.core.call import Call
from aiopipe.core.cardinality import UNKNOWN, Cardinality
from aiopipe.core.change_rules import CONTINUES_AFTER_END
from aiopipe.core.driver import PENDING
from aiopipe.core.fusion import fusible_step
from aiopipe.core.plan import Plan
from aiopipe.core.properties import Properties, Termination
from aiopipe.core.stage import Stage, saved
from aiopipe.core.validators import argument, boolean, dataset, function, optional
from aiopipe.elements.copying import snapshot
from aiopipe.elements.records import get_attributes
from aiopipe.elements.spec import Spec, as_spec, check_spec
from aiopipe.elements.structure import SCALAR_TYPES
from aiopipe.errors import EndOfStream

_OUTPUT_DEPTH = 2  # Deeper attributes are an object's environment, not its data.
_CODE_TYPES = (type, types.FunctionType, types.ModuleType, enum.Enum)
_DICT_VIEWS: dict[type, Any] = {
    type(view({})): view for view in (dict.keys, dict.values, dict.items)
}


def copy_initial_state(name: str, value: Any) -> Any:
    try:
        return copy.deepcopy(value)
    except TypeError as error:
        raise TypeError(f"{name} must be a value that can be copied, got {value!r:.100}") from error


class Scan(Plan):
    name = graph_name = "Scan"
    change_rules = CONTINUES_AFTER_END

    input: Plan = argument(dataset)
    initial: Any = argument(copy_initial_state)
    fn: Callable[[Any, Any], Any] = argument(function)
    state_spec: Any = argument(optional(as_spec), default=None, tuning=True)
    output_spec: Any = argument(optional(as_spec), default=None, tuning=True)
    preserve_cardinality: bool = argument(boolean, default=True)

    def validate_arguments(self) -> None:
        if self.state_spec is not None:
            check_spec(self.state_spec, self.initial, "scan: initial")

    def cardinality(self) -> Cardinality:
        return self.input.cardinality() if self.preserve_cardinality else UNKNOWN

    def element_spec(self) -> Any:
        return Spec() if self.output_spec is None else self.output_spec

    def get_properties(self) -> Properties:
        return Properties(
            termination=Termination.ALL_INPUTS if self.preserve_cardinality else Termination.EARLY
        )

    def stage(self) -> type[Stage]:
        return ScanStage


class ScanStage(Stage):
    plan: Scan
    accumulator: Any = saved(None, key="carried")
    ended: bool = saved(False, key="ended")

    def open_inputs(self) -> None:
        if not self.ended:
            self.open(self.plan.input)

    def start(self) -> None:
        if not self.restoring:
            self.accumulator = copy.deepcopy(self.plan.initial)
        self.call = Call(self, self.plan.fn)
        arguments = self.call.pending_args
        self.check_restored_state(len(arguments) in (0, 2), "call", "0 or 2 arguments", arguments)

    def poll(self) -> Iterator[Any]:
        return iter(()) if self.ended else self._scan_elements(self.call.resume(self.input.poll()))

    @fusible_step
    def _scan_elements(self, elements: Iterable[Any]) -> Iterator[Any]:
        call = self.call
        plan = self.plan
        if call.pending_args:  # The unfinished call may have mutated the state.
            self.accumulator = call.pending_args[0]
        start = call.start
        plain = None
        scalar_type = None
        state = self.accumulator
        has_specs = plan.state_spec is not None or plan.output_spec is not None
        for element in elements:
            if element is PENDING:
                yield PENDING
                continue
            try:
                result = start(state, element)
                if type(result) is not plain:
                    result = yield from call.settle(result, state, element)
                    check_pair(result)
                    start = call.start
                    plain = tuple if call.plain is tuple else None
                try:
                    state, output = result
                except TypeError, ValueError:
                    check_pair(result)
                    raise
                if has_specs:
                    self._check_specs(state, output)
            except Exception as error:
                if call.pending_args:
                    self.accumulator = call.pending_args[0]
                if isinstance(error, EndOfStream) and not plan.preserve_cardinality:
                    self.ended = True
                    self.close_input(self.input)
                    break
                raise call.blame(error, element)
            self.accumulator = state
            if type(output) is not scalar_type:
                if type(output) in SCALAR_TYPES:
                    scalar_type = type(output)
                elif type(state) not in SCALAR_TYPES:
                    output = snapshot(output, self._copy_if_aliased)
            yield output

    def _check_specs(self, state: Any, output: Any) -> None:
        if self.plan.state_spec is not None:
            check_spec(self.plan.state_spec, state, "state")
        if self.plan.output_spec is not None:
            check_spec(self.plan.output_spec, output, "output")

    def _copy_if_aliased(self, value: Any) -> Any:
        """Copy a value that `snapshot` would share, if mutating the state could change it."""
        view = _DICT_VIEWS.get(type(value))
        if view:
            return view(snapshot(dict(value.mapping), self._copy_if_aliased))
        if _is_immutable(value):
            return value
        state_parts = _collect_mutable_objects(self.accumulator, {}, math.inf)
        if isinstance(value, np.ndarray):
            arrays = (part for part in state_parts.values() if isinstance(part, np.ndarray))
            return (
                value.copy()
                if any(np.may_share_memory(value, array) for array in arrays)
                else value
            )
        is_disjoint = state_parts.keys().isdisjoint(
            _collect_mutable_objects(value, {}, _OUTPUT_DEPTH)
        )
        return value if is_disjoint else copy.deepcopy(value)

    def propagate_demand(self, min_count: float, max_count: float) -> None:
        for stage in self.inputs:
            stage.propagate_demand(min_count if self.plan.preserve_cardinality else 1, max_count)


def check_pair(result: Any) -> None:
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(f"the function of scan must return (state, output), got {result!r:.100}")


def _is_immutable(value: Any) -> bool:
    """Treat values that hash by value, such as dates, and classes and functions as immutable."""
    value_type: Any = type(value)
    hashes_by_value = value_type.__hash__ not in (None, object.__hash__) and not hasattr(
        value, "__dict__"
    )
    return (hashes_by_value and not isinstance(value, tuple)) or isinstance(value, _CODE_TYPES)


def _collect_mutable_objects(value: Any, found: dict[int, Any], depth: float) -> dict[int, Any]:
    """Add `value` and its mutable contents to `found` by `id`, to `depth` attribute levels."""
    if type(value) in SCALAR_TYPES or id(value) in found or _is_immutable(value):
        return found
    children: Iterable[Any]
    if isinstance(value, dict):
        children = value.values()
    elif isinstance(value, list | tuple | set | deque):
        children = value
    else:
        children = get_attributes(value).values() if depth else ()
        depth = depth - 1
    if not isinstance(value, tuple):
        found[id(value)] = value
    for part in children:
        _collect_mutable_objects(part, found, depth)
    return found
