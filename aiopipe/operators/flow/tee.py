"""The plans of `tee`, and the stages that connect its branches to one `TeeStage`.

`dataset.tee()` returns a `TeeBranch` over one `Tee` for each branch. An operator that joins
branches is wrapped in a `TeeScope`, whose stage owns the `TeeStage` and passes it down in the
`StageConfig`. The shared stage therefore lives exactly as long as the join.
"""

import asyncio
import functools
from collections.abc import Iterable, Iterator
from typing import Any, Self

from aiopipe.core.cardinality import Cardinality
from aiopipe.core.plan import Plan, iter_plans
from aiopipe.core.properties import Properties
from aiopipe.core.stage import Stage
from aiopipe.core.validators import argument, at_least, dataset, natural, positive
from aiopipe.operators.flow.tee_buffer import TeeStage
from aiopipe.planning.tee_analysis import find_joined_tees, walk_unique


class _PassThroughPlan(Plan):
    input: Plan = argument(dataset)

    def cardinality(self) -> Cardinality:
        return self.input.cardinality()

    def element_spec(self) -> Any:
        return self.input.element_spec()

    def get_properties(self) -> Properties:
        return Properties(is_positional=True)


class _TeeIdentity:
    """A token that is compared by identity, and can be referenced weakly."""


class Tee(_PassThroughPlan):
    name = graph_name = "Tee"

    count: int = argument(at_least(2), default=2)
    max_buffer: int = argument(positive, default=1024, tuning=True)

    @functools.cached_property
    def tee_identity(self) -> _TeeIdentity:
        return _TeeIdentity()

    def replace_inputs(self, inputs: Iterable[Plan], **changes: Any) -> Self:
        # A rewrite of the plan tree makes one copy for each branch, and they must remain one tee.
        copy = super().replace_inputs(inputs, **changes)
        vars(copy)["tee_identity"] = self.tee_identity
        return copy

    def stage(self) -> type[Stage]:
        return TeeStage


class TeeBranch(_PassThroughPlan):
    name = graph_name = "TeeBranch"
    method = "branch"

    input: Tee = argument(dataset)
    index: int = argument(natural)

    def validate_arguments(self) -> None:
        if self.input.tee_identity is None or self.index >= self.input.count:
            raise ValueError(f"{self.input.get_label()} has no branch {self.index}")

    def stage(self) -> type[Stage]:
        return TeeBranchStage


class TeeScope(_PassThroughPlan):
    name = graph_name = "TeeScope"
    method = "rejoin"

    def stage(self) -> type[Stage]:
        return TeeScopeStage


def make_branch_plans(source: Plan, count: int, max_buffer: int) -> list[Plan]:
    tee = Tee(source, count, max_buffer)
    return [TeeBranch(tee, index) for index in range(tee.count)]


def add_tee_scope(join: Plan) -> Plan:
    """Return `join`, inside a `TeeScope` if several of its inputs read one tee."""
    has_tee = any(plan.tee_identity is not None for plan in iter_plans(join))
    return TeeScope(join) if has_tee and find_joined_tees(join) else join


def _require_all_branches(tee: Tee, branch_count: int) -> None:
    """Reject a pipeline that would compete with another for the elements of a one-shot source."""
    if branch_count == tee.count:
        return
    for plan in iter_plans(tee):
        if plan.get_properties().one_shot_source is not None:
            raise ValueError(
                f"tee: the pipeline joins {branch_count} of count={tee.count} branches, but "
                f"{plan.get_label()} yields each element only once; join all branches in one "
                "pipeline, with zip, merge or join_asof"
            )


class TeeScopeStage(Stage):
    plan: TeeScope

    def open_inputs(self) -> None:
        join = self.plan.input
        tee_stages = dict(self.config.tee_stages or {})
        branches_by_tee: dict[Any, Any] = find_joined_tees(join, tee_stages)
        self.tee_stages: list[TeeStage] = []
        for prefix, plan in walk_unique(join, self.prefix):
            if branches := branches_by_tee.pop(plan.tee_identity, None):
                _require_all_branches(branches[0].input, len(branches))
                # The prefix is that of the first branch's input, where a walk of the plan has it.
                stage = self.open(plan, prefix.rpartition("::")[0], tee_stages=tee_stages)
                assert isinstance(stage, TeeStage)
                stage.set_consumers(self, [branch.index for branch in branches])
                tee_stages[plan.tee_identity] = stage
                self.tee_stages.append(stage)
        self.open(join, tee_stages=tee_stages)

    def poll(self) -> Iterator[Any]:
        # A branch must not start the workers: its event loop may stop before the other branches.
        while self.worker_loop is None:
            yield self.mark_blocked()
        yield from self.input.poll()

    def wake(self, loop: asyncio.AbstractEventLoop) -> None:
        if self.worker_loop is None and not self.closed:
            self.worker_loop = loop
            for stage in self.tee_stages:
                stage.start_workers(loop)

    def ready(self) -> object:
        return True

    def propagate_demand(self, min_count: float, max_count: float) -> None:
        self.input.propagate_demand(min_count, max_count)

    def close(self) -> None:
        for stage in self.tee_stages:
            stage.is_closing = True
        super().close()


class TeeBranchStage(Stage):
    """Reads a queue of the shared `TeeStage`, or the input itself if no other branch is joined."""

    plan: TeeBranch
    uses_demand = True
    tee: TeeStage | None = None

    def open_inputs(self) -> None:
        tee = self.plan.input
        self.tee = (self.config.tee_stages or {}).get(tee.tee_identity)
        if self.tee is None:
            _require_all_branches(tee, 1)
            self.open(tee.input)
        else:
            self.queue = self.tee.open_queue(self.plan.index, self)
            self.notifier = self.tee.notifier

    def poll(self) -> Iterator[Any]:
        return self.input.poll() if self.tee is None else self.queue.poll(self)

    def propagate_demand(self, min_count: float, max_count: float) -> None:
        if self.tee is None:
            self.input.propagate_demand(min_count, max_count)
        else:
            self.queue.max_demand = max_count

    def wake(self, loop: asyncio.AbstractEventLoop) -> None:
        self.queue.request_elements()

    def ready(self) -> object:
        return self.queue.is_readable()

    def get_awaited_inputs(self) -> list[Stage]:
        return self.tee.inputs if self.tee else self.inputs

    def describe_position(self) -> str | None:
        if self.tee is None:
            return self.input.describe_position()
        return f"element {self.queue.buffer.position - 1} of {self.tee.label}"

    def release(self) -> None:
        if self.tee:
            self.queue.close()
