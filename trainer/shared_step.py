"""One training step, with as much of its gradient from friends as makes it end sooner."""

import asyncio
import math
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Protocol

from node.compute.gradient_files import GradientFiles
from node.model.gradient import Gradient, Vector
from node.proof.rollouts import Group
from node.protocol.gradients import WeightedSample
from node.protocol.run import Sampling
from node.runtime.concurrency import loop_time
from trainer.config import TrainingConfig
from trainer.learner.updates import PROBED_SAMPLES, Update, mean_metrics, updates_of
from trainer.metrics.gain import Gain
from trainer.pool.batches import AcceptedGroup
from trainer.pool.gradients.jobs import GradientJobs
from trainer.pool.gradients.tally import OWN, Tally, Weights
from trainer.service.owner import OwnerService


class StepTaker(Protocol):
    """Its methods block. See `trainer.learner.learner.Learner`."""

    def step(self, batch: Sequence[Group], folder: Path, /) -> dict[str, float]: ...

    def add(self, samples: Sequence[WeightedSample], update: int, /) -> float: ...

    def take(self) -> Gradient: ...

    def apply(self, update: Update, gradient: Gradient, /) -> dict[str, float]: ...

    def vector(self) -> Vector: ...

    def reference(self) -> Vector | None: ...

    def publish(self, folder: Path, /) -> None: ...


class SharedStep:
    """Takes each step with the owner's `learner`, which holds its device by `claim`.

    While it waits for friends, that device goes on with its other jobs.
    """

    def __init__(
        self,
        rules: TrainingConfig,
        sampling: Sampling,
        learner: StepTaker,
        claim: Callable[[], AbstractContextManager[None]],
        files: GradientFiles,
        jobs: GradientJobs,
        service: OwnerService,
        gain: Gain,
    ) -> None:
        # Of the step in hand: by key, the tokens whose gradient each machine gave.
        self._done_by = Counter[str]()
        self._rules = rules
        self._sampling = sampling
        self._learner = learner
        self._claim = claim
        self._files = files
        self._jobs = jobs
        self._service = service
        self._gain = gain

    async def take(
        self, step: int, accepted: Sequence[AcceptedGroup], batch: Sequence[Group], folder: Path
    ) -> dict[str, float]:
        """See `trainer.learning.TakeStep`."""
        self._done_by = Counter()
        metrics = await self._train(step, batch, folder)
        pace = self._jobs.own.timings.pace
        assert pace
        return metrics | self._gain.note(
            accepted, self._done_by, self._done_by.total() / pace.speed
        )

    async def _train(self, step: int, batch: Sequence[Group], folder: Path) -> dict[str, float]:
        started = loop_time()
        updates = []
        if self._jobs.has_friends:
            updates = await asyncio.to_thread(updates_of, batch, self._rules, self._sampling)
        if not updates or not all(each.samples for each in updates):
            return await self._alone(batch, folder)
        results = []
        # Friends have a published adapter anyway. It will do unless it has lost bits that count.
        first = await self._packed_weights() if self._files.is_exact else []
        reference = await asyncio.to_thread(lambda: self._packed_reference)
        for update in updates:
            if update.number:
                weights = Weights(await self._packed_weights(), first, reference)
            else:
                weights = Weights(first, reference=reference)
            gradient = await self._sum(Tally(step, update.number, update.samples, weights))
            probed = replace(update, samples=update.samples[:PROBED_SAMPLES])
            results.append(await asyncio.to_thread(self._learner.apply, probed, gradient))
        await asyncio.to_thread(self._learner.publish, folder)
        return mean_metrics(results) | {"compute_seconds": loop_time() - started}

    async def _alone(self, batch: Sequence[Group], folder: Path) -> dict[str, float]:
        metrics = await asyncio.to_thread(self._learner.step, batch, folder)
        tokens = sum(len(each.prompt) + each.token_count + each.observed_count for each in batch)
        self._done_by = Counter({OWN: tokens})
        self._jobs.own.timings.note(tokens, metrics["compute_seconds"])
        return metrics

    async def _sum(self, tally: Tally) -> Gradient:
        jobs, changes = self._jobs, self._service.changes
        jobs.begin(tally)
        while not tally.is_whole:
            seen = changes.count
            self._service.hand_out()
            if not await self._do_own_part(tally):
                seconds = jobs.seconds_to_wait()
                await changes.next(seconds if seconds < math.inf else None, after=seen)
        assert tally.total
        await asyncio.to_thread(tally.total.sketched)
        jobs.end()
        self._done_by += tally.done_by
        return tally.total

    async def _do_own_part(self, tally: Tally) -> bool:
        """Until no sample is free. Returns whether there was any."""
        jobs, own = self._jobs, self._jobs.own
        has_worked = False
        with self._claim():
            while (chunk := jobs.next_own()) or own.holds:
                has_worked = True
                if chunk:
                    samples = [tally.samples[place] for place in chunk]
                    seconds = await asyncio.to_thread(self._learner.add, samples, tally.number)
                    own.end(tally.cost_of(chunk), seconds)
                else:
                    jobs.hand_in(await asyncio.to_thread(lambda: self._learner.take().sketched()))
                self._service.hand_out()
        return has_worked

    async def _packed_weights(self) -> list[bytes]:
        return await asyncio.to_thread(lambda: self._files.write_vector(self._learner.vector()))

    @cached_property
    def _packed_reference(self) -> list[bytes]:
        values = self._learner.reference()
        return [] if values is None else self._files.write_vector(values)
