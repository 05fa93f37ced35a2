"""The flat map of a checkpoint's state, as stages write and read it."""

import copy
from collections.abc import Collection
from typing import Any

from aiopipe.checkpoint import buffer_snapshot
from aiopipe.checkpoint.buffer_snapshot import BufferSnapshot
from aiopipe.checkpoint.codecs.core import Encoder, decode
from aiopipe.elements.failure import Failure
from aiopipe.errors import CheckpointError

ADDED_FIELD = "$added"
"""Marks a stage that was added after the checkpoint was saved. Its fields have initial values."""


class StateWriter:
    """Collects encoded values under `prefix:field` keys."""

    def __init__(self, *, defers_buffers: bool = False) -> None:
        self.state: dict[str, Any] = {}
        self.buffer_snapshots: dict[tuple[str, str], BufferSnapshot] = {}
        """The large buffers that `state` lacks, by prefix and field."""
        self._defers_buffers = defers_buffers
        self._encoder = Encoder()

    @property
    def failures(self) -> list[Failure]:
        """The buffered errors among the values written, in order."""
        return self._encoder.failures

    def should_defer(self, value_count: int) -> bool:
        """Return whether another thread is to encode a buffer of `value_count` values."""
        return self._defers_buffers and value_count >= buffer_snapshot.MIN_LENGTH

    def defer_buffer(
        self, prefix: str, field: str, values: Collection[Any]
    ) -> BufferSnapshot | None:
        """Take a snapshot of a large list or set without buffered errors, which `write` then skips.

        Returns `None` if the buffer is small, or the caller needs the checkpoint synchronously.
        """
        if not self.should_defer(len(values)):
            return None
        self.buffer_snapshots[prefix, field] = BufferSnapshot(values)
        return self.buffer_snapshots[prefix, field]

    def write(self, prefix: str, field: str, value: Any, like: Any = None) -> None:
        """Encode `value`. One that `StateReader.read` would reject raises here, at save time."""
        if (prefix, field) in self.buffer_snapshots:
            return
        try:
            if not _matches_template(value, like):
                raise CheckpointError(
                    f"it began as {like!r} and is {value!r:.100}; declare it as saved(None) if it "
                    "may change its type or be negative"
                )
            self.state[f"{prefix}:{field}"] = self._encoder.encode(value)
        except CheckpointError as error:
            raise CheckpointError(f"cannot save the {field} of {prefix}: {error}") from None


class StateReader:
    """Decodes saved values on request. Any invalid value raises `CheckpointError`."""

    def __init__(self, state: dict[str, Any]) -> None:
        self.state = state

    def read(self, prefix: str, field: str, like: Any = None) -> Any:
        """Return the saved value. It has the type of `like`, if given, and is no negative int."""
        if f"{prefix}:{field}" not in self.state and f"{prefix}:{ADDED_FIELD}" in self.state:
            return copy.deepcopy(like)
        context = f"cannot restore the {field} of {prefix}"
        try:
            value = decode(self.state[f"{prefix}:{field}"])
        except CheckpointError as error:
            raise CheckpointError(f"{context}: {error}") from None
        except Exception as error:
            raise CheckpointError(
                f"{context}: it is missing or corrupt ({error!r:.200})"
            ) from error
        if not _matches_template(value, like):
            expected = "non-negative int" if type(like) is int else type(like).__name__
            raise CheckpointError(
                f"{context}: it is corrupt (expected {expected}, got {value!r:.100})"
            )
        return value

    def select_upstream(self, prefix: str) -> StateReader:
        """Return a reader of the state of the stages upstream of `prefix`."""
        return StateReader(
            {key: value for key, value in self.state.items() if key.startswith(f"{prefix}::")}
        )


def _matches_template(value: Any, like: Any) -> bool:
    return like is None or (type(value) is type(like) and not (type(like) is int and value < 0))
