import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import Path

import psutil
import pytest

from node.errors import UserError
from node.runtime import watchdog
from node.runtime.child import CannotStart, Child, ChildFailed
from tests.support.starter import Starter
from tests.support.waiting import has_ended, wait_for


def module(name, **options):
    return Child(import_module, name, **options)


def test_a_killed_child_is_reported_and_restarted():
    with module("os") as child:
        first = child.remote.getpid()
        with pytest.raises(ChildFailed, match="killed, perhaps for lack of memory"):
            child.remote.kill(first, 9)
        second = child.remote.getpid()
    assert second != first
    assert not psutil.pid_exists(second)


def test_an_engine_that_fails_to_start_three_times_in_a_row_is_given_up():
    with Child(Starter) as child:
        # What fails after a good start does not count, and the count begins again.
        for acts in (["dies"], ["raises"], ["returns", "dies"], ["raises"], ["dies"]):
            with pytest.raises(ChildFailed):
                child.remote.work(*acts)
        with pytest.raises(CannotStart, match="3 times: RuntimeError: no kernel image"):
            child.remote.work("raises")


def test_a_call_that_overruns_is_cut_off():
    with module("time", timeout=1) as child:
        with pytest.raises(ChildFailed, match="no answer in 1 s"):
            child.remote.sleep(600)
        assert child.remote.gmtime(0).tm_year == 1970


def test_a_users_mistake_crosses_over_and_a_fault_is_wrapped():
    with module("trainer.config_loading") as child:
        with pytest.raises(UserError, match="cannot read absent"):
            child.remote.load_config(Path("absent.toml"))
        with pytest.raises(ChildFailed, match="AttributeError"):
            child.remote.no_such_function()


