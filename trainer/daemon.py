"""`intellect-trainer start`: define or resume the run, build its parts, and see it to its end."""

import asyncio
import math
import shutil
import time
from collections.abc import Coroutine, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from node.errors import GaveUp
from node.proof.rollouts import Group, read_groups
from node.protocol.envelope import RunKey, Signed
from node.protocol.ledger import LedgerEntry
from node.protocol.pool import Submission
from node.protocol.run import Policy, recipe_of
from node.roles.ledger_copy import LedgerCopy
from node.runtime import disk
from node.runtime.concurrency import background
from node.runtime.files import write_atomically
from node.runtime.folders import update_folder
from node.settings import Settings
from trainer.config import TINY_MODEL
from trainer.dashboard.board import Dashboard
from trainer.dashboard.samples import Samples
from trainer.generating import Generating
from trainer.loop import Ending, Feed, Training
from trainer.metrics.evaluation import Evaluation
from trainer.pool.ledger import Ledger
from trainer.pool.pipeline import Pipeline
from trainer.pool.views import describe_member
from trainer.publishing.base_model import BaseOffer, revision_of
from trainer.publishing.cumulative import CumulativeDeltas
from trainer.publishing.heads import HeadPublisher
from trainer.publishing.invitation import directions_to, public_line
from trainer.publishing.policies import Policies
from trainer.publishing.publisher import build_publisher
from trainer.publishing.succession import announce_end, announce_final_heads
from trainer.resources import Resources, StartOptions, open_resources
from trainer.service.control import open_control
from trainer.service.grading import grade_submissions
from trainer.service.owner import OwnerService
from trainer.service.relays import join_as_owner
from trainer.state.evidence import EvidenceStore
from trainer.state.kept import Best, KeptPolicies
from trainer.state.rollouts import RolloutStore
from trainer.state.strikes import tolerating
from trainer.state.tickets import Tickets
from trainer.state.transcripts import Transcripts

# Kept whole beside the base: the newest policy, and those that the validator is still checking.
_SPARE_POLICIES = 3


async def run_trainer(settings: Settings, start: StartOptions) -> None:
    async with open_resources(settings, start) as resources:
        with closing(Tickets(settings.home.path, settings.home.key.public)) as tickets:
            ending = await _Trainer(start, resources, tickets).run()
    shutil.rmtree(resources.swarm.store.root, ignore_errors=True)
    if ending.failure:
        raise GaveUp(ending.failure)


