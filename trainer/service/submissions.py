"""The answers to a worker: slots for its request, and a receipt for its submission."""

import asyncio

from node.errors import Refused
from node.proof.group_files import GroupFiles
from node.protocol.envelope import RunKey, verify
from node.protocol.fields import digest_of
from node.protocol.pool import Lease, LeaseRequest, Message, Submission
from node.protocol.run import OpenStep
from node.runtime.concurrency import Condition
from trainer.metrics.timeline import Timeline
from trainer.pool.intake import Intake
from trainer.pool.leasing.scheduler import LeaseScheduler
from trainer.pool.membership.members import Pool
from trainer.pool.steps import Steps
from trainer.service.dispatch import IncomingRpc
from trainer.service.long_polls import LongPolls


class Submissions:
    """Answers a worker's RPCs. `changes` is notified when there may be new work to hand out."""

    def __init__(
        self,
        key: RunKey,
        files: GroupFiles,
        pool: Pool,
        scheduler: LeaseScheduler,
        steps: Steps,
        intake: Intake,
        changes: Condition,
        timeline: Timeline,
    ) -> None:
        self._key = key
        self._files = files
        self._pool = pool
        self._scheduler = scheduler
        self._steps = steps
        self._intake = intake
        self._changes = changes
        self._timeline = timeline
        self._polls = LongPolls[tuple[OpenStep, range]]()

    def hand_out(self) -> None:
        for key, lease in self._scheduler.match().items():
            self._polls.answer(key, (self._steps.open_step(lease.step), lease.slots))

    async def answer_request(self, rpc: IncomingRpc) -> Message:
        request = verify(rpc.record, LeaseRequest, self._key.run)
        key, body = request.signer, request.body
        if not self._polls.has(request):
            self._pool.take_request(key, body.sequence, body.KIND)
            self._scheduler.ask(key, body.made, body.at_once)
            self._polls.hold(request)
            self._changes.notify()
        if given := await self._polls.wait(key):
            open_step, slots = given
            reply = Lease(
                request=request.digest,
                open_step=open_step,
                first_slot=slots.start,
                groups=len(slots),
                is_practice=bool(self._pool.practising(key, "inference")),
                is_trusted=self._pool.goes_unchecked(key),
            )
        else:
            reply = Lease(request.digest, None, why=self._scheduler.why_none(key))
        return Message((self._key.sign(reply).raw,))

    async def answer_submission(self, rpc: IncomingRpc) -> Message:
        submission = verify(rpc.record, Submission, self._key.run)
        receipt = self._intake.screen(submission)
        if not receipt:
            body = submission.body
            if [digest_of(file) for file in rpc.files] != [body.parquet]:
                raise Refused("damaged", "the Parquet file is not the one that was signed")
            (parquet,) = rpc.files
            is_trusted = self._pool.goes_unchecked(submission.signer)
            groups = await asyncio.to_thread(self._files.read, parquet, body.slots, is_trusted)
            receipt = self._intake.receive(submission, parquet, groups)
            self._timeline.extend("generation", body.step)
            self._changes.notify()
        return Message((self._key.sign(receipt).raw,))
