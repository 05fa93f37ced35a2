"""Pre-train a small language model for one epoch on two corpora, on several ranks.

    python examples/train.py run/ [--parquet books.parquet --jsonl web.jsonl]

Kill it and run it again: it ends with the same weights. Run it again with `--ranks 3`: it trains on
each remaining row once. The corpora have a `text` column, and are generated if they are not given.
It needs the `torch` and `parquet` extras, and the `tokenizers` package.
"""

import argparse
import asyncio
import hashlib
import logging
import os
import random
import sys
import tempfile
import threading
import zlib
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing
from tokenizers import ByteLevelBPETokenizer, Tokenizer

import aiopipe as ap
from aiopipe.torch import prefetch_to_device

VOCABULARY_SIZE = 384
END_TOKEN = "<end>"
ROW_LENGTH = 64
BATCH_SIZE = 8
MODEL_WIDTH = 32
PARTITION_COUNT = 6  # It fixes the stream, and is the maximum number of ranks.


def make_sum_document(index):
    generator = random.Random(index)
    pairs = [divmod(generator.randrange(400), 20) for _ in range(generator.randint(1, 12))]
    return {"text": " ".join(f"{a} plus {b} is {a + b}." for a, b in pairs)}


def make_story_document(index):
    generator = random.Random(index)
    animals = generator.choices(["fox", "owl", "hare", "newt", "crow"], k=generator.randint(2, 12))
    return {"text": "The " + ", who follows the ".join(animals) + ", goes home."}


def prepare_inputs(options):
    """Write the default corpora and train the tokenizer, unless an earlier run has."""
    options.directory.mkdir(parents=True, exist_ok=True)
    documents = ap.range(options.documents)
    if options.parquet is None:
        options.parquet = options.directory / "sums.parquet"
        if not options.parquet.exists():
            asyncio.run(documents.map(make_sum_document).write_parquet(options.parquet))
    if options.jsonl is None:
        options.jsonl = options.directory / "stories.jsonl"
        if not options.jsonl.exists():
            asyncio.run(documents.map(make_story_document).write_jsonl(options.jsonl))
    options.tokenizer = options.directory / "tokenizer.json"
    if not options.tokenizer.exists():
        corpora = [ap.read_parquet(options.parquet), ap.read_jsonl(options.jsonl)]
        texts = [row["text"] for corpus in corpora for row in corpus.take(10_000)]
        tokenizer = ByteLevelBPETokenizer()
        tokenizer.train_from_iterator(
            texts, VOCABULARY_SIZE, show_progress=False, special_tokens=[END_TOKEN]
        )
        write_atomically(options.tokenizer, lambda file: file.write(tokenizer.to_str().encode()))


def make_batches(options, rank):
    tokenizer = Tokenizer.from_file(str(options.tokenizer))

    def tokenize(document):
        return {"tokens": tokenizer.encode(document["text"] + END_TOKEN).ids}

    index_options = {"indexed": True, "index_directory": options.directory / "indexes"}
    corpora = [
        ap.read_parquet(options.parquet, **index_options).shuffle(seed=0, block_size=500),
        ap.read_jsonl(options.jsonl, **index_options).shuffle(seed=1, block_size=500),
    ]
    batches = (
        ap.mix(corpora, [0.5, 0.5], seed=0, stop_on_empty=False)
        .map(tokenize)
        .pack(ROW_LENGTH)
        .batch(BATCH_SIZE)
        .parallel(options.workers, partitions=PARTITION_COUNT, rank=rank, world_size=options.ranks)
    )
    return prefetch_to_device(batches, "cpu")


class LanguageModel(torch.nn.Module):
    """One transformer layer, in which a token attends only to earlier ones of its document."""

    def __init__(self):
        super().__init__()
        self.tokens = torch.nn.Embedding(VOCABULARY_SIZE, MODEL_WIDTH)
        self.positions = torch.nn.Embedding(ROW_LENGTH, MODEL_WIDTH)
        self.layer = torch.nn.TransformerEncoderLayer(
            MODEL_WIDTH, nhead=1, dim_feedforward=2 * MODEL_WIDTH, dropout=0, batch_first=True
        )
        self.head = torch.nn.Linear(MODEL_WIDTH, VOCABULARY_SIZE)

    def forward(self, batch):
        """Return the sum of the next-token losses. Padding, which is segment 0, adds nothing."""
        tokens = batch["tokens"]
        segments = batch["tokens_segment_ids"]
        is_visible = (segments[:, :, None] == segments[:, None, :]).tril()
        positions = batch["tokens_positions"] % ROW_LENGTH
        hidden = self.layer(self.tokens(tokens) + self.positions(positions), ~is_visible)
        has_target = (segments[:, :-1] == segments[:, 1:]) & (segments[:, 1:] > 0)
        logits = self.head(hidden[:, :-1][has_target])
        return torch.nn.functional.cross_entropy(logits, tokens[:, 1:][has_target], reduction="sum")


