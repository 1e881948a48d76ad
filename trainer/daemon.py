"""`intellect-trainer start`: define the run, put its parts together, and see it to its end."""

import asyncio
import logging
import secrets
import shutil
import time
from collections.abc import Coroutine
from contextlib import AsyncExitStack
from typing import TYPE_CHECKING, Any

from node.child import Child
from node.concurrency import background
from node.files import export_folder
from node.joining import Joining
from node.network import Network, open_network
from node.protocol.envelope import Key
from node.protocol.fields import Blob, encode, short
from node.protocol.run import Recipe, Run, Source
from node.protocol.tasks import Index, paginate
from node.roles.membership import Membership
from node.roles.validator import Validator
from node.status import Status
from node.transfer.checkpoints import Checkpoints
from node.transfer.swarm import Swarm
from trainer.config import Config
from trainer.coordinator import Coordinator
from trainer.evaluation import Evaluation
from trainer.events import Events
from trainer.evidence import Archive
from trainer.intake import Intake
from trainer.publisher import Publisher
from trainer.relays import attend_relays
from trainer.tasks.prepare import Tasks, load_problems
from trainer.training import Training

if TYPE_CHECKING:
    from node.compute import Compute
    from trainer.learner import Learner

OWN_VALIDATOR = "own-validator"
# Kept whole beside the base: the newest policy, and those that the validator is still checking.
_SPARE_POLICIES = 3

log = logging.getLogger(__name__)


async def run_trainer(joining: Joining, config: Config, as_json: bool) -> None:
    scratch = joining.home.path / "scratch"
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir()
    async with AsyncExitStack() as stack:
        stack.callback(shutil.rmtree, scratch, ignore_errors=True)
        network = await stack.enter_async_context(open_network(joining))
        problems = await asyncio.to_thread(load_problems, config)
        log.info("loading %s", config.model)
        learner: Learner = stack.enter_context(
            Child("trainer.learner:Learner", config, scratch / "description")
        ).remote
        tasks = await asyncio.to_thread(learner.tokenise, problems)
        swarm = await _define_run(network, config, learner, tasks)
        compute: Compute = stack.enter_context(Child("node.compute:Compute", swarm.recipe)).remote
        await _train(network, swarm, config, tasks, learner, compute, as_json)
    shutil.rmtree(swarm.store.root, ignore_errors=True)


async def _train(
    network: Network,
    swarm: Swarm,
    config: Config,
    tasks: Tasks,
    learner: "Learner",
    compute: "Compute",
    as_json: bool,
) -> None:
    home = network.home
    results = home.path / "results" / short(swarm.id)
    results.mkdir(parents=True)
    events = Events(as_json, results / "metrics.jsonl")
    validator_key = home.load_key("validator-key")
    certified = {*config.pool.validators, validator_key.public}
    intake = Intake(config, swarm.recipe, certified, time.monotonic)
    checkpoints = Checkpoints(swarm, _SPARE_POLICIES)
    # Whatever a worker or validator may still need must stay available.
    publisher = Publisher(swarm, home, checkpoints, keep=config.training.max_staleness + 2)
    keep = config.verification.keep_checkpoints
    archive = Archive(results / "evidence", keep, swarm, home.key, intake, checkpoints, events)
    coordinator = Coordinator(swarm, home.key, intake, publisher, archive.slashes.put_nowait)
    evaluation = Evaluation(tasks, checkpoints, compute, events)
    scratch = home.path / "scratch"
    training = Training(
        config, swarm, learner, coordinator, checkpoints, publisher, evaluation, events, scratch
    )
    await training.publish_first()

    network.server.answer = coordinator.answer
    events.ready(network.dht.address, swarm.id)
    await network.dht.join_patiently(network.joining.bootstraps, log.info)
    work: list[Coroutine[Any, Any, None]] = [
        coordinator.keep_head_current(),
        checkpoints.keep_up(),
        archive.run(),
        attend_relays(swarm, coordinator.answer),
    ]
    if config.pool.own_validator:
        work.append(_validate(network, swarm, validator_key, coordinator, checkpoints, compute))
    async with network.serve(swarm, ("trainer",)), background(*work):
        reason = "the trainer stopped"
        try:
            reason = await training.run()
            await archive.slashes.join()
        finally:
            coordinator.finish(reason)
            newest, model = swarm.head.newest, results / "model"
            await asyncio.to_thread(export_folder, swarm.store.folder(newest.manifest), model)
            events.finished(newest.step, reason, model, intake.pool)
            async with background(network.announce_head(swarm)):
                await network.linger()


async def _define_run(network: Network, config: Config, learner: "Learner", tasks: Tasks) -> Swarm:
    log.info("%d tasks to train on, %d held out", len(tasks.training), len(tasks.held_out))
    if tasks.too_long:
        log.warning("left out %d tasks whose prompts are too long for the model", tasks.too_long)
    blobs, pages, first = [], [], 0
    for page in paginate(tasks.training):
        blobs.append(encode(page))
        pages.append((first, Blob.of(blobs[-1])))
        first += len(page.tasks)
    blobs.append(encode(Index(tuple(pages))))
    source = Source(tasks.reward, weight=first, count=first, index=Blob.of(blobs[-1]))
    longest = max(len(task.prompt) for task in (*tasks.training, *tasks.held_out))
    recipe = Recipe(*await asyncio.to_thread(learner.describe), tasks.sampling, (source,), longest)
    run = Run(config.name, secrets.token_hex(32), recipe, config.pool.members_only)
    swarm = await network.open_swarm(network.home.key.sign(run))
    for blob in blobs:
        swarm.store.put(blob)
    return swarm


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
    logging.getLogger("node.status").setLevel(logging.WARNING)
    sequence = network.home.next_sequence
    member = Membership(swarm, key, sequence, ("validator",), status, coordinator.answer)
    await member.beat()
    async with background(member.keep_beating()):
        await Validator(member, checkpoints, compute).run()
