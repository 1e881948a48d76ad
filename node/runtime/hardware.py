"""What this machine has, and which of its devices is used, found without importing torch.

The choice of a device is kept in the environment, where children, torch and vLLM all find it.
"""

import importlib.util
import os
import platform
import re
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import psutil
import pynvml

from node.errors import UserError
from node.protocol.peer import Hardware

_VISIBLE = "CUDA_VISIBLE_DEVICES"
_DEVICE = "INTELLECT_DEVICE"
_NETWORK_FILE_SYSTEMS = (
    r"nfs4?|cifs|smb3|smbfs|afs|9p|virtiofs|lustre|gpfs|beegfs|ceph|wekafs|panfs|gfs2|ocfs2"
    r"|fuse(\..+)?"
)


@dataclass(frozen=True)
class Card:
    """An NVIDIA GPU.

    `entry` is how CUDA_VISIBLE_DEVICES names it. `memory` and `free` are in bytes.
    `capability` is its compute capability, where the driver tells it.
    """

    entry: str
    name: str
    memory: int
    free: int
    capability: tuple[int, int] | None = None


@cache
def detect_hardware() -> Hardware:
    """This machine, with the first card that is visible, which is the one that computes."""
    cores = psutil.cpu_count() or 1
    memory = psutil.virtual_memory().total
    cards = visible_cards()
    if not cards:
        return Hardware(cores, memory, "", 0)
    return Hardware(cores, memory, cards[0].name[:64], cards[0].memory)


def has_apple_gpu() -> bool:
    """It shares the machine's memory, so `Hardware` counts no GPU for it."""
    return sys.platform == "darwin" and platform.machine() == "arm64"


def has_compute() -> bool:
    return all(importlib.util.find_spec(name) for name in ("torch", "transformers", "pyarrow"))


def is_on_network(path: Path) -> bool:
    """Whether it lies on a file system that other machines, or a virtual machine's host, serve."""
    above = [
        each
        for each in psutil.disk_partitions(all=True)
        if path.resolve().is_relative_to(each.mountpoint)
    ]
    # Of two mounts at one place, the later hides the earlier.
    nearest = max(reversed(above), key=lambda each: len(each.mountpoint), default=None)
    return bool(nearest and re.fullmatch(_NETWORK_FILE_SYSTEMS, nearest.fstype))


def visible_cards() -> list[Card]:
    """The cards that CUDA_VISIBLE_DEVICES leaves, in its order. NVML ignores that variable."""
    cards: list[Card] = []
    try:
        pynvml.nvmlInit()
        every = ",".join(map(str, range(pynvml.nvmlDeviceGetCount())))
        for entry in map(str.strip, os.environ.get(_VISIBLE, every).split(",")):
            handle = _handle_of(entry)
            if handle is None:
                break  # As CUDA does, at the first entry that names no card.
            memory, free = _memory_of(handle)
            name = pynvml.nvmlDeviceGetName(handle)
            cards.append(Card(entry, name, memory, free, _capability_of(handle)))
    except pynvml.NVMLError:
        pass  # There is no driver, or no such card.
    return cards


def check_device(name: str, count: int = 1) -> list[Card]:
    """The `count` cards from the one that --device names on; none if it names no NVIDIA card."""
    # CUDA would put the fastest card first, and so number them unlike NVML and nvidia-smi.
    os.environ["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
    if not re.fullmatch(r"auto|cpu|mps|(cuda|xpu)(:(0|[1-9][0-9]{0,2}))?", name):
        raise UserError(f"bad --device {name!r}; expected auto, cpu, cuda, cuda:N, mps or xpu")
    if name == "mps" and sys.platform != "darwin":
        raise UserError("--device mps needs a Mac")
    if not name.startswith("cuda"):
        return []
    cards = visible_cards()
    first = int(name.partition(":")[2] or 0)
    if first + count > len(cards):
        wanted = f"--device {name}"
        if count > 1:
            wanted += f" with --tensor-parallel {count}"
        found = ", ".join(f"cuda:{number} ({card.name})" for number, card in enumerate(cards))
        hidden = f" with {_VISIBLE}={os.environ[_VISIBLE]!r}" if _VISIBLE in os.environ else ""
        raise UserError(
            f"{wanted} cannot be had: NVIDIA's driver shows {found or 'no GPU'}{hidden}"
        )
    return cards[first : first + count]


def use_device(name: str, count: int = 1) -> str:
    """Hides every other card from this process and its children. Returns the name it has then."""
    cards = check_device(name, count)
    if name != "auto":
        os.environ[_VISIBLE] = ",".join(card.entry for card in cards)
        detect_hardware.cache_clear()
    os.environ[_DEVICE] = "cuda" if cards else name
    return used_device()


def used_device() -> str:
    """What `use_device` has returned, here or in a parent."""
    return os.environ.get(_DEVICE, "auto")


def computes_on_gpu() -> bool:
    """Whether the device in use is an NVIDIA GPU, or that of a Mac."""
    if has_apple_gpu():
        return used_device() in ("auto", "mps")
    return bool(detect_hardware().gpu) and used_device().startswith(("auto", "cuda"))


def _handle_of(entry: str) -> Any:
    if entry.isdecimal():
        return pynvml.nvmlDeviceGetHandleByIndex(int(entry))
    if entry.startswith("MIG-"):
        return pynvml.nvmlDeviceGetHandleByUUID(entry)
    if not entry.startswith("GPU-"):
        return None
    handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
    found = [each for each in handles if pynvml.nvmlDeviceGetUUID(each).startswith(entry)]
    return found[0] if len(found) == 1 else None


def _memory_of(handle: Any) -> tuple[int, int]:
    try:
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
    except pynvml.NVMLError_NotSupported:  # The card shares the machine's memory.
        shared = psutil.virtual_memory()
        return shared.total, shared.available
    return memory.total, memory.free


def _capability_of(handle: Any) -> tuple[int, int] | None:
    try:
        major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
    except pynvml.NVMLError:  # A part of a card, under MIG, has none of its own.
        return None
    return major, minor
