"""A member's RPCs to the owner of its run. `hedged_rpc.py` chooses the peers that carry them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from node.errors import Refused
from node.net.client import PeerClient
from node.net.hedged_rpc import HedgedRpc, Rpc
from node.net.peers import Peers
from node.net.rpc_queue import AnswerRpc
from node.protocol.envelope import Key, R, Record, RunKey, Signed
from node.protocol.fields import encode
from node.protocol.gradients import GradientRequest, WeightsRequest
from node.protocol.pool import JobRequest, LeaseRequest, Message, Refusal
from node.protocol.replies import RpcReply, read_reply
from node.protocol.run import Run, RunId
from node.runtime.concurrency import loop_time
from node.runtime.status import Activity, Status

# Several RPCs fail at once, each for a cause of its own, and must not flood the log.
_CAUSE_SECONDS = 5.0


class Route(Protocol):
    """A way for RPCs to get to the owner."""

    async def carry(self, rpc: Rpc) -> RpcReply:
        """Wait for an answer that the RPC takes as the owner's."""


class RpcClient:
    """A member's side of its RPCs: it signs them, and checks the owner's replies."""

    def __init__(
        self, run: Signed[Run] | RunId, key: Key, next_sequence: Callable[[], int], route: Route
    ) -> None:
        self.key = key.public
        self.sign = RunKey(key, run.digest).sign
        self.next_sequence = next_sequence
        self._run = run
        self._route = route

    async def call(
        self, record: Signed[R], *expected: type[Record], file: bytes | None = None
    ) -> RpcReply:
        """Waits until the owner replies to this very RPC. Its `Refusal` raises `Refused`."""
        rpc = Rpc(
            message=encode(Message((record.raw,), () if file is None else (file,))),
            read=partial(read_reply, self._run, record, expected),
            kind=record.body.KIND,
            is_held=isinstance(record.body, JobRequest | LeaseRequest | GradientRequest),
            brings_files=isinstance(record.body, JobRequest | GradientRequest | WeightsRequest),
        )
        reply = await self._route.carry(rpc)
        if refusal := reply.get(Refusal):
            raise Refused(refusal.body.reason, refusal.body.detail)
        return reply


class PeerRoute:
    """The route over the network: through relays, or straight to the owner."""

    def __init__(self, owner: str, peers: Peers, client: PeerClient, status: Status) -> None:
        self._owner = owner
        self._peers = peers
        self._client = client
        self._status = status
        self._before = status.current
        self._cause_shown_at = -math.inf

    async def carry(self, rpc: Rpc) -> RpcReply:
        route, reply = await HedgedRpc(rpc, self._peers, self._client, self._cut_off).run()
        if reply.get(Refusal) and route != self._owner:
            # A relay could answer every repeat of the RPC with this same refusal.
            self._peers.ranking.missed(route, rpc.kind)
        if self._status.state == "cut-off":
            self._status.doing(self._before)
        return reply

    def _cut_off(self, cause: str) -> None:
        if self._status.phase in ("paused", "declined"):  # It has no need of the owner.
            return
        if self._status.state != "cut-off":
            self._before = self._status.current
        elif loop_time() - self._cause_shown_at < _CAUSE_SECONDS:
            return
        self._cause_shown_at = loop_time()
        self._status.doing(Activity("cut-off", f"waiting for the owner: {cause}"))


@dataclass(frozen=True)
class LocalRoute:
    """The route of a member that lives in the owner's own process."""

    answer: AnswerRpc

    async def carry(self, rpc: Rpc) -> RpcReply:
        return rpc.read(await self.answer(rpc.message, ""))
