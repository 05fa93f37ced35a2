"""Contract cases of the sorted merge, `join_asof`, `tee`, `drop_oldest` and live files."""

import os

import aiopipe as ap
from tests.contract.table import INPUT_LENGTH, OperatorCase, create_data_file, make_source_case
from tests.support.helpers import make_async

ELEMENTS = list(range(INPUT_LENGTH))
MERGED = [0, 1, 1, 2, 3, 4, 4, 5, 6]


def get_parity(x):
    return x % 2


def build_sorted_merge(order_by=abs, **options):
    return lambda ds: ap.merge(ds, ap.range(1, 5, 3), order_by=order_by, **options)


def build_join(**options):
    return lambda ds: ap.join_asof(ds, ap.range(1, 5, 3), **{"time": abs} | options)


def build_zipped_branches(**options):
    def build(ds):
        first, second = ds.tee(**options)
        return ap.zip(first, second.map(make_async(get_parity)))

    return build


def merge_branches(ds):
    first, second = ds.tee(max_buffer=2)
    return ap.merge(first.filter(get_parity), second.prefetch(1))


def concatenate_branches(ds):
    first, second = ds.tee()
    return first.take(2).concatenate(second)


def follow_file(read):
    return lambda: read(create_data_file("followed.log", b"1\n\n2\n3\n4"), follow=True).take(3)


def watch_files():
    paths = [create_data_file(f"{name}.watched", b"") for name in "ab"]
    for path in paths:
        os.utime(path, (0, 0))
    return ap.list_files(paths[0].with_stem("*"), watch=True).take(2).map(os.path.basename)


CASES = [
    make_source_case("read_lines following", follow_file(ap.read_lines), ["1", "", "2"]),
    make_source_case("read_jsonl following", follow_file(ap.read_jsonl), [1, 2, 3]),
    make_source_case("list_files watching", watch_files, ["a.watched", "b.watched"]),
    OperatorCase("merge sorted", build_sorted_merge(), MERGED),
    OperatorCase("merge sorted by async function", build_sorted_merge(make_async()), MERGED),
    OperatorCase(
        "merge sorted with idle_timeout",
        build_sorted_merge(make_async(), idle_timeout=60),
        MERGED,
        incompatible=build_sorted_merge(),
        retuned=build_sorted_merge(idle_timeout=30),
    ),
    OperatorCase(
        "join_asof",
        build_join(tolerance=1),
        [(0, None), (1, 1), (2, 1), (3, None), (4, 4), (5, 4), (6, None)],
        incompatible=build_join(tolerance=2),
    ),
    OperatorCase(
        "join_asof by async key",
        build_join(time=make_async(), key=make_async(get_parity)),
        [(0, None), (1, 1), (2, None), (3, 1), (4, 4), (5, 1), (6, 4)],
    ),
    OperatorCase(
        "tee zipped",
        build_zipped_branches(),
        [(x, x % 2) for x in ELEMENTS],
        retuned=build_zipped_branches(max_buffer=1),
    ),
    OperatorCase("tee merged", merge_branches, [1, 3, 5, *ELEMENTS], ordered=False, error_count=6),
    OperatorCase("tee concatenated", concatenate_branches, [0, 1, *ELEMENTS], error_count=4),
    OperatorCase(
        "prefetch drop_oldest",
        lambda ds: ds.prefetch(INPUT_LENGTH, overflow="drop_oldest"),
        ELEMENTS,
    ),
]
