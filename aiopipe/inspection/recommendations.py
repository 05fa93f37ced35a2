"""Tuning recommendations for the bottleneck of a pipeline."""

from typing import NamedTuple

from aiopipe.core import introspection
from aiopipe.core.metrics import StageMetrics
from aiopipe.core.plan import Plan
from aiopipe.core.properties import TuningOptions

NEGLIGIBLE_WAIT_SHARE = 0.1
"""The share of the time that a consumer may wait without the pipeline being slow."""


class StageTimes(NamedTuple):
    """The breakdown of a stage's time, in seconds."""

    computing: float
    """In its own code, and in the functions that it calls without waiting."""
    waiting: float
    """For its own calls and reads, summed over concurrent ones."""
    for_input: float
    for_workers: float
    """How long its consumer waited for its workers, minus their wait for input."""


def recommend_tuning(
    metrics: StageMetrics, times: StageTimes, concurrency: int | None, function: str | None
) -> str:
    """Return advice for the stage of `metrics`. It names only parameters that the operator has."""
    plan = metrics.plan
    waits = times.waiting > times.computing
    is_limited = bool(plan.get_properties().rate_limits)
    accepts_concurrency = TuningOptions.CONCURRENCY in plan.tuning_options
    if metrics.retries > metrics.elements / 5:
        return "many calls are retried; lower concurrency=, or set rate= to what the service allows"
    if concurrency:
        return _recommend_for_pool(
            plan, concurrency, is_limited, times.for_workers * concurrency > 2 * times.waiting
        )
    if is_limited and waits:
        if not accepts_concurrency:
            return "it waits for its rate limit"
        return (
            "it waits for its rate limit and its calls; "
            'if the limit is not reached, pass concurrency="auto"'
        )
    if accepts_concurrency and waits:
        return 'it waits for one call at a time; pass concurrency="auto"'
    if accepts_concurrency:
        return 'pass concurrency="auto", with executor="process" if the function holds the GIL'
    if waits and not plan.get_inputs():
        return (
            "if it waits for a network, read several sources concurrently, with merge or "
            "interleave(..., concurrency=); if it parses, shard() it over processes, or cache() it"
        )
    if TuningOptions.READ_AHEAD in plan.tuning_options:
        return "buffering elements costs more than producing them; batch first, or leave it out"
    if function and plan.get_inputs():
        return "move its function's work into a map with concurrency=, or do it once with cache()"
    return "shard() the pipeline over processes, or do its work once with cache()"


def _recommend_for_pool(plan: Plan, concurrency: int, is_limited: bool, is_often_idle: bool) -> str:
    if is_often_idle and is_limited:
        return "it is held back by its rate limit"
    options = plan.tuning_options
    arguments = plan.get_arguments()
    if TuningOptions.CONCURRENCY in options and arguments["concurrency"] == "auto":
        advice = [f"it has tuned itself to concurrency={concurrency}; make the function cheaper"]
    else:
        advice = [f'raise concurrency= from {concurrency}, or pass "auto"']
    has_sync_function = not any(map(introspection.is_async, filter(callable, arguments.values())))
    can_use_processes = TuningOptions.EXECUTOR in options and arguments["executor"] != "process"
    if can_use_processes and has_sync_function:
        advice.append('if it computes in pure Python, pass executor="process"')
    if is_often_idle and TuningOptions.TIMEOUT in options:
        advice.insert(0, "its workers are often idle, so if a few calls are slow, pass timeout=")
    return "; ".join(advice)


def recommend_overlap(last: Plan, is_async: bool) -> list[str]:
    """Return advice for a pipeline that alternates with the loop's body."""
    if TuningOptions.READ_AHEAD not in last.tuning_options:
        return ["end with prefetch(), so that the pipeline runs alongside the loop's body"]
    if is_async and not last.get_arguments()["thread"]:
        return ["if the loop's body blocks, end with prefetch(thread=True)"]
    return []
