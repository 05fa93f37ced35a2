import numpy as np
import pytest

import aiopipe as ap
from aiopipe.elements.spec import get_value_spec
from aiopipe.testing import Raised
from tests.support.helpers import collect_outcomes


@pytest.mark.parametrize(
    ("valid", "invalid"),
    [
        (1, 2**63),
        (1, 1.0),
        (np.zeros(2), np.zeros(3)),
        (np.zeros(2), np.zeros(2, np.float32)),
        ([1], [1, 2]),
        ({"a": 1}, {"b": 1}),
        ({"a": (1, "x")}, {"a": (1, b"x")}),
        ((1, 2), (1, 2, 3)),
    ],
    ids=repr,
)
async def test_ensure_spec_rejects_invalid_element_after_valid_ones(valid, invalid):
    results = await collect_outcomes(
        ap.from_iterable([valid, valid, invalid, valid]).ensure_spec(get_value_spec(valid))
    )
    assert [isinstance(outcome, Raised) for outcome in results] == [False, False, True, False]
