"""Resharding: building one rank's checkpoint from those of another number of ranks.

Every new rank computes the same assignment and keeps its own part. The elements that the old ranks
buffered in the stages after `shard` move to the same stages of the new ranks, and `shard` assigns
the indices that no rank had read. The stages before `shard` restart, so what they buffered is read
again. Under `repeat` the old ranks can be in different passes, and each is assigned separately.

`parallel` and `distribute` save whole partitions, which move to the new ranks as they are.

Saved state is read and written only through the `StateTransfer` that each operator declares.
"""

import dataclasses
import heapq
import itertools
import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from aiopipe.checkpoint import blob
from aiopipe.checkpoint.state import StateReader, StateWriter
from aiopipe.core.change_rules import CARRYOVER_FIELD
from aiopipe.core.plan import AccessLevel, Plan, describe_plan, iter_plans, walk_plan
from aiopipe.core.randomness import derive_key
from aiopipe.core.runtime import PollContext, Runtime
from aiopipe.core.stage import create_stage
from aiopipe.core.stage_config import StageConfig
from aiopipe.core.state_transfer import (
    PartitionTransfer,
    PassTransfer,
    ShardTransfer,
    StateTransfer,
)
from aiopipe.errors import CheckpointError
from aiopipe.indexing.reshard_index import RemainingIndices
from aiopipe.planning.alignment import align_pipelines
from aiopipe.planning.analysis import find_access_blocker
from aiopipe.planning.saved_plan import restore_saved_structure

_BYTES_TYPES = (bytes, bytearray, memoryview)
_ERROR_PREFIX = "cannot resume on another number of ranks"


class _DataVerifier(Protocol):
    def verify(self, state: StateReader, /) -> object: ...


class _Consumer(NamedTuple):
    """An operator between `shard` and the iterator."""

    prefix: str
    plan: Plan
    transfer: StateTransfer


class _BufferedElement(NamedTuple):
    """An element in the stage `prefix` of an old rank, made of `weight` elements of the shard."""

    prefix: str
    weight: int
    value: Any


def reshard_checkpoints(
    plan: Plan,
    consumer: str,
    checkpoints: bytes | Sequence[bytes],
    own: bytes | None,
    create_checksums: Callable[[Plan, str], _DataVerifier],
) -> bytes:
    """Return the checkpoint from which `plan` resumes.

    Args:
        plan: This rank's pipeline.
        consumer: The prefix of its iterator.
        checkpoints: One checkpoint, or one from each old rank.
        own: The checkpoint that this rank saved, if that is known.
        create_checksums: Given `plan` and `consumer`, returns the verifier of its in-memory data.

    Returns:
        `own` or the only one of `checkpoints` that matches `plan`, or else one built from all.

    Raises:
        TypeError: If `checkpoints` is neither bytes nor a list of bytes.
        CheckpointError: If the checkpoints do not match the pipeline, or it cannot be resharded.
    """
    if isinstance(checkpoints, _BYTES_TYPES):
        return bytes(checkpoints)
    is_sequence = isinstance(checkpoints, list | tuple)
    if not is_sequence or not all(isinstance(item, _BYTES_TYPES) for item in checkpoints):
        is_state = isinstance(checkpoints, Mapping)
        hint = "load_state_dict takes a state_dict" if is_state else "resumable takes a path"
        raise TypeError(
            "iterator: checkpoint must be bytes or None, or a list of bytes, "
            f"got {checkpoints!r:.100}; {hint}"
        )
    description = describe_plan(plan, consumer)
    if own is not None and blob.pipelines_match(blob.unpack(own).pipeline, description):
        return own
    old_contents = [blob.unpack(checkpoint) for checkpoint in checkpoints]
    matching = [
        checkpoint
        for checkpoint, contents in zip(checkpoints, old_contents, strict=True)
        if blob.pipelines_match(contents.pipeline, description)
    ]
    if not matching:  # The iterator decides whether it accepts the other differences.
        matching = [
            checkpoint
            for checkpoint, contents in zip(checkpoints, old_contents, strict=True)
            if _has_same_shards(contents.pipeline, plan, description)
        ]
        if own in matching:
            return own
    if len(matching) == 1:
        return bytes(matching[0])
    if matching or not checkpoints:
        raise CheckpointError(
            f"{len(matching)} of the {len(checkpoints)} checkpoints fit this pipeline; "
            "pass this rank's own, or one from each shard"
        )
    if any(key.endswith(CARRYOVER_FIELD) for contents in old_contents for key in contents.state):
        raise CheckpointError(
            f"{_ERROR_PREFIX}: a checkpoint has elements of a removed buffer; run on the saved "
            "number of ranks until they are yielded"
        )
    plan, description = _restore_saved_pipeline(old_contents[0].pipeline, plan, consumer)
    operators = list(walk_plan(plan, consumer))
    shard_prefixes = {prefix for prefix, step in operators if _is_divided_by_rank(step)}
    _check_match_except_shards(old_contents, description, shard_prefixes)
    consumers, resharder = _find_last_shard(operators)
    ranks = _sort_by_rank(old_contents, description, resharder.prefix)
    create_checksums(plan, consumer).verify(ranks[0])
    writer = _create_initial_state(plan, consumer, resharder.shard, ranks)
    resharder.assign_passes(consumers, ranks, writer)
    return blob.pack(blob.CheckpointContents(description, writer.state))


