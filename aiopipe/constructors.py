"""Factory functions that start a pipeline: signatures and documentation."""

import asyncio
from collections.abc import (
    Awaitable,
    Callable,
    Iterable,
    Mapping,
    Sequence,
)
from typing import (
    Any,
    Literal,
    Protocol,
    overload,
)

import anyio.abc
import numpy as np

from aiopipe import operators

# From Python 3.15, each is imported on first use.
__lazy_modules__ = {
    *operators.MODULES,
    "aiopipe.execution.retry",
    "aiopipe.sources.arrays",
    "aiopipe.sources.dispatch",
    "aiopipe.sources.indexed",
}

from aiopipe.core.plan import Plan
from aiopipe.dataset import Dataset, Elements
from aiopipe.execution.retry import Retry
from aiopipe.operators.batch.event_time import Duration
from aiopipe.serialization import graph as graphs
from aiopipe.serialization.graph import Functions
from aiopipe.sources.arrays import FromArrays
from aiopipe.sources.dispatch import make_source_plan
from aiopipe.sources.indexed import Count, Range
from aiopipe.sources.queue import NO_END_MARKER, FromQueue


class Indexable[T](Protocol):
    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> T: ...


@overload
def range(stop: int, /) -> Dataset[int]: ...
@overload
def range(start: int, stop: int, step: int = 1, /) -> Dataset[int]: ...
def range(start: int, stop: int | None = None, step: int = 1, /) -> Dataset[int]:
    """Create an indexed dataset of the integers of the built-in `range`.

    Args:
        start: The first value. If it is the only argument, it is `stop`, and the first value is 0.
        stop: The exclusive bound.
        step: The difference between consecutive values.

    Returns:
        A dataset of integers.

    Raises:
        ValueError: If `step` is 0.

    >>> list(ap.range(2, 10, 3))
    [2, 5, 8]
    """
    return Dataset(Range(0, start, step) if stop is None else Range(start, stop, step))


def count(start: int = 0, step: int = 1) -> Dataset[int]:
    """Create an infinite arithmetic sequence.

    Args:
        start: The first value.
        step: The difference between consecutive values.

    Returns:
        An infinite dataset of integers.

    >>> list(ap.count(10, -2).take(3))
    [10, 8, 6]
    """
    return Dataset(Count(start, step))


def from_iterable[T](
    items: Elements[T] | Indexable[T] | Callable[[], Elements[T] | Awaitable[Elements[T]]],
    *,
    resume: Literal["replay", "live"] | None = None,
    read_ahead: int | None = None,
    verify: bool = True,
) -> Dataset[T]:
    """Create a dataset from a sequence, an iterable or an async iterable.

    An object with `__len__` and `__getitem__` is read by index. Any other source can be
    checkpointed if it has `state_dict` and `load_state_dict`, or if `resume` is given. An exhausted
    iterator cannot be read a second time: pass a function that creates one.

    Args:
        items: The source, or a function without arguments that returns it.
        resume: `"replay"` reopens the source on restore and skips the elements already yielded.
            `"live"` continues with whatever the source produces next.
        read_ahead: The maximum number of items read ahead from an async source. By default, one
            that can be reopened (a function, or an iterable with `state_dict` or `resume="replay"`)
            is read while items are ready, up to 1,024. Any other, such as a websocket, is read only
            on demand.
        verify: If false, a restore does not compare the checksum of a list or of a replay. Use it
            for values that differ between runs, such as random augmentations.

    Returns:
        A dataset of the items, in order.

    Raises:
        TypeError: If `items` is a set, a mapping or a data frame.
        CheckpointError: On restore, if a replay yields different elements or a list has changed.

    >>> async def letters():
    ...     for letter in "abc":
    ...         yield letter
    >>> await ap.from_iterable(letters, resume="replay").repeat(2).collect()
    ['a', 'b', 'c', 'a', 'b', 'c']
    """
    return Dataset(make_source_plan(items, resume, read_ahead, verify))


