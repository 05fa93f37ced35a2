"""`zip`: combines one element of each input into a tuple."""

from collections.abc import Iterator
from typing import Any

from aiopipe.core.block_stage import TableStage
from aiopipe.core.cardinality import INFINITE, UNKNOWN, Cardinality
from aiopipe.core.change_rules import ChangeRules
from aiopipe.core.driver import END, PENDING
from aiopipe.core.plan import AccessLevel, Plan, StageFactory, has_live_source
from aiopipe.core.properties import Partitioning, Properties, Termination
from aiopipe.core.stage import saved
from aiopipe.core.stage_config import StageConfig
from aiopipe.core.validators import argument, dataset, each
from aiopipe.elements.failure import Failure
from aiopipe.indexing.index_map import IDENTITY_INDEX_MAP, Indices, make_index_range
from aiopipe.indexing.table import MappedTable, Table
from aiopipe.operators.combine.branching_stage import BranchingStage
from aiopipe.planning.split_validation import validate_aligned_inputs
from aiopipe.sources.arrays import stores_arrays


class Zip(Plan):
    name = graph_name = "Zip"
    change_rules = ChangeRules(requires_fixed_indices=True)

    datasets: tuple[Plan, ...] = argument(each(dataset))

    def validate_arguments(self) -> None:
        if not self.datasets:
            raise ValueError("zip: datasets must hold at least one dataset, got none")
        validate_aligned_inputs(self)

    def cardinality(self) -> Cardinality:
        counts = [plan.cardinality() for plan in self.datasets]
        if UNKNOWN in counts and 0 not in counts:
            return UNKNOWN
        return min((count for count in counts if isinstance(count, int)), default=INFINITE)

    def element_spec(self) -> Any:
        return tuple(plan.element_spec() for plan in self.datasets)

    def get_access_level(self) -> AccessLevel:
        return min(plan.get_access_level() for plan in self.datasets)

    def create_table(self, config: StageConfig) -> Table:
        return ZipTable(self.create_input_tables(config))

    def get_properties(self) -> Properties:
        return Properties(
            partitioning=Partitioning.BY_INDEX,
            is_positional=True,
            element_inputs=(),
            termination=Termination.ANY_INPUT,
        )

    def stage(self) -> StageFactory:
        return TableStage if stores_arrays(self) else ZipStage


class ZipTable(Table):
    def __init__(self, tables: list[Table]) -> None:
        self._tables = tables
        self.is_stackable = all(table.is_stackable for table in tables)
        self.is_numeric = all(table.is_numeric for table in tables)

    def read_rows(self, indices: Indices) -> Iterator[Any]:
        return zip(*[table.read_rows(indices) for table in self._tables], strict=True)

    def read_columns(self, indices: Indices) -> Any:
        return tuple([table.read_columns(indices) for table in self._tables])

    def resolve_indices(self, indices: Indices) -> tuple[Table, Indices]:
        resolved = [table.resolve_indices(indices) for table in self._tables]
        if all(inner is indices for _, inner in resolved):
            return self, indices
        tables: list[Table] = [MappedTable(table, inner.take) for table, inner in resolved]
        return ZipTable(tables), make_index_range(0, min(len(inner) for _, inner in resolved))

    def read_window(self, indices: Indices) -> Any:
        return tuple([table.read_window(indices) for table in self._tables])

    def read_windows(self, starts: Indices, size: int, stride: int) -> Any:
        return tuple([table.read_windows(starts, size, stride) for table in self._tables])


class ZipStage(BranchingStage):
    plan: Zip
    row: list[Any] = saved([], key="row")
    """The elements and errors of the incomplete row."""
    position: int = saved(0, key="position")
    """The number of completed rows."""
    has_ended: bool = saved(False, key="ended")
    """Whether an input has ended. All inputs are then closed."""

    def open_inputs(self) -> None:
        is_valid = len(self.row) < len(self.plan.datasets)
        self.check_restored_state(is_valid, "row", "shorter than datasets", self.row)
        # If the length is known, no input is read for a row that cannot be completed.
        indexed = [
            plan for plan in self.plan.datasets if plan.get_access_level() >= AccessLevel.INDEXED
        ]
        lengths = [length for plan in indexed if (length := plan.get_known_length()) is not None]
        self.max_position = (
            min(lengths) if lengths and self.config.index_map is IDENTITY_INDEX_MAP else None
        )
        if not self.has_ended:
            super().open_inputs()

    def poll(self) -> Iterator[Any]:
        streams = [stage.outcomes() for stage in self.inputs]
        row = self.row
        width = len(self.inputs)
        while width and self.position != self.max_position:
            item = next(streams[len(row)], END)
            if item is END:
                if has_live_source(self.plan.datasets[len(row)]):
                    return  # A later run reads it again, and completes the row.
                break
            if item is PENDING:
                yield PENDING
                continue
            row.append(item)
            if len(row) == width:
                complete_row = tuple(row)
                row.clear()
                self.position += 1
                for item in complete_row:
                    if type(item) is Failure:
                        item.throw()
                yield complete_row
        self.has_ended = True
        row.clear()
        for stage in self.inputs[:]:
            self.close_input(stage)

    def describe_position(self) -> str | None:
        return self.inputs[0].describe_position() if self.inputs else None

    def propagate_demand(self, min_count: float, max_count: float) -> None:
        if self.max_position is not None:
            max_count = min(max_count, self.max_position - self.position)
        for index, stage in enumerate(self.inputs):
            is_in_row = index < len(self.row)
            # Any other input may end first, so only one more element is certain to be requested.
            stage.propagate_demand(1, max(1, max_count - is_in_row))
