"""A validator's check of a group's episodes, after its draws have passed.

A replay stops at the first difference. So the environment only gets replies that the model drew
after the true history, and a worker cannot choose what a tool is called with here.
"""

from collections.abc import Callable
from contextlib import closing
from itertools import count
from typing import NamedTuple

from msgspec.structs import replace

from node.environments.env import EnvFailed
from node.environments.runner import EpisodeRunner
from node.proof.rollouts import Group
from node.protocol.fields import MAX_SENTENCE
from node.protocol.findings import Check, Finding
from node.protocol.run import rewards_agree
from node.runtime.excerpts import from_first_difference

Spell = Callable[[tuple[int, ...]], str]


class _Difference(NamedTuple):
    place: str
    claimed: object
    replayed: object


def check_episodes(
    group: Group, new_runner: Callable[[], EpisodeRunner], spell: Spell
) -> Finding | None:
    """Replay the group. A difference counts only if a second replay comes to the very same."""
    found: list[_Difference | None] = []
    for _ in range(2):
        with closing(new_runner()) as runner:
            try:
                found.append(_first_difference(group, runner))
            except EnvFailed as error:
                return Finding("inconclusive", Check.ENVIRONMENT_FAILED, runner.failure(error))
        if found[0] is None:
            return None
    detail = _described(found[0], spell) if found[0] else ""
    if found[0] == found[1]:
        return Finding("inconclusive", Check.ENVIRONMENT, detail[:MAX_SENTENCE])
    detail = f"{runner.episode.environment} gave this validator two different results; {detail}"
    return Finding("inconclusive", Check.UNREPEATABLE, detail[:MAX_SENTENCE])


def _first_difference(group: Group, runner: EpisodeRunner) -> _Difference | None:
    prompt = runner.begin()
    if prompt != group.prompt:
        return _Difference("the prompt", group.prompt, prompt)
    episodes = [list(each.turns()) for each in group.completions]
    for turn in count():
        running = {n: each[turn] for n, each in enumerate(episodes) if turn < len(each)}
        if not running:
            break
        observations = runner.respond({sample: reply for sample, (reply, _) in running.items()})
        for sample, (_, claimed) in running.items():
            if claimed != observations[sample]:
                place = f"sample {sample} after turn {turn + 1}"
                return _Difference(place, claimed, observations[sample])
    for sample, completion in enumerate(group.completions):
        own = runner.outcomes[sample]
        outcome = completion.outcome
        assert outcome
        has_one_score = (own.reward is None) != (outcome.reward is None)
        if has_one_score or not rewards_agree(own.reward or 0.0, outcome.reward or 0.0):
            return _Difference(f"the reward of sample {sample}", outcome.reward, own.reward)
        if replace(own, reward=outcome.reward) != outcome:
            return _Difference(f"the outcome of sample {sample}", outcome, own)
    return None


def _described(difference: _Difference, spell: Spell) -> str:
    sides = [difference.claimed, difference.replayed]
    texts = [spell(each) if isinstance(each, tuple) else str(each) for each in sides]
    claimed, replayed = (
        "the episode's end" if side is None else text
        for side, text in zip(sides, from_first_difference(*texts), strict=True)
    )
    return f"{difference.place} has {claimed}, where the replay gives {replayed}"
