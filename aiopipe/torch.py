"""PyTorch integration: tensor batches, and pipelines in a `DataLoader`. It imports torch."""

import os
import secrets
import sys
import tempfile
import threading
import weakref
from collections.abc import Mapping, Sequence
from multiprocessing.context import get_spawning_popen
from pathlib import Path
from typing import Any, Self

import filelock
import torch
from torch.utils.data import ChainDataset, IterableDataset, get_worker_info

from aiopipe.core import validators
from aiopipe.core.plan import Plan
from aiopipe.core.randomness import derive_key
from aiopipe.dataset import Dataset
from aiopipe.elements.stacking import stack_column
from aiopipe.elements.structure import combine_rows, map_leaves
from aiopipe.elements.tensors import convert_to_tensor
from aiopipe.errors import CheckpointError
from aiopipe.integrations.ranks import reject_second_sharding
from aiopipe.integrations.source_adapters import is_partitioned_worker
from aiopipe.iteration.iterator import DatasetIterator
from aiopipe.operators.flow.device_prefetch import PrefetchToDevice
from aiopipe.parallel.task import PartitionPlanner
from aiopipe.planning.partition_reseeding import reseed_partition
from aiopipe.planning.validation import validate_plan
from aiopipe.serialization.pickling import adopt_script_classes

__all__ = ["TorchDataset", "as_iterable_dataset", "collate", "prefetch_to_device", "to_tensors"]


_HISTORY_LENGTH = 16


def collate(rows: Sequence[Any]) -> Any:
    """Stack rows as `ap.stack` does, but return a tensor for each numeric array.

    Tensors of one shape and dtype are stacked by torch, so they keep their device and gradients.

    Args:
        rows: The elements of one batch, all with the same structure.

    Returns:
        That structure, with one batch in each leaf.

    Raises:
        ValueError: The rows differ in structure or shape.

    >>> from aiopipe.torch import collate
    >>> collate([{"id": 1, "text": "a"}, {"id": 2, "text": "b"}])
    {'id': tensor([1, 2]), 'text': ['a', 'b']}
    """
    return combine_rows(rows, _stack_column)


def _stack_column(column: Sequence[Any], path: str) -> Any:
    are_tensors = all(isinstance(value, torch.Tensor) for value in column)
    if are_tensors and len({(value.shape, value.dtype) for value in column}) == 1:
        return torch.stack(list(column))
    return to_tensors(stack_column(column, path))


def to_tensors(batch: Any) -> Any:
    """Convert each numeric array in a structure to a tensor.

    A tensor shares the memory of its array, unless that is read-only or not contiguous. Arrays with
    no tensor equivalent, such as dates, text and masked arrays, are unchanged.

    Args:
        batch: Any structure, such as a batch from `ap.pad` or `pack`.

    Returns:
        The same structure, with tensors as leaves.

    >>> from aiopipe.torch import to_tensors
    >>> list(ap.from_iterable([[1], [2, 3]]).batch(2, collate=ap.pad()).map(to_tensors))
    [tensor([[1, 0],
            [2, 3]])]
    """
    return map_leaves(convert_to_tensor, batch)


def prefetch_to_device(
    dataset: Dataset[Any], device: str | int | torch.device, size: int = 2
) -> Dataset[Any]:
    """Copy elements to `device` in the background, while the training step runs.

    Numeric arrays and tensors in dicts, tuples and lists become tensors on `device`. Other values
    are unchanged. On CUDA the copies use pinned memory and a side stream, and each element is ready
    on the stream that is current when it is requested. The pipeline runs on its own thread, as with
    `prefetch(thread=True)`.

    A checkpoint can be restored on any device. It holds the host copies of the buffered elements,
    except directly after `parallel` with workers, where they are computed again.

    Args:
        dataset: The pipeline, usually of batches.
        device: The target, as for `torch.device`. `"cuda"` is the device that is current when an
            iterator is created.
        size: The maximum number of elements that are copied ahead.

    Returns:
        A dataset of the same elements, on `device`.

    Raises:
        TypeError: `dataset` is not a `Dataset`, or `size` is not an integer.
        ValueError: `device` is not an available device, or `size` is not positive.

    >>> from aiopipe.torch import prefetch_to_device
    >>> list(prefetch_to_device(ap.range(4).batch(2), "cpu"))
    [tensor([0, 1]), tensor([2, 3])]
    """
    validators.dataset("prefetch_to_device: dataset", dataset)
    return Dataset(PrefetchToDevice(dataset._plan, _get_device_name(device), size))


