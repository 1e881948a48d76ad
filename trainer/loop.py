"""The training loop. A step is trained while the last is published and the next are generated."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, replace
from statistics import fmean
from typing import TYPE_CHECKING, Any

from node.errors import DiskFull, GaveUp, NoRoom, Unavailable
from node.proof.rollouts import Group
from node.protocol.run import Policy, recipe_of
from node.protocol.tasks import Draw
from node.runtime.concurrency import Condition, background, task_group
from trainer.config import Config
from trainer.learner.errors import Wrecked
from trainer.learner.length import with_length_penalty, with_overlong_penalty
from trainer.metrics.evaluation import Evaluation
from trainer.metrics.events import Events
from trainer.metrics.timeline import Timeline
from trainer.pool.batches import AcceptedGroup
from trainer.pool.commands import Commands
from trainer.pool.steps import Steps
from trainer.publishing.policies import Policies
from trainer.state.commits import Commits
from trainer.state.database import Database
from trainer.state.kept import KeptPolicies
from trainer.state.results import Results
from trainer.state.rollouts import RolloutStore

if TYPE_CHECKING:
    from trainer.learner.rank0 import Rank0

# After this many steps in a row with no finite update, more batches will not help.
_MAX_SKIPPED_STEPS = 3

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Ending:
    """`failure` is the error of a run that has ended early, and not by its owner's wish."""

    reason: str
    failure: str | None = None