def _restore_saved_pipeline(
    saved: blob.PipelineDescription, plan: Plan, consumer: str
) -> tuple[Plan, blob.PipelineDescription]:
    """Undo the added and removed stages of `plan`. The iterator applies them after resharding."""
    try:
        plan = restore_saved_structure(align_pipelines(saved, plan, consumer, allow_changes=True))
    except CheckpointError, LookupError, TypeError, ValueError:
        return plan, describe_plan(plan, consumer)  # The caller reports the mismatch.
    saved_labels = {entry["stage"]: entry["label"] for entry in saved}
    # A placeholder's label lacks the name of the function, by which it is aligned again.
    return plan, [
        {**entry, "label": saved_labels.get(entry["stage"], entry["label"])}
        for entry in describe_plan(plan, consumer)
    ]


def _is_divided_by_rank(plan: Plan) -> bool:
    return isinstance(plan.get_properties().state_transfer, ShardTransfer | PartitionTransfer)


def _has_same_shards(
    saved: blob.PipelineDescription, plan: Plan, description: blob.PipelineDescription
) -> bool:
    """Return whether `saved` is of the same rank as `plan`, whatever its other operators are."""
    shards = filter(_is_divided_by_rank, iter_plans(plan))
    suffixes = tuple(f"::{step.name}" for step in shards)
    saved_shards, current_shards = (
        [entry["identity"] for entry in pipeline if entry["stage"].endswith(suffixes)]
        for pipeline in (saved, description)
    )
    return saved_shards == current_shards


def _check_match_except_shards(
    old_contents: list[blob.CheckpointContents],
    description: blob.PipelineDescription,
    shard_prefixes: set[str],
) -> None:
    """Compare pipelines, ignoring the `count` and `index` of the shards with these prefixes."""

    def mask_shards(pipeline: blob.PipelineDescription) -> blob.PipelineDescription:
        return [
            {**entry, "identity": {**entry["identity"], "count": None, "index": None}}
            if entry["stage"] in shard_prefixes
            else entry
            for entry in pipeline
        ]

    for contents in old_contents:
        blob.check_pipelines_match(mask_shards(contents.pipeline), mask_shards(description))


def _find_last_shard(
    operators: list[tuple[str, Plan]],
) -> tuple[list[_Consumer], _Resharder | _PartitionMover]:
    """Return the operators after the last `shard`, outermost first, and a resharder for it."""
    consumers: list[_Consumer] = []
    for prefix, plan in operators:
        transfer = plan.get_properties().state_transfer
        if transfer is None or isinstance(transfer, ShardTransfer | PartitionTransfer):
            break
        consumers.append(_Consumer(prefix, plan, transfer))
    repeats = [step for step in consumers if isinstance(step.transfer, PassTransfer)]
    if len(repeats) > 1:
        prefix, plan, transfer = repeats[0]
    if isinstance(transfer, PartitionTransfer):
        return consumers, _PartitionMover(prefix, transfer)
    if not isinstance(transfer, ShardTransfer):
        raise CheckpointError(
            f"{_ERROR_PREFIX}: {plan.get_label()} [{prefix}] comes after shard or parallel, where "
            "only map, random_map, filter, batch (without key or max_wait), prefetch and one "
            "repeat can transfer their state; any operator may come before parallel"
        )
    (source,) = plan.get_inputs()
    if plan.get_access_level() < AccessLevel.INDEXED:
        blocker = find_access_blocker(AccessLevel.INDEXED, source)
        raise CheckpointError(
            f"{_ERROR_PREFIX}: {plan.get_label()} [{prefix}] must be over indexed data, "
            f"but {blocker.get_label()} is read in order; resume on the saved number of ranks. To "
            "change that number in later runs, use parallel(rank=, world_size=) instead of shard"
        )
    return consumers, _Resharder(prefix, transfer, source.get_known_length())


