"""The trainer on the virtual clock: its real pool, service, database and training loop.

Its learner is a rate, and its policies are only names.
"""

import asyncio
import itertools
import random
import sqlite3
from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from node.model.gradient import Gradient
from node.net.heads import Heads
from node.proof.rollouts import Group
from node.protocol.envelope import Key, RunKey, Signed
from node.protocol.ledger import LedgerEntry
from node.protocol.run import Head, Policy, Run
from node.runtime.concurrency import background, loop_time
from sim.virtual.device import Device
from sim.virtual.gradients import PlannedGradientFiles, VirtualLearner, gradient_of
from sim.virtual.groups import PlannedFiles
from sim.virtual.oracle import Move, Oracle
from sim.virtual.spec import PoolPlan
from trainer.feed import Ending, Feed
from trainer.learning import OwnLearning
from trainer.loop import TrainingLoop
from trainer.metrics.gain import Gain
from trainer.pool.batches import AcceptedGroup
from trainer.pool.gradients.tally import Tally
from trainer.pool.groups import GroupState, PendingSubmission
from trainer.pool.membership.ledger import Ledger
from trainer.pool.pipeline import DurableState, Pipeline
from trainer.publishing.heads import Cadence, HeadPublisher
from trainer.publishing.publisher import sign_if_new
from trainer.service.owner import OwnerService
from trainer.shared_step import SharedStep
from trainer.state.database import Database

_KEPT_POLICIES = 8


class _MemoryDatabase(Database):
    """A database in memory, which begins with what `earlier` had when its trainer was killed."""

    def __init__(self, earlier: "_MemoryDatabase | None", on_written: Callable[[], None]) -> None:
        self._earlier = earlier
        self._on_written = on_written
        super().__init__(Path(":memory:"))

    def kill(self) -> None:
        """Refuse every further write, and keep the contents for a successor."""
        self._is_closed = True

    def _connect(self) -> sqlite3.Connection:
        connection = super()._connect()
        if self._earlier:
            self._earlier._db.backup(connection)
            self._earlier.close()
        return connection

    def _write_with_edits(
        self, more: Callable[[], object], state: DurableState, durable: bool
    ) -> None:
        super()._write_with_edits(more, state, durable)
        self._on_written()


class OwnersHome:
    """What outlives a simulated trainer's process."""

    def __init__(
        self, key: Key, run: Signed[Run], certified: list[str], own: Collection[str], device: Device
    ) -> None:
        self.key = key
        self.run = run
        self.certified = certified
        #: The keys of the trainer's own workers, and the device that they share with its learner.
        self.own = own
        self.device = device
        self.next_sequence = itertools.count().__next__
        self.database: _MemoryDatabase | None = None
        #: The policies that peers can get, and by manifest when each was published.
        self.chain: list[Policy] = []
        self.published: dict[str, float] = {}


class VirtualTrainer:
    """One life of the trainer's process. It starts from the last commit in its home."""

    def __init__(
        self,
        plan: PoolPlan,
        home: OwnersHome,
        files: PlannedFiles,
        gradient_files: PlannedGradientFiles,
        rng: random.Random,
        oracle: Oracle,
    ) -> None:
        self.is_up = True
        #: Asked after each RPC is handled, before its effects are saved. It may `kill` the trainer.
        self.before_saving: Callable[[], None] = lambda: None
        self._plan = plan
        self._home = home
        self._gradient_files = gradient_files
        self._oracle = oracle
        self._key = RunKey(home.key, home.run.digest)
        self._unwritten: list[Move] = []
        self.database = home.database = _MemoryDatabase(home.database, self._note_written)
        self.heads = Heads(home.run, is_listed=True)
        self._policies = _Policies(plan, home, self, rng)
        self.pipeline = pipeline = Pipeline(
            plan.config, home.run, home.key.seed, home.certified, loop_time, rng.random, home.own
        )
        pipeline.durable.groups.on_move = self._note_move
        self.database.resume(
            pipeline, self._policies.go_back_to(self.database.progress.saved), files
        )
        self.service = OwnerService(
            self._key, self.heads, pipeline, files, self._save, lambda _: None, None, gradient_files
        )
        self._head_publisher = HeadPublisher(
            signer=self._policies,
            service=self.service,
            steps=pipeline.steps,
            pool=pipeline.pool,
            commands=pipeline.commands,
            practices=pipeline.practices,
            ledger=Ledger(self._key, pipeline.pool, self.database.entries(), self._keep, loop_time),
        )

    async def run(self) -> Ending:
        config, pipeline = self._plan.config, self.pipeline
        first = self._home.chain[-1]
        learner = VirtualLearner(self._plan, self._home.device, first.step)
        shared_step = _WatchedStep(
            rules=config.training,
            sampling=self._plan.sampling,
            learner=learner,
            claim=nullcontext,
            files=self._gradient_files,
            jobs=pipeline.gradients,
            service=self.service,
            gain=Gain(pipeline.pool, pipeline.batches, self._home.own, lambda: 0.0),
        )
        shared_step.oracle = self._oracle
        learning = OwnLearning(
            config=config,
            run=self._home.run,
            take_step=shared_step.take,
            consume=self._consume,
            policies=self._policies,
            commits=_Commits(self.database),
            timeline=self.service.timeline,
        )
        feed = Feed(pipeline.steps, pipeline.commands, self.service.changes)
        announce = self._head_publisher.announce
        loop = TrainingLoop(config, first, feed, learning, announce, _NoLog())
        # A long step is looked at less often than by a real trainer, to save time here.
        seconds = self._plan.least_seconds
        cadence = Cadence(max(0.01, seconds / 2000), max(1.0, seconds / 200), lambda: 0.0)
        announce(first)
        async with background(self._head_publisher.run(cadence)):
            ending = await loop.run()
        self._head_publisher.finish(ending.reason)
        self.database.record(pipeline.durable)
        return ending

    def kill(self) -> None:
        """Nothing that it does from now on reaches its home or the swarm."""
        self.is_up = False
        self.database.kill()

    def _consume(self, step: int, batch: list[AcceptedGroup]) -> None:
        self.database.consume(step, batch, self.pipeline.durable)
        self._oracle.batches[step - 1] = [each.group for each in batch]

    def _save(self) -> None:
        if self.pipeline.durable.is_edited:
            self.before_saving()
        self.database.record(self.pipeline.durable)

    def _keep(self, entry: Signed[LedgerEntry]) -> None:
        self.database.append(entry.body.number, entry.raw, self.pipeline.durable)

    def _note_move(self, submission: PendingSubmission, group: Group, to: GroupState) -> None:
        self._unwritten.append(Move(submission.author, submission.step, group, to))

    def _note_written(self) -> None:
        self._oracle.moves += self._unwritten
        self._unwritten = []


