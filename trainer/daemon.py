"""`intellect-trainer start`: define or resume the run, build its parts, and see it to its end."""

import asyncio
import logging
import shutil
import time
from collections.abc import AsyncIterator, Coroutine, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from node.compute.launch import Compute, start_compute
from node.engines.choice import EngineChoice
from node.network import Network, open_network
from node.proof.rollouts import Group, read_groups
from node.protocol.envelope import RunKey, Signed
from node.protocol.ledger import LedgerEntry
from node.protocol.pool import Submission
from node.protocol.run import Policy, recipe_of
from node.protocol.thresholds import Thresholds
from node.rewards.abilities import Abilities
from node.roles.ledger_copy import LedgerCopy
from node.runtime.child import Child
from node.runtime.concurrency import background
from node.runtime.files import export_folder
from node.runtime.status import Status
from node.settings import Settings
from node.swarm import Swarm
from node.transfer.store import Store
from trainer.calls.control import open_control
from trainer.calls.desk import Desk
from trainer.calls.own_validator import run_own_validator
from trainer.calls.relays import join_as_owner
from trainer.config import Config
from trainer.dashboard.board import Board
from trainer.learner.adapting import Adapting
from trainer.learner.launch import start_rank0
from trainer.loop import Feed, Training
from trainer.metrics.evaluation import Evaluation
from trainer.metrics.events import Events
from trainer.metrics.tracker import open_tracking
from trainer.pool.ledger import Ledger
from trainer.pool.views import describe_member
from trainer.publishing.heads import HeadKeeper
from trainer.publishing.policies import Policies
from trainer.publishing.publisher import build_publisher
from trainer.rewards.grader import Grader, open_grader
from trainer.rewards.submissions import grade_submissions
from trainer.rollouts.pipeline import Pipeline
from trainer.state.database import Database
from trainer.state.evidence import Archive
from trainer.state.results import Results
from trainer.state.resuming import open_run
from trainer.state.thresholds import find_thresholds
from trainer.tasks.prepared import Tasks

if TYPE_CHECKING:
    from trainer.learner.rank0 import Rank0

# Kept whole beside the base: the newest policy, and those that the validator is still checking.
_SPARE_POLICIES = 3

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Resources:
    """What a run holds open: its sockets, its files and its children."""

    network: Network
    swarm: Swarm
    results: Results
    database: Database
    events: Events
    tasks: Tasks
    thresholds: Thresholds
    learner: "Child[Rank0]"
    validator: Child[Compute]
    evaluator: Child[Compute]
    scratch: Path
    #: If the owner grades.
    grader: Grader | None


async def run_trainer(
    settings: Settings,
    config: Config,
    abilities: Abilities,
    engine: EngineChoice,
    fresh: bool,
    as_json: bool,
) -> None:
    async with _open(settings, config, abilities, engine, fresh, as_json) as resources:
        await _Trainer(config, resources).run()
    shutil.rmtree(resources.swarm.store.root, ignore_errors=True)


@asynccontextmanager
async def _open(
    settings: Settings,
    config: Config,
    abilities: Abilities,
    engine: EngineChoice,
    fresh: bool,
    as_json: bool,
) -> AsyncIterator[_Resources]:
    home, scratch = settings.home, settings.home.path / "scratch"
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir()
    async with AsyncExitStack() as stack:
        stack.callback(shutil.rmtree, scratch, ignore_errors=True)
        network = await stack.enter_async_context(open_network(settings))

        log.info("loading %s", config.model)
        learner = stack.enter_context(Child(start_rank0, config, abilities, restarts=False))
        opening = (home, config, abilities, learner.remote, scratch, fresh)
        results, tasks = await asyncio.to_thread(open_run, *opening)
        for line in tasks.summary():
            log.info("%s", line)
        grader = None
        if tasks.answers:
            grading = open_grader(
                config, abilities, results.run, results.description, results.answers, tasks.answers
            )
            grader = await stack.enter_async_context(grading)

        fitting = (recipe_of(results.run), engine, bool(tasks.held_out), results.database.exists())
        choices = await asyncio.to_thread(learner.remote.share_memory, *fitting)
        prompts = [task.prompt for _, task in tasks.held_out]
        thresholds = await find_thresholds(config, results, engine, prompts)
        swarm = await network.open_swarm(results.run)
        await asyncio.to_thread(_take_pages, results.pages, swarm.store)
        # Apart, so that no job waits for an evaluation, which may take as long as a step.
        validator, evaluator = (
            stack.enter_context(Child(start_compute, recipe_of(results.run), each, abilities))
            for each in choices
        )
        database = stack.enter_context(closing(Database(results.database)))
        step = database.progress.saved
        saved = results.state(step) if step else None
        starting = (results.description, saved, recipe_of(results.run), _adapting(results))
        await asyncio.to_thread(learner.remote.start, *starting)

        tracking = open_tracking(config.metrics, config.name, results.run.digest, results.folder)
        track = await stack.enter_async_context(tracking)
        events = Events(as_json, results.folder / "metrics.jsonl", step, track)
        yield _Resources(
            network,
            swarm,
            results,
            database,
            events,
            tasks,
            thresholds,
            learner,
            validator,
            evaluator,
            scratch,
            grader,
        )


