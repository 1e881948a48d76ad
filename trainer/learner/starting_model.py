"""The model that a run starts from: its folder, its tokenizer, and what a run says of it."""

import json
import tempfile
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedModel,
    PreTrainedTokenizerFast,
    Qwen2Config,
)

from node.engines.model import empty_model
from node.engines.weights import find_model
from node.errors import UserError
from node.protocol.fields import MAX_SENTENCE
from node.protocol.run import Model
from node.runtime.files import hash_file
from trainer.config import TINY_MODEL
from trainer.learner.policy_files import keep_buffers

_TINY_VOCABULARY = ["0", "1", "2", "3", "4", "=", "<eos>", "<unk>"]


class StartingModel:
    """`name` is a folder, a Hugging Face name or `tiny`. No weights are loaded."""

    def __init__(self, name: str, seed: int = 0) -> None:
        self.name = name
        if name == TINY_MODEL:
            self._scratch = tempfile.TemporaryDirectory(prefix="intellect-tiny-")
            self.folder = Path(self._scratch.name)
            torch.manual_seed(seed)
            # Not `save_pretrained`, which writes nothing on any rank but the first.
            save_file((model := _tiny_model()).state_dict(), self.folder / "model.safetensors")
            model.config.to_json_file(self.folder / "config.json")
            _tiny_tokenizer().save_pretrained(self.folder)
        else:
            self.folder = find_model(name)
        self.outline = empty_model(self.folder, "fp32", torch.device("meta"))
        self.context: int = self.outline.config.max_position_embeddings

    @cached_property
    def tokenizer(self) -> Any:
        try:
            tokenizer = AutoTokenizer.from_pretrained(self.folder, trust_remote_code=False)
        except (OSError, ValueError, RecursionError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise UserError(f"cannot load the tokenizer of {self.name!r}: {cause}") from error
        if not tokenizer("0 a", add_special_tokens=False)["input_ids"]:
            raise UserError(f"the model {self.name!r} has no tokenizer files")
        return tokenizer

    @cached_property
    def end_tokens(self) -> set[int]:
        listed = self._generation.eos_token_id
        ends = [self.tokenizer.eos_token_id, *(listed if isinstance(listed, list) else [listed])]
        return {token for token in ends if token is not None}

    def describe(self, folder: Path) -> Model:
        """Writes the files that are the same in every checkpoint."""
        self.tokenizer.save_pretrained(folder)
        config = self.outline.config
        settings = json.loads(config.to_json_string())
        settings |= {"dtype": "bfloat16", "architectures": [type(self.outline).__name__]}
        (folder / "config.json").write_text(json.dumps(settings, indent=2, sort_keys=True))
        self._generation.to_json_file(folder / "generation_config.json")
        keep_buffers(self.folder, folder)
        # The owner's paths are nobody else's business.
        name = Path(self.name).name if Path(self.name).is_absolute() else self.name
        return Model(
            name=name[:MAX_SENTENCE],
            config=hash_file(folder / "config.json"),
            tokenizer=hash_file(folder / "tokenizer.json"),
            parameters=self.outline.num_parameters(),
            vocabulary=config.vocab_size,
            width=config.hidden_size,
        )

    @cached_property
    def _generation(self) -> GenerationConfig:
        if (self.folder / "generation_config.json").exists():
            try:
                return GenerationConfig.from_pretrained(self.folder)
            except (OSError, ValueError, RecursionError) as error:
                path = self.folder / "generation_config.json"
                raise UserError(f"cannot read {path}: {error}") from error
        return GenerationConfig.from_model_config(self.outline.config)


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
        architectures=["Qwen2ForCausalLM"],
    )
    model = cast(Any, AutoModelForCausalLM).from_config(config)
    return cast(PreTrainedModel, model)


def _tiny_tokenizer() -> Any:
    numbers = {text: number for number, text in enumerate(_TINY_VOCABULARY)}
    tokenizer = Tokenizer(models.BPE(numbers, merges=[], unk_token="<unk>"))
    tokenizer.decoder = decoders.Fuse()
    return cast(Any, PreTrainedTokenizerFast)(
        tokenizer_object=tokenizer, eos_token="<eos>", unk_token="<unk>", pad_token="<eos>"
    )
