"""The loop of a run that only generates. Each batch is kept, and policy 0 serves every step."""

import time

from node.protocol.run import Policy
from trainer.loop import Training
from trainer.rollouts.batches import AcceptedGroup


class Generating(Training):
    """`announce` takes a policy of each step, all with the one manifest."""

    async def run(self) -> str:
        await self.evaluation.of(first := Policy(0, self.newest.manifest))
        started = time.monotonic()
        while self._step < self.config.steps:
            if (taken := await self.feed.next_batch()) is None:
                return self.feed.why_no_batch()
            try:
                await self._uncut(self._keep(*taken, seconds := time.monotonic() - started))
            finally:
                assert self._learning
                await self._learning
            started += seconds
            self.announce(Policy(self._step, first.manifest))
        return f"all {self._step} steps are done"

    async def _keep(
        self, batch: list[AcceptedGroup], figures: dict[str, float], seconds: float
    ) -> None:
        assert self.rollouts
        self._step += 1
        await self.rollouts.keep(self._step, batch, "batched")
        self.consume(self._step, [])  # No group counts as trained on.
        self.database.advance(saved=self._step)
        speed = figures.pop("accepted_tokens") / seconds
        figures |= {"tokens_per_second/generation": speed, "seconds": seconds}
        figures |= {"staleness": 0, "delta_bytes": 0, "skipped": 0, **self._by_grader(batch)}
        self.events.step(self._step, figures)
