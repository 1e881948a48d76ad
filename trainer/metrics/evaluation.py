"""Greedy accuracy on the held-out tasks, of the very weights that are published."""

import asyncio
import logging
from typing import TYPE_CHECKING

from msgspec.structs import replace

from node.protocol.run import Policy
from node.protocol.tasks import Assignment
from node.runtime.child import ChildFailed
from node.transfer.checkpoints import Checkpoints
from trainer.metrics.events import Events
from trainer.tasks.prepared import Tasks

if TYPE_CHECKING:
    from node.compute.generator import Generator

log = logging.getLogger(__name__)


class Evaluation:
    def __init__(
        self, tasks: Tasks, checkpoints: Checkpoints, generator: "Generator", events: Events
    ) -> None:
        self.is_busy = False
        self._assignments = [
            Assignment(0, 0, task, grader, (0,)) for grader, task in tasks.held_out
        ]
        self._greedy = replace(tasks.sampling, temperature=0.0)
        self._checkpoints = checkpoints
        self._generator = generator
        self._events = events
        self._last: Policy | None = None

    async def of(self, policy: Policy) -> None:
        if not self._assignments or policy == self._last:
            return
        self.is_busy = True
        try:
            async with self._checkpoints.use(policy.manifest) as folder:
                accuracy = await asyncio.to_thread(
                    self._generator.accuracy, folder, self._assignments, self._greedy
                )
            self._last = policy
            self._events.evaluation(policy.step, accuracy)
        except ChildFailed as error:
            log.warning("could not evaluate policy %d: %s", policy.step, error)
        finally:
            self.is_busy = False
