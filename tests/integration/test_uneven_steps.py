"""Tests that `Loader` detects unequal step counts on two gloo ranks."""

import json
import os
import subprocess
import sys

RANK_SCRIPT = """
import json, sys
import torch.distributed as dist
import aiopipe as ap
from aiopipe.training import Loader

rank = int(sys.argv[1])
dist.init_process_group("gloo", sys.argv[2], rank=rank, world_size=2)
outcomes = []
for row_count, allow_uneven_steps in [(6, False), (5, False), (1, False), (5, True)]:
    for first_rank in range(2):
        rows = ap.range(1, row_count + 1).shard(2, rank).filter(bool)
        batches = iter(Loader(rows, allow_uneven_steps=allow_uneven_steps))
        if rank != first_rank:
            dist.barrier()
        try:
            outcomes.append(len(list(batches)))
        except RuntimeError as error:
            outcomes.append(str(error).split("pass ")[1].split(";")[0])
        if rank == first_rank:
            dist.barrier()
print(json.dumps(outcomes))
dist.destroy_process_group()
"""


def test_the_later_rank_raises_without_waiting(tmp_path):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", RANK_SCRIPT, str(rank), (tmp_path / "store").as_uri()],
            stdout=subprocess.PIPE,
            env=environment,
        )
        for rank in range(2)
    ]
    try:
        outcomes = [json.loads(process.communicate(timeout=120)[0]) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert list(zip(*outcomes, strict=True)) == [
        (3, 3),
        (3, 3),
        (3, "rank 1 has 2 batches, but another has more"),
        ("rank 0 has a batch 3, but another has 2", 2),
        (1, "rank 1 has 0 batches, but another has more"),
        ("rank 0 has a batch 1, but another has 0", 0),
        (3, 2),
        (3, 2),
    ]
