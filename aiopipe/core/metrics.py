"""Per-stage counters and timers for `iterator(stats=True)`. Other iterators run none of this."""

import re
import time
from collections import deque
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from aiopipe.core.driver import PENDING, YIELD_TO_LOOP
from aiopipe.core.plan import Plan

if TYPE_CHECKING:
    from aiopipe.core.stage import Stage

MAX_SPANS = 10_000
"""How many of its latest steps, waits and calls each operator retains for a trace."""

type Span = tuple[float, float, int]
"""The start and end times by `perf_counter`, and the id of the `PollContext`."""


class PollTimer:
    """Measures the time spent inside generators, and waiting after their `PENDING`."""

    def __init__(self) -> None:
        self.elements = 0
        self.polled = 0.0
        """Seconds inside the generators, including the inputs that they poll."""
        self.steps: deque[Span] = deque(maxlen=MAX_SPANS)
        self.waits: deque[Span] = deque(maxlen=MAX_SPANS)
        self._wait_seconds = {True: 0.0, False: 0.0}  # By whether this stage was the blocked one.
        self._active_waits: dict[object, tuple[bool, float]] = {}

    def get_wait_seconds(self, now: float, *, own: bool) -> float:
        """Return the seconds of waiting for this stage (`own`) or for others, up to `now`."""
        active_waits = list(self._active_waits.values())
        active_seconds = sum(now - start for is_own, start in active_waits if is_own is own)
        return self._wait_seconds[own] + active_seconds

    def measure(self, elements: Iterator[Any], stage: Stage) -> Iterator[Any]:
        """Yield from `elements`, a generator of `stage`, and record its steps and waits."""
        clock = time.perf_counter
        record_span = self.steps.append
        context_id = id(stage.context)
        start = clock()
        try:
            for element in elements:
                end = clock()
                self.polled += end - start
                record_span((start, end, context_id))
                if element is PENDING:
                    yield from self._measure_wait(stage, end)
                else:
                    self.elements += 1
                    yield element
                start = clock()
        except Exception:
            self._record_last_step(start, context_id)
            raise
        self._record_last_step(start, context_id)

    def _record_last_step(self, start: float, context_id: int) -> None:
        end = time.perf_counter()
        self.polled += end - start
        self.steps.append((start, end, context_id))

    def _measure_wait(self, stage: Stage, start: float) -> Iterator[Any]:
        blocked = stage.context.blocked
        is_own = blocked is not None and blocked is not YIELD_TO_LOOP and blocked.plan is stage.plan
        token = object()
        self._active_waits[token] = (is_own, start)
        try:
            yield PENDING
        finally:  # A cancelled wait discards the generator.
            end = time.perf_counter()
            self._wait_seconds[is_own] += end - start
            del self._active_waits[token]
            if is_own:
                self.waits.append((start, end, id(stage.context)))


class StageMetrics(PollTimer):
    """The totals of all the stages that have run at one prefix of the pipeline."""

    def __init__(self, prefix: str, plan: Plan) -> None:
        super().__init__()
        self.prefix = prefix
        self.plan = plan
        self.errors = 0
        self.retries = 0
        self.late_count = 0
        """The number of elements that arrived after their window had closed."""
        self.drop_count = 0
        """The number of elements that a full buffer discarded."""
        self.is_inline = True
        """Whether the consumer polls the stage directly, and not through a worker."""
        self.slot_count = 0
        """The number of `interleave` slots in which the stage has run."""
        self.substage_timer = PollTimer()
        """Measures the substages that the stage's workers poll."""
        self.call_seconds = 0.0
        """The total duration of the workers' calls."""
        self.calls: deque[tuple[float, float]] = deque(maxlen=MAX_SPANS)
        self.settings: dict[str, Any] = {}
        """The runtime settings of the most recently closed stage."""

    def record_call(self, start: float, end: float) -> None:
        """Record a worker's call, or chunk of calls."""
        self.call_seconds += end - start
        self.calls.append((start, end))


class PipelineMetrics:
    """The metrics of one iterator. All slots of an `interleave` share those of slot 0."""

    def __init__(self) -> None:
        self.rows: dict[str, StageMetrics] = {}
        self.last_save_time: float | None = None
        """When the latest checkpoint was taken, by `time.time`."""
        self._metrics_by_prefix: dict[str, StageMetrics] = {}
        self._substage_prefixes: set[str] = set()

    def register_stage(self, stage: Stage) -> StageMetrics:
        """Return the metrics that `stage` adds to. A substage uses those of its owner."""
        prefix = stage.prefix
        if stage.is_substage:
            self._substage_prefixes.add(prefix)
            return self._metrics_by_prefix[f"{stage.config.prefix}::{stage.plan.name}"]
        if prefix not in self._metrics_by_prefix:
            row_prefix = re.sub(r"\[\d+\]", self._normalize_slot_index, prefix)
            metrics = self.rows.setdefault(row_prefix, StageMetrics(row_prefix, stage.plan))
            metrics.slot_count += 1
            self._metrics_by_prefix[prefix] = metrics
        return self._metrics_by_prefix[prefix]

    def _normalize_slot_index(self, match: re.Match[str]) -> str:
        return "[0]" if match.string[: match.end()] in self._substage_prefixes else match[0]
