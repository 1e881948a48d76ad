"""A folder's config.json, as the settings of the text model that its weights make."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, cast

import torch
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    PreTrainedConfig,
)
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from node.errors import UserError
from node.model.conversions import plan_conversions
from node.model.tensors import StoredTensors, holds_int4, quantisation_of, stored_tensors
from node.runtime.model_files import ADAPTER_CONFIG, read_object

# Settings through which a config can make transformers fetch or run code.
_UNSAFE = ("auto_map", "quantization_config", "implementation", "kernel")
#: On text alone, these multimodal models give exactly the logits of their language model.
PLAIN_WRAPPERS = (
    "aya_vision",
    "deepseek_vl",
    "gemma3",
    "idefics2",
    "idefics3",
    "internvl",
    "lfm2_vl",
    "llava",
    "llava_next",
    "llava_onevision",
    "mistral3",
    "smolvlm",
    "vipllava",
)
_PLAIN_HEAD = {"final_logit_softcapping": None, "logits_scaling": 1.0}


def read_settings(folder: Path) -> dict[str, Any]:
    """What `AutoConfig.for_model` takes, with nothing in it that could run a stranger's code.

    If transformers has no causal model of the type, that is left to the caller to refuse.
    """
    path = folder / "config.json"
    if not path.exists() and (folder / ADAPTER_CONFIG).exists():
        raise UserError(f"{folder} holds an adapter; merge it into its base model first")
    settings = _safe(cast(Any, PreTrainedConfig)._decode_special_floats(read_object(path)))
    quantisation_of(folder)
    if "transformers_weights" in settings:
        raise UserError(
            f"{path} names its weights in transformers_weights; "
            "call them model.safetensors, and take that key out"
        )
    if settings.get("model_type") == "mistral" and "layer_types" in settings:
        settings["model_type"] = "ministral"  # As `AutoConfig.from_pretrained` reads it.
    kind = settings.get("model_type")
    if not isinstance(kind, str) or kind not in CONFIG_MAPPING:
        return settings
    with blaming(path):
        if "text_config" in CONFIG_MAPPING[kind].sub_configs:
            settings = _text_part(settings, folder)
        if settings["model_type"] not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
            return settings
        if _has_own_head(stored_tensors(folder), json.dumps(settings)):
            settings["tie_word_embeddings"] = False
    return settings


def why_only_torch(folder: Path) -> str | None:
    """What keeps another engine, which is given `read_settings`, from reading these files."""
    if quantisation_of(folder) and not holds_int4(folder):
        return "its weights are in FP8"
    return "it is multimodal" if "text_config" in read_object(folder / "config.json") else None


@contextmanager
def blaming(what: Path | str) -> Iterator[None]:
    """Blames `what` for any error of transformers, which answers an odd value with any type."""
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:300]
        raise UserError(f"cannot read {what}: {type(error).__name__}: {cause}") from error


def _safe(settings: dict[str, Any]) -> dict[str, Any]:
    def is_safe(name: str, value: object) -> bool:
        is_size = "kernel" in name and type(value) is int  # That of a convolution.
        return not name.startswith("_") and (is_size or not any(word in name for word in _UNSAFE))

    return {
        name: _safe(value) if isinstance(value, dict) else value
        for name, value in settings.items()
        if is_safe(name, value)
    }


def _text_part(settings: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Of a multimodal model, the language model that runs its text."""
    kind = settings["model_type"]
    whole = CONFIG_MAPPING[kind]
    causal = cast(Any, MODEL_FOR_CAUSAL_LM_MAPPING).get(whole, None)
    loads_alone = causal and causal.config_class is whole.sub_configs["text_config"]
    if not (loads_alone or kind in PLAIN_WRAPPERS):
        raise UserError(
            f"{folder} is a multimodal {kind!r} model, whose language model is not known to work "
            "the same by itself; take a text model, or save that part as a folder of its own"
        )
    config = AutoConfig.for_model(**settings)
    text = cast(Any, PreTrainedConfig)._decode_special_floats(
        json.loads(config.get_text_config().to_json_string())
    )
    if not loads_alone:  # The head belongs to the whole, which neither caps nor scales logits.
        text["tie_word_embeddings"] = bool(getattr(config, "tie_word_embeddings", False))
        text |= {name: value for name, value in _PLAIN_HEAD.items() if name in text}
    return _safe(text)


@lru_cache(maxsize=4)
def _has_own_head(stored: StoredTensors, settings: str) -> bool:
    """transformers overrules a config that ties two tensors if both are stored, and differ."""
    config = AutoConfig.for_model(**json.loads(settings))
    if not stored.files or not getattr(config, "tie_word_embeddings", False):
        return False
    with torch.device("meta"):
        model = cast(Any, AutoModelForCausalLM).from_config(config, attn_implementation="eager")
    plan = plan_conversions(model, stored.files)
    return any(
        head in plan
        and embeddings in plan
        and not stored.are_equal(plan[head].keys[0], plan[embeddings].keys[0])
        for head, embeddings in model.get_expanded_tied_weights_keys(all_submodels=True).items()
    )