def test_a_busy_child_ends_when_its_parent_is_killed():
    script = (
        "from node.runtime.child import Child\n"
        "child = Child(__import__, 'os').remote\n"
        "print(child.getpid(), flush=True)\n"
        "child.read(child.pipe()[0], 1)"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as parent:
        child = psutil.Process(int(parent.stdout.readline()))
        parent.kill()
    assert wait_for(lambda: has_ended(child))


def test_its_threads_sleep_while_they_wait_unless_the_user_wants_otherwise(monkeypatch):
    def policy():
        with Child(import_module, "os") as child:
            return child.remote.getenv("OMP_WAIT_POLICY")

    monkeypatch.delenv("OMP_WAIT_POLICY", raising=False)
    assert policy() == "PASSIVE"
    monkeypatch.setenv("OMP_WAIT_POLICY", "ACTIVE")
    assert policy() == "ACTIVE"


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(watchdog, "LOOK_SECONDS", 0.02)
    monkeypatch.setattr(watchdog, "_STILL_SECONDS", 0.3)
    monkeypatch.setattr(watchdog, "_SOME_CPU_SHARE", 0.2)


def run(child, code):
    """In a child of the module `builtins`."""
    imports = "import os, subprocess, threading, time\nfrom node.runtime.watchdog import *\n"
    child.remote.exec(imports + code, {})


def pid_of(child):
    return child.remote.eval("__import__('os').getpid()", {})


@pytest.mark.parametrize("size", [1, 1 << 24], ids=["awaiting the reply", "sending the call"])
def test_a_stopped_child_is_ended_and_the_next_call_gets_another(impatient, size):
    with module("builtins") as child:
        os.kill(first := pid_of(child), signal.SIGSTOP)
        with pytest.raises(ChildFailed, match=r"was stopped for 0\.3 s, so it was ended as hung"):
            child.remote.len(bytes(size))
        assert pid_of(child) != first
        assert not psutil.pid_exists(first)


def test_a_child_that_hangs_in_its_set_up_is_ended(impatient):
    with Child(time.sleep, 600) as child, pytest.raises(ChildFailed, match="did nothing for"):
        child.wait_until_ready()


def test_a_deadlocked_child_is_ended_with_its_own_children(impatient):
    with module("builtins") as child:
        run(child, "subprocess.Popen(['sleep', '600'])")
        (grandchild,) = psutil.Process(pid_of(child)).children()
        with pytest.raises(ChildFailed, match="did nothing for"):
            run(child, "lock = threading.Lock(); lock.acquire(); lock.acquire()")
    assert wait_for(lambda: has_ended(grandchild))


def test_a_child_may_compute_for_any_time_but_only_while_it_reports(impatient, monkeypatch):
    with module("builtins") as child:
        child.wait_until_ready()
        monkeypatch.setattr(watchdog, "_SPIN_SECONDS", 0.1)
        run(
            child,
            "end = time.process_time() + 0.5\nwhile time.process_time() < end: report_progress()",
        )
        with pytest.raises(ChildFailed, match="computed with no progress"):
            run(child, "while True: pass")


@pytest.mark.parametrize(
    "wait",
    [
        "with patiently(): subprocess.run(['sleep', '1'])",
        "from node.runtime.child import Child\n"
        "with Child(__import__, 'time', timeout=600) as grader: grader.remote.sleep(1)",
        "with open(os.devnull, 'wb', 0) as file:\n"
        " for _ in range(20): file.write(bytes(1 << 16)); time.sleep(0.05)",
    ],
    ids=["the sandbox", "a grader", "a download"],
)
def test_a_child_that_waits_for_something_has_not_hung(impatient, wait):
    with module("builtins") as child:
        run(child, wait)


def test_a_child_that_hangs_between_calls_is_ended_if_it_is_watched(impatient):
    with module("builtins", restarts=False) as child:
        os.kill(pid_of(child), signal.SIGSTOP)
        with child.watched():
            assert wait_for(lambda: not child.is_running)
        with pytest.raises(ChildFailed, match="ended as hung"):
            pid_of(child)


def test_the_time_for_which_parent_and_child_were_frozen_does_not_count():
    script = (
        "from node.runtime import watchdog\n"
        "from node.runtime.child import Child\n"
        "watchdog.LOOK_SECONDS, watchdog._STILL_SECONDS = 0.05, 1.0\n"
        "child = Child(__import__, 'builtins', timeout=1.0).remote\n"
        "child.exec('import os; os.killpg(0, %d)' % __import__('signal').SIGSTOP, {})"
    )
    with subprocess.Popen([sys.executable, "-c", script], start_new_session=True) as parent:
        wait_for(lambda: psutil.Process(parent.pid).status() == psutil.STATUS_STOPPED)
        time.sleep(1.2)  # The freeze itself, which outlasts both limits.
        os.kill(parent.pid, signal.SIGCONT)
        time.sleep(0.1)  # The parent looks before the child has thawed.
        os.killpg(parent.pid, signal.SIGCONT)
    assert parent.returncode == 0


def test_a_restart_interrupts_the_call_in_progress(tmp_path):
    with ThreadPoolExecutor(1) as thread, module("builtins") as child:
        first, begun = pid_of(child), tmp_path / "begun"
        call = thread.submit(run, child, f"open({str(begun)!r}, 'w'); time.sleep(600)")
        wait_for(begun.exists)
        child.restart()
        with pytest.raises(ChildFailed, match="was restarted"):
            call.result()
        assert pid_of(child) != first


def test_a_death_is_noticed_although_a_forked_process_holds_the_connection(impatient, tmp_path):
    os.mkfifo(gate := tmp_path / "gate")
    with module("builtins") as child, pytest.raises(ChildFailed, match=r"exited \(3\)"):
        run(child, f"os.fork() or open({str(gate)!r}); os._exit(3)")
    gate.write_bytes(b"")  # Lets the forked process end.


def test_ctrl_c_does_not_end_a_child_that_is_still_starting():
    with module("signal") as child:
        os.kill(child._process._popen.pid, signal.SIGINT)
        first = child._process
        assert child.remote.pthread_sigmask(signal.SIG_BLOCK, ()) == set()
        assert child._process is first


def test_a_guests_error_ends_only_a_child_that_can_restart():
    for restarts in (False, True):
        with module("os", restarts=restarts) as child:
            guest = child.as_guest(1)
            first = guest.getpid()
            with pytest.raises(ChildFailed, match="TypeError"):
                guest.getpid(0)
            assert (guest.getpid() != first) == restarts
