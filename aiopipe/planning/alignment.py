"""Alignment: pairing the operators in a checkpoint's description with those of a pipeline.

Fixed operators must be the same in both. Between two of them lies a run of removable operators,
and each pair of runs is aligned by weighted longest common subsequence.
"""

import dataclasses
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from aiopipe.checkpoint.blob import PipelineDescription
from aiopipe.core.plan import Plan, make_input_prefix
from aiopipe.core.plan_classes import iter_plan_classes
from aiopipe.errors import CheckpointError

_INPUT_INDEX = re.compile(r"\[\d+]\Z")
_FIRST_ARGUMENT_END = re.compile(r"[,)]")


class StructureMismatchError(CheckpointError):
    """The fixed operators of two pipelines differ."""


@dataclasses.dataclass
class SavedNode:
    """An operator in a checkpoint's description."""

    prefix: str
    label: str
    identity: dict[str, Any]
    inputs: list[SavedNode] = dataclasses.field(default_factory=list)

    @property
    def name(self) -> str:
        return self.prefix.rpartition("::")[2]


class PlanNode(NamedTuple):
    """An operator in the current pipeline."""

    prefix: str
    plan: Plan


@dataclasses.dataclass
class Match:
    """An operator of both pipelines, with the differences between it and the next such consumer.

    Attributes:
        saved: The operator in the checkpoint.
        prefix: Its prefix in the current pipeline.
        plan: Its plan in the current pipeline.
        removed: The operators that consumed it in the checkpoint only, consumers first.
        added: The operators that consume it in the current pipeline only, consumers first.
        inputs: The match of each saved input.
    """

    saved: SavedNode
    prefix: str
    plan: Plan
    removed: list[SavedNode]
    added: list[PlanNode]
    inputs: list[Match] = dataclasses.field(default_factory=list)

    def walk(self) -> Iterator[Match]:
        """Yield this match and those upstream, consumers before their inputs."""
        unvisited = [self]
        while unvisited:
            match = unvisited.pop()
            yield match
            unvisited += reversed(match.inputs)


def parse_description(description: PipelineDescription) -> SavedNode:
    """Return the last operator of a description, linked to its inputs."""
    nodes: dict[str, SavedNode] = {}
    for entry in description:
        node = SavedNode(entry["stage"], entry["label"], entry["identity"])
        if nodes:
            consumer = nodes.get(_INPUT_INDEX.sub("", node.prefix.rpartition("::")[0]))
            if consumer is None:
                raise StructureMismatchError(f"{node.prefix} has no consumer")
            consumer.inputs.append(node)
        nodes[node.prefix] = node
    if not nodes:
        raise StructureMismatchError("the checkpoint has no operator")
    return next(iter(nodes.values()))


def find_removable_classes() -> dict[str, type[Plan]]:
    """Return the plan classes that may be added or removed, by stored name."""
    return {
        plan_class.name: plan_class
        for plan_class in reversed(list(iter_plan_classes()))
        if plan_class.change_rules.placeholder_arguments is not None
    }


def align_pipelines(
    saved: PipelineDescription,
    plan: Plan,
    consumer: str,
    *,
    allow_changes: bool,
    prefers_consumers: bool = True,
) -> Match:
    """Return the last operator that both pipelines have, linked to the others.

    Raises:
        StructureMismatchError: If their fixed operators differ.
    """
    aligner = _Aligner(find_removable_classes(), allow_changes, prefers_consumers)
    return aligner.align(parse_description(saved), plan, consumer)


