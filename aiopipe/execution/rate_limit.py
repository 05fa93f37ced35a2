"""Sliding-window-log rate limiters, with a FIFO queue of waiters.

A call is charged when it starts, never in advance, so a late wake-up cannot cause a burst and a
cancelled wait uses no capacity. A call that is sent to a thread reserves capacity first, and is
charged on that thread.
"""

import asyncio
import bisect
import contextlib
import inspect
import itertools
import math
import numbers
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple

from aiopipe.core.introspection import get_function_name, is_async
from aiopipe.core.notifier import Notifier
from aiopipe.core.plan_arguments import DisplayedOptions
from aiopipe.core.validators import function, optional, seconds

_LOCK = threading.RLock()  # Shared, so that several limits are charged atomically.
_TICKETS = itertools.count()
_MIN_SLEEP_SECONDS = 1e-6  # A shorter sleep might not advance the clock.
_ROUNDING_TOLERANCE = 1 + 1e-12  # Ten costs of 0.1 fit in a limit of 1.
_ESTIMATE_DECAY = 0.98  # The ratio of actual to estimated cost follows about the last 50 calls.


class _Waiter(NamedTuple):
    ticket: int
    notifier: Notifier


class _Charge:
    __slots__ = ("cost", "expiry_time")

    def __init__(self, expiry_time: float, cost: float) -> None:
        self.expiry_time = expiry_time
        self.cost = cost


