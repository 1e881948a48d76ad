"""A policy's adapter, as vLLM takes it beside its base."""

import json
from itertools import count
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from node.model.adapters import DOWN, UP
from node.model.loading import empty_model
from node.model.stored_adapter import PREFIX, StoredAdapter
from node.runtime.model_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, has_adapter
from node.runtime.scratch import ScratchFolder

#: vLLM makes room for an adapter of one of these ranks.
RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)

_numbers = count(1)


def adapter_in(folder: Path) -> StoredAdapter | None:
    if not has_adapter(folder):
        return None
    return StoredAdapter(folder, empty_model(folder, "bf16", torch.device("meta")))


def lora_options(adapter: StoredAdapter | None) -> dict[str, Any]:
    """For `vllm.LLM`."""
    if adapter is None:
        return {}
    return {"enable_lora": True, "max_lora_rank": next(n for n in RANKS if n >= adapter.rank)}


class VllmAdapter:
    """A copy in a folder of our own, since vLLM is never shown a stranger's config."""

    def __init__(self, adapter: StoredAdapter) -> None:
        from vllm.lora.request import LoRARequest

        self._scratch = ScratchFolder()
        folder = self._scratch.path
        tensors: dict[str, torch.Tensor] = {}
        targets = set()
        for name, down, up in adapter.pairs():
            tensors |= {PREFIX + name + DOWN: down, PREFIX + name + UP: up}
            targets.add(name.rpartition(".")[2])
        save_file(tensors, folder / ADAPTER_WEIGHTS)
        alpha = adapter.scale * adapter.rank
        config = {"r": adapter.rank, "lora_alpha": alpha, "target_modules": sorted(targets)}
        (folder / ADAPTER_CONFIG).write_text(json.dumps(config))
        number = next(_numbers)
        #: To go with each request.
        self.request = LoRARequest(str(number), number, str(folder))
