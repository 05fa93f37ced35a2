"""Short runs of the fuzzer and the soak test, each in its own process."""

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.skipif(sys.platform != "linux", reason="they use Linux's resource limits and /proc")
@pytest.mark.parametrize("command", ["tests.system.fuzz 2000", "tests.system.soak 200000 300"])
def test_fuzz_and_soak_scripts_exit_successfully(command):
    arguments = [sys.executable, "-m", *command.split()]
    root = Path(__file__).parents[2]
    child = subprocess.run(arguments, cwd=root, capture_output=True, text=True)
    assert (child.returncode, child.stderr) == (0, ""), child.stdout
