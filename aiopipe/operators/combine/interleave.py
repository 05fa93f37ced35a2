"""`interleave`: yields blocks from several inner streams in round-robin order."""

from collections.abc import Callable
from typing import Any

from aiopipe.core.change_rules import CONTINUES_AFTER_END
from aiopipe.core.plan import Plan
from aiopipe.core.properties import Order, Partitioning, Properties, TuningOptions
from aiopipe.core.randomness import declare_timing_dependent_slots
from aiopipe.core.stage import Stage
from aiopipe.core.validators import argument, boolean, dataset, function, optional, positive
from aiopipe.execution.autotuner import Concurrency, check_concurrency
from aiopipe.operators.combine.concurrent_interleave import ConcurrentInterleaveStage
from aiopipe.operators.combine.interleave_stage import InterleaveStage


@declare_timing_dependent_slots
class Interleave(Plan):
    name = graph_name = "Interleave"
    change_rules = CONTINUES_AFTER_END
    tuning_options = TuningOptions.CONCURRENCY

    input: Plan = argument(dataset)
    fn: Callable[[Any], Any] = argument(function)
    cycle_length: int = argument(positive)
    block_length: int = argument(positive, default=1)
    concurrency: Concurrency | None = argument(
        optional(check_concurrency), default=None, tuning=True
    )
    ordered: bool = argument(boolean, default=True)

    def get_properties(self) -> Properties:
        return Properties(
            partitioning=Partitioning.REGROUP,
            order=Order.DETERMINISTIC if self.ordered else Order.ARRIVAL,
            inner_function_field="fn",
        )

    def stage(self) -> type[Stage]:
        return ConcurrentInterleaveStage if self.concurrency else InterleaveStage
