"""Token streams cut into batches of windows, compared with hand-written numpy and with peers.

    python benchmarks/bench_tokens.py [CASE ...]

Times are per input token. The `peers` case imports Grain and datasets, and runs only if named.
"""

import sys
from pathlib import Path

import numpy as np
from harness import compare, select_cases
from numpy.lib.stride_tricks import sliding_window_view

import aiopipe as ap

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import corpus

SIZE = 128
SHIFT = 64
BATCH_SIZE = 32


def make_documents(token_count, mean_length):
    rng = np.random.default_rng(0)
    tokens = rng.integers(50_000, size=token_count, dtype=np.int32)
    boundaries = np.sort(rng.integers(token_count, size=token_count // mean_length))
    return [document.copy() for document in np.split(tokens, boundaries)]


def summarize(batch):
    return batch.shape, batch.item(-1)


def make_readers(name, ds, summarize=summarize):
    async def read_async():
        return [summarize(batch) async for batch in ds]

    return {f"{name}, async for": read_async, f"{name}, for": lambda: list(map(summarize, ds))}


def iter_window_batches(tokens):
    windows = sliding_window_view(tokens, SIZE)[::SHIFT]
    for start in range(0, len(windows), BATCH_SIZE):
        yield windows[start : start + BATCH_SIZE].copy()


def iter_streamed_batches(documents):
    """Like `iter_window_batches`, but hold only the documents of about one batch."""
    required_count = SIZE + (BATCH_SIZE - 1) * SHIFT
    parts = []
    token_count = 0
    for document in documents:
        parts.append(document)
        token_count += len(document)
        if token_count >= required_count:
            tokens = np.concatenate(parts)
            consumed_count = (
                (token_count - SIZE + SHIFT) // (BATCH_SIZE * SHIFT) * BATCH_SIZE * SHIFT
            )
            yield from iter_window_batches(tokens[: consumed_count + SIZE - SHIFT])
            parts = [tokens[consumed_count:]]
            token_count -= consumed_count
    if token_count >= SIZE:
        yield from iter_window_batches(np.concatenate(parts))


def batch_windows(tokens):
    return tokens.window(SIZE, SHIFT, drop_remainder=True).batch(BATCH_SIZE)


def compare_windows(token_count, mean_length):
    documents = make_documents(token_count, mean_length)
    source = ap.from_iterable(documents)
    implementations = {
        "numpy": lambda: list(map(summarize, iter_window_batches(np.concatenate(documents)))),
        "numpy, streaming": lambda: list(map(summarize, iter_streamed_batches(documents))),
        **make_readers("unbatch", batch_windows(source.unbatch())),
        **make_readers("flat_map", batch_windows(source.flat_map(lambda document: document))),
    }
    title = f"{token_count:,} tokens in documents of {mean_length:,} > window > batch, per 1000"
    compare(title, implementations, elements=token_count / 1000)


def bench_small():
    compare_windows(20_000, 1000)


def bench_large():
    for mean_length in (100, 1000, 100_000):
        compare_windows(4_000_000, mean_length)


def bench_shuffled(token_count=2_000_000):
    """A shuffle buffer takes one window at a time."""
    documents = make_documents(token_count, 1000)
    tokens = ap.from_iterable(documents).unbatch()

    def make_pipeline(**options):
        windows = tokens.window(SIZE, SHIFT, drop_remainder=True, **options)
        return windows.shuffle(1000, seed=0).batch(BATCH_SIZE)

    implementations = {
        **make_readers("collate=stack", make_pipeline(collate=ap.stack)),
        **make_readers("Window", make_pipeline()),
    }
    title = "documents > window > shuffle > batch, per 1000"
    compare(title, implementations, elements=token_count / 1000, rounds=3)


def bench_corpus():
    """The job of examples/corpus.py, without checkpoints."""
    files = corpus.list_stdlib_files()[:150]

    def summarize_pair(batch):
        return [summarize(column) for column in batch]

    def tokenize_files():
        lines = []
        for path in files:
            with path.open(encoding="utf-8") as file:
                lines += map(corpus.tokenize, file)
        return lines

    def with_numpy():
        lines = tokenize_files()
        lengths = np.array(list(map(len, lines)))
        means = np.repeat(lengths.cumsum() / np.arange(1, len(lines) + 1), lengths)
        tokens = np.array([token for line in lines for token in line])
        pairs = zip(iter_window_batches(tokens), iter_window_batches(means), strict=True)
        return list(map(summarize_pair, pairs))

    readers = make_readers("aiopipe", corpus.build_pipeline(files), summarize_pair)
    token_count = sum(map(len, tokenize_files()))
    compare("examples/corpus.py", {"numpy": with_numpy, **readers}, elements=token_count, rounds=3)


def bench_peers(token_count=4_000_000):
    """Each peer cuts the windows of 1000 documents at a time with numpy, its fastest form."""
    import datasets
    import grain

    documents = make_documents(token_count, 1000)
    table = datasets.Dataset.from_dict({"tokens": documents}).with_format("arrow")

    def with_datasets():
        chunks = (
            batch["tokens"].combine_chunks().flatten().to_numpy() for batch in table.iter(1000)
        )
        return list(map(summarize, iter_streamed_batches(chunks)))

    def with_grain():
        chunks = grain.MapDataset.source(documents).batch(1000, batch_fn=np.concatenate)
        options = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
        return list(map(summarize, iter_streamed_batches(chunks.to_iter_dataset(options))))

    implementations = {
        **make_readers("aiopipe", batch_windows(ap.from_iterable(documents).unbatch())),
        "datasets with numpy": with_datasets,
        "Grain with numpy": with_grain,
    }
    compare("documents > window > batch, per 1000", implementations, elements=token_count / 1000)


if __name__ == "__main__":
    optional_cases = [bench_peers] if sys.argv[1:] else []
    for case in select_cases(
        bench_small, bench_large, bench_shuffled, bench_corpus, *optional_cases
    ):
        case()
