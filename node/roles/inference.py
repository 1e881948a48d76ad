"""The inference role: get slots, fill them with groups, and submit those beside the next ones."""

import asyncio
import logging
from typing import TYPE_CHECKING

from node.errors import Refused, Unavailable
from node.net.calls import Caller
from node.net.heads import Heads
from node.protocol.assignments import Assignments
from node.protocol.features import ALLOWANCES
from node.protocol.fields import digest_of
from node.protocol.pool import (
    MAX_FILES_SIZE,
    Allowance,
    Receipt,
    SlotRequest,
    Submission,
)
from node.protocol.run import Head, Policy, Sampling
from node.protocol.tasks import Assignment, GroupFile, largest_group
from node.roles.membership import Membership
from node.roles.outbox import Outbox, Slate, groups_at_once
from node.roles.self_test import SelfTest
from node.runtime.child import ChildFailed
from node.runtime.concurrency import Changes, background
from node.runtime.hardware import detect_hardware
from node.runtime.status import Activity, State, Status
from node.transfer.checkpoints import Checkpoints

if TYPE_CHECKING:
    from node.compute.generator import Generator


# Before a submission is sent again to an owner that had no room for it.
_BUSY_SECONDS = 5.0

log = logging.getLogger(__name__)


class Inference:
    def __init__(
        self,
        caller: Caller,
        member: Membership,
        status: Status,
        heads: Heads,
        checkpoints: Checkpoints,
        assignments: Assignments,
        sampling: Sampling,
        generator: "Generator",
        self_test: SelfTest,
    ) -> None:
        self._caller = caller
        self._member = member
        self._status = status
        self._heads = heads
        self._checkpoints = checkpoints
        self._assignments = assignments
        self._sampling = sampling
        self._generator = generator
        self._self_test = self_test
        self._outbox = Outbox()
        self._changes = Changes()
        self._is_failing = False
        self._held_back = ""
        self._at_once = groups_at_once(sampling, bool(detect_hardware().gpu))

    async def run(self) -> None:
        await self._heads.first()
        async with background(self._keep_sending()):
            while True:
                try:
                    if slate := await self._next_slate():
                        await self._fill(slate)
                except (Unavailable, ChildFailed, Refused) as error:
                    self._is_failing |= isinstance(error, ChildFailed)
                    self._status.doing(Activity("stuck", f"waiting to try again: {error}"))
                    await asyncio.sleep(1.0)
                    if isinstance(error, Refused):
                        await self._member.beat()

    async def _next_slate(self) -> Slate | None:
        """None after a wait, when it is worth looking again."""
        member, head = self._member, self._heads.current
        if not member.invite.rewards:
            self._doing("waiting", "waiting for tasks that this node and a validator can grade")
            await member.changes.until(lambda: member.invite.rewards)
        elif not self._outbox.has_room:
            self._doing("waiting", "waiting for the owner to take its earlier groups")
            await self._changes.until(lambda: self._outbox.has_room)
        elif head.openings and ALLOWANCES in head.features:
            return await self._ask(head)
        elif slate := self._outbox.slate_from_head(
            head.openings, member.standing.filled, self._at_once
        ):
            return slate
        else:
            what = "the run to be resumed" if head.state == "paused" else "open slots"
            self._doing("waiting", f"waiting for {what}, at policy {head.newest.step}")
            await self._heads.after(head.sequence, 1.0)
        return None

    async def _ask(self, head: Head) -> Slate | None:
        if not self._checkpoints.whole():
            # The first download is long. It would hold up a step, and make this node look slow.
            await self._fetch(head.openings[-1].policy)
        request = SlotRequest(self._caller.next_sequence(), dict(self._outbox.made), self._at_once)
        async with background(self._say_if_kept_waiting(head)):
            reply = await self._caller.call(self._caller.sign(request), Allowance)
        allowance = reply.need(Allowance).body
        self._held_back = allowance.why
        if allowance.opening is None:
            return None
        return self._outbox.slate(allowance.opening, allowance.first_slot, self._at_once)

    async def _say_if_kept_waiting(self, head: Head) -> None:
        await asyncio.sleep(1.0)
        if self._status.state != "cut-off":
            why = f": {self._held_back}" if self._held_back else f", at policy {head.newest.step}"
            self._doing("waiting", f"waiting for open slots{why}")

    async def _fetch(self, policy: Policy) -> None:
        self._doing("working", f"fetching policy {policy.step}")
        async with self._checkpoints.use(policy.manifest):
            pass

    def _doing(self, state: State, text: str) -> None:
        """After its engine has failed, the node is not well until the engine has worked again."""
        if self._is_failing:
            state, text = "stuck", f"{text}, after its engine failed"
        self._status.doing(Activity(state, text))

    async def _fill(self, slate: Slate) -> None:
        invite, step, first = self._member.invite, slate.step, slate.slots.start
        assignments = await self._assignments.of(invite, step, slate.slots)
        assignments = _that_fit_one_file(assignments, self._sampling)
        if len(assignments) < len(slate.slots):
            self._at_once = len(assignments)  # So that the owner allows no more than can be used.
        parquet = await self._generate(slate.policy, assignments)
        self._is_failing = False
        count, digest = len(assignments), digest_of(parquet)
        body = Submission(step, slate.policy.manifest, first, count, digest, invite.rewards)
        self._outbox.add(slate, self._caller.sign(body), parquet)
        self._changes.notify()

    async def _generate(self, policy: Policy, assignments: list[Assignment]) -> bytes:
        if policy.manifest not in self._checkpoints.whole():
            self._doing("working", f"fetching policy {policy.step}")
        count, step = len(assignments), assignments[0].step
        async with self._checkpoints.use(policy.manifest) as folder:
            self._doing("working", f"generating {count} groups for step {step}")
            try:
                parquet = await asyncio.to_thread(self._generator.roll_out, folder, assignments)
                if not self._self_test.passed and (thresholds := self._heads.current.thresholds):
                    self._doing("working", "checking its own first groups")
                    own = GroupFile(assignments, parquet)
                    await asyncio.to_thread(self._self_test.run, folder, own, thresholds)
            except ChildFailed:  # Most often, the kernel found it too large.
                self._at_once = max(1, count // 2)
                raise
        return parquet

    async def _keep_sending(self) -> None:
        outbox = self._outbox
        while await self._changes.until(lambda: outbox.unsent):
            submission, parquet = outbox.unsent[0]
            answer: Receipt | Refused
            try:
                answer = (
                    (await self._caller.call(submission, Receipt, file=parquet)).need(Receipt).body
                )
            except Refused as refusal:
                answer = refusal
            if not outbox.answered(answer):
                why = answer if isinstance(answer, Refused) else answer.reason
                log.warning(
                    "the owner has not taken the groups for step %d: %s", submission.body.step, why
                )
                await self._member.beat()
                if (submission, parquet) in outbox.unsent:
                    await asyncio.sleep(_BUSY_SECONDS)
            self._changes.notify()


def _that_fit_one_file(assignments: list[Assignment], sampling: Sampling) -> list[Assignment]:
    longest = max(len(assignment.task.prompt) for assignment in assignments)
    return assignments[: max(1, MAX_FILES_SIZE // largest_group(sampling, longest))]