def make_padding_batch():
    names = ("tokens", "tokens_segment_ids", "tokens_positions")
    return {name: torch.zeros(1, ROW_LENGTH, dtype=torch.int64) for name in names}


def count_global_batch(batch):
    """Return the token count and the sum of the row checksums of all ranks' batches."""
    is_token = batch["tokens_segment_ids"] > 0
    rows = [row[mask].numpy() for row, mask in zip(batch["tokens"], is_token, strict=True)]
    counts = torch.tensor([is_token.sum(), sum(map(zlib.crc32, rows))])
    dist.all_reduce(counts)
    return counts.tolist()


def write_atomically(path, write_content):
    """Replace `path` in one step, so that a kill at any moment leaves a complete file."""
    temporary_path = path.with_suffix(".tmp")
    with temporary_path.open("wb") as file:
        write_content(file)
        file.flush()
        os.fsync(file.fileno())
    temporary_path.replace(path)


def save_checkpoint(path, model, optimizer, iterator, totals):
    """Save the model, the optimizer and the data positions of all ranks in one file."""
    positions = [None] * dist.get_world_size()
    dist.all_gather_object(positions, iterator.checkpoint())
    if dist.get_rank() == 0:
        state = {
            "model": model.state_dict(),
            "optimizer": optimizer.state_dict(),
            "positions": positions,
            "totals": totals,
        }
        write_atomically(path, lambda file: torch.save(state, file))
        print(f"Saved step {totals['steps']}", file=sys.stderr, flush=True)


def train_model(rank, options):
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(LanguageModel())
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    positions = None
    totals = {"steps": 0, "tokens": 0, "checksum": 0}
    checkpoint_path = options.directory / "checkpoint.pt"
    if checkpoint_path.exists():
        state = torch.load(checkpoint_path)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        positions = state["positions"]  # Those of all ranks, so that their number may change.
        totals = state["totals"]
        if rank == 0:
            print(f"Resuming after step {totals['steps']}")

    with make_batches(options, rank).iterator(positions) as iterator:
        while True:
            # Ranks have unequal batch counts, and each must take part in every step.
            batch = next(iterator, None) or make_padding_batch()
            token_count, checksum = count_global_batch(batch)
            if token_count == 0:
                break
            optimizer.zero_grad()
            (model(batch) * options.ranks / token_count).backward()
            optimizer.step()
            totals["steps"] += 1
            totals["tokens"] += token_count
            totals["checksum"] += checksum
            if totals["steps"] % options.every == 0:
                save_checkpoint(checkpoint_path, model, optimizer, iterator, totals)

    if rank == 0:
        weights = torch.nn.utils.parameters_to_vector(model.parameters()).detach().numpy()
        print(f"Trained on {totals['tokens']} tokens, row checksum {totals['checksum']:x}")
        print(f"Weights after step {totals['steps']}: {hashlib.sha256(weights).hexdigest()[:16]}")


def exit_with_parent():
    torch.multiprocessing.parent_process().join()
    os._exit(1)


def run_rank(rank, store_url, options):
    threading.Thread(target=exit_with_parent, daemon=True).start()
    torch.set_num_threads(1)
    # It would warn of unequal batch counts, which `train_model` pads.
    logging.getLogger("aiopipe.parallel").setLevel(logging.ERROR)
    dist.init_process_group("gloo", store_url, rank=rank, world_size=options.ranks)
    train_model(rank, options)
    dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path, help="for the tokenizer, indexes and checkpoint")
    parser.add_argument("--parquet", type=Path, help="a Parquet corpus")
    parser.add_argument("--jsonl", type=Path, help="a JSON Lines corpus")
    parser.add_argument("--documents", type=int, default=5000, help="size of a generated corpus")
    parser.add_argument("--ranks", type=int, default=2, choices=range(1, PARTITION_COUNT + 1))
    parser.add_argument("--workers", type=int, default=1, help="data processes per rank")
    parser.add_argument("--every", type=int, default=50, help="steps between checkpoints")
    options = parser.parse_args()
    prepare_inputs(options)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    with tempfile.TemporaryDirectory() as store_directory:
        store_url = Path(store_directory, "store").as_uri()
        torch.multiprocessing.spawn(run_rank, (store_url, options), options.ranks)


if __name__ == "__main__":
    main()
