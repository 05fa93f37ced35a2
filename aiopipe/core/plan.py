"""Plans: the immutable description of one operator, with its inputs."""

import dataclasses
import enum
import functools
import itertools
import re
from collections.abc import Callable, Hashable, Iterable, Iterator
from types import CodeType, FunctionType, MethodType
from typing import TYPE_CHECKING, Any, ClassVar, Self, dataclass_transform

from aiopipe.checkpoint.blob import PipelineDescription
from aiopipe.checkpoint.codecs.core import Encoder
from aiopipe.core.cardinality import UNKNOWN, Cardinality
from aiopipe.core.change_rules import DEFAULT_RULES, ChangeRules
from aiopipe.core.introspection import is_stateful
from aiopipe.core.plan_arguments import fingerprint_argument, format_argument
from aiopipe.core.properties import DEFAULT_PROPERTIES, Properties, TuningOptions
from aiopipe.core.stage_config import StageConfig
from aiopipe.core.validators import argument
from aiopipe.elements.redaction import redact_identity
from aiopipe.elements.registry import get_qualified_name
from aiopipe.elements.spec import Spec
from aiopipe.elements.structure import SCALAR_TYPES
from aiopipe.errors import ExternalStateError
from aiopipe.indexing.index_map import IDENTITY_INDEX_MAP
from aiopipe.indexing.table import Table

if TYPE_CHECKING:
    from aiopipe.core.stage import Stage

type StageFactory = Callable[..., Stage]
"""The class of a stage, or a function with the same parameters."""

MAX_DEPTH = 210
"""Polling takes up to four frames for each stage, and Python's stack holds 1,000."""


