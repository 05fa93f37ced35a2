"""Operators of the user's own, beyond the examples in docs/extending.md."""

import pytest

import aiopipe as ap
from aiopipe.extend import PENDING, Plan, Stage, argument, checks, saved


class Balance(Plan):
    input: Plan = argument(checks.dataset)

    def stage(self):
        return BalanceStage


class BalanceStage(Stage):
    total: int = saved(0)
    history: dict = saved({"amounts": []})

    def poll(self):
        for amount in self.input.poll():
            if amount is PENDING:
                yield PENDING
                continue
            self.total += amount
            self.history["amounts"].append(amount)
            yield self.total, len(self.history["amounts"])


def test_each_iterator_has_its_own_copy_of_a_nested_field():
    ds = ap.Dataset(Balance(ap.range(1, 3)))
    assert list(ds) == list(ds) == [(1, 1), (3, 2)]


@pytest.mark.parametrize("amount", [-1, 0.5])
def test_unrestorable_field_is_rejected_on_save(amount):
    iterator = ap.Dataset(Balance(ap.from_iterable([amount]))).iterator()
    next(iterator)
    with pytest.raises(ap.CheckpointError, match=r"total of Iterator::Balance.*saved\(None\)"):
        iterator.checkpoint()


async def test_operator_that_drops_pending_raises(monkeypatch):
    monkeypatch.setattr(
        BalanceStage, "poll", lambda self: (x for x in self.input.poll() if x is not PENDING)
    )
    with pytest.raises(RuntimeError, match="does not pass PENDING on"):
        await ap.Dataset(Balance(ap.range(3).prefetch(1))).collect()


def test_argument_cannot_be_given_twice():
    with pytest.raises(TypeError, match="balance takes"):
        Balance(ap.range(1), input=ap.range(2))
