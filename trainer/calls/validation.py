"""The answers to a validator: a job for its request, and what follows from its verdict."""

import asyncio
from collections.abc import Callable

from node.errors import Refused
from node.net.call_queue import POLL_SECONDS
from node.proof.rollouts import write_groups
from node.protocol.envelope import RunKey, Signed, verify
from node.protocol.fields import digest_of
from node.protocol.pool import Job, JobEntry, JobRequest, Parcel, Verdict
from node.runtime.concurrency import Changes
from trainer.calls.dispatch import Call
from trainer.metrics.timeline import Timeline
from trainer.pool.members import Pool
from trainer.rollouts.jobs import Jobs, PendingGroups, Report
from trainer.rollouts.review import Review, Strike


class Validation:
    """`changes` is notified of whatever happens to the jobs, here and elsewhere."""

    def __init__(
        self,
        key: RunKey,
        pool: Pool,
        jobs: Jobs,
        review: Review,
        changes: Changes,
        timeline: Timeline,
        on_slash: Callable[[Strike], None],
    ) -> None:
        self._key = key
        self._pool = pool
        self._jobs = jobs
        self._review = review
        self._changes = changes
        self._timeline = timeline
        self._on_slash = on_slash
        self._handed_out: dict[str, tuple[Signed[Job], list[PendingGroups]]] = {}

    async def answer_request(self, call: Call) -> Parcel:
        request, jobs = verify(call.record, JobRequest, self._key.run), self._jobs
        key, member = request.signer, self._pool.in_good_standing(request.signer)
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
        if member.last_request != request.body.sequence or not (queued := jobs.assign(key)):
            return Parcel()
        return await self._hand_out(request, queued, has_proofs=member.invite.certified)

    async def _hand_out(
        self, request: Signed[JobRequest], queued: list[PendingGroups], has_proofs: bool
    ) -> Parcel:
        for pending in queued:
            self._timeline.begin("validation", pending.step)
        files = await asyncio.to_thread(
            tuple, (_file_of(pending, has_proofs) for pending in queued)
        )
        entries = tuple(map(_entry_of, queued, files))
        thresholds = self._review.thresholds
        body = Job(request.digest, queued[0].manifest, thresholds, has_proofs, entries)
        job = self._key.sign(body)
        self._handed_out[request.signer] = (job, queued)
        return Parcel((job.raw,), files)

    async def answer_verdict(self, call: Call) -> Parcel:
        verdict = verify(call.record, Verdict, self._key.run)
        self._pool.in_good_standing(key := verdict.signer)
        job, queued = self._handed_out.get(key, (None, []))
        if job and job.digest == verdict.body.job:
            del self._handed_out[key]
            self._changes.notify()
            for pending, findings in zip(queued, verdict.body.findings, strict=False):
                if pending.holder == key:
                    self._timeline.extend("validation", pending.step)
                    for slash in self._review.settle(pending, Report(job, verdict, findings)):
                        self._on_slash(slash)
        return Parcel()


def _file_of(pending: PendingGroups, has_proofs: bool) -> bytes:
    return write_groups([each if has_proofs else each.without_proofs() for each in pending.groups])


def _entry_of(pending: PendingGroups, file: bytes) -> JobEntry:
    slots = tuple(group.slot for group in pending.groups)
    return JobEntry(pending.submission.invite, pending.step, slots, digest_of(file))
