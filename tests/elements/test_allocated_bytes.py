"""Size estimates of elements."""

import numpy as np

import aiopipe as ap


def test_allocated_bytes_includes_nested_datasets():
    array = np.zeros(100, np.float32)
    assert ap.allocated_bytes((1, 2.0, "é", b"abc", [array], {"k": None})) == 8 + 8 + 2 + 3 + 400
    assert ap.allocated_bytes({"w": ap.Window([array, ap.Window([array])])}) == 800
    assert ap.allocated_bytes(ap.from_iterable([array] * 3).map(len).take(1)) == 1200
    loop = [array]
    loop.append(loop)
    assert ap.allocated_bytes(loop) == 400


def test_failing_nbytes_does_not_end_the_stream():
    class Lazy:
        @property
        def nbytes(self):
            raise RuntimeError("not computed yet")

    assert len(list(ap.from_iterable([Lazy(), Lazy()]).prefetch(2))) == 2
