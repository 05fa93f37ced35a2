"""A Hugging Face `Trainer` for pipelines. This module imports transformers."""

from pathlib import Path
from typing import Any

import torch
from transformers import Trainer

from aiopipe.errors import CheckpointError
from aiopipe.training.loader import Loader

__all__ = ["PipelineTrainer"]

_STATE_FILE_NAME = "aiopipe_state.pt"


class _TrainerLoader(Loader[Any]):
    _counts_steps_by_length = True

    def set_epoch(self, epoch: int) -> None:
        # Without a length, a resumed `Trainer` counts epochs from 0 again.
        if self._has_length():
            super().set_epoch(epoch)


class PipelineTrainer(Trainer):  # type: ignore[misc]
    """A `Trainer` whose `train_dataset` is a pipeline of this rank's batches.

    The batches reach the model as they are: the collator, `remove_unused_columns` and the
    `dataloader_*` arguments apply only to evaluation. Each checkpoint includes the positions of all
    ranks, and `resume_from_checkpoint` continues from them without a replay.

    Args:
        *args: The arguments of `Trainer`.
        assume_sharded: As for `Loader`.
        **kwargs: The keyword arguments of `Trainer`.
    """

    def __init__(self, *args: Any, assume_sharded: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._assume_sharded = assume_sharded
        self._loader: Loader[Any] | None = None

    def get_train_dataloader(self) -> Loader[Any]:
        """Return a new loader of `train_dataset`, which accelerate does not shard."""
        return _TrainerLoader(self.train_dataset, assume_sharded=self._assume_sharded)

    def get_resumed_dataloader(self, dataloader: Loader[Any], num_batches: int) -> Loader[Any]:
        """Return `dataloader`, which is already at the saved position."""
        return dataloader

    def train(self, *args: Any, **kwargs: Any) -> Any:
        """Run `Trainer.train`, and then stop the pipeline's background work."""
        try:
            return super().train(*args, **kwargs)
        finally:
            if self._loader:
                self._loader.close()

    def _prepare_for_training(self, max_steps: int, loader: Any, checkpoint: str | None) -> Any:
        self._loader = loader
        if checkpoint is not None and not self.args.ignore_data_skip:
            path = Path(checkpoint, _STATE_FILE_NAME)
            if not path.exists():
                raise CheckpointError(
                    f"cannot resume the pipeline: {path} is missing; set ignore_data_skip=True to "
                    "read the data from the start"
                )
            loader.load_state_dict(torch.load(path, weights_only=True))
        return super()._prepare_for_training(max_steps, loader, checkpoint)

    def _save_rng_state(self, output_dir: str) -> None:
        # Unlike `on_save`, this runs before older checkpoints are deleted.
        super()._save_rng_state(output_dir)
        if self._loader is None:
            return
        state = self._loader.state_dict()
        if self.args.should_save:
            torch.save(state, Path(output_dir, _STATE_FILE_NAME))
