"""Leases: the lifetime of a resource that the iterators of a dataset share, such as its workers.

The plan itself cannot own the resource. Closed stages reference their plans and are in reference
cycles, so a plan can outlive its dataset until a garbage collection. Only datasets, iterators and
open stages hold a lease, and the resource's finalizer is attached to it.
"""

import weakref

from aiopipe.core.plan import Plan, iter_plans


class Lease:
    """A token that is alive while some dataset or iterator contains its plan."""

    __slots__ = ("__weakref__",)


_leased_plans: weakref.WeakKeyDictionary[Plan, weakref.WeakValueDictionary[None, Lease]]
_leased_plans = weakref.WeakKeyDictionary()


def register_leased_plan(plan: Plan) -> None:
    """Declare that `plan` has a resource. Call it before any dataset contains `plan`."""
    _leased_plans[plan] = weakref.WeakValueDictionary()


def acquire_lease(plan: Plan) -> Lease:
    """Return the lease of a registered `plan`, which is new if the previous one was dropped."""
    return _leased_plans[plan].setdefault(None, Lease())


def acquire_leases(root: Plan) -> tuple[Lease, ...]:
    """Return the leases of all registered plans in the pipeline `root`."""
    if not _leased_plans:
        return ()
    return tuple(acquire_lease(plan) for plan in iter_plans(root) if plan in _leased_plans)
