"""Each part of a LoRA run on one NVIDIA GPU, with random bf16 weights in Qwen3-8B's shapes.

    PYTHONPATH=. python benchmarks/gpu.py

It needs what `make test-gpu` needs, 40 GB on the card, and 17 GB of disk. The learner is held to
what a card of 24 GB would give it. The engine makes its proofs, and `transformers.generate` none.
"""

import gc
import json
import math
import random
import tempfile
import time
from pathlib import Path

import smoke
import torch
from msgspec.structs import replace as replace_field
from transformers import AutoModelForCausalLM

from node.engines.interface import Request
from node.model.loading import build_model, empty_model
from node.model.memory.training import LearnerFootprint
from node.proof.rollouts import Completion, Group
from node.protocol.run import Sampling
from tests.support.devices import findings, generate
from tests.support.lora import lora_spec_for
from tests.support.outlines import outline
from tests.support.tiny import tiny_config, write
from trainer.config import LoraConfig
from trainer.learner.learner import Learner
from trainer.learner.settings import training_load
from trainer.model.policy_files import write_policy

# Only a smoke run can do without a card.
IS_ON_GPU = torch.cuda.is_available() or not smoke.IS_ON
DEVICE = torch.device("cuda" if IS_ON_GPU else "cpu")
PROMPT = 100
SAMPLES = 8
TOKENS = smoke.pick(128, 8)
SMOKE_SHAPES = {
    "vocab_size": 10_000,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
}
# What is left of 24 GB beside the driver's context.
ROOM = 23.3e9


def synchronize() -> None:
    if IS_ON_GPU:
        torch.cuda.synchronize()


def limit_memory(size: float) -> None:
    if IS_ON_GPU:
        total = torch.cuda.get_device_properties(DEVICE).total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, size / total))


def timed(work, *arguments, **options):
    synchronize()
    started = time.perf_counter()
    result = work(*arguments, **options)
    synchronize()
    return result, time.perf_counter() - started


def write_base(description: Path, folder: Path) -> None:
    model = empty_model(description, "bf16", torch.device("meta"))
    shapes = {name: each.shape for name, each in model.named_parameters()}

    def weight(name):
        made = torch.ones(shapes[name], device=DEVICE, dtype=torch.bfloat16)
        return (made.normal_(std=0.02) if made.ndim > 1 else made).cpu()

    write_policy(shapes, weight, description, folder)


def train(description: Path, base: Path, folder: Path) -> Path:
    config = tiny_config(groups_per_step=1, learning_rate=1e-5)
    config = replace_field(config, precision="bf16", lora=LoraConfig(16))
    limit_memory(ROOM)
    learner = Learner(config, description, lora_spec=lora_spec_for(config, base))
    rng = random.Random(0)
    for length in (8, smoke.pick(3990, 16)):  # After the first step, the optimizer has its moments.
        made = (Completion(tuple(rng.choices(range(9999), k=length)), ()) for _ in range(4))
        group = Group(0, tuple(range(PROMPT)), tuple(made), (0.0, 1.0) * 2)
        _, seconds = timed(learner.train, [group])
    estimate = (
        LearnerFootprint(base, training_load(config, PROMPT, length), "bf16", DEVICE).peak(1).total
    )
    peak = torch.cuda.max_memory_allocated() if IS_ON_GPU else 0
    print(
        f"The learner, with the reference: {group.token_count / seconds:.0f} tokens a second, "
        f"{peak / 1e9:.1f} GB, estimated {estimate / 1e9:.1f}"
    )
    limit_memory(math.inf)
    return write(learner, folder)


def work(base: Path, policy: Path) -> None:
    model, seconds = timed(build_model, policy, "bf16", DEVICE)
    print(f"Loading the base and the adapter: {seconds:.1f} s")
    stock = AutoModelForCausalLM.from_pretrained(base, dtype=torch.bfloat16, device_map=DEVICE)
    for groups in smoke.pick((1, 8, 32), (2,)):
        prompts = [tuple(range(n, n + PROMPT)) for n in range(groups)]
        requests = [Request(each, tuple(range(SAMPLES))) for each in prompts]
        rows = torch.tensor(prompts, device=DEVICE).repeat_interleave(SAMPLES, 0)
        options = {"do_sample": True, "top_k": 0, "attention_mask": torch.ones_like(rows)}
        for tokens in (4, TOKENS):  # The first is to warm up.
            sampling = Sampling(SAMPLES, tokens, 1.0)
            assigned, ours = timed(generate, model, requests, sampling)
            _, theirs = timed(stock.generate, rows, max_new_tokens=tokens, **options)
        found, checking = timed(findings, model, assigned, "bf16")
        count = len(rows) * TOKENS
        accepted = sum(f.judgement == "accepted" for f in found)
        print(
            f"{len(rows)} samples, in tokens a second: ours {count / ours:.0f}, transformers "
            f"{count / theirs:.0f}, checked at {count / checking:.0f}; "
            f"{accepted} of {groups} accepted"
        )
    print({name: round(max(f.statistics[name] for f in found), 4) for name in found[0].statistics})


def main(scratch: Path) -> None:
    print(f"{torch.cuda.get_device_name() if IS_ON_GPU else 'CPU'}, torch {torch.__version__}")
    description = scratch / "description"
    description.mkdir()
    config = outline("Qwen/Qwen3-8B", description) / "config.json"
    if smoke.IS_ON:
        config.write_text(json.dumps(json.loads(config.read_text()) | SMOKE_SHAPES))
    write_base(description, scratch / "base")
    policy = train(description, scratch / "base", scratch / "policy")
    gc.collect()
    work(scratch / "base", policy)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
