"""The cost of verifying replays and in-memory data: python benchmarks/bench_verification.py"""

import dataclasses
from collections import deque
from functools import partial

import numpy as np
from harness import measure_call

import aiopipe as ap


@dataclasses.dataclass
class Row:
    id: int
    text: str


ELEMENTS = {
    "integers": list(range(200_000)),
    "short strings": [f"row number {index}" for index in range(200_000)],
    "dicts of three scalars": [{"id": i, "text": "text", "score": 0.5} for i in range(100_000)],
    "dataclasses": [Row(index, "text") for index in range(20_000)],
    "lists of 512 integers": [list(range(512)) for _ in range(2000)],
    "arrays of 147 KiB": [np.ones((224, 224, 3), np.uint8) for _ in range(500)],
}


def measure_best_seconds(run):
    return min(measure_call(run)[0] for _ in range(5))


def iterate_replayable(elements, verify):
    deque(ap.from_iterable(lambda: iter(elements), resume="replay", verify=verify), maxlen=0)


def save_once(elements):
    with ap.from_iterable(elements).iterator() as iterator:
        iterator.checkpoint()


def main():
    print(f"{'microseconds per element':<26}{'replay checksum':>16}{'first save':>12}")
    for name, elements in ELEMENTS.items():
        verified = measure_best_seconds(partial(iterate_replayable, elements, True))
        unverified = measure_best_seconds(partial(iterate_replayable, elements, False))
        saving = measure_best_seconds(partial(save_once, elements))
        scale = 1e6 / len(elements)
        print(f"{name:<26}{(verified - unverified) * scale:>16.2f}{saving * scale:>12.2f}")
    array = np.ones(256 << 20, np.uint8)
    print(f"first save of a 256 MiB array: {measure_best_seconds(partial(save_once, array)):.2f} s")


if __name__ == "__main__":
    main()
