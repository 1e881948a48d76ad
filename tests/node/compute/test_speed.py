"""The speed by which an owner estimates what it would take alone."""

from itertools import count
from types import SimpleNamespace

import pytest

from node.compute import generator as module
from node.compute.generator import tokens_in_training
from node.compute.launch import start_compute
from node.proof.rollouts import Completion, Group


def test_a_small_batch_does_not_lower_the_speed_of_a_full_one(tiny, monkeypatch):
    """As on a GPU, a turn takes as long with few samples as with many."""
    monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=count(step=0.01).__next__))
    generator = start_compute(tiny.recipe).generator
    generator.load(tiny.folder)

    def speed_after(groups):
        ended = generator.advance([dict.fromkeys(range(groups), tiny.assignments()[0])])
        while len(ended) < groups:
            ended |= generator.advance([])
        return generator.speed()

    assert generator.speed() == 0
    small, full, later = speed_after(1), speed_after(4), speed_after(1)
    assert 0 < 2 * small < full == later


@pytest.mark.parametrize(("answers", "tokens"), [(8, 24), (1, 16.7)])
def test_an_evaluation_counts_for_the_prompts_that_a_group_would_have_shared(answers, tokens):
    group = Group(0, (1,) * 45, (Completion((1, 2, 3), ()),) * answers, ())
    assert tokens_in_training(group, 8) == pytest.approx(tokens, abs=0.01)
