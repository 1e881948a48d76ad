"""The loop of a run that only generates. Each batch is kept, and policy 0 serves every step."""

import time

from node.protocol.run import Policy
from trainer.loop import Ending, Training
from trainer.pool.batches import AcceptedGroup


class Generating(Training):
    """`announce` takes a policy of each step, all with the one manifest."""

    async def run(self) -> Ending:
        await self.evaluation.of(Policy(0, self.newest.manifest))
        return await self._uncut(self._generate())

    async def _generate(self) -> Ending:
        started = time.monotonic()
        while self._step < self.config.steps and (taken := await self.feed.next_batch()):
            seconds = time.monotonic() - started
            await self._keep(*taken, seconds)
            started += seconds
            self.announce(Policy(self._step, self.newest.manifest))
        return self._ending()

    async def _keep(
        self, batch: list[AcceptedGroup], metrics: dict[str, float], seconds: float
    ) -> None:
        assert self.rollouts
        self._step += 1
        await self.rollouts.keep(self._step, batch, "batched")
        self.consume(self._step, [])  # No group counts as trained on.
        speed = metrics.pop("accepted_tokens") / seconds
        metrics |= {"tokens_per_second/generation": speed, "seconds": seconds}
        metrics |= {"staleness": 0, "delta_bytes": 0, "skipped": 0, **self._by_grader(batch)}
        self.events.step(self._step, metrics)
        self.database.advance(saved=self._step)
