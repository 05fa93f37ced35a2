"""`flat_map`: concatenates the streams that a function returns for the input elements."""

import math
from collections.abc import Callable, Iterator
from typing import Any

from aiopipe.core.block_stage import BlockResult
from aiopipe.core.driver import PENDING
from aiopipe.core.expanding_stage import LOADED, ExpandingStage
from aiopipe.core.introspection import is_stateful
from aiopipe.core.plan import Plan
from aiopipe.core.properties import Partitioning, Properties
from aiopipe.core.stage import Stage
from aiopipe.core.validators import argument, dataset, function
from aiopipe.indexing.blocks import ColumnBlock
from aiopipe.operators.combine.inner_stream import InnerStreamStage

_MAX_UNSLICED_LENGTH = 8  # A list of up to this length is yielded within the input's time slice.


class FlatMap(Plan):
    name = graph_name = "FlatMap"

    input: Plan = argument(dataset)
    fn: Callable[[Any], Any] = argument(function)

    def get_properties(self) -> Properties:
        return Properties(
            partitioning=Partitioning.REGROUP,
            is_elementwise=not is_stateful(self.fn),
            inner_function_field="fn",
        )

    def stage(self) -> type[Stage]:
        return FlatMapStage


class FlatMapStage(ExpandingStage):
    plan: FlatMap
    _returns_arrays = True
    """Whether every nonempty stream that a block read has opened was a numeric array."""

    def start(self) -> None:
        super().start()
        self.stream = InnerStreamStage(self.plan, self.config, self.restoring, f"{self.prefix}[0]")
        self.stream.origin = self.input
        self.inputs.append(self.stream)

    def poll(self) -> Iterator[Any]:
        stream = self.stream
        elements = stream.elements
        call_function = stream.call_function
        pop_element = elements.popleft
        yield from self.finish_load()
        if stream.array is not None:
            elements.extend(stream.array)
            stream.array = None
        yield from stream.poll()
        yield from self.drain(elements)
        for element in self.input.poll():
            if element is PENDING:
                yield PENDING
                continue
            stream.input_index += 1
            if iterator := call_function(element):
                yield from iterator
            if len(elements) > _MAX_UNSLICED_LENGTH:
                yield from self.drain(elements)
            while elements:
                yield pop_element()

    def iter_loads(self) -> Iterator[Any]:
        stream = self.stream
        if stream.elements or stream.saved_input:
            yield None
        for element in self.input.poll():
            if element is PENDING:
                yield PENDING
                continue
            stream.input_index += 1
            yield from stream.call_function(element, True) or ()
            if stream.elements or stream.saved_input:
                self._returns_arrays = False
                yield None
            elif stream.array is not None and len(stream.array):
                yield LOADED
            stream.array = None

    def can_read_blocks(self) -> bool:
        return self._returns_arrays

    def read_block(self, max_count: int) -> BlockResult:
        stream = self.stream
        if stream.array is None and (result := self.load_rows()) is not LOADED:
            return result  # type: ignore[no-any-return]
        array = stream.array
        stream.array = array[max_count:] if len(array) > max_count else None
        return ColumnBlock(array, slice(max_count), min(max_count, len(array)))

    def propagate_demand(self, min_count: float, max_count: float) -> None:
        self.stream.propagate_demand(min_count, max_count)
        self.input.propagate_demand(math.inf if min_count == math.inf else 1, math.inf)
