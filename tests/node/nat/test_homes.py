"""The real commands behind nftables routers, in network namespaces that lead nowhere else."""

import json
import re
import signal
import subprocess
import sys
import time

import pytest

from tests.support.homes import Homes, noise
from tests.support.nat import open_internet
from tests.support.runs import drain
from tests.support.waiting import wait_for

LEARNS = """
model = "tiny"
steps = 100000
evaluate_every = 10
tasks = { source = "tiny", held_out = 100 }
sampling = { group_size = 8, max_tokens = 1 }
pool = { start_with = 4 }
[training]
groups_per_step = 64
learning_rate = 1e-3
warmup_steps = 3
activation_checkpointing = false
max_filtered_groups = 1000000
"""


def no_tracebacks(commands):
    return not [each for each in commands.folder.glob("*.log") if "Traceback" in each.read_text()]


@pytest.mark.slow
def test_four_homes_share_one_copy_and_an_outbound_only_one_stays_unseen(commands):
    names = ["a", "b", "c", "d"]
    size = 24 << 20
    files = noise(size)
    with open_internet() as internet:
        internet.add_host("owner", 2, megabits=20)
        internet.add_host("open", 8)
        internet.add_home("shy", 9)
        internet.add_home("a", 3, megabits=20)
        internet.add_home("b", 4, megabits=20, stranger="reject with tcp reset")
        internet.add_home("c", 5, "mapping", megabits=20)
        internet.add_home("d", 6, "mapping", megabits=20)
        homes = Homes(commands, internet)
        homes.publish("owner")
        fetches = [homes.fetch(name) for name in names]
        homes.until_logged(names, "waiting for step 0")
        homes.add(0, files)
        assert [each.wait(120) for each in fetches] == [0] * 4
        assert all(homes.fetched(name) == files for name in names)
        assert internet.sent("owner") < 1.3 * size
        assert internet.sent("public", "net") < 0.05 * size
        assert all(json.loads(each.stdout.read())["sent"] > size / 4 for each in fetches)
        assert "to peers who will see the address 203.0.113.3" in commands.log("a")

        places = ("open", "a-router")
        seen = [internet.count(each, "ip saddr 203.0.113.9") for each in places]
        waiting = [homes.fetch(name, step=1) for name in ("open", "a")]
        shy = homes.fetch("shy", "--outbound-only", step=1)
        homes.until_logged(["open", "a", "shy"], "waiting for step 1")
        files = noise(4 << 20)
        homes.add(1, files)
        assert [each.wait(120) for each in (*waiting, shy)] == [0] * 3
        assert (homes.fetched("shy"), json.loads(shy.stdout.read())["sent"]) == (files, 0)
        assert [packets() for packets in seen] == [0, 0]
    assert no_tracebacks(commands)


@pytest.mark.slow
def test_an_owner_at_home_needs_only_a_bootstrap_and_upnp_opens_a_symmetric_router(commands):
    """miniupnpd will not serve an address for documentation, so this internet has others."""
    with open_internet("11.0.0") as internet:
        internet.add_home("owner", 2)
        internet.add_home("friend", 3)
        internet.add_host("open", 4)
        internet.add_home("mapped", 5, "symmetric")
        internet.add_home("closed", 6, "symmetric")
        with internet.gateway("mapped", commands.folder) as rules:
            asked = internet.count("closed-router", "udp dport { 1900, 5351 }")
            homes = Homes(commands, internet)
            homes.publish("owner")
            files = noise(3 << 20)
            homes.add(0, files)
            internet.take_outer_port("mapped", 4601)
            mapped = homes.fetch("mapped", "--upnp", "--https-port", 4601)
            homes.until_logged(["mapped"], "the router forwards")
            assert rules().count("dnat ip to 192.168.0.2") == 2
            fetches = [mapped, homes.fetch("friend"), homes.fetch("open")]
            assert [each.wait(90) for each in fetches] == [0] * 3
            assert all(homes.fetched(name) == files for name in ("mapped", "friend", "open"))
            assert "serving peers, who will see the address 11.0.0.5" in commands.log("mapped")
            assert re.findall(r"dnat ip to (\S+)", rules()) == ["192.168.0.3:4601"]

            homes.fetch("open", step=1)  # To tell a symmetric router takes a second public peer.
            homes.until_logged(["open"], "waiting for step 1")
            doctor = homes.spawn("closed", "node", "doctor")
            listing = homes.spawn("friend", "node", "runs")
            found = {each["check"]: each for each in map(json.loads, doctor.stdout)}
            assert json.loads(listing.stdout.read())["run"] == homes.run
            assert "behind a symmetric NAT" in found["line"]["detail"]
            assert "--upnp" in found["advice"]["detail"]
            assert not found["run"]["ok"]
            assert asked() == 0
    assert no_tracebacks(commands)


