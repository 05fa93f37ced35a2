"""Every kind of replay is verified against all the elements yielded before the checkpoint."""

import asyncio
import itertools
import random

import msgpack
import numpy as np
import pytest

import aiopipe as ap
from aiopipe.sources import replay_checksum
from aiopipe.testing import check_resume
from tests.support.helpers import collect_outcomes, pack_with_checksum, save_checkpoint_after


def generate_rows(rows):
    yield from rows


async def generate_async(rows):
    for row in rows:
        yield row


def create_queue(rows):
    queue = asyncio.Queue()
    for row in rows:
        queue.put_nowait(row)
    queue.shutdown()
    return queue


def make_replayed_dataset(source, **options):
    return ap.from_iterable(source, resume="replay", **options)


SOURCES = {
    "generator function": lambda rows, **options: make_replayed_dataset(
        lambda: generate_rows(rows), **options
    ),
    "async function": lambda rows, **options: make_replayed_dataset(
        lambda: generate_async(rows), **options
    ),
    "one-shot": lambda rows, **options: make_replayed_dataset(iter(rows), **options),
    "async one-shot": lambda rows, **options: make_replayed_dataset(
        generate_async(rows), **options
    ),
    "between passes": lambda rows, **options: (
        make_replayed_dataset(iter(rows), **options).take(5).repeat(len(rows) // 5)
    ),
    "merged": lambda rows, **options: ap.merge(
        make_replayed_dataset(generate_async(rows), **options)
    ),
    "queue": lambda rows, **options: ap.from_queue(create_queue(rows), resume="replay", **options),
}
INNER_STREAMS = {
    "generator": lambda rows: ap.range(1).flat_map(lambda _: generate_rows(rows)),
    "async generator": lambda rows: ap.range(1).flat_map(lambda _: generate_async(rows)),
    "iterator": lambda rows: ap.range(1).flat_map(lambda _: iter(rows)),
    "interleaved": lambda rows: ap.range(1).interleave(lambda _: generate_rows(rows), 2),
}
ALL_KINDS = SOURCES | INNER_STREAMS


def create_rows(edited_index=None):
    return [{"id": index, "label": index == edited_index} for index in range(30)]


@pytest.mark.parametrize("edited_index", [0, 19, 24])
@pytest.mark.parametrize("kind", ALL_KINDS)
async def test_edit_of_any_skipped_element_is_rejected(kind, edited_index):
    build = ALL_KINDS[kind]
    blob = await save_checkpoint_after(build(create_rows()), 25)
    async with build(create_rows(edited_index)).iterator(blob) as iterator:
        blob_before_replay = iterator.checkpoint()
        for _ in range(2):
            with pytest.raises(ap.CheckpointError, match="verify=False"):
                await anext(iterator)
        blob_after_failure = iterator.checkpoint()
    for saved in blob, blob_before_replay, blob_after_failure:
        assert await collect_outcomes(build(create_rows()), saved) == create_rows()[25:]
        with pytest.raises(ap.CheckpointError, match="verify=False"):
            await anext(build(create_rows(edited_index)).iterator(saved))


@pytest.mark.parametrize("kind", ALL_KINDS)
async def test_mutation_by_consumer_does_not_fail_replay(kind):
    await check_resume(lambda: ALL_KINDS[kind](create_rows()[:10]).map(lambda row: row.pop("id")))


@pytest.mark.parametrize("was_verified", [True, False])
@pytest.mark.parametrize("kind", SOURCES)
async def test_verify_false_skips_by_count(kind, was_verified):
    build = SOURCES[kind]
    blob = await save_checkpoint_after(build(create_rows(), verify=was_verified), 25)
    assert (
        await collect_outcomes(build(create_rows(3), verify=not was_verified), blob)
        == create_rows()[25:]
    )


async def test_inner_generator_resumes_once_verify_false_is_added():
    blob = await save_checkpoint_after(INNER_STREAMS["generator"](create_rows()), 25)
    dataset = ap.range(1).flat_map(
        lambda _: make_replayed_dataset(generate_rows(create_rows(3)), verify=False)
    )
    assert await collect_outcomes(dataset, blob) == create_rows()[25:]


def test_checksum_does_not_depend_on_when_it_is_saved():
    values = [1, 0.5, "text", "long" * 100, None, b"bytes", [1], np.arange(3), float("nan")] * 100
    dataset = make_replayed_dataset(lambda: iter(values))
    save_positions = set(random.Random(0).sample(range(900), 20))
    with dataset.iterator() as iterator:
        for position, _ in enumerate(iterator):
            if position in save_positions:
                assert len(list(dataset.iterator(iterator.checkpoint()))) == 899 - position


async def test_collect_computes_no_checksum(monkeypatch):
    monkeypatch.setattr(replay_checksum.ReplayChecksum, "add", None)
    for kind in "generator function", "queue", "generator":
        assert await ALL_KINDS[kind]([1, 2]).collect() == [1, 2]


async def test_one_shot_source_is_verified_across_iterators():
    dataset = make_replayed_dataset(iter("abcd"))
    await dataset.take(2).collect()
    blob = await save_checkpoint_after(dataset, 1)
    assert list(make_replayed_dataset(iter("abcd")).iterator(blob)) == ["d"]
    with pytest.raises(ap.CheckpointError, match="first 3 elements differ"):
        list(make_replayed_dataset(iter("bacd")).iterator(blob))


@pytest.mark.parametrize(
    ("field", "value"),
    [("first", "6f9921b8193dcd06"), ("trail", 1018128139)],
)
async def test_version_1_checksum_is_still_verified(field, value):
    def build(start):
        return make_replayed_dataset(
            lambda: ({"id": index} for index in itertools.count(start))
        ).take(41)

    data = msgpack.unpackb(await save_checkpoint_after(build(0), 40))
    prefix = "Iterator::Take::FromIterable"
    del data["state"][f"{prefix}:checksum"]
    data["state"][f"{prefix}:{field}"] = value  # As version 0.1.0 computed it for these rows.
    blob = pack_with_checksum(data | {"version": 1})
    assert await collect_outcomes(build(0), blob) == [{"id": 40}]
    with pytest.raises(ap.CheckpointError, match="first 40 elements differ"):
        list(build(1).iterator(blob))
