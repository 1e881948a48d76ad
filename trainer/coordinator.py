"""The owner's side of `node.protocol.pool`, and the signing of each new head."""

import asyncio
import logging
from collections.abc import Callable

from msgspec.structs import replace

from node.concurrency import Changes
from node.errors import Refused
from node.proof.rollouts import Group, read_groups
from node.protocol.envelope import Key, Record, kind_of, verify
from node.protocol.fields import digest_of, encode, short
from node.protocol.pool import (
    Entry,
    Heartbeat,
    Job,
    JobRequest,
    Parcel,
    Refusal,
    Standing,
    Submission,
    Verdict,
    open_parcel,
)
from node.protocol.run import Head, Policy, Precision, Thresholds, Tolerances
from node.transfer.swarm import Swarm
from node.transfer.switchboard import POLL_SECONDS
from trainer.intake import Intake
from trainer.pool import Member

THRESHOLDS: dict[Precision, Thresholds] = {
    "fp32": Thresholds(noise=Tolerances(8, 0.25, 0.01), gross=Tolerances(38, 10, 1.0)),
    "bf16": Thresholds(noise=Tolerances(24, 6, 1.0), gross=Tolerances(64, 24, 5.0)),
}
# Every move of the base costs each node one rebuild; every step since costs a newcomer one delta.
_BASE_INTERVAL = 16
# Heads are signed at most this often, however many events there are.
_HEAD_SECONDS = 0.01

log = logging.getLogger(__name__)


class Coordinator:
    def __init__(
        self, swarm: Swarm, key: Key, intake: Intake, on_slash: Callable[[Member], None]
    ) -> None:
        self._swarm = swarm
        self._key = key
        self._intake = intake
        self._on_slash = on_slash
        self._changes = Changes()
        self._events = 0
        self._learner_idle = False
        self._ending: str | None = None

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

    async def answer(self, data: bytes) -> bytes:
        """Whatever a stranger sends gets a signed reply, if only a refusal."""
        raw = data
        try:
            parcel = open_parcel(data)
            raw = parcel.records[0] if parcel.records else b""
            match kind_of(raw):
                case Heartbeat.KIND:
                    reply = self._heartbeat(raw)
                case Submission.KIND:
                    reply = await self._submission(raw, parcel.files)
                case JobRequest.KIND:
                    reply = await self._job_request(raw)
                case Verdict.KIND:
                    reply = self._verdict(raw)
                case other:
                    raise Refused("wrong-kind", f"a {other[:32]!r} record is not a call")
        except Refused as refusal:
            log.info("refused a call: %s", refusal)
            refused = Refusal(digest_of(raw), refusal.reason, refusal.detail[:400])
            reply = Parcel((self._sign(refused),))
        return encode(reply)

    def _heartbeat(self, raw: bytes) -> Parcel:
        heartbeat, intake = verify(raw, Heartbeat, self._swarm.id), self._intake
        key = heartbeat.signer
        was_here = key in intake.pool.members and intake.pool.is_alive(key)
        member = intake.pool.hear(heartbeat)
        if not was_here:
            roles = ", ".join(heartbeat.body.roles)
            log.info("invited %s (key %s) for %s", heartbeat.body.name, short(key), roles)
            self._changed()
        receipts = tuple(member.receipts.values())
        filled = intake.slots.filled_by(key)
        standing = Standing(heartbeat.digest, member.totals, filled, receipts, member.slashed)
        head = self._swarm.signed_head
        return Parcel((self._sign(member.invite), self._sign(standing), head.raw if head else b""))

    async def _submission(self, raw: bytes, files: tuple[bytes, ...]) -> Parcel:
        submission = verify(raw, Submission, self._swarm.id)
        if not (receipt := self._intake.screen(submission)):
            if len(files) != 1 or digest_of(files[0]) != submission.body.parquet:
                raise Refused("damaged", "the Parquet file is not the one that was signed")
            recipe = self._swarm.run.body.recipe
            groups = await asyncio.to_thread(read_groups, files[0], submission.body.slots, recipe)
            receipt = self._intake.receive(submission, files[0], groups)
            self._changed()
        return Parcel((self._sign(receipt),))

    async def _job_request(self, raw: bytes) -> Parcel:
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
        job = Job(request.digest, taken[0].submission.body.manifest, entries)
        return Parcel((self._sign(job),), tuple(waiting.parquet for waiting in taken))

    def _verdict(self, raw: bytes) -> Parcel:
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
        swarm, policies = self._swarm, self._intake.policies
        # Whatever a worker or validator may still need must lie at or after the base.
        needed = max(0, policies[-1].step - self._intake.max_staleness - 1)
        head = Head(
            sequence=swarm.sequence,
            state="running" if self._ending is None else "finished",
            newest=policies[-1],
            base=policies[needed - needed % _BASE_INTERVAL],
            openings=self._intake.openings(self._learner_idle) if self._ending is None else (),
            thresholds=THRESHOLDS[swarm.run.body.recipe.precision],
            note=self._ending or "",
        )
        if swarm.signed_head is None or head != swarm.head:
            swarm.offer_head(self._sign(replace(head, sequence=swarm.sequence + 1)))

    def _sign(self, body: Record) -> bytes:
        return self._key.sign(body, self._swarm.id).raw

    def _changed(self) -> None:
        self._events += 1
        self._changes.notify()
