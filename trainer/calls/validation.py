"""The calls that move rollouts: a worker's submission, and a validator's request and verdict."""

import asyncio
from collections.abc import Callable

from node.errors import Refused
from node.net.call_queue import POLL_SECONDS
from node.proof.rollouts import read_groups, write_groups
from node.protocol.envelope import Key, Signed, verify
from node.protocol.fields import digest_of
from node.protocol.pool import Entry, Job, JobRequest, Parcel, Submission, Verdict
from node.runtime.concurrency import Changes
from node.transfer.blobs import Swarm
from trainer.calls.dispatch import Handler
from trainer.metrics.timeline import Timeline
from trainer.rollouts.intake import Intake
from trainer.rollouts.jobs import Case, Report
from trainer.rollouts.review import Slash


class Calls:
    """`changes` is notified of whatever happens to the intake, here and elsewhere."""

    def __init__(
        self,
        swarm: Swarm,
        key: Key,
        intake: Intake,
        changes: Changes,
        timeline: Timeline,
        on_slash: Callable[[Slash], None],
    ) -> None:
        self.handlers: dict[str, Handler] = {
            Submission.KIND: self._submission,
            JobRequest.KIND: self._job_request,
            Verdict.KIND: self._verdict,
        }
        self._swarm = swarm
        self._key = key
        self._intake = intake
        self._changes = changes
        self._timeline = timeline
        self._on_slash = on_slash
        self._handed_out: dict[str, tuple[Signed[Job], list[Case]]] = {}

    async def _submission(self, raw: bytes, files: tuple[bytes, ...]) -> Parcel:
        submission = verify(raw, Submission, self._swarm.id)
        if not (receipt := self._intake.screen(submission)):
            if len(files) != 1 or digest_of(files[0]) != submission.body.parquet:
                raise Refused("damaged", "the Parquet file is not the one that was signed")
            recipe, key = self._swarm.recipe, submission.signer
            groups = await asyncio.to_thread(read_groups, files[0], submission.body.slots, recipe)
            await self._changes.until(lambda: self._intake.has_room_for(key), POLL_SECONDS)
            receipt = self._intake.receive(submission, files[0], groups)
            self._timeline.extend("generation", submission.body.step)
            self._changes.notify()
        return Parcel((self._key.sign(receipt, self._swarm.id).raw,))

    async def _job_request(self, raw: bytes, _: object) -> Parcel:
        request, jobs = verify(raw, JobRequest, self._swarm.id), self._intake.jobs
        key, member = request.signer, self._intake.pool.in_good_standing(request.signer)
        if request.body.sequence <= member.last_request:
            raise Refused("replayed", "this request for a job was made before")
        member.last_request = request.body.sequence
        jobs.release(key)  # It would not ask if it were still at work.
        self._handed_out.pop(key, None)
        jobs.idle.add(key)
        self._changes.notify()
        try:
            await self._changes.until(lambda: member.slashed or jobs.available(key), POLL_SECONDS)
        finally:
            if member.last_request == request.body.sequence:
                jobs.idle.discard(key)
            self._changes.notify()
        if member.last_request != request.body.sequence or not (cases := jobs.assign(key)):
            return Parcel()
        return await self._hand_out(request, cases, has_proofs=member.invite.certified)

    async def _hand_out(
        self, request: Signed[JobRequest], cases: list[Case], has_proofs: bool
    ) -> Parcel:
        for case in cases:
            self._timeline.begin("validation", case.step)
        files = await asyncio.to_thread(tuple, (_file_of(case, has_proofs) for case in cases))
        entries = tuple(map(_entry_of, cases, files))
        thresholds = self._intake.review.thresholds
        body = Job(request.digest, cases[0].manifest, thresholds, has_proofs, entries)
        job = self._key.sign(body, self._swarm.id)
        self._handed_out[request.signer] = (job, cases)
        return Parcel((job.raw,), files)

    async def _verdict(self, raw: bytes, _: object) -> Parcel:
        verdict = verify(raw, Verdict, self._swarm.id)
        self._intake.pool.in_good_standing(key := verdict.signer)
        job, cases = self._handed_out.get(key, (None, []))
        if job and job.digest == verdict.body.job:
            del self._handed_out[key]
            self._changes.notify()
            for case, findings in zip(cases, verdict.body.findings, strict=False):
                if case.holder == key:
                    self._timeline.extend("validation", case.step)
                    for slash in self._intake.review.settle(case, Report(job, verdict, findings)):
                        self._on_slash(slash)
        return Parcel()


def _file_of(case: Case, has_proofs: bool) -> bytes:
    return write_groups([each if has_proofs else each.without_proofs() for each in case.groups])


def _entry_of(case: Case, file: bytes) -> Entry:
    slots = tuple(group.slot for group in case.groups)
    return Entry(case.arrival.invite, case.step, slots, digest_of(file))
