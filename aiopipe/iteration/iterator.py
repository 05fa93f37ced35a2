"""The public iterator of a dataset."""

__lazy_modules__ = ["aiopipe.inspection.stats", "aiopipe.integrations.ranks"]

import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from aiopipe.checkpoint.state import StateWriter
from aiopipe.core.plan import Plan
from aiopipe.core.validators import boolean, natural
from aiopipe.errors import CheckpointError
from aiopipe.inspection.stats import Stats
from aiopipe.integrations.ranks import get_rank
from aiopipe.iteration.checkpointer import ROOT_PREFIX
from aiopipe.iteration.pipeline_iterator import PipelineIterator
from aiopipe.sources.data_checksum import DataChecksums

_RANK_KEY_PREFIX = "aiopipe_rank_"


class DatasetIterator[T](PipelineIterator):
    """One run of a dataset, for `async for` or plain `for`. `Dataset.iterator` creates it.

    After an element's error or a cancelled wait, the next call continues the stream. Several tasks
    may share the iterator, and each element goes to one of them. Threads must not share it.
    """

    def __init__(
        self,
        plan: Plan,
        checkpoint: bytes | Sequence[bytes] | None = None,
        epoch: int | None = None,
        stats: bool = False,
        allow_changes: bool = False,
    ) -> None:
        stats = boolean("iterator: stats", stats)
        allow_changes = boolean("iterator: allow_changes", allow_changes)
        super().__init__(
            plan, is_repeated=epoch is not None, stats=stats, allow_changes=allow_changes
        )
        if checkpoint is not None:
            checkpoint = _select_checkpoint(plan, checkpoint, None)
        self.open_stages(checkpoint, None if epoch is None else natural("iterator: epoch", epoch))

    if TYPE_CHECKING:

        async def __anext__(self) -> T: ...

        def __next__(self) -> T: ...

    def __repr__(self) -> str:
        return f"<{'closed ' if self.is_closed else ''}iterator of {self.plan!r}>"

    def checkpoint(self) -> bytes:
        """Save the position, the buffers and `user_state`.

        It does not wait for calls in flight or for an idle source, and it works after the iterator
        is closed. If stages run on another thread, it waits for their current step.

        Returns:
            A checkpoint for `Dataset.iterator`.

        Raises:
            CheckpointError: If some state cannot be saved. The iterator remains usable.
        """
        return self.save_checkpoint(StateWriter())

    def state_dict(self) -> dict[str, bytes]:
        """Return `checkpoint()` as a state dict for `torch.save` or `torch.distributed.checkpoint`.

        Returns:
            A dict with one key. The key contains the rank of this process, because equal keys on
            two ranks would be stored only once.

        Raises:
            CheckpointError: As for `checkpoint`.

        >>> it = ap.range(4).iterator()
        >>> next(it), (state := it.state_dict()).keys(), next(it)
        (0, dict_keys(['aiopipe_rank_0']), 1)
        >>> it.load_state_dict(state)
        >>> list(it)
        [1, 2, 3]
        """
        return {_get_rank_key(): self.checkpoint()}

    def load_state_dict(self, state: Mapping[str, bytes]) -> None:
        """Move the iterator from its current position to the one in `state`.

        Args:
            state: A result of `state_dict`. The states of all ranks, merged into one dict, can also
                be loaded on a different number of ranks.

        Raises:
            CheckpointError: If `state` is corrupt or does not match. The iterator is unchanged.
            RuntimeError: If a task is waiting for an element.
        """
        if self._waiter_count:
            raise RuntimeError("cannot load a state while a task waits for an element")
        keys = state if isinstance(state, Mapping) else ()
        checkpoints = [state[key] for key in keys if str(key).startswith(_RANK_KEY_PREFIX)]
        rank_key = _get_rank_key()
        if not checkpoints:
            hint = "; pass a checkpoint to iterator" if isinstance(state, bytes) else ""
            raise CheckpointError(f"the state has no {rank_key!r}, got {state!r:.100}{hint}")
        self.open_stages(_select_checkpoint(self.plan, checkpoints, state.get(rank_key)))

    def stats(self) -> Stats:
        """Take a snapshot of the statistics.

        Returns:
            The counts, times and buffer of each stage so far, and the bottleneck.

        Raises:
            RuntimeError: If the iterator was not created with `stats=True`.

        >>> with ap.range(100).filter(lambda x: x % 4).iterator(stats=True) as it:
        ...     total = sum(it)
        >>> [(stage.label, stage.elements) for stage in it.stats()]
        [('filter(<lambda>)', 75), ('range(100)', 100)]
        """
        if self.runtime.metrics is None:
            raise RuntimeError("this iterator keeps no stats; create it with iterator(stats=True)")
        with self.runtime.pause_threads():
            end_time = self._close_time or time.perf_counter()
            return Stats(self.runtime.metrics, self.root, self._start_time or end_time, end_time)

    async def aclose(self) -> None:
        """Stop all tasks and close the opened sources. Afterwards the iterator is exhausted."""
        await super().aclose()

    def close(self) -> None:
        """Close the iterator, like `aclose`. On an event loop it cannot join cancelled tasks."""
        super().close()


def _select_checkpoint(
    plan: Plan, checkpoints: bytes | Sequence[bytes], rank_checkpoint: bytes | None
) -> bytes:
    from aiopipe.planning.reshard import reshard_checkpoints  # Only a restore needs this module.

    return reshard_checkpoints(plan, ROOT_PREFIX, checkpoints, rank_checkpoint, DataChecksums)


def _get_rank_key() -> str:
    return f"{_RANK_KEY_PREFIX}{get_rank()}"