@dataclasses.dataclass(frozen=True)
class _Aligner:
    """Aligns pipelines.

    Attributes:
        removable_classes: The result of `find_removable_classes`.
        allow_changes: If false, as many operators as possible are paired, whatever their functions.
        prefers_consumers: Which of several equally good alignments to return.
    """

    removable_classes: dict[str, type[Plan]]
    allow_changes: bool
    prefers_consumers: bool

    def align(self, saved: SavedNode, plan: Plan, consumer: str) -> Match:
        saved_run = [saved]
        while saved_run[-1].name in self.removable_classes and len(saved_run[-1].inputs) == 1:
            saved_run += saved_run[-1].inputs
        run = [PlanNode(f"{consumer}::{plan.name}", plan)]
        while plan.name in self.removable_classes:
            (plan,) = plan.get_inputs()
            run.append(PlanNode(f"{run[-1].prefix}::{plan.name}", plan))
        pairs = self._align_runs(saved_run[:-1], run[:-1])
        pairs.append((len(saved_run) - 1, len(run) - 1))
        matches: list[Match] = []
        for (saved_start, start), (saved_index, index) in zip(
            [(-1, -1), *pairs], pairs, strict=False
        ):
            removed = saved_run[saved_start + 1 : saved_index]
            match = Match(saved_run[saved_index], *run[index], removed, run[start + 1 : index])
            if matches:
                matches[-1].inputs.append(match)
            matches.append(match)
        self._align_inputs(matches[-1])
        return matches[0]

    def _align_inputs(self, match: Match) -> None:
        plans = match.plan.get_inputs()
        new_input_count = len(plans) - len(match.saved.inputs)
        accepts_new_inputs = self.allow_changes and match.plan.change_rules.accepts_new_inputs
        if (
            match.saved.name != match.plan.name
            or new_input_count < 0
            or (new_input_count and not accepts_new_inputs)
        ):
            raise StructureMismatchError(
                f"it has {match.saved.prefix} with {len(match.saved.inputs)} inputs "
                f"where this one has {match.prefix} with {len(plans)}"
            )
        for index, saved_input in enumerate(match.saved.inputs):
            consumer = make_input_prefix(match.prefix, index, len(plans))
            match.inputs.append(self.align(saved_input, plans[index], consumer))

    def _align_runs(self, saved_run: list[SavedNode], run: list[PlanNode]) -> list[tuple[int, int]]:
        scorers = [self._create_scorer(node.plan) for node in run]
        scores = [[score_pair(saved) for score_pair in scorers] for saved in saved_run]
        if self.prefers_consumers:
            return _find_best_pairs(scores, len(run))
        mirrored_pairs = _find_best_pairs([row[::-1] for row in reversed(scores)], len(run))
        return [
            (len(saved_run) - 1 - saved_index, len(run) - 1 - index)
            for saved_index, index in reversed(mirrored_pairs)
        ]

    def _create_scorer(self, plan: Plan) -> Callable[[SavedNode], int]:
        """Return a function that rates a saved operator as the predecessor of `plan`."""
        label = plan.get_label()
        properties = plan.get_properties()
        is_neutral = properties.preserves_sequence
        # An unpaired map would yield its pending arguments unmapped, so it outranks a filter.
        function_score = 6 if properties.preserves_indices else 4

        def score_pair(saved: SavedNode) -> int:
            if saved.name != plan.name:
                return 0
            if is_neutral:  # Its buffer can be kept without a match.
                return 1
            has_same_function = _strip_options(saved.label) == _strip_options(label)
            similarity = function_score * has_same_function + (saved.label == label)
            # Only with `allow_changes` may one similar pair outweigh two other pairs.
            return 10_000 + similarity * (5000 if self.allow_changes else 2)

        return score_pair


def _strip_options(label: str) -> str:
    return _FIRST_ARGUMENT_END.split(label, maxsplit=1)[0]


def _find_best_pairs(scores: list[list[int]], column_count: int) -> list[tuple[int, int]]:
    """Return the increasing (row, column) pairs with the highest total, as early as possible."""
    totals = [[0] * (column_count + 1) for _ in range(len(scores) + 1)]
    for row in reversed(range(len(scores))):
        for column in reversed(range(column_count)):
            paired_total = scores[row][column] + totals[row + 1][column + 1]
            totals[row][column] = max(
                paired_total, totals[row + 1][column], totals[row][column + 1]
            )
    pairs = []
    row = 0
    column = 0
    while row < len(scores) and column < column_count:
        score = scores[row][column]
        if score and totals[row][column] == score + totals[row + 1][column + 1]:
            pairs.append((row, column))
            row += 1
            column += 1
        elif totals[row][column] == totals[row + 1][column]:
            row += 1
        else:
            column += 1
    return pairs
