import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import pytest

from benchmarks.smoke import SKIPPED

ROOT = Path(__file__).parents[1]
FILES = sorted((ROOT / "benchmarks").glob("*.py"))
# These can be run too, but only serve the benchmarks.
TOOLS = {"broadcast_peers.py", "smoke.py"}
SCRIPTS = [path for path in FILES if "__main__" in path.read_text() and path.name not in TOOLS]


def test_no_benchmark_hides_a_library_from_the_others():
    """Python looks in a script's own folder first."""
    assert FILES
    assert [path.stem for path in FILES if find_spec(path.stem)] == []


def test_every_benchmark_has_a_smoke_size():
    assert SCRIPTS
    assert [path.name for path in SCRIPTS if "\nimport smoke\n" not in path.read_text()] == []


@pytest.mark.slow
def test_no_benchmark_has_a_wrong_import_name_or_argument():
    command = [sys.executable, "-m", "mypy", "--config-file", "benchmarks/mypy.ini"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.soak
@pytest.mark.timeout(600)
@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.stem)
def test_a_smoke_run_prints_figures(script, tmp_path):
    command = [sys.executable, ROOT / "benchmarks" / "smoke.py", script]
    output, log = tmp_path / "output", tmp_path / "log"
    with output.open("w") as out, log.open("w") as errors:
        run = subprocess.Popen(
            command, cwd=tmp_path, stdout=out, stderr=errors, start_new_session=True
        )
    try:
        run.wait()
    finally:
        with suppress(ProcessLookupError):  # After a time-out, its daemons would stay.
            os.killpg(run.pid, signal.SIGKILL)
    if run.returncode == SKIPPED:
        pytest.skip(log.read_text().splitlines()[-1])
    assert run.returncode == 0, output.read_text() + log.read_text()
    assert re.search(r"\d", output.read_text()), log.read_text()