def _get_device_name(device: str | int | torch.device) -> str:
    message = f"prefetch_to_device: device must be an available torch device, got {device!r:.100}"
    try:
        target = torch.device(device)
    except RuntimeError as error:
        raise ValueError(f"{message}: {error}") from None
    if target.type == "cuda" and (target.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"{message}: the CUDA device count is {torch.cuda.device_count()}")
    return str(target)


def as_iterable_dataset[T](dataset: Dataset[T]) -> TorchDataset[T]:
    """Wrap `dataset` for a `DataLoader` or torchdata's `StatefulDataLoader`.

    Workers partition the pipeline as close to its sources as is correct, and each element is
    yielded once. Iteration raises `ValueError` with the reason if they cannot partition it. Each
    pass is a new epoch. To partition among ranks, use `shard` in the pipeline.

    Args:
        dataset: The pipeline.

    Returns:
        A PyTorch `IterableDataset`, for use with or without workers.

    Raises:
        TypeError: `dataset` is not a `Dataset`.

    >>> from aiopipe.torch import as_iterable_dataset
    >>> from torch.utils.data import DataLoader
    >>> list(DataLoader(as_iterable_dataset(ap.range(5).batch(2)), batch_size=None))
    [tensor([0, 1]), tensor([2, 3]), tensor([4])]
    """
    return TorchDataset(dataset)


