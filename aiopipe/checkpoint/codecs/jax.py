"""The codec for JAX arrays. This module does not import jax."""

import sys
from typing import Any

import numpy as np

from aiopipe.errors import CheckpointError


def is_jax_array(value: object) -> bool:
    jax = sys.modules.get("jax")
    return jax is not None and isinstance(value, jax.Array)


def encode_jax_array(array: Any) -> list[Any]:
    """Return the values, the PRNG implementation, the weak type flag and the committed device."""
    jax = sys.modules["jax"]
    if array.is_deleted() or not array.is_fully_addressable:
        raise CheckpointError(
            "it holds a JAX array that was deleted, donated, or sharded across processes; keep "
            "numpy arrays in the pipeline and call jax.device_put in the training loop"
        )
    key_implementation = None
    if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        key_implementation = str(jax.random.key_impl(array))
        array = jax.random.key_data(array)
    device_name = None
    if array.committed and len(array.devices()) == 1:
        device_name = str(array.device)
    return [np.asarray(array), key_implementation, array.weak_type, device_name]


def decode_jax_array(
    values: Any, key_implementation: str | None, is_weak: bool, device_name: str | None
) -> Any:
    """Rebuild an array. It is uncommitted if it was sharded, or if its device is missing."""
    jax = sys.modules.get("jax")
    if jax is None:
        raise CheckpointError("it holds a JAX array; import jax before restoring")
    if jax.dtypes.canonicalize_dtype(values.dtype) != values.dtype:
        raise CheckpointError(
            f"it holds a JAX array of {values.dtype}; set jax_enable_x64 before restoring"
        )
    devices = {str(device): device for device in jax.local_devices(backend="cpu")}
    devices |= {str(device): device for device in jax.local_devices()}
    array = values
    if is_weak:  # Only a Python scalar has a weak type, and an update preserves it.
        scalar = values.dtype.type(0).item()
        array = jax.numpy.full(values.shape, scalar).at[...].set(values)
    array = jax.device_put(array, devices.get(device_name or ""))
    if key_implementation:
        return jax.random.wrap_key_data(array, impl=key_implementation)
    return array
