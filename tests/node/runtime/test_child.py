import subprocess
import sys
from importlib import import_module
from pathlib import Path

import psutil
import pytest

from node.errors import UserError
from node.runtime.child import Child, ChildFailed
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


def test_a_call_that_overruns_is_cut_off():
    with module("time", timeout=1) as child:
        with pytest.raises(ChildFailed, match="no answer in 1 s"):
            child.remote.sleep(600)
        assert child.remote.gmtime(0).tm_year == 1970


def test_a_users_mistake_crosses_over_and_a_fault_is_wrapped():
    with module("trainer.config") as child:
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
