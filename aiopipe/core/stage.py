"""The base class of stages. A stage is the running instance of one operator in one iterator.

All state is stored on the stage and is consistent before each `yield`. A stage can therefore be
saved at any wait, and its generator can be discarded and recreated at any time. A generator must
not release resources: `Stage.release` does that.
"""

import asyncio
import functools
import inspect
import math
import time
from collections import deque
from collections.abc import Awaitable, Callable, Collection, Coroutine, Generator, Iterator
from typing import Any, ClassVar, Self

from aiopipe.checkpoint.state import StateReader, StateWriter
from aiopipe.core.change_rules import CARRYOVER_FIELD, NEW_INPUT_FIELD
from aiopipe.core.driver import (
    LOOP_YIELD_INTERVAL_SECONDS,
    PENDING,
    YIELD_TO_LOOP,
    FatalStreamError,
    PollDriver,
)
from aiopipe.core.metrics import StageMetrics
from aiopipe.core.notifier import Notifier
from aiopipe.core.plan import Plan, make_input_prefix
from aiopipe.core.restore_context import decoding_for
from aiopipe.core.saved_field import SavedField, get_copy_function, saved
from aiopipe.core.source_state import SourceState
from aiopipe.core.stage_config import StageConfig
from aiopipe.core.worker_group import WorkerGroup
from aiopipe.elements.failure import Failure, set_failed_input
from aiopipe.errors import CheckpointError, EndOfStream

__all__ = ["END_OF_STREAM_ERRORS", "MeteredStage", "Stage", "create_stage", "saved"]

END_OF_STREAM_ERRORS = (StopIteration, StopAsyncIteration, EndOfStream)
"""The errors of a function that `Stage.blame` replaces, since they would end the stream."""

_MAX_SLICE_SIZE = 128  # Bounds the event loop's stall when elements suddenly become expensive.
_MAX_FAST_SLICE_SECONDS = LOOP_YIELD_INTERVAL_SECONDS / 4
_FAST_SLICE_GROWTH = 16  # Applies if a slice this many times larger would still be fast.
_BLOCKING_SLICE_SIZE = 1024
_MAX_IGNORED_PENDING = 1000


def format_relative_position(position: str | None, distance: int) -> str | None:
    """Describe the position of the element that is `distance` before the one at `position`."""
    return f"offset -{distance} from {position}" if position and distance else position


