"""What a run holds open: its sockets, its files and its children."""

import asyncio
import logging
import shutil
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace as replace_field

from node.compute.launch import Compute, start_compute
from node.engines.choice import EngineChoice
from node.errors import UserError
from node.model.hub import split_revision
from node.network import Network, open_network
from node.protocol.envelope import Signed
from node.protocol.fields import short
from node.protocol.peer import Role
from node.protocol.run import Head, Recipe, recipe_of
from node.protocol.thresholds import Thresholds
from node.roles.machine import memory_to_generate
from node.runtime.child import Child
from node.runtime.home import Home
from node.runtime.status import Status
from node.settings import Settings
from node.swarm import Swarm
from node.transfer.store import Store
from trainer.config import Config
from trainer.grading import OwnerGrader, open_grader
from trainer.learner.launch import start_rank0
from trainer.metrics.events import Events
from trainer.metrics.tracker import open_tracking
from trainer.publishing.succession import final_heads
from trainer.run.provenance import save_provenance
from trainer.run.resuming import OpenedRun, RunOptions, open_run
from trainer.run.thresholds import PROFILED, find_thresholds
from trainer.service.own_members import OwnMember
from trainer.state.database import Database, saved_step
from trainer.state.results import Results, find_results, stored_results
from trainer.tasks.prepared import Tasks

if TYPE_CHECKING:
    from trainer.learner.rank0 import Rank0

# The learner comes first.
_WORKERS_NICE = 10

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class StartOptions:
    """What the owner has asked for. `local` is the number of workers on this machine."""

    run: RunOptions
    engine: EngineChoice
    local: int
    as_json: bool


@dataclass(frozen=True)
class Resources:
    #: As it is meant for this run, with the revision of its model.
    config: Config
    network: Network
    swarm: Swarm
    results: Results
    database: Database
    events: Events
    tasks: Tasks
    thresholds: Thresholds
    learner: "Child[Rank0]"
    validator: OwnMember
    workers: list[OwnMember]
    evaluator: Child[Compute]
    scratch: Path
    #: If the owner grades.
    grader: OwnerGrader | None
    #: The last heads of the home's other runs.
    final_heads: list[Signed[Head]]


@asynccontextmanager
async def open_resources(settings: Settings, start: StartOptions) -> AsyncIterator[Resources]:
    home, scratch = settings.home, settings.home.path / "scratch"
    config, capabilities = start.run.config, start.run.capabilities
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir()
    async with AsyncExitStack() as stack:
        stack.callback(shutil.rmtree, scratch, ignore_errors=True)
        network = await stack.enter_async_context(open_network(settings))
        home.remember_port(network.dht.port)

        log.info("loading %s", config.model)
        learner = stack.enter_context(Child(start_rank0, config, capabilities, restarts=False))
        opened = await asyncio.to_thread(_open_run, home, start.run, learner.remote, scratch)
        config, results, tasks = opened.config, opened.results, opened.tasks
        recipe, grader = recipe_of(results.run), None
        for line in tasks.summary():
            log.info("%s", line)
        if tasks.answers:
            grading = open_grader(
                config,
                capabilities,
                results.run,
                results.description,
                results.answers,
                tasks.answers,
            )
            grader = await stack.enter_async_context(grading)

        choices = await asyncio.to_thread(_share_memory, start, learner.remote, results, tasks)
        prompts = [task.prompt for _, task in tasks.held_out]
        begun = replace_field(config, model=str(results.start)) if results.continues else config
        name = split_revision(config.model)[0]
        calibrated = replace_field(config, model=name) if name in PROFILED else begun
        thresholds = await find_thresholds(calibrated, results, start.engine, prompts)
        swarm = await network.open_swarm(results.run)
        await asyncio.to_thread(_take_pages, results.pages, swarm.store)

        def compute(choice: EngineChoice, generates: bool = False) -> Child[Compute]:
            arguments, nice = (recipe, choice, capabilities), _WORKERS_NICE * generates
            return stack.enter_context(Child(start_compute, *arguments, nice=nice, spins=generates))

        def member(name: str, file: str, role: Role, choice: EngineChoice) -> OwnMember:
            key, child = home.load_key(file), compute(choice, role == "inference")
            return OwnMember(key, Status(key.public, name, roles=(role,)), child)

        # Apart, so that no job waits for an evaluation, which may take as long as a step.
        validator = member("own-validator", "validator-key", "validator", choices[0])
        evaluator = compute(choices[1])
        workers = [
            member(f"local-{n}", f"local-{n}-key", "inference", choices[2])
            for n in range(1, start.local + 1)
        ]
        database = stack.enter_context(closing(Database(results.database)))
        step = database.progress.saved
        saved = results.state(step) if step else None
        starting = (results.description, saved, recipe, results.lora_spec, begun.model)
        await asyncio.to_thread(learner.remote.start, *starting)

        save_provenance(results, config, capabilities, step)
        opened.has_started(home, step)
        others = [each for each in stored_results(home.path) if each.folder != results.folder]
        tracking = open_tracking(config.metrics, config.name, results.run.digest, results.folder)
        track = await stack.enter_async_context(tracking)
        yield Resources(
            config,
            network,
            swarm,
            results,
            database,
            Events(start.as_json, results.metrics, step, track),
            tasks,
            thresholds,
            learner,
            validator,
            workers,
            evaluator,
            scratch,
            grader,
            final_heads(home, others, results.run.digest),
        )


def _open_run(home: Home, run: RunOptions, learner: "Rank0", scratch: Path) -> OpenedRun:
    """It says which run this is, and makes the weights that a continued one starts from."""
    opened = open_run(home, run, learner, scratch)
    log.log(logging.WARNING if opened.is_notable else logging.INFO, "%s", opened.news)
    results = opened.results
    if results.continues and not results.start.exists():
        source = find_results(home.path, results.continues)
        step = saved_step(source.database)
        log.info("starting from step %d of run %s", step, short(source.run.digest))
        learner.export_state(
            source.state(step), source.description, results.start, source.lora_spec
        )
    return opened


def _share_memory(
    start: StartOptions, learner: "Rank0", results: Results, tasks: Tasks
) -> tuple[EngineChoice, EngineChoice, EngineChoice]:
    """For the validator, the evaluation, and each local worker."""
    recipe, engine = recipe_of(results.run), start.engine
    if results.only_generates:
        return engine, engine, engine
    fitting = (recipe, engine, bool(tasks.held_out), results.database.exists(), bool(start.local))
    validator, evaluation, spare, is_on_gpu = learner.share_memory(*fitting)
    return validator, evaluation, _choice_of_workers(start, recipe, spare, is_on_gpu)


def _choice_of_workers(
    start: StartOptions, recipe: Recipe, spare: int, is_on_gpu: bool
) -> EngineChoice:
    """On a GPU a worker's cache would take the memory that the learner needs later."""
    if not start.local:
        return start.engine
    each, needed = spare // start.local, memory_to_generate(recipe)
    if each < needed:
        lack = f"a local worker needs about {needed / 1e9:.1f} GB, and {each / 1e9:.1f} are left"
        if is_on_gpu:
            raise UserError(f"{lack}; lower --local, or start nodes on other cards or machines")
        log.warning("%s", lack)
    limit = min(each, start.engine.max_memory or each)
    return replace(start.engine, max_memory=limit) if is_on_gpu else start.engine


def _take_pages(folder: Path, store: Store) -> None:
    for path in folder.iterdir():
        store.put(path.read_bytes())
