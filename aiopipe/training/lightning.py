"""The loader for a Lightning `Trainer`. It does not import Lightning."""

from collections.abc import Iterator, Mapping
from typing import Any

from aiopipe.dataset import Dataset
from aiopipe.errors import CheckpointError
from aiopipe.training.loader import Loader


class LightningLoader[T](Loader[T]):
    """A `Loader` to return from `train_dataloader`. Lightning's checkpoints include its state.

    It follows the trainer's epoch. Lightning reads one batch ahead of a loader without a length,
    and that batch is saved with the position.

    Args:
        dataset: The batches of this rank.
        trainer: `self.trainer` of the module or data module.
        assume_sharded: As for `Loader`.
        allow_uneven_steps: As for `Loader`.

    Raises:
        TypeError: `dataset` is not a `Dataset`.
    """

    _counts_steps_by_length = True

    def __init__(
        self,
        dataset: Dataset[T],
        trainer: Any,
        *,
        assume_sharded: bool = False,
        allow_uneven_steps: bool = False,
    ) -> None:
        super().__init__(
            dataset, assume_sharded=assume_sharded, allow_uneven_steps=allow_uneven_steps
        )
        self._trainer = trainer
        self._is_restored = False
        self._latest_batch: tuple[T, ...] = ()
        self._latest_batch_index = -1
        """The `total_batch_idx` at which the trainer uses `_latest_batch`."""

    def __iter__(self) -> Iterator[T]:
        if not self._is_restored:
            self.set_epoch(self._get_trainer_epoch())
        self._is_restored = False
        self._latest_batch_index = self._trainer.fit_loop.total_batch_idx
        return map(self._record_batch, super().__iter__())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._is_restored = True
        # With `max_steps`, Lightning reenters an epoch that was saved in `on_train_epoch_end`, and
        # cuts the next one short. Complete that epoch, as it does without `max_steps`.
        fit_loop = self._trainer.fit_loop
        epochs = fit_loop.epoch_progress.total
        if self._trainer.is_last_batch and epochs.processed >= epochs.started > epochs.completed:
            fit_loop.epoch_progress.increment_completed()
            fit_loop.epoch_loop.batch_progress.reset_on_run()

    def _get_trainer_epoch(self) -> int:
        fit_loop = self._trainer.fit_loop
        if fit_loop.is_resuming:  # Lightning calls `iter` before it has updated `current_epoch`.
            return int(fit_loop.epoch_progress.current.processed)
        return int(self._trainer.current_epoch)

    def _record_batch(self, batch: T) -> T:
        self._latest_batch = (batch,)
        self._latest_batch_index += 1
        return batch

    def _get_rank_state(self, unused_batches: tuple[T, ...] = ()) -> dict[str, Any]:
        unused_count = self._latest_batch_index - self._trainer.fit_loop.total_batch_idx
        if unused_count > 1:
            raise CheckpointError(
                f"Lightning has read {unused_count} batches that it has not counted, expected at "
                "most 1; a training_step with dataloader_iter must take one batch per call"
            )
        if self._trainer.is_last_batch and self._is_pass_started and not unused_count:
            return {"epoch": self._epoch + 1}
        return super()._get_rank_state(self._latest_batch if unused_count == 1 else ())
