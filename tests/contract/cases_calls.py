import asyncio

import aiopipe as ap
from tests.contract.cases_core import INPUT_ELEMENTS, SQUARES, pop_then_wait
from tests.contract.table import OperatorCase, create_data_file
from tests.support.helpers import make_async

RETRY_WITHOUT_BACKOFF = ap.Retry(2, backoff=0)


def square(x):
    return x * x


def wrap_in_dicts(ds):
    return ds.map(lambda x: {"x": x})


async def square_with_varying_delay(x):
    for _ in range(5 if x % 3 == 1 else 0):
        await asyncio.sleep(0)
    return x * x


def make_failing_once():
    seen = set()

    def pop_and_square(row):
        if (x := row.pop("x")) not in seen:
            seen.add(x)
            raise ConnectionError
        return x * x

    return pop_and_square


def create_call_cache():
    return ap.CallCache(create_data_file("calls.sqlite", b""), version="1")


CASES = [
    OperatorCase(
        "map cached",
        lambda ds: ds.map(square_with_varying_delay, cache=create_call_cache()),
        SQUARES,
        retuned=lambda ds: ds.map(square, concurrency=2, cache=create_call_cache()),
    ),
    OperatorCase(
        "map order_key",
        lambda ds: ds.map(square_with_varying_delay, concurrency=3, order_key=lambda x: x % 2),
        SQUARES,
        incompatible=lambda ds: ds.map(square_with_varying_delay, concurrency=3),
    ),
    OperatorCase(
        "map concurrent",
        lambda ds: ds.map(square_with_varying_delay, concurrency=3),
        SQUARES,
        incompatible=lambda ds: ds.map(square_with_varying_delay, concurrency=3, ordered=False),
        retuned=lambda ds: ds.map(square),
    ),
    OperatorCase(
        "map unordered",
        lambda ds: ds.map(square_with_varying_delay, concurrency=3, ordered=False),
        SQUARES,
        ordered=False,
        retuned=lambda ds: ds.map(square, ordered=False, retry=2),
    ),
    OperatorCase(
        "map tuned",
        lambda ds: ds.map(square_with_varying_delay, concurrency="auto"),
        SQUARES,
        retuned=lambda ds: ds.map(square_with_varying_delay, concurrency=2),
    ),
    OperatorCase(
        "map tightly bounded",
        lambda ds: wrap_in_dicts(ds).map(pop_then_wait, concurrency=2, max_ahead=2, max_bytes=1),
        SQUARES,
    ),
    OperatorCase(
        "map threads",
        lambda ds: wrap_in_dicts(ds).map(lambda r: r.pop("x") ** 2, concurrency=2),
        SQUARES,
    ),
    OperatorCase(
        "map threads then loop",
        lambda ds: ds.map(lambda x: make_async()(x) if x % 2 else x, concurrency=2),
        INPUT_ELEMENTS,
    ),
    OperatorCase("map on demand", lambda ds: ds.map(square, timeout=60), SQUARES),
    OperatorCase(
        "map retried",
        lambda ds: wrap_in_dicts(ds).map(
            make_failing_once(), retry=RETRY_WITHOUT_BACKOFF, rate=1e6
        ),
        SQUARES,
        retuned=lambda ds: wrap_in_dicts(ds).map(pop_then_wait, concurrency=2),
    ),
    OperatorCase(
        "map concurrent retried",
        lambda ds: wrap_in_dicts(ds).map(
            make_async(make_failing_once()), concurrency=2, retry=RETRY_WITHOUT_BACKOFF, timeout=60
        ),
        SQUARES,
    ),
    OperatorCase(
        "starmap",
        lambda ds: ds.map(lambda x: (x, 2)).starmap(pow),
        SQUARES,
        retuned=lambda ds: ds.map(lambda x: (x, 2)).starmap(make_async(pow), concurrency=4),
    ),
]
