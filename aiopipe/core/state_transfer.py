"""Strategies that move a stage's saved state from the old ranks to a new one when resharding.

An operator declares one as `Properties.state_transfer`, with the keys of its own saved fields.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

from aiopipe.checkpoint.state import StateReader, StateWriter
from aiopipe.indexing.reshard_index import Resharding


class StateTransfer:
    """The transfer of a stage that follows `shard`. By default there is nothing to transfer."""

    def export_buffer(self, rank: StateReader, prefix: str) -> list[Any]:
        """Return the input elements that an old rank had read and not yielded, oldest first."""
        return []

    def import_buffer(self, writer: StateWriter, prefix: str, elements: list[Any]) -> None:
        """Add this rank's part of the exported elements to the initial state in `writer`."""

    def import_counters(
        self, writer: StateWriter, prefix: str, ranks: Sequence[StateReader], length: int
    ) -> None:
        """Write the state that depends on all old `ranks`, whose shards split `length` elements."""


@dataclasses.dataclass(frozen=True)
class BufferTransfer(StateTransfer):
    """The transfer of a stage that saves its elements in the list or deque `buffer_key`.

    Attributes:
        buffer_key: The stored key of the buffer.
        call_key: The stored key of the arguments of an unfinished `Call`, if there is one.
        is_call_batched: Whether each of those arguments is a list of elements.
    """

    buffer_key: str
    call_key: str | None = None
    is_call_batched: bool = False

    def export_buffer(self, rank: StateReader, prefix: str) -> list[Any]:
        arguments = rank.read(prefix, self.call_key, []) if self.call_key else []
        if self.is_call_batched:
            arguments = itertools.chain.from_iterable(arguments)
        return [*arguments, *rank.read(prefix, self.buffer_key)]

    def import_buffer(self, writer: StateWriter, prefix: str, elements: list[Any]) -> None:
        buffer_type = type(StateReader(writer.state).read(prefix, self.buffer_key))
        writer.write(prefix, self.buffer_key, buffer_type(elements))


@dataclasses.dataclass(frozen=True)
class CounterTransfer(StateTransfer):
    """The transfer of a stage that saves a counter whose values must never be used twice."""

    counter_key: str

    def import_counters(
        self, writer: StateWriter, prefix: str, ranks: Sequence[StateReader], length: int
    ) -> None:
        # Adding `length` also skips the values of a rank that is in a later epoch.
        highest = max(rank.read(prefix, self.counter_key, 0) for rank in ranks)
        writer.write(prefix, self.counter_key, highest + length)


@dataclasses.dataclass(frozen=True)
class ShardTransfer(StateTransfer):
    """The saved state of shard `index` of `count`, which are also keys of its fingerprint."""

    count: int
    index: int
    even: str | None

    def read_position(self, rank: StateReader, prefix: str) -> int:
        """Return the number of elements that `rank` has read since the latest resharding."""
        raise NotImplementedError

    def read_history(self, rank: StateReader, prefix: str) -> list[Resharding]:
        """Return the earlier reshardings, oldest first."""
        raise NotImplementedError

    def write_progress(
        self, writer: StateWriter, prefix: str, history: list[Resharding], position: int | None
    ) -> None:
        """Write the values that `read_history` and `read_position` return."""
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class PartitionTransfer(StateTransfer):
    """The saved state of the whole partitions that rank `index` of `count` runs.

    `count` and `index` are also keys of the operator's fingerprint.
    """

    count: int
    index: int

    def assign_partitions(
        self, writer: StateWriter, prefix: str, ranks: Sequence[StateReader]
    ) -> list[int] | None:
        """Replace the initial state in `writer` with this rank's partitions of the old `ranks`.

        Returns:
            The number of elements that remain for each new rank, if it is known.
        """
        raise NotImplementedError


class PassTransfer(StateTransfer):
    """The saved state of a stage that reads its input in several passes."""

    def read_finished_count(self, rank: StateReader, prefix: str) -> int:
        """Return the number of passes that `rank` has finished."""
        raise NotImplementedError

    def read_open_passes(self, rank: StateReader, prefix: str) -> dict[int, dict[str, Any]]:
        """Return the input's state in each pass that `rank` has begun and not finished."""
        raise NotImplementedError

    def write_passes(
        self, writer: StateWriter, prefix: str, index: int, later_states: list[dict[str, Any]]
    ) -> None:
        """Resume in pass `index`, and start the passes that follow it in `later_states`."""
        raise NotImplementedError
