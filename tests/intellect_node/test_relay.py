"""A relayed function's version tells whether a call means the run that an earlier one began."""

import os
import subprocess
import sys
from contextlib import closing
from types import ModuleType

import pytest

from intellect_node._relay import Relay

IMPORTS = "import argparse, dataclasses, enum, functools, logging, os, re, textwrap, threading\n"
# Each defines `f`, whose behaviour depends on VALUE.
SCRIPTS = {
    "a constant": "def f(**_): return [VALUE]",
    "an argument's name": "def f(column_VALUE): return column_VALUE",
    "a closure": "def make(w): return lambda **_: [w]\nf = make(VALUE)",
    "a default": "def f(w=VALUE, **_): return [w]",
    "a keyword's default": "def f(*, w=VALUE, **_): return [w]",
    "a partial's argument": "f = functools.partial(lambda w, **_: [w], VALUE)",
    "a partial's keyword": "f = functools.partial(lambda w, **_: [w], w=VALUE)",
    "a global": "W = {'a': [VALUE], 'b': {'x', 'y', 'z'}}\nf = lambda c: [W['a'][0] for _ in c]",
    "a helper's global": "W = VALUE\ndef g(n): return n and g(n - 1) + W\nf = lambda: [g(1)]",
    "a cached helper": "@functools.cache\ndef g(): return VALUE\nf = lambda: [g()]",
    "a decorator": "def g(): return [VALUE]\nf = functools.wraps(g)(lambda: g())",
    "an attribute": (
        "class R:\n def __init__(s): s._w, s.lock, s.me = VALUE, threading.Lock(), s\n"
        " def __call__(s): return [s._w]\nf = R()"
    ),
    "a slot": (
        "@dataclasses.dataclass(slots=True)\nclass R:\n w: int\n def m(s): ...\nf = R(VALUE).m"
    ),
    "a base's method": (
        "class B:\n @staticmethod\n def w(): return VALUE\n"
        "class R(B):\n def __call__(s): return [s.w()]\nf = R()"
    ),
    "a property": "class R:\n w = property(lambda s: VALUE)\nr = R()\nf = lambda: [r.w]",
    "an enum": "E = enum.Enum('E', 'N1 N2')\ne = E.NVALUE\nf = lambda: [e.value]",
    "arguments": "a = argparse.Namespace(max_tokens=VALUE)\nf = lambda: [a.max_tokens]",
    "a pattern": "m = re.compile('a' * 300 + 'VALUE').match\nf = lambda c: map(m, c)",
    "a library's object": (
        "w, log = textwrap.TextWrapper(VALUE), logging.getLogger()\nf = lambda: log.info(w.wrap)"
    ),
    "an array": "import numpy\nw = numpy.eye(99); w[50, 3] = VALUE\nf = lambda: w[50]",
    "a variable": "os.environ['WEIGHT'] = 'VALUE'\nf = lambda: [float(os.environ['WEIGHT'])]",
}


def function_of(script, value=1, **space):
    space = {"__name__": "mine", **space}
    exec(IMPORTS + script.replace("VALUE", str(value)), space)
    return space["f"]


@pytest.fixture
def version(tmp_path, monkeypatch):
    monkeypatch.setenv("WEIGHT", "")

    def of(function, during=lambda: None):
        with closing(Relay([function], tmp_path)) as relay:
            during()
            return (tmp_path / relay.plugins[0].rpartition(":")[0]).read_text()

    return of


@pytest.mark.parametrize("script", SCRIPTS.values(), ids=SCRIPTS)
def test_another_value_is_another_version(version, script):
    first, again, other = (version(function_of(script, value)) for value in (1, 1, 2))
    assert first == again != other


def test_a_value_in_a_module_of_ones_own_counts(version):
    settings = ModuleType("mine")
    function = function_of("f = lambda: [settings.W]", settings=settings)
    settings.W = 1
    settings.unused = 1
    first = version(function)
    settings.unused = 2
    assert version(function) == first
    settings.W = 2
    assert version(function) != first


def test_another_process_finds_the_same_versions():
    """Its sets have another order, its objects other addresses, and its code other lines."""
    program = (
        "from intellect_node._relay import _version\n"
        "from tests.intellect_node.test_relay import SCRIPTS, function_of, os\n"
        "blanks = '\\n' * int(os.environ['PYTHONHASHSEED'])\n"
        "print(*(_version(function_of(blanks + each)) for each in SCRIPTS.values()))"
    )
    first, second = (
        subprocess.check_output(
            [sys.executable, "-c", program], env=os.environ | {"PYTHONHASHSEED": seed}
        ).split()
        for seed in "12"
    )
    assert first == second
    assert len(set(first)) == len(SCRIPTS)


def test_what_a_function_records_as_it_works_is_no_change(version):
    seen = []
    weights = [1]

    def reward():
        seen.append(weights[0])

    first = version(reward, during=reward)
    assert version(reward, during=reward) == version(reward) == first
    weights[0] = 2
    assert version(reward) != first


def test_a_renewed_credential_is_no_change(version):
    script = "os.environ['WEIGHT'] = ''\nc = argparse.Namespace(api_key='VALUE')\nf = lambda: c"
    assert version(function_of(script, 1)) == version(function_of(script, 2))
