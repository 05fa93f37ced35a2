"""`Sink`: the interface between a job and its destination.

A job calls these methods in this order, and one at a time apart from `encode`:

    new:       open, exists, commit, recover(None), commit cycle*, close
    resumed:   open, verify(state), publish(state), commit, recover(state), commit cycle*, close
    finished:  open, verify(state), publish(state), close

    commit cycle:  append*, sync -> state, append*, commit, publish(state)

`commit` may also be called without `sync`, to store a checkpoint that covers no further record.
After an error, only that kind of `commit` and `close` are called.
"""

import abc
from typing import Any

from aiopipe.elements.copying import snapshot
from aiopipe.elements.size import allocated_bytes
from aiopipe.iteration.periodic_checkpoint import DEFAULT_INTERVAL_SECONDS


class DestinationMismatchError(ValueError):
    """From `Sink.encode`: the destination is wrong, so the element is not a dead letter."""


class Sink[T](abc.ABC):
    """A destination that stores records and a checkpoint atomically, for `Dataset.write`.

    A subclass implements `open` and `commit`. Every method except `encode` runs on the job's writer
    thread, and may block.

    A destination without transactions, such as a file, sets `is_staged`. It then receives records
    through `append` ahead of their commit, and removes the uncommitted ones in `recover`.

    >>> class MemorySink(ap.Sink):
    ...     records, checkpoint = [], None
    ...
    ...     def open(self):
    ...         return self.checkpoint
    ...
    ...     def commit(self, records, checkpoint):
    ...         self.records, self.checkpoint = self.records + records, checkpoint
    >>> sink = MemorySink()
    >>> await ap.range(3).write(sink), await ap.range(3).write(sink), sink.records
    (3, 3, [0, 1, 2])
    """

    method = "write"
    """The name of the `Dataset` method, for error messages. A rerun must match it."""
    chunk_bytes = 16 << 20
    """The size of the buffered records that starts a commit, or if `is_staged`, an `append`."""
    min_commit_interval = DEFAULT_INTERVAL_SECONDS
    """The shortest adaptive interval between commits, in seconds."""
    is_staged = False
    """Whether the records are passed to `append` instead of `commit`."""
    has_dead_letters = False
    """Set by `Dataset.write`. An error of `encode` can be a dead letter, unlike one of `commit`."""
    inferred_schema: Any = None
    """What `encode` has inferred from the elements, such as a header. It is saved with the
    position, and restored before `verify`. Replace it; never change it in place."""

    @abc.abstractmethod
    def open(self) -> bytes | None:
        """Connect to the destination. To reject a second writer, raise here or in `commit`.

        Returns:
            The checkpoint of the latest commit, or `None` if there is none.
        """

    @abc.abstractmethod
    def commit(self, records: list[Any], checkpoint: bytes) -> None:
        """Add `records` and replace the checkpoint, atomically and durably.

        Args:
            records: The records since the previous commit. There may be none.
            checkpoint: The bytes for `open` to return.
        """

    def close(self) -> None:  # noqa: B027
        """Release the destination. It is called also if `open` failed."""

    def encode(self, element: T) -> tuple[Any, int]:
        """Convert an element to a record. It runs on the event loop, and must not block.

        Args:
            element: The element. The record must share nothing mutable with it.

        Returns:
            The record, which by default is a copy, and its approximate size in bytes.
        """
        return snapshot(element), allocated_bytes(element)

    def get_fingerprint(self) -> dict[str, Any]:
        """Describe the options that a rerun must match.

        Returns:
            A dict of scalars and lists.
        """
        return {}

    def get_location(self) -> str:
        """Identify the destination, so that a job recognizes one that has no records yet.

        Returns:
            Text without credentials.
        """
        return ""

    def describe_checkpoint(self) -> str:
        """Name the checkpoint for error messages.

        Returns:
            Text without credentials.
        """
        return f"the checkpoint of {type(self).__name__}"

    def exists(self) -> bool:
        """Check for existing content.

        Returns:
            Whether `recover(None)` would remove anything. A new job then requires `overwrite`.
        """
        return False

    def append(self, records: list[Any]) -> None:
        """Stage records. They need not survive a crash.

        Args:
            records: One record or more.
        """
        raise NotImplementedError(f"{type(self).__name__} sets is_staged, and must define append")

    def sync(self, *, last: bool) -> Any:
        """Make the staged records durable.

        Args:
            last: Whether the stream has ended.

        Returns:
            A state that identifies those records, such as a length. It must not be `None`.
        """
        return True

    def publish(self, state: Any) -> None:  # noqa: B027
        """Make committed records visible. It must be idempotent, since a rerun repeats it.

        Args:
            state: The result of `sync` in the latest commit.
        """

    def verify(self, state: Any) -> None:  # noqa: B027
        """Check that the committed records exist, and modify nothing.

        Args:
            state: The result of `sync` in the latest commit.

        Raises:
            CheckpointError: If the destination does not match `state`.
        """

    def recover(self, state: Any) -> None:  # noqa: B027
        """Remove the records that were staged after the latest commit.

        Args:
            state: The result of `sync` in that commit, or `None` to remove all records.
        """
