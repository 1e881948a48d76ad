"""Asks an owner to be let into its run, straight or through the relays that its record lists.

An owner that hides can be asked only once it has a relay. So a reachable newcomer offers to be one,
with the proof of its ticket, and asks over the connection that the owner then opens to it.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass

from node.dht import entries
from node.dht.runs import record_of
from node.errors import Refused, UserError
from node.net.contact import Contact
from node.net.hedged_rpc import HedgedRpc, Rpc
from node.net.peers import Peer
from node.net.rpc import RpcClient
from node.network import Network
from node.protocol.envelope import Signed
from node.protocol.peer import NodeRecord
from node.protocol.pool import Invite
from node.protocol.replies import RpcReply
from node.protocol.run import Head, Run, verify_run
from node.protocol.tickets import Join, Ticket
from node.protocol.version import PROTOCOL
from node.roles.membership import FINAL_REFUSALS
from node.runtime.concurrency import loop_time, task_group

_LOOKUP_SECONDS = 1.0
_SLOWEST_LOOKUP_SECONDS = 15.0
_OFFER_SECONDS = 120.0
# A failure is told of only after this long, since a relay or a newer address may yet turn up.
_QUIET_SECONDS = 3.0
_REFUSED_SECONDS = 2.0


@dataclass(frozen=True)
class JoinCredentials:
    """How a node comes to an owner. One that `may_relay` does so if nothing else gets it in."""

    name: str
    ticket: Ticket | None = None
    may_relay: bool = False


class JoinAttempt:
    """One newcomer's request to join a run. It is also the `Route` of that RPC.

    `on_cut_off` is given the cause, now and again, for as long as it has not got in.
    """

    def __init__(
        self,
        network: Network,
        contact: Contact,
        credentials: JoinCredentials,
        on_cut_off: Callable[[str], None],
    ) -> None:
        self._network = network
        self._contact = contact
        self._credentials = credentials
        self._on_cut_off = on_cut_off
        self._cause = ""
        ticket = credentials.ticket
        self._proof = ticket.proof(network.settings.key.public) if ticket else None

    async def run(
        self,
        owner_record: Signed[NodeRecord] | None,
        present_owner_record: Callable[[], Awaitable[Signed[NodeRecord] | None]],
    ) -> Signed[Run] | None:
        """The run's record. None once the owner's own record no longer names this run."""
        network, peers = self._network, self._contact.peers
        began = loop_time()
        pause = _LOOKUP_SECONDS
        is_relay = False
        async with task_group() as group:
            joining = group.create_task(self._join())
            tasks: list[asyncio.Task[object]] = [joining]
            while owner_record and not joining.done():
                peers.add(owner_record)
                tasks = [task for task in tasks if not task.done()]
                tasks += [group.create_task(self._look_up(key)) for key in owner_record.body.relays]
                can_relay = self._credentials.may_relay and network.hosts and not is_relay
                if can_relay and not network.client.may_reach(Peer(owner_record, is_needed=True)):
                    is_relay = True
                    tasks.append(group.create_task(self._offer_to_relay()))
                await asyncio.wait([joining], timeout=pause)
                if not joining.done():
                    if self._cause and loop_time() - began > _QUIET_SECONDS:
                        self._on_cut_off(self._cause)
                    owner_record = await present_owner_record()
                    pause = min(1.05 * pause, _SLOWEST_LOOKUP_SECONDS)
            for task in tasks:
                task.cancel()
        return None if joining.cancelled() else joining.result()

    async def carry(self, rpc: Rpc) -> RpcReply:
        def note(cause: str) -> None:
            self._cause = cause

        _, reply = await HedgedRpc(rpc, self._contact.peers, self._contact.client, note).run()
        return reply

    async def _join(self) -> Signed[Run]:
        network, contact = self._network, self._contact
        client = RpcClient(contact.run, network.settings.key, network.home.next_sequence, self)
        join = client.sign(Join(PROTOCOL, self._credentials.name, self._proof))
        while True:
            try:
                reply = await client.call(join, Invite, Head)
                break
            except Refused as refusal:
                if refusal.reason == "slashed":
                    raise
                if refusal.reason in FINAL_REFUSALS:
                    raise UserError(refusal.detail) from refusal
                self._cause = str(refusal)
                await asyncio.sleep(_REFUSED_SECONDS)
        if head := reply.get(Head):
            contact.heads.take(head)
        network.client.show_invite(reply.need(Invite).raw)
        return verify_run(reply.files[0], contact.run.digest)

    async def _look_up(self, relay: str) -> None:
        peers = self._contact.peers
        if relay in peers:
            return
        if record := await record_of(self._network.dht, relay, thorough=True):
            peers.add(record)

    async def _offer_to_relay(self) -> None:
        network, contact = self._network, self._contact
        served = contact.served_run(network.scope, _nothing, rpc_queue=contact.rpc_queue)
        with network.server.serving(served):
            while True:
                if record := network.new_record(contact, ("relay",), proof=self._proof):
                    await network.dht.put(entries.node_key(record.signer), record.raw)
                    await network.dht.provide(entries.relay_topic(contact.run.digest))
                await network.nat.monitor.changes.next(_OFFER_SECONDS)


@asynccontextmanager
async def _nothing(*_: str) -> AsyncIterator[None]:
    yield None
