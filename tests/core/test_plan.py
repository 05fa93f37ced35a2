"""Plans: element specs, cardinality, repr, depth and external state."""

import functools
import pickle

import numpy as np
import pytest

import aiopipe as ap
from aiopipe import DatasetSpec, Spec

NUMBERS = ap.range(10)


@pytest.mark.parametrize(
    ("dataset", "spec"),
    [
        (NUMBERS.filter(bool).skip(1).take(2).repeat().prefetch(), Spec(np.int64, ())),
        (NUMBERS.map(str), Spec()),
        (NUMBERS.batch(3).batch(2, True), Spec(np.int64, (2, None))),
        (NUMBERS.window(3), DatasetSpec(Spec(np.int64, ()))),
        (NUMBERS.batch(2, True).concatenate(NUMBERS.batch(3, True)), Spec(np.int64, (None,))),
        (NUMBERS.ensure_spec({"a": Spec(float, (2,))}).batch(4), {"a": Spec(float, (None, 2))}),
        (ap.from_iterable(np.zeros((4, 3), np.uint8)), Spec(np.uint8, (3,))),
    ],
    ids=repr,
)
def test_element_spec(dataset, spec):
    assert dataset.element_spec == spec


@pytest.mark.parametrize(
    ("dataset", "cardinality"),
    [
        (ap.range(10**30).skip(1), 10**30 - 1),
        (ap.count().batch(2).window(2), ap.INFINITE),
        (ap.count().take(4), 4),
        (ap.range(0).repeat(), 0),
        (NUMBERS.filter(bool).repeat(), ap.UNKNOWN),
        (NUMBERS.filter(bool).take(0), 0),
        (NUMBERS.filter(bool).concatenate(ap.count()), ap.INFINITE),
    ],
    ids=repr,
)
def test_cardinality(dataset, cardinality):
    assert dataset.cardinality() == cardinality
    assert dataset


def test_len_requires_finite_cardinality():
    assert len(NUMBERS.batch(3)) == 4
    with pytest.raises(TypeError, match=r"UNKNOWN; .*indexed=True"):
        len(NUMBERS.filter(bool))
    with pytest.raises(TypeError, match=r"INFINITE$"):
        len(NUMBERS.repeat())


def test_repr_matches_source_code():
    dataset = (
        ap.range(2, 9).map(abs).window(3, 1).concatenate(ap.from_iterable([1, "a"])).batch(2, True)
    )
    assert repr(dataset) == (
        "range(2, 9).map(abs).window(3, shift=1)"
        ".concatenate(from_iterable(<list>)).batch(2, drop_remainder=True)"
    )


def test_long_concatenate_chain_runs():
    dataset = functools.reduce(ap.Dataset.concatenate, [ap.range(1)] * 1500)
    assert sum(1 for _ in dataset.iterator(dataset.iterator().checkpoint())) == 1500


@pytest.mark.parametrize("wrap", [lambda fn: fn, functools.partial])
async def test_stateful_function_is_external_state_and_always_called(wrap):
    calls = []
    dataset = NUMBERS.map(wrap(ap.stateful(calls.append))).skip(8)
    with pytest.raises(ap.ExternalStateError, match=r"map\(append\).*stateful"):
        dataset.check_external_state()
    async with dataset.iterator() as iterator:
        await anext(iterator)
        with pytest.raises(ap.ExternalStateError):
            iterator.checkpoint()
        await anext(iterator)
    assert calls == list(range(10))


@pytest.mark.parametrize(
    "step",
    [
        lambda dataset: dataset.map(abs),
        lambda dataset: dataset.take(9),
        lambda dataset: dataset.skip(0),
        lambda dataset: dataset.filter(lambda _: True),
        lambda dataset: dataset.scan(0, lambda state, x: (state, x)),
        lambda dataset: dataset.repeat(1),
        lambda dataset: dataset.shard(1, 0),
        lambda dataset: dataset.flat_map(lambda x: [x]),
        lambda dataset: dataset.batch(1, collate=sum),
        lambda dataset: dataset.window(1, collate=sum),
        lambda dataset: dataset.ignore_errors(),
        lambda dataset: dataset.prefetch(1),
        lambda dataset: ap.mix([dataset], seed=0),
        lambda dataset: ap.range(0).concatenate(dataset),
    ],
)
@pytest.mark.slow
async def test_max_depth_works_and_deeper_pipeline_is_rejected(step):
    dataset = ap.range(3)
    for _ in range(209):
        dataset = step(dataset)
    assert (
        repr(dataset)
        and str(dataset)
        and dataset.element_spec
        and dataset.cardinality() in (3, ap.UNKNOWN)
    )
    async with dataset.iterator() as iterator:
        first = await anext(iterator)
        checkpoint = iterator.checkpoint()
    assert [first] + [
        x async for x in pickle.loads(pickle.dumps(dataset)).iterator(checkpoint)
    ] == [0, 1, 2]
    with pytest.raises(ValueError, match="210 operators deep"):
        step(dataset)


def test_method_can_be_marked_stateful():
    class Totals:
        total = 0

        @ap.stateful
        def add(self, x):
            self.total += x
            return self.total

    dataset = ap.range(4).map(Totals().add)
    assert list(dataset.skip(2)) == [1 + 2, 1 + 2 + 3]
    with pytest.raises(ap.ExternalStateError, match=r"map\(add\) cannot be saved"):
        dataset.check_external_state()
