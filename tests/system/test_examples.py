"""End-to-end tests of the corpus and weather examples, run as subprocesses."""

import os
import random
import signal
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


SELF_SIGNALLING_WRAPPER = """
import os, runpy, signal, sys

signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits SIG_IGN.

def write(text):
    del sys.stderr.write
    os.kill(os.getpid(), {})

sys.stderr.write, sys.argv = write, sys.argv[1:]
runpy.run_path(sys.argv[0], run_name="__main__")
"""
"""Signals the example at its first progress output. An external signal could arrive too late."""


def start_example(example, *arguments, interruption=None):
    wrapper = ["-c", SELF_SIGNALLING_WRAPPER.format(int(interruption))] if interruption else []
    command = [sys.executable, *wrapper, ROOT / "examples" / example, *arguments]
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, env=environment, **pipes)


def run_example(example, *arguments):
    with start_example(example, *arguments) as process:
        output, errors = process.communicate()
    assert process.returncode == 0, errors
    return output.splitlines()


@pytest.mark.skipif(os.name != "posix", reason="it sends signals")
def test_corpus_example_prints_same_digest_after_kills(tmp_path):
    words = random.Random(0).choices(["a", "bb", "c.d", "é", "\n"], k=400_000)
    corpus = tmp_path / "corpus.txt"
    corpus.write_text(" ".join(words), encoding="utf-8")
    uninterrupted = run_example("corpus.py", corpus, "--checkpoint", tmp_path / "uninterrupted")
    arguments = (corpus, "--checkpoint", tmp_path / "interrupted", "--every", "0")
    for interruption, status in [(signal.SIGKILL, -signal.SIGKILL), (signal.SIGINT, 1)]:
        with start_example("corpus.py", *arguments, interruption=interruption) as process:
            output, errors = process.communicate()
        assert process.returncode == status and "digest" not in output
    assert "Interrupted" in errors
    resumed = run_example("corpus.py", *arguments)
    assert resumed[0].startswith("Resuming")
    assert resumed[-1] == uninterrupted[-1] == run_example("corpus.py", *arguments)[-1]


def test_weather_example_prints_weekly_statistics(tmp_path):
    rows = [f"2010-01-{1 + hour // 24:02}T{hour % 24:02}:00,{hour // 24}" for hour in range(8 * 24)]
    (tmp_path / "hourly.csv").write_text("\n".join(["date,temperature", *rows]))
    assert [
        line.split()[:4] for line in run_example("weather.py", tmp_path / "hourly.csv")[1:]
    ] == [
        ["2010-01-01", "3.0", "0.0", "6.0"],
        ["2010-01-02", "4.0", "1.0", "7.0"],
    ]
    assert len(run_example("weather.py")) == 1 + 25
