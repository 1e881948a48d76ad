"""The inference role: fill the head's open slots with groups, and submit them."""

import asyncio
import logging
from typing import TYPE_CHECKING

from node.child import Child, ChildFailed
from node.engines.choice import EngineChoice
from node.errors import Refused, Unavailable
from node.hardware import detect_hardware
from node.protocol.fields import digest_of
from node.protocol.pool import MAX_FILES_SIZE, MAX_SUBMISSION_GROUPS, Receipt, Submission
from node.protocol.run import Opening, Sampling
from node.protocol.tasks import Assignment, Check, largest_group
from node.roles.assignments import Assignments
from node.roles.membership import Membership
from node.roles.self_test import SelfTest
from node.transfer.checkpoints import Checkpoints

if TYPE_CHECKING:
    from node.compute import Compute

# Completion tokens in one submission: enough to fill a batch, few enough to arrive in time.
_CPU_TOKENS, _GPU_TOKENS = 1 << 12, 1 << 19

log = logging.getLogger(__name__)


class Inference:
    def __init__(
        self,
        member: Membership,
        checkpoints: Checkpoints,
        child: "Child[Compute]",
        engine: EngineChoice,
    ) -> None:
        self._member = member
        self._swarm = member.swarm
        self._status = member.status
        self._checkpoints = checkpoints
        self._child = child
        self._self_test = SelfTest(child, engine)
        self._assignments = Assignments(member.swarm.id, member.swarm.recipe, member.swarm.blob)
        self._sampling = member.swarm.recipe.sampling
        self._filled = dict(member.standing.filled)
        self._at_once = self._tried = _groups_at_once(self._sampling)

    async def run(self) -> None:
        await self._swarm.head_after(-1)
        while True:
            head = self._swarm.head
            if not self._member.invite.rewards:
                self._status.doing("waiting for tasks that this node can grade")
                await self._member.changes.until(lambda: self._member.invite.rewards)
            opening = next(
                (o for o in head.openings if self._filled.get(o.step, 0) < o.slots), None
            )
            if opening is None:
                what = "the run to be resumed" if head.state == "paused" else "open slots"
                self._status.doing(f"waiting for {what}, at policy {head.newest.step}")
                await self._swarm.head_after(head.sequence)
                continue
            try:
                await self._fill(opening)
            except (Unavailable, ChildFailed) as error:
                if isinstance(error, ChildFailed):  # Most often, the kernel found it too large.
                    self._at_once = max(1, self._tried // 2)
                self._status.doing(f"waiting to try step {opening.step} again: {error}")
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
        self._tried = len(assignments)

        if policy.manifest not in self._swarm.store.models():
            self._status.doing(f"fetching policy {policy.step}")
        async with self._checkpoints.use(policy.manifest) as folder:
            self._status.doing(f"generating {len(assignments)} groups for step {step}")
            parquet = await asyncio.to_thread(self._child.remote.roll_out, folder, assignments)
            if not self._self_test.passed and (thresholds := self._swarm.head.thresholds):
                self._status.doing("checking its own first groups")
                own = Check(assignments, parquet)
                await asyncio.to_thread(self._self_test.run, folder, own, thresholds)

        submission = self._member.sign(
            Submission(
                step, policy.manifest, first, len(assignments), digest_of(parquet), invite.rewards
            )
        )
        self._status.doing(f"waiting for the receipt of {len(assignments)} groups for step {step}")
        receipt = (await self._member.call(submission, Receipt, file=parquet)).need(Receipt).body
        if receipt.submission != submission.digest:
            raise Refused("replayed", "the receipt is for another submission")
        if receipt.outcome in ("duplicate", "stale"):
            raise Refused(receipt.outcome, receipt.reason)
        self._filled[step] = submission.body.slots.stop
        if len(self._filled) > 64:
            del self._filled[min(self._filled)]


def _groups_at_once(sampling: Sampling) -> int:
    tokens = _GPU_TOKENS if detect_hardware().gpu else _CPU_TOKENS
    return min(MAX_SUBMISSION_GROUPS, max(1, tokens // (sampling.group_size * sampling.max_tokens)))


def _that_fit_one_file(assignments: list[Assignment], sampling: Sampling) -> list[Assignment]:
    longest = max(len(assignment.task.prompt) for assignment in assignments)
    return assignments[: max(1, MAX_FILES_SIZE // largest_group(sampling, longest))]
