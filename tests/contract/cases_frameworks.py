"""Contract cases of `random_map(seed_globals=True)`."""

import random

from tests.contract.table import OperatorCase


def pair_with_global_draw(element, generator):
    return element, int(100 * random.random())


CASES = [
    OperatorCase(
        "random_map with global seeds",
        lambda ds: ds.random_map(pair_with_global_draw, seed=1, seed_globals=True),
        [(0, 79), (1, 32), (2, 91), (3, 52), (4, 41), (5, 19), (6, 3)],
        incompatible=lambda ds: ds.random_map(pair_with_global_draw, seed=1),
    ),
]
