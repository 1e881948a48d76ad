"""The model that a run starts from: its folder, its tokenizer, and what a run says of it."""

import copy
import json
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models
from transformers import (
    AutoModelForCausalLM,
    GenerationConfig,
    PreTrainedModel,
    PreTrainedTokenizerFast,
    Qwen2Config,
)

from node.errors import UserError
from node.model.download import find_model
from node.model.hub import is_folder, name_of_snapshot, split_revision
from node.model.loading import context_of, empty_model
from node.model.precision import TINY_MODEL
from node.model.settings import blaming, why_only_torch
from node.protocol.fields import MAX_SENTENCE, Digest, digest_of
from node.protocol.run import Model
from node.runtime.files import hash_file
from node.runtime.model_files import ADAPTED, ADAPTER_CONFIG, has_adapter, read_object
from node.runtime.scratch import ScratchFolder
from trainer.model.description import write_description
from trainer.model.model_hashes import hash_model
from trainer.model.policy_files import keep_buffers
from trainer.model.tokenizer import tokenizer_as_written, tokenizer_by_class
from trainer.tasks.chat.format import ChatFormat

_SMALL_FILES = (".json", ".jinja", ".txt", ".model")
_TINY_VOCABULARY = ["0", "1", "2", "3", "4", "=", "<eos>", "<unk>"]


class StartingModel:
    """A model by its `name`: a folder, a Hugging Face name or `tiny`. No weights are loaded."""

    def __init__(self, name: str, seed: int = 0) -> None:
        self.name = name
        if name == TINY_MODEL:
            self._scratch = ScratchFolder()
            self.folder = self._scratch.path
            torch.manual_seed(seed)
            # Not `save_pretrained`, which writes nothing on any rank but the first.
            model = _tiny_model()
            save_file(model.state_dict(), self.folder / "model.safetensors")
            model.config.to_json_file(self.folder / "config.json")
            _tiny_tokenizer().save_pretrained(self.folder)
        else:
            self.folder = find_model(name)
        self.outline = empty_model(self.folder, "fp32", torch.device("meta"), in_int4=False)
        self.context = context_of(self.outline.config)

    @cached_property
    def tokenizer(self) -> Any:
        read = tokenizer_by_class if self.name == TINY_MODEL else tokenizer_as_written
        tokenizer = read(self.folder)
        if not tokenizer("0 a", add_special_tokens=False)["input_ids"]:
            raise UserError(f"the model {self.name!r} has no tokenizer files")
        return tokenizer

    def with_chat_template(self, template: str | None) -> "StartingModel":
        """The same model, whose tokenizer has this template in the place of its own."""
        if template is None:
            return self
        other = copy.copy(self)
        other.tokenizer = copy.copy(self.tokenizer)
        other.tokenizer.chat_template = template
        return other

    def chat(self, now: datetime | None = None) -> ChatFormat:
        """A chat template that prints the date takes `now`."""
        listed = self._generation.eos_token_id
        ends = [
            each for each in (listed if isinstance(listed, list) else [listed]) if each is not None
        ]
        if not all(type(each) is int and 0 <= each < 1 << 24 for each in ends):
            raise UserError(f"eos_token_id in {self.folder} must be token ids, not {listed!r:.80}")
        return ChatFormat(self.tokenizer, ends, now)

    @property
    def hub_name(self) -> str:
        """Under which anyone can load these very modules and weights, or else empty."""
        if self.name == TINY_MODEL or why_only_torch(self.folder) or has_adapter(self.folder):
            return ""
        return name_of_snapshot(self.folder) if is_folder(self.name) else self.pinned_name

    @property
    def place(self) -> str | Path:
        """Its folder, unless it is the tiny one."""
        return self.name if self.name == TINY_MODEL else self.folder

    @property
    def pinned_name(self) -> str:
        """A model from Hugging Face is named with the commit that was loaded."""
        if self.name == TINY_MODEL or is_folder(self.name):
            return self.name
        return f"{split_revision(self.name)[0]}@{self.folder.name}"

    def hashes(self, cache: Path | None = None) -> dict[str, Digest]:
        """Of its files. The tiny model has none: it is made from the seed."""
        return {} if self.name == TINY_MODEL else hash_model(self.folder, cache)

    def digest(self) -> Digest:
        """Stands for its name, and for the files that say how its weights are to be run."""
        paths = [] if self.name == TINY_MODEL else sorted(self.folder.iterdir())
        files = [(p.name, hash_file(p)) for p in paths if p.suffix in _SMALL_FILES and p.is_file()]
        return digest_of(json.dumps([self._public_name, files]).encode())

    def describe(self, folder: Path) -> Model:
        """Writes the files that are the same in every checkpoint."""
        if (self.folder / ADAPTER_CONFIG).exists() and not has_adapter(self.folder):
            raise UserError(
                f"{self.folder} holds both a model and an adapter, which may or may not be merged "
                f"into it. To apply the adapter, add an empty file {ADAPTED}; "
                f"to leave it out, move {ADAPTER_CONFIG} away"
            )
        write_description(self.folder, self.outline, self.tokenizer, folder)
        keep_buffers(self.folder, folder)
        config = self.outline.config
        return Model(
            name=self._public_name,
            config=hash_file(folder / "config.json"),
            tokenizer=hash_file(folder / "tokenizer.json"),
            parameters=self.outline.num_parameters(),
            vocabulary=config.vocab_size,
            width=config.hidden_size,
        )

    @property
    def _public_name(self) -> str:
        """The owner's paths are nobody else's business."""
        name = split_revision(self.name)[0]
        return (Path(name).absolute().name if is_folder(name) else name)[:MAX_SENTENCE]

    @cached_property
    def _generation(self) -> GenerationConfig:
        path = self.folder / "generation_config.json"
        if not path.exists():
            return GenerationConfig.from_model_config(self.outline.config)
        with blaming(path):
            return GenerationConfig.from_dict(read_object(path))


def tokenizer_of(name: str) -> Any:
    """It needs none of the weights."""
    if name == TINY_MODEL:
        return _tiny_tokenizer()
    return tokenizer_as_written(find_model(name, with_weights=False))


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
