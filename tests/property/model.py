"""The reference model: an eager implementation on lists, derived only from the documentation.

The model does not reimplement the random number generators. It relies on the guarantee that the
seed and the epoch determine them, and obtains each random order by running that single operator of
aiopipe over a `range`.
"""

import builtins
import collections
import copy
import dataclasses
import enum
import functools
import itertools
import types

import numpy as np

import aiopipe
from tests.property import functions
from tests.property.functions import format_value

MAX_OUTCOMES = 300
EXPIRING_MAX_WAIT = 1e-5
"""A `max_wait` that is short enough to expire."""


class UnspecifiedError(Exception):
    """The pipeline's output is unspecified, or has more than `MAX_OUTCOMES` elements."""


class Order(enum.IntEnum):
    KNOWN = 0
    REPEATABLE = 1
    """Not predicted by the model, but the same in every run from one checkpoint."""
    ARRIVAL = 2


@dataclasses.dataclass(frozen=True)
class FailedElement:
    """The outcome of a failed element. Only messages from `make_failing` are compared."""

    error_type: type
    message: str = ""

    @classmethod
    def create(cls, error):
        if isinstance(error, StopIteration | StopAsyncIteration | aiopipe.EndOfStream):
            return cls(RuntimeError)
        message = str(error.args[0]) if error.args else ""
        return cls(type(error), message if message.startswith("bad") else "")


def is_failed(outcome):
    return isinstance(outcome, FailedElement)


def call_safely(fn, *arguments):
    """Return the result or the error of a call. A failed argument is propagated."""
    if error := next(filter(is_failed, arguments), None):
        return error
    try:
        return fn(*arguments)
    except UnspecifiedError:
        raise
    except Exception as error:
        return FailedElement.create(error)


class Pass:
    """One iteration of a dataset. `epoch` is the iterator's epoch plus each `repeat` index."""

    def __init__(self, dataset, epoch):
        self.epoch = epoch
        self.order = Order.KNOWN
        self.is_error_free = True
        self.outcomes = list(itertools.islice(dataset.generate(self), MAX_OUTCOMES + 1))
        self.is_error_free &= not any(map(is_failed, self.outcomes))
        if len(self.outcomes) > MAX_OUTCOMES:
            raise UnspecifiedError

    def read(self, dataset, *, any_order=False, epoch=None):
        """Return an input's outcomes. With `any_order`, they may be in an unknown order."""
        other = dataset.evaluate_epoch(epoch or self.epoch)
        if other.order and not any_order:
            raise UnspecifiedError
        self.weaken_order(other.order)
        self.is_error_free &= other.is_error_free
        return other.outcomes

    def weaken_order(self, order):
        self.order = max(self.order, order)

    def expand(self, fn, element, *, any_order=False):
        """Return the outcomes of the inner stream that `fn` returns, or the error of the call."""
        inner = call_safely(fn, element)
        if isinstance(inner, Model):
            return self.read(inner, any_order=any_order)
        if is_failed(inner):
            return inner
        if isinstance(inner, dict):
            raise UnspecifiedError
        outcomes = []  # An exception ends a generator, and is its last outcome.
        error = call_safely(outcomes.extend, inner)
        return [*outcomes, error] if error else outcomes

    def run_probe(self, probe, *arguments, reshuffle=True):
        return _run_probe(probe, arguments, self.epoch if reshuffle else (0,))


@functools.lru_cache(10_000)
def _run_probe(probe, arguments, epoch):
    """Return the elements of the aiopipe dataset `probe(*arguments)` in `epoch`."""
    ds = probe(*arguments)
    count = len(ds)
    for index in reversed(epoch[1:]):
        ds = ds.repeat(index + 1)
    with ds.iterator(epoch=epoch[0]) as iterator:
        return list(iterator)[-count:]


def _probe_shuffle(count, buffer_size, seed):
    return aiopipe.range(count).shuffle(buffer_size, seed=seed)


def _probe_mix(counts, weights, seed):
    inputs = [aiopipe.from_iterable([index] * count) for index, count in enumerate(counts)]
    return aiopipe.mix(inputs, weights, seed=seed)


