"""`shuffle` without a buffer: a permutation of an indexed dataset."""

from typing import Any

from aiopipe.core.cardinality import Cardinality
from aiopipe.core.plan import AccessLevel, Plan
from aiopipe.core.properties import Properties, Randomness
from aiopipe.core.randomness import check_seed, derive_stream_key
from aiopipe.core.stage_config import StageConfig
from aiopipe.core.validators import argument, boolean, optional
from aiopipe.indexing.index_map import INT64_LIMIT, IndexFunction
from aiopipe.operators.select.index_selection import IndexSelection
from aiopipe.operators.select.permutation import Permutation
from aiopipe.planning.analysis import find_access_blocker

MAX_PERMUTATION_LENGTH = INT64_LIMIT // 2


class Shufflable:
    """The opt-in protocol of a source that learns its length at run time, and shuffles itself."""

    def create_shuffle(self, seed: int | None, reshuffle: bool | None) -> Plan:
        """Return the plan of a full shuffle of this source."""
        raise NotImplementedError


class Shuffle(IndexSelection):
    name = graph_name = "Shuffle"

    seed: int | None = argument(check_seed, default=None)
    reshuffle: bool | None = argument(optional(boolean), default=None)

    def validate_arguments(self) -> None:
        if not self.input.get_access_level():
            blocker = find_access_blocker(AccessLevel.LOOSE, self.input)
            requirement = f"an indexed dataset, but {blocker.get_label()} is read in order"
        elif not can_permute(self.input):
            requirement = f"at most 2**62 elements, got {self.input.cardinality()}"
        else:
            return
        raise ValueError(
            f"shuffle: without a buffer_size it needs {requirement}; "
            "shuffle earlier in the pipeline, or pass a buffer_size (or indexed=True to a reader)"
        )

    def cardinality(self) -> Cardinality:
        return self.input.cardinality()

    def get_fingerprint(self) -> dict[str, Any]:
        return {**super().get_fingerprint(), "reshuffle": self.reshuffle is not False}

    def get_access_level(self) -> AccessLevel:
        return max(self.input.get_access_level(), AccessLevel.INDEXED)

    def create_index_function(self, config: StageConfig) -> IndexFunction:
        return Permutation(
            derive_stream_key(self, config, per_shard=True), self.get_known_length() or 0
        )

    def get_properties(self) -> Properties:
        return Properties(
            randomness=Randomness.create_for_shuffle(self.seed, self.reshuffle), is_positional=True
        )


def can_permute(plan: Plan) -> bool:
    """Return whether `plan` is indexed, with a known length that a `Permutation` supports."""
    length = plan.get_known_length() if plan.get_access_level() else None
    return length is not None and length <= MAX_PERMUTATION_LENGTH
