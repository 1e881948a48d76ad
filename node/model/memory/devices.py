"""The memory that there is to train in."""

from dataclasses import dataclass

import psutil
import torch

from node.model.devices import best_device
from node.model.memory.budget import container_limit, free_on

# The rest of a GPU is lost between the allocator's blocks.
_USABLE = 0.95


@dataclass(frozen=True)
class Devices:
    """What a trainer has to train on.

    `memory` is the bytes that are free on each GPU, or else those of each machine. A machine has
    `local` ranks.
    """

    kind: torch.device
    memory: int
    ranks: int = 1
    local: int = 1
    swap: int = 0

    @staticmethod
    def like(device: torch.device, ranks: int = 1, local: int = 1) -> "Devices":
        if device.type == "mps":  # macOS makes room up to this by compressing other programs.
            return Devices(device, torch.mps.recommended_max_memory())
        if device.type != "cpu":
            return Devices(device, free_on(device), ranks, local)
        limit = container_limit()
        memory = int(min(psutil.virtual_memory().total, limit))
        swap = memory if psutil.MACOS else psutil.swap_memory().total  # macOS adds it as needed.
        return Devices(device, memory, ranks, local, int(min(swap, limit - memory)))

    @property
    def are_gpus(self) -> bool:
        return self.kind.type != "cpu"

    @property
    def usable(self) -> int:
        return int(self.memory * _USABLE) if self.are_gpus else self.memory

    @property
    def sharing(self) -> int:
        """The ranks that use each."""
        return 1 if self.are_gpus else self.local

    def describe(self) -> str:
        usable = f"{self.usable / 1e9:.1f}"
        if self.kind.type == "mps":
            return f"a Mac that lets its GPU use {usable}"
        return (
            f"a GPU that has {usable} free"
            if self.are_gpus
            else f"a machine that can hold {usable}"
        )

    def include(self, name: str) -> bool:
        """Whether a rank uses the memory of the device that --device calls so."""
        device = self.kind if name == "auto" else best_device(name)
        return device.type == self.kind.type and (device.index or 0) < self.local
