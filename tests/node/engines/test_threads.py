import os
import subprocess
import sys
from contextlib import ExitStack

import pytest
import torch

from node.engines import threads
from node.runtime.child import Child
from tests.support.waiting import wait_for


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def test_threads_leave_cores_that_other_programs_took(two_threads):
    cores = threads.Cores()
    with ExitStack() as hogs:
        for _ in range(os.cpu_count()):
            hog = hogs.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            hogs.callback(hog.kill)
        assert wait_for(lambda: cores.look() or torch.get_num_threads() == 1)


@pytest.mark.parametrize(("taken", "expected"), [(0, 2), (6.3, 2), (6.5, 1), (8, 1)])
def test_threads_come_back_to_free_cores_up_to_their_first_number(
    two_threads, monkeypatch, taken, expected
):
    monkeypatch.setattr(threads.psutil, "cpu_count", lambda: 8)
    monkeypatch.setattr(threads, "_used_by_others", lambda: taken * threads.time.monotonic())
    monkeypatch.setattr(threads, "_LOOK_SECONDS", 0.05)
    cores = threads.Cores()
    torch.set_num_threads(3)
    wait_for(lambda: cores.look() or torch.get_num_threads() != 3)
    assert torch.get_num_threads() == expected


@pytest.mark.parametrize("spins", [False, True])
def test_only_a_child_that_generates_spins(spins):
    with Child(__import__, "os", spins=spins) as child:
        assert bool(child.remote.getenv("GOMP_SPINCOUNT")) == spins
