"""What a machine can offer a run, and what the run asks of it."""

import shutil
from dataclasses import dataclass

from node.engines.choice import EngineChoice
from node.network import Network
from node.protocol.peer import Hardware
from node.protocol.run import Recipe, Run, RunMemory
from node.rewards.capabilities import Capabilities
from node.runtime.hardware import computes_on_gpu, detect_hardware, has_apple_gpu, has_compute

# Metal allows at least this share. The exact limit is known only to torch, in the engine.
_METAL_SHARE = 2 / 3


@dataclass(frozen=True)
class Machine:
    """A node's machine. Checkpoints may take `disk` bytes, and `devices` GPUs share a model.

    With `uses_apple_gpu`, a model gets only a part of the machine's memory.
    """

    hardware: Hardware
    disk: int
    reachable: bool
    has_compute: bool
    graders: tuple[str, ...]
    devices: int = 1
    max_memory: int | None = None
    uses_apple_gpu: bool = False


def machine_of(
    network: Network, capabilities: Capabilities, engine: EngineChoice | None = None, held: int = 0
) -> Machine:
    """This machine. `held` is the bytes of the run that are on the disk already."""
    free = shutil.disk_usage(network.home.path).free + held
    disk = min(free, network.settings.max_disk or free)
    engine = engine or EngineChoice()
    return Machine(
        hardware=detect_hardware(),
        disk=disk,
        reachable=bool(network.hosts),
        has_compute=has_compute(),
        graders=capabilities.graders,
        devices=engine.tensor_parallel,
        max_memory=engine.max_memory,
        uses_apple_gpu=has_apple_gpu() and computes_on_gpu(),
    )


def disk_needed(recipe: Recipe) -> int:
    """The snapshot and one more policy in bf16, and deltas of up to half of one.

    A LoRA run's policies share their weights, but up to 32 deltas are kept, and some adapters.
    """
    model = recipe.model
    if recipe.lora:
        base = 2 * model.parameters
        if model.quantization:  # The embeddings and the head stay in bf16.
            base = min(base, model.parameters * 9 // 16 + 3 * model.vocabulary * model.width)
        return base + 64 * recipe.lora.parameters
    return model.parameters * 5


def why_not_validate(run: Run, memory: RunMemory | None, machine: Machine) -> str | None:
    """A machine that cannot validate cannot generate either. `memory` is the head's, if known."""
    recipe = run.recipe
    if recipe is None:
        return "the run only publishes checkpoints, which are for the command fetch"
    if not machine.has_compute:
        return "the 'compute' extra is not installed"
    if not any(source.reward in machine.graders for source in recipe.sources):
        return "this node has none of the run's reward functions"
    if memory:
        needed = memory.on(bool(machine.hardware.gpu_memory)).validating
        if lack := _lack("validating", needed, machine, devices=1):
            return lack
    return machine.hardware.lacks(run.needs)


def why_not_generate(memory: RunMemory, machine: Machine) -> str | None:
    """A worker that streamed its model would read all of it for every token."""
    needed = memory.on(bool(machine.hardware.gpu_memory)).generating
    return _lack("generating", needed, machine, machine.devices)


def _lack(work: str, needed: int, machine: Machine, devices: int) -> str | None:
    hardware = machine.hardware
    has, whose = hardware.gpu_memory or hardware.memory, f"{hardware.gpu or 'this machine'} has"
    if machine.uses_apple_gpu:
        has, whose = int(has * _METAL_SHARE), "this Mac lets its GPU use"
    if machine.max_memory and machine.max_memory < has:
        has, whose = machine.max_memory, "--max-memory allows"
    has *= devices if hardware.gpu_memory else 1
    return (
        f"{work} needs {needed / 1e9:.1f} GB, and {whose} {has / 1e9:.1f}" if has < needed else None
    )
