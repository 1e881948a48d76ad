import re
import shlex
from pathlib import Path

import pytest

from tests.support.commands import LOOPBACK
from tests.support.readme import block

pytestmark = pytest.mark.slow


def test_the_one_command_trains(commands):
    function = re.search(r"def brevity.*\n.*\n", block("python"))[0]
    files = {"tasks.jsonl": block("json"), "rewards.py": function, "run.toml": block("toml")}
    for name, text in files.items():
        (commands.folder / name).write_text(text)
    _, *arguments = shlex.split(block("sh", "rewards.py:brevity"))
    result = commands.run("trainer", *arguments, "--home", "home", "--listen", LOOPBACK)
    assert result.returncode == 0, result.stderr
    assert re.search(r"\n  intellect-node start --ticket \w+\n", result.stdout)
    assert Path(result.stdout.split("The model is in ")[1].strip(), "config.json").exists()
