"""The kept rollouts as the page shows them: a group at a time, with long texts cut short."""

import json
import math
from itertools import groupby
from typing import Any

from trainer.state.rollouts import RolloutFile
from trainer.state.transcripts import Rollout, Transcripts

_MAX_TEXT = 3000
_MAX_SAMPLES = 32
# Of each end of an episode.
_MAX_TURNS = 12
# For the saved page.
_MOST_STEPS = 300
_MOST_BYTES = 8_000_000

Shown = dict[str, Any]


class Samples:
    """A run's kept groups, for the page. Its methods read the disk."""

    def __init__(self, kept: Transcripts) -> None:
        self._kept = kept

    def group(self, step: int, number: int) -> Shown:
        """That `group` of a step, or None if it is not kept, and the `count` of those that are."""
        files = [file for file in self._kept.files() if file.step == step]
        return {"group": self._group(files, number), "count": self._kept.count(files)}

    def for_saving(self) -> dict[int, Shown]:
        """The first group of as many steps as fit, spread over the run, and the last among them."""
        by_step = groupby(self._kept.files(), lambda file: file.step)
        steps = [(step, list(files)) for step, files in by_step]
        if not steps:
            return {}
        count = _MOST_STEPS
        if last := self._group(steps[-1][1], 0):
            count = max(1, min(count, _MOST_BYTES // len(json.dumps(last))))
        stride = math.ceil(len(steps) / count)
        found: dict[int, Shown] = {}
        for step, files in steps[::-stride]:
            if group := self._group(files, 0):
                found[step] = group
        return found

    def _group(self, files: list[RolloutFile], number: int) -> Shown | None:
        group = next(self._kept.groups(files, number), None)
        if not group:
            return None
        ranked = sorted(group, key=lambda each: -each["reward"])
        del ranked[_MAX_SAMPLES // 2 : -_MAX_SAMPLES // 2]
        shared = {name: group[0][name] for name in ("step", "worker", "key", "trained")}
        samples = [_sample(each) for each in ranked]
        return shared | {"prompt": _short(group[0]["prompt"]), "samples": samples}


def _sample(rollout: Rollout) -> Shown:
    turns = [each | {"text": _short(each["text"])} for each in rollout["turns"]]
    left_out = len(turns) - 2 * _MAX_TURNS
    if left_out > 0:
        turns[_MAX_TURNS:-_MAX_TURNS] = [{"speaker": "", "text": f"[{left_out} more]"}]
    shown = {name: rollout[name] for name in ("reward", "parts", "tokens", "truncated")}
    return shown | ({"turns": turns} if turns else {"text": _short(rollout["completion"])})


def _short(text: str) -> str:
    half = _MAX_TEXT // 2
    return text if len(text) <= _MAX_TEXT else f"{text[:half]} […] {text[-half:]}"
