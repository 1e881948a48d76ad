"""The folders of a LoRA run: a policy, which is the base and an adapter, and an adapter alone."""

import json
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors.torch import save_file

from node.errors import UserError
from node.model.download import find_model
from node.model.hub import is_folder, split_revision
from node.model.loading import empty_model
from node.model.lora import new_adapter
from node.model.precision import TINY_MODEL
from node.model.stored_adapter import PREFIX
from node.protocol.run import Lora
from node.runtime.folders import link_folder
from node.runtime.model_files import (
    ADAPTED,
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    has_adapter,
    read_object,
)
from node.runtime.portable import make_portable, restore_signed
from node.runtime.scratch import ScratchFolder
from trainer.model.lora_spec import LoraSpec
from trainer.model.policy_files import finite, rewrite
from trainer.model.tokenizer import TOKENIZER_FILES, VOCABULARIES

_BASE = "base_model_name_or_path"
_STAND_IN_SPREAD = 0.005
_NOTICE = """\
This folder holds a base model and its LoRA adapter. Without the adapter the model is untrained.
In Python, load both: PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(DIR), DIR)
"""


def write_adapted(
    names: Iterable[str],
    read: Callable[[str], torch.Tensor],
    lora_spec: LoraSpec,
    folder: Path,
    dtype: torch.dtype = torch.bfloat16,
) -> None:
    """As `write_policy`. The base's weights are hard links, so only the adapter is written."""
    tensors = {PREFIX + name: finite(name, read(name).to(dtype)) for name in names}
    with _drafting(folder) as draft:
        link_folder(lora_spec.published, draft)
        restore_signed(draft)
        save_file(tensors, draft / ADAPTER_WEIGHTS, {"format": "pt"})
        _write_config(lora_spec.lora, lora_spec.lora.base or None, draft)
        (draft / ADAPTED).write_text(_NOTICE)


def write_stand_in(lora_spec: LoraSpec, folder: Path) -> None:
    """A policy with a small random adapter, which rounds as the run's will once it has learned."""
    outline = empty_model(lora_spec.base, "fp32", torch.device("meta"))
    generator = torch.Generator().manual_seed(0)
    weights = {
        name: torch.randn(weight.shape, generator=generator) * _STAND_IN_SPREAD
        for name, weight in new_adapter(outline, lora_spec.lora, seed=0).weights().items()
    }
    write_adapted(weights, weights.__getitem__, lora_spec, folder)


def export_adapted(
    policy: Path, description: Path, lora_spec: LoraSpec, folder: Path, merged: bool
) -> None:
    """One model, or the adapter with the tokenizer. That names its base on the hub, if it is there.

    Both are for the base in 16 bits, even if the adapter was trained on that in 4.
    """
    if merged:
        with ScratchFolder() as links:
            adapter = (policy / name for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS, ADAPTED))
            base = lora_spec.base if lora_spec.quantised else policy
            for name, path in {each.name: each for each in (*base.iterdir(), *adapter)}.items():
                (links / name).symlink_to(path.absolute())
            rewrite(links, description, folder)
        make_portable(folder)
        return
    with _drafting(folder) as draft:
        shutil.copyfile(policy / ADAPTER_WEIGHTS, draft / ADAPTER_WEIGHTS)
        _write_config(lora_spec.lora, lora_spec.lora.base or str(lora_spec.base.absolute()), draft)
        for name in TOKENIZER_FILES & {path.name for path in description.iterdir()}:
            shutil.copyfile(description / name, draft / name)
        make_portable(draft)


def with_its_base(name: str, scratch: Path) -> str:
    """A model's name as it is. For an adapter alone, `scratch` with links to it and its base.

    A tokenizer or a chat template that lies beside the adapter is the one that it was trained on.
    """
    if name == TINY_MODEL:
        return name
    folder = find_model(name)
    config = folder / ADAPTER_CONFIG
    if not config.exists() or (folder / "config.json").exists():
        return name
    settings = read_object(config)
    named = settings.get(_BASE)
    if not isinstance(named, str):
        raise UserError(f"{config} names no base; give it a {_BASE}")
    revision = settings.get("revision")
    if revision and not is_folder(named):
        named = f"{named}@{revision}"
    base = find_model(named)
    if has_adapter(base):
        raise UserError(f"{base}, the base that {config} names, has an adapter of its own")
    files = {path.name: path for path in base.iterdir()}
    own = {each: folder / each for each in TOKENIZER_FILES if (folder / each).is_file()}
    if own.keys() & {*VOCABULARIES}:  # Nothing of the base's tokenizer may then show through.
        files = {each: path for each, path in files.items() if each not in TOKENIZER_FILES}
    elif "tokenizer_config.json" in own and "chat_template" in read_object(
        own["tokenizer_config.json"]
    ):
        files.pop("chat_template.jinja", None)
    files |= own | {each: folder / each for each in (ADAPTER_CONFIG, ADAPTER_WEIGHTS)}
    generation = folder / "generation_config.json"
    if generation.is_file():
        files[generation.name] = generation
    for each, path in files.items():
        (scratch / each).symlink_to(path.absolute())
    (scratch / ADAPTED).write_text(_NOTICE)
    return str(scratch)


def _write_config(lora: Lora, base: str | None, folder: Path) -> None:
    name, revision = split_revision(base or "")
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        _BASE: name or None,
        **({"revision": revision} if revision else {}),
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "target_modules": lora.targets,
    }
    (folder / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2))


@contextmanager
def _drafting(folder: Path) -> Iterator[Path]:
    draft = folder.with_name(f".{folder.name}.draft")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir()
    yield draft
    draft.rename(folder)
