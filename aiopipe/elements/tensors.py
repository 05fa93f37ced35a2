"""Helpers for PyTorch tensors that do not import torch."""

import sys
from typing import Any

import numpy as np

_TENSOR_DTYPES = frozenset(np.dtype(char).str[1:] for char in "?bhiqBHIQefdFD")


def is_tensor(value: object) -> bool:
    tensor_class = getattr(sys.modules.get("torch"), "Tensor", None)
    return tensor_class is not None and isinstance(value, tensor_class)


def is_tensor_subclass(value: object) -> bool:
    return is_tensor(value) and type(value) is not sys.modules["torch"].Tensor


def is_wrapper_subclass(tensor: Any) -> bool:
    """Return whether the data is outside the tensor's storage, as in a `DTensor`."""
    return type(tensor).__torch_dispatch__ is not sys.modules["torch"].Tensor.__torch_dispatch__


def convert_to_tensor(leaf: Any) -> Any:
    """Return a numeric array as a tensor, which shares its memory if possible, or else `leaf`."""
    if type(leaf) not in (np.ndarray, np.memmap) and not isinstance(leaf, np.number | np.bool_):
        return leaf
    code = leaf.dtype.str[1:]
    if code not in _TENSOR_DTYPES:
        return leaf
    array = np.require(leaf, code, ["C", "W", "A"])
    # numpy allows any stride on an axis of length one, and has two names for some dtypes.
    return sys.modules["torch"].from_numpy(np.ndarray(array.shape, code, array))


def clone_tensor(tensor: Any) -> Any:
    """Return a clone of the same class. `Parameter.clone` returns a plain tensor."""
    clone = tensor.clone()
    return clone if type(clone) is type(tensor) else clone.as_subclass(type(tensor))


def get_tensor_buffer(tensor: Any) -> Any:
    """Return a contiguous CPU copy of the bytes of a dense, non-empty tensor as a uint8 array."""
    torch = sys.modules["torch"]
    dense = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu")
    dense.view(tensor.shape).copy_(tensor.detach())
    return dense.view(torch.uint8).numpy()


def count_tensor_bytes(tensor: Any) -> int:
    """Return the size of the stored elements in bytes. A sparse tensor has no `nbytes`."""
    if not str(tensor.layout).startswith("torch.sparse"):
        return int(tensor.numel() * tensor.element_size())
    entries = tensor.detach().to_sparse_coo().coalesce()
    return int(entries.indices().nbytes + entries.values().nbytes)
