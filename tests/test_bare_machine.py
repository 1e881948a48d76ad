"""`make test-gpu` needs only the few libraries that the manual names for it."""

import os
import subprocess
import sys
from pathlib import Path

COLLECT = """
import sys
import pytest

absent = "aiohttp cryptography greenlet h2 libp2p math_verify multiaddr numba platformdirs tomli_w"
sys.modules |= dict.fromkeys(absent.split())
sys.exit(pytest.main(["--collect-only", "--confcutdir", "tests/gpu", "tests/gpu"]))
"""


def test_the_tests_of_a_gpu_import_nothing_of_the_network():
    result = subprocess.run(
        [sys.executable, "-c", COLLECT],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout
