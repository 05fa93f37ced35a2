"""The `on_commit` callback of `resumable` and the writers, and the `Commit` that it receives."""

import asyncio
import concurrent.futures
import functools
import inspect
from collections.abc import Callable
from typing import Any

from aiopipe.checkpoint import blob
from aiopipe.checkpoint.state import StateReader
from aiopipe.core.plan import Plan
from aiopipe.core.source_state import CLOSED_SOURCE_FIELD, SourceState
from aiopipe.core.validators import function, optional
from aiopipe.iteration.checkpointer import ROOT_PREFIX
from aiopipe.planning.tee_analysis import walk_unique

type OnCommit = Callable[[Commit], object]

_LOOP_CHECK_INTERVAL_SECONDS = 0.1


class Commit:
    """A checkpoint that has been stored durably. It is the argument of `on_commit`.

    Attributes:
        checkpoint: The stored checkpoint of the pipeline.
    """

    def __init__(self, plan: Plan, checkpoint: bytes) -> None:
        self.checkpoint = checkpoint
        self._plan = plan

    @functools.cached_property
    def source_states(self) -> list[Any]:
        """The stored cursor of each `unfold`, and `state_dict` of each iterable, left to right.

        Every message before such a state is either processed or buffered in the checkpoint, so it
        can be acknowledged. An item is `None` if its source has not started or has no state, and
        for an `unfold` after its last page: see `sources_ended`. Sources that are read by index,
        readers and inner datasets have no item.
        """
        return [source.state for source in self._sources]

    @functools.cached_property
    def sources_ended(self) -> list[bool]:
        """For each of `source_states`, whether the checkpoint covers the source to its end."""
        return [source.has_ended for source in self._sources]

    @functools.cached_property
    def user_state(self) -> dict[Any, Any]:
        """The `user_state` of the iterator when the checkpoint was taken."""
        user_state: dict[Any, Any] = self._reader.read(ROOT_PREFIX, "user_state", {})
        return user_state

    @functools.cached_property
    def _sources(self) -> list[SourceState]:
        return [
            read_state(self._reader, prefix) or self._read_closed_source(prefix)
            for prefix, plan in walk_unique(self._plan, ROOT_PREFIX)
            if (read_state := plan.get_properties().read_source_state)
        ]

    def _read_closed_source(self, prefix: str) -> SourceState:
        if f"{prefix}:{CLOSED_SOURCE_FIELD}" not in self._reader.state:
            return SourceState(None, False)
        return SourceState(*self._reader.read(prefix, CLOSED_SOURCE_FIELD))

    @functools.cached_property
    def _reader(self) -> StateReader:
        return StateReader(blob.unpack(self.checkpoint).state)


class CommitCallback:
    """Calls a sync or async `on_commit` on behalf of the thread that stores checkpoints.

    Args:
        name: The name of the parameter, for errors.
        on_commit: The user's function, or `None`.
        plan: The pipeline whose checkpoints are committed.
    """

    def __init__(self, name: str, on_commit: OnCommit | None, plan: Plan) -> None:
        self.loop: asyncio.AbstractEventLoop | None = None
        """The loop on which to call the function, or `None` under a plain `for`."""
        self._name = name
        self._on_commit = optional(function)(name, on_commit)
        self._plan = plan

    def notify(self, checkpoint: bytes) -> None:
        """Call the function, and block until it returns. Never call this on the thread of `loop`.

        Raises:
            Exception: The error that the function raised.
        """
        if self._on_commit is None:
            return
        commit = Commit(self._plan, checkpoint)
        if self.loop:
            self._call_on_loop(self.loop, commit)
        elif inspect.isawaitable(result := self._on_commit(commit)):
            if inspect.iscoroutine(result):
                result.close()
            raise TypeError(
                f"{self._name} must be a sync function under a plain `with`, got one that returns "
                f"a {type(result).__name__}; use `async with`"
            )

    def _call_on_loop(self, loop: asyncio.AbstractEventLoop, commit: Commit) -> None:
        # A call that the loop's shutdown prevents or cancels is repeated when the next run starts.
        if not loop.is_running():
            return
        future = asyncio.run_coroutine_threadsafe(self._await_result(commit), loop)
        while not concurrent.futures.wait([future], _LOOP_CHECK_INTERVAL_SECONDS).done:
            if loop.is_closed() or future.cancelled():
                return
        if not future.cancelled():
            future.result()

    async def _await_result(self, commit: Commit) -> None:
        if inspect.isawaitable(result := self._on_commit(commit)):
            await result
