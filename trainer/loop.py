"""The training loop. A step is trained while the last is published and the next are generated."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass, replace
from statistics import fmean
from typing import TYPE_CHECKING, Any, TypeVar

from node.errors import GaveUp
from node.proof.rollouts import Group
from node.protocol.run import Policy, recipe_of
from node.protocol.tasks import Draw
from node.runtime.child import ChildFailed
from node.runtime.concurrency import Changes, task_group
from trainer.config import Config
from trainer.learner.length import with_length_penalty, with_overlong_penalty
from trainer.metrics.evaluation import Evaluation
from trainer.metrics.events import Events
from trainer.metrics.timeline import Timeline
from trainer.pool.orders import Orders
from trainer.publishing.policies import Policies
from trainer.rollouts.batches import AcceptedGroup
from trainer.rollouts.steps import Steps
from trainer.state.database import Database
from trainer.state.kept import KeptPolicies
from trainer.state.results import Results
from trainer.state.rollouts import RolloutStore

if TYPE_CHECKING:
    from trainer.learner.rank0 import Rank0

# After this many steps in a row with no finite update, more batches will not help.
_MAX_SKIPPED_STEPS = 3

T = TypeVar("T")

log = logging.getLogger(__name__)


class Feed:
    """Gives the learner each step's batch. `changes` is notified of whatever may end a wait."""

    def __init__(self, steps: Steps, orders: Orders, changes: Changes) -> None:
        self._steps = steps
        self._orders = orders
        self._changes = changes

    async def next_batch(self) -> tuple[list[AcceptedGroup], dict[str, float]] | None:
        """Waits for the current step's batch. None if the run is stopped, or has run dry."""
        steps, orders = self._steps, self._orders

        def is_settled() -> bool:
            decided = steps.is_full or steps.has_run_dry
            return orders.is_stopping or (decided and not orders.is_paused)

        steps.is_awaited = True
        self._changes.notify()
        while not await self._changes.until(is_settled, 30.0):
            log.info("%s", steps.activity)
        steps.is_awaited = False
        self._changes.notify()
        return steps.take_batch() if steps.is_full and not orders.is_stopping else None

    def why_no_batch(self) -> str:
        if self._orders.is_stopping:
            return "the owner stopped the run"
        solved = "nearly all" if self._steps.recent_reward > 0.5 else "nearly none"
        step = self._steps.current + 1
        return f"too few groups for step {step} had signal: the model solves {solved} of its tasks"


