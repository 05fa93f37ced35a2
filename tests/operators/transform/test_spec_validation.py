"""`ensure_spec` and `Spec` comparison."""

import numpy as np
import pytest

import aiopipe as ap
from aiopipe import DatasetSpec, Spec
from tests.support.helpers import collect_outcomes


def test_unspecified_dtype_differs_from_float64():
    assert Spec() != Spec(float)


@pytest.mark.parametrize(
    ("spec", "valid", "invalid", "message"),
    [
        (
            Spec(np.float32),
            np.zeros(2, np.float32),
            1.0,
            "element: expected dtype float32, got float64",
        ),
        (
            Spec(shape=(None, 2)),
            np.zeros((5, 2)),
            np.zeros((5, 3)),
            "expected shape (None, 2), got (5, 3)",
        ),
        (Spec(str, (2,)), ["a", "bcd"], "ab", "expected shape (2,), got ()"),
        (Spec(int, (None,)), [1, 2], [1, "a"], "expected dtype int64, got object"),
        (
            (Spec(), {"k": Spec(bool)}),
            ((1,), {"k": True}),
            (1, {"k": 1}),
            "element[1]['k']: expected dtype bool",
        ),
        ((Spec(), Spec()), (1, 2), (1,), "expected a tuple of 2, got a tuple of 1"),
        (
            DatasetSpec(Spec(int)),
            ap.Window([1]),
            ap.Window([1.5]),
            "expected dtype int64, got float64",
        ),
    ],
)
async def test_ensure_spec(spec, valid, invalid, message):
    first, error, last = await collect_outcomes(
        ap.from_iterable([valid, invalid, valid]).ensure_spec(spec)
    )
    assert first is last is valid
    assert (error.name, message in error.message) == ("SpecError", True), error
