"""The dead letters of a running job, which are buffered until the commit that covers them."""

import re
from collections import deque
from collections.abc import Callable
from typing import Any

from aiopipe.elements.failure import add_note, get_failed_input, is_error_instance
from aiopipe.elements.redaction import redact_error_message, redact_text
from aiopipe.errors import LateError
from aiopipe.jobs.dead_letter import DeadLetter
from aiopipe.jobs.output import Output

# The note of `Stage.blame`. Its prefix can have input indices, as in `Iterator::Merge[0]::Map`.
_STAGE_NOTE = re.compile(r"in (.*?) \[(?:[^\[\]]|\[\d+\])*\](?:, at (.*)|$)", re.DOTALL)


class FailureLog:
    """Encodes failures on the event loop, and writes them to `output` on the writer thread."""

    def __init__(
        self, policy: DeadLetter, output: Output, get_record_count: Callable[[], int]
    ) -> None:
        self.output = output
        self.failure_count = 0
        """The number of failures in this run."""
        self.policy = policy
        self._get_record_count = get_record_count
        self._records: deque[Any] = deque()
        self._written_count = 0
        self._consecutive_errors: list[BaseException] = []
        self._record_count_at_failure = 0

    # On the event loop.

    def add_stage_failure(self, error: Exception) -> bool:
        """Like `add_failure`, for an error that a stage of the pipeline raised."""
        matches = filter(None, map(_STAGE_NOTE.match, getattr(error, "__notes__", ())))
        stage, position = next((match.groups() for match in matches), (None, None))
        return self.add_failure(error, get_failed_input(error), stage, position)

    def add_failure(
        self, error: Exception, element: Any, stage: str | None, position: str | None = None
    ) -> bool:
        """Buffer a dead letter. Return False if `error` must stop the job instead."""
        if not self.policy.matches_error(error):
            return False
        limit = self.policy.max_consecutive
        # A rerun would find the same elements late, so they cannot be an outage.
        if limit and not is_error_instance(error, (LateError,)):
            errors = self.get_consecutive_errors()
            errors.append(error)
            self._record_count_at_failure = self._get_record_count()
            if len(errors) >= limit:
                add_note(
                    error,
                    f"{len(errors)} consecutive elements failed (max_consecutive={limit}), so the "
                    "job stopped; they are not dead letters, and a rerun retries them",
                )
                return False
        description = f"{type(error).__name__}: {redact_error_message(error)}"
        if element is None and position:  # Nothing else identifies a line that cannot be parsed.
            description += f" (at {redact_text(position)})"
        letter = {"input": element, "error": description, "stage": stage}
        try:
            record, _ = self.output.encode(letter)
        except TypeError, ValueError:  # JSON cannot represent the input.
            record, _ = self.output.encode({**letter, "input": redact_text(repr(element))})
        self._records.append(record)
        self.failure_count += 1
        return True

    def get_consecutive_errors(self) -> list[BaseException]:
        """Return the errors since the latest record, which may belong to an outage."""
        if self._record_count_at_failure != self._get_record_count():
            self._consecutive_errors = []
        return self._consecutive_errors

    # On the writer thread.

    def append_failures(self, failure_count: int) -> int:
        """Stage the failures up to the first `failure_count`, and return how many were new."""
        records = [self._records.popleft() for _ in range(failure_count - self._written_count)]
        if records:
            self.output.append(records)
            self._written_count = failure_count
        return len(records)
