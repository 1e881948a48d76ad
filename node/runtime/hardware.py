"""What this machine has, found without importing torch."""

import shutil
import subprocess
from functools import cache

import psutil

from node.protocol.fields import MiB
from node.protocol.peer import Hardware


@cache
def detect_hardware() -> Hardware:
    return Hardware(psutil.cpu_count() or 1, psutil.virtual_memory().total, *_first_gpu())


def _first_gpu() -> tuple[str, int]:
    if not (tool := shutil.which("nvidia-smi")):
        return "", 0
    query = [tool, "--query-gpu=name,memory.total", "--format=csv,noheader,nounits"]
    try:
        lines = subprocess.run(query, capture_output=True, text=True, timeout=10, check=True).stdout
        name, megabytes = lines.splitlines()[0].rsplit(",", 1)
        return name[:64], int(megabytes) * MiB
    except (OSError, subprocess.SubprocessError, ValueError, IndexError):
        return "", 0
