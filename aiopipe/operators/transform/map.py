"""`map` and `starmap`: their plans, and the sequential stage."""

import functools
import time
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from aiopipe.core.call import Call
from aiopipe.core.cardinality import Cardinality
from aiopipe.core.change_rules import BufferedElement, ChangeRules, SavedOperator
from aiopipe.core.driver import PENDING, FatalStreamError
from aiopipe.core.introspection import is_async, is_stateful
from aiopipe.core.properties import Order, Partitioning, Properties
from aiopipe.core.stage import Stage
from aiopipe.core.state_transfer import BufferTransfer
from aiopipe.elements.copying import snapshot
from aiopipe.elements.failure import Failure
from aiopipe.elements.size import allocated_bytes
from aiopipe.execution.call_log import CallLog
from aiopipe.execution.call_policy import CallPolicy, record_retry
from aiopipe.execution.outcomes import await_outcome
from aiopipe.execution.work_item import UNSET, WorkItem, restore_work_items, save_work_items
from aiopipe.operators.transform.concurrent_map import ConcurrentMapStage
from aiopipe.operators.transform.map_arguments import MapArguments

_PLAIN_PROPERTIES = Properties(
    partitioning=Partitioning.PUSH_DOWN,
    preserves_indices=True,
    is_elementwise=True,
    state_transfer=BufferTransfer("buffer"),
)
_ORDER_KEY_BLOCKER = "has an order_key, whose calls several workers could not keep in order"
# A job stops logging a sequential map's calls once this many have taken less than this time.
_LOG_SAMPLE_COUNT = 1024
_MIN_LOG_SAMPLE_SECONDS = 0.1


class _MapRules(ChangeRules):
    def get_saved_arguments(self, identity: Mapping[str, Any]) -> dict[str, Any]:
        return {"ordered": identity["ordered"]}

    def export_elements(self, operator: SavedOperator) -> list[BufferedElement]:
        entries = operator.read_field("buffer", []) if operator.has_field("buffer") else []
        return [BufferedElement(value, is_result=is_result) for is_result, value, _ in entries]


class Map(MapArguments):
    name = graph_name = "Map"
    change_rules = _MapRules(placeholder_arguments={"fn": repr}, continues_after_end=True)

    def cardinality(self) -> Cardinality:
        return self.input.cardinality()

    def get_properties(self) -> Properties:
        is_elementwise = not is_stateful(self.fn) and self.order_key is None
        if is_elementwise and self.ordered and self.rate is None and self.executor is None:
            return _PLAIN_PROPERTIES
        return _PLAIN_PROPERTIES._replace(
            partition_blocker=_ORDER_KEY_BLOCKER if self.order_key else None,
            order=Order.DETERMINISTIC if self.ordered else Order.ARRIVAL,
            preserves_indices=self.ordered and is_elementwise,
            is_elementwise=is_elementwise,
            rate_limits=self.rate,
            uses_processes=self.executor not in (None, "thread"),
        )

    def stage(self) -> type[Stage]:
        # A blocking function can be timed out only from another thread.
        needs_thread = self.timeout and not is_async(self.get_callable())
        return ConcurrentMapStage if self.concurrency or self.executor or needs_thread else MapStage


class Starmap(Map):
    name = graph_name = "Starmap"

    def get_callable(self) -> Callable[[Any], Any]:
        return _UnpackingFunction(self.fn)

    def get_local_callable(self) -> Callable[[Any], Any]:
        # A bound method is much faster to call than a callable object.
        return types.MethodType(_call_unpacked, self.fn)


def _call_unpacked(fn: Callable[..., Any], element: Any) -> Any:
    if type(element) is not tuple and isinstance(element, Mapping):
        return fn(**element)
    return fn(*element)


class _UnpackingFunction(functools.partial[Any]):
    def __call__(self, element: Any, /) -> Any:
        return _call_unpacked(super().__call__, element)


