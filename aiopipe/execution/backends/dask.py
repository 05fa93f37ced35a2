"""A Dask client wrapper, and the execution backend of `map(executor=client)`.

Values are sent as opaque pickles. Otherwise Dask would search them for keys and tasks, and would
lose an error that it cannot unpickle.
"""

import asyncio
import concurrent.futures
import functools
import pickle
import sys
from collections.abc import Callable, Coroutine
from typing import Any, Protocol

from aiopipe.core.call import is_cancelling
from aiopipe.core.driver import FatalStreamError
from aiopipe.core.loop_thread import HELD_LOOPS
from aiopipe.elements.failure import Failure
from aiopipe.execution.backends.base import RemoteBackend
from aiopipe.execution.backends.process import WorkerDied
from aiopipe.execution.remote_call import (
    ChunkResult,
    PicklableError,
    RemoteFunction,
    dumps,
    run_chunk,
)

WORKER_POLL_INTERVAL_SECONDS = 1.0
"""The interval at which the cluster's list of workers is polled."""


class DaskClient(Protocol):
    """The structural type of `distributed.Client`, for type checking without Dask installed."""

    def nthreads(self) -> Any: ...


def is_dask_client(value: object) -> bool:
    distributed = sys.modules.get("distributed")  # No client exists before this import.
    return distributed is not None and isinstance(value, distributed.Client)


class DaskCluster:
    """A `distributed.Client`, sync or async, for use from any event loop."""

    def __init__(self, client: Any) -> None:
        self._client = client

    async def get_thread_counts(self) -> dict[str, int]:
        """Return the thread count of each worker, by address."""
        thread_counts: dict[str, int] = await self._run_on_client_loop(
            _get_thread_counts, self._client
        )
        return thread_counts

    def submit(self, fn: Callable[..., Any], *arguments: Any, worker: str | None = None) -> Any:
        """Return a Dask future that is never shared with an equal call. The caller releases it."""
        return self._client.submit(fn, *arguments, pure=False, workers=worker)

    async def call[T](self, fn: Callable[..., T], *arguments: Any, worker: str | None = None) -> T:
        """Run `fn(*arguments)` on any worker, or on `worker`, whose loss raises `WorkerDied`."""
        result: T = await self._run_on_client_loop(self._submit_call, fn, arguments, worker)
        return result

    async def _submit_call(self, fn: Callable[..., Any], arguments: Any, worker: str | None) -> Any:
        future = self.submit(fn, *arguments, worker=worker)
        result = asyncio.ensure_future(future.result())
        result.add_done_callback(lambda _: result.cancelled() or result.exception())
        try:
            while not (await asyncio.wait([result], timeout=WORKER_POLL_INTERVAL_SECONDS))[0]:
                if worker and not await self._client.nthreads([worker]):
                    raise WorkerDied(f"the worker at {worker} has left the cluster")
            return result.result()
        finally:
            # A client fetches results together, so cancelling `result` would cancel other fetches.
            # Releasing the future ends the wait.
            if future.status == "finished" and not result.done():
                await asyncio.wait([result], timeout=WORKER_POLL_INTERVAL_SECONDS)
            future.release()
            if not result.done():
                await asyncio.wait([result], timeout=WORKER_POLL_INTERVAL_SECONDS)

    async def _run_on_client_loop[T](
        self, work: Callable[..., Coroutine[Any, Any, T]], *args: Any
    ) -> T:
        self._check_open()
        if self._client.loop is None or self._client.status == "newly-created":
            raise RuntimeError("the Dask client has not been started; await it first")
        loop = self._client.loop.asyncio_loop
        if loop in HELD_LOOPS.get():
            raise RuntimeError(
                "a plain `for` blocks the event loop of this async Dask client; use `async for`"
            )
        try:
            if loop is asyncio.get_running_loop():
                return await work(*args)
            return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work(*args), loop))
        except asyncio.CancelledError, concurrent.futures.CancelledError:
            if is_cancelling():
                raise
            raise RuntimeError("the Dask client was closed, or cancelled a task") from None
        except Exception:
            self._check_open()  # This error is more informative than the broken connection.
            raise

    def _check_open(self) -> None:
        if self._client.status in ("closing", "closed"):
            raise RuntimeError("the Dask client is closed")


async def _get_thread_counts(client: Any) -> Any:
    return await client.nthreads()


class DaskBackend(RemoteBackend):
    """The backend that all workers of a pool share. Dask schedules each chunk."""

    target_chunk_seconds = 0.1  # The scheduler takes several milliseconds per task.

    def __init__(self, fn: Callable[[Any], Any], client: Any) -> None:
        super().__init__(fn)
        self.cluster = DaskCluster(client)
        self._serial_lock = asyncio.Lock()

    async def track_cluster_size(self, set_concurrency: Callable[[int], None]) -> None:
        """Keep the concurrency at two chunks per cluster thread: one running, one in transit."""
        while True:
            set_concurrency(2 * max(1, sum((await self.cluster.get_thread_counts()).values())))
            await asyncio.sleep(WORKER_POLL_INTERVAL_SECONDS)

    @functools.cached_property
    def _pickled_fn(self) -> bytes:
        return dumps(RemoteFunction(self.fn))

    async def send_chunk(self, arguments: list[Any]) -> ChunkResult:
        from distributed import KilledWorker

        pickled = dumps(arguments)
        try:
            reply = await self._submit_chunk(pickled)
        except KilledWorker:
            if len(arguments) > 1:
                raise
            # Dask fails every task of a killed worker, so rerun them serially to find the cause.
            async with self._serial_lock:
                reply = await self._submit_chunk(pickled)
        result = pickle.loads(reply)
        if type(result) is PicklableError:
            raise result.error
        return result  # type: ignore[no-any-return]

    async def _submit_chunk(self, arguments: bytes) -> bytes:
        from distributed import KilledWorker

        try:
            return await self.cluster.call(aiopipe_map, self._pickled_fn, arguments)
        except KilledWorker:
            raise
        except Exception as error:
            error.add_note("the function could not be run on the Dask cluster")
            raise FatalStreamError(Failure(error)) from None


def aiopipe_map(pickled_fn: bytes, arguments: bytes) -> bytes:
    """Run one chunk. Dask's dashboard shows the name of this function."""
    fn = pickle.loads(pickled_fn)
    try:
        return dumps(run_chunk(fn, pickle.loads(arguments), 3 * DaskBackend.target_chunk_seconds))
    except Exception as error:
        error.add_note("raised while sending a value to or from a Dask worker")
        return dumps(PicklableError(error))
