"""Faults of `parallel`'s processes and memory, and tensors through shared memory."""

import importlib
import itertools
import os
import signal
import subprocess
import sys

import numpy as np
import pytest

import aiopipe as ap
from aiopipe.execution.backends.process import WorkerDied
from aiopipe.parallel import pool, round_robin
from tests.parallel.test_workers import is_running, linux_only, wait_until

pytestmark = linux_only

PARENT_SCRIPT = """
import os, time
import aiopipe as ap

def report_pid(x):
    time.sleep(600 if x > 1 else 0)
    return [os.getpid()] * 5000

iterator = iter(ap.count().map(report_pid).parallel(2))
print(next(iterator)[0], next(iterator)[0], flush=True)
time.sleep(600)
"""

AUGMENTED_ROWS_MODULE = """
import numpy as np

module_rng = np.random.default_rng(1)

def draw_number():
    return module_rng.random()

class Rows:
    def __init__(self):
        self.rng = np.random.default_rng(2)

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return self.rng.random(), draw_number()
"""


def test_busy_workers_end_when_the_parent_is_killed():
    command = [sys.executable, "-c", PARENT_SCRIPT]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as parent:
        try:
            pids = list(map(int, parent.stdout.readline().split()))
            assert sum(map(is_running, pids)) == 2
        finally:
            parent.kill()
    wait_until(lambda: not any(map(is_running, pids)))


def list_dev_shm_mappings():
    with open("/proc/self/maps") as file:
        return {line for line in file if "/dev/shm/" in line and "/sem." not in line}


def test_kept_batches_need_no_dev_shm_and_no_descriptors():
    earlier_mappings = list_dev_shm_mappings()  # Other tests leave shared tensors mapped.
    descriptor_count = len(os.listdir("/proc/self/fd"))
    dataset = ap.range(300).map(lambda x: np.full(64_000, x)).parallel(1)
    batches = list(dataset)  # 154 MB
    assert len(os.listdir("/proc/self/fd")) < descriptor_count + 30
    assert list_dev_shm_mappings() <= earlier_mappings
    assert all(batch.min() == batch.max() == x for x, batch in enumerate(batches))


def test_killed_workers_lose_nothing_of_a_random_buffered_pipeline():
    rows = ap.range(1200).map(lambda x: (x, bytes(1000))).shuffle(200)
    dataset = rows.map(lambda row: (row[0], os.getpid(), np.full(3000, row[0]))).parallel(2)
    kept = []
    for position, row in enumerate(dataset):
        kept.append(row)
        if position in (100, 601) and is_running(row[1]):
            os.kill(row[1], signal.SIGKILL)
    assert sorted(x for x, _, _ in kept) == [*range(1200)]
    assert all(array.min() == array.max() == x for x, _, array in kept)
    assert len({pid for _, pid, _ in kept}) > 2


def test_element_that_kills_every_worker_is_fatal():
    dataset = ap.range(1).map(lambda _: os._exit(3)).parallel(1)
    with pytest.raises(WorkerDied, match=r"(?s)exit code 3.*4 times in a row"):
        list(dataset)


def test_large_buffer_is_not_sent_with_every_batch(monkeypatch):
    checkpoint_sizes = []
    add_chunk = round_robin.PartitionQueue.add_chunk

    def record_chunk(queue, chunk):
        checkpoint_sizes.append(len(chunk.checkpoint))
        add_chunk(queue, chunk)

    monkeypatch.setattr(round_robin.PartitionQueue, "add_chunk", record_chunk)
    batches = ap.range(8000).map(lambda x: np.full(250, x)).shuffle(2000, seed=0).batch(16)
    assert len(list(batches.parallel(1))) == 500
    assert max(checkpoint_sizes) > 3_000_000
    assert len(checkpoint_sizes) < 100


def test_checkpoint_is_small_with_large_batches_in_flight():
    dataset = ap.range(400).shuffle(seed=0).map(lambda x: np.full(50_000, x)).batch(4).parallel(2)
    with dataset.iterator() as iterator:
        first = list(itertools.islice(iterator, 3))
        wait_until(lambda: len(iterator.root.get_buffered_elements()) == 4)
        blob = iterator.checkpoint()
    assert len(blob) < 8000
    rows = np.concatenate([batch[:, 0] for batch in [*first, *dataset.iterator(blob)]])
    assert rows.tolist() == list(ap.range(400).shuffle(seed=0))


def test_edited_file_is_rejected_before_the_first_element(tmp_path):
    path = tmp_path / "rows.txt"
    path.write_text("a\nb\nc\nd\n")
    dataset = ap.read_lines(path).parallel(1, partitions=2)
    with dataset.iterator() as iterator:
        next(iterator)
        blob = iterator.checkpoint()
    path.write_text("x\nb\nc\nd\n")
    with pytest.raises(ap.CheckpointError):
        next(dataset.iterator(blob))


def test_workers_reseed_source_and_module_generators_but_not_elements(tmp_path, monkeypatch):
    (tmp_path / "augmented_rows.py").write_text(AUGMENTED_ROWS_MODULE)
    monkeypatch.syspath_prepend(tmp_path)
    rows = ap.from_iterable(importlib.import_module("augmented_rows").Rows())
    generators = ap.from_iterable([np.random.default_rng(0), np.random.default_rng(0)])
    first, second = ap.zip(rows, generators.map(lambda rng: rng.random())).parallel(2)
    assert len({*first[0], *second[0]}) == 4
    assert first[1] == second[1] == np.random.default_rng(0).random()


def test_arrays_arrive_without_shared_memory(monkeypatch):
    monkeypatch.setattr(pool, "create_arena_file", lambda: None)
    batches = list(ap.range(6).map(lambda x: np.full((300, 300), x)).parallel(1))
    np.testing.assert_equal(batches, [np.full((300, 300), x) for x in range(6)])
    assert batches[0].flags.writeable


def test_tensors_arrive_in_shared_memory_and_stay_valid():
    import torch

    def create_tensors(x):
        full = torch.full((100, 200), x)
        return [full, full.bfloat16().T, full[0, 0], full[:0], full.bool(), full[:1, :1] * 1j]

    rows = list(ap.range(20).map(create_tensors).parallel(1))
    torch.testing.assert_close(rows, list(map(create_tensors, range(20))))
    with open("/proc/self/maps") as file:
        ranges = [line.split()[0].split("-") for line in file if "memfd:aiopipe" in line]
    assert any(int(start, 16) <= rows[0][0].data_ptr() < int(stop, 16) for start, stop in ranges)
