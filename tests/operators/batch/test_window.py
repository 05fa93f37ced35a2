"""`window` and `Window`."""

import collections
import math

import msgpack
import numpy as np

import aiopipe as ap
from aiopipe.testing import Raised
from tests.support.helpers import (
    collect_outcomes,
    make_failing,
    save_checkpoint_after,
)


async def test_chained_windows_have_distinct_checkpoint_keys():
    dataset = ap.range(20).filter(bool).window(3, 1).window(2, 1).take(5)
    state = msgpack.unpackb(await save_checkpoint_after(dataset, 1))["state"]
    assert state["Iterator::Take::Window::Window:buffer"] == [3, 4]
    assert len(state["Iterator::Take::Window:buffer"]) == 1


async def test_window_discards_inputs_only_when_the_next_window_is_requested():
    read = []
    windows = ap.from_iterable(lambda: (read.append(x) or x for x in range(99))).window(2, 10)
    async with windows.iterator() as iterator:
        assert (await anext(iterator), read) == ([0, 1], [0, 1])
        assert (await anext(iterator), read) == ([10, 11], list(range(12)))


async def test_window_preserves_element_structure():
    Pair = collections.namedtuple("Pair", "a b")
    rows = ap.range(2).map(lambda x: {"pair": Pair(x, -x), "name": str(x)})
    window = await rows.window(2).first()
    assert window == {"pair": Pair(ap.Window([0, 1]), ap.Window([0, -1])), "name": ["0", "1"]}
    assert (type(window["pair"]), type(window["name"])) == (Pair, ap.Window)
    assert await rows.window(2, collate=list).first() == await rows.collect()


async def test_buffered_error_is_saved_with_type_and_message():
    dataset = ap.range(6).map(make_failing(2, error=KeyError)).window(3, 1, drop_remainder=True)
    invalid = Raised("KeyError", "'bad 2'")
    assert await collect_outcomes(dataset, await save_checkpoint_after(dataset, 1)) == [
        invalid,
        invalid,
        [3, 4, 5],
    ]


async def test_window_is_a_sequence_and_a_dataset():
    window = ap.Window([1.5, 2.5, 3.5])
    assert (len(window), window[1], window[::-2], next(reversed(window))) == (
        3,
        2.5,
        [3.5, 1.5],
        3.5,
    )
    assert isinstance(window, collections.abc.Sequence) and isinstance(window[:1], ap.Dataset)
    assert (2.5 in window, window.index(3.5), sum(window), bool(window[:0])) == (
        True,
        2,
        7.5,
        False,
    )
    assert np.asarray(window, dtype=np.float32).tolist() == [1.5, 2.5, 3.5]
    assert repr(window) == "Window([1.5, 2.5, 3.5])"
    assert (window.cardinality(), window.element_spec) == (3, ap.Spec(float, ()))
    assert [x async for x in window.map(math.floor)] == [1, 2, 3]
