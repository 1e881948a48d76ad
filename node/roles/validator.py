"""The validator role: ask the owner for a job, check it, and sign a verdict."""

import asyncio
import logging
from typing import TYPE_CHECKING

from node.child import ChildFailed
from node.errors import Refused, Unavailable
from node.protocol.envelope import Signed, verify
from node.protocol.fields import digest_of
from node.protocol.pool import Finding, Job, JobRequest, Submission, Verdict
from node.roles.assignments import Assignments
from node.roles.membership import Membership
from node.transfer.checkpoints import Checkpoints

if TYPE_CHECKING:
    from node.compute import Compute

log = logging.getLogger(__name__)


class Validator:
    def __init__(self, member: Membership, checkpoints: Checkpoints, compute: "Compute") -> None:
        self._member = member
        self._swarm = member.swarm
        self._status = member.status
        self._checkpoints = checkpoints
        self._compute = compute
        self._assignments = Assignments(member.swarm)

    async def run(self) -> None:
        member = self._member
        while True:
            if not member.invite.certified:
                self._status.doing(f"waiting for the owner to certify the key {member.invite.key}")
                await member.changes.until(lambda: member.invite.certified)
            try:
                await self._take_job()
            except (Unavailable, Refused) as error:
                # Asking again hands the job back, so another validator may get it.
                self._status.doing(f"waiting to validate again: {error}")
                await asyncio.sleep(1.0)

    async def _take_job(self) -> None:
        member = self._member
        if not self._swarm.store.models():
            # The first download is long, and a job would wait for all of it.
            self._status.doing(f"fetching policy {self._swarm.head.base.step}")
            async with self._checkpoints.use(self._swarm.head.base.manifest):
                pass
        self._status.doing("waiting for submissions")
        request = member.sign(JobRequest(member.next_sequence()))
        reply = await member.call(request, Job)
        if job := reply.get(Job):
            if job.body.request != request.digest:
                raise Refused("replayed", "the job is for another request")
            await member.call(member.sign(await self._check(job, reply.files)))

    async def _check(self, job: Signed[Job], files: tuple[bytes, ...]) -> Verdict:
        entries, swarm = job.body.entries, self._swarm
        submissions = [verify(e.submission, Submission, swarm.id, e.invite.key) for e in entries]
        if [each.body.parquet for each in submissions] != [digest_of(file) for file in files]:
            raise Refused("damaged", "the job's files are not those that were submitted")
        work = [
            (await self._assignments.of(entry.invite, each.body.step, each.body.slots), file)
            for entry, each, file in zip(entries, submissions, files, strict=True)
        ]
        groups = sum(each.body.groups for each in submissions)
        async with self._checkpoints.use(job.body.manifest) as folder:
            self._status.doing(f"validating {groups} groups for step {submissions[0].body.step}")
            thresholds = job.body.thresholds
            try:
                findings = await asyncio.to_thread(self._compute.validate, folder, work, thresholds)
            except ChildFailed as error:
                # Handing the job back would let one submission crash every validator in turn.
                log.warning("could not validate: %s", error)
                failure = Finding("inconclusive", "engine", str(error)[:400])
                findings = [[failure] * each.body.groups for each in submissions]
        pairs = zip(submissions, findings, strict=True)
        return Verdict(job.digest, {each.digest: tuple(found) for each, found in pairs})
