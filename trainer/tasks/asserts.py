"""What a task's test code needs of the solution and of the sandbox, as its syntax shows."""

import ast
import builtins
import importlib
import sys
from collections.abc import Iterable
from functools import cache
from typing import TypeGuard

from msgspec.structs import replace

from node.rewards.code import Tests, with_body
from node.rewards.inside.runner import LIBRARIES
from node.rewards.inside.suites import PYTEST_NAMES
from node.rewards.inside.values import MODULE
from trainer.tasks.cells import Unearnable
from trainer.tasks.code_tests import from_asserts

# Tests put these around the call that they are about.
_WRAPPERS = {"abs", "all", "any", "bool", "dict", "float", "frozenset", "int", "isinstance", "len"}
_WRAPPERS |= {"list", "round", "set", "sorted", "str", "tuple", "type", "Counter", "isclose"}


def tests_from(code: list[str], setup: str, entry_point: str, reference: str) -> Tests:
    """The tests in this code. `reference` is the source's own solution. Raises `ValueError`."""
    tests = replace(from_asserts([*code], with_body(setup), entry_point), setup=setup)
    nodes = _nodes(*code)
    called = _callees(nodes)
    is_suite = any(_is_test(node) and node.name not in called for node in _top(*code))
    if is_suite:
        tests = replace(tests, form="suite")
        _check_suite(nodes)
    for node in (*nodes, *_nodes(with_body(setup))):
        _check_import(node, is_suite)
    has_check = any(isinstance(each, ast.FunctionDef) and each.name == "check" for each in nodes)
    if entry_point:
        names = [each.id for each in _nodes(entry_point) if isinstance(each, ast.Name)][:1]
    else:
        bound = _bound(_nodes(with_body(setup), *code))
        names = _imported(nodes) or _solutions_names(nodes, bound, reference)
    if not names:
        raise Unearnable("the tests call no function of the solution, so any would pass")
    if has_check and "check" not in called:
        tests = replace(tests, inputs=[*code, f"check({entry_point or names[0]})"])
    return replace(tests, names=names)


def interface(tests: Tests, reference: str) -> list[str]:
    """A line for each of `names`. It shows no value of any test."""
    defined = {n.name: n for n in _nodes(reference) if isinstance(n, ast.FunctionDef)}
    found = (n for n in reversed(_nodes(*tests.inputs)) if isinstance(n, ast.Call))
    calls = {ast.unparse(each.func).removeprefix(f"{MODULE}."): each for each in found}
    lines = []
    for name in tests.names:
        if name in defined:
            lines.append(f"def {name}({ast.unparse(defined[name].args)})")
        elif call := calls.get(name):
            arguments = [f"arg{number}" for number, _ in enumerate(call.args, 1)]
            arguments += [each.arg for each in call.keywords if each.arg]
            lines.append(f"{name}({', '.join(arguments)})")
        else:
            lines.append(tests.function or name)
    return lines


def is_python(text: str) -> bool:
    return bool(_nodes(with_body(text)))


def _solutions_names(nodes: list[ast.AST], bound: set[str], reference: str) -> list[str]:
    """A name that Python or a library has too is the solution's if an assert is about it."""
    called = _callees(nodes)
    if own := [name for name in called if name in _defined(reference) - bound]:
        return list(dict.fromkeys(own))
    subjects = []
    for node in (each for each in nodes if isinstance(each, ast.Assert)):
        side = node.test.left if isinstance(node.test, ast.Compare) else node.test
        calls = _callees(ast.walk(side))
        if all(name in _known() for name in calls):
            subjects += [name for name in calls if name not in _WRAPPERS][:1] or calls[-1:]
    unknown = [name for name in called if name not in _known() | bound]
    subjects = [name for name in subjects if not (unknown and hasattr(builtins, name))]
    return [name for name in dict.fromkeys([*unknown, *subjects]) if name not in bound]


def _nodes(*sources: str) -> list[ast.AST]:
    try:
        return [node for source in sources for node in ast.walk(ast.parse(source))]
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return []


def _callees(nodes: Iterable[ast.AST]) -> list[str]:
    functions = (node.func for node in nodes if isinstance(node, ast.Call))
    return [each.id for each in functions if isinstance(each, ast.Name)]


def _top(*sources: str) -> list[ast.AST]:
    modules = (node for node in _nodes(*sources) if isinstance(node, ast.Module))
    return [node for module in modules for node in module.body]


def _defined(source: str) -> set[str]:
    return _bound([n for each in _top(source) for n in (each, *getattr(each, "targets", ()))])


def _is_test(node: ast.AST) -> TypeGuard[ast.FunctionDef | ast.ClassDef]:
    """As pytest would collect it."""
    if isinstance(node, ast.ClassDef):
        return any(map(_is_test, node.body))
    return isinstance(node, ast.FunctionDef) and node.name.startswith("test")


def _imported(nodes: list[ast.AST]) -> list[str]:
    """The names that the tests take from the module `solution`."""
    names = []
    is_rebound = MODULE in _bound([each for each in nodes if not isinstance(each, ast.alias)])
    for node in nodes:
        match node:
            case ast.ImportFrom(module=module, names=aliases) if module == MODULE:
                names += [each.name for each in aliases if each.name != "*"]
            case ast.Attribute(value=ast.Name(id=name)) if name == MODULE and not is_rebound:
                names.append(node.attr)
    return list(dict.fromkeys(names))


def _check_suite(nodes: list[ast.AST]) -> None:
    """Fixtures and patches would act in the tests' sandbox, and never reach the solution."""
    used = []
    for node in nodes:
        if isinstance(node, ast.Attribute):
            used.append(ast.unparse(node))
        elif isinstance(node, ast.ImportFrom):
            used += [f"{node.module}.{each.name}" for each in node.names]
        elif isinstance(node, ast.FunctionDef) and node.name.startswith("test"):
            marked = " ".join(map(ast.unparse, node.decorator_list))
            fixtures = [a.arg for a in node.args.args if a.arg != "self" and a.arg not in marked]
            if fixtures:
                raise Unearnable(
                    f"its tests need the fixture {fixtures[0]}, which the sandbox lacks"
                )
    allowed = {"pytest.mark", *(f"pytest.{name}" for name in PYTEST_NAMES)}
    for name in used:
        if (name.startswith("pytest.") and name not in allowed) or name.endswith("mock.patch"):
            raise Unearnable(f"its tests use {name}, which the sandbox lacks")


def _bound(nodes: list[ast.AST]) -> set[str]:
    names = set()
    for node in nodes:
        match node:
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name) | ast.arg(arg=name):
                names.add(name)
            case ast.Name(id=name, ctx=ast.Store()):
                names.add(name)
            case ast.alias():
                names.add(node.asname or node.name)
    return names


@cache
def _known() -> set[str]:
    modules = [builtins, *map(importlib.import_module, LIBRARIES)]
    return {name for module in modules for name in getattr(module, "__all__", vars(module))}


def _check_import(node: ast.AST, is_suite: bool) -> None:
    if isinstance(node, ast.Import):
        modules = [each.name for each in node.names]
    elif isinstance(node, ast.ImportFrom):
        modules = [node.module or "."]
    else:
        return
    ours = ("numpy", MODULE, "pytest") if is_suite else ("numpy", MODULE)
    for name in modules:
        if name.partition(".")[0] not in {*sys.stdlib_module_names, *ours}:
            raise Unearnable(f"the tests import {name}, and the sandbox has only NumPy")
