"""The result of `iterator.stats()`: the statistics of each stage, and the bottleneck."""

import dataclasses
import datetime as dt
import json
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from aiopipe.core.introspection import get_function_name
from aiopipe.core.metrics import PipelineMetrics, StageMetrics
from aiopipe.core.stage import Stage
from aiopipe.elements.size import allocated_bytes
from aiopipe.inspection.formatting import (
    format_bytes,
    format_duration,
    format_table,
    format_tree,
    get_consumer_prefix,
    truncate_label,
)
from aiopipe.inspection.recommendations import (
    NEGLIGIBLE_WAIT_SHARE,
    StageTimes,
    recommend_overlap,
    recommend_tuning,
)
from aiopipe.inspection.trace import build_trace_events


@dataclasses.dataclass(frozen=True)
class StageStats:
    """One stage's figures. Passes of `repeat`, and inner datasets of one shape, are added up."""

    prefix: str
    label: str
    elements: int
    """The number of elements that the stage has yielded."""
    errors: int
    """The number of errors that originated in the stage."""
    retries: int
    own_seconds: float
    """The time in its own code and functions, including waits. Concurrent calls are summed."""
    input_seconds: float
    """The time spent waiting for its inputs."""
    buffered: int
    buffered_bytes: int
    settings: dict[str, Any]
    """The current `concurrency` and buffer `size`, whether configured or tuned."""
    late: int = 0
    """The number of elements for which a `time_window` raised `LateError`."""
    dropped: int = 0
    """The number of elements that a `prefetch` discarded because its buffer was full."""
    watermark: Any = None
    """The event time up to which windows have closed. Of several, it is the earliest."""


@dataclasses.dataclass(frozen=True)
class Bottleneck:
    """What limits the pipeline. `stage` is `None` where that is the loop which consumes it."""

    stage: StageStats | None
    function: str | None
    share: float
    """How much of the elapsed time it was busy."""
    advice: str

    def __str__(self) -> str:
        name = truncate_label(self.stage.label) if self.stage else "the loop's body"
        return f"{name}, busy {self.share:.0%} of the time: {self.advice}"


