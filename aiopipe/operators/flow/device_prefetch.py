"""`prefetch_to_device`: a `prefetch` whose worker also copies each element to a PyTorch device.

The buffer keeps each element's host copy until the consumer takes it, and checkpoints store that.
Saving therefore never waits for the device, and a checkpoint can be restored on another device.
After a `SnapshotStage`, as of `parallel`, they store its state before those elements instead.
"""

import itertools
from collections import deque
from collections.abc import Callable, Collection, Iterator
from typing import Any, ClassVar, NamedTuple

from aiopipe.checkpoint.state import StateWriter
from aiopipe.core.background_reader import BackgroundReader
from aiopipe.core.bounded_buffer import BoundedBuffer
from aiopipe.core.cardinality import Cardinality
from aiopipe.core.change_rules import ChangeRules
from aiopipe.core.driver import PENDING
from aiopipe.core.optional_imports import import_optional
from aiopipe.core.plan import Plan
from aiopipe.core.properties import Properties
from aiopipe.core.snapshot_stage import SnapshotStage
from aiopipe.core.stage import Stage
from aiopipe.core.state_transfer import BufferTransfer
from aiopipe.core.validators import argument, dataset, positive
from aiopipe.elements.failure import Failure
from aiopipe.elements.structure import map_leaves
from aiopipe.elements.tensors import convert_to_tensor, is_tensor
from aiopipe.operators.flow.prefetch import PrefetchStage


class PrefetchToDevice(Plan):
    name = graph_name = "PrefetchToDevice"
    change_rules = ChangeRules(placeholder_arguments={"device": "cpu"}, buffer_keys=("buffer",))
    thread: ClassVar[bool] = True
    """A training step blocks the consumer's thread, under `async for` too."""

    input: Plan = argument(dataset)
    device: str = argument(tuning=True)
    size: int = argument(positive, default=2, tuning=True)

    def cardinality(self) -> Cardinality:
        return self.input.cardinality()

    def get_properties(self) -> Properties:
        return Properties(
            partition_blocker="must run in the process that uses the device; apply it last",
            preserves_indices=True,
            is_elementwise=True,
            state_transfer=BufferTransfer("buffer"),
        )

    def stage(self) -> type[Stage]:
        return PrefetchToDeviceStage


class _Transfer(NamedTuple):
    """An element whose copy to the device has been started."""

    host_element: Any
    device_element: Any
    async_tensors: list[Any]
    """The tensors of `device_element` that another stream than the consumer's writes."""
    event: Any
    """The CUDA event that follows those writes, or `None` if there are none."""


class _DeviceCopier:
    """Copies elements to one device. On CUDA it uses pinned memory and a side stream."""

    def __init__(self, device_name: str) -> None:
        self._torch = import_optional("torch", "torch", "prefetch_to_device")
        self._device = self._torch.device(device_name)
        self._stream = None
        if self._device.type == "cuda":
            self._stream = self._torch.cuda.Stream(self._device)
            # The current device is thread-local, so "cuda" is resolved on the consumer's thread.
            self._device = self._stream.device

    def start_transfer(self, element: Any) -> _Transfer:
        host_element = _map_nested_leaves(convert_to_tensor, element)
        if self._stream is None:
            return _Transfer(
                host_element, _map_nested_leaves(self._copy_leaf, host_element), [], None
            )
        async_tensors: list[Any] = []

        def start_copy(leaf: Any) -> Any:
            if is_tensor(leaf) and leaf.is_cuda:
                return self._adopt_cuda_tensor(leaf, async_tensors)
            if not self._is_pinnable(leaf):
                return self._copy_leaf(leaf)
            with self._torch.cuda.stream(self._stream):
                async_tensors.append(leaf.to(self._device, non_blocking=True))
            return async_tensors[-1]

        with self._torch.cuda.device(self._device):
            host_element = _map_nested_leaves(self._pin_leaf, host_element)
            device_element = _map_nested_leaves(start_copy, host_element)
        return _Transfer(host_element, device_element, async_tensors, self._stream.record_event())

    def finish_transfer(self, transfer: _Transfer) -> Any:
        """Return the element on the device. The current stream waits for it, not the caller."""
        if transfer.async_tensors:
            stream = self._torch.cuda.current_stream(self._device)
            stream.wait_event(transfer.event)
            for tensor in transfer.async_tensors:
                # Otherwise the side stream could reuse the memory while queued kernels read it.
                tensor.record_stream(stream)
        return transfer.device_element

    def _adopt_cuda_tensor(self, leaf: Any, async_tensors: list[Any]) -> Any:
        """Order the transfer's event after the kernels that the pipeline has queued for `leaf`."""
        assert self._stream is not None
        tensor = leaf.to(self._device)
        current_stream = self._torch.cuda.current_stream(self._device)
        if type(tensor) is self._torch.Tensor and tensor.layout is self._torch.strided:
            self._stream.wait_stream(current_stream)
            async_tensors.append(tensor)
        else:
            current_stream.synchronize()
        return tensor

    def _is_pinnable(self, leaf: Any) -> bool:
        return (
            type(leaf) is self._torch.Tensor
            and leaf.is_cpu
            and leaf.layout is self._torch.strided
            and not (leaf.requires_grad or leaf.is_quantized or leaf.is_nested)
        )

    def _pin_leaf(self, leaf: Any) -> Any:
        """Copy `leaf` to pinned memory, which torch reuses only after the device has read it.

        The copy is synchronous, so the input may reuse its own memory as soon as this returns.
        """
        if not self._is_pinnable(leaf):
            return leaf
        return self._torch.empty_like(leaf, pin_memory=True).copy_(leaf)

    def _copy_leaf(self, leaf: Any) -> Any:
        return leaf.to(self._device) if is_tensor(leaf) else leaf


