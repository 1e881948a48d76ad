"""A task generator and a reward function. `scenario.toml` uses both."""

import random


def digit_rows(seed):
    """A generator takes the run's seed, and yields rows as a file would have them."""
    rng = random.Random(seed)
    for _ in range(500):
        target = rng.randrange(5)
        yield {"prompt": f"{rng.randrange(5)}{rng.randrange(5)}{str(target) * 8}", "target": target}


def closeness(completions, target, **kwargs):
    """TRL's signature: a list for each column of the rows, and a reward for each completion."""
    return [
        1 - abs(int(text[0]) - wanted) / 4 if text[:1].isdigit() else -1.0
        for text, wanted in zip(completions, target, strict=True)
    ]
