"""Validation of arguments when a pipeline is built."""

import asyncio
import re

import numpy as np
import pytest

import aiopipe as ap
from aiopipe import Spec

NUMBERS = ap.range(10)


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: ap.range(1.5), TypeError, "range: stop must be an integer, got 1.5"),
        (lambda: ap.range(0, 5, 0), ValueError, "range: step must not be zero"),
        (lambda: NUMBERS.take("3"), TypeError, "take: n must be an integer, got '3'"),
        (lambda: NUMBERS.batch(0), ValueError, "batch: size must be at least 1, got 0"),
        (lambda: NUMBERS.batch(2, list), TypeError, "batch: drop_remainder must be True or False"),
        (lambda: NUMBERS.window(2, 0), ValueError, "window: shift must be at least 1, got 0"),
        (lambda: NUMBERS.window(2, 1, -1), ValueError, "window: stride must be at least 1, got -1"),
        (lambda: NUMBERS.prefetch(0), ValueError, "prefetch: size must be at least 1, got 0"),
        (lambda: NUMBERS.filter(None), TypeError, "filter: predicate must be a function, got None"),
        (lambda: NUMBERS.map(asyncio.sleep(1)), TypeError, "pass the function itself"),
        (
            lambda: NUMBERS.concatenate([1]),
            TypeError,
            "concatenate: other must be a Dataset, got [1]",
        ),
        (lambda: NUMBERS.ensure_spec(int), TypeError, "ensure_spec: spec must be a Spec"),
        (
            lambda: NUMBERS.scan(0.5, max, state_spec=Spec(int)),
            ValueError,
            "scan: initial: expected",
        ),
        (lambda: NUMBERS.iterator(epoch=-1), ValueError, "epoch must be at least 0, got -1"),
        (lambda: NUMBERS.iterator("job.ckpt"), TypeError, "checkpoint must be bytes or None"),
        (lambda: NUMBERS.iterator({}), TypeError, "load_state_dict takes a state_dict"),
        (lambda: NUMBERS.batch(2, collate=ap.pad), TypeError, "write ap.pad()"),
        (lambda: Spec(int, (-1,)), ValueError, "Spec: shape must be"),
        (lambda: ap.from_iterable({1, 2}), TypeError, "must have a fixed order, got a set"),
        (lambda: ap.from_iterable({1: 2}), TypeError, "got a dict, which is read by key"),
        (lambda: ap.from_iterable(5), TypeError, "must be a sequence or an iterable, got 5"),
        (lambda: ap.from_iterable(lambda n: [n]), TypeError, "a function without arguments"),
        (lambda: ap.from_iterable([], resume="again"), ValueError, "resume must be one of"),
    ],
)
def test_invalid_argument_fails_at_construction(build, error, message):
    with pytest.raises(error, match=re.escape(message)):
        build()


def test_numpy_integers_are_accepted():
    dataset = ap.range(np.int8(100)).repeat(np.int8(100)).skip(np.uint8(1)).take(np.int64(2))
    assert [(x, type(x)) for x in dataset] == [(1, int), (2, int)]