def _adapting(results: Results) -> Adapting | None:
    lora = recipe_of(results.run).lora
    return Adapting(lora, results.base) if lora else None


def _take_pages(folder: Path, store: Store) -> None:
    for path in folder.iterdir():
        store.put(path.read_bytes())


class _Trainer:
    """The parts of a run, each built from those above it."""

    def __init__(self, config: Config, resources: _Resources) -> None:
        self._config, self._resources = config, resources
        home, swarm = resources.network.home, resources.swarm
        self._key = RunKey(home.key, swarm.run.digest)
        self._validator_key = home.load_key("validator-key")
        self._validator_status = Status(
            self._validator_key.public, "own-validator", roles=("validator",)
        )
        self._checkpoints = swarm.new_checkpoints(_SPARE_POLICIES)
        # Whatever a worker or validator may still need must stay available.
        keep = config.training.staleness_limit + 2
        self._publisher = build_publisher(home, swarm, self._checkpoints, keep)
        self._pipeline = self._build_pipeline()
        self._archive = self._build_archive()
        self._desk = self._build_desk()
        self._keeper = self._build_keeper()
        self._board = self._build_board()

    async def run(self) -> None:
        network, swarm, events = (
            self._resources.network,
            self._resources.swarm,
            self._resources.events,
        )
        desk, board, run_id = self._desk, self._board, self._key.run
        training = await self._start_training()
        copy = LedgerCopy(network.home.path, swarm.run, swarm.heads, swarm.blobs, swarm.bans)
        with network.monitor.showing(board.pages(), board.gauges, self._trouble):
            async with open_control(network.home.path, desk.control):
                events.ready(network.dht.address, run_id, training.newest.step, network.monitor.url)
                if grader := self._resources.grader:
                    events.reward(training.newest.step, grader.functions)
                await join_as_owner(network, desk.relays, run_id)
                async with (
                    network.serve(swarm, ("trainer",), desk.answer),
                    background(copy.follow(), *self._chores()),
                ):
                    await self._finish(await training.run(), copy)

    def _trouble(self) -> str | None:
        trouble = self._validator_status.trouble()
        grader = self._resources.grader
        return (trouble and f"own-validator: {trouble}") or (grader.trouble if grader else None)

    def _chores(self) -> Iterator[Coroutine[Any, Any, None]]:
        """What goes on beside the training loop."""
        yield self._keeper.run()
        yield self._checkpoints.keep_up()
        yield self._archive.run()
        yield self._desk.relays.attend()
        if grader := self._resources.grader:
            pipeline = self._pipeline
            save = partial(self._resources.database.record, pipeline)
            assignments = grader.assignments(self._resources.swarm.blobs.manifest)
            yield grade_submissions(
                grader, assignments, pipeline.jobs, pipeline.review, self._desk.changes, save
            )
        if self._config.pool.own_validator:
            resources = self._resources
            yield run_own_validator(
                self._validator_key,
                resources.network.home.next_sequence,
                resources.swarm,
                self._checkpoints,
                self._desk.answer,
                resources.validator,
                self._validator_status,
            )

    async def _finish(self, reason: str, copy: LedgerCopy) -> None:
        network, swarm, pool = self._resources.network, self._resources.swarm, self._pipeline.pool
        newest, results = swarm.heads.current.newest, self._resources.results
        folder, adapting = results.folder, _adapting(results)
        await self._archive.strikes.join()
        async with self._checkpoints.use(newest.manifest) as policy:
            if adapting:
                export = self._resources.learner.remote.export
                await asyncio.to_thread(export, policy, results.description, adapting, folder)
            else:
                await asyncio.to_thread(export_folder, policy, folder / "model")
        self._keeper.finish(reason)
        await copy.catch_up()
        self._board.save(folder / "dashboard.html")
        nodes = [describe_member(pool, key) for key in pool.members]
        adapter = folder / "adapter" if adapting else None
        self._resources.events.finished(newest.step, reason, folder / "model", adapter, nodes)
        async with background(network.presence(swarm).announce_head()):
            await network.linger()

    def _build_pipeline(self) -> Pipeline:
        certified = {*self._config.pool.validators, self._validator_key.public}
        run, secret = self._resources.swarm.run, self._key.key.seed
        rules = replace(self._config.verification, thresholds=self._resources.thresholds)
        config = replace(self._config, verification=rules)
        return Pipeline(config, run, secret, certified, time.monotonic)

    def _restore(self, policies: list[Policy]) -> None:
        recipe = recipe_of(self._resources.swarm.run)

        def read(submission: Signed[Submission], parquet: bytes) -> list[Group]:
            return read_groups(parquet, submission.body.slots, recipe)

        self._resources.database.restore(self._pipeline, policies, read)

    def _build_archive(self) -> Archive:
        swarm = self._resources.swarm
        return Archive(
            folder=self._resources.results.folder / "evidence",
            keep=self._config.verification.keep_checkpoints,
            run=swarm.run,
            key=self._key,
            thresholds=self._pipeline.review.thresholds,
            blobs=swarm.blobs,
            checkpoints=self._checkpoints,
            on_kept=self._resources.events.slashed,
        )

    def _build_desk(self) -> Desk:
        pipeline, relays = self._pipeline, self._config.pool.relays
        save = partial(self._resources.database.record, pipeline)
        on_strike = self._archive.strikes.put_nowait
        return Desk(self._key, self._resources.swarm, pipeline, relays, save, on_strike)

    def _build_keeper(self) -> HeadKeeper:
        database, store = self._resources.database, self._resources.swarm.store
        pipeline, desk = self._pipeline, self._desk

        def keep(entry: Signed[LedgerEntry]) -> None:
            database.append(entry.body.number, entry.raw, pipeline)
            store.put(entry.raw)

        for raw in database.entries():
            store.put(raw)
        ledger = Ledger(self._key, pipeline.pool, database.entries(), keep, time.monotonic)
        return HeadKeeper(
            publisher=self._publisher,
            steps=pipeline.steps,
            pool=pipeline.pool,
            orders=pipeline.orders,
            ledger=ledger,
            thresholds=pipeline.review.thresholds,
            relays=desk.relays.attached,
            own_relays=self._config.pool.relays,
            timeline=desk.timeline,
            changes=desk.changes,
            hand_out=desk.hand_out,
        )

    def _build_board(self) -> Board:
        swarm, pipeline = self._resources.swarm, self._pipeline
        return Board(
            step_count=self._config.steps,
            steps=pipeline.steps,
            run=swarm.run,
            heads=swarm.heads,
            catalog=swarm.catalog,
            pool=pipeline.pool,
            jobs=pipeline.jobs,
            timeline=self._desk.timeline,
            events=self._resources.events,
            description=self._resources.results.description,
        )

    async def _start_training(self) -> Training:
        """Publishes the policy that the run starts from, or resumes at."""
        resources, desk, checkpoints = self._resources, self._desk, self._checkpoints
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
        first = await policies.first()
        self._restore(policies.available())
        self._keeper.announce(first)
        return Training(
            config=self._config,
            results=resources.results,
            database=resources.database,
            learner=resources.learner.remote,
            feed=Feed(self._pipeline.steps, self._pipeline.orders, desk.changes),
            policies=policies,
            announce=self._keeper.announce,
            newest=first,
            consume=partial(resources.database.consume, pipeline=self._pipeline),
            evaluation=Evaluation(
                resources.tasks,
                recipe_of(resources.swarm.run).model.parameters,
                checkpoints,
                resources.evaluator,
                resources.events,
                resources.grader,
            ),
            events=resources.events,
            timeline=desk.timeline,
        )
