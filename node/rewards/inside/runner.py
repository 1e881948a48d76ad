"""Runs a job, in one of three modes.

    script   run the code on the standard streams
    serve    run the code, then answer requests about what it defined: a line of JSON for each
    test     run the task's asserts, with each of `names` standing for one in a `serve` sandbox

So a solution cannot read the asserts. `values` says what crosses between the two.
"""

import builtins
import json
import operator
import os
import sys
from types import ModuleType
from typing import Any

from node.rewards.inside.streams import channel, execute
from node.rewards.inside.values import MODULE, Crossing

#: The published data sets take all that is in these for granted.
LIBRARIES = ("typing", "bisect", "collections", "functools", "heapq", "itertools", "math")
# The modules come last, to keep their names.
_PREAMBLE = f"""
{"; ".join(f"from {name} import *" for name in LIBRARIES)}
from builtins import pow
import bisect, collections, copy, functools, heapq, itertools, math, operator, random, re, string
import sys
random.seed(0)
"""
_STREAMS = {"/dev/stdin": 0, "/dev/stdout": 1, "/dev/stderr": 2}
_OPERATIONS: dict[str, Any] = {
    "getitem": operator.getitem,
    **{each.__name__: each for each in (getattr, setattr, list, bool, len, str)},
}


def run_job(job: dict[str, Any]) -> None:
    name = "__main__" if job["mode"] == "script" else MODULE
    module = ModuleType(name)
    space = vars(module)
    sys.modules[name] = module
    space["__file__"] = "/tmp/solution.py"
    stock = open

    def opening(file: Any, *arguments: Any, **named: Any) -> Any:
        """The streams' files are links into /proc, which the sandbox lacks."""
        is_stream = isinstance(file, str) and file in _STREAMS
        return stock(os.dup(_STREAMS[file]) if is_stream else file, *arguments, **named)

    vars(builtins).update(open=opening, exit=sys.exit, quit=sys.exit)
    execute([_PREAMBLE], space)
    if job["mode"] == "script":
        execute(job["code"], space)
    elif job["mode"] == "serve":
        _serve(job, space)
    else:
        _test(job, space)


def _set_up(job: dict[str, Any], space: dict[str, Any]) -> dict[str, type]:
    """Runs the task's own code, and returns the classes that it defines for both sides."""
    execute(job.get("setup", []), space)
    classes = {name: each for name, each in space.items() if isinstance(each, type)}
    own = {name: each for name, each in classes.items() if each.__module__ == MODULE}
    return {name: each for name, each in own.items() if name not in job.get("names", ())}


def _serve(job: dict[str, Any], space: dict[str, Any]) -> None:
    requests, replies = channel(lambda line: crossing.restored(line))
    libraries = dict(space)
    crossing = Crossing(_set_up(job, space), space)
    execute(job["code"], space)

    def find(name: str) -> Any:
        if hasattr(space.get("Solution"), name):
            return getattr(space["Solution"](), name)
        if name in libraries and space[name] is libraries[name] and name not in job["imported"]:
            raise NameError(name)  # A library's function of that name is not the solution's.
        return space[name]

    def call(function: Any, arguments: Any, named: dict[str, Any]) -> Any:
        return (find(function) if isinstance(function, str) else function)(*arguments, **named)

    operations: dict[str, Any] = _OPERATIONS | {"find": find, "call": call}
    for operation, *operands in requests:
        try:
            result = operations[operation](*operands)
            # A function that returns nothing may have given its result in its arguments.
            changed = operands[1] if operation == "call" and result is None else ()
            reply = crossing.plain(["returned", result, changed])
        except Exception as error:
            kind = next(each for each in type(error).__mro__ if each.__module__ == "builtins")
            reply = crossing.plain(["raised", kind, str(error)])
        print(json.dumps(reply), file=replies)


def _test(job: dict[str, Any], space: dict[str, Any]) -> None:
    replies, requests = channel(lambda line: crossing.restored(line))
    calls = 0

    def ask(operation: str, *operands: Any) -> Any:
        nonlocal calls
        if operation == "call":
            calls += 1
        print(json.dumps(crossing.plain([operation, *operands])), file=requests)
        try:
            outcome, result, more = next(replies)
            # An exit would pass the tests, and a StopIteration could end their loop.
            assert outcome != "raised" or issubclass(result, Exception)
            assert result is not StopIteration
        except Exception:
            os._exit(1)  # Not an exception, which a test might catch or expect.
        if outcome == "raised":
            raise result(more)
        if operation == "call" and result is None:
            for before, after in zip(operands[1], more, strict=True):
                _overwrite(before, after)
        return result

    crossing = Crossing(_set_up(job, space), ask=ask)
    space.update({name: ask("find", name) for name in job["names"]})
    if not all(callable(space[name]) for name in job["names"]):
        sys.exit(1)
    if job["is_suite"]:
        from node.rewards.inside import suites  # unittest is slow to import.

        sys.modules["pytest"] = suites
        execute(job["code"], space)
        suites.run_tests(space)
    else:
        execute(job["code"], space)
    sys.exit(not calls)  # Tests that never call the solution would pass any.


def _overwrite(argument: Any, changed: Any) -> None:
    if isinstance(argument, list):
        argument[:] = changed
    elif isinstance(argument, (dict, set)):
        argument.clear()
        argument.update(changed)
    elif type(argument) is type(changed) and type(argument).__module__ == MODULE:
        vars(argument).update(vars(changed))
