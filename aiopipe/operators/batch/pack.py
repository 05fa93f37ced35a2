"""`pack`: sequence packing into rows of fixed length."""

import math
from collections.abc import Iterator
from operator import ge, sub
from typing import Any

from aiopipe.checkpoint.size_limits import check_size_limit, iter_nested_values
from aiopipe.core.cardinality import UNKNOWN, Cardinality
from aiopipe.core.driver import PENDING
from aiopipe.core.plan import Plan
from aiopipe.core.properties import Partitioning, Properties
from aiopipe.core.stage import Stage
from aiopipe.core.validators import argument, boolean, dataset, one_of, optional, positive
from aiopipe.elements.packing import PackLayout, Segment, get_packed_spec
from aiopipe.operators.batch.pad import check_padding_value, check_per_leaf

DEFAULT_BINS = 32


class Pack(Plan):
    name = graph_name = "Pack"

    input: Plan = argument(dataset)
    length: Any = argument(check_per_leaf(positive))
    strategy: str = argument(one_of("split", "first_fit"), default="split")
    value: Any = argument(check_per_leaf(check_padding_value), default=0)
    drop_remainder: bool = argument(boolean, default=False)
    bins: int | None = argument(optional(positive), default=None)
    truncate: bool = argument(boolean, default=False)
    max_segments: int | None = argument(optional(positive), default=None)

    def validate_arguments(self) -> None:
        unused_fields = ("bins", "truncate") if self.strategy == "split" else ("drop_remainder",)
        for name in unused_fields:
            if value := getattr(self, name):
                raise ValueError(
                    f"pack: {name} has no meaning with strategy={self.strategy!r}, got {value}"
                )

    def cardinality(self) -> Cardinality:
        return 0 if self.input.cardinality() == 0 else UNKNOWN

    def element_spec(self) -> Any:
        return get_packed_spec(self.input.element_spec(), self.length)

    def get_properties(self) -> Properties:
        return Properties(partitioning=Partitioning.REGROUP)

    def stage(self) -> type[Stage]:
        return SplitPackStage if self.strategy == "split" else FirstFitStage


class _Bin:
    """The segments of an incomplete row, and the free space in each packed leaf."""

    __slots__ = ("free_sizes", "segments")

    def __init__(self, layout: PackLayout) -> None:
        self.segments: list[Segment] = []
        self.free_sizes = layout.lengths

    def add_segment(self, segment: Segment, sizes: list[int]) -> None:
        self.segments.append(segment)
        self.free_sizes = list(map(sub, self.free_sizes, sizes, strict=True))


