"""A device learns what a CPU learns."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from msgspec.structs import replace as replace_field

from node.compute.launch import start_compute
from node.model.loading import build_model
from node.protocol.gradients import GradientJob
from node.protocol.run import Policy
from tests.support.devices import CPU, DEVICE, findings, generate, pairs
from tests.support.lora import Adapted
from tests.support.tiny import Tiny, tiny_config
from trainer.learner.learner import Learner
from trainer.learner.ranks import Ranks
from trainer.learner.updates import loss_settings, updates_of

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


@pytest.mark.parametrize(("precision", "in_int4"), pairs([*ERRORS], [False, True]))
def test_a_friends_gradient_on_this_device_is_an_owners_on_a_cpu(precision, in_int4, tmp_path):
    """And the other way round, with a later update's ratios."""
    tiny = Tiny(tmp_path / "tiny")
    settings = {"precision": precision, "in_int4": in_int4, "optimizer_steps": 2}
    on_cpu = Adapted(tiny.folder, tmp_path / "cpu", ranks=ranks_on_cpu(), **settings)
    here = Adapted(tiny.folder, tmp_path / "here", **settings)
    shutil.copy(tiny.folder / "tokenizer.json", on_cpu.lora_spec.published)
    policy = on_cpu.policy(1, 0.005)
    here.policy(1, 0.005)
    batch = [replace(group, rewards=(1.0, 0.0) * 4) for group in tiny.groups()]
    first, second = updates_of(batch, on_cpu.config.training, tiny.sampling)
    on_cpu.learner.add(first.samples, 0)
    gradient = on_cpu.learner.take()
    found = []
    for learner in (on_cpu.learner, here.learner):
        learner.apply(first, gradient)
        learner.add(second.samples, 1)
        found.append(learner.take().values)

    recipe = replace_field(tiny.recipe, lora=on_cpu.lora_spec.lora, precision=precision)
    friend = start_compute(recipe).gradients
    job = GradientJob("", Policy(0, ""), 1, "", loss_settings(on_cpu.config.training), True)
    friend.begin(policy, job, on_cpu.learner.vector(), None)
    friend.add(second.samples)
    expected = found[0]
    for values in (found[1], friend.take().values):
        assert np.linalg.norm(values - expected) < ERRORS[precision] * np.linalg.norm(expected)