def _sort_by_rank(
    old_contents: list[blob.CheckpointContents], description: blob.PipelineDescription, prefix: str
) -> list[StateReader]:
    """Return the state of each old rank, after verifying that each has one checkpoint."""
    _check_match_except_shards(old_contents, description, {prefix})
    actual = []
    for contents in old_contents:
        (identity,) = (entry["identity"] for entry in contents.pipeline if entry["stage"] == prefix)
        actual.append((identity.get("count", 1), identity.get("index", 0)))
    expected = [(len(actual), index) for index in range(len(actual))]
    if not all(shard in actual for shard in expected):
        labels = ", ".join(f"shard{shard}" for shard in actual)
        raise CheckpointError(
            f"the checkpoints do not match {prefix}, and to resume on another number of ranks it "
            f"takes one from each of the old shards, got {labels:.300}"
        )
    return [StateReader(old_contents[actual.index(shard)].state) for shard in expected]


def _get_common_value[T](values: list[T], name: str, prefix: str) -> T:
    """Return the value of field `name` of stage `prefix`, which all ranks must agree on."""
    for index, value in enumerate(values):
        if value != values[0]:
            raise CheckpointError(
                f"{_ERROR_PREFIX}: the checkpoints are not of one run, since the {name} of "
                f"{prefix} is {values[0]!r:.100} on rank 0 and {value!r:.100} on rank {index}"
            )
    return values[0]


def _create_initial_state(
    plan: Plan, consumer: str, shard: ShardTransfer | PartitionTransfer, ranks: list[StateReader]
) -> StateWriter:
    """Return the state of a run that has not begun, with the epoch and `user_state` of rank 0."""
    epochs = [rank.read(consumer, "epoch", 0) for rank in ranks]
    epoch = _get_common_value(epochs, "epoch", consumer)
    entropy = derive_key(ranks[0].read(consumer, "entropy", 0), shard.count, shard.index)
    root = create_stage(
        plan, StageConfig(PollContext(Runtime()), consumer, epoch, (entropy,)), None
    )
    writer = StateWriter()
    root.save(writer)
    root.close()
    writer.write(consumer, "epoch", epoch)
    writer.write(consumer, "entropy", entropy)
    writer.write(consumer, "user_state", ranks[0].read(consumer, "user_state", {}))
    return writer


@dataclasses.dataclass(frozen=True)
class _Resharder:
    """Computes this rank's state for the `shard` at `prefix`, whose input has `length` elements."""

    prefix: str
    shard: ShardTransfer
    length: int | None

    def assign_passes(
        self, consumers: list[_Consumer], ranks: list[StateReader], writer: StateWriter
    ) -> None:
        """Assign each pass that some rank has begun and some rank has not finished."""
        for inner_start, (prefix, _, repeat) in enumerate(consumers, 1):  # noqa: B007
            if isinstance(repeat, PassTransfer):
                break
        else:
            self._assign_elements(consumers, ranks, writer)
            return
        initial_state = StateReader(writer.state).select_upstream(prefix).state
        passes_by_rank = [repeat.read_open_passes(rank, prefix) for rank in ranks]
        open_passes = list(itertools.chain(*passes_by_rank))
        finished_passes = [repeat.read_finished_count(rank, prefix) - 1 for rank in ranks]
        last_pass = max(finished_passes + open_passes)
        first_pass = min(open_passes, default=last_pass)

        def get_ranks_in_pass(index: int) -> list[StateReader]:
            active = [StateReader(passes[index]) for passes in passes_by_rank if index in passes]
            history = self.shard.read_history(active[0], self.prefix) if active else []
            finished = StateWriter()
            finished.state.update(initial_state)
            self.shard.write_progress(finished, self.prefix, history, self.length)
            readers = []
            for rank, passes in zip(ranks, passes_by_rank, strict=True):
                is_finished = not passes or index < min(passes)
                state = finished.state if is_finished else passes.get(index, initial_state)
                readers.append(StateReader(rank.state | state))
            return readers

        later_states = []
        for index in range(first_pass + 1, last_pass + 1):
            pass_writer = StateWriter()
            pass_writer.state.update(initial_state)
            self._assign_elements(consumers[inner_start:], get_ranks_in_pass(index), pass_writer)
            later_states.append(pass_writer.state)
        self._assign_elements(consumers, get_ranks_in_pass(first_pass), writer)
        repeat.write_passes(writer, prefix, first_pass, later_states)

    def _assign_elements(
        self, consumers: list[_Consumer], ranks: list[StateReader], writer: StateWriter
    ) -> None:
        """Add this rank's part of what the old ranks left to the initial state in `writer`."""
        shard = self.shard
        histories = [shard.read_history(rank, self.prefix) for rank in ranks]
        history = _get_common_value(histories, "reshardings", self.prefix)
        start_rounds = history[-1][1] if history else [0] * len(ranks)
        reached_rounds = [
            start + shard.read_position(rank, self.prefix)
            for start, rank in zip(start_rounds, ranks, strict=True)
        ]
        buffers = _balance_elements(_iter_buffered_elements(consumers, ranks), [0] * shard.count)
        while True:
            loads = [sum(element.weight for element in buffer) for buffer in buffers]
            new_history = [*history, (reached_rounds, loads)]
            end_round = RemainingIndices(self.length, new_history).get_end_round(0, shard.even)
            if shard.even != "drop" or end_round is None or max(loads) <= end_round:
                break
            for buffer, load in zip(buffers, loads, strict=True):
                if load > end_round:
                    buffer.pop()  # Too few elements remain for the other ranks to match it.
        shard.write_progress(writer, self.prefix, new_history, 0)
        _import_consumers(consumers, buffers[shard.index], ranks, self.length or 0, writer)


