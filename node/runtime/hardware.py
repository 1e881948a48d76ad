"""What this machine has, found without importing torch."""

import importlib.util
from functools import cache

import psutil
import pynvml

from node.protocol.peer import Hardware


@cache
def detect_hardware() -> Hardware:
    return Hardware(psutil.cpu_count() or 1, psutil.virtual_memory().total, *_first_gpu())


def has_compute() -> bool:
    return all(importlib.util.find_spec(name) for name in ("torch", "transformers", "pyarrow"))


def _first_gpu() -> tuple[str, int]:
    """Its name and its memory. NVML fails where there is no driver or no card."""
    try:
        pynvml.nvmlInit()
        card = pynvml.nvmlDeviceGetHandleByIndex(0)
        return pynvml.nvmlDeviceGetName(card)[:64], pynvml.nvmlDeviceGetMemoryInfo(card).total
    except pynvml.NVMLError:
        return "", 0
