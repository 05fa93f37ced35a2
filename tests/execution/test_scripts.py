"""Functions and classes of a main script, which are pickled by value for other processes."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import aiopipe as ap

needs_lazy_imports = pytest.mark.skipif(sys.version_info < (3, 15), reason="came with Python 3.15")


def run_script(directory, text):
    (directory / "script.py").write_text(text, encoding="utf-8")
    paths = [str(Path(ap.__file__).parents[1]), os.environ.get("PYTHONPATH", "")]
    completed_process = subprocess.run(
        [sys.executable, "-B", "script.py"],
        cwd=directory,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(paths)},
        capture_output=True,
        text=True,
        timeout=100,
    )
    assert completed_process.returncode == 0, completed_process.stderr
    return completed_process.stdout.splitlines()


def test_annotations_may_reference_undefined_names(tmp_path):
    script = """
import dataclasses, pickle, threading, typing
import aiopipe as ap

if typing.TYPE_CHECKING:
    from nowhere import Number

lock = threading.Lock()  # The script's other globals stay behind.

@dataclasses.dataclass
class Row:
    value: list[Number]

def factorial(n: Number, *, least=1) -> Number:
    return n * factorial(n - 1) if n else least

def row(n: Number) -> Row:
    return Row([factorial(n)])

print(list(ap.range(3, 5).map(row, executor="process")) == [Row([6]), Row([24])])
print(list(pickle.loads(pickle.dumps(ap.range(3, 5).map(row)))))
"""
    assert run_script(tmp_path, script) == ["True", "[Row(value=[6]), Row(value=[24])]"]


@needs_lazy_imports
def test_lazy_imports_are_pickled_for_process(tmp_path):
    script = """
import aiopipe as ap
lazy import xml.dom.minidom
lazy from colorsys import rgb_to_hsv

def parse(text):
    return xml.dom.minidom.parseString(text).firstChild.tagName, rgb_to_hsv(0, 0, 1)[2]

print(list(ap.from_iterable(["<a/>"]).map(parse, executor="process")))
"""
    assert run_script(tmp_path, script) == ["[('a', 1)]"]


@needs_lazy_imports
@pytest.mark.parametrize(
    ("statement", "call"),
    [
        ("from helpers.inner import step", "step"),
        ("import helpers.inner", "helpers.inner.step"),
        ("import outer", "outer.step"),
    ],
)
def test_cache_resolves_lazy_imports(tmp_path, statement, call):
    script = f"""
import aiopipe as ap
lazy {statement}

for _ in range(2):  # The import is pending only for the first.
    try:
        print(list(ap.range(2).map(lambda x: {call}(x)).cache("cache")))
    except ap.CheckpointError:
        print("rejected")
"""
    (tmp_path / "outer.py").write_text("lazy from helpers.inner import step")
    (tmp_path / "helpers").mkdir()
    (tmp_path / "helpers/__init__.py").touch()
    (tmp_path / "helpers/inner.py").write_text("def step(x): return x + 1")
    assert run_script(tmp_path, script) == ["[1, 2]"] * 2
    (tmp_path / "helpers/inner.py").write_text("def step(x): return x + 2")
    assert run_script(tmp_path, script) == ["rejected"] * 2
