"""The work per element does not grow with the number of inputs or of buffered elements."""

import itertools
import random
import sys
from bisect import bisect_right

import pytest

import aiopipe as ap
from aiopipe.operators.batch import element_windows, window_assigners
from aiopipe.operators.combine.weighted_sampler import WeightedSampler


def count_executed_lines(create_dataset, size):
    line_count = 0

    def trace_line(frame, event, argument):
        nonlocal line_count
        line_count += 1
        return trace_line

    previous_tracer = sys.gettrace()
    sys.settrace(trace_line)
    try:
        list(create_dataset(size))
    finally:
        sys.settrace(previous_tracer)
    return line_count


def create_inputs(count):
    return [ap.range(3)] * count


PIPELINES = {
    "mix": lambda size: ap.mix(create_inputs(size), seed=0),
    "mix with errors": lambda size: ap.mix(
        [ap.range(3).map(lambda value: 1 // value)] * size, seed=0
    ).ignore_errors(),
    "choose": lambda size: ap.choose(
        create_inputs(size), ap.range(size).repeat(4), stop_on_empty=False
    ),
    "one session, newest first": lambda size: ap.range(size).time_window(
        gap=2, time=lambda index: -index, lateness=size
    ),
}


@pytest.mark.parametrize("create_dataset", PIPELINES.values(), ids=PIPELINES)
def test_executed_lines_grow_near_linearly(create_dataset):
    count_executed_lines(create_dataset, 1)  # Lazy imports would inflate the first count.
    small, large = (count_executed_lines(create_dataset, size) for size in (80, 800))
    assert large / small < 15


@pytest.mark.parametrize("seed", range(8))
def test_sampler_matches_bisection_of_float_sums(seed):
    generator = random.Random(seed)
    choices = [[1.0], [0.1], [0.1, 0.3, 7.0], [1e-30, 1.0, 1e9]][seed % 4]
    weights = {index: generator.choice(choices) for index in range(0, 400, 2)}
    sampler = WeightedSampler(dict(weights))
    while weights:
        *bounds, total = itertools.accumulate(weights.values())
        boundary = min(int(generator.choice([0, *bounds]) / total * 2**53), 2**53 - 2) / 2**53
        fractions = [generator.random(), boundary, boundary + 2**-53, 1 - 2**-53]
        for fraction in generator.sample(fractions, 4):
            expected = list(weights)[bisect_right(bounds, fraction * total)]
            assert sampler.choose_index(fraction) == expected
        del weights[expected]
        sampler.remove_index(expected)


WINDOW_OPTIONS = [{"gap": 1}, {"gap": 3}, {"size": 2}, {"size": 7, "shift": 2}]
WINDOW_OPTIONS += [{"size": 2, "shift": 5}]


@pytest.mark.parametrize("options", WINDOW_OPTIONS, ids=str)
@pytest.mark.parametrize("seed", range(6))
def test_overflow_heap_changes_no_window_or_checkpoint(options, seed, monkeypatch):
    generator = random.Random(seed)
    rows = [(index + generator.randrange(60), index) for index in range(150)]
    lateness = generator.choice([20, 45, 300])
    windows = ap.from_iterable(rows).time_window(
        time=lambda row: row[0], lateness=lateness, **options
    )
    dataset = windows.ignore_errors(ap.LateError)
    expected = list(dataset)
    monkeypatch.setattr(window_assigners, "_MAX_MOVED_PER_ELEMENT", 2)
    with dataset.iterator() as iterator:
        assert next(iterator) == expected[0]
        assert list(dataset.iterator(iterator.checkpoint())) == expected[1:]
        assert list(iterator) == expected[1:]


@pytest.mark.parametrize("options", [{"gap": 1}, {"size": 1}], ids=str)
@pytest.mark.parametrize("direction", [1, -1])
def test_time_window_moves_few_list_items_per_element(options, direction, monkeypatch):
    moved_count = 0

    class CountingList(list):
        def insert(self, index, item):
            nonlocal moved_count
            moved_count += len(self) - index
            super().insert(index, item)

        def __delitem__(self, span):
            nonlocal moved_count
            moved_count += len(self) - span.indices(len(self))[1]
            super().__delitem__(span)

    class CountingKeyBuffer(element_windows.KeyBuffer):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.times = CountingList(self.times)

    monkeypatch.setattr(element_windows, "KeyBuffer", CountingKeyBuffer)
    monkeypatch.setattr(window_assigners, "_MAX_MOVED_PER_ELEMENT", 16)
    windows = ap.range(2000).time_window(
        time=lambda index: 2 * direction * index, lateness=8000, **options
    )
    assert len(list(windows)) == 2000
    assert 0 < moved_count < 2000 * 32
