"""Function fingerprints differ when a setting does, and are equal across processes otherwise."""

import functools
import os
import subprocess
import sys
import textwrap
import threading
import types
from pathlib import Path

import numpy as np
import pytest

import aiopipe as ap
from aiopipe.elements.sequences import sequence_length
from aiopipe.elements.stacking import as_windows
from aiopipe.operators.cache.fingerprint.functions import (
    find_changed_component,
    fingerprint_function,
    get_builtin_name,
    hash_data,
)

PRELUDE = """
import argparse, collections, dataclasses, enum, functools, logging, os, re, threading, types
import attrs, numpy as np, pydantic
import aiopipe as ap
"""
SETTINGS = {
    "global": "SCALE = VALUE\ndef fn(x): return x * SCALE",
    "helper": "SCALE = VALUE\ndef get(): return SCALE\ndef fn(x): return x * get()",
    "assigned global": "S = VALUE\ndef fn(x):\n global S\n S += 0\n return x * S",
    "keyword default": "def fn(x, *, scale=VALUE): return x * scale",
    "function attribute": "def fn(x): return x * fn.scale\nfn.scale = VALUE",
    "slots": "class C: __slots__ = ('s',)\nc = C()\nc.s = VALUE\nfn = lambda x: x * c.s",
    "getattr": "c = argparse.Namespace(s=VALUE)\nfn = lambda x: getattr(c, 's')",
    "class attribute": "class C: s = VALUE\nfn = lambda x: x * C.s",
    "inherited method": "class B:\n def f(self): return VALUE\nclass C(B): pass\nfn = C().f",
    "chain map": "c = collections.ChainMap({'s': VALUE})\nfn = lambda x: c['s']",
    "dataclass default": "@dataclasses.dataclass\nclass C: s: int = VALUE\nfn = lambda x: C().s",
    "attrs default": "@attrs.frozen\nclass C: s: int = VALUE\nfn = lambda x: C().s",
    "pydantic default": "class C(pydantic.BaseModel): s: int = VALUE\nfn = lambda x: C().s",
    "enum": "class E(enum.Enum): A = VALUE\nfn = lambda x: E.A.value",
    "docstring": "class C: 'Prompt VALUE'\nfn = lambda x: C.__doc__",
    "functools.cache": "@functools.cache\ndef get(): return VALUE\nfn = lambda x: get()",
    "singledispatch": "@functools.singledispatch\ndef fn(x): return VALUE",
    "cached_property": "class C:\n @functools.cached_property\n def s(self): return VALUE\n"
    "fn = lambda x: C().s",
    "with a lock": "c = types.SimpleNamespace(s=VALUE, lock=threading.Lock())\nfn = lambda x: c.s",
    "environment": "os.environ['AP_TEST'] = 'VALUE'\nfn = lambda x: os.environ['AP_TEST']",
    "dict order": "d = dict.fromkeys([VALUE, 3 - VALUE])\nfn = lambda x: list(d)",
    "large array": "a = np.zeros(1 << 20)\na[5] = VALUE\nfn = lambda x: a[x]",
    "array dtype": "a = np.zeros(2, ['i4', 'f4'][VALUE - 1])\nfn = lambda x: a[x]",
    "rows": "t = [{'a': [0]} for _ in range(3000)]\nt[1]['a'][0] = VALUE\nfn = t.__getitem__",
    "random generator": "g = np.random.default_rng(VALUE)\nfn = lambda x: g.random()",
    "set": "s = {'a', 'b', ('c', VALUE), frozenset('xyz')}\nfn = lambda x: x in s",
    "graph": "class N: pass\nn = [N() for _ in range(5)]\n"
    "for i, o in enumerate(n): o.id, o.edges = i, set(n)\nn[3].s = VALUE\nfn = lambda x: n[x]",
    "local class": "def fn(x):\n class C: s = VALUE\n return C.s in {'a', 'b', 'c'}",
    "dataset": "d = ap.range(3).map(lambda x: VALUE).batch(2)\nfn = lambda x: d",
    "stateful": "fn = ap.stateful(lambda x: VALUE)",
    "process state": "from random import random\nlog = logging.getLogger('a')\n"
    "thread, limit = threading.current_thread(), ap.RateLimit(5)\n"
    "fn = lambda x: (random, np.random.rand, log, thread, limit, os.environ, VALUE)",
}


def define_function(source, value):
    namespace = {"__name__": "project"}
    exec(PRELUDE + source.replace("VALUE", str(value)), namespace)
    return namespace["fn"]


