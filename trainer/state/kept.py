"""The policies that a run keeps in `checkpoints/`: the best by held-out reward, and every Nth.

best-N/     the best, which `best.json` names
step-N/     one of every `keep.every`
"""

import asyncio
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import ClassVar

import msgspec

from node.protocol.run import Policy
from node.runtime.disk import block_for_room
from node.runtime.files import write_atomically
from node.runtime.folders import copy_files, remove_export, updating
from node.runtime.model_files import ADAPTER_WEIGHTS, has_adapter
from node.runtime.portable import make_portable
from node.runtime.stored import read_json, read_or_set_aside
from node.transfer.checkpoints import Checkpoints
from trainer.config import KeepConfig
from trainer.state.strikes import tolerating

_BEST = "best.json"


class Best(msgspec.Struct):
    """The step with the best held-out reward.

    `edits` counts the changes of the reward that came before it. `reward` is the mean over the
    share of the tasks that were `scored`, and `lowest` the least.
    """

    IF_DAMAGED: ClassVar[str] = "the folder best-N beside it still holds the weights"

    step: int
    reward: float
    edits: int = 0
    scored: float = 1.0
    lowest: float | None = None
    version: int = 1

    @classmethod
    def of(cls, step: int, rewards: Sequence[float | None], edits: int) -> "Best":
        scores = [each for each in rewards if each is not None]
        return cls(step, fmean(scores), edits, len(scores) / len(rewards), min(scores))

    def replaces(self, earlier: "Best") -> bool:
        """Rewards from before an edit cannot be compared. Of equals the later is kept.

        A task with no score counts as the lowest score of the two steps, so that it never helps.
        """
        both = (self, earlier)
        floor = min(each.reward if each.lowest is None else each.lowest for each in both)

        def rank(best: Best) -> tuple[int, float, float]:
            return best.edits, (best.reward - floor) * best.scored, best.scored

        return rank(self) >= rank(earlier)


def best_in(folder: Path) -> Best | None:
    return read_json(folder / _BEST, Best)


def kept_in(folder: Path) -> dict[int, Path]:
    """The kept policies, by step. A folder that holds only what its user put there is none."""
    kept = {}
    for path in (*folder.glob("best-[0-9]*"), *folder.glob("step-[0-9]*")):
        step = path.name.partition("-")[2]
        if step.isdigit() and any(path.glob("*.safetensors")):
            kept[int(step)] = path
    return kept


class KeptPolicies:
    """Copies the policies that are to be kept, as they are published and measured."""

    def __init__(self, folder: Path, rules: KeepConfig, checkpoints: Checkpoints) -> None:
        self._folder = folder
        self._rules = rules
        self._checkpoints = checkpoints
        self._best = read_or_set_aside(folder / _BEST, Best)

    async def published(self, policy: Policy) -> None:
        if self._rules.every and policy.step % self._rules.every == 0:
            with tolerating(f"keep the checkpoint of step {policy.step}"):
                async with self._checkpoints.use(policy.manifest) as source:
                    target = self._folder / f"step-{policy.step}"
                    await asyncio.to_thread(_keep, source, target)

    async def measured(self, source: Path, found: Best) -> None:
        if self._rules.best and (not self._best or found.replaces(self._best)):
            with tolerating("keep the best checkpoint"):
                await asyncio.to_thread(self._replace_best, source, found)

    def _replace_best(self, source: Path, best: Best) -> None:
        target = self._folder / f"best-{best.step}"
        _keep(source, target)
        write_atomically(self._folder / _BEST, msgspec.json.encode(best))
        self._best = best
        for other in set(self._folder.glob("best-*")) - {target}:
            remove_export(other, like=target)


def _keep(source: Path, target: Path) -> None:
    """What was trained is copied. The base of a LoRA run is shared, and read-only."""
    base: set[str] = set()
    if has_adapter(source):
        base = {path.name for path in source.iterdir()} - {ADAPTER_WEIGHTS}

    def write() -> None:
        with updating(target) as draft:
            copy_files(source, draft, shared=base)
            make_portable(draft)

    block_for_room(write, target)
