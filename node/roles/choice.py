"""`--role auto`: which roles to take, and when to change them. No I/O."""

from dataclasses import dataclass

from node.protocol.fields import GiB
from node.protocol.peer import Hardware, Roles
from node.protocol.run import Recipe, Run

# For the libraries, the KV cache and the logits, beside a quarter of the weights' size.
_OVERHEAD = 1 * GiB


@dataclass(frozen=True)
class Machine:
    """`disk` is the bytes that checkpoints may take, and `devices` the GPUs that share a model."""

    hardware: Hardware
    disk: int
    reachable: bool
    has_compute: bool
    rewards: tuple[str, ...]
    devices: int = 1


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
    if not any(source.reward in machine.rewards for source in recipe.sources):
        return "this node has none of the run's reward functions"
    needed, has = memory_needed(recipe), hardware.gpu_memory * machine.devices or hardware.memory
    if has < needed:
        name = hardware.gpu or "this machine"
        return f"the model needs {needed / GiB:.1f} GiB, and {name} has {has / GiB:.1f}"
    return hardware.lacks(run.needs)


def choose_roles(run: Run, machine: Machine, wanted: Roles, now: Roles = ()) -> tuple[Roles, str]:
    """The roles for what the run is short of, and why; none if the machine is of no use to it."""
    if run.recipe and machine.disk < (needed := disk_needed(run.recipe)):
        free = machine.disk / 1e9
        return (), f"checkpoints need {needed / 1e9:.3g} GB of disk, and {free:.3g} is free"
    if obstacle := why_not_compute(run, machine):
        if machine.reachable:
            return ("relay",), obstacle
        return (), f"{obstacle}, and a relay must accept connections"
    # A run has a use for every worker, so a validator's place is only ever taken by a change.
    validates = "validator" in now and ("validator" in wanted or "inference" not in wanted)
    validates |= bool(now) and "validator" in wanted
    roles: Roles = ("validator",) if validates else ("inference",)
    why = "the run is short of validators" if validates else "the model fits this machine"
    if machine.reachable and ("relay" in wanted or "relay" in now):
        return (*roles, "relay"), f"{why}; it is reachable, and the run was short of relays"
    return roles, why


class Chooser:
    """A change is made once it has been called for throughout `patience` seconds.

    Nodes differ in patience, so a need is met by the first few, before the rest have moved.
    """

    def __init__(self, run: Run, machine: Machine, wanted: Roles, patience: float) -> None:
        self.roles, self.why = choose_roles(run, machine, wanted)
        self._run = run
        self._machine = machine
        self._patience = patience
        self._proposal = (self.roles, 0.0)

    def reconsider(self, wanted: Roles, now: float) -> bool:
        """Whether the roles have changed."""
        roles, why = choose_roles(self._run, self._machine, wanted, self.roles)
        if roles != self._proposal[0]:
            self._proposal = (roles, now)
        if roles == self.roles or now - self._proposal[1] < self._patience:
            return False
        self.roles, self.why = roles, why
        return True