@dataclasses.dataclass(frozen=True)
class _PartitionMover:
    """Computes this rank's state for the `parallel` or `distribute` at `prefix`."""

    prefix: str
    shard: PartitionTransfer

    def assign_passes(
        self, consumers: list[_Consumer], ranks: list[StateReader], writer: StateWriter
    ) -> None:
        """Assign the pass that all ranks are in."""
        for prefix, plan, repeat in consumers:
            if isinstance(repeat, PassTransfer):
                passes = [list(repeat.read_open_passes(rank, prefix)) for rank in ranks]
                if not passes[0] or passes.count(passes[0]) != len(ranks):
                    raise CheckpointError(
                        f"{_ERROR_PREFIX}: the ranks must be in one pass of {plan.get_label()} "
                        f"[{prefix}], got {passes!r:.100}; put repeat before parallel"
                    )
                repeat.write_passes(writer, prefix, passes[0][0], [])
        remaining_counts = self.shard.assign_partitions(writer, self.prefix, ranks)
        elements = _iter_buffered_elements(consumers, ranks)
        buffers = _balance_elements(elements, remaining_counts or [0] * self.shard.count)
        _import_consumers(consumers, buffers[self.shard.index], ranks, 0, writer)
        totals = [
            count + sum(element.weight for element in buffer)
            for count, buffer in zip(remaining_counts or (), buffers, strict=False)
        ]
        if len(set(totals)) > 1:  # Equal counts would lose or repeat elements.
            logging.getLogger("aiopipe").warning(
                "the ranks resume with unequal numbers of elements, %.200s, so a collective "
                "operation can hang at the end of this epoch; run the loop under "
                "torch.distributed.algorithms.Join, or put repeat() before parallel",
                totals,
            )


def _import_consumers(
    consumers: list[_Consumer],
    buffer: list[_BufferedElement],
    ranks: list[StateReader],
    length: int,
    writer: StateWriter,
) -> None:
    """Write this rank's buffered elements and counters to the stages after the shard."""
    for prefix, _, transfer in consumers:
        values = [element.value for element in buffer if element.prefix == prefix]
        transfer.import_buffer(writer, prefix, values)
        transfer.import_counters(writer, prefix, ranks, length)


def _iter_buffered_elements(
    consumers: list[_Consumer], ranks: list[StateReader]
) -> Iterator[_BufferedElement]:
    """Yield what the old ranks had read and not yielded, the oldest and so the heaviest first."""
    for inner_start, (prefix, _, transfer) in enumerate(consumers, 1):
        weight = math.prod(
            step.plan.get_properties().batch_size for step in consumers[inner_start:]
        )
        buffers = [
            [
                _BufferedElement(prefix, weight, value)
                for value in transfer.export_buffer(rank, prefix)
            ]
            for rank in ranks
        ]
        yield from filter(None, itertools.chain.from_iterable(itertools.zip_longest(*buffers)))


def _balance_elements(
    elements: Iterator[_BufferedElement], initial_loads: list[int]
) -> list[list[_BufferedElement]]:
    """Assign each element to the rank with the lowest total weight so far."""
    buffers: list[list[_BufferedElement]] = [[] for _ in initial_loads]
    loads = sorted((load, rank) for rank, load in enumerate(initial_loads))
    for element in elements:
        load, rank = loads[0]
        buffers[rank].append(element)
        heapq.heapreplace(loads, (load + element.weight, rank))
    return buffers
