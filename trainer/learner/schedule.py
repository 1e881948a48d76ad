"""The learning rate of each update."""

import math

from trainer.config import TrainingConfig


def learning_rate(rules: TrainingConfig, number: int, steps: int) -> float:
    """The rate of update `number`, from 1. A falling one would be lowest just after the last."""
    updates, share = steps * rules.updates, rules.warmup_share
    warmup = rules.warmup_steps if share is None else math.ceil(share * updates)
    if number <= warmup:
        return rules.learning_rate * ((number - 1 if rules.warmup_from_zero else number) / warmup)
    done = min(1.0, (number - 1 - warmup) / max(1, updates - warmup))
    shares = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    lowest = rules.min_learning_rate
    return lowest + (rules.learning_rate - lowest) * shares[rules.schedule]
