"""The policies that a run keeps in `checkpoints/`: the best by held-out reward, and every Nth.

best-N/     the best, which `best.json` names
step-N/     one of every `keep.every`
"""

import asyncio
import shutil
from pathlib import Path
from typing import ClassVar

import msgspec

from node.protocol.run import Policy
from node.runtime.documents.stored import read_json, read_or_set_aside
from node.runtime.files import export_folder, write_atomically
from node.transfer.checkpoints import Checkpoints
from trainer.config import KeepConfig
from trainer.state.strikes import tolerating

_BEST = "best.json"


class Best(msgspec.Struct):
    """`edits` counts the changes of the reward that came before it."""

    IF_DAMAGED: ClassVar[str] = "the folder best-N beside it still holds the weights"

    step: int
    reward: float
    edits: int = 0
    version: int = 1


def best_in(folder: Path) -> Best | None:
    return read_json(folder / _BEST, Best)


def kept_in(folder: Path) -> dict[int, Path]:
    """By step."""
    paths = (*folder.glob("best-[0-9]*"), *folder.glob("step-[0-9]*"))
    return {int(step): path for path in paths if (step := path.name[5:]).isdigit()}


class KeptPolicies:
    """Their weights are hard links, which take room only once the run has let go of its own."""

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
                    await asyncio.to_thread(export_folder, source, target)

    async def measured(self, source: Path, found: Best) -> None:
        """Of equals the later is kept. Rewards from before an edit cannot be compared."""
        best = self._best
        if self._rules.best and (
            not best or (found.edits, found.reward) >= (best.edits, best.reward)
        ):
            with tolerating("keep the best checkpoint"):
                await asyncio.to_thread(self._replace_best, source, found)

    def _replace_best(self, source: Path, best: Best) -> None:
        export_folder(source, target := self._folder / f"best-{best.step}")
        write_atomically(self._folder / _BEST, msgspec.json.encode(best))
        self._best = best
        for other in {*self._folder.glob("best-*")} - {target}:
            shutil.rmtree(other)
