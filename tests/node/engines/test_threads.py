import subprocess
import sys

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


def test_what_another_program_computes_is_counted():
    before = threads._used_by_others()
    script = "import time\nwhile time.process_time() < 0.3: pass"
    subprocess.run([sys.executable, "-c", script], check=True)
    assert threads._used_by_others() - before > 0.2


@pytest.mark.parametrize(("taken", "expected"), [(0, 2), (6.3, 2), (6.5, 1), (8, 1)])
def test_threads_leave_busy_cores_and_come_back_up_to_their_first_number(
    two_threads, monkeypatch, taken, expected
):
    monkeypatch.setattr(threads.psutil, "cpu_count", lambda: 8)
    monkeypatch.setattr(threads, "_used_by_others", lambda: taken * threads.time.monotonic())
    monkeypatch.setattr(threads, "_POLL_SECONDS", 0.05)
    cores = threads.Cores()
    torch.set_num_threads(3)
    wait_for(lambda: cores.adjust_threads() or torch.get_num_threads() != 3)
    assert torch.get_num_threads() == expected


@pytest.mark.parametrize("spins", [False, True])
def test_only_a_child_that_generates_spins(spins):
    with Child(__import__, "os", spins=spins) as child:
        assert bool(child.remote.getenv("GOMP_SPINCOUNT")) == spins
