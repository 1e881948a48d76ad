"""What an engine and a validator take for episodes of four turns, beside single turns as long.

    PYTHONPATH=. .venv/bin/python benchmarks/episodes.py

SmolLM2-135M in fp32 makes 2 groups of 8. An episode has four turns of 32 tokens, with 16 tokens of
observation between them, and the observations cost no time. Its time is set beside that of single
turns with as many tokens in all, and of single turns with only as many as the model drew.
"""

import time

import torch

from node.engines.interface import Request
from node.engines.model import build_model
from node.engines.prefill import prefill, samples_of
from node.engines.replay import measure
from node.engines.torch_engine import TorchEngine
from node.engines.weights import find_model
from node.proof.rollouts import Group
from node.protocol.run import Sampling
from node.protocol.tasks import Assignment, Task

TURNS, REPLY, OBSERVATION = 4, 32, tuple(range(500, 516))
DRAWN = TURNS * REPLY
LENGTH = DRAWN + (TURNS - 1) * len(OBSERVATION)
PROMPTS, SEEDS = [tuple(range(n, n + 64)) for n in (1000, 2000)], tuple(range(8))


def timed(work, *arguments):
    started = time.perf_counter()
    return work(*arguments), time.perf_counter() - started


def generate(engine, tokens, turn_tokens=None):
    requests = [Request(each, SEEDS, turn_tokens) for each in PROMPTS]
    made = engine.generate(
        requests, Sampling(len(SEEDS), tokens, 1.0), lambda turn: OBSERVATION if turn.room else None
    )
    return [
        (Assignment(0, 0, Task(prompt, ""), "", SEEDS), Group(0, prompt, tuple(each), ()))
        for prompt, each in zip(PROMPTS, made, strict=True)
    ]


@torch.inference_mode()
def one_prefill(model, assigned):
    """With the log-probability of each drawn token, and no proof or draw."""
    for part in prefill(model, samples_of(group for _, group in assigned)):
        part.scores(model, 1.0)


def main() -> None:
    model = build_model(find_model("HuggingFaceTB/SmolLM2-135M-Instruct"), "fp32")
    measure(model, generate(engine := TorchEngine(model), 4), 1.0)
    episodes, seconds = timed(generate, engine, LENGTH, REPLY)
    for tokens in (LENGTH, DRAWN):
        ratio = seconds / timed(generate, engine, tokens)[1]
        print(f"Generating, over single turns of {tokens} tokens: {ratio:.2f}")
    ratio = timed(measure, model, episodes, 1.0)[1] / timed(one_prefill, model, episodes)[1]
    print(f"Validating, over one prefill: {ratio:.2f}")


if __name__ == "__main__":
    main()
