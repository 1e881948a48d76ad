"""The validator role: ask the owner for a job, check it, and sign a verdict."""

import asyncio
import logging

from msgspec.structs import replace

from node.errors import Refused, Unavailable
from node.net.heads import Heads
from node.net.rpc import RpcClient
from node.protocol.assignments import Assignments
from node.protocol.envelope import Signed
from node.protocol.fields import MAX_SENTENCE
from node.protocol.findings import Check, Finding
from node.protocol.pool import Job, JobRequest, Verdict
from node.protocol.tasks import GroupFile
from node.roles.interfaces import ActivityLine, GroupChecker, PolicyFolders
from node.roles.membership import Membership
from node.runtime.child import ChildFailed
from node.runtime.concurrency import background
from node.runtime.status import Activity
from node.wording import counted

log = logging.getLogger(__name__)


class Validator:
    """Checks one job after another for as long as it runs."""

    def __init__(
        self,
        caller: RpcClient,
        member: Membership,
        status: ActivityLine,
        heads: Heads,
        checkpoints: PolicyFolders,
        assignments: Assignments,
        checker: GroupChecker,
    ) -> None:
        self._caller = caller
        self._member = member
        self._status = status
        self._heads = heads
        self._checkpoints = checkpoints
        self._assignments = assignments
        self._checker = checker
        self._failure: Activity | None = None
        self._newest_job: Job | None = None
        self._has_new_job = asyncio.Event()

    async def run(self) -> None:
        async with background(self._build_next_policies()):
            while True:
                try:
                    await self._take_job()
                except (Unavailable, Refused) as error:
                    # Asking again hands the job back, so another validator may get it.
                    self._status.doing(Activity("stuck", f"waiting to validate again: {error}"))
                    await self._member.beat()
                    await asyncio.sleep(1.0)

    async def _build_next_policies(self) -> None:
        """While it checks one step's groups, it builds the policy of the next step's."""
        while await self._has_new_job.wait():
            self._has_new_job.clear()
            job = self._newest_job
            assert job
            for open_step in self._heads.current.open_steps:
                if (
                    open_step.step > job.entries[0].step
                    and open_step.policy.manifest != job.manifest
                ):
                    await self._checkpoints.build_ahead(open_step.policy.manifest)
                    break

    async def _take_job(self) -> None:
        caller = self._caller
        if not self._checkpoints.whole():
            # The first download is long, and a job would wait for all of it.
            self._doing(Activity("working", f"fetching policy {self._heads.current.snapshot.step}"))
            async with self._checkpoints.use(self._heads.current.snapshot.manifest):
                pass
        self._doing(Activity("waiting", "waiting for submissions"))
        request = caller.sign(JobRequest(caller.next_sequence()))
        reply = await caller.call(request, Job)
        if job := reply.get(Job):
            await caller.call(caller.sign(await self._check(job, reply.files)))

    async def _check(self, job: Signed[Job], files: tuple[bytes, ...]) -> Verdict:
        entries, manifest = job.body.entries, job.body.manifest
        work = [
            GroupFile(
                await self._assignments.of(entry.invite, entry.step, entry.slots, manifest),
                file,
                job.body.has_proofs,
                entry.wants_witnesses,
            )
            for entry, file in zip(entries, files, strict=True)
        ]
        groups = sum(len(entry.slots) for entry in entries)
        async with self._checkpoints.use(manifest) as folder:
            self._newest_job = job.body
            self._has_new_job.set()
            what = "practice" if job.body.is_practice else f"step {entries[0].step + 1}"
            self._doing(Activity("working", f"validating {counted(groups, 'group')} for {what}"))
            thresholds = job.body.thresholds
            try:
                findings = await asyncio.to_thread(self._checker.validate, folder, work, thresholds)
            except ChildFailed as error:
                # Handing the job back would let one submission crash every validator in turn.
                log.warning("could not validate: %s", error)
                failure = Finding("inconclusive", Check.ENGINE, str(error)[:MAX_SENTENCE])
                findings = [[failure] * len(entry.slots) for entry in entries]
                self._failure = Activity("stuck", f"could not validate the last job: {error}")
                self._status.doing(self._failure)
            else:
                self._failure = None
        if not job.body.has_proofs:  # Only a certified validator's would be trusted.
            findings = [[replace(each, logprobs=b"") for each in of_entry] for of_entry in findings]
        return Verdict(job.digest, tuple(map(tuple, findings)))

    def _doing(self, activity: Activity) -> None:
        """Waiting for a job, or starting one, does not show that a failed child works again."""
        self._status.doing(self._failure or activity)
