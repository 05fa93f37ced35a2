"""The inner stream that the function of `flat_map` or `interleave` returns for one element.

A returned list is saved as its remaining items. For any other stream, the checkpoint holds the
input element and the stream's position, and a restore calls the function again.
"""

import itertools
from collections import deque
from collections.abc import Collection, Generator, Iterable, Iterator, Sequence
from types import AsyncGeneratorType, GeneratorType
from typing import Any

import numpy as np

from aiopipe.checkpoint.blob import PipelineDescription, check_pipelines_match, is_description
from aiopipe.checkpoint.state import StateReader, StateWriter
from aiopipe.core.call import Call
from aiopipe.core.driver import FatalStreamError
from aiopipe.core.plan import Plan, check_external_state, describe_plan
from aiopipe.core.stage import Stage, saved
from aiopipe.elements.copying import snapshot
from aiopipe.elements.nested import DatasetBase, WindowItems
from aiopipe.elements.structure import SCALAR_TYPES
from aiopipe.errors import CheckpointError
from aiopipe.indexing.table import is_numeric_array
from aiopipe.integrations.source_adapters import DoubleShardingError
from aiopipe.planning.changes import adapt_inner_state
from aiopipe.planning.one_shot import require_independent_stream
from aiopipe.sources.data_checksum import DataChecksums
from aiopipe.sources.dispatch import check_ordered_iterable, make_source_plan
from aiopipe.sources.iterable import FromIterable, has_finished_replay, is_unverified_generator
from aiopipe.sources.protocols import Inlinable
from aiopipe.sources.replay_checksum import ReplayChecksum

_LIST_TYPES = (list, tuple, str, bytes, WindowItems)
_MAX_INLINE_LENGTH = 1024


