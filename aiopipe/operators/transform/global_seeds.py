"""Temporary seeding of the global generators of `random`, numpy and torch."""

import contextlib
import random
import sys
from collections.abc import Iterator

import numpy as np
import xxhash


@contextlib.contextmanager
def seed_global_generators(seed: int) -> Iterator[None]:
    """Seed the CPU generators from a non-negative `seed`, and restore their states on exit.

    Without the restore, the caller's own draws, such as dropout masks, would depend on the data.

    Raises:
        RuntimeError: The body imported torch, whose generator was therefore not seeded.
    """
    # All three are Mersenne Twisters, which would produce equal streams from equal seeds.
    python_seed, numpy_seed, torch_seed = (
        xxhash.xxh64_intdigest(str(seed).encode(), index) for index in range(3)
    )
    torch = sys.modules.get("torch")
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        random.seed(python_seed)
        stack.callback(np.random.set_state, np.random.get_state(legacy=False))
        np.random.seed(divmod(numpy_seed, 1 << 32))
        if torch:  # `torch.manual_seed` would also reseed the model's CUDA generators.
            stack.callback(torch.set_rng_state, torch.get_rng_state())
            torch.default_generator.manual_seed(torch_seed)
        yield
    if torch is None and "torch" in sys.modules:
        raise RuntimeError(
            "seed_globals=True could not seed torch, because the function imported it during the "
            "call; import torch at the top of the function's module"
        )
