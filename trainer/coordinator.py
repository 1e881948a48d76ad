"""A training run's calls (submissions, jobs and verdicts), and the head that follows from them."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable

from node.concurrency import Changes
from node.errors import Refused
from node.proof.rollouts import Group, read_groups, write_groups
from node.protocol.envelope import Key, Signed, verify
from node.protocol.fields import digest_of, short
from node.protocol.pool import (
    Entry,
    Job,
    JobRequest,
    Parcel,
    Submission,
    Verdict,
)
from node.protocol.run import MAX_BANNED, MAX_CALLED, Policy
from node.transfer.swarm import Swarm
from node.transfer.switchboard import POLL_SECONDS
from trainer.batches import Ready
from trainer.chain import Chain
from trainer.dashboard.timeline import Timeline
from trainer.intake import Intake
from trainer.jobs import Case, Report
from trainer.ledger import Ledger
from trainer.publisher import Publisher
from trainer.reception import Reception
from trainer.review import Slash

# Heads are signed at most this often, however many events there are.
_HEAD_SECONDS = 0.01
_ENOUGH_RELAYS = 2

log = logging.getLogger(__name__)


class Coordinator:
    def __init__(
        self,
        swarm: Swarm,
        key: Key,
        intake: Intake,
        publisher: Publisher,
        ledger: Ledger,
        on_slash: Callable[[Slash], None],
    ) -> None:
        self._swarm = swarm
        self._publisher = publisher
        self._key = key
        self._ledger = ledger
        self._thresholds = intake.review.thresholds
        self._handed_out: dict[str, tuple[Signed[Job], list[Case]]] = {}
        self._intake = intake
        self._on_slash = on_slash
        self._changes = Changes()
        self._events = 0
        self._learner_idle = False
        self._ending: str | None = None
        self._chain = Chain(swarm, key, ledger, intake.pool)
        self.timeline = Timeline()
        #: A group from each of the last batches, the newest first.
        self.samples = deque[Group](maxlen=3)
        self.is_paused = self.is_stopping = False
        self.count_relays: Callable[[], int] = lambda: 0
        self.reception = Reception(swarm, key, intake.pool, intake.filled_by, self.changed)
        self.reception.handlers |= {
            Submission.KIND: self._submission,
            JobRequest.KIND: self._job_request,
            Verdict.KIND: self._verdict,
        }

    async def answer(self, data: bytes, subnet: str = "") -> bytes:
        reply = await self.reception.answer(data, subnet)
        self.record()
        return reply

    def record(self) -> None:
        self._ledger.record(self._intake.pool, self._intake.slots)

    async def next_batch(self) -> tuple[list[Ready], dict[str, float]] | None:
        """Waits for the current step's batch. None if the run is stopped, or has run dry."""
        intake = self._intake
        self._learner_idle = True
        self.changed()

        def is_settled() -> bool:
            decided = intake.batches.is_full or intake.has_run_dry
            return self.is_stopping or (decided and not self.is_paused)

        while not await self._changes.until(is_settled, 30.0):
            log.info("%s", self.activity)
        self._learner_idle = False
        self.changed()
        if self.is_stopping or not intake.batches.is_full:
            return None
        batch, figures = intake.take_batch()
        self.samples.appendleft(batch[0].group)
        return batch, figures

    @property
    def activity(self) -> str:
        step = self._intake.batches.step
        if self._ending is not None or self.is_paused:
            return self._ending or f"paused before step {step}"
        return (
            f"step {step} {self._intake.obstacle()}"
            if self._learner_idle
            else f"training step {step - 1}"
        )

    def why_no_batch(self) -> str:
        if self.is_stopping:
            return "the owner stopped the run"
        solved = "nearly all" if self._intake.recent_reward > 0.5 else "nearly none"
        step = self._intake.batches.step
        return f"too few groups for step {step} had signal: the model solves {solved} of its tasks"

    def announce(self, policy: Policy) -> None:
        self._intake.policies[policy.step] = policy
        self._sign_head()

    def finish(self, note: str) -> None:
        self._ending = note
        self._intake.close()
        self._chain.seal(self._intake.batches.step, force=True)
        self._sign_head()

    async def keep_head_current(self) -> None:
        while True:
            seen = self._events
            self._chain.seal(self._intake.batches.step)
            self._sign_head()
            await asyncio.sleep(_HEAD_SECONDS)
            if not await self._changes.until(lambda: self._events > seen, 1.0):  # noqa: B023
                self._changes.notify()  # Members die and deadlines pass, which are no events.

    async def _submission(self, raw: bytes, files: tuple[bytes, ...]) -> Parcel:
        submission = verify(raw, Submission, self._swarm.id)
        if not (receipt := self._intake.screen(submission)):
            if len(files) != 1 or digest_of(files[0]) != submission.body.parquet:
                raise Refused("damaged", "the Parquet file is not the one that was signed")
            recipe, key = self._swarm.recipe, submission.signer
            groups = await asyncio.to_thread(read_groups, files[0], submission.body.slots, recipe)
            await self._changes.until(lambda: self._intake.has_room_for(key), POLL_SECONDS)
            receipt = self._intake.receive(submission, files[0], groups)
            self.timeline.extend("generation", submission.body.step)
            self.changed()
        return self.reception.reply(receipt)

    async def _job_request(self, raw: bytes, _: object) -> Parcel:
        request, jobs = verify(raw, JobRequest, self._swarm.id), self._intake.jobs
        key, member = request.signer, self._intake.pool.in_good_standing(request.signer)
        if request.body.sequence <= member.last_request:
            raise Refused("replayed", "this request for a job was made before")
        member.last_request = request.body.sequence
        jobs.release(key)  # It would not ask if it were still at work.
        self._handed_out.pop(key, None)
        jobs.idle.add(key)
        self.changed()
        try:
            await self._changes.until(lambda: member.slashed or jobs.available(key), POLL_SECONDS)
        finally:
            if member.last_request == request.body.sequence:
                jobs.idle.discard(key)
            self.changed()
        if member.last_request != request.body.sequence or not (cases := jobs.assign(key)):
            return Parcel()
        for case in cases:
            self.timeline.begin("validation", case.step)
        has_proofs = member.invite.certified
        files = await asyncio.to_thread(tuple, (_file_of(case, has_proofs) for case in cases))
        entries = tuple(
            Entry(
                case.arrival.invite,
                case.step,
                tuple(group.slot for group in case.groups),
                digest_of(file),
            )
            for case, file in zip(cases, files, strict=True)
        )
        body = Job(request.digest, cases[0].manifest, self._thresholds, has_proofs, entries)
        self._handed_out[key] = (job := self._key.sign(body, self._swarm.id), cases)
        return Parcel((job.raw,), files)

    async def _verdict(self, raw: bytes, _: object) -> Parcel:
        verdict = verify(raw, Verdict, self._swarm.id)
        self._intake.pool.in_good_standing(key := verdict.signer)
        job, cases = self._handed_out.get(key, (None, []))
        if job and job.digest == verdict.body.job:
            del self._handed_out[key]
            self.changed()
            for case, findings in zip(cases, verdict.body.findings, strict=False):
                if case.holder == key:
                    self.timeline.extend("validation", case.step)
                    for slash in self._intake.review.settle(case, Report(job, verdict, findings)):
                        self._on_slash(slash)
        return Parcel()

    def _sign_head(self) -> None:
        running = self._ending is None and not self.is_paused
        openings = self._intake.openings(self._learner_idle) if running else ()
        for opening in (each for each in openings if each.slots):
            self.timeline.begin("generation", opening.step)
        self._publisher.announce(
            state="running" if running else "paused" if self._ending is None else "finished",
            openings=openings,
            wanted=self._intake.wanted() + ("relay",) * (self.count_relays() < _ENOUGH_RELAYS),
            ledger=self._chain.tip,
            called=tuple(map(short, self.reception.orders))[:MAX_CALLED],
            thresholds=self._thresholds,
            banned=tuple(self._intake.pool.banned[-MAX_BANNED:]),
            note=self._ending or "",
        )

    def changed(self) -> None:
        self._events += 1
        self._changes.notify()


def _file_of(case: Case, has_proofs: bool) -> bytes:
    return write_groups([each if has_proofs else each.without_proofs() for each in case.groups])
