"""A loader that counts epochs, and saves the positions of all ranks in one state dict."""

from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import msgpack

from aiopipe.checkpoint.codecs.core import Encoder, decode
from aiopipe.core import validators
from aiopipe.core.cardinality import INFINITE
from aiopipe.dataset import Dataset
from aiopipe.errors import CheckpointError
from aiopipe.integrations.ranks import find_shards, gather_from_ranks, get_rank, get_world_size
from aiopipe.iteration.iterator import DatasetIterator
from aiopipe.training.step_check import StepCheck


class Loader[T]:
    """One rank's batches, for a framework that iterates a loader once per epoch.

    It is not a `DataLoader`, so frameworks neither shard it again nor replay it. Each pass is the
    next epoch, except that the first pass after `load_state_dict` finishes the saved one.

    Args:
        dataset: The batches of this rank.
        assume_sharded: Skip the check that, on several ranks, the pipeline has a `shard` or a
            `parallel` for this rank and world size. Use it if ranks get their data in another way,
            or share it, as in tensor parallelism.
        allow_uneven_steps: Let the passes of the ranks have unequal lengths, as under torch's
            `Join`. Otherwise that raises `RuntimeError`.

    Raises:
        TypeError: `dataset` is not a `Dataset`.

    >>> from aiopipe.training import Loader
    >>> loader = Loader(ap.range(3))
    >>> next(iter(loader))
    0
    >>> loader.load_state_dict(loader.state_dict())
    >>> list(loader), list(loader), loader.epoch
    ([1, 2], [0, 1, 2], 2)
    """

    _counts_steps_by_length = False
    """Whether the framework derives its position in an epoch from `len` and its step count."""

    def __init__(
        self, dataset: Dataset[T], *, assume_sharded: bool = False, allow_uneven_steps: bool = False
    ) -> None:
        validators.dataset(f"{type(self).__name__}: dataset", dataset)
        self._dataset = dataset
        self._assume_sharded = validators.boolean("assume_sharded", assume_sharded)
        self._allow_uneven_steps = validators.boolean("allow_uneven_steps", allow_uneven_steps)
        self._epoch = 0
        self._iterator: DatasetIterator[T] | None = None
        self._pending_batches: deque[T] = deque()
        """Restored batches that precede the iterator's position."""
        self._is_pass_started = False

    @property
    def epoch(self) -> int:
        """The epoch in progress, or the next one if the last pass ran to its end."""
        return self._epoch

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch of the next pass. A position that was just restored in it is kept.

        Args:
            epoch: A non-negative integer.

        Raises:
            TypeError: `epoch` is not an integer.
            ValueError: `epoch` is negative.
        """
        epoch = validators.natural("set_epoch: epoch", epoch)
        if epoch != self._epoch or self._is_pass_started:
            self._seek_epoch(epoch)

    def __len__(self) -> int:
        return len(self._dataset)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[T]:
        self._check_sharding()
        if self._is_pass_started:
            self._seek_epoch(self._epoch + 1)
        self._is_pass_started = True
        if self._iterator is None:
            self._iterator = self._dataset.iterator(epoch=self._epoch)
        return self._iter_batches(self._iterator, self._pending_batches, self._create_step_check())

    def state_dict(self) -> dict[str, Any]:
        """Return the epoch and the positions of all ranks. Every rank must call it.

        Returns:
            The same dict on every rank, since frameworks store only that of rank 0.

        Raises:
            CheckpointError: As for `DatasetIterator.checkpoint`.
        """
        return {"ranks": gather_from_ranks(self._get_rank_state())}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore a result of `state_dict`, which may be from another number of ranks.

        Args:
            state: The saved state.

        Raises:
            CheckpointError: The state does not match the pipeline or the number of ranks.
        """
        ranks = state["ranks"]
        is_same_world_size = len(ranks) == get_world_size()
        if not is_same_world_size:
            self._check_resharding(ranks)
        own_state = ranks[get_rank() if is_same_world_size else 0]
        if "position" not in own_state:
            self._seek_epoch(own_state["epoch"])
            return
        checkpoint = own_state["position"]
        if not is_same_world_size:
            checkpoint = [rank["position"] for rank in ranks]
        iterator = self._dataset.iterator(checkpoint)
        self._seek_epoch(own_state["epoch"])
        self._iterator = iterator
        for rank in ranks[get_rank() :: get_world_size()]:
            self._pending_batches += decode(msgpack.unpackb(rank["pending_batches"]))

    def close(self) -> None:
        """Stop the pipeline's background work. The position can still be saved."""
        if self._iterator:
            self._iterator.close()

    def _seek_epoch(self, epoch: int) -> None:
        """Move to the start of `epoch`."""
        self.close()
        self._iterator = None
        self._pending_batches = deque()
        self._epoch = epoch
        self._is_pass_started = False

    def _iter_batches(
        self, iterator: DatasetIterator[T], pending: deque[T], step_check: StepCheck | None
    ) -> Iterator[T]:
        while pending:
            if step_check:
                step_check.record_step()
            yield pending.popleft()
        for batch in iterator:
            if step_check:
                step_check.record_step()
            yield batch
        if iterator is not self._iterator:
            raise RuntimeError(
                "this pass was replaced by a call of iter, set_epoch or load_state_dict on its "
                "loader; start a new pass"
            )
        if step_check:
            step_check.record_end()
        self._seek_epoch(self._epoch + 1)

    def _create_step_check(self) -> StepCheck | None:
        is_infinite = self._dataset._plan.cardinality() is INFINITE
        if self._allow_uneven_steps or is_infinite or get_world_size() == 1:
            return None
        return StepCheck(self._dataset._plan, self._epoch)

    def _get_rank_state(self, unused_batches: tuple[T, ...] = ()) -> dict[str, Any]:
        """Return this rank's state. `unused_batches` were yielded, and will be yielded again."""
        if self._iterator is None:
            return {"epoch": self._epoch}
        pending_batches = Encoder().encode([*unused_batches, *self._pending_batches])
        return {
            "epoch": self._epoch,
            "position": self._iterator.checkpoint(),
            "pending_batches": msgpack.packb(pending_batches),
        }

    def _has_length(self) -> bool:
        return self._dataset._plan.get_known_length() is not None

    def _check_sharding(self) -> None:
        world_size = get_world_size()
        if world_size == 1 or self._assume_sharded:
            return
        shards = find_shards(self._dataset._plan)
        if (world_size, get_rank()) not in shards:
            actual = ", ".join(f"shard {index} of {count}" for count, index in sorted(shards))
            raise ValueError(
                f"dataset must be shard {get_rank()} of {world_size}, or ranks would repeat or "
                f"lose rows, got {actual or 'the whole data'}; use shard(world_size, rank) or "
                "parallel(workers, rank=rank, world_size=world_size), or pass assume_sharded=True "
                "if ranks get their data in another way"
            )

    def _check_resharding(self, ranks: list[dict[str, Any]]) -> None:
        if self._counts_steps_by_length and self._has_length():
            reason = "the framework would miscount the remaining steps"
        elif len({(rank["epoch"], "position" in rank) for rank in ranks}) > 1:
            reason = "only some of them had finished an epoch"
        else:
            return
        raise CheckpointError(
            f"the state was saved on {len(ranks)} ranks and cannot be loaded on "
            f"{get_world_size()}, because {reason}; resume on {len(ranks)} ranks"
        )
