"""`intellect-trainer start`: define or resume the run, join its parts, and see it to its end."""

import asyncio
import logging
import shutil
import time
from collections.abc import AsyncIterator, Coroutine
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from node.network import Network, open_network
from node.protocol.envelope import Key
from node.rewards.abilities import Abilities
from node.roles.ledger_copy import LedgerCopy
from node.roles.membership import Membership
from node.roles.validator import Validator
from node.runtime.child import Child, ChildFailed
from node.runtime.concurrency import background
from node.runtime.files import export_folder
from node.runtime.status import Status
from node.settings import Joining
from node.transfer.blobs import Swarm
from node.transfer.checkpoints import Checkpoints
from node.transfer.store import Store
from trainer.calls.control import Control, open_control
from trainer.calls.relays import join_as_owner
from trainer.config import Config
from trainer.dashboard.board import Board
from trainer.loop import Training
from trainer.metrics.evaluation import Evaluation
from trainer.metrics.events import Events
from trainer.pool.views import describe_member
from trainer.publishing.heads import Coordinator
from trainer.publishing.policies import Policies
from trainer.publishing.publisher import Publisher
from trainer.rollouts.intake import Intake
from trainer.state.database import Ledger
from trainer.state.evidence import Archive
from trainer.state.results import Results, open_results

if TYPE_CHECKING:
    from node.compute.checker import Compute
    from trainer.learner.rank0 import Leader
    from trainer.metrics.tracker import Tracker

OWN_VALIDATOR = "own-validator"
# Kept whole beside the base: the newest policy, and those that the validator is still checking.
_SPARE_POLICIES = 3

log = logging.getLogger(__name__)


async def run_trainer(
    joining: Joining, config: Config, abilities: Abilities, fresh: bool, as_json: bool
) -> None:
    home, scratch = joining.home, joining.home.path / "scratch"
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir()
    async with AsyncExitStack() as stack:
        stack.callback(shutil.rmtree, scratch, ignore_errors=True)
        network = await stack.enter_async_context(open_network(joining))
        log.info("loading %s", config.model)
        learner: Child[Leader] = Child("trainer.learner.rank0:Leader", config, abilities, restarts=False)
        stack.enter_context(learner)
        description, pages = scratch / "description", scratch / "pages"
        recipe, tasks = await asyncio.to_thread(learner.remote.prepare, description, pages)
        for line in tasks.summary():
            log.info("%s", line)

        results = open_results(home, config, recipe, description, fresh)
        swarm = await network.open_swarm(results.run)
        await asyncio.to_thread(_take_pages, pages, swarm.store)
        compute: Compute = stack.enter_context(
            Child("node.compute.checker:Compute", swarm.recipe, None, abilities)
        ).remote
        ledger = stack.enter_context(closing(Ledger(results.ledger)))
        saved = results.state(ledger.progress.saved) if ledger.progress.saved else None
        await asyncio.to_thread(learner.remote.start, results.description, saved)

        checkpoints = Checkpoints(swarm, _SPARE_POLICIES)
        # Whatever a worker or validator may still need must stay available.
        publisher = Publisher(swarm, home, checkpoints, keep=config.training.max_staleness + 2)
        policies = Policies(swarm, learner, checkpoints, publisher, ledger, scratch)
        events = Events(as_json, results.folder / "metrics.jsonl", ledger.progress.saved)
        if config.metrics.wandb != "off":
            await stack.enter_async_context(_tracking(config, results, events))
        evaluation = Evaluation(tasks, checkpoints, compute, events)
        await _train(network, config, results, policies, compute, evaluation, events)
    shutil.rmtree(swarm.store.root, ignore_errors=True)


