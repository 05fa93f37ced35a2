"""The `repeat` operator."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from aiopipe.checkpoint import blob
from aiopipe.checkpoint.state import StateReader, StateWriter
from aiopipe.core.block_stage import BlockResult, BlockStage, TableStage, supports_block_reads
from aiopipe.core.cardinality import INFINITE, UNKNOWN, Cardinality, map_finite_cardinality
from aiopipe.core.change_rules import ChangeRules, Effect, SavedOperator
from aiopipe.core.driver import END, PENDING
from aiopipe.core.fusion import flatten_chunks, iter_chunks
from aiopipe.core.plan import AccessLevel, Plan, StageFactory, has_live_source, if_selected
from aiopipe.core.properties import ElementErrors, Properties, Termination
from aiopipe.core.stage import Stage, saved
from aiopipe.core.stage_config import StageConfig
from aiopipe.core.state_transfer import PassTransfer
from aiopipe.core.validators import argument, dataset, integer, optional
from aiopipe.indexing.blocks import Block
from aiopipe.indexing.index_map import INDEX_CHUNK_SIZE, INT64_LIMIT, IndexMap, Indices
from aiopipe.indexing.table import JoinedTable, Table
from aiopipe.operators.select.index_selection import IndexSelection
from aiopipe.planning.partition import Partitionable, Partitioner
from aiopipe.planning.partition_stage import PartitionSpec

_CACHED_PASS_COUNT = 16
_MAX_RUN_LENGTH = 4 * INDEX_CHUNK_SIZE


class _RepeatRules(ChangeRules):
    def stores_prefixes(self, operator: SavedOperator) -> bool:
        return operator.has_field("begun") and bool(operator.read_field("begun"))

    def extend_input(self, operator: SavedOperator, index: int, effect: Effect) -> Effect:
        if operator.is_selected:
            return super().extend_input(operator, index, effect)
        if operator.plan.passes is not None and operator.require_field("finished", 0):
            raise operator.create_error("has finished a pass, so its input cannot change length")
        return Effect(shifts_indices=True, is_extended=True)


class Repeat(Plan, Partitionable):
    name = graph_name = "Repeat"
    change_rules = _RepeatRules()

    input: Plan = argument(dataset)
    n: int | None = argument(optional(integer))

    @property
    def passes(self) -> int | None:
        """The number of passes, or `None` for infinitely many, which tf.data writes as -1."""
        return None if self.n is None or self.n < 0 else self.n

    def validate_arguments(self) -> None:
        if self.passes not in (0, 1):  # Fail at construction, not after the first epoch.
            _validate_second_epoch(self.input)

    def cardinality(self) -> Cardinality:
        pass_length = self.input.cardinality()
        passes = self.passes
        if passes == 0 or pass_length == 0:
            return 0
        if passes is None:
            return UNKNOWN if pass_length is UNKNOWN else INFINITE
        return map_finite_cardinality(pass_length, lambda count: count * passes)

    def element_spec(self) -> Any:
        return self.input.element_spec()

    def get_access_level(self) -> AccessLevel:
        access = self.input.get_access_level()
        is_indexed = access >= AccessLevel.INDEXED and self.input.get_known_length() is not None
        return access if is_indexed else AccessLevel.NONE

    def create_table(self, config: StageConfig) -> Table:
        return RepeatTable(self, config)

    def get_properties(self) -> Properties:
        termination = {None: Termination.NEVER, 0: Termination.EARLY}
        return Properties(
            is_positional=True,
            repeats_input=self.passes not in (0, 1),
            termination=termination.get(self.passes, Termination.ALL_INPUTS),
            state_transfer=_STATE_TRANSFER,
            element_errors=ElementErrors.FORWARDED,
        )

    def partition(self, partitioner: Partitioner, spec: PartitionSpec) -> Plan | None:
        pass_length = self.input.get_known_length()
        if partitioner.is_exact and pass_length is None:
            return None
        pass_partitioner = dataclasses.replace(partitioner, is_repeated=True)
        partition_input = functools.partial(pass_partitioner.partition, self.input)
        return PartitionedRepeat(partition_input(spec), self.n, spec, pass_length, partition_input)

    def stage(self) -> StageFactory:
        selected = (
            TableStage if self.get_access_level() is AccessLevel.STORED else SelectedRepeatStage
        )
        return if_selected(selected, RepeatStage)


def _validate_second_epoch(plan: Plan) -> None:
    if isinstance(plan, IndexSelection):
        plan.validate_epoch(1)
    if plan.get_properties().forwards_epoch:
        for source in plan.get_inputs():
            _validate_second_epoch(source)


class RepeatTable(JoinedTable):
    def __init__(self, plan: Repeat, config: StageConfig) -> None:
        @functools.lru_cache(_CACHED_PASS_COUNT)
        def get_pass_table(index: int) -> Table:
            epoch = derive_pass_epoch(config.epoch, index)
            return plan.create_input_tables(config._replace(epoch=epoch))[0]

        self._get_pass_table = get_pass_table
        self._pass_length = plan.input.get_known_length() or 1
        self.is_stackable = self.is_numeric = get_pass_table(0).is_numeric

    def locate_indices(self, indices: Indices) -> tuple[Indices, Indices]:
        if self._pass_length >= INT64_LIMIT:
            indices = indices.astype(object)
        pass_indices = indices // self._pass_length
        return pass_indices, indices - pass_indices * self._pass_length

    def get_part(self, index: int) -> Table:
        return self._get_pass_table(index)


class RepeatStage(BlockStage):
    plan: Repeat
    pass_index: int = saved(0, key="finished")
    has_yielded: bool = saved(False, key="produced")
    """Whether this pass has had an element. An empty pass ends an infinite repeat."""
    ended: bool = saved(False, key="ended")
    later_states: list[bytes] = saved([], key="begun")
    """The initial states of the next passes, which ranks had begun before a resharding."""

    def open_inputs(self) -> None:
        self.reads_blocks = False  # The input of each pass is tested separately.
        if self.plan.passes is not None and self.pass_index >= self.plan.passes:
            self.ended = True
        if not self.ended:
            self.open(self.plan.input, epoch=derive_pass_epoch(self.config.epoch, self.pass_index))

    def poll(self) -> Iterator[Any]:
        if not self.ended and self.input.yields_chunks:
            return flatten_chunks(self._read_passes(iter_chunks))
        return self._read_passes(iter)

    def _read_passes(self, iter_items: Callable[[Any], Iterator[Any]]) -> Iterator[Any]:
        while not self.ended:
            elements = iter_items(self.input.poll())
            if not self.has_yielded:
                yield from self._yield_first_element(elements)
            yield from elements
            self._end_pass()
            yield from self.next_slice()

    def get_state(self) -> dict[str, Any]:
        return {**super().get_state(), "ended": self.ended and not self.inputs}

    def _end_pass(self) -> None:
        passes = self.plan.passes
        is_last_pass = not self.has_yielded if passes is None else self.pass_index + 1 >= passes
        if is_last_pass and has_live_source(self.plan):
            self.ended = True  # The input stays in checkpoints, so a later run reads it again.
            return
        self.close_input(self.input)
        self.ended = self.plan.passes is None and not self.has_yielded
        self.pass_index += 1
        self.has_yielded = bool(self.later_states)  # The remainder of a pass can be empty.
        if self.later_states:
            self.restoring = StateReader(blob.unpack(self.later_states.pop(0)).state)
        self.open_inputs()
        self.restoring = None

    def read_block(self, max_count: int) -> BlockResult:
        while not self.ended:
            self.reads_blocks = self.reads_blocks or supports_block_reads(self.input)
            block = self.input.read_block(max_count) if self.reads_blocks else None
            if block is not END:
                self.has_yielded = self.has_yielded or isinstance(block, Block)
                return block
            if not self.has_yielded:
                return None  # There may be many empty passes, and a poll lets the loop run.
            self._end_pass()
        return END  # type: ignore[no-any-return]

    def _yield_first_element(self, elements: Iterator[Any]) -> Iterator[Any]:
        try:
            for element in elements:
                self.has_yielded = element is not PENDING
                yield element
                if self.has_yielded:
                    return
        except Exception:
            self.has_yielded = True
            raise

    def propagate_demand(self, min_count: float, max_count: float) -> None:
        for stage in self.inputs:
            stage.propagate_demand(min_count, max_count)


class _RepeatTransfer(PassTransfer):
    """The saved fields of `RepeatStage`."""

    def read_finished_count(self, rank: StateReader, prefix: str) -> int:
        count: int = rank.read(prefix, "finished", 0)
        return count

    def read_open_passes(self, rank: StateReader, prefix: str) -> dict[int, dict[str, Any]]:
        if rank.read(prefix, "ended", False):
            return {}
        later_states = (blob.unpack(packed).state for packed in rank.read(prefix, "begun", []))
        states = [rank.select_upstream(prefix).state, *later_states]
        return dict(enumerate(states, self.read_finished_count(rank, prefix)))

    def write_passes(
        self, writer: StateWriter, prefix: str, index: int, later_states: list[dict[str, Any]]
    ) -> None:
        packed_states = [blob.pack(blob.CheckpointContents([], state)) for state in later_states]
        writer.write(prefix, "finished", index)
        writer.write(prefix, "produced", True)
        writer.write(prefix, "begun", packed_states)


_STATE_TRANSFER = _RepeatTransfer()


class SelectedRepeatStage(BlockStage):
    """Opens its input for each run of pushed-down indices that lie within one pass."""

    plan: Repeat
    run_start: int = saved(0, key="turn")
    """The offset of the current run in the index map."""
    ended: bool = saved(False, key="ended")

    def open_inputs(self) -> None:
        index_map = self.config.index_map
        if self.restoring is None:
            next_offsets, _ = index_map.read_indices(self.run_start, 1)
            self.ended = not next_offsets
            if next_offsets:
                self.run_start = next_offsets[0] - 1
        if self.ended:
            return
        pass_length = self.plan.input.get_known_length() or 1
        pass_index = index_map.get_indices(self.run_start, 1).item() // pass_length
        pass_start = pass_index * pass_length
        run = self._find_run(pass_start, pass_start + pass_length)
        self.run_stop = self.run_start + len(run)
        indices = run[run >= 0] - pass_start  # A negative index belongs to another input.
        epoch = derive_pass_epoch(self.config.epoch, pass_index)
        self.open(
            self.plan.input, epoch=epoch, index_map=IndexMap(len(indices), indices.__getitem__)
        )

    def _find_run(self, start: int, stop: int) -> Indices:
        """Return the indices from `run_start` on, up to the first outside `range(start, stop)`."""
        chunks = []
        offset = self.run_start
        while offset < self.run_start + _MAX_RUN_LENGTH:
            chunk_size = INDEX_CHUNK_SIZE - offset % INDEX_CHUNK_SIZE
            chunk = self.config.index_map.get_indices(offset, chunk_size)
            outside = np.flatnonzero((chunk >= stop) | (chunk >= 0) & (chunk < start))
            chunks.append(chunk[: outside[0]] if len(outside) else chunk)
            if len(outside) or not len(chunk):
                break
            offset += len(chunk)
        return np.concatenate(chunks)

    def poll(self) -> Iterator[Any]:
        while not self.ended:
            yield from self.input.poll()
            self._end_run()
            yield from self.next_slice()

    def _end_run(self) -> None:
        self.close_input(self.input)
        self.run_start = self.run_stop
        self.open_inputs()

    def read_block(self, max_count: int) -> BlockResult:
        while not self.ended:
            block = self.input.read_block(max_count) if supports_block_reads(self.input) else None
            if block is not END:
                return block
            self._end_run()
        return END  # type: ignore[no-any-return]

    def propagate_demand(self, min_count: float, max_count: float) -> None:
        for stage in self.inputs:
            stage.propagate_demand(min_count, max_count)


class PartitionedRepeat(Repeat):
    """`repeat` of a partition that rotates between passes. `input` is that of the first pass.

    With a fixed partition, an infinite stream would overweight the elements of the smaller ones.
    """

    name = graph_name = "RepeatShare"
    method = "repeat"

    spec: PartitionSpec = argument(key="share")
    pass_length: int | None = argument(key="each")
    """The length of one pass over all partitions, if it is known."""
    partition_input: Callable[[PartitionSpec], Plan] = argument(key="split")

    def create_pass_input(self, index: int) -> Plan:
        if index == 0:
            return self.input
        pass_length = self.spec.block if self.pass_length is None else self.pass_length
        return self.partition_input(self.spec.skip_elements(index * pass_length))

    def cardinality(self) -> Cardinality:
        if self.pass_length is None:
            return UNKNOWN
        if self.passes is None:
            return INFINITE if self.pass_length else 0
        return self.spec.count_elements(self.pass_length * self.passes)

    def get_label(self) -> str:
        return f"repeat({self.n!r})"

    def __repr__(self) -> str:
        return f"{self.input!r}.{self.get_label()}"

    def stage(self) -> type[Stage]:
        return PartitionedRepeatStage


class PartitionedRepeatStage(RepeatStage):
    plan: PartitionedRepeat
    empty_pass_count: int = saved(0, key="empty")
    """The number of consecutive empty passes. A full rotation of them ends the stream."""

    def open_inputs(self) -> None:
        if self.pass_index and self.restoring is None:
            self.empty_pass_count = self.empty_pass_count + 1 if self.ended else 0
            self.ended = self.empty_pass_count >= self.plan.spec.parts * self.plan.spec.block
        super().open_inputs()

    def open(self, plan: Plan, under: str = "", **changes: Any) -> Stage:
        return super().open(self.plan.create_pass_input(self.pass_index), under, **changes)


def derive_pass_epoch(outer_epoch: int, index: int) -> int:
    """Return the epoch of pass `index`: `index` within epoch 0, and otherwise a hash of both."""
    if outer_epoch == 0:
        return index
    digest = hashlib.blake2b(f"{outer_epoch},{index}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "big") >> 1
