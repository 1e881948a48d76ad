"""`intellect-trainer init`, and the commented config that it writes, sized for this machine."""

import json
import logging
from pathlib import Path
from typing import Annotated

import typer

from node import commands
from node.cli.command import JsonOption
from node.compute.launch import start_adviser
from node.errors import UserError
from node.model.memory.setup import PROPOSED_RANK, Setup
from node.model.precision import TINY_MODEL, choose_precision
from node.runtime.files import write_atomically
from node.runtime.hardware import computes_on_gpu, has_compute
from node.runtime.output import emit
from trainer.config import BUILT_IN_TASKS
from trainer.tasks.rows import SUFFIXES

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_PRESETS: dict[str, dict[str, float]] = {
    "lookup": {"steps": 13, "held": 100, "size": 16, "tokens": 4, "groups": 6, "rate": 3e-5},
    "tiny": {"steps": 50, "held": 100, "size": 8, "tokens": 1, "groups": 16, "rate": 1e-3},
    "tiny-long": {"steps": 16, "held": 100, "size": 8, "tokens": 40, "groups": 16, "rate": 4e-4},
    "file": {"steps": 2, "held": 0, "size": 16, "tokens": 64, "groups": 2, "rate": 1e-5},
}
_FILE_ON_GPU = {"steps": 100, "held": 100, "size": 8, "tokens": 1024, "groups": 8, "rate": 2e-6}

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
{quantization}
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
_INT4 = """\
# With [lora], a base in 4 bits takes a third of the memory, and answers a little worse.
# quantization = "int4\""""
_NEEDED_INT4 = """\
# This machine has no room for the model in 16 bits, so the adapter learns on a base in 4.
quantization = "int4\""""
_LORA_RATE_FACTOR = 10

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
    """Write a commented config for a run that this machine can train."""
    if path.exists():
        raise UserError(f"{path} exists already; name another file, or move this one away")
    name = Path(source).stem[:64] or "run"
    if source not in BUILT_IN_TASKS and (file := Path(source).expanduser()).exists():
        source = str(file.resolve())
    elif source.lower().endswith(SUFFIXES):
        raise UserError(f"the task file {source} does not exist")
    if model and Path(model).expanduser().is_dir():
        model = str(Path(model).expanduser().resolve())
    setup = _usual_setup(source)
    if model or computes_on_gpu():  # Any laptop has room for the default model.
        setup = _fitting(model or _usual_model(source), setup)
    try:
        write_atomically(path, render_config(name, model, source, setup).encode())
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from error
    chosen = f" It trains {setup}." if setup.memory else ""
    emit(
        as_json,
        f"Wrote {path}.{chosen} Next: {commands.start_run(str(path))}",
        config=str(path),
        lora=setup.has_lora,
        quantization="int4" if setup.in_int4 else None,
        max_tokens=setup.max_tokens,
        memory=setup.memory or None,
    )


def render_config(name: str, model: str | None, source: str, setup: Setup | None = None) -> str:
    model = model or _usual_model(source)
    setup = setup or _usual_setup(source)
    precision = choose_precision("auto", model)
    texts = {"name": name, "model": model, "source": source, "precision": precision}
    quoted = {key: json.dumps(text, ensure_ascii=False) for key, text in texts.items()}
    preset = _preset(source)
    rate = float(f"{preset['rate'] * (_LORA_RATE_FACTOR if setup.has_lora else 1):g}")
    return _TEMPLATE.format(
        **quoted,
        **preset | {"rate": rate, "tokens": setup.max_tokens},
        lora=_NEEDED_LORA if setup.has_lora else _LORA,
        quantization=_NEEDED_INT4 if setup.in_int4 else _INT4,
        checkpoints=json.dumps(setup.checkpoints_activations),
    )


def _usual_model(source: str) -> str:
    return TINY_MODEL if source.startswith("tiny") and source in _PRESETS else DEFAULT_MODEL


def _preset(source: str) -> dict[str, float]:
    return _PRESETS.get(source, _FILE_ON_GPU if computes_on_gpu() else _PRESETS["file"])


def _usual_setup(source: str) -> Setup:
    preset = _preset(source)
    return Setup(int(preset["groups"]), int(preset["size"]), int(preset["tokens"]))


def _fitting(model: str, wanted: Setup) -> Setup:
    """If none fits, it warns and gives the wanted one. The config may be for another machine."""
    if model == TINY_MODEL or not has_compute():
        return wanted
    try:
        advice = start_adviser().advise(model, wanted)
    except UserError as error:
        log.warning("%s", error)
        return wanted
    if not advice.setup:
        log.warning("%s does not fit %s; %s", model, advice.device, advice.instead())
    return advice.setup or wanted