def from_arrays(structure: Any) -> Dataset[Any]:
    """Create an indexed dataset of the rows of arrays, along axis 0.

    The arrays are not copied, and memory maps stay mapped. Rows and batches are copies, so mutating
    one never changes the source. `batch` and `window` use one numpy gather per batch.

    Args:
        structure: An array or a list, or a tuple or dict of those.

    Returns:
        A dataset of rows with the same structure.

    Raises:
        TypeError: If a leaf is neither a list nor an array with at least one axis.
        ValueError: If the arrays differ in length.

    >>> list(ap.from_arrays({"x": np.eye(3, dtype=int), "y": [7, 8, 9]}).skip(2).batch(2))
    [{'x': array([[0, 0, 1]]), 'y': array([9])}]
    """
    return Dataset(FromArrays(structure))


def from_dataframe(frame: Any) -> Dataset[dict[str, Any]]:
    """Create an indexed dataset of the rows of a table, as dicts of Python values.

    A missing value is `None`: a null in polars and Arrow, and whatever `isna` reports in pandas,
    which includes NaN. The named levels of a pandas index become columns.

    Args:
        frame: A pandas or polars `DataFrame`, or an Arrow `Table` or `RecordBatch`.

    Returns:
        A dataset with a new dict for each row.

    Raises:
        ValueError: If two columns have the same name.

    >>> import pyarrow
    >>> list(ap.from_dataframe(pyarrow.table({"id": [1, 2], "text": ["a", None]})))
    [{'id': 1, 'text': 'a'}, {'id': 2, 'text': None}]
    """
    from aiopipe.formats.dataframe import FromDataFrame  # `import aiopipe` loads no format.

    return Dataset(FromDataFrame(frame))


@overload
def unfold[T](
    cursor: Any,
    fn: Callable[[Any], Awaitable[tuple[Any, Iterable[T]]]],
    *,
    retry: int | Retry | None = None,
) -> Dataset[T]: ...
@overload
def unfold[T](
    cursor: Any,
    fn: Callable[[Any], Awaitable[tuple[Any, Iterable[T]]] | tuple[Any, Iterable[T]]],
    *,
    retry: int | Retry | None = None,
) -> Dataset[T]: ...
def unfold(
    cursor: Any, fn: Callable[[Any], Any], *, retry: int | Retry | None = None
) -> Dataset[Any]:
    """Create a dataset from a paginated API.

    A page is fetched when its first item is requested. A checkpoint stores the cursor and the
    remaining items of the page. A call that still fails after `retry` is a fatal error of the
    stream, and a restore repeats that call.

    Args:
        cursor: The cursor of the first page. It may be `None`.
        fn: Called as `fn(cursor)`. Returns `(next_cursor, items)`, where `next_cursor` is `None`
            for the last page.
        retry: A number of attempts for each page, or a `Retry`.

    Returns:
        A dataset of the items of all pages, in order.

    Raises:
        TypeError: During iteration, if `fn` returns no pair, or `items` is an async iterable.

    >>> pages = {None: ("p2", ["a", "b"]), "p2": (None, ["c"])}
    >>> list(ap.unfold(None, pages.get))
    ['a', 'b', 'c']
    """
    from aiopipe.sources.unfold import Unfold

    return Dataset(Unfold(cursor, fn, retry))  # type: ignore[arg-type]


def from_queue[T](
    queue: asyncio.Queue[T] | anyio.abc.UnreliableObjectReceiveStream[T],
    *,
    end: object = NO_END_MARKER,
    resume: Literal["replay", "live"] | None = None,
    verify: bool = True,
) -> Dataset[T]:
    """Create a dataset that consumes a queue, without reading ahead.

    It ends at the item `end`, or when the queue is empty and has been shut down or its senders have
    been closed. It does not call `task_done`. A checkpoint does not store the queue's items, so
    saving requires `resume`.

    Args:
        queue: An `asyncio.Queue` or an anyio receive stream.
        end: A sentinel item that ends the stream. It is not yielded.
        resume: `"live"` continues with the queue's contents at the time of the restore. `"replay"`
            expects the producer to restart, and skips the items already yielded.
        verify: If false, a replay is not compared with the checksum of the original items.

    Returns:
        A dataset of the items, in order.

    Raises:
        CheckpointError: On restore, if a replay yields different items.

    >>> queue = asyncio.Queue()
    >>> for item in ("a", "b", None):
    ...     queue.put_nowait(item)
    >>> await ap.from_queue(queue, end=None).collect()
    ['a', 'b']
    """
    return Dataset(FromQueue(queue, end, resume, verify))


