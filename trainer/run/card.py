"""The model card of a result: its base, its data, its recipe, its curve and its contributors.

It is meant to be published, so it has no path, address or ticket, and only the start of a key.
"""

import json
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import tomli_w

from node.model.hub import is_folder, split_revision
from node.protocol.fields import MiB, digest_of, short
from node.protocol.run import recipe_of
from node.runtime.files import write_atomically
from node.runtime.model_files import ADAPTER_CONFIG
from node.runtime.reading import read_limited
from trainer.metrics.events import read_events
from trainer.state.results import Results

_FILE = "README.md"
# The last line has the digest of the others, which tells whether its user has edited the card.
_MARK = "<!-- intellect-node "
_MAX_SIZE = 16 * MiB
_ROWS_OF_THE_CURVE = 20
_NAMED_CONTRIBUTORS = 100
_BAR_WIDTH = 20
_RECIPE = ("steps", "epochs", "seed", "quantization", "sampling", "training", "lora", "length")

log = logging.getLogger(__name__)

Node = Mapping[str, Any]


def has_card(folder: Path) -> bool:
    path = folder / _FILE
    return path.is_file() and _MARK.encode() in read_limited(path, _MAX_SIZE)


def write_card(folder: Path, results: Results, step: int, nodes: Sequence[Node] = ()) -> None:
    """For the weights of this step in `folder`. A README that its user wrote or edited stays.

    The `nodes` are by default those that the run last finished with.
    """
    path = folder / _FILE
    if path.exists():
        before = read_limited(path, _MAX_SIZE)
        if _marked(before.rpartition(_MARK.encode())[0]) != before:
            return log.info("%s is yours, so no model card is written there", path)
    events = [each for each in read_events(results.metrics) if each.get("step", 0) <= step]
    ends = [each.get("nodes", ()) for each in events if each["event"] == "finished"]
    sections = (
        _heading(results, step, is_adapter=(folder / ADAPTER_CONFIG).exists()),
        _data(results),
        _recipe(results),
        _curve(events),
        _contributors(nodes or (ends[-1] if ends else ())),
    )
    text = "".join(f"{line}\n" for section in sections for line in (*section, ""))
    return write_atomically(path, _marked(text.encode()))


def _marked(text: bytes) -> bytes:
    return text + f"{_MARK}{digest_of(text)[:16]} -->\n".encode()


def _heading(results: Results, step: int, is_adapter: bool) -> Iterator[str]:
    recipe = recipe_of(results.run)
    named = str(results.origin.settings.get("model", ""))
    if recipe.lora and recipe.lora.base:
        named = recipe.lora.base
    base, revision = split_revision("" if results.continues else named)
    yield "---"
    yield f"library_name: {'peft' if is_adapter else 'transformers'}"
    yield "pipeline_tag: text-generation"
    if revision:  # Only a model from Hugging Face has one.
        yield f"base_model: {json.dumps(base)}"
    yield "tags: [grpo, intellect-node]"
    yield "---"
    yield ""
    yield f"# {_text(results.run.body.name)}"
    yield ""
    what = "a LoRA adapter for" if is_adapter else "a model that began as"
    at = f" at the revision {_text(revision)}" if revision else ""
    yield (
        f"This is {what} {_text(base if revision else recipe.model.name)}{at}. It was trained by "
        f"GRPO with intellect-node for {step} steps, in the run {short(results.run.digest)}."
    )
    if results.continues:
        yield f"That run began with the weights of the run {short(results.continues)}."


def _data(results: Results) -> Iterator[str]:
    tasks = results.origin.settings.get("tasks", {})
    count = sum(each.count for each in recipe_of(results.run).sources)
    yield "## Data"
    yield ""
    yield f"It learned from {count} tasks, which came from:"
    yield ""
    for source in tasks.get("mix") or [tasks]:
        shared = tasks | source
        name = shared.get("source") or shared.get("environment") or "a source that is not on record"
        weights = shared.get("rewards") or {shared.get("reward") or "the rows' own grader": 1}
        rewards = ", ".join(f"{_text(each)} (weight {n:g})" for each, n in weights.items())
        yield f"- {_text(Path(name).name if is_folder(name) else name)}, rewarded by {rewards}"


def _recipe(results: Results) -> Iterator[str]:
    settings = results.origin.settings
    table = {"precision": recipe_of(results.run).precision}
    table |= {name: settings[name] for name in _RECIPE if name in settings}
    if isinstance(lora := table.get("lora"), dict) and "adapter" in lora:
        table["lora"] = lora | {"adapter": Path(lora["adapter"]).name}
    yield "## Recipe"
    yield ""
    yield from (f"    {line}".rstrip() for line in tomli_w.dumps(table).splitlines())


def _curve(events: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    """A step that was made twice, after a crash, counts as it was made last."""
    rewards = {each["step"]: each["reward"] for each in events if each["event"] == "step"}
    held_out = {each["step"]: each["accuracy"] for each in events if each["event"] == "evaluation"}
    steps = sorted(rewards)
    size = max(1, -(-len(steps) // _ROWS_OF_THE_CURVE))
    parts = [steps[start : start + size] for start in range(0, len(steps), size)]
    means = [fmean(rewards[step] for step in part) for part in parts]
    low, high = min([0.0, *means]), max(means, default=0.0)
    yield "## Reward"
    yield ""
    yield "| Up to step | In training | | Held out |"
    yield "|---:|---:|:---|---:|"
    if 0 in held_out:
        yield f"| 0 | | | {held_out[0]:.3f} |"
    for part, mean in zip(parts, means, strict=True):
        bar = "\N{FULL BLOCK}" * round(_BAR_WIDTH * (mean - low) / (high - low or 1))
        measured = [f"{held_out[step]:.3f}" for step in part if step in held_out]
        yield f"| {part[-1]} | {mean:.3f} | {bar} | {measured[-1] if measured else ''} |"


def _contributors(nodes: Sequence[Node]) -> Iterator[str]:
    earners = [each for each in nodes if each["credit"] and not each["slashed"]]
    if not earners:
        return
    earners.sort(key=lambda each: -each["credit"])
    yield "## Contributors"
    yield ""
    yield "| Node | Key | Credit, in tokens |"
    yield "|:---|:---|---:|"
    for each in earners[:_NAMED_CONTRIBUTORS]:
        yield f"| {_text(each['name'])} | {short(each['key'])} | {each['credit']:,} |"
    if others := earners[_NAMED_CONTRIBUTORS:]:
        yield f"| {len(others)} more | | {sum(each['credit'] for each in others):,} |"


def _text(text: str) -> str:
    """In a code span, so that no name becomes a link, an image or a cell of a table."""
    return "`" + re.sub(r"[`|\s]+|[^\w -~]", " ", text).strip() + "`"
