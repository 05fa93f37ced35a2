"""The read position of an iterator, with everything that is needed to resume it."""

from collections import deque
from typing import Any

from aiopipe.core.introspection import accepts_arg_count
from aiopipe.elements.copying import snapshot
from aiopipe.errors import CheckpointError
from aiopipe.sources.position_counter import PositionCounter
from aiopipe.sources.replay_checksum import ReplayChecksum
from aiopipe.sources.stateful_source import EpochManager, StateOwnership


def has_state(source: Any) -> bool:
    """Return whether `source` has a usable `state_dict` and `load_state_dict`."""
    if not (hasattr(source, "state_dict") and hasattr(source, "load_state_dict")):
        return False
    # The `state_dict` of a StreamingDataset requires the number of elements read as an argument.
    return accepts_arg_count(source.state_dict, 0)


class IteratorCursor(PositionCounter):
    """How far an iterator has been read. All stages that read a one-shot iterator share one."""

    def __init__(self, resume: str | None, verify: bool, stateful_source: Any = None) -> None:
        super().__init__()
        self.resume = resume
        self.checksum = ReplayChecksum() if resume == "replay" and verify else None
        self.elements: deque[Any] = deque()
        """The elements that have been read ahead."""
        self.is_exhausted = False
        self.has_failed = False
        self.replay_position = 0
        """The position up to which elements are skipped after a restore."""
        self.stateful_source = stateful_source
        """The object that has `state_dict`, if there is one."""
        self.state: list[Any] = []
        """Empty, or the latest result of `state_dict`."""
        self.state_limitation: str | None = None
        """The reason why the source's state cannot resume this iterator."""
        self._needs_state_load = False
        self._ownership: StateOwnership | None = None

    def is_source_current(self) -> bool:
        """Return whether the stateful source has reached this cursor's position."""
        return self._ownership.is_started if self._ownership else not self._needs_state_load

    def capture_state(self) -> None:
        """Copy the source's `state_dict` into `state`, if it describes this position."""
        if self.stateful_source is None or not self.is_source_current():
            return
        if self._ownership and self.resume != "live":
            self.state_limitation = self._ownership.get_limitation()
        if self.state_limitation:
            self.stateful_source = None
            self.state = []
        else:
            self.state = [snapshot(self.stateful_source.state_dict())]

    def load_state(self, source: Any) -> None:
        """Track the state of `source`, if it has one, and load a restored state into it."""
        if has_state(source) and (self.state or not self.replay_position):
            self.stateful_source = source
            if self._needs_state_load:
                source.load_state_dict(snapshot(self.state[0]))
                self._needs_state_load = False

    def begin_epoch(self, source: Any, epoch_manager: EpochManager) -> Any:
        """Return an iterator over a re-iterable stateful `source`."""
        self._ownership = StateOwnership(source)
        if self.state or not self.replay_position:
            self.stateful_source = source
        return epoch_manager.begin(self.state, self._ownership)

    def export_state(self) -> tuple[int, list[Any], list[Any], list[Any]]:
        """Return the position, the elements to save, the source's state and the checksum."""
        is_replayed = self.resume == "replay" and not self.state
        return (
            max(self.position, self.replay_position),
            [] if is_replayed else list(self.elements),
            self.state,
            self.checksum.export_state() if self.checksum else [],
        )

    def restore(
        self, label: str, position: int, elements: Any, state: Any, checksum: list[Any]
    ) -> None:
        """Restore the values of `export_state`. `label` names the source in errors."""
        if state or self.resume != "replay":
            if self.checksum:
                self.checksum.continue_from(checksum)
            self.end_position += position - self.position
            self.state = state
            self._needs_state_load = bool(state)
            self.is_exhausted = False
            self.elements.clear()
            self.elements.extend(elements)
        elif self.position > position:
            raise CheckpointError(
                f"cannot replay {label} to element {position}: its iterator has already "
                f"given {self.position}; pass a new iterator, or a function that makes one"
            )
        else:
            self.replay_position = position
            self.stateful_source = None
            if self.checksum:
                self.checksum.start_replay(checksum)
                if self.position == position:  # There is nothing to skip.
                    self.checksum.finish_replay(label, position)
