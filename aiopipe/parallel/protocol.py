"""The messages between a parent and its worker process, and the pickling of elements."""

import io
import pickle
from typing import Any, NamedTuple

import numpy as np

from aiopipe.elements.tensors import is_tensor
from aiopipe.execution.pickler import FunctionPickler
from aiopipe.parallel.runner import ChunkRequest
from aiopipe.parallel.shared_memory import BlockAddress

_OUT_OF_BAND_BYTES = 16 << 10  # A smaller buffer is cheaper to copy than to track.


class OpenRun(NamedTuple):
    run_id: int
    pickled_task: bytes
    checkpoint: bytes | None


class RequestChunk(NamedTuple):
    run_id: int
    request: ChunkRequest
    dropped_blocks: list[BlockAddress]


class CloseRun(NamedTuple):
    run_id: int
    dropped_blocks: list[BlockAddress]


def pickle_out_of_band(value: Any) -> tuple[bytes, list[memoryview]]:
    """Return the pickle of `value`, and the large buffers that it references."""
    buffers: list[memoryview] = []

    def is_in_band(buffer: pickle.PickleBuffer) -> bool:
        data = buffer.raw()
        if data.nbytes < _OUT_OF_BAND_BYTES:
            return True
        buffers.append(data)
        return False

    with io.BytesIO() as file:
        _ElementPickler(file, protocol=5, buffer_callback=is_in_band).dump(value)
        return file.getvalue(), buffers


class _ElementPickler(FunctionPickler):
    """Exposes the buffers of tensors and strided arrays, which would be copied into the pickle."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is np.ndarray:
            is_strided = not (value.flags.forc or value.dtype.hasobject)
            return value.copy().__reduce_ex__(5) if is_strided else NotImplemented
        if is_tensor(value) and _is_plain_tensor(value):
            import torch

            dense = value.resolve_conj().resolve_neg().contiguous()
            data = dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy()
            return _rebuild_tensor, (data, value.dtype, tuple(value.shape))
        return super().reducer_override(value)


def _is_plain_tensor(tensor: Any) -> bool:
    import torch

    return (
        type(tensor) is torch.Tensor
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and not (tensor.requires_grad or tensor.is_quantized or tensor.is_nested or vars(tensor))
        and tensor.numel() > 0
    )


def _rebuild_tensor(data: Any, dtype: Any, shape: tuple[int, ...]) -> Any:
    import torch

    return torch.from_numpy(data).view(dtype).view(shape)
