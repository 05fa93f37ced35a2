"""Branches of one pipeline must not compete for a queue or an iterator."""

import asyncio
import pickle

import pytest

import aiopipe as ap
from aiopipe.planning.one_shot import BranchSources


class Connection:
    async def __aiter__(self):
        yield "message"


COMBINATORS = {
    "zip": ap.zip,
    "merge": ap.merge,
    "mix": lambda *datasets: ap.mix(datasets),
    "choose": lambda first, second: ap.choose([first], second),
}
SOURCES = {
    "queue": (asyncio.Queue, ap.from_queue),
    "iterator": (lambda: iter(range(4)), ap.from_iterable),
    "connection": (Connection, lambda source: ap.from_iterable(source, resume="live")),
}


@pytest.mark.parametrize("kind", SOURCES)
@pytest.mark.parametrize("name", COMBINATORS)
def test_branches_of_one_source_are_rejected(name, kind):
    create_source, wrap = SOURCES[kind]
    source = create_source()
    nested_branch = ap.range(1).concatenate(wrap(source).filter(bool))
    with pytest.raises(ValueError, match=f"{name}: inputs 0 and 1 both read .* tee"):
        COMBINATORS[name](wrap(source), nested_branch)
    COMBINATORS[name](wrap(create_source()), nested_branch)


def test_source_that_reopens_may_have_branches():
    dataset = ap.from_iterable(lambda: iter("ab"), resume="live")
    assert list(ap.zip(dataset, dataset)) == [("a", "a"), ("b", "b")]


def test_concatenate_continues_one_shot_source():
    source = ap.from_iterable(iter("abc"))
    joined = source.take(1).map(str.upper).concatenate(source)
    assert list(ap.zip(joined, ap.count())) == [("A", 0), ("b", 1), ("c", 2)]


@pytest.mark.parametrize("concurrency", [None, 2])
async def test_interleaved_branches_of_one_source_are_rejected(concurrency):
    source = ap.from_iterable(iter(range(100)))

    def select_parity(parity):
        return source.filter(lambda number: number % 2 == parity)

    branches = ap.range(2).interleave(select_parity, 2, concurrency=concurrency)
    with pytest.raises(ValueError, match=r"interleave: two inner datasets both read .* tee"):
        await branches.ignore_errors().collect()


@pytest.mark.parametrize("is_first_nested", [False, True])
@pytest.mark.parametrize("name", COMBINATORS)
def test_inner_dataset_cannot_compete_with_another_branch(name, is_first_nested):
    shared = ap.from_iterable(iter([0] * 5000), resume="live")
    nested = ap.range(1).flat_map(lambda _: shared)
    with pytest.raises(ValueError, match=f"{name}: inputs . and . both read .* tee"):
        list(COMBINATORS[name](nested if is_first_nested else shared, nested))


def test_inner_dataset_may_continue_source_of_its_own_branch():
    shared = ap.from_iterable(iter([2, "a", "b", 1, "c"]), resume="live")
    payloads = shared.flat_map(shared.take)
    assert list(ap.zip(ap.range(3), payloads)) == [(0, "a"), (1, "b"), (2, "c")]


def test_branch_sources_can_be_sent_to_workers():
    plan = ap.from_iterable(iter("ab"))._plan
    sources = BranchSources("zip")
    sources.register_plan(0, plan)
    restored = pickle.loads(pickle.dumps(sources))
    restored.register_plan(1, plan)
    with pytest.raises(ValueError, match="zip: inputs 1 and 0"):
        restored.register_plan(0, plan)
