"""`make test-gpu`: every GPU path that needs only torch. Without a GPU they run on a CPU, smaller.

These tests import nothing of the network, and download nothing.
"""

import pytest
import torch

from node.model.loading import best_device


@pytest.fixture(scope="session")
def device():
    return best_device()


@pytest.fixture
def report(device, capsys):
    """Prints a statistic, whether or not the test passes."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type

    def show(text):
        with capsys.disabled():
            print(f"\n[{name}, torch {torch.__version__}] {text}")

    return show
