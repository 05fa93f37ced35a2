"""Running entire pipelines on the workers of a Dask cluster. It requires the `dask` extra."""

from collections.abc import Sequence
from typing import Any

from aiopipe.core.bounded_buffer import DEFAULT_MAX_BYTES
from aiopipe.dask.shards import DEFAULT_CHUNK_SIZE, Distribute
from aiopipe.dataset import Dataset
from aiopipe.execution.backends.dask import DaskClient

__all__ = ["distribute"]


def distribute[T](
    client: DaskClient,
    datasets: Dataset[T] | Sequence[Dataset[T]],
    *,
    parts: int = 1,
    near: Sequence[str | None] | None = None,
    chunk_size: int = DEFAULT_CHUNK_SIZE,
    max_bytes: int = DEFAULT_MAX_BYTES,
    rank: int = 0,
    world_size: int = 1,
) -> Dataset[T]:
    """Run shards on Dask workers, and yield their elements in round-robin order.

    An exhausted shard leaves the rotation, and an element's error occupies that element's position,
    so the order depends on neither timing nor the cluster. All shards run concurrently, ahead of
    the consumer.

    A checkpoint holds every shard's position and the elements that have arrived. If a worker dies,
    its shards resume on another worker from their latest chunks. The client, the cluster and every
    keyword except `parts` and `rank` may differ when a checkpoint is restored. Another `world_size`
    needs the checkpoints of all old ranks, as for `Dataset.parallel`.

    Args:
        client: A sync or async `distributed.Client`.
        datasets: One dataset or several. Each is a shard.
        parts: The number of shards into which each dataset is partitioned, near its source.
        near: A host, a worker's address or `None` for each dataset. The dataset's shards run there
            if the cluster has such a worker.
        chunk_size: The maximum number of elements in one transfer.
        max_bytes: The approximate limit on the buffered bytes of all shards.
        rank: The index of this consumer. It gets shards `rank`, `rank + world_size` and so on.
        world_size: The number of consumers, at most the number of shards.

    Returns:
        A dataset of the elements of all shards.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: `near` has the wrong length, `rank` or `world_size` is out of range, a dataset
            cannot be partitioned, or several datasets share a `RateLimit`.
    """
    dataset_list: Any = [datasets] if isinstance(datasets, Dataset) else datasets
    return Dataset(
        Distribute(client, dataset_list, parts, near, chunk_size, max_bytes, rank, world_size)
    )
