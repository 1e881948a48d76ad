"""How a config differs from a stored run's, in all that bears on the result."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

import msgspec

from trainer.config import Config, SourceConfig
from trainer.tasks.origin import Contents, SourceContents

#: `model`: what the saved weights are weights of. `reward`: what an owner who grades may edit.
#: `recipe`: what bears on the result only through the recipe and the tasks, and so may mean
#: nothing. `record`: what else the run's record shows. `training`: what it does not.
Kind = Literal["model", "reward", "recipe", "record", "training"]

# A key bears on the result unless it is listed here, or its table is.
_NO_BEARING = (
    "steps",
    "epochs",
    "output_dir",
    "evaluate_every",
    "evaluate_samples",
    "lora.adapter",
    "grading",
    "keep",
    "metrics",
    "pool",
    "verification",
    "training.save_every",
    "training.micro_batch_tokens",
    "training.activation_checkpointing",
    "training.max_filtered_groups",
)
_KINDS: dict[str, Kind] = {
    "lora": "model",
    "quantization": "model",
    "generate_only": "model",
    "precision": "recipe",
    "chat_template": "recipe",
    "sampling": "recipe",
    "tasks": "recipe",
    "length.targets": "recipe",
    "length.sentence": "recipe",
    "verification.eos_floor": "recipe",
    "name": "record",
    "seed": "record",
    "training.no_signal_weight": "record",
}
# The other files of a model say how to word a prompt, and when to stop.
_DEFINING = (".safetensors", ".index.json", "adapter_config.json", "tokenizer.json")
_MOST_NAMED = 8


class Change(NamedTuple):
    """One difference, and its words for the owner."""

    kind: Kind
    text: str


WEIGHTS = Change("model", "the model's weights")
ROWS = Change("recipe", "the tasks")


def changed_settings(before: Config, now: Config) -> list[Change]:
    old = _bearing(before)
    new = _bearing(now)
    return [
        Change(_kind(key), f"{key} ({old.get(key, 'none')!s:.60} -> {new.get(key, 'none')!s:.60})")
        for key in sorted({*old, *new})
        if old.get(key) != new.get(key)
    ]


def changed_contents(before: Contents, now: Contents) -> list[Change]:
    def differ(*fields: str) -> bool:
        return any(_of_each_source(before, name) != _of_each_source(now, name) for name in fields)

    same_weights = have_same_weights(before.model, now.model)
    found = {
        WEIGHTS: not same_weights,
        Change("recipe", "the model's other files"): same_weights and before.model != now.model,
        ROWS: differ("rows") or before.validation != now.validation,
        Change("recipe", "the kind of reward"): _kinds_of_reward(before) != _kinds_of_reward(now),
        Change("reward", "the reward's code"): differ("plugins", "modules"),
        Change("record", "the environment's code"): differ("environment", "environment_modules"),
    }
    return [change for change, holds in found.items() if holds]


def _of_each_source(contents: Contents, field: str) -> list[object]:
    return [_own(source, field) for source in contents.sources]


def _kinds_of_reward(contents: Contents) -> list[object]:
    """Which rewards are built in. That decides what is kept of each row."""
    return [(source.built_in, bool(source.plugins)) for source in contents.sources]


def have_same_weights(one: Mapping[str, str], other: Mapping[str, str]) -> bool:
    """Whether two models' files have the same weights, and say the same of how to run them."""
    names = (n for n in {*one, *other} if n == "config.json" or n.endswith(_DEFINING))
    return all(one.get(name) == other.get(name) for name in names)


def as_words(changes: list[Change]) -> str:
    words = [each.text for each in changes[:_MOST_NAMED]]
    if len(changes) > _MOST_NAMED:
        words.append(f"{len(changes) - _MOST_NAMED} more")
    return ", ".join(words)


def other_model(before: str, now: str) -> Change:
    """The change between two models whose weights are known to differ."""
    if before == now:
        return WEIGHTS
    return Change("model", f"the model ({before} -> {now})")


def table_of(config: Config) -> dict[str, Any]:
    """The config with every default, less the keys that are not set, which TOML cannot hold."""
    return dict(_bare(msgspec.to_builtins(config)))


def _bearing(config: Config) -> dict[str, Any]:
    """The keys that bear on the result, each with the value that takes effect.

    So writing out a default changes nothing. The model and the tasks are known by their contents,
    and not by where they lie.
    """
    table = table_of(config)
    training = config.training
    del table["model"]
    table["training"] |= {
        "optimizer_steps": training.updates,
        "epsilon": training.clip_low,
        "epsilon_high": training.clip_high,
        "delta": training.ratio_cap,
        "scale_rewards": training.reward_scale,
        "max_staleness": training.staleness_limit,
    }
    sources = [_bearing_of(each) for each in config.tasks.sources]
    mix = {"mix": dict(enumerate(sources, 1))} if len(sources) > 1 else sources[0]
    tasks = config.tasks
    table["tasks"] = mix | {
        "held_out": tasks.held_out,
        "graded_by": tasks.graded_by,
        "max_prompt_tokens": tasks.max_prompt_tokens or "none",
        "order": config.task_order,
    }
    found = {
        key: value
        for key, value in _flat(table)
        if key not in _NO_BEARING and key.partition(".")[0] not in _NO_BEARING
    }
    return found | {"verification.eos_floor": config.verification.eos_floor}


def _bearing_of(source: SourceConfig) -> dict[str, Any]:
    keys = {name: getattr(source, name) for name in SourceConfig.__struct_fields__}
    keys |= {"source": None, "reward": None, "rewards": source.weights}
    return dict(_bare(msgspec.to_builtins(keys)))


def _kind(key: str) -> Kind:
    table, *rest = key.split(".")
    if table == "tasks" and rest[2 if rest[0] == "mix" else 0] == "rewards":
        return "reward"
    return _KINDS.get(key) or _KINDS.get(table, "training")


def _own(source: SourceContents, field: str) -> object:
    """Where this project runs from a checkout, its own modules look like the owner's."""
    value = getattr(source, field)
    if not field.endswith("modules"):
        return value
    return {n: each for n, each in value.items() if n.partition(".")[0] != "intellect_node"}


def _bare(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _bare(each) for key, each in value.items() if each is not None}
    return list(map(_bare, value)) if isinstance(value, list | tuple) else value


def _flat(table: dict[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
