import asyncio

import aiopipe as ap
from tests.contract.table import OperatorCase, generate_with_suspension, make_source_case
from tests.support.helpers import make_async

INPUT_ELEMENTS = list(range(7))
SQUARES = [x * x for x in INPUT_ELEMENTS]
TOTALS = [0, 1, 3, 6, 10, 15, 21]
FLATTENED_INDICES = [0, 0, 1, 0, 0, 1]


class Indexable:
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return index * 10


class Counter:
    """A stateful source that advances before it suspends, so its state is ahead during a read."""

    def __init__(self):
        self.position = 0

    def state_dict(self):
        return {"next": self.position}

    def load_state_dict(self, state):
        self.position = state["next"]


class SyncCounter(Counter):
    def __iter__(self):
        while self.position < 4:
            self.position += 1
            yield self.position - 1


class AsyncCounter(Counter):
    async def __aiter__(self):
        while self.position < 4:
            self.position += 1
            if self.position % 2:
                await asyncio.sleep(0)
            yield self.position - 1


def accumulate(state, x):
    return state + x, state + x


async def accumulate_in_place(state, x):
    state["total"] += x
    await asyncio.sleep(0)
    return state, state


def accumulate_until_five(state, x):
    if x == 5:
        raise ap.EndOfStream
    return accumulate(state, x)


async def pop_then_wait(row):
    x = row.pop("x")
    await asyncio.sleep(0)
    return x * x


def generate_indices(row):
    yield from range(row.pop("x") % 3)


async def generate_indices_async(x):
    for index in range(x % 3):
        await asyncio.sleep(0)
        yield index


