"""Greedy accuracy on the held-out tasks, of the very weights that are published."""

import asyncio
import logging

from msgspec.structs import replace

from node.compute.launch import Compute
from node.protocol.run import Policy
from node.protocol.tasks import Assignment
from node.runtime.child import Child, ChildFailed
from node.transfer.checkpoints import Checkpoints
from trainer.metrics.events import Events
from trainer.tasks.prepared import Tasks

# A larger model gives its memory back after each evaluation, at the price of loading it anew.
_KEPT_PARAMETERS = 50_000_000

log = logging.getLogger(__name__)


class Evaluation:
    def __init__(
        self,
        tasks: Tasks,
        parameters: int,
        checkpoints: Checkpoints,
        child: Child[Compute],
        events: Events,
    ) -> None:
        self.is_busy = False
        self._assignments = [
            Assignment(0, 0, task, grader, (0,)) for grader, task in tasks.held_out
        ]
        self._greedy = replace(tasks.sampling, temperature=0.0)
        self._checkpoints = checkpoints
        self._child = child
        self._stays_loaded = parameters <= _KEPT_PARAMETERS
        self._events = events
        self._last: Policy | None = None

    async def of(self, policy: Policy) -> None:
        if not self._assignments or policy == self._last:
            return
        self.is_busy = True
        try:
            async with self._checkpoints.use(policy.manifest) as folder:
                accuracy = await asyncio.to_thread(
                    self._child.remote.generator.accuracy, folder, self._assignments, self._greedy
                )
            if not self._stays_loaded:
                await asyncio.to_thread(self._child.restart)
            self._last = policy
            self._events.evaluation(policy.step, accuracy)
        except ChildFailed as error:
            log.warning("could not evaluate policy %d: %s", policy.step, error)
        finally:
            self.is_busy = False
