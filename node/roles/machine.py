"""What a machine can offer a run, and what the run asks of it."""

import shutil
from dataclasses import dataclass

from node.engines.choice import EngineChoice
from node.network import Network
from node.protocol.fields import GiB
from node.protocol.peer import Hardware
from node.protocol.run import Recipe, Run
from node.rewards.capabilities import Capabilities
from node.runtime.hardware import detect_hardware, has_compute

# For the libraries, the KV cache and the logits, beside a quarter of the weights' size.
_OVERHEAD = 1 * GiB
# A recipe does not give a model's shapes. These hold for the usual ones: a large model has at least
# this many layers, and one layer computes about this many hidden states' worth for a token.
_FEWEST_LAYERS, _STATES_A_TOKEN = 24, 36


@dataclass(frozen=True)
class Machine:
    """`disk` is the bytes that checkpoints may take, and `devices` the GPUs that share a model."""

    hardware: Hardware
    disk: int
    reachable: bool
    has_compute: bool
    graders: tuple[str, ...]
    devices: int = 1
    max_memory: int | None = None


def machine_of(
    network: Network, capabilities: Capabilities, engine: EngineChoice | None = None, held: int = 0
) -> Machine:
    """`held` is the bytes of the run that are on the disk already."""
    free = shutil.disk_usage(network.home.path).free + held
    disk = min(free, network.settings.max_disk or free)
    reachable, engine = bool(network.hosts), engine or EngineChoice()
    limits = (engine.tensor_parallel, engine.max_memory)
    return Machine(detect_hardware(), disk, reachable, has_compute(), capabilities.graders, *limits)


def memory_to_generate(recipe: Recipe) -> int:
    return recipe.model.parameters * _value_size(recipe) * 5 // 4 + _OVERHEAD


def memory_to_validate(recipe: Recipe) -> int:
    """One layer or the head, and the longest sample. The exact figure needs the checkpoint."""
    model, tokens = recipe.model, recipe.longest_prompt + recipe.sampling.max_tokens
    layer = model.parameters // _FEWEST_LAYERS + tokens * model.width * _STATES_A_TOKEN
    streamed = max(layer, model.vocabulary * model.width) * _value_size(recipe) + _OVERHEAD
    return min(streamed, memory_to_generate(recipe))


def disk_needed(recipe: Recipe) -> int:
    """The base and one more policy in bf16, and deltas of up to half of one.

    A LoRA run's policies share their weights, but up to 32 deltas are kept, and some adapters.
    """
    if recipe.lora:
        return 2 * (recipe.model.parameters + 32 * recipe.lora.parameters)
    return recipe.model.parameters * 5


def why_not_validate(run: Run, machine: Machine) -> str | None:
    """A machine that cannot validate cannot generate either."""
    recipe = run.recipe
    if recipe is None:
        return "the run only publishes checkpoints, which `intellect-node fetch` gets"
    if not machine.has_compute:
        return "the 'compute' extra is not installed"
    if not any(source.reward in machine.graders for source in recipe.sources):
        return "this node has none of the run's reward functions"
    lack = _lack("validating", memory_to_validate(recipe), machine, devices=1)
    return lack or machine.hardware.lacks(run.needs)


def why_not_generate(recipe: Recipe, machine: Machine) -> str | None:
    """A worker that streamed its model would read all of it for every token."""
    return _lack("generating", memory_to_generate(recipe), machine, machine.devices)


def _lack(work: str, needed: int, machine: Machine, devices: int) -> str | None:
    hardware = machine.hardware
    has, whose = hardware.gpu_memory or hardware.memory, f"{hardware.gpu or 'this machine'} has"
    if machine.max_memory and machine.max_memory < has:
        has, whose = machine.max_memory, "--max-memory allows"
    has *= devices if hardware.gpu_memory else 1
    return (
        f"{work} needs {needed / 1e9:.1f} GB, and {whose} {has / 1e9:.1f}" if has < needed else None
    )


def _value_size(recipe: Recipe) -> int:
    return 4 if recipe.precision == "fp32" else 2
