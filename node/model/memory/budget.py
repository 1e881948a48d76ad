"""How much more of a device's memory this process may take."""

import ctypes
import math
from pathlib import Path

import psutil
import torch

from node.protocol.fields import MiB

# On a CPU the limit also covers the daemon, while it fetches a policy.
_DAEMON = 300 * MiB
# What no count of tensors shows: on a CPU the libraries' code and caches, which grow with use, and
# on a GPU the driver's context. On both, the pieces of a file that are being read.
_CPU_SLACK, _GPU_SLACK = 200 * MiB, 768 * MiB
# Other programs come and go, so some of a machine's free memory is left alone.
_SHARE_OF_FREE = 0.9
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if psutil.LINUX else None


def overhead(device: torch.device) -> int:
    """About what a limit has to cover beside the tensors, judging by this process."""
    return _GPU_SLACK if _has_own_memory(device) else _resident() + _DAEMON + _CPU_SLACK


class MemoryBudget:
    """The memory that this process may take of a device.

    `limit` is --max-memory, in bytes. Without one, the bound is what the device has free.
    `graders` is what this process's children take of the machine's memory.
    """

    def __init__(self, device: torch.device, limit: int | None, graders: int = 0) -> None:
        self._graders = graders
        self.device = device
        self.limit = limit
        if limit and device.type == "cuda":
            # The allocator then gives back its idle blocks, where it would ask for more.
            total = torch.cuda.get_device_properties(device).total_memory
            share = min(1.0, max(limit - _GPU_SLACK // 2, 1) / total)
            torch.cuda.set_per_process_memory_fraction(share, device.index)

    def used(self) -> int:
        """What counts against the limit now."""
        self.release()
        if self.device.type == "cpu":
            return overhead(self.device) + self._graders
        gpu = torch.get_device_module(self.device)
        if _has_own_memory(self.device):
            return overhead(self.device) + int(gpu.memory_allocated(self.device))
        return overhead(self.device) + self._graders + int(gpu.driver_allocated_memory())

    def free(self) -> int:
        """Below zero if the limit has been passed."""
        used = self.used()
        return int(min(self._on_device(), (self.limit or math.inf) - used))

    def release(self) -> None:
        """glibc keeps freed memory for later, and meanwhile it counts as this process's."""
        if self.device.type == "cpu" and _trim:
            _trim(0)

    def _on_device(self) -> float:
        if _has_own_memory(self.device):
            return free_on(self.device) - _GPU_SLACK // 2
        return min(free_on(self.device) * _SHARE_OF_FREE, container_limit() - self.used())


def free_on(device: torch.device) -> int:
    """The bytes that this process could get now, its allocator's idle blocks among them."""
    gpu = torch.get_device_module(device)
    if _has_own_memory(device):
        idle = gpu.memory_reserved(device) - gpu.memory_allocated(device)
        return int(gpu.mem_get_info(device)[0] + idle)
    available = psutil.virtual_memory().available
    if device.type != "mps":
        return available
    # Metal gives a process only some of the machine's memory.
    held = gpu.current_allocated_memory()
    idle = gpu.driver_allocated_memory() - held
    return int(min(available + idle, gpu.recommended_max_memory() - held))


def container_limit() -> float:
    """psutil shows the host's memory, which a container is killed long before it reaches."""
    try:
        return int(_CONTAINER_LIMIT.read_text())
    except (OSError, ValueError):
        return math.inf


def _has_own_memory(device: torch.device) -> bool:
    return device.type not in ("cpu", "mps")


def _resident() -> int:
    return psutil.Process().memory_info().rss