def _combine_inputs(plan: Plan) -> Dataset[Any]:
    """Validate and wrap a plan that has several inputs open concurrently."""
    from aiopipe.operators.flow.tee import add_tee_scope
    from aiopipe.planning.one_shot import require_independent_inputs

    require_independent_inputs(plan)
    return Dataset(add_tee_scope(plan))


@overload
def zip[T](first: Dataset[T], /) -> Dataset[tuple[T]]: ...
@overload
def zip[T, U](first: Dataset[T], second: Dataset[U], /) -> Dataset[tuple[T, U]]: ...
@overload
def zip[T, U, S](
    first: Dataset[T], second: Dataset[U], third: Dataset[S], /
) -> Dataset[tuple[T, U, S]]: ...
@overload
def zip(*datasets: Dataset[Any]) -> Dataset[tuple[Any, ...]]: ...
def zip(*datasets: Dataset[Any]) -> Dataset[Any]:
    """Combine one element of each dataset into a tuple, until the shortest dataset ends.

    If an element fails, the other elements of its tuple are dropped, so the inputs stay aligned.

    Args:
        *datasets: The inputs.

    Returns:
        A dataset of tuples.

    Raises:
        ValueError: If there is no input, two inputs read the same one-shot source, or a shared
            input has a different order in each.

    >>> list(ap.zip(ap.from_iterable("ab"), ap.count()))
    [('a', 0), ('b', 1)]
    """
    from aiopipe.operators.combine.zip import Zip

    return _combine_inputs(Zip(datasets))  # type: ignore[arg-type]


def merge[T](
    *datasets: Dataset[T],
    order_by: Callable[[T], Any] | None = None,
    idle_timeout: float | None = None,
) -> Dataset[T]:
    """Yield the elements of several datasets in arrival order or sorted, until all have ended.

    In arrival order, inputs are read only while an element is requested, and ready inputs are
    served round-robin. A sorted merge waits for the next element of every input. Checkpoints store
    the elements that are buffered. A fatal error of one input is fatal for the merge.

    Args:
        *datasets: The inputs.
        order_by: Returns the value by which each input is sorted, ascending: a number, a datetime,
            a string or a tuple of them. Equal values are yielded in the order of the inputs.
        idle_timeout: With `order_by`, the seconds to wait for an idle input. The merge then
            continues without it, and yields its later elements even if they are out of order.

    Returns:
        A dataset of all elements. Without `order_by`, its order is nondeterministic.

    Raises:
        ValueError: If two inputs read the same one-shot source. During iteration, as an element's
            error, if its value is NaN or less than the previous one of its input.
        TypeError: As an element's error, if its value is `None` or of another kind than the first.

    >>> sorted(ap.merge(ap.range(2), ap.range(10, 12)))
    [0, 1, 10, 11]
    >>> list(ap.merge(ap.range(0, 9, 4), ap.range(1, 4), order_by=lambda x: x))
    [0, 1, 2, 3, 4, 8]
    """
    from aiopipe.operators.combine.sorted_merge import make_merge_plan

    return _combine_inputs(make_merge_plan(datasets, order_by, idle_timeout))


