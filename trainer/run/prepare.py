"""From what the owner has asked for to a run that is ready to begin. No learner takes part."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import structs

from node.engines.choice import EngineChoice
from node.errors import UserError
from node.model.hub import split_revision
from node.protocol.fields import short
from node.protocol.run import Recipe, RunMemory, recipe_of
from node.protocol.thresholds import Thresholds
from node.runtime.home import Home
from trainer.config import TINY_MODEL
from trainer.grading import OwnerGrader, open_grader
from trainer.run.resuming import OpenedRun, RunOptions, open_run
from trainer.run.thresholds import PROFILED, find_thresholds
from trainer.state.database import saved_step
from trainer.state.results import Results, find_results

if TYPE_CHECKING:
    from trainer.run.preparer import Preparer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Engines:
    """How each of the trainer's compute processes runs the model. `workers` has one for each."""

    validator: EngineChoice
    evaluation: EngineChoice
    workers: list[EngineChoice]


@dataclass(frozen=True)
class PreparedRun(OpenedRun):
    """A run whose folder is complete, and that is known to fit this machine."""

    #: The config's model, or else the weights of the run that this one continues.
    starting_model: str
    thresholds: Thresholds
    #: What a node needs, and how this machine's own processes get theirs.
    memory: RunMemory
    engines: Engines
    #: If the owner grades.
    grader: OwnerGrader | None

    @property
    def recipe(self) -> Recipe:
        return recipe_of(self.results.run)


@asynccontextmanager
async def prepare_run(
    home: Home,
    options: RunOptions,
    engine: EngineChoice,
    local_workers: int,
    preparer: "Preparer",
    scratch: Path,
) -> AsyncIterator[PreparedRun]:
    """Find or begin the run. What is quick to refuse is tried before what takes minutes."""
    opened = await asyncio.to_thread(open_run, home, options, preparer, scratch)
    config, results, tasks = opened.config, opened.results, opened.tasks
    log.log(logging.WARNING if opened.is_notable else logging.INFO, "%s", opened.news)
    starting_model = config.model
    if results.continues:
        await asyncio.to_thread(_write_start, home, results, preparer)
        starting_model = str(results.start)
    for line in tasks.summary():
        log.info("%s", line)

    async with AsyncExitStack() as stack:
        grader = None
        if tasks.answers:
            grading = open_grader(
                config,
                options.capabilities,
                results.run,
                results.description,
                results.answers,
                tasks.answers,
            )
            grader = await stack.enter_async_context(grading)
        memory = await asyncio.to_thread(
            preparer.node_memory, results.description, recipe_of(results.run)
        )
        engines = await asyncio.to_thread(
            _choose_engines, opened, memory, engine, local_workers, preparer
        )
        thresholds = await _thresholds_of(opened, starting_model, engine, preparer, scratch)
        lora_spec = results.lora_spec
        if lora_spec and not lora_spec.base.exists():
            await asyncio.to_thread(
                preparer.write_base, starting_model, results.description, lora_spec
            )
        yield PreparedRun(
            **vars(opened),
            starting_model=starting_model,
            thresholds=thresholds,
            memory=memory,
            engines=engines,
            grader=grader,
        )


def _write_start(home: Home, results: Results, preparer: "Preparer") -> None:
    """Make the weights that a continued run starts from, unless it has them."""
    if results.start.exists():
        return
    source = find_results(home.path, results.continues)
    step = saved_step(source.database)
    log.info("starting from step %d of run %s", step, short(source.run.digest))
    preparer.write_saved_state(
        source.state(step), source.description, results.start, source.lora_spec
    )


async def _thresholds_of(
    opened: OpenedRun, model: str, engine: EngineChoice, preparer: "Preparer", scratch: Path
) -> Thresholds:
    device = await asyncio.to_thread(preparer.kind_of_device, engine.device)
    name, _ = split_revision(opened.config.model)
    if name in PROFILED and device == "cpu":
        model = name
    elif model == TINY_MODEL:  # It has no folder to be calibrated from.
        folder = scratch / "calibrated"
        await asyncio.to_thread(preparer.write_model, model, opened.results.description, folder)
        model = str(folder)
    config = structs.replace(opened.config, model=model)
    prompts = [task.prompt for _, task in opened.tasks.held_out]
    return await find_thresholds(config, opened.results, engine, prompts, device)


def _choose_engines(
    opened: OpenedRun,
    memory: RunMemory,
    engine: EngineChoice,
    local_workers: int,
    preparer: "Preparer",
) -> Engines:
    results = opened.results
    if results.only_generates:
        return Engines(_for_checking(engine), engine, [engine] * local_workers)
    recipe = recipe_of(results.run)
    evaluates = bool(opened.tasks.held_out)
    has_run = results.database.exists()
    shares = preparer.share_memory(
        opened.config, recipe, engine, evaluates, has_run, local_workers > 0
    )
    if local_workers:
        each = shares.spare // local_workers
        needed = memory.on(shares.is_on_gpu).generating
        engine = _engine_of_worker(engine, each, needed, shares.is_on_gpu)
    return Engines(_for_checking(shares.validator), shares.evaluation, [engine] * local_workers)


def _for_checking(engine: EngineChoice) -> EngineChoice:
    return replace(engine, name="torch")


def _engine_of_worker(
    engine: EngineChoice, spare: int, needed: int, is_on_gpu: bool
) -> EngineChoice:
    """On a GPU it gets only what is spare, or its cache would take what the learner needs later."""
    if spare < needed:
        lack = f"a local worker needs about {needed / 1e9:.1f} GB, and {spare / 1e9:.1f} are left"
        if is_on_gpu:
            raise UserError(f"{lack}; lower --local, or start nodes on other cards or machines")
        log.warning("%s", lack)
    if not is_on_gpu:
        return engine
    return replace(engine, max_memory=min(spare, engine.max_memory or spare))
