"""`golden/` has the weights that the learner of 1afa20d made of `batches.json`, in six updates."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from node.proof.rollouts import Completion, Group
from tests.support.frozen import thaw
from trainer.config_loading import config_from
from trainer.learner.learner import Learner

GOLDEN = Path(__file__).with_name("golden")
TRAINING = {"groups_per_step": 4, "optimizer_steps": 2, "learning_rate": 0.01, "ratio": "step"}
# As a share of how far the weights moved. Only the same CPU and torch would give the same bits.
ROUNDING = {"fp32": 1e-3, "bf16": 0.05}


def distance(ours, theirs):
    assert ours.keys() == theirs.keys()
    return torch.cat([(ours[name].detach() - theirs[name]).flatten() for name in ours]).norm()


def deviation(folder, precision, **training):
    frozen = thaw("1afa20d/math", folder)
    table = {"model": "model", "steps": 3, "precision": precision, "tasks": {"source": "tiny"}}
    config = config_from(table | {"training": TRAINING | training}, frozen.config)
    learner = Learner(config, frozen.results / "description")
    golden = load_file(GOLDEN / f"{precision}.safetensors")
    moved = distance(learner.weights, golden)
    for batch in json.loads((GOLDEN / "batches.json").read_text()):
        learner.train(
            [
                Group(0, tuple(prompt), tuple(Completion(tuple(t), ()) for t in samples), (*got,))
                for prompt, samples, got in batch
            ]
        )
    return float(distance(learner.weights, golden) / moved)


@pytest.mark.parametrize("precision", ROUNDING)
def test_the_same_batches_give_the_golden_weights(tmp_path, precision):
    assert deviation(tmp_path, precision) < ROUNDING[precision]


@pytest.mark.parametrize("change", [{"scale_rewards": "batch"}, {"betas": [0.89, 0.99]}])
def test_a_small_change_to_the_learner_would_show(tmp_path, change):
    assert deviation(tmp_path, "fp32", **change) > ROUNDING["fp32"]
