"""Serialization of pipelines as graphs of plain data. Loading imports nothing that a graph names.

A graph is a flat list of nodes in topological order: inputs first, and the pipeline's root last.
"""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from aiopipe.checkpoint.codecs.core import Encoder, EncodingError, decode
from aiopipe.checkpoint.migrations import migrate_graph_nodes
from aiopipe.checkpoint.size_limits import check_size_limit, iter_nested_values
from aiopipe.core.introspection import Stateful, get_function_name, is_stateful
from aiopipe.core.plan import Plan, walk_plan
from aiopipe.core.plan_classes import iter_plan_classes
from aiopipe.elements.nested import DatasetBase, WindowItems
from aiopipe.elements.redaction import redact_value
from aiopipe.elements.registry import encodings_by_class, get_qualified_name
from aiopipe.elements.stacking import as_windows, stack
from aiopipe.errors import CheckpointError, GraphError

FORMAT = "aiopipe graph"
VERSION = 2
MAX_STAGES = 100_000
"""Nodes can be shared, so a small graph could otherwise expand to an exponential pipeline."""

type Graph = dict[str, Any]
type Functions = Mapping[str, Callable[..., Any]] | Iterable[Callable[..., Any]]

_DATA_PARAMETERS = ("items", "initial", "cursor")
_BUILTIN_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "list": list,
    "stack": stack,
    "windows": as_windows,
}


def to_graph(plan: Plan, *, strict: bool = False) -> Graph:
    writer = _GraphWriter(strict)
    writer.add(plan)
    return {
        "format": FORMAT,
        "version": VERSION,
        "nodes": writer.nodes,
        "functions": list(writer.functions),
        "placeholders": {
            name: get_qualified_name(type(value)) for name, value in writer.placeholders.items()
        },
    }


class _GraphWriter(Encoder):
    def __init__(self, strict: bool) -> None:
        super().__init__()
        self.nodes: list[dict[str, Any]] = []
        self.functions: dict[str, Any] = {}
        self.placeholders: dict[str, Any] = {}
        self._strict = strict
        self._indices: dict[Plan, int] = {}

    def add(self, root: Plan) -> int:
        for _, plan in reversed(list(walk_plan(root))):
            if plan not in self._indices:
                arguments = {
                    plan.stored_keys[field.name]: self._encode_argument(plan, field.name)
                    for field in plan.fields
                    if getattr(plan, field.name) is not field.default
                }
                self._indices[plan] = len(self.nodes)
                self.nodes.append(
                    {"operator": plan.method, "plan": plan.graph_name, "arguments": arguments}
                )
        return self._indices[root]

    def _encode_argument(self, plan: Plan, name: str) -> dict[str, Any]:
        value = getattr(plan, name)
        if name not in plan.get_arguments():
            if type(value) is tuple:
                return {"inputs": [self._indices[input_plan] for input_plan in value]}
            return {"input": self._indices[value]}
        if (
            callable(value)
            and type(value) not in encodings_by_class
            and not isinstance(value, Iterable)
        ):
            for stored_name, function in _BUILTIN_FUNCTIONS.items():
                if value is function:
                    return {"builtin": stored_name}
            unwrapped = value.func if isinstance(value, Stateful) else value
            return {
                "function": _assign_unique_name(
                    self.functions, get_function_name(value), unwrapped
                ),
                "stateful": is_stateful(value),
            }
        count = len(self.nodes)
        try:
            encoded = self.encode(value)
            if name == "cursor" and redact_value(encoded) != encoded:
                raise EncodingError("it holds a URL password, a query string or headers")
            return {"value": encoded}
        except CheckpointError as error:
            if self._strict:
                raise GraphError(
                    f"cannot serialise the {name} of {plan.get_label()}: {error}"
                ) from None
            # Discard the nodes of datasets nested in the partly encoded value.
            del self.nodes[count:]
            self._indices = {
                known: index for known, index in self._indices.items() if index < count
            }
            return {
                "placeholder": _assign_unique_name(
                    self.placeholders, f"{plan.method}.{plan.stored_keys[name]}", value
                )
            }

    def encode_tagged(self, value: Any) -> tuple[str, Any]:
        if isinstance(value, DatasetBase) and not isinstance(value, WindowItems):
            return "node", self.add(value._plan)
        if isinstance(value, np.memmap):
            raise EncodingError("it holds a memory map, which would have to be read whole")
        return super().encode_tagged(value)


def _assign_unique_name(values_by_name: dict[str, Any], stem: str, value: Any) -> str:
    """Store `value` under the first free name of `stem`, `stem#2` and so on, and return it."""
    names = itertools.chain([stem], (f"{stem}#{number}" for number in itertools.count(2)))
    return next(
        name for name in names if _is_same_object(values_by_name.setdefault(name, value), value)
    )


def _is_same_object(first: Any, second: Any) -> bool:
    """Compare by identity, except bound methods, which each attribute access creates anew."""
    return first is second or (hasattr(first, "__self__") and bool(first == second))


