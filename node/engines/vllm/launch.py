"""Whether vLLM can run a model as a validator would, and the memory that it is given."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from transformers import AutoConfig

from node.engines.choice import EngineChoice
from node.engines.vllm.adapter import RANKS, adapter_in
from node.engines.vllm.logits import DRAW_MEMORY
from node.errors import UserError
from node.model.loading import safe_settings
from node.model.memory.needs import PROCESS_MEMORY
from node.model.settings import why_only_torch
from node.model.tensors import holds_int4
from node.protocol.fields import GiB
from node.protocol.run import Precision
from node.runtime.hardware import Card, visible_cards

#: Those whose groups `make test-vllm` has a validator accept. Others need --engine vllm.
TESTED = frozenset(
    {"gemma2", "gemma3_text", "llama", "mistral", "olmo2", "phi3"}
    | {"qwen2", "qwen3", "qwen3_moe", "smollm3"}
)
_NO_FP16 = ("gemma2", "gemma3_text", "glm4")
# The rest is for what vLLM does not count: CUDA's own, and other programs' growth.
_SHARE_OF_FREE = 0.9
_CPU_CACHE = 2 * GiB

log = logging.getLogger(__name__)


def uses_vllm(folder: Path, precision: Precision, choice: EngineChoice) -> bool:
    """False if vLLM cannot run this model, and the choice lets torch take its place."""
    cause = _why_not_vllm(folder, precision, choice.falls_back)
    if not cause:
        return True
    if not choice.falls_back:
        raise UserError(f"vLLM cannot run this model: {cause}; pass --engine torch")
    log.warning("generating with torch, since vLLM cannot run this model: %s", cause)
    return False


def _why_not_vllm(folder: Path, precision: Precision, must_be_tested: bool) -> str | None:
    """What can be known before vLLM takes any memory."""
    config = AutoConfig.for_model(**safe_settings(folder))
    kind = config.model_type
    if cause := why_only_torch(folder):
        return cause
    if must_be_tested and kind not in TESTED:
        return f"the architecture {kind} has not been tested with vLLM (--engine vllm tries it)"
    if precision == "fp16" and kind in _NO_FP16:
        return f"vLLM refuses {kind} in fp16"
    adapter = adapter_in(folder)
    if adapter and adapter.rank > RANKS[-1]:
        return f"vLLM takes no adapter of a rank above {RANKS[-1]}"
    if precision == "fp32" and (holds_int4(folder) or (adapter and visible_cards())):
        return "vLLM's kernels for adapters and for 4-bit weights lack fp32"
    if (getattr(config, "rope_parameters", None) or {}).get("rope_type") == "dynamic":
        return "vLLM scales dynamic RoPE unlike transformers"
    return None


def memory_on_gpus(choice: EngineChoice, cards: Sequence[Card]) -> dict[str, Any]:
    """Options for `vllm.LLM`, whose own default fails if anything else is on the card."""
    if not cards:  # They are not NVIDIA's, so their memory is not known.
        return {"gpu_memory_utilization": choice.gpu_share or _SHARE_OF_FREE}
    fullest = min(cards, key=lambda card: card.free / card.memory)
    free = fullest.free / fullest.memory
    share = choice.gpu_share or _SHARE_OF_FREE * free
    if choice.max_memory:
        share = min(share, choice.max_memory / max(card.memory for card in cards))
    if share > free:
        raise UserError(
            f"--gpu-share asks for {share:.0%} of {fullest.name}, and {free:.0%} is free; "
            "lower it, or stop what else uses the card"
        )
    return {"gpu_memory_utilization": share - DRAW_MEMORY / fullest.memory}


def memory_on_cpu(choice: EngineChoice, weights: int) -> dict[str, Any]:
    """Options for `vllm.LLM`. `weights` is in bytes."""
    if choice.max_memory is None:
        return {"kv_cache_memory_bytes": _CPU_CACHE}
    room = choice.max_memory - weights - PROCESS_MEMORY
    if room <= 0:
        raise UserError(
            f"vLLM needs over {(weights + PROCESS_MEMORY) / 1e9:.1f} GB for this model, "
            "which --max-memory does not allow"
        )
    return {"kv_cache_memory_bytes": min(room, _CPU_CACHE)}
