"""The validator role: ask the owner for a job, check it, and sign a verdict."""

import asyncio
import logging
from typing import TYPE_CHECKING

from node.errors import Refused, Unavailable
from node.protocol.assignments import Assignments
from node.protocol.envelope import Signed
from node.protocol.fields import MAX_SENTENCE, digest_of
from node.protocol.pool import Finding, Job, JobRequest, Verdict
from node.protocol.tasks import Check
from node.roles.membership import Membership
from node.runtime.child import ChildFailed
from node.transfer.checkpoints import Checkpoints

if TYPE_CHECKING:
    from node.compute.checker import Compute

log = logging.getLogger(__name__)


class Validator:
    def __init__(self, member: Membership, checkpoints: Checkpoints, compute: "Compute") -> None:
        self._member = member
        self._swarm = member.swarm
        self._status = member.status
        self._checkpoints = checkpoints
        self._compute = compute
        self._assignments = Assignments(member.swarm.id, member.swarm.recipe, member.swarm.blob)

    async def run(self) -> None:
        while True:
            try:
                await self._take_job()
            except (Unavailable, Refused) as error:
                # Asking again hands the job back, so another validator may get it.
                self._status.doing(f"waiting to validate again: {error}")
                await self._member.beat()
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
        entries, manifest = job.body.entries, job.body.manifest
        if [entry.parquet for entry in entries] != [digest_of(file) for file in files]:
            raise Refused("damaged", "the job's files are not those that the owner signed")
        work = [
            Check(await self._assignments.of(e.invite, e.step, e.slots), file, job.body.has_proofs)
            for e, file in zip(entries, files, strict=True)
        ]
        groups = sum(len(entry.slots) for entry in entries)
        async with self._checkpoints.use(manifest) as folder:
            self._status.doing(f"validating {groups} groups for step {entries[0].step}")
            thresholds = job.body.thresholds
            try:
                findings = await asyncio.to_thread(self._compute.validate, folder, work, thresholds)
            except ChildFailed as error:
                # Handing the job back would let one submission crash every validator in turn.
                log.warning("could not validate: %s", error)
                failure = Finding("inconclusive", "engine", str(error)[:MAX_SENTENCE])
                findings = [[failure] * len(entry.slots) for entry in entries]
        return Verdict(job.digest, tuple(map(tuple, findings)))
