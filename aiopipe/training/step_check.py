"""Detection of ranks whose passes have unequal lengths, which would hang a collective operation.

A collective cannot detect it, since a rank with more batches is already in the model's. So the
ranks share one key for each pass in the process group's store. It has the highest step count that
any rank has reached, or the count at which one has ended. No call waits for another rank.
"""

import contextlib
import sys

from aiopipe.core.plan import Plan, iter_plans
from aiopipe.core.randomness import derive_key
from aiopipe.integrations.ranks import get_rank


class StepCheck:
    """One rank's side of one pass. The ranks' n-th passes over a pipeline's epoch are compared."""

    def __init__(self, plan: Plan, epoch: int) -> None:
        self._distributed = sys.modules["torch.distributed"]
        self._store = self._distributed.distributed_c10d._get_default_store()
        operator_names = [operator.name for operator in iter_plans(plan)]  # Equal on all ranks.
        prefix = f"aiopipe/{derive_key(epoch, *operator_names):x}"
        pass_number = 0
        with contextlib.suppress(self._distributed.DistError):
            pass_number = self._store.add(f"{prefix}/pass_count/{get_rank()}", 1)
        self._key = f"{prefix}/step_count/{pass_number}"
        self._step_count = 0

    def record_step(self) -> None:
        """Raise `RuntimeError` if another rank's pass has ended before this step."""
        value = self._compare_and_set(str(self._step_count + 1))
        self._step_count += 1
        state, _, end_count = value.partition(":")
        if state == "end" and int(end_count) < self._step_count:
            raise _create_error(f"has a batch {self._step_count}, but another has {end_count}")

    def record_end(self) -> None:
        """Raise `RuntimeError` if another rank has taken more steps."""
        expected = f"end:{self._step_count}"
        if self._compare_and_set(expected) != expected:
            raise _create_error(f"has {self._step_count} batches, but another has more")

    def _compare_and_set(self, value: str) -> str:
        """Store `value` unless another rank is ahead of this one, and return the key's value."""
        # Rank 0 hosts the store, and may have finished and exited.
        with contextlib.suppress(self._distributed.DistError):
            previous = str(self._step_count or "")  # The empty string matches a missing key.
            return str(self._store.compare_set(self._key, previous, value).decode())
        return value


def _create_error(difference: str) -> RuntimeError:
    return RuntimeError(
        f"ranks must take equal numbers of steps, or a collective operation hangs: in this pass "
        f"rank {get_rank()} {difference}; use repeat() with a step limit, take(n) or "
        "shard(even=...), or pass allow_uneven_steps=True if the training loop handles it"
    )