async def _train(
    network: Network,
    config: Config,
    results: Results,
    policies: Policies,
    compute: "Compute",
    evaluation: Evaluation,
    events: Events,
) -> None:
    swarm, checkpoints, ledger = policies.swarm, policies.checkpoints, policies.ledger
    key, validator_key = network.home.key, network.home.load_key("validator-key")
    certified = {*config.pool.validators, validator_key.public}
    intake = Intake(config, swarm.recipe, certified, time.monotonic, ledger.progress.saved)
    ledger.restore(intake.pool, intake.slots)
    keep = config.verification.keep_checkpoints
    archive = Archive(results.folder / "evidence", keep, swarm, key, intake, checkpoints, events)
    on_slash = archive.slashes.put_nowait
    coordinator = Coordinator(swarm, key, intake, policies.publisher, ledger, on_slash)
    training = Training(config, results, policies, coordinator, intake.pool, evaluation, events)
    coordinator.announce(await policies.first())

    network.server.answer = coordinator.answer
    board = Board(config.steps, swarm, coordinator, intake, events, results.description)
    board.show_on(network.monitor)
    control, copy = Control(swarm.id, coordinator, intake), LedgerCopy(network.home.path, swarm)
    async with open_control(network.home.path, control):
        events.ready(network.dht.address, swarm.id, ledger.progress.saved, network.monitor.url)
        relays = await join_as_owner(network, swarm, intake.pool, coordinator.answer)
        coordinator.count_relays = lambda: len(relays.attached)
        work: list[Coroutine[Any, Any, None]] = [
            coordinator.keep_head_current(),
            checkpoints.keep_up(),
            archive.run(),
            relays.attend(),
            copy.follow(),
        ]
        if config.pool.own_validator:
            work.append(_validate(network, swarm, validator_key, coordinator, checkpoints, compute))
        async with network.serve(swarm, ("trainer",)), background(*work):
            reason = await training.run()
            await archive.slashes.join()
            newest, model = swarm.head.newest, results.folder / "model"
            async with checkpoints.use(newest.manifest) as folder:
                await asyncio.to_thread(export_folder, folder, model)
            coordinator.finish(reason)
            await copy.catch_up()
            board.save(results.folder / "dashboard.html")
            nodes = [describe_member(intake, each) for each in intake.pool.members]
            events.finished(newest.step, reason, model, nodes)
            async with background(network.announce_head(swarm)):
                await network.linger()


def _take_pages(folder: Path, store: Store) -> None:
    for path in folder.iterdir():
        store.put(path.read_bytes())
        path.unlink()


@asynccontextmanager
async def _tracking(config: Config, results: Results, events: Events) -> AsyncIterator[None]:
    """Metrics go to W&B from a queue, so that neither its delay nor its failure stops the run."""
    queue: asyncio.Queue[dict[str, float]] = asyncio.Queue()
    events.track = queue.put_nowait
    arguments = (config.metrics, config.name, results.run.digest, results.folder)
    child: Child[Tracker] = Child("trainer.metrics.tracker:Tracker", *arguments, timeout=60)

    async def send() -> None:
        while True:
            try:
                await asyncio.to_thread(child.remote.log, await queue.get())
            except ChildFailed as error:
                log.warning("cannot log to W&B: %s", error)
            queue.task_done()

    with child:
        async with background(send()):
            yield
            with suppress(ChildFailed, TimeoutError):
                async with asyncio.timeout(60):
                    await queue.join()
                await asyncio.to_thread(child.remote.finish)


async def _validate(
    network: Network,
    swarm: Swarm,
    key: Key,
    coordinator: Coordinator,
    checkpoints: Checkpoints,
    compute: "Compute",
) -> None:
    """The validator role, as any node runs it, but on the trainer's own copy of each policy."""
    status = Status(key.public, OWN_VALIDATOR)
    logging.getLogger("node.runtime.status").setLevel(logging.WARNING)
    sequence = network.home.next_sequence
    rewards = tuple(dict.fromkeys(source.reward for source in swarm.recipe.sources))
    member = Membership(swarm, key, sequence, ("validator",), status, coordinator.answer, rewards)
    await member.beat()
    async with background(member.keep_beating()):
        await Validator(member, checkpoints, compute).run()
