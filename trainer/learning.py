"""From a batch to the next policy: with a learner, or with none in a run that only generates."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Protocol

from node.errors import GaveUp
from node.proof.rollouts import Group
from node.protocol.envelope import Signed
from node.protocol.run import Policy, Run, recipe_of
from node.protocol.tasks import Draw
from node.runtime.concurrency import task_group
from trainer.config import Config
from trainer.learner.errors import OutOfMemory, Wrecked
from trainer.learner.length import with_length_penalty, with_overlong_penalty
from trainer.metrics.timeline import Timeline
from trainer.pool.batches import AcceptedGroup
from trainer.state.database import Database
from trainer.state.kept import KeptPolicies
from trainer.state.rollouts import RolloutStore

#: Trains the policy of a step on a batch, given also with its penalties, and begins to write the
#: next policy to a folder. Returns metrics.
TakeStep = Callable[
    [int, Sequence[AcceptedGroup], Sequence[Group], Path], Awaitable[dict[str, float]]
]
#: Records that these groups are in the policy of this step.
Consume = Callable[[int, list[AcceptedGroup]], None]


class Learning(Protocol):
    """What the training loop does with each batch, in the order in which it calls."""

    #: How many steps in a row have had no finite update.
    skipped_steps: int

    @property
    def saved(self) -> int:
        """The step from which the run would resume."""

    async def learn(self, step: int, batch: list[AcceptedGroup]) -> dict[str, float]:
        """Make policy `step + 1` out of policy `step`. Returns metrics."""

    async def save_if_due(self, step: int) -> None: ...

    async def save(self, step: int) -> None:
        """Write what a resume needs. It counts only after `commit`."""

    async def publish(self, step: int) -> tuple[Policy, int]:
        """Make a policy available to the swarm. Also returns the size of its delta."""

    def metrics(self) -> dict[str, float]:
        """Those that are known only once a policy is published."""

    async def commit(self) -> int | None:
        """Make the last save count. Returns its step, if that is worth telling of."""

    async def keep(self, policy: Policy) -> None:
        """Keep a published policy among the run's results, if the config asks for it."""

    def go_back(self) -> None:
        """Give up weights that training has wrecked."""


class PolicyChain(Protocol):
    """See `trainer.publishing.policies.Policies`."""

    async def folder_for(self, step: int) -> Path: ...

    async def publish(self, step: int) -> tuple[Policy, int]: ...

    def metrics(self) -> dict[str, float]: ...


class SavedStates(Protocol):
    """See `trainer.state.commits.Commits`."""

    @property
    def saved(self) -> int: ...

    def vouch_for(self, step: int) -> None: ...

    async def write(self, step: int) -> None: ...

    async def commit(self) -> int | None: ...

    def go_back(self) -> None: ...


