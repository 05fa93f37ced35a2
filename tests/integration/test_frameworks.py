"""Tests of Hugging Face Trainer, accelerate and Lightning on two gloo ranks on loopback."""

import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="it names the loopback interface"),
    pytest.mark.timeout(400),
]

FULL_EPOCH_SCENARIOS = [
    *(
        f"{framework} {layout}"
        for framework in ("trainer", "accelerate", "lightning")
        for layout in ("sized", "unsized", "parallel")
    ),
    *(
        f"lightning {layout} {variant}"
        for layout in ("sized", "unsized")
        for variant in ("epoch_end", "max_steps", "max_steps epoch_end", "validation_end")
    ),
    "trainer sized accumulating",
    "trainer unsized accumulating",
]
SCENARIOS = [*FULL_EPOCH_SCENARIOS, "lightning sized limited", "lightning unsized limited"]


@pytest.fixture(scope="module")
def rank_records(tmp_path_factory):
    """Run all scenarios in one pair of processes, because the imports are slow."""
    directory = tmp_path_factory.mktemp("frameworks")
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HUB_OFFLINE": "1",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": "29500",  # It is not opened: the ranks use a file store.
        "OMP_NUM_THREADS": "1",
        "WORLD_SIZE": "2",
    }
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.integration.framework_ranks", rank, directory],
            cwd=Path(__file__).parents[2],
            env=environment | {"RANK": rank, "LOCAL_RANK": rank},
            stdout=subprocess.DEVNULL,
        )
        for rank in "01"
    ]
    try:
        assert [process.wait(300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
            process.wait()
    return [json.loads((directory / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("scenario", FULL_EPOCH_SCENARIOS)
def test_each_epoch_has_every_row_in_a_new_order(rank_records, scenario):
    steps = zip(
        *(records[scenario]["uninterrupted"]["batches"] for records in rank_records), strict=True
    )
    rows = [row for batches in steps for batch in batches for row in batch]
    epochs = list(itertools.batched(rows, 12, strict=True))
    assert [sorted(epoch) for epoch in epochs] == [list(range(12))] * 3
    assert len(set(epochs)) == 3


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_resume_is_exact_and_replays_nothing(rank_records, scenario):
    for records in rank_records:
        uninterrupted = records[scenario]["uninterrupted"]
        assert records[scenario]["resumed"]
        for step, resumed in records[scenario]["resumed"].items():
            batch_count = int(step)
            if "accumulating" in scenario:  # An epoch of three batches takes two steps.
                batch_count = 2 * batch_count - batch_count // 2
            assert resumed["batches"] == uninterrupted["batches"][batch_count:], step
            assert resumed["weights"] == uninterrupted["weights"], step
            # Lightning may read one batch ahead of a loader without a length, and discard it.
            extra_count = 1 if scenario.startswith("lightning unsized") else 0
            assert len(resumed["rows"]) <= 2 * (len(resumed["batches"]) + extra_count), step


@pytest.mark.parametrize("name", ["trainer", "trainer without dispatch", "accelerate"])
def test_second_sharding_raises_on_every_rank(rank_records, name):
    for records in rank_records:
        assert "already sharded" in records["errors"][name]


def test_loader_requires_a_shard_and_stock_trainer_does_not(rank_records):
    errors = rank_records[1]["errors"]
    assert "got the whole data" in errors["unsharded loader"]
    assert "must be shard 1 of 2" in errors["missing rank"]
    assert errors["assumed shard"] is None
    assert errors["unsharded trainer"] is None
