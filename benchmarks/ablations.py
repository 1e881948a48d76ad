"""The paper's ablations on the tiny model, over five seeds. Draws docs/ablations.png.

    make install EXTRAS=compute,dev,bench
    .venv/bin/python benchmarks/ablations.py

The production engine, grader and learner run in one process, with no network, so that step s is
generated with exactly policy s - async_level, and a seed gives the same run every time.
"""

import random
import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import fmean, stdev

import smoke
import torch

from node.compute.launch import start_compute
from node.proof.thresholds import PROFILES
from node.protocol.run import Recipe
from node.protocol.tasks import Assignment
from trainer.config_loading import config_from
from trainer.learner.learner import Learner
from trainer.learner.length import with_length_penalty
from trainer.model.starting_model import StartingModel
from trainer.tasks.built_in import tiny
from trainer.tasks.problem import Problem, ProblemSet
from trainer.tasks.prompts import tokenise
from trainer.tasks.sampling import sampling_for, targets_for

SEEDS = range(smoke.pick(5, 2))
GROUPS = smoke.pick(16, 2)


def train(
    seed: int,
    steps: int,
    length: dict | None = None,
    problems: ProblemSet | None = None,
    **training,
) -> dict[str, list[float]]:
    """For each step: the task reward of all that was sampled, the penalty, and groups so far.

    "newest" is that of the trainer's own policy in the last ten steps, on tasks drawn afresh.
    """
    rules = {"groups_per_step": GROUPS, "learning_rate": 1e-3, "warmup_steps": 3} | training
    table = {"model": "tiny", "steps": steps, "seed": seed, "tasks": {"source": "tiny"}}
    paper = {"ratio": "step", "activation_checkpointing": False}
    table |= {"training": paper | rules, "length": length or {}}
    config = config_from(table | {"sampling": {"group_size": 8}}, Path("run.toml"))
    rng = random.Random(seed)
    model = StartingModel("tiny", seed)
    problems = problems or tiny()
    if length:  # The answer may be said as often as the target asks.
        longer = [Problem(p.question, p.answer, "majority", chat=False) for p in problems.problems]
        problems = ProblemSet(longer, max_tokens=6)
    chat = model.chat()
    sampling = sampling_for(config, [problems], chat, model.context)
    targets = targets_for(config, sampling, chat) or (None,)
    tasks = list(tokenise(problems.problems, chat, bool(length)))
    curves: dict[str, list[float]] = {"reward": [], "penalty": [], "groups": [], "newest": []}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        recipe = Recipe(model.describe(folder / "about"), "fp32", sampling, (), 32)
        compute = start_compute(recipe)
        generator = compute.generator
        measuring = random.Random(seed)
        learner = Learner(config, folder / "about")
        for step in range(steps):
            learner.publish(folder / str(step))
            learner.flush()
            if step >= steps - 10:
                fresh = [
                    Assignment(0, 0, t, p.grader, _seeds(measuring))
                    for p, t in measuring.sample(tasks, GROUPS)
                ]
                made = generator.make_groups(folder / str(step), fresh, sampling)
                curves["newest"].append(fmean(fmean(each.rewards) for each in made))
            policy = folder / str(max(0, step - config.training.async_level))
            seen, batch = [], []
            while len(batch) < GROUPS and len(seen) < config.training.filtered_limit:
                drawn = [(*rng.choice(tasks), rng.choice(targets)) for _ in range(GROUPS)]
                work = [
                    Assignment(0, 0, task.asking_for(target), problem.grader, _seeds(rng))
                    for problem, task, target in drawn
                ]
                groups = generator.make_groups(policy, work, sampling)
                logprobs = [b""] * len(groups)
                if config.training.ratio == "sampler":
                    pairs = [*zip(work, groups, strict=True)]
                    found = compute.checker.judge(policy, pairs, PROFILES["fp32"], sampling)
                    logprobs = [each.logprobs for each in found]
                for group, known, (*_, target) in zip(groups, logprobs, drawn, strict=True):
                    total = with_length_penalty(group, target, config.length.alpha)
                    total = replace(total, logprobs=known)
                    seen.append((fmean(group.rewards), fmean(group.rewards) - fmean(total.rewards)))
                    if group.has_signal or not config.training.online_filter:
                        batch.append(total)
            if len(batch) >= GROUPS:  # A real run stops otherwise; this one stands still.
                learner.train(batch[:GROUPS])
            curves["reward"].append(fmean(reward for reward, _ in seen))
            curves["penalty"].append(fmean(penalty for _, penalty in seen))
            curves["groups"].append(len(seen) + (curves["groups"] or [0])[-1])
    return curves


def _seeds(rng: random.Random) -> tuple[int, ...]:
    return tuple(rng.getrandbits(63) for _ in range(8))


def draw(axes, label: str, runs: list[dict[str, list[float]]], name: str = "reward") -> None:
    steps = list(zip(*(run[name] for run in runs), strict=True))
    axes.plot([fmean(each) for each in steps], label=label)
    axes.fill_between(range(len(steps)), list(map(min, steps)), list(map(max, steps)), alpha=0.15)
    ends = [fmean(run[name][-10:]) for run in runs]
    groups = fmean(run["groups"][-1] for run in runs)
    first = fmean(fmean(run[name][:10]) for run in runs)
    print(
        f"{label:<16} {name}: first 10 steps {first:.3f}, last 10 {fmean(ends):.3f} "
        f"± {stdev(ends):.3f}; {groups:.0f} groups sampled",
        flush=True,
    )


def main() -> None:
    if not smoke.has("matplotlib"):
        smoke.skip("it needs matplotlib")
    import matplotlib.pyplot as plt

    torch.set_num_threads(1)
    figure, (levels, filters, lengths) = plt.subplots(1, 3, figsize=(12, 3.4), layout="constrained")
    steps = smoke.pick(60, 2)
    by_level = {
        level: [train(seed, steps, async_level=level) for seed in SEEDS]
        for level in smoke.pick((0, 1, 2, 4), (2,))
    }
    for level, runs in by_level.items():
        draw(levels, f"async level {level}", runs)
    draw(filters, "filter on", by_level[2])
    draw(filters, "filter off", [train(seed, steps, online_filter=False) for seed in SEEDS])
    length = {"targets": [2, 4], "alpha": 0.25, "sentence": "{target}"}
    runs = [train(seed, smoke.pick(150, 2), length) for seed in SEEDS]
    draw(lengths, "length penalty", runs, "penalty")
    draw(lengths, "task reward", runs)
    titles = (
        "Task reward by async level",
        "Task reward by online filter",
        "Length targets 2 and 4",
    )
    for axes, title in zip((levels, filters, lengths), titles, strict=True):
        axes.set(title=title, xlabel="step", ylim=(0, 1))
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False)
    folder = smoke.folder() if smoke.IS_ON else Path(__file__).parents[1] / "docs"
    figure.savefig(folder / "ablations.png", dpi=100)


if __name__ == "__main__":
    main()
