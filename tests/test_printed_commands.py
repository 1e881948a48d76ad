"""Every command that we print comes from `node.commands`, and works as printed."""

import ast
import inspect
import json
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from node import commands as printed
from sim.cheats.practice import HOME_VARIABLE
from tests.compatibility.test_surface import surface
from tests.support.commands import LOOPBACK
from tests.support.runs import drain
from tests.support.waiting import wait_for

ROOT = Path(__file__).parents[1]
NAMES = {" ".join(line.split()[:2]) for line in surface() if line.startswith("intellect-")}
COMMAND = re.compile(rf"({'|'.join(NAMES)})\b")
CONFIG = """
model = "tiny"
steps = 100000
tasks = { source = "tiny", environment = "Told", held_out = 0, graded_by = "worker" }
sampling = { group_size = 8, max_tokens = 8, max_turns = 2, max_turn_tokens = 1 }
training = { groups_per_step = 4, learning_rate = 1e-4, async_level = 0, save_every = 1 }
"""


def test_no_other_module_spells_out_a_command():
    found = []
    for package in ("node", "trainer", "bootstrap", "sim", "intellect_node"):
        for path in (ROOT / package).rglob("*.py"):
            nodes = list(ast.walk(ast.parse(path.read_text())))
            docs = {each.value for each in nodes if isinstance(each, ast.Expr)}
            texts = [n.value for n in nodes if isinstance(n, ast.Constant) and n not in docs]
            lines = (line for text in texts if isinstance(text, str) for line in text.splitlines())
            # The comments of a new config are documentation, with FILE for the user to fill in.
            found += [line for line in lines if COMMAND.search(line) and not line.startswith("#")]
    scripts = (ROOT / "trainer" / "dashboard" / "page").glob("*.js")
    found += [path.name for path in scripts if COMMAND.search(path.read_text())]
    assert found == []


class Shell:
    """Runs printed commands in a folder that has nothing of the run, and notes their kinds."""

    def __init__(self, commands):
        self.commands = commands
        self.folder = commands.folder / "elsewhere"
        self.folder.mkdir()
        self.tried = set()

    def run(self, kind, command, code=0):
        self.tried.add(kind)
        line = self.commands.as_printed(command, self.folder)
        result = subprocess.run(line, capture_output=True, text=True, timeout=300)
        assert result.returncode == code, (command, result.stderr)
        return result.stdout + result.stderr

    def start(self, kind, command, folder=None):
        """A daemon, and its first line."""
        self.tried.add(kind)
        line = self.commands.as_printed(command, folder or self.folder)
        process = self.commands.spawn_line(kind, line)
        first = process.stdout.readline()
        assert first, self.commands.log(kind)
        drain(process)
        return process, first


def quoted_in(text):
    return re.findall("`(intellect-[^`]+)`", text)[-1]


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_every_printed_command_works_with_plugins_and_a_space_in_the_home(commands, monkeypatch):
    shell, folder = Shell(commands), commands.folder / "my run"
    folder.mkdir()
    # Commands that name no home must not find the user's own.
    monkeypatch.setenv("XDG_DATA_HOME", str(commands.folder / "data"))
    shutil.copy(ROOT / "sim" / "scenarios" / "told.py", folder)
    (folder / "run.toml").write_text(CONFIG)
    home, plugin = "my run/owner's home", ("--plugin", "my run/told.py:Told")
    trainer, ready = commands.start(home, "trainer", "start", "my run/run.toml", "--fresh", *plugin)
    events = drain(trainer)

    def diagnosis(cause):
        wait_for(lambda: commands.status(home)["diagnosis"]["cause"] == cause)
        return commands.status(home)["diagnosis"]

    def seen(kind):
        return [each for each in map(json.loads, list(events)) if each["event"] == kind]

    line = shell.run("invite", diagnosis("no-worker")["command"]).splitlines()[-1]
    # A friend has been sent the plug-in's file.
    friend, _ = shell.start("join", f"{line} --home 'my node' --listen {LOOPBACK}", folder)
    wait_for(lambda: seen("step"))

    # Each slash needs another checkpoint.
    joining = ["start", "--ticket", ready["ticket"], *plugin, "--role", "inference"]
    monkeypatch.setenv(HOME_VARIABLE, str(commands.folder))
    for n in range(4):
        cheat = [sys.executable, "-m", "sim.swarm.member", "node", "replayed-episode", *joining]
        cheat += ["--home", f"cheat-{n}", "--listen", LOOPBACK]
        assert commands.spawn_line(f"cheat-{n}", cheat, stdin=subprocess.PIPE).wait(240) == 1
    wait_for(lambda: len(seen("slashed")) == 4)

    commands.run("node", "pause", "--home", "my run/my node")
    diagnosis("workers-paused")
    shell.run("resume_node", quoted_in(commands.log("join")))
    commands.run("trainer", "pause", "--home", home)
    shell.run("resume_run", diagnosis("paused")["command"])
    wait_for(lambda: commands.status(home)["diagnosis"]["level"] == "fine")
    message = commands.mistake("trainer", "ban", "nobody", "--home", home)
    assert "own-validator" in shell.run("list_nodes", quoted_in(message))
    message = commands.mistake("trainer", "revoke", 99, "--home", home)
    assert "standing" in shell.run("list_tickets", quoted_in(message))

    # These are printed for a broken card, an unlike one, no signal and a run that only generates.
    config, code = str(folder / "run.toml"), ["--plugin", f"{folder}/told.py:Told"]
    given = printed.Invocation(str(commands.folder / home), config, code)
    monkeypatch.setattr(printed, "invocation", given)
    key = commands.status("my run/my node")["key"][:8]
    assert "practice" in shell.run("widen", printed.widen(key), code=2)
    shell.run("certify", printed.certify(key))
    friend.terminate()
    trainer.send_signal(signal.SIGINT)
    assert trainer.wait(120) == 0
    assert "Reward" in shell.run("try_config", printed.try_config()).title()
    assert "Wrote" in shell.run("write_rollouts", printed.write_rollouts(ready["run"][:8]))

    (page,) = (commands.folder / home).glob("results/*/dashboard.html")
    record = json.loads(re.search('id="record">(.*?)</script>', page.read_text())[1])
    assert "Step 1," in shell.run("show_rollouts", f"{record['rollouts_command']} --step 1")
    replays = [each["command"] for each in record["rejections"] if each["outcome"] == "slashed"]
    assert len(list(page.parent.glob("evidence/*/config.json"))) == len(replays) == 4
    for command in replays:
        assert "The replay finds: fraud" in shell.run("verify", command)
    again, first = shell.start("start_again", record["news"]["diagnosis"]["command"])
    assert (json.loads(first)["run"], json.loads(first)["step"] > 0) == (ready["run"], True)
    again.terminate()

    told = commands.run("trainer", "init", "--tasks", "tiny", folder / "new run.toml")
    command = told.stdout.partition("Next: ")[2].strip()
    assert "Ready" in shell.start("start_run", f"{command} --listen {LOOPBACK}")[1]
    command = quoted_in(commands.mistake("node", "start", "--home", "lonely"))
    assert "/p2p/" in shell.start("start_bootstrap", f"{command} --listen {LOOPBACK}")[1]
    assert "tokens a second" in shell.run("measure_machine", printed.measure_machine())

    functions = inspect.getmembers(printed, inspect.isfunction)
    own = {name for name, each in functions if each.__module__ == printed.__name__}
    assert shell.tried == {name for name in own if not name.startswith("_")}
