"""Index push-down and block reads yield the same elements as the general path.

Each pipeline is built twice: unchanged, and with a `filter` after every step, which removes random
access. The general path has no full shuffle or exact split, so for those it collects the input and
reorders it as the same operator reorders a range.
"""

import asyncio
import collections
import re

import numpy as np
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

import aiopipe as ap
from aiopipe.testing import Raised, outcomes
from tests.support.helpers import collect_outcomes, make_async

Point = collections.namedtuple("Point", "x y")
MAX_OUTCOMES = 40


class Indexable:
    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return range(self.length)[index]


SOURCES = {
    "range": lambda n: ap.range(5, 5 - 2 * n, -2),
    "huge": lambda n: ap.range(2**63 - 3, 2**63 - 3 + n),
    "count": lambda n: ap.count(n),
    "list": lambda n: ap.from_iterable(list(range(n))),
    "object": lambda n: ap.from_iterable(Indexable(n)),
    "vector": lambda n: ap.from_arrays(np.arange(n, dtype=np.int16)),
    "floats": lambda n: ap.from_iterable(np.arange(n, dtype=np.float32)),
    "strided": lambda n: ap.from_arrays(np.arange(4 * n).reshape(4, n).T[::-1, ::2]),
    "swapped": lambda n: ap.from_arrays(np.arange(2 * n, dtype=">i4").reshape(n, 2)),
    "dates": lambda n: ap.from_arrays(np.arange(n).astype("datetime64[D]")),
    "text": lambda n: ap.from_arrays((np.arange(n).astype(str), np.arange(n))),
    "objects": lambda n: ap.from_arrays({"x": [[0] * x for x in range(n)], "y": np.arange(n)}),
    "nested": lambda n: ap.from_arrays({"p": Point(np.arange(n), np.arange(n)[:, None] > 3)}),
}


def fail_every_third(pair):
    if pair[0] % 3 == 1:
        raise ValueError(pair[0])
    return pair[1]


STEPS = {
    "take": lambda ds, n: ds.take(n - 1),
    "skip": lambda ds, n: ds.skip(n - 1),
    "shard": lambda ds, count, index, even: ds.shard(count, index % count, even=even),
    "repeat": lambda ds, n: ds.repeat(n),
    "enumerate": lambda ds: ds.enumerate(2),
    "window": lambda ds, size, shift, stride, drop: ds.window(size, shift, stride, drop),
    "stacked window": lambda ds, size: ds.window(size, 1, drop_remainder=True, collate=ap.stack),
    "listed window": lambda ds, size: ds.window(size, 2, collate=make_async(list)),
    "batch": lambda ds, size, drop: ds.batch(size, drop),
    "map": lambda ds: ds.map(make_async(), concurrency=2),
    "fail": lambda ds: ds.enumerate().map(fail_every_third),
    "prefetch": lambda ds: ds.prefetch(2),
    "random_map": lambda ds: ds.random_map(
        lambda x, rng: (x, rng.random() + np.random.random()), seed=0, seed_globals=True
    ),
    "shuffle": lambda ds, seed: ds.shuffle(seed=seed, reshuffle=False),
    "split": lambda ds, part: ds.split([0.7, 0.3], seed=0)[part],
    "concatenate": ap.Dataset.concatenate,
    "zip": ap.zip,
}


small_integers = st.integers(1, 4)
booleans = st.booleans()
ARGUMENTS = {
    "take": [st.integers(0, 12)],
    "skip": [st.integers(0, 5)],
    "shard": [small_integers, small_integers, st.sampled_from([None, "drop", "pad"])],
    "repeat": [st.sampled_from([2, None, 3, 1, 0])],
    "window": [small_integers, small_integers, st.integers(1, 2), booleans],
    "stacked window": [small_integers],
    "listed window": [small_integers],
    "batch": [small_integers, booleans],
    "shuffle": [small_integers],
    "split": [st.integers(0, 1)],
}


@st.composite
def pipelines(draw, max_step_count=5):
    """Draw nested tuples of a step's name, its inputs and its arguments."""
    length = draw(st.sampled_from([9, 14, 12, 7, 5, 2, 1, 0]))
    tree = ("source", draw(st.sampled_from(sorted(SOURCES))), length)
    for _ in range(draw(st.integers(0, max_step_count))):
        name = draw(st.sampled_from([*STEPS, "shuffle", "shard", "window"]))
        if name in ("concatenate", "zip"):
            tree = (name, tree, draw(st.just(tree) | pipelines(1)))
        else:
            tree = (name, tree, *map(draw, ARGUMENTS.get(name, ())))
    return tree


