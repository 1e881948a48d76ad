"""The runner of version 1 of the code grader. Its results must never change."""

import builtins
import json
import os
import sys
from functools import partial
from typing import Any

from node.rewards.inside.streams import channel, execute

# Solutions in the published data sets take these for granted.
_PREAMBLE = """
import bisect, collections, copy, functools, heapq, itertools, math, operator, random, re, string
import sys
from bisect import *
from collections import *
from functools import *
from heapq import *
from itertools import *
from math import *
from typing import *
from builtins import pow
random.seed(0)
"""
_COLLECTIONS = (list, tuple, set, frozenset)


def _plain(value: Any) -> Any:
    """JSON in which every list opens with the name of what it was."""
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    if isinstance(value, dict):
        return ["dict", *map(_plain, value.items())]
    if isinstance(value, (bytes, bytearray)):
        return ["bytes", *value]
    if isinstance(value, complex):
        return ["complex", repr(value)]
    kind = next((each for each in _COLLECTIONS if isinstance(value, each)), list)
    return [kind.__name__, *map(_plain, value)]


def restored(value: Any) -> Any:
    if not isinstance(value, list):
        return value
    name, *items = value
    if name == "complex":
        return complex(*items)
    kinds: dict[str, Any] = {each.__name__: each for each in (*_COLLECTIONS, dict, bytes)}
    return kinds[name](map(restored, items))


def call_line(name: str, arguments: Any, named: dict[str, Any]) -> str:
    return json.dumps(_plain([name, arguments, named])) + "\n"


def _serve(job: dict[str, Any], space: dict[str, Any]) -> None:
    calls, replies = channel(restored)
    given = dict(space)
    execute(job["code"], space)
    own = [n for n, v in space.items() if callable(v) and v is not given.get(n)]
    print(json.dumps(_plain(own)), file=replies)
    for name, arguments, named in calls:
        is_method = hasattr(space.get("Solution"), name)
        function = getattr(space["Solution"](), name) if is_method else space[name]
        print(json.dumps(_plain(function(*arguments, **named))), file=replies)


def _test(job: dict[str, Any], space: dict[str, Any]) -> None:
    replies, calls = channel(restored)

    def call(name: str, *arguments: Any, **named: Any) -> Any:
        calls.write(call_line(name, arguments, named))
        try:
            return next(replies)
        except Exception:
            os._exit(1)  # Not an exception, which a test might catch or expect.

    execute(job["setup"], space)
    offered = next(replies)
    # A solution must not get to replace `abs`, or a helper that the task's own code has defined.
    names = [n for n in offered if n not in space and not hasattr(builtins, n)]
    space.update({name: partial(call, name) for name in filter(None, [job["function"], *names])})
    execute(job["code"], space)


def run_job(job: dict[str, Any]) -> None:
    space: dict[str, Any] = {"__name__": "__main__" if job["mode"] == "script" else "solution"}
    space.update(exit=sys.exit, quit=sys.exit)
    execute([_PREAMBLE], space)
    if job["mode"] == "script":
        execute(job["code"], space)
    else:
        {"serve": _serve, "test": _test}[job["mode"]](job, space)
