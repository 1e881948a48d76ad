"""Runs tests that are written for pytest or unittest. The sandbox has no pytest.

So this module stands in for it, with the few names that published tasks use.
"""

import inspect
import itertools
import re
import unittest
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

#: A task whose tests use any other name of pytest is left out.
PYTEST_NAMES = ("approx", "fail", "main", "mark.parametrize", "raises")


def run_tests(space: dict[str, Any]) -> None:
    """Raises at the first that fails."""
    for name, found in [*space.items()]:
        if isinstance(found, type) and issubclass(found, unittest.TestCase):
            unittest.defaultTestLoader.loadTestsFromTestCase(found).debug()
        elif isinstance(found, type) and name.startswith("Test"):
            for method in (each for each in dir(found) if each.startswith("test")):
                instance = found()
                getattr(instance, "setup_method", lambda: None)()
                _run(getattr(instance, method))
        elif inspect.isfunction(found) and name.startswith("test"):
            _run(found)


def _run(test: Callable[..., object]) -> None:
    for cases in itertools.product(*getattr(test, "cases", ())):
        test(**{name: value for case in cases for name, value in case.items()})


def _parametrize(names: Any, values: Any, **_: object) -> Callable[[Any], Any]:
    listed = re.findall(r"\w+", names) if isinstance(names, str) else names
    is_single = isinstance(names, str) and "," not in names
    cases = [dict(zip(listed, [each] if is_single else each, strict=True)) for each in values]

    def marked(test: Any) -> Any:
        test.cases = [*getattr(test, "cases", ()), cases]
        return test

    return marked


mark = SimpleNamespace(parametrize=_parametrize)


@contextmanager
def raises(kind: Any, match: str = "") -> Iterator[SimpleNamespace]:
    caught = SimpleNamespace()
    try:
        yield caught
    except kind as error:
        caught.value, caught.type = error, type(error)
        if not re.search(match, str(error)):
            fail()
    else:
        fail()


def fail(*_: object, **__: object) -> None:
    raise SystemExit(1)  # Not an `Exception`, which a test might catch.


def main(*_: object) -> None:
    """The tests are run anyway."""


class approx:
    def __init__(self, expected: Any, rel: float | None = None, abs: float | None = None) -> None:
        self._expected = expected
        usual = 1e-6 if abs is None else 0.0
        self._relative = usual if rel is None else rel
        self._absolute = 1e-12 if abs is None else abs

    def __eq__(self, other: object) -> bool:
        return self._is_near(other, self._expected)

    def _is_near(self, got: Any, due: Any) -> bool:
        if isinstance(due, dict) and isinstance(got, dict):
            return got.keys() == due.keys() and all(self._is_near(got[k], due[k]) for k in due)
        if isinstance(due, list | tuple) and isinstance(got, list | tuple):
            return len(got) == len(due) and all(map(self._is_near, got, due))
        if isinstance(due, int | float) and isinstance(got, int | float) and got != due:
            return abs(got - due) <= max(self._relative * abs(due), self._absolute)
        return bool(got == due)
