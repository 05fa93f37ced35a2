"""`progress`: a tqdm bar.

It does not preserve indices: if `skip` or `shard` were pushed below it,
its count and total would change.
"""

import functools
from collections.abc import Iterator
from typing import Any

from aiopipe.core.change_rules import ChangeRules
from aiopipe.core.driver import PENDING
from aiopipe.core.plan import Plan
from aiopipe.core.properties import Partitioning, Properties
from aiopipe.core.stage import Stage, saved
from aiopipe.core.validators import argument, boolean, dataset, natural, optional, string
from aiopipe.operators.flow.index_forwarding import FORWARDING_KEY, ObservingPlan


@functools.cache
def get_bar_class() -> Any:
    """Return tqdm without its monitor thread and its process lock, which outlive the bar.

    The thread only sets `miniters`. The lock starts multiprocessing's resource tracker, which
    reports a leaked semaphore when a job is killed.
    """
    from tqdm.auto import tqdm
    from tqdm.std import TqdmDefaultWriteLock

    bar_class: Any = type("Bar", (tqdm,), {"monitor_interval": 0})
    bar_class.set_lock(TqdmDefaultWriteLock.th_lock)
    return bar_class


class Progress(ObservingPlan):
    name = graph_name = "Progress"
    change_rules = ChangeRules(
        placeholder_arguments={"options": {"disable": True}}, index_forwarding_key=FORWARDING_KEY
    )

    input: Plan = argument(dataset)
    description: str | None = argument(optional(string), default=None, tuning=True)
    total: int | None = argument(optional(natural), default=None, tuning=True)
    options: dict[str, Any] | None = argument(default=None, tuning=True)
    forwards_indices: bool = argument(boolean, default=False)

    def validate_arguments(self) -> None:
        reserved_options = {"iterable", "initial", "desc"}.intersection(self.options or ())
        if reserved_options:
            raise TypeError(
                f"progress: the bar's {min(reserved_options)} is set by progress itself"
            )

    def get_properties(self) -> Properties:
        return Properties(
            partitioning=Partitioning.BY_INDEX,
            preserves_indices=self.forwards_indices,
            preserves_sequence=True,
            is_positional=True,
        )

    def stage(self) -> type[Stage]:
        return ProgressStage


class ProgressStage(Stage):
    plan: Progress
    count: int = saved(0, key="count")
    """Includes failed elements, as the total does."""

    def start(self) -> None:
        self.bar: Any = None

    def poll(self) -> Iterator[Any]:
        if self.bar is None:
            self.bar = self._create_bar()
        bar = self.bar
        try:
            for element in self.input.poll():
                if element is not PENDING:
                    self.count += 1
                    bar.update()
                yield element
        except Exception:
            self.count += 1
            bar.update()
            raise
        bar.close()

    def _create_bar(self) -> Any:
        total = self.plan.total
        if total is None and not self.plan.forwards_indices:
            total = self.plan.get_known_length()
        # With tqdm's own `miniters`, a burst of restored results would freeze the bar for long.
        options = {"miniters": 1, **(self.plan.options or {})}
        try:
            return get_bar_class()(
                desc=self.plan.description, total=total, initial=self.count, **options
            )
        except Exception as error:
            raise self.set_fatal_error(error)

    def propagate_demand(self, min_count: float, max_count: float) -> None:
        self.input.propagate_demand(min_count, max_count)

    def release(self) -> None:
        if self.bar is not None:
            self.bar.close()
