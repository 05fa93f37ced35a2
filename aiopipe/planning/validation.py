"""Applying a validation rule to a pipeline, and to the inner datasets that it creates."""

import functools
import inspect
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from aiopipe.core.plan import Plan
from aiopipe.core.stage import Stage
from aiopipe.core.validators import argument
from aiopipe.elements.nested import DatasetBase

type Rule = Callable[[Plan], None]
"""Raises `ValueError` for an operator that it does not allow."""


def validate_plan(plan: Plan, rule: Rule, inner_rule: Rule | None = None) -> Plan:
    """Apply `rule` to every operator of a pipeline.

    Args:
        plan: The last operator of the pipeline.
        rule: The rule for its operators.
        inner_rule: The rule for the operators of inner datasets. It defaults to `rule`.

    Returns:
        The same pipeline, in which an inner dataset that violates the rule is a fatal error.

    Raises:
        ValueError: If an operator violates `rule`.
    """
    rule(plan)
    inputs = [validate_plan(source, rule, inner_rule) for source in plan.get_inputs()]
    if field := plan.get_properties().inner_function_field:
        function = _ValidatingFunction(plan.get_arguments()[field])
        function.rule = inner_rule or rule
        return plan.replace_inputs(inputs, **{field: function})
    return plan if inputs == plan.get_inputs() else plan.replace_inputs(inputs)


class _ValidatingFunction(functools.partial[Any]):
    """A `partial`, so that it has the name of the wrapped function and is async if that is."""

    rule: Rule

    def __call__(self, element: Any, /) -> Any:
        result = super().__call__(element)
        if inspect.isawaitable(result):
            return self._validate_awaitable(result)
        return self._validate_result(result)

    async def _validate_awaitable(self, result: Awaitable[Any]) -> Any:
        return self._validate_result(await result)

    def _validate_result(self, result: Any) -> Any:
        if not isinstance(result, DatasetBase):
            return result
        try:
            plan = validate_plan(result._plan, self.rule)
        except ValueError as error:
            plan = InvalidPlan(str(error))  # `ignore_errors` would drop an error raised here.
        return result if plan is result._plan else type(result)(plan)  # type: ignore[call-arg]


class InvalidPlan(Plan):
    """The replacement of an invalid inner dataset. Reading it is a fatal error."""

    name = graph_name = "Refusal"

    reason: str = argument()

    def stage(self) -> type[Stage]:
        return InvalidPlanStage


class InvalidPlanStage(Stage):
    def poll(self) -> Iterator[Any]:
        raise self.set_fatal_error(ValueError(self.plan.reason))