class _PackStage(Stage):
    plan: Pack
    layout: PackLayout

    def start(self) -> None:
        self.bins: list[_Bin] = []
        """Oldest first."""
        self.pending_segment: Segment | None = None
        """The segment that has been read but is not in a bin yet."""
        self.has_layout = False
        example = self.read_saved_field("layout", [])
        bins = self.read_saved_field("bins", [])
        pending_segment = self.read_saved_field("waiting", None)
        self.check_restored_state(
            example or (not bins and pending_segment is None),
            "layout",
            "an example element",
            example,
        )
        check_size_limit(iter_nested_values([example, bins, pending_segment]))
        try:
            if example:
                self._restore_bins(example[0], bins, pending_segment)
        except TypeError, ValueError, LookupError:
            self.check_restored_state(False, "bins", "segments that match the layout", bins)

    def _restore_bins(self, example: Any, bins: list[Any], pending_segment: Any) -> None:
        self._create_layout(example)
        for segments in bins:
            bin = _Bin(self.layout)
            self.bins.append(bin)
            for segment in map(self.layout.validate_segment, segments):
                bin.add_segment(segment, self._get_sizes(segment))
            self.check_restored_state(
                bin.segments and min(bin.free_sizes) >= 0,
                "bins",
                "nonempty bins that fit in a row",
                segments,
            )
        self.pending_segment = (
            None if pending_segment is None else self.layout.validate_segment(pending_segment)
        )

    def _create_layout(self, example: Any) -> None:
        self.layout = PackLayout(example, self.plan.length, self.plan.value)
        self.has_layout = True

    def get_state(self) -> dict[str, Any]:
        return {
            "layout": [self.layout.create_example()] if self.has_layout else [],
            "bins": [bin.segments for bin in self.bins],
            "waiting": self.pending_segment,
        }

    def _get_sizes(self, segment: Segment) -> list[int]:
        return [len(segment[index]) for index in self.layout.packed]

    def poll(self) -> Iterator[Any]:
        yield from self._pack_pending_segment()
        for element in self.input.poll():
            if element is PENDING:
                yield PENDING
                continue
            try:
                if not self.has_layout:
                    self._create_layout(element)
                full_bin = self._pack_segment(self.layout.create_segment(element))
            except Exception as error:
                raise self.blame(error)
            if full_bin:
                yield self._pop_row(full_bin)
                yield from self._pack_pending_segment()
        if self.plan.drop_remainder:
            self.bins.clear()
        while self.bins:
            yield from self.next_slice()
            yield self._pop_row(self.bins[0])

    def _pack_pending_segment(self) -> Iterator[Any]:
        while self.pending_segment is not None:
            yield from self.next_slice()
            segment = self.pending_segment
            self.pending_segment = None
            if full_bin := self._pack_segment(segment):
                yield self._pop_row(full_bin)

    def _pack_segment(self, segment: Segment) -> _Bin | None:
        """Add `segment` to a bin, and any excess to `pending_segment`. Return a full bin."""
        raise NotImplementedError

    def _slice_segment(self, segment: Segment, slices: list[slice]) -> Segment:
        sliced = segment.copy()
        for index, leaf_slice in zip(self.layout.packed, slices, strict=True):
            sliced[index] = sliced[index][leaf_slice]
        return sliced

    def _pop_row(self, bin: _Bin) -> Any:
        self.bins.remove(bin)
        return self.layout.build_row(bin.segments)

    def propagate_demand(self, min_count: float, max_count: float) -> None:
        self.input.propagate_demand(math.inf if min_count == math.inf else 1, math.inf)


class SplitPackStage(_PackStage):
    def _pack_segment(self, segment: Segment) -> _Bin | None:
        sizes = self._get_sizes(segment)
        if not any(sizes):
            return None
        if not self.bins:
            self.bins.append(_Bin(self.layout))
        bin = self.bins[0]
        if not all(map(ge, bin.free_sizes, sizes, strict=True)):
            self.pending_segment = self._slice_segment(
                segment, [slice(free_size, None) for free_size in bin.free_sizes]
            )
            segment = self._slice_segment(segment, list(map(slice, bin.free_sizes)))
            sizes = self._get_sizes(segment)
        bin.add_segment(segment, sizes)
        return bin if 0 in bin.free_sizes or len(bin.segments) == self.plan.max_segments else None


class FirstFitStage(_PackStage):
    def _pack_segment(self, segment: Segment) -> _Bin | None:
        sizes = self._get_sizes(segment)
        lengths = self.layout.lengths
        if not any(sizes):
            return None
        first_size = sizes[0]
        for bin in self.bins:
            if bin.free_sizes[0] >= first_size and all(map(ge, bin.free_sizes, sizes, strict=True)):
                break
        else:
            if not all(map(ge, lengths, sizes, strict=True)):
                return self._pack_segment(self._truncate_segment(segment, sizes))
            if len(self.bins) >= (self.plan.bins or DEFAULT_BINS):
                self.pending_segment = segment
                free_totals = [sum(bin.free_sizes) for bin in self.bins]
                return self.bins[free_totals.index(min(free_totals))]
            bin = _Bin(self.layout)
            self.bins.append(bin)
        bin.add_segment(segment, sizes)
        return bin if 0 in bin.free_sizes or len(bin.segments) == self.plan.max_segments else None

    def _truncate_segment(self, segment: Segment, sizes: list[int]) -> Segment:
        lengths = self.layout.lengths
        if not self.plan.truncate:
            leaf_index = list(map(ge, lengths, sizes, strict=True)).index(False)
            raise ValueError(
                f"cannot pack {self.layout.get_packed_path(leaf_index)}: its length is "
                f"{sizes[leaf_index]}, and a row's is {lengths[leaf_index]}; "
                "pass truncate=True, or use strategy='split'"
            )
        return self._slice_segment(segment, list(map(slice, lengths)))
