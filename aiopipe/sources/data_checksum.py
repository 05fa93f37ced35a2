"""Checksums of the lists and arrays that a pipeline reads, computed on its first save or restore.

Arrays yield copies, but a list yields its own items, which a consumer may mutate. So a checksum
excludes the mutable items that were yielded before it was computed, and is saved with a bitmap of
them. The sample in the plan's identity, which is taken before any item is yielded, covers those.
"""

import contextlib
import functools
import zlib
from typing import Any

import numpy as np

from aiopipe.checkpoint.state import StateReader, StateWriter
from aiopipe.core.plan import Plan, walk_plan
from aiopipe.core.runtime import Runtime
from aiopipe.errors import CheckpointError
from aiopipe.sources.content_checksum import has_mutable_items
from aiopipe.sources.protocols import InMemorySource

_FIELD = "data_checksum"


class DataChecksums:
    """The checksums of one iterator's sources, or of one inner dataset's."""

    def __init__(self, plan: Plan, consumer_prefix: str) -> None:
        self.plan = plan
        self._consumer_prefix = consumer_prefix
        self._records: dict[Plan, list[Any]] = {}
        """For each source: `[checksum, compressed bitmap of the excluded items]`."""

    @functools.cached_property
    def _sources(self) -> list[tuple[str, InMemorySource]]:
        if self.plan.get_properties().delegates_data_checksums:
            return []
        return [
            (prefix, plan)
            for prefix, plan in walk_plan(self.plan, self._consumer_prefix)
            if isinstance(plan, InMemorySource) and plan.requires_checksum()
        ]

    def save(self, writer: StateWriter, runtime: Runtime) -> None:
        sources = self._sources
        missing = {plan for _, plan in sources} - self._records.keys()
        if missing:
            # By id, because one object can be at several indices and in several lists.
            exposed_ids = {
                id(item) for _, plan in sources for item in plan.find_exposed_items(runtime)
            }
            self._records.update({plan: _create_record(plan, exposed_ids) for plan in missing})
        for prefix, plan in sources:
            writer.write(prefix, _FIELD, self._records[plan])

    def discard_records(self, state: dict[str, Any]) -> None:
        """Remove the checksums from a checkpoint's `state`, so that the next save computes them."""
        for prefix, _ in self._sources:
            state.pop(f"{prefix}:{_FIELD}", None)

    def verify(self, reader: StateReader) -> None:
        """Raise `CheckpointError` if a source's data differ from the checkpoint's."""
        for prefix, plan in self._sources:
            if f"{prefix}:{_FIELD}" not in reader.state or plan in self._records:
                continue
            record = reader.read(prefix, _FIELD, [])
            expected, excluded = _parse_record(record, plan, prefix)
            actual = plan.compute_data_checksum(excluded)
            if actual != expected and not plan.was_mutated_by_consumer():
                raise CheckpointError(
                    f"the checkpoint does not match {prefix}: the checksum of its content was "
                    f"{expected} when it was saved, and is {actual} now{plan.checksum_hint}"
                )
            self._records[plan] = record


def _create_record(plan: InMemorySource, exposed_ids: set[int]) -> list[Any]:
    if not (exposed_ids and has_mutable_items(plan.get_data())):
        return [plan.compute_data_checksum(), b""]
    excluded = np.fromiter(map(exposed_ids.__contains__, map(id, plan.get_data())), bool)
    return [plan.compute_data_checksum(excluded), zlib.compress(np.packbits(excluded).tobytes())]


def _parse_record(record: list[Any], plan: InMemorySource, prefix: str) -> tuple[int, Any]:
    """Return the checksum, and the mask of excluded items or `None`."""
    item_count = plan.get_known_length() or 0
    match record:
        case [int(checksum), bytes(b"")]:
            return checksum, None
        case [int(checksum), bytes(compressed)]:
            with contextlib.suppress(zlib.error):
                bitmap = zlib.decompressobj().decompress(compressed, item_count // 8 + 1)
                bits = np.unpackbits(np.frombuffer(bitmap, np.uint8), count=item_count)
                return checksum, bits.astype(bool)
    raise CheckpointError(f"cannot restore the {_FIELD} of {prefix}: it is corrupt")
