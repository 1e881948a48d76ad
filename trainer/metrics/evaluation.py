"""The reward on the held-out tasks, of the very weights that are published."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from node.compute.sharing import ComputeUser
from node.proof.rollouts import Group
from node.protocol.run import Policy
from node.protocol.tasks import Assignment
from node.runtime.child import ChildFailed
from node.transfer.checkpoints import Checkpoints
from trainer.grading import OwnerGrader
from trainer.metrics.events import Events
from trainer.pool.group_metrics import GroupMetrics
from trainer.tasks.prepared import Tasks

log = logging.getLogger(__name__)


class Evaluation:
    """Measures a policy on the held-out tasks, in a compute process.

    `grader` is there if the owner grades. `on_measured` gets a policy's folder, its step, and each
    task's reward or None, if any has one. If the process `is_alone`, it ends after each evaluation,
    which gives its memory back. Without a number of `samples`, it takes the likeliest tokens.
    """

    def __init__(
        self,
        tasks: Tasks,
        checkpoints: Checkpoints,
        user: ComputeUser,
        is_alone: bool,
        events: Events,
        grader: OwnerGrader | None,
        on_measured: Callable[[Path, int, list[float | None]], Awaitable[None]],
        samples: int | None = None,
    ) -> None:
        # Each has a seed of its own for its environment, and the same one every time.
        self._assignments = [
            Assignment(0, 0, task, grader, _seeds(number, samples or 1), is_trusted=True)
            for number, (grader, task) in enumerate(tasks.held_out)
        ]
        self._is_greedy = not samples
        self._sampling = tasks.sampling
        self._checkpoints = checkpoints
        self._user = user
        self._is_alone = is_alone
        self._events = events
        self._grader = grader
        self._on_measured = on_measured
        self._last: Policy | None = None

    async def of(self, policy: Policy) -> None:
        if not self._assignments or policy == self._last:
            return
        try:
            async with self._checkpoints.use(policy.manifest) as folder:
                groups = await self._user.evaluate(folder, self._assignments, self._is_greedy)
                if self._is_alone:
                    await asyncio.to_thread(self._user.restart)
                self._last = policy
                pairs = zip(self._assignments, groups, strict=True)
                metrics = GroupMetrics()
                rewards = await asyncio.gather(
                    *(self._reward(*pair, policy.step, metrics) for pair in pairs)
                )
                if scores := [each for each in rewards if each is not None]:
                    await self._on_measured(folder, policy.step, rewards)
                    self._events.evaluation(
                        policy.step,
                        fmean(scores),
                        rewards.count(None),
                        {} if self._is_greedy else metrics.summary(),
                    )
                else:
                    log.warning("could not evaluate policy %d: no task got a score", policy.step)
        except ChildFailed as error:
            log.warning("could not evaluate policy %d: %s", policy.step, error)

    async def _reward(
        self, assignment: Assignment, group: Group, step: int, metrics: GroupMetrics
    ) -> float | None:
        """The mean of its samples'. None if they got no score, or its env or grading failed."""
        parts = []
        if self._grader and not group.failure:
            scores = await self._grader.score(assignment.task, group, step)
            group = replace(group, rewards=scores.for_training if scores else ())
            parts = self._grader.metrics_of(scores) if scores else []
        if not group.rewards:
            return None
        metrics.see(group, group.cut_off(self._sampling), parts)
        return fmean(group.rewards)


def _seeds(task: int, samples: int) -> tuple[int, ...]:
    return tuple(task << 32 | sample for sample in range(samples))
