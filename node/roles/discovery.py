"""Finds the run that a node is to work in, be it public or private.

A public run's record is in the DHT. A private run's comes only from its owner, whose own record in
the DHT says which run is on and where to ask to join.
"""

import asyncio
from dataclasses import dataclass

from node.dht.client import now_and_then
from node.dht.runs import listed_run, only_run_on_offer, public_run_of, record_of
from node.net.contact import Contact, head_path
from node.net.heads import stored_owner
from node.network import Network
from node.protocol.envelope import Signed
from node.protocol.fields import short
from node.protocol.peer import NodeRecord
from node.protocol.run import Head, Run, RunId
from node.protocol.tickets import Ticket
from node.roles.joining import JoinAttempt, JoinCredentials
from node.runtime.status import Activity, Waiting
from node.swarm import Swarm

_RETRY_SECONDS = 1.0
_SLOWEST_RETRY_SECONDS = 15.0
_IF_PRIVATE = "(a private run needs --ticket)"


@dataclass(frozen=True)
class Wanted:
    """Which run to find: this `run`, or else this `owner`'s present one, or else the one on offer.

    `last` is the run that was joined last, and `ended` the head with which that one finished.
    """

    run: str | None = None
    owner: str | None = None
    last: str | None = None
    ended: Signed[Head] | None = None

    @classmethod
    def by_id(cls, run_id: str | None, ticket: Ticket | None) -> "Wanted":
        return cls(run_id, ticket.owner if ticket else None)


async def find_swarm(
    network: Network, wanted: Wanted, credentials: JoinCredentials, waiting: Waiting
) -> Swarm:
    """Waits for the run. An owner's refusal raises `UserError`, or `Refused` for a slashed key."""
    run, contact = await _Search(network, wanted, credentials, waiting).run()
    return await network.open_swarm(run, contact)


class _Search:
    def __init__(
        self, network: Network, wanted: Wanted, credentials: JoinCredentials, waiting: Waiting
    ) -> None:
        self._network = network
        self._wanted = wanted
        self._credentials = credentials
        self._waiting = waiting
        self._turns = now_and_then()
        # An owner numbers its heads and its own records from one count.
        self._past = wanted.ended.body.sequence if wanted.ended else -1

    async def run(self) -> tuple[Signed[Run], Contact]:
        pause = _RETRY_SECONDS
        while True:
            thorough = next(self._turns)
            if found := await self._look(thorough):
                return found
            self._waiting(self._why_not())
            await asyncio.sleep(pause)
            pause = min(1.02 * pause, _SLOWEST_RETRY_SECONDS)

    async def _look(self, thorough: bool) -> tuple[Signed[Run], Contact] | None:
        network, wanted = self._network, self._wanted
        dht, client = network.dht, network.client
        run = await listed_run(dht, wanted.run, thorough) if wanted.run else None
        owner = wanted.owner or (run.signer if run else self._remembered_owner())
        owner_record = await record_of(dht, owner, thorough) if owner else None
        if owner_record and self._leads_to_run(owner_record):
            if owner_record.body.sequence <= self._past:
                return None
            return await self._ask_to_join(owner_record)
        if self._credentials.ticket and not wanted.run:
            return None  # The owner is to see the ticket, which may make this node certified.
        if wanted.owner and not wanted.run:
            run = await public_run_of(
                dht, client, wanted.owner, thorough, wanted.last, wanted.ended
            )
        elif not wanted.run:
            run = await only_run_on_offer(dht, client, thorough, wanted.last)
        if run is None:
            return None
        return run, network.new_contact(RunId(run.digest, run.signer), is_listed=True)

    def _remembered_owner(self) -> str | None:
        run_id = self._wanted.run or self._wanted.last
        return run_id and stored_owner(head_path(self._network.folder_of(run_id)), run_id)

    def _leads_to_run(self, owner_record: Signed[NodeRecord]) -> bool:
        """Whether the wanted run is to be had by asking the owner with this record."""
        wanted, body = self._wanted, owner_record.body
        run_id = wanted.run or (None if wanted.owner else wanted.last)
        is_wanted = "trainer" in body.roles and body.runs and run_id in (None, body.runs[0])
        return bool(is_wanted and (body.private or self._credentials.ticket))

    async def _ask_to_join(
        self, owner_record: Signed[NodeRecord]
    ) -> tuple[Signed[Run], Contact] | None:
        """None once the owner has gone on to another run, or if this one is over."""
        network = self._network
        run_id = RunId(owner_record.body.runs[0], owner_record.signer)

        async def present_owner_record() -> Signed[NodeRecord] | None:
            nonlocal owner_record
            found = await record_of(network.dht, owner_record.signer, next(self._turns))
            if found and found.body.sequence > owner_record.body.sequence:
                owner_record = found
            if self._leads_to_run(owner_record) and owner_record.body.runs[0] == run_id.digest:
                return owner_record
            return None

        def cut_off(cause: str) -> None:
            if self._wanted.ended and self._wanted.ended.run == run_id.digest:
                self._waiting(self._why_not())  # Its trainer has only gone home.
            else:
                self._waiting(Activity("cut-off", f"waiting for the owner: {cause}"))

        contact = network.new_contact(run_id)
        attempt = JoinAttempt(network, contact, self._credentials, cut_off)
        run = await attempt.run(owner_record, present_owner_record)
        if run and contact.heads.has_finished and not self._wanted.run:
            self._past = contact.heads.sequence
            return None
        return (run, contact) if run else None

    def _why_not(self) -> Activity:
        wanted = self._wanted
        hint = "" if self._credentials.ticket else f" {_IF_PRIVATE}"
        if wanted.run:
            return Activity("waiting", f"waiting for run {short(wanted.run)} to be announced{hint}")
        if wanted.owner:
            return Activity("waiting", f"waiting for a run of the owner {short(wanted.owner)}")
        if self._network.dht.metrics["dht_peers"]:
            return Activity("waiting", f"waiting for a run to be announced{hint}")
        return Activity("stuck", "waiting for a bootstrap: none answers")