def _map_nested_leaves(fn: Callable[[Any], Any], element: Any) -> Any:
    """Like `map_leaves`, but also descend into lists, which hold the rows of ragged batches."""

    def map_leaf(leaf: Any) -> Any:
        if type(leaf) is list:
            return [_map_nested_leaves(fn, item) for item in leaf]
        return fn(leaf)

    return map_leaves(map_leaf, element)


class _InputSnapshots:
    """The states of `source` between the buffered elements, by their position in the buffer."""

    def __init__(self, source: Stage, position: int) -> None:
        self._source = source
        self._first_position = position
        self._states = deque([self._take_snapshot()])

    def record_next(self, consumer_position: int) -> None:
        """Record the state after another element, and drop those that the consumer has passed."""
        self._states.append(self._take_snapshot())
        while self._first_position < consumer_position:
            self._states.popleft()
            self._first_position += 1

    def find_earliest(self, consumer_position: int) -> tuple[int, dict[str, Any] | None]:
        """Return the number of buffered elements that precede the earliest state, and that state.

        Only restored elements can precede it.
        """
        offset = consumer_position - self._first_position
        return max(0, -offset), self._states[max(0, offset)]

    def _take_snapshot(self) -> dict[str, Any] | None:
        source = self._source
        return source.take_snapshot() if isinstance(source, SnapshotStage) else None


class _TransferReader(BackgroundReader):
    def __init__(self, stage: PrefetchToDeviceStage) -> None:
        super().__init__(stage.input, stage.buffer)
        self._copier = stage.copier
        self._snapshots = stage.snapshots

    def store(self, element: Any) -> bool:
        self._snapshots.record_next(self.buffer.position)
        is_failure = type(element) is Failure
        return self.buffer.put(element if is_failure else self._copier.start_transfer(element))


class PrefetchToDeviceStage(PrefetchStage):
    plan: Any

    def start(self) -> None:
        super().start()
        self.copier = _DeviceCopier(self.plan.device)
        input_position = self.buffer.position + len(self.buffer.elements)
        self.snapshots = _InputSnapshots(self.input, input_position)

    def create_buffer(self) -> BoundedBuffer:
        return BoundedBuffer(self, max_count=self.plan.size, max_bytes=None)

    async def run_worker(self) -> None:
        await _TransferReader(self).run()

    def poll(self) -> Iterator[Any]:
        return map(self._get_device_element, super().poll())

    def _get_device_element(self, item: Any) -> Any:
        if item is PENDING:
            return PENDING
        if type(item) is not _Transfer:  # It was restored from a checkpoint.
            item = self.copier.start_transfer(item)
        return self.copier.finish_transfer(item)

    def save(self, writer: StateWriter) -> None:
        element_count, input_state = self.snapshots.find_earliest(self.buffer.position)
        if input_state is None:
            Stage.save(self, writer)  # Deferring the buffer would hold the device copies.
            return
        elements = deque(itertools.islice(self.get_buffered_elements(), element_count))
        for stage, state in (
            (self, self.get_state() | {"buffer": elements}),
            (self.input, input_state),
        ):
            for key, value in state.items():
                writer.write(stage.prefix, key, value)

    def get_state(self) -> dict[str, Any]:
        return super().get_state() | {"buffer": self.get_buffered_elements()}

    def get_buffered_elements(self) -> Collection[Any]:
        items = self.buffer.elements.copy()
        return deque(item.host_element if type(item) is _Transfer else item for item in items)
