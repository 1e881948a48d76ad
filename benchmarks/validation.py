"""What validation costs beside a bare prefill, as interleaved pairs on SmolLM2-135M in fp32.

    .venv/bin/python benchmarks/validation.py

The figure is our time over the peer's: the geometric mean over the pairs, with a 95% interval.
No sample ends early, and every sample has a prompt of its own, so that both sides do equal work.
"""

import argparse
import math
import random
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import smoke
import torch
from transformers import AutoModelForCausalLM

from node.compute.launch import start_compute
from node.engines.interface import Request
from node.model.download import find_model
from node.proof.rollouts import write_groups
from node.proof.thresholds import PROFILES
from node.protocol.fields import Blob
from node.protocol.run import Model, Recipe, Sampling, Source
from node.protocol.tasks import Assignment, GroupFile, Task
from trainer.cli.template import DEFAULT_MODEL

SAMPLING = Sampling(1, 32, 1.0)
RNG = random.Random(0)
TOKENS = range(100, smoke.pick(40000, smoke.VOCABULARY))
REQUESTS = [Request(tuple(RNG.choices(TOKENS, k=8)), (n,)) for n in range(32)]
# Student's t at 97.5%, by degrees of freedom. A count between two entries takes the lower.
T = {1: 12.71, 2: 4.30, 3: 3.18, 4: 2.78, 5: 2.57, 7: 2.36, 9: 2.26, 15: 2.13, 30: 2.04}

Pair = tuple[Callable[[], object], Callable[[], object]]


def validation_pair(folder: Path) -> Pair:
    sources = (Source("number", 1, 1, Blob.of(b"0")),)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    shape = Model("", "", "", 0, model.config.vocab_size, model.config.hidden_size)
    compute = start_compute(Recipe(shape, "fp32", SAMPLING, sources, 16))
    work = [
        Assignment(0, n, Task(r.prompt, "1"), "number", r.seeds) for n, r in enumerate(REQUESTS)
    ]
    groups = compute.generator.make_groups(folder, work, SAMPLING)
    check = GroupFile(work, write_groups(groups))
    tokens = torch.tensor([group.prompt + group.completions[0].tokens[:-1] for group in groups])

    @torch.inference_mode()
    def bare():
        for batch in tokens.split(8):
            model(batch, use_cache=False, logits_to_keep=32)

    return lambda: compute.checker.validate(folder, [check], PROFILES["fp32"]), bare


def compare(name: str, pair: Pair, count: int) -> None:
    seconds: list[list[float]] = [[], []]
    for turn in range(count + 1):
        order = (0, 1) if turn % 2 else (1, 0)
        for side in order:
            start = time.perf_counter()
            pair[side]()
            seconds[side].append(time.perf_counter() - start)
    ours, theirs = (each[1:] for each in seconds)  # The first pair only warms up.
    logs = [math.log(a / b) for a, b in zip(ours, theirs, strict=True)]
    mean = statistics.fmean(logs)
    margin = T[max(n for n in T if n < count)] * statistics.stdev(logs) / math.sqrt(count)
    low, high = math.exp(mean - margin), math.exp(mean + margin)
    times = f"{statistics.fmean(ours):.2f} s against {statistics.fmean(theirs):.2f} s"
    print(f"{name:<14}{math.exp(mean):.3f} ({low:.3f} to {high:.3f}); {times}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--pairs", type=int, default=smoke.pick(10, 2))
    arguments = parser.parse_args()
    compare("validation", validation_pair(find_model(DEFAULT_MODEL)), arguments.pairs)


if __name__ == "__main__":
    main()
