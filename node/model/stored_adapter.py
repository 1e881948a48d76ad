"""A LoRA adapter as PEFT stores it, read for a model to run with, or merged into its weights."""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import Conv1D

from node.errors import UserError
from node.model.adapters import DOWN, UP, widths_of
from node.model.conversions import in_text_part
from node.model.tensors import Rows, opened
from node.protocol.run import MAX_RANK
from node.runtime.model_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, has_adapter, read_object

#: PEFT stores a parameter under its name in the model, after this.
PREFIX = "base_model.model."
# With any of these set, the adapted weight is no longer the base's plus a product.
_VARIANTS = ("use_dora", "use_qalora", "rank_pattern", "alpha_pattern", "alora_invocation_tokens")
_MERGE_IT = "merge it into its base model with PEFT first"


class StoredAdapter:
    """The LoRA adapter in `folder`, checked against the shapes of `model`."""

    def __init__(self, folder: Path, model: torch.nn.Module) -> None:
        self._path = folder / ADAPTER_WEIGHTS
        self.rank, self.scale = _rank_and_scale(folder / ADAPTER_CONFIG)
        with opened(self._path) as file:
            self._keys = _by_own_name(file.keys())
            shapes = {own: tuple(file.get_slice(k).get_shape()) for own, k in self._keys.items()}
        head = getattr(model, "get_output_embeddings", lambda: None)()
        #: For each weight that it changes, whether that is stored transposed.
        self.weights: dict[str, bool] = {}
        for name, module in model.named_modules():
            widths = widths_of(module)
            if widths and module is not head:
                down = PREFIX + name + DOWN
                up = PREFIX + name + UP
                inputs, outputs = widths
                if shapes.get(down) == (self.rank, inputs) and shapes.get(up) == (
                    outputs,
                    self.rank,
                ):
                    self.weights[f"{name}.weight"] = isinstance(module, Conv1D)
                    del shapes[down], shapes[up]
        if shapes:
            key = self._keys[next(iter(shapes))]
            raise UserError(
                f"{key!r:.200} in {self._path} is not half of a pair of rank {self.rank} "
                f"for a linear layer of this model; if this is its model, {_MERGE_IT}"
            )

    def pairs(self) -> Iterator[tuple[str, torch.Tensor, torch.Tensor]]:
        """The name of each layer that it changes, with its matrices `down` and `up`."""
        with opened(self._path) as file:
            for name in self.weights:
                yield name.removesuffix(".weight"), *self._pair(file, name)

    def merged(
        self, name: str, base: torch.Tensor, device: torch.device, rows: Rows = ...
    ) -> torch.Tensor:
        """These rows of a weight, from the same rows of the base's. A changed one is fp32."""
        if name not in self.weights:
            return base
        with opened(self._path) as file:
            down, up = self._pair(file, name)
        left, right = (down.T, up.T) if self.weights[name] else (up, down)
        change: torch.Tensor = left[rows].to(device).float() @ right.to(device).float()
        return change.mul_(self.scale).add_(base.to(device))

    def _pair(self, file: Any, weight: str) -> tuple[torch.Tensor, torch.Tensor]:
        stem = PREFIX + weight.removesuffix(".weight")
        return file.get_tensor(self._keys[stem + DOWN]), file.get_tensor(self._keys[stem + UP])


def adapter_parameters(folder: Path) -> int:
    """Of the folder's adapter, if it has one."""
    if not has_adapter(folder):
        return 0
    with opened(folder / ADAPTER_WEIGHTS) as file:
        return sum(math.prod(file.get_slice(key).get_shape()) for key in file.keys())  # noqa: SIM118


def _by_own_name(keys: Sequence[str]) -> dict[str, str]:
    """Each stored key, by the one that it would have in an adapter of the language model alone.

    What an adapter of a multimodal model changes in its other parts has no bearing on text.
    """
    names = {key: in_text_part(key.removeprefix(PREFIX)) for key in keys}
    if not any(names.values()):
        return {key: key for key in keys}
    on_head = {key: key for key in keys if key.startswith(f"{PREFIX}lm_head")}
    return {PREFIX + name: key for key, name in names.items() if name} | on_head


def _rank_and_scale(path: Path) -> tuple[int, float]:
    config: Mapping[str, Any] = read_object(path)
    kind = config.get("peft_type")
    if kind != "LORA":
        raise UserError(f"{path} has the peft_type {kind!r:.40}, not 'LORA'; {_MERGE_IT}")
    if variant := next(filter(config.get, _VARIANTS), None):
        raise UserError(f"{path} sets {variant}, which plain LoRA lacks; {_MERGE_IT}")
    match config.get("r"), config.get("lora_alpha"):
        case int(rank), (int() | float()) as alpha if 1 <= rank <= MAX_RANK and abs(alpha) <= 1e6:
            return rank, alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
    raise UserError(f"{path} needs an r from 1 to {MAX_RANK}, and a lora_alpha of at most 1e6")
