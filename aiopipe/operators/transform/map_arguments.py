"""The arguments of `map` and its variants, which the sequential and concurrent stages share."""

from collections.abc import Callable, Hashable, Sequence
from concurrent import futures
from concurrent.futures import Executor
from typing import Any, Literal, TypedDict, cast

from aiopipe.core.bounded_buffer import DEFAULT_MAX_BYTES
from aiopipe.core.introspection import get_function_name, is_async
from aiopipe.core.plan import Plan, iter_plans
from aiopipe.core.properties import TuningOptions
from aiopipe.core.runtime import Runtime
from aiopipe.core.validators import argument, boolean, dataset, function, optional, positive
from aiopipe.execution.autotuner import Concurrency, check_concurrency
from aiopipe.execution.backends.dask import DaskClient, is_dask_client
from aiopipe.execution.call_policy import CallPolicy, ResultCache
from aiopipe.execution.rate_limit import (
    RateLimit,
    RateLimitGroup,
    check_duration,
    check_rate_limits,
)
from aiopipe.execution.retry import Retry, check_retry
from aiopipe.operators.cache.call_cache import (
    CallCache,
    check_call_cache,
    check_key_function,
)

type ExecutorSpec = Literal["thread", "process"] | Executor | DaskClient
type Rate = RateLimit | Sequence[RateLimit] | float


class MapOptions(TypedDict, total=False):
    """The keyword arguments of `map`, for `**options: Unpack[MapOptions]`."""

    concurrency: Concurrency | None
    ordered: bool
    executor: ExecutorSpec | None
    retry: int | Retry | None
    timeout: float | None
    rate: Rate | None
    max_ahead: int | None
    max_bytes: int
    cache: CallCache | None
    order_key: Callable[[Any], Hashable] | None


def _check_executor(name: str, value: Any) -> Any:
    # Accessing the class imports it, and some builds of Python lack it.
    if isinstance(value, Executor) and isinstance(
        value, getattr(futures, "InterpreterPoolExecutor", ())
    ):
        raise ValueError(
            f"{name} cannot be an InterpreterPoolExecutor, whose interpreters cannot import numpy "
            "and so aiopipe; use 'process'"
        )
    if isinstance(value, Executor) or (isinstance(value, str) and value in ("thread", "process")):
        return value
    if is_dask_client(value):
        return value
    error_type = ValueError if isinstance(value, str) else TypeError
    raise error_type(
        f"{name} must be 'thread', 'process' or a concurrent.futures.Executor, or a Dask client, "
        f"got {value!r:.100}"
    )


class MapArguments(Plan):
    """A variant overrides `get_callable`, and `get_element` if its input wraps the elements."""

    tuning_options = TuningOptions.CONCURRENCY | TuningOptions.EXECUTOR | TuningOptions.TIMEOUT

    input: Plan = argument(dataset)
    fn: Callable[..., Any] = argument(function)
    concurrency: Concurrency | None = argument(
        optional(check_concurrency), default=None, tuning=True
    )
    ordered: bool = argument(boolean, default=True)
    executor: ExecutorSpec | None = argument(optional(_check_executor), default=None, tuning=True)
    retry: Retry | int | None = argument(check_retry, default=None, tuning=True)
    timeout: float | None = argument(optional(check_duration), default=None, tuning=True)
    rate: RateLimitGroup | Rate | None = argument(
        optional(check_rate_limits), default=None, tuning=True
    )
    max_ahead: int | None = argument(optional(positive), default=None, tuning=True)
    max_bytes: int = argument(positive, default=DEFAULT_MAX_BYTES, tuning=True)
    cache: CallCache | None = argument(optional(check_call_cache), default=None, tuning=True)
    order_key: Callable[[Any], Hashable] | None = argument(
        optional(check_key_function), default=None
    )

    def get_fingerprint(self) -> dict[str, Any]:
        fingerprint = super().get_fingerprint()
        if self.order_key is None:  # Version 1 has no such entry.
            del fingerprint["order_key"]
        return fingerprint

    def validate_arguments(self) -> None:
        if (
            self.max_ahead
            and isinstance(self.concurrency, int)
            and self.max_ahead < self.concurrency
        ):
            raise ValueError(
                f"{self.method}: max_ahead must be at least concurrency ({self.concurrency}), "
                f"got {self.max_ahead}"
            )
        if self.order_key and self.timeout and not self._can_interrupt_calls():
            raise ValueError(
                f"{self.method}: order_key with timeout requires an `async def` function or "
                "executor='process', because a call on a thread keeps running after its timeout"
            )
        if self.cache and self.cache.version is not None:
            self._check_versioned_names()

    def _can_interrupt_calls(self) -> bool:
        return self.executor == "process" or (not self.executor and is_async(self.get_callable()))

    def _get_versioned_identity(self) -> tuple[object, ...] | None:
        if not self.cache:
            return None
        return self.cache.path, self.cache.version, self.name, get_function_name(self.fn)

    def _check_versioned_names(self) -> None:
        identity = self._get_versioned_identity()
        for plan in iter_plans(self.input):
            if (
                isinstance(plan, MapArguments)
                and plan._get_versioned_identity() == identity
                and plan.fn != self.fn
            ):
                raise ValueError(
                    f"{self.method}: two functions named {get_function_name(self.fn)} use "
                    f"{self.cache!r}, and would receive each other's results; give each a "
                    "CallCache with its own version"
                )

    def get_callable(self) -> Callable[[Any], Any]:
        """Return the function of one input. It must be picklable, and `is_async` must accept it."""
        return self.fn

    def get_local_callable(self) -> Callable[[Any], Any]:
        """Return an equivalent of `get_callable` that is neither pickled nor inspected."""
        return self.get_callable()

    def get_element(self, argument: Any) -> Any:
        """Return the user's element in an input, which `cost` and `on_error` receive."""
        return argument

    def create_call_policy(self, runtime: Runtime, **observers: Any) -> CallPolicy:
        """Return the policy of a new stage, which must close its `cache`."""
        retry = cast(Retry | None, self.retry)
        rate = cast(RateLimitGroup | None, self.rate)
        cache = self._open_cache(runtime)
        return CallPolicy(
            retry,
            self.timeout,
            rate,
            self.get_element,
            tracker=runtime.call_tracker,
            cache=cache,
            **observers,
        )

    def _open_cache(self, runtime: Runtime) -> ResultCache | None:
        if not self.cache:
            return None
        # `import aiopipe` does not load sqlite3.
        from aiopipe.operators.cache.cached_calls import CachedCalls

        return CachedCalls(self.cache, self.fn, self.name, self.get_element, runtime)
