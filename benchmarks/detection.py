"""False alarms on honest groups, and the detection rate of each cheat, on SmolLM2-135M.

    .venv/bin/python benchmarks/detection.py honest fp32 --engines torch
    .venv/bin/python benchmarks/detection.py cheats bf16

`honest --seed 0` is what the profiles were calibrated on; other seeds test them. Samples are drawn
by each engine in batches of several shapes, and checked on torch in other batches. The torch
engine draws on one thread and is checked on two, and the reverse; vLLM fixes the process at two.
For vLLM it needs a build with real kernels, which that of `make test-vllm` is not.
"""

import argparse
import itertools
import random
import tempfile
from collections import Counter
from pathlib import Path
from typing import Literal

import smoke
import torch
from msgspec.structs import replace

from node.compute.checker import Checker
from node.compute.generator import Generator
from node.compute.launch import start_compute
from node.compute.policy import LoadedPolicy
from node.engines.choice import EngineChoice
from node.proof.calibration import CalibrationSample, means_of, suggest, worst_of
from node.proof.rollouts import Group
from node.proof.thresholds import PROFILES
from node.protocol.fields import Blob
from node.protocol.run import Precision, Recipe, Sampling, Source
from node.protocol.tasks import Assignment, Task
from node.protocol.thresholds import Statistics
from node.rewards.grading import Graders
from sim.cheats import workers as cheats
from trainer.cli.template import DEFAULT_MODEL
from trainer.config_loading import config_from
from trainer.learner.learner import Learner
from trainer.model.starting_model import StartingModel
from trainer.tasks.built_in import lookup

END_OF_TURN = 2
# Groups in a batch, samples in a group, tokens at most, and whether EOS ends a sample.
SHAPES = {
    "fp32": [(8, 16, 48, True)] * 2 + [(32, 4, 56, True), (16, 8, 48, True), (1, 4, 40, True)],
    "fp16": [(4, 8, 48, True), (5, 4, 56, True), (1, 4, 40, True)],
    "bf16": [(4, 8, 48, True), (5, 4, 56, True), (1, 4, 40, True)],
}
LONG = (1, 4, smoke.pick(512, 64), False)


class TwoPolicies:
    """Two consecutive policies, one optimizer step apart at the paper's learning rate."""

    def __init__(self, folder: Path, precision: Precision, seed: int) -> None:
        training = {"groups_per_step": 1, "warmup_steps": 0, "kl_coefficient": 0}
        table = {
            "model": DEFAULT_MODEL,
            "steps": 1,
            "tasks": {"source": "lookup"},
            "training": training,
        }
        model = StartingModel(DEFAULT_MODEL).describe(folder / "description")
        learner = Learner(config_from(table, Path("run.toml")), folder / "description")
        self.old = folder / "old"
        self.policy = folder / "policy"
        learner.publish(self.old)
        learner.flush()
        sources = (Source("number", 1, 1, Blob.of(b"0")),)
        sampling = Sampling(8, smoke.pick(48, 12), 1.0, frozenset([END_OF_TURN]))
        self.recipe = Recipe(
            model,
            sampling=sampling,
            sources=sources,
            longest_prompt=128,
            precision=precision,
        )
        self.loaded = LoadedPolicy(self.recipe, EngineChoice())
        self.loaded.engine(self.old)
        self.generator = Generator(self.loaded, Graders())
        self.checker = Checker(self.loaded, Graders())
        self._rng = random.Random(seed)
        self._problems = iter(lookup(seed).problems)
        (group,) = self.generator.make_groups(self.old, self.work(1, 4), sampling)
        learner.train([Group(0, group.prompt, group.completions, (0, 1, 0, 1))])
        learner.publish(self.policy)
        learner.flush()

    def work(self, groups: int, size: int) -> list[Assignment]:
        turn = (
            "<|im_start|>user\n{} Then tell a long story.<|im_end|>\n<|im_start|>assistant\nAged "
        )
        return [
            Assignment(
                0,
                slot,
                Task(tuple(self.loaded.tokenizer.encode(turn.format(p.question)).ids), p.answer),
                "number",
                tuple(self._rng.getrandbits(63) for _ in range(size)),
            )
            for slot, p in zip(range(groups), self._problems, strict=False)
        ]

    def judge(self, work, groups, sampling):
        assigned = list(zip(work, groups, strict=True))
        thresholds = PROFILES[self.recipe.precision]
        return self.checker.judge(self.policy, assigned, thresholds, sampling)


