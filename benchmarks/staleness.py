"""`training.ratio = "sampler"` beside `"step"`, at async levels 0, 4 and 8, over five seeds.

    .venv/bin/python benchmarks/staleness.py

The tiny model learns its two tasks at rates at which it changes much within eight steps. The figure
is the reward of the trainer's own policy over the last ten steps, so it leaves out the mere lag of
the workers' policy. It runs as `ablations.py` does, with the online filter off.
"""

import itertools
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from statistics import fmean, stdev

import smoke
import torch
from ablations import SEEDS, train

from trainer.tasks.built_in import tiny, tiny_long

# Each with its steps and its learning rate.
TASKS = {"tiny": (tiny, smoke.pick(40, 3), 3e-3), "tiny-long": (tiny_long, smoke.pick(30, 2), 1e-3)}
LEVELS = smoke.pick((0, 4, 8), (1,))


def final_reward(task: str, level: int, ratio: str, seed: int) -> float:
    torch.set_num_threads(1)
    problems, steps, rate = TASKS[task]
    rules = {"async_level": level, "ratio": ratio, "learning_rate": rate, "online_filter": False}
    return fmean(train(seed, steps, None, problems(), **rules)["newest"])


if __name__ == "__main__":
    with ProcessPoolExecutor() as pool:
        for task, level, ratio in itertools.product(TASKS, LEVELS, ("step", "sampler")):
            ends = list(pool.map(partial(final_reward, task, level, ratio), SEEDS))
            each = " ".join(f"{end:.3f}" for end in ends)
            print(task, level, ratio, f"{fmean(ends):.3f} ± {stdev(ends):.3f} ({each})", flush=True)
