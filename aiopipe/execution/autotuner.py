"""The hill-climbing autotuner of `concurrency="auto"`.

It observes only completed attempts and elapsed time. It measures throughput at the current
concurrency and at a higher or lower one. It keeps a higher value if throughput rises enough, and a
lower one if throughput barely falls. The search therefore converges on the bottleneck, whether that
is the CPU, a server, memory or the consumer.
"""

import math
import threading
from collections.abc import Callable, Generator
from typing import Any, Literal, NamedTuple

from aiopipe.core.validators import positive

type Concurrency = int | Literal["auto"]
type Search[T] = Generator[int, None, T]
"""A search step. It yields the number of attempts that must complete before it resumes."""

INITIAL_CONCURRENCY = 8
MAX_CONCURRENCY = 512
_MAX_STEP_RATIO = 2.0
_RECOVERY_STEP_RATIO = 1.3
_MIN_STEP_RATIO = 1.1
_MIN_MEASUREMENT_SECONDS = 0.1  # A shorter one would measure scheduler time slices.
_SETTLING_SECONDS = 0.05
_MAX_HOLD_COUNT = 8  # Measurements between two trials.
_MIN_GAIN_EXPONENT = 1 / 4
_MIN_GAIN_EXPONENT_WITH_FAILURES = 1 / 2
"""The throughput gain that the higher concurrency must achieve, as a power of the ratio."""
_SLOWDOWN_RATIO = 0.7  # A throughput ratio below this is a regression.
_Z_SCORE = 2.5  # The standard deviations by which a difference is significant.


class _Measurement(NamedTuple):
    throughput: float
    """Successful calls per second of busy time."""
    attempts: int
    failures: int

    def fails_more_than(self, other: _Measurement) -> bool:
        """Apply a two-proportion z-test, to ignore failures independent of concurrency."""
        pooled = (self.failures + other.failures) / (self.attempts + other.attempts)
        variance = pooled * (1 - pooled) * (1 / self.attempts + 1 / other.attempts)
        excess = self.failures / self.attempts - other.failures / other.attempts
        return excess > _Z_SCORE * math.sqrt(variance)

    def has_new_failures(self, lower: _Measurement) -> bool:
        """Count any new failure: slightly above a server's limit, a few calls fail repeatedly."""
        return self.fails_more_than(lower) if lower.failures else self.failures > 0

    def is_worse_than(self, other: _Measurement) -> bool:
        noise = math.sqrt(1 / self.attempts + 1 / other.attempts)
        slowdown = min(_SLOWDOWN_RATIO, math.exp(-_Z_SCORE * noise))
        return self.throughput < other.throughput * slowdown or self.fails_more_than(other)


