"""`training.ratio = "sampler"` beside `"step"`, at async levels 0, 4 and 8, over five seeds.

    .venv/bin/python benchmarks/staleness.py

The tiny model learns to repeat a digit for most of 40 tokens, at a rate at which it changes much
within eight steps. The figure is the reward of the trainer's own policy over the last ten steps, so
it leaves out the mere lag of the workers' policy. It runs as `ablations.py` does.
"""

from statistics import fmean, stdev

import torch
from ablations import SEEDS, train

from trainer.tasks.built_in import tiny_long

STEPS, RATE = 40, 1e-3


def main() -> None:
    torch.set_num_threads(1)
    for level in (0, 4, 8):
        for ratio in ("step", "sampler"):
            rules = {"async_level": level, "ratio": ratio, "learning_rate": RATE}
            ends = [fmean(train(s, STEPS, None, tiny_long(), **rules)["newest"]) for s in SEEDS]
            each = " ".join(f"{end:.2f}" for end in ends)
            print(
                f"level {level}, {ratio}: {fmean(ends):.3f} ± {stdev(ends):.3f} ({each})",
                flush=True,
            )


if __name__ == "__main__":
    main()
