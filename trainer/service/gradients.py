"""The answers to a friend: a gradient job, the weights that it needs, and a word on each piece."""

import asyncio
from dataclasses import dataclass, field

from node.compute.gradient_files import MAX_PIECE_SIZE, GradientFiles
from node.errors import Refused
from node.model.gradient import Gradient
from node.protocol.envelope import RunKey, Signed, verify
from node.protocol.fields import digest_of
from node.protocol.gradients import (
    FAULTY,
    GradientJob,
    GradientPiece,
    GradientRequest,
    WeightsRequest,
)
from node.protocol.pool import Acknowledgement, Message
from node.runtime.concurrency import Condition
from trainer.config import TrainingConfig
from trainer.learner.updates import loss_settings
from trainer.pool.gradients.jobs import GradientJobs, IssuedJob
from trainer.pool.jobs import Jobs
from trainer.pool.membership.members import Pool
from trainer.service.dispatch import IncomingRpc
from trainer.service.long_polls import LongPolls


@dataclass
class _HandedOut:
    """A job as it was sent, the weights that it names, and the pieces that have come back."""

    issued: IssuedJob
    job: Signed[GradientJob]
    samples: bytes
    weights: dict[str, bytes]
    pieces: dict[int, bytes] = field(default_factory=dict)


class GradientService:
    """Answers a friend's RPCs. `changes` is notified of whatever may end the wait for an update."""

    def __init__(
        self,
        key: RunKey,
        files: GradientFiles,
        rules: TrainingConfig,
        pool: Pool,
        jobs: GradientJobs,
        checking: Jobs,
        changes: Condition,
    ) -> None:
        self._key = key
        self._files = files
        self._rules = rules
        self._pool = pool
        self._jobs = jobs
        self._checking = checking
        self._changes = changes
        self._polls = LongPolls[IssuedJob]()
        self._handed_out: dict[str, _HandedOut] = {}

    def hand_out(self) -> None:
        for job in self._jobs.match(self._checking.busy_seconds):
            self._polls.answer(job.key, job)
        issued = self._jobs.issued
        self._handed_out = {k: v for k, v in self._handed_out.items() if issued.get(k) is v.issued}

    async def answer_request(self, rpc: IncomingRpc) -> Message:
        request = verify(rpc.record, GradientRequest, self._key.run)
        key = request.signer
        member = self._pool.in_good_standing(key)
        if not (member.invite.certified and self._files.can_travel):
            raise Refused("not-certified", "only certified nodes train, and only an adapter")
        if member.fault:
            raise Refused(FAULTY, member.fault)
        if not self._polls.has(request):
            self._pool.take_request(key, request.body.sequence, request.body.KIND)
            self._jobs.ask(key, request.body.failure)
            self._polls.hold(request)
            self._changes.notify()
        issued = await self._polls.wait(key)
        if issued is None or self._jobs.issued.get(key) is not issued:
            return Message()
        handed = self._handed_out.get(key)
        if not handed or handed.issued is not issued:
            made = await asyncio.to_thread(self._make_job, request, issued)
            if self._jobs.issued.get(key) is not issued:
                return Message()
            handed = self._handed_out.get(key)  # The same request may have come by two relays.
            if not handed or handed.issued is not issued:
                handed = self._handed_out[key] = made
        return Message((handed.job.raw,), (handed.samples,))

    async def answer_weights(self, rpc: IncomingRpc) -> Message:
        request = verify(rpc.record, WeightsRequest, self._key.run)
        piece = self._in_hand(request.signer).weights.get(request.body.piece)
        if piece is None:
            raise Refused("stale", "those weights are not of this node's job")
        return Message((self._key.sign(Acknowledgement(request.digest)).raw,), (piece,))

    async def answer_piece(self, rpc: IncomingRpc) -> Message:
        piece = verify(rpc.record, GradientPiece, self._key.run)
        body = piece.body
        handed = self._in_hand(piece.signer)
        if body.job != handed.job.digest:
            raise Refused("stale", "that gradient is for other weights or samples than are wanted")
        if body.number >= self._files.pieces or any(len(f) > MAX_PIECE_SIZE for f in rpc.files):
            raise Refused("oversized", f"a gradient has {self._files.pieces} pieces in this run")
        if [digest_of(file) for file in rpc.files] != [body.file]:
            raise Refused("damaged", "the piece is not the one that was signed")
        if body.number not in handed.pieces:
            (handed.pieces[body.number],) = rpc.files
            self._jobs.note_piece(handed.issued)
            if len(handed.pieces) == self._files.pieces:
                gradient = await asyncio.to_thread(self._read, handed, body.sums)
                self._jobs.receive(handed.issued, gradient, body.seconds)
                self._changes.notify()
        return Message()

    def _in_hand(self, key: str) -> _HandedOut:
        self._pool.in_good_standing(key)
        handed = self._handed_out.get(key)
        if not handed or self._jobs.issued.get(key) is not handed.issued:
            raise Refused("stale", "that gradient job has been done")
        return handed

    def _make_job(self, request: Signed[GradientRequest], issued: IssuedJob) -> _HandedOut:
        tally = issued.tally
        samples = self._files.write_samples(issued.samples)
        current = [*map(digest_of, tally.weights.current)]
        first = [*map(digest_of, tally.weights.first)]
        reference = [*map(digest_of, tally.weights.reference)]
        job = GradientJob(
            request=request.digest,
            policy=issued.policy,
            update=tally.number,
            samples=digest_of(samples),
            loss=loss_settings(self._rules),
            checkpoints_activations=self._rules.activation_checkpointing,
            weights=tuple(current),
            first_weights=tuple(first),
            reference=tuple(reference),
            is_audit=bool(issued.audit),
        )
        pieces = (*tally.weights.current, *tally.weights.first, *tally.weights.reference)
        weights = dict(zip(current + first + reference, pieces, strict=True))
        return _HandedOut(issued, self._key.sign(job), samples, weights)

    def _read(self, handed: _HandedOut, sums: tuple[float, ...]) -> Gradient:
        pieces = [piece for _, piece in sorted(handed.pieces.items())]
        return Gradient(self._files.read_vector(pieces), sums).sketched()
