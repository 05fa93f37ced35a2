"""Export of recorded spans as Chrome trace events, for Perfetto and chrome://tracing."""

import heapq
from collections.abc import Iterable, Iterator
from typing import Any

from aiopipe.core.metrics import StageMetrics


def build_trace_events(
    stage_metrics: Iterable[StageMetrics], origin: float
) -> list[dict[str, Any]]:
    """Return the events, on tracks for each task's steps, its waits, and each call slot."""
    events: list[dict[str, Any]] = []
    tracks: dict[Any, int] = {}

    def add_span(
        track: Any, track_name: str, name: str, kind: str, start_time: float, end_time: float
    ) -> None:
        if track not in tracks:
            tracks[track] = len(tracks) + 1
            metadata = {"ph": "M", "pid": 1, "tid": tracks[track]}
            events.append({**metadata, "name": "thread_name", "args": {"name": track_name}})
        # Rounding each end, and not the length, keeps a nested span inside its parent.
        start, end = (round((timestamp - origin) * 1e9) for timestamp in (start_time, end_time))
        span = {
            "ph": "X",
            "pid": 1,
            "tid": tracks[track],
            "ts": start / 1e3,
            "dur": (end - start) / 1e3,
        }
        events.append({**span, "name": name, "cat": kind})

    for metrics in stage_metrics:
        label = metrics.plan.get_label()
        for start_time, end_time, context_id in (*metrics.steps, *metrics.substage_timer.steps):
            add_span(context_id, f"up to {label}", label, "step", start_time, end_time)
        for start_time, end_time, context_id in (*metrics.waits, *metrics.substage_timer.waits):
            add_span(
                (context_id, "waits"),
                f"waits at {label}",
                f"waiting for {label}",
                "wait",
                start_time,
                end_time,
            )
        for slot, start_time, end_time in _assign_slots(metrics.calls):
            add_span((metrics, slot), f"calls of {label}", label, "call", start_time, end_time)
    return [{"ph": "M", "pid": 1, "name": "process_name", "args": {"name": "aiopipe"}}, *events]


def _assign_slots(spans: Iterable[tuple[float, float]]) -> Iterator[tuple[int, float, float]]:
    """Assign each span a slot, such that the spans in one slot never overlap."""
    slot_end_times: list[tuple[float, int]] = []
    for start_time, end_time in sorted(spans):
        slot = (
            heapq.heappop(slot_end_times)[1]
            if slot_end_times and slot_end_times[0][0] <= start_time
            else len(slot_end_times)
        )
        heapq.heappush(slot_end_times, (end_time, slot))
        yield slot, start_time, end_time
