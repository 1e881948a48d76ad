"""Train a language model by reinforcement learning, on this machine and on those of your friends.

These functions run the commands in other processes. This package imports nothing else of the
project, so it works beside your own `trainer.py` or `node.py`. See `docs/train.md`.
"""

import sys

if sys.platform == "win32":
    raise ImportError(
        "intellect-node does not run on Windows itself. Run `wsl --install` in PowerShell, and "
        "install it in the Linux that this opens, where your NVIDIA card works too."
    )

from intellect_node._api import Result, diagnose, evaluate, fetch, train
from intellect_node._diagnosis import Diagnosis
from intellect_node._errors import Error
from intellect_node._trl.fields import trl_config_class
from intellect_node._trl.trainer import GRPOTrainer

__all__ = ["Diagnosis", "Error", "GRPOTrainer", "Result", "diagnose", "evaluate", "fetch", "train"]


def __getattr__(name: str) -> object:
    """TRL's own `GRPOConfig`, so that one line imports both. It takes seconds to load."""
    if name != "GRPOConfig":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return trl_config_class()
