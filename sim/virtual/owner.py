"""The trainer on the virtual clock: its real pipeline, ledger and database, and a timed learner.

This stands in for `trainer.calls`, `trainer.publishing` and `trainer.loop`, which wait and send.
"""

import random
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal

from node.proof.polynomial import TOP
from node.proof.rollouts import Group
from node.protocol.envelope import NO_RUN, Key, RunKey, Signed
from node.protocol.fields import Blob
from node.protocol.ledger import LedgerEntry
from node.protocol.pool import (
    Heartbeat,
    Job,
    LeaseRequest,
    Receipt,
    ReceiptOutcome,
    Submission,
    Verdict,
)
from node.protocol.run import Model, OpenStep, Policy, Recipe, Run, Source
from sim.clock import Clock, Process, Signal
from sim.virtual.oracle import GroupPlace, Oracle
from sim.virtual.spec import PoolPlan
from trainer.pool.batches import AcceptedGroup
from trainer.pool.jobs import PendingGroups
from trainer.pool.ledger import Ledger
from trainer.pool.member import Member
from trainer.pool.pipeline import Pipeline
from trainer.pool.requests import REQUEST_SECONDS
from trainer.state.database import Database

#: Two graders, so that a validator can lack one.
SOURCES = tuple(Source(name, 1, 1, Blob(NO_RUN, 1)) for name in ("math", "code"))
_TURN_SECONDS = 0.01
_KEPT_POLICIES = 8


@dataclass
class Hold:
    """A request for work. `work` is None until there is some, or for good."""

    sequence: int
    is_open: bool = True
    work: Any = None
    answered: Signal = field(default_factory=Signal)


