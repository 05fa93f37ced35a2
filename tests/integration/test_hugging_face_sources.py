"""The datasets of Hugging Face as sources."""

import datasets
import pytest
from torchdata.stateful_dataloader import StatefulDataLoader

import aiopipe as ap
from aiopipe.testing import check_resume
from tests.support.helpers import save_checkpoint_after

pytestmark = pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")


def create_table(values=range(6)):
    return datasets.Dataset.from_dict({"x": list(values)})


def create_stream(values=range(6)):
    return create_table(values).to_iterable_dataset(num_shards=3)


def create_loader(stream, num_workers=0):
    return StatefulDataLoader(stream, batch_size=None, num_workers=num_workers)


def create_shuffled_stream():
    shuffled = create_stream().shuffle(seed=0, buffer_size=3)
    return datasets.concatenate_datasets([create_stream(), shuffled])


every_wrapper = pytest.mark.parametrize(
    "wrap", [lambda stream: stream, lambda stream: lambda: stream, create_loader]
)


@every_wrapper
async def test_loaded_state_applies_to_one_pass(wrap):
    await check_resume(lambda: ap.from_iterable(wrap(create_stream())).repeat(2))
    stream = create_stream()
    blob = await save_checkpoint_after(ap.from_iterable(wrap(stream)), 4)
    assert list(ap.from_iterable(wrap(stream)).iterator(blob)) == [{"x": 4}, {"x": 5}]
    assert list(stream) == list(create_table())


async def test_transformed_stream_resumes():
    def build():
        stream = create_stream().map(lambda batch: {"y": batch["x"]}, batched=True, batch_size=4)
        return ap.from_iterable(stream.filter(lambda row: row["x"] != 2))

    await check_resume(build)


@every_wrapper
async def test_restore_sets_epoch(wrap):
    stream = create_stream()
    stream.set_epoch(3)
    expected = list(stream)
    assert expected != list(create_stream())
    blob = await save_checkpoint_after(ap.from_iterable(wrap(stream)), 1)
    assert list(ap.from_iterable(wrap(create_stream())).iterator(blob)) == expected[1:]


@pytest.mark.parametrize(
    "create_source",
    [
        create_shuffled_stream,
        lambda: create_shuffled_stream,
        lambda: create_loader(create_shuffled_stream()),
    ],
)
async def test_shuffled_stream_needs_replay(create_source):
    with pytest.raises(ap.ExternalStateError, match=r'shuffle buffer.*resume="replay"'):
        await save_checkpoint_after(ap.from_iterable(create_source()), 1)
    await check_resume(lambda: ap.from_iterable(create_source(), resume="replay"))


@pytest.mark.parametrize(
    ("create_source", "cause"),
    [
        (create_shuffled_stream, "shuffle buffer"),
        (lambda: create_loader(create_stream(), num_workers=1), "workers lose their position"),
    ],
)
def test_incomplete_state_is_reported_before_iteration(create_source, cause):
    with pytest.raises(ap.ExternalStateError, match=cause):
        ap.from_iterable(create_source()).check_external_state()


def test_cache_rejects_other_stream(tmp_path):
    def read_cached(row_count):
        return list(ap.from_iterable(create_stream().take(row_count)).cache(tmp_path))

    assert read_cached(2) == read_cached(2) == [{"x": 0}, {"x": 1}]
    with pytest.raises(ap.CheckpointError):
        read_cached(3)


async def test_other_split_is_rejected():
    blob = await save_checkpoint_after(ap.from_iterable(create_table().select([4, 0, 2])), 2)
    assert list(ap.from_iterable(create_table().select([4, 0, 2])).iterator(blob)) == [{"x": 2}]
    with pytest.raises(ap.CheckpointError, match="content"):
        ap.from_iterable(create_table().select([1, 3, 4])).iterator(blob)


async def test_other_rows_are_rejected_without_running_transform():
    def build(values):
        return ap.from_iterable(create_table(values).with_transform(pytest.fail))

    blob = await save_checkpoint_after(build([1, 2, 3]), 0)
    build([1, 2, 3]).iterator(blob).close()
    with pytest.raises(ap.CheckpointError, match="checksum of its content"):
        build([1, 9, 3]).iterator(blob)


@pytest.mark.parametrize(
    "table", [create_table([]), datasets.Dataset.from_list([{"image": {"path": "a.png"}}])]
)
async def test_table_without_sampled_values_is_saved(table):
    await check_resume(lambda: ap.from_iterable(table))


def test_table_rows_are_read_in_batches(monkeypatch):
    table = datasets.Dataset.from_list([{"x": n, "tags": [n]} for n in range(600)]).shuffle(seed=0)
    expected = [table[index] for index in ap.range(600).shuffle(seed=1).repeat(2)]
    keys = []
    get_item = datasets.Dataset.__getitem__
    monkeypatch.setattr(
        datasets.Dataset, "__getitem__", lambda self, key: keys.append(key) or get_item(self, key)
    )
    dataset = ap.from_iterable(table).shuffle(seed=1).repeat(2)
    with dataset.iterator() as iterator:
        rows = [next(iterator) for _ in range(7)]
    rows += dataset.iterator(iterator.checkpoint())
    assert rows == expected
    assert len(keys) < 60


def test_transform_receives_only_requested_rows():
    batches = []
    table = create_table().with_transform(lambda batch: batches.append(batch["x"]) or batch)
    with ap.from_iterable(table).iterator() as iterator:
        assert next(iterator) == {"x": 0}
    assert batches == [[0]]
