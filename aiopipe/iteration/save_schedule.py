"""The adaptive interval between checkpoints, which bounds their share of a pipeline's time."""

_TIME_FRACTION = 0.04  # It leaves a margin below 5% for the cost that is not measured.
_COST_DECAY = 0.75  # A save that found no change is cheap, and says little about the next.
_SECONDS_PER_ELEMENT = 1.5e-6  # The cost of saving a small buffered row.


class SaveSchedule:
    """Derives the interval from the measured cost of saves, and from the size of the state."""

    def __init__(self) -> None:
        self._cost_seconds = 0.0

    def record_cost(self, seconds: float) -> None:
        self._cost_seconds = max(seconds, _COST_DECAY * self._cost_seconds)

    def get_interval(self, element_count: int) -> float:
        """Return the minimum seconds between saves. `element_count` predicts a grown cost."""
        cost_seconds = max(self._cost_seconds, element_count * _SECONDS_PER_ELEMENT)
        return cost_seconds / _TIME_FRACTION
