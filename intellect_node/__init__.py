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

from intellect_node._api import Result, evaluate, fetch, train
from intellect_node._command import Error

__all__ = ["Error", "Result", "evaluate", "fetch", "train"]
