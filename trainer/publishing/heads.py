"""Keeps the run's head current: the open steps, the state, the bans and the ledger's tip."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from node.protocol.peer import MAX_OWN_RELAYS
from node.protocol.run import MAX_BANNED, Policy, RunMemory
from trainer.pool.membership.commands import Commands
from trainer.pool.membership.ledger import Ledger
from trainer.pool.membership.members import Pool
from trainer.pool.practices import Practices
from trainer.pool.steps import Steps
from trainer.service.owner import OwnerService

# In a large pool a turn takes longer, and is followed by a rest of this many times its length.
_REST = 10
_ENOUGH_RELAYS = 2


class HeadSigner(Protocol):
    """See `trainer.publishing.publisher.Publisher`."""

    def announce(self, **fields: Any) -> None: ...


@dataclass(frozen=True)
class Cadence:
    """How often the head is brought up to date, and work is handed out."""

    #: At most this often, however many events there are.
    least_seconds: float = 0.01
    #: And at least this often, since members die and deadlines pass with no event.
    most_seconds: float = 1.0
    #: What a turn is timed by.
    cpu_clock: Callable[[], float] = time.thread_time


class HeadPublisher:
    """After each change in the pool, it hands out work and signs a new head if there is news.

    `own_relays` are the keys that the config names, and `count_relays` gives how many are attached.
    """

    def __init__(
        self,
        signer: HeadSigner,
        service: OwnerService,
        steps: Steps,
        pool: Pool,
        commands: Commands,
        practices: Practices,
        ledger: Ledger,
        own_relays: tuple[str, ...] = (),
        count_relays: Callable[[], int] = lambda: 0,
        memory: RunMemory | None = None,
    ) -> None:
        self._signer = signer
        self._service = service
        self._steps = steps
        self._pool = pool
        self._commands = commands
        self._practices = practices
        self._ledger = ledger
        self._own_relays = own_relays[:MAX_OWN_RELAYS]
        self._count_relays = count_relays
        self._memory = memory

    def announce(self, policy: Policy) -> None:
        self._steps.publish(policy)
        self.sign()
        self._service.changes.notify()

    def finish(self, note: str) -> None:
        self._steps.close(note)
        self.seal()

    def seal(self) -> None:
        """Enter all credit in the ledger now."""
        self._ledger.seal(self._steps.current, force=True)
        self.sign()

    async def run(self, cadence: Cadence | None = None) -> None:
        cadence = cadence or Cadence()
        changes = self._service.changes
        while True:
            seen = changes.count
            began = cadence.cpu_clock()
            self._ledger.seal(self._steps.current)
            self._service.hand_out()
            self.sign()
            await asyncio.sleep(max(cadence.least_seconds, _REST * (cadence.cpu_clock() - began)))
            if not await changes.next(cadence.most_seconds, after=seen):
                changes.notify()

    def sign(self) -> None:
        ending = self._steps.ending
        state = "paused" if self._commands.is_paused else "running"
        open_steps = self._steps.open_steps()
        for open_step in open_steps:
            self._service.timeline.begin("generation", open_step.step)
        wanted = self._steps.wanted()
        if self._count_relays() < _ENOUGH_RELAYS:
            wanted = (*wanted, "relay")
        self._signer.announce(
            state=state if ending is None else "finished",
            open_steps=open_steps,
            wanted=wanted,
            ledger=self._ledger.tip,
            called=self._commands.called,
            thresholds=self._practices.thresholds,
            banned=tuple(self._pool.banned[-MAX_BANNED:]),
            memory=self._memory,
            note=ending or "",
            relays=self._own_relays,
            invites_from=self._pool.invites_from,
        )
