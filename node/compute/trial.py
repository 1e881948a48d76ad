"""A few seconds of the real engine, for `doctor --measure`.

The weights are random, so nothing is downloaded. Speed depends only on a model's shapes.
"""

import random
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from node.engines.choice import EngineChoice
from node.engines.interface import Engine, Request
from node.engines.replay import measure
from node.engines.torch.engine import TorchEngine
from node.engines.vllm.engine import VllmEngine
from node.model.devices import best_device, name_of
from node.model.loading import build_model
from node.proof.checks import AssignedGroup
from node.proof.rollouts import Group
from node.proof.thresholds import PROFILES, judge
from node.protocol.findings import Finding
from node.protocol.run import Precision, Sampling
from node.protocol.tasks import Assignment, Task
from node.runtime.watchdog import patiently

_GROUP_SIZE = 8
_PROMPT = 64
_FIRST_TOKENS = 8
_MOST_TOKENS = 512
_SECONDS = 4.0


@dataclass(frozen=True)
class Load:
    """What is generated: samples of a model with the shapes of a published one."""

    model: str
    settings: dict[str, Any]
    precision: Precision
    samples: int


_SMOLLM2: dict[str, Any] = {
    "model_type": "llama",
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
}
_QWEN: dict[str, Any] = {
    "model_type": "qwen2",
    "vocab_size": 151936,
    "hidden_size": 896,
    "intermediate_size": 4864,
    "num_hidden_layers": 24,
    "num_attention_heads": 14,
    "num_key_value_heads": 2,
}
_ON_CPU = Load("SmolLM2-135M", _SMOLLM2, "fp32", 16)
_ON_GPU = Load("Qwen2.5-0.5B", _QWEN, "fp16", 64)


class Trial:
    """Generates with a random model that it writes to `folder`, and then checks a group."""

    def __init__(self, folder: Path, choice: EngineChoice, load: Load | None = None) -> None:
        self._folder = folder
        self._choice = choice
        self._device = best_device(choice.device)
        self._load = load or (_ON_CPU if self._device.type == "cpu" else _ON_GPU)

    def generate(self) -> tuple[str, AssignedGroup]:
        """The engine's speed in words, and one of its groups."""
        load = self._load
        self._write_model()
        engine = self._start_engine()
        rng = random.Random(0)
        prompts = [rng.choices(range(100), k=_PROMPT) for _ in range(0, load.samples, _GROUP_SIZE)]
        requests = [Request(tuple(each), tuple(range(_GROUP_SIZE))) for each in prompts]
        tokens = _FIRST_TOKENS
        while True:  # Ever longer samples, until starting them is a small part of the time.
            started = time.perf_counter()
            made = engine.generate(requests, Sampling(_GROUP_SIZE, tokens, 1.0))
            seconds = time.perf_counter() - started
            if tokens >= _MOST_TOKENS or (tokens > _FIRST_TOKENS and 2 * seconds > _SECONDS):
                break
            tokens *= 4
        text = (
            f"{load.samples * tokens / seconds:.0f} tokens a second, for {load.samples} samples of "
            f"{tokens} from a model like {load.model} in {load.precision}, by {self._choice.name} "
            f"on {name_of(self._device)}"
        )
        first = requests[0]
        assignment = Assignment(0, 0, Task(first.prompt, ""), "", first.seeds)
        return text, (assignment, Group(0, first.prompt, tuple(made[0]), ()))

    def check(self, assigned: AssignedGroup) -> Finding:
        """As a validator would. After vLLM, restart the child first, to free the device."""
        precision = self._load.precision
        (measured,) = measure(build_model(self._folder, precision, self._device), [assigned], 1.0)
        return judge(measured.statistics, assigned[1].token_count, PROFILES[precision])

    @patiently()
    def _write_model(self) -> None:
        torch.manual_seed(0)
        config = AutoConfig.for_model(**self._load.settings, tie_word_embeddings=True)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        model.save_pretrained(self._folder)

    def _start_engine(self) -> Engine:
        precision = self._load.precision
        if self._choice.name == "vllm":
            return VllmEngine(self._folder, precision, _PROMPT + _MOST_TOKENS, self._choice)
        return TorchEngine(build_model(self._folder, precision, self._device))