def _probe_random_map(count, seed):
    return aiopipe.range(count).random_map(lambda _, generator: generator, seed=seed)


@functools.cache
def _get_split_indices(count, fractions, seed, indexed):
    positions = aiopipe.range(count) if indexed else aiopipe.range(count).filter(lambda _: True)
    parts = [list(part) for part in positions.split(fractions, seed=seed)]
    assert sorted(itertools.chain(*parts)) == list(range(count))
    assert indexed or parts == [sorted(part) for part in parts]
    return parts


def stack(elements):
    first = elements[0]
    if len({type(element) for element in elements}) > 1:
        raise UnspecifiedError
    if isinstance(first, dict | tuple):
        return _combine_by_leaf(stack, elements)
    if isinstance(first, str | bytes):
        return list(elements)
    if not isinstance(first, int | np.generic | np.ndarray):
        raise UnspecifiedError
    if len({(np.shape(element), np.asarray(element).dtype) for element in elements}) > 1:
        raise UnspecifiedError
    return np.array(elements)


def as_windows(elements):
    if any(isinstance(element, dict | tuple) for element in elements):
        return _combine_by_leaf(as_windows, elements)
    return aiopipe.Window(elements)


def _combine_by_leaf(join, elements):
    first = elements[0]
    if {type(element) for element in elements} not in ({dict}, {tuple}):
        raise UnspecifiedError
    keys = [list(e) if isinstance(e, dict) else list(range(len(e))) for e in elements]
    if any(other != keys[0] for other in keys):
        raise UnspecifiedError
    joined = {key: join([element[key] for element in elements]) for key in keys[0]}
    return joined if isinstance(first, dict) else tuple(joined.values())


def _split_rows(batch):
    if type(batch) in (dict, tuple):
        columns = list(map(_split_rows, batch.values() if type(batch) is dict else batch))
        if len(set(map(len, columns))) != 1:
            raise UnspecifiedError
        rows = zip(*columns, strict=True)
        return [dict(zip(batch, row, strict=True)) if type(batch) is dict else row for row in rows]
    if not isinstance(batch, list | np.ndarray | aiopipe.Window):
        raise UnspecifiedError
    return list(batch)


def pad():
    def pad_rows(rows):
        max_length = max(map(len, rows))
        return np.array([row + [0] * (max_length - len(row)) for row in rows])

    return pad_rows


def _make_packed_row(segments, length):
    columns = {
        "values": [value for segment in segments for value in segment],
        "segment_ids": [n for n, segment in enumerate(segments, 1) for _ in segment],
        "positions": [position for segment in segments for position in range(len(segment))],
    }
    return {
        name: np.array(column + [0] * (length - len(column)), int if name == "values" else np.int32)
        for name, column in columns.items()
    }


def _generate_batches(outcomes, key, get_batch_size, drop_remainder, collate):
    groups = {}
    for element in outcomes:
        group = call_safely(key, element)
        if is_failed(group):
            yield group
            continue
        groups.setdefault(group, []).append(element)
        if len(groups[group]) == get_batch_size(group):
            yield call_safely(collate, groups.pop(group))
    if not drop_remainder:
        yield from (call_safely(collate, rest) for rest in groups.values())


def model_operator(method=None, *, indexed=None):
    """Decorate a generator of outcomes, whose first argument is the `Pass`, as a model operator.

    With `indexed`, the result has random access if all its inputs do.
    """
    if method is None:
        return functools.partial(model_operator, indexed=indexed)

    def build(*arguments, **options):
        inputs = [argument for argument in arguments if isinstance(argument, Model | InfiniteModel)]
        is_indexed = indexed and (all(dataset.indexed for dataset in inputs) or None)
        return Model(lambda run: method(run, *arguments, **options), is_indexed)

    return build