class AccessLevel(enum.IntEnum):
    """The degree of random access to a dataset. Each level includes those below it.

    The level decides what stages save, so it must not depend on tuning or on a function's code.
    """

    NONE = 0
    """It is read sequentially."""
    LOOSE = 1
    """It accepts an `IndexMap`, but failed elements then occupy an index. Only operators that
    cannot read it sequentially pass one."""
    INDEXED = 2
    """It accepts an `IndexMap`, and yields the elements at those indices of the whole stream."""
    STORED = 3
    """It has `create_table`: reading it runs none of the user's code, and cannot fail."""


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(argument,))
class Plan:
    """An operator and its arguments. A subclass is a frozen dataclass of `argument` fields.

    Fields that hold plans, or tuples of them, are its inputs. The others are what `repr` shows and
    what a checkpoint is matched against.
    """

    name: ClassVar[str]
    """Stored in checkpoint keys and hashed into random streams. Defaults to the class name."""
    graph_name: ClassVar[str]
    """Stored in graphs. Defaults to the module and qualified name of the class."""
    method: ClassVar[str]
    """The name in labels and errors. Defaults to `name` in snake case."""
    change_rules: ClassVar[ChangeRules] = DEFAULT_RULES
    """How its saved state follows a pipeline that changes between two runs."""
    tuning_options: ClassVar[TuningOptions] = TuningOptions.NONE
    fields: ClassVar[tuple[dataclasses.Field[Any], ...]]
    _parameters: ClassVar[tuple[tuple[str, Any, Any, str], ...]]
    """The name, default, validator and error label of each field."""
    _defaults: ClassVar[dict[str, Any]]
    stored_keys: ClassVar[dict[str, str]]
    """The key of each field in checkpoint identities and graphs, by field name."""
    tee_identity: ClassVar[Any] = None
    """For an operator whose consumers share one stage, the object that identifies that stage."""
    _inputs: list[Plan]
    _depth: int

    def __init_subclass__(cls) -> None:
        cls.name = vars(cls).get("name") or cls.__name__
        cls.graph_name = vars(cls).get("graph_name") or get_qualified_name(cls)
        cls.method = vars(cls).get("method") or re.sub(r"\B([A-Z])", r"_\1", cls.name).lower()
        cls.__doc__ = cls.__doc__ or cls.name
        # Generating methods or a docstring per class would double the time to import the package.
        dataclass: Any = dataclasses.dataclass(init=False, eq=False, repr=False)(cls)
        cls.fields = dataclasses.fields(dataclass)
        cls.stored_keys = {
            field.name: field.metadata.get("key") or field.name for field in cls.fields
        }
        cls._parameters = tuple(
            (field.name, field.default, field.metadata.get("check"), f"{cls.method}: {field.name}")
            for field in cls.fields
        )
        cls._defaults = {field.name: field.default for field in cls.fields}

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        defaults = self._defaults
        attributes = defaults | kwargs
        attributes.update(zip(defaults, args))  # noqa: B905
        if (
            len(attributes) > len(defaults)
            or len(args) > len(defaults)
            or (kwargs and not kwargs.keys().isdisjoint(itertools.islice(defaults, len(args))))
        ):
            raise TypeError(f"{self.method} takes {list(defaults)}, got {list(kwargs)}")
        inputs: list[Plan] = []
        depth = 1
        for name, default, check, label in self._parameters:
            value = attributes[name]
            if value is default:
                if value is dataclasses.MISSING:
                    raise TypeError(f"{label} must be given")
                continue
            if isinstance(value, Plan):
                inputs.append(value)
            else:
                if check and not (type(value) is tuple and _holds_plans(value)):
                    value = check(label, value)
                if isinstance(value, Plan):
                    inputs.append(value)
                elif type(value) is tuple and _holds_plans(value):
                    inputs += value
            attributes[name] = value
        for plan in inputs:
            if plan._depth >= depth:
                depth = plan._depth + 1
        if depth > MAX_DEPTH:
            raise ValueError(
                f"{self.method}: a pipeline may be {MAX_DEPTH} operators deep, got {depth}"
            )
        attributes["_inputs"] = inputs
        attributes["_depth"] = depth
        object.__setattr__(self, "__dict__", attributes)
        self.validate_arguments()

    def __setattr__(self, name: str, value: Any) -> None:
        raise dataclasses.FrozenInstanceError(f"cannot set {name}: a plan is immutable")

    def validate_arguments(self) -> None:
        """Raise an error if the combination of arguments is invalid."""

    def stage(self) -> StageFactory:
        """Return the class or factory of the stage that runs this plan."""
        raise NotImplementedError

    def cardinality(self) -> Cardinality:
        """Return the number of elements, `INFINITE` or `UNKNOWN`."""
        return UNKNOWN

    def element_spec(self) -> Any:
        """Return the structure of `Spec` objects that describes each element."""
        return Spec()

    def get_properties(self) -> Properties:
        """Return the declared semantics of this operator."""
        return DEFAULT_PROPERTIES

    def get_access_level(self) -> AccessLevel:
        """Return the random access that this operator supports, given that of its inputs."""
        if not self.get_properties().preserves_indices:
            return AccessLevel.NONE
        return min(AccessLevel.INDEXED, *(plan.get_access_level() for plan in self._inputs))

    def get_known_length(self) -> int | None:
        """Return the cardinality if it is a number, and otherwise `None`."""
        count = self.cardinality()
        return count if isinstance(count, int) else None

    def rereads_data(self) -> bool:
        """Return whether this operator can read one stored element more than once."""
        return self.get_properties().repeats_input or (
            len(self._inputs) > 1 and self._inputs_share_data
        )

    @functools.cached_property
    def _inputs_share_data(self) -> bool:
        return _has_shared_data(self)

    def create_table(self, config: StageConfig) -> Table:
        """Return the elements of a `STORED` plan, as its stage would yield them with `config`."""
        raise NotImplementedError

    def create_input_tables(self, config: StageConfig) -> list[Table]:
        prefix = f"{config.prefix}::{self.name}"
        plans = self._inputs
        config = config._replace(is_repeated=config.is_repeated or self.rereads_data())
        return [
            plan.create_table(config._replace(prefix=make_input_prefix(prefix, index, len(plans))))
            for index, plan in enumerate(plans)
        ]

    def get_inputs(self) -> list[Plan]:
        return self._inputs[:]

    def replace_inputs(self, inputs: Iterable[Plan], **changes: Any) -> Self:
        """Return the same operator over other `inputs`, with `changes` to its arguments."""
        arguments = self.get_arguments()
        new_inputs = iter(inputs)
        for name in self._defaults:
            if name not in arguments:
                old = getattr(self, name)
                is_tuple = type(old) is tuple
                arguments[name] = (
                    tuple(next(new_inputs) for _ in old) if is_tuple else next(new_inputs)
                )
        return type(self)(**arguments | changes)

    def get_arguments(self) -> dict[str, Any]:
        """Return the values of the fields that are not inputs, by field name."""
        values = {name: getattr(self, name) for name in self._defaults}
        return {name: value for name, value in values.items() if not _holds_plans(value)}

    def get_fingerprint(self) -> dict[str, Any]:
        """Return what a checkpoint must match, by stored key. Tuning arguments are omitted."""
        tuning = {field.name for field in type(self).fields if field.metadata.get("tuning")}
        return {
            self.stored_keys[name]: fingerprint_argument(value)
            for name, value in self.get_arguments().items()
            if name not in tuning
        }

    def get_cache_identity(self) -> dict[str, Any]:
        """Return settings that a checkpoint ignores but a disk cache compares, by stored key."""
        return {}

    def get_checkpoint_blocker(self, *, running: bool) -> str | None:
        """Return why this operator cannot be saved, or `None` if it can.

        With `running`, omit the conditions that the stage verifies when it is saved.
        """
        if any(map(is_stateful, self.get_arguments().values())):
            return "its function is marked stateful"
        return None

    def get_in_memory_data(self) -> list[Any]:
        """Return the data that the pipeline holds in memory."""
        values = (value for plan in iter_plans(self) for value in plan.get_arguments().values())
        return [
            value for value in values if type(value) not in SCALAR_TYPES and not callable(value)
        ]

    def collect_function_code(self) -> set[CodeType]:
        """Return the code of the pipeline's functions, which is equal across their closures."""
        code = set()
        for plan in iter_plans(self):
            for value in vars(plan).values():
                while isinstance(value, functools.partial):
                    value = value.func
                if isinstance(value, FunctionType | MethodType) and hasattr(value, "__code__"):
                    code.add(value.__code__)
        return code

    def get_label(self) -> str:
        """Return this operator as a call without its inputs: `batch(32, drop_remainder=True)`."""
        return f"{self.method}({', '.join(self._format_arguments(with_inputs=False))})"

    def __repr__(self) -> str:
        call = f"{self.method}({', '.join(self._format_arguments(with_inputs=True))})"
        receiver = vars(self).get("input")
        return f"{receiver!r}.{call}" if isinstance(receiver, Plan) else call

    def _format_arguments(self, *, with_inputs: bool) -> Iterable[str]:
        texts = []
        required = [field for field in type(self).fields if field.default is dataclasses.MISSING]
        for field in type(self).fields:
            value = getattr(self, field.name)
            if _holds_plans(value):
                if with_inputs and field.name != "input":
                    for plan in value if isinstance(value, tuple) else (value,):
                        texts.append(plan.__repr__())  # `repr` would take a further frame.
            elif field.default is dataclasses.MISSING:
                if value is not None or field is not required[-1]:  # As in `prefetch()`.
                    texts.append(format_argument(value))
            elif type(value) is not type(field.default) or value != field.default:
                texts.append(f"{field.name}={format_argument(value)}")
        return texts


