import sys

import psutil
import pytest

from node.protocol.diagnosis import Progress
from node.runtime.child import Child
from node.runtime.child.family import Family
from node.runtime.progress import Meter
from tests.support.terminal import on_terminal
from tests.support.waiting import wait_for

PROGRAM = """
import logging, time
from node.runtime.live_line import live_line, showing
from node.runtime.logs import start_logging
start_logging()
with live_line(), showing(lambda: "[red]busy \\x1b[2J"):
    time.sleep(1.5)
    print("[b]" + "ticket" * 60)
    logging.getLogger("node").info("a line of the log")
"""


def test_the_time_left_goes_by_the_speed_since_the_task_began():
    now = 0.0
    meter = Meter(lambda: now)
    meter.report("fetching", 500, 1000)
    assert meter.read() == Progress("fetching", 500, 1000)
    now = 10.0
    meter.report("fetching", 600, 1000)
    assert meter.read().seconds_left == 40
    now = 60.0
    assert meter.read() is None  # It has failed without a word.
    meter.report("fetching", 1000, 1000)
    assert meter.read() is None


def test_a_terminal_gets_the_line_as_text_and_other_output_whole(tmp_path):
    with on_terminal([sys.executable, "-c", PROGRAM], tmp_path) as terminal:
        terminal.find("a line of the log")
        assert terminal.process.wait(30) == 0
    assert "[red]busy \\x1b[2J" in terminal.text
    assert f"[b]{'ticket' * 60}\n" in terminal.text
    assert b"\x1b[2J" not in terminal.raw


def test_a_file_gets_only_the_log(tmp_path):
    line = ["sh", "-c", '"$0" -c "$1" 2> log', sys.executable, PROGRAM]
    with on_terminal(line, tmp_path) as terminal:
        assert terminal.process.wait(30) == 0
    assert (tmp_path / "log").read_text()[9:] == "a line of the log\n"


@pytest.fixture
def family(monkeypatch):
    monkeypatch.setattr("node.runtime.child.process.family", made := Family())
    return made


def test_a_child_that_is_killed_while_idle_is_told_of_once(family, caplog):
    with Child(psutil.Process) as child:
        psutil.Process(child.remote.as_dict(["pid"])["pid"]).kill()
        assert wait_for(family.recent_crash).startswith("was killed")
        child.wait_until_ready()
    assert (family.crashes, caplog.text.count("was killed")) == (1, 1)


def test_a_child_that_is_restarted_or_closed_has_not_crashed(family):
    with Child(dict) as child:
        child.wait_until_ready()
        child.restart()
        child.wait_until_ready()
    assert family.recent_crash() is None
