"""Reused shared memory, through which a worker sends large buffers to its parent.

An arena is one anonymous file (`memfd_create`), which needs no space in /dev/shm and is freed when
its last mapping is gone. The worker allocates blocks in it, and the parent returns each block after
the last view of it is dropped. The file grows in extents of doubling size, so a parent that keeps
every batch needs only a few mappings, and no file descriptor for each batch.
"""

import collections
import ctypes
import mmap
import os
import sys
import threading
import weakref
from collections import deque
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_MFD_CLOEXEC = 1
_MIN_EXTENT_BYTES = 64 << 20  # Pages that are never written use no memory.
_MAX_FREE_BYTES = 256 << 20


class BlockAddress(NamedTuple):
    extent_offset: int
    extent_size: int
    offset: int
    """The offset of the block within its extent."""
    size: int
    """The number of bytes in use."""


def create_arena_file() -> int | None:
    """Return the descriptor of a new arena, or `None` if `memfd_create` is unavailable."""
    if sys.platform != "linux":
        return None
    # Python builds for old C libraries, such as uv's and conda's, lack `os.memfd_create`.
    memfd_create = getattr(ctypes.CDLL(None), "memfd_create", None)
    descriptor = memfd_create(b"aiopipe", _MFD_CLOEXEC) if memfd_create else -1
    return descriptor if descriptor >= 0 else None


def _get_capacity(size: int) -> int:
    """Round `size` up to a size class. There are four classes for each power of two."""
    step = max(mmap.PAGESIZE, 1 << max(0, size.bit_length() - 3))
    return -(-size // step) * step


class ArenaWriter:
    """The worker's side of an arena: it allocates and fills blocks."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._extents: dict[int, mmap.mmap] = {}
        self._unallocated = BlockAddress(0, 0, 0, 0)
        """The start of the unallocated part of the last extent."""
        self._free_blocks: dict[int, deque[BlockAddress]] = collections.defaultdict(deque)
        """By capacity. The most recently freed block is reused first."""
        self._resident_free_blocks: dict[BlockAddress, int] = {}
        """The capacity of each free block that has pages, least recently freed first."""
        self._resident_free_bytes = 0
        self._local_views = ArenaReader(descriptor)
        self._unsent_blocks: dict[int, BlockAddress] = {}
        """The blocks of `allocate_bytes` that the parent has not received, by memory address."""
        self._addresses: dict[BlockAddress, int] = {}
        self._shared_blocks: set[BlockAddress] = set()
        """The blocks that both processes have views of."""
        self._lock = threading.Lock()

    def allocate_bytes(self, size: int) -> NDArray[np.uint8]:
        """Return an uninitialized array that `share_buffer` sends without a copy."""
        with self._lock:
            for block in self._local_views.take_dropped_blocks():
                self._unsent_blocks.pop(self._addresses.pop(block), None)
                self._release_block(block)
            block = self._allocate_block(_get_capacity(size))._replace(size=size)
            view = self._local_views.create_view(block)
            self._unsent_blocks[view.ctypes.data] = block
            self._addresses[block] = view.ctypes.data
            return view

    def share_buffer(self, data: memoryview) -> BlockAddress:
        """Return a block with the bytes of `data`, of which the parent has no view yet."""
        address = np.frombuffer(data, np.uint8).ctypes.data
        with self._lock:
            block = self._unsent_blocks.pop(address, None)
            if block and block.size == data.nbytes:
                self._shared_blocks.add(block)
                return block
            block = self._allocate_block(_get_capacity(data.nbytes))._replace(size=data.nbytes)
        self._extents[block.extent_offset][block.offset : block.offset + block.size] = data
        return block

    def release_blocks(self, blocks: Iterable[BlockAddress]) -> None:
        """Record that the parent has dropped its views of `blocks`."""
        with self._lock:
            for block in blocks:
                self._release_block(block)

    def _release_block(self, block: BlockAddress) -> None:
        """Free `block` unless the other process has a view. Surplus blocks lose their pages."""
        if block in self._shared_blocks:
            self._shared_blocks.remove(block)
            return
        resident_blocks = self._resident_free_blocks
        capacity = _get_capacity(block.size)
        self._free_blocks[capacity].append(block)
        resident_blocks[block] = capacity
        self._resident_free_bytes += capacity
        while self._resident_free_bytes > _MAX_FREE_BYTES and len(resident_blocks) > 1:
            block = next(iter(resident_blocks))
            capacity = resident_blocks.pop(block)
            self._resident_free_bytes -= capacity
            self._extents[block.extent_offset].madvise(mmap.MADV_REMOVE, block.offset, capacity)

    def _allocate_block(self, capacity: int) -> BlockAddress:
        if free_blocks := self._free_blocks[capacity]:
            block = free_blocks.pop()
            self._resident_free_bytes -= self._resident_free_blocks.pop(block, 0)
            return block
        block = self._unallocated
        if block.offset + capacity > block.extent_size:
            file_size = block.extent_offset + block.extent_size
            extent_size = max(_MIN_EXTENT_BYTES, capacity, file_size)
            os.ftruncate(self._descriptor, file_size + extent_size)
            self._extents[file_size] = mmap.mmap(self._descriptor, extent_size, offset=file_size)
            block = BlockAddress(file_size, extent_size, 0, 0)
        self._unallocated = block._replace(offset=block.offset + capacity)
        return block


class ArenaReader:
    """Creates views of an arena's blocks, and records which ones are dropped."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._extents: dict[int, mmap.mmap] = {}
        self._views: dict[int, tuple[weakref.ref[Any], BlockAddress]] = {}
        self._dropped_views: deque[weakref.ref[Any]] = deque()

    def create_view(self, block: BlockAddress) -> NDArray[np.uint8]:
        """Return the bytes of `block`. Every array or tensor over them references the result."""
        extent = self._extents.get(block.extent_offset)
        if extent is None:
            extent = mmap.mmap(self._descriptor, block.extent_size, offset=block.extent_offset)
            self._extents[block.extent_offset] = extent
        view = np.frombuffer(extent, np.uint8, block.size, block.offset)
        # The callback is a single atomic call, so it is safe in a collection on any thread.
        reference = weakref.ref(view, self._dropped_views.append)
        self._views[id(reference)] = (reference, block)
        return view

    def take_dropped_blocks(self) -> list[BlockAddress]:
        """Return the blocks whose views were dropped since the last call."""
        references = [self._dropped_views.popleft() for _ in range(len(self._dropped_views))]
        return [self._views.pop(id(reference))[1] for reference in references]

    def close(self) -> None:
        """Close the file. Views stay valid, and each keeps its extent mapped."""
        os.close(self._descriptor)
        self._extents.clear()
