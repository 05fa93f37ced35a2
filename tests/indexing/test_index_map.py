"""Index push-down through `skip`, `take`, `shard`, `split` and `zip`."""

import itertools

import pytest

import aiopipe as ap
from aiopipe.testing import Raised, outcomes
from tests.support.helpers import (
    collect_outcomes,
    make_async,
    make_failing,
)


def make_streamed(dataset):
    return dataset.filter(lambda x: True)


@pytest.mark.parametrize(
    "select_elements",
    [
        lambda dataset: dataset.skip(17),
        lambda dataset: dataset.prefetch(2).shard(5, 3, even="pad"),
        lambda dataset: dataset.shuffle(seed=0).take(3),
        lambda dataset: dataset.split([0.9, 0.1], seed=0)[1],
        lambda dataset: (
            ap.zip(ap.count(), dataset.concatenate(dataset)).shard(9, 1).map(lambda pair: pair[1])
        ),
    ],
)
async def test_function_is_not_called_for_unselected_elements(select_elements):
    calls = []
    dataset = ap.range(20).map(make_async(lambda x: calls.append(x) or x), concurrency=4)
    assert sorted(await select_elements(dataset).collect()) == sorted(calls) != []


def test_stateful_function_receives_every_element():
    calls = []
    list(ap.range(5).map(ap.stateful(lambda x: calls.append(x))).skip(4))
    assert calls == list(range(5))


def test_getitem_receives_only_selected_indices_as_python_integers():
    requested_indices = []

    class Photos:
        def __len__(self):
            return 10**9

        def __getitem__(self, index):
            requested_indices.append(index)
            return index

    assert list(ap.from_iterable(Photos()).shuffle(seed=0).shard(8, 3).take(2)) == requested_indices
    assert [type(index) for index in requested_indices] == [int, int]


async def test_shrunken_list_raises_for_each_missing_element_and_ends():
    items = list(range(4))
    async with ap.from_iterable(items).skip(1).iterator() as iterator:
        del items[2:]
        assert await outcomes(iterator, 9) == [
            1,
            *[Raised("IndexError", "list index out of range")] * 2,
        ]


def test_error_note_names_the_source_index():
    with pytest.raises(ValueError, match="bad 6") as caught:
        list(ap.range(9).map(make_failing(6)).shuffle(seed=0))
    assert "at element 6 of range(9)" in caught.value.__notes__[0]


@pytest.mark.parametrize(
    "convert", [lambda dataset: dataset, make_streamed], ids=["indexed", "streamed"]
)
@pytest.mark.parametrize("length", [0, 1, 2, 7, 8])
def test_even_shards_have_equal_lengths(convert, length):
    def interleave_shards(even):
        shards = [list(convert(ap.range(length)).shard(4, index, even=even)) for index in range(4)]
        return [x for round_ in zip(*shards, strict=True) for x in round_]

    assert interleave_shards("drop") == list(range(length - length % 4))
    assert interleave_shards("pad") == [x % length for x in range(length + -length % 4)]


@pytest.mark.parametrize(
    "convert", [lambda dataset: dataset, make_streamed], ids=["indexed", "streamed"]
)
def test_split_is_identical_in_every_epoch(convert):
    parts = convert(ap.range(1000)).split([0.7, 0, 0.1, 0.2], seed=3)
    assert sorted(itertools.chain(*parts)) == list(range(1000))
    assert [list(part.iterator(epoch=4)) for part in parts] == list(map(list, parts))
    sizes = [len(list(part)) for part in parts]
    assert sizes == pytest.approx([700, 0, 100, 200], abs=45 if convert is make_streamed else 0)


async def test_zip_drops_the_whole_row_of_a_failed_element():
    dataset = ap.zip(
        ap.range(4).map(make_failing(1)), ap.range(4).map(make_failing(1, 2, error=KeyError))
    )
    errors = [Raised("ValueError", "bad 1"), Raised("KeyError", "'bad 2'")]
    assert await collect_outcomes(dataset) == [(0, 0), *errors, (3, 3)]


@pytest.mark.parametrize(
    "empty", [ap.range(0), make_streamed(ap.range(0)), ap.from_arrays([])], ids=repr
)
def test_operators_end_on_empty_input(empty):
    for dataset in (
        ap.zip(ap.count(), empty),
        empty.repeat(),
        empty.shard(2, 1, even="pad").repeat(),
    ):
        assert list(dataset) == list(dataset.batch(2)) == []
