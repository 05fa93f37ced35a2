"""The base of stages that read sorted inputs, with one element of lookahead for each."""

from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any

from aiopipe.core.call import Call
from aiopipe.core.driver import PENDING
from aiopipe.core.stage import saved
from aiopipe.operators.batch.event_time import NUMBER, to_time_point
from aiopipe.operators.combine.branching_stage import BranchingStage


class SortedInputsStage(BranchingStage):
    """Verifies that each input is sorted, and that all times are of one kind."""

    kind: str = saved("", key="kind")
    """The kind of the first valid time, or an empty string before it."""

    def start_inputs(self, fn: Callable[[Any], Any], parameter: str, names: Iterable[str]) -> None:
        """Create `sorted_inputs`. Errors use the `parameter` name of `fn` and the input `names`."""
        self.parameter = parameter
        self.sorted_inputs = [
            SortedInput(self, index, name, fn) for index, name in enumerate(names)
        ]
        self.current_index = 0
        """The input of the latest element."""

    def to_point(self, time: Any) -> tuple[str, Any]:
        """Return the kind of `time`, and a value that compares as it does in absolute time."""
        return to_time_point(time)

    def describe_position(self) -> str | None:
        return self.inputs[self.current_index].describe_position() if self.inputs else None

    def get_state(self) -> dict[str, Any]:
        state = super().get_state()
        for sorted_input in self.sorted_inputs:
            state |= sorted_input.get_state()
        return state

    def get_buffered_elements(self) -> list[Any]:
        return [element for sorted_input in self.sorted_inputs for element in sorted_input.head]


class SortedInput:
    """The next element of one input, and its time."""

    def __init__(
        self, stage: SortedInputsStage, index: int, name: str, fn: Callable[[Any], Any]
    ) -> None:
        self.index = index
        self.call = Call(stage, fn, f"call{index}")
        self.head: list[Any] = stage.read_saved_field(f"head{index}", [])
        """The next element, or nothing if it has not been read."""
        self.point: Any = stage.read_saved_field(f"point{index}", None)
        """The point of the latest valid element, or `None` before the first."""
        self.has_ended = False
        """It is not saved, since a live source may have more elements in a later run."""
        self._time: Any = stage.read_saved_field(f"time{index}", "")
        self._stage = stage
        self._name = name
        is_valid = len(self.head) <= (self.point is not None)
        stage.check_restored_state(is_valid, f"head{index}", "at most one element", self.head)

    def get_state(self) -> dict[str, Any]:
        return {
            f"head{self.index}": self.head,
            f"point{self.index}": self.point,
            f"time{self.index}": str(self._time),
        }

    def read_head(self, pairs: Iterator[Any]) -> Generator[Any]:
        """Set `head` or `has_ended` from `pairs`, a result of `call.pairs`. Use `yield from`.

        Raises:
            Exception: The error of the next element, which is then consumed.
        """
        stage = self._stage
        stage.current_index = self.index
        for pair in pairs:
            if pair is PENDING:
                yield PENDING
                continue
            element, time = pair
            try:
                self.point = self._check_time(time)
            except (TypeError, ValueError) as error:
                raise stage.blame(error, element=element)
            self._time = time
            self.head.append(element)
            return
        self.has_ended = True

    def _check_time(self, time: Any) -> Any:
        stage = self._stage
        if type(time) is int:
            kind = NUMBER
            point = time
        else:
            try:
                kind, point = stage.to_point(time)
            except (TypeError, ValueError) as error:
                raise type(error)(f"{self._describe_time(time)}: {error}") from None
        if kind != stage.kind:
            if stage.kind:
                raise TypeError(
                    f"{self._describe_time(time)}: expected a {stage.kind} like the earlier "
                    f"values, got a {kind}"
                )
            stage.kind = kind
        if self.point is not None and point < self.point:
            raise ValueError(
                f"{self._describe_time(time)}: each input must be sorted in ascending order"
            )
        return point

    def _describe_time(self, time: Any) -> str:
        stage = self._stage
        position = "at the start" if self.point is None else f"after {self._time!s:.100}"
        return (
            f"{stage.plan.method}: {stage.parameter} returned {time!s:.100} {position} "
            f"in {self._name}"
        )