class InnerStreamStage(Stage):
    """A substage that runs the stream of one input element after another. It calls `plan.fn`.

    The stream consists of `elements`, followed by what `poll` yields or appends to `elements`.
    """

    elements: deque[Any] = saved(deque(), key="rest")
    saved_input: list[Any] = saved([], key="element")
    """A copy of the input element, while a restore would have to call the function again."""
    input_index: int = saved(0, key="number")
    """Gives each inner dataset its own unseeded random streams."""
    generated_count: int = saved(0, key="generated")
    """The number of items that a returned generator has yielded."""
    siblings: Sequence[InnerStreamStage] = ()
    """The inner streams that may be open at the same time."""
    array: Any = None
    """The remaining rows of an array that is read as blocks. They are saved as `elements`."""

    def open_inputs(self) -> None:
        """The inner stage is opened once the function has been called."""

    def start(self) -> None:
        self.call = Call(self, self.plan.fn, None)
        self.origin: Stage = self
        """The stage that can describe the position of the input element."""
        self._generator: Generator[Any, Any, Any] | None = None
        self._replay_count = 0
        self._checksum = ReplayChecksum()
        self._data_checksums: DataChecksums | None = None
        if self.generated_count:
            self._checksum.start_replay(self.read_saved_field("checksum", []))
        self._is_dataset = False
        self._pending_restore: tuple[PipelineDescription, StateReader] | None = None
        description = self.read_saved_field("inner", []) if self.restoring else []
        if self.restoring and (description or self.generated_count):
            is_valid = not description or is_description(description)
            self.check_restored_state(is_valid, "inner", "a pipeline description", description)
            self.check_restored_state(
                self.saved_input, "element", "the stream's input", self.saved_input
            )
            self._pending_restore = (description, self.restoring.select_upstream(self.prefix))

    def call_function(self, element: Any, for_blocks: bool = False) -> Iterator[Any] | None:
        """Call the function on `element`.

        With `for_blocks`, the poll yields only `PENDING`, and a numeric array is put in `array`.

        Returns:
            A poll of the stream, which the caller must start before any other wait, or `None` if
            the whole stream is in `elements`.
        """
        call = self.call
        input_copy = element if type(element) in SCALAR_TYPES else snapshot(element)
        try:
            result = call.start(element)
        except Exception as error:
            self.saved_input = [input_copy]
            self._handle_call_error(error)
            return None
        result_type = type(result)
        if result_type is call.plain and not self.saved_input:
            if result_type is list or result_type is tuple:
                self.elements.extend(result)
                return None
            if for_blocks and is_numeric_array(result) and result.ndim:
                self.array = result.copy()
                return None
        self.saved_input = [input_copy]
        return self._open_result(result, element, for_blocks)

    def poll(self) -> Iterator[Any]:
        """Continue the inner stream, after calling the function if that is still to be done."""
        if self.inputs or self._generator:
            yield from self._read_stream()
        elif self.saved_input:
            self.raise_if_failed()
            yield from self.call_function(self.saved_input[0]) or ()

    def report_call_error(self, error: Exception) -> None:
        """Report the error of a failed call as the error of its input element."""
        self.saved_input = []
        raise error

    def _blame_element(self, error: Any) -> Exception:
        return self.blame(error, element=self.saved_input[0])

    def _handle_call_error(self, error: Exception) -> None:
        self.call.pending_args.clear()
        error = self._blame_element(error)
        if self._pending_restore:  # The rest of the restored stream would be lost.
            raise self.set_fatal_error(error)
        self.report_call_error(error)

    def _open_result(self, result: Any, element: Any, for_blocks: bool) -> Iterator[Any]:
        try:
            if type(result) is not self.call.plain:
                result = yield from self.call.settle(result, element)
            stream = self._convert_result(result)
        except Exception as error:
            self._handle_call_error(error)
            return
        if self.siblings and self._is_dataset and isinstance(stream, Plan):
            self._require_independent(stream)
        try:
            if self._pending_restore:
                self._restore_stream(stream, *self._pending_restore)
            if isinstance(stream, Plan):
                self._open_inner(stream)
        except CheckpointError as error:
            raise self._fail_restore(error)
        self.restoring = None
        self._pending_restore = None
        if type(stream) is GeneratorType:
            self._generator = stream
            self._replay_count = self.generated_count
            if not self.generated_count:
                self._checksum = ReplayChecksum()
        elif not isinstance(stream, Plan):
            if for_blocks and is_numeric_array(stream):
                self.array = stream
            else:
                self.elements.extend(stream)
            self.saved_input = []
            return
        if not for_blocks:
            yield from self._read_stream()

    def _open_inner(self, plan: Plan) -> None:
        config = self.config
        try:
            for validate in config.inner_validators:
                validate(plan, config.epoch)
        except ValueError as error:
            # As an element's error, `ignore_errors` would drop every inner dataset.
            raise self.set_fatal_error(error)
        # The function can return a dataset over the same data for a later element.
        is_repeated = config.is_repeated or self._is_dataset
        self.open(plan, base_seed=(*config.base_seed, self.input_index), is_repeated=is_repeated)

    def _require_independent(self, stream: Plan) -> None:
        open_streams = (stage.plan for sibling in self.siblings for stage in sibling.inputs)
        try:
            require_independent_stream(self.plan, stream, open_streams)
        except ValueError as error:
            raise self.set_fatal_error(error)  # An element's error could be ignored.

    def _convert_result(self, result: Any) -> Plan | Iterable[Any]:
        """Convert the function's result to a plan, a generator, or items for `elements`."""
        result_type = type(result)
        self._is_dataset = isinstance(result, DatasetBase)
        if result_type is GeneratorType or isinstance(result, _LIST_TYPES):
            return result  # type: ignore[no-any-return]
        if result_type is range and not result[_MAX_INLINE_LENGTH:]:
            return result  # type: ignore[no-any-return]
        if result_type is np.ndarray and result.ndim:
            return result.copy()  # type: ignore[no-any-return]
        if self._is_dataset and self.generated_count and is_unverified_generator(result._plan):
            # The checkpoint predates the `verify=False` that a replay error recommends.
            self._checksum.start_replay([])
            return result._plan.items  # type: ignore[no-any-return]
        if self._is_dataset:
            return result._plan if self._pending_restore else _inline_short_source(result._plan)
        if result_type is not AsyncGeneratorType:
            check_ordered_iterable("the result of the function", result)
            plan = make_source_plan(result)
            if plan.get_access_level():
                return plan
        return FromIterable(lambda: result, "replay", read_ahead=0)

    def _restore_stream(
        self, stream: Plan | Iterable[Any], expected: PipelineDescription, state: StateReader
    ) -> None:
        """Check that the recreated `stream` matches the checkpoint, and restore from `state`."""
        if self.generated_count and type(stream) is not GeneratorType:
            raise CheckpointError(
                f"the checkpoint does not match {self.prefix}: the function must return a "
                f"generator, got {type(stream).__name__}"
            )
        if isinstance(stream, Plan) and expected:
            runtime = self.context.runtime
            state = adapt_inner_state(expected, state, stream, self.prefix, runtime)
        else:
            description = describe_plan(stream, self.prefix) if isinstance(stream, Plan) else []
            check_pipelines_match(expected, description)
        if isinstance(stream, Plan):
            self._get_data_checksums(stream).verify(state)
        self.restoring = state

    def _get_data_checksums(self, plan: Plan) -> DataChecksums:
        if self._data_checksums is None or self._data_checksums.plan is not plan:
            self._data_checksums = DataChecksums(plan, self.prefix)
        return self._data_checksums

    def _fail_restore(self, error: CheckpointError) -> FatalStreamError:
        error.add_note(f"the function of {self.plan.get_label()} must give the same elements again")
        return self.set_fatal_error(error)

    def _read_stream(self) -> Iterator[Any]:
        return self._read_generator(self._generator) if self._generator else self._read_stage()

    def _read_generator(self, generator: Iterator[Any]) -> Iterator[Any]:
        self.raise_if_failed()
        if self.context.runtime.is_saveable:
            generator = map(self._checksum.add, generator)
        slice_size = 4  # Most generators are short, and end before the clock is read.
        try:
            while True:
                for item in itertools.islice(generator, slice_size):
                    slice_size -= 1
                    if self._replay_count:
                        self._skip_item()
                    else:
                        self.generated_count += 1
                        yield item
                if slice_size:
                    break
                slice_size = yield from self.next_slice()
        except Exception as error:
            if self._replay_count:
                raise self.set_fatal_error(self.blame(error))
            error = self._blame_element(error)
            self._reset_generator()
            raise error
        if self._replay_count:
            raise self._fail_restore(
                CheckpointError(
                    f"cannot replay {self.prefix} to element {self.generated_count}: "
                    f"the generator now ends after {self.generated_count - self._replay_count}"
                )
            )
        self._reset_generator()

    def _reset_generator(self) -> None:
        self._generator = None
        self.saved_input = []
        self.generated_count = 0

    def _skip_item(self) -> None:
        self._replay_count -= 1
        if not self._replay_count:
            try:
                self._checksum.finish_replay(self.prefix, self.generated_count)
            except CheckpointError as error:
                raise self._fail_restore(error)

    def _read_stage(self) -> Iterator[Any]:
        error: Any = None
        try:
            yield from self.input.poll()
        except FatalStreamError as fatal:
            is_fatal = isinstance(fatal.failure.error, CheckpointError | DoubleShardingError)
            # Dropping a stream during its replay would lose elements.
            if self._is_dataset or is_fatal or not has_finished_replay(self.input):
                raise
            error = self._blame_element(fatal.failure.error)  # As with a generator.
        self.inputs.remove(self.input)  # `close_input` would record its sources, for no reader.
        self.input.close()
        self._data_checksums = None
        self.saved_input = []
        if error:
            raise error

    def describe_position(self) -> str | None:
        if self.inputs and self._is_dataset:
            return self.input.describe_position()
        if self.origin is self:
            return f"element {self.input_index} of the input of {self.plan.get_label()}"
        return self.origin.describe_position()

    def get_buffered_elements(self) -> Collection[Any]:
        return self.elements if self.array is None else deque(self.array)

    def get_state(self) -> dict[str, Any]:
        return {**super().get_state(), "rest": self.get_buffered_elements()}

    def propagate_demand(self, min_count: float, max_count: float) -> None:
        if self.inputs:
            self.input.propagate_demand(min_count, max_count)

    def save(self, writer: StateWriter) -> None:
        description: PipelineDescription = []
        if self._pending_restore:
            description = self._pending_restore[0]
            writer.state.update(self._pending_restore[1].state)
        elif self.inputs:
            check_external_state(self.input.plan, running=True)
            description = describe_plan(self.input.plan, self.prefix)
            self._get_data_checksums(self.input.plan).save(writer, self.context.runtime)
        writer.write(self.prefix, "inner", description)
        writer.write(
            self.prefix, "checksum", self._checksum.export_state() if self.generated_count else []
        )
        super().save(writer)

    def release(self) -> None:
        if self._generator:
            self._generator.close()


def _inline_short_source(plan: Plan) -> Plan | Iterable[Any]:
    """Return the items of a short source of scalars: saving them costs less than a stage."""
    items = plan.get_scalar_items(_MAX_INLINE_LENGTH) if isinstance(plan, Inlinable) else None
    return plan if items is None else items
