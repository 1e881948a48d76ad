"""`intellect-trainer start`: prepare the run, start its processes, and train until it ends."""

import asyncio
import logging
import shutil
from collections.abc import Iterator
from contextlib import AsyncExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from msgspec.structs import replace

from node.engines.choice import EngineChoice
from node.errors import GaveUp
from node.network import open_network
from node.runtime.child import Child
from node.runtime.status import Status
from node.settings import Settings
from node.transfer.store import Store
from trainer.children import start_children
from trainer.dashboard.news import standing_pages
from trainer.diagnosis.bulletin import Bulletin, telling
from trainer.metrics.events import Events
from trainer.metrics.tracker import open_tracking
from trainer.publishing.succession import final_heads
from trainer.run.launch import ModelProcess
from trainer.run.prepare import PreparedRun, prepare_run
from trainer.run.provenance import save_provenance
from trainer.run.resuming import RunOptions
from trainer.serving import serve_run
from trainer.state.database import Database
from trainer.state.results import stored_results
from trainer.state.tickets import Tickets

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class StartOptions:
    """What the owner has asked for. `local` is the number of workers on this machine."""

    run: RunOptions
    engine: EngineChoice
    local: int
    as_json: bool


async def run_trainer(settings: Settings, start: StartOptions) -> None:
    home, options = settings.home, start.run
    async with AsyncExitStack() as stack:
        enter, enter_async = stack.enter_context, stack.enter_async_context
        scratch = enter(_emptied(home.path / "scratch"))
        name = options.config.name
        bulletin = Bulletin(Status(home.key.public, name, run_name=name, roles=("trainer",)))
        network = await enter_async(open_network(settings, pages=standing_pages(bulletin)))
        home.remember_port(network.dht.port)
        home.remember_dashboard_port(urlsplit(network.monitor.url).port or 0)
        bulletin.status.monitor = network.monitor.url
        await enter_async(telling(bulletin, home.path))

        log.info("loading %s; the dashboard is at %s", options.config.model, network.monitor.url)
        arguments = (options.capabilities, options.config.seed)
        process = enter(Child(ModelProcess, *arguments, restarts=False, spins=start.local > 0))
        bulletin.learners_crash = lambda: process.crash
        preparer = process.remote.preparer
        run = await enter_async(
            prepare_run(home, options, start.engine, start.local, preparer, scratch)
        )
        config, results = run.config, run.results
        bulletin.status.run = results.run.digest
        swarm = await network.open_swarm(results.run)
        await asyncio.to_thread(_serve_pages, results.pages, swarm.store)

        children = enter(
            start_children(home, run.recipe, run.engines, options.capabilities, process)
        )
        database = enter(closing(Database(results.database)))
        step = database.progress.saved
        if not results.only_generates:
            await asyncio.to_thread(_start_learner, process.remote, run, step)
        save_provenance(results, config, options.capabilities, step)
        run.note_start(home, step)

        track = await enter_async(
            open_tracking(config.metrics, config.name, results.run.digest, results.folder)
        )
        events = Events(start.as_json, results.metrics, step, track)
        tickets = enter(closing(Tickets(home.path, home.key.public)))
        earlier = [each for each in stored_results(home.path) if each.folder != results.folder]
        ended_heads = final_heads(home, earlier, results.run.digest)
        ending = await serve_run(
            run=run,
            network=network,
            swarm=swarm,
            process=process,
            children=children,
            database=database,
            tickets=tickets,
            events=events,
            bulletin=bulletin,
            scratch=scratch,
            capabilities=options.capabilities,
            ended_heads=ended_heads,
        )
    shutil.rmtree(swarm.store.root, ignore_errors=True)
    if ending.failure:
        raise GaveUp(ending.failure)


def _start_learner(process: ModelProcess, run: PreparedRun, step: int) -> None:
    """Load the weights of this step, in the run's precision, which `auto` here need not be."""
    results, recipe = run.results, run.recipe
    training = replace(run.config.training, micro_batch_tokens=run.pass_tokens)
    config = replace(
        run.config, precision=recipe.precision, model=run.starting_model, training=training
    )
    saved = results.state(step) if step else None
    process.start(config, results.description, recipe, run.engines, results.lora_spec, saved)


def _serve_pages(folder: Path, store: Store) -> None:
    for path in folder.iterdir():
        store.put(path.read_bytes())


@contextmanager
def _emptied(folder: Path) -> Iterator[Path]:
    """A folder that is empty at the start of the block, and gone after it."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