class Autotuner:
    """Calls `set_concurrency` as attempts complete.

    It goes below `preferred_minimum` only after failures or a slowdown. `get_busy_seconds()`
    returns the total time with a call in progress, which excludes stalls of the input and of the
    consumer.
    """

    def __init__(
        self,
        concurrency: int,
        set_concurrency: Callable[[int], object],
        get_busy_seconds: Callable[[], float],
        *,
        maximum: int,
        preferred_minimum: int = 1,
    ) -> None:
        self._concurrency = concurrency
        self._set_concurrency = set_concurrency
        self._get_busy_seconds = get_busy_seconds
        self._maximum = maximum
        self._preferred_minimum = preferred_minimum
        self._attempts = self._failures = self._next_step_count = 0
        self._retry_end_time = 0.0
        self._search = self._search_concurrency()
        self._lock = threading.Lock()

    def record_attempt(self, failed: bool) -> None:
        """Record a completed attempt. It is thread-safe."""
        with self._lock:
            self._attempts += 1
            self._failures += failed
            if self._attempts >= self._next_step_count:
                self._next_step_count = self._attempts + next(self._search)

    def record_retry(self, delay: float) -> None:
        """Record a failed attempt, whose worker will sleep for `delay` seconds."""
        self._retry_end_time = max(self._retry_end_time, self._get_busy_seconds() + delay)
        self.record_attempt(True)

    def _search_concurrency(self) -> Search[None]:
        step = _MAX_STEP_RATIO
        hold_count = 1
        minimum = self._preferred_minimum
        current = yield from self._measure_throughput(step)
        is_increasing = not current.failures
        while True:
            concurrency = self._concurrency
            if is_increasing:
                trial = min(math.ceil(concurrency * step), self._maximum)
            else:
                lower_bound = 1 if current.failures else min(minimum, concurrency)
                trial = max(math.floor(concurrency / step), lower_bound)
            candidate = None
            if trial != concurrency:
                candidate = yield from self._run_trial(trial, current)
            if candidate and _is_better(candidate, current, trial / concurrency):
                current = candidate
                step = min(step**1.5, _MAX_STEP_RATIO)
                hold_count = 1
                continue
            if candidate:
                yield from self._change_concurrency(concurrency)
            # If failures begin between the two values, the optimum is there: retry with a smaller
            # step.
            if step == _MIN_STEP_RATIO or not (
                is_increasing and candidate and candidate.has_new_failures(current)
            ):
                is_increasing = not is_increasing
            hold_count = (
                min(2 * hold_count, _MAX_HOLD_COUNT) if step == _MIN_STEP_RATIO else hold_count
            )
            step = max(math.sqrt(step), _MIN_STEP_RATIO)
            minimum = self._preferred_minimum
            previous, current = yield from self._hold_concurrency(hold_count, step, current)
            if current.fails_more_than(previous):
                current = yield from self._back_off(current, previous)
                step = _RECOVERY_STEP_RATIO
                is_increasing = True
            elif current.is_worse_than(previous):
                # The slowdown may be transient.
                current = yield from self._measure_throughput(_RECOVERY_STEP_RATIO)
                if current.is_worse_than(previous):
                    step = _MAX_STEP_RATIO
                    is_increasing = False
                    minimum = 1
            elif previous.fails_more_than(current):  # The server has recovered.
                step = _MAX_STEP_RATIO
                is_increasing = True

    def _back_off(self, current: _Measurement, baseline: _Measurement) -> Search[_Measurement]:
        """Lower the concurrency until the new failures stop. Retry delays distort throughput."""
        step = _RECOVERY_STEP_RATIO
        while current.fails_more_than(baseline) and self._concurrency > 1:
            yield from self._change_concurrency(max(1, math.floor(self._concurrency / step)))
            current = yield from self._measure_throughput(step, baseline)
            step = _MAX_STEP_RATIO
        return current

    def _hold_concurrency(
        self, measurement_count: int, step: float, current: _Measurement
    ) -> Search[tuple[_Measurement, _Measurement]]:
        """Hold the concurrency until the results change. Return the last two measurements."""
        for _ in range(measurement_count):
            previous = current
            current = yield from self._measure_throughput(step, current)
            if current.is_worse_than(previous) or previous.fails_more_than(current):
                break
        return previous, current

    def _run_trial(self, concurrency: int, current: _Measurement) -> Search[_Measurement]:
        ratio = concurrency / self._concurrency
        attempts = self._attempts
        failures = self._failures
        yield from self._change_concurrency(concurrency)
        # Calls above a server's limit fail immediately, and their retry delays would hide them from
        # a later measurement.
        first = _Measurement(0, self._attempts - attempts, self._failures - failures)
        if ratio > 1 and first.has_new_failures(current):
            return first
        return (yield from self._measure_throughput(ratio, current))

    def _change_concurrency(self, concurrency: int) -> Search[None]:
        """Set the concurrency, and wait for the calls and delays that began before the change."""
        old_concurrency = self._concurrency
        self._concurrency = concurrency
        settle_time = max(
            self._get_busy_seconds() + _SETTLING_SECONDS,
            self._retry_end_time if concurrency < old_concurrency else 0,
        )
        self._set_concurrency(concurrency)
        yield max(old_concurrency, concurrency)
        while self._get_busy_seconds() < settle_time:
            yield concurrency

    def _measure_throughput(
        self, ratio: float, other: _Measurement | None = None
    ) -> Search[_Measurement]:
        """Measure long enough to detect a change by `ratio`, or a regression from `other`.

        It counts multiples of the concurrency, because calls of equal duration complete together.
        """
        attempts = self._attempts
        failures = self._failures
        start_time = self._get_busy_seconds()
        # Concurrency is an integer.
        change = max(abs(math.log(ratio)), math.log1p(1 / self._concurrency))
        min_sample_count = (_Z_SCORE / change) ** 2
        while True:
            yield self._concurrency
            count = self._attempts - attempts
            failed = self._failures - failures
            seconds = max(self._get_busy_seconds() - start_time, 1e-9)
            measurement = _Measurement((count - failed) / seconds, count, failed)
            if other and measurement.fails_more_than(other):
                return measurement
            if seconds >= _MIN_MEASUREMENT_SECONDS and (
                count >= min_sample_count or (other and measurement.is_worse_than(other))
            ):
                return measurement


def _is_better(candidate: _Measurement, current: _Measurement, ratio: float) -> bool:
    """Prefer fewer failures to any throughput: failures load the server and consume retries."""
    min_throughput: float = current.throughput * ratio ** (
        _MIN_GAIN_EXPONENT_WITH_FAILURES if candidate.failures else _MIN_GAIN_EXPONENT
    )
    if ratio > 1:
        return candidate.throughput > min_throughput and not candidate.has_new_failures(current)
    return candidate.throughput >= min_throughput or current.fails_more_than(candidate)


def check_concurrency(name: str, value: Any) -> Concurrency:
    """Validate `concurrency=`: a positive integer or `"auto"`."""
    if not isinstance(value, str):
        return positive(name, value)  # type: ignore[no-any-return]
    if value != "auto":
        raise ValueError(f"{name} must be a number or 'auto', got {value!r:.100}")
    return "auto"
