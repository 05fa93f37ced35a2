"""One of two gloo ranks that runs every scenario of `test_frameworks`, which checks the records.

Each scenario trains without interruption, and then resumes from checkpoints of that run.
"""

import functools
import gc
import json
import sys
from pathlib import Path

import accelerate
import lightning
import torch
import torch.distributed as dist
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint

import aiopipe as ap
from aiopipe.torch import as_iterable_dataset, collate, prefetch_to_device
from aiopipe.training import LightningLoader, Loader
from aiopipe.training.transformers import PipelineTrainer

ROW_COUNT = 12
BATCH_SIZE = 2
EPOCH_COUNT = 3
STEP_COUNT = EPOCH_COUNT * ROW_COUNT // BATCH_SIZE // 2
RESUME_STEPS = {3, 4}  # In each scenario, one ends an epoch and the other is within an epoch.

trained_batches = []
read_rows = []


def read_row(index):
    read_rows.append(index)
    return {"ids": index}


def make_batches(layout):
    rows = ap.range(ROW_COUNT).shuffle(seed=0)
    if layout == "parallel":
        batches = rows.map(read_row).batch(BATCH_SIZE)
        return prefetch_to_device(batches.parallel(0, rank=dist.get_rank(), world_size=2), "cpu")
    rows = rows.shard(2, dist.get_rank()).map(read_row)
    if layout == "unsized":
        rows = rows.filter(bool)
    return rows.batch(BATCH_SIZE, collate=collate)


class Model(lightning.LightningModule):
    def __init__(self, layout=None):
        super().__init__()
        self.layout = layout
        self.embedding = torch.nn.Embedding.from_pretrained(torch.ones(ROW_COUNT, 4), freeze=False)

    def forward(self, ids):
        trained_batches.append(ids.tolist())
        return {"loss": self.embedding(ids).square().sum()}

    def training_step(self, batch):
        return self(**batch)["loss"]

    def validation_step(self, batch):
        self.log("validation_value", float(batch), batch_size=1)

    def val_dataloader(self):
        return [1]

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.1)

    def train_dataloader(self):
        return LightningLoader(make_batches(self.layout), self.trainer)


def make_trainer_arguments(directory, **options):
    return transformers.TrainingArguments(
        str(directory), use_cpu=True, ddp_backend="gloo", disable_tqdm=True, **options
    )


def train_with_trainer(layout, directory, checkpoint, **options):
    options = {"max_steps": STEP_COUNT, "save_steps": 100 if checkpoint else 1} | options
    model = Model()
    arguments = make_trainer_arguments(directory, learning_rate=0.1, **options)
    trainer = PipelineTrainer(model, arguments, train_dataset=make_batches(layout))
    trainer.train(resume_from_checkpoint=checkpoint)
    return model


def train_with_accelerate(layout, directory, checkpoint):
    accelerator = accelerate.Accelerator(cpu=True)
    model = Model()
    loader = Loader(make_batches(layout))
    model, optimizer, loader = accelerator.prepare(model, model.configure_optimizers(), loader)
    accelerator.register_for_checkpointing(loader)
    if checkpoint:
        accelerator.load_state(checkpoint)
    while loader.epoch < EPOCH_COUNT:
        for batch in loader:
            optimizer.zero_grad()
            accelerator.backward(model(**batch)["loss"])
            optimizer.step()
            accelerator.save_state(directory / f"checkpoint-{len(trained_batches)}")
    return model


def train_with_lightning(layout, directory, checkpoint, *, saves_each_step=True, **options):
    callback = ModelCheckpoint(
        directory,
        "checkpoint-{step}",
        auto_insert_metric_name=False,
        save_top_k=-1,
        every_n_train_steps=1 if saves_each_step else None,
    )
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        callbacks=[callback],
        **{"max_epochs": EPOCH_COUNT, "limit_val_batches": 0} | options,
    )
    model = Model(layout)
    trainer.fit(model, ckpt_path=checkpoint)
    return model


def record_run(train, directory, checkpoint=None):
    trained_batches.clear()
    read_rows.clear()
    [weights] = train(directory, checkpoint).parameters()
    dist.barrier()
    return {"batches": trained_batches[:], "rows": read_rows[:], "weights": weights.tolist()}


def record_scenario(train, directory):
    uninterrupted = record_run(train, directory / "uninterrupted")
    paths = {
        int(path.stem.split("-")[1]): path for path in directory.glob("uninterrupted/checkpoint-*")
    }
    resumed = {
        step: record_run(train, directory / f"resumed-{step}", str(paths[step]))
        for step in paths.keys() & RESUME_STEPS
    }
    return {"uninterrupted": uninterrupted, "resumed": resumed}


def record_errors(directory):
    def train_stock_trainer(rows, **options):
        arguments = make_trainer_arguments(directory, per_device_train_batch_size=2, **options)
        transformers.Trainer(Model(), arguments, train_dataset=as_iterable_dataset(rows)).train()

    rows = ap.range(ROW_COUNT).map(read_row)
    shard = rows.shard(2, dist.get_rank())
    loader = torch.utils.data.DataLoader(as_iterable_dataset(shard), batch_size=2)
    actions = {
        "trainer": lambda: train_stock_trainer(shard),
        "trainer without dispatch": lambda: train_stock_trainer(
            shard, accelerator_config={"dispatch_batches": False}
        ),
        "accelerate": lambda: list(accelerate.Accelerator(cpu=True).prepare(loader)),
        "unsharded loader": lambda: list(Loader(rows.parallel(0))),
        "missing rank": lambda: list(Loader(rows.parallel(0, world_size=2))),
        "assumed shard": lambda: list(Loader(rows, assume_sharded=True)),
        "unsharded trainer": lambda: train_stock_trainer(rows.parallel(0)),
    }
    errors = dict.fromkeys(actions)
    for name, action in actions.items():
        try:
            action()
        except ValueError as error:
            errors[name] = str(error)
    return errors


def get_scenarios():
    partial = functools.partial
    scenarios = {}
    for layout in ("sized", "unsized", "parallel"):
        scenarios[f"trainer {layout}"] = partial(train_with_trainer, layout)
        scenarios[f"accelerate {layout}"] = partial(train_with_accelerate, layout)
        scenarios[f"lightning {layout}"] = partial(train_with_lightning, layout)
    for layout in ("sized", "unsized"):
        train = partial(train_with_lightning, layout)
        scenarios[f"lightning {layout} epoch_end"] = partial(train, saves_each_step=False)
        scenarios[f"lightning {layout} max_steps"] = partial(
            train, max_epochs=None, max_steps=STEP_COUNT
        )
        scenarios[f"lightning {layout} max_steps epoch_end"] = partial(
            train, saves_each_step=False, max_epochs=None, max_steps=STEP_COUNT
        )
        scenarios[f"lightning {layout} validation_end"] = partial(
            train, saves_each_step=False, limit_val_batches=1, val_check_interval=3
        )
        scenarios[f"lightning {layout} limited"] = partial(train, limit_train_batches=2)
        scenarios[f"trainer {layout} accumulating"] = partial(
            train_with_trainer, layout, gradient_accumulation_steps=2, max_steps=6
        )
    return scenarios


def main(rank, directory):
    gc.freeze()  # Each run collects garbage, which would scan all the imported modules.
    dist.init_process_group("gloo", (directory / "store").as_uri(), rank=rank, world_size=2)
    records = {"errors": record_errors(directory / "errors")}
    for name, train in get_scenarios().items():
        records[name] = record_scenario(train, directory / name)
    (directory / f"{rank}.json").write_text(json.dumps(records))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
