"""The base of `progress` and `throttle`, which act on every element of their input."""

from typing import Any

from aiopipe.core.cardinality import Cardinality
from aiopipe.core.plan import Plan

FORWARDING_KEY = "forwards_indices"


class ObservingPlan(Plan):
    """An operator that yields its input unchanged, and normally blocks index push-down.

    A subclass has the fields `input` and `forwards_indices`. A restore sets the latter if the
    operator was added before a consumer whose saved position relies on push-down.
    """

    def cardinality(self) -> Cardinality:
        return self.get_inputs()[0].cardinality()

    def element_spec(self) -> Any:
        return self.get_inputs()[0].element_spec()

    def get_fingerprint(self) -> dict[str, Any]:
        fingerprint = super().get_fingerprint()
        if not fingerprint[FORWARDING_KEY]:
            del fingerprint[FORWARDING_KEY]  # Version 1 has no such entry.
        return fingerprint
