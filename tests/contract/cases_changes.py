"""Contract cases of `from_dataframe`, and of the options of `ignore_errors`."""

import pyarrow

import aiopipe as ap
from tests.contract.table import OperatorCase, make_source_case


def build_table(last_value):
    return ap.from_dataframe(pyarrow.table({"n": [1, None, last_value], "text": ["a", "b", None]}))


CASES = [
    make_source_case(
        "from_dataframe",
        lambda: build_table(3),
        [{"n": 1, "text": "a"}, {"n": None, "text": "b"}, {"n": 3, "text": None}],
        incompatible=lambda: build_table(4),
    ),
    OperatorCase(
        "ignore_errors with a predicate and max_consecutive",
        lambda dataset: dataset.ignore_errors(lambda error: True, max_consecutive=5),
        list(range(7)),
        retuned=lambda dataset: dataset.ignore_errors(),
        error_count=0,
    ),
]
