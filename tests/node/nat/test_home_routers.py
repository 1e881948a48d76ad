import json
import subprocess
import sys

import pytest

from tests.support.nat import PUBLIC, open_internet
from tests.support.runs import ENDLESS, drain
from tests.support.waiting import wait_for


@pytest.mark.soak
@pytest.mark.timeout(600)
def test_three_homes_train_through_one_relay_and_a_partition_loses_nothing(commands):
    with open_internet() as internet:

        def start(home, place, *arguments):
            listen, before = "/ip4/0.0.0.0/tcp/0", internet.inside(place)
            return commands.start(home, *arguments, listen=listen, before=before)

        def owner(action):
            line = [sys.executable, "-m", "trainer", action, "--home", "owner", "--json"]
            result = subprocess.run(
                [*internet.inside("owner"), *line],
                cwd=commands.folder,
                capture_output=True,
                check=True,
            )
            return [json.loads(each) for each in result.stdout.splitlines()]

        def counts(name):
            found = {each["name"]: each[name] for each in owner("nodes")}
            return [found.get(worker, 0) for worker in "ab"]

        for number, name in enumerate(("owner", "a", "b"), 2):
            internet.add_home(name, number)
        address = start("bootstrap", "public", "bootstrap", "start")[1]["address"]
        assert address.startswith(f"/ip4/{PUBLIC}/")
        joining = ("--bootstrap", address)
        (commands.folder / "run.toml").write_text(ENDLESS)
        trainer, ready = start("owner", "owner", "trainer", "start", "run.toml", *joining)
        drain(trainer)
        start(
            "relay", "public", "node", "start", "--role", "relay", "--run", ready["run"], *joining
        )
        workers = [start(name, name, "node", "start", "--name", name, *joining)[0] for name in "ab"]
        wait_for(lambda: min(counts("trained_on")) > 8, 200, pause=1)
        assert [commands.status(name)["reachable"] for name in ("a", "b", "relay")] == [
            False,
            False,
            True,
        ]
        assert "could not dial back to 203.0.113.2" in commands.log("owner")

        internet.run("public", "ip link set port2 nomaster")
        wait_for(lambda: "waiting for the owner" in commands.status("a")["activity"], 120, pause=1)
        credit, trained = counts("credit"), counts("trained_on")
        internet.run("public", "ip link set port2 master net")
        wait_for(
            lambda: all(
                now > then + 8 for now, then in zip(counts("trained_on"), trained, strict=True)
            ),
            200,
            pause=1,
        )

        owner("stop")
        assert [each.wait(90) for each in (trainer, *workers)] == [0, 0, 0]
        ledger = {each["name"]: each for each in owner("ledger")}
        for name, before in zip("ab", credit, strict=True):
            assert commands.status(name)["totals"]["credit"] == ledger[name]["credit"] > before
            assert ledger[name]["slashed"] is None