class Stage:
    """The base class of all stages. A subclass declares `saved` fields and defines `poll`.

    A stage that waits yields `mark_blocked()`, and defines `wake` and `ready`. Alternatively it
    overrides `wait_for_data` and sets `waits_on_loop`.
    """

    plan: Any
    input: Stage
    """The most recently opened input: for most stages, the only one."""
    uses_demand = False
    """Whether `propagate_demand` must reach this stage before each wait."""
    is_passive = False
    """Whether `poll` starts no call, so that `merge` may poll it from the consumer's task."""
    yields_chunks: ClassVar[bool] = False
    """Whether `poll` flattens nonempty chunks that run no user code, so that a consumer may
    forward them whole."""
    waits_on_loop: ClassVar[bool] = False
    """Whether a wait must await `wait_for_data`, because there is no `wake` and `ready`."""
    verify: Callable[[], None] | None = None
    """An optional method that checks restored state against external data. It may block."""
    metered_mixin: ClassVar[type[Stage]]
    """The mixin that measures this class when the iterator collects statistics."""

    # Defaults for attributes that few instances set. CPython stores about 30 attributes inline.
    metrics: StageMetrics | None = None
    """The counters of this stage, if the iterator collects statistics."""
    is_substage = False
    """Whether this is a helper of another stage: it shares that stage's plan, and is an input."""
    _label = ""
    _ignored_pending_count = 0
    _lock: asyncio.Lock | None = None
    _driver: _StageDriver | None = None
    _worker_group: WorkerGroup | None = None
    _unstarted_stages: list[Stage] | None = None
    _saved_fields: ClassVar[dict[str, SavedField]] = {}

    def __init_subclass__(cls) -> None:
        fields = {name: value for name, value in vars(cls).items() if type(value) is SavedField}
        reserved_names = vars(Stage).keys() - {"_poll"}
        private_names = {name for name in vars(cls) if name[0] == "_" and name[:2] != "__"}
        if conflicts := sorted(reserved_names & (private_names | fields.keys())):
            raise TypeError(
                f"{cls.__name__} must not define {conflicts}: the engine uses these names"
            )
        if inspect.isasyncgenfunction(cls.poll) or inspect.iscoroutinefunction(cls.poll):
            raise TypeError(f"{cls.__name__}.poll must not be async: it yields PENDING to wait")
        if "wait_for_data" in vars(cls) and not cls.waits_on_loop:
            raise TypeError(f"{cls.__name__} overrides wait_for_data, so it must set waits_on_loop")
        for name, field in fields.items():
            delattr(cls, name)
            own_field = {field.key or name: field._replace(attribute=name)}
            cls._saved_fields = cls._saved_fields | own_field

    def __init__(
        self,
        plan: Plan,
        config: StageConfig,
        restoring: StateReader | None = None,
        prefix: str = "",
        unstarted_stages: list[Stage] | None = None,
    ) -> None:
        self.plan = plan
        self.config = config
        self.context = config.context
        self.prefix = prefix or f"{config.prefix}::{plan.name}"
        self.inputs: list[Stage] = []
        self.notifier = Notifier()
        self.closed = False
        self.fatal_error: Failure | None = None
        self.worker_loop: asyncio.AbstractEventLoop | None = None
        """The event loop of the workers, once one has been spawned."""
        self.extra_state: dict[str, Any] = {}
        """Additional saved fields by key: mutable objects that a helper keeps current."""
        self.restoring = restoring
        """The checkpoint, while `open_inputs` and `start` run."""
        self._slice_size = 1
        self._slice_start_time = -math.inf
        if prefix:
            self.is_substage = True
        for key, (initial, _, copy_initial, attribute) in self._saved_fields.items():
            if restoring is not None:
                setattr(self, attribute, self.read_saved_field(key, initial))
            else:
                setattr(self, attribute, copy_initial() if copy_initial else initial)
        if pipeline_metrics := config.context.runtime.metrics:
            self.metrics = pipeline_metrics.register_stage(self)
            mixin = _MeteredSubstage if prefix else self.metered_mixin
            self.__class__ = _create_metered_class(mixin, type(self))  # type: ignore[arg-type]
        if unstarted_stages is None:
            self._start_with_inputs()
        else:
            unstarted_stages.append(self)

    # Starting and restoring share one code path.

    def _start_with_inputs(self) -> None:
        # Recursion would use five frames for each stage of a deep pipeline.
        stages = [self]
        for stage in stages:
            stage._unstarted_stages = stages
            stage.open_inputs()
            stage._unstarted_stages = None
        for stage in reversed(stages):
            stage.start()
            stage.restoring = None

    def open_inputs(self) -> None:
        """Open the inputs that the saved fields require, by default all. They start afterwards."""
        plans = self.plan.get_inputs()
        if len(plans) == 1:
            self.open(plans[0])
            return
        for index, plan in enumerate(plans):
            self.open(plan, make_input_prefix(self.prefix, index, len(plans)))

    def start(self) -> None:
        """Initialize the state that is not saved. It must not block or call user functions."""

    def open(self, plan: Plan, under: str = "", **changes: Any) -> Stage:
        """Create a stage for `plan`, and append it to `inputs`.

        Args:
            plan: The plan of the input.
            under: The prefix to which the input appends its name. The default is `self.prefix`.
            **changes: The fields of the input's `StageConfig` that differ from this stage's.
        """
        if not (self.config.is_repeated or changes.get("is_repeated")) and self.plan.rereads_data():
            changes["is_repeated"] = True
        config = self.config.derive_input_config(under or self.prefix, changes)
        stage = self.input = create_stage(plan, config, self.restoring, self._unstarted_stages)
        self.inputs.append(stage)
        if stage.metrics:
            stage.metrics.is_inline = config.context is self.context
        return stage

    def read_saved_field(self, field: str, initial: Any) -> Any:
        """Return the value of `field` in the checkpoint, or without one, a copy of `initial`."""
        if self.restoring is None:
            copy_initial = get_copy_function(initial)
            return copy_initial() if copy_initial else initial
        with decoding_for(self.plan, self.config.prefix):
            return self.restoring.read(self.prefix, field, like=initial)

    def read_optional_field(self, field: str, initial: Any) -> Any:
        """Like `read_saved_field`, but return `initial` itself if the checkpoint lacks `field`."""
        if self.restoring is None or f"{self.prefix}:{field}" not in self.restoring.state:
            return initial
        return self.read_saved_field(field, initial)

    def check_restored_state(
        self, condition: object, field: str, expected: str, actual: object
    ) -> None:
        """Reject restored state that no run could have saved.

        Args:
            condition: Whether the value is valid.
            field: The key of the saved field.
            expected: A description of the valid values, such as `"at most n=5"`.
            actual: The restored value.

        Raises:
            CheckpointError: If `condition` is false.
        """
        if not condition:
            raise CheckpointError(
                f"cannot restore {self.prefix}: saved field {field!r} must be {expected}, "
                f"got {actual!r:.100}"
            )

    # Polling.

    def poll(self) -> Iterator[Any]:
        """Continue from the stage's state: yield elements, and `PENDING` for each wait."""
        raise NotImplementedError

    def _poll(self) -> Iterator[Any]:
        """Return the generator that a worker reads. A subclass may override it."""
        return self.poll()

    def outcomes(self) -> Iterator[Any]:
        """Like `poll`, but yield the error of an element as a `Failure`, and continue."""
        # A generator frame that runs to completion retains its callers through `f_back`. The
        # traceback in a `Failure` would then keep the `DatasetIterator` from being finalized. This
        # generator has no `try` or `yield from`, so it is discarded without being resumed.
        failures: list[Failure] = []
        while True:
            for element in self._poll_until_error(failures):  # noqa: UP028
                yield element
            if not failures:
                return
            yield failures.pop()

    def _poll_until_error(self, failures: list[Failure]) -> Iterator[Any]:
        try:
            yield from self.poll()
        except Exception as error:
            failures.append(Failure(error))

    def next_slice(self) -> Generator[Any, None, int]:
        """Return how many elements to yield before the next call. Use it with `yield from`.

        It yields to the event loop when the time slice has expired. Every stage that produces or
        multiplies elements works in such slices.
        """
        context = self.context
        if context.blocking:
            return _BLOCKING_SLICE_SIZE
        now = time.perf_counter()
        elapsed = now - self._slice_start_time
        if elapsed >= _MAX_FAST_SLICE_SECONDS:
            self._slice_size = 1
        elif self._slice_size < _MAX_SLICE_SIZE:
            is_very_fast = elapsed * _FAST_SLICE_GROWTH < _MAX_FAST_SLICE_SECONDS
            growth = _FAST_SLICE_GROWTH if is_very_fast else 2
            self._slice_size = min(self._slice_size * growth, _MAX_SLICE_SIZE)
        if not context.next_yield_time:
            context.next_yield_time = now + LOOP_YIELD_INTERVAL_SECONDS
        elif now > context.next_yield_time:
            context.blocked = YIELD_TO_LOOP
            yield PENDING
            now = time.perf_counter()
        self._slice_start_time = now
        return self._slice_size

    def drain[T](self, buffer: deque[T]) -> Iterator[T]:
        """Yield the elements of `buffer`, in slices, until it is empty."""
        pop_element = buffer.popleft
        while buffer:
            slice_size = yield from self.next_slice()
            for _ in range(min(slice_size, len(buffer))):
                yield pop_element()

    def propagate_demand(self, min_count: float, max_count: float) -> None:
        """Pass on that between `min_count` and `max_count` more elements will be requested.

        The default tells the inputs that their demand is unknown. Demand is only a hint: a stage
        that is awaited always works on at least one element.
        """
        for stage in self.inputs:
            stage.propagate_demand(1, math.inf)

    def __aiter__(self) -> Self:
        return self

    def __anext__(self) -> Coroutine[Any, Any, Any]:
        """Read an element from a worker task. The stage must have a `PollContext` of its own."""
        if self._driver is None:
            self._driver = _StageDriver(self)
        return self._driver.__anext__()

    # Waiting.

    def mark_blocked(self) -> Any:
        """Return the `PENDING` to yield in order to wait. Check the state again afterwards."""
        if self.context.blocked is self:
            self._ignored_pending_count += 1
            if self._ignored_pending_count > _MAX_IGNORED_PENDING:  # The consumer is busy-looping.
                raise self.set_fatal_error(
                    RuntimeError(f"a stage after {self.prefix} does not pass PENDING on")
                )
        else:
            self._ignored_pending_count = 0
            self.context.blocked = self
        return PENDING

    @property
    def lock(self) -> asyncio.Lock:
        """The lock that is held during each wait. It is created on first use."""
        if self._lock is None:
            self._lock = asyncio.Lock()
        return self._lock

    @lock.setter
    def lock(self, lock: asyncio.Lock) -> None:
        self._lock = lock

    async def wait_for_data(self) -> None:
        """Wait, under `lock`, until a poll can make progress. The wait may be cancelled."""
        self.wake(asyncio.get_running_loop())
        await self.wait_until(self.ready)

    def wake(self, loop: asyncio.AbstractEventLoop) -> None:
        """Start or resume the workers on `loop`. It is called before each wait.

        A plain `for` calls `wake` and `ready` on its own thread. It can therefore take an available
        element while a synchronous call is blocking the workers' loop.
        """
        raise NotImplementedError

    def ready(self) -> object:
        """Return whether a poll can make progress."""
        raise NotImplementedError

    def wait_until(self, condition: Callable[[], object]) -> Coroutine[Any, Any, None]:
        """Wait until `condition()` is true, or the stage fails or closes.

        Code that changes the condition must call `notifier.notify_all()`.
        """
        return self.notifier.wait_until(lambda: condition() or self.fatal_error or self.closed)

    def spawn(self, work: Callable[[], Awaitable[None]]) -> asyncio.Task[None]:
        """Run `work()` in a task until the stage closes. An error in it is fatal to the stream.

        Call this on the event loop. A poll may run on a thread that has none.
        """
        self.worker_loop = asyncio.get_running_loop()
        if self._worker_group is None:
            self._worker_group = WorkerGroup(self)
        return self._worker_group.spawn(work)

    def spawn_on(
        self, loop: asyncio.AbstractEventLoop, work: Callable[[], Awaitable[None]]
    ) -> None:
        """Call `spawn(work)` on `loop`, from any thread."""
        self.worker_loop = loop
        self.context.runtime.on_loop(loop, lambda: self.spawn(work))

    # Errors.

    @property
    def label(self) -> str:
        """The label of the plan, cached."""
        self._label = self._label or self.plan.get_label()
        return self._label

    def describe_position(self) -> str | None:
        """Describe the position of the latest element in the nearest source or buffer."""
        return self.inputs[-1].describe_position() if self.inputs else None

    def describe_earlier_position(self, distance: int) -> str | None:
        """Describe the position of an element that a block read has taken before the latest.

        Args:
            distance: The number of elements after it. By default, the result is relative.
        """
        return format_relative_position(self.describe_position(), distance)

    def get_position_tracker(self) -> tuple[Callable[[], Any], Callable[[Any], str | None]]:
        """Return `describe_position` as two functions: a cheap capture, and a formatter.

        A consumer that buffers many elements captures after every element or error, and formats
        only the positions that it reports.
        """
        return self.describe_position, lambda description: description

    def blame(self, error: Exception, where: str | None = None, element: Any = None) -> Exception:
        """Return the error to raise for an element, with a note that names stage and position.

        Args:
            error: The error that processing the element raised.
            where: The position of the element. The default is `describe_position()`.
            element: The input that failed, for error handlers.
        """
        if isinstance(error, END_OF_STREAM_ERRORS):
            message = f"{self.label} raised {type(error).__name__}"
            if isinstance(error, EndOfStream):
                message += "; it ends only a scan with preserve_cardinality=False"
            cause = error
            error = RuntimeError(message)
            error.__cause__ = cause
        position = where or self.describe_position()
        note = f"in {self.label} [{self.prefix}]" + (f", at {position}" if position else "")
        # One error object may be raised for many elements, and would accumulate their notes.
        notes = [old for old in getattr(error, "__notes__", ()) if f"[{self.prefix}]" not in old]
        object.__setattr__(error, "__notes__", [*notes, note])
        set_failed_input(error, element)
        self.context.runtime.call_tracker.report_error(error)
        if self.metrics:
            self.metrics.errors += 1
        return error

    def set_fatal_error(self, error: BaseException) -> FatalStreamError:
        """Mark the stream as failed, and return the error to raise.

        Later polls must call `raise_if_failed`.
        """
        self.fatal_error = error.failure if isinstance(error, FatalStreamError) else Failure(error)
        self.notifier.notify_all()
        return FatalStreamError(self.fatal_error)

    def raise_if_failed(self) -> None:
        """Raise the fatal error of this stage, if it has one."""
        if self.fatal_error:
            raise FatalStreamError(self.fatal_error)

    def suppresses_error(self, error: BaseException) -> bool:
        """Return whether this stage is certain to drop `error` when an input raises it."""
        return False

    def set_error_filter(self, drop_error: Callable[[Exception], bool]) -> None:
        """Allow the stage to skip an element for whose error `drop_error` returns true.

        The consumer would drop such an error unseen, so it needs no note, and the generators need
        not be recreated. A stage may ignore the filter, and raise every error.
        """

    # Saving and statistics.

    def get_state(self) -> dict[str, Any]:
        """Return the values to save, by key. They are encoded before any other code runs."""
        state = {key: getattr(self, field.attribute) for key, field in self._saved_fields.items()}
        return state | self.extra_state

    def save(self, writer: StateWriter) -> None:
        """Write the state of this stage and its inputs."""
        for key, value in self.get_state().items():
            field = self._saved_fields.get(key)
            writer.write(self.prefix, key, value, like=field.initial if field else None)
        start = len(writer.failures)
        for stage in self.inputs:
            stage.save(writer)
        writer.failures[start:] = [
            failure
            for failure in writer.failures[start:]
            if not self.suppresses_error(failure.error)
        ]

    def walk(self) -> Iterator[Stage]:
        """Yield this stage and all open upstream stages, in pre-order."""
        stack = [self]
        while stack:
            stage = stack.pop()
            yield stage
            stack += reversed(stage.inputs)

    def get_awaited_inputs(self) -> list[Stage]:
        """Return the stages of which one must progress to end this stage's wait, for `tee`.

        The result is empty if the wait can end otherwise, as with an element in a call or a timer.
        """
        return [] if self.get_buffered_elements() else self.inputs

    def get_buffered_elements(self) -> Collection[Any]:
        """Return the buffered elements: the saved field `"buffer"`, or those of the substages."""
        if field := self._saved_fields.get("buffer"):
            return getattr(self, field.attribute)  # type: ignore[no-any-return]
        substages = [stage for stage in self.inputs if stage.is_substage]
        return [element for stage in substages for element in stage.get_buffered_elements()]

    def get_runtime_settings(self) -> dict[str, Any]:
        """Return the current `concurrency` and buffer `size`, if the stage has them."""
        return {}

    def get_watermark(self) -> Any:
        """Return the event time up to which windows have closed, if the stage has one."""
        return None

    def get_source_state(self) -> SourceState | None:
        """Return the final state of a closed stage whose plan has `read_source_state`."""
        return None

    # Closing.

    def release(self) -> None:
        """Release the stage's resources without waiting. Its state must remain saveable."""

    def close(self) -> None:
        """Cancel the workers, and release this stage and its inputs. Any thread may call it."""
        if self.worker_loop is None:
            self._close_now()
        else:
            self.context.runtime.on_loop(self.worker_loop, self._close_now)

    def _close_now(self) -> None:
        if self.closed:
            return
        # No await may separate this from the cancellation, or that could hit a worker's cleanup.
        self.closed = True
        self._driver = None
        if self._worker_group:
            self._worker_group.cancel_tasks()
            self._worker_group = None  # The cycle would keep the plan, and its worker processes.
        if self.metrics:
            self.metrics.settings.update(self.get_runtime_settings())
        if self.notifier.waiters:
            self.notifier.notify_all()
        for stage in self.inputs:
            stage.close()
        try:
            self.release()
        except Exception as error:
            self.context.runtime.cleanup_errors.append(error)

    def close_input(self, stage: Stage) -> None:
        """Close the input `stage`, and exclude it from later checkpoints.

        They keep the final states of its sources, unless closing discards buffered elements.
        """
        self.inputs.remove(stage)
        stages = list(stage.walk())
        is_drained = not any(upstream.get_buffered_elements() for upstream in stages)
        stage.close()
        for upstream in stages if is_drained else ():
            if source_state := upstream.get_source_state():
                self.context.runtime.closed_sources[upstream.prefix] = source_state


