"""Checkpoints of Dask pipelines, DataLoader workers, tensors and times as a release stored them.

Never change a file in data/stored_integrations. To add one for a new release:

    python -m tests.integration.test_stored_integrations VERSION
"""

import contextlib
import itertools
import pickle
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
from distributed import Client, LocalCluster
from torchdata.stateful_dataloader import StatefulDataLoader

import aiopipe as ap
from aiopipe.checkpoint import blob
from aiopipe.dask import distribute
from aiopipe.torch import as_iterable_dataset
from tests.compatibility.test_stored_pipelines import format_elements, load_fixtures, save_fixtures

DIRECTORY = Path(__file__).parents[1] / "data" / "stored_integrations"

DISTRIBUTED = {
    "datasets": lambda client: distribute(client, [ap.range(20), ap.range(50, 58)], chunk_size=3),
    "parts": lambda client: distribute(
        client, ap.range(20).shuffle(seed=1).map(abs).repeat(2).batch(2), parts=3, chunk_size=2
    ),
    "unseeded": lambda client: distribute(client, ap.range(30).shuffle(), parts=2, chunk_size=2),
}

VALUES = {
    "tensor": torch.arange(6.0).reshape(2, 3),
    "bfloat16": torch.ones(3, dtype=torch.bfloat16),
    "timestamp": pd.Timestamp("2024-05-01 12:00:00.123456789", tz="Europe/Berlin"),
    "timedelta": pd.Timedelta(5, "ns"),
}


@contextlib.contextmanager
def start_client():
    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 50}
    options["scheduler_kwargs"] = {"dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=1, threads_per_worker=1, **options) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture(scope="module")
def client():
    with start_client() as client:
        yield client


def make_loader():
    dataset = as_iterable_dataset(ap.range(20).shuffle().map(abs).batch(2))
    return StatefulDataLoader(
        dataset, batch_size=None, num_workers=2, multiprocessing_context="fork"
    )


@load_fixtures(DIRECTORY, "distributed")
def test_distributed_checkpoint_resumes(name, stored, client):
    for checkpoint, expected in stored:
        with DISTRIBUTED[name](client).iterator(checkpoint) as iterator:
            assert format_elements(list(iterator)) == expected


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning", "ignore::UserWarning")
@load_fixtures(DIRECTORY, "loaders")
def test_loader_state_resumes(name, stored):
    state, expected = stored
    loader = make_loader()
    loader.load_state_dict(pickle.loads(state))
    assert format_elements(list(loader)) == expected


@load_fixtures(DIRECTORY, "values")
def test_value_is_restored(name, stored):
    assert repr(ap.range(1).iterator(stored).user_state["value"]) == repr(VALUES[name])


@load_fixtures(DIRECTORY, "distributed")
def test_distribute_keeps_stored_state_keys(name, stored, client):
    checkpoint, _ = save_after(DISTRIBUTED[name](client), 5)
    stored_checkpoint, _ = stored[-1]
    assert get_distribute_keys(checkpoint) >= get_distribute_keys(stored_checkpoint) != set()


def get_distribute_keys(checkpoint):
    return {key for key in blob.unpack(checkpoint).state if "::Distribute" in key}


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning", "ignore::UserWarning")
def test_loader_state_keys_are_unchanged():
    state = pickle.loads(save_loader()[0])
    worker_state = state["_snapshot"]["_worker_snapshots"]["worker_0"]["fetcher_state"]
    assert set(worker_state["dataset_iter_state"]) == {"workers", "epoch", "entropy", "checkpoint"}


def save_after(dataset, count):
    with dataset.iterator() as iterator:
        list(itertools.islice(iterator, count))
        return [iterator.checkpoint(), format_elements(list(iterator))]


def save_loader():
    loader = make_loader()
    batches = iter(loader)
    list(itertools.islice(batches, 3))
    return [pickle.dumps(loader.state_dict()), format_elements(list(batches))]


def save_value(value):
    iterator = ap.range(1).iterator()
    iterator.user_state["value"] = value
    return iterator.checkpoint()


def create_fixtures():
    loaders = {"two workers": save_loader()}
    with start_client() as client:
        distributed = {
            name: [save_after(build(client), count) for count in (0, 5)]
            for name, build in DISTRIBUTED.items()
        }
    values = {name: save_value(value) for name, value in VALUES.items()}
    return {"distributed": distributed, "loaders": loaders, "values": values}


if __name__ == "__main__":
    save_fixtures(DIRECTORY, sys.argv[1], create_fixtures())
