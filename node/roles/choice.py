"""`--role auto`: which roles to take, and when to change them. No I/O."""

from node.protocol.peer import Roles
from node.protocol.run import Run, RunMemory
from node.roles.machine import Machine, disk_needed, why_not_generate, why_not_validate


def choose_roles(
    run: Run, memory: RunMemory | None, machine: Machine, wanted: Roles, now: Roles = ()
) -> tuple[Roles, str]:
    """The roles for what the run is short of, and why; none if the machine is of no use to it."""
    if run.recipe:
        needed = disk_needed(run.recipe)
        if machine.disk < needed:
            free = machine.disk / 1e9
            return (), f"checkpoints need {needed / 1e9:.3g} GB of disk, and {free:.3g} is free"
    if obstacle := why_not_validate(run, memory, machine):
        if machine.reachable:
            return ("relay",), obstacle
        return (), f"{obstacle}, and a relay must accept connections"
    # A run has a use for every worker, so a validator's place is only ever taken by a change.
    validates = "validator" in now and ("validator" in wanted or "inference" not in wanted)
    validates |= bool(now) and "validator" in wanted
    why = "the run is short of validators" if validates else "the model fits this machine"
    obstacle = why_not_generate(memory, machine) if memory else None
    if obstacle:
        if machine.reachable and "validator" not in wanted and "validator" not in now:
            return ("relay",), f"{obstacle}; it will validate if the run is short of validators"
        validates = True
        why = f"{obstacle}, but it can validate a layer at a time"
    roles: Roles = ("validator",) if validates else ("inference",)
    if machine.reachable and ("relay" in wanted or "relay" in now):
        return (*roles, "relay"), f"{why}; it is reachable, and the run was short of relays"
    return roles, why


class Chooser:
    """Keeps a node's roles in line with what the run is short of.

    A change is made once it has been called for throughout `patience` seconds. Nodes differ in
    patience, so a need is met by the first few, before the rest have moved.
    """

    def __init__(
        self, run: Run, memory: RunMemory | None, machine: Machine, wanted: Roles, patience: float
    ) -> None:
        self.roles, self.why = choose_roles(run, memory, machine, wanted)
        self._run = run
        self._memory = memory
        self._machine = machine
        self._patience = patience
        self._proposed = self.roles
        self._proposed_at = 0.0

    @property
    def declines(self) -> str:
        """Why the machine cannot generate, if it cannot."""
        if obstacle := why_not_validate(self._run, self._memory, self._machine):
            return obstacle
        return (self._memory and why_not_generate(self._memory, self._machine)) or ""

    def reconsider(self, memory: RunMemory | None, wanted: Roles, now: float) -> bool:
        """Whether the roles have changed. The run's first head is acted on at once."""
        if memory != self._memory:
            self._memory = memory
            before = self.roles
            self.roles, self.why = choose_roles(self._run, memory, self._machine, wanted)
            return self.roles != before
        roles, why = choose_roles(self._run, memory, self._machine, wanted, self.roles)
        if roles != self._proposed:
            self._proposed = roles
            self._proposed_at = now
        if roles == self.roles or now - self._proposed_at < self._patience:
            return False
        self.roles = roles
        self.why = why
        return True
