"""Gives the training loop each step's batch, or the reason why there will be none."""

import logging
from collections.abc import Coroutine
from dataclasses import dataclass
from typing import Any

from node.runtime.concurrency import Condition, background
from trainer.pool.batches import AcceptedGroup
from trainer.pool.membership.commands import Commands
from trainer.pool.steps import Steps

# While it waits, the log says so often what for.
_TELLING_SECONDS = 30.0

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Batch:
    """A step's groups, with metrics on them and on all that was accepted since the last batch."""

    groups: list[AcceptedGroup]
    metrics: dict[str, float]


@dataclass(frozen=True)
class Ending:
    """Why a run is over. `failure` is the error of one that its owner did not mean to end."""

    reason: str
    failure: str | None = None


class Feed:
    """Waits for the pool to fill each batch. `changes` is notified of whatever may end a wait."""

    def __init__(self, steps: Steps, commands: Commands, changes: Condition) -> None:
        self._steps = steps
        self._commands = commands
        self._changes = changes
        self.is_interrupted = False

    def interrupt(self) -> None:
        """Give no more batches, though the run is not over."""
        self.is_interrupted = True
        self._changes.notify()

    async def until_interrupted(self, work: Coroutine[Any, Any, None]) -> None:
        async with background(work):
            await self._changes.until(lambda: self.is_interrupted)

    async def next_batch(self) -> Batch | None:
        """Wait for the current step's batch. None if there will be none."""
        steps = self._steps
        steps.is_awaited = True
        self._changes.notify()
        while not await self._changes.until(self._is_settled, _TELLING_SECONDS):
            log.info("%s", steps.activity)
        steps.is_awaited = False
        self._changes.notify()
        if self._is_stopped() or not steps.is_full:
            return None
        groups, metrics = steps.take_batch()
        return Batch(groups, metrics)

    def why_no_batch(self) -> Ending:
        if self._is_stopped():
            return Ending("the owner stopped the run")
        is_easy = self._steps.recent_reward > 0.5
        solved, wanted = ("nearly all", "harder") if is_easy else ("nearly none", "easier")
        step = self._steps.current + 1
        reason = (
            f"too few groups for step {step} had signal: the model solves {solved} of its tasks"
        )
        return Ending(
            reason,
            f"the run ended early, since {reason}; what it had trained is kept. Give it {wanted} "
            "tasks, or a reward that tells its answers apart",
        )

    def _is_stopped(self) -> bool:
        return self.is_interrupted or self._commands.is_stopping

    def _is_settled(self) -> bool:
        if self._is_stopped():
            return True
        return not self._commands.is_paused and (self._steps.is_full or self._steps.has_no_signal)
