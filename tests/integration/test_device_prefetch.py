"""Tests of `prefetch_to_device`. The CUDA cases are skipped without a GPU."""

import time

import numpy as np
import pytest
import torch

import aiopipe as ap
from aiopipe.testing import check_cancellation, check_closing, check_resume
from aiopipe.torch import prefetch_to_device

requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a CUDA device")
on_each_device = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=requires_cuda)]
)


def make_array(index):
    return np.full((256, 1024), index, np.float32)


def fail_on_three(index):
    if index == 3:
        raise ValueError("index is 3")
    return np.array([index])


def wait_until_buffered(iterator, count):
    deadline = time.monotonic() + 30
    while len(iterator.root.get_buffered_elements()) < count:
        assert time.monotonic() < deadline
        time.sleep(0.001)


@on_each_device
def test_moves_each_numeric_leaf(device):
    element = {
        "array": np.arange(6).reshape(2, 3)[:, ::-1],
        "pair": (torch.ones(2, dtype=torch.bfloat16), "text"),
        "rows": [{"boxes": torch.tensor([1]).expand(3)}, np.zeros(0)],
        "sparse": torch.eye(2).to_sparse(),
        "count": 7,
    }
    [batch] = prefetch_to_device(ap.from_iterable([element]), device)
    tensors = [batch["array"], batch["pair"][0], batch["rows"][0]["boxes"], batch["rows"][1]]
    tensors.append(batch["sparse"].to_dense())
    assert {tensor.device.type for tensor in tensors} == {device}
    expected = [[[2, 1, 0], [5, 4, 3]], [1, 1], [1, 1, 1], [], [[1, 0], [0, 1]]]
    assert [tensor.tolist() for tensor in tensors] == expected
    assert batch["pair"][0].dtype is torch.bfloat16
    assert (batch["pair"][1], batch["count"]) == ("text", 7)


@on_each_device
@pytest.mark.parametrize("check", [check_resume, check_cancellation, check_closing])
async def test_satisfies_contract(check, device):
    source = ap.range(6).map(fail_on_three)
    await check(lambda: prefetch_to_device(source, device).map(torch.Tensor.tolist))


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=requires_cuda)])
def test_checkpoint_restores_on_another_device(device):
    source = ap.range(12).batch(2)
    with prefetch_to_device(source, device, size=3).iterator() as iterator:
        assert next(iterator).device.type == device
        wait_until_buffered(iterator, 3)
        checkpoint = iterator.checkpoint()
    restored = prefetch_to_device(source, "cpu", size=1).iterator(checkpoint)
    assert torch.cat(list(restored)).tolist() == list(range(2, 12))


@on_each_device
def test_reads_at_most_size_ahead(device):
    read_indices = []
    dataset = prefetch_to_device(ap.range(100).map(read_indices.append), device, size=2)
    with dataset.iterator() as iterator:
        next(iterator)
        wait_until_buffered(iterator, 2)
    assert read_indices == [0, 1, 2]


@requires_cuda
@pytest.mark.parametrize("uses_own_stream", [False, True])
def test_memory_is_not_reused_while_kernels_are_queued(uses_own_stream):
    stream = torch.cuda.Stream() if uses_own_stream else torch.cuda.current_stream()
    extrema = []
    with torch.cuda.stream(stream):
        for batch in prefetch_to_device(ap.range(100).map(make_array), "cuda"):
            torch.cuda._sleep(5_000_000)
            extrema.append(torch.stack(batch.aminmax()))
    torch.cuda.synchronize()
    assert torch.stack(extrema).tolist() == [[index, index] for index in range(100)]


@on_each_device
def test_retained_batches_survive_shared_memory_reuse_and_resharding(device):
    def make_dataset(rank, world_size):
        arrays = ap.range(48).map(lambda index: np.full((256, 1024), index, np.float32))
        batches = arrays.parallel(1, partitions=2, rank=rank, world_size=world_size)
        return prefetch_to_device(batches, device)

    batches = []
    checkpoints = []
    for rank in range(2):
        with make_dataset(rank, 2).iterator() as iterator:
            batches += [next(iterator) for _ in range(8)]
            wait_until_buffered(iterator, 2)
            checkpoints.append(iterator.checkpoint())
    batches += make_dataset(0, 1).iterator(checkpoints)
    assert sorted(batch.unique().item() for batch in batches) == list(range(48))


def test_can_be_added_and_removed_between_runs():
    source = ap.range(8).batch(1)
    with source.iterator() as iterator:
        next(iterator)
        checkpoint = iterator.checkpoint()
    with prefetch_to_device(source, "cpu").iterator(checkpoint, allow_changes=True) as iterator:
        assert next(iterator).item() == 1
        wait_until_buffered(iterator, 2)
        checkpoint = iterator.checkpoint()
    remaining = source.iterator(checkpoint, allow_changes=True)
    assert [batch.item() for batch in remaining] == list(range(2, 8))


def test_graph_round_trip():
    graph = prefetch_to_device(ap.range(4).batch(2), torch.device("cpu")).to_graph()
    assert [batch.tolist() for batch in ap.from_graph(graph)] == [[0, 1], [2, 3]]


@pytest.mark.parametrize(
    ("arguments", "error_type", "message"),
    [
        (([1], "cpu"), TypeError, "dataset must be a Dataset"),
        ((ap.range(1), "gpu"), ValueError, "device must be .* got 'gpu'"),
        ((ap.range(1), "cuda:99"), ValueError, "device must be .* got 'cuda:99'"),
        ((ap.range(1), "cpu", 0), ValueError, "size must be"),
    ],
)
def test_rejects_invalid_arguments(arguments, error_type, message):
    with pytest.raises(error_type, match=message):
        prefetch_to_device(*arguments)


def make_array_or_fail(index):
    return make_array(fail_on_three(index)[0])


def read_first_values(iterator, count):
    values = []
    for _ in range(count):
        try:
            values.append(int(next(iterator)[0, 0]))
        except ValueError:
            values.append("error")
    return values


@on_each_device
@pytest.mark.parametrize("first_workers", [0, 1])
def test_checkpoint_after_parallel_holds_no_batch(device, first_workers):
    source = ap.range(12).map(make_array_or_fail)
    dataset = prefetch_to_device(source.parallel(1, partitions=3), device, size=3)
    first = prefetch_to_device(source.parallel(first_workers, partitions=3), device, size=3)
    values = []
    checkpoint = None
    for resumed in [first, *[dataset] * 7]:
        with resumed.iterator(checkpoint) as iterator:
            values += read_first_values(iterator, 1)
            wait_until_buffered(iterator, 3)
            checkpoint = iterator.checkpoint()
    assert len(checkpoint) < 10_000
    with dataset.iterator(checkpoint) as iterator:
        values += read_first_values(iterator, 4)
        assert list(iterator) == list(dataset.iterator(iterator.checkpoint())) == []
    assert values == [0, 1, 2, "error", *range(4, 12)]


@requires_cuda
def test_consumer_stream_waits_for_tensors_that_the_pipeline_computed():
    def compute_on_device(index):
        tensor = torch.zeros(8, device="cuda")
        torch.cuda._sleep(50_000_000)
        return tensor.add_(index)

    with torch.cuda.stream(torch.cuda.Stream()):
        dataset = prefetch_to_device(ap.range(5).map(compute_on_device), "cuda")
        assert [int(tensor[0]) for tensor in dataset] == list(range(5))
