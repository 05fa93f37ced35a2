"""A diff of the operator calls of two pipelines, for error messages."""

import difflib
import itertools
from collections.abc import Iterator

from aiopipe.checkpoint.blob import PipelineDescription
from aiopipe.planning.alignment import SavedNode, StructureMismatchError, parse_description

_MAX_LINE_COUNT = 40
_MAX_LINE_LENGTH = 160
_CONTEXT_LINE_COUNT = 5


def format_pipeline_diff(saved: PipelineDescription, current: PipelineDescription) -> str:
    """Return a unified diff of the calls, sources first, or "" if their text is equal."""
    try:
        saved_calls = list(_iter_calls(parse_description(saved), ""))
    except StructureMismatchError:
        return ""
    calls = list(_iter_calls(parse_description(current), ""))
    diff = difflib.unified_diff(
        saved_calls, calls, "checkpoint", "this pipeline", n=_CONTEXT_LINE_COUNT, lineterm=""
    )
    lines = [
        "  ..." if line.startswith("@@") else line[:_MAX_LINE_LENGTH]
        for line in itertools.islice(diff, _MAX_LINE_COUNT)
    ]
    del lines[2:3]  # The first hunk needs no separator.
    return "\n".join(lines)


def _iter_calls(node: SavedNode, indent: str) -> Iterator[str]:
    """Yield a line for each operator. The inputs of one that has several are indented."""
    for source in node.inputs:
        yield from _iter_calls(source, indent + "    " * (len(node.inputs) > 1))
    yield f" {indent}{'.' if len(node.inputs) == 1 else ''}{node.label}"
