import asyncio
import atexit
import contextlib

import anyio

import aiopipe as ap
from tests.contract.cases_core import INPUT_ELEMENTS, generate_indices, generate_indices_async
from tests.contract.table import OperatorCase, generate_with_suspension, make_source_case
from tests.support.helpers import make_async

INTERLEAVED = [1, 2, 3, 4, 5, 6]
INTERLEAVED_INDICES = [0, 0, 1, 0, 0, 1]


def make_short_range(x):
    return ap.range(x, x + x % 3)


def make_interleave_cases(
    name, fn, expected, cycle_length=2, block_length=1, preprocess=lambda ds: ds
):
    def build(**options):
        return lambda ds: preprocess(ds).interleave(fn, cycle_length, block_length, **options)

    def build_incompatible(ds):
        return preprocess(ds).interleave(fn, cycle_length + 1, block_length)

    name = f"interleave {name}"
    return [
        OperatorCase(
            name, build(), expected, incompatible=build_incompatible, retuned=build(concurrency=3)
        ),
        OperatorCase(f"{name} concurrent", build(concurrency=3), expected, retuned=build()),
    ]


def make_queue(items):
    queue = asyncio.Queue()
    for item in items:
        queue.put_nowait(item)
    return queue


def make_receive_stream(items):
    send, receive = anyio.create_memory_object_stream(len(items))
    with send:
        for item in items:
            send.send_nowait(item)
    OPEN_STREAMS.callback(receive.close)
    return receive


def fetch_page(cursor):
    page_index = cursor.pop("at")
    return {"at": page_index + 1} if page_index < 3 else None, INPUT_ELEMENTS[
        :: page_index + 2
    ] if page_index != 1 else []


async def fetch_page_async(cursor):
    result = fetch_page(cursor)
    await asyncio.sleep(0)
    return result


def get_parity(x):
    return x % 2


OPEN_STREAMS = contextlib.ExitStack()
atexit.register(OPEN_STREAMS.close)
PAGINATED_ITEMS = [0, 2, 4, 6, 0, 4, 0, 5]

CASES = [
    *make_interleave_cases("lists", make_async(lambda x: list(make_short_range(x))), INTERLEAVED),
    *make_interleave_cases(
        "datasets", lambda x: make_short_range(x).map(make_async()), INTERLEAVED, 3, 2
    ),
    *make_interleave_cases(
        "generators",
        generate_indices,
        INTERLEAVED_INDICES,
        preprocess=lambda ds: ds.map(lambda x: {"x": x}),
    ),
    *make_interleave_cases("async generators", generate_indices_async, INTERLEAVED_INDICES),
    OperatorCase(
        "interleave one at a time",
        lambda ds: ds.interleave(generate_indices_async, 2, concurrency=1),
        INTERLEAVED_INDICES,
    ),
    OperatorCase(
        "interleave unordered",
        lambda ds: ds.interleave(generate_indices_async, 3, concurrency=2, ordered=False),
        INTERLEAVED_INDICES,
        ordered=False,
    ),
    OperatorCase(
        "merge",
        lambda ds: ap.merge(ds, ap.range(0), ap.range(7, 9).map(make_async())),
        list(range(9)),
        ordered=False,
    ),
    OperatorCase(
        "merge buffers",
        lambda ds: ap.merge(
            ds.prefetch(2), ap.range(7, 9), ap.range(9, 11).map(make_async(), concurrency=2)
        ),
        list(range(11)),
        ordered=False,
        min_output_count=5,
    ),
    OperatorCase("merge one", ap.merge, INPUT_ELEMENTS),
    make_source_case("merge none", ap.merge, []),
    make_source_case(
        "merge sources",
        lambda: ap.merge(ap.from_iterable(generate_with_suspension, resume="replay"), ap.range(3)),
        [*INPUT_ELEMENTS, 0, 1, 2],
        ordered=False,
    ),
    make_source_case(
        "from_queue",
        lambda: ap.from_queue(make_queue([*INPUT_ELEMENTS, None]), end=None, resume="replay"),
        INPUT_ELEMENTS,
    ),
    make_source_case(
        "from_queue stream",
        lambda: ap.from_queue(make_receive_stream(INPUT_ELEMENTS), resume="replay"),
        INPUT_ELEMENTS,
    ),
    make_source_case(
        "unfold",
        lambda: ap.unfold({"at": 0}, fetch_page),
        PAGINATED_ITEMS,
        incompatible=lambda: ap.unfold({"at": 1}, fetch_page),
    ),
    make_source_case(
        "unfold async",
        lambda: ap.unfold({"at": 0}, fetch_page_async),
        PAGINATED_ITEMS,
        retuned=lambda: ap.unfold({"at": 0}, fetch_page, retry=3),
    ),
    OperatorCase(
        "throttle",
        lambda ds: ds.throttle(ap.RateLimit(10, cost=make_async(lambda x: 1))),
        INPUT_ELEMENTS,
        retuned=lambda ds: ds.throttle(1000),
    ),
    OperatorCase("ignore_errors", lambda ds: ds.ignore_errors(), INPUT_ELEMENTS, error_count=0),
    OperatorCase(
        "ignore_errors of another kind", lambda ds: ds.ignore_errors(OSError), INPUT_ELEMENTS
    ),
    OperatorCase(
        "ignore_errors reported",
        lambda ds: ds.map(lambda x: 6 // (x % 3)).ignore_errors(
            on_error=make_async(lambda *_: None)
        ),
        [6, 3, 6, 3],
        error_count=0,
    ),
    OperatorCase(
        "time_window",
        lambda ds: ds.time_window(3, time=int),
        [(0, 3, None, [0, 1, 2]), (3, 6, None, [3, 4, 5]), (6, 9, None, [6])],
        incompatible=lambda ds: ds.time_window(3, time=int, lateness=1),
        retuned=lambda ds: ds.time_window(3.0, 3, time=int),
    ),
    OperatorCase(
        "time_window sliding",
        lambda ds: ds.time_window(
            6, 4, time=make_async(), key=make_async(get_parity), collate=make_async(sum)
        ),
        [(-4, 2, 0, 0), (-4, 2, 1, 1), (0, 6, 0, 6), (0, 6, 1, 9), (4, 10, 0, 10), (4, 10, 1, 5)],
    ),
    OperatorCase(
        "time_window sessions",
        lambda ds: ds.time_window(gap=6, time=lambda x: x * x, key=get_parity),
        [
            (1, 7, 1, [1]),
            (0, 10, 0, [0, 2]),
            (9, 15, 1, [3]),
            (16, 22, 0, [4]),
            (25, 31, 1, [5]),
            (36, 42, 0, [6]),
        ],
    ),
]
