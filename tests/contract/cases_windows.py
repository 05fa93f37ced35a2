"""Contract cases for incremental windows, per-key watermarks, idle timeouts and keyed `scan`."""

import operator

from tests.contract.table import OperatorCase
from tests.support.helpers import make_async

SUM = {"initial": 0, "reduce": operator.add, "combine": operator.add}
ASYNC_SUM = {"initial": 0, "reduce": make_async(operator.add), "combine": make_async(operator.add)}


def get_parity(x):
    return x % 2


def accumulate(total, x):
    return total + x, total + x


CASES = [
    OperatorCase(
        "time_window aggregated",
        lambda ds: ds.time_window(3, time=int, **SUM),
        [(0, 3, None, 3), (3, 6, None, 12), (6, 9, None, 6)],
        incompatible=lambda ds: ds.time_window(3, time=int, **SUM | {"initial": 1}),
    ),
    OperatorCase(
        "time_window aggregated sliding",
        lambda ds: ds.time_window(6, 4, time=make_async(), key=make_async(get_parity), **ASYNC_SUM),
        [(-4, 2, 0, 0), (-4, 2, 1, 1), (0, 6, 0, 6), (0, 6, 1, 9), (4, 10, 0, 10), (4, 10, 1, 5)],
    ),
    OperatorCase(
        "time_window aggregated sessions",
        lambda ds: ds.time_window(
            gap=3, time=[0, 4, 2, 20, 21, 40, 41].__getitem__, lateness=5, **ASYNC_SUM
        ),
        [(0, 7, None, 3), (20, 24, None, 7), (40, 44, None, 11)],
    ),
    OperatorCase(
        "time_window key watermarks",
        lambda ds: ds.time_window(
            4, time=lambda x: x + x % 2 * 100, key=get_parity, watermark="key"
        ),
        [(0, 4, 0, [0, 2]), (100, 104, 1, [1, 3]), (4, 8, 0, [4, 6]), (104, 108, 1, [5])],
        incompatible=lambda ds: ds.time_window(4, time=int, key=get_parity),
    ),
    OperatorCase(
        "time_window max skew",
        lambda ds: ds.time_window(2, time=int, key=bool, watermark="key", max_skew=3, **SUM),
        [(0, 2, True, 1), (2, 4, True, 5), (0, 2, False, 0), (4, 6, True, 9), (6, 8, True, 6)],
        incompatible=lambda ds: ds.time_window(2, time=int, key=bool, watermark="key", **SUM),
    ),
    OperatorCase(
        "time_window idle timeout",
        lambda ds: ds.time_window(3, time=int, idle_timeout=10**6, **SUM),
        [(0, 3, None, 3), (3, 6, None, 12), (6, 9, None, 6)],
        incompatible=lambda ds: ds.time_window(3, time=int, **SUM),
        retuned=lambda ds: ds.time_window(3, time=int, idle_timeout=10**7, **SUM),
    ),
    OperatorCase(
        "scan keyed",
        lambda ds: ds.scan(0, accumulate, key=get_parity),
        [0, 1, 2, 4, 6, 9, 12],
        incompatible=lambda ds: ds.scan(0, accumulate),
    ),
    OperatorCase(
        "scan expiring",
        lambda ds: ds.scan(0, make_async(accumulate), key=get_parity, time=lambda x: x * x, ttl=13),
        [0, 1, 2, 4, 6, 5, 6],
        incompatible=lambda ds: ds.scan(0, accumulate, key=get_parity, time=int, ttl=14),
    ),
]
