"""The estimate for one card beside the real peak, at the shapes of Qwen3 with fewer layers.

    SIMDEV=cuda PYTHONPATH=tests/support/simdev/site:. .venv/bin/python benchmarks/card_memory.py

That is the simulated card, which counts the bytes of tensors. On a real one, leave SIMDEV out.
One process generates 16 samples at a time, checks, and takes a gradient, in bf16 with an adapter
of rank 16. Prompts have 512 tokens, and answers 1,024. The cache has its full size from the start,
so only a few tokens are drawn. The estimate's share for the libraries is left out.
"""

import argparse
import gc
import json
import os
import random
import tempfile
from pathlib import Path

import smoke
import torch
from msgspec.structs import replace
from tokenizers import Tokenizer, models

from node.compute.launch import start_compute
from node.engines.interface import Request
from node.engines.replay import measure
from node.engines.torch.engine import TorchEngine
from node.model.loading import empty_model
from node.model.lora import plan_lora
from node.model.memory.estimate import DeviceEstimate
from node.model.memory.footprint import pack_tokens
from node.model.memory.needs import PROCESS_MEMORY, USUAL_SAMPLES
from node.proof.rollouts import Completion
from node.protocol.run import Model, Recipe, Sampling
from tests.support.devices import DEVICE, as_assigned
from tests.support.outlines import outline
from tests.support.tiny import tiny_config, write
from trainer.config import LoraConfig
from trainer.learner.learner import Learner
from trainer.learner.settings import training_load
from trainer.model.lora_spec import LoraSpec
from trainer.model.policy_files import write_policy
from trainer.model.quantising import write_int4

PROMPT, ANSWER, GROUP = smoke.pick((512, 1024, 8), (8, 16, 8))
PASS = 2048


def peak_since_last() -> int:
    if not os.environ.get("SIMDEV"):
        peak = torch.cuda.max_memory_allocated() if DEVICE.type == "cuda" else 0
        if peak:
            torch.cuda.reset_peak_memory_stats()
        return peak
    from tests.support.simdev.shim import counter

    peak = counter("peak").value
    counter("peak").value = counter("allocated").value
    return peak


def write_base(name: str, layers: int, in_int4: bool, root: Path) -> tuple[Path, LoraSpec]:
    description = root / "description"
    description.mkdir()
    settings = json.loads((outline(name, description) / "config.json").read_text())
    settings |= {"num_hidden_layers": layers} | smoke.pick(
        {}, {"hidden_size": 32, "vocab_size": 999}
    )
    (description / "config.json").write_text(json.dumps(settings))
    Tokenizer(models.BPE({"a": 0}, merges=[])).save(str(description / "tokenizer.json"))
    empty = empty_model(description, "bf16", torch.device("meta"))
    shapes = {name: each.shape for name, each in empty.named_parameters()}

    def noise(name: str) -> torch.Tensor:
        return torch.empty(shapes[name], dtype=torch.bfloat16).uniform_(-0.02, 0.02)

    write_policy(shapes, noise, description, root / "base")
    if in_int4:
        write_int4(root / "base", description, root / "int4")
    lora = plan_lora(LoraConfig(16), empty)
    return description, LoraSpec(lora, root / "base", root / "int4" if in_int4 else None)


def compare(name: str, layers: int, in_int4: bool, root: Path) -> None:
    description, spec = write_base(name, layers, in_int4, root)
    config = tiny_config(groups_per_step=8, optimizer_steps=1, micro_batch_tokens=PASS)
    config = replace(config, precision="bf16", lora=LoraConfig(16))
    config = replace(config, quantization="int4" if in_int4 else None)
    config = replace(config, sampling=replace(config.sampling, group_size=GROUP))
    sampling = Sampling(GROUP, ANSWER, 1.0)
    recipe = Recipe(Model("", "", "", 0, 1, 1), "bf16", sampling, (), PROMPT, lora=spec.lora)
    compute = start_compute(recipe)
    learner = Learner(config, description, lora_spec=spec, host=compute.policy)
    policy = write(learner, root / "policy")
    rng = random.Random(0)

    def tokens(count: int) -> tuple[int, ...]:
        return tuple(rng.choices(range(999), k=count))

    def assigned(samples: int, length: int) -> list:
        made = [Completion(tokens(length), ()) for _ in range(samples)]
        return as_assigned([Request(tokens(PROMPT), tuple(range(samples)))], [made])

    def train(length: int) -> None:
        ((_, group),) = assigned(2, length)
        learner.train([type(group)(0, group.prompt, group.completions, (0.0, 1.0))])

    train(2)  # The optimizer then has its moments.
    peak_since_last()
    engine = compute.policy.engine(policy)
    assert isinstance(engine, TorchEngine)
    # A simulated graph keeps every tensor that its step made, and a real one uses their room again.
    engine.graphs.is_in_use = not os.environ.get("SIMDEV")
    for ticket in range(USUAL_SAMPLES // GROUP):
        engine.add(ticket, Request(tokens(PROMPT), tuple(range(GROUP))), sampling)
    for _ in range(2):
        engine.advance()
    peaks = {"generating": peak_since_last()}
    engine.set_aside()
    peak_since_last()
    # As many tokens as one pass ever has.
    measure(
        compute.policy.model(policy),
        assigned(3, min(ANSWER, pack_tokens(DEVICE) // 3 - PROMPT)),
        1.0,
    )
    peaks["checking"] = peak_since_last()
    train(min(ANSWER, (PASS - PROMPT) // 2))
    peaks["training"] = peak_since_last()
    load = training_load(config, PROMPT, ANSWER)
    estimate = DeviceEstimate(description, load, "bf16", DEVICE).total(USUAL_SAMPLES)
    estimate -= PROCESS_MEMORY
    listed = ", ".join(f"{what} {size / 1e9:.2f} GB" for what, size in peaks.items())
    print(
        f"{name} with {layers} layers in {4 if in_int4 else 16} bits: {listed}. The estimate of "
        f"{estimate / 1e9:.2f} is {estimate / max(1, *peaks.values()):.2f} times the peak.",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--layers", type=int, default=smoke.pick(2, 1))
    layers = parser.parse_args().layers
    for name, in_int4 in (("Qwen/Qwen3-4B", False), ("Qwen/Qwen3-8B", True)):
        with tempfile.TemporaryDirectory() as root:
            compare(name, layers, in_int4, Path(root))
        gc.collect()


if __name__ == "__main__":
    main()