class TorchDataset[T](IterableDataset):  # type: ignore[misc]
    """The `IterableDataset` that `as_iterable_dataset` returns."""

    def __init__(self, dataset: Dataset[T]) -> None:
        validators.dataset("as_iterable_dataset: dataset", dataset)
        self.dataset = dataset
        # Instances that are created in different workers must get the same seed.
        worker = get_worker_info()
        self._base_seed = (
            derive_key(worker.seed - worker.id) >> 1 if worker else secrets.randbits(63)
        )
        self._epochs = _EpochCounter()
        self._planner: PartitionPlanner | None = None

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch of the next pass, in persistent workers too.

        Args:
            epoch: A non-negative integer.

        Raises:
            TypeError: `epoch` is not an integer.
            ValueError: `epoch` is negative.
        """
        reject_second_sharding(self.dataset._plan)
        self._epochs.set_next_epoch(validators.natural("set_epoch: epoch", epoch))

    def __getstate__(self) -> dict[str, Any]:
        # Validate here, because an executor cannot be pickled for a worker.
        if get_spawning_popen():
            validate_plan(self.dataset._plan, _reject_executors)
        return dict(vars(self))

    def __len__(self) -> int:
        return len(self.dataset)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> _EpochIterator[T]:
        reject_second_sharding(self.dataset._plan)
        worker = get_worker_info()
        if self._epochs.pass_count and sys._getframe(1).f_code is ChainDataset.__iter__.__code__:
            raise ValueError(
                "persistent workers cannot agree on the epoch of a dataset in a ChainDataset, "
                "which some may not reach in a pass; join the pipelines with concatenate"
            )
        count, index = (worker.num_workers, worker.id) if worker else (1, 0)
        if worker:
            adopt_script_classes()
        if count > 1:
            is_partitioned_worker.set()
        return _EpochIterator(self, count, index, self._epochs.start_pass())

    def _get_planner(self) -> PartitionPlanner:
        if get_worker_info() is None:
            return PartitionPlanner(self.dataset._plan)
        if self._planner is None:
            self._planner = PartitionPlanner(validate_plan(self.dataset._plan, _reject_executors))
        return self._planner


def _reject_executors(plan: Plan) -> None:
    if plan.get_properties().uses_processes:
        raise ValueError(
            f"{plan.get_label()} cannot run in a DataLoader's worker, which can neither start "
            "processes nor use its parent's executor or client; leave it out, or pass num_workers=0"
        )


class _EpochIterator[T]:
    """One worker's partition of one epoch. `StatefulDataLoader` saves and restores it."""

    def __init__(self, source: TorchDataset[T], worker_count: int, worker: int, epoch: int) -> None:
        self._source = source
        self._worker_count = worker_count
        self._worker = worker
        self._open_iterator(None, epoch, source._base_seed)

    def _open_iterator(self, checkpoint: bytes | None, epoch: int, base_seed: int) -> None:
        plan = self._source._get_planner().get_partition(
            self._worker_count, self._worker, base_seed
        )
        worker = get_worker_info()
        if worker:  # PyTorch has seeded only the global generators.
            reseed_partition(plan, derive_key(worker.seed, epoch))
        self._iterator: DatasetIterator[T] = DatasetIterator(plan, checkpoint, epoch)
        self._epoch = epoch
        self._base_seed = base_seed

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        return next(self._iterator)

    def state_dict(self) -> dict[str, Any]:
        return {
            "workers": self._worker_count,
            "epoch": self._epoch,
            "entropy": self._base_seed,
            "checkpoint": self._iterator.checkpoint(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["workers"] != self._worker_count:
            raise CheckpointError(
                f"the state was saved with {state['workers']} workers, not {self._worker_count}"
            )
        self._open_iterator(state["checkpoint"], state["epoch"], state["entropy"])
        self._source.set_epoch(self._epoch + 1)


class _EpochCounter:
    """Assigns the next epoch to each pass, and the same epoch to all workers of a pass.

    A loader does not notify its dataset of a pass, and the workers' copies may not outlive it. The
    counter is therefore in shared memory, and the first worker to arrive increments it. Each
    `set_epoch` starts a new generation, so that a late worker of an earlier pass cannot take its
    epoch.
    """

    def __init__(self) -> None:
        self._latest_generation = torch.zeros((), dtype=torch.int64, device="cpu").share_memory_()
        """The latest generation."""
        self._next_epochs = self._latest_generation.new_zeros(_HISTORY_LENGTH).share_memory_()
        """The next epoch of each generation, in a ring buffer."""
        self._passes = self._latest_generation.new_zeros((_HISTORY_LENGTH, 2)).share_memory_()
        """The token and the epoch of each pass, latest first."""
        self._generation = 0
        self._sequence_number = _WorkerSequenceNumber()
        self.pass_count = 0
        """The number of passes that this worker has started."""
        # Unlike a semaphore, a file lock is released when its holder is killed.
        self._lock_path = Path(tempfile.gettempdir(), f"aiopipe-{secrets.token_hex(8)}.lock")
        weakref.finalize(self, _remove_lock_file, self._lock_path, os.getpid())

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Give a copy by `pickle` or `deepcopy` its own counter. A worker's is already shared."""
        vars(self).update(state)
        for tensor in (self._latest_generation, self._next_epochs, self._passes):
            tensor.share_memory_()

    def set_next_epoch(self, epoch: int) -> None:
        with filelock.FileLock(self._lock_path):
            if get_worker_info() is None:
                self._latest_generation += 1
                self._generation = int(self._latest_generation)
            self._next_epochs[self._generation % _HISTORY_LENGTH] = epoch

    def start_pass(self) -> int:
        """Return the epoch of the pass that this process is starting."""
        with filelock.FileLock(self._lock_path):
            worker = get_worker_info()
            token = secrets.randbits(63)
            if worker is None or self.pass_count:  # A persistent worker predates this pass.
                self._generation = int(self._latest_generation)
            if worker:
                self.pass_count += 1
                token = (
                    derive_key(self._sequence_number.get_value() - worker.id, self.pass_count) >> 1
                )
            passes = self._passes.numpy()
            if token not in passes[:, 0]:
                passes[1:] = passes[:-1]
                passes[0] = token, int(self._next_epochs[self._generation % _HISTORY_LENGTH])
                self._next_epochs[self._generation % _HISTORY_LENGTH] += 1
            return int(passes[passes[:, 0] == token][0, 1])


class _Counter(threading.local):
    """A thread-local counter with a random initial value."""

    def __init__(self) -> None:
        self.value = secrets.randbits(63)

    def increment(self) -> int:
        self.value += 1
        return self.value


class _WorkerSequenceNumber:
    """Assigns a sequence number to each process that copies it by `fork` or by `pickle`.

    One thread starts a loader's workers consecutively, so a worker's number minus its ID identifies
    its pass. The loader's seed cannot, because the user may reset it.
    """

    fork_counter = _Counter()
    fork_number = 0

    def __init__(self, pickle_number: int | None = None) -> None:
        self._pickle_counter = _Counter()
        self._pickle_number = pickle_number
        self._pid = os.getpid()

    def __reduce__(self) -> tuple[Any, ...]:
        return _WorkerSequenceNumber, (self._pickle_counter.increment(),)

    def get_value(self) -> int:
        was_pickled = self._pid == os.getpid()
        return (
            self._pickle_number
            if was_pickled and self._pickle_number
            else _WorkerSequenceNumber.fork_number
        )

    @classmethod
    def record_fork(cls) -> None:
        cls.fork_number = cls.fork_counter.value
        cls.fork_counter.value = secrets.randbits(63)


if sys.platform != "win32":
    os.register_at_fork(
        before=_WorkerSequenceNumber.fork_counter.increment,
        after_in_child=_WorkerSequenceNumber.record_fork,
    )


def _remove_lock_file(path: Path, owner_pid: int) -> None:
    if os.getpid() == owner_pid:
        path.unlink(missing_ok=True)
