"""The ranks of `torch.distributed`. Without a process group there is one rank."""

import sys
import traceback
from typing import Any

from aiopipe.core.plan import Plan, iter_plans
from aiopipe.core.state_transfer import PartitionTransfer, ShardTransfer

_ACCELERATE_SHARDING_CLASSES = ("DataLoaderDispatcher.", "IterableDatasetShard.")


def _get_distributed_module() -> Any:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed
    return None


def get_rank() -> int:
    distributed = _get_distributed_module()
    return int(distributed.get_rank()) if distributed else 0


def get_world_size() -> int:
    distributed = _get_distributed_module()
    return int(distributed.get_world_size()) if distributed else 1


def gather_from_ranks(value: Any) -> list[Any]:
    """Return the `value` of each rank, in rank order. It is a collective call."""
    values = [value] * get_world_size()
    if len(values) > 1:
        _get_distributed_module().all_gather_object(values, value)
    return values


def find_shards(plan: Plan) -> set[tuple[int, int]]:
    """Return the count and index of each operator that keeps one of several ranks' elements."""
    transfers = (node.get_properties().state_transfer for node in iter_plans(plan))
    return {
        (transfer.count, transfer.index)
        for transfer in transfers
        if isinstance(transfer, ShardTransfer | PartitionTransfer) and transfer.count > 1
    }


def reject_second_sharding(plan: Plan) -> None:
    """Raise `ValueError` if the caller is an accelerate loader that shards `plan` again.

    accelerate does not tell a dataset that it shards it, so only the call stack shows it.
    """
    if "accelerate" not in sys.modules or get_world_size() == 1 or not find_shards(plan):
        return
    for frame, _ in traceback.walk_stack(sys._getframe()):
        is_accelerate = frame.f_globals.get("__name__") == "accelerate.data_loader"
        if is_accelerate and frame.f_code.co_qualname.startswith(_ACCELERATE_SHARDING_CLASSES):
            raise ValueError(
                f"Trainer and accelerator.prepare divide a DataLoader among the {get_world_size()} "
                "ranks, but this pipeline is already sharded, so rows would be lost; use "
                "aiopipe.training.transformers.PipelineTrainer or aiopipe.training.Loader"
            )
