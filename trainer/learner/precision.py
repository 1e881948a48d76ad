"""What a run computes in."""

from node.engines.model import best_device
from node.protocol.run import Precision


def choose_precision(wanted: str) -> Precision:
    on_gpu = best_device().type == "cuda"
    return "bf16" if wanted == "bf16" or (wanted == "auto" and on_gpu) else "fp32"
