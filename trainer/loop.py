"""The training loop. A step is trained while the last is published and the next are generated."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Coroutine
from contextlib import suppress
from dataclasses import dataclass
from statistics import fmean
from typing import Any, TypeVar

from node.errors import GaveUp
from node.proof.rollouts import Group
from node.protocol.tasks import Draw
from node.runtime.child import ChildFailed
from node.runtime.concurrency import task_group
from trainer.config import Config
from trainer.metrics.evaluation import Evaluation
from trainer.metrics.events import Events
from trainer.pool.members import Pool
from trainer.publishing.heads import Coordinator
from trainer.publishing.policies import Policies
from trainer.rollouts.batches import Ready
from trainer.rollouts.length import with_length_penalty
from trainer.state.results import Results

# After this many steps in a row with no finite update, more batches will not help.
_MAX_SKIPPED_STEPS = 3

T = TypeVar("T")

log = logging.getLogger(__name__)


@dataclass
class Training:
    config: Config
    results: Results
    policies: Policies
    coordinator: Coordinator
    pool: Pool
    evaluation: Evaluation
    events: Events

    def __post_init__(self) -> None:
        self._swarm, self._ledger = self.policies.swarm, self.policies.ledger
        self._learner = self.policies.learner.remote
        self._step = self._ledger.progress.saved
        self._skipped = 0
        self._learning: asyncio.Task[Any] | None = None

    async def run(self) -> str:
        """Train to the end, and say why it ended. If it is cancelled, it saves first."""
        try:
            reason = await self._train()
            await self._uncut(self._commit())
        except asyncio.CancelledError:
            log.info("saving before it stops; the same command resumes")
            with suppress(ChildFailed):
                if self._learning:
                    await self._learning
                await self._commit()
            raise
        await self.evaluation.of(self._swarm.head.newest)
        return reason

    async def _train(self) -> str:
        async with task_group() as group:
            self._evaluate_beside(group)
            publishing: asyncio.Task[None] | None = None
            started = time.monotonic()
            while self._step < self.config.steps:
                asked = time.monotonic()
                if (taken := await self.coordinator.next_batch()) is None:
                    return self.coordinator.why_no_batch()
                idle = time.monotonic() - asked
                figures = taken[1] | await self._uncut(self._learn(taken[0]))
                if publishing:
                    await publishing
                seconds = time.monotonic() - started
                started += seconds
                blocked = seconds - idle - figures.pop("compute_seconds") - figures["save_seconds"]
                figures |= {
                    "seconds": seconds,
                    "idle": idle / seconds,
                    "blocked": blocked / seconds,
                }
                publishing = group.create_task(self._publish(group, self._step, figures))
        return f"all {self._step} steps are done"

    async def _uncut(self, work: Coroutine[Any, Any, T]) -> T:
        """Half a step cannot be saved, so a stop lets the learner end what it is doing."""
        self._learning = task = asyncio.create_task(work)
        return await asyncio.shield(task)

    async def _learn(self, batch: list[Ready]) -> dict[str, float]:
        groups = await asyncio.to_thread(list, map(self._with_totals, batch))
        folder = await self.policies.folder_for(self._step + 1)
        self.coordinator.timeline.begin("training", self._step)
        figures = await asyncio.to_thread(self._learner.step, groups, folder)
        self.coordinator.timeline.extend("training", self._step)
        self.coordinator.timeline.begin("broadcast", self._step)
        self._step += 1
        self._ledger.consume(self._step, batch)
        for ready in batch:
            self.pool.edit(ready.key).count(trained_on=1)
        self._skipped = 0 if "loss" in figures else self._skipped + 1
        if self._skipped == _MAX_SKIPPED_STEPS:
            raise GaveUp(
                f"the loss has not been finite for {self._skipped} steps; the same command resumes "
                f"at step {self._ledger.progress.saved}, perhaps with a lower learning rate"
            )
        before = time.monotonic()
        if self.config.training.save_every and self._step % self.config.training.save_every == 0:
            await self._commit()
        kinds = Counter(
            self._draw(each).task(self._swarm.recipe.sources)[0].reward for each in batch
        )
        figures |= {f"groups/{reward}": count for reward, count in kinds.items()}
        pairs = zip(batch, groups, strict=True)
        penalty = fmean(fmean(ready.group.rewards) - fmean(g.rewards) for ready, g in pairs)
        return figures | {"length_penalty": penalty, "save_seconds": time.monotonic() - before}

    def _draw(self, ready: Ready) -> Draw:
        return Draw(self._swarm.id, ready.invite, ready.step, ready.group.slot)

    def _with_totals(self, ready: Ready) -> Group:
        target = self._draw(ready).target(self._swarm.recipe.targets)
        return with_length_penalty(ready.group, target, self.config.length.alpha)

    async def _commit(self) -> None:
        """The state counts only once the ledger names it, and the last one stays until then."""
        if (step := self._step) > (last := self._ledger.progress.saved):
            await asyncio.to_thread(self.results.drop_states_but, last)
            await asyncio.to_thread(self._learner.save, self.results.state(step))
            await asyncio.to_thread(self.results.sync_state, step)
            self._ledger.advance(saved=step)
            self.events.saved(step)
            await asyncio.to_thread(self.results.drop_states_but, step)

    async def _publish(
        self, group: asyncio.TaskGroup, step: int, figures: dict[str, float]
    ) -> None:
        policy, size = await self.policies.publish(step)
        self.coordinator.announce(policy)
        self.coordinator.timeline.extend("broadcast", step - 1)
        figures |= {"delta_bytes": size, "epoch": self._ledger.progress.epoch}
        self.events.step(step, figures)
        if self.config.evaluate_every and step % self.config.evaluate_every == 0:
            self._evaluate_beside(group)

    def _evaluate_beside(self, group: asyncio.TaskGroup) -> None:
        if not self.evaluation.is_busy:  # One that is slower than training must not pile up.
            group.create_task(self.evaluation.of(self._swarm.head.newest))
