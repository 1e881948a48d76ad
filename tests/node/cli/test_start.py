import json
import socket

import pytest

from node.runtime.hardware import detect_hardware
from node.runtime.output import printable
from tests.support.commands import LOOPBACK
from tests.support.in_process import InProcessCommands
from tests.support.waiting import wait_for

# Well formed, and nothing listens there.
NOBODY = "/ip4/127.0.0.1/tcp/1/p2p/12D3KooWDpJ7As7BWAwRMfu1VU2WCqNjvq387JEYKDBj4kx6nXTN"


@pytest.fixture
def called(tmp_path):
    return InProcessCommands(tmp_path)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--bootstrap", "example:80"], "bad --bootstrap address 'example:80'"),
        (["--bootstrap", NOBODY, "--listen", "80"], "bad --listen address"),
        (["--bootstrap", NOBODY, "--run", "abc"], "bad run id"),
        (["--ticket", "abc"], "that is not a ticket"),
        ([], "no bootstrap is known"),
        (["--device", "cuda:999"], "--device cuda:999 cannot be had"),
        (["--max-memory", "nan"], "--max-memory takes a number of GB"),
        (["--gpu-share", "50"], "--gpu-share takes a share above 0 and up to 1"),
        pytest.param(
            ["--gpu-share", "0.5", "--engine", "torch"],
            "--gpu-share needs a GPU",
            marks=pytest.mark.skipif(bool(detect_hardware().gpu_memory), reason="there is a GPU"),
        ),
    ],
)
def test_a_mistake_gets_one_message(called, arguments, message):
    assert message in called.mistake("node", "start", "--home", "home", *arguments)


def test_a_port_in_use_is_named(called):
    start = ("node", "start", "--home", "home", "--bootstrap", NOBODY, "--priority", "normal")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        for option in (("--listen", f"/ip4/127.0.0.1/tcp/{port}"), ("--https-port", port)):
            assert f"port {port} is already in use" in called.mistake(*start, *option)


def test_a_node_waits_for_its_bootstrap_and_says_so(commands, called):
    assert "no node or trainer has run" in called.mistake("node", "status", "--home", "home")
    node, ready = commands.start("home", "node", "start", "--bootstrap", NOBODY)
    wait_for(lambda: "waiting for a bootstrap" in called.status("home").get("activity", ""))
    assert "is in use" in commands.mistake("node", "start", "--home", "home", "--listen", LOOPBACK)
    assert called.status("home")["running"]
    node.terminate()
    assert node.wait() == 0
    shown = called.run("node", "status", "--home", "home").stdout
    assert "stopped; waiting for a bootstrap" in shown
    assert ready["key"] in shown


@pytest.mark.slow
def test_a_public_run_started_by_hand_trains_through_a_certified_volunteer(commands, called):
    joining = commands.bootstrap()
    volunteer = ("node", "start", *joining)
    _, validator = commands.start("validator", *volunteer, "--role", "validator")
    commands.start("worker", *volunteer, "--role", "auto")
    assert called.run("trainer", "init", "--tasks", "tiny").returncode == 0
    config = commands.folder / "run.toml"
    text = config.read_text()
    edits = {
        "steps = 50": "steps = 3",
        "held_out = 100": "held_out = 0",  # Evaluating takes one more process with torch.
        "validators = []": f'validators = ["{validator["key"]}"]',
        "public = false": "public = true",
        "own_validator = true": "own_validator = false",
    }
    for old, new in edits.items():
        assert old in text
        text = text.replace(old, new)
    config.write_text(text)

    trainer, ready = commands.start("trainer", "trainer", "start", "run.toml", *joining)
    *_, ending = map(json.loads, trainer.stdout)
    assert (trainer.wait(), ending["steps"]) == (0, 3)
    assert sorted(node["roles"][0] for node in ending["nodes"]) == ["inference", "validator"]
    wait_for(lambda: not called.status("worker")["running"])
    status = called.status("worker")
    assert (status["run"], status["totals"]["trained_on"]) == (ready["run"], 3 * 16)
    assert "Traceback" not in "".join(map(commands.log, ["trainer", "worker", "validator"]))


def test_text_from_peers_cannot_drive_the_terminal():
    assert printable("né\x1b[2J\r\n\u202e") == r"né\x1b[2J\r\n\u202e"
