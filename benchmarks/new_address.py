"""How long a run stands still when an address changes without notice. Needs root.

    PYTHONPATH=. .venv/bin/python benchmarks/new_address.py

The run has one worker, behind NAT, so it makes no step unless both ends have found each other
again. The trainer is public in one run, and behind NAT with no relay in the other. The figure is
the time from the change until the end of the longest gap between two steps.
"""

import tempfile
import threading
import time
from itertools import pairwise
from pathlib import Path

import smoke

from tests.support.commands import Commands
from tests.support.homes import Homes
from tests.support.nat import open_internet
from tests.support.runs import ENDLESS
from tests.support.waiting import wait_for


def measure(commands: Commands, is_at_home: bool) -> None:
    steps: list[float] = []

    def note_steps() -> None:
        for line in trainer.stdout:
            if '"event": "step"' in line:
                steps.append(time.monotonic())

    def change(what: str, machine: str, number: int) -> None:
        internet.renumber(machine, number)
        changed = time.monotonic()
        before = len(steps)
        wait_for(lambda: len(steps) > before + smoke.pick(40, 6), 300)
        gaps = pairwise([changed, *steps[before:]])
        _, resumed = max(gaps, key=lambda gap: gap[1] - gap[0])
        print(f"{what}: {resumed - changed:.0f} s", flush=True)

    with open_internet() as internet:
        add_trainer = internet.add_home if is_at_home else internet.add_host
        add_trainer("trainer", 2)
        internet.add_home("worker", 3)
        homes = Homes(commands, internet)
        (commands.folder / "run.toml").write_text(ENDLESS)
        trainer, _ = homes.start("trainer", "trainer", "start", "run.toml")
        threading.Thread(target=note_steps, daemon=True).start()
        homes.start("worker", "node", "start")
        wait_for(lambda: len(steps) > smoke.pick(20, 2), 300)
        where = "at home" if is_at_home else "public"
        change(f"the trainer, {where}", "trainer-router" if is_at_home else "trainer", 12)
        change(f"the worker, with the trainer {where}", "worker-router", 13)


if __name__ == "__main__":
    smoke.need_namespaces("nft", "sysctl")
    for is_at_home in smoke.pick((False, True), (True,)):
        with tempfile.TemporaryDirectory() as folder:
            commands = Commands(Path(folder))
            try:
                measure(commands, is_at_home)
            finally:
                commands.stop()
