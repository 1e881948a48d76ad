"""The training loop. A step is trained while the last is published and the next are generated."""

import asyncio
import time
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from node.concurrency import task_group
from node.protocol.run import Policy
from node.transfer.checkpoints import Checkpoints
from node.transfer.swarm import Swarm
from trainer.config import Config
from trainer.coordinator import Coordinator
from trainer.evaluation import Evaluation
from trainer.events import Events
from trainer.publisher import Publisher

if TYPE_CHECKING:
    from trainer.learner import Learner


@dataclass
class Training:
    config: Config
    swarm: Swarm
    learner: "Learner"
    coordinator: Coordinator
    checkpoints: Checkpoints
    publisher: Publisher
    evaluation: Evaluation
    events: Events
    scratch: Path

    def __post_init__(self) -> None:
        self._last_published = time.monotonic()

    async def publish_first(self) -> None:
        await self._publish(await self._save(0), 0)

    async def run(self) -> str:
        """Train to the end, and say why it ended."""
        config = self.config
        reason = f"all {config.steps} steps are done"
        self._last_published = time.monotonic()
        async with task_group() as group:
            self._evaluate_beside(group)
            publishing: asyncio.Task[None] | None = None
            for step in range(config.steps):
                if (taken := await self.coordinator.next_batch()) is None:
                    reason = self.coordinator.why_no_batch()
                    break
                batch, figures = taken
                figures |= await asyncio.to_thread(self.learner.train, [r.group for r in batch])
                self.events.trained(step + 1, batch)
                folder = await self._save(step + 1)
                if publishing:
                    await publishing
                publishing = group.create_task(self._complete(group, folder, step + 1, figures))
        await self.evaluation.of(self.swarm.head.newest)
        return reason

    async def _complete(
        self, group: asyncio.TaskGroup, folder: Path, step: int, figures: dict[str, float]
    ) -> None:
        started = self._last_published
        size = await self._publish(folder, step)
        self.events.step(
            step, figures | {"delta_bytes": size, "seconds": self._last_published - started}
        )
        if self.config.evaluate_every and step % self.config.evaluate_every == 0:
            self._evaluate_beside(group)

    def _evaluate_beside(self, group: asyncio.TaskGroup) -> None:
        if not self.evaluation.is_busy:  # One that is slower than training must not pile up.
            group.create_task(self.evaluation.of(self.swarm.head.newest))

    async def _save(self, step: int) -> Path:
        folder = self.scratch / f"step-{step}"
        await self.checkpoints.make_room(2 * self.swarm.recipe.model.parameters)
        await asyncio.to_thread(self.learner.save, folder)
        return folder

    async def _publish(self, folder: Path, step: int) -> int:
        """Returns the size of the delta."""
        manifest = await self.publisher.add(folder, step)
        self.coordinator.announce(Policy(step, manifest.digest))
        self._last_published = time.monotonic()
        return manifest.body.delta_size
