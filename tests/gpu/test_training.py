"""A device learns what a CPU learns."""

import shutil
from dataclasses import replace

import pytest
import torch
from msgspec.structs import replace as replace_field

from node.model.loading import build_model
from tests.support.devices import CPU, DEVICE, findings, generate, pairs
from tests.support.lora import Adapted
from tests.support.tiny import tiny_config
from trainer.learner.learner import Learner
from trainer.learner.ranks import Ranks

# How far a training step's metrics may be from those of a CPU in fp32.
ERRORS = {"bf16": 0.1, "fp16": 0.02, "fp32": 1e-3}


def ranks_on_cpu():
    ranks = Ranks()
    ranks.device = CPU
    return ranks


@pytest.mark.parametrize(
    ("architecture", "precision"), pairs(["gemma2", "qwen3_moe", "qwen3_5_text"], ["bf16", "fp32"])
)
def test_a_training_step_is_that_of_a_cpu_in_fp32(architecture, precision, folder_of, tmp_path):
    folder = folder_of(architecture)
    description = tmp_path / "description"
    shutil.copytree(folder, description, ignore=lambda *_: ["model.safetensors"])
    assigned = generate(build_model(folder, "fp32", CPU))
    batch = [replace(group, rewards=(1.0, 0.0, 0.0, 0.5)) for _, group in assigned]
    config = replace_field(tiny_config(optimizer_steps=1), model=str(folder), precision="fp32")
    expected = Learner(config, description, ranks_on_cpu()).train(batch)
    learner = Learner(replace_field(config, precision=precision), description)
    metrics = learner.train(batch)
    for name in ("entropy", "grad_norm"):
        assert metrics[name] == pytest.approx(expected[name], rel=ERRORS[precision])
    learner.publish(tmp_path / "policy")
    learner.flush()
    trained, first = (build_model(each, "bf16", CPU) for each in (tmp_path / "policy", folder))
    assert not all(map(torch.equal, trained.parameters(), first.parameters()))


@pytest.mark.parametrize(("precision", "in_int4"), pairs([*ERRORS], [False, True]))
def test_an_adapter_is_trained_and_run_as_on_a_cpu(precision, in_int4, folder_of, tmp_path):
    exact = Adapted(folder_of("qwen2"), tmp_path / "cpu", ranks=ranks_on_cpu(), in_int4=in_int4)
    run = Adapted(folder_of("qwen2"), tmp_path / "here", precision=precision, in_int4=in_int4)
    policy = run.policy(1, 0.005)
    exact.policy(1, 0.005)
    assigned = generate(build_model(policy, precision, DEVICE))
    found = findings(build_model(policy, precision, CPU), assigned, precision)
    assert [each.judgement for each in found] == ["accepted"] * 2, found
    batch = [replace(group, rewards=(1.0, 0.0, 0.0, 0.5)) for _, group in assigned]
    expected = exact.learner.train(batch)
    metrics = run.learner.train(batch)
    for name in ("entropy", "kl", "grad_norm"):
        assert metrics[name] == pytest.approx(expected[name], rel=ERRORS[precision])
