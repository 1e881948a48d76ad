"""The worker, whose role is `inference`. Its tasks share an `Outbox`, so the engine never waits.

One takes slots before the engine runs dry, one builds the next policy, one keeps the engine going,
and one submits the groups as they finish.
"""

import asyncio
import itertools
import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from node.errors import Refused, Unavailable
from node.net.heads import Heads
from node.net.rpc import RpcClient
from node.proof.group_files import GroupFiles
from node.protocol.assignments import Assignments
from node.protocol.envelope import Signed
from node.protocol.fields import digest_of
from node.protocol.pool import Lease, LeaseRequest, Receipt, Submission
from node.protocol.run import Policy
from node.protocol.tasks import Assignment, GroupFile
from node.roles.interfaces import GroupMaker, PolicyFolders
from node.roles.membership import Membership
from node.roles.outbox import LINGER_SECONDS, HeldLease, Outbox, is_passing
from node.roles.self_test import SelfTest
from node.runtime.child import ChildFailed
from node.runtime.concurrency import Condition, background
from node.runtime.status import Activity, State, Status
from node.wording import counted

if TYPE_CHECKING:
    from node.proof.rollouts import Group

# Before a submission is sent again to an owner that had no room for it.
_BUSY_SECONDS = 5.0
# After a failure, and before a wait is worth telling of.
_PAUSE_SECONDS = 1.0

#: By its ticket, the lease and the slot of each group that the engine has.
_Tickets = dict[int, tuple[HeldLease, int]]

log = logging.getLogger(__name__)


