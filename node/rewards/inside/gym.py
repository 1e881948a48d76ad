"""Writes the score that one of reasoning-gym's graders gives an answer. Some `eval` the answer."""

import ast
import importlib
import os
import sys
from types import ModuleType
from typing import Any

from node.rewards.inside.streams import channel

#: Opens what is written in place of a score.
FAULT = "its grader cannot be loaded in the sandbox: "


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
        print(f"{FAULT}{error!r}", file=result, flush=True)
        return
    try:
        score = float(grader.score_answer(job["answer"], entry))
    except BaseException:  # Not all of them expect nonsense.
        score = 0.0
    print(score, file=result, flush=True)
    os._exit(0)