class Model:
    """The model of `aiopipe.Dataset`. Tuning options are accepted and ignored.

    `indexed` is `None` if it is unspecified whether the dataset has random access.
    """

    def __init__(self, generate, indexed=None):
        self.generate = generate
        self.indexed = indexed
        self._passes = {}

    def evaluate_epoch(self, epoch):
        if epoch not in self._passes:
            self._passes[epoch] = Pass(self, epoch)
        return self._passes[epoch]

    @model_operator
    def _pass_through(run, self, *_, **tuning):
        return run.read(self, any_order=True)

    prefetch = throttle = progress = ensure_spec = _pass_through
    element_spec = None

    @model_operator(indexed=False)
    def parallel(run, self, workers, *, partitions):
        """Valid only for an input whose partitions have every `partitions`-th element."""
        return run.read(self)

    def apply(self, fn):
        return fn(self)

    def tee(self, count=2, *, max_buffer=None):
        return (self._pass_through(),) * count

    def to_graph(self):
        return self

    @model_operator
    def cache(run, self, path=None):
        return run.read(self, any_order=True, epoch=(0,))

    def map(self, fn, *, ordered=True, order_key=None, **tuning):
        def generate(run):
            run.weaken_order(Order.KNOWN if ordered else Order.ARRIVAL)
            return [call_safely(fn, element) for element in run.read(self, any_order=True)]

        return Model(generate, ordered and self.indexed and not order_key)

    def starmap(self, fn, **options):
        return self.map(lambda element: fn(*element), **options)

    @model_operator(indexed=True)
    def random_map(run, self, fn, *, seed, **tuning):
        outcomes = run.read(self)
        generators = run.run_probe(_probe_random_map, len(outcomes), seed)
        for element, generator in zip(outcomes, generators, strict=True):
            bit_generator = np.random.PCG64(generator.bit_generator.seed_seq)
            yield call_safely(fn, element, np.random.Generator(bit_generator))

    @model_operator(indexed=False)
    def filter(run, self, predicate):
        for element in run.read(self, any_order=True):
            if result := call_safely(predicate, element):
                yield result if is_failed(result) else element

    @model_operator
    def ignore_errors(run, self, *kinds, on_error=None, deterministic=False):
        for outcome in run.read(self, any_order=True):
            if not (is_failed(outcome) and issubclass(outcome.error_type, kinds or Exception)):
                yield outcome

    @model_operator
    def scan(run, self, initial, fn, *, key=None, ttl=None, time=None, preserve_cardinality=True):
        states = {}
        times = {}  # By key: its latest time, and that of all keys at its last element.
        max_time = -np.inf
        for element in run.read(self):
            try:
                if not is_failed(element):
                    group = key and key(element)
                    timestamp = time(element) if time else 0
                    own_time, stream_time = times.get(group, (-np.inf, -np.inf))
                    state = states.get(group, initial)
                    if ttl and max(timestamp - own_time, max_time - stream_time) >= ttl:
                        state = initial
                        own_time = -np.inf
                    states[group], element = fn(copy.deepcopy(state), element)
                    max_time = max(max_time, timestamp)
                    times[group] = (max(own_time, timestamp), max_time)
            except Exception as error:
                if isinstance(error, aiopipe.EndOfStream) and not preserve_cardinality:
                    return
                element = FailedElement.create(error)
            yield element

    @model_operator
    def unique(run, self, key=None):
        seen = set()
        for element in run.read(self):
            key_value = call_safely(key, element) if key else element
            if is_failed(key_value):
                yield key_value
            elif type(key_value) is not int:
                raise UnspecifiedError
            elif key_value not in seen:
                seen.add(key_value)
                yield element

    @model_operator
    def take_while(run, self, predicate):
        for element in run.read(self):
            if not (result := call_safely(predicate, element)):
                return
            yield result if is_failed(result) else element

    @model_operator
    def skip_while(run, self, predicate):
        outcomes = run.read(self)
        for position, element in enumerate(outcomes):
            if not (result := call_safely(predicate, element)):
                yield from outcomes[position:]
                return
            if is_failed(result):
                yield result

    def take(self, n):
        def generate(run):
            remaining_count = n
            for outcome in run.read(self, any_order=n <= 0):
                if remaining_count == 0:
                    return
                remaining_count -= not is_failed(outcome)
                yield outcome

        # With failed elements, the index of the last element is not known in advance.
        return Model(
            generate, self.indexed and (n < 0 or self.evaluate_epoch((0,)).is_error_free or None)
        )

    @model_operator(indexed=True)
    def skip(run, self, n):
        return run.read(self)[n if n >= 0 else MAX_OUTCOMES :]

    @model_operator(indexed=True)
    def enumerate(run, self, start=0):
        for position, element in builtins.enumerate(run.read(self), start):
            yield element if is_failed(element) else (position, element)

    @model_operator(indexed=True)
    def shard(run, self, count, index, *, even=None):
        outcomes = run.read(self)
        if even == "drop":
            outcomes = outcomes[: len(outcomes) // count * count]
        if even == "pad":
            padding = (outcomes * count)[: -len(outcomes) % count]
            if any(map(is_failed, outcomes[:count])):  # Padding with errors is unspecified.
                raise UnspecifiedError
            outcomes = outcomes + padding
        return outcomes[index::count]

    @model_operator(indexed=True)
    def concatenate(run, self, other):
        return run.read(self, any_order=True) + run.read(other, any_order=True)

    def repeat(self, n=None):
        def generate_passes(run):
            for index in itertools.count() if n is None else range(n):
                outcomes = run.read(self, any_order=n is not None, epoch=(*run.epoch, index))
                if n is None and not outcomes:
                    return
                yield from outcomes

        return InfiniteModel(generate_passes, indexed=None) if n is None else Model(generate_passes)

    def shuffle(self, buffer_size=None, *, seed=None, reshuffle=None, block_size=None):
        def generate(run):
            outcomes = run.read(self, any_order=True)
            if buffer_size is None and not (self.indexed or run.is_error_free):
                raise UnspecifiedError
            if seed is None or run.order or block_size:  # Later shards rearrange the blocks.
                run.weaken_order(Order.REPEATABLE)
                return outcomes
            buffered = [outcome for outcome in outcomes if not (buffer_size and is_failed(outcome))]
            order = run.run_probe(
                _probe_shuffle, len(buffered), buffer_size, seed, reshuffle=reshuffle
            )
            assert sorted(order) == list(range(len(buffered)))
            pending = collections.deque(buffered[position] for position in order)
            shuffled = []
            read_count = 0
            for outcome in outcomes if buffer_size else ():
                if is_failed(outcome):
                    shuffled.append(outcome)
                    continue
                read_count += 1
                if read_count >= buffer_size:
                    shuffled.append(pending.popleft())
            return shuffled + list(pending)

        return Model(generate, buffer_size is None)

    def split(self, fractions, *, seed):
        def generate(part, run):
            outcomes = run.read(self)
            if self.indexed is None:
                raise UnspecifiedError
            parts = _get_split_indices(len(outcomes), tuple(fractions), seed, self.indexed)
            return [outcomes[position] for position in parts[part]]

        parts = range(len(fractions))
        return [Model(functools.partial(generate, part), self.indexed) for part in parts]

    @model_operator
    def batch(run, self, size, drop_remainder=False, *, collate=stack, key=None, max_wait=None):
        get_key = key or (lambda _: None)
        # The batch boundaries are arbitrary, so only `unbatch` may follow.
        if max_wait == EXPIRING_MAX_WAIT:
            run.weaken_order(Order.ARRIVAL)
        return _generate_batches(run.read(self), get_key, lambda _: size, drop_remainder, collate)

    @model_operator
    def bucket_by_length(run, self, boundaries, sizes, drop_remainder=False, *, length=len):
        def get_bucket_index(element):
            return sum(length(element) >= boundary for boundary in boundaries)

        return _generate_batches(
            run.read(self), get_bucket_index, sizes.__getitem__, drop_remainder, pad()
        )

    @model_operator
    def unbatch(run, self):
        for batch in run.read(self, any_order=True):
            yield from [batch] if is_failed(batch) else _split_rows(batch)

    @model_operator
    def window(run, self, size, shift, stride, drop_remainder, *, collate=as_windows, key=None):
        def join(outcomes):
            return next(filter(is_failed, outcomes), None) or call_safely(collate, outcomes)

        span = (size - 1) * stride + 1
        buffers = collections.defaultdict(list)
        for element in run.read(self):
            group = key and call_safely(key, element)
            if is_failed(group):
                yield group
                continue
            buffer = buffers[group]
            buffer.append(element)
            if len(buffer) >= span and (len(buffer) - span) % shift == 0:
                yield join(buffer[-span::stride])
        for buffer in () if drop_remainder else buffers.values():
            if len(buffers) > 1:  # The order of incomplete windows across keys is unspecified.
                run.weaken_order(Order.REPEATABLE)
            for start in range(0, len(buffer), shift):
                if start + span > len(buffer):
                    yield join(buffer[start::stride])

    @model_operator
    def time_window(
        run,
        self,
        size=None,
        shift=None,
        *,
        time,
        gap=None,
        key=None,
        lateness=0,
        initial=None,
        reduce=None,
        combine=None,
        watermark="global",
        max_skew=np.inf,
        idle_timeout=None,
    ):
        def get_watermark(group):
            own_watermark = watermarks.get(group if watermark == "key" else None, default_watermark)
            return max([own_watermark, *(other - max_skew for other in watermarks.values())])

        def close_windows():
            closed_spans = sorted(
                (span for span in spans if span[1] <= get_watermark(span[2])), key=lambda s: s[1]
            )
            for span in closed_spans:
                timed = sorted(spans.pop(span), key=lambda pair: pair[0])
                elements = [element for _, element in timed]
                value = functools.reduce(reduce, elements, initial) if reduce else elements
                yield aiopipe.TimeWindow(*span, value)

        spans = {}
        watermarks = {}
        default_watermark = -np.inf
        if key:  # The order of windows that close together is unspecified across keys.
            run.weaken_order(Order.REPEATABLE)
        for element in run.read(self):
            if is_failed(element):
                yield element
                continue
            timestamp = time(element)
            group = key and key(element)
            if gap:
                if timestamp < get_watermark(group):  # Late elements are unspecified for sessions.
                    raise UnspecifiedError
                overlapping = [
                    s
                    for s in spans
                    if s[2] == group and s[0] < timestamp + gap and timestamp < s[1]
                ]
                start = min([timestamp, *(span[0] for span in overlapping)])
                end = max([timestamp + gap, *(span[1] for span in overlapping)])
                earlier = [pair for span in overlapping for pair in spans.pop(span)]
                spans[start, end, group] = [*earlier, (timestamp, element)]
            else:
                starts = [
                    start
                    for start in range(timestamp - size + 1, timestamp + 1)
                    if start % shift == 0
                ]
                if starts and starts[0] + size <= get_watermark(group):
                    yield FailedElement(aiopipe.LateError)
                    continue
                for start in starts:
                    spans.setdefault((start, start + size, group), []).append((timestamp, element))
            new_watermark = max(get_watermark(group), timestamp - lateness)
            watermarks[group if watermark == "key" else None] = new_watermark
            yield from close_windows()
        watermarks.clear()
        default_watermark = np.inf
        yield from close_windows()

    @model_operator
    def pack(run, self, length, strategy="split", *, drop_remainder=False, bins=None):
        def get_row_length(row):
            return sum(map(len, row))

        rows = []
        for sequence in run.read(self):
            if is_failed(sequence):
                yield sequence
            elif strategy == "split":
                while sequence:
                    rows = rows or [[]]
                    free_length = length - get_row_length(rows[0])
                    rows[0].append(sequence[:free_length])
                    sequence = sequence[free_length:]
                    if get_row_length(rows[0]) == length:
                        yield _make_packed_row(rows.pop(), length)
            elif len(sequence) > length:
                yield FailedElement(ValueError)
            else:
                run.weaken_order(Order.REPEATABLE)  # The position of a full row is unspecified.
                row = next(
                    (row for row in rows if get_row_length(row) + len(sequence) <= length), None
                )
                if row is None:
                    if len(rows) == bins:
                        yield _make_packed_row(
                            rows.pop(rows.index(max(rows, key=get_row_length))), length
                        )
                    row = []
                    rows.append(row)
                row.append(sequence)
                if get_row_length(row) == length:
                    yield _make_packed_row(rows.pop(rows.index(row)), length)
        if not drop_remainder:
            yield from (_make_packed_row(row, length) for row in rows)

    @model_operator
    def flat_map(run, self, fn):
        for element in run.read(self, any_order=True):
            inner = run.expand(fn, element, any_order=True)
            yield from [inner] if is_failed(inner) else inner

    @model_operator
    def interleave(run, self, fn, cycle_length, block_length, *, ordered=True, **tuning):
        run.weaken_order(Order.KNOWN if ordered else Order.ARRIVAL)
        inputs = collections.deque(run.read(self, any_order=True))
        slots = [None] * cycle_length
        for slot in itertools.cycle(range(cycle_length)):
            while slots[slot] is None and inputs:
                inner = run.expand(fn, inputs.popleft(), any_order=True)
                if is_failed(inner):
                    yield inner
                else:
                    slots[slot] = inner
            if (inner := slots[slot]) is not None:
                yield from inner[:block_length]
                slots[slot] = inner[block_length:] if len(inner) >= block_length else None
            elif slots == [None] * cycle_length:
                return


class InfiniteModel:
    """The model of a possibly infinite dataset. It is lazy until an operator bounds it."""

    def __init__(self, generate, indexed):
        self.generate = generate
        self.indexed = indexed

    def _slice(self, start, step):
        return InfiniteModel(
            lambda run: itertools.islice(self.generate(run), start, None, step), self.indexed
        )

    def skip(self, n):
        return self._slice(n, 1)

    def shard(self, count, index):
        return self._slice(index, count)

    def prefetch(self, size):
        return InfiniteModel(self.generate, indexed=None)

    def take(self, n):
        def generate(run):
            outcomes = self.generate(run)
            remaining_count = n
            while remaining_count and (outcome := next(outcomes, self)) is not self:
                remaining_count -= not is_failed(outcome)
                yield outcome

        return Model(generate, self.indexed)


def _from_outcomes(outcomes, indexed=None):
    return Model(lambda _: outcomes, indexed)


def _from_iterable(items, *, resume=None, read_ahead=None):
    return _from_outcomes(
        list(items()) if callable(items) else list(items), indexed=not callable(items)
    )


def _unfold(cursor, fn):
    items = []
    while cursor is not None:
        cursor, page = fn(cursor)
        items += page
    return _from_outcomes(items)


@model_operator(indexed=True)
def _zip(run, *datasets):
    inputs = [d.generate(run) if isinstance(d, InfiniteModel) else run.read(d) for d in datasets]
    for row in zip(*inputs, strict=False):
        yield next(filter(is_failed, row), row)


class _SortedInput:
    """An input with one element of lookahead, whose unsorted elements are errors."""

    def __init__(self, outcomes, get_time):
        self.head = []
        self.time = None
        self._outcomes = iter(outcomes)
        self._get_time = get_time

    def read_head(self):
        """Yield the errors before the next valid element, and store that in `head`."""
        for element in () if self.head else self._outcomes:
            time = call_safely(self._get_time, element)
            if is_failed(time):
                yield time
            elif self.time is not None and time < self.time:
                yield FailedElement(ValueError)
            else:
                self.head.append(element)
                self.time = time
                return


@model_operator
def _merge(run, *datasets, order_by=None, idle_timeout=None):
    if order_by is None:
        run.weaken_order(Order.ARRIVAL)
        for dataset in datasets:
            yield from run.read(dataset, any_order=True)
        return
    if idle_timeout is not None:  # The errors of several inputs are raised as they arrive.
        run.weaken_order(Order.ARRIVAL)
    inputs = [_SortedInput(run.read(dataset), order_by) for dataset in datasets]
    while True:
        for source in inputs:
            yield from source.read_head()
        if not (open_inputs := [source for source in inputs if source.head]):
            return
        yield min(open_inputs, key=lambda source: source.time).head.pop()


@model_operator
def _join_asof(run, left, right, *, time, key=lambda _: None, tolerance=None):
    left, right = (_SortedInput(run.read(dataset), time) for dataset in (left, right))
    latest = {}
    yield from left.read_head()
    while left.head:
        yield from right.read_head()
        if right.head and right.time <= left.time:
            latest[key(right.head[0])] = (right.time, right.head[0])
            right.head.clear()
            continue
        match_time, match = latest.get(key(left.head[0]), (left.time, None))
        is_expired = tolerance is not None and left.time - match_time > tolerance
        yield left.head.pop(), None if is_expired else match
        yield from left.read_head()


@model_operator
def _mix(run, datasets, weights, *, seed):
    inputs = [
        run.read(dataset, any_order=True) if weight else []
        for dataset, weight in zip(datasets, weights, strict=True)
    ]
    if seed is None:
        run.weaken_order(Order.REPEATABLE)
        return itertools.chain(*inputs)
    input_indices = run.run_probe(_probe_mix, tuple(map(len, inputs)), tuple(weights), seed)
    assert collections.Counter(input_indices) == collections.Counter(
        dict(enumerate(map(len, inputs)))
    )
    remaining = list(map(iter, inputs))
    return [next(remaining[index]) for index in input_indices]


@model_operator
def _choose(run, datasets, selector, *, stop_on_empty=True):
    remaining = dict(enumerate(collections.deque(run.read(dataset)) for dataset in datasets))
    for index in run.read(selector):
        if is_failed(index):
            yield index
        elif remaining.get(index):
            yield remaining[index].popleft()
        else:
            remaining.pop(index, None)
            if stop_on_empty or not remaining:
                return


def _read(outcomes, *, indexed=False, **options):
    return _from_outcomes(outcomes, indexed=indexed)


AP = types.SimpleNamespace(
    range=lambda *bounds: _from_outcomes(range(*bounds), indexed=True),
    count=lambda *arguments: InfiniteModel(lambda _: itertools.count(*arguments), indexed=True),
    from_iterable=_from_iterable,
    from_dataframe=lambda columns: _from_outcomes(_split_rows(columns), indexed=True),
    from_arrays=lambda structure: _from_outcomes(_split_rows(structure), indexed=True),
    from_queue=_read,
    from_graph=lambda graph: graph,
    unfold=_unfold,
    list_files=_read,
    read_lines=_read,
    read_jsonl=_read,
    read_csv=_read,
    read_parquet=_read,
    read_tfrecord=_read,
    read_tar=_read,
    zip=_zip,
    merge=_merge,
    join_asof=_join_asof,
    mix=_mix,
    choose=_choose,
    pad=pad,
    CallCache=lambda path, version: None,
    Retry=aiopipe.Retry,
    LateError=aiopipe.LateError,
)
"""The model of the `aiopipe` namespace."""


def _get_file_outcomes(kind, count, corrupt_index=None):
    """Return the outcomes of reading the file from `PipelineBuilder.create_file`."""
    record = {
        "txt": str,
        "tfrecord": lambda n: b"%d" % n,
        "tar": lambda n: {"txt": b"%d" % n},
    }.get(kind.removesuffix(".gz"), lambda n: {"n": n})
    return [FailedElement(ValueError) if n == corrupt_index else record(n) for n in range(count)]


def _identity(fn, *_):
    return fn


NAMESPACE = {
    "make_table": dict,
    **{name: getattr(functions, name) for name in functions.__all__},
    "ap": AP,
    "create_file": _get_file_outcomes,
    "create_files": lambda count: [_get_file_outcomes("txt", n) for n in range(1, count + 1)],
    "get_directory": lambda name: None,
    "make_queue": _identity,
    "vary_by_build": _identity,
    **dict.fromkeys(
        [
            "make_delayed",
            "make_flaky",
            "make_mutating",
            "make_sync_source",
            "make_async_source",
            "make_seekable_source",
            "make_async_generator",
        ],
        _identity,
    ),
}
"""The model's namespace for pipeline code. `PipelineBuilder` provides the real one."""


def evaluate(code, **names):
    return eval(code, NAMESPACE | names)


def format_outcomes(outcomes):
    return list(map(format_value, outcomes))
