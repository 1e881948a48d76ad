"""Where a training run stands: it hands batches to the learner, and keeps the head current."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable

from node.proof.rollouts import Group
from node.protocol.envelope import Key
from node.protocol.fields import short
from node.protocol.run import MAX_BANNED, MAX_CALLED, Policy
from node.runtime.concurrency import Changes
from node.transfer.blobs import Swarm
from trainer.calls.dispatch import Reception
from trainer.calls.validation import Calls
from trainer.metrics.timeline import Timeline
from trainer.pool.ledger import Chain
from trainer.publishing.publisher import Publisher
from trainer.rollouts.batches import Ready
from trainer.rollouts.intake import Intake
from trainer.rollouts.review import Slash
from trainer.state.database import Ledger

# Heads are signed at most this often, however many events there are.
_HEAD_SECONDS = 0.01
_ENOUGH_RELAYS = 2

log = logging.getLogger(__name__)


class Coordinator:
    def __init__(
        self,
        swarm: Swarm,
        key: Key,
        intake: Intake,
        publisher: Publisher,
        ledger: Ledger,
        on_slash: Callable[[Slash], None],
    ) -> None:
        #: Notified of whatever may alter the head, or end a wait.
        self.changes = Changes()
        self._publisher = publisher
        self._ledger = ledger
        self._intake = intake
        self._learner_idle = False
        self._ending: str | None = None
        self._chain = Chain(swarm, key, ledger, intake.pool)
        self.timeline = Timeline()
        #: A group from each of the last batches, the newest first.
        self.samples = deque[Group](maxlen=3)
        self.is_paused = self.is_stopping = False
        self.count_relays: Callable[[], int] = lambda: 0
        self.reception = Reception(swarm, key, intake.pool, intake.filled_by, self.changes.notify)
        calls = Calls(swarm, key, intake, self.changes, self.timeline, on_slash)
        self.reception.handlers |= calls.handlers

    async def answer(self, data: bytes, subnet: str = "") -> bytes:
        reply = await self.reception.answer(data, subnet)
        self.record()
        return reply

    def record(self) -> None:
        self._ledger.record(self._intake.pool, self._intake.slots)

    async def next_batch(self) -> tuple[list[Ready], dict[str, float]] | None:
        """Waits for the current step's batch. None if the run is stopped, or has run dry."""
        intake = self._intake
        self._learner_idle = True
        self.changes.notify()

        def is_settled() -> bool:
            decided = intake.batches.is_full or intake.has_run_dry
            return self.is_stopping or (decided and not self.is_paused)

        while not await self.changes.until(is_settled, 30.0):
            log.info("%s", self.activity)
        self._learner_idle = False
        self.changes.notify()
        if self.is_stopping or not intake.batches.is_full:
            return None
        batch, figures = intake.take_batch()
        self.samples.appendleft(batch[0].group)
        return batch, figures

    @property
    def activity(self) -> str:
        step = self._intake.batches.step
        if self._ending is not None or self.is_paused:
            return self._ending or f"paused before step {step}"
        if self._learner_idle:
            return f"step {step} {self._intake.obstacle()}"
        return f"training step {step - 1}"

    def why_no_batch(self) -> str:
        if self.is_stopping:
            return "the owner stopped the run"
        solved = "nearly all" if self._intake.recent_reward > 0.5 else "nearly none"
        step = self._intake.batches.step
        return f"too few groups for step {step} had signal: the model solves {solved} of its tasks"

    def announce(self, policy: Policy) -> None:
        self._intake.policies[policy.step] = policy
        self._sign_head()

    def finish(self, note: str) -> None:
        self._ending = note
        self._intake.close()
        self._chain.seal(self._intake.batches.step, force=True)
        self._sign_head()

    async def keep_head_current(self) -> None:
        while True:
            seen = self.changes.count
            self._chain.seal(self._intake.batches.step)
            self._sign_head()
            await asyncio.sleep(_HEAD_SECONDS)
            if not await self.changes.next(1.0, after=seen):
                self.changes.notify()  # Members die and deadlines pass, which are no events.

    def _sign_head(self) -> None:
        running = self._ending is None and not self.is_paused
        openings = self._intake.openings(self._learner_idle) if running else ()
        for opening in (each for each in openings if each.slots):
            self.timeline.begin("generation", opening.step)
        wanted = self._intake.wanted()
        self._publisher.announce(
            state="running" if running else "paused" if self._ending is None else "finished",
            openings=openings,
            wanted=wanted if self.count_relays() >= _ENOUGH_RELAYS else (*wanted, "relay"),
            ledger=self._chain.tip,
            called=tuple(map(short, self.reception.orders))[:MAX_CALLED],
            thresholds=self._intake.review.thresholds,
            banned=tuple(self._intake.pool.banned[-MAX_BANNED:]),
            note=self._ending or "",
        )