def create_stage(
    plan: Plan,
    config: StageConfig,
    restoring: StateReader | None = None,
    unstarted_stages: list[Stage] | None = None,
) -> Stage:
    """Create the stage of `plan`. It is started, unless it is appended to `unstarted_stages`."""
    if restoring is None:
        return plan.stage()(plan, config, None, "", unstarted_stages)
    if f"{config.prefix}:{NEW_INPUT_FIELD}" in restoring.state:
        return create_stage(plan, config, None, unstarted_stages)
    prefix = f"{config.prefix}::{plan.name}"
    stage = plan.stage()(plan, config, restoring, "", unstarted_stages)
    if f"{prefix}:{CARRYOVER_FIELD}" not in restoring.state:
        return stage
    from aiopipe.core.carryover import CarryoverStage  # It subclasses `Stage`.

    carryover = CarryoverStage(plan, config, restoring, prefix, unstarted_stages)
    carryover.set_input(stage)
    return carryover


class _StageDriver(PollDriver):
    def __init__(self, stage: Stage) -> None:
        super().__init__(stage.context)
        self._stage = stage

    def _poll(self) -> Iterator[Any]:
        return self._stage._poll()

    def propagate_demand(self, min_count: float, max_count: float) -> None:
        self._stage.propagate_demand(min_count, max_count)


class MeteredStage(Stage):
    """A mixin that times and counts the polls of the stage class that follows it in the MRO."""

    metrics: StageMetrics

    def poll(self) -> Iterator[Any]:
        return self.metrics.measure(super().poll(), self)


class _MeteredSubstage(Stage):
    """Only a worker's polls are measured. Other polls are part of the owning stage's time."""

    metrics: StageMetrics

    def _poll(self) -> Iterator[Any]:
        return self.metrics.substage_timer.measure(super()._poll(), self)


Stage.metered_mixin = MeteredStage


@functools.cache
def _create_metered_class(mixin: type[Stage], stage_class: type[Stage]) -> type[Stage]:
    namespace = {name: vars(stage_class).get(name) for name in ("__module__", "__firstlineno__")}
    return type(stage_class.__name__, (mixin, stage_class), namespace)
