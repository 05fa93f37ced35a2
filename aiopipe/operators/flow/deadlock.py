"""Deadlock detection for `tee`, on the wait-for graph of the poll contexts.

A full queue is backpressure if its branch has a task of its own that continues. It is a deadlock if
that task, or one that it must feed, waits for nothing but branches whose queues are empty.
"""

from collections.abc import Container

from aiopipe.core.runtime import PollContext
from aiopipe.core.stage import Stage


def is_starved_by(empty_branches: Container[object], branch: Stage, root: Stage) -> bool:
    """Return whether `branch` cannot be read until one of `empty_branches` has an element."""
    consumers = {source: stage for stage in root.walk() for source in stage.inputs}
    stage: Stage | None = branch
    while stage is not None:
        # A context that awaits nothing is waiting for capacity, so its consumer decides.
        if stage.context.awaited is not None:
            return _is_blocked_on(empty_branches, stage.context)
        stage = consumers.get(stage)
    return False


def _is_blocked_on(empty_branches: Container[object], context: PollContext) -> bool:
    awaited = context.awaited
    if not isinstance(awaited, Stage):  # A call, a read of a file, or no wait at all.
        return False
    if awaited in empty_branches:
        return True
    if not awaited.waits_on_loop and awaited.ready():
        return False
    input_contexts = {source.context for source in awaited.get_awaited_inputs()} - {context}
    open_contexts = [other for other in input_contexts if not other.has_ended]
    return bool(open_contexts) and all(
        _is_blocked_on(empty_branches, other) for other in open_contexts
    )
