"""The simulated device refuses what a real one refuses, and allows what it allows."""

import pytest
import torch

from tests.support.devices import DEVICE
from tests.support.simdev import card


def on_device(*shape):
    return torch.randn(*shape).to(DEVICE)


MIXED = {
    "sum": lambda: on_device(3) + torch.ones(3),
    "product": lambda: on_device(3, 3) @ torch.ones(3, 3),
    "cat": lambda: torch.cat((on_device(3), torch.ones(3))),
    "numpy": lambda: on_device(3).numpy(),
    "generator": lambda: on_device(3).uniform_(generator=torch.Generator()),
    "index": lambda: torch.ones(3)[torch.tensor([0], device=DEVICE)],
    "index_select": lambda: on_device(3).index_select(0, torch.tensor([0])),
    "into a number": lambda: torch.zeros(()).add_(on_device(1)[0]),
}


@pytest.mark.parametrize("name", MIXED)
def test_it_refuses_to_mix_devices(name):
    with pytest.raises((RuntimeError, TypeError), match=r"device|cpu"):
        MIXED[name]()


def test_it_takes_a_cpus_number_or_indices_and_counts_the_wait():
    values = torch.arange(3, device=DEVICE)
    doubled = values * torch.tensor(2)
    assert not card.waits
    assert doubled[torch.tensor([2])].tolist() == [4]
    assert card.waits.total() == 2


def test_it_runs_out_of_memory(monkeypatch):
    monkeypatch.setattr(card.properties, "total_memory", 1 << 30)
    with pytest.raises(RuntimeError, match="out of memory"):
        torch.empty(1 << 29, device=DEVICE)


@pytest.mark.only_on("mps")
def test_mps_has_no_fp64():
    with pytest.raises(TypeError, match="float64"):
        on_device(3).double()


@pytest.mark.only_on("cuda")
def test_a_graph_runs_only_when_replayed_and_on_the_memory_that_it_was_captured_with():
    count = kept = torch.zeros(1, device=DEVICE)
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    doubled = 2 * count.add_(1)
    with pytest.raises(RuntimeError, match="synchronizing"):
        doubled.item()
    graph.capture_end()
    count = count.clone()
    graph.replay()
    graph.replay()
    assert (count.item(), kept.item(), doubled.item()) == (0, 2, 4)
