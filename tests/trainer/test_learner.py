from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from node.engines.model import build_model
from tests.support.tiny import tiny_config
from trainer import models
from trainer.learner import Learner


@pytest.fixture
def batch(tiny):
    return [replace(group, rewards=(1.0, 0.0) * 4) for group in tiny.groups(range(4))]


def test_the_gradient_is_that_of_the_papers_objective(batch, tmp_path):
    learner = Learner(tiny_config(groups_per_step=4), tmp_path)
    reference = AutoModelForCausalLM.from_config(
        type(learner.model.config)(**learner.model.config.to_dict())
    )
    reference.load_state_dict(learner.model.state_dict())
    for group in batch:
        rewards = torch.tensor(group.rewards)
        advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
        for completion, advantage in zip(group.completions, advantages, strict=True):
            tokens = torch.tensor([group.prompt + completion.tokens])
            logits = reference(tokens).logits[0, len(group.prompt) - 1 : -1]
            chosen = logits.log_softmax(1)[range(len(logits)), completion.tokens]
            (-advantage * chosen.mean() / 32).backward()
    norm = torch.nn.utils.get_total_norm([each.grad for each in reference.parameters()])
    assert learner.train(batch)["grad_norm"] == pytest.approx(norm.item(), rel=1e-4)


def test_clipping_fires_once_the_policy_has_moved_within_a_step(batch, tmp_path):
    config = tiny_config(groups_per_step=4, optimizer_steps=4, learning_rate=0.03)
    assert Learner(config, tmp_path).train(batch)["clip_ratio"] > 0.05


def test_a_large_checkpoint_is_split_and_loads_everywhere(tmp_path, monkeypatch):
    monkeypatch.setattr(models, "_FILE_SIZE", 60_000)
    learner = Learner(tiny_config(), tmp_path / "description")
    learner.save(folder := tmp_path / "policy")
    assert len(list(folder.glob("*.safetensors"))) == 3
    for model in (AutoModelForCausalLM.from_pretrained(folder), build_model(folder, "bf16")):
        for ours, theirs in zip(learner.model.parameters(), model.parameters(), strict=True):
            assert torch.equal(ours.bfloat16(), theirs)
    assert AutoTokenizer.from_pretrained(folder)("3104=")["input_ids"] == [3, 1, 0, 4, 5]
