"""Writes the score that one of reasoning-gym's graders gives an answer. Some `eval` the answer."""

import importlib
import os
import sys
from types import ModuleType
from typing import Any

from node.rewards.inside.streams import channel


def run_job(job: dict[str, Any]) -> None:
    _, result = channel(str)
    sys.path += job["folders"]
    # The packages' own files import a hundred data sets, which takes ten times as long as one.
    for name, folder in job["packages"].items():
        sys.modules[name] = package = ModuleType(name)
        package.__path__ = [folder]
    importlib.import_module(job["module"])
    factory = importlib.import_module("reasoning_gym.factory")
    grader = factory.create_dataset(job["name"], **job["options"])
    try:
        score = float(grader.score_answer(job["answer"], job["entry"]))
    except BaseException:  # Not all of them expect nonsense.
        score = 0.0
    print(score, file=result, flush=True)
    os._exit(0)
