"""The model that a run starts from, and the Hugging Face folders that it is published as."""

import json
import shutil
from pathlib import Path
from typing import Any, cast

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    PretrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerFast,
    Qwen2Config,
)

from node.engines.model import ATTENTION, check_architecture
from node.errors import UserError
from node.protocol.fields import GiB
from trainer.config import TINY_MODEL

# The most that is held in memory while a checkpoint is written.
_FILE_SIZE = 2 * GiB
_TINY_VOCABULARY = ["0", "1", "2", "3", "4", "=", "<eos>", "<unk>"]


def load_model(name: str, seed: int) -> tuple[PreTrainedModel, Any]:
    """The model, in fp32, and its tokenizer. `name` is a folder, a Hugging Face name or `tiny`."""
    torch.manual_seed(seed)
    if name == TINY_MODEL:
        return _tiny_model(), _tiny_tokenizer()
    try:
        settings = PretrainedConfig.get_config_dict(name)[0]
        if not settings:
            raise OSError("it has no config.json")
        check_architecture(settings)
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        model, report = cast(Any, AutoModelForCausalLM).from_pretrained(
            name,
            dtype=torch.float32,
            attn_implementation=ATTENTION,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        cause = str(error).strip().partition("\n")[0]
        if not Path(name).is_dir():
            cause = f"it is not a folder, and Hugging Face did not give it ({cause})"
        raise UserError(f"cannot load the model {name!r}: {cause}") from error
    if report["missing_keys"]:
        raise UserError(f"the model {name!r} lacks the tensor {min(report['missing_keys'])}")
    if not tokenizer("0 a", add_special_tokens=False)["input_ids"]:
        raise UserError(f"the model {name!r} has no tokenizer files")
    return model, tokenizer


def end_tokens(model: PreTrainedModel, tokenizer: Any) -> set[int]:
    listed = model.generation_config.eos_token_id if model.generation_config else None
    ends = [tokenizer.eos_token_id, *(listed if isinstance(listed, list) else [listed])]
    return {token for token in ends if token is not None}


def save_description(model: PreTrainedModel, tokenizer: Any, folder: Path) -> None:
    """The files that are the same in every checkpoint."""
    tokenizer.save_pretrained(folder)
    settings = json.loads(model.config.to_json_string())
    settings |= {"dtype": "bfloat16", "architectures": [type(model).__name__]}
    (folder / "config.json").write_text(json.dumps(settings, indent=2, sort_keys=True))
    if model.generation_config:
        model.generation_config.to_json_file(folder / "generation_config.json")


def save_checkpoint(model: PreTrainedModel, description: Path, folder: Path) -> None:
    """The weights in bf16, beside a copy of the description. A tied weight is written once."""
    folder.mkdir()
    for path in description.iterdir():
        if path.is_file():
            shutil.copyfile(path, folder / path.name)
    parts: list[dict[str, torch.Tensor]] = [{}]
    size = 0
    for name, parameter in model.named_parameters():
        if parts[-1] and size + 2 * parameter.numel() > _FILE_SIZE:
            parts.append({})
            size = 0
        parts[-1][name] = parameter.detach()
        size += 2 * parameter.numel()
    names = [f"model-{n:05}-of-{len(parts):05}.safetensors" for n in range(1, len(parts) + 1)]
    if len(parts) == 1:
        names = ["model.safetensors"]
    else:
        places = {tensor: name for name, part in zip(names, parts, strict=True) for tensor in part}
        index = {"metadata": {"total_size": 2 * model.num_parameters()}, "weight_map": places}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
    for name, part in zip(names, parts, strict=True):
        tensors = {key: value.to("cpu", torch.bfloat16).contiguous() for key, value in part.items()}
        save_file(tensors, folder / name, {"format": "pt"})


def _tiny_model() -> PreTrainedModel:
    config = Qwen2Config(
        vocab_size=len(_TINY_VOCABULARY),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=8192,
        eos_token_id=_TINY_VOCABULARY.index("<eos>"),
    )
    model = cast(Any, AutoModelForCausalLM).from_config(config, attn_implementation=ATTENTION)
    return cast(PreTrainedModel, model)


def _tiny_tokenizer() -> Any:
    numbers = {text: number for number, text in enumerate(_TINY_VOCABULARY)}
    tokenizer = Tokenizer(models.BPE(numbers, merges=[], unk_token="<unk>"))
    tokenizer.decoder = decoders.Fuse()
    return cast(Any, PreTrainedTokenizerFast)(
        tokenizer_object=tokenizer, eos_token="<eos>", unk_token="<unk>", pad_token="<eos>"
    )
