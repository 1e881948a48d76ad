"""The inference role: fill the head's open slots with groups, and submit them."""

import asyncio
import logging
from typing import TYPE_CHECKING

from node.bounded import keep_newest
from node.errors import Refused, Unavailable
from node.net.calls import Caller
from node.net.heads import Heads
from node.protocol.assignments import Assignments
from node.protocol.envelope import Signed
from node.protocol.fields import digest_of
from node.protocol.pool import MAX_FILES_SIZE, MAX_SUBMISSION_GROUPS, Receipt, Submission
from node.protocol.run import Opening, Policy, Sampling
from node.protocol.tasks import Assignment, GroupFile, largest_group
from node.roles.membership import Membership
from node.roles.self_test import SelfTest
from node.runtime.child import ChildFailed
from node.runtime.hardware import detect_hardware
from node.runtime.status import Activity, Status
from node.transfer.checkpoints import Checkpoints

if TYPE_CHECKING:
    from node.compute.generator import Generator

# Completion tokens in one submission: enough to fill a batch, few enough to arrive in time.
_CPU_TOKENS, _GPU_TOKENS = 1 << 12, 1 << 19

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
        self._filled = dict(member.standing.filled)
        self._at_once = _groups_at_once(sampling)

    async def run(self) -> None:
        await self._heads.first()
        while True:
            head = self._heads.current
            if not self._member.invite.rewards:
                self._status.doing(
                    Activity("waiting", "waiting for tasks that this node can grade")
                )
                await self._member.changes.until(lambda: self._member.invite.rewards)
            unfilled = (o for o in head.openings if self._filled.get(o.step, 0) < o.slots)
            if (opening := next(unfilled, None)) is None:
                what = "the run to be resumed" if head.state == "paused" else "open slots"
                self._status.doing(
                    Activity("waiting", f"waiting for {what}, at policy {head.newest.step}")
                )
                await self._heads.after(head.sequence)
                continue
            try:
                await self._fill(opening)
            except (Unavailable, ChildFailed) as error:
                self._status.doing(
                    Activity("stuck", f"waiting to try step {opening.step} again: {error}")
                )
                await asyncio.sleep(1.0)
            except Refused as refusal:
                log.warning("the work for step %d was refused: %s", opening.step, refusal)
                await asyncio.sleep(1.0)
                # The owner's count of filled slots is the one that holds.
                await self._member.beat()
                self._filled = dict(self._member.standing.filled)

    async def _fill(self, opening: Opening) -> None:
        step, policy, first = opening.step, opening.policy, self._filled.get(opening.step, 0)
        slots = range(first, opening.slots)[: self._at_once]
        assignments = await self._assignments.of(invite := self._member.invite, step, slots)
        assignments = _that_fit_one_file(assignments, self._sampling)

        parquet = await self._generate(policy, assignments)
        count, digest = len(assignments), digest_of(parquet)
        body = Submission(step, policy.manifest, first, count, digest, invite.rewards)
        await self._submit(self._caller.sign(body), parquet)

    async def _generate(self, policy: Policy, assignments: list[Assignment]) -> bytes:
        if policy.manifest not in self._checkpoints.whole():
            self._status.doing(Activity("working", f"fetching policy {policy.step}"))
        count, step = len(assignments), assignments[0].step
        async with self._checkpoints.use(policy.manifest) as folder:
            self._status.doing(Activity("working", f"generating {count} groups for step {step}"))
            try:
                parquet = await asyncio.to_thread(self._generator.roll_out, folder, assignments)
                if not self._self_test.passed and (thresholds := self._heads.current.thresholds):
                    self._status.doing(Activity("working", "checking its own first groups"))
                    own = GroupFile(assignments, parquet)
                    await asyncio.to_thread(self._self_test.run, folder, own, thresholds)
            except ChildFailed:  # Most often, the kernel found it too large.
                self._at_once = max(1, count // 2)
                raise
        return parquet

    async def _submit(self, submission: Signed[Submission], parquet: bytes) -> None:
        count, step = submission.body.groups, submission.body.step
        self._status.doing(
            Activity("waiting", f"waiting for the receipt of {count} groups for step {step}")
        )
        receipt = (await self._caller.call(submission, Receipt, file=parquet)).need(Receipt).body
        if receipt.submission != submission.digest:
            raise Refused("replayed", "the receipt is for another submission")
        if receipt.outcome in ("duplicate", "stale"):
            raise Refused(receipt.outcome, receipt.reason)
        self._filled[step] = submission.body.slots.stop
        keep_newest(self._filled, 64)


def _groups_at_once(sampling: Sampling) -> int:
    tokens = _GPU_TOKENS if detect_hardware().gpu else _CPU_TOKENS
    return min(MAX_SUBMISSION_GROUPS, max(1, tokens // (sampling.group_size * sampling.max_tokens)))


def _that_fit_one_file(assignments: list[Assignment], sampling: Sampling) -> list[Assignment]:
    longest = max(len(assignment.task.prompt) for assignment in assignments)
    return assignments[: max(1, MAX_FILES_SIZE // largest_group(sampling, longest))]