class RateLimit:
    """A sliding-window rate limit on calls, or on their total cost.

    Every attempt is charged. Stages that are given the same object share the limit, on any thread
    or event loop of one process, and are served in order of arrival. Pass a list as `rate=` to
    apply several limits. Charges are not saved in checkpoints.

    When a call fails with HTTP 429 and a Retry-After, no call that shares the limit starts until
    that time has passed.

    Args:
        limit: The maximum number of calls, or the maximum total cost, in any window.
        per: The length of the window in seconds.
        cost: A sync or async function that returns the cost of an element. By default, each call
            costs 1.
        actual_cost: A sync function that returns the cost of a call from its result, such as the
            tokens that a response reports. It replaces the estimate of `cost`. While results cost
            more than their estimates, the estimates of later calls are scaled up to match.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: `limit` or `per` is not positive and finite, or `limit` is below 1 without
            `cost`.

    >>> requests = ap.RateLimit(600, per=60)
    >>> tokens = ap.RateLimit(90_000, per=60, cost=len)
    >>> list(ap.from_iterable(["one", "two"]).map(str.upper, rate=[requests, tokens]))
    ['ONE', 'TWO']
    """

    def __init__(
        self,
        limit: float,
        per: float = 1.0,
        *,
        cost: Callable[[Any], Awaitable[float] | float] | None = None,
        actual_cost: Callable[[Any], float] | None = None,
    ) -> None:
        self.limit = _check_amount("RateLimit: limit", limit)
        self.per = check_duration("RateLimit: per", per)
        self.cost = optional(function)("RateLimit: cost", cost)
        self.actual_cost = optional(function)("RateLimit: actual_cost", actual_cost)
        if actual_cost and is_async(actual_cost):
            raise TypeError(f"RateLimit: actual_cost must not be async, got {actual_cost!r:.100}")
        if self.limit == 0 or (cost is None and self.limit < 1):
            raise ValueError(
                f"RateLimit: limit must be {'above 0' if cost else 'at least 1'}, got {limit}; "
                "for a slower rate, increase per"
            )
        self._charges: deque[_Charge] = deque()
        self._used_capacity = 0.0
        self._reserved: list[float] = []
        self._waiters: list[_Waiter] = []
        self._paused_until = -math.inf
        # Exponentially weighted sums over the corrected calls.
        self._estimated_total = 0.0
        self._actual_total = 0.0

    def __repr__(self) -> str:
        cost = f", cost={get_function_name(self.cost)}" if self.cost else ""
        if self.actual_cost:
            cost += f", actual_cost={get_function_name(self.actual_cost)}"
        return f"RateLimit({self.limit:.12g}, per={self.per:g}{cost})"

    async def _compute_cost(self, element: Any) -> float:
        if self.cost is None:
            return 1
        cost = self.cost(element)
        if inspect.isawaitable(cost):
            cost = await cost
        amount = self._check_cost("an element", cost)
        if amount > self.limit:
            raise ValueError(f"{self!r}: an element costs {cost}, more than the whole limit")
        return amount

    def _check_cost(self, subject: str, cost: Any) -> float:
        # It runs for every call, and formatting the name is the slowest part of the check.
        if type(cost) in (int, float) and 0 <= cost < math.inf:
            return float(cost)
        return _check_amount(f"{self!r}: the cost of {subject}", cost)

    def _get_delay(self, cost: float, ticket: float, now: float) -> float:
        """Return the seconds until `cost` fits, or infinity while an earlier ticket waits."""
        if self._waiters and self._waiters[0].ticket < ticket:
            return math.inf
        if now < self._paused_until:
            return self._paused_until - now
        charges = self._charges
        while charges and charges[0].expiry_time <= now:
            self._used_capacity -= charges.popleft().cost
        if not charges:
            self._used_capacity = 0.0
        excess = self._used_capacity + cost - self.limit * _ROUNDING_TOLERANCE
        available_time = now
        if self._reserved:
            excess += sum(self._reserved)
        if excess <= 0:
            return 0
        for charge in charges:
            excess -= charge.cost
            available_time = max(available_time, charge.expiry_time)
            if excess <= 0:
                break
        # A reservation expires no sooner than one window from now.
        return self.per if excess > 0 and self._reserved else available_time - now

    def _scale_estimate(self, estimate: float) -> float:
        """Return the capacity to reserve. Low estimates would overshoot by all calls in flight."""
        if self._actual_total > self._estimated_total > 0:
            return min(self.limit, estimate * self._actual_total / self._estimated_total)
        return estimate

    def _charge_cost(self, cost: float, now: float) -> _Charge:
        charge = _Charge(now + self.per, cost)
        if cost or self.actual_cost:
            self._charges.append(charge)
            self._used_capacity += cost
        return charge

    def _correct_charge(self, charge: _Charge, estimate: float, cost: float, now: float) -> None:
        self._estimated_total = _ESTIMATE_DECAY * self._estimated_total + estimate
        self._actual_total = _ESTIMATE_DECAY * self._actual_total + cost
        if charge.expiry_time > now:
            self._used_capacity += cost - charge.cost
            charge.cost = cost
        elif cost > charge.cost:  # The call outlasted its window, so the excess goes in this one.
            self._charge_cost(cost - charge.cost, now)
        if self._waiters:
            self._waiters[0].notifier.notify_all()

    def _remove_waiter(self, waiter: _Waiter) -> None:
        with _LOCK:
            self._waiters.remove(waiter)
            if self._waiters:
                self._waiters[0].notifier.notify_all()

    async def _wait_for_wakeup(self, waiter: _Waiter, delay: float) -> None:
        if delay == math.inf:
            await waiter.notifier.wait_until(lambda: self._waiters[0] is waiter)
        elif self.actual_cost:  # A correction may free capacity sooner.
            actual_total = self._actual_total
            used_capacity = self._used_capacity
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(max(delay, _MIN_SLEEP_SECONDS)):
                    await waiter.notifier.wait_until(
                        lambda: (
                            self._used_capacity < used_capacity
                            or self._actual_total != actual_total
                        )
                    )
        else:
            await asyncio.sleep(max(delay, _MIN_SLEEP_SECONDS))


class Reservation:
    """The capacity that one attempt holds in several limits. Every method is thread-safe."""

    __slots__ = ("_charges", "_clock", "_costs", "_estimates", "_limits")

    def __init__(
        self,
        limits: Sequence[RateLimit],
        estimates: list[float],
        costs: list[float],
        clock: Callable[[], float],
    ) -> None:
        self._limits = limits
        self._estimates = estimates
        self._costs = costs
        self._clock = clock
        self._charges: list[_Charge] = []
        for limit, cost in zip(limits, costs, strict=True):
            limit._reserved.append(cost)

    def charge(self) -> None:
        """Start the window of the reserved costs, unless it has been started."""
        with _LOCK:
            if not self._charges:
                for limit, cost in zip(self._limits, self._costs, strict=True):
                    limit._reserved.remove(cost)
                    self._charges.append(limit._charge_cost(cost, self._clock()))

    def correct_charges(self, result: Any) -> None:
        """Apply each limit's `actual_cost` to `result`. An error of that function propagates."""
        for index, limit in enumerate(self._limits):
            if limit.actual_cost:
                cost = limit._check_cost("a result", limit.actual_cost(result))
                with _LOCK:
                    charge = self._charges[index]
                    limit._correct_charge(charge, self._estimates[index], cost, self._clock())

    def pause_limits(self, delay: float) -> None:
        """Start no call under these limits for `delay` seconds."""
        with _LOCK:
            for limit in self._limits:
                limit._paused_until = max(limit._paused_until, self._clock() + delay)


