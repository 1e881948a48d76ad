"""A step on GSM8K beside one of TRL's GRPOTrainer: its time, and the owner's share of the CPU.

    .venv/bin/python benchmarks/step_time.py GSM8K.jsonl

The file has GSM8K's `question` and `answer`. Both sides train SmolLM2-135M-Instruct in fp32 on 2
groups of 8 answers of up to 128 tokens, with no KL term, no asynchrony, no filter and no activation
checkpointing. Both may use every core. Each leaves out its start and its first step.

Ours runs twice. Alone, the trainer's own device generates. As a swarm, one stranger on this machine
does, and the trainer checks every group. The owner's CPU time is that of the trainer and its
children.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psutil
import smoke
import tomli_w

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GROUPS = 2
SAMPLES = 8
TOKENS = smoke.pick(128, 8)
RATE = 1e-6


@dataclass
class StepEnd:
    """The clocks as a step ends. `tokens` is the mean length of its answers."""

    seconds: float
    cpu: float
    tokens: float


def cpu_of(process: psutil.Process) -> float:
    return sum(sum(each.cpu_times()[:4]) for each in (process, *process.children(recursive=True)))


def config_of(tasks: Path, steps: int) -> dict:
    training = {"groups_per_step": GROUPS, "learning_rate": RATE, "warmup_steps": 0}
    training |= {"async_level": 0, "max_staleness": 0, "online_filter": False}
    training |= {"kl_coefficient": 0, "activation_checkpointing": False, "save_every": 0}
    run = {"model": MODEL, "steps": steps + 1, "precision": "fp32", "training": training}
    run["tasks"] = {"source": str(tasks), "held_out": 0}
    run["sampling"] = {"group_size": SAMPLES, "max_tokens": TOKENS}
    return run


def alone(tasks: Path, steps: int, folder: Path) -> list[StepEnd]:
    (folder / "a.toml").write_text(tomli_w.dumps(config_of(tasks, steps)))
    options = ["--local=1", "--home=home", "--listen=/ip4/127.0.0.1/tcp/0", "--json"]
    command = [sys.executable, "-m", "trainer", "start", "a.toml", *options]
    with psutil.Popen(command, cwd=folder, stdout=subprocess.PIPE) as owner:
        marks = [
            StepEnd(time.monotonic(), cpu_of(owner), event["completion_tokens"])
            for event in map(json.loads, owner.stdout)
            if event.get("event") == "step"
        ]
    if owner.returncode:
        sys.exit("the trainer failed")
    return marks


def swarm(tasks: Path, steps: int, folder: Path) -> list[StepEnd]:
    run = config_of(tasks, steps)
    run["verification"] = {"spot_check_rate": 1.0}
    (folder / "a.toml").write_text(tomli_w.dumps({"nodes": [{"name": "worker"}], "run": run}))
    command = [sys.executable, "-m", "sim", "run", "a.toml", "--dir", ".", "--json"]
    environment = os.environ | {"OMP_NUM_THREADS": str(os.cpu_count())}
    marks = []
    with subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.PIPE) as sim:
        assert sim.stdout
        for event in map(json.loads, sim.stdout):
            if event.get("event") == "step":
                daemons = psutil.Process(sim.pid).children()
                (owner,) = [each for each in daemons if "trainer" in each.cmdline()]
                marks.append(StepEnd(time.monotonic(), cpu_of(owner), event["completion_tokens"]))
    if sim.returncode:
        sys.exit("the swarm failed")
    return marks


def trl(tasks: Path, steps: int, folder: Path) -> list[StepEnd]:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    from datasets import Dataset
    from transformers import PrinterCallback, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    marks, lengths = [], []

    class Clock(TrainerCallback):
        def on_step_end(self, *_, **__):
            marks.append(StepEnd(time.monotonic(), time.process_time(), lengths[-1]))

    def reward(completions, completion_ids, answer, **_):
        """Cheaper than our math grader."""
        lengths.append(sum(map(len, completion_ids)) / len(completion_ids))
        pairs = zip(completions, answer, strict=True)
        return [float(gold.split()[-1] in said[0]["content"][-40:]) for said, gold in pairs]

    rows = [
        {"prompt": [{"role": "user", "content": row["question"]}], "answer": row["answer"]}
        for row in map(json.loads, tasks.read_text().splitlines())
    ]
    config = GRPOConfig(
        str(folder / "trl"),
        max_steps=steps + 1,
        per_device_train_batch_size=GROUPS * SAMPLES,
        num_generations=SAMPLES,
        max_completion_length=TOKENS,
        learning_rate=RATE,
        loss_type="grpo",
        delta=4.0,
        use_cpu=True,
        bf16=False,
        model_init_kwargs={"dtype": "float32"},
        activation_checkpointing=False,  # On by default, which would only slow it down here.
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    trainer = GRPOTrainer(MODEL, reward, config, Dataset.from_list(rows), callbacks=[Clock()])
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    return marks


def smoke_arguments() -> list[str]:
    arguments = [smoke.gsm8k(), "--steps=1"]
    return arguments if smoke.has("trl") else [*arguments, "--only=swarm"]


def main() -> None:
    sides = {"alone": alone, "swarm": swarm, "trl": trl}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("tasks", type=Path)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--only", choices=sides)
    arguments = parser.parse_args(smoke_arguments() if smoke.IS_ON else None)
    found = {}
    names = [arguments.only] if arguments.only else list(sides)
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            first, *marks = sides[name](arguments.tasks.resolve(), arguments.steps, Path(folder))
        seconds = (marks[-1].seconds - first.seconds) / len(marks)
        cpu = (marks[-1].cpu - first.cpu) / len(marks)
        found[name] = (seconds, cpu)
        tokens = sum(each.tokens for each in marks) / len(marks)
        print(f"{name}: {seconds:.1f} s a step, {cpu:.1f} s of CPU, answers of {tokens:.0f} tokens")
    if not arguments.only:
        for name in ("alone", "swarm"):
            seconds, cpu = (a / b for a, b in zip(found[name], found["trl"], strict=True))
            print(f"{name} over TRL: the time {seconds:.2f}, the owner's CPU {cpu:.2f}")


if __name__ == "__main__":
    main()
