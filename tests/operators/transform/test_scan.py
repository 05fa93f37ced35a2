"""`scan`."""

import argparse
import asyncio
import dataclasses
import types

import numpy as np
import pytest

import aiopipe as ap
from aiopipe.testing import Raised
from tests.support.helpers import (
    collect_outcomes,
    make_async,
    make_failing,
    to_lists,
)


@dataclasses.dataclass
class History:
    seen: list


class Opaque:
    def __init__(self):
        self.seen = []


@pytest.mark.parametrize(
    ("initial", "get_history", "output"),
    [
        ([], lambda s: s, lambda s: s),
        ({"seen": []}, lambda s: s["seen"], lambda s: s["seen"]),
        (([],), lambda s: s[0], lambda s: {"wrapped": (s[0],)}),
        (History([]), lambda s: s.seen, lambda s: s),
        (Opaque(), lambda s: s.seen, lambda s: s),
    ],
)
async def test_scan_copies_an_output_that_aliases_the_state(initial, get_history, output):
    def step(state, x):
        get_history(state).append(x)
        return state, output(state)

    def get_numbers(value):
        return value["wrapped"][0] if isinstance(value, dict) else getattr(value, "seen", value)

    dataset = ap.range(3).scan(initial, step)
    for _ in range(2):
        assert list(map(get_numbers, await dataset.collect())) == [[0], [0, 1], [0, 1, 2]]
    assert get_history(initial) == []


async def test_scan_copies_a_view_of_an_array_state():
    def step(state, x):
        state += 1
        return state, state[:1]

    assert to_lists(await ap.range(2).scan(np.zeros(2), step).collect()) == [[1], [2]]


@pytest.mark.parametrize(
    ("invalid", "message"),
    [
        (({"n": 0.5}, np.zeros(2)), "state['n']: expected dtype int64, got float64"),
        (({"n": 9}, np.zeros(2, np.float32)), "output: expected dtype float64, got float32"),
        (({"n": 9}, np.zeros(3)), "output: expected shape (2,), got (3,)"),
        (({"m": 9}, np.zeros(2)), "state: expected a dict with keys 'n', got a dict with keys 'm'"),
    ],
)
async def test_step_that_violates_a_spec_does_not_replace_the_state(invalid, message):
    def step(state, x):
        return invalid if x == 1 else ({"n": state["n"] + 1}, np.full(2, float(state["n"])))

    specs = {"state_spec": {"n": ap.Spec(int, ())}, "output_spec": ap.Spec(float, (2,))}
    actual = await collect_outcomes(ap.range(3).scan({"n": 0}, step, **specs))
    assert to_lists(actual) == [[0, 0], Raised("SpecError", message), [1, 1]]


async def test_failed_async_step_leaves_the_state_unchanged():
    async def step(state, x):
        state.append(x)
        await asyncio.sleep(0)
        return state, [*state, make_failing(1)(x)][:-1]

    assert await collect_outcomes(ap.range(3).scan([], step)) == [
        [0],
        Raised("ValueError", "bad 1"),
        [0, 2],
    ]


@pytest.mark.parametrize("wrap", [lambda fn: fn, make_async])
async def test_end_of_stream_ends_scan_only_without_preserve_cardinality(wrap):
    step = wrap(lambda state, x: (state, make_failing(2, error=ap.EndOfStream)(x)))
    ending = ap.range(4).scan(0, step, preserve_cardinality=False)
    assert (await ending.collect(), ending.cardinality()) == ([0, 1], ap.UNKNOWN)
    with pytest.raises(RuntimeError, match="preserve_cardinality=False"):
        await ap.range(4).scan(0, step).collect()
    leaking = ap.range(4).map(make_failing(2, error=ap.EndOfStream))
    with pytest.raises(RuntimeError, match="raised EndOfStream"):
        await leaking.scan(0, lambda s, x: (s, x), preserve_cardinality=False).collect()


@pytest.mark.parametrize("result", [5, "ab", (1, 2, 3), {"a": 1, "b": 2}])
async def test_scan_requires_a_state_and_output_pair(result):
    actual = await collect_outcomes(ap.range(3).scan(0, lambda s, x: result if x else (s, x)))
    assert actual[1] == actual[2]
    assert "must return (state, output)" in actual[1].message


@pytest.mark.parametrize(
    ("create_view", "read"),
    [
        (lambda state: np.broadcast_to(state["total"], (2, 1)), lambda view: view[0, 0]),
        (
            lambda state: types.SimpleNamespace(of=state["total"]),
            lambda output_object: output_object.of[0],
        ),
        (dict.values, lambda values: next(iter(values))[0]),
    ],
)
async def test_scan_copies_an_output_that_references_the_state_indirectly(create_view, read):
    def add_one(state, _):
        state["total"] += 1
        return state, create_view(state)

    outputs = await ap.range(3).scan({"total": np.zeros(1)}, add_one).collect()
    assert list(map(read, outputs)) == [1, 2, 3]


async def test_scan_does_not_copy_an_output_that_is_disjoint_from_the_state():
    output_object = argparse.Namespace(kind=int, names=["a"])
    [output] = await ap.range(1).scan([int], lambda state, _: (state, output_object)).collect()
    assert output is output_object
