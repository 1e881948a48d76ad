"""`intellect-trainer init`, and the commented config that it writes, sized for a laptop."""

import json
import logging
import tomllib
from pathlib import Path
from typing import Annotated

import typer

from node.cli.command import JsonOption
from node.errors import UserError
from node.runtime.files import write_atomically
from node.runtime.hardware import has_compute
from node.runtime.output import emit
from trainer.config import BUILT_IN_TASKS, PROPOSED_RANK, TINY_MODEL, config_from
from trainer.model.precision import choose_precision
from trainer.run.launch import plan_memory
from trainer.tasks.rows import SUFFIXES

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_PRESETS: dict[str, dict[str, float]] = {
    "lookup": {"steps": 13, "held": 100, "size": 16, "tokens": 4, "groups": 6, "rate": 3e-5},
    "tiny": {"steps": 50, "held": 100, "size": 8, "tokens": 1, "groups": 16, "rate": 1e-3},
    "tiny-long": {"steps": 16, "held": 100, "size": 8, "tokens": 40, "groups": 16, "rate": 4e-4},
    "file": {"steps": 2, "held": 0, "size": 16, "tokens": 64, "groups": 2, "rate": 1e-5},
}

_TEMPLATE = """\
# Start this run with: intellect-trainer start FILE --local 1. docs/reference.md has every key.
name = {name}
# A Hugging Face name, a folder, or "tiny". Relative paths start from this file's folder.
model = {model}
steps = {steps}
seed = 0
# What workers and validators compute in. "fp32" leaves a cheat least room, but is slow on a GPU.
# "fp16" leaves less than "bf16", but some models overflow in it.
precision = {precision}
# Held-out accuracy is measured at the start, at the end, and this often between (0: never).
evaluate_every = 10

[tasks]
# "lookup", "tiny", a file or a data set. 'intellect-trainer tasks FILE' shows how one is read.
source = {source}
# Tasks that are never trained on, at most a fifth of all.
held_out = {held}
# With "owner" this machine grades, so answers stay private and you can edit the reward in mid-run.
# With "worker" volunteers grade. "auto" is "owner", unless every task is a code task.
graded_by = "auto"
# To use your own functions, pass --plugin FILE.py:NAME for each, and give them weights here.
# rewards = {{ math = 1.0, is_short = 0.2 }}

[sampling]
# Completions of each prompt. They form a group, and are compared with each other.
group_size = {size}
max_tokens = {tokens}
temperature = 1.0

[training]
# Groups in a step's batch. A group whose rewards are all equal has no signal and does not count.
groups_per_step = {groups}
optimizer_steps = 1
learning_rate = {rate}
warmup_steps = 3
max_grad_norm = 0.1
# "grpo" is the INTELLECT-2 paper's loss. The others are "dapo", "dr_grpo", "gspo" and "cispo".
loss = "grpo"
# Step s is generated with policy s - async_level.
async_level = 2
# "sampler" corrects for the age of that policy, which trains better. "step" is the paper's way.
ratio = "sampler"
# The run stops when one step has had this many groups with no signal.
max_filtered_groups = 200
# The same command resumes from the last save. A stop saves too.
save_every = 10
# Saves memory on long samples, at the cost of a second forward pass.
activation_checkpointing = {checkpoints}

{lora}
[pool]
# Keys of the validators that you trust, beside the one that the trainer runs itself.
validators = []
own_validator = true
# A private run is for those who have a ticket from you. Anyone can find and join a public one,
# and so gets the model's weights and the prompts.
public = false
"""


_LORA = f"""\
# To train a small adapter in place of the whole model, in far less memory, take the # off these.
# An adapter wants ten times the learning rate.
# [lora]
# rank = {PROPOSED_RANK}
"""
_NEEDED_LORA = f"""\
# This machine cannot train the whole model, so only a small adapter learns. See docs/algorithms.md.
[lora]
rank = {PROPOSED_RANK}
"""
_LORA_RATE_FACTOR = 10
# The tasks are not read yet. Few prompts are longer than this.
_USUAL_PROMPT = 512

log = logging.getLogger(__name__)


def init(
    path: Annotated[Path, typer.Argument(metavar="[RUN.toml]")] = Path("run.toml"),
    model: Annotated[
        str | None, typer.Option(help=f"A Hugging Face name or a folder. Default: {DEFAULT_MODEL}")
    ] = None,
    source: Annotated[
        str, typer.Option("--tasks", help="lookup, tiny, a file, or a Hugging Face data set.")
    ] = "lookup",
    as_json: JsonOption = False,
) -> None:
    """Write a commented config for a run that a laptop can train."""
    if path.exists():
        raise UserError(f"{path} exists already; name another file, or move this one away")
    name = Path(source).stem[:64] or "run"
    if source not in BUILT_IN_TASKS and (file := Path(source).expanduser()).exists():
        source = str(file.resolve())
    elif source.lower().endswith(SUFFIXES):
        raise UserError(f"the task file {source} does not exist")
    if model and Path(model).expanduser().is_dir():
        model = str(Path(model).expanduser().resolve())
    text, adapted = (render_config(name, model, source, each) for each in (False, True))
    adapts = bool(model and model != TINY_MODEL and _needs_lora(text, adapted, path))
    try:
        write_atomically(path, (adapted if adapts else text).encode())
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from error
    said = ", with [lora], since the whole model would not fit this machine" if adapts else ""
    next_step = f"Next: intellect-trainer start {path} --local 1"
    emit(as_json, f"Wrote {path}{said}. {next_step}", config=str(path), lora=adapts)


def render_config(name: str, model: str | None, source: str, adapts: bool = False) -> str:
    model = model or (
        TINY_MODEL if source.startswith("tiny") and source in _PRESETS else DEFAULT_MODEL
    )
    precision = choose_precision("auto", model)
    texts = {"name": name, "model": model, "source": source, "precision": precision}
    quoted = {key: json.dumps(text, ensure_ascii=False) for key, text in texts.items()}
    preset = _PRESETS.get(source, _PRESETS["file"])
    rate = float(f"{preset['rate'] * (_LORA_RATE_FACTOR if adapts else 1):g}")
    memory = {"lora": _NEEDED_LORA if adapts else _LORA, "checkpoints": json.dumps(adapts)}
    return _TEMPLATE.format(**quoted, **preset | {"rate": rate}, **memory)


def _needs_lora(whole: str, adapted: str, path: Path) -> bool:
    """Of two configs. It warns of what would still keep the chosen one from starting here."""
    if not has_compute():
        return False
    configs = (config_from(tomllib.loads(each), path) for each in (whole, adapted))
    plans = (plan_memory(each, _USUAL_PROMPT) for each in configs)
    is_needed = False
    try:
        plan = next(plans)
        if plan.spare() < 0:
            other = next(plans)
            is_needed = other.spare_alone() >= 0
            (other if is_needed else plan).check()
    except UserError as error:
        log.warning("%s", error)
    return is_needed
