"""A validator under --max-memory, beside one that holds the model whole.

    .venv/bin/python benchmarks/validator_memory.py [--layers 32] [--groups 2] [--tokens 128]

The model is a random one in bf16, with SmolLM2-1.7B's shapes but 32 layers: 4.5 GB. The limit is a
third of that. Each validator is a real `intellect-node start`, which fetches the checkpoint, and
checks and regrades the same honest groups of 8 samples several times. This process stands in for
the owner, since the real one could not train such a model here.

A job is timed by the owner, from handing it out to the verdict. The first is left out, since it
loads the model. Before a `cold` job the checkpoint is dropped from the page cache, as it would be
on a machine that cannot hold it. Memory is the resident size of the daemon and all its children,
from their start: the sum of each one's peak as the kernel recorded it, which misses no spike.

Needs Linux, 6 GB of memory, 10 GB of disk and about 8 minutes. A CPU without bf16 instructions
takes far longer, unless it is given fewer tokens.
"""

import argparse
import asyncio
import json
import os
import secrets
import shutil
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from statistics import median

import psutil
import smoke

from node.cli.options import JoinOptions
from node.compute.launch import start_compute
from node.engines.choice import EngineChoice
from node.network import open_network
from node.proof.rollouts import write_groups
from node.proof.thresholds import PROFILES
from node.protocol.envelope import Key, RunKey, verify
from node.protocol.fields import digest_of
from node.protocol.pool import Heartbeat, Invite, Job, JobEntry, JobRequest, Message, Verdict
from node.protocol.run import Recipe, Run
from node.rewards.capabilities import Capabilities
from node.runtime.child import Child
from node.runtime.concurrency import background
from sim.swarm.processes import open_processes
from trainer.cli.template import DEFAULT_MODEL
from trainer.config import PoolConfig
from trainer.config_loading import config_from
from trainer.pool.membership.commands import Commands
from trainer.pool.membership.members import Pool
from trainer.publishing.publisher import build_publisher
from trainer.service.dispatch import Dispatch, IncomingRpc
from trainer.service.heartbeats import Heartbeats

SHAPES = {
    "hidden_size": smoke.pick(2048, 64),
    "intermediate_size": smoke.pick(8192, 64),
    "num_attention_heads": smoke.pick(32, 2),
    "num_key_value_heads": smoke.pick(32, 2),
}
GROUP_SIZE = 8


def make_run(scratch: Path, options: argparse.Namespace) -> Recipe:
    """Writes the folders `policy` and `pages`."""
    import torch

    from node.model.download import find_model
    from trainer.model.policy_files import write_policy
    from trainer.model.starting_model import StartingModel
    from trainer.tasks.prepare import prepare_tasks
    from trainer.tasks.sources import load_problems

    folder = scratch / "outline"
    shutil.copytree(find_model(options.tokenizer), folder)
    settings = json.loads((folder / "config.json").read_text()) | SHAPES
    settings["num_hidden_layers"] = options.layers
    (folder / "config.json").write_text(json.dumps(settings))
    starting = StartingModel(str(folder))
    model = starting.describe(scratch / "description")
    shapes = {name: each.shape for name, each in starting.outline.named_parameters()}
    torch.manual_seed(0)

    def weight(name: str) -> torch.Tensor:
        return torch.ones(shapes[name]) if "norm" in name else 0.02 * torch.randn(shapes[name])

    write_policy(shapes, weight, scratch / "description", scratch / "policy")
    rows = ({"question": f"What is {n} / 7?", "answer": rf"\frac{{{n}}}{{7}}"} for n in range(99))
    tasks = scratch / "tasks.jsonl"
    tasks.write_text("\n".join(map(json.dumps, rows)))
    table = {
        "model": str(folder),
        "steps": 1,
        "tasks": {"source": str(tasks), "reward": "math", "held_out": 0},
        "sampling": {"group_size": GROUP_SIZE, "max_tokens": options.tokens},
    }
    config = config_from(table, scratch / "run.toml")
    problems = [load_problems(each, 0, Capabilities()) for each in config.tasks.sources]
    found = prepare_tasks(
        config, problems, starting.chat(), starting.context, Capabilities(), scratch / "pages"
    )
    return Recipe(model, "bf16", found.sampling, found.sources, found.longest_prompt)


class StandInOwner:
    """An owner that hands out one job, whenever `time` is called."""

    def __init__(self, key: RunKey, manifest: str, entry: JobEntry, file: bytes) -> None:
        self._key = key
        self._manifest = manifest
        self._entry = entry
        self._file = file
        self._due = asyncio.Queue()
        self._handed = asyncio.Queue()
        self._verdicts = asyncio.Queue()

    async def answer_request(self, rpc: IncomingRpc) -> Message:
        request = verify(rpc.record, JobRequest, self._key.run)
        await asyncio.sleep(0.2)
        if self._due.empty():
            return Message()
        job = Job(request.digest, self._manifest, self._due.get_nowait(), True, (self._entry,))
        self._handed.put_nowait(time.perf_counter())
        return Message((self._key.sign(job).raw,), (self._file,))

    async def answer_verdict(self, rpc: IncomingRpc) -> Message:
        self._verdicts.put_nowait(verify(rpc.record, Verdict, self._key.run).body.findings[0])
        return Message()

    async def time(self):
        self._due.put_nowait(PROFILES["bf16"])
        started = await self._handed.get()
        findings = await self._verdicts.get()
        return time.perf_counter() - started, findings