CASES = [
    make_source_case(
        "range", lambda: ap.range(9, 0, -3), [9, 6, 3], incompatible=lambda: ap.range(9, 0, -2)
    ),
    make_source_case("range empty", lambda: ap.range(0), []),
    make_source_case(
        "count", lambda: ap.count(5, 2).take(3), [5, 7, 9], incompatible=lambda: ap.count(5).take(3)
    ),
    make_source_case(
        "from_iterable list",
        lambda: ap.from_iterable([3, 1, 2]),
        [3, 1, 2],
        incompatible=lambda: ap.from_iterable([3, 9, 2]),
    ),
    make_source_case(
        "from_iterable indexable", lambda: ap.from_iterable(Indexable()), [0, 10, 20, 30]
    ),
    make_source_case(
        "from_iterable one-shot",
        lambda: ap.from_iterable(iter(INPUT_ELEMENTS), resume="replay"),
        INPUT_ELEMENTS,
    ),
    make_source_case(
        "from_iterable function",
        lambda: ap.from_iterable(lambda: iter(INPUT_ELEMENTS), resume="replay"),
        INPUT_ELEMENTS,
    ),
    make_source_case(
        "from_iterable async def",
        lambda: ap.from_iterable(make_async(lambda: INPUT_ELEMENTS), resume="replay"),
        INPUT_ELEMENTS,
    ),
    make_source_case(
        "from_iterable async",
        lambda: ap.from_iterable(generate_with_suspension, resume="replay"),
        INPUT_ELEMENTS,
        retuned=lambda: ap.from_iterable(generate_with_suspension, resume="replay", read_ahead=0),
    ),
    make_source_case(
        "from_iterable async one-shot",
        lambda: ap.from_iterable(generate_with_suspension(), resume="replay"),
        INPUT_ELEMENTS,
    ),
    make_source_case("from_iterable state", lambda: ap.from_iterable(SyncCounter()), [0, 1, 2, 3]),
    make_source_case(
        "from_iterable async state", lambda: ap.from_iterable(AsyncCounter()), [0, 1, 2, 3]
    ),
    make_source_case(
        "from_iterable made state", lambda: ap.from_iterable(lambda: AsyncCounter()), [0, 1, 2, 3]
    ),
    make_source_case(
        "from_graph", lambda: ap.from_graph(ap.range(-2, 1).map(abs).to_graph(), [abs]), [2, 1, 0]
    ),
    OperatorCase(
        "map to datasets",
        lambda ds: ds.map(lambda x: ap.range(x % 3)).prefetch(2).flat_map(lambda d: d),
        FLATTENED_INDICES,
    ),
    make_source_case(
        "Window", lambda: ap.Window([4, 5, 6]), [4, 5, 6], incompatible=lambda: ap.Window([4, 5])
    ),
    OperatorCase(
        "map",
        lambda ds: ds.map(lambda x: x * x),
        SQUARES,
        retuned=lambda ds: ds.map(make_async(lambda x: x * x)),
    ),
    OperatorCase("map async", lambda ds: ds.map(lambda x: {"x": x}).map(pop_then_wait), SQUARES),
    OperatorCase(
        "map awaitable",
        lambda ds: ds.map(lambda x: {"x": x}).map(lambda r: make_async()(r.pop("x"))),
        INPUT_ELEMENTS,
    ),
    OperatorCase(
        "map sometimes awaitable",
        lambda ds: ds.map(lambda x: make_async()(x) if x % 2 else x),
        INPUT_ELEMENTS,
    ),
    OperatorCase("filter", lambda ds: ds.filter(lambda x: x % 2), [1, 3, 5]),
    OperatorCase("filter async", lambda ds: ds.filter(make_async(lambda x: x % 2)), [1, 3, 5]),
    OperatorCase(
        "scan",
        lambda ds: ds.scan(0, accumulate),
        TOTALS,
        incompatible=lambda ds: ds.scan(1, accumulate),
    ),
    OperatorCase(
        "scan in place",
        lambda ds: ds.scan({"total": 0}, accumulate_in_place).prefetch(3),
        [{"total": t} for t in TOTALS],
    ),
    OperatorCase(
        "scan ending",
        lambda ds: ds.scan(0, accumulate_until_five, preserve_cardinality=False),
        TOTALS[:5],
        reads_all=False,
    ),
    OperatorCase("ensure_spec", lambda ds: ds.ensure_spec(ap.Spec(int, ())), INPUT_ELEMENTS),
    OperatorCase("apply", lambda ds: ds.apply(lambda d: d.map(str)), list("0123456")),
    OperatorCase(
        "take",
        lambda ds: ds.take(3),
        [0, 1, 2],
        incompatible=lambda ds: ds.take(4),
        reads_all=False,
    ),
    OperatorCase(
        "take none", lambda ds: ds.take(0), [], reads_all=False, error_count=0, min_output_count=0
    ),
    OperatorCase("take all", lambda ds: ds.take(-1), INPUT_ELEMENTS),
    OperatorCase(
        "skip", lambda ds: ds.skip(4), [4, 5, 6], incompatible=lambda ds: ds.skip(3), error_count=1
    ),
    OperatorCase(
        "repeat",
        lambda ds: ds.repeat(2),
        INPUT_ELEMENTS * 2,
        incompatible=lambda ds: ds.repeat(3),
        error_count=6,
    ),
    OperatorCase(
        "repeat endless", lambda ds: ds.repeat().take(9), [*INPUT_ELEMENTS, 0, 1], error_count=7
    ),
    OperatorCase(
        "repeat nothing",
        lambda ds: ds.filter(lambda x: False).take(0).repeat(),
        [],
        reads_all=False,
        error_count=0,
        min_output_count=0,
    ),
    OperatorCase(
        "concatenate",
        lambda ds: ds.concatenate(ap.range(0)).concatenate(ds.take(1)),
        [*INPUT_ELEMENTS, 0],
        error_count=4,
    ),
    OperatorCase(
        "flat_map list", lambda ds: ds.flat_map(lambda x: list(range(x % 3))), FLATTENED_INDICES
    ),
    OperatorCase(
        "flat_map async",
        lambda ds: ds.flat_map(make_async(lambda x: ap.range(x % 3))),
        FLATTENED_INDICES,
    ),
    OperatorCase(
        "flat_map dataset",
        lambda ds: ds.flat_map(lambda x: ap.range(x % 3).map(make_async()).prefetch(1)),
        FLATTENED_INDICES,
    ),
    OperatorCase(
        "flat_map nested",
        lambda ds: ds.flat_map(lambda x: ap.range(1).flat_map(lambda _: ap.range(x % 3))),
        FLATTENED_INDICES,
    ),
    OperatorCase(
        "flat_map generator",
        lambda ds: ds.map(lambda x: {"x": x}).flat_map(generate_indices),
        FLATTENED_INDICES,
    ),
    OperatorCase(
        "flat_map async generator",
        lambda ds: ds.flat_map(generate_indices_async),
        FLATTENED_INDICES,
    ),
    OperatorCase(
        "batch",
        lambda ds: ds.batch(3),
        [[0, 1, 2], [3, 4, 5], [6]],
        incompatible=lambda ds: ds.batch(2),
    ),
    OperatorCase(
        "batch whole",
        lambda ds: ds.batch(3, True, collate=make_async(sum)),
        [3, 12],
        incompatible=lambda ds: ds.batch(3),
    ),
    OperatorCase(
        "window",
        lambda ds: ds.window(3, 2),
        [[0, 1, 2], [2, 3, 4], [4, 5, 6], [6]],
        incompatible=lambda ds: ds.window(3, 1),
    ),
    OperatorCase(
        "window with gaps",
        lambda ds: ds.window(2, 5, 2, collate=make_async(list)),
        [[0, 2], [5]],
        error_count=1,
    ),
    OperatorCase(
        "window whole", lambda ds: ds.window(2, 1, 3, True), [[0, 3], [1, 4], [2, 5], [3, 6]]
    ),
    OperatorCase(
        "window twice",
        lambda ds: ds.window(2).window(2, 1, 1, True),
        [[[0, 1], [2, 3]], [[2, 3], [4, 5]], [[4, 5], [6]]],
    ),
    OperatorCase(
        "prefetch",
        lambda ds: ds.prefetch(3),
        INPUT_ELEMENTS,
        retuned=lambda ds: ds.prefetch(1, max_bytes=1),
    ),
    OperatorCase(
        "prefetch thread",
        lambda ds: ds.prefetch(2, thread=True),
        INPUT_ELEMENTS,
        retuned=lambda ds: ds.prefetch(),
    ),
]