class Stats:
    """A snapshot of an iterator's figures. It prints as a table, and is a sequence of stages."""

    def __init__(
        self, pipeline_metrics: PipelineMetrics, root: Stage, start_time: float, end_time: float
    ) -> None:
        self.seconds = end_time - start_time
        """The time from the first request for an element until the snapshot or the close."""
        self.last_save_time: dt.datetime | None = None
        """When the latest checkpoint was taken, in UTC, or `None` if there has been none."""
        if pipeline_metrics.last_save_time is not None:
            self.last_save_time = dt.datetime.fromtimestamp(pipeline_metrics.last_save_time, dt.UTC)
        self._root = root.plan
        self._start_time = start_time
        self._end_time = end_time
        self._is_async = not root.context.blocking
        self._inputs: dict[str, list[StageMetrics]] = {}
        for metrics in pipeline_metrics.rows.values():
            self._inputs.setdefault(get_consumer_prefix(metrics.prefix), []).append(metrics)
        self._stage_metrics = list(self._walk_metrics(get_consumer_prefix(root.prefix)))
        running: dict[StageMetrics | None, list[Stage]] = {}
        for stage in root.walk():
            if not stage.is_substage:
                running.setdefault(stage.metrics, []).append(stage)
        self.stages = [
            self._create_stage_stats(metrics, running.get(metrics, []))
            for metrics in self._stage_metrics
        ]
        self.bottleneck = self._find_bottleneck()

    def _walk_metrics(self, prefix: str) -> Iterator[StageMetrics]:
        for metrics in self._inputs.get(prefix, ()):
            yield metrics
            yield from self._walk_metrics(metrics.prefix)

    def _iter_inputs(self, metrics: StageMetrics) -> Iterator[StageMetrics]:
        """Yield the stage's inputs. An input that a fast path bypasses is replaced by its own."""
        for source in self._inputs.get(metrics.prefix, ()):
            yield from [source] if source.polled else self._iter_inputs(source)

    def _get_consumer_seconds(self, metrics: StageMetrics) -> float:
        """Return the seconds that the consumer has spent polling and awaiting the stage."""
        return metrics.polled + sum(
            metrics.get_wait_seconds(self._end_time, own=is_own) for is_own in (True, False)
        )

    def _compute_times(self, metrics: StageMetrics) -> StageTimes:
        sources = list(self._iter_inputs(metrics))
        blocked = metrics.get_wait_seconds(self._end_time, own=True)
        inline = sum(source.polled for source in sources if source.is_inline)
        computing = max(0, metrics.polled + metrics.substage_timer.polled - inline)
        waiting = metrics.call_seconds + metrics.substage_timer.get_wait_seconds(
            self._end_time, own=True
        )
        for_input = sum(map(self._get_consumer_seconds, sources))
        if metrics.substage_timer.polled or not all(source.is_inline for source in sources):
            return StageTimes(computing, waiting, for_input, max(0, blocked - for_input))
        return StageTimes(computing, waiting + blocked, for_input, 0)

    def _create_stage_stats(self, metrics: StageMetrics, stages: list[Stage]) -> StageStats:
        times = self._compute_times(metrics)
        buffers = [list(stage.get_buffered_elements()) for stage in stages]
        watermarks = [time for stage in stages if (time := stage.get_watermark()) is not None]
        return StageStats(
            prefix=metrics.prefix,
            label=metrics.plan.get_label(),
            elements=metrics.elements,
            errors=metrics.errors,
            retries=metrics.retries,
            own_seconds=times.computing + times.waiting,
            input_seconds=times.for_input,
            buffered=sum(map(len, buffers)),
            buffered_bytes=allocated_bytes(buffers),
            settings=stages[0].get_runtime_settings() if stages else dict(metrics.settings),
            late=metrics.late_count,
            dropped=metrics.drop_count,
            watermark=min(watermarks, default=None),
        )

    def _find_bottleneck(self) -> Bottleneck:
        seconds = self.seconds or 1
        last = self._stage_metrics[0]
        body = max(0, 1 - self._get_consumer_seconds(last) / seconds) if last.elements else 0
        if body > 1 - NEGLIGIBLE_WAIT_SHARE:
            return Bottleneck(None, None, body, "the pipeline keeps up with it")
        pairs = zip(self.stages, self._stage_metrics, strict=True)
        stage, metrics = max(pairs, key=lambda pair: self._get_busy_seconds(*pair))
        share = min(1, self._get_busy_seconds(stage, metrics) / seconds)
        alternates_with_body = body > NEGLIGIBLE_WAIT_SHARE and share < 1 - NEGLIGIBLE_WAIT_SHARE
        overlap_advice = (
            recommend_overlap(self._root, self._is_async) if alternates_with_body else []
        )
        if body > share:
            return Bottleneck(None, None, body, "; ".join(["make it quicker", *overlap_advice]))
        values = (getattr(metrics.plan, field.name) for field in metrics.plan.fields)
        defaults = [field.default for field in metrics.plan.fields if callable(field.default)]
        function = next(
            (get_function_name(v) for v in values if callable(v) and v not in defaults), None
        )
        advice = recommend_tuning(
            metrics, self._compute_times(metrics), stage.settings.get("concurrency"), function
        )
        return Bottleneck(stage, function, share, "; ".join([advice, *overlap_advice]))

    def _get_busy_seconds(self, stage: StageStats, metrics: StageMetrics) -> float:
        """Return the stage's busy seconds. Waits are divided among concurrent calls and slots."""
        parallel_slots = math.prod(
            other.settings.get("concurrency", 1)
            for other in self.stages
            if stage.prefix.startswith(f"{other.prefix}[")
        )
        times = self._compute_times(metrics)
        concurrency = stage.settings.get("concurrency", 1)
        waits = max(times.waiting / concurrency, times.for_workers) / min(
            parallel_slots, metrics.slot_count
        )
        return float(times.computing + waits)

    def __len__(self) -> int:
        return len(self.stages)

    def __getitem__(self, index: int) -> StageStats:
        return self.stages[index]

    def __repr__(self) -> str:
        names = format_tree([(stage.prefix, truncate_label(stage.label)) for stage in self.stages])
        header = (
            "stage",
            "elements",
            "errors",
            "retries",
            "own",
            "input",
            "buffer",
            "bytes",
            "concurrency",
            "late",
            "dropped",
            "watermark",
        )
        rows = [
            (name, *_format_cells(stage)) for name, stage in zip(names, self.stages, strict=True)
        ]
        summary = f"Bottleneck after {format_duration(self.seconds)}: {self.bottleneck}"
        if self.last_save_time:
            summary += f"\nLast save: {self.last_save_time:%Y-%m-%d %H:%M:%S} UTC"
        return f"{format_table(header, rows)}\n{summary}"

    def write_trace(self, path: str | os.PathLike[str]) -> None:
        """Write each stage's latest steps, waits and calls, for Perfetto or chrome://tracing."""
        trace = {
            "traceEvents": build_trace_events(self._stage_metrics, self._start_time),
            "displayTimeUnit": "ms",
        }
        Path(path).write_text(json.dumps(trace), encoding="utf-8")


def _format_cells(stage: StageStats) -> list[str]:
    size = stage.settings.get("size")
    return [
        f"{stage.elements:,}",
        f"{stage.errors:,}" if stage.errors else "",
        f"{stage.retries:,}" if stage.retries else "",
        format_duration(stage.own_seconds),
        format_duration(stage.input_seconds) if stage.input_seconds else "",
        f"{stage.buffered:,}/{size:,}" if size else f"{stage.buffered:,}" if stage.buffered else "",
        format_bytes(stage.buffered_bytes) if stage.buffered_bytes else "",
        str(stage.settings.get("concurrency", "")),
        f"{stage.late:,}" if stage.late else "",
        f"{stage.dropped:,}" if stage.dropped else "",
        "" if stage.watermark is None else str(stage.watermark),
    ]