class SharedSource:
    """The opt-in protocol of a source whose next stage continues where its last one ended."""

    def save_idle_state(self) -> Any:
        """Return the state to save while the source has no stage, or `None` if there is none."""
        raise NotImplementedError

    def restore_idle_state(self, state: Any) -> None:
        """Keep a result of `save_idle_state` for the next stage."""
        raise NotImplementedError


def iter_plans(root: Plan) -> Iterator[Plan]:
    """Yield each operator of a pipeline, consumers before their inputs."""
    unvisited = [root]
    while unvisited:
        plan = unvisited.pop()
        yield plan
        unvisited += plan._inputs[::-1]


def has_live_source(root: Plan) -> bool:
    """Return whether a source of the pipeline can have more elements in a later run."""
    return any(plan.get_properties().is_live for plan in iter_plans(root))


def walk_plan(root: Plan, consumer: str = "Iterator") -> Iterator[tuple[str, Plan]]:
    """Yield each operator of the pipeline with its prefix, consumers before their inputs."""
    unvisited = [(consumer, root)]
    while unvisited:
        consumer, plan = unvisited.pop()
        prefix = f"{consumer}::{plan.name}"
        yield prefix, plan
        inputs = plan._inputs
        for index in reversed(range(len(inputs))):
            unvisited.append((make_input_prefix(prefix, index, len(inputs)), inputs[index]))