class VirtualOwner:
    def __init__(
        self,
        plan: PoolPlan,
        clock: Clock,
        rng: random.Random,
        certified: Collection[str],
        oracle: Oracle,
    ) -> None:
        self.key = Key(rng.randbytes(32))
        model = Model("planned", NO_RUN, NO_RUN, int(plan.work.parameters), 1, TOP)
        recipe = Recipe(model, "bf16", plan.sampling, SOURCES, plan.work.prompt_tokens)
        self.run = self.key.sign(Run("plan", NO_RUN, recipe))
        self.database = Database(Path(":memory:"))
        self.is_up = False
        self.ending: Literal["done", "dry"] | None = None
        #: The head's, and its signal.
        self.open_steps: tuple[OpenStep, ...] = ()
        self.new_head = Signal()
        #: By manifest, when each policy was published.
        self.published: dict[str, float] = {}
        #: By step, when the learner began and ended it, the last time that it did.
        self.trained: dict[int, tuple[float, float]] = {}
        self._plan = plan
        self._clock = clock
        self._rng = rng
        self._certified = certified
        self._oracle = oracle
        self._policies: list[Policy] = []
        self._processes: list[Process[None]] = []
        self._changed, self._turned = Signal(), Signal()
        self._held: dict[str, Hold] = {}
        self._jobs: dict[str, tuple[int, list[PendingGroups]]] = {}
        self._unsaved: list[tuple[GroupPlace, Group]] = []

    def start(self) -> None:
        """Also after a crash. It goes back to its last commit."""
        clock, saved = self._clock, self.database.progress.saved
        self.pipeline = pipeline = Pipeline(
            self._plan.config,
            self.run,
            self.key.seed,
            self._certified,
            lambda: clock.now,
            self._rng.random,
        )
        self._watch(pipeline)
        self._policies = [each for each in self._policies if each.step <= saved]
        if not self._policies or self._policies[-1].step < saved:
            self._publish(saved)
        self.database.restore(pipeline, self._policies[-_KEPT_POLICIES:], self._read)
        key = RunKey(self.key, self.run.digest)
        self._ledger = Ledger(
            key, pipeline.pool, self.database.entries(), self._keep, lambda: clock.now
        )
        self.is_up = True
        self._processes = [
            clock.start(each) for each in (self._learn(), self._turn(), self._tick())
        ]

    def crash(self) -> None:
        """All that was not written is lost."""
        self.is_up = False
        for process in self._processes:
            process.close()
        for key in self._held:
            self._answer(key, None)
        self._held, self._jobs, self._unsaved = {}, {}, []

    def save(self) -> None:
        self.database.record(self.pipeline)
        self._oracle.credited += self._unsaved
        self._unsaved = []

    def has_policy(self, manifest: str) -> bool:
        """Whether it is still in the run's chain."""
        return any(each.manifest == manifest for each in self._policies)

    def hear(self, heartbeat: Signed[Heartbeat], subnet: str) -> Member:
        pool, key = self.pipeline.pool, heartbeat.signer
        if not pool.is_alive(key):
            self._clock.notify(self._changed)
        return pool.hear(heartbeat, subnet)

    def ask_for_slots(self, key: str, request: LeaseRequest) -> Hold:
        ask = partial(self.pipeline.scheduler.ask, key, request.made, request.at_once)
        return self._hold(key, request.sequence, ask)

    def ask_for_job(self, key: str, sequence: int) -> Hold:
        return self._hold(key, sequence, partial(self.pipeline.jobs.ask, key))

    def submit(self, submission: Signed[Submission], parquet: bytes) -> Receipt:
        self._clock.notify(self._changed)
        return self.pipeline.intake.receive(submission, parquet, self._read(submission, parquet))

    def judge(self, job: Signed[Job], sequence: int, verdict: Signed[Verdict]) -> None:
        handed = self._jobs.get(verdict.signer)
        if handed and handed[0] == sequence:
            del self._jobs[verdict.signer]
            self._clock.notify(self._changed)
            self.pipeline.review.hear(handed[1], job, verdict)

    def _hold(self, key: str, sequence: int, ask: Callable[[], None]) -> Hold:
        if key not in self._held or self._held[key].sequence != sequence:
            self.pipeline.pool.take_request(key, sequence)
            ask()
            self._answer(key, None)
            self._jobs.pop(key, None)
            self._held[key] = hold = Hold(sequence)
            self._clock.after(REQUEST_SECONDS, partial(self._close, hold, None))
            self._clock.notify(self._changed)
        return self._held[key]

    def _answer(self, key: str, work: object) -> None:
        if hold := self._held.get(key):
            self._close(hold, work)

    def _close(self, hold: Hold, work: object) -> None:
        if hold.is_open:
            hold.is_open, hold.work = False, work
            self._clock.notify(hold.answered)

    def _turn(self) -> Process[None]:
        pipeline, steps = self.pipeline, self.pipeline.steps
        while True:
            self._ledger.seal(steps.current)
            for key, queued in pipeline.jobs.match().items():
                self._jobs[key] = (self._held[key].sequence, queued)
                self._answer(key, queued)
            for key, lease in pipeline.scheduler.match().items():
                self._answer(key, (steps.open_step(lease.step), lease.slots))
            self.save()
            open_steps = steps.open_steps()
            if open_steps != self.open_steps:
                self.open_steps = open_steps
                self._clock.notify(self.new_head)
            self._clock.notify(self._turned)
            yield self._changed
            # A long step is looked at less often than the real trainer does, to save time here.
            yield max(_TURN_SECONDS, self._plan.batch_seconds / 2000)

    def _tick(self) -> Process[None]:
        while True:
            yield max(1.0, self._plan.batch_seconds / 200)
            self._clock.notify(self._changed)

    def _learn(self) -> Process[None]:
        config, clock, steps = self._plan.config, self._clock, self.pipeline.steps
        published_by = clock.now
        while (step := steps.current) < config.steps:
            steps.is_awaited = True
            while not steps.is_full:
                if steps.has_no_signal:
                    return self._finish("dry")
                yield self._turned
            steps.is_awaited = False
            began, (batch, _) = clock.now, steps.take_batch()
            clock.notify(self._changed)
            yield sum(each.group.token_count for each in batch) / self._plan.owner.tokens_per_second
            self.database.consume(step + 1, batch, self.pipeline)
            self._oracle.batches[step] = [each.group for each in batch]
            self.trained[step] = (began, clock.now)
            if config.training.save_every and (step + 1) % config.training.save_every == 0:
                self.database.advance(saved=step + 1)
            yield max(0.0, published_by - clock.now)
            published_by = clock.now + self._plan.owner.publish_seconds
            self._processes.append(clock.start(self._announce(step + 1)))
        self.database.advance(saved=config.steps)
        return self._finish("done")

    def _announce(self, step: int) -> Process[None]:
        yield self._plan.owner.publish_seconds
        self.pipeline.steps.publish(self._publish(step))
        self._clock.notify(self._changed)

    def _publish(self, step: int) -> Policy:
        policy = Policy(step, self._rng.randbytes(32).hex())
        self._policies.append(policy)
        self.published[policy.manifest] = self._clock.now
        return policy

    def _finish(self, ending: Literal["done", "dry"]) -> None:
        self.pipeline.steps.close(ending)
        self._ledger.seal(self.pipeline.steps.current, force=True)
        self.save()
        self.ending = ending

    def _keep(self, entry: Signed[LedgerEntry]) -> None:
        self.database.append(entry.body.number, entry.raw, self.pipeline)

    def _read(self, submission: Signed[Submission], _: bytes) -> list[Group]:
        return self._oracle.submitted[submission.digest]

    def _watch(self, pipeline: Pipeline) -> None:
        """Copies to the oracle each group that the review accepts or drops, as it does so."""
        add, drop = pipeline.batches.add, pipeline.review.drop

        def adding(accepted: AcceptedGroup, is_confirmed: bool) -> None:
            self._unsaved.append(
                ((accepted.key, accepted.step, accepted.group.slot), accepted.group)
            )
            add(accepted, is_confirmed)

        def dropping(pending: PendingGroups, outcome: ReceiptOutcome, reason: str) -> None:
            self._oracle.excused |= {(pending.author, pending.step, g.slot) for g in pending.groups}
            drop(pending, outcome, reason)

        vars(pipeline.batches)["add"], vars(pipeline.review)["drop"] = adding, dropping
