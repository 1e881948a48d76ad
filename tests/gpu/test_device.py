import shutil
import time
from dataclasses import replace
from itertools import cycle, product

import pytest
import torch
from msgspec.structs import replace as replace_field
from transformers import AutoModelForCausalLM

from node.engines.interface import Request
from node.engines.replay import measure
from node.engines.torch.engine import TorchEngine
from node.model.loading import best_device, build_model
from node.proof.rollouts import Group
from node.proof.sampling import Distributions, gumbel
from node.proof.thresholds import PROFILES, judge
from node.protocol.run import Sampling
from node.protocol.tasks import Assignment, Task
from tests.support.lora import Adapted
from tests.support.models import random_model
from tests.support.tiny import tiny_config
from trainer.learner.learner import Learner
from trainer.learner.ranks import Ranks

CPU = torch.device("cpu")
PRECISIONS = ["fp32", "bf16", "fp16"]
# How far a training step's metrics may be from those of a CPU in fp32.
ERRORS = {"fp32": 1e-3, "bf16": 0.1}
# Our attention, plain and with a window and a cap; a mixture; and the library's attention.
ARCHITECTURES = ["qwen2", "gemma2", "qwen3_moe", "qwen3_5_text"]
REQUESTS = [Request(tuple(range(9, 9 + n)), tuple(range(n, n + 4))) for n in (3, 80)]
SAMPLING = Sampling(4, 40, 1.0)


def pairs(several, few):
    """Every pair on a GPU. A CPU is only compared with itself, so there each value comes once."""
    if best_device() == CPU:
        return list(zip(several, cycle(few), strict=False))
    return list(product(several, few))


def ranks_on_cpu():
    ranks = Ranks()
    ranks.device = CPU
    return ranks


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    made = {name: tmp_path_factory.mktemp(name) for name in ARCHITECTURES}
    for name, folder in made.items():
        model = random_model(name, folder, width=128, initializer_range=0.05)
        model.bfloat16().save_pretrained(folder)
    return made


def generate(model, requests=REQUESTS, sampling=SAMPLING):
    made = TorchEngine(model).generate(requests, sampling)
    return [
        (Assignment(0, 0, Task(r.prompt, ""), "", r.seeds), Group(0, r.prompt, tuple(done), ()))
        for r, done in zip(requests, made, strict=True)
    ]


def findings(model, assigned, precision):
    measured = measure(model, assigned, 1.0)
    return [
        judge(each.statistics, group.token_count, PROFILES[precision])
        for each, (_, group) in zip(measured, assigned, strict=True)
    ]


def test_the_noise_and_the_draws_are_those_of_a_cpu(device):
    seeds = torch.tensor([0, 1, (1 << 63) - 1])
    positions = torch.tensor([0, 31_999, 131_071])
    noise = gumbel(seeds.to(device), positions.to(device), 850).cpu()
    torch.testing.assert_close(noise, gumbel(seeds, positions, 850), atol=1e-5, rtol=1e-5)
    logits = 3 * torch.randn(200, 5000, generator=torch.Generator().manual_seed(0))
    rows = torch.arange(200)
    there = rows.to(device)
    here = Distributions(logits.to(device), 0.7).draw(there, there, there).cpu()
    assert Distributions(logits, 0.7).margins(rows, rows, rows, here).max() < 1e-4


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_greedy_text_is_that_of_transformers(architecture, folders, device):
    model = build_model(folders[architecture], "fp32", device)
    ((_, group),) = generate(model, REQUESTS[1:], Sampling(4, 20, 0.0))
    stock = AutoModelForCausalLM.from_pretrained(
        folders[architecture], dtype=torch.float32, attn_implementation="eager"
    )
    theirs = stock.generate(torch.tensor([group.prompt]), max_new_tokens=20, do_sample=False)
    assert group.completions[0].tokens == tuple(theirs[0, 80:].tolist())