class _Trainer:
    """The parts of a run, each built from those above it."""

    def __init__(self, start: StartOptions, resources: Resources, tickets: Tickets) -> None:
        config = resources.config
        self._config, self._resources = config, resources
        home, swarm = resources.network.home, resources.swarm
        self._key = RunKey(home.key, swarm.run.digest)
        self._tickets = tickets
        self._directions = directions_to(resources.network, swarm.run.body, start.run.capabilities)
        self._own_members = [resources.validator] * config.pool.own_validator + resources.workers
        self._checkpoints = swarm.new_checkpoints(_SPARE_POLICIES)
        # Whatever a worker or validator may still need must stay available.
        keep = config.training.staleness_limit + 2
        self._publisher = build_publisher(
            home, swarm, self._checkpoints, keep, self._offer(), config.pool.public
        )
        self._pipeline = self._build_pipeline()
        self._rollouts = self._build_rollouts()
        self._evidence = self._build_evidence()
        self._service = self._build_service()
        self._head_publisher = self._build_head_publisher()
        self._dashboard = self._build_dashboard()

    async def run(self) -> Ending:
        network, swarm, events = (
            self._resources.network,
            self._resources.swarm,
            self._resources.events,
        )
        service, dashboard, run_id = self._service, self._dashboard, self._key.run
        training = await self._start_training()
        copy = LedgerCopy(network.home.path, swarm.run, swarm.heads, swarm.blobs, swarm.bans)
        with network.monitor.showing(dashboard.pages(), dashboard.gauges, self._trouble):
            async with open_control(network.home.path, service.control):
                step, url = self._resources.database.progress.saved, network.monitor.url
                owner = swarm.run.signer
                events.ready(network.address, run_id, step, url, owner, *self._invitation())
                if grader := self._resources.grader:
                    events.reward(step, grader.functions)
                await join_as_owner(
                    network, service.relays, run_id if self._config.pool.public else None
                )
                async with (
                    network.serve(swarm, ("trainer",), service.answer, relays=service.relays),
                    background(copy.follow(), *self._chores(training.feed)),
                ):
                    ending = await self._see_through(training, copy)
                    await self._finish(ending.reason, copy)
        return ending

    def _invitation(self) -> tuple[str, str]:
        """The line for a friend, and the home's standing ticket."""
        resources, directions = self._resources, self._directions
        self._tickets.give_directions(directions)
        ticket = self._tickets.ticket(self._tickets.standing())
        if self._config.pool.public:
            return public_line(resources.network, resources.swarm.run, directions), ticket.text()
        return directions.line_with(ticket), ticket.text()

    async def _see_through(self, training: Training, copy: LedgerCopy) -> Ending:
        """However it ends, the ledger and the rollouts are written, and the dashboard is saved."""
        try:
            return await training.run()
        except BaseException:
            with tolerating("bring the ledger up to date"):
                self._head_publisher.seal()
                await copy.catch_up()
            await self._rollouts.close(self._pipeline.steps.current)
            await self._save_page("stopped")
            raise

    async def _save_page(self, state: str) -> None:
        with tolerating("save the dashboard"):
            await self._dashboard.save(self._resources.results.folder / "dashboard.html", state)

    def _trouble(self) -> str | None:
        troubles = ((each.status.name, each.status.trouble()) for each in self._own_members)
        own = next((f"{name}: {trouble}" for name, trouble in troubles if trouble), None)
        grader = self._resources.grader
        return disk.trouble() or own or (grader.trouble if grader else None)

    def _chores(self, feed: Feed) -> Iterator[Coroutine[Any, Any, None]]:
        """What goes on beside the training loop."""
        yield self._head_publisher.run()
        yield self._checkpoints.keep_up()
        making = (self._publisher.base_history, self._checkpoints, self._head_publisher.sign)
        yield CumulativeDeltas(self._key, self._resources.swarm, *making).run()
        yield self._evidence.run()
        yield self._service.relays.attend()
        yield self._rollouts.run()
        yield announce_final_heads(self._resources.network.dht, self._resources.final_heads)
        if grader := self._resources.grader:
            pipeline = self._pipeline
            save = partial(self._resources.database.record, pipeline)
            assignments = grader.assignments(self._resources.swarm.blobs.manifest)
            grading = grade_submissions(
                grader, assignments, pipeline.jobs, pipeline.review, self._service.changes, save
            )
            # A stop may take the reward away, which is no failure of it. Its groups then wait.
            yield feed.until_interrupted(grading)
        next_sequence, swarm = self._resources.network.home.next_sequence, self._resources.swarm
        for member in self._own_members:
            yield member.run(next_sequence, swarm, self._checkpoints, self._service.answer)

    async def _finish(self, reason: str, copy: LedgerCopy) -> None:
        network, swarm, pool = self._resources.network, self._resources.swarm, self._pipeline.pool
        newest, results = swarm.heads.current.newest, self._resources.results
        folder, lora_spec = results.folder, results.lora_spec
        await self._evidence.strikes.join()
        async with self._checkpoints.use(newest.manifest) as policy:
            write = partial(update_folder, policy, folder / "model")
            if lora_spec:
                export = self._resources.learner.remote.export
                write = partial(export, policy, results.description, lora_spec, folder)
            await disk.wait_for_room(partial(asyncio.to_thread, write), folder)
        self._head_publisher.finish(reason)
        assert swarm.heads.signed
        write_atomically(results.last_head, swarm.heads.signed.raw)
        await copy.catch_up()
        self._pipeline.batches.give_up()
        await self._rollouts.close(self._pipeline.steps.current)
        await self._save_page("finished")
        nodes = [describe_member(pool, key) for key in pool.members]
        adapter = folder / "adapter" if lora_spec else None
        steps, has_trained = self._resources.database.progress.saved, not results.only_generates
        self._resources.events.finished(
            steps, reason, folder / "model", adapter, nodes, has_trained
        )
        async with background(network.presence(swarm).announce_head()):
            await network.linger()
        if not swarm.heads.is_public:  # Only now, so that those who are here get the whole head.
            await announce_end(network.dht, self._key.key, swarm.heads.signed)

    def _offer(self) -> BaseOffer:
        """Every policy of a LoRA run has the base model's weights. A continued run's have none."""
        results, model = self._resources.results, self._config.model
        if model == TINY_MODEL or results.continues:
            return BaseOffer()
        return BaseOffer(revision_of(model), keeps_first=not results.lora_spec)

    def _build_pipeline(self) -> Pipeline:
        certified = {*self._config.pool.validators, self._resources.validator.key.public}
        run, secret = self._resources.swarm.run, self._key.key.seed
        rules = replace(self._config.verification, thresholds=self._resources.thresholds)
        config = replace(self._config, verification=rules)
        own = [worker.key.public for worker in self._resources.workers]
        return Pipeline(config, run, secret, certified, time.monotonic, own=own)

    def _build_rollouts(self) -> RolloutStore:
        results, pipeline = self._resources.results, self._pipeline

        def name_of(key: str) -> str:
            member = pipeline.pool.members.get(key)
            return member.heartbeat.name if member else ""

        def policy_of(step: int) -> int:
            return 0 if results.only_generates else pipeline.batches.policy_for(step)

        # A run that only generates is there for its rollouts.
        limit = math.inf if results.only_generates else self._config.keep.rollouts_gb * 1e9
        sampling = recipe_of(results.run).sampling
        store = RolloutStore(results.rollouts, limit, sampling, name_of, policy_of)
        store.resume(self._resources.database.progress.saved)
        pipeline.batches.on_unused = store.note_unused
        return store

    def _restore(self, policies: list[Policy]) -> None:
        recipe = recipe_of(self._resources.swarm.run)

        def read(submission: Signed[Submission], parquet: bytes) -> list[Group]:
            return read_groups(parquet, submission.body.slots, recipe)

        self._resources.database.restore(self._pipeline, policies, read)

    def _build_evidence(self) -> EvidenceStore:
        swarm = self._resources.swarm
        return EvidenceStore(
            folder=self._resources.results.folder / "evidence",
            keep=self._config.verification.keep_checkpoints,
            run=swarm.run,
            key=self._key,
            thresholds=lambda: self._pipeline.review.thresholds,
            blobs=swarm.blobs,
            checkpoints=self._checkpoints,
            on_kept=self._resources.events.slashed,
        )

    def _build_service(self) -> OwnerService:
        pipeline, relays = self._pipeline, self._config.pool.relays
        save = partial(self._resources.database.record, pipeline)
        on_strike = self._evidence.strikes.put_nowait
        return OwnerService(
            self._key, self._resources.swarm, pipeline, self._tickets, relays, save, on_strike
        )

    def _build_head_publisher(self) -> HeadPublisher:
        database, store = self._resources.database, self._resources.swarm.store
        pipeline, service = self._pipeline, self._service

        def keep(entry: Signed[LedgerEntry]) -> None:
            database.append(entry.body.number, entry.raw, pipeline)
            with tolerating("serve the ledger's entry"):  # The next start does.
                disk.block_for_room(partial(store.put, entry.raw), store.root)

        for raw in database.entries():
            store.put(raw)
        ledger = Ledger(self._key, pipeline.pool, database.entries(), keep, time.monotonic)
        return HeadPublisher(
            publisher=self._publisher,
            steps=pipeline.steps,
            pool=pipeline.pool,
            commands=pipeline.commands,
            ledger=ledger,
            thresholds=lambda: pipeline.review.thresholds,
            relays=service.relays.attached,
            own_relays=self._config.pool.relays,
            timeline=service.timeline,
            changes=service.changes,
            hand_out=service.hand_out,
        )

    def _build_dashboard(self) -> Dashboard:
        swarm, pipeline, results = self._resources.swarm, self._pipeline, self._resources.results
        kept = Transcripts(results.rollouts, results.description, recipe_of(swarm.run))
        return Dashboard(
            config=self._config,
            steps=pipeline.steps,
            run=swarm.run,
            heads=swarm.heads,
            catalog=swarm.catalog,
            pool=pipeline.pool,
            jobs=pipeline.jobs,
            timeline=self._service.timeline,
            events=self._resources.events,
            samples=Samples(kept),
            evidence=results.folder / "evidence",
            trouble=self._trouble,
        )

    async def _start_training(self) -> Training:
        """Publishes the policy that the run starts from, or resumes at."""
        resources, service, checkpoints = self._resources, self._service, self._checkpoints
        policies = Policies(
            learner=resources.learner,
            publisher=self._publisher,
            checkpoints=checkpoints,
            catalog=resources.swarm.catalog,
            database=resources.database,
            curriculum=self._pipeline.curriculum,
            size=2 * recipe_of(resources.swarm.run).trained_parameters,
            scratch=resources.scratch,
        )
        results, events = resources.results, resources.events
        first = await policies.first(results.only_generates)
        available = policies.available()
        if results.only_generates:
            resources.learner.close()
            saved, age = resources.database.progress.saved, self._config.training.staleness_limit
            steps = range(max(0, saved - age), saved + 1)
            available = [Policy(step, first.manifest) for step in steps]
            first = available[-1]
        self._restore(available)
        self._head_publisher.announce(first)
        kept = KeptPolicies(results.checkpoints, self._config.keep, checkpoints)

        async def on_measured(folder: Path, step: int, rewards: list[float | None]) -> None:
            await kept.measured(folder, Best.of(step, rewards, events.reward_edits))

        return (Generating if results.only_generates else Training)(
            config=self._config,
            results=resources.results,
            database=resources.database,
            learner=resources.learner.remote,
            feed=Feed(self._pipeline.steps, self._pipeline.commands, service.changes),
            policies=policies,
            announce=self._head_publisher.announce,
            newest=first,
            consume=partial(resources.database.consume, pipeline=self._pipeline),
            evaluation=Evaluation(
                resources.tasks,
                recipe_of(resources.swarm.run).model.parameters,
                checkpoints,
                resources.evaluator,
                resources.events,
                resources.grader,
                on_measured,
            ),
            events=resources.events,
            timeline=service.timeline,
            rollouts=self._rollouts,
            kept=kept,
        )
