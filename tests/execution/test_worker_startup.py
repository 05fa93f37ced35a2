"""Worker processes: random state, intra-op threads, signals, and starting during an import."""

import multiprocessing
import os
import pickle
import random
import signal
import subprocess
import sys
import textwrap
import threading
import types

import numpy as np
import pytest

import aiopipe as ap
from aiopipe.execution import worker_startup
from aiopipe.execution.remote_call import RemoteFunction, inspect_by_pickling
from tests.execution.test_scripts import run_script

posix = pytest.mark.skipif(os.name != "posix", reason="it sends signals")

AUGMENTATIONS_MODULE = """
import random, types
import numpy as np

random.seed(0)
np.random.seed(0)
module_generator = np.random.default_rng(0)
transform = types.SimpleNamespace(steps=[{"generator": random.Random(0)}])

def draw_numbers():
    nested = transform.steps[0]["generator"]
    return random.random(), np.random.random(), module_generator.random(), nested.random()
"""

DRAWING_SCRIPT = """
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from random import Random, uniform
import numpy as np
import aiopipe as ap
import augmentations

class Noise:
    def __init__(self):
        self.generator = np.random.default_rng(0)
        self.legacy_generator = np.random.RandomState(0)
        self.legacy_generator.normal()  # This caches a second variate.
        self.python_generator = Random(0)

    def __call__(self, index):
        return (
            *augmentations.draw_numbers(),
            uniform(0, 1),
            self.generator.random(),
            self.generator.spawn(1)[0].random(),
            self.legacy_generator.normal(),
            self.python_generator.random(),
        )

if __name__ == "__main__":
    rows = []
    for _ in range(2):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            rows += ap.range(10).map(Noise(), executor={executor})
    print([len(set(column)) for column in zip(*rows)])
"""


@pytest.mark.parametrize("executor", ["'process'", "pool"])
@pytest.mark.slow
def test_workers_draw_distinct_random_numbers(tmp_path, executor):
    (tmp_path / "augmentations.py").write_text(AUGMENTATIONS_MODULE)
    assert run_script(tmp_path, DRAWING_SCRIPT.format(executor=executor)) == [str([20] * 9)]


def test_generators_in_elements_and_explicit_seeds_are_preserved():
    draw_global = random.random

    def draw_numbers(element):
        seed, generator = element
        random.seed(seed)
        return draw_global(), generator.random()

    elements = ap.range(3).map(lambda seed: (seed, np.random.default_rng(seed)))
    expected = [
        (random.Random(seed).random(), np.random.default_rng(seed).random()) for seed in range(3)
    ]
    assert list(elements.map(draw_numbers, executor="process")) == expected


def test_unpickling_in_the_sending_process_reseeds_only_the_copy():
    generator = random.Random(0)
    global_state = random.getstate()
    pickled = pickle.dumps(RemoteFunction(generator.getrandbits))
    assert pickle.loads(pickled)(64) != pickle.loads(pickled)(64)
    assert generator.getstate() == random.Random(0).getstate()
    assert random.getstate() == global_state


def test_inspection_skips_objects_that_cannot_be_pickled():
    generator = random.Random(0)
    captured = [threading.Lock(), random.SystemRandom(), np.zeros(3), os, {"key": generator}]
    assert inspect_by_pickling(lambda: captured).generators == [generator]


@pytest.mark.parametrize(
    ("environment", "expected"),
    [({}, ["1", "1", "1"]), ({"OMP_NUM_THREADS": "3", "MKL_NUM_THREADS": "2"}, ["3", "3", "2"])],
)
def test_thread_count_is_one_unless_the_environment_sets_it(monkeypatch, environment, expected):
    names = ["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"]
    for name in names:
        monkeypatch.delenv(name, raising=False)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    dataset = ap.from_iterable(names).map(lambda name: os.environ[name], executor="process")
    assert list(dataset) == expected
    assert "OPENBLAS_NUM_THREADS" not in os.environ


@posix
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_worker_survives_signals_from_its_start(signal_number):
    process = worker_startup.start_worker_process(signal.raise_signal, signal_number)
    os.kill(process.pid, signal_number)
    process.join(60)
    assert process.exitcode == 0


@posix
def test_function_can_terminate_its_own_subprocess():
    def terminate_subprocess(_):
        with subprocess.Popen(["sleep", "20"]) as child:
            child.terminate()
        return child.returncode

    assert list(ap.range(1).map(terminate_subprocess, executor="process")) == [-signal.SIGTERM]


def test_parent_check_on_windows_waits_for_the_process_handle(monkeypatch):
    events = []
    parent = types.SimpleNamespace(join=lambda: events.append("parent exited"))
    with monkeypatch.context() as patch:
        patch.setattr(multiprocessing, "parent_process", lambda: parent)
        patch.setattr(os, "_exit", events.append)
        patch.setattr(sys, "platform", "win32")
        worker_startup._exit_with_parent(os.getppid())
    assert events == ["parent exited", 1]


def import_corpus(directory, source):
    """Import a package `corpus` that runs `source`, and return the lines that it prints."""
    (directory / "corpus").mkdir()
    (directory / "corpus/steps.py").write_text("def double(number): return 2 * number")
    header = "import aiopipe as ap\nprint('imported', flush=True)\n"
    (directory / "corpus/__init__.py").write_text(header + textwrap.dedent(source))
    return run_script(directory, "if __name__ == '__main__': import corpus")


@pytest.mark.parametrize("executor", ["'process'", "pool"])
@pytest.mark.slow
def test_definitions_of_a_package_in_mid_import_are_sent_by_value(tmp_path, executor):
    source = f"""
        import dataclasses
        from concurrent.futures import ProcessPoolExecutor
        from corpus import steps

        @dataclasses.dataclass
        class Row:
            value: int

        def compute_value(number):
            return Row(steps.double(number)).value

        with ProcessPoolExecutor(1) as pool:
            print(list(ap.range(3).map(compute_value, executor={executor})))
    """
    assert import_corpus(tmp_path, source) == ["imported", "[0, 2, 4]"]


def test_recursive_import_in_a_worker_raises(tmp_path):
    source = """
        def import_again(_):
            import corpus

        try:
            list(ap.range(1).map(import_again, executor="process"))
        except RuntimeError as error:
            print(error, flush=True)
    """
    first_import, second_import, message = import_corpus(tmp_path, source)
    assert first_import == second_import == "imported"
    assert "importing 'corpus' starts worker processes" in message


def test_function_that_is_pickled_by_name_raises_in_mid_import(tmp_path):
    source = """
        import functools, pickle

        @functools.cache
        def square(number):
            return number * number

        try:
            list(ap.range(1).map(square, executor="process"))
        except pickle.PicklingError as error:
            print(error)
    """
    assert "'corpus' is still being imported" in import_corpus(tmp_path, source)[-1]
