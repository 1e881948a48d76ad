"""The demo's step beside TRL's GRPOTrainer, on the same model, task and batch.

    make install EXTRAS=compute,dev,bench
    .venv/bin/python benchmarks/step_time.py

Both compute in fp32, may use every core, and evaluate nothing. The swarm's time runs from the
announcing of the run to its last step, so it includes the nodes' start and first download, the
filtered groups, the cheater and all verification. TRL's leaves out its start and its first step.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import tomllib
from importlib import resources
from itertools import pairwise
from pathlib import Path

import tomli_w

from node.rewards.grading import grade_number
from trainer.tasks.built_in import lookup


def swarm_steps(scenario: dict, folder: Path) -> list[float]:
    scenario["run"]["tasks"]["held_out"] = 0
    (folder / "demo.toml").write_text(tomli_w.dumps(scenario))
    command = [
        sys.executable,
        "-m",
        "sim",
        "run",
        "demo.toml",
        "--dir",
        ".",
        "--report",
        "out.json",
    ]
    subprocess.run(command, cwd=folder, check=True, stdout=sys.stderr)
    return [step["seconds"] for step in json.loads((folder / "out.json").read_text())["history"]]


def trl_steps(run: dict, steps: int, folder: Path) -> list[float]:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    ends = []

    class Clock(TrainerCallback):
        def on_step_end(self, *_, **__):
            ends.append(time.monotonic())

    def reward(completions, answer, **_):
        return list(map(grade_number, completions, answer))

    turn = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n{}"
    rows = [
        {"prompt": turn.format(each.question, each.opening), "answer": each.answer}
        for each in lookup(0).problems
    ]
    size = run["sampling"]["group_size"]
    config = GRPOConfig(
        str(folder / "trl"),
        max_steps=steps + 1,
        per_device_train_batch_size=size * run["training"]["groups_per_step"],
        num_generations=size,
        max_completion_length=run["sampling"]["max_tokens"],
        learning_rate=run["training"]["learning_rate"],
        loss_type="grpo",
        delta=4.0,
        use_cpu=True,
        bf16=False,
        model_init_kwargs={"dtype": "float32"},
        gradient_checkpointing=False,  # On by default, which would only slow it down here.
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    dataset = Dataset.from_list(rows)
    GRPOTrainer(run["model"], reward, config, dataset, callbacks=[Clock()]).train()
    return [end - start for start, end in pairwise(ends)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--trl-steps", type=int, default=3)
    arguments = parser.parse_args()
    scenario = tomllib.loads((resources.files("sim") / "scenarios/demo.toml").read_text())
    with tempfile.TemporaryDirectory() as folder:
        ours = swarm_steps(scenario, Path(folder))
        theirs = trl_steps(scenario["run"], arguments.trl_steps, Path(folder))
    for name, seconds in (("swarm", ours), ("TRL", theirs)):
        each = " ".join(f"{value:.1f}" for value in seconds)
        print(f"{name:<6}{statistics.fmean(seconds):5.1f} s a step  ({each})")
    print(f"ratio {statistics.fmean(ours) / statistics.fmean(theirs):.3f}")


if __name__ == "__main__":
    main()
