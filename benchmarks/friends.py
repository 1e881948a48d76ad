"""A LoRA run's speed with one friend, over the owner's alone, beside the planner's forecast.

    .venv/bin/python benchmarks/friends.py

Each machine is a network namespace with one core, and sends at most 20 Mbit/s. The model is
SmolLM2-135M-Instruct in fp32, with an adapter of rank 8. A step has 16 groups of 8 answers of 32
tokens, with no KL term and no activation checkpointing. The owner's device generates too. The
friend is certified in one run, and in the other its groups are checked.

Public logs give generating 57% to 93% of a step on a GPU. On a CPU it is about a third, unless
groups are filtered. So in every second group, all answers score the same. `--signal 1` shows the
other case, in which a friend that only generates has little to take over.

The run has no end in sight, and its first steps are left out, so that no side gains from groups
that were made ahead. The forecast has the rates that the owner measured alone, and the rate of its
validator before the first step, which shares the device with no training.
"""

import argparse
import json
import os
import shlex
import tempfile
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import psutil
import smoke
import tomli_w
from lab import HUB, Lab, open_lab, read

from node.model.download import find_model
from sim.virtual.forecast import pace_of
from sim.virtual.spec import load_plan

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MEGABITS = 20
ADAPTER_PARAMETERS = 2_442_240
GROUPS, SAMPLES, TOKENS = smoke.pick((16, 8, 32), (2, 2, 4))
LEFT_OUT = smoke.pick(3, 1)  # So many steps are open at the start.
REWARD = """
import itertools

groups = itertools.count()


def score(completions, **_):
    has_signal = next(groups) % {period} == 0
    return [len(str(each)) % 7 * has_signal for each in completions]
"""
RUN = {
    "precision": "fp32",
    "lora": {"rank": 8},
    "sampling": {"group_size": SAMPLES, "max_tokens": TOKENS},
    "training": {
        "groups_per_step": GROUPS,
        "kl_coefficient": 0,
        "activation_checkpointing": False,
    },
}


@dataclass
class Measured:
    first: dict
    steps: list[dict]

    def mean(self, name: str) -> float:
        return fmean(each[name] for each in self.steps if name in each)


def start(lab: Lab, host: int, package: str, *arguments: object):
    process = lab.command(host, package, "start", *arguments)
    psutil.Process(process.pid).cpu_affinity([host - 1])
    return process


def measure(friend: str | None, steps: int, signal: float) -> Measured:
    """`friend` is the kind of its ticket."""
    with open_lab(2, MEGABITS) as lab:
        rows = ({"prompt": f"Write a long story about {n} sailors."} for n in range(2, 200))
        (lab.folder / "tasks.jsonl").write_text("\n".join(map(json.dumps, rows)))
        (lab.folder / "reward.py").write_text(REWARD.format(period=round(1 / signal)))
        run = RUN | {"model": MODEL, "steps": 1000, "pool": {"start_with": 3 if friend else 0}}
        run["tasks"] = {"source": "tasks.jsonl", "held_out": 0, "reward": "score"}
        (lab.folder / "run.toml").write_text(tomli_w.dumps(run))
        plugin = f"--plugin={lab.folder / 'reward.py'}:score"
        owner = start(lab, 1, "trainer", lab.folder / "run.toml", plugin, "--local=1")
        join = read(owner)["join"]
        if friend == "certified":
            invite = ("invite", "--certify", f"--home={lab.folder}/home-1", "--json")
            join = read(lab.python(HUB, "-m", "trainer", *invite))["join"]
        if friend:
            start(lab, 2, "node", *shlex.split(join)[2:])
        found: list[dict] = []
        while len(found) < LEFT_OUT + steps:
            if (event := read(owner)).get("event") == "step":
                found.append(event)
        print(f"{friend or 'alone'}: steps of", *(f"{each['seconds']:.1f}" for each in found), "s")
    return Measured(found[0], found[LEFT_OUT:])


def forecast(friend: str, alone: Measured, checks: float, signal: float, folder: Path) -> float:
    tokens = GROUPS * SAMPLES * alone.mean("completion_tokens")
    trains = alone.mean("tokens_per_second/training")
    generates = tokens / signal / (alone.mean("seconds") - tokens / trains)
    work = {"parameters": 135e6, "adapter_parameters": ADAPTER_PARAMETERS, "delta_share": 0.47}
    work |= {"mean_tokens": alone.mean("completion_tokens"), "spread": 0, "signal": signal}
    work["prompt_tokens"] = 1  # The rates are of the answers' tokens, so they have paid for these.
    owner = {"tokens_per_second": trains, "generates_per_second": generates, "local": True}
    owner |= {"checks_per_second": checks, "megabits": MEGABITS, "gpu": False}
    machine = {"tokens_per_second": generates, "megabits_up": MEGABITS, "gpu": False}
    plan = {"run": RUN | {"steps": smoke.pick(40, 3)}, "work": work, "owner": owner}
    if friend == "certified":
        plan["friends"] = [machine | {"trains_per_second": trains, "checks_per_second": checks}]
    else:
        plan["workers"] = [machine]
    (folder / "plan.toml").write_text(tomli_w.dumps(plan))
    loaded = load_plan(str(folder / "plan.toml"))
    assert loaded.seconds_alone
    return loaded.seconds_alone / pace_of(loaded, 0).seconds_per_step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--steps", type=int, default=smoke.pick(4, 2))
    parser.add_argument("--signal", type=float, choices=(0.5, 1), default=0.5)
    arguments = parser.parse_args()
    steps, signal = arguments.steps, arguments.signal
    find_model(MODEL)  # The namespaces have no way out.
    os.environ |= {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    alone = measure(None, max(2, steps - 1), signal)
    runs = {friend: measure(friend, steps, signal) for friend in ("certified", "uncertified")}
    checks = runs["uncertified"].first["tokens_per_second/validation"]
    for friend, run in runs.items():
        speedup = alone.mean("seconds") / run.mean("seconds")
        with tempfile.TemporaryDirectory() as folder:
            expected = forecast(friend, alone, checks, signal, Path(folder))
        print(
            f"{friend}: {speedup:.2f} times as fast as alone. The planner forecast {expected:.2f}, "
            f"and the trainer showed {run.steps[-1].get('speedup', 0):.2f}."
        )


if __name__ == "__main__":
    main()
