"""Each part of a LoRA run on one NVIDIA GPU, with random bf16 weights in Qwen3-8B's shapes.

    PYTHONPATH=. python benchmarks/gpu.py

It needs what `make test-gpu` needs, 40 GB on the card, and 17 GB of disk. The learner is held to
what a card of 24 GB would give it. The engine makes its proofs, and `transformers.generate` none.
"""

import gc
import random
import tempfile
import time
from pathlib import Path

import torch
from msgspec.structs import replace as replace_field
from transformers import AutoModelForCausalLM

from node.engines.interface import Request
from node.model.loading import build_model, empty_model
from node.model.memory.training import LearnerFootprint
from node.proof.rollouts import Completion, Group
from node.protocol.run import Sampling
from tests.gpu.test_device import findings, generate
from tests.support.lora import lora_spec_for
from tests.support.outlines import outline
from tests.support.tiny import tiny_config, write
from trainer.config import LoraConfig
from trainer.learner.learner import Learner
from trainer.learner.settings import training_load
from trainer.model.policy_files import write_policy

GPU = torch.device("cuda")
PROMPT, SAMPLES, TOKENS = 100, 8, 128
# What is left of 24 GB beside the driver's context.
ROOM = 23.3e9


def timed(work):
    torch.cuda.synchronize()
    started = time.perf_counter()
    result = work()
    torch.cuda.synchronize()
    return result, time.perf_counter() - started


def write_base(description: Path, folder: Path) -> None:
    model = empty_model(description, "bf16", torch.device("meta"))
    shapes = {name: each.shape for name, each in model.named_parameters()}

    def weight(name):
        made = torch.ones(shapes[name], device=GPU, dtype=torch.bfloat16)
        return (made.normal_(std=0.02) if made.ndim > 1 else made).cpu()

    write_policy(shapes, weight, description, folder)


def train(description: Path, base: Path, folder: Path) -> Path:
    config = tiny_config(groups_per_step=1, learning_rate=1e-5)
    config = replace_field(config, precision="bf16", lora=LoraConfig(16))
    total = torch.cuda.get_device_properties(GPU).total_memory
    torch.cuda.set_per_process_memory_fraction(min(1.0, ROOM / total))
    learner = Learner(config, description, lora_spec=lora_spec_for(config, base))
    rng = random.Random(0)
    for length in (8, 3990):  # After the first step, the optimizer has its moments.
        made = (Completion(tuple(rng.choices(range(9999), k=length)), ()) for _ in range(4))
        group = Group(0, tuple(range(PROMPT)), tuple(made), (0.0, 1.0) * 2)
        _, seconds = timed(lambda group=group: learner.train([group]))
    estimate = (
        LearnerFootprint(base, training_load(config, PROMPT, length), "bf16", GPU).peak(1).total
    )
    print(
        f"The learner, with the reference: {group.token_count / seconds:.0f} tokens a second, "
        f"{torch.cuda.max_memory_allocated() / 1e9:.1f} GB, estimated {estimate / 1e9:.1f}"
    )
    torch.cuda.set_per_process_memory_fraction(1.0)
    return write(learner, folder)


def work(base: Path, policy: Path) -> None:
    model, seconds = timed(lambda: build_model(policy, "bf16", GPU))
    print(f"Loading the base and merging the adapter: {seconds:.1f} s")
    stock = AutoModelForCausalLM.from_pretrained(base, dtype=torch.bfloat16, device_map=GPU)
    for groups in (1, 8, 32):
        prompts = [tuple(range(n, n + PROMPT)) for n in range(groups)]
        requests = [Request(each, tuple(range(SAMPLES))) for each in prompts]
        rows = torch.tensor(prompts, device=GPU).repeat_interleave(SAMPLES, 0)
        options = {"do_sample": True, "top_k": 0, "attention_mask": torch.ones_like(rows)}
        for tokens in (4, TOKENS):  # The first is to warm up.
            sampling = Sampling(SAMPLES, tokens, 1.0)
            assigned, ours = timed(lambda: generate(model, requests, sampling))  # noqa: B023
            _, theirs = timed(lambda: stock.generate(rows, max_new_tokens=tokens, **options))  # noqa: B023
        found, checking = timed(lambda: findings(model, assigned, "bf16"))  # noqa: B023
        count, accepted = len(rows) * TOKENS, sum(f.judgement == "accepted" for f in found)
        print(
            f"{len(rows)} samples, in tokens a second: ours {count / ours:.0f}, transformers "
            f"{count / theirs:.0f}, checked at {count / checking:.0f}; "
            f"{accepted} of {groups} accepted"
        )
    print({name: round(max(f.statistics[name] for f in found), 4) for name in found[0].statistics})


def main(scratch: Path) -> None:
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    (description := scratch / "description").mkdir()
    write_base(outline("Qwen/Qwen3-8B", description), scratch / "base")
    policy = train(description, scratch / "base", scratch / "policy")
    gc.collect()
    work(scratch / "base", policy)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
