"""Codecs for PyTorch tensors. This module does not import torch."""

import enum
import sys
import weakref
from typing import Any

from aiopipe.elements.records import get_attributes, iter_subclasses, set_attributes
from aiopipe.elements.registry import get_qualified_name
from aiopipe.elements.tensors import get_tensor_buffer
from aiopipe.errors import CheckpointError

_saved_classes: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()
"""The class that this process last saved under each name, since a name may be defined twice."""


def encode_tensor(tensor: Any) -> list[Any]:
    """Encode `tensor` as raw bytes, since numpy lacks some of torch's dtypes."""
    torch = sys.modules["torch"]
    if tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_nested:
        raise CheckpointError("it holds a sparse, quantized or nested tensor; make it dense first")
    content = get_tensor_buffer(tensor).tobytes() if tensor.numel() else b""
    dtype = str(tensor.dtype).removeprefix("torch.")
    return [dtype, list(tensor.shape), content, str(tensor.device), tensor.requires_grad]


def decode_tensor(
    dtype: str, shape: list[int], content: bytes, device: str, requires_grad: bool
) -> Any:
    torch = sys.modules.get("torch")
    if torch is None:
        raise CheckpointError("it holds a tensor; import torch before restoring")
    torch_dtype = vars(torch)[dtype]
    if content:
        flat = torch.frombuffer(bytearray(memoryview(content)), dtype=torch_dtype)
    else:
        flat = torch.empty(0, dtype=torch_dtype)
    return flat.reshape(shape).to(device).requires_grad_(requires_grad)


def encode_subclass(tensor: Any) -> list[Any]:
    """Return the class name, the plain tensor, the attributes and the enum attributes.

    Enum classes are stored by name, so torchvision's `BoundingBoxes.format` needs no `register`.
    """
    torch = sys.modules["torch"]
    with torch._C.DisableTorchFunctionSubclass():
        base_tensor = tensor.as_subclass(torch.Tensor).detach().requires_grad_(tensor.requires_grad)
    state = get_attributes(tensor)
    enums = {
        name: [_record_class(type(value)), value.value]
        for name, value in state.items()
        if isinstance(value, enum.Enum)
    }
    attributes = {name: value for name, value in state.items() if name not in enums}
    return [_record_class(type(tensor)), base_tensor, attributes, enums]


def decode_subclass(
    class_name: str, base_tensor: Any, attributes: dict[str, Any], enums: dict[str, list[Any]]
) -> Any:
    torch = sys.modules["torch"]
    cls = _find_loaded_class(class_name, torch.Tensor)
    tensor = torch.Tensor._make_subclass(cls, base_tensor, base_tensor.requires_grad)
    for name, (enum_name, value) in enums.items():
        attributes[name] = _find_loaded_class(enum_name, enum.Enum)(value)
    return set_attributes(tensor, attributes)


def _record_class(cls: type) -> str:
    _saved_classes[get_qualified_name(cls)] = cls
    return get_qualified_name(cls)


def _find_loaded_class(name: str, base: type[object]) -> type:
    """Return the subclass of `base` with this name. Nothing is imported."""
    cls = _saved_classes.get(name)
    if cls is None or not issubclass(cls, base):
        matches = [other for other in iter_subclasses(base) if get_qualified_name(other) == name]
        if not matches:
            raise CheckpointError(f"it holds a {name}; import that class before restoring")
        cls = _saved_classes[name] = matches[-1]
    return cls
