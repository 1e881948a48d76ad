"""From what the owner has asked for to a run that is ready to begin. No learner takes part."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import structs

from node.engines.choice import EngineChoice
from node.model.hub import split_revision
from node.model.precision import TINY_MODEL
from node.protocol.fields import short
from node.protocol.run import Recipe, RunMemory, recipe_of
from node.protocol.thresholds import Thresholds
from node.runtime.home import Home
from trainer.grading import OwnerGrader, open_grader
from trainer.run.engines import Engines
from trainer.run.output import check_output
from trainer.run.resuming import OpenedRun, RunOptions, open_run
from trainer.run.thresholds import find_thresholds, has_profile, known_thresholds
from trainer.state.database import saved_step
from trainer.state.results import Results, find_results

if TYPE_CHECKING:
    from trainer.run.preparer import Preparer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PreparedRun(OpenedRun):
    """A run whose folder is complete, and that is known to fit this machine."""

    #: The config's model, or else the weights of the run that this one continues.
    starting_model: str
    thresholds: Thresholds
    #: What a node needs, and how this machine's own processes get theirs.
    memory: RunMemory
    engines: Engines
    #: The config's `micro_batch_tokens`, or less where that would not fit.
    pass_tokens: int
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
    check_output(options.config)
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
        engines, pass_tokens = await asyncio.to_thread(
            _share_memory, opened, engine, local_workers, preparer
        )
        if lora_spec := results.lora_spec:
            if lora_spec.quantised and not lora_spec.quantised.exists():
                log.info("quantising the base to 4 bits, which is done only once")
            await asyncio.to_thread(
                preparer.write_base, starting_model, results.description, lora_spec
            )
        # With nobody to check, a calibration is only of use to see whether fp16 overflows.
        if options.is_alone and recipe_of(results.run).precision != "fp16":
            thresholds = known_thresholds(config, results)
        else:
            thresholds = await _thresholds_of(opened, starting_model, engine, preparer, scratch)
        yield PreparedRun(
            **vars(opened),
            starting_model=starting_model,
            thresholds=thresholds,
            memory=memory,
            engines=engines,
            pass_tokens=pass_tokens,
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
    folder = scratch / "calibrated"
    if has_profile(name, opened.tasks.sampling, device):
        model = name
    elif lora_spec := opened.results.lora_spec:
        await asyncio.to_thread(preparer.write_stand_in, lora_spec, folder)
        model = str(folder)
    elif model == TINY_MODEL:  # It has no folder to be calibrated from.
        await asyncio.to_thread(preparer.write_model, model, opened.results.description, folder)
        model = str(folder)
    config = structs.replace(opened.config, model=model)
    prompts = [task.prompt for _, task in opened.tasks.held_out]
    return await find_thresholds(config, opened.results, engine, prompts, device)


def _share_memory(
    opened: OpenedRun, engine: EngineChoice, local: int, preparer: "Preparer"
) -> tuple[Engines, int]:
    config, results = opened.config, opened.results
    if results.only_generates:
        return Engines.arrange(engine, local, is_with_learner=False), 0
    evaluates = bool(opened.tasks.held_out)
    has_run = results.database.exists()
    return preparer.share_memory(config, recipe_of(results.run), engine, evaluates, has_run, local)
