"""The fluent API: signatures and documentation of `Dataset` and `Window`.

Each method only constructs a plan. Validation and execution are in the operator's own module.
A method imports that module itself, since Python 3.14 has no lazy imports and a program uses few.
"""

import copy
import os
from collections.abc import (
    AsyncIterable,
    Awaitable,
    Callable,
    Hashable,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from typing import (
    Any,
    Concatenate,
    Generic,
    Literal,
    TypeVar,
    Unpack,
    overload,
)

import numpy as np

from aiopipe import operators
from aiopipe.core.lease import acquire_leases
from aiopipe.core.plan import check_external_state

# From Python 3.15, each is imported on first use.
__lazy_modules__ = {
    *operators.MODULES,
    "aiopipe.execution.autotuner",
    "aiopipe.execution.rate_limit",
    "aiopipe.execution.retry",
    "aiopipe.files.compression",
    "aiopipe.iteration.commit_callback",
    "aiopipe.iteration.resumable",
    "aiopipe.jobs.options",
    "aiopipe.jobs.sink",
    "aiopipe.sources.indexed",
}

from aiopipe.core.bounded_buffer import DEFAULT_MAX_BYTES
from aiopipe.core.cardinality import Cardinality, get_length
from aiopipe.core.plan import Plan
from aiopipe.core.validators import function
from aiopipe.elements.nested import DatasetBase, WindowItems
from aiopipe.elements.padding import DEFAULT_PADDER
from aiopipe.elements.registry import register
from aiopipe.elements.sequences import sequence_length
from aiopipe.elements.stacking import as_windows, stack
from aiopipe.execution.autotuner import Concurrency
from aiopipe.execution.rate_limit import RateLimit
from aiopipe.execution.retry import Retry
from aiopipe.files.compression import CompressionName
from aiopipe.iteration import terminals
from aiopipe.iteration.commit_callback import OnCommit
from aiopipe.iteration.iterator import DatasetIterator
from aiopipe.iteration.resumable import Resumable
from aiopipe.jobs.options import FileWriteOptions, WriteOptions
from aiopipe.jobs.sink import Sink
from aiopipe.operators.batch.event_time import Duration
from aiopipe.operators.batch.time_window import NO_INITIAL, TimeWindow
from aiopipe.operators.cache.call_cache import CallCache
from aiopipe.operators.transform.filter import Filter
from aiopipe.operators.transform.ignore_errors import ErrorMatcher, IgnoreErrors
from aiopipe.operators.transform.map import Map, Starmap
from aiopipe.operators.transform.map_arguments import ExecutorSpec, MapOptions, Rate
from aiopipe.serialization import graph, pickling
from aiopipe.sources.indexed import FromSequence

T_co = TypeVar("T_co", covariant=True)  # Type checkers would infer invariance.

type Elements[U] = Iterable[U] | AsyncIterable[U]


class Dataset(DatasetBase, Generic[T_co]):  # noqa: UP046
    """An immutable, lazy description of a stream.

    Iterate it with `async for` or `for`, any number of times. Functions passed to its methods may
    be sync or async. An exception from such a function becomes a failed element: it is raised at
    that element's position, and iteration can continue.

    Every method validates its arguments when it is called, and raises `TypeError` for one of the
    wrong type. The `Raises` sections list only the other errors.

    Args:
        plan: The last operator of the pipeline. Only a custom operator passes this directly.

    >>> ds = ap.range(10).map(lambda x: x * x).filter(lambda x: x % 2)
    >>> [x async for x in ds]
    [1, 9, 25, 49, 81]
    """

    __slots__ = ("__weakref__", "_leases", "_node")

    def __init__(self, plan: Plan) -> None:
        if not isinstance(plan, Plan):
            raise TypeError(
                f"Dataset: plan must be a Plan, got {plan!r:.100}; use from_iterable for elements"
            )
        self._node = plan
        self._leases = acquire_leases(plan)

    @property
    def _plan(self) -> Plan:
        return self._node

    # Element-wise transformations.

    @overload
    def map[U](
        self, fn: Callable[[T_co], Awaitable[U]], **options: Unpack[MapOptions]
    ) -> Dataset[U]: ...
    @overload
    def map[U](
        self, fn: Callable[[T_co], Awaitable[U] | U], **options: Unpack[MapOptions]
    ) -> Dataset[U]: ...
    def map(
        self,
        fn: Callable[[T_co], Any],
        *,
        concurrency: Concurrency | None = None,
        ordered: bool = True,
        executor: ExecutorSpec | None = None,
        retry: int | Retry | None = None,
        timeout: float | None = None,
        rate: Rate | None = None,
        max_ahead: int | None = None,
        max_bytes: int = DEFAULT_MAX_BYTES,
        cache: CallCache | None = None,
        order_key: Callable[[Any], Hashable] | None = None,
    ) -> Dataset[Any]:
        """Apply `fn` to each element.

        Without `concurrency`, `fn` is called when its element is requested. Cancelling the consumer
        cancels an async call, which is then repeated on a copy of the original element.

        With `concurrency`, calls run ahead of the consumer: an `async def` on the event loop, and
        any other function on threads until it returns an awaitable.

        A checkpoint stores the results of completed calls; unfinished and failed calls are
        repeated. Every option except `ordered` and `order_key` may differ on restore.

        Args:
            fn: Called with the whole element.
            concurrency: The maximum number of concurrent calls. `"auto"` tunes it at run time, and
                lowers it when calls fail or slow down.
            ordered: If false, results are yielded in completion order.
            executor: `"thread"`, `"process"`, a `concurrent.futures.Executor`, or a Dask client,
                whose cluster sets the default `concurrency`.
            retry: A number of attempts, or a `Retry`. By default, an HTTP 4xx status other than
                408, 409, 425 and 429 is not retried.
            timeout: The limit for each attempt, in seconds.
            rate: The limit charged for each attempt: a `RateLimit`, a list of them, or a number of
                calls per second.
            max_ahead: The maximum number of queued, running and completed elements.
            max_bytes: The maximum total size of the buffered elements.
            cache: A `CallCache`, whose stored results replace calls.
            order_key: A sync function that returns an element's key. Calls with equal keys run one
                at a time and in input order, including their retries.

        Returns:
            A dataset of the results.

        Raises:
            ValueError: If an option is out of range, or `max_ahead` is less than `concurrency`.

        >>> list(ap.range(3).map(str))
        ['0', '1', '2']
        >>> await ap.range(3).map(lambda x: x * x, concurrency=2, retry=3, timeout=10).collect()
        [0, 1, 4]
        """
        options = concurrency, ordered, executor, retry, timeout, rate, max_ahead, max_bytes
        return Dataset(Map(self._plan, fn, *options, cache, order_key))

    @overload
    def starmap[U](
        self, fn: Callable[..., Awaitable[U]], **options: Unpack[MapOptions]
    ) -> Dataset[U]: ...
    @overload
    def starmap[U](
        self, fn: Callable[..., Awaitable[U] | U], **options: Unpack[MapOptions]
    ) -> Dataset[U]: ...
    def starmap(self, fn: Callable[..., Any], **options: Unpack[MapOptions]) -> Dataset[Any]:
        """Apply `fn` to each unpacked element.

        Args:
            fn: Called as `fn(**element)` for a dict, and otherwise as `fn(*element)`.
            **options: The options of `map`.

        Returns:
            A dataset of the results.

        Raises:
            ValueError: If an option is invalid, as in `map`.

        >>> list(ap.from_iterable([(2, 3), {"base": 3, "exp": 2}]).starmap(pow))
        [8, 9]
        """
        return Dataset(Starmap(self._plan, fn, **options))

    @overload
    def random_map[U](
        self,
        fn: Callable[[T_co, np.random.Generator], Awaitable[U]],
        *,
        seed: int | None = None,
        seed_globals: bool = False,
        **options: Unpack[MapOptions],
    ) -> Dataset[U]: ...
    @overload
    def random_map[U](
        self,
        fn: Callable[[T_co, np.random.Generator], Awaitable[U] | U],
        *,
        seed: int | None = None,
        seed_globals: bool = False,
        **options: Unpack[MapOptions],
    ) -> Dataset[U]: ...
    def random_map(
        self,
        fn: Callable[[T_co, np.random.Generator], Any],
        *,
        seed: int | None = None,
        seed_globals: bool = False,
        **options: Unpack[MapOptions],
    ) -> Dataset[Any]:
        """Apply `fn` to each element and a random generator of its own.

        The generator is derived from the seed, the epoch and the element's position, so it is the
        same on every executor, on a retry and after a restore.

        Args:
            fn: Called as `fn(element, generator)`, with a `numpy.random.Generator`.
            seed: If `None`, each iterator draws a seed, which its checkpoints store.
            seed_globals: Also seed the global CPU generators of `random`, numpy and torch for each
                call, as torchvision's transforms need, and restore them afterwards. `fn` must be a
                plain function that runs on the main thread, of this process or of a worker.
            **options: The options of `map`.

        Returns:
            A dataset of the results.

        Raises:
            ValueError: If an option is invalid, as in `map`, or `seed_globals` is used on threads.

        >>> ds = ap.range(100).random_map(lambda x, rng: x + rng.random(), seed=0)
        >>> list(ds.skip(98)) == list(ds)[98:]
        True
        """
        from aiopipe.operators.transform.random_map import RandomMap

        return Dataset(
            RandomMap.create_with_seeds(self._plan, fn, seed, seed_globals=seed_globals, **options)
        )

    def filter(self, predicate: Callable[[T_co], object]) -> Dataset[T_co]:
        """Keep the elements for which `predicate` is true.

        Args:
            predicate: Called once for each element.

        Returns:
            A dataset of the matching elements, in input order.

        >>> list(ap.range(6).filter(lambda x: x % 2))
        [1, 3, 5]
        """
        return Dataset(Filter(self._plan, predicate))

    def unique(self, key: Callable[[T_co], object] | None = None) -> Dataset[T_co]:
        """Drop each element whose key equals that of an earlier element.

        Dicts, lists, arrays and dataclasses are compared by content, and NaN equals NaN. Every
        distinct key is kept in memory and in checkpoints, so use a short key for large elements.

        Args:
            key: Returns the value to compare. By default, the element itself is compared.

        Returns:
            A dataset of the first element with each key, in input order.

        Raises:
            TypeError: During iteration, for a key of a type that cannot be compared.

        >>> list(ap.from_iterable(["a", "B", "A", "c"]).unique(str.lower))
        ['a', 'B', 'c']
        """
        from aiopipe.operators.transform.unique import Unique

        return Dataset(Unique(self._plan, key))

    def enumerate(self, start: int = 0) -> Dataset[tuple[int, T_co]]:
        """Pair each element with its index. A failed element also consumes an index.

        Args:
            start: The index of the first element.

        Returns:
            A dataset of `(index, element)` tuples.

        >>> list(ap.from_iterable("ab").enumerate(1))
        [(1, 'a'), (2, 'b')]
        """
        from aiopipe.operators.transform.enumerate import Enumerate

        return Dataset(Enumerate(self._plan, start))

    @overload
    def scan[S, U](
        self,
        initial: S,
        fn: Callable[[S, T_co], Awaitable[tuple[S, U]]],
        *,
        key: Callable[[T_co], Awaitable[Hashable] | Hashable] | None = None,
        ttl: Duration | None = None,
        time: Callable[[T_co], Any] | None = None,
        state_spec: Any = None,
        output_spec: Any = None,
        preserve_cardinality: bool = True,
    ) -> Dataset[U]: ...
    @overload
    def scan[S, U](
        self,
        initial: S,
        fn: Callable[[S, T_co], Awaitable[tuple[S, U]] | tuple[S, U]],
        *,
        key: Callable[[T_co], Awaitable[Hashable] | Hashable] | None = None,
        ttl: Duration | None = None,
        time: Callable[[T_co], Any] | None = None,
        state_spec: Any = None,
        output_spec: Any = None,
        preserve_cardinality: bool = True,
    ) -> Dataset[U]: ...
    def scan(
        self,
        initial: Any,
        fn: Callable[[Any, T_co], Any],
        *,
        key: Callable[[T_co], Awaitable[Hashable] | Hashable] | None = None,
        ttl: Duration | None = None,
        time: Callable[[T_co], Any] | None = None,
        state_spec: Any = None,
        output_spec: Any = None,
        preserve_cardinality: bool = True,
    ) -> Dataset[Any]:
        """Map with an accumulated state, which checkpoints store.

        An output that shares a mutable value with the state is copied. A step that fails, or that
        violates a spec, does not replace the state.

        Args:
            initial: The initial state. Each iterator starts from its own copy.
            fn: Called as `fn(state, element)`. Returns `(state, output)`.
            key: Keeps a separate state for each key. Each starts from a copy of `initial`.
            ttl: Discards a state this long after its last element, so that the next one starts
                from `initial`. Without `time`, it is a timedelta or seconds of the system clock.
            time: Returns an element's time, as in `time_window`, to measure `ttl` in event time.
            state_spec: A spec that every state must match.
            output_spec: A spec that every output must match. It becomes the `element_spec`.
            preserve_cardinality: If false, `fn` may raise `EndOfStream` to end the stream.

        Returns:
            A dataset of the outputs.

        Raises:
            TypeError: If `initial` cannot be copied or, during iteration, `fn` returns no pair.
            SpecError: During iteration, for a state or an output that violates its spec.

        >>> list(ap.range(5).scan(0, lambda total, x: (total + x, total + x)))
        [0, 1, 3, 6, 10]
        >>> list(ap.from_iterable("abaab").scan(0, lambda count, x: (count + 1, count), key=str))
        [0, 0, 1, 2, 1]
        """
        from aiopipe.operators.transform.keyed_scan import make_scan_plan

        arguments = (initial, fn, state_spec, output_spec, preserve_cardinality)
        return Dataset(make_scan_plan(self._plan, *arguments, key=key, ttl=ttl, time=time))

    def ensure_spec(self, spec: Any) -> Dataset[T_co]:
        """Declare the `element_spec`, and verify each element against it.

        Args:
            spec: A `Spec`, or a tuple or dict of specs with the structure of the elements.

        Returns:
            A dataset of the same elements.

        Raises:
            SpecError: During iteration, for each element that does not match `spec`.

        >>> ap.range(3).map(float).ensure_spec(ap.Spec(float, ())).element_spec
        Spec(float64, ())
        """
        from aiopipe.operators.transform.ensure_spec import EnsureSpec

        return Dataset(EnsureSpec(self._plan, spec))

    def ignore_errors(
        self,
        *types: ErrorMatcher,
        on_error: Callable[[Exception, Any], object] | None = None,
        deterministic: bool = False,
        max_consecutive: int | None = None,
    ) -> Dataset[T_co]:
        """Drop failed elements. A fatal error of a source is never dropped.

        When the stage closes, it logs its total to the `aiopipe` logger: as a warning, or with
        `on_error` at the INFO level.

        Args:
            *types: The errors to drop: exception classes, or sync predicates of the error. By
                default, all.
            on_error: Called as `on_error(error, element)` for each dropped error, with the input of
                the function that failed, or `None` if there is none. An exception that it raises
                propagates to the consumer.
            deterministic: Declares that the same elements fail in every iteration. A downstream
                `split`, `shard` or `skip` requires it if the errors can come from your functions,
                because a transient error would shift the position of every later element.
            max_consecutive: This many matching errors without an element between them are an
                outage: the last becomes the stream's fatal error, and none is dropped. `on_error`
                is therefore called only once the next element, or the end, has arrived.

        Returns:
            A dataset of the remaining elements, in input order.

        >>> report = lambda error, text: print("skipped", text)
        >>> list(ap.from_iterable("1x3").map(int).ignore_errors(ValueError, on_error=report))
        skipped x
        [1, 3]
        """
        return Dataset(IgnoreErrors(self._plan, types, on_error, deterministic, max_consecutive))

    # Selection and ordering.

    def take(self, n: int) -> Dataset[T_co]:
        """Keep the first `n` elements. Failed elements are not counted.

        No further element is requested from the input, which is closed when element `n` is yielded.

        Args:
            n: The number of elements. A negative value keeps all.

        Returns:
            A dataset of at most `n` elements.

        >>> list(ap.count().take(3))
        [0, 1, 2]
        """
        from aiopipe.operators.select.take import Take

        return Dataset(Take(self._plan, n))

    def skip(self, n: int, *, allow_overlap: bool = False) -> Dataset[T_co]:
        """Drop the first `n` elements, including failed ones.

        Args:
            n: The number of elements. A negative value drops all.
            allow_overlap: Accept an input whose order differs between iterations or epochs,
                although the dropped elements then differ too.

        Returns:
            A dataset of the remaining elements.

        Raises:
            ValueError: If the input's order can differ between iterations or epochs, unless that is
                due to a shuffle with `reshuffle=True`.

        >>> list(ap.range(5).skip(3))
        [3, 4]
        """
        from aiopipe.operators.select.skip import Skip

        return Dataset(Skip(self._plan, n, allow_overlap))

    def take_while(self, predicate: Callable[[T_co], object]) -> Dataset[T_co]:
        """Keep elements until `predicate` is false, then close the input.

        Args:
            predicate: Called for each element, up to the first for which it is false.

        Returns:
            A dataset of the elements before that one.

        >>> list(ap.count().take_while(lambda x: x * x < 10))
        [0, 1, 2, 3]
        """
        from aiopipe.operators.select.take_while import TakeWhile

        return Dataset(TakeWhile(self._plan, predicate))

    def skip_while(self, predicate: Callable[[T_co], object]) -> Dataset[T_co]:
        """Drop elements until `predicate` is false.

        An error among the skipped elements is raised, because the failed element may have been the
        first one to keep.

        Args:
            predicate: Called for each element, up to the first for which it is false.

        Returns:
            A dataset of that element and all later ones.

        >>> list(ap.from_iterable([1, 2, 9, 1]).skip_while(lambda x: x < 5))
        [9, 1]
        """
        from aiopipe.operators.select.take_while import SkipWhile

        return Dataset(SkipWhile(self._plan, predicate))

    def shard(
        self,
        count: int,
        index: int,
        *,
        even: Literal["drop", "pad"] | None = None,
        allow_overlap: bool = False,
    ) -> Dataset[T_co]:
        """Keep every `count`-th element, starting at position `index`.

        On an indexed dataset, the elements of other shards are neither read nor mapped.

        Args:
            count: The number of shards.
            index: This shard's index, from 0 to `count - 1`.
            even: Gives all shards the same length, also on a stream of unknown length. `"drop"`
                omits an incomplete last round, and `"pad"` completes it with the first elements.
            allow_overlap: Accept an input whose order differs between iterations,
                although shards can then overlap and miss elements.

        Returns:
            A dataset of this shard's elements.

        Raises:
            ValueError: If `index` is out of range, or the input's order can differ between
                processes, as after a shuffle without a seed.

        >>> [list(ap.range(5).shard(2, index, even="pad")) for index in range(2)]
        [[0, 2, 4], [1, 3, 0]]
        """
        from aiopipe.operators.select.shard import Shard

        return Dataset(Shard(self._plan, count, index, even, allow_overlap))

    def split(
        self, fractions: Sequence[float], *, seed: int, allow_overlap: bool = False
    ) -> tuple[Dataset[T_co], ...]:
        """Partition the elements at random into disjoint datasets.

        Every element is in exactly one part, the same in every epoch. The parts of an indexed
        dataset have exact sizes and a random order. The parts of a stream keep its order, and each
        reads the whole stream.

        Args:
            fractions: The fraction of the elements in each part.
            seed: Determines the assignment of elements to parts.
            allow_overlap: Accept an input whose order differs between iterations or epochs,
                although parts can then overlap and miss elements.

        Returns:
            A tuple with one dataset for each fraction.

        Raises:
            ValueError: If `fractions` does not sum to 1, or the input repeats elements or can
                change its order, so that the parts could overlap.

        >>> train, test = ap.range(10).split([0.8, 0.2], seed=0)
        >>> len(train), list(test)
        (8, [8, 7])
        """
        from aiopipe.operators.select.split import Split

        return tuple(map(Dataset, Split.create_parts(self._plan, fractions, seed, allow_overlap)))

    def shuffle(
        self,
        buffer_size: int | None = None,
        *,
        seed: int | None = None,
        reshuffle: bool | None = None,
        block_size: int | None = None,
    ) -> Dataset[T_co]:
        """Yield the elements in a random order.

        Args:
            buffer_size: If `None`, the order is a full permutation of an indexed dataset, which
                starts immediately at any length and saves only a position. Otherwise each element
                is drawn from a buffer of this many elements, which checkpoints store.
            seed: If `None`, each iterator draws a seed, which its checkpoints store.
            reshuffle: If false, every epoch has the same order. By default each has its own. An
                explicit `True` also permits that before `skip`.
            block_size: For indexed files. Their blocks (row groups, byte ranges, compressed files)
                are permuted, and then the rows within groups of this many. Reads are sequential,
                two groups are in memory, and the state is a position. A later `shard` or
                `parallel` assigns whole ranges of blocks, so the order depends on their counts.

        Returns:
            A dataset of the same elements.

        Raises:
            ValueError: If `buffer_size` is less than 1, or is `None` for a dataset without random
                access, or is combined with `block_size`.

        >>> list(ap.range(6).shuffle(seed=0))
        [3, 1, 2, 4, 5, 0]
        >>> list(ap.range(6).shuffle(3, seed=0))
        [0, 3, 2, 4, 1, 5]
        """
        from aiopipe.operators.select.shuffle_dispatch import make_shuffle_plan

        return Dataset(make_shuffle_plan(self._plan, buffer_size, seed, reshuffle, block_size))

    # Grouping.

    @overload
    def batch(
        self,
        size: int,
        drop_remainder: bool = False,
        *,
        collate: type[list[Any]],
        max_wait: float | None = None,
        key: Callable[[T_co], Any] | None = None,
    ) -> Dataset[list[T_co]]: ...
    @overload
    def batch[U](
        self,
        size: int,
        drop_remainder: bool = False,
        *,
        collate: Callable[[list[T_co]], Awaitable[U]],
        max_wait: float | None = None,
        key: Callable[[T_co], Any] | None = None,
    ) -> Dataset[U]: ...
    @overload
    def batch[U](
        self,
        size: int,
        drop_remainder: bool = False,
        *,
        collate: Callable[[list[T_co]], Awaitable[U] | U],
        max_wait: float | None = None,
        key: Callable[[T_co], Any] | None = None,
    ) -> Dataset[U]: ...
    @overload
    def batch(
        self,
        size: int,
        drop_remainder: bool = False,
        *,
        max_wait: float | None = None,
        key: Callable[[T_co], Any] | None = None,
    ) -> Dataset[Any]: ...
    def batch(
        self,
        size: int,
        drop_remainder: bool = False,
        *,
        collate: Callable[[list[T_co]], Any] = stack,
        max_wait: float | None = None,
        key: Callable[[T_co], Any] | None = None,
    ) -> Dataset[Any]:
        """Combine consecutive elements into batches.

        The error of a failed element is raised immediately, and the partial batch is kept.

        Args:
            size: The number of elements in a full batch.
            drop_remainder: If true, incomplete batches at the end are dropped.
            collate: Builds a batch from a list of elements: `stack`, `pad()`, `list` or any
                function.
            max_wait: Yields an incomplete batch this many seconds after its first element arrived.
                The input is then read in a task, only while a batch is requested.
            key: Groups the elements, so that each batch has one key. A batch is yielded when it is
                full, and incomplete ones at the end, oldest first. Memory and checkpoints hold one
                partial batch for each key.

        Returns:
            A dataset of the batches.

        Raises:
            ValueError: If `size` is less than 1, or `drop_remainder` is combined with `max_wait`.

        >>> list(ap.range(5).batch(2))
        [array([0, 1]), array([2, 3]), array([4])]
        >>> list(ap.range(5).batch(2, key=lambda x: x % 2, collate=list))
        [[0, 2], [1, 3], [4]]
        """
        from aiopipe.operators.batch.grouped_batch import make_batch_plan

        return Dataset(make_batch_plan(self._plan, size, drop_remainder, collate, max_wait, key))

    def bucket_by_length(
        self,
        boundaries: Sequence[int],
        batch_sizes: int | Sequence[int],
        drop_remainder: bool = False,
        *,
        length: Callable[[T_co], Any] = sequence_length,
        collate: Callable[[list[T_co]], Any] = DEFAULT_PADDER,
        pad_to_boundary: bool = False,
        max_wait: float | None = None,
    ) -> Dataset[Any]:
        """Combine elements of similar length into padded batches.

        Order, memory use and checkpoints are those of `batch` with `key`.

        Args:
            boundaries: Increasing lengths. Bucket `i` holds the lengths from `boundaries[i - 1]` up
                to, but excluding, `boundaries[i]`.
            batch_sizes: One batch size, or one for each of the `len(boundaries) + 1` buckets.
            drop_remainder: If true, incomplete batches at the end are dropped.
            length: Returns an element's length. By default, that of its longest leaf.
            collate: Builds a batch from a list of elements. By default, `pad()`.
            pad_to_boundary: If true, pads to the maximum length of the bucket, not of the batch.
            max_wait: As in `batch`.

        Returns:
            A dataset of the batches.

        Raises:
            ValueError: If `boundaries` is not increasing or `batch_sizes` has the wrong length.
                With `pad_to_boundary`, also if `collate` is not `pad(...)` or, during iteration,
                for an element of the last bucket.

        >>> rows = ap.from_iterable([[1], [1, 2, 3], [4, 5], [6, 7, 8, 9]])
        >>> [batch.tolist() for batch in rows.bucket_by_length([3], 2)]
        [[[1, 0], [4, 5]], [[1, 2, 3, 0], [6, 7, 8, 9]]]
        """
        from aiopipe.operators.batch.grouped_batch import BucketByLength

        return Dataset(
            BucketByLength(
                self._plan,
                boundaries,
                batch_sizes,
                drop_remainder,
                length,
                collate,
                pad_to_boundary,
                max_wait,
            )
        )

    def pack(
        self,
        length: Any,
        strategy: Literal["split", "first_fit"] = "split",
        *,
        value: Any = 0,
        drop_remainder: bool = False,
        bins: int | None = None,
        truncate: bool = False,
        max_segments: int | None = None,
    ) -> Dataset[Any]:
        """Concatenate sequences into padded rows of a fixed length.

        For each packed leaf `x` of a dict, a row also has `x_segment_ids` (from 1, with 0 for
        padding) and `x_positions`. Any other packed leaf becomes a dict of `values`, `segment_ids`
        and `positions`. Leaves that are not packed become lists with one entry for each segment.
        The first element determines the structure and the dtypes. Checkpoints store the open rows.

        Args:
            length: The row length, or a dict with a length for each leaf to pack.
            strategy: `"split"` keeps the order, and continues an overflowing sequence in the next
                row. `"first_fit"` keeps sequences whole: each is added to the first open row with
                enough space, and if there is none, the fullest row is yielded.
            value: The padding value.
            drop_remainder: With `"split"`, drops the last row if it is incomplete.
            bins: With `"first_fit"`, the number of open rows. By default, 32.
            truncate: With `"first_fit"`, truncates a sequence that is longer than a row.
            max_segments: The maximum number of sequences in a row.

        Returns:
            A dataset of the rows.

        Raises:
            ValueError: If an option does not apply to `strategy`. With `"first_fit"` and without
                `truncate`, also during iteration for a sequence that is longer than a row.

        >>> row = await ap.from_iterable([{"x": [5, 6]}, {"x": [7]}]).pack(4).first()
        >>> {name: leaf.tolist() for name, leaf in row.items()}
        {'x': [5, 6, 7, 0], 'x_segment_ids': [1, 1, 2, 0], 'x_positions': [0, 1, 0, 0]}
        """
        from aiopipe.operators.batch.pack import Pack

        return Dataset(
            Pack(self._plan, length, strategy, value, drop_remainder, bins, truncate, max_segments)
        )

    def unbatch(self) -> Dataset[Any]:
        """Split each element into its rows: the inverse of `batch`.

        Every leaf must be an array, a list or a `Window`, and all must have the same length. A
        checkpoint stores the remaining rows of the current batch.

        Returns:
            A dataset of rows with the structure and dtypes of their batch.

        >>> list(ap.from_iterable([{"id": [1, 2], "text": ["a", "b"]}]).unbatch())
        [{'id': 1, 'text': 'a'}, {'id': 2, 'text': 'b'}]
        """
        from aiopipe.operators.batch.unbatch import Unbatch

        return Dataset(Unbatch(self._plan))

    @overload
    def window(
        self,
        size: int,
        shift: int | None = None,
        stride: int = 1,
        drop_remainder: bool = False,
        *,
        collate: type[list[Any]],
        key: Callable[[T_co], Any] | None = None,
    ) -> Dataset[list[T_co]]: ...
    @overload
    def window[U](
        self,
        size: int,
        shift: int | None = None,
        stride: int = 1,
        drop_remainder: bool = False,
        *,
        collate: Callable[[list[T_co]], Awaitable[U]],
        key: Callable[[T_co], Any] | None = None,
    ) -> Dataset[U]: ...
    @overload
    def window[U](
        self,
        size: int,
        shift: int | None = None,
        stride: int = 1,
        drop_remainder: bool = False,
        *,
        collate: Callable[[list[T_co]], Awaitable[U] | U],
        key: Callable[[T_co], Any] | None = None,
    ) -> Dataset[U]: ...
    @overload
    def window[Scalar: complex | str | bytes](
        self: Dataset[Scalar],
        size: int,
        shift: int | None = None,
        stride: int = 1,
        drop_remainder: bool = False,
        *,
        key: Callable[[T_co], Any] | None = None,
    ) -> Dataset[Window[Scalar]]: ...
    @overload
    def window(
        self,
        size: int,
        shift: int | None = None,
        stride: int = 1,
        drop_remainder: bool = False,
        *,
        key: Callable[[T_co], Any] | None = None,
    ) -> Dataset[Any]: ...
    def window(
        self,
        size: int,
        shift: int | None = None,
        stride: int = 1,
        drop_remainder: bool = False,
        *,
        collate: Callable[[list[T_co]], Any] = as_windows,
        key: Callable[[T_co], Any] | None = None,
    ) -> Dataset[Any]:
        """Group elements into sliding or tumbling windows by count.

        Each window that would contain a failed element raises its error. Checkpoints store the
        elements of the open windows.

        Args:
            size: The number of elements in a full window.
            shift: The distance between the starts of consecutive windows. By default, `size`.
            stride: The distance between consecutive elements of a window.
            drop_remainder: If true, incomplete windows at the end are dropped.
            collate: Builds a window from a list of elements. By default, each leaf of the elements'
                structure becomes a `Window`; `list` keeps the elements whole.
            key: Keeps separate windows for each key. A failed element has no key, so its error is
                raised once, immediately, and no window is lost.

        Returns:
            A dataset of the windows.

        Raises:
            ValueError: If `size`, `shift` or `stride` is less than 1.

        >>> list(ap.range(5).window(3, shift=2))
        [Window([0, 1, 2]), Window([2, 3, 4]), Window([4])]
        """
        from aiopipe.operators.batch.keyed_window import make_window_plan

        return Dataset(
            make_window_plan(self._plan, size, shift, stride, drop_remainder, collate, key=key)
        )

    @overload
    def time_window(
        self,
        size: Duration | None = None,
        shift: Duration | None = None,
        *,
        time: Callable[[T_co], Any],
        gap: Duration | None = None,
        key: Callable[[T_co], Awaitable[Hashable] | Hashable] | None = None,
        lateness: Duration = 0,
        origin: Any = None,
        watermark: Literal["global", "key"] = "global",
        max_skew: Duration | None = None,
        idle_timeout: float | None = None,
        collate: type[list[Any]] = ...,
    ) -> Dataset[TimeWindow[list[T_co]]]: ...
    @overload
    def time_window[U](
        self,
        size: Duration | None = None,
        shift: Duration | None = None,
        *,
        time: Callable[[T_co], Any],
        gap: Duration | None = None,
        key: Callable[[T_co], Awaitable[Hashable] | Hashable] | None = None,
        lateness: Duration = 0,
        origin: Any = None,
        watermark: Literal["global", "key"] = "global",
        max_skew: Duration | None = None,
        idle_timeout: float | None = None,
        collate: Callable[[list[T_co]], Awaitable[U]],
    ) -> Dataset[TimeWindow[U]]: ...
    @overload
    def time_window[U](
        self,
        size: Duration | None = None,
        shift: Duration | None = None,
        *,
        time: Callable[[T_co], Any],
        gap: Duration | None = None,
        key: Callable[[T_co], Awaitable[Hashable] | Hashable] | None = None,
        lateness: Duration = 0,
        origin: Any = None,
        watermark: Literal["global", "key"] = "global",
        max_skew: Duration | None = None,
        idle_timeout: float | None = None,
        collate: Callable[[list[T_co]], Awaitable[U] | U],
    ) -> Dataset[TimeWindow[U]]: ...
    @overload
    def time_window[U](
        self,
        size: Duration | None = None,
        shift: Duration | None = None,
        *,
        time: Callable[[T_co], Any],
        gap: Duration | None = None,
        key: Callable[[T_co], Awaitable[Hashable] | Hashable] | None = None,
        lateness: Duration = 0,
        origin: Any = None,
        watermark: Literal["global", "key"] = "global",
        max_skew: Duration | None = None,
        idle_timeout: float | None = None,
        initial: U,
        reduce: Callable[[U, T_co], Awaitable[U] | U],
        combine: Callable[[U, U], Awaitable[U] | U] | None = None,
    ) -> Dataset[TimeWindow[U]]: ...
    def time_window(
        self,
        size: Duration | None = None,
        shift: Duration | None = None,
        *,
        time: Callable[[T_co], Any],
        gap: Duration | None = None,
        key: Callable[[T_co], Awaitable[Hashable] | Hashable] | None = None,
        lateness: Duration = 0,
        origin: Any = None,
        watermark: Literal["global", "key"] = "global",
        max_skew: Duration | None = None,
        idle_timeout: float | None = None,
        collate: Callable[[list[T_co]], Any] = list,
        initial: Any = NO_INITIAL,
        reduce: Callable[[Any, T_co], Any] | None = None,
        combine: Callable[[Any, Any], Any] | None = None,
    ) -> Dataset[TimeWindow[Any]]:
        """Group elements into tumbling, sliding or session windows by event time.

        A window is yielded when an element is `lateness` past its end, or when the input ends.
        Errors of the input are raised immediately. Checkpoints store the elements of the open
        windows or, with `reduce`, only their accumulators. For datetimes, durations are timedeltas
        or seconds.

        Args:
            size: The duration of a window.
            shift: The interval between the starts of consecutive windows. By default, `size`.
            time: Returns an element's time: a number, a datetime or a numpy datetime.
            gap: Selects session windows instead of `size`. A session ends when its key has had no
                element for this duration.
            key: Keeps separate windows for each key.
            lateness: How long a window stays open after its end, in event time.
            origin: The time to which windows are aligned. By default, 0 or the Unix epoch. If it
                has a time zone, windows of whole days follow its local calendar.
            watermark: Whether elements of any key close a window, or only those of its own `"key"`.
            max_skew: With `watermark="key"`, how far a key may lag behind the latest time of all
                keys. It closes the last windows of keys that have stopped, and releases the keys.
            idle_timeout: Closes all open windows after this many seconds of waiting for input.
            collate: Builds a window's `elements` from a list that is sorted by time.
            initial: The accumulator of no elements. Each part of a window starts from a copy.
            reduce: Called as `reduce(accumulator, element)`, in order of arrival. Returns the new
                accumulator. The last one is the window's `value`.
            combine: Called as `combine(earlier, later)` to merge two accumulators of a sliding or
                session window. It must be associative, with `initial` as its identity.

        Returns:
            A dataset of `TimeWindow(start, end, key, elements)`.

        Raises:
            TypeError: Unless exactly one of `size` and `gap` is given, or if an aggregation lacks
                `initial`, `reduce` or a `combine` that it needs, or
                `max_skew` lacks `watermark="key"`.
            ValueError: If `size`, `shift`, `gap` or `idle_timeout` is not positive.
            LateError: During iteration, for an element whose window has closed.

        >>> for window in ap.from_iterable([1, 4, 12, 9, 31]).time_window(10, time=int, lateness=5):
        ...     print(window.start, window.end, window.elements)
        0 10 [1, 4, 9]
        10 20 [12]
        30 40 [31]
        >>> sums = ap.range(6).time_window(3, time=int, initial=0, reduce=lambda a, x: a + x)
        >>> [window.value for window in sums]
        [3, 12]
        """
        from aiopipe.operators.batch.time_window_plans import make_time_window_plan

        arguments = (time, size, shift, gap, key, lateness, origin, collate)
        return Dataset(
            make_time_window_plan(
                self._plan,
                *arguments,
                watermark=watermark,
                max_skew=max_skew,
                idle_timeout=idle_timeout,
                initial=initial,
                reduce=reduce,
                combine=combine,
            )
        )

    # Combining streams.

    def repeat(self, n: int | None = None) -> Dataset[T_co]:
        """Iterate the dataset repeatedly, with a new epoch for each pass.

        An empty pass ends the stream. The mutable items of a list are copied for each pass, so
        mutating one does not affect the next pass.

        Args:
            n: The number of passes. `None` or a negative value repeats indefinitely.

        Returns:
            A dataset of the elements of all passes.

        Raises:
            ValueError: If the input is invalid in a second epoch, as when `split` or `skip` follows
                a shuffle whose order changes.

        >>> list(ap.range(2).repeat(3))
        [0, 1, 0, 1, 0, 1]
        """
        from aiopipe.operators.select.repeat import Repeat

        return Dataset(Repeat(self._plan, n))

    def concatenate[U](self, other: Dataset[U]) -> Dataset[T_co | U]:
        """Append another dataset.

        Args:
            other: The dataset to read after this one has ended.

        Returns:
            A dataset of this dataset's elements, followed by those of `other`.

        >>> list(ap.range(2).concatenate(ap.range(7, 9)))
        [0, 1, 7, 8]
        """
        from aiopipe.operators.combine.concatenate import Concatenate as ConcatenatePlan
        from aiopipe.operators.flow.tee import add_tee_scope

        return Dataset(add_tee_scope(ConcatenatePlan.create_flattened(self._plan, other)))

    @overload
    def flat_map[U](self, fn: Callable[[T_co], Awaitable[Elements[U]]]) -> Dataset[U]: ...
    @overload
    def flat_map[U](
        self, fn: Callable[[T_co], Awaitable[Elements[U]] | Elements[U]]
    ) -> Dataset[U]: ...
    def flat_map(self, fn: Callable[[T_co], Any]) -> Dataset[Any]:
        """Map each element to an inner stream, and concatenate those streams.

        A checkpoint stores the remaining items of a list, tuple, array or `Window`. For a dataset
        or a generator, a restore calls `fn` again, which must produce the same elements.

        Args:
            fn: Returns a dataset, an iterable or an async iterable.

        Returns:
            A dataset of the elements of the inner streams, in order.

        Raises:
            CheckpointError: After a restore, if a replayed generator yields different elements.

        >>> list(ap.from_iterable(["a b", "c"]).flat_map(str.split))
        ['a', 'b', 'c']
        """
        from aiopipe.operators.combine.flat_map import FlatMap

        return Dataset(FlatMap(self._plan, fn))

    @overload
    def interleave[U](
        self,
        fn: Callable[[T_co], Awaitable[Elements[U]]],
        cycle_length: int,
        block_length: int = 1,
        *,
        concurrency: Concurrency | None = None,
        ordered: bool = True,
    ) -> Dataset[U]: ...
    @overload
    def interleave[U](
        self,
        fn: Callable[[T_co], Awaitable[Elements[U]] | Elements[U]],
        cycle_length: int,
        block_length: int = 1,
        *,
        concurrency: Concurrency | None = None,
        ordered: bool = True,
    ) -> Dataset[U]: ...
    def interleave(
        self,
        fn: Callable[[T_co], Any],
        cycle_length: int,
        block_length: int = 1,
        *,
        concurrency: Concurrency | None = None,
        ordered: bool = True,
    ) -> Dataset[Any]:
        """Map each element to an inner stream, and read several of those round-robin.

        The order is that of tf.data. A failed element of an inner stream counts towards its block.
        Inner streams are saved as in `flat_map`, together with the elements read ahead.

        Args:
            fn: Returns a dataset, an iterable or an async iterable.
            cycle_length: The number of inner streams that are open at a time.
            block_length: The number of consecutive elements to take from each.
            concurrency: How many inner streams are opened and read ahead concurrently, on the event
                loop; `"auto"` means `cycle_length`. It does not affect the order, and may differ on
                restore.
            ordered: If false, with `concurrency`, a stream with no element ready is skipped.

        Returns:
            A dataset of the elements of the inner streams.

        Raises:
            ValueError: If `cycle_length` or `block_length` is less than 1 or, during iteration, if
                two open inner streams read the same one-shot source.

        >>> list(ap.from_iterable(["abc", "12", "xy"]).interleave(list, 2))
        ['a', '1', 'b', '2', 'c', 'x', 'y']
        """
        from aiopipe.operators.combine.interleave import Interleave

        return Dataset(Interleave(self._plan, fn, cycle_length, block_length, concurrency, ordered))

    def apply[**P, U](
        self, fn: Callable[Concatenate[Dataset[T_co], P], U], /, *args: P.args, **kwargs: P.kwargs
    ) -> U:
        """Call a function on the dataset itself, as a step in a method chain.

        Args:
            fn: Called immediately, as `fn(self, *args, **kwargs)`.
            *args: Further positional arguments of `fn`.
            **kwargs: Keyword arguments of `fn`.

        Returns:
            The result of `fn`.

        >>> list(ap.range(9).apply(lambda ds, n: ds.skip(n).take(n), 2))
        [2, 3]
        """
        return function("apply: fn", fn)(self, *args, **kwargs)  # type: ignore[no-any-return]

    # Buffering and flow control.

    def prefetch(
        self,
        size: int | None = None,
        *,
        max_bytes: int = DEFAULT_MAX_BYTES,
        thread: bool = False,
        overflow: Literal["block", "drop_oldest"] = "block",
    ) -> Dataset[T_co]:
        """Read elements into a buffer in a background task. Checkpoints store the buffer.

        Args:
            size: The maximum number of buffered elements. If `None`, it starts at 8 and doubles, up
                to 1,024, whenever the consumer empties a buffer that had been full.
            max_bytes: The maximum total size of the buffered elements.
            thread: If true, the input runs on its own thread and event loop, so that it advances
                while the consumer blocks. Otherwise it advances only while the consumer awaits.
            overflow: With `"drop_oldest"`, the input is never paused, and a full buffer discards
                its oldest element or error. `stats()` counts those. It requires `size`.

        Returns:
            A dataset of the same elements, in the same order.

        Raises:
            ValueError: If `size` or `max_bytes` is out of range.

        >>> list(ap.range(3).prefetch(2))
        [0, 1, 2]
        """
        from aiopipe.operators.flow.prefetch import make_prefetch_plan

        return Dataset(make_prefetch_plan(self._plan, size, max_bytes, thread, overflow))

    def tee(self, count: int = 2, *, max_buffer: int = 1024) -> tuple[Dataset[T_co], ...]:
        """Split this dataset into branches that are joined again in the same pipeline.

        The input is read and saved once. Each branch receives its own copy of every element, and
        every error. A branch that is `max_buffer` elements ahead of another waits for it.

        Args:
            count: The number of branches.
            max_buffer: The maximum number of elements that a branch has not read yet.

        Returns:
            The branches, for `zip`, `merge`, `join_asof`, `mix`, `choose` or `concatenate`.

        Raises:
            ValueError: If `count` is less than 2, or `max_buffer` is less than 1.
            RuntimeError: During iteration, if a full buffer causes a deadlock.

        >>> numbers, squares = ap.from_iterable(iter([1, 2, 3])).tee()
        >>> list(ap.zip(numbers, squares.map(lambda x: x * x)))
        [(1, 1), (2, 4), (3, 9)]
        """
        from aiopipe.operators.flow.tee import make_branch_plans

        return tuple(Dataset(plan) for plan in make_branch_plans(self._plan, count, max_buffer))

    def parallel(
        self, workers: int, *, partitions: int | None = None, rank: int = 0, world_size: int = 1
    ) -> Dataset[T_co]:
        """Run the whole upstream pipeline in worker processes, split into logical partitions.

        A rank yields one element of each of its partitions in turn, so the stream depends on
        `partitions` and not on `workers`. Large arrays and tensors arrive through shared memory.
        The workers serve every iterator of the returned dataset, and a dead one is replaced.

        A checkpoint is the state of each partition. Given the checkpoints of all old ranks, any
        number of ranks up to `partitions` resumes with each remaining element exactly once.

        Args:
            workers: The number of processes of this rank. With 0, the partitions run in this one.
            partitions: The number of partitions of all ranks. The default is the checkpoint's
                count, or else `max(workers, 1) * world_size`.
            rank: The index of this rank. It runs partitions `rank`, `rank + world_size` and so on.
            world_size: The number of ranks.

        Returns:
            A dataset of this rank's elements.

        Raises:
            ValueError: If an argument is out of range, or the pipeline cannot be partitioned. At
                the start of an iteration, if the length is known and differs between the ranks.

        >>> list(ap.range(6).map(lambda x: x * x).parallel(2))
        [0, 1, 4, 9, 16, 25]
        >>> list(ap.range(6).parallel(0, rank=1, world_size=2))
        [1, 3, 5]
        """
        from aiopipe.parallel.plan import Parallel

        return Dataset(Parallel(self._plan, workers, partitions, rank, world_size))

    def cache(
        self, path: str | os.PathLike[str] | None = None, *, version: str | None = None
    ) -> Dataset[T_co]:
        """Store the first complete pass without an error, and read later passes from the cache.

        Mutating a yielded element does not change the cache.

        Args:
            path: A local directory that stores the elements for later runs. If `None`, they are
                stored in memory with this dataset, and in checkpoints.
            version: A string to compare instead of the functions' code and variables. Change it
                whenever their results change. Requires `path`.

        Returns:
            A dataset of the same elements.

        Raises:
            ValueError: If `version` is given without `path`.
            CheckpointError: During iteration, if the cache in `path` was filled with different
                operators, data, files, functions or `version`.

        >>> list(ap.range(2).map(lambda x: print("making", x) or x).cache().repeat(2))
        making 0
        making 1
        [0, 1, 0, 1]
        """
        from aiopipe.operators.cache.memory import Cache

        if path is None:
            if version is not None:
                raise ValueError(f"cache: version needs a path, got {version=} and path=None")
            return Dataset(Cache(self._plan))
        from aiopipe.files.cache_inputs import DiskCache  # Keeps file support lazily loaded.

        return Dataset(DiskCache(self._plan, path, version))  # type: ignore[arg-type]

    def throttle(self, rate: float | RateLimit | Sequence[RateLimit]) -> Dataset[T_co]:
        """Limit the rate at which elements are yielded.

        No element is dropped, and errors are not charged. A limit permits a burst of its whole
        capacity; for even spacing, use `RateLimit(1, per=seconds)`. A checkpoint stores the delayed
        element.

        Args:
            rate: A number of elements per second, a `RateLimit`, or a list of them.

        Returns:
            A dataset of the same elements, in the same order.

        Raises:
            ValueError: If `rate` is not positive.

        >>> list(ap.range(3).throttle(ap.RateLimit(1, per=0.01)))
        [0, 1, 2]
        """
        from aiopipe.operators.flow.throttle import Throttle

        return Dataset(Throttle(self._plan, rate))  # type: ignore[arg-type]

    def progress(
        self, description: str | None = None, *, total: int | None = None, **options: Any
    ) -> Dataset[T_co]:
        """Show a tqdm progress bar that counts elements, including failed ones.

        Checkpoints store the count, so a restored bar resumes from it.

        Args:
            description: The label of the bar.
            total: The expected number of elements. By default, the cardinality if it is known.
            **options: Passed to tqdm.

        Returns:
            A dataset of the same elements, in the same order.

        >>> list(ap.range(3).progress("rows"))
        [0, 1, 2]
        """
        from aiopipe.operators.flow.progress import Progress

        return Dataset(Progress(self._plan, description, total, options or None))

    # Iteration.

    def __aiter__(self) -> DatasetIterator[T_co]:
        return self.iterator()

    def __iter__(self) -> Iterator[T_co]:
        return self.iterator()

    def iterator(
        self,
        checkpoint: bytes | Sequence[bytes] | None = None,
        *,
        epoch: int | None = None,
        stats: bool = False,
        allow_changes: bool = False,
    ) -> DatasetIterator[T_co]:
        """Create an iterator, at the start or at a checkpoint.

        Args:
            checkpoint: A result of `DatasetIterator.checkpoint`. A list with one checkpoint for
                each `shard` can also be restored on a different number of ranks.
            epoch: The epoch, which seeds random operators. By default, the checkpoint's, or 0.
            stats: If true, each stage is counted and timed for `DatasetIterator.stats`.
            allow_changes: Also accept a checkpoint from before these changes: an added or removed
                `map`, `starmap`, `filter` or `ignore_errors`, another `batch` size, `take` count or
                `lateness`, and appended rows, files or `mix` inputs. A change that would lose or
                repeat elements is still rejected.

        Returns:
            A sync and async iterator, which is also a context manager that closes it.

        Raises:
            CheckpointError: Before the first element, if `checkpoint` is corrupt or belongs to a
                different pipeline or epoch.

        >>> async with ap.range(5).iterator() as it:
        ...     first = await anext(it)
        ...     blob = it.checkpoint()
        >>> list(ap.range(5).iterator(blob))
        [1, 2, 3, 4]
        """
        return DatasetIterator(self._plan, checkpoint, epoch, stats, allow_changes)

    def resumable(
        self,
        path: str | os.PathLike[str],
        *,
        every: float | None = None,
        epoch: int | None = None,
        stats: bool = False,
        allow_changes: bool = False,
        on_commit: OnCommit | None = None,
    ) -> Resumable[T_co]:
        """Create an iterator that resumes from a checkpoint file and updates it periodically.

        It saves only while the next element is requested, and at the end. After a crash, `break` or
        exception, the elements since the last save are therefore yielded again, including the one
        that was being processed.

        Args:
            path: The checkpoint file. If it does not exist, iteration starts at the beginning.
            every: The interval between saves, in seconds. 0 saves after each element. The default
                is 0.5, or longer if saving would take more than 5% of the time.
            epoch: By default, the file's epoch, or 0. One file serves a loop over epochs: an
                earlier epoch yields no elements, and a later one starts once the file's has ended.
            stats: As in `iterator`.
            allow_changes: As in `iterator`.
            on_commit: A sync or async function that receives a `Commit` after each durable save,
                and on entry. Use it to acknowledge messages. Its error is raised by the iterator.

        Returns:
            A sync and async context manager, which must be entered before iteration.

        Raises:
            CheckpointError: When it is entered, if the file is corrupt, belongs to a different
                pipeline, or is in an unfinished earlier epoch.

        >>> async with ap.range(4).resumable("job.ckpt", every=0) as it:
        ...     async for x in it:
        ...         if x == 2:
        ...             break
        >>> async with ap.range(4).resumable("job.ckpt") as it:
        ...     print([x async for x in it])
        [2, 3]
        """
        return Resumable(self._plan, path, every, epoch, stats, allow_changes, on_commit)

    async def collect(self) -> list[T_co]:
        """Read the whole dataset into memory.

        Returns:
            A list of all elements.

        >>> await ap.range(3).collect()
        [0, 1, 2]
        """
        return await terminals.collect(self._plan)

    async def first(self) -> T_co:
        """Read the first element, and close the iterator.

        Returns:
            The first element.

        Raises:
            ValueError: If the dataset is empty.

        >>> await ap.count(7).first()
        7
        """
        return await terminals.first(self._plan)  # type: ignore[no-any-return]

    async def reduce[S](self, initial: S, fn: Callable[[S, T_co], Awaitable[S] | S]) -> S:
        """Fold the elements into one value.

        Args:
            initial: The initial state, which is copied.
            fn: Called as `fn(state, element)`. Returns the next state.

        Returns:
            The final state.

        >>> await ap.range(5).reduce(0, lambda total, x: total + x)
        10
        """
        return await terminals.reduce(self._plan, initial, fn)  # type: ignore[no-any-return]

    async def for_each(self, fn: Callable[[T_co], object]) -> None:
        """Call `fn` on each element, sequentially.

        Args:
            fn: Called with each element. Its result is discarded.

        >>> await ap.range(2).for_each(print)
        0
        1
        """
        await terminals.for_each(self._plan, fn)

    # Writing.

    async def write(self, sink: Sink[T_co], **options: Unpack[WriteOptions[T_co]]) -> int:
        """Write the elements to a sink, and resume from the checkpoint that it stores.

        Args:
            sink: The destination. Records and checkpoint are committed together, so a rerun after
                a crash or an error writes each record exactly once.
            **options: The options of every writer:

                - `every`: The interval between commits, in seconds. 0 commits after each element.
                  By default it adapts, so that commits take under 5% of the time.
                - `convert`: A sync function applied to each element before it is written. Unlike a
                  `map`, it can be added to a job that already has a checkpoint.
                - `errors`: A `DeadLetter` for the elements that fail.
                - `stats`: If true, prints the statistics of each stage to stderr at the end.
                - `allow_changes`: As in `iterator`.
                - `on_commit`: Called after each durable commit, as in `resumable`.
                - `storage_options`: The fsspec options of the job's URLs.

        Returns:
            The number of records in the sink, including those of earlier runs.

        Raises:
            CheckpointError: If the sink's checkpoint does not match the pipeline.

        >>> class PrintSink(ap.Sink):
        ...     def open(self):
        ...         return None
        ...
        ...     def commit(self, records, checkpoint):
        ...         if records:
        ...             print(records)
        >>> await ap.range(3).write(PrintSink())
        [0, 1, 2]
        3
        """
        from aiopipe.jobs.writers import write_sink

        return await write_sink(self._plan, sink, options)

    async def write_sql(
        self,
        url: Any,
        table: str,
        *,
        job_name: str,
        columns: Mapping[str, Any] | None = None,
        schema: str | None = None,
        **options: Unpack[WriteOptions[T_co]],
    ) -> int:
        """Insert each dict or record as a row, in one transaction with the checkpoint.

        It needs the `sql` extra. Existing rows are never changed.

        Args:
            url: A SQLAlchemy database URL, as text or a `sqlalchemy.URL`.
            table: The table name. A missing table is created.
            job_name: The key of the checkpoint in the table `aiopipe_checkpoints`. A run fences off
                any earlier run that has the same name.
            columns: The Python or SQLAlchemy type of each column. An existing table is checked
                against it before any element is computed. By default, a missing table is inferred
                from the rows of the first commit.
            schema: The database schema of both tables.
            **options: The options of `write`.

        Returns:
            The number of rows that this job has inserted, including those of earlier runs.

        Raises:
            ValueError: If the table lacks a column of a row, or requires another one.
            TypeError: For a value that its column would change, such as 1.5 in an integer column.
            ConnectionError: If the database cannot be opened.
            PermissionError: If a table cannot be created or written.
            CheckpointError: If the checkpoint does not match, or another run has taken over.

        >>> rows = ap.range(3).map(lambda n: {"n": n, "square": n * n})
        >>> await rows.write_sql("sqlite:///results.db", "squares", job_name="squares")
        3
        """
        from aiopipe.jobs.sql.sink import SqlSink
        from aiopipe.jobs.writers import write_sink

        plan = None if options.get("convert") else self._plan
        sink = SqlSink(url, table, job_name, columns, schema, plan)
        return await write_sink(self._plan, sink, options)

    async def write_jsonl(
        self,
        path: str | os.PathLike[str],
        *,
        compression: CompressionName = "infer",
        **options: Unpack[FileWriteOptions[T_co]],
    ) -> int:
        """Write each element as one line of JSON.

        Large integers, NaN and numpy values are written exactly. Tuples become lists, records such
        as dataclasses become objects, and dates and times become ISO 8601 text.

        Args:
            path: The output file. An fsspec URL names a directory of numbered parts.
            compression: As in `read_lines`. By default, a suffix such as `.gz` selects it.
            **options: The options of `write`, and these:

                - `checkpoint`: A file or URL in which the position is committed together with the
                  output. A rerun after a crash or an error resumes, and writes each record exactly
                  once. If `None`, the output appears only when it is complete.
                - `overwrite`: If true, replaces an output that does not belong to this job.
                - `max_file_bytes`: Splits the output into a directory of parts of this size.
                - `partition_by`: A column name, or several. Splits the output into a directory
                  `name=value` for each value.

        Returns:
            The number of lines in the file, including those of earlier runs.

        Raises:
            FileExistsError: If `path` exists and does not belong to this job, unless `overwrite`.
            CheckpointError: If the checkpoint does not match the pipeline or the output, or another
                job has locked the output.
            TypeError: For a value that JSON would change, such as a set or an integer key.
            ValueError: If `path` is the checkpoint file, or the pipeline reads either of them.

        >>> await ap.range(2).map(lambda n: {"n": n}).write_jsonl("n.jsonl", checkpoint="n.ckpt")
        2
        >>> Path("n.jsonl").read_text().split()
        ['{"n":0}', '{"n":1}']
        """
        from aiopipe.jobs.outputs.jsonl import JsonlOutput
        from aiopipe.jobs.writers import write_files

        output = JsonlOutput(path, compression)
        return await write_files(self._plan, output, options)

    async def write_csv(
        self,
        path: str | os.PathLike[str],
        *,
        columns: Sequence[str] | None = None,
        delimiter: str | None = None,
        escape_formulas: bool = True,
        compression: CompressionName = "infer",
        **options: Unpack[FileWriteOptions[T_co]],
    ) -> int:
        """Write each dict, tuple or list as a CSV row, in a job like `write_jsonl`.

        A missing key or `None` becomes an empty cell, and a nested value is written as JSON.

        Args:
            path: The output file.
            columns: The header. By default, the keys of the first element.
            delimiter: By default a comma, or a tab for `.tsv`.
            escape_formulas: If true, text that a spreadsheet would evaluate as a formula is
                prefixed with an apostrophe. Numbers are never escaped, even as strings.
            compression: As in `write_jsonl`.
            **options: The options of `write_jsonl`.

        Returns:
            The number of rows in the file, excluding the header.

        Raises:
            ValueError: For a key that is not in the header.
            FileExistsError: As in `write_jsonl`.
            CheckpointError: As in `write_jsonl`.

        >>> await ap.from_iterable([{"text": "=1+1", "change": -2}]).write_csv("rows.csv")
        1
        >>> Path("rows.csv").read_text().split()
        ['text,change', "'=1+1,-2"]
        """
        from aiopipe.jobs.outputs.csv import CsvOutput
        from aiopipe.jobs.writers import write_files

        output = CsvOutput(path, columns, delimiter, escape_formulas, compression)
        return await write_files(self._plan, output, options)

    async def write_parquet(
        self,
        path: str | os.PathLike[str],
        *,
        schema: Any = None,
        compression: Literal["zstd", "snappy", "gzip", "brotli", "lz4"] | None = "zstd",
        **options: Unpack[FileWriteOptions[T_co]],
    ) -> int:
        """Write dicts to a directory of Parquet files, in a job like `write_jsonl`.

        Each commit adds a part file, and all parts have the same schema. A missing key is a null.

        Args:
            path: The output directory.
            schema: A `pyarrow.Schema` or a dict of types. By default, the narrowest schema that
                represents all rows.
            compression: The Parquet codec, or `None`.
            **options: The options of `write_jsonl`.

        Returns:
            The number of rows in the directory.

        Raises:
            ValueError: For a value that the schema would change, or a key that `schema` lacks. The
                message names the row and the column.
            FileExistsError: As in `write_jsonl`.
            CheckpointError: As in `write_jsonl`.

        >>> rows = ap.from_iterable([{"score": 1}, {"score": 1.5}])
        >>> await rows.write_parquet("scores", checkpoint="scores.ckpt")
        2
        >>> list(ap.read_parquet("scores"))
        [{'score': 1.0}, {'score': 1.5}]
        """
        from aiopipe.jobs.outputs.parquet import ParquetOutput
        from aiopipe.jobs.writers import write_files

        output = ParquetOutput(path, schema, compression)
        return await write_files(self._plan, output, options)

    async def write_tfrecord(
        self,
        path: str | os.PathLike[str],
        *,
        compression: CompressionName = "infer",
        **options: Unpack[FileWriteOptions[T_co]],
    ) -> int:
        """Write a TFRecord file, in a job like `write_jsonl`.

        Bytes are written unchanged. A dict is written as a `tf.train.Example`: integers as int64,
        floats rounded to float32, strings as UTF-8, and arrays flattened.

        Args:
            path: The output file.
            compression: As in `write_jsonl`. The suffix `.gz` produces TensorFlow's GZIP format.
            **options: The options of `write_jsonl`.

        Returns:
            The number of records in the file.

        Raises:
            TypeError: If the type of a feature differs from that of its first value. An integer may
                follow a float.
            FileExistsError: As in `write_jsonl`.
            CheckpointError: As in `write_jsonl`.

        >>> await ap.from_iterable([b"one", b"two"]).write_tfrecord("words.tfrecord.gz")
        2
        >>> list(ap.read_tfrecord("words.tfrecord.gz"))
        [b'one', b'two']
        """
        from aiopipe.jobs.outputs.tfrecord import TfrecordOutput
        from aiopipe.jobs.writers import write_files

        output = TfrecordOutput(path, compression)
        return await write_files(self._plan, output, options)

    # Inspection and serialization.

    def cardinality(self) -> Cardinality:
        """Compute the number of elements without iterating.

        Returns:
            An integer, `INFINITE` or `UNKNOWN`.

        >>> ap.range(10).batch(4).cardinality(), ap.range(10).filter(bool).cardinality()
        (3, UNKNOWN)
        """
        return self._plan.cardinality()

    def __len__(self) -> int:
        return get_length(self.cardinality())

    def __bool__(self) -> bool:
        return True

    @property
    def element_spec(self) -> Any:
        """The structure, dtypes and shapes of the elements, as far as they are known statically.

        The spec of a user function's result is unknown until `ensure_spec` declares it.

        >>> ap.range(10).batch(4, drop_remainder=True).element_spec
        Spec(int64, (4,))
        """
        return self._plan.element_spec()

    def check_external_state(self) -> None:
        """Verify, without iterating, that the pipeline can be checkpointed.

        Raises:
            ExternalStateError: If the pipeline has state that a checkpoint cannot store.

        >>> ap.from_iterable(iter("abc"), resume="replay").check_external_state()
        """
        check_external_state(self._plan)

    def to_graph(self, *, strict: bool = False) -> dict[str, Any]:
        """Serialize the pipeline as plain data, for `from_graph`.

        Functions are referenced by name. An argument that cannot be serialized, such as an
        iterator, becomes a named placeholder.

        Args:
            strict: If true, placeholders are not allowed.

        Returns:
            A dict that msgpack can encode.

        Raises:
            GraphError: If `strict` is true and an argument cannot be serialized.

        >>> graph = ap.from_iterable(iter("ab")).map(ord).to_graph()
        >>> [node["operator"] for node in graph["nodes"]]
        ['from_iterable', 'map']
        >>> graph["functions"], list(graph["placeholders"])
        (['ord'], ['from_iterable.items'])
        """
        return graph.to_graph(self._plan, strict=strict)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (pickling.dump_plan(self._plan),)

    def __deepcopy__(self, memo: object) -> Dataset[T_co]:
        return self

    def __copy__(self) -> Dataset[T_co]:
        return self

    def __repr__(self) -> str:
        return repr(self._plan)

    def __str__(self) -> str:
        """The pipeline as a tree, with inputs below their consumer.

        >>> print(ap.range(3).map(abs).concatenate(ap.count()).take(5))
        take(5)
        concatenate()
        ├─ map(abs)
        │  range(3)
        └─ count()
        """
        from aiopipe.inspection import diagram

        return diagram.format_plan_tree(self._plan)

    def _repr_html_(self) -> str | None:
        from aiopipe.inspection import diagram

        return diagram.render_plan_svg(self._plan)


class Window(WindowItems[T_co], Dataset[T_co]):
    """A finite dataset that is also a sequence: the element type of `Dataset.window`.

    >>> w = ap.Window([1, 2, 3])
    >>> len(w), w[-1], w[:2], np.asarray(w), list(w.map(str))
    (3, 3, Window([1, 2]), array([1, 2, 3]), ['1', '2', '3'])
    """

    __slots__ = ("_items",)

    @property
    def _plan(self) -> Plan:
        return FromSequence(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Window, (self._items,)

    def __deepcopy__(self, memo: Any) -> Window[T_co]:
        return Window(copy.deepcopy(self._items, memo))

    def __str__(self) -> str:
        return repr(self)

    def _repr_html_(self) -> None:
        """Return `None`, so that a notebook shows the elements instead of a diagram."""


def _unpickle(pickled: bytes) -> Dataset[Any]:
    return Dataset(pickling.load_plan(pickled))


WindowItems.window_class = Window
register(Window, list, Window, name="aiopipe.Window")
register(
    Dataset,
    lambda dataset: graph.encode_dataset_element(dataset._plan),
    lambda saved: Dataset(graph.from_graph(saved, {}, {}, Dataset)),
    name="aiopipe.Dataset",
)
