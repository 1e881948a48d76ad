"""From a task's completions to their rewards, in the same way on every machine.

Workers, validators and the owner all call `Rewards.score`. A run's `graded_by` says only which of
them have the answers, and so where that happens.
"""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from node.protocol.fields import digest_of
from node.protocol.run import GRADER_VERSION, is_plugin
from node.rewards.calling import RewardCall, RewardResult, TrainerState
from node.rewards.grading import Graders, as_graded
from node.rewards.inputs import DecodedGroup, GradingSpec
from node.rewards.plugins import Plugin
from node.rewards.scores import for_training

#: The name of the part of a reward that an episode's environment gives.
ENV_PART = "environment"


@dataclass(frozen=True)
class RewardFormula:
    """The parts of a source's reward. With none, each row's schema chooses a built-in grader."""

    built_in: str | None = None
    plugins: tuple[Plugin, ...] = ()
    #: By the name of a part. Any other has a weight of 1.
    weights: dict[str, float] = field(default_factory=dict)
    #: An environment with no reward gives 0, which would be a score for what nothing has scored.
    env_has_reward: bool = True


@dataclass(frozen=True)
class Scores:
    """The rewards of a task's completions. `result` has each part, and what functions logged."""

    result: RewardResult
    weights: dict[str, float]
    #: Which of them ran out of time in a built-in grader. That part is then 0.
    timed_out: list[bool]

    @cached_property
    def totals(self) -> list[float | None]:
        """The weighted sum for each completion, or None for one that no part has scored."""
        return [self._total(sample) for sample in range(len(self.timed_out))]

    @property
    def for_training(self) -> tuple[float, ...]:
        return for_training(self.totals)

    def _total(self, sample: int) -> float | None:
        parts = self.result.parts_of(sample).items()
        terms = [self.weights.get(name, 1.0) * score for name, score in parts if score is not None]
        return math.fsum(terms) if terms else None


class Rewards:
    """Adds up what reward functions, a built-in grader and an environment give a completion.

    Only the owner has `formulas`, one for each source of its config. A task that is served with its
    answer names its one grader itself. Any number of threads may call `score`.
    """

    def __init__(self, graders: Graders, formulas: Sequence[RewardFormula] = ()) -> None:
        self._graders = graders
        self._formulas = formulas
        # They are loaded together, so that the functions of one file share whatever it loads.
        self._plugins = tuple(dict.fromkeys(each for f in formulas for each in f.plugins))

    def close(self) -> None:
        self._graders.close()

    def score(self, spec: GradingSpec, group: DecodedGroup, state: TrainerState) -> Scores:
        """Raises `RewardFailed` where the cause of a failure need not be a completion."""
        formula = self._formula_for(spec)
        result = RewardResult()
        timed_out = [False] * len(group.texts)
        has_functions = bool(formula.plugins and spec.columns)
        if has_functions:
            result = self._call_functions(formula, spec, RewardCall(spec.columns, group, state))
        is_built_in = bool(spec.grader) and not is_plugin(spec.grader)
        if is_built_in and (formula.built_in or not has_functions):
            texts = as_graded(spec.grader, group)
            found = self._graders.grade(spec.grader, texts, spec.answer)
            result.parts[spec.grader] = [each or 0.0 for each in found]
            timed_out = [each is None for each in found]
        if group.outcomes and (formula.env_has_reward or not result.parts):
            result.parts[ENV_PART] = [each.reward for each in group.outcomes]
        return Scores(result, formula.weights, timed_out)

    def versions(self) -> dict[str, dict[str, object]]:
        """The version and the weight of each part. A version stands for all the files it runs."""
        files = ""
        if self._plugins:
            files = json.dumps(self._graders.pool(self._plugins).modules())
        versions = {
            each.name: digest_of(f"{each.version}{files}".encode())[:12] for each in self._plugins
        }
        parts: dict[str, dict[str, object]] = {}
        for number, formula in enumerate(self._formulas, 1):
            prefix = f"{number}/" if len(self._formulas) > 1 else ""
            for name, weight in (formula.weights or {"built-in": 1.0}).items():
                version = versions.get(name, str(GRADER_VERSION))
                parts[prefix + name] = {"version": version, "weight": weight}
        return parts

    def _formula_for(self, spec: GradingSpec) -> RewardFormula:
        if spec.source is not None:
            return self._formulas[spec.source]
        if is_plugin(spec.grader):
            return RewardFormula(plugins=(self._graders.plugin(spec.grader),))
        return RewardFormula()

    def _call_functions(
        self, formula: RewardFormula, spec: GradingSpec, call: RewardCall
    ) -> RewardResult:
        loaded = formula.plugins if spec.source is None else self._plugins
        names = [each.name for each in formula.plugins]
        place = spec.place or f"the row {spec.columns:.300}"
        return self._graders.pool(loaded).call(call, names, place)
