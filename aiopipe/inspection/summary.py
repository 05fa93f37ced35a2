"""A summary of a checkpoint, computed without the pipeline's code."""

import re
from typing import Any

import msgpack

from aiopipe.checkpoint import blob
from aiopipe.inspection.formatting import (
    escape_control_characters,
    format_bytes,
    format_table,
    format_tree,
    get_consumer_prefix,
    truncate_label,
)

_MAX_VALUE_LENGTH = 60


def summarize_checkpoint(checkpoint: bytes) -> dict[str, Any]:
    """Return JSON-compatible data: the label, position counters and buffer of each stage."""
    contents = blob.unpack(checkpoint)
    job = None
    if isinstance(position := contents.state.get("Job:position"), bytes) and contents.pipeline:
        fields = {name: contents.state.get(f"Job:{name}") for name in ("records", "finished")}
        job = _abbreviate_dict({"writer": contents.pipeline[0]["label"], **fields})
        contents = blob.unpack(position)
    stages = {
        entry["stage"]: _create_row(entry["stage"], entry["label"]) for entry in contents.pipeline
    }
    for key, value in contents.state.items():
        if key.endswith(":inner") and blob.is_description(value):
            stages |= {
                entry["stage"]: _create_row(entry["stage"], entry["label"]) for entry in value
            }
    for key, value in contents.state.items():
        prefix, _, field = key.rpartition(":")
        if stage := stages.get(_get_operator_prefix(prefix)):
            stage["bytes"] += len(msgpack.packb(value))
            if type(value) in (int, bool) and prefix == stage["stage"]:
                stage["position"][field] = value
    for prefix, count in contents.buffered.items():
        if stage := stages.get(prefix):
            stage["buffered"] = count
    user_state, epoch = (contents.state.get(f"Iterator:{name}") for name in ("user_state", "epoch"))
    return {
        "bytes": len(checkpoint),
        "job": job,
        "epoch": epoch if type(epoch) is int else None,
        "user_state": _abbreviate_dict(user_state),
        "stages": _sort_in_preorder(stages),
    }


def format_summary(summary: dict[str, Any]) -> str:
    stages = summary["stages"]
    names = format_tree([(stage["stage"], truncate_label(stage["label"])) for stage in stages])
    rows = [
        (
            name,
            escape_control_characters(
                " ".join(f"{k}={v}" for k, v in stage["position"].items() if v is not False)
            ),
            f"{stage['buffered']:,}" if stage["buffered"] else "",
            format_bytes(stage["bytes"]),
        )
        for name, stage in zip(names, stages, strict=True)
    ]
    lines = [
        f"An aiopipe checkpoint of {format_bytes(summary['bytes'])}, in epoch {summary['epoch']}."
    ]
    lines += [
        escape_control_characters(f"{name}: {summary[name]}")
        for name in ("job", "user_state")
        if summary[name]
    ]
    return "\n".join(
        [*lines, "", format_table(("stage", "position", "buffered", "bytes"), rows, left=2)]
    )


def _create_row(prefix: str, label: str) -> dict[str, Any]:
    return {"stage": prefix, "label": label, "position": {}, "buffered": 0, "bytes": 0}


def _get_operator_prefix(prefix: str) -> str:
    """Return the prefix of the operator: `FlatMap[0]` is part of `FlatMap`."""
    return re.sub(r"(\[\d+\])+$", "", prefix)


def _sort_in_preorder(stages: dict[str, dict[str, Any]]) -> list[dict[str, Any]]:
    inputs: dict[str, list[str]] = {}
    for prefix in stages:
        inputs.setdefault(get_consumer_prefix(prefix), []).append(prefix)
    ordered = []
    stack = inputs.pop("Iterator", [])[::-1]
    while stack:
        prefix = stack.pop()
        ordered.append(stages[prefix])
        stack += inputs.pop(prefix, [])[::-1]
    return ordered


def _abbreviate_dict(user_state: Any) -> dict[str, Any]:
    """Keep short numbers and strings, and replace any other value by its type."""
    if not isinstance(user_state, dict) or "$" in user_state:
        return {}
    return {str(key): _abbreviate_value(value) for key, value in user_state.items()}


def _abbreviate_value(value: Any) -> Any:
    if type(value) is float and value - value != 0:
        return repr(value)  # JSON has no NaN or infinity.
    if value is None or (
        type(value) in (int, float, bool, str) and len(str(value)) <= _MAX_VALUE_LENGTH
    ):
        return value
    return f"<{value['$'] if isinstance(value, dict) and '$' in value else type(value).__name__}>"
