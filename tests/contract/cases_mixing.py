import uuid

import aiopipe as ap
from tests.contract.table import OperatorCase, create_data_file, make_source_case
from tests.support.helpers import make_async

INPUT_ELEMENTS = list(range(7))
MIXED = [0, 10, 1, 11, 2, 3, 4, 5, 6, 12]
RANDOM_PAIRS = list(enumerate([11, 83, 56, 79, 87, 33, 42]))


def pair_with_random_integer(x, rng):
    return x, rng.bit_generator.random_raw() % 100


def get_cache_directory(name):
    return create_data_file("mixing", b"").with_name(f"cache-{name}")


def make_filled_cache(stop=7):
    ds = ap.range(stop).cache(get_cache_directory(stop))
    list(ds)
    return ds


def make_second_input():
    return ap.range(10, 13).map(make_async())


CASES = [
    OperatorCase("take_while", lambda ds: ds.take_while(lambda x: x < 5), INPUT_ELEMENTS[:5]),
    OperatorCase(
        "take_while async",
        lambda ds: ds.take_while(make_async(lambda x: x < 5)),
        INPUT_ELEMENTS[:5],
    ),
    OperatorCase("skip_while", lambda ds: ds.skip_while(lambda x: x != 2), INPUT_ELEMENTS[2:]),
    OperatorCase(
        "skip_while async",
        lambda ds: ds.skip_while(make_async(lambda x: x != 2)),
        INPUT_ELEMENTS[2:],
    ),
    OperatorCase(
        "unique",
        lambda ds: ds.map(lambda x: {"x": [x // 2]}).unique(),
        [{"x": [x]} for x in range(4)],
        incompatible=lambda ds: ds.map(lambda x: {"x": [x // 2]}).unique(repr),
    ),
    OperatorCase("unique by key", lambda ds: ds.unique(make_async(lambda x: x % 3)), [0, 1, 2]),
    OperatorCase(
        "shuffle through a buffer",
        lambda ds: ds.shuffle(3, seed=1),
        [1, 0, 2, 5, 6, 3, 4],
        incompatible=lambda ds: ds.shuffle(3, seed=2),
        retuned=lambda ds: ds.shuffle(3, seed=1, reshuffle=True),
        min_output_count=4,
    ),
    OperatorCase(
        "mix",
        lambda ds: ap.mix([ds, make_second_input()], [2, 1], seed=1),
        MIXED,
        incompatible=lambda ds: ap.mix([ds, make_second_input()], [2, 1], seed=2),
        retuned=lambda ds: ap.mix([ds, make_second_input()], [4, 2], seed=1),
        min_output_count=8,
    ),
    OperatorCase(
        "mix until one is empty",
        lambda ds: ap.mix([ds, make_second_input()], seed=1, stop_on_empty=True),
        [0, 10, 1, 11, 2, 12, 3, 4],
    ),
    OperatorCase(
        "choose",
        lambda ds: ap.choose([ds, make_second_input()], ap.from_iterable([0, 0, 1]).repeat()),
        [0, 1, 10, 2, 3, 11, 4, 5, 12, 6],
        min_output_count=9,
    ),
    OperatorCase(
        "choose by a stream",
        lambda ds: ap.choose(
            [make_second_input(), ap.range(9)], ds.map(lambda x: x % 2), stop_on_empty=False
        ),
        [10, 0, 11, 1, 12, 2],
    ),
    OperatorCase(
        "random_map",
        lambda ds: ds.random_map(pair_with_random_integer, seed=1),
        RANDOM_PAIRS,
        incompatible=lambda ds: ds.random_map(pair_with_random_integer, seed=2),
        retuned=lambda ds: ds.random_map(pair_with_random_integer, seed=1, concurrency=2),
    ),
    OperatorCase(
        "random_map concurrent",
        lambda ds: ds.random_map(make_async(pair_with_random_integer), seed=1, concurrency=3),
        RANDOM_PAIRS,
        retuned=lambda ds: ds.random_map(pair_with_random_integer, seed=1),
    ),
    OperatorCase("cache", lambda ds: ds.cache(), INPUT_ELEMENTS, min_output_count=6),
    OperatorCase(
        "cache read again", lambda ds: ds.cache().repeat(2), INPUT_ELEMENTS * 2, error_count=6
    ),
    OperatorCase(
        "cache filling a folder",
        lambda ds: ds.cache(get_cache_directory(uuid.uuid4())),
        INPUT_ELEMENTS,
        min_output_count=6,
    ),
    make_source_case(
        "cache reading a folder",
        make_filled_cache,
        INPUT_ELEMENTS,
        incompatible=lambda: make_filled_cache(8),
    ),
]
