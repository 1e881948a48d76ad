"""What a worker and a validator take for episodes of four turns, beside single turns as long.

    PYTHONPATH=. .venv/bin/python benchmarks/episodes.py

SmolLM2-135M in fp32 makes 2 groups of 8. An episode has four turns of 32 tokens, with 16 tokens of
observation between them. Its environment runs as any does, and answers at once. The time is set
beside that of single turns with as many tokens in all, and with only as many as the model drew.
Each ratio is the median of three rounds.
"""

import time
from statistics import median

import smoke
import torch
from msgspec import UNSET

from node.compute.launch import start_compute
from node.model.download import find_model
from node.model.loading import build_model
from node.model.prefill import prefill, samples_of
from node.proof.thresholds import PROFILES
from node.protocol.episodes import Episode
from node.protocol.run import OWNER, Model, Recipe, Sampling
from node.protocol.tasks import Assignment, Task
from node.rewards.capabilities import capabilities_from

TURNS = 4
REPLY = smoke.pick(32, 4)
OBSERVED = 16
DRAWN = TURNS * REPLY
LENGTH = DRAWN + (TURNS - 1) * OBSERVED
PROMPTS = [tuple(range(n, n + 64)) for n in (1000, 2000)]
SEEDS = tuple(range(8))
EPISODES = Sampling(len(SEEDS), LENGTH, 1.0, max_turns=TURNS, max_turn_tokens=REPLY)


class Digits:
    def reset(self):
        pass

    def step(self, reply):
        return "7" * OBSERVED


def seconds_of(work, *arguments):
    started = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - started


def work_of(episode=UNSET):
    return [Assignment(0, 0, Task(each, "", episode=episode), OWNER, SEEDS) for each in PROMPTS]


@torch.inference_mode()
def one_prefill(model, groups):
    """With the log-probability of each drawn token, and no proof or draw."""
    for part in prefill(model, samples_of(groups)):
        part.scores(model, 1.0)


def main() -> None:
    folder = find_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    model = build_model(folder, "fp32")
    capabilities = capabilities_from(False, [f"{__file__}:Digits"])
    shape = Model("", "", "", 0, model.config.vocab_size, model.config.hidden_size)
    compute = start_compute(Recipe(shape, "fp32", EPISODES, (), 64), None, capabilities)
    work = work_of(Episode(capabilities.plugins[-1].label))
    make = compute.generator.make_groups

    def validate(groups):
        assigned = [*zip(work, groups, strict=True)]
        findings = compute.checker.judge(folder, assigned, PROFILES["fp32"], EPISODES)
        assert all(each.judgement == "accepted" for each in findings), findings

    groups = make(folder, work, EPISODES)
    validate(groups)
    assert {each.length for group in groups for each in group.completions} == {LENGTH}
    rounds = []
    for _ in range(smoke.pick(3, 1)):
        episodes = seconds_of(make, folder, work, EPISODES)
        singles = [
            seconds_of(make, folder, work_of(), Sampling(8, n, 1.0)) for n in (LENGTH, DRAWN)
        ]
        checking = seconds_of(validate, groups) / seconds_of(one_prefill, model, groups)
        rounds.append((episodes / singles[0], episodes / singles[1], checking))
    names = [f"Generating, over single turns of {n} tokens" for n in (LENGTH, DRAWN)]
    for name, *ratios in zip([*names, "Validating, over one prefill"], *rounds, strict=True):
        print(f"{name}: {median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    main()
