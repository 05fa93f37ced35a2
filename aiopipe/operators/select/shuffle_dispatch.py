"""The choice of the plan that implements `Dataset.shuffle`."""

from aiopipe.core.plan import Plan
from aiopipe.operators.select.block_shuffle import BlockShuffle
from aiopipe.operators.select.buffer_shuffle import BufferShuffle
from aiopipe.operators.select.shuffle import Shufflable, Shuffle


def make_shuffle_plan(
    source: Plan,
    buffer_size: int | None,
    seed: int | None,
    reshuffle: bool | None,
    block_size: int | None = None,
) -> Plan:
    """Return the plan of `Dataset.shuffle`."""
    if block_size is not None:
        if buffer_size is not None:
            raise ValueError(
                f"shuffle: buffer_size must be None with block_size={block_size}, got {buffer_size}"
            )
        return BlockShuffle(source, seed, reshuffle, block_size)
    if buffer_size is not None:
        return BufferShuffle(source, buffer_size, seed, reshuffle)
    if isinstance(source, Shufflable):
        return source.create_shuffle(seed, reshuffle)
    return Shuffle(source, seed, reshuffle)
