"""The trainer's estimate of a rank's memory, beside the peak of two real steps.

    PYTHONPATH=. .venv/bin/python benchmarks/trainer_memory.py

The peak is the most that torch's allocator holds on the CPU, so other load does not change it. The
models are random ones of 6 layers. With short samples their weights take most of the memory, and
with long ones their activations.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import smoke

from sim.swarm.processes import torchrun
from tests.support.allocations import step_memory
from tests.support.models import random_model
from trainer.learner.ranks import Ranks

SIZES = {"width": 128, "intermediate_size": 512, "num_hidden_layers": 6, "vocab_size": 2000}


class MemoryCase(NamedTuple):
    """A step to measure, on samples of so many `tokens`."""

    architecture: str
    precision: str
    tokens: int
    checkpointing: bool
    lora_rank: int | None = None


ALL_CASES = [
    MemoryCase("qwen3", "bf16", 32, True),
    MemoryCase("qwen3", "bf16", 1200, True),
    MemoryCase("qwen3", "bf16", 1200, False),
    MemoryCase("qwen3", "fp32", 1200, True),
    MemoryCase("gemma2", "bf16", 1200, True),
    MemoryCase("qwen3_moe", "bf16", 1200, True),
    MemoryCase("qwen3_5_text", "bf16", 600, True),
    MemoryCase("qwen3", "bf16", 32, True, 8),
    MemoryCase("qwen3", "bf16", 1200, True, 8),
    MemoryCase("qwen3", "bf16", 1200, False, 8),
    MemoryCase("qwen3", "fp32", 1200, True, 8),
    MemoryCase("llama", "bf16", 1200, True, 8),
]
CASES = smoke.pick(ALL_CASES, [MemoryCase("qwen3", "fp32", 16, False, 8)])
SETTINGS: dict[str, dict] = {
    "qwen3": {"head_dim": 32},
    "qwen3_5_text": {"layer_types": ["linear_attention", "full_attention"] * 3},
}


def main(scratch: Path) -> None:
    for architecture in {case.architecture for case in CASES}:
        settings = SIZES | SETTINGS.get(architecture, {})
        model = random_model(architecture, scratch / architecture, **settings)
        model.bfloat16().save_pretrained(scratch / architecture)
    subprocess.run([sys.executable, __file__, scratch], check=True)
    launcher, variables = torchrun(2, scratch)
    environment = {"OMP_NUM_THREADS": "1"} | os.environ | variables
    subprocess.run([sys.executable, *launcher, __file__, scratch], env=environment, check=True)


def rank(scratch: Path) -> None:
    ranks = Ranks()
    for architecture, precision, tokens, checkpoints, lora_rank in CASES:
        folder = scratch / architecture
        peak, estimate = step_memory(folder, precision, tokens, checkpoints, ranks, lora_rank)
        if not ranks.own:
            print(
                f"{architecture:13}{precision} {tokens:5} tokens, checkpointing {checkpoints!s:5}, "
                f"{'LoRA, ' if lora_rank else ''}ranks {ranks.count}: {peak / 1e6:4.0f} MB, "
                f"estimated {estimate / 1e6:4.0f}, {estimate / peak:.2f} x",
                flush=True,
            )
    os._exit(0)


if __name__ == "__main__":
    if sys.argv[1:]:
        rank(Path(sys.argv[1]))
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