class OwnLearning(Learning):
    """Trains each batch with the trainer's learner."""

    def __init__(
        self,
        config: Config,
        run: Signed[Run],
        take_step: TakeStep,
        consume: Consume,
        policies: PolicyChain,
        commits: SavedStates,
        timeline: Timeline,
        rollouts: RolloutStore | None = None,
        kept: KeptPolicies | None = None,
    ) -> None:
        self.skipped_steps = 0
        self._config = config
        self._run = run
        self._take_step = take_step
        self._consume = consume
        self._policies = policies
        self._commits = commits
        self._timeline = timeline
        self._rollouts = rollouts
        self._kept = kept

    @property
    def saved(self) -> int:
        return self._commits.saved

    async def learn(self, step: int, batch: list[AcceptedGroup]) -> dict[str, float]:
        groups = await asyncio.to_thread(list, map(self._with_penalties, batch))
        folder = await self._policies.folder_for(step + 1)
        self._timeline.begin("training", step)
        async with task_group() as beside:
            if self._rollouts:
                beside.create_task(self._rollouts.keep(step + 1, batch, "trained"))
            try:
                metrics = await self._take_step(step, batch, groups, folder)
            except Wrecked as wreck:
                self._commits.vouch_for(step)  # The update itself was finite.
                raise Wrecked(f"in step {step + 1}, {wreck}") from wreck
            except OutOfMemory as lack:
                raise GaveUp(str(lack)) from lack
        self._timeline.extend("training", step)
        self._timeline.begin("broadcast", step)
        if "loss" in metrics:
            self._commits.vouch_for(step)
            self.skipped_steps = 0
        else:
            self.skipped_steps += 1
        self._consume(step + 1, batch)
        penalty = fmean(
            fmean(accepted.group.rewards) - fmean(group.rewards)
            for accepted, group in zip(batch, groups, strict=True)
        )
        return metrics | _count_by_grader(self._run, batch) | {"length_penalty": penalty}

    async def save_if_due(self, step: int) -> None:
        every = self._config.training.save_every
        if every and step % every == 0 and not self.skipped_steps:
            await self.save(step)

    async def save(self, step: int) -> None:
        await self._commits.write(step)

    async def publish(self, step: int) -> tuple[Policy, int]:
        published = await self._policies.publish(step)
        self._timeline.extend("broadcast", step - 1)
        return published

    def metrics(self) -> dict[str, float]:
        return self._policies.metrics()

    async def commit(self) -> int | None:
        return await self._commits.commit()

    async def keep(self, policy: Policy) -> None:
        if self._kept:
            await self._kept.published(policy)

    def go_back(self) -> None:
        self._commits.go_back()

    def _with_penalties(self, accepted: AcceptedGroup) -> Group:
        """The group as the learner takes it, with its validator's or engine's log-probabilities."""
        recipe, rules = recipe_of(self._run), self._config.length
        target = _draw(self._run, accepted).target(recipe.targets)
        group = with_length_penalty(accepted.group, target, rules.alpha)
        group = with_overlong_penalty(group, recipe.sampling, rules)
        own = b"".join(each.logprobs for each in group.completions)
        return replace(group, logprobs=accepted.submission.logprobs.get(group.slot, own))


class NoLearning(Learning):
    """Only keeps each batch. The one `manifest` serves as the policy of every step."""

    def __init__(
        self,
        run: Signed[Run],
        manifest: str,
        consume: Consume,
        database: Database,
        rollouts: RolloutStore,
    ) -> None:
        self.skipped_steps = 0
        self._run = run
        self._manifest = manifest
        self._consume = consume
        self._database = database
        self._rollouts = rollouts
        self._written = self.saved

    @property
    def saved(self) -> int:
        return self._database.progress.saved

    async def learn(self, step: int, batch: list[AcceptedGroup]) -> dict[str, float]:
        await self._rollouts.keep(step + 1, batch, "batched")
        self._consume(step + 1, [])  # No group counts as trained on.
        return {"staleness": 0, "skipped": 0, **_count_by_grader(self._run, batch)}

    async def save_if_due(self, step: int) -> None:
        await self.save(step)

    async def save(self, step: int) -> None:
        self._written = step

    async def publish(self, step: int) -> tuple[Policy, int]:
        return Policy(step, self._manifest), 0

    def metrics(self) -> dict[str, float]:
        return {}

    async def commit(self) -> None:
        self._database.advance(saved=self._written)

    async def keep(self, policy: Policy) -> None:
        """They are all the starting model."""

    def go_back(self) -> None:
        """Nothing can wreck weights that never change."""


def _count_by_grader(run: Signed[Run], batch: list[AcceptedGroup]) -> dict[str, float]:
    """Each one's groups, and of an environment also the observations that were no tool's error."""
    counts = Counter[str]()
    for accepted in batch:
        source, _ = _draw(run, accepted).task(recipe_of(run))
        counts[f"groups/{source.reward}"] += 1
        for each in accepted.group.completions:
            if each.outcome:
                sound = len(each.observations) - each.outcome.tool_errors
                counts[f"observations/{source.reward}"] += max(0, sound)
    return dict(counts)


def _draw(run: Signed[Run], accepted: AcceptedGroup) -> Draw:
    return Draw(run.digest, accepted.submission.invite, accepted.step, accepted.group.slot)
