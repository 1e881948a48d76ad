"""The intellect-node daemon, and all that the trainer and the bootstrap share with it.

Start with `daemon.py`.
"""

import sys

__version__ = "0.3.0"

# Every command imports this before any module that Windows lacks.
if sys.platform == "win32":
    sys.exit(
        "error: intellect-node does not run on Windows itself. Run `wsl --install` in PowerShell, "
        "and install it in the Linux that this opens, where your NVIDIA card works too."
    )
