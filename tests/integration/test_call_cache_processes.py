"""Several processes create and use one `CallCache` at the same time."""

import subprocess
import sys
from pathlib import Path

import aiopipe as ap

SCRIPT = """
import os, sys
import aiopipe as ap

def get_process_id(index):
    return index, os.getpid()

print("ready", flush=True)
sys.stdin.read()
results = list(ap.range(300).map(get_process_id, cache=ap.CallCache(sys.argv[1])))
assert [index for index, _ in results] == list(range(300))
print(sum(process_id == os.getpid() for _, process_id in results))
"""


def start_process(path):
    return subprocess.Popen(
        [sys.executable, "-c", SCRIPT, path],
        cwd=Path(ap.__file__).parent.parent,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def count_calls(process_count, path):
    processes = [start_process(path) for _ in range(process_count)]
    for process in processes:
        assert process.stdout.readline() == "ready\n"
    for process in processes:
        process.stdin.close()
    call_count = 0
    for process in processes:
        with process:
            call_count += int(process.stdout.read())
    return call_count


def test_processes_share_a_new_file(tmp_path):
    assert count_calls(4, tmp_path / "calls.sqlite") >= 300
    assert count_calls(1, tmp_path / "calls.sqlite") == 0
