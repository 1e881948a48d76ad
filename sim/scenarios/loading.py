"""A scenario: a run's config, and the nodes to start for it."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta

from node.errors import UserError
from node.protocol.episodes import library_of
from sim.cheats.launch import BEHAVIOURS, OVERHEARD
from trainer.config import Config
from trainer.config_loading import config_from
from trainer.toml_tables import ConfigTable, convert, read_toml

_BUILT_IN = Path(__file__).parent
# These read a task's answer or their own rewards, which they have only where workers grade.
_GRADING = ("planted-answer", "best-of-n", "inflated-reward", "replayed-episode")
_RESERVED = {"bootstrap", "trainer"}


class NodeSpec(ConfigTable, frozen=True):
    """One node of a scenario."""

    name: Annotated[str, Meta(pattern=r"\A[\w-]{1,64}\Z")]
    role: Literal["auto", "inference", "validator", "relay"] = "inference"
    behaviour: str = "honest"
    certified: bool = False
    allow_code: bool = False
    outbound_only: bool = False
    max_upload: Annotated[float, Meta(ge=1)] | None = None
    tokens_per_second: Annotated[float, Meta(ge=1, le=1e9)] | None = None
    joins_at: Annotated[int, Meta(ge=0)] = 0


class Fault(ConfigTable, frozen=True):
    """What is done to a daemon at a step.

    `node` is a node's name, or `bootstrap` for every bootstrap.
    """

    step: Annotated[int, Meta(ge=0)]
    action: Literal["kill", "restart", "freeze", "thaw"]
    node: str


class _File(ConfigTable, frozen=True):
    nodes: tuple[NodeSpec, ...]
    run: dict[str, Any]
    ranks: Annotated[int, Meta(ge=1, le=64)] = 1
    plugins: tuple[str, ...] = ()
    bootstraps: Annotated[int, Meta(ge=1, le=8)] = 1
    faults: tuple[Fault, ...] = ()
    crashes: Annotated[int, Meta(ge=0, le=100)] = 0


@dataclass(frozen=True)
class Scenario:
    """A run, and the swarm that works for it.

    The trainer runs on `ranks` processes, and is killed and started again `crashes` times.
    """

    config: Config
    nodes: tuple[NodeSpec, ...]
    ranks: int
    crashes: int
    plugins: tuple[str, ...]
    bootstraps: int
    faults: tuple[Fault, ...]

    def behaviour_of(self, node: NodeSpec) -> str:
        """What `sim.cheats.launch` is to start for it."""
        is_copied = any(each.behaviour == "copied-submission" for each in self.nodes)
        return OVERHEARD if node.behaviour == "honest" and is_copied else node.behaviour


def load_scenario(name: str, **overrides: int | str | None) -> Scenario:
    """A built-in scenario or a file, with those keys of its run replaced that are not None."""
    built_in = {path.stem: path for path in sorted(_BUILT_IN.glob("*.toml"))}
    path = built_in.get(name, Path(name))
    if not path.exists():
        raise UserError(f"no scenario {name!r}: give a TOML file or one of {', '.join(built_in)}")
    file = convert(read_toml(path), _File, path)
    taken = set(_RESERVED)
    for node in file.nodes:
        if node.name in taken or node.name.startswith("bootstrap-"):
            raise UserError(f"{path}: the node name {node.name!r} is taken")
        taken.add(node.name)
        if node.tokens_per_second and node.behaviour != "honest":
            raise UserError(f"{path}: tokens_per_second is for honest nodes, and not {node.name!r}")
        if node.behaviour == "faulty-gradients" and not (node.certified and "lora" in file.run):
            raise UserError(f"{path}: {node.name!r} trains only if it is certified, with run.lora")
        if node.behaviour not in BEHAVIOURS:
            known = ", ".join(BEHAVIOURS)
            raise UserError(f"{path}: unknown behaviour {node.behaviour!r}; known: {known}")
    if not any(n.role in ("auto", "inference") and n.behaviour == "honest" for n in file.nodes):
        raise UserError(f"{path}: the run needs at least one honest inference node")
    starts = {"bootstrap": 0} | {node.name: node.joins_at for node in file.nodes}
    for fault in file.faults:
        if starts.get(fault.node, math.inf) > fault.step:
            raise UserError(
                f"{path}: a fault names {fault.node!r}, not started by step {fault.step}"
            )
    if file.crashes and file.ranks > 1:
        raise UserError(f"{path}: crashes needs ranks = 1")
    changes = {key: value for key, value in overrides.items() if value is not None}
    plugins = tuple(
        each if library_of(each) else str(path.parent.absolute() / each) for each in file.plugins
    )
    run: dict[str, Any] = file.run | changes
    if any(n.behaviour in _GRADING for n in file.nodes) and isinstance(run.get("tasks"), dict):
        run["tasks"] = {"graded_by": "worker"} | run["tasks"]
    return Scenario(
        config=config_from(run, path),
        nodes=file.nodes,
        ranks=file.ranks,
        crashes=file.crashes,
        plugins=plugins,
        bootstraps=file.bootstraps,
        faults=file.faults,
    )