def get_step_names(tree):
    return {tree[0]}.union(*(get_step_names(part) for part in tree if isinstance(part, tuple)))


def has_error(tree):
    """Return whether any step raises an error, also one that only another shard receives."""
    elements, _ = asyncio.run(read_with_checkpoint(build_fast(tree), 0))
    if any(isinstance(element, Raised) for element in elements):
        return True
    return any(has_error(part) for part in tree if isinstance(part, tuple))


def build_fast(tree):
    name, *arguments = tree
    if name == "source":
        return SOURCES[arguments[0]](arguments[1])
    return STEPS[name](*(build_fast(x) if isinstance(x, tuple) else x for x in arguments))


def build_general(tree):
    name, *arguments = tree
    if name == "source":
        return build_fast(tree).filter(lambda x: True)
    if name in ("shuffle", "split") and can_shuffle(build_fast(arguments[0])):
        # Failed elements shift the indices, and random draws differ between epochs.
        assume(not get_step_names(tree) & {"fail", "random_map"})
        assume(
            name == "split" or "shard" not in get_step_names(tree)
        )  # Each shard has its own order.
        rows = asyncio.run(collect_outcomes(build_general(arguments[0])))
        assume(not any(isinstance(row, Raised) for row in rows))
        ds = STEPS[name](ap.range(len(rows)), arguments[1]).map(rows.__getitem__)
    else:
        ds = STEPS[name](*(build_general(x) if isinstance(x, tuple) else x for x in arguments))
    return ds.filter(lambda x: True)


def can_shuffle(ds):
    try:
        return bool(ds.shuffle())
    except ValueError:
        return False


def to_comparable(value):
    """Return a value that compares types and dtypes as well as contents."""
    if isinstance(value, Raised):
        return value.name
    if isinstance(value, np.ndarray):
        return value.dtype.str, value.shape, value.flags.writeable, to_comparable(value.tolist())
    if isinstance(value, dict):
        return {key: to_comparable(part) for key, part in value.items()}
    if isinstance(value, list | tuple | ap.Window):
        return type(value).__name__, [to_comparable(part) for part in value]
    return type(value), value


async def read_with_checkpoint(ds, checkpoint_position):
    async with ds.iterator() as iterator:
        prefix = await outcomes(iterator, checkpoint_position)
        blob = iterator.checkpoint()
        uninterrupted = prefix + await outcomes(iterator, MAX_OUTCOMES - checkpoint_position)
    async with ds.iterator(blob) as iterator:
        return uninterrupted, prefix + await outcomes(iterator, MAX_OUTCOMES - checkpoint_position)


VECTOR = ("source", "vector", 7)


@settings(max_examples=400, deadline=None)
@given(pipelines(), st.one_of(st.none(), small_integers), st.integers(0, 6))
@example(("skip", ("shard", ("repeat", ("window", VECTOR, 2, 1, 1, True), 3), 3, 1, None), 3), 2, 1)
@example(("repeat", ("skip", VECTOR, 0), None), 4, 0)
@example(("repeat", ("concatenate", ("map", VECTOR), VECTOR), 3), 4, 3)
@example(("repeat", ("take", ("map", VECTOR), 5), 3), 4, 1)
def test_fast_path_matches_general_path(tree, size, checkpoint_position):
    tree = ("batch", tree, size, False) if size else tree
    try:
        ds = build_fast(tree)
    except ValueError as error:
        assert re.search("without a buffer_size|put (repeat|random_map) after it", str(error))
        assume(False)
    reference = build_general(tree)
    uninterrupted, resumed = asyncio.run(read_with_checkpoint(ds, checkpoint_position))
    expected, _ = asyncio.run(read_with_checkpoint(reference, 0))
    assert to_comparable(uninterrupted) == to_comparable(expected)
    assert to_comparable(resumed) == to_comparable(expected)
    if "fail" not in get_step_names(tree) and len(uninterrupted) < MAX_OUTCOMES:
        assert ds.cardinality() in (len(uninterrupted), ap.UNKNOWN) or has_error(tree)
