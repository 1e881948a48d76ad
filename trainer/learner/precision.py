"""What a run computes in."""

from typing import Literal

from node.engines.model import best_device
from node.protocol.run import Precision
from node.runtime.hardware import used_device


def choose_precision(wanted: Precision | Literal["auto"]) -> Precision:
    """`auto` never means fp16: a config of the first release must go on giving the same run."""
    if wanted != "auto":
        return wanted
    return "bf16" if best_device(used_device()).type == "cuda" else "fp32"
