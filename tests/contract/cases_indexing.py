import numpy as np

import aiopipe as ap
from tests.contract.table import OperatorCase, make_source_case
from tests.support.helpers import make_async

INPUT_ELEMENTS = list(range(7))
SHUFFLED = [1, 6, 4, 2, 3, 5, 0]


def make_array_dataset():
    return ap.from_arrays(np.arange(7))


def make_mapped_range():
    return ap.range(7).map(make_async(), concurrency=2)


def hide_cardinality(ds):
    return ds.filter(lambda x: True)


CASES = [
    make_source_case(
        "from_arrays",
        lambda: ap.from_arrays({"x": np.eye(2), "y": (["a", "b"],)}),
        [{"x": [1, 0], "y": ("a",)}, {"x": [0, 1], "y": ("b",)}],
        incompatible=lambda: ap.from_arrays({"x": np.ones((2, 2)), "y": (["a", "b"],)}),
    ),
    make_source_case(
        "from_arrays in batches",
        lambda: make_array_dataset().skip(2).repeat(2).take(8).batch(3),
        [[2, 3, 4], [5, 6, 2], [3, 4]],
    ),
    make_source_case(
        "from_arrays in windows",
        lambda: make_array_dataset().window(3, 1, 1, True).shard(2, 0).batch(2),
        [[[0, 1, 2], [2, 3, 4]], [[4, 5, 6]]],
    ),
    make_source_case(
        "from_arrays in windows with a collate",
        lambda: make_array_dataset().window(3, 2, collate=make_async(sum)),
        [3, 9, 15, 6],
    ),
    make_source_case(
        "shuffle in full",
        lambda: make_mapped_range().prefetch(2).shuffle(seed=1),
        SHUFFLED,
        incompatible=lambda: make_mapped_range().prefetch(2).shuffle(seed=2),
        retuned=lambda: ap.range(7).map(int).prefetch(3).shuffle(seed=1, reshuffle=True),
    ),
    make_source_case(
        "shuffle of two datasets",
        lambda: (
            make_mapped_range()
            .take(3)
            .concatenate(make_mapped_range().skip(3))
            .enumerate()
            .shuffle(seed=1)
        ),
        [(x, x) for x in SHUFFLED],
    ),
    make_source_case(
        "shuffle of batches",
        lambda: ap.range(13).batch(2, collate=make_async(min)).shuffle(seed=1),
        [2 * x for x in SHUFFLED],
    ),
    OperatorCase(
        "shard",
        lambda ds: ds.shard(3, 1),
        [1, 4],
        incompatible=lambda ds: ds.shard(3, 2),
        error_count=1,
    ),
    OperatorCase(
        "shard dropping",
        lambda ds: ds.shard(3, 0, even="drop"),
        [0, 3],
        incompatible=lambda ds: ds.shard(3, 0),
        error_count=2,
    ),
    OperatorCase("shard padding", lambda ds: ds.shard(3, 2, even="pad"), [2, 5, 1], error_count=0),
    OperatorCase(
        "split of a stream",
        lambda ds: hide_cardinality(ds).split([0.6, 0.4], seed=1)[0],
        [1, 3, 4, 5],
        incompatible=lambda ds: hide_cardinality(ds).split([0.6, 0.4], seed=1)[1],
        error_count=2,
    ),
    make_source_case(
        "split of indexed data",
        lambda: make_mapped_range().split([0.6, 0.4], seed=1)[1],
        [1, 6, 2],
        incompatible=lambda: make_mapped_range().split([0.5, 0.5], seed=1)[1],
    ),
    OperatorCase(
        "zip",
        lambda ds: ap.zip(ap.count(1), ds, make_array_dataset()),
        [(x + 1, x, x) for x in INPUT_ELEMENTS],
    ),
    OperatorCase(
        "zip with a shorter one",
        lambda ds: ap.zip(ds, hide_cardinality(ap.range(2))),
        [(0, 0), (1, 1)],
        reads_all=False,
        error_count=1,
    ),
    OperatorCase(
        "enumerate",
        lambda ds: ds.enumerate(-1),
        [(x - 1, x) for x in INPUT_ELEMENTS],
        incompatible=lambda ds: ds.enumerate(),
    ),
]
