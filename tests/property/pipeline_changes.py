"""Random changes that `allow_changes` accepts, and that leave the model's outcomes as they are."""

import asyncio
import random
import re

import aiopipe as ap
from aiopipe.operators.transform.random_map import AttachSeeds

EXPECTED_REJECTION = re.compile(
    "reads its input by index|identifies elements by their indices|it is ambiguous"
)
"""The reasons for which a restore may reject these changes."""


class _NeverRaised(Exception):
    pass


def return_argument(element):
    return element


async def return_argument_later(element):
    await asyncio.sleep(0)
    return element


async def accept_element(_):
    await asyncio.sleep(0)
    return True


_INSERTIONS = [
    lambda dataset: dataset.prefetch(3),
    lambda dataset: dataset.throttle(1e9),
    lambda dataset: dataset.map(return_argument),
    lambda dataset: dataset.map(return_argument_later, concurrency=3),
    lambda dataset: dataset.filter(accept_element),
    lambda dataset: dataset.ignore_errors(_NeverRaised, deterministic=True),
]


def insert_random_stages(dataset, seed):
    """Return `dataset` with stages after random operators, or unchanged if `seed` is `None`.

    Raises:
        ValueError: If an operator does not accept its new input.
    """
    rng = random.Random(seed)

    def rebuild_plan(plan):
        inputs = list(map(rebuild_plan, plan.get_inputs()))
        if inputs != plan.get_inputs():
            plan = plan.replace_inputs(inputs)
        # These operators are the first half of one public method.
        if isinstance(plan, AttachSeeds) or plan.name == "ListFiles" or rng.random() < 0.7:
            return plan
        return rng.choice(_INSERTIONS)(ap.Dataset(plan))._plan

    return dataset if seed is None else ap.Dataset(rebuild_plan(dataset._plan))
