"""A node's place in its run's pool: the heartbeats that keep it, and what the owner answers."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from node.engines.choice import EngineChoice
from node.engines.setup import describe_setup
from node.errors import Refused, UserError
from node.net.heads import Heads
from node.net.rpc import PeerRoute, RpcClient
from node.network import Network
from node.protocol.envelope import Signed
from node.protocol.fields import MAX_SENTENCE
from node.protocol.pool import (
    HEARTBEAT_SECONDS,
    PRACTICE,
    Heartbeat,
    Hindrance,
    Invite,
    Log,
    MemberStatus,
    Phase,
    Wait,
)
from node.protocol.run import Head
from node.protocol.version import PROTOCOL, upgrade_needed
from node.rewards.capabilities import BUILT_IN
from node.runtime import disk
from node.runtime.child.family import family
from node.runtime.concurrency import Condition, loop_time
from node.runtime.hardware import detect_hardware
from node.runtime.logs import RECENT_LOG
from node.runtime.progress import current_task
from node.runtime.status import Activity, Status
from node.swarm import Swarm
from node.transfer.checkpoints import Checkpoints

#: After these refusals the same call would only be refused again, until the user has acted.
FINAL_REFUSALS = ("upgrade", "ticket", PRACTICE)
# Shorter waits and failures are a part of all work, and not worth a heartbeat.
_NOTICEABLE_SECONDS = 0.5
_STUCK_SECONDS = 5.0
_LOOK_SECONDS = 0.5
# While it is hindered, so that the owner sees its progress.
_HINDERED_HEARTBEAT_SECONDS = 5.0

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class NodeInfo:
    """What a node tells the owner of itself, beside its status."""

    graders: tuple[str, ...] = BUILT_IN
    shares_log: bool = False
    metrics: Callable[[], dict[str, int]] = dict
    setup: str = ""


class Membership:
    """Sends a node's heartbeats, and keeps what the owner answers.

    `invite` and `member_status` are known once `beat` has returned. `on_invite` gets the record.
    """

    invite: Invite
    member_status: MemberStatus

    def __init__(
        self,
        caller: RpcClient,
        heads: Heads,
        status: Status,
        info: NodeInfo,
        on_invite: Callable[[bytes], None] = lambda _: None,
    ) -> None:
        #: Notified of each new status.
        self.changes = Condition()
        self.must_restart = False
        self.is_certified = False
        #: Why this node cannot generate for the run, if it cannot.
        self.declines = ""
        self._waits: dict[Wait, float] = {}
        self._last_well = math.inf
        self._told: tuple[Phase, Hindrance] | None = None
        self._told_at = 0.0
        # So that heartbeats arrive in their order.
        self._beating = asyncio.Lock()
        self._caller = caller
        self._heads = heads
        self._status = status
        self._info = info
        self._on_invite = on_invite

    async def beat(self) -> None:
        """Tell the owner how things are, and learn the invite and status. Waits until it can."""
        while True:
            try:
                async with self._beating:
                    return await self._exchange(self._caller.sign(self._heartbeat()))
            except Refused as refusal:
                if refusal.reason in FINAL_REFUSALS:
                    raise UserError(refusal.detail) from refusal
                self._status.doing(Activity("stuck", f"waiting to be admitted: {refusal}"))
                await asyncio.sleep(2.0)

    async def keep_beating(self, seconds: float = HEARTBEAT_SECONDS) -> None:
        """Send a heartbeat this often, and sooner when the head says that a command waits."""
        heads, key = self._heads, self._caller.key

        def is_called() -> bool:
            return bool(heads.signed) and key.startswith(heads.current.called)

        while True:
            await asyncio.sleep(1.0)
            await heads.changes.until(is_called, seconds - 1.0)
            await self.beat()

    async def keep_telling(self) -> None:
        """Tell the owner at once of each new phase or hindrance, also while the node rests."""
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            if self._status.state != "stuck":
                self._last_well = loop_time()
            phase, hindrance = self._status.phase, self._hindrance()
            seconds = HEARTBEAT_SECONDS if phase != "ready" else math.inf
            if hindrance:
                seconds = _HINDERED_HEARTBEAT_SECONDS
            if (phase, hindrance) != self._told or loop_time() - self._told_at > seconds:
                await self.beat()

    @contextmanager
    def waiting(self, wait: Wait) -> Iterator[None]:
        """Around what the node's work waits for. The owner hears of it if it takes long."""
        self._waits[wait] = loop_time()
        try:
            yield
        finally:
            self._waits.pop(wait, None)

    def _hindrance(self) -> Hindrance:
        now = loop_time()
        if family.recent_crash():
            return "crashed"
        is_stuck = self._status.state == "stuck" and now - self._last_well > _STUCK_SECONDS
        if is_stuck or disk.awaited():
            return "stuck"
        long = (wait for wait, since in self._waits.items() if now - since > _NOTICEABLE_SECONDS)
        return next(long, "")

    def _heartbeat(self) -> Heartbeat:
        status, info = self._status, self._info
        seconds = max(0, int(time.time() - status.since))
        return Heartbeat(
            self._caller.next_sequence(),
            status.name,
            status.roles,
            info.graders,
            detect_hardware(),
            "waiting for room on its disk" if disk.awaited() else status.activity[:MAX_SENTENCE],
            {"peers": status.peers, "seconds_at_it": seconds} | info.metrics(),
            PROTOCOL,
            info.setup,
            status.phase,
            self._hindrance(),
            self.declines[:MAX_SENTENCE],
            current_task(),
        )

    async def _exchange(self, heartbeat: Signed[Heartbeat]) -> None:
        reply = await self._caller.call(heartbeat, Invite, MemberStatus, Head)
        invite, member_status = reply.need(Invite), reply.need(MemberStatus).body
        if advice := upgrade_needed(PROTOCOL, member_status.protocol):
            raise Refused("upgrade", advice)
        if head := reply.get(Head):
            self._heads.offer(head.raw)
        self._told = (heartbeat.body.phase, heartbeat.body.hindrance)
        self._told_at = loop_time()
        self._on_invite(invite.raw)
        self._tell_of_dropped_groups(member_status)
        self.invite, self.member_status = invite.body, member_status
        self.is_certified = invite.body.certified
        self._status.note(member_status)
        self.changes.notify()
        self.must_restart |= "restart" in member_status.commands
        if "send-log" in member_status.commands:
            await self._send_log(heartbeat.body.sequence)

    def _tell_of_dropped_groups(self, member_status: MemberStatus) -> None:
        """The newest since the last heartbeat, so that the log stays readable."""
        known = self._status.receipts
        dropped = [
            r for r in member_status.receipts if r.outcome == "inconclusive" and r not in known
        ]
        for receipt in dropped[-1:]:
            log.warning(
                "the owner dropped a group for step %d: %s", receipt.step + 1, receipt.reason
            )

    async def _send_log(self, sequence: int) -> None:
        lines = tuple(line[:MAX_SENTENCE] for line in RECENT_LOG)
        answer = Log(sequence, lines if self._info.shares_log else None)
        with suppress(Refused):
            await self._caller.call(self._caller.sign(answer))


def join_pool(
    network: Network,
    swarm: Swarm,
    checkpoints: Checkpoints,
    status: Status,
    graders: Collection[str] = BUILT_IN,
    shares_log: bool = False,
    engine: EngineChoice | None = None,
) -> tuple[RpcClient, Membership]:
    """The parts through which a node on the network deals with the run's owner."""
    run, client, home = swarm.run, network.client, network.home

    def metrics() -> dict[str, int]:
        policy = checkpoints.newest_held()
        return {"received_bytes": client.received} | ({} if policy is None else {"policy": policy})

    def on_invite(invite: bytes) -> None:
        client.show_invite(invite if run.body.members_only or not swarm.heads.is_public else None)

    route = PeerRoute(run.signer, swarm.peers, swarm.client, status)
    caller = RpcClient(run, network.settings.key, home.next_sequence, route)
    # The owner has no need to know of plug-ins that its run does not use.
    used = tuple(name for name in graders if name in run.body.graders)
    recipe = run.body.recipe
    setup = describe_setup(engine, recipe.precision) if engine and recipe else ""
    info = NodeInfo(used, shares_log, metrics, setup)
    return caller, Membership(caller, swarm.heads, status, info, on_invite)
