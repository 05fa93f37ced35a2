"""`allocated_bytes` on the objects of data libraries."""

import pandas as pd
import polars as pl
import pytest
import scipy.sparse
from PIL import Image

from tests.elements.test_size import PAYLOAD_BYTES, Wrapper, assert_counts_payload, create_array

PAYLOADS = {
    "pandas frame": lambda: pd.DataFrame({"x": create_array()}),
    "pandas objects": lambda: pd.Series(["x" * PAYLOAD_BYTES], dtype=object),
    "polars frame": lambda: pl.DataFrame({"x": create_array()}),
    "polars series": lambda: pl.Series(create_array()),
    "RGBA image": lambda: Image.new("RGBA", (100, 200)),
    "float image": lambda: Image.new("F", (100, 200)),
    "16-bit image": lambda: Image.new("I;16", (200, 200)),
    "CSR matrix": lambda: scipy.sparse.eye_array(PAYLOAD_BYTES // 16, format="csr"),
    "COO matrix": lambda: scipy.sparse.eye_array(PAYLOAD_BYTES // 16, format="coo"),
}


@pytest.mark.parametrize("create_payload", PAYLOADS.values(), ids=PAYLOADS)
def test_payload_is_counted(create_payload):
    assert_counts_payload(create_payload())
    assert_counts_payload(Wrapper(create_payload()))
