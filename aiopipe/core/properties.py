"""Plan properties: what an operator declares about its semantics.

`planning/` validates, partitions and reshards a pipeline from these declarations alone. It never
infers them from the class of a plan or from the names of its fields.
"""

import enum
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from aiopipe.checkpoint.state import StateReader
    from aiopipe.core.plan import Plan
    from aiopipe.core.source_state import SourceState
    from aiopipe.core.state_transfer import StateTransfer


class Order(enum.Enum):
    """What the index of an output element depends on, apart from the input and the seed."""

    DETERMINISTIC = enum.auto()
    """Nothing else."""
    ARRIVAL = enum.auto()
    """The order in which concurrent work completes."""
    CLOCK = enum.auto()
    """Wall-clock time."""
    ERRORS = enum.auto()
    """Which input elements fail, which can differ between iterations."""


class Partitioning(enum.Enum):
    """How one worker computes its partition of an operator's output."""

    REPLICATE = enum.auto()
    """Every worker runs the operator on the whole input and keeps its partition of the output."""
    PUSH_DOWN = enum.auto()
    """The operator runs on any partition of its inputs, and yields at most one output per input."""
    REGROUP = enum.auto()
    """Like `PUSH_DOWN`, for an operator that splits or joins elements."""
    BY_INDEX = enum.auto()
    """Output `i` corresponds to element `i` of every input, so the same indices are pushed down."""
    BY_BATCH = enum.auto()
    """Output `i` is made of the `i`-th `batch_size` input elements."""


class ElementErrors(enum.Enum):
    """Whether the user's code can make an output element fail."""

    FROM_FUNCTIONS = enum.auto()
    """It can if an input element can, or if the operator has inputs and a function argument."""
    RAISED = enum.auto()
    """It can, whatever the arguments are."""
    FORWARDED = enum.auto()
    """It can only if an input element can."""
    SUPPRESSED = enum.auto()
    """It cannot."""


class Termination(enum.Enum):
    """When an operator ends."""

    ALL_INPUTS = enum.auto()
    """When all of its `element_inputs` have ended. A source ends unless it is `INFINITE`."""
    ANY_INPUT = enum.auto()
    """When the first of its inputs ends."""
    EARLY = enum.auto()
    """Possibly before its input ends."""
    NEVER = enum.auto()
    """Only if its input is empty."""


class TuningOptions(enum.Flag):
    """The standard parameters that an operator has. Statistics recommend only these."""

    NONE = 0
    CONCURRENCY = enum.auto()
    """The field `concurrency`, which accepts `"auto"`."""
    EXECUTOR = enum.auto()
    """The field `executor`, which accepts `"process"`."""
    TIMEOUT = enum.auto()
    """The field `timeout`."""
    READ_AHEAD = enum.auto()
    """The operator only reads ahead, and has the field `thread`."""


class Randomness(NamedTuple):
    """The random stream of an operator, whose plan must have a field named `seed`.

    Attributes:
        seed: The value of that field. With `None`, each iterator has its own stream.
        reshuffle: Whether each epoch has its own stream. `None` is an unspecified `True`.
        affects_order: Whether the stream selects positions, as opposed to values.
        leak_remedy: If the order changes in each epoch without the user having requested it,
            how to avoid that. `split` and `skip` then reject a second epoch with this text.
    """

    seed: int | None
    reshuffle: bool | None = True
    affects_order: bool = True
    leak_remedy: str | None = None

    @classmethod
    def create_for_shuffle(cls, seed: int | None, reshuffle: bool | None) -> Randomness:
        """Return the randomness of a shuffle with these arguments."""
        remedy = (
            "give the shuffle reshuffle=False to keep the same ones, or reshuffle=True if "
            "you want new ones"
        )
        return cls(seed, reshuffle, leak_remedy=remedy if reshuffle is None else None)


class Subset(NamedTuple):
    """Subset `part` of a dataset. Those with one `group` and another `part` are disjoint."""

    group: Hashable
    part: int


class Properties(NamedTuple):
    """The semantics of an operator, as `Plan.get_properties` declares them.

    The defaults describe a deterministic operator that may keep any state between elements. No
    optimization applies to it, and every worker runs it on the whole input.

    Attributes:
        partitioning: How a worker computes its partition of the output.
        partition_blocker: Why several workers cannot each run the operator, if they cannot. The
            text continues a sentence whose subject is the operator.
        batch_size: The number of input elements per output element, for `BY_BATCH`.
        order: What the index of an output element depends on.
        randomness: The operator's random stream, if it has one.
        preserves_indices: Output `i` depends on input `i` alone, so that a consumer's choice of
            indices can be pushed down to the input.
        preserves_sequence: The output is the input, element for element.
        is_elementwise: The outputs for an input element depend on that element alone.
        is_positional: Which inputs make up output `i` is independent of their values.
            `preserves_indices` implies it.
        forwards_epoch: The epoch of the inputs depends on the operator's epoch.
        repeats_input: The operator reads its input more than once.
        partitions_input: The operator runs its input as separate pipelines, which share no stage
            with its consumers.
        element_inputs: The inputs whose elements can be output elements, or `None` for all.
        termination: When the operator ends.
        element_errors: Whether the user's code can make an output element fail.
        is_live: The source can have more elements in a later run, even after it has ended.
        one_shot_source: The object that the source consumes, if it yields each element only once.
        read_source_state: Returns what the source reports to `on_commit`, given a checkpoint and
            the source's prefix, or `None` if the checkpoint lacks its stage.
        holds_arrays: The source yields the rows of in-memory arrays.
        arranges_blocks: The operator is indexed, but must know its consumer's partition in order
            to read only that partition's blocks. A partition is therefore pushed down to it.
        inner_function_field: The field whose function can return inner datasets.
        subset: Which of several disjoint subsets of its input the operator yields.
        shard_index: The index of the shard that the operator keeps.
        rate_limits: The rate limits that the operator acquires, if any.
        uses_processes: The operator sends work to other processes or to an executor object.
        delegates_data_checksums: The operator is the root of a partition, whose lists and arrays
            the consumer's pipeline checksums once for all partitions.
        state_transfer: How its saved state moves to another number of ranks, if it can.
    """

    partitioning: Partitioning = Partitioning.REPLICATE
    partition_blocker: str | None = None
    batch_size: int = 1
    order: Order = Order.DETERMINISTIC
    randomness: Randomness | None = None
    preserves_indices: bool = False
    preserves_sequence: bool = False
    is_elementwise: bool = False
    is_positional: bool = False
    forwards_epoch: bool = True
    repeats_input: bool = False
    partitions_input: bool = False
    element_inputs: tuple[Plan, ...] | None = None
    termination: Termination = Termination.ALL_INPUTS
    element_errors: ElementErrors = ElementErrors.FROM_FUNCTIONS
    is_live: bool = False
    one_shot_source: object = None
    read_source_state: Callable[[StateReader, str], SourceState | None] | None = None
    holds_arrays: bool = False
    arranges_blocks: bool = False
    inner_function_field: str | None = None
    subset: Subset | None = None
    shard_index: int | None = None
    rate_limits: object = None
    uses_processes: bool = False
    delegates_data_checksums: bool = False
    state_transfer: StateTransfer | None = None


DEFAULT_PROPERTIES = Properties()

ONE_SHOT_BLOCKER = (
    "can be read only once; use a sequence, files, or a function that opens the source"
)
"""The `partition_blocker` of a queue or an iterator."""
