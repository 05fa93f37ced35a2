"""Contract cases of `parallel`. tests/parallel covers worker processes, which are slow to start.

They are source cases, because `parallel` rejects the suite's one-shot and instrumented inputs.
"""

import aiopipe as ap
from tests.contract.table import make_source_case


def build_filtered(**options):
    return ap.range(8).filter(lambda x: x != 1).parallel(0, **options)


CASES = [
    make_source_case(
        "parallel in the calling process",
        lambda: build_filtered(partitions=3),
        [0, 4, 2, 3, 7, 5, 6],
        incompatible=lambda: build_filtered(partitions=2),
        retuned=build_filtered,
    ),
    make_source_case(
        "parallel on one of two ranks",
        lambda: ap.range(8).parallel(0, partitions=4, rank=1, world_size=2),
        [1, 3, 5, 7],
        incompatible=lambda: ap.range(8).parallel(0, partitions=4, rank=0, world_size=2),
    ),
]