@pytest.mark.soak
@pytest.mark.timeout(900)
def test_a_run_on_every_kind_of_line_learns_and_follows_new_addresses(commands, capsys):
    workers = ["preserving", "symmetric", "six", "open"]
    with open_internet() as internet:
        internet.add_host("trainer", 2, versions=(4, 6))
        internet.add_home("preserving", 3, versions=(4, 6))
        internet.add_home("symmetric", 4, "symmetric")
        internet.add_home("six", 5, versions=(6,))
        internet.add_host("open", 6)
        homes = Homes(commands, internet)
        (commands.folder / "run.toml").write_text(LEARNS)
        trainer, ready = homes.start("trainer", "trainer", "start", "run.toml")
        nodes = {}
        for name in workers:
            arguments = ("node", "start", "--name", name, "--role", "inference")
            nodes[name], _ = homes.start(name, *arguments, "--ticket", ready["ticket"])
        lines = drain(trainer)

        def owner(action):
            line = [sys.executable, "-m", "trainer", action, "--home", "trainer", "--json"]
            output = subprocess.check_output(
                [*internet.inside("trainer"), *line], cwd=commands.folder
            )
            return [json.loads(each) for each in output.splitlines()]

        def accepted():
            return {each["name"]: each["accepted"] for each in owner("nodes")}

        def goes_on(what, names):
            """Groups that were on their way do not count."""
            started = time.monotonic()
            time.sleep(3)
            before = accepted()
            wait_for(lambda: all(accepted()[name] > before[name] for name in names), 200, pause=1)
            with capsys.disabled():
                print(f"\n{what}: all work again after {time.monotonic() - started:.0f} s")

        def best():
            events = (json.loads(line) for line in lines)
            return max(
                (each["accuracy"] for each in events if each["event"] == "evaluation"), default=0
            )

        wait_for(lambda: best() >= 0.9, 400, pause=1)
        assert min(accepted()[name] for name in workers) > 0
        kinds = {name: commands.status(name)["line"]["kinds"] for name in workers[:3]}
        assert kinds.pop("symmetric")["ipv4"] in ("symmetric", "port-changing")
        assert kinds == {
            "preserving": {"ipv4": "port-preserving", "ipv6": "firewall"},
            "six": {"ipv6": "firewall"},
        }
        assert commands.status("six")["line"]["links"] == 1  # Only `preserving` has IPv6 too.

        internet.renumber("trainer", 12)
        goes_on("the trainer has a new address", workers)
        assert "who will see the address 203.0.113.12" in commands.log("trainer")

        nodes["preserving"].send_signal(signal.SIGSTOP)
        internet.renumber("preserving-router", 13)
        internet.renumber("symmetric-router", 14)
        time.sleep(2)
        nodes["preserving"].send_signal(signal.SIGCONT)
        goes_on("two workers have new addresses", workers)
        homes.until_logged(["preserving"], "will see the address 203.0.113.13")
        homes.until_logged(["symmetric"], "will see the address 203.0.113.14")

        owner("pause")
        step = lambda: [json.loads(each)["step"] for each in lines if '"event": "step"' in each][-1]  # noqa: E731
        wait_for(lambda: all(commands.status(name)["step"] == step() for name in workers), pause=1)
        owner("stop")
        assert trainer.wait(90) == 0
        homes.until_logged(workers, "the run has finished")
        assert not [each for each in json.loads(lines[-1])["nodes"] if each["slashed"]]
    assert no_tracebacks(commands)
