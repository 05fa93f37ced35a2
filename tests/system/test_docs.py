"""Runs every example in the docstrings, the README and docs/, in an empty directory.

The `python` blocks of a page are executed and its `pycon` blocks are checked as doctests, in one
namespace. Both may use `await` at the top level.
"""

import ast
import asyncio
import doctest
import importlib.util
import inspect
import pkgutil
import re
import sys
import types
from pathlib import Path

import cloudpickle
import numpy as np
import pytest

import aiopipe as ap

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
MODULES = [m.name for m in pkgutil.walk_packages(ap.__path__, "aiopipe.") if "__" not in m.name]
CODE_BLOCK_PATTERN = re.compile(r"^```(python|pycon)\n(.*?)^```", re.MULTILINE | re.DOTALL)
REQUIREMENT_PATTERN = re.compile(r"^<!-- needs: (.*) -->$", re.MULTILINE)


@pytest.fixture
def session(tmp_path, monkeypatch):
    """A namespace, with functions that run code and doctests in it."""
    module = types.ModuleType("example")
    monkeypatch.setitem(sys.modules, "example", module)
    # A worker cannot import the module, so its functions are pickled as those of a script are.
    cloudpickle.register_pickle_by_value(module)
    monkeypatch.chdir(tmp_path)

    def compile_with_await(source, filename, mode, *_):
        return compile(source, filename, mode, ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)

    def execute(code, namespace):
        result = eval(code, namespace)
        if inspect.iscoroutine(result):
            runner.run(result)

    def check_doctest(text, name):
        test = doctest.DocTestParser().get_doctest(text, {}, name, name, 0)
        test.globs = vars(module)
        report = []
        checker = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS, verbose=False)
        assert not checker.run(test, out=report.append, clear_globs=False).failed, "".join(report)

    def run_code(text, name):
        execute(compile_with_await(text, f"<{name}>", "exec"), vars(module))

    monkeypatch.setattr(doctest, "compile", compile_with_await, raising=False)
    monkeypatch.setattr(doctest, "exec", execute, raising=False)
    with asyncio.Runner() as runner:
        yield types.SimpleNamespace(names=vars(module), pycon=check_doctest, python=run_code)
    cloudpickle.unregister_pickle_by_value(module)
    vars(module).clear()  # A `parallel` dataset keeps its workers while it is referenced.


def iter_docstrings_with_examples():
    for name in MODULES:
        tree = ast.parse(Path(importlib.util.find_spec(name).origin).read_text(encoding="utf-8"))
        for node in ast.walk(tree):
            is_definition = isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef)
            if is_definition and ">>>" in (text := ast.get_docstring(node) or ""):
                yield pytest.param(name, text, id=f"{name}.{node.name}")


@pytest.mark.parametrize(("module", "text"), list(iter_docstrings_with_examples()))
def test_docstring(module, text, session):
    if "torch" in module + text:
        pytest.importorskip("torch")
    session.names.update(ap=ap, np=np, asyncio=asyncio, Path=Path)
    session.pycon(text, module)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, session):
    text = page.read_text(encoding="utf-8")
    for requirement in REQUIREMENT_PATTERN.findall(text):
        pytest.importorskip(requirement)
    for target in re.findall(r"\]\((?!\w+:)([^)#]+)", CODE_BLOCK_PATTERN.sub("", text)):
        assert (page.parent / target).exists(), f"the link target {target} does not exist"
    for kind, code in CODE_BLOCK_PATTERN.findall(text):
        getattr(session, kind)(code, page.name)
