"""What the simulated device is, and what has been asked of it."""

import os
import sys
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

KIND = os.environ.get("SIMDEV", "")
_HERE = str(Path(__file__).parent)
_ROOT = str(Path(__file__).parents[3])

#: As `torch.cuda.get_device_properties` gives them.
properties = SimpleNamespace(
    name="Simulated",
    total_memory=int(float(os.environ.get("SIMDEV_GB", 24)) * 1e9),
    major=int(os.environ.get("SIMDEV_MAJOR", 8)),
    minor=5 if os.environ.get("SIMDEV_MAJOR") == "7" else 9,
    memory_clock_rate=10_501_000,
    memory_bus_width=384,
    multi_processor_count=128,
)
state = SimpleNamespace(
    #: The share of the memory that this process has allowed itself.
    fraction=1.0,
    #: The bytes that other programs hold.
    taken=int(float(os.environ.get("SIMDEV_TAKEN_GB", 0)) * 1e9),
    refuses_waits=False,
    is_slowed=False,
    #: The graph that is being captured.
    capturing=None,
)

#: By op.
launches = Counter()
#: By the line of this project that caused them.
waits = Counter()
#: What a real device would do slowly or unsafely, by that line too.
hazards = Counter()
#: Each op with each set of shapes. MPS compiles a graph for many of these, and keeps it.
shapes = set()


def reset():
    for each in (launches, waits, hazards, shapes):
        each.clear()


def wait(cause):
    """The host waits for the device."""
    if state.refuses_waits or state.capturing:
        raise RuntimeError("called a synchronizing CUDA operation")
    waits[f"{_caller()} {cause}"] += 1


def hazard(what):
    hazards[f"{what}: {_caller()}"] += 1


def _caller():
    frame = sys._getframe(1)
    while frame:
        name = frame.f_code.co_filename
        if name.startswith(_ROOT) and not name.startswith(_HERE) and "site-packages" not in name:
            return f"{name.removeprefix(_ROOT + '/')}:{frame.f_lineno}"
        frame = frame.f_back
    return "?"
