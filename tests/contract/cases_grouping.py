import aiopipe as ap
from tests.contract.table import OperatorCase
from tests.support.helpers import make_async

INPUT_ELEMENTS = list(range(7))
BATCHES_OF_THREE = [[0, 1, 2], [3, 4, 5], [6]]
BY_PARITY = [[0, 2], [1, 3], [4, 6], [5]]
BUCKETS = [[[0, 0], [1, 1]], [[2, 2, 2]], [[3, 0], [4, 4]], [[5, 5, 5]], [[6]]]


def get_parity(x):
    return x % 2


def make_sequence(x):
    return [x] * (x % 3 + 1)


def make_packed_rows(*rows):
    """Return the expected rows of length 4, given the segments of each row."""

    def make_row(segments):
        columns = {
            "values": [x for segment in segments for x in segment],
            "segment_ids": [n for n, segment in enumerate(segments, 1) for _ in segment],
            "positions": [i for segment in segments for i in range(len(segment))],
        }
        return {name: (column + [0] * 4)[:4] for name, column in columns.items()}

    return list(map(make_row, rows))


CASES = [
    OperatorCase("unbatch", lambda ds: ds.batch(3).unbatch(), INPUT_ELEMENTS),
    OperatorCase(
        "unbatch structure",
        lambda ds: ds.map(lambda x: {"x": [x] * (x % 3), "y": (range(x % 3),)}).unbatch(),
        [{"x": x, "y": (y,)} for x in INPUT_ELEMENTS for y in range(x % 3)],
    ),
    OperatorCase(
        "batch after unbatch",
        lambda ds: ds.batch(2).unbatch().batch(3),
        BATCHES_OF_THREE,
        incompatible=lambda ds: ds.batch(2).unbatch().batch(2),
        retuned=lambda ds: ds.batch(2).unbatch().batch(3, collate=list),
    ),
    OperatorCase(
        "batch padded",
        lambda ds: ds.map(make_sequence).take(2).batch(2, collate=ap.pad(value=9)),
        [[[0, 9], [1, 1]]],
        reads_all=False,
        error_count=1,
    ),
    OperatorCase(
        "batch keyed",
        lambda ds: ds.batch(2, key=get_parity),
        BY_PARITY,
        incompatible=lambda ds: ds.batch(2),
        retuned=lambda ds: ds.batch(2, key=get_parity, max_wait=60),
    ),
    OperatorCase(
        "batch keyed async",
        lambda ds: ds.batch(2, True, key=make_async(get_parity), collate=make_async(list)),
        BY_PARITY[:3],
    ),
    OperatorCase(
        "batch timed",
        lambda ds: ds.batch(3, max_wait=60),
        BATCHES_OF_THREE,
        incompatible=lambda ds: ds.batch(2, max_wait=60),
        retuned=lambda ds: ds.batch(3, max_wait=30),
    ),
    OperatorCase(
        "batch timed out",
        lambda ds: ds.batch(9, max_wait=0).unbatch(),
        INPUT_ELEMENTS,
        ordered=False,
    ),
    OperatorCase(
        "batch keyed and timed",
        lambda ds: ds.batch(2, key=make_async(get_parity), max_wait=60, collate=make_async(list)),
        BY_PARITY,
        retuned=lambda ds: ds.batch(2, key=get_parity),
    ),
    OperatorCase(
        "window keyed",
        lambda ds: ds.window(2, 1, key=get_parity),
        [[0, 2], [1, 3], [2, 4], [3, 5], [4, 6], [6], [5]],
        incompatible=lambda ds: ds.window(2, 1),
    ),
    OperatorCase(
        "window keyed with gaps",
        lambda ds: ds.window(1, 3, key=make_async(get_parity), collate=make_async(list)),
        [[0], [1], [6]],
    ),
    OperatorCase(
        "bucket_by_length",
        lambda ds: ds.map(make_sequence).bucket_by_length([3], [2, 1]),
        BUCKETS,
        incompatible=lambda ds: ds.map(make_sequence).bucket_by_length([2], [2, 1]),
        retuned=lambda ds: ds.map(make_sequence).bucket_by_length([3], [2, 1], max_wait=60),
    ),
    OperatorCase(
        "pack",
        lambda ds: ds.map(make_sequence).pack(4),
        make_packed_rows([[0], [1, 1], [2]], [[2, 2], [3], [4]], [[4], [5, 5, 5]], [[6]]),
        incompatible=lambda ds: ds.map(make_sequence).pack(5),
    ),
    OperatorCase(
        "pack first_fit",
        lambda ds: ds.map(make_sequence).pack(4, "first_fit", bins=2),
        make_packed_rows([[0], [1, 1], [3]], [[2, 2, 2]], [[4, 4], [6]], [[5, 5, 5]]),
        incompatible=lambda ds: ds.map(make_sequence).pack(4, "first_fit", bins=3),
    ),
]
