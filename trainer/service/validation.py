"""The answers to a validator: a job for its request, and what follows from its verdict."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, replace

from node.proof.group_files import GroupFiles
from node.protocol.envelope import RunKey, Signed, verify
from node.protocol.fields import digest_of
from node.protocol.pool import Job, JobEntry, JobRequest, Message, Verdict
from node.runtime.concurrency import Condition
from trainer.metrics.timeline import Timeline
from trainer.pool.jobs import Jobs, PendingGroups
from trainer.pool.membership.members import Pool
from trainer.pool.practices import Practices
from trainer.pool.slashing import Strike
from trainer.pool.verdicts import Verdicts
from trainer.service.dispatch import IncomingRpc
from trainer.service.long_polls import LongPolls


@dataclass(frozen=True)
class _HandedOut:
    job: Signed[Job]
    queued: list[PendingGroups]
    files: tuple[bytes, ...]


class Validation:
    """Answers a validator's RPCs. `changes` is notified when there may be work to hand out."""

    def __init__(
        self,
        key: RunKey,
        files: GroupFiles,
        pool: Pool,
        jobs: Jobs,
        practices: Practices,
        verdicts: Verdicts,
        changes: Condition,
        timeline: Timeline,
        on_strike: Callable[[Strike], None],
    ) -> None:
        self._key = key
        self._pool = pool
        self._jobs = jobs
        self._files = files
        self._practices = practices
        self._verdicts = verdicts
        self._changes = changes
        self._timeline = timeline
        self._on_strike = on_strike
        self._polls = LongPolls[list[PendingGroups]]()
        self._handed_out: dict[str, _HandedOut] = {}

    def hand_out(self, is_computing: Callable[[str], bool]) -> None:
        for key, queued in self._jobs.match(is_computing).items():
            self._polls.answer(key, queued)

    async def answer_request(self, rpc: IncomingRpc) -> Message:
        request = verify(rpc.record, JobRequest, self._key.run)
        key = request.signer
        if not self._polls.has(request):
            self._pool.take_request(key, request.body.sequence, request.body.KIND)
            self._handed_out.pop(key, None)
            self._jobs.ask(key)
            self._polls.hold(request)
            self._changes.notify()
        queued = await self._polls.wait(key)
        if not queued:
            return Message()
        handed = self._handed_out.get(key)
        if handed and handed.job.body.request == request.digest:
            return Message((handed.job.raw,), handed.files)
        validator = self._pool.in_good_standing(key)  # It may have been put out while it waited.
        return await self._make_job(request, queued, validator.invite.certified)

    async def _make_job(
        self, request: Signed[JobRequest], queued: list[PendingGroups], has_proofs: bool
    ) -> Message:
        for pending in queued:
            self._timeline.begin("validation", pending.step)
        files = await asyncio.to_thread(tuple, (self._file_of(each, has_proofs) for each in queued))
        entries = tuple(map(_entry_of, queued, files))
        thresholds = self._practices.thresholds
        is_practice = bool(self._pool.practising(request.signer, "validator"))
        body = Job(request.digest, queued[0].manifest, thresholds, has_proofs, entries, is_practice)
        job = self._key.sign(body)
        if self._polls.has(request):  # It may have asked anew while the files were made.
            self._handed_out[request.signer] = _HandedOut(job, queued, files)
        return Message((job.raw,), files)

    async def answer_verdict(self, rpc: IncomingRpc) -> Message:
        verdict = verify(rpc.record, Verdict, self._key.run)
        key = verdict.signer
        self._pool.in_good_standing(key)
        handed = self._handed_out.get(key)
        if handed and handed.job.digest == verdict.body.job:
            del self._handed_out[key]
            self._polls.forget(key, handed.job.body.request)
            self._changes.notify()
            for pending in handed.queued:
                self._timeline.extend("validation", pending.step)
            for strike in self._verdicts.hear(handed.queued, handed.job, verdict):
                self._on_strike(strike)
        return Message()

    def _file_of(self, pending: PendingGroups, has_proofs: bool) -> bytes:
        groups = [each if has_proofs else each.without_proofs() for each in pending.groups]
        if self._files.recipe.is_graded_by_owner:  # Its rewards are nobody else's business.
            groups = [replace(each, rewards=(0.0,) * len(each.completions)) for each in groups]
        return self._files.write(groups)


def _entry_of(pending: PendingGroups, file: bytes) -> JobEntry:
    slots = tuple(group.slot for group in pending.groups)
    return JobEntry(
        pending.submission.invite, pending.step, slots, digest_of(file), pending.report is not None
    )
