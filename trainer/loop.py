"""The training loop: fill a batch, learn, publish.

The three overlap. While a step is learned, the last is published and the next are generated.
"""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from typing import Any, Protocol

from node import commands
from node.errors import DiskFull, GaveUp, NoRoom, Unavailable
from node.protocol.run import Policy
from node.runtime.concurrency import loop_time, task_group
from trainer.config import Config
from trainer.feed import Batch, Ending, Feed
from trainer.learner.errors import Wrecked
from trainer.learning import Learning

# After this many steps in a row with no finite update, more batches will not help.
_MAX_SKIPPED_STEPS = 3

log = logging.getLogger(__name__)


class StepLog(Protocol):
    """Where the loop tells of its progress. See `trainer.metrics.events.Events`."""

    def step(self, step: int, metrics: dict[str, float]) -> None: ...

    def saved(self, step: int) -> None: ...


class Evaluator(Protocol):
    """See `trainer.metrics.evaluation.Evaluation`."""

    async def of(self, policy: Policy) -> None: ...


class TrainingLoop:
    """Takes a run from the policy `first` to its last step.

    `announce` tells the swarm of each new policy.
    """

    def __init__(
        self,
        config: Config,
        first: Policy,
        feed: Feed,
        learning: Learning,
        announce: Callable[[Policy], None],
        step_log: StepLog,
        evaluator: Evaluator | None = None,
    ) -> None:
        self._config = config
        self._newest = first
        self._step = first.step
        self._feed = feed
        self._learning = learning
        self._announce = announce
        self._step_log = step_log
        self._evaluator = evaluator
        self._publishing: asyncio.Task[None] | None = None
        self._evaluating: set[asyncio.Task[None]] = set()
        self._failure: Exception | None = None

    async def run(self) -> Ending:
        """Train to the end, and say why it ended. If it is cancelled, it saves first."""
        ending = await self._uncut(self._train())
        if self._evaluator:
            await self._evaluator.of(self._newest)
        return ending

    async def _take_steps(self, group: asyncio.TaskGroup) -> None:
        learning = self._learning
        began = loop_time()
        while self._step < self._config.steps and learning.skipped_steps < _MAX_SKIPPED_STEPS:
            asked = loop_time()
            batch = await self._feed.next_batch()
            if batch is None:
                return
            idle_seconds = loop_time() - asked

            metrics = batch.metrics | await learning.learn(self._step, batch.groups)
            self._step += 1

            await self._until_published()
            before_saving = loop_time()
            await learning.save_if_due(self._step)
            ended = loop_time()
            _add_timings(metrics, batch, ended - began, idle_seconds, ended - before_saving)
            began = ended

            publishing = self._publish(group, self._step, metrics)
            self._publishing = group.create_task(self._sparing_the_weights(publishing))

    async def _publish(
        self, group: asyncio.TaskGroup, step: int, metrics: dict[str, float]
    ) -> None:
        delta_bytes = 0
        try:
            self._newest, delta_bytes = await self._learning.publish(step)
            self._announce(self._newest)
        finally:
            metrics |= {"delta_bytes": delta_bytes} | self._learning.metrics()
            self._step_log.step(step, metrics)
            await self._commit()
        every = self._config.evaluate_every
        if every and step % every == 0:
            await self._until_evaluated()
            self._evaluate_beside(group)
        await self._learning.keep(self._newest)

    async def _train(self) -> Ending:
        """Take the steps, and leave the run saved however they end."""
        async with task_group() as group:
            self._evaluate_beside(group)
            try:
                await self._sparing_the_weights(self._take_steps(group))
                if self._learning.skipped_steps and not self._feed.is_interrupted:
                    raise Wrecked("their loss or its gradient is not finite")
                await self._learning.save(self._step)
            except Wrecked as wreck:
                await self._until_published()
                self._learning.go_back()
                command = commands.start_again("--resume")
                how = f"`{command}`" if command else "the flag --resume, or resume=True in Python"
                raise GaveUp(
                    f"training has wrecked the weights: {wreck}. The run has gone back to step "
                    f"{self._learning.saved}; lower training.learning_rate, and go on with {how}"
                ) from wreck
            await self._until_published()
            await self._commit()
        if self._failure:
            raise self._failure
        if self._step < self._config.steps:
            return self._feed.why_no_batch()
        return Ending(f"all {self._step} steps are done")

    async def _uncut(self, training: Coroutine[Any, Any, Ending]) -> Ending:
        """Half a step cannot be saved, so a stop only keeps the loop from beginning another."""
        task = asyncio.create_task(training)
        try:
            try:
                return await asyncio.shield(task)
            except asyncio.CancelledError:
                log.info("saving before it stops")
                self._interrupt()
                await task
                raise
        except DiskFull as error:
            log.warning(
                "not saved; once there is room, it resumes at step %d", self._learning.saved
            )
            raise GaveUp(str(error)) from error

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
        self._feed.interrupt()
        for each in self._evaluating:
            each.cancel()

    async def _until_published(self) -> None:
        if self._publishing:
            await self._publishing

    async def _until_evaluated(self) -> None:
        """A step's jobs go first on the device, so without this wait a busy one would never end."""
        if self._evaluating:
            await asyncio.wait(self._evaluating)

    async def _commit(self) -> None:
        """Make the last save count. Call it only once that step has its line in the metrics."""
        if step := await self._learning.commit():
            self._step_log.saved(step)

    def _evaluate_beside(self, group: asyncio.TaskGroup) -> None:
        evaluator, policy = self._evaluator, self._newest
        if evaluator is None or self._feed.is_interrupted:
            return

        async def evaluate() -> None:
            await self._sparing_the_weights(evaluator.of(policy))

        task = group.create_task(evaluate())
        self._evaluating.add(task)
        task.add_done_callback(self._evaluating.discard)


def _add_timings(
    metrics: dict[str, float], batch: Batch, seconds: float, idle: float, saving: float
) -> None:
    """Turn a step's raw counts into speeds, and into shares of its `seconds`."""
    metrics["tokens_per_second/generation"] = metrics.pop("accepted_tokens") / seconds
    metrics["seconds"] = seconds
    if computing := metrics.pop("compute_seconds", None):
        tokens = sum(each.group.token_count for each in batch.groups)
        metrics["tokens_per_second/training"] = tokens / computing
        metrics["save_seconds"] = saving
        metrics["idle"] = idle / seconds
        metrics["blocked"] = (seconds - idle - computing - saving) / seconds