async def weigh(daemon, peaks: dict[int, int]) -> None:
    """Only a child that lives for under 0.1 s could be missed."""
    root = psutil.Process(daemon.process.pid)
    while daemon.process.returncode is None:
        with suppress(psutil.Error, OSError):
            for each in (root, *root.children(recursive=True)):
                for line in Path(f"/proc/{each.pid}/status").read_text().splitlines():
                    if line.startswith("VmHWM"):
                        peaks[each.pid] = 1024 * int(line.split()[1])
        await asyncio.sleep(0.1)
    raise daemon.failure()


def forget_checkpoints(home: Path) -> None:
    for path in home.rglob("*.safetensors"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


async def measure(
    owner: StandInOwner, scratch: Path, flags: list[str], kinds: list[str], rounds: int
):
    """The seconds of each kind of job, the peak of each process, and the findings of every job."""
    seconds = {kind: [] for kind in kinds}
    peaks = {}
    async with open_processes(scratch, os.cpu_count() or 1) as processes:
        daemon = await processes.start("validator", "node", "start", "--role=validator", *flags)
        async with background(weigh(daemon, peaks)):
            findings = [(await owner.time())[1]]
            for kind in kinds * rounds:
                if kind == "cold":
                    await asyncio.to_thread(forget_checkpoints, daemon.home)
                taken, found = await owner.time()
                seconds[kind].append(taken)
                findings.append(found)
            await asyncio.sleep(0.2)
    shutil.rmtree(daemon.home)
    return seconds, list(peaks.values()), findings


async def compare(scratch: Path, address: str, options: argparse.Namespace) -> None:
    recipe = await asyncio.to_thread(make_run, scratch, options)
    joining = JoinOptions(scratch / "owner", [address], "/ip4/127.0.0.1/tcp/0")
    with joining.open("trainer") as settings:
        async with open_network(settings) as network:
            home = network.home
            run = home.key.sign(Run("memory", secrets.token_hex(32), recipe))
            swarm = await network.open_swarm(run)
            key = RunKey(home.key, run.digest)
            for page in (scratch / "pages").iterdir():
                swarm.store.put(page.read_bytes())
            invite = Invite(Key().public, "0" * 64, run.body.graders, False)
            slots = tuple(range(options.groups))
            assignments = await swarm.new_assignments().of(invite, 0, slots)
            with Child(start_compute, recipe, EngineChoice()) as worker:
                make = worker.remote.generator.make_groups
                groups = await asyncio.to_thread(
                    make, scratch / "policy", assignments, recipe.sampling
                )
            file = write_groups(groups)
            publisher = build_publisher(home, swarm, swarm.new_checkpoints(spare=1), is_public=True)
            manifest = await publisher.add(scratch / "policy", 0)
            publisher.announce()
            owner = StandInOwner(
                key, manifest.digest, JobEntry(invite, 0, slots, digest_of(file)), file
            )
            pool = Pool(run, home.key.seed, (), PoolConfig(public=True), time.monotonic)
            handlers = {
                Heartbeat.KIND: Heartbeats(key, swarm.heads, pool, Commands()).answer,
                JobRequest.KIND: owner.answer_request,
                Verdict.KIND: owner.answer_verdict,
            }
            await network.join(lambda _: None)
            async with network.serve(swarm, ("trainer",), Dispatch(key, handlers).answer):
                size = 2 * recipe.model.parameters / 1e9
                flags = [f"--bootstrap={address}"]
                limit = options.max_memory or int(size / 3 * 1000) / 1000
                tokens = sum(group.token_count for group in groups)
                print(f"A model of {size:.2f} GB, and jobs of {tokens} tokens", flush=True)
                whole = await measure(owner, scratch, flags, ["warm"], options.rounds)
                flags.append(f"--max-memory={limit}")
                limited = await measure(owner, scratch, flags, ["warm", "cold"], options.rounds)
    report(whole, limited, limit)


def report(whole, limited, limit: float) -> None:
    usual = median(whole[0]["warm"])
    for name, (seconds, peaks, _) in {"whole": whole, f"--max-memory {limit}": limited}.items():
        parts = " + ".join(f"{each / 1e9:.2f}" for each in peaks)
        print(f"{name}: {sum(peaks) / 1e9:.2f} GB at most ({parts})")
        for kind, each in seconds.items():
            spread = f"{min(each):.1f} to {max(each):.1f}"
            print(f"  {kind}: {median(each):.1f} s ({spread}), {median(each) / usual:.2f} x")
    first, *others = whole[2] + limited[2]
    if any(each != first for each in others) or {f.judgement for f in first} != {"accepted"}:
        raise SystemExit(f"not every job was accepted with the same statistics: {first}, {others}")
    print("Every group was accepted, with the same statistics in every job.")
    if sum(limited[1]) > limit * 1e9:
        raise SystemExit("the limit was passed")


async def main(scratch: Path, options: argparse.Namespace) -> None:
    async with open_processes(scratch, 1) as processes:
        bootstrap = await processes.start("bootstrap", "bootstrap", "start")
        await compare(scratch, (await bootstrap.read())["address"], options)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--groups", type=int, default=2, help="in a job")
    parser.add_argument("--tokens", type=int, default=128, help="in a sample")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--max-memory", type=float, help="in GB; by default a third of the model")
    parser.add_argument("--tokenizer", default=DEFAULT_MODEL, help="SmolLM2's name or folder")
    # The libraries alone take far more than a third of a small model.
    tiny = ["--layers=2", "--groups=1", "--tokens=4", "--rounds=1", "--max-memory=2"]
    options = parser.parse_args(tiny if smoke.IS_ON else None)
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(main(Path(folder), options))
