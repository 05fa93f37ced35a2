"""A lazily encoded checkpoint. It is captured between two steps, and packed on any thread."""

import re
from collections.abc import Iterator

from aiopipe.checkpoint import blob
from aiopipe.checkpoint.state import StateWriter
from aiopipe.errors import CheckpointError
from aiopipe.iteration.pipeline_iterator import PipelineIterator

_ELEMENT_NOTE = re.compile(r"in .*\], at ")  # As `Stage.blame` writes it.


class Position:
    """A checkpoint whose large buffers are not encoded yet.

    A position that holds errors must not be stored, or a rerun would raise them from the checkpoint
    instead of retrying their elements. It may be stored once `is_confirmed_by` a later position.
    """

    def __init__(self, partial_checkpoint: bytes, writer: StateWriter) -> None:
        self.errors = [failure.error for failure in writer.failures]
        """The buffered errors that may still reach the caller."""
        self._error_keys = {key for error in self.errors for key in _get_error_keys(error)}
        self.has_large_buffers = bool(writer.buffer_snapshots)
        self._partial_checkpoint = partial_checkpoint
        self._buffer_snapshots = writer.buffer_snapshots
        self._checkpoint = None if self.has_large_buffers else partial_checkpoint

    def add_errors(self, errors: list[BaseException]) -> None:
        """Add errors that have left the pipeline, but that a rerun may still have to retry."""
        self.errors += errors
        self._error_keys.update(key for error in errors for key in _get_error_keys(error))

    def is_same_as(self, other: Position) -> bool:
        """Compare two positions. A large buffer changes only with its length or a counter."""
        return self._partial_checkpoint == other._partial_checkpoint

    def is_confirmed_by(self, later: Position) -> bool:
        """Return whether all of `errors` had left the pipeline when `later` was captured."""
        errors = (original for error in later.errors for original in _walk_context(error))
        return all(self._error_keys.isdisjoint(_get_error_keys(error)) for error in errors)

    def pack_checkpoint(self) -> bytes:
        """Return the complete checkpoint. With large buffers, the first call is slow."""
        if self._checkpoint is None:
            contents = blob.unpack(self._partial_checkpoint)
            for (prefix, field), buffer_snapshot in self._buffer_snapshots.items():
                try:
                    contents.state[f"{prefix}:{field}"] = buffer_snapshot.encode_values()
                except CheckpointError as error:
                    raise CheckpointError(f"cannot save the {field} of {prefix}: {error}") from None
            self._checkpoint = blob.pack_large(contents)
            self._buffer_snapshots.clear()
        return self._checkpoint


def capture_position(iterator: PipelineIterator) -> Position:
    """Save `iterator`, and defer the encoding of its large buffers."""
    writer = StateWriter(defers_buffers=True)
    return Position(iterator.save_checkpoint(writer), writer)


def _get_error_keys(error: BaseException) -> list[object]:
    """Return the values that identify `error` in a later position.

    An error held by a remote worker arrives as a new copy for each save. Its notes name the stage
    and the element that failed.
    """
    notes = getattr(error, "__notes__", ())
    return [id(error), *(note for note in notes if _ELEMENT_NOTE.match(note))]


def _walk_context(error: BaseException) -> Iterator[BaseException]:
    """Yield `error` and the errors that it replaces, as when `on_error` raises one of its own."""
    seen_ids = set()
    current: BaseException | None = error
    while current is not None and id(current) not in seen_ids:
        seen_ids.add(id(current))
        yield current
        current = current.__context__