def from_graph(
    graph: Graph, functions: Functions, placeholders: Mapping[str, Any], wrap: Callable[[Plan], Any]
) -> Plan:
    if not isinstance(graph, dict) or graph.get("format") != FORMAT:
        raise GraphError(f"this is not an aiopipe graph: {graph!r:.100}")
    if graph.get("version") not in range(1, VERSION + 1):
        raise GraphError(
            f"the graph has version {graph.get('version')!r:.20}; this aiopipe reads 1 to {VERSION}"
        )
    if not isinstance(functions, Mapping):
        functions_by_name: dict[str, Any] = {}
        for function in functions:
            _assign_unique_name(functions_by_name, get_function_name(function), function)
        functions = functions_by_name
    reader = _GraphReader(functions, placeholders, wrap)
    try:
        # A graph decoded from a checkpoint can contain ranges and arrays.
        check_size_limit(iter_nested_values(graph))
        for node in migrate_graph_nodes(graph["version"], graph["nodes"]):
            reader.add(node)
        return reader.plans[-1]
    except GraphError:
        raise
    except Exception as error:
        raise GraphError(
            f"cannot rebuild node {len(reader.plans)} of the graph: {error!s:.300}"
        ) from error


@dataclasses.dataclass
class _GraphReader:
    functions: Mapping[str, Any]
    placeholders: Mapping[str, Any]
    wrap: Callable[[Plan], Any]

    def __post_init__(self) -> None:
        self.plans: list[Plan] = []
        self._plan_classes = {cls.graph_name: cls for cls in iter_plan_classes()}
        self._stage_counts: dict[Plan, int] = {}

    def add(self, node: dict[str, Any]) -> None:
        if node["plan"] not in self._plan_classes:
            raise GraphError(
                f"the graph has the operator {node['plan']!r:.100}; import what defines it first"
            )
        plan_class = self._plan_classes[node["plan"]]
        fields = {plan_class.stored_keys[field.name]: field for field in plan_class.fields}
        arguments = {}
        inputs: list[Plan] = []
        for key, encoded in node["arguments"].items():
            if key not in fields:
                raise TypeError(f"{plan_class.method} takes {list(fields)}, got {key!r:.100}")
            if "input" in encoded or "inputs" in encoded:
                plans = [self._get_plan(i) for i in encoded.get("inputs", [encoded.get("input")])]
                inputs += plans
                # A validator skips plans. Given datasets, it rejects them unless it takes inputs.
                values = list(map(self.wrap, plans)) if fields[key].metadata.get("check") else plans
                value = tuple(values) if "inputs" in encoded else values[0]
            elif fields[key].type is Plan:
                raise TypeError(f"{key} must reference a node, got {encoded!r:.100}")
            else:
                value = self._decode_argument(encoded)
            # A source's data may be a long range. Validation iterates over the other arguments.
            if key not in _DATA_PARAMETERS:
                check_size_limit(iter_nested_values([value]))
            arguments[fields[key].name] = value
        stage_count = 1 + sum(self._stage_counts[plan] for plan in inputs)
        if stage_count > MAX_STAGES:
            raise GraphError(f"a graph may have {MAX_STAGES:,} stages, got {stage_count:,}")
        plan = plan_class(**arguments)
        if Counter(plan.get_inputs()) != Counter(inputs):
            raise TypeError(f"the input references do not match the inputs of {plan.method}")
        self.plans.append(plan)
        self._stage_counts[plan] = stage_count

    def _get_plan(self, index: int) -> Plan:
        if index < 0:
            raise IndexError(f"a node index must be at least 0, got {index}")
        return self.plans[index]

    def _decode_argument(self, encoded: dict[str, Any]) -> Any:
        if "builtin" in encoded:
            return _BUILTIN_FUNCTIONS[encoded["builtin"]]
        if "function" in encoded:
            function = _get_supplied(self.functions, "functions", encoded["function"])
            return (
                Stateful(function)
                if encoded["stateful"] and not is_stateful(function)
                else function
            )
        if "placeholder" in encoded:
            return _get_supplied(self.placeholders, "placeholders", encoded["placeholder"])
        return decode(
            encoded["value"],
            extra_decoders={"node": lambda index: self.wrap(self._get_plan(index))},
        )


def _get_supplied(values: Mapping[str, Any], parameter: str, name: str) -> Any:
    if name not in values:
        raise GraphError(f"from_graph: {parameter} must have {name!r:.100}, got {list(values)}")
    return values[name]


def encode_dataset_element(plan: Plan) -> Graph:
    """Return the graph of a buffered dataset. It must be restorable without supplied functions."""
    graph = to_graph(plan)
    if graph["functions"] or graph["placeholders"]:
        raise EncodingError(
            f"it holds the dataset {plan!r}, whose functions or sources cannot be saved; "
            "make that dataset in the function of flat_map or interleave"
        )
    return graph
