"""The most bytes that torch's CPU allocator holds at once, which no other load changes."""

import gc
import random
from itertools import accumulate
from unittest.mock import patch

from msgspec.structs import replace
from torch.profiler import ProfilerActivity, profile

from node.model.memory.training import LearnerFootprint
from node.proof.rollouts import Completion, Group
from tests.support.lora import lora_spec_for
from tests.support.tiny import tiny_config
from trainer.config import LoraConfig
from trainer.learner.learner import Learner
from trainer.learner.settings import training_load


def peak_of(work):
    """Above what was held before. Only this thread's allocations are seen."""
    gc.collect()  # What is freed meanwhile would count against the peak.
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        work()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    return max(accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))


# Slices of logits as large as a real model's would hide all else that a small one takes.
@patch("node.model.memory.footprint._SLICE_LOGITS", 1 << 17)
def step_memory(folder, precision, tokens, checkpoints, ranks, rank=None):
    """A rank's peak over two steps on samples of this length, and the trainer's estimate of it."""
    rng = random.Random(0)
    config = tiny_config(
        groups_per_step=1, micro_batch_tokens=tokens, activation_checkpointing=checkpoints
    )
    config = replace(config, model=str(folder), precision=precision, lora=rank and LoraConfig(rank))
    lora_spec = lora_spec_for(config, folder)

    def group(samples, length):
        made = (Completion(tuple(rng.choices(range(300), k=length)), ()) for _ in range(samples))
        return Group(0, (1,) * 8, tuple(made), (0.0, 1.0) * (samples // 2))

    def work():
        learner = Learner(config, folder, ranks, lora_spec=lora_spec)
        learner.train([group(2, 2)])  # The optimizer then has its moments.
        learner.train([group(2 * ranks.count, tokens - 8)])

    footprint = LearnerFootprint(
        folder, training_load(config, 8, tokens - 8), precision, ranks.device
    )
    return peak_of(work), footprint.peak(ranks.count).total