class MapStage(Stage):
    plan: Map
    policy: CallPolicy | None = None
    logs_calls = True
    """False once the calls have proved cheaper to repeat than to log."""

    def start(self) -> None:
        self.fn = self.plan.get_local_callable()
        self.call = Call(self, self.fn, None)
        self.backlog = deque(restore_work_items(self) if self.restoring else ())
        """The restored items, possibly of a concurrent map. They follow `call.pending_args`."""
        self.restored_position: str | None = None
        plan = self.plan
        if plan.retry or plan.timeout or plan.rate or plan.cache:
            metrics = self.metrics
            self.policy = plan.create_call_policy(
                self.context.runtime,
                on_retry=lambda _: record_retry(metrics),
            )

    def release(self) -> None:
        self.call.release()
        if self.policy and self.policy.cache:
            self.policy.cache.close()

    def get_state(self) -> dict[str, Any]:
        held = [WorkItem(argument, self.describe_position()) for argument in self.call.pending_args]
        return save_work_items([*held, *self.backlog])

    def poll(self) -> Iterator[Any]:
        if self.context.runtime.keeps_failed_inputs:
            self.call.keep_failed_arguments()
        if self.backlog or self.restored_position:
            return self._poll_backlog()
        return self._map_arguments(self.input.poll())

    def _map_arguments(self, arguments: Iterable[Any]) -> Iterator[Any]:
        call_log = self.context.runtime.call_log
        if call_log and self.logs_calls:
            return self._map_with_log(arguments, call_log)
        return self._call_function(arguments)

    def _call_function(self, arguments: Iterable[Any]) -> Iterator[Any]:
        if self.policy:
            return self._map_with_policy(arguments, self.policy)
        return self.call.over(arguments)

    def _map_with_log(self, arguments: Iterable[Any], call_log: CallLog) -> Iterator[Any]:
        """Log each call, so that a job that an error stops does not repeat it."""
        arguments = iter(self.call.resume(arguments))
        sample_count = 0
        sample_start_time = time.perf_counter()
        for argument in arguments:
            if argument is PENDING:
                yield PENDING
                continue
            result = UNSET
            if self.prefix in call_log.restored_results:
                result = call_log.take_result(self.prefix, argument)
            byte_count = allocated_bytes(argument)
            original = call_log.copy_argument(argument, byte_count)
            if result is UNSET:
                sample_count += 1
                for result in self._call_function((argument,)):
                    if result is PENDING:
                        yield PENDING
            byte_count += allocated_bytes(result)
            call_index = call_log.record_call(self.prefix, original, result, byte_count)
            if call_index is not None:
                call_log.indices_in_use.add(call_index)
            yield result
            call_log.indices_in_use.discard(call_index)
            if sample_count == _LOG_SAMPLE_COUNT:
                if time.perf_counter() - sample_start_time < _MIN_LOG_SAMPLE_SECONDS:
                    self.logs_calls = False
                    yield from self._call_function(arguments)
                    return
                sample_count = 0
                sample_start_time = time.perf_counter()

    def _poll_backlog(self) -> Iterator[Any]:
        yield from self._map_arguments(())
        for item in self.drain(self.backlog):
            if item is PENDING:
                yield PENDING
                continue
            self.restored_position = item.position
            if item.outcome is UNSET:
                yield from self._map_arguments((item.argument,))
            elif type(item.outcome) is Failure:
                item.outcome.throw()
            else:
                yield item.outcome
        self.restored_position = None
        yield from self._map_arguments(self.input.poll())

    def _map_with_policy(self, arguments: Iterable[Any], policy: CallPolicy) -> Iterator[Any]:
        self.raise_if_failed()
        look_up_result = policy.cache.look_up_result if policy.cache else None
        # `Call` would try to copy an awaitable that is passed as its argument.
        awaitables: list[Any] = []
        held = self.call.pending_args
        wait_call = Call(self, lambda _: await_outcome(awaitables.pop()), None, is_tracked=False)
        for element in self.call.resume(arguments):
            if element is PENDING:
                yield PENDING
                continue
            if look_up_result and (result := look_up_result(element)) is not UNSET:
                yield result
                continue
            held.append(snapshot(element))
            steps = policy.generate_steps(self.fn, element, held[0])
            outcome = None
            try:
                while True:
                    awaitables.append(steps.send(outcome))
                    outcome = wait_call.start(None)
                    if type(outcome) is not wait_call.plain:
                        outcome = yield from wait_call.settle(outcome, None)
            except StopIteration as stop:
                outcome = stop.value
            except FatalStreamError as error:
                raise self.set_fatal_error(error) from None
            finally:
                steps.close()
            if type(outcome) is Failure and isinstance(outcome.error, Exception):
                yield from self.call.suspend_if_stopped(outcome.error, element)
                raise self.call.blame(outcome.take(), element)
            held.clear()
            yield outcome

    def set_error_filter(self, drop_error: Callable[[Exception], bool]) -> None:
        # Metrics count each error, and a call log pairs each argument with a result.
        if not (self.metrics or self.context.runtime.call_log):
            self.call.drop_error = drop_error

    def describe_position(self) -> str | None:
        return self.restored_position or super().describe_position()

    def blame(self, error: Exception, where: str | None = None, element: Any = None) -> Exception:
        element = None if element is None else self.plan.get_element(element)
        return super().blame(error, where, element)

    def propagate_demand(self, min_count: float, max_count: float) -> None:
        self.input.propagate_demand(min_count, max_count)
