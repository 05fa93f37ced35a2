"""The change rules of in-memory sources, to which rows may be appended between two runs."""

from typing import Any

from aiopipe.checkpoint.state import StateReader
from aiopipe.core.change_rules import NO_EFFECT, ChangeRules, Effect, SavedOperator
from aiopipe.core.plan import Plan
from aiopipe.sources.data_checksum import DataChecksums


class Appendable:
    """The opt-in protocol of a source whose fingerprint has the keys `length` and `content`."""

    def truncate_rows(self, length: int) -> Plan | None:
        """Return this source over its first `length` rows, or `None` if it cannot be sliced."""
        raise NotImplementedError


class _AppendedRowsRules(ChangeRules):
    def adapt_state(self, operator: SavedOperator) -> Effect:
        if not operator.has_other_identity:
            return NO_EFFECT
        saved_length: Any = operator.saved_identity.get("length")
        length = operator.plan.cardinality()
        if type(saved_length) is not int or saved_length >= length:
            raise operator.create_error(
                f"has {length} rows and had {saved_length}; rows may be appended, but not edited "
                "or removed"
            )
        saved_plan = operator.plan.truncate_rows(saved_length)
        if saved_plan is None:
            raise operator.create_error("cannot be sliced, so its first rows cannot be verified")
        if saved_plan.get_fingerprint() != operator.saved_identity:
            raise operator.create_error(f"has other values in its first {saved_length} rows")
        checksums = DataChecksums(saved_plan, operator.prefix.rpartition("::")[0])
        checksums.verify(StateReader(operator.state))
        checksums.discard_records(operator.state)
        return _create_effect(operator, saved_length)


class _RangeRules(ChangeRules):
    def adapt_state(self, operator: SavedOperator) -> Effect:
        if not operator.has_other_identity:
            return NO_EFFECT
        plan = operator.plan
        saved_stop = operator.saved_identity.get("stop")
        if type(saved_stop) is not int or (plan.stop - saved_stop) * plan.step < 0:
            raise operator.create_error(f"ends before the saved stop={saved_stop!r}")
        return _create_effect(operator, len(range(plan.start, saved_stop, plan.step)))


def _create_effect(operator: SavedOperator, saved_length: int) -> Effect:
    position = operator.require_field("position", 0)
    return Effect(is_extended=True, may_have_ended=position >= saved_length)


APPENDED_ROWS_RULES = _AppendedRowsRules(changeable_keys=("length", "content"))
RANGE_RULES = _RangeRules(changeable_keys=("stop",))