class Feed:
    """Gives the learner each step's batch. `changes` is notified of whatever may end a wait."""

    def __init__(self, steps: Steps, commands: Commands, changes: Condition) -> None:
        self._steps = steps
        self._commands = commands
        self._changes = changes
        self.is_interrupted = False

    def interrupt(self) -> None:
        """It gives no more batches, though the run is not over."""
        self.is_interrupted = True
        self._changes.notify()

    async def until_interrupted(self, work: Coroutine[Any, Any, None]) -> None:
        async with background(work):
            await self._changes.until(lambda: self.is_interrupted)

    async def next_batch(self) -> tuple[list[AcceptedGroup], dict[str, float]] | None:
        """Waits for the current step's batch. None if there will be none."""
        steps, commands = self._steps, self._commands

        def is_over() -> bool:
            return self.is_interrupted or commands.is_stopping

        def is_settled() -> bool:
            decided = steps.is_full or steps.has_no_signal
            return is_over() or (decided and not commands.is_paused)

        steps.is_awaited = True
        self._changes.notify()
        while not await self._changes.until(is_settled, 30.0):
            log.info("%s", steps.activity)
        steps.is_awaited = False
        self._changes.notify()
        return steps.take_batch() if steps.is_full and not is_over() else None

    def why_no_batch(self) -> Ending:
        if self.is_interrupted or self._commands.is_stopping:
            return Ending("the owner stopped the run")
        is_easy, step = self._steps.recent_reward > 0.5, self._steps.current + 1
        solved, wanted = ("nearly all", "harder") if is_easy else ("nearly none", "easier")
        reason = (
            f"too few groups for step {step} had signal: the model solves {solved} of its tasks"
        )
        return Ending(
            reason,
            f"the run ended early, since {reason}; what it had trained is kept. Give it {wanted} "
            "tasks, or a reward that tells its answers apart",
        )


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
        self._commits = Commits(
            self.results, self.database, self.learner.save, self._recipe.trained_parameters
        )
        self._publishing: asyncio.Task[None] | None = None
        self._evaluating: set[asyncio.Task[None]] = set()
        self._failure: Exception | None = None

    async def run(self) -> Ending:
        """Train to the end, and say why it ended. If it is cancelled, it saves first."""
        ending = await self._uncut(self._train())
        await self.evaluation.of(self.newest)
        return ending

    async def _uncut(self, loop: Coroutine[Any, Any, Ending]) -> Ending:
        """Half a step cannot be saved, so a stop only keeps the loop from beginning another."""
        task = asyncio.create_task(loop)
        try:
            try:
                return await asyncio.shield(task)
            except asyncio.CancelledError:
                log.info("saving before it stops; the same command resumes")
                self._interrupt()
                await task
                raise
        except DiskFull as error:
            log.warning("not saved; once there is room, it resumes at step %d", self._commits.saved)
            raise GaveUp(str(error)) from error

    async def _train(self) -> Ending:
        async with task_group() as group:
            self._evaluate_beside(group)
            try:
                await self._sparing_the_weights(self._take_steps(group))
                if self._skipped and not self.feed.is_interrupted:
                    raise Wrecked("their loss or its gradient is not finite")
                await self._commits.write(self._step)
            except Wrecked as wreck:
                await self._until_published()
                self._commits.go_back()
                raise GaveUp(
                    f"training has wrecked the weights: {wreck}. The run has gone back to step "
                    f"{self._commits.saved}; lower training.learning_rate, and go on with "
                    "'start --resume'"
                ) from wreck
            await self._until_published()
            await self._commit()
        if self._failure:
            raise self._failure
        return self._ending()

    def _ending(self) -> Ending:
        if self._step < self.config.steps:
            return self.feed.why_no_batch()
        return Ending(f"all {self._step} steps are done")

    async def _sparing_the_weights(self, work: Coroutine[Any, Any, None]) -> None:
        """A failure that leaves the learner whole ends the run only once that has saved."""
        try:
            await work
        except DiskFull:  # The owner has given up the wait, so nothing can be saved.
            raise
        except (GaveUp, NoRoom, OSError, Unavailable) as error:
            self._failure = self._failure or error
            self._interrupt()

    def _interrupt(self) -> None:
        self.feed.interrupt()
        for each in self._evaluating:
            each.cancel()

    async def _take_steps(self, group: asyncio.TaskGroup) -> None:
        started, every = time.monotonic(), self.config.training.save_every
        while self._step < self.config.steps and self._skipped < _MAX_SKIPPED_STEPS:
            asked = time.monotonic()
            taken = await self.feed.next_batch()
            if taken is None:
                return
            idle = time.monotonic() - asked
            metrics = taken[1] | await self._learn(taken[0])
            await self._until_published()
            before = time.monotonic()
            if every and self._step % every == 0 and not self._skipped:
                await self._commits.write(self._step)
            saving = time.monotonic() - before
            seconds = time.monotonic() - started
            started += seconds
            computing = metrics.pop("compute_seconds")
            metrics |= {
                "tokens_per_second/generation": metrics.pop("accepted_tokens") / seconds,
                "tokens_per_second/training": sum(a.group.token_count for a in taken[0])
                / computing,
                "seconds": seconds,
                "save_seconds": saving,
                "idle": idle / seconds,
                "blocked": (seconds - idle - computing - saving) / seconds,
            }
            publishing = self._publish(group, self._step, metrics)
            self._publishing = group.create_task(self._sparing_the_weights(publishing))

    async def _learn(self, batch: list[AcceptedGroup]) -> dict[str, float]:
        groups = await asyncio.to_thread(list, map(self._with_totals, batch))
        folder = await self.policies.folder_for(self._step + 1)
        self.timeline.begin("training", self._step)
        async with task_group() as beside:
            if self.rollouts:
                beside.create_task(self.rollouts.keep(self._step + 1, batch, "trained"))
            try:
                metrics = await asyncio.to_thread(self.learner.step, groups, folder)
            except Wrecked as wreck:
                self._commits.vouch_for(self._step)  # The update itself was finite.
                raise Wrecked(f"in step {self._step + 1}, {wreck}") from wreck
        self.timeline.extend("training", self._step)
        self.timeline.begin("broadcast", self._step)
        if "loss" in metrics:
            self._commits.vouch_for(self._step)
        self._skipped = 0 if "loss" in metrics else self._skipped + 1
        self._step += 1
        self.consume(self._step, batch)
        metrics |= self._by_grader(batch)
        pairs = zip(batch, groups, strict=True)
        penalty = fmean(fmean(accepted.group.rewards) - fmean(g.rewards) for accepted, g in pairs)
        return metrics | {"length_penalty": penalty}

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

    async def _until_published(self) -> None:
        if self._publishing:
            await self._publishing

    async def _commit(self) -> None:
        """Only once the step has its line in the metrics."""
        if step := await self._commits.commit():
            self.events.saved(step)

    async def _publish(
        self, group: asyncio.TaskGroup, step: int, metrics: dict[str, float]
    ) -> None:
        size = 0
        try:
            self.newest, size = await self.policies.publish(step)
            self.announce(self.newest)
            self.timeline.extend("broadcast", step - 1)
        finally:
            metrics |= {"delta_bytes": size, "epoch": self.database.progress.epoch}
            self.events.step(step, metrics | self.policies.metrics())
            await self._commit()
        if self.config.evaluate_every and step % self.config.evaluate_every == 0:
            self._evaluate_beside(group)
        if self.kept:
            await self.kept.published(self.newest)

    def _evaluate_beside(self, group: asyncio.TaskGroup) -> None:
        # One that is slower than training must not pile up.
        if not (self.evaluation.is_busy or self.feed.is_interrupted):
            task = group.create_task(self._evaluate(self.newest))
            self._evaluating.add(task)
            task.add_done_callback(self._evaluating.discard)

    async def _evaluate(self, policy: Policy) -> None:
        await self._sparing_the_weights(self.evaluation.of(policy))