class RateLimitGroup(DisplayedOptions):
    """The rate limits of one stage. They are charged atomically, when all have capacity."""

    def __init__(self, limits: Sequence[RateLimit]) -> None:
        self.limits = tuple(dict.fromkeys(limits))
        self._has_costs = any(limit.cost for limit in limits)
        self.has_actual_costs = any(limit.actual_cost for limit in limits)

    def __repr__(self) -> str:
        return repr(self.limits[0] if len(self.limits) == 1 else list(self.limits))

    def try_charge(self, clock: Callable[[], float]) -> bool:
        """Charge one call and return true, unless that requires a wait or a `cost` function."""
        if self._has_costs:
            return False
        with _LOCK:
            now = clock()
            for limit in self.limits:
                # With a float, the arithmetic on capacities takes CPython's fast path.
                if limit._get_delay(1.0, math.inf, now):
                    return False
            for limit in self.limits:
                limit._charge_cost(1.0, now)
        return True

    async def acquire(self, element: Any) -> None:
        """Wait until every limit has capacity for `element`, and charge it."""
        await self.charge(await self.compute_costs(element))

    async def compute_costs(self, element: Any) -> list[float]:
        return [await limit._compute_cost(element) for limit in self.limits]

    def _scale_estimates(self, estimates: list[float]) -> list[float]:
        return list(map(RateLimit._scale_estimate, self.limits, estimates, strict=True))

    async def charge(self, estimates: list[float]) -> Reservation:
        reservation = await self.reserve(estimates)
        reservation.charge()
        return reservation

    async def reserve(self, estimates: list[float]) -> Reservation:
        """Wait until every limit has capacity, and reserve it. The caller must charge it.

        The caller queues only at the limit with the longest delay, so it does not block the others.
        """
        clock = asyncio.get_running_loop().time
        waiter = _Waiter(next(_TICKETS), Notifier())
        with contextlib.ExitStack() as queued:
            while True:
                with _LOCK:
                    now = clock()
                    costs = self._scale_estimates(estimates) if self.has_actual_costs else estimates
                    delays = [
                        limit._get_delay(cost, waiter.ticket, now)
                        for limit, cost in zip(self.limits, costs, strict=True)
                    ]
                    delay = max(delays)
                    if not delay:
                        return Reservation(self.limits, estimates, costs, clock)
                    queued.close()
                    slowest = self.limits[delays.index(delay)]
                    bisect.insort(slowest._waiters, waiter)
                    queued.callback(slowest._remove_waiter, waiter)
                await slowest._wait_for_wakeup(waiter, delay)


def check_rate_limits(name: str, value: Any) -> RateLimitGroup:
    """Validate `rate=`: a `RateLimit`, a list of them, or a number of calls per second."""
    if isinstance(value, RateLimitGroup):
        return value
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        rate = float(value)
        if not 0 < rate < math.inf:
            raise ValueError(f"{name} must be a finite number above 0, got {value}")
        call_count = max(1, math.floor(rate))
        return RateLimitGroup([RateLimit(call_count, per=call_count / rate)])
    limits = value if isinstance(value, list | tuple) else [value]
    if not limits or not all(isinstance(limit, RateLimit) for limit in limits):
        raise TypeError(
            f"{name} must be a RateLimit, a list of them or a number per second, got {value!r:.100}"
        )
    return RateLimitGroup(limits)


def check_duration(name: str, value: Any) -> float:
    """Validate a positive, finite number of seconds."""
    duration = seconds(name, value)
    if not duration:
        raise ValueError(f"{name} must be above 0 seconds, got {value}")
    return duration


def _check_amount(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, got {value!r:.100}")
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} must be finite and not negative, got {value}")
    return float(value)
