"""The base of stages that have several inputs open concurrently."""

import functools
from typing import Any

from aiopipe.core.plan import Plan
from aiopipe.core.stage import Stage
from aiopipe.planning.one_shot import BranchSources


class BranchingStage(Stage):
    """Rejects an inner dataset of one input that reads a one-shot source of another input."""

    _branch_sources: BranchSources | None = None

    def open(self, plan: Plan, under: str = "", **changes: Any) -> Stage:
        if self._branch_sources is None:
            self._branch_sources = BranchSources(self.plan.method)
        validator = functools.partial(self._branch_sources.register_plan, len(self.inputs))
        validator(plan)
        validators = (*self.config.inner_validators, validator)
        return super().open(plan, under, inner_validators=validators, **changes)
