"""A busy machine changes no reward. A grader that is stopped stands for one that gets no core."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from functools import partial

import msgspec
import psutil
import pytest

from node.environments.kinds import python
from node.environments.replies import ModelReply
from node.environments.tool_calls import ToolCall
from node.rewards import code, grading, meter, pool, sandbox
from node.rewards.capabilities import capabilities_from
from node.rewards.grading import Graders
from node.rewards.rewards import Rewards
from node.rewards.scores import RewardFailed
from node.runtime import watchdog
from tests.support.rewards import as_a_worker
from tests.support.sandbox import needs_sandbox
from tests.support.waiting import wait_for

LIMIT = 0.6
# It runs until it is told to go on, so that there is always a process to stop.
WAITING = """
import ctypes, signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
ctypes.CDLL(None).prctl(15, b"waiting")
signal.sigwait([signal.SIGUSR1])
def f(): return 1
print(1)
"""
FORMS = {
    "stdio": code.Tests(1, "stdio", [""], ["1"]),
    "calls": code.Tests(1, "calls", ["[]"], ["1"], "f"),
    "asserts": code.Tests(1, "asserts", ["assert f() == 1"], [], "f"),
}


@pytest.fixture(autouse=True)
def short_limits(monkeypatch):
    monkeypatch.setattr(watchdog, "LOOK_SECONDS", 0.05)
    monkeypatch.setattr(grading, "_MATH_SECONDS", LIMIT)
    monkeypatch.setattr(pool, "PLUGIN_SECONDS", LIMIT)
    monkeypatch.setattr(code, "_RUN_SECONDS", LIMIT)
    monkeypatch.setattr(python, "_SECONDS", LIMIT)


@pytest.fixture
def in_thread():
    with ThreadPoolExecutor(1) as thread:
        yield thread.submit


@contextmanager
def started(graders, grade_once):
    """Gives the grader's process, stopped, once it has given a reward."""
    before = {*psutil.Process().children()}
    with closing(graders):
        assert grade_once() == [1]
        (process,) = {*psutil.Process().children()} - before
        process.suspend()
        yield process


def test_the_math_grader_outlasts_its_limit_and_gives_up_with_no_score(in_thread, monkeypatch):
    graders = Graders(parallel=1)
    grade_half = partial(graders.grade, "math", [r"\boxed{0.5}"], "1/2")
    with started(graders, grade_half) as process:
        found = in_thread(grade_half)
        time.sleep(2 * LIMIT)
        process.resume()
        assert found.result() == [1]

        process.suspend()
        monkeypatch.setattr(watchdog, "_STILL_SECONDS", 0.2)
        with pytest.raises(RewardFailed, match=r"the math grader gave no result: .* was stopped"):
            grade_half()


def test_a_plugin_outlasts_its_limit_and_one_that_sleeps_gives_no_score(in_thread, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import time\ndef f(completions): time.sleep(int(completions[0])); return [1]"
    )
    capabilities = capabilities_from(False, [f"{tmp_path}/mine.py:f"])
    graders = Graders(capabilities)

    def sleep(seconds="0"):
        return as_a_worker(Rewards(graders), capabilities.graders[-1], [seconds], '{"prompt": ""}')

    with started(graders, sleep) as process:
        found = in_thread(sleep)
        time.sleep(2 * LIMIT)
        process.resume()
        assert found.result() == [1]
        with pytest.raises(pool.TimedOut, match=r"the reward f ran past 0\.6 s, on the row"):
            sleep("1000")


def grade(program, form):
    return code.grade_code(program, msgspec.json.encode(FORMS[form]).decode())


def stopped_program():
    def found():
        with suppress(psutil.Error):
            return [e for e in psutil.Process().children(recursive=True) if e.name() == "waiting"]

    (process,) = wait_for(found, pause=0.01)
    process.suspend()
    return process


@pytest.fixture
def sleep_is_free(monkeypatch):
    """Until the program has been stopped, which may take this process any time."""
    monkeypatch.setattr(meter, "_LONGEST_LOOK", 0)
    return lambda: monkeypatch.setattr(meter, "_LONGEST_LOOK", 1.0)


@needs_sandbox
@pytest.mark.parametrize("form", FORMS)
def test_a_right_program_outlasts_its_limit(form, in_thread, sleep_is_free):
    found = in_thread(grade, WAITING, form)
    process = stopped_program()
    sleep_is_free()
    time.sleep(2 * LIMIT)
    process.send_signal(signal.SIGUSR1)
    process.resume()
    assert found.result() == 1


def run_by_the_tool(code):
    return python.PythonTool().answer(
        ModelReply("", "", "", "", [ToolCall("python", {"code": code})])
    )


@needs_sandbox
@pytest.mark.parametrize(
    "work",
    [
        lambda: grade(WAITING, "asserts"),
        lambda: run_by_the_tool(WAITING),
    ],
    ids=["a grader", "a tool"],
)
def test_a_program_that_never_gets_to_run_has_no_result(
    work, in_thread, sleep_is_free, monkeypatch
):
    found = in_thread(work)
    stopped_program()
    monkeypatch.setattr(meter, "_STALLED_SECONDS", 0.3)
    with pytest.raises(RewardFailed, match="this machine gave the sandbox no time"):
        found.result()


@needs_sandbox
@pytest.mark.parametrize("form", ["stdio", "asserts"])
@pytest.mark.parametrize("cause", ["lacked memory", "ended from outside"])
def test_a_program_that_the_machine_kills_has_no_result(
    form, cause, in_thread, sleep_is_free, monkeypatch, tmp_path
):
    monkeypatch.setattr(sandbox, "_COUNTERS", counters := tmp_path / "vmstat")
    counters.write_text("oom_kill 3\n")
    found = in_thread(grade, WAITING, form)
    process = stopped_program()
    if cause == "lacked memory":
        counters.write_text("oom_kill 4\n")
    else:
        process = next(each for each in process.parents() if each.ppid() == os.getpid())
    process.kill()
    with pytest.raises(RewardFailed, match=cause):
        found.result()


BLOCKING = [
    "time.sleep(1000)",
    "threading.Event().wait()",
    "os.read(os.pipe()[0], 1)",
    "while True: time.sleep(0.001)",
    "threading.Thread(target=time.sleep, args=[1000]).start(); ctypes.CDLL(None).pthread_exit(0)",
]
ENDING = [
    "os.kill(os.getpid(), signal.SIGSTOP)",
    "assert not ctypes.CDLL(None).kill(0, signal.SIGSTOP)",
    "signal.pthread_kill(threading.get_ident(), signal.SIGSTOP)",
    "fcntl.fcntl(0, fcntl.F_SETSIG, signal.SIGSTOP)",
    "os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))",
    "os.kill(os.getpid(), signal.SIGKILL)",
]


@needs_sandbox
@pytest.mark.parametrize("line", [*BLOCKING, *ENDING])
def test_a_program_that_blocks_or_stops_itself_is_wrong(line):
    program = f"import ctypes, fcntl, os, signal, threading, time\n{line}\nprint(1)"
    assert grade(program, "stdio") == (None if line in BLOCKING else 0)


@needs_sandbox
def test_a_solution_that_keeps_its_tests_waiting_is_wrong_and_a_tool_is_told():
    assert grade("import time\ndef f(): time.sleep(1000)", "asserts") is None
    assert "ran for more than" in run_by_the_tool("import time; time.sleep(1000)").texts[0]
