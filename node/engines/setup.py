"""What decides how a machine rounds, in words. No torch."""

import platform
import re
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from node.engines.choice import EngineChoice, installed_vllm
from node.protocol.pool import MAX_SETUP
from node.protocol.run import Precision
from node.runtime.hardware import detect_hardware


def describe_setup(engine: EngineChoice, precision: Precision) -> str:
    """The engine, its release, the precision and the device. Empty if nothing can compute here."""
    try:
        release = installed_vllm() if engine.name == "vllm" else version("torch")
    except PackageNotFoundError:
        return ""
    gpu = detect_hardware().gpu if engine.device in ("auto", "cuda") else ""
    device = gpu or _processor()
    if not gpu and engine.device not in ("auto", "cpu"):
        device += f" ({engine.device})"
    if engine.tensor_parallel > 1:
        device = f"{engine.tensor_parallel} x {device}"
    return f"{engine.name} {release} in {precision} on {device}"[:MAX_SETUP]


def _processor() -> str:
    with suppress(OSError):
        if found := re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.M):
            return found[1].strip()
    return platform.machine()
