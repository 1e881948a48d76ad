"""What a machine can offer a run, and what the run asks of it."""

import shutil
from dataclasses import dataclass

from node.network import Network
from node.protocol.fields import GiB
from node.protocol.peer import Hardware
from node.protocol.run import Recipe, Run
from node.rewards.abilities import Abilities
from node.runtime.hardware import detect_hardware, has_compute

# For the libraries, the KV cache and the logits, beside a quarter of the weights' size.
_OVERHEAD = 1 * GiB


@dataclass(frozen=True)
class Machine:
    """`disk` is the bytes that checkpoints may take, and `devices` the GPUs that share a model."""

    hardware: Hardware
    disk: int
    reachable: bool
    has_compute: bool
    graders: tuple[str, ...]
    devices: int = 1


def machine_of(network: Network, abilities: Abilities, devices: int = 1, held: int = 0) -> Machine:
    """`held` is the bytes of the run that are on the disk already."""
    free = shutil.disk_usage(network.home.path).free + held
    disk = min(free, network.settings.max_disk or free)
    reachable = bool(network.hosts)
    return Machine(detect_hardware(), disk, reachable, has_compute(), abilities.graders, devices)


def memory_needed(recipe: Recipe) -> int:
    weights = recipe.model.parameters * (4 if recipe.precision == "fp32" else 2)
    return weights * 5 // 4 + _OVERHEAD


def disk_needed(recipe: Recipe) -> int:
    """The base and one more policy in bf16, and deltas of up to half of one."""
    return recipe.model.parameters * 5


def why_not_compute(run: Run, machine: Machine) -> str | None:
    recipe, hardware = run.recipe, machine.hardware
    if recipe is None:
        return "the run only publishes checkpoints"
    if not machine.has_compute:
        return "the 'compute' extra is not installed"
    if not any(source.reward in machine.graders for source in recipe.sources):
        return "this node has none of the run's reward functions"
    needed, has = memory_needed(recipe), hardware.gpu_memory * machine.devices or hardware.memory
    if has < needed:
        name = hardware.gpu or "this machine"
        return f"the model needs {needed / GiB:.1f} GiB, and {name} has {has / GiB:.1f}"
    return hardware.lacks(run.needs)