class Worker:
    """Generates groups for as long as it runs. With no `self_test`, it sends its first untested."""

    def __init__(
        self,
        caller: RpcClient,
        member: Membership,
        status: Status,
        heads: Heads,
        checkpoints: PolicyFolders,
        assignments: Assignments,
        files: GroupFiles,
        generator: GroupMaker,
        self_test: SelfTest | None = None,
    ) -> None:
        self._caller = caller
        self._member = member
        self._status = status
        self._heads = heads
        self._checkpoints = checkpoints
        self._assignments = assignments
        self._generator = generator
        self._self_test = self_test
        self._outbox = Outbox(files.recipe.sampling)
        self._files = files
        self._changes = Condition()
        self._next_ticket = itertools.count().__next__
        # Whether the engine has said how many groups it takes, and whether it failed last.
        self._is_sized = False
        self._is_failing = False
        self._held_back = ""
        self._built_ahead: Policy | None = None
        # What it shows while the engine has nothing to do.
        self._obstacle = Activity("waiting", "waiting for open slots")

    async def run(self) -> None:
        await self._heads.first()
        beside = (self._take_lease, self._build_next_policy, self._submit)
        news = (self._heads.changes, self._member.changes)
        async with background(*map(self._repeat, beside), *map(self._pass_on, news)):
            await self._repeat(self._generate)

    async def _pass_on(self, source: Condition) -> None:
        """Wake the tasks at each new head or member status."""
        seen = source.count
        while await source.next(None, after=seen):
            seen = source.count
            self._changes.notify()

    async def _repeat(self, work: Callable[[], Awaitable[None]]) -> None:
        while True:
            try:
                await work()
            except (Unavailable, ChildFailed, Refused) as error:
                self._is_failing |= isinstance(error, ChildFailed)
                self._obstacle = Activity("stuck", f"waiting to try again: {error}")
                self._status.doing(self._obstacle)
                await asyncio.sleep(_PAUSE_SECONDS)
                if isinstance(error, Refused):
                    await self._member.beat()

    async def _take_lease(self) -> None:
        outbox, member = self._outbox, self._member
        await self._changes.until(lambda: outbox.runs_low)
        losses = outbox.losses
        if lease := await self._next_lease():
            invite = member.invite
            lease.rewards = invite.rewards
            assignments = await self._assignments.of(
                invite, lease.step, lease.slots, lease.policy.manifest
            )
            if lease.is_trusted:
                assignments = [replace(each, is_trusted=True) for each in assignments]
            lease.assignments = dict(zip(lease.slots, assignments, strict=True))
            if outbox.losses == losses:
                outbox.take(lease)
                self._changes.notify()

    async def _next_lease(self) -> HeldLease | None:
        """A new lease, or None after a wait, when it is worth looking again."""
        outbox, member, head = self._outbox, self._member, self._heads.current
        if not member.invite.rewards:
            self._waiting_for("tasks that this node and a validator can grade")
            await member.changes.until(lambda: member.invite.rewards)
        elif not outbox.has_room:
            self._waiting_for("the owner to take its earlier groups")
            await self._changes.until(lambda: outbox.has_room)
        elif head.open_steps and not self._is_sized:
            # The first download and the engine's start would hold up a step, and look slow.
            await self._generate_with(head.open_steps[-1].policy)
        elif head.open_steps:
            return await self._ask()
        else:
            self._waiting_for_slots()
            await self._heads.after(head.sequence)
        return None

    async def _ask(self) -> HeldLease | None:
        outbox, caller = self._outbox, self._caller
        if self._held_back:
            self._waiting_for(f"open slots: {self._held_back}")
        else:
            self._waiting_for_slots()
        request = LeaseRequest(caller.next_sequence(), dict(outbox.taken), outbox.at_once)
        reply = (await caller.call(caller.sign(request), Lease)).need(Lease).body
        self._held_back = reply.why
        if not reply.open_step:
            return None
        lease = outbox.lease(reply.open_step, reply.slots)
        lease.is_practice = reply.is_practice
        lease.is_trusted = reply.is_trusted
        # Practice tests more than a self-test, and trusted groups have no proofs to test.
        if lease.is_practice or lease.is_trusted:
            self._self_test = None
        return lease

    async def _build_next_policy(self) -> None:
        await self._changes.until(lambda: self._outbox.policies)
        policy = self._outbox.next_policy(self._heads.current.open_steps)
        if policy and policy != self._built_ahead:
            self._built_ahead = policy
            await self._checkpoints.build_ahead(policy.manifest)
        else:
            await self._changes.next(None)

    async def _generate(self) -> None:
        outbox = self._outbox
        await self._until_leased()
        try:
            await self._generate_with(outbox.policies[0])
        except (Unavailable, ChildFailed, Refused) as error:
            if isinstance(error, ChildFailed):
                outbox.shrink()
            outbox.give_up()
            self._changes.notify()
            raise

    async def _until_leased(self) -> None:
        """Wait for slots to generate. If that takes a while, show what stands in the way."""
        await self._changes.until(lambda: self._outbox.policies, _PAUSE_SECONDS)
        while not self._outbox.policies:
            if self._heads.current.state == "paused":  # Its last request may still be held.
                self._waiting_for_slots()
            if self._is_sized and self._status.state != "cut-off":
                self._status.doing(self._obstacle)
            await self._changes.next(None)

    async def _generate_with(self, policy: Policy) -> None:
        """Generate until no slots of this policy are next. A group is made wholly under one."""
        if policy.manifest not in self._checkpoints.whole():
            self._doing("working", f"fetching policy {policy.step}")
        async with AsyncExitStack() as stack:
            with self._member.waiting("updating" if self._is_sized else "downloading"):
                folder = await stack.enter_async_context(self._checkpoints.use(policy.manifest))
            with nullcontext() if self._is_sized else self._member.waiting("loading"):
                self._outbox.capacity = await asyncio.to_thread(self._generator.load, folder)
            self._is_sized = True
            self._changes.notify()
            test = self._self_test
            if test and not test.passed and self._heads.current.thresholds:
                return await self._generate_and_test(policy, folder, test)
            tickets: _Tickets = {}
            while (entering := self._begin(policy, tickets)) or self._outbox.under_way:
                self._finish(await self._advance(entering), tickets)
        return None

    async def _generate_and_test(self, policy: Policy, folder: Path, test: SelfTest) -> None:
        """Finish some groups and test them before any is sent. That may need all the memory."""
        tickets: _Tickets = {}
        entering = self._begin(policy, tickets)
        if not entering:
            return
        ended = await self._advance(entering)
        while len(ended) < len(tickets):
            ended |= await self._advance([])
        self._doing("working", "checking its own first groups")
        work, thresholds = entering[0], self._heads.current.thresholds
        assert thresholds
        own = GroupFile([*work.values()], await self._file_of([ended[ticket] for ticket in work]))
        await asyncio.to_thread(test.run, folder, own, thresholds)
        self._finish(ended, tickets)

    def _begin(self, policy: Policy, tickets: _Tickets) -> list[dict[int, Assignment]]:
        entering = []
        for lease, slots in self._outbox.begin(policy):
            new = {self._next_ticket(): (lease, slot) for slot in slots}
            tickets |= new
            entering.append({ticket: lease.assignments[slot] for ticket, (_, slot) in new.items()})
            if self._status.state != "cut-off":
                what = "practice" if lease.is_practice else f"step {lease.step + 1}"
                self._doing("working", f"generating {counted(len(slots), 'group')} for {what}")
        return entering

    async def _advance(self, entering: list[dict[int, Assignment]]) -> dict[int, "Group"]:
        ended = await asyncio.to_thread(self._generator.advance, entering)
        if ended is None:
            raise ChildFailed("the compute process has ended, perhaps for lack of memory")
        return ended

    def _finish(self, ended: dict[int, "Group"], tickets: _Tickets) -> None:
        for ticket, group in ended.items():
            self._outbox.finish(*tickets.pop(ticket), group)
        if ended:
            self._is_failing = False
            self._changes.notify()

    async def _submit(self) -> None:
        outbox = self._outbox
        await self._changes.until(lambda: outbox.sendable)
        await self._changes.until(lambda: outbox.is_urgent, LINGER_SECONDS)
        if lease := outbox.sendable:
            groups = outbox.next_file(lease)
            parquet = await self._file_of(groups)
            submission = self._caller.sign(lease.submission(len(groups), digest_of(parquet)))
            while is_passing(answer := await self._send(submission, parquet)):
                await self._not_taken(lease.step, answer)
                await asyncio.sleep(_BUSY_SECONDS)
            is_taken = outbox.answered(submission.body, answer)
            self._changes.notify()
            if not is_taken:
                await self._not_taken(lease.step, answer)

    async def _file_of(self, groups: Sequence["Group"]) -> bytes:
        return await asyncio.to_thread(self._files.write, groups)

    async def _send(self, submission: Signed[Submission], parquet: bytes) -> Receipt | Refused:
        try:
            with self._member.waiting("uploading"):
                reply = await self._caller.call(submission, Receipt, file=parquet)
            return reply.need(Receipt).body
        except Refused as refusal:
            return refusal

    async def _not_taken(self, step: int, answer: Receipt | Refused) -> None:
        why = answer if isinstance(answer, Refused) else answer.reason
        log.warning("the owner has not taken the groups for step %d: %s", step + 1, why)
        await self._member.beat()

    def _waiting_for_slots(self) -> None:
        head = self._heads.current
        what = "the run to be resumed" if head.state == "paused" else "open slots"
        self._waiting_for(f"{what}, at policy {head.newest.step}")

    def _waiting_for(self, what: str) -> None:
        obstacle = self._activity("waiting", f"waiting for {what}")
        if obstacle != self._obstacle:
            self._obstacle = obstacle
            self._changes.notify()
        if not self._is_sized:
            self._status.doing(self._obstacle)

    def _doing(self, state: State, text: str) -> None:
        self._status.doing(self._activity(state, text))

    def _activity(self, state: State, text: str) -> Activity:
        """After its engine has failed, the node is not well until the engine has worked again."""
        if self._is_failing:
            return Activity("stuck", f"{text}, after its engine failed")
        return Activity(state, text)
