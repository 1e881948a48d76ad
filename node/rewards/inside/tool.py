"""Runs a program for the tool `python`, and writes what it printed and its error, as JSON."""

import ast
import io
import json
import os
import random
import sys
import traceback
from typing import Any

from node.rewards.inside.streams import channel

_FILE = "<program>"
_KEPT = 1 << 16


def run_job(job: dict[str, Any]) -> None:
    _, result = channel(str)
    sys.stdout = sys.stderr = printed = io.StringIO()
    error = ""
    try:
        _run(job["code"])
    except SystemExit:
        pass
    except BaseException as raised:
        # A whole traceback would hold this machine's paths.
        frames = traceback.extract_tb(raised.__traceback__)
        lines = [f" (line {each.lineno})" for each in frames if each.filename == _FILE]
        error = f"{type(raised).__name__}: {raised}"[:_KEPT] + "".join(lines[-1:])
    text = printed.getvalue()
    print(json.dumps([text[:_KEPT] + text[_KEPT:][-_KEPT:], error]), file=result, flush=True)
    os._exit(0)  # It may have left threads.


def _run(code: str) -> None:
    """The validator must see the same, so the usual generators of random numbers are seeded."""
    random.seed(0)
    if "numpy" in code:
        import numpy.random

        numpy.random.seed(0)
    program = ast.parse(code, _FILE)
    space = {"__name__": "__main__"}
    last = program.body.pop() if program.body and isinstance(program.body[-1], ast.Expr) else None
    exec(compile(program, _FILE, "exec"), space)
    if last:
        exec(compile(ast.Interactive([last]), _FILE, "single"), space)