class _WatchedStep(SharedStep):
    """The real one, which tells the oracle when it ran, and whether each sum was right."""

    oracle: Oracle

    async def take(
        self, step: int, accepted: Sequence[AcceptedGroup], batch: Sequence[Group], folder: Path
    ) -> dict[str, float]:
        began = loop_time()
        metrics = await super().take(step, accepted, batch, folder)
        self.oracle.spans[step] = (began, loop_time())
        return metrics

    async def _sum(self, tally: Tally) -> Gradient:
        found = await super()._sum(tally)
        right = gradient_of(tally.samples, tally.step * self._rules.updates + tally.number)
        if (found.sums, found.values.tolist()) != (right.sums, right.values.tolist()):
            self.oracle.miscounted.append(tally.step)
        self.oracle.trained_by += tally.done_by
        return found


class _Policies:
    """A chain of policies with no weights, and the heads that name them."""

    def __init__(
        self, plan: PoolPlan, home: OwnersHome, trainer: VirtualTrainer, rng: random.Random
    ) -> None:
        self._seconds = plan.owner.publish_seconds
        self._home = home
        self._trainer = trainer
        self._rng = rng

    def go_back_to(self, step: int) -> list[Policy]:
        """Give up the policies after this step. Returns those that are still in use."""
        home = self._home
        while home.chain and home.chain[-1].step > step:
            del home.published[home.chain.pop().manifest]
        if not home.chain or home.chain[-1].step < step:
            self._add(step)
        return home.chain[-_KEPT_POLICIES:]

    async def folder_for(self, step: int) -> Path:
        return Path(f"policy-{step}")  # Nothing is written.

    async def publish(self, step: int) -> tuple[Policy, int]:
        await asyncio.sleep(self._seconds)
        self._trainer.database.advance(signed=step)  # It raises if the trainer has been killed.
        return self._add(step), 0

    def metrics(self) -> dict[str, float]:
        return {}

    def announce(self, **fields: Any) -> None:
        home = self._home
        head = Head(0, "running", home.chain[-1], home.chain[-_KEPT_POLICIES:][0], public=True)
        key = RunKey(home.key, home.run.digest)
        sign_if_new(replace(head, **fields), self._trainer.heads, key, home.next_sequence)

    def _add(self, step: int) -> Policy:
        policy = Policy(step, self._rng.randbytes(32).hex())
        self._home.chain.append(policy)
        self._home.published[policy.manifest] = loop_time()
        return policy


class _Commits:
    """Saved states with no weights, which take no time to write and cannot be wrecked."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._written = self.saved

    @property
    def saved(self) -> int:
        return self._database.progress.saved

    async def write(self, step: int) -> None:
        self._written = step

    async def commit(self) -> None:
        self._database.advance(saved=self._written)

    def vouch_for(self, step: int) -> None:
        pass

    def go_back(self) -> None:
        raise AssertionError("a simulated learner has wrecked its weights")


class _NoLog:
    """The oracle has all that a forecast needs."""

    def step(self, step: int, metrics: dict[str, float]) -> None:
        pass

    def saved(self, step: int) -> None:
        pass
