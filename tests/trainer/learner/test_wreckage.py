"""What the learner does when its weights are wrecked, and when its disk is full."""

import os
from dataclasses import replace

import pytest
import torch
from msgspec.structs import replace as replace_field

from node.errors import DiskFull
from node.runtime import watchdog
from tests.support.tiny import tiny_config, write
from tests.support.waiting import wait_for
from tests.support.weights import read_files
from trainer.learner.errors import Wrecked
from trainer.learner.learner import Learner


@pytest.fixture(scope="module")
def batch(tiny):
    return [replace(group, rewards=(1.0, 0.0, 0.0, 0.25) * 2) for group in tiny.groups()]


@pytest.fixture
def learn(tiny):
    def make(precision="fp32", **rules):
        return Learner(replace_field(tiny_config(**rules), precision=precision), tiny.description)

    return make


@pytest.mark.parametrize("warmup", [0, 25])
@pytest.mark.parametrize("rate", [1e2, 1e5])
def test_far_too_high_a_rate_is_caught_in_its_first_update(batch, learn, rate, warmup):
    with pytest.raises(Wrecked, match="times as large"):
        learn(learning_rate=rate, warmup_steps=warmup).train(batch)


def test_a_rate_that_is_merely_high_trains_on(batch, learn):
    learner = learn(learning_rate=3e-2)
    assert [learner.train(batch)["skipped"] for _ in range(8)] == [0] * 8


@pytest.mark.parametrize(("harm", "cause"), [(1e4, "fell by"), (torch.nan, "no longer finite")])
def test_an_update_is_judged_by_the_models_output_too(batch, learn, harm, cause):
    learner = learn()

    def spoil(*_):
        learner._policy.model.model.norm.register_forward_hook(lambda _, __, out: out * harm)

    learner._optimizer.register_step_post_hook(spoil)
    with pytest.raises(Wrecked, match=cause):
        learner.train(batch)


@pytest.mark.parametrize(
    ("precision", "value"),
    [("fp32", torch.nan), ("fp32", -torch.inf), ("bf16", 3.4e38), ("fp16", -65500.0)],
)
def test_a_weight_that_nodes_would_find_infinite_is_not_saved(learn, tmp_path, precision, value):
    learner = learn(precision)
    next(iter(learner.weights.values())).data[0, 0] = value
    with pytest.raises(Wrecked, match=f"not finite in {precision}"):
        learner.save(tmp_path / "state")
    assert not (tmp_path / "state").exists()


def test_moments_that_are_not_finite_are_not_saved(batch, learn, tmp_path):
    (learner := learn()).train(batch)
    next(iter(learner._optimizer.state.values()))["exp_avg_sq"][0, 0] = torch.inf
    with pytest.raises(Wrecked, match="optimizer"):
        learner.save(tmp_path / "state")


@pytest.mark.parametrize("room", [0, 100_000])
def test_a_state_that_does_not_fit_is_told_as_a_full_disk(learn, disk, room):
    disk.fill(but=room)
    with pytest.raises(DiskFull, match="is full"):
        learn().save(disk.path / "state")


@pytest.mark.parametrize("is_foreseen", [True, False])
def test_a_policy_waits_for_room(learn, disk, tmp_path, monkeypatch, is_foreseen):
    if not is_foreseen:  # As under a quota.
        monkeypatch.setattr("node.runtime.disk.require_room", lambda *_: None)
    disk.fill(but=50_000)
    (learner := learn()).publish(disk.path / "policy")
    try:
        wait_for(lambda: watchdog._own.lacks_room)
        assert "policy" not in os.listdir(disk.path)
    finally:
        disk.free()
    learner.flush()
    assert (os.listdir(disk.path), watchdog._own.lacks_room) == (["policy"], False)
    assert read_files(disk.path / "policy") == read_files(write(learner, tmp_path / "policy"))
