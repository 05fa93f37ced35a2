"""Stream text files into training batches, resuming after any interruption.

    python examples/corpus.py [FILE_OR_GLOB ...]

Without arguments, it reads the source files of Python's standard library. It prints a digest of all
batches, which does not depend on how often the job was interrupted.
"""

import argparse
import asyncio
import hashlib
import itertools
import re
import sys
import sysconfig
import time
import zlib
from pathlib import Path

import numpy as np

import aiopipe as ap

VOCABULARY_SIZE = 50_000
CONTEXT_LENGTH = 128
TOKEN_PATTERN = re.compile(r"\w+|[^\w\s]")


def list_stdlib_files():
    root = Path(sysconfig.get_path("stdlib"))
    excluded = {"site-packages", "dist-packages", "test", "tests", "idle_test"}
    return sorted(
        path for path in root.rglob("*.py") if excluded.isdisjoint(path.relative_to(root).parts)
    )


def tokenize(line):
    return [zlib.crc32(word.encode()) % VOCABULARY_SIZE for word in TOKEN_PATTERN.findall(line)]


def add_statistics(totals, lines):
    """Return arrays of the tokens of `lines`, and of the mean tokens per line up to each token."""
    lengths = np.array([len(line) for line in lines])
    line_counts = totals[0] + np.arange(1, len(lines) + 1)
    token_counts = totals[1] + lengths.cumsum()
    tokens = np.fromiter(itertools.chain.from_iterable(lines), np.int64)
    means = np.repeat(token_counts / line_counts, lengths)
    return (line_counts[-1], token_counts[-1]), (tokens, means)


def build_pipeline(files):
    return (
        ap.read_lines(files)
        .map(tokenize)
        .batch(512, collate=list)
        .scan((0, 0), add_statistics)
        .unbatch()
        .window(CONTEXT_LENGTH, shift=CONTEXT_LENGTH // 2, drop_remainder=True)
        .batch(32)
        .prefetch(4)
    )


async def main(files, checkpoint, every):
    async with build_pipeline(files).resumable(checkpoint, every=every) as batches:
        totals = batches.user_state  # Saved atomically with the position.
        if totals:
            print(f"Resuming from {checkpoint} after {totals['batches']:,} batches.", flush=True)
        else:
            totals.update(batches=0, tokens=0, digest=b"")
        start_time = time.perf_counter()
        initial_token_count = totals["tokens"]
        async for tokens, means in batches:
            content = totals["digest"] + tokens.tobytes() + means.tobytes()
            totals.update(
                batches=totals["batches"] + 1,
                tokens=totals["tokens"] + tokens.size,
                digest=hashlib.sha256(content).digest(),
            )
            if totals["batches"] % 50 == 0:
                progress = f"{totals['batches']:,} batches, {means[-1, -1]:.2f} tokens per line"
                print(progress, end="\r" if sys.stderr.isatty() else "\n", file=sys.stderr)

    new_token_count = totals["tokens"] - initial_token_count
    if new_token_count:
        seconds = time.perf_counter() - start_time
        rate = new_token_count / seconds
        print(f"This run: {new_token_count:,} tokens in {seconds:.1f} s, {rate:,.0f} per second.")
    print(f"{totals['batches']:,} batches in all. To start again, delete {checkpoint}.")
    print(f"digest {totals['digest'].hex()}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", nargs="*", help="text files or globs")
    parser.add_argument("--checkpoint", default="corpus.ckpt", help="default: %(default)s")
    parser.add_argument("--every", type=float, default=0.25, help="seconds between saves")
    options = parser.parse_args()
    try:
        asyncio.run(main(options.files or list_stdlib_files(), options.checkpoint, options.every))
    except KeyboardInterrupt:
        sys.exit("\nInterrupted. Run the same command to resume.")
    except (ap.CheckpointError, OSError, ValueError) as error:
        sys.exit("\n".join([f"error: {error}", *getattr(error, "__notes__", [])]))
