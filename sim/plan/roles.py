"""Workers and validators on the virtual clock. They stand in for `node.roles`."""

from collections.abc import Iterable
from functools import partial
from typing import cast

from node.errors import Refused
from node.proof.rollouts import Group
from node.protocol.envelope import NO_RUN, Signed
from node.protocol.pool import HEARTBEAT_SECONDS, Finding, Job, SlotRequest, Submission, Verdict
from node.roles.outbox import Outbox, Slate, groups_at_once
from sim.clock import Process, Signal
from sim.plan.books import GroupPlace
from sim.plan.groups import draw_group, file_of, honest_finding
from sim.plan.machines import RETRY_SECONDS, VirtualMachine
from sim.plan.spec import Workers
from trainer.rollouts.jobs import PendingGroups


class VirtualWorker(VirtualMachine):
    def _work(self) -> None:
        self._outbox, self._changed = Outbox(), Signal()
        self._spawn(self._generate())
        self._spawn(self._send())

    def _generate(self) -> Process[None]:
        world, outbox = self._world, self._outbox
        at_once = groups_at_once(world.plan.sampling, cast(Workers, self._rates).gpu)
        while True:
            if not outbox.has_room:
                yield self._changed
            elif not self._invite.rewards or self.troubles.is_cut_off:
                yield HEARTBEAT_SECONDS
            elif not world.owner.openings:
                yield world.owner.new_head
            elif slate := (yield from self._next_slate(at_once)):
                yield from self._fill(slate)

    def _next_slate(self, at_once: int) -> Process[Slate | None]:
        owner, outbox = self._world.owner, self._outbox
        if not self._features:
            if not (slate := outbox.slate_from_head(owner.openings, self._filled, at_once)):
                yield max(0.1, self._world.plan.batch_seconds / 500)
            return slate
        request = SlotRequest(self._sequence(), dict(outbox.made), at_once)
        answer = yield from self._call(partial(owner.ask_for_slots, self.key, request))
        if isinstance(answer, Refused):
            yield HEARTBEAT_SECONDS
            return None
        return outbox.slate(answer.work[0], answer.work[1], at_once) if answer.work else None

    def _fill(self, slate: Slate) -> Process[None]:
        world, invite = self._world, self._invite
        yield from self._load(slate.policy.manifest)
        groups = [draw_group(world.plan, world.rng, n, invite.salt, self.flaw) for n in slate.slots]
        world.books.generated += groups
        yield self._seconds_for(sum(group.token_count for group in groups))
        parquet = world.rng.randbytes(32).hex()
        place = (slate.step, slate.policy.manifest, slate.slots.start, len(groups))
        submission = self._sign(Submission(*place, parquet, invite.rewards))
        world.books.submitted[submission.digest] = list(groups)
        self._outbox.add(slate, submission, file_of(groups))
        world.clock.notify(self._changed)

    def _send(self) -> Process[None]:
        world, outbox = self._world, self._outbox
        while True:
            while not outbox.unsent:
                yield self._changed
            submission, file = outbox.unsent[0]
            answer = yield from self._call(partial(world.owner.submit, submission, file), len(file))
            if outbox.answered(answer):
                step = submission.body.step
                world.books.taken_in |= {(self.key, step, slot) for slot in submission.body.slots}
            else:
                yield from self._beat()
                yield RETRY_SECONDS * ((submission, file) in outbox.unsent)
            world.clock.notify(self._changed)


class Hoarder(VirtualWorker):
    """Works for a while, and from then on takes slots and fills none."""

    def _fill(self, slate: Slate) -> Process[None]:
        world = self._world
        if world.clock.now < 2 * world.plan.batch_seconds:
            yield from super()._fill(slate)
        else:
            yield world.rng.uniform(1, 2 * world.plan.batch_seconds)


class VirtualValidator(VirtualMachine):
    role = "validator"

    def _work(self) -> None:
        self._spawn(self._validate())

    def _validate(self) -> Process[None]:
        owner = self._world.owner
        while True:
            sequence = self._sequence()
            answer = yield from self._call(partial(owner.ask_for_job, self.key, sequence))
            if isinstance(answer, Refused):
                yield HEARTBEAT_SECONDS
            elif answer.work and owner.has_policy(answer.work[0].manifest):
                yield from self._check(sequence, answer.work)
            elif answer.work:
                self._world.books.excused |= _places(answer.work)
                yield 1.0

    def _check(self, sequence: int, queued: list[PendingGroups]) -> Process[None]:
        owner = self._world.owner
        yield 8e-6 * sum(len(file_of(each.groups)) for each in queued) / self._rates.megabits_down
        yield from self._load(queued[0].manifest)
        yield self._seconds_for(sum(each.tokens for each in queued))
        findings = tuple(tuple(self._find(each, group) for group in each.groups) for each in queued)
        if self._invite.certified:
            pairs = zip(queued, findings, strict=True)
            self._world.books.excused |= _places(
                p for p, found in pairs if any(f.check for f in found)
            )
        raw = f"{self.key} {sequence}".encode()
        job = cast(Signed[Job], None)  # Only the evidence of a slash would read it.
        verdict = Signed(raw, owner.run.digest, self.key, Verdict(NO_RUN, findings))
        yield from self._call(partial(owner.judge, job, sequence, verdict))

    def _find(self, pending: PendingGroups, group: Group) -> Finding:
        if self.troubles.engine_fails:
            return Finding("inconclusive", "engine")
        return self.flaw or honest_finding(group, pending.submission.invite)


def _places(queued: Iterable[PendingGroups]) -> set[GroupPlace]:
    return {(each.author, each.step, group.slot) for each in queued for group in each.groups}
