"""Writes the score that one of reasoning-gym's graders gives an answer. Some `eval` the answer.

It writes a JSON object: with the `score`, or with the `fault` that kept the grader from loading.
"""

import ast
import builtins
import dis
import importlib
import json
import os
import sys
from types import CodeType, ModuleType
from typing import Any

from node.rewards.inside.streams import channel


def run_job(job: dict[str, Any]) -> None:
    _, result = channel(str)
    sys.path += job["folders"]
    # The packages' own files import a hundred data sets, which takes ten times as long as one.
    for name, folder in job["packages"].items():
        sys.modules[name] = package = ModuleType(name)
        package.__path__ = [folder]
    try:
        # In any other order they import each other.
        names = ("reasoning_gym.coaching", job["module"], "reasoning_gym.factory")
        *_, factory = map(importlib.import_module, names)
        grader = factory.create_dataset(job["name"], **job["options"])
        entry = job["entry"] | {"metadata": ast.literal_eval(job["entry"]["metadata"])}
    except Exception as error:
        print(json.dumps({"fault": repr(error)}), file=result, flush=True)
        return
    _confine_eval()
    try:
        score = float(grader.score_answer(job["answer"], entry))
    except BaseException:  # Not all of them expect nonsense.
        score = 0.0
    print(json.dumps({"score": score}), file=result, flush=True)
    os._exit(0)


def _confine_eval() -> None:
    """An answer that ran as a program could read the gold, or write its own score."""
    stock = eval

    def confined(source: Any, names: Any = None, own: Any = None) -> Any:
        caller = sys._getframe(1)
        if names is None:
            names, own = caller.f_globals, caller.f_locals
        if caller.f_globals["__name__"].startswith(("reasoning_gym.", "sympy.parsing.")):
            if isinstance(source, str):
                source = compile(source.strip(), "<answer>", "eval")
            if not _is_formula(source, {**names, **(own or {})}):
                raise ValueError("an answer is a value or a formula, and no program")
        return stock(source, names, own)

    vars(builtins).update(eval=confined)


def _is_formula(code: CodeType, names: dict[str, Any]) -> bool:
    """Of literals, operators, and SymPy's symbols and mathematical functions."""

    def is_mathematics(value: object) -> bool:
        kind = value if isinstance(value, type) else type(value)
        is_term = any(each.__module__ == "sympy.core.basic" for each in kind.__mro__)
        return is_term or str(getattr(value, "__module__", "")).startswith("sympy.functions.")

    uses = (each for each in dis.get_instructions(code) if each.opcode in dis.hasname)
    return not any(isinstance(each, CodeType) for each in code.co_consts) and all(
        each.opname == "LOAD_NAME" and is_mathematics(names.get(each.argval)) for each in uses
    )