def join_asof[T, U](
    left: Dataset[T],
    right: Dataset[U],
    *,
    time: Callable[[Any], Any],
    key: Callable[[Any], Any] | None = None,
    tolerance: Duration | None = None,
) -> Dataset[tuple[T, U | None]]:
    """Pair each element of `left` with the latest element of `right` that is not after it.

    It matches `pandas.merge_asof` with its default direction. Both inputs must be sorted by time.
    A pair is yielded once `right` has a later element or has ended. Memory and checkpoints hold
    one right element per key, until it is older than `tolerance`.

    Args:
        left: The dataset whose every element is yielded.
        right: The dataset in which matches are looked up.
        time: Returns the time of an element of either input: a number or a datetime.
        key: Returns the key of an element of either input. Only equal keys match.
        tolerance: The maximum age of a match, inclusive. With datetimes, a number is seconds.

    Returns:
        A dataset of `(left_element, right_element)`, with `None` where there is no match.

    Raises:
        ValueError: If both inputs read the same one-shot source. During iteration, as an element's
            error, if its time is NaN or less than the previous one of its input.
        TypeError: As an element's error, if its time is `None` or of another kind than the first.

    >>> trades = ap.from_iterable([(1, "buy"), (5, "sell"), (20, "buy")])
    >>> quotes = ap.from_iterable([(2, 9.5), (4, 9.7)])
    >>> list(ap.join_asof(trades, quotes, time=lambda row: row[0], tolerance=10))
    [((1, 'buy'), None), ((5, 'sell'), (4, 9.7)), ((20, 'buy'), None)]
    """
    from aiopipe.operators.combine.join_asof import JoinAsof

    return _combine_inputs(JoinAsof(left, right, time, key, tolerance))  # type: ignore[arg-type]


def mix[T](
    datasets: Sequence[Dataset[T]],
    weights: Sequence[float] | np.ndarray[Any, Any] | None = None,
    *,
    seed: int | None = None,
    stop_on_empty: bool = False,
) -> Dataset[T]:
    """Take each element from a dataset that is sampled at random.

    Each input keeps its own order and, after a restore, resumes at its own position.

    Args:
        datasets: The inputs.
        weights: The relative probability of each input; by default, uniform. An input of weight 0
            is never read. The weights may differ on restore.
        seed: If `None`, each iterator draws a seed, which its checkpoints store.
        stop_on_empty: If true, the stream ends when an exhausted input is sampled. Otherwise it
            ends when all inputs with a positive weight are exhausted.

    Returns:
        A dataset of the sampled elements.

    Raises:
        ValueError: If `weights` has the wrong length, a negative entry or a sum of 0, or two inputs
            read the same one-shot source. Also during iteration, if a sampled input repeats
            indefinitely and yields nothing.

    >>> list(ap.mix([ap.range(7), ap.range(10, 13)], [2, 1], seed=1))
    [0, 10, 1, 11, 2, 3, 4, 5, 6, 12]
    """
    from aiopipe.operators.combine.mix import Mix

    return _combine_inputs(Mix(datasets, weights, seed, stop_on_empty))  # type: ignore[arg-type]


def choose[T](
    datasets: Sequence[Dataset[T]], selector: Dataset[Any], *, stop_on_empty: bool = True
) -> Dataset[T]:
    """Take each element from the dataset whose index `selector` yields.

    Args:
        datasets: The inputs.
        selector: A dataset of indices into `datasets`. The stream ends when it does.
        stop_on_empty: If true, the stream ends when an exhausted input is selected. Otherwise such
            indices are skipped until all inputs are exhausted.

    Returns:
        A dataset of the selected elements.

    Raises:
        ValueError: If two inputs read the same one-shot source or, during iteration, for an index
            that is out of range.

    >>> list(ap.choose([ap.count(), ap.count(10)], ap.from_iterable([0, 0, 1, 0, 1])))
    [0, 1, 10, 2, 11]
    """
    from aiopipe.operators.combine.mix import Choose

    return _combine_inputs(Choose(datasets, selector, stop_on_empty))  # type: ignore[arg-type]


def from_graph(
    graph: dict[str, Any], functions: Functions = (), placeholders: Mapping[str, Any] | None = None
) -> Dataset[Any]:
    """Deserialize a pipeline. Nothing that the graph names is imported.

    Args:
        graph: A result of `Dataset.to_graph`.
        functions: A mapping from the names in `graph["functions"]` to functions, or a list of
            functions that have those names.
        placeholders: A value for each name in `graph["placeholders"]`.

    Returns:
        An equivalent dataset, which accepts the checkpoints of the original.

    Raises:
        GraphError: If the graph is invalid, or a function or a placeholder is missing.

    >>> list(ap.from_graph(ap.range(-2, 1).map(abs).to_graph(), [abs]))
    [2, 1, 0]
    """
    return Dataset(graphs.from_graph(graph, functions, placeholders or {}, Dataset))