@pytest.mark.parametrize("name", SETTINGS)
def test_fingerprint_depends_on_setting(name, monkeypatch):
    monkeypatch.setenv("AP_TEST", "")
    first, equal, other = (fingerprint_function(define_function(SETTINGS[name], v)) for v in "112")
    assert find_changed_component(equal, [first]) is None
    assert find_changed_component(other, [first]) is not None


def run_script(directory, source, **environment):
    directory.mkdir(exist_ok=True)
    (directory / "main.py").write_text(source)
    python_path = str(Path(ap.__file__).parents[1])
    environment = {**os.environ, "PYTHONPATH": python_path, **environment}
    command = [sys.executable, "-B", "main.py"]
    return subprocess.check_output(command, cwd=directory, env=environment, text=True)


REPORT = "from aiopipe.operators.cache.fingerprint.functions import fingerprint_function\n"


def test_fingerprint_ignores_hash_seed_line_numbers_and_location(tmp_path):
    def fingerprint_all(seed):
        sources = [source.replace("VALUE", "1") for source in SETTINGS.values()]
        body = "".join(f"{source}\nprint(fingerprint_function(fn))\n" for source in sources)
        script = REPORT + PRELUDE + "\n" * 300 * seed + body
        lines = run_script(tmp_path / str(seed), script, PYTHONHASHSEED=str(seed)).splitlines()
        return dict(zip(SETTINGS, lines, strict=True))

    assert fingerprint_all(0) == fingerprint_all(1)


def test_fingerprint_follows_imports_of_project_modules(tmp_path):
    script = REPORT + textwrap.dedent("""
        def import_name():
            from settings import SCALE
        def import_module():
            import settings
        print(fingerprint_function(import_name))
        print(fingerprint_function(import_module))
        import settings
        print(fingerprint_function(lambda: settings.SCALE))
        print(fingerprint_function(lambda: vars(settings)))
        print(fingerprint_function(lambda: settings.OTHER))
    """)
    outputs = []
    for scale in (1, 2):
        (tmp_path / "settings.py").write_text(f"SCALE = {scale}\nOTHER = 0")
        outputs.append(run_script(tmp_path, script).splitlines())
    assert [a != b for a, b in zip(*outputs, strict=True)] == [True, True, True, True, False]


def test_attribute_name_is_not_taken_for_a_global():
    source = "model = VALUE\nfn = lambda row: row.model"
    first, second = (fingerprint_function(define_function(source, value)) for value in (1, 2))
    assert first == second


def test_changed_variable_is_named():
    first, second = (fingerprint_function(define_function(SETTINGS["helper"], v)) for v in (1, 2))
    assert find_changed_component(second, [first]) == "the variable SCALE"


def test_unpicklable_object_counts_by_its_type():
    def fingerprint(value):
        return fingerprint_function(functools.partial(print, value))

    assert fingerprint(threading.Lock()) == fingerprint(threading.Lock())
    assert fingerprint(threading.Lock()) != fingerprint(threading.RLock())


def test_digest_ignores_object_identity():
    text = "a b"
    row = [1]
    assert hash_data([text, text, row, row]) == hash_data([text, " ".join("ab"), [1], [1]])
    assert hash_data(np.eye(3)[:, :2]) == hash_data(np.asfortranarray(np.eye(3)[:, :2]))


def test_distinct_values_have_distinct_digests():
    values = [1, 1.0, True, "1", b"1", [1], (1,), {1}, {1: None}, [[1]], [], bytearray(b"1")]
    assert len(set(map(hash_data, values))) == len(values)


def test_deep_and_shared_structures_are_hashed():
    def create_structures(leaf):
        chain = shared = leaf
        for _ in range(5000):
            chain = types.SimpleNamespace(next=chain)
        for _ in range(50):
            shared = [shared, shared]
        return chain, shared

    for first, second in zip(create_structures(1), create_structures(2), strict=True):
        assert hash_data(first) != hash_data(second)


def test_builtin_functions_have_literal_stored_names(monkeypatch):
    builtins = [ap.stack, as_windows, sequence_length, ap.pad(3, value=-1)]
    expected = list(map(fingerprint_function, builtins))
    for fn in builtins[:3]:
        monkeypatch.setattr(fn, "__name__", "renamed")
    names = ["stack", "as_windows", "sequence_length", "pad(length=3, value=-1)"]
    assert list(map(get_builtin_name, builtins)) == names
    assert list(map(fingerprint_function, builtins)) == expected
