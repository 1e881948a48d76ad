"""The learning rate of each update."""

import math

from trainer.config import TrainingConfig


def learning_rate(rules: TrainingConfig, number: int, steps: int) -> float:
    """The rate of update `number`, from 1. A falling one would reach 0 just after the last."""
    warmup = rules.warmup_steps
    if number <= warmup:
        return rules.learning_rate * (number / warmup)
    done = min(1.0, (number - 1 - warmup) / max(1, steps * rules.updates - warmup))
    shares = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return rules.learning_rate * shares[rules.schedule]
