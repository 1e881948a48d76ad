"""Native Windows gets one message, before any import of a module that it lacks."""

import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

SCRIPTS = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"][
    "scripts"
]
# The libraries that ask for the platform are imported while it is still the true one.
AS_ON_WINDOWS = """
import asyncio, sys, typer
sys.platform = "win32"
sys.modules |= dict.fromkeys(("fcntl", "resource"))
import {}
"""


@pytest.mark.parametrize("target", [*SCRIPTS.values(), "intellect_node"])
def test_it_points_to_wsl(target):
    script = AS_ON_WINDOWS.format(target.partition(":")[0])
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 1
    assert "wsl --install" in result.stderr.splitlines()[-1]
    assert target == "intellect_node" or "Traceback" not in result.stderr
