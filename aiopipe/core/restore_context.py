"""The context of a restore, for decoding values that are saved as references to a source."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

from aiopipe.core.plan import Plan, walk_plan

_RESTORING_PLAN: ContextVar[tuple[Plan, str] | None] = ContextVar("aiopipe restoring", default=None)


@contextlib.contextmanager
def decoding_for(plan: Plan, consumer: str) -> Iterator[None]:
    """Decode the state of `plan`'s stage, whose consumer has the prefix `consumer`."""
    token = _RESTORING_PLAN.set((plan, consumer))
    try:
        yield
    finally:
        _RESTORING_PLAN.reset(token)


def get_upstream_plan(prefix: str) -> Plan | None:
    """Return the plan at `prefix` if it feeds the stage whose state is being decoded."""
    restoring = _RESTORING_PLAN.get()
    if restoring is None:
        return None
    plan, consumer = restoring
    return dict(walk_plan(plan, consumer)).get(prefix)
