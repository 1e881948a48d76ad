"""A data set of reasoning-gym: its rows, and an episode of one turn that its grader scores."""

import difflib
import json
import math
import site
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy
from reasoning_gym.factory import DATASETS, create_dataset
from reasoning_gym.utils import SYSTEM_PROMPTS, extract_answer

from node.environments.env import Env, EnvFactory, EnvResponse, Row
from node.environments.replies import ModelReply
from node.errors import UserError
from node.rewards.meter import Meter, OutOfTime
from node.rewards.sandbox import output_of

_SIZE = 2000
_SECONDS = 20.0


class Gym(EnvFactory):
    """A data set of reasoning-gym. `options` are its own, such as its `size`."""

    needs_own_rows = True
    speaks = False
    instructions = SYSTEM_PROMPTS["default"]

    def __init__(self, name: str, options: Row) -> None:
        if name == "composite":
            raise UserError("name each of its data sets in a [[tasks.mix]]")
        if name not in DATASETS:
            close = ", ".join(difflib.get_close_matches(name, DATASETS, cutoff=0.4))
            raise UserError(f"reasoning-gym has no data set {name!r}; similar are: {close}")
        self._name = name
        self._options = {"size": _SIZE} | options
        module = DATASETS[name][0].__module__
        packages = [module[:end] for end, each in enumerate(module) if each == "."]
        folders = {each: sys.modules[each].__path__[0] for each in packages}
        libraries = {str(Path(folders["reasoning_gym"]).parent), *site.getsitepackages()}
        self.job: dict[str, object] = {
            "runner": "gym",
            "name": name,
            "module": module,
            "options": {"seed": 0} | options,
            "packages": folders,
            "folders": sorted(libraries),
        }

    def new_env(self) -> Env:
        return _GymEnv(self.job)

    def rows(self, seed: int) -> Iterator[Row]:
        # Item n comes from the seed plus n, so the seeds of two runs must lie far apart.
        options = {"seed": (seed << 20) % (1 << 31)} | self._options
        for entry in create_dataset(self._name, **options):
            # JSON would turn tuples into lists, which some graders take for a wrong answer.
            metadata = repr(_literal(entry["metadata"]))
            yield {"prompt": entry["question"], "answer": entry["answer"], "metadata": metadata}


def _literal(value: Any) -> Any:
    if isinstance(value, dict):
        return {_literal(key): _literal(each) for key, each in value.items()}
    if isinstance(value, list | tuple | set):
        return (list if isinstance(value, list) else tuple)(map(_literal, value))
    if isinstance(value, numpy.generic | numpy.ndarray):
        return _literal(value.tolist())
    is_finite = type(value) is float and math.isfinite(value)
    return value if is_finite or value is None or type(value) in (bool, int) else str(value)


class _GymEnv(Env):
    def __init__(self, job: dict[str, object]) -> None:
        self._job = job
        self._answer: str | None = None

    def begin(self, seed: int, row: Row) -> str:
        self._entry = row | {"question": row["prompt"]}
        return ""

    def answer(self, reply: ModelReply) -> EnvResponse | None:
        # The library's pattern takes quadratic time over tags that are never closed.
        before, closer, _ = reply.answer.rpartition("</answer>")
        self._answer = extract_answer(before[before.rfind("<answer>") :] + closer)
        return None

    def reward(self) -> float:
        if self._answer is None:
            return 0.0
        job = self._job | {"answer": self._answer, "entry": self._entry}
        try:
            result = json.loads(output_of(job, "", Meter(_SECONDS)) or "")
        except (OutOfTime, ValueError):  # The answer has kept its grader busy, or has crashed it.
            return 0.0
        match result:
            case {"fault": fault}:
                raise RuntimeError(f"its grader cannot be loaded in the sandbox: {fault}")
            case {"score": float(score)} if 0 <= score <= 1:
                return score
        return 0.0
