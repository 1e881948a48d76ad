"""A volunteer's limits, as another process sees them."""

import json
import os
import time
from contextlib import suppress
from datetime import datetime, timedelta

import psutil
import pytest
import torch

from node.errors import UserError
from node.model.memory.devices import Devices
from node.runtime.limits import Hours
from tests.support.in_process import InProcessCommands, child_in_process
from tests.support.outlines import outline
from tests.support.runs import ENDLESS, drain
from tests.support.waiting import wait_for

HOG = """
import pathlib, time
def mine(completions):
    if pathlib.Path("grow").exists():
        held = []
        for _ in range(200):
            held.append(b"x" * 10_000_000)
            time.sleep(0.05)
        pathlib.Path("unchecked").touch()
    return [len(each) for each in completions]
"""


def family_of(process):
    own = psutil.Process(process.pid)
    return [own, *own.children(recursive=True)]


def limits_of_threads(process):
    """The cores and the priority of each. Threads come and go while they are read."""
    for each in family_of(process):
        with suppress(psutil.NoSuchProcess):
            for thread in each.threads():
                with suppress(ProcessLookupError):
                    yield (
                        os.sched_getaffinity(thread.id),
                        os.getpriority(os.PRIO_PROCESS, thread.id),
                    )


def held_by(process):
    total = 0
    for each in family_of(process):
        try:
            memory = each.memory_info()
            total += memory.rss - memory.shared
        except psutil.Error:
            continue
    return total


@pytest.mark.slow
@pytest.mark.skipif(not psutil.LINUX, reason="only Linux holds a process to its cores")
def test_a_node_stays_within_each_of_its_limits(commands):
    folder = commands.folder
    joining = commands.bootstrap()
    plugin = "--plugin=hog.py:mine"
    (folder / "hog.py").write_text(HOG)
    (folder / "rows.jsonl").write_text('{"prompt": "12="}')
    tasks = 'source = "rows.jsonl", reward = "mine", graded_by = "worker"'
    config = ENDLESS.replace('source = "tiny"', tasks)
    (folder / "run.toml").write_text(config)
    drain(commands.start("owner", "trainer", "start", "run.toml", plugin, *joining)[0])

    def doing():
        return json.loads((folder / "node" / "status.json").read_text())["activity"]

    later = [datetime.now() + timedelta(hours=each) for each in (2, 3)]
    limits = ("--threads", 1, "--max-ram", 1.3, "--name", "laptop")
    start = ("node", "node", "start", "--role", "inference", plugin)
    node, _ = commands.start(
        *start, *limits, "--hours", "{:%H:%M}-{:%H:%M}".format(*later), *joining
    )
    wait_for(lambda: "waiting for its hours" in commands.log("node"))
    assert len(family_of(node)) == 1
    node.terminate()
    node.wait()

    node, _ = commands.start(*start, "--hours", "0-24")  # It remembers the rest.
    wait_for(lambda: "generating" in doing() and commands.status("node")["totals"]["accepted"])
    cores, priorities = zip(*limits_of_threads(node), strict=True)
    assert len(family_of(node)) >= 3
    assert len(set().union(*cores)) == 1
    assert min(priorities) >= 10
    assert commands.status("node")["name"] == "laptop"

    commands.json("node", "pause", "--home", "node")
    wait_for(lambda: doing().startswith("paused") and len(family_of(node)) == 1)
    told = commands.run("node", "status", "--home", "node").stdout
    assert "--threads 1 --max-ram 1.3" in told
    assert "owner     step " in told or "owner     training step " in told

    commands.json("node", "resume", "--home", "node")
    wait_for(lambda: "generating" in doing())
    (folder / "grow").touch()
    peak = 0
    while "past --max-ram" not in commands.log("node"):
        peak = max(peak, held_by(node))
        assert not (folder / "unchecked").exists() or peak < 1.3e9
        time.sleep(0.05)
    assert 1e9 < peak < 1.3e9 + 0.2e9  # It looks twice a second, and this grows by 0.1 GB in that.
    assert node.poll() is None


@pytest.mark.parametrize(
    ("text", "inside", "outside"),
    [
        ("22:00-07:00", ["22:00", "00:00", "06:59"], ["07:00", "21:59"]),
        (" 9 \u2013 17.30, 23-24", ["09:00", "17:29", "23:59"], ["17:30", "00:00"]),
        ("0-24", ["00:00", "23:59"], []),
    ],
)
def test_hours(text, inside, outside):
    found = [Hours.parse(text).include(datetime.strptime(t, "%H:%M")) for t in inside + outside]
    assert found == [True] * len(inside) + [False] * len(outside)


@pytest.mark.parametrize("text", ["", "22", "10pm-7am", "25-3", "7-7", "1-2,"])
def test_bad_hours(text):
    with pytest.raises(UserError, match="bad --hours"):
        Hours.parse(text)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--follow", "abcd"), "one that is new to this home needs all 64 hex digits"),
        (("--run", "ab"), f"the run id ab is the start of both {'ab' * 32} and abc"),
        (("--max-ram", "nan"), "--max-ram takes a number of GB"),
    ],
)
def test_a_mistake_is_named_and_not_remembered(tmp_path, arguments, message):
    commands = InProcessCommands(tmp_path)
    for run in ("ab" * 32, "abcd" * 16):
        (commands.folder / "home" / "runs" / run).mkdir(parents=True)
    assert message in commands.mistake("node", "start", "--home", "home", *arguments)
    assert not (commands.folder / "home" / "choices.json").exists()


def test_doctor_fails_only_if_it_is_strict(tmp_path):
    commands = InProcessCommands(tmp_path)
    arguments = ("node", "doctor", "--home", "home")
    strict = commands.run(*arguments, "--strict")
    assert (commands.run(*arguments).returncode, strict.returncode) == (0, 1)
    assert "these checks failed:" in strict.stderr


def test_doctor_says_how_a_model_would_be_trained(tmp_path, monkeypatch):
    card = Devices(torch.device("cuda"), 12_600_000_000)
    monkeypatch.setattr("node.model.memory.devices.Devices.like", lambda _: card)
    monkeypatch.setattr("node.model.precision.computes_on_gpu", lambda: True)
    monkeypatch.setattr("node.cli.doctor.Child", child_in_process)

    def training(name):
        arguments = ("doctor", "--home", "home", "--model", outline(name, tmp_path))
        checks = InProcessCommands(tmp_path).json("node", *arguments)
        return next((each["ok"], each["detail"]) for each in checks if each["check"] == "training")

    fits, detail = training("Qwen/Qwen3-8B")
    assert fits
    assert "LoRA of rank 16 on a 4-bit base, with 8 groups of 8 answers of up to 1024" in detail
    fits, detail = training("Qwen/QwQ-32B")
    assert not fits
    assert "the largest well-known model that fits is Qwen/Qwen3-8B" in detail


@pytest.mark.slow
def test_doctor_measures_the_engine(commands):
    checks = commands.json("node", "doctor", "--home", "home", "--measure")
    found = {each["check"]: each for each in checks}
    assert "tokens a second" in found["speed"]["detail"]
    assert found["output"]["ok"], found["output"]
