"""From TRL's `model`, `processing_class` and `peft_config` to the keys of a config."""

import dataclasses
import json
import math
import os
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from intellect_node._errors import Error
from intellect_node._trl.fields import is_set
from intellect_node._trl.settings import Table, plain

_NO_BEARING_ON_LOADING = {
    *("attn_implementation", "device_map", "low_cpu_mem_usage", "use_cache", "trust_remote_code"),
}
_LOADING = {"revision", "dtype", "torch_dtype", "quantization_config", *_NO_BEARING_ON_LOADING}
_OF_LORA = {"r", "lora_alpha", "target_modules", "use_rslora"}
_NO_BEARING_ON_LORA = {
    *("task_type", "peft_type", "peft_version", "auto_mapping", "inference_mode", "revision"),
    *("base_model_name_or_path", "fan_in_fan_out", "runtime_config"),
}


class StartingPoint:
    """What a run is to start from. `model` is a name, a model, or one with PEFT's adapter."""

    def __init__(
        self, model: Any, tokenizer: Any, peft_config: Any, quantization: Any, args: Any
    ) -> None:
        self._model = model
        self._tokenizer = getattr(tokenizer, "tokenizer", tokenizer)
        self._loading = dict(args.model_init_kwargs or {}) if isinstance(model, str) else {}
        self._quantization = quantization or self._loading.get("quantization_config")
        self._has_adapter = hasattr(model, "peft_config")
        self._lora = model.peft_config["default"] if self._has_adapter else peft_config
        self._has_two_adapters = self._has_adapter and peft_config is not None
        self._allows_dropout = not args.disable_dropout

    @property
    def has_lora(self) -> bool:
        return self._lora is not None

    @property
    def is_in_fp32(self) -> bool:
        """Whether TRL would hold the weights that learn so, and save them so."""
        if isinstance(self._model, str):
            dtype = self._loading.get("dtype", self._loading.get("torch_dtype", "float32"))
        else:
            dtype = self._model.dtype
        return self._lora is not None or str(dtype).endswith("float32")

    def mistakes(self) -> Iterator[str]:
        for name in self._loading.keys() - _LOADING:
            yield f"model_init_kwargs[{name!r}]: only revision and dtype can be chosen"
        if self._quantization and not (
            getattr(self._quantization, "load_in_4bit", 0) and self._lora
        ):
            yield "quantization_config: it must have load_in_4bit, and needs a peft_config"
        if getattr(self._model, "is_quantized", False):
            yield "model: it is quantised already; pass its name and a quantization_config"
        if self._has_two_adapters:
            yield "peft_config: the model has an adapter already"
        if self._lora is None:
            return
        if plain(self._lora.peft_type) != "LORA":
            yield "peft_config: it must be a LoraConfig"
            return
        allowed = _OF_LORA | _NO_BEARING_ON_LORA
        if not self._allows_dropout:
            allowed.add("lora_dropout")
        if self._has_adapter:  # It has its weights already.
            allowed.add("init_lora_weights")
        for field in dataclasses.fields(self._lora):
            if field.name not in allowed and is_set(self._lora, field):
                value = getattr(self._lora, field.name)
                yield f"peft_config.{field.name}={value!r:.60}: an adapter here is plain LoRA"
        targets = self._lora.target_modules
        if isinstance(targets, str) and targets != "all-linear" and not self._has_adapter:
            yield f"peft_config.target_modules={targets!r:.60}: give a list, or 'all-linear'"

    def keys(self, folder: Path) -> Table:
        """What has no name on the Hub or on disk is written into `folder`."""
        name = self._name(folder / "model")
        table: Table = {"model": name, "quantization": "int4" if self._quantization else None}
        if self._tokenizer is not None:
            own = _load("AutoTokenizer", name)
            if own is None or _rules_of(own) != _rules_of(self._tokenizer):
                table["model"] = self._with_tokenizer(name, folder / "with-tokenizer")
            elif own.chat_template != self._tokenizer.chat_template:
                table["chat_template"] = self._tokenizer.chat_template
        if self._has_adapter:
            self._model.save_pretrained(folder / "adapter", selected_adapters=["default"])
            table["lora"] = {"adapter": str(folder / "adapter")}
        elif self._lora is not None:
            table["lora"] = self._new_adapter(name)
        return table

    def _name(self, folder: Path) -> str:
        model = self._model
        if isinstance(model, str):
            return _named(model, self._loading.get("revision"))
        base = model.get_base_model() if self._has_adapter else model
        weights = {
            name.replace(".base_layer.", "."): each
            for name, each in base.state_dict().items()
            if ".lora_" not in name
        }
        name = _named(base.name_or_path, getattr(base.config, "_commit_hash", None))
        if base.name_or_path and _is_stored_as(base, weights, name):
            return name
        base.save_pretrained(folder, state_dict=weights)
        if self._tokenizer is None:
            own = _load("AutoTokenizer", name)
            if own is None:
                raise Error("this model names no tokenizer; pass one as processing_class")
            own.save_pretrained(folder)
        return str(folder)

    def _with_tokenizer(self, name: str, folder: Path) -> str:
        self._tokenizer.save_pretrained(folder)
        for path in _folder_of(name).iterdir():
            is_the_models = path.name.endswith(("config.json", ".safetensors", ".index.json"))
            if is_the_models and not (folder / path.name).exists():
                (folder / path.name).symlink_to(path.absolute())
        return str(folder)

    def _new_adapter(self, name: str) -> Table:
        lora = self._lora
        targets = lora.target_modules
        if targets is None:
            kind = getattr(_load("AutoConfig", name), "model_type", None)
            usual = import_module("peft.utils").TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING
            if kind not in usual:
                raise Error("peft_config needs target_modules for this model")
            targets = usual[kind]
        return {
            "rank": lora.r,
            "alpha": lora.lora_alpha * (math.sqrt(lora.r) if lora.use_rslora else 1),
            "targets": targets if isinstance(targets, str) else sorted(targets),
        }


