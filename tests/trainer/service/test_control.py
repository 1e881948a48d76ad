"""A run by hand, as its owner and its volunteers see it."""

import csv
import http.client
import json
import sys

import psutil
import pytest

from node.protocol.envelope import Key, verify
from node.protocol.run import Head
from tests.support.in_process import InProcessCommands
from tests.support.runs import ENDLESS, drain
from tests.support.waiting import has_ended, wait_for

NAME = "=1+1 <b>"
WRONG_CLOCK = (
    sys.executable,
    "-c",
    "import runpy, sys, time; now = time.time; time.time = lambda: now() - 600; "
    "runpy.run_path(sys.argv.pop(1), run_name='__main__')",
)


def fetch(url, path, method="GET", **headers):
    connection = http.client.HTTPConnection(url.removeprefix("http://"))
    connection.request(method, path, headers=headers)
    response = connection.getresponse()
    return response.status, response.read().decode()


@pytest.mark.slow
def test_the_owner_commands_the_pool_and_everyone_agrees_on_the_ledger(commands):
    def owner(*arguments):
        return commands.json("trainer", *arguments, "--home", "trainer")

    def members():
        """A process for each poll would take a core from the run."""
        listed = InProcessCommands(commands.folder).json("trainer", "nodes", "--home", "trainer")
        return {each["name"]: each for each in listed}

    (commands.folder / "run.toml").write_text(ENDLESS)
    joining = commands.bootstrap()
    trainer, ready = commands.start("trainer", "trainer", "start", "run.toml", *joining)
    events = drain(trainer)
    options = ("--name", NAME, "--share-log", "--outbound-only", *joining)
    worker, its = commands.start("worker", "node", "start", *options, before=WRONG_CLOCK)
    relay, _ = commands.start(
        "relay", "node", "start", "--role", "relay", "--name", "relay", *joining
    )
    wait_for(lambda: members().get(NAME, {}).get("trained_on") and "relay" in members(), pause=1)

    owner("pause")
    wait_for(lambda: "to be resumed" in commands.status("worker")["activity"])
    assert commands.status("worker")["reachable"] is False
    (offer,) = commands.json("node", "runs", "--home", "worker")
    assert (offer["run"], offer["state"]) == (ready["run"], "paused")
    findings = {each["check"]: each for each in commands.json("node", "doctor", "--home", "worker")}
    assert (findings["run"]["ok"], "Mbit/s" in findings["link"]["detail"]) == (True, True)

    assert any("generating" in each["line"] for each in owner("logs", NAME))
    assert "--share-log" in commands.mistake("trainer", "logs", "relay", "--home", "trainer")
    assert "0 members match" in commands.mistake("trainer", "ban", "nobody", "--home", "trainer")
    owner("certify", "relay")
    assert members()["relay"]["trust"] == "certified"
    owner("ban", NAME)
    assert worker.wait(60) == 1
    owner("pardon", NAME)
    assert "nothing to pardon" in commands.mistake("trainer", "pardon", NAME, "--home", "trainer")
    worker, its = commands.start("worker", "node", "start", *options, before=WRONG_CLOCK)
    wait_for(lambda: "to be resumed" in commands.status("worker")["activity"])
    owner("ban", "relay")

    control = json.loads((commands.folder / "trainer" / "control.json").read_text())
    assert control["url"].startswith("http://127.0.0.1:")
    assert fetch(control["url"], "/v1/stop", "POST")[0] == 401
    token = {"Authorization": f"Bearer {control['token']}"}
    assert fetch(control["url"], "/v1/stop", "POST", Host="page.example", **token)[0] == 403
    assert "intellect_credit" in fetch(its["monitor"], "/metrics")[1]
    assert fetch(its["monitor"], "/health")[0] == fetch(ready["monitor"], "/health")[0] == 200

    (engine,) = psutil.Process(worker.pid).children()
    owner("restart", NAME)
    wait_for(lambda: has_ended(engine))
    before = members()[NAME]["trained_on"]
    owner("resume")
    wait_for(lambda: members()[NAME]["trained_on"] > before + 8, pause=1)
    owner("stop")
    assert (trainer.wait(60), worker.wait(60)) == (0, 0)
    relay.wait(60)

    ending = json.loads(wait_for(lambda: [each for each in events if '"finished"' in each])[0])
    (theirs,) = [each for each in ending["nodes"] if each["name"] == NAME]
    totals = commands.status("worker")["totals"]
    assert totals == {name: theirs[name] for name in totals}
    copied = commands.json("node", "ledger", "--home", "worker")
    assert copied == owner("ledger")
    by_name = {each["name"]: each for each in copied}
    assert (by_name[NAME]["credit"], by_name["relay"]["slashed"]) == (
        totals["credit"],
        "banned by the owner",
    )
    rows = csv.DictReader(
        commands.run("node", "ledger", "--csv", "--home", "worker").stdout.splitlines()
    )
    assert f"'{NAME}" in [row["note"] for row in rows]

    (path,) = (commands.folder / "worker" / "ledgers").iterdir()
    path.write_bytes(path.read_bytes().replace(b"banned", b"BANNED"))
    assert "not a sound ledger: forged" in commands.mistake("trainer", "ledger", path)
    assert "Traceback" not in "".join(map(commands.log, ["trainer", "worker", "relay"]))


def test_a_member_learns_the_relays_that_the_config_names(commands):
    named = Key().public
    (commands.folder / "run.toml").write_text(f'{ENDLESS}pool.relays = ["{named}"]')
    joining = commands.bootstrap()
    _, ready = commands.start("trainer", "trainer", "start", "run.toml", *joining)
    commands.start("member", "node", "start", "--role", "relay", *joining)
    wait_for((kept := commands.folder / "member" / "runs" / ready["run"] / "head").exists)
    assert verify(kept.read_bytes(), Head, ready["run"]).body.relays == (named,)
