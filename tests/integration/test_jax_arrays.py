"""Tests of JAX arrays in checkpoints."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import aiopipe as ap

ARRAY_FACTORIES = {
    "matrix": lambda: jnp.arange(6).reshape(2, 3),
    "bfloat16": lambda: jnp.array([1.5, -2], jnp.bfloat16),
    "empty": lambda: jnp.zeros((0, 2)),
    "weak scalar": lambda: jnp.asarray(2.5),
    "weak vector": lambda: jnp.full(3, 7),
    "committed": lambda: jax.device_put(np.ones(2, bool), jax.devices("cpu")[0]),
    "keys": lambda: jax.random.split(jax.random.key(1, impl="rbg")),
}


def save_value(value):
    with ap.range(1).iterator() as iterator:
        iterator.user_state["value"] = value
        return iterator.checkpoint()


@pytest.mark.parametrize("name", ARRAY_FACTORIES)
def test_round_trip(name):
    expected = ARRAY_FACTORIES[name]()
    actual = ap.range(1).iterator(save_value(expected)).user_state["value"]
    assert jax.typeof(actual) == jax.typeof(expected)
    assert actual.committed == expected.committed
    assert (actual == expected).all()


def test_resumes_from_shuffle_buffer():
    dataset = ap.range(20).map(jnp.asarray).shuffle(10, seed=0)
    with dataset.iterator() as iterator:
        next(iterator)
        checkpoint = iterator.checkpoint()
        assert list(dataset.iterator(checkpoint)) == list(iterator)


def test_rejects_restore_that_would_truncate():
    with jax.enable_x64():
        checkpoint = save_value(jnp.array([2**40]))
    with pytest.raises(ap.CheckpointError, match="int64; set jax_enable_x64"):
        ap.range(1).iterator(checkpoint)


def test_rejects_deleted_array():
    array = jnp.ones(2)
    array.delete()
    with pytest.raises(ap.CheckpointError, match="deleted"):
        save_value(array)
