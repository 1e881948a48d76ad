import os

# Before torch is imported, which reads it once.
os.environ.setdefault("OMP_NUM_THREADS", "1")

from pathlib import Path

import pytest
from hypothesis import settings

from tests.support.commands import Commands
from tests.support.disks import disk as disk
from tests.support.network import open_loopback
from tests.support.tiny import Tiny

# So that a child process can run a factory from `tests.support`.
os.environ["PYTHONPATH"] = str(Path(__file__).parents[1])
# Nodes lower their priority to 10. Far above them, one test would starve the nodes of the next.
os.setpriority(os.PRIO_PROCESS, 0, max(9, os.getpriority(os.PRIO_PROCESS, 0)))
settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return Tiny(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def commands(tmp_path):
    started = Commands(tmp_path)
    yield started
    started.stop()


@pytest.fixture
async def loopback(tmp_path):
    async with open_loopback(tmp_path) as network:
        yield network
