"""What each cheat did, by its own account: a line for each submission or verdict that it made."""

import json
import os
from collections.abc import Iterable
from pathlib import Path

from node.protocol.tasks import Assignment

#: Set by the simulator for each daemon.
HOME_VARIABLE = "INTELLECT_SIM_HOME"
#: Set for a worker that is to be slower than its machine, in tokens a second.
SPEED_VARIABLE = "INTELLECT_SIM_SPEED"
_FILE = "confessions.jsonl"

#: The step, slot and first seed of each group that it forged, or gave a made-up finding. The seed
#: tells one key's group from another's, which a validator's compute process is not told otherwise.
Confession = list[tuple[int, int, int]]


def confess(assignments: Iterable[Assignment]) -> None:
    groups = [(each.step, each.slot, each.seeds[0]) for each in assignments]
    if home := os.environ.get(HOME_VARIABLE):
        with Path(home, _FILE).open("a") as file:
            file.write(json.dumps(groups) + "\n")


def take_confessions(home: Path) -> list[Confession]:
    path = home / _FILE
    lines = path.read_text().splitlines() if path.exists() else []
    path.unlink(missing_ok=True)
    return [[(step, slot, seed) for step, slot, seed in json.loads(line)] for line in lines]
