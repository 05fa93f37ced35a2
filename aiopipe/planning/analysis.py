"""Static analysis: properties of a whole pipeline, derived from those of its operators."""

from typing import Any

from aiopipe.core.cardinality import INFINITE
from aiopipe.core.plan import AccessLevel, Plan
from aiopipe.core.properties import ElementErrors, Order, Termination
from aiopipe.elements.padding import Padder
from aiopipe.elements.sequences import sequence_length
from aiopipe.elements.stacking import as_windows, stack

_BUILT_IN_FUNCTIONS = (list, stack, as_windows, sequence_length)


def get_nondeterminism_reason(plan: Plan, order: Order) -> str | None:
    """Return why `plan`, which declares `order`, can yield other indices in another iteration.

    The reason continues a sentence whose subject is the operator. Seeds are validated separately.
    """
    match order:
        case Order.ARRIVAL:
            return "yields elements as they arrive"
        case Order.CLOCK:
            return "depends on the clock (max_wait, idle_timeout or ttl)"
        case Order.ERRORS if any(map(_can_raise_user_errors, plan.get_inputs())):
            return (
                "may drop an element in one iteration and not in another "
                "(pass deterministic=True if the same elements always fail)"
            )
    return None


def _can_raise_user_errors(plan: Plan) -> bool:
    """Return whether an element of `plan` can fail in the user's code."""
    inputs = plan.get_inputs()
    match plan.get_properties().element_errors:
        case ElementErrors.RAISED:
            return True
        case ElementErrors.SUPPRESSED:
            return False
        # An error in the function of a source is fatal, so it is never dropped.
        case ElementErrors.FROM_FUNCTIONS if inputs:
            if any(map(_is_user_function, plan.get_arguments().values())):
                return True
    return any(map(_can_raise_user_errors, inputs))


def _is_user_function(value: Any) -> bool:
    if not callable(value) or isinstance(value, Padder):
        return False
    return all(value is not function for function in _BUILT_IN_FUNCTIONS)


def get_element_inputs(plan: Plan) -> list[Plan]:
    """Return the inputs whose elements can be output elements of `plan`."""
    declared_inputs = plan.get_properties().element_inputs
    return plan.get_inputs() if declared_inputs is None else list(declared_inputs)


def is_declared_infinite(plan: Plan) -> bool:
    """Return whether `plan` can end only because the input of an infinite `repeat` is empty."""
    if not plan.get_inputs():
        return plan.cardinality() is INFINITE
    match plan.get_properties().termination:
        case Termination.NEVER:
            return True
        case Termination.EARLY:
            return False
        case Termination.ANY_INPUT:
            return all(map(is_declared_infinite, plan.get_inputs()))
        case Termination.ALL_INPUTS:
            return any(map(is_declared_infinite, get_element_inputs(plan)))


def find_access_blocker(access: AccessLevel, plan: Plan) -> Plan:
    """Return the operator at which the pipeline that ends in `plan` falls below `access`."""
    for source in plan.get_inputs():
        if source.get_access_level() < access:
            return find_access_blocker(access, source)
    return plan
