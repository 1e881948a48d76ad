"""The backup that `docs/train.md` describes, taken and restored with that page's commands."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.runs import ENDLESS, drain
from tests.support.waiting import wait_for

MANUAL = (Path(__file__).parents[3] / "docs" / "train.md").read_text()


def run_from_the_manual(commands, marker):
    (script,) = [each for each in re.findall(r"(?s)```sh\n(.*?)```", MANUAL) if marker in each]
    script = script.replace("~/.local/share/intellect-node/trainer", "trainer")
    subprocess.run(["sh", "-ec", script], cwd=commands.folder, check=True)


def steps_in(lines):
    return [event["step"] for event in map(json.loads, lines) if event["event"] == "step"]


@pytest.mark.soak
@pytest.mark.timeout(900)
def test_a_backup_resumes_the_run_and_a_worker_that_stayed_up_carries_on(commands):
    (commands.folder / "run.toml").write_text(ENDLESS)
    joining = commands.bootstrap()
    worker, _ = commands.start("worker", "node", "start", "--role", "inference", *joining)

    def start_trainer():
        process, ready = commands.start("trainer", "trainer", "start", "run.toml", *joining)
        return process, ready, drain(process)

    def ledger(home):
        return commands.run("node", "ledger", "--home", home, "--json").stdout

    trainer, first, lines = start_trainer()
    wait_for(lambda: len(steps_in(lines)) >= 3, 180)
    trainer.terminate()
    assert trainer.wait() == 0
    run_from_the_manual(commands, "tar -c")

    trainer, backed_up, lines = start_trainer()
    ledgers = commands.folder / "worker" / "ledgers"
    wait_for(lambda: len(steps_in(lines)) >= 3, 180)
    copy = ledgers / f"{first['run']}.ledger"
    size = copy.stat().st_size
    wait_for(lambda: copy.stat().st_size > size)  # An entry that the backup lacks.
    trainer.kill()
    trainer.wait()
    shutil.rmtree(commands.folder / "trainer")

    run_from_the_manual(commands, "tar -x")
    trainer, restored, lines = start_trainer()
    assert (restored["run"], restored["step"]) == (first["run"], backed_up["step"])
    wait_for(lambda: len(steps_in(lines)) >= 5, 180)
    assert steps_in(lines)[0] == backed_up["step"] + 1
    (old,) = wait_for(lambda: list(ledgers.glob("*.forked-*")))
    commands.json("trainer", "stop", "--home", "trainer")
    assert (trainer.wait(90), worker.wait(90)) == (0, 0)

    assert ledger("worker") == ledger("trainer")
    totals = commands.json("node", "ledger", "--home", "worker")
    assert [(each["slashed"], each["credit"] > 0) for each in totals] == [(None, True)] * 2
    assert commands.json("node", "ledger", old) != totals
    assert "the owner's ledger has gone back" in commands.log("worker")
    assert "Traceback" not in commands.log("worker")
