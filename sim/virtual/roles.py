"""Workers and validators on the virtual clock. They stand in for `node.roles`."""

from collections.abc import Iterable
from functools import partial
from typing import cast

from node.errors import Refused
from node.proof.rollouts import Group
from node.protocol.envelope import NO_RUN, Signed
from node.protocol.findings import Check, Finding
from node.protocol.pool import HEARTBEAT_SECONDS, Job, LeaseRequest, Verdict
from node.protocol.run import Policy
from node.roles.outbox import LINGER_SECONDS, HeldLease, Outbox, is_passing
from sim.clock import Process, Signal
from sim.virtual.engine import VirtualEngine, groups_at_once
from sim.virtual.groups import draw_group, file_of, honest_finding
from sim.virtual.machines import RETRY_SECONDS, VirtualMachine
from sim.virtual.oracle import GroupPlace
from sim.virtual.spec import Workers
from trainer.pool.jobs import PendingGroups


class VirtualWorker(VirtualMachine):
    def _work(self) -> None:
        plan = self._world.plan
        self._outbox, self._changed = Outbox(plan.sampling), Signal()
        self._outbox.capacity = groups_at_once(plan, cast(Workers, self._rates))
        self._salts: dict[HeldLease, str] = {}
        self._spawn(self._take_slots())
        self._spawn(self._generate())
        self._spawn(self._submit())

    def _take_slots(self) -> Process[None]:
        world, outbox = self._world, self._outbox
        while True:
            losses = outbox.losses
            if not outbox.has_room or not outbox.runs_low:
                yield self._changed
            elif not self._invite.rewards or self.faults.is_cut_off:
                yield HEARTBEAT_SECONDS
            elif not world.owner.open_steps:
                yield world.owner.new_head
            elif (lease := (yield from self._next_lease())) and outbox.losses == losses:
                yield from self._take(lease)

    def _next_lease(self) -> Process[HeldLease | None]:
        owner, outbox = self._world.owner, self._outbox
        request = LeaseRequest(self._sequence(), dict(outbox.taken), outbox.at_once)
        answer = yield from self._call(partial(owner.ask_for_slots, self.key, request))
        if isinstance(answer, Refused):
            yield HEARTBEAT_SECONDS
            return None
        return outbox.lease(*answer.work) if answer.work else None

    def _take(self, lease: HeldLease) -> Process[None]:
        lease.rewards, self._salts[lease] = self._invite.rewards, self._invite.salt
        self._outbox.take(lease)
        self._world.clock.notify(self._changed)
        yield 0.0

    def _generate(self) -> Process[None]:
        while True:
            while not self._outbox.policies:
                yield self._changed
            yield from self._generate_with(self._outbox.policies[0])

    def _generate_with(self, policy: Policy) -> Process[None]:
        world, outbox, clock = self._world, self._outbox, self._world.clock
        yield from self._load(policy.manifest)
        engine = VirtualEngine[HeldLease](outbox.capacity)
        while (entering := outbox.begin(policy)) or outbox.under_way:
            for lease, slots in entering:
                for slot in slots:
                    group = draw_group(world.plan, world.rng, slot, self._salts[lease], self._lie)
                    world.oracle.generated.append(group)
                    engine.add(lease, group)
            began, seconds = clock.now, self._seconds_for(engine.tokens_to_next_end)
            yield clock.sooner_of(self._changed, seconds)
            share = 1.0 if clock.now >= began + seconds else (clock.now - began) / seconds
            for lease, ended in engine.advance(share):
                outbox.finish(lease, ended.slot, ended)
                clock.notify(self._changed)

    def _submit(self) -> Process[None]:
        world, outbox, clock = self._world, self._outbox, self._world.clock
        while True:
            while not outbox.sendable:
                yield self._changed
            deadline = clock.now + LINGER_SECONDS
            while not outbox.is_urgent and clock.now < deadline:
                yield clock.sooner_of(self._changed, deadline - clock.now)
            if lease := outbox.sendable:
                groups = list(outbox.next_file(lease))
                body = lease.submission(len(groups), world.rng.randbytes(32).hex())
                submission, file = self._sign(body), file_of(groups)
                world.oracle.submitted[submission.digest] = groups
                submit = partial(world.owner.submit, submission, file)
                while is_passing(answer := (yield from self._call(submit, len(file)))):
                    yield from self._beat()
                    yield RETRY_SECONDS
                is_taken = outbox.answered(body, answer)
                clock.notify(self._changed)
                if is_taken:
                    world.oracle.taken_in |= {(self.key, body.step, slot) for slot in body.slots}
                else:
                    yield from self._beat()


class Hoarder(VirtualWorker):
    """Works for a while, and from then on takes slots and fills none."""

    def _take(self, lease: HeldLease) -> Process[None]:
        world = self._world
        if world.clock.now < 2 * world.plan.batch_seconds:
            yield from super()._take(lease)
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
                self._world.oracle.excused |= _places(answer.work)
                yield 1.0

    def _check(self, sequence: int, queued: list[PendingGroups]) -> Process[None]:
        owner = self._world.owner
        yield 8e-6 * sum(len(file_of(each.groups)) for each in queued) / self._rates.megabits_down
        yield from self._load(queued[0].manifest)
        yield self._seconds_for(sum(each.tokens for each in queued))
        findings = tuple(tuple(self._find(each, group) for group in each.groups) for each in queued)
        if self._invite.certified:
            pairs = zip(queued, findings, strict=True)
            self._world.oracle.excused |= _places(
                p for p, found in pairs if any(f.check for f in found)
            )
        raw = f"{self.key} {sequence}".encode()
        job = cast(Signed[Job], None)  # Only the evidence of a slash would read it.
        verdict = Signed(raw, owner.run.digest, self.key, Verdict(NO_RUN, findings))
        yield from self._call(partial(owner.judge, job, sequence, verdict))

    def _find(self, pending: PendingGroups, group: Group) -> Finding:
        if self.faults.engine_fails:
            return Finding("inconclusive", Check.ENGINE)
        return self._lie or honest_finding(group, pending.submission.invite)


def _places(queued: Iterable[PendingGroups]) -> set[GroupPlace]:
    return {(each.author, each.step, group.slot) for each in queued for group in each.groups}
