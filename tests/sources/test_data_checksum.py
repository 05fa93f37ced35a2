"""A restore detects any edit of a list or array, and accepts items that a consumer has mutated."""

import array
import collections
import types
from pathlib import Path

import numpy as np
import pytest

import aiopipe as ap
from aiopipe.sources import content_checksum
from tests.support.helpers import save_checkpoint_after

LENGTH = 5000
UNSAMPLED_INDEX = 101


def create_numbers(edited_index=None):
    return [-1 if index == edited_index else index for index in range(LENGTH)]


def create_rows(edited_index=None):
    return [{"id": number} for number in create_numbers(edited_index)]


def mutate_sparsely(row):
    if row["id"] % 7 == 3:
        row["seen"] = True
    return row["id"]


def mutate_always(row):
    row["seen"] = True
    return row["id"]


SOURCES = {
    "list": ap.from_iterable,
    "tuple of pairs": lambda numbers: ap.from_iterable(tuple(enumerate(numbers))),
    "deque": lambda numbers: ap.from_iterable(collections.deque(numbers)),
    "array.array": lambda numbers: ap.from_iterable(array.array("i", numbers)),
    "ndarray": lambda numbers: ap.from_iterable(np.array(numbers)),
    "columns": lambda numbers: ap.from_arrays({"x": np.zeros(LENGTH), "y": numbers}),
    "object column": lambda numbers: ap.from_arrays([{"id": number} for number in numbers]),
    "shuffled": lambda numbers: ap.from_iterable(numbers).shuffle(seed=0),
    "inner": lambda numbers: ap.range(1).flat_map(lambda _: ap.from_iterable(numbers)),
}
READ_ORDERS = {
    "sequential": lambda dataset: dataset,
    "shuffled": lambda dataset: dataset.shuffle(seed=0),
    "sharded": lambda dataset: dataset.shard(2, 1),
    "zipped": lambda dataset: ap.zip(dataset, ap.count()).map(lambda pair: pair[0]),
    "concatenated": lambda dataset: dataset.take(20).filter(bool).concatenate(dataset.skip(20)),
}


@pytest.mark.parametrize("position", [10, 200])
@pytest.mark.parametrize("kind", SOURCES)
async def test_edit_between_sampled_items_is_rejected(kind, position):
    build = SOURCES[kind]
    blob = await save_checkpoint_after(build(create_numbers()), position)
    assert len(list(build(create_numbers()).iterator(blob))) == LENGTH - position
    with pytest.raises(ap.CheckpointError, match="checksum of its content"):
        list(build(create_numbers(UNSAMPLED_INDEX)).iterator(blob))


async def test_edit_of_memory_map_is_rejected(tmp_path):
    values = np.memmap(tmp_path / "values", np.int64, "w+", shape=LENGTH)
    dataset = ap.from_arrays(values)
    blob = await save_checkpoint_after(dataset, 1)
    values[UNSAMPLED_INDEX] = 1
    with pytest.raises(ap.CheckpointError, match="checksum of its content"):
        dataset.iterator(blob)


@pytest.mark.parametrize("mutate", [mutate_sparsely, mutate_always])
@pytest.mark.parametrize("position", [30, 2000])
@pytest.mark.parametrize("order", READ_ORDERS)
async def test_mutated_rows_are_accepted_and_unread_rows_are_verified(order, position, mutate):
    def build(rows):
        return READ_ORDERS[order](ap.from_iterable(rows)).map(mutate)

    expected = list(build(create_rows()))
    blob = await save_checkpoint_after(build(create_rows()), position)
    blob = build(create_rows()).iterator(blob).checkpoint()
    assert list(build(create_rows()).iterator(blob)) == expected[position:]
    with pytest.raises(ap.CheckpointError, match="content"):
        build(create_rows(edited_index=expected[position])).iterator(blob)


async def test_mutated_row_at_several_indices_is_accepted():
    def build():
        return ap.from_iterable(create_rows()[:50] * 3).map(mutate_always)

    assert len(list(build().iterator(await save_checkpoint_after(build(), 10)))) == 140


def test_dataset_whose_rows_were_mutated_restores_and_saves_again():
    def build():
        return ap.from_iterable(create_rows()).map(mutate_always)

    dataset = build()
    with dataset.iterator() as iterator:
        initial_blob = iterator.checkpoint()
        expected = list(iterator)
    assert list(dataset.iterator(initial_blob)) == expected
    assert list(build().iterator(dataset.iterator().checkpoint())) == expected


async def test_mutated_object_in_array_is_accepted():
    class Counter:
        count = 0

    def increment_count(counter):
        counter.count += 1
        return counter.count

    def build():
        return ap.from_arrays([Counter(), Counter(), types.SimpleNamespace(count=4)])

    blob = await save_checkpoint_after(build().map(increment_count), 1)
    assert list(build().map(increment_count).iterator(blob)) == [1, 5]


async def test_finished_job_rejects_edit_of_processed_row(tmp_path):
    async def run_job(rows):
        dataset = ap.from_iterable(rows).map(mutate_always)
        await dataset.write_jsonl(tmp_path / "out.jsonl", checkpoint=tmp_path / "job.ckpt")

    await run_job(create_rows())
    await run_job(create_rows())
    with pytest.raises(ap.CheckpointError, match="checksum of its content"):
        await run_job(create_rows(UNSAMPLED_INDEX))


async def test_resharding_rejects_edit():
    blobs = [
        await save_checkpoint_after(ap.from_iterable(create_numbers()).shard(2, rank), 5)
        for rank in range(2)
    ]
    with pytest.raises(ap.CheckpointError, match="checksum of its content"):
        ap.from_iterable(create_numbers(UNSAMPLED_INDEX)).shard(3, 0).iterator(blobs)


async def test_verify_false_skips_checksum():
    blob = await save_checkpoint_after(ap.from_iterable(create_numbers()), 200)
    edited = ap.from_iterable(create_numbers(UNSAMPLED_INDEX), verify=False)
    assert list(edited.iterator(blob)) == create_numbers()[200:]


async def test_paths_may_move_but_not_change_order():
    def build(directory, labels):
        return ap.from_iterable([Path(directory, label, "data.json") for label in labels])

    blob = await save_checkpoint_after(build("/old", "ab"), 1)
    assert list(build("/new/data", "ab").iterator(blob)) == [Path("/new/data/b/data.json")]
    with pytest.raises(ap.CheckpointError, match="checksum of its content"):
        build("/old", "ba").iterator(blob)


def test_checksum_is_computed_once_and_only_to_save_or_restore(monkeypatch):
    calls = []
    monkeypatch.setattr(
        content_checksum, "compute_checksum", lambda items: calls.append(items) or 0
    )
    dataset = ap.from_iterable(create_rows())
    iterator = dataset.iterator()
    next(iterator)
    assert len(calls) == 0
    blobs = [iterator.checkpoint(), iterator.checkpoint()]
    assert len(calls) == 1
    dataset.iterator(blobs[1]).checkpoint()
    assert len(calls) == 2
