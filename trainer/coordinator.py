"""A training run's calls (submissions, jobs and verdicts), and the head that follows from them."""

import asyncio
import logging
from collections.abc import Callable

from node.concurrency import Changes
from node.errors import Refused
from node.proof.rollouts import Group, read_groups
from node.protocol.envelope import Key, verify
from node.protocol.fields import digest_of
from node.protocol.pool import (
    Entry,
    Job,
    JobRequest,
    Parcel,
    Submission,
    Verdict,
)
from node.protocol.run import MAX_BANNED, Policy, Precision, Thresholds, Tolerances
from node.transfer.swarm import Swarm
from node.transfer.switchboard import POLL_SECONDS
from trainer.intake import Intake
from trainer.pool import Member
from trainer.publisher import Publisher
from trainer.reception import Reception

THRESHOLDS: dict[Precision, Thresholds] = {
    "fp32": Thresholds(noise=Tolerances(8, 0.25, 0.01), gross=Tolerances(38, 10, 1.0)),
    "bf16": Thresholds(noise=Tolerances(24, 6, 1.0), gross=Tolerances(64, 24, 5.0)),
}
# Heads are signed at most this often, however many events there are.
_HEAD_SECONDS = 0.01

log = logging.getLogger(__name__)


class Coordinator:
    def __init__(
        self,
        swarm: Swarm,
        key: Key,
        intake: Intake,
        publisher: Publisher,
        on_slash: Callable[[Member], None],
    ) -> None:
        self._swarm = swarm
        self._publisher = publisher
        self._thresholds = THRESHOLDS[swarm.recipe.precision]
        self._intake = intake
        self._on_slash = on_slash
        self._changes = Changes()
        self._events = 0
        self._learner_idle = False
        self._ending: str | None = None
        self._reception = Reception(swarm, key, intake.pool, intake.slots.filled_by, self._changed)
        self._reception.handlers |= {
            Submission.KIND: self._submission,
            JobRequest.KIND: self._job_request,
            Verdict.KIND: self._verdict,
        }
        self.answer = self._reception.answer

    async def next_batch(self) -> tuple[list[Group], dict[str, float]] | None:
        """Waits for the current step's batch. None if too few groups have signal to fill it."""
        intake = self._intake
        self._learner_idle = True
        self._changed()
        while not await self._changes.until(
            lambda: intake.batches.is_full or intake.has_run_dry, 30.0
        ):
            log.info("step %d %s", intake.batches.step, intake.obstacle())
        self._learner_idle = False
        self._changed()
        return intake.take_batch() if intake.batches.is_full else None

    def why_no_batch(self) -> str:
        solved = "nearly all" if self._intake.recent_reward > 0.5 else "nearly none"
        step = self._intake.batches.step
        return f"too few groups for step {step} had signal: the model solves {solved} of its tasks"

    def announce(self, policy: Policy) -> None:
        self._intake.policies.append(policy)
        self._sign_head()

    def finish(self, note: str) -> None:
        self._ending = note
        self._sign_head()

    async def keep_head_current(self) -> None:
        while True:
            seen = self._events
            self._sign_head()
            await asyncio.sleep(_HEAD_SECONDS)
            # Members also die, which is no event.
            await self._changes.until(lambda: self._events > seen, 5.0)  # noqa: B023

    async def _submission(self, raw: bytes, files: tuple[bytes, ...]) -> Parcel:
        submission = verify(raw, Submission, self._swarm.id)
        if not (receipt := self._intake.screen(submission)):
            if len(files) != 1 or digest_of(files[0]) != submission.body.parquet:
                raise Refused("damaged", "the Parquet file is not the one that was signed")
            recipe = self._swarm.recipe
            groups = await asyncio.to_thread(read_groups, files[0], submission.body.slots, recipe)
            receipt = self._intake.receive(submission, files[0], groups)
            self._changed()
        return self._reception.reply(receipt)

    async def _job_request(self, raw: bytes, _: object) -> Parcel:
        request, jobs = verify(raw, JobRequest, self._swarm.id), self._intake.jobs
        key, member = request.signer, self._certified(request.signer)
        if request.body.sequence <= member.last_request:
            raise Refused("replayed", "this request for a job was made before")
        member.last_request = request.body.sequence
        jobs.release(key)  # It would not ask if it were still at work.
        self._changed()
        await self._changes.until(lambda: jobs.available(key), POLL_SECONDS)
        if member.last_request != request.body.sequence or not (taken := jobs.assign(key)):
            return Parcel()
        members = self._intake.pool.members
        entries = tuple(Entry(w.submission.raw, members[w.submission.signer].invite) for w in taken)
        job = Job(request.digest, taken[0].submission.body.manifest, self._thresholds, entries)
        return self._reception.reply(job, files=tuple(waiting.parquet for waiting in taken))

    async def _verdict(self, raw: bytes, _: object) -> Parcel:
        verdict = verify(raw, Verdict, self._swarm.id)
        self._certified(verdict.signer)
        self._changed()
        for digest, findings in verdict.body.findings.items():
            waiting = self._intake.jobs.held_by(verdict.signer, digest)
            if waiting and (slashed := self._intake.settle(waiting, findings)):
                self._on_slash(slashed)
        return Parcel()

    def _certified(self, key: str) -> Member:
        member = self._intake.pool.in_good_standing(key)
        if not member.invite.certified:
            raise Refused("not-certified", "the owner has not listed this key in pool.validators")
        return member

    def _sign_head(self) -> None:
        running = self._ending is None
        self._publisher.announce(
            state="running" if running else "finished",
            openings=self._intake.openings(self._learner_idle) if running else (),
            thresholds=self._thresholds,
            banned=tuple(self._intake.pool.banned[-MAX_BANNED:]),
            note=self._ending or "",
        )

    def _changed(self) -> None:
        self._events += 1
        self._changes.notify()
