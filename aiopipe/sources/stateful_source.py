"""Epoch handling for a re-iterable source that has `state_dict` and `load_state_dict`.

All such sources resume an epoch on the first `iter` after `load_state_dict`. They differ on any
other `iter`: some restart, some begin a new epoch, and some continue from their last position.
"""

import contextlib
import weakref
from collections.abc import AsyncIterable, AsyncIterator, Coroutine, Iterator
from typing import Any, NamedTuple

from aiopipe.checkpoint.codecs.core import Encoder
from aiopipe.elements.copying import snapshot
from aiopipe.errors import CheckpointError
from aiopipe.integrations.source_adapters import get_state_limitation, limit_state_to_one_epoch


class _EpochStart(NamedTuple):
    """An epoch whose iterator has been advanced once."""

    iterator: Any
    first_elements: list[Any]
    """The first element, or nothing if the epoch is empty."""
    state: Any

    def get_signature(self) -> Any:
        """Return a value that is equal for two epochs that start identically."""
        return len(self.first_elements), Encoder().encode(self.state)


class _Readers:
    latest: object = None


_readers: weakref.WeakValueDictionary[int, _Readers] = weakref.WeakValueDictionary()
"""The latest reader of each source, by its `id`. Several datasets may share one source."""


class StateOwnership:
    """Tracks whether a source's single state still describes one reader's epoch."""

    def __init__(self, source: Any) -> None:
        self._source = source
        self._token = object()
        self._readers = _readers.setdefault(id(source), _Readers())
        self._limitation: str | None = None
        self.is_started = False

    def start(self, state: Any) -> None:
        self._readers.latest = self._token
        self.is_started = True
        self._limitation = get_state_limitation(self._source, state)

    def record_read(self) -> None:
        if self._readers.latest is not self._token:
            self._limitation = self.get_limitation()
            self._readers.latest = self._token

    def get_limitation(self) -> str | None:
        """Return why the source's state cannot resume this epoch, or `None` if it can."""
        if self._limitation or self._readers.latest is self._token:
            return self._limitation
        return (
            "another pass has read it meanwhile, and it has one state for both; "
            "give each reader a source of its own"
        )


class EpochManager:
    """Starts each epoch as an uninterrupted run would."""

    def __init__(self, source: Any) -> None:
        self._source = source
        self._is_async = isinstance(source, AsyncIterable)
        self.previous_epoch_state: tuple[Any, bool] | None = None
        """The source's state after the previous epoch, and whether that epoch was exhausted."""
        self._needs_restore = False
        self._resumed_signature: Any = None

    def restore(self, state: Any, ended: bool) -> None:
        self.previous_epoch_state = (state, ended)
        self._needs_restore = True

    def begin(self, saved: list[Any], ownership: StateOwnership) -> Any:
        """Return an iterator over a new epoch, or over the rest of the one in `saved`."""
        iterate = self._iterate_async if self._is_async else self._iterate_sync
        return iterate(saved, ownership)

    def _iterate_sync(self, saved: list[Any], ownership: StateOwnership) -> Iterator[Any]:
        iterator, first_elements, state = _run_synchronously(self._open_epoch(saved))
        try:
            ownership.start(state)
            if first_elements:
                yield first_elements.pop()
                ownership.record_read()
                for element in iterator:
                    yield element
                    ownership.record_read()
        finally:
            _run_synchronously(self._close_iterator(iterator))

    async def _iterate_async(
        self, saved: list[Any], ownership: StateOwnership
    ) -> AsyncIterator[Any]:
        iterator, first_elements, state = await self._open_epoch(saved)
        try:
            ownership.start(state)
            if first_elements:
                yield first_elements.pop()
                ownership.record_read()
                async for element in iterator:
                    yield element
                    ownership.record_read()
        finally:
            await self._close_iterator(iterator)

    async def _open_epoch(self, saved: list[Any]) -> _EpochStart:
        if saved:
            start = await self._resume_epoch(saved[0])
        elif self._needs_restore and self.previous_epoch_state:
            start = await self._start_after(*self.previous_epoch_state)
        else:
            start = await self._start_epoch()
            if self._resumed_signature and start.get_signature() == self._resumed_signature:
                await self._close_iterator(start.iterator)
                raise CheckpointError(
                    f"this {type(self._source).__name__} begins a new pass where the checkpoint "
                    "was, so it would skip elements; a state given to its load_state_dict must "
                    "hold for one pass only"
                )
        self._needs_restore = False
        return start

    async def _resume_epoch(self, state: Any) -> _EpochStart:
        with limit_state_to_one_epoch(self._source, state):
            self._source.load_state_dict(snapshot(state))
            # A source that defers a loaded state may apply it again in every epoch.
            is_deferred = not self._has_state(state)
            start = await self._start_epoch()
        self._resumed_signature = start.get_signature() if is_deferred else None
        return start

    def _has_state(self, state: Any) -> bool:
        with contextlib.suppress(Exception):  # Some sources have no state before iteration.
            return bool(Encoder().encode(self._source.state_dict()) == Encoder().encode(state))
        return False

    async def _start_after(self, state: Any, ended: bool) -> _EpochStart:
        """Start the epoch after the one that stopped in `state`, probing how the source does so."""
        first_probe = await self._start_epoch()
        await self._close_iterator(first_probe.iterator)
        second_probe = await self._start_epoch()
        if (
            first_probe.first_elements
            and first_probe.get_signature() == second_probe.get_signature()
        ):
            # All epochs are identical.
            return second_probe
        await self._close_iterator(second_probe.iterator)
        resumed = await self._resume_epoch(first_probe.state)
        await self._close_iterator(resumed.iterator)
        continues_epoch = resumed.get_signature() == second_probe.get_signature()
        start = await self._resume_epoch(state)
        if not (first_probe.first_elements or second_probe.first_elements):
            # The epochs are empty, so none can skip elements.
            self._resumed_signature = None
        if continues_epoch or (ended and start.first_elements):
            return start
        await self._close_iterator(start.iterator)  # It was the remainder of the previous epoch.
        return await self._start_epoch()

    async def _start_epoch(self) -> _EpochStart:
        iterator: Any = aiter(self._source) if self._is_async else iter(self._source)
        first_elements = []
        try:
            with contextlib.suppress(StopIteration, StopAsyncIteration):
                first_elements.append(await anext(iterator) if self._is_async else next(iterator))
            return _EpochStart(iterator, first_elements, snapshot(self._source.state_dict()))
        except BaseException:
            await self._close_iterator(iterator)
            raise

    async def _close_iterator(self, iterator: Any) -> None:
        if self._is_async and hasattr(iterator, "aclose"):
            await iterator.aclose()
        elif hasattr(iterator, "close"):
            iterator.close()


def _run_synchronously(coroutine: Coroutine[Any, Any, Any]) -> Any:
    """Run a coroutine that never suspends, and return its result."""
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return stop.value
