"""The cheats nearest to honest work, at each step of the scenario `cheaters`, in one process.

    .venv/bin/python benchmarks/close_cheats.py fp16

Each forged group is judged by the thresholds alone, and then as the first of a key that has been
honest until that step. That is a cheat's best chance, since a live run soon slashes it.
"""

import argparse
import random
import tempfile
from collections import defaultdict
from pathlib import Path

import smoke

from node.compute.generator import Generator
from node.compute.policy import LoadedPolicy
from node.engines.choice import EngineChoice
from node.engines.replay import measure
from node.proof.history import History
from node.proof.thresholds import PROFILES, judge
from node.protocol.fields import Blob
from node.protocol.run import Recipe, Sampling, Source
from node.protocol.tasks import Assignment, Task
from node.rewards.grading import Graders
from sim.cheats.workers import AlteredPrompt, QuantisedWeights
from sim.scenarios.loading import load_scenario
from trainer.learner.learner import Learner
from trainer.model.starting_model import StartingModel
from trainer.tasks.built_in import tiny_long

FORGED_EACH_STEP = smoke.pick(8, 2)


def work(rng, count, size):
    return [
        Assignment(
            0,
            slot,
            Task(tuple(map("01234=".index, problem.question)), problem.answer),
            "majority",
            tuple(rng.getrandbits(63) for _ in range(size)),
        )
        for slot, problem in enumerate(rng.sample(tiny_long().problems, count))
    ]


def judge_run(root, precision, seed):
    """For each kind of group: its error, and whether the thresholds and the history pass it."""
    config = load_scenario(smoke.scenario("cheaters", steps=2), seed=seed).config
    rng = random.Random(seed)
    assert config.sampling.max_tokens
    sampling = Sampling(config.sampling.group_size, config.sampling.max_tokens, 1.0)
    model = StartingModel("tiny", seed).describe(root / "description")
    learner = Learner(config, root / "description")
    thresholds = PROFILES[precision]
    sources = (Source("majority", 1, 1, Blob.of(b"0")),)
    policy = LoadedPolicy(Recipe(model, precision, sampling, sources, 32), EngineChoice())
    cheats = {
        "int8 weights": QuantisedWeights(policy, Graders()),
        "altered prompt": AlteredPrompt(policy, Graders()),
    }
    history = History()
    found = defaultdict(list)
    for step in range(config.steps):
        folder = root / str(step)
        learner.publish(folder)
        learner.flush()
        assigned = work(rng, config.training.groups_per_step, sampling.group_size)
        honest = Generator(policy, Graders()).make_groups(folder, assigned, sampling)
        made = {"honest": honest}
        for name, cheat in cheats.items():
            made[name] = cheat.forge(folder, assigned[:FORGED_EACH_STEP], honest[:FORGED_EACH_STEP])
        for name, groups in made.items():
            measured = measure(policy.model(folder), [*zip(assigned, groups, strict=False)], 1.0)
            for each, group in zip(measured, groups, strict=True):
                statistics, tokens = each.statistics, group.token_count
                is_within = judge(statistics, tokens, thresholds).judgement == "accepted"
                fits = is_within and not history.objection(statistics, tokens, thresholds)
                found[name].append((statistics.mean_mantissa, is_within, fits))
                if name == "honest":
                    history = history.after(statistics, tokens)
        learner.train([group for group in honest if group.has_signal] or honest)
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("precision", choices=PROFILES)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    arguments = parser.parse_args(["fp16", "--seeds=0"] if smoke.IS_ON else None)
    found = defaultdict(list)
    for seed in arguments.seeds:
        with tempfile.TemporaryDirectory() as folder:
            for name, groups in judge_run(Path(folder), arguments.precision, seed).items():
                found[name] += groups
    for name, groups in found.items():
        errors, within, fitting = zip(*groups, strict=True)
        print(
            f"{name}: mean mantissa {min(errors):.2g} to {max(errors):.2g}; of {len(groups)},",
            f"{sum(within)} are within noise, and {sum(fitting)} also fit the history",
        )


if __name__ == "__main__":
    main()
