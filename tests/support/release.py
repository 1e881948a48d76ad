"""The first release's own code, taken from the git history, to be run as the other end."""

import compileall
import io
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from tests.support.commands import Commands

COMMIT = "1afa20d"


def unpack_release(folder):
    if not shutil.which("git"):
        pytest.skip("taking the first release from the history needs git")
    command = ["git", "archive", COMMIT, "node", "trainer", "bootstrap", "sim"]
    archive = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True)
    if archive.returncode:
        pytest.skip(f"this clone lacks commit {COMMIT}, the first release")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    compileall.compile_dir(folder, quiet=1)  # Python may have been told not to keep bytecode.
    return folder


class Released(Commands):
    """The commands of the release in `source`, on the libraries that are installed today."""

    def __init__(self, folder, source):
        super().__init__(folder)
        self.python = ["env", f"PYTHONPATH={source}", sys.executable, "-P"]

    def _line(self, command, arguments):
        return [*self.python, "-m", command, *map(str, arguments)]