def honest(policies: TwoPolicies, engines: list[Literal["torch", "vllm"]], share: float) -> None:
    measured = []
    total = Counter()
    samples = 0
    for name in engines:
        worker = start_compute(
            replace(policies.recipe, longest_prompt=640), EngineChoice(name)
        ).generator
        shapes = [*SHAPES[policies.recipe.precision], LONG]
        for threads, (count, size, tokens, ends) in itertools.product((1, 2), shapes):
            sampling = Sampling(size, tokens, 1.0, frozenset([END_OF_TURN] if ends else []))
            torch.set_num_threads(threads)
            work = policies.work(max(1, round(count * share)), size)
            groups = worker.make_groups(policies.policy, work, sampling)
            torch.set_num_threads(3 - threads)
            for group, finding in zip(groups, policies.judge(work, groups, sampling), strict=True):
                measured.append((Statistics(**finding.statistics), group.token_count))
                total[finding.judgement] += 1
                samples += size
                if finding.judgement != "accepted":
                    print(f"  {name}, {group.token_count} tokens: {finding}")
        tokens = sum(count for _, count in measured)
        print(f"up to {name}: {samples} samples, {tokens} tokens, groups {dict(total)}", flush=True)
    print("worst:", worst_of(measured))
    print("means:", means_of(measured))
    print("suggested:", suggest(CalibrationSample(policies.recipe.precision, measured)))


def cheating(policies: TwoPolicies, count: int) -> None:
    work, sampling = policies.work(count, 8), policies.recipe.sampling
    true = policies.generator.make_groups(policies.policy, work, sampling)
    others = policies.generator.make_groups(policies.policy, policies.work(count, 8), sampling)
    cases: dict[str, tuple[type[cheats.Cheat], dict]] = {
        "another model (random matrices)": (cheats.AnotherModel, {}),
        "quantised weights (int8)": (cheats.QuantisedWeights, {}),
        "quantised weights (int4)": (cheats.QuantisedWeights, {"bits": 4}),
        "old weights (one step at 3e-7)": (cheats.OldWeights, {}),
        "altered prompt (one digit)": (cheats.AlteredPrompt, {}),
        "chosen prompts": (cheats.ChosenPrompts, {}),
        "planted answer": (cheats.PlantedAnswer, {}),
        "best of 2": (cheats.BestOfN, {}),
        "temperature 0.9 for 1": (cheats.WrongTemperature, {"factor": 0.9}),
        "early stop (one sample)": (cheats.EarlyStop, {}),
        "inflated reward (one sample)": (cheats.InflatedReward, {}),
        "copied submission": (cheats.CopiedSubmission, {"overhear": lambda: others}),
    }
    for name, (kind, strength) in cases.items():
        cheat = kind(policies.loaded, Graders())
        vars(cheat).update(strength)
        if kind is cheats.OldWeights:
            cheat.forge(policies.old, [], [])
        made = zip(work, cheat.forge(policies.policy, work, true), true, strict=True)
        forged = [(each, group) for each, group, same in made if group != same]
        findings = policies.judge([each for each, _ in forged], [g for _, g in forged], sampling)
        tally = Counter(f"{each.judgement} {each.check}".strip() for each in findings)
        print(f"{name:<34}{len(forged):3} forged groups: {dict(tally)}", flush=True)


def smoke_arguments() -> list[str]:
    engines = ["torch", "vllm"] if smoke.has("vllm") else ["torch"]
    return ["honest", "fp16", "--share=0.1", "--groups=2", "--engines", *engines]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("part", choices=["honest", "cheats"])
    parser.add_argument("precision", choices=PROFILES)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--engines", nargs="+", default=["torch", "vllm"])
    parser.add_argument("--share", type=float, default=1.0, help="Scales the honest batches.")
    parser.add_argument("--groups", type=int, default=10, help="For each cheat.")
    arguments = parser.parse_args(smoke_arguments() if smoke.IS_ON else None)
    with tempfile.TemporaryDirectory() as folder:
        policies = TwoPolicies(Path(folder), arguments.precision, arguments.seed)
        if arguments.part == "honest":
            honest(policies, arguments.engines, arguments.share)
        if arguments.part == "cheats" or smoke.IS_ON:
            cheating(policies, arguments.groups)


if __name__ == "__main__":
    main()