def describe_plan(root: Plan, consumer: str = "Iterator") -> PipelineDescription:
    """Return the prefix, label and identity of each operator, as a checkpoint stores them."""
    encode = Encoder().encode
    return [
        {
            "stage": prefix,
            "label": plan.get_label().encode(errors="backslashreplace").decode(),
            "identity": encode(
                {key: redact_identity(value) for key, value in plan.get_fingerprint().items()}
            ),
        }
        for prefix, plan in walk_plan(root, consumer)
    ]


def check_external_state(root: Plan, *, running: bool = False) -> None:
    """Raise `ExternalStateError` if an operator of the pipeline cannot be saved."""
    for plan in iter_plans(root):
        if reason := plan.get_checkpoint_blocker(running=running):
            raise ExternalStateError(f"{plan.get_label()} cannot be saved: {reason}")


@dataclasses.dataclass(frozen=True)
class SelectionSwitch:
    """The result of `if_selected`. Unlike a closure, it can be compared."""

    selected: StageFactory
    otherwise: StageFactory

    def __call__(self, plan: Plan, config: StageConfig, *args: Any) -> Stage:
        factory = self.otherwise if config.index_map is IDENTITY_INDEX_MAP else self.selected
        return factory(plan, config, *args)


@functools.lru_cache(64)
def if_selected(selected: StageFactory, otherwise: StageFactory) -> StageFactory:
    """Return a factory that uses `selected` if a consumer pushes indices down."""
    return SelectionSwitch(selected, otherwise)


def make_input_prefix(prefix: str, index: int, count: int) -> str:
    """Return the consumer prefix for input `index` of the `count` inputs of stage `prefix`."""
    return prefix if count == 1 else f"{prefix}[{index}]"


def _has_shared_data(root: Plan) -> bool:
    """Return whether two sources of a pipeline can yield the same stored element."""
    data_ids: list[int] = []
    parts_by_group: dict[tuple[Plan, Hashable], set[int]] = {}
    unvisited: list[Plan] = [root]
    while unvisited:
        plan = unvisited.pop()
        if not plan._inputs:
            values = plan.get_arguments().values()
            data_ids += [id(value) for value in values if type(value) not in SCALAR_TYPES]
            continue
        subset = plan.get_properties().subset
        # Disjoint subsets of an indexed dataset together read each element at most once.
        if subset and plan._inputs[0].get_access_level() >= AccessLevel.INDEXED:
            parts = parts_by_group.setdefault((plan._inputs[0], subset.group), set())
            is_disjoint = bool(parts) and subset.part not in parts
            parts.add(subset.part)
            if is_disjoint:
                continue
        unvisited += plan._inputs
    return len(set(data_ids)) < len(data_ids)


def _holds_plans(value: Any) -> bool:
    return isinstance(value, Plan) or (
        type(value) is tuple and len(value) > 0 and isinstance(value[0], Plan)
    )
