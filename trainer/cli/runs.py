"""`intellect-trainer start` and `publish`. The heavy libraries are imported late."""

import importlib.util
import logging
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import typer

from node import commands
from node.cli.command import JsonOption, check_hex, require_compute, run_until_stopped, takes
from node.cli.options import (
    AllowCodeOption,
    DeviceOptions,
    EngineOption,
    JoinOptions,
    PluginOption,
    joins,
)
from node.engines.choice import EngineChoice, choose_engine, installed_vllm
from node.errors import UserError
from node.protocol.peer import Hardware
from node.rewards.capabilities import Capabilities
from node.runtime.hardware import detect_hardware
from trainer.cli.torchrun import outlive_torchrun
from trainer.config import Config
from trainer.config_loading import config_from, keys_in, load_table
from trainer.learner.launch import follow_rank0
from trainer.tasks.environments import owners_capabilities

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PythonCaller:
    """What `intellect_node.train` asks for beyond the flags."""

    #: The keys of `[tasks]` that take the place of the config's.
    tasks: dict[str, Any] | None = None
    #: Whether the home's remembered bootstraps and peers are to be left alone.
    keeps_apart: bool = False


@joins
@takes("computing", DeviceOptions)
def start(
    options: JoinOptions,
    computing: DeviceOptions,
    context: typer.Context,
    path: Annotated[Path, typer.Argument(metavar="RUN.toml")],
    local: Annotated[
        int, typer.Option(min=0, max=64, metavar="N", help="Workers to run on this machine.")
    ] = 0,
    engine: EngineOption = "auto",
    continue_from: Annotated[
        str | None, typer.Option(metavar="RUN", help="Begin with the weights of this earlier run.")
    ] = None,
    fresh: Annotated[
        bool, typer.Option("--fresh", help="Begin a new run even if this config has one.")
    ] = False,
    resume: Annotated[
        bool,
        typer.Option(
            "--resume", help="Go on with the newest run although its settings have changed."
        ),
    ] = False,
    allow_code: AllowCodeOption = False,
    plugin: PluginOption = None,
    as_json: JsonOption = False,
) -> None:
    """Announce a run, or resume it, and train until it ends. Under torchrun, shard the model."""
    require_compute("the trainer")
    outlive_torchrun()
    is_sharded = os.environ.get("WORLD_SIZE", "1") != "1"
    place = computing.choose_beside_ranks() if is_sharded else computing.choose()
    choice = _with_engine(place, engine)
    if os.environ.get("RANK", "0") != "0":
        follow_rank0()
    if fresh and resume:
        raise UserError("give either --fresh or --resume")
    caller: PythonCaller = context.obj or PythonCaller()
    table = load_table(path, caller.tasks)
    config = config_from(table, path)
    capabilities = owners_capabilities(config.tasks.sources, allow_code, plugin)
    _check_plugins_are_used(config, capabilities)
    if config.generate_only and is_sharded:
        raise UserError("a run that is generate_only has no learner, so start it without torchrun")
    if config.metrics.wandb != "off" and not importlib.util.find_spec("wandb"):
        raise UserError("metrics.wandb needs the 'wandb' extra: install intellect-node[wandb]")
    commands.invocation.is_open = not caller.keeps_apart
    if not context.obj:
        commands.invocation.config = str(path.expanduser().absolute())
        commands.invocation.code = capabilities.flags()
        commands.invocation.flags = None if "RANK" in os.environ else _other_flags(context)
    with options.open("trainer") as settings:
        if caller.keeps_apart:
            settings.home.keep_apart()
            settings = replace(settings, bootstraps=[])
        from trainer.daemon import StartOptions, run_trainer
        from trainer.run.resuming import RunOptions

        run = RunOptions(
            config, capabilities, keys_in(table), fresh, resume, continue_from, caller.keeps_apart
        )
        run_until_stopped(run_trainer(settings, StartOptions(run, choice, local, as_json)))


def _other_flags(context: typer.Context) -> list[str]:
    """Those that were given, less any that `node.commands` has by itself, or that begin a run."""
    flags = []
    for option in context.command.params:
        name = option.name or ""
        value = context.params[name]
        if name in ("path", "home", "plugin", "allow_code", "fresh", "resume"):
            continue
        for each in value if isinstance(value, list | tuple) else [value]:
            if each not in (None, option.default):
                flags += [option.opts[0]] if each is True else [option.opts[0], str(each)]
    return flags


def _with_engine(place: EngineChoice, wanted: str) -> EngineChoice:
    """For the local workers and the evaluation."""
    hardware = detect_hardware() if place.device.startswith(("auto", "cuda")) else Hardware(0, 0)
    found = choose_engine(wanted, 1, hardware, installed_vllm())
    # Beside ranks every card is visible, and vLLM would take the first for the one that was named.
    if found.name == "vllm" and ":" in place.device:
        if not found.falls_back:
            raise UserError("under torchrun, --engine vllm cannot go with a card's number")
        return place
    return replace(place, name=found.name, falls_back=found.falls_back)


def _check_plugins_are_used(config: Config, capabilities: Capabilities) -> None:
    """A config that names no reward would be graded by a built-in one, in the plug-in's place."""
    sources = config.tasks.sources
    named = {
        name for each in sources for name in (each.source, each.environment_name, *each.weights)
    }
    for plugin in capabilities.plugins:
        if plugin.source and not named & {plugin.name, plugin.label}:
            said = (
                f"the plug-in {plugin.name} is not used: name it in tasks.reward or tasks.rewards"
            )
            if not any(each.weights or each.environment_name for each in sources):
                raise UserError(f"{said}, or leave out its --plugin")
            log.warning("%s", said)


@joins
def publish(
    options: JoinOptions,
    folder: Annotated[Path, typer.Argument(metavar="DIR")],
    invite: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY", help="Serve only the nodes with these keys. Repeatable."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Sign and serve each DIR/step_N/ that has a file 'stable', and each DIR/checkpoint-N/."""
    invited = [check_hex(key, "key") for key in invite or []]
    folder = folder.expanduser().resolve()
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder")
    with options.open("publisher") as settings:
        from trainer.publishing.folder import run_publisher

        run_until_stopped(run_publisher(settings, folder, invited, as_json))
