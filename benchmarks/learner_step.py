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

from node.net.blocklist import Blocklist
from node.net.contact import Contact
from node.proof.rollouts import Completion, Group
from node.protocol.envelope import Key
from node.protocol.pool import Invite, Submission
from node.protocol.run import RunId
from node.rewards.capabilities import Capabilities
from node.runtime.child import Child
from node.runtime.home import Home
from node.swarm import Swarm
from node.transfer.store import Store
from trainer.cli.template import DEFAULT_MODEL
from trainer.config import config_from
from trainer.learner.launch import start_rank0
from trainer.loop import Training
from trainer.metrics.events import Events
from trainer.metrics.timeline import Timeline
from trainer.pool.batches import AcceptedGroup
from trainer.pool.curriculum import Curriculum
from trainer.pool.groups import PendingSubmission
from trainer.publishing.policies import Policies
from trainer.publishing.publisher import build_publisher
from trainer.run.resuming import RunOptions, open_run
from trainer.state.database import Database

RNG = random.Random(0)


def group(length: int, samples: int = 2, slot: int = 0) -> Group:
    completions = [
        Completion(tuple(RNG.choices(range(49152), k=length - 8)), ()) for _ in range(samples)
    ]
    return Group(slot, (1,) * 8, tuple(completions), (0.0, 1.0) * (samples // 2))


def config_for(model: str, **training):
    rules = {"groups_per_step": 1, "learning_rate": 1e-6, "save_every": 0} | training
    table = {"model": model, "steps": 6, "tasks": {"source": "lookup"}, "training": rules}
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

    shutil.copytree(find_model(DEFAULT_MODEL), folder := scratch / "model")
    settings = json.loads((folder / "config.json").read_text()) | {"num_hidden_layers": 4}
    (folder / "config.json").write_text(json.dumps(settings))
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # So that freed memory leaves the RSS.
    for length in (512, 2048, 5120):
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            peak = pool.apply(peak_above_idle, (str(folder), length))
        print(
            f"{length:5} tokens: {peak:5.0f} MB, {1000 * peak / length:4.0f} kB a token", flush=True
        )


async def blocked(scratch: Path) -> None:
    config, slots = config_for(DEFAULT_MODEL), iter(range(1000))
    invite = Invite("0" * 64, "0" * 64, ("number",), False)

    submission = PendingSubmission(
        Key().sign(Submission(0, invite.key, 0, 1, invite.key, ())), invite, b""
    )

    async def next_batch():
        batch = [AcceptedGroup(submission, "", group(64, 8, next(slots)))]
        return batch, {"reward": 0.5, "filtered": 0.0}

    with Home(scratch) as home, Child(start_rank0, config, Capabilities()) as learner:
        results = open_run(
            home, RunOptions(config, Capabilities()), learner.remote, scratch
        ).results
        recipe = results.run.body.recipe
        learner.remote.start(results.description, None, results.run.body.recipe)
        run, store = RunId(results.run.digest, home.key.public), Store(scratch / "store")
        offline = SimpleNamespace(may_reach=lambda _: False)
        contact = Contact(run, home.key.public, offline, store.root, Blocklist())
        swarm = Swarm(results.run, contact, None, store)
        publisher = build_publisher(home, swarm, checkpoints := swarm.new_checkpoints(spare=1))
        database, size = Database(results.database), 2 * recipe.model.parameters
        parts = (swarm.catalog, database, Curriculum(results.run, 1.0))
        policies = Policies(learner, publisher, checkpoints, *parts, size, scratch)
        first, steps = await policies.first(), []
        publisher.announce()
        await Training(
            config=config,
            results=results,
            database=database,
            learner=learner.remote,
            feed=SimpleNamespace(next_batch=next_batch, is_interrupted=False),
            policies=policies,
            announce=lambda _: publisher.announce(),
            newest=first,
            consume=lambda *_: None,
            evaluation=SimpleNamespace(is_busy=True, of=lambda _: asyncio.sleep(0)),
            events=Events(False, results.metrics, track=steps.append),
            timeline=Timeline(),
        ).run()
    shares = [step["blocked"] + step["idle"] for step in steps]
    print(f"blocked: {fmean(shares):.1%} of a step on average, {max(shares):.1%} at most")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        memory(Path(scratch)) if sys.argv[1] == "memory" else asyncio.run(blocked(Path(scratch)))