def _named(name: str, revision: str | None) -> str:
    if os.path.isdir(name):
        return os.path.abspath(name)
    return f"{name}@{revision}" if revision else name


def _load(kind: str, name: str) -> Any:
    """None if the model has no such part."""
    place, _, revision = (name, "", "") if os.path.isdir(name) else name.partition("@")
    with suppress(OSError, ValueError):
        loader = getattr(import_module("transformers"), kind)
        return loader.from_pretrained(place, revision=revision or None)
    return None


def _folder_of(name: str) -> Path:
    if os.path.isdir(name):
        return Path(name)
    repository, _, revision = name.partition("@")
    download = import_module("huggingface_hub").snapshot_download
    wanted = ["*.json", "model*.safetensors"]
    return Path(download(repository, revision=revision or None, allow_patterns=wanted))


def _is_stored_as(model: Any, weights: dict[str, Any], name: str) -> bool:
    """Whether a model in memory still has the weights and the settings that its name stands for."""
    stored = _load("AutoConfig", name)
    if stored is None or _settings_of(stored) != _settings_of(model.config):
        return False
    safe_open = import_module("safetensors").safe_open
    unseen = {each.data_ptr() for each in weights.values()}
    for path in _folder_of(name).glob("model*.safetensors"):
        with safe_open(path, "pt") as file:
            for key in weights.keys() & file.keys():
                own = weights[key]
                if own.is_meta or not file.get_tensor(key).to(own.dtype).equal(own.cpu()):
                    return False
                unseen.discard(own.data_ptr())
    return not unseen


def _settings_of(config: Any) -> Table:
    aside = ("_name_or_path", "dtype", "use_cache", "pad_token_id")
    return {name: value for name, value in config.to_dict().items() if name not in aside}


def _rules_of(tokenizer: Any) -> tuple[object, ...]:
    """All that bears on a run, but for the chat template. Nothing is padded here."""
    rules = json.loads(tokenizer.backend_tokenizer.to_str()) | {"padding": None, "truncation": None}
    return rules, tokenizer.bos_token, tokenizer.eos_token
