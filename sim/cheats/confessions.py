"""What each cheat did, by its own account: a line for each submission or verdict that it made."""

import json
import os
from pathlib import Path

#: Set by the simulator for each daemon.
HOME_VARIABLE = "INTELLECT_SIM_HOME"
_FILE = "confessions.jsonl"

#: The step and slot of each group that is not the honest one.
Confession = list[tuple[int, int]]


def confess(groups: Confession) -> None:
    if home := os.environ.get(HOME_VARIABLE):
        with Path(home, _FILE).open("a") as file:
            file.write(json.dumps(groups) + "\n")


def take_confessions(home: Path) -> list[Confession]:
    path = home / _FILE
    lines = path.read_text().splitlines() if path.exists() else []
    path.unlink(missing_ok=True)
    return [[(step, slot) for step, slot in json.loads(line)] for line in lines]
