"""Keeps the run's head current: the open steps, the state, the bans and the ledger's tip."""

import asyncio
import time
from collections.abc import Callable, Sized

from node.protocol.peer import MAX_OWN_RELAYS
from node.protocol.run import MAX_BANNED, Policy
from node.protocol.thresholds import Thresholds
from node.runtime.concurrency import Condition
from trainer.metrics.timeline import Timeline
from trainer.pool.commands import Commands
from trainer.pool.ledger import Ledger
from trainer.pool.members import Pool
from trainer.pool.steps import Steps
from trainer.publishing.publisher import Publisher

# Heads are signed at most this often, however many events there are.
_HEAD_SECONDS = 0.01
# In a large pool a turn takes longer, and is followed by a rest of this many times its length.
_REST = 10
_ENOUGH_RELAYS = 2


class HeadPublisher:
    """`changes` is notified of whatever may alter the head. `relays` are those attached.

    `hand_out` gives work to those who wait.
    """

    def __init__(
        self,
        publisher: Publisher,
        steps: Steps,
        pool: Pool,
        commands: Commands,
        ledger: Ledger,
        thresholds: Callable[[], Thresholds],
        relays: Sized,
        own_relays: tuple[str, ...],
        timeline: Timeline,
        changes: Condition,
        hand_out: Callable[[], None],
    ) -> None:
        self._publisher = publisher
        self._steps = steps
        self._pool = pool
        self._commands = commands
        self._ledger = ledger
        self._thresholds = thresholds
        self._relays = relays
        self._own_relays = own_relays[:MAX_OWN_RELAYS]
        self._timeline = timeline
        self._changes = changes
        self._hand_out = hand_out

    def announce(self, policy: Policy) -> None:
        self._steps.publish(policy)
        self.sign()
        self._changes.notify()

    def finish(self, note: str) -> None:
        self._steps.close(note)
        self.seal()

    def seal(self) -> None:
        """Enter all credit in the ledger now."""
        self._ledger.seal(self._steps.current, force=True)
        self.sign()

    async def run(self) -> None:
        while True:
            seen, began = self._changes.count, time.thread_time()
            self._ledger.seal(self._steps.current)
            self._hand_out()
            self.sign()
            await asyncio.sleep(max(_HEAD_SECONDS, _REST * (time.thread_time() - began)))
            if not await self._changes.next(1.0, after=seen):
                self._changes.notify()  # Members die and deadlines pass, which are no events.

    def sign(self) -> None:
        ending, wanted = self._steps.ending, self._steps.wanted()
        running = ending is None and not self._commands.is_paused
        open_steps = self._steps.open_steps()
        for open_step in open_steps:
            self._timeline.begin("generation", open_step.step)
        self._publisher.announce(
            state="running" if running else "paused" if ending is None else "finished",
            open_steps=open_steps,
            wanted=wanted if len(self._relays) >= _ENOUGH_RELAYS else (*wanted, "relay"),
            ledger=self._ledger.tip,
            called=self._commands.called,
            thresholds=self._thresholds(),
            banned=tuple(self._pool.banned[-MAX_BANNED:]),
            note=ending or "",
            relays=self._own_relays,
            invites_from=self._pool.invites_from,
        )
