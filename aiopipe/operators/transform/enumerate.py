"""`enumerate`: pairs each element with its index."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from aiopipe.core.block_stage import TableStage
from aiopipe.core.cardinality import Cardinality
from aiopipe.core.change_rules import CONTINUES_AFTER_END
from aiopipe.core.driver import PENDING
from aiopipe.core.plan import AccessLevel, Plan, StageFactory
from aiopipe.core.properties import Properties
from aiopipe.core.stage import Stage, saved
from aiopipe.core.stage_config import StageConfig
from aiopipe.core.validators import argument, dataset, integer
from aiopipe.elements.spec import Spec
from aiopipe.indexing.table import Table
from aiopipe.operators.combine.zip import ZipTable
from aiopipe.sources.arrays import stores_arrays
from aiopipe.sources.indexed import RangeTable


class Enumerate(Plan):
    name = graph_name = "Enumerate"
    change_rules = CONTINUES_AFTER_END

    input: Plan = argument(dataset)
    start: int = argument(integer, default=0)

    def cardinality(self) -> Cardinality:
        return self.input.cardinality()

    def element_spec(self) -> Any:
        return Spec(np.int64, ()), self.input.element_spec()

    def get_access_level(self) -> AccessLevel:
        return self.input.get_access_level()

    def create_table(self, config: StageConfig) -> Table:
        return ZipTable(
            [RangeTable(self.start, 1, self.get_known_length()), *self.create_input_tables(config)]
        )

    def get_properties(self) -> Properties:
        return Properties(is_positional=True)

    def stage(self) -> StageFactory:
        return TableStage if stores_arrays(self) else EnumerateStage


class EnumerateStage(Stage):
    plan: Enumerate
    position: int = saved(0, key="position")
    """The next read position in the index map. A failed element advances it too."""

    def poll(self) -> Iterator[Any]:
        step = self.config.index_map.read_index
        start = self.plan.start
        try:
            for element in self.input.poll():
                if element is PENDING:
                    yield PENDING
                else:
                    self.position, index = step(self.position)
                    yield start + index, element
        except Exception:
            self.position, _ = step(self.position)
            raise

    def propagate_demand(self, min_count: float, max_count: float) -> None:
        self.input.propagate_demand(min_count, max_count)
