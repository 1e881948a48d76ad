"""Reads a run's config and checks the rules that hold between its keys."""

import os
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from node.errors import UserError
from node.model.precision import TINY_MODEL
from node.proof.thresholds import contradiction
from trainer.config import BUILT_IN_TASKS, Config
from trainer.config_files import with_named_files
from trainer.neighbours import NEIGHBOURS_KEYS
from trainer.toml_tables import convert, read_toml


def load_config(path: Path) -> Config:
    return config_from(read_toml(path), path)


def load_table(path: Path, tasks: dict[str, Any] | None = None) -> dict[str, Any]:
    """The file's table. A `source` or `rewards` in `tasks` replaces all those in the file."""
    table = read_toml(path)
    if not tasks:
        return table
    own = table.setdefault("tasks", {})
    if not isinstance(own, dict):
        return table
    if "source" in tasks:
        own.pop("mix", None)
    if "rewards" in tasks:
        mix = own.get("mix")
        sources = [own, *mix] if isinstance(mix, list) else [own]
        for source in sources:
            if isinstance(source, dict):
                source.pop("reward", None)
                source.pop("rewards", None)
    own |= tasks
    return table


def keys_in(table: dict[str, Any]) -> frozenset[str]:
    """The keys that are written in the config's tables, as in `training.ratio`."""
    tables = ((name, each) for name, each in table.items() if isinstance(each, dict))
    return frozenset(f"{name}.{key}" for name, each in tables for key in each)


def config_from(table: dict[str, Any], path: Path) -> Config:
    """The table as a checked config. Its paths start from the folder of `path`, if they exist."""
    config = convert(with_named_files(table, path), Config, path, NEIGHBOURS_KEYS)
    if wrong := _contradiction_in(config):
        raise UserError(f"{path}: {wrong}")
    if config.generate_only:  # Every group is wanted, and so every group is verified.
        config = replace(config, training=replace(config.training, online_filter=False))
    return _with_paths_from(path.parent, config)


def _contradiction_in(config: Config) -> str | None:
    training = config.training
    sources = config.tasks.sources
    contradictions = {
        "give steps or epochs, above 0": not (config.steps or config.epochs),
        'a weight, or training.no_signal_weight, needs tasks.order = "random"': (
            config.task_order != "random"
            and (training.no_signal_weight < 1 or any(each.weight for each in config.tasks.mix))
        ),
        "tasks.validation_split needs a tasks.validation": (
            config.tasks.validation_split and not config.tasks.validation
        ),
        "training.min_learning_rate needs a schedule that falls, from a rate above it": (
            training.min_learning_rate
            and (
                training.schedule == "constant"
                or training.min_learning_rate > training.learning_rate
            )
        ),
        "a run that is generate_only has no result for an output_dir": (
            config.generate_only and config.output_dir
        ),
        "give either tasks.source, or a source in each [[tasks.mix]]": (
            (config.tasks.mix and config.tasks.source)
            or not all(each.source or each.environment_name for each in sources)
        ),
        "sampling.max_turns and sampling.max_turn_tokens need a tasks.environment": (
            (config.sampling.max_turns or config.sampling.max_turn_tokens)
            and not any(each.environment_name for each in sources)
        ),
        "give a weight in every [[tasks.mix]], or in none": (
            len({each.weight is None for each in sources}) > 1
        ),
        "give either reward or rewards": any(each.reward and each.rewards for each in sources),
        'tasks.rewards needs tasks.graded_by = "owner"': (
            config.tasks.graded_by == "worker" and any(each.rewards for each in sources)
        ),
        "training.delta must be above 1 + training.epsilon, or its epsilon_high": (
            training.loss != "cispo" and training.ratio_cap <= 1 + training.clip_high
        ),
        'with loss = "cispo", training.epsilon_high is the cap on the ratio, so at least 1': (
            training.loss == "cispo" and training.clip_high < 1
        ),
        'loss = "cispo" has no training.epsilon or training.delta': (
            training.loss == "cispo" and (training.epsilon or training.delta)
        ),
        "length.overlong_tokens needs a length.overlong_penalty": (
            config.length.overlong_tokens and not config.length.overlong_penalty
        ),
        "training.max_staleness must be at least training.async_level": (
            training.staleness_limit < training.async_level
        ),
        "training.optimizer_steps must divide training.groups_per_step": (
            training.groups_per_step % training.updates
        ),
        "a run that is generate_only has no [lora] and no training.no_signal_weight": (
            config.generate_only and (config.lora or training.no_signal_weight < 1)
        ),
        'quantization = "int4" needs [lora], since weights in 4 bits cannot learn': (
            config.quantization and not config.lora
        ),
        "length.sentence must hold {target}": "{target}" not in config.length.sentence,
        "pool.own_validator = false needs a key in pool.validators": (
            not config.pool.own_validator and not config.pool.validators
        ),
    }
    for message, holds in contradictions.items():
        if holds:
            return message
    thresholds = config.verification.thresholds
    return contradiction(thresholds) if thresholds else None


def _with_paths_from(folder: Path, config: Config) -> Config:
    def locate(name: str, built_in: tuple[str, ...]) -> str:
        if not name or name in built_in:
            return name
        beside = folder / os.path.expanduser(name)
        return str(beside.absolute()) if os.path.exists(beside) else name

    tasks = config.tasks
    mix = tuple(replace(each, source=locate(each.source, BUILT_IN_TASKS)) for each in tasks.mix)
    validation = tasks.validation and locate(tasks.validation, BUILT_IN_TASKS)
    source = locate(tasks.source, BUILT_IN_TASKS)
    output = config.output_dir and str((folder / os.path.expanduser(config.output_dir)).absolute())
    return replace(
        config,
        model=locate(config.model, (TINY_MODEL,)),
        tasks=replace(tasks, source=source, mix=mix, validation=validation),
        output_dir=output,
    )
