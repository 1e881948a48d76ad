"""The conformance cases of a reward function: made-up completions, and the rewards they get."""

import json
from collections.abc import Collection, Iterator, Sequence

from msgspec.structs import replace

from node.errors import UserError
from node.protocol.run import rewards_agree
from node.protocol.tasks import ConformanceSuite, RewardCase
from node.rewards.calling import Functions, RewardCall, TrainerState
from node.rewards.conformance import CaseResult, CaseRunner, check_conformance, record_cases
from node.rewards.inputs import DecodedGroup
from node.rewards.plugins import Plugin
from node.rewards.pool import PLUGIN_SECONDS
from node.rewards.scores import RewardFailed
from node.runtime.child import Child, ChildFailed

_TEXTS = 8
_LONGEST_TEXT = 2000
_FRAMES = ("{}", "<think>So.</think>\n<answer>\\boxed{{{}}}</answer>")


def record_reward_suite(plugin: Plugin, rows: Sequence[str]) -> tuple[ConformanceSuite, list[str]]:
    """The suite, and warnings. Raises `UserError` if it fails even on the simplest completion."""
    simplest = [RewardCase(row, ("1",), ()) for row in rows[:1]]
    others = [RewardCase(row, _texts_for(row), ()) for row in rows]
    recording = record_cases(_RewardCases(plugin), _RewardCases(plugin), simplest + others)
    if failure := recording.failures.get(0):
        raise UserError(f"the reward {failure}; it was tried on the completion '1'")
    warnings = []
    if recording.differences:
        warnings.append(
            f"the reward {plugin.name} gives other results each time, so validators will "
            'drop its groups; set tasks.graded_by = "owner"'
        )
    return replace(recording.imports, cases=tuple(recording.agreed)), warnings


def check_reward(plugin: Plugin, suite: ConformanceSuite) -> None:
    """Raises `UserError` if this copy of the reward function is not the owner's."""
    check_conformance(_RewardCases(plugin), suite, suite.cases)


def _texts_for(row: str) -> tuple[str, ...]:
    """Completions that are likely to earn different rewards, since some hold a cell of the row."""
    texts = ["1", "I do not know."]
    for name, value in json.loads(row).items():
        if name != "prompt":
            texts += [frame.format(str(value)[:_LONGEST_TEXT]) for frame in _FRAMES]
    return tuple(texts[:_TEXTS])


class _RewardCases(CaseRunner[RewardCase]):
    """Runs a case as one call of the function."""

    def __init__(self, plugin: Plugin) -> None:
        self.subject = f"the reward {plugin.name}"
        self._plugin = plugin
        self._child = Child(Functions, (plugin,), timeout=PLUGIN_SECONDS)

    def close(self) -> None:
        self._child.close()

    def imports(self) -> ConformanceSuite:
        return self._child.remote.imports()

    def digests(self, modules: Collection[str]) -> dict[str, tuple[str, str]]:
        return self._child.remote.digests(modules)

    def run(self, cases: Sequence[RewardCase]) -> Iterator[CaseResult[RewardCase]]:
        return map(self._attempt, cases)

    def difference(self, one: RewardCase, other: RewardCase) -> str | None:
        if all(map(rewards_agree, one.rewards, other.rewards)):
            return None
        return f"{self._plugin.target} gave {one.rewards} and {other.rewards}"

    def describe(self, case: RewardCase) -> str:
        return f"on the row {case.answer:.300}"

    def _attempt(self, case: RewardCase) -> CaseResult[RewardCase]:
        name = self._plugin.name
        tokens = [[0] * len(text.split()) for text in case.texts]
        call = RewardCall(case.answer, DecodedGroup(case.texts, tokens), TrainerState())
        try:
            scores = self._child.remote.call(call, [name]).parts[name]
        except RewardFailed as error:
            return CaseResult(case, str(error))
        except ChildFailed as error:
            return CaseResult(case, f"{name} failed: {error}")
        # Nothing is trained on the 0 that stands here for no score.
        return CaseResult(replace(case, rewards=tuple(each or 0.0 for each in scores)))
