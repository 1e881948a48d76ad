"""A training step's memory by sequence length, and the share of it that is spent blocked.

    .venv/bin/python benchmarks/learner_step.py memory
    .venv/bin/python benchmarks/learner_step.py blocked

`memory` takes a process for each length, and reports peak RSS above the idle learner, which holds
its weights, reference and moments. Its model is SmolLM2-135M cut to 4 layers, with the whole
vocabulary, so that logits would dominate if they were kept. A group has two samples.

`blocked` runs the trainer's own loop, learner process and publisher on SmolLM2-135M, with every
batch already waiting.
"""

import asyncio
import itertools
import json
import multiprocessing
import os
import random
import shutil
import sys
import tempfile
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace
from typing import cast

import smoke
from msgspec.structs import replace

from node.net.blocklist import Blocklist
from node.net.client import Client
from node.net.contact import Contact
from node.net.uploads import Uploads
from node.proof.rollouts import Completion, Group
from node.protocol.envelope import Key, Signed
from node.protocol.pool import Invite, Submission
from node.protocol.run import Run, RunId, recipe_of
from node.rewards.capabilities import Capabilities
from node.runtime.child import Child
from node.runtime.home import Home
from node.swarm import Swarm
from node.transfer.store import Store
from trainer.cli.template import DEFAULT_MODEL
from trainer.config_loading import config_from
from trainer.feed import Batch, Feed
from trainer.learning import OwnLearning
from trainer.loop import TrainingLoop
from trainer.metrics.events import Events
from trainer.metrics.timeline import Timeline
from trainer.pool.batches import AcceptedGroup
from trainer.pool.curriculum import Curriculum
from trainer.pool.groups import PendingSubmission
from trainer.publishing.policies import Policies
from trainer.publishing.publisher import build_publisher
from trainer.run.launch import ModelProcess
from trainer.run.resuming import RunOptions, open_run
from trainer.state.commits import Commits
from trainer.state.database import Database

VOCABULARY = smoke.pick(49152, smoke.VOCABULARY)
STEPS = smoke.pick(6, 2)
RNG = random.Random(0)


def group(length: int, samples: int = 2, slot: int = 0) -> Group:
    completions = [
        Completion(tuple(RNG.choices(range(VOCABULARY), k=length - 8)), ()) for _ in range(samples)
    ]
    return Group(slot, (1,) * 8, tuple(completions), (0.0, 1.0) * (samples // 2))


def config_for(model: str, **training):
    rules = {"groups_per_step": 1, "learning_rate": 1e-6, "save_every": 0} | training
    table = {"model": model, "steps": STEPS, "tasks": {"source": "lookup"}, "training": rules}
    return config_from(table, Path("run.toml"))


def peak_above_idle(folder: str, length: int) -> float:
    from trainer.learner.learner import Learner

    def megabytes(name: str) -> float:
        lines = Path("/proc/self/status").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith(name)) / 1000

    learner = Learner(config_for(folder, micro_batch_tokens=length), Path(folder))
    learner.train([group(16)])
    idle = megabytes("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")
    learner.train([group(length)])
    return megabytes("VmHWM") - idle


def memory(scratch: Path) -> None:
    from node.model.download import find_model

    folder = scratch / "model"
    shutil.copytree(find_model(DEFAULT_MODEL), folder)
    settings = json.loads((folder / "config.json").read_text()) | {"num_hidden_layers": 4}
    (folder / "config.json").write_text(json.dumps(settings))
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # So that freed memory leaves the RSS.
    for length in smoke.pick((512, 2048, 5120), (64,)):
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            peak = pool.apply(peak_above_idle, (str(folder), length))
        print(
            f"{length:5} tokens: {peak:5.0f} MB, {1000 * peak / length:4.0f} kB a token", flush=True
        )


class WaitingBatches(Feed):
    """A feed with no pool behind it, which always has a batch of one random group."""

    def __init__(self, graders: tuple[str, ...]) -> None:
        self.is_interrupted = False
        self._slots = itertools.count()
        invite = Invite("0" * 64, "0" * 64, graders, False)
        record = Key().sign(Submission(0, invite.key, 0, 1, invite.key, invite.rewards))
        self._submission = PendingSubmission(record, invite, b"")

    def interrupt(self) -> None:
        self.is_interrupted = True

    async def next_batch(self) -> Batch | None:
        if self.is_interrupted:
            return None
        made = group(64, 8, next(self._slots))
        metrics = {"reward": 0.5, "filtered": 0.0, "accepted_tokens": made.token_count}
        return Batch([AcceptedGroup(self._submission, made)], metrics)


def swarm_without_peers(run: Signed[Run], home: Home, store: Store) -> Swarm:
    offline = cast(Client, SimpleNamespace(may_reach=lambda _: False))
    run_id = RunId(run.digest, home.key.public)
    contact = Contact(run_id, home.key.public, offline, store.root, Blocklist())
    return Swarm(run, contact, Uploads(None), store)


async def blocked(scratch: Path) -> None:
    config = config_for(DEFAULT_MODEL)
    capabilities = Capabilities()
    steps = []
    with Home(scratch) as home, Child(ModelProcess, capabilities, config.seed) as process:
        options = RunOptions(config, capabilities)
        results = open_run(home, options, process.remote.preparer, scratch).results
        recipe = recipe_of(results.run)
        learner = process.remote.learner
        config = replace(config, precision=recipe.precision)
        learner.start(config, results.description, recipe.sampling)

        swarm = swarm_without_peers(results.run, home, Store(scratch / "store"))
        checkpoints = swarm.new_checkpoints(spare=1)
        publisher = build_publisher(home, swarm, checkpoints)
        database = Database(results.database)
        policies = Policies(
            learner=process,
            publisher=publisher,
            checkpoints=checkpoints,
            catalog=swarm.catalog,
            database=database,
            curriculum=Curriculum(results.run, 1.0),
            size=2 * recipe.trained_parameters,
            scratch=scratch,
        )
        first = await policies.first(learner.publish)
        publisher.announce()

        learning = OwnLearning(
            config=config,
            run=results.run,
            take_step=lambda _, __, *batch: asyncio.to_thread(learner.step, *batch),
            consume=lambda *_: None,
            policies=policies,
            commits=Commits(results, database, learner.save, recipe.trained_parameters),
            timeline=Timeline(),
        )
        await TrainingLoop(
            config=config,
            first=first,
            feed=WaitingBatches(results.run.body.graders),
            learning=learning,
            announce=lambda _: publisher.announce(),
            step_log=Events(False, results.metrics, track=steps.append),
        ).run()
    shares = [step["blocked"] + step["idle"] for step in steps]
    print(f"blocked: {fmean(shares):.1%} of a step on average, {max(shares):.1%} at most")


if __name__ == "__main__":
    parts = ["blocked", "memory"] if smoke.IS_ON else [sys.argv[1]]
    for part in parts:
        with tempfile.TemporaryDirectory() as scratch:
            if part == "memory":
                memory(Path(scratch))
            else:
                asyncio.run(blocked(Path(scratch)))
