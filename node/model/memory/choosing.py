"""The way to train a model that fits one device, for `init` and `doctor`."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from node.model.devices import best_device
from node.model.download import find_model
from node.model.loading import context_of, empty_model, why_not_int4
from node.model.memory.devices import Devices
from node.model.memory.estimate import DeviceEstimate
from node.model.memory.needs import USUAL_SAMPLES
from node.model.memory.setup import PROPOSED_RANK, Advice, Setup
from node.model.memory.training import TrainingLoad
from node.model.precision import choose_precision
from node.protocol.run import Precision
from node.runtime.hardware import used_device
from node.runtime.scratch import ScratchFolder
from node.runtime.watchdog import patiently

# The tasks are not read yet. Few prompts are longer than this.
_USUAL_PROMPT = 512
# Answers are halved to fit, but with fewer tokens than this a model has no room to reason.
_SHORTEST_ANSWER = 256
_SHAPE = (
    *("model_type", "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "tie_word_embeddings"),
)
# The largest first.
_PUBLISHED = {
    "Qwen/Qwen3-32B": ("qwen3", 151936, 5120, 25600, 64, 64, 8, 128, False),
    "Qwen/Qwen3-14B": ("qwen3", 151936, 5120, 17408, 40, 40, 8, 128, False),
    "Qwen/Qwen3-8B": ("qwen3", 151936, 4096, 12288, 36, 32, 8, 128, False),
    "Qwen/Qwen3-4B": ("qwen3", 151936, 2560, 9728, 36, 32, 8, 128, True),
    "Qwen/Qwen3-1.7B": ("qwen3", 151936, 2048, 6144, 28, 16, 8, 128, True),
    "Qwen/Qwen3-0.6B": ("qwen3", 151936, 1024, 3072, 28, 16, 8, 128, True),
    "HuggingFaceTB/SmolLM2-360M-Instruct": ("llama", 49152, 960, 2560, 32, 15, 5, 64, True),
    "HuggingFaceTB/SmolLM2-135M-Instruct": ("llama", 49152, 576, 1536, 30, 9, 3, 64, True),
}


@dataclass(frozen=True)
class _Lora:
    rank: int = PROPOSED_RANK
    alpha: float = 1.0
    targets: str = "all-linear"


class Adviser:
    """Says how the device in use could train a model alone."""

    def __init__(self) -> None:
        self._devices = Devices.like(best_device(used_device()))

    @patiently()
    def advise(self, model: str | None, wanted: Setup) -> Advice:
        """With no model, it is for the largest that fits. Only a model's config is downloaded."""
        devices = self._devices
        setup = None
        if model:
            folder = find_model(model, with_weights=False)
            setup = choose_setup(folder, wanted, choose_precision("auto", folder), devices)
        largest = None if setup else largest_model(wanted, choose_precision("auto", ""), devices)
        return Advice(devices.describe(), setup, largest)


def choose_setup(
    folder: Path, wanted: Setup, precision: Precision, devices: Devices
) -> Setup | None:
    """The first that fits: the whole model, an adapter, an adapter on 4 bits, shorter answers.

    `wanted` gives the sizes. The folder need have no weights.
    """
    outline = empty_model(folder, precision, torch.device("meta"), in_int4=False)
    wanted = replace(wanted, max_tokens=min(wanted.max_tokens, context_of(outline.config) // 2))
    for setup in _in_order(wanted, takes_int4=not why_not_int4(outline)):
        needed = memory_for(folder, setup, precision, devices.kind)
        if needed <= devices.usable:
            return replace(setup, memory=needed)
    return None


def largest_model(
    wanted: Setup, precision: Precision, devices: Devices
) -> tuple[str, Setup] | None:
    """Of some well-known ones, the name of the largest that fits with these sizes, and how."""
    leanest = replace(wanted, checkpoints_activations=True, has_lora=True, in_int4=True)
    with ScratchFolder() as folder:
        for name, shape in _PUBLISHED.items():
            settings = dict(zip(_SHAPE, shape, strict=True))
            (folder / "config.json").write_text(json.dumps(settings))
            if memory_for(folder, leanest, precision, devices.kind) <= devices.usable:
                setup = choose_setup(folder, wanted, precision, devices)
                assert setup
                return name, setup
    return None


def memory_for(folder: Path, setup: Setup, precision: Precision, device: torch.device) -> int:
    """With the usual number of samples at a time, and the defaults of the other settings."""
    load = TrainingLoad(
        groups_per_step=setup.groups,
        updates_per_step=1,
        group_size=setup.group_size,
        prompt_tokens=_USUAL_PROMPT,
        answer_tokens=setup.max_tokens,
        micro_batch_tokens=8192,
        checkpoints_activations=setup.checkpoints_activations,
        has_kl_term=True,
        lora=_Lora() if setup.has_lora else None,
        in_int4=setup.in_int4,
    )
    return DeviceEstimate(folder, load, precision, device).total(USUAL_SAMPLES)


def _in_order(wanted: Setup, takes_int4: bool) -> Iterator[Setup]:
    yield wanted
    lean = replace(wanted, checkpoints_activations=True)
    if lean != wanted:
        yield lean
    lean = replace(lean, has_lora=True)
    yield lean
    if takes_int4:
        lean = replace(lean, in_int4=True)
        yield lean
    while lean.max_tokens // 2 >= _SHORTEST_ANSWER:
        lean = replace(lean, max_tokens=lean.max_tokens // 2)
        yield lean