@dataclass
class Training:
    """`announce` tells the swarm of a policy, and `newest` is the one that it was told of last.

    `consume` records that a batch has made the policy of a step.
    """

    config: Config
    results: Results
    database: Database
    learner: "Rank0"
    feed: Feed
    policies: Policies
    announce: Callable[[Policy], None]
    newest: Policy
    consume: Callable[[int, list[AcceptedGroup]], None]
    evaluation: Evaluation
    events: Events
    timeline: Timeline
    rollouts: RolloutStore | None = None
    kept: KeptPolicies | None = None

    def __post_init__(self) -> None:
        self._recipe = recipe_of(self.results.run)
        self._step = self.database.progress.saved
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
        await self.evaluation.of(self.newest)
        return reason

    async def _train(self) -> str:
        async with task_group() as group:
            self._evaluate_beside(group)
            publishing: asyncio.Task[None] | None = None
            started = time.monotonic()
            while self._step < self.config.steps:
                asked = time.monotonic()
                if (taken := await self.feed.next_batch()) is None:
                    return self.feed.why_no_batch()
                idle = time.monotonic() - asked
                figures = taken[1] | await self._uncut(self._learn(taken[0]))
                if publishing:
                    await publishing
                seconds = time.monotonic() - started
                started += seconds
                computing = figures.pop("compute_seconds")
                blocked = seconds - idle - computing - figures["save_seconds"]
                figures |= {
                    "tokens_per_second/generation": figures.pop("accepted_tokens") / seconds,
                    "tokens_per_second/training": sum(a.group.token_count for a in taken[0])
                    / computing,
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

    async def _learn(self, batch: list[AcceptedGroup]) -> dict[str, float]:
        groups = await asyncio.to_thread(list, map(self._with_totals, batch))
        folder = await self.policies.folder_for(self._step + 1)
        self.timeline.begin("training", self._step)
        async with task_group() as beside:
            if self.rollouts:
                beside.create_task(self.rollouts.keep(self._step + 1, batch, "trained"))
            figures = await asyncio.to_thread(self.learner.step, groups, folder)
        self.timeline.extend("training", self._step)
        self.timeline.begin("broadcast", self._step)
        self._step += 1
        self.consume(self._step, batch)
        self._skipped = 0 if "loss" in figures else self._skipped + 1
        if self._skipped == _MAX_SKIPPED_STEPS:
            raise GaveUp(
                f"the loss has not been finite for {self._skipped} steps; the same command resumes "
                f"at step {self.database.progress.saved}, perhaps with a lower learning rate"
            )
        before = time.monotonic()
        if self.config.training.save_every and self._step % self.config.training.save_every == 0:
            await self._commit()
        figures |= self._by_grader(batch)
        pairs = zip(batch, groups, strict=True)
        penalty = fmean(fmean(accepted.group.rewards) - fmean(g.rewards) for accepted, g in pairs)
        return figures | {"length_penalty": penalty, "save_seconds": time.monotonic() - before}

    def _by_grader(self, batch: list[AcceptedGroup]) -> Counter[str]:
        """Its groups, and of an environment also the observations that were no tool's error."""
        counts = Counter[str]()
        for accepted in batch:
            grader = self._draw(accepted).task(self._recipe.sources)[0].reward
            counts[f"groups/{grader}"] += 1
            for each in accepted.group.completions:
                if each.outcome:
                    sound = len(each.observations) - each.outcome.tool_errors
                    counts[f"observations/{grader}"] += max(0, sound)
        return counts

    def _draw(self, accepted: AcceptedGroup) -> Draw:
        return Draw(
            self.results.run.digest, accepted.submission.invite, accepted.step, accepted.group.slot
        )

    def _with_totals(self, accepted: AcceptedGroup) -> Group:
        target = self._draw(accepted).target(self._recipe.targets)
        group = with_length_penalty(accepted.group, target, self.config.length.alpha)
        group = with_overlong_penalty(group, self._recipe.sampling, self.config.length)
        return replace(group, logprobs=accepted.submission.logprobs.get(group.slot, b""))

    async def _commit(self) -> None:
        """The state counts only once the database names it, and the last one stays until then."""
        if (step := self._step) > (last := self.database.progress.saved):
            await asyncio.to_thread(self.results.drop_states_but, last)
            await asyncio.to_thread(self.learner.save, self.results.state(step))
            await asyncio.to_thread(self.results.sync_state, step)
            self.database.advance(saved=step)
            self.events.saved(step)
            await asyncio.to_thread(self.results.drop_states_but, step)

    async def _publish(
        self, group: asyncio.TaskGroup, step: int, figures: dict[str, float]
    ) -> None:
        policy, size = await self.policies.publish(step)
        self.announce(policy)
        self.newest = policy
        self.timeline.extend("broadcast", step - 1)
        figures |= {"delta_bytes": size, "epoch": self.database.progress.epoch}
        figures |= self.policies.figures()
        self.events.step(step, figures)
        if self.kept:
            group.create_task(self.kept.published(policy))
        if self.config.evaluate_every and step % self.config.evaluate_every == 0:
            self._evaluate_beside(group)

    def _evaluate_beside(self, group: asyncio.TaskGroup) -> None:
        if not self.evaluation.is_busy:  # One that is slower than training must not pile up.
            group.create_task(self.evaluation.of(self.newest))