@pytest.mark.parametrize(
    ("architecture", "precision"), pairs(["qwen3_5_text", "qwen2", "gemma2"], PRECISIONS)
)
def test_this_device_and_a_cpu_accept_each_others_groups_and_no_forged_one(
    architecture, precision, folders, device
):
    models = [build_model(folders[architecture], precision, each) for each in {device, CPU}]
    for worker in models:
        assigned = generate(worker)
        swapped = [(replace(a, seeds=a.seeds[::-1]), group) for a, group in assigned]
        for validator in models:
            found = findings(validator, assigned + swapped, precision)
            assert [each.judgement for each in found] == ["accepted"] * 2 + ["fraud"] * 2, found


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_group_in_16_bits_does_not_pass_for_fp32(precision, folders, device):
    assigned = generate(build_model(folders["qwen2"], precision, device))
    exact = build_model(folders["qwen2"], "fp32", device)
    assert "accepted" not in {each.judgement for each in findings(exact, assigned, "fp32")}
    assert "fraud" not in {each.judgement for each in findings(exact, assigned, precision)}


@pytest.mark.parametrize(
    ("architecture", "precision"), pairs(["gemma2", "qwen3_moe", "qwen3_5_text"], ["bf16", "fp32"])
)
def test_a_training_step_is_that_of_a_cpu_in_fp32(architecture, precision, folders, tmp_path):
    folder = folders[architecture]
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


@pytest.mark.parametrize("precision", ERRORS)
def test_an_adapter_is_trained_and_merged_as_on_a_cpu(precision, folders, device, tmp_path):
    exact = Adapted(folders["qwen2"], tmp_path / "cpu", ranks=ranks_on_cpu())
    run = Adapted(folders["qwen2"], tmp_path / "here", precision=precision)
    policy = run.policy(1, 0.005)
    exact.policy(1, 0.005)
    assigned = generate(build_model(policy, precision, device))
    found = findings(build_model(policy, precision, CPU), assigned, precision)
    assert [each.judgement for each in found] == ["accepted"] * 2, found
    batch = [replace(group, rewards=(1.0, 0.0, 0.0, 0.5)) for _, group in assigned]
    expected = exact.learner.train(batch)
    metrics = run.learner.train(batch)
    for name in ("entropy", "kl", "grad_norm"):
        assert metrics[name] == pytest.approx(expected[name], rel=ERRORS[precision])


@pytest.mark.timeout(480)
def test_a_long_honest_group_of_a_large_model_is_accepted(device, tmp_path, report):
    """On a GPU: 8 samples of 8,000 tokens, from 0.6 billion weights in a few wide layers."""
    width, vocabulary, length = (128, 300, 150) if device == CPU else (2048, 50_000, 8000)
    shape = {"num_attention_heads": 16, "num_key_value_heads": 4, "vocab_size": vocabulary}
    shape |= {"intermediate_size": 4 * width, "num_hidden_layers": 2 if device == CPU else 7}
    with device:
        stock = random_model("qwen2", tmp_path, width=width, initializer_range=0.02, **shape)
    assert device == CPU or stock.num_parameters() >= 0.5e9
    model = build_model(tmp_path, "bf16", device)
    request = Request(tuple(range(9, 109)), tuple(range(8)))
    short = min(length, 500)

    def speed(tokens, work):
        started = time.perf_counter()
        return work(), 8 * tokens / (time.perf_counter() - started)

    prompts = torch.tensor([request.prompt] * 8, device=device)
    options = {"do_sample": True, "top_k": 0, "attention_mask": torch.ones_like(prompts)}
    stock.bfloat16().generate(prompts, max_new_tokens=4, **options)
    generate(model, [request], Sampling(8, 4, 1.0))
    _, theirs = speed(short, lambda: stock.generate(prompts, max_new_tokens=short, **options).cpu())
    _, ours = speed(short, lambda: generate(model, [request], Sampling(8, short, 1.0)))
    assigned, long = speed(length, lambda: generate(model, [request], Sampling(8, length, 1.0)))
    (found,), checked = speed(length, lambda: findings(model, assigned, "bf16"))
    report(
        f"Tokens a second for 8 samples of {short}: ours {ours:.0f}, transformers.generate "
        f"{theirs:.0f}. Of {length}: ours {long:.0f}, checked at {checked:.0f}. {found.statistics}"
    )
    assert found.judgement == "accepted", found
