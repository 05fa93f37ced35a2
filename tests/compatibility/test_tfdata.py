"""Pipelines whose output and cardinality were recorded from TensorFlow 2.22's tf.data.

Each starts from `range(n)` and applies `ops` in order. `"error"` represents a raised error.
"""

import json
from pathlib import Path

import pytest

import aiopipe as ap
from aiopipe.testing import Raised
from tests.support.helpers import collect_outcomes, save_checkpoint_after, to_lists

LINES = (Path(__file__).parents[1] / "data" / "tfdata_cases.jsonl").read_text().splitlines()


def make_failing_on_remainder(modulus, remainder):
    def fn(x):
        if x % modulus == remainder:
            raise ValueError(x)
        return x

    return fn


def make_short_range_factory(modulus):
    return lambda x: ap.range(x, x + x % modulus)


OPERATORS = {
    **{
        name: lambda ds, *args, name=name: getattr(ds, name)(*args)
        for name in ("take", "skip", "repeat", "shard", "unique", "window", "batch")
    },
    "affine": lambda ds, a, b: ds.map(lambda x: (a * x + b) % 101),
    "filter": lambda ds, m, r: ds.filter(lambda x: x % m != r),
    "fail": lambda ds, m, r: ds.map(make_failing_on_remainder(m, r)),
    "take_while": lambda ds, n: ds.take_while(lambda x: x < n),
    "concatenate": lambda ds, n: ds.concatenate(ap.range(n)),
    "scan": lambda ds, m: ds.scan(0, lambda s, x: ((s + x) % m, s + x)),
    "zip_add": lambda ds, n: ap.zip(ds, ap.range(n)).map(sum),
    "enumerate_add": lambda ds, start: ds.enumerate(start).map(sum),
    "window_flatten": lambda ds, *args: ds.window(*args).flat_map(lambda window: window),
    "window_sum": lambda ds, *args: ds.window(*args).map(sum),
    "batch_unbatch": lambda ds, *args: ds.batch(*args).unbatch(),
    "batch_sum": lambda ds, *args: ds.batch(*args).map(sum),
    "flat_range": lambda ds, m: ds.flat_map(make_short_range_factory(m)),
    "interleave": lambda ds, m, *lengths: ds.interleave(make_short_range_factory(m), *lengths),
}


def to_recorded_format(outcomes):
    return ["error" if isinstance(x, Raised) else to_lists(x) for x in outcomes]


@pytest.mark.parametrize("line", LINES, ids=range(1, len(LINES) + 1))
async def test_output_and_cardinality_match_tf_data(line):
    case = json.loads(line)
    ds = ap.range(case["range"])
    for name, *args in case["ops"]:
        ds = OPERATORS[name](ds, *args)
    expected = case["output"]
    assert to_recorded_format(await collect_outcomes(ds)) == expected
    half = len(expected) // 2
    checkpoint = await save_checkpoint_after(ds, half)
    assert to_recorded_format(await collect_outcomes(ds, checkpoint)) == expected[half:]
    if case["cardinality"] is not None:
        assert ds.cardinality() == case["cardinality"]
    elif not any(name == "fail" for name, *_ in case["ops"]):
        assert ds.cardinality() in (ap.UNKNOWN, len(expected))
