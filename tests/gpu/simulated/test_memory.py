"""A device whose memory other programs share, and take at any time."""

import gc
import shutil
from dataclasses import replace

import pytest
import torch
from msgspec.structs import replace as replace_field

from node.compute.launch import start_compute
from node.engines.choice import EngineChoice
from node.engines.interface import Request
from node.engines.torch.engine import TorchEngine
from node.engines.torch.fitting import fit_engine
from node.errors import UserError
from node.model.loading import build_model
from node.model.memory.budget import MemoryBudget
from node.model.memory.training import LearnerFootprint
from node.proof.rollouts import Completion, Group
from node.protocol.run import Model, Recipe, Sampling
from node.rewards.grading import memory_of_graders
from tests.support.devices import CPU, DEVICE
from tests.support.honest import whole_model
from tests.support.lora import Adapted
from tests.support.models import random_model
from tests.support.outlines import outline
from tests.support.simdev import card
from tests.support.simdev.shim import counter
from tests.support.tiny import tiny_config
from trainer.learner.errors import OutOfMemory
from trainer.learner.learner import Learner
from trainer.learner.settings import training_load
from trainer.run.memory import MAIN, MemoryPlan, Workload, devices_here


@pytest.fixture
def leave(monkeypatch):
    """Has another program take all of the device but this many bytes, or with None, nothing."""

    def take(size):
        gc.collect()
        free = card.properties.total_memory - counter("allocated").value
        monkeypatch.setattr(card.state, "taken", 0 if size is None else free - size)

    return take


def peak_of(work):
    """What it returns, and the most bytes that it has added on the device."""
    gc.collect()
    counter("peak").value = before = counter("allocated").value
    return work(), counter("peak").value - before


def groups_of(count, length):
    def completion(first):
        return Completion(tuple((first + 7 * n) % 300 for n in range(length)), ())

    pairs = [(completion(2 * slot), completion(2 * slot + 1)) for slot in range(count)]
    return [Group(slot, (slot,), pair, (0.0, 1.0)) for slot, pair in enumerate(pairs)]


def learner_of(folder, **training):
    config = tiny_config(kl_coefficient=0, **training)
    return Learner(replace_field(config, model=str(folder), precision="fp32"), folder), config


def test_the_engine_loses_nothing_and_its_room_grows_back(folder_of, leave):
    sampling = Sampling(4, 12, 1.0)
    requests = [Request((9 + n,) * 60, tuple(range(n, n + 4))) for n in range(16)]
    on_cpu = TorchEngine(build_model(folder_of("qwen2"), "fp32", CPU))
    expected = [[each.tokens for each in made] for made in on_cpu.generate(requests, sampling)]
    engine = TorchEngine(build_model(folder_of("qwen2"), "fp32", DEVICE), room=3_500_000)
    usual = engine._room.tokens
    leave(2_500_000)
    before = counter("allocated").value
    rooms = []
    advance = engine.advance
    engine.advance = lambda: rooms.append(engine._room.tokens) or advance()
    made = engine.generate(requests, sampling)
    assert counter("allocated").value == before
    assert [[each.tokens for each in group] for group in made] == expected
    assert min(rooms) <= usual / 2
    leave(None)
    engine.generate([Request((9,), (n,)) for n in range(40)], Sampling(1, 1, 1.0))
    assert engine._room.tokens == usual


def test_the_learner_makes_the_same_update_in_smaller_passes(tmp_path, leave, caplog):
    random_model("qwen2", tmp_path)
    batch = groups_of(8, 60)
    rules = {"groups_per_step": 8, "optimizer_steps": 2, "activation_checkpointing": False}
    roomy, _ = learner_of(tmp_path, **rules)
    expected, peak = peak_of(lambda: roomy.train(batch))
    cramped, _ = learner_of(tmp_path, **rules)
    leave(peak // 2)
    metrics = cramped.train(batch)
    leave(None)
    assert "trying again with passes of" in caplog.text
    for name in ("loss", "grad_norm", "entropy"):
        assert metrics[name] == pytest.approx(expected[name], rel=1e-3, abs=1e-6)


def test_a_learner_without_room_for_one_answer_stays_whole_and_says_what_to_do(tmp_path, leave):
    random_model("qwen2", tmp_path)
    learner, _ = learner_of(tmp_path, optimizer_steps=1)
    expected = learner_of(tmp_path, optimizer_steps=1)[0].train(groups_of(2, 60))
    leave(100_000)
    with pytest.raises(OutOfMemory, match="close what else uses the device"):
        learner.train(groups_of(2, 60))
    leave(None)
    assert learner.train(groups_of(2, 60))["grad_norm"] == pytest.approx(expected["grad_norm"])


def plan_for(model, folder):
    config = replace_field(tiny_config(), model=model)
    work = Workload("fp16", 100, 1000)
    return MemoryPlan(outline(model, folder), config, work, devices_here(), EngineChoice(), False)


@pytest.mark.only_on("cuda")
def test_a_run_is_planned_on_what_the_desktop_leaves(tmp_path, leave):
    plan_for("HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path).check()
    leave(4 * 10**9)
    with pytest.raises(UserError, match=r"on a GPU that has 3\.8 free"):
        plan_for("HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path).check()


@pytest.mark.only_on("mps")
def test_a_mac_is_planned_by_metals_limit_and_is_not_sent_to_torchrun(tmp_path, monkeypatch):
    monkeypatch.setattr(card.properties, "total_memory", 12 * 10**9)
    with pytest.raises(UserError, match=r"a Mac that lets its GPU use 11\.4") as refusal:
        plan_for("Qwen/Qwen3-4B", tmp_path).check()
    assert "ranks" not in str(refusal.value)


def test_the_own_validator_can_start_within_the_share_that_it_is_given(tmp_path):
    random_model("qwen2", tmp_path)
    config = replace_field(tiny_config(), model=str(tmp_path))
    work = Workload("fp16", 100, 1000, ["math"])
    plan = MemoryPlan(
        tmp_path, config, work, devices_here(), EngineChoice(max_memory=1 << 40), False
    )
    limit = plan.colocated[MAIN]
    budget = MemoryBudget(DEVICE, limit, memory_of_graders(work.rewards))
    try:
        assert type(fit_engine(tmp_path, "fp16", budget, 1100, generates=False)) is TorchEngine
    finally:
        card.state.fraction = 1.0


@pytest.mark.only_on("mps")
def test_a_long_answer_takes_a_mac_no_more_than_its_estimate(tmp_path, monkeypatch):
    for module in ("node.model.attention", "node.model.memory.footprint"):
        monkeypatch.setattr(f"{module}.BLOCK_SCORES", 1 << 20)
    monkeypatch.setattr("node.model.memory.footprint._GPU_SLICE_LOGITS", 1 << 18)
    random_model("qwen2", tmp_path, max_position_embeddings=4096)
    learner, config = learner_of(tmp_path, groups_per_step=1, micro_batch_tokens=2600)
    _, peak = peak_of(lambda: learner.train(groups_of(1, 2500)))
    load = replace(training_load(config, 1, 2500), group_size=2)
    assert peak <= LearnerFootprint(tmp_path, load, "fp32", DEVICE).peak(1).total
    all_scores = 4 * 2500**2 * torch.float32.itemsize
    assert peak < all_scores


def test_a_gradient_gets_the_caches_room_and_no_sample_is_lost(tiny_lora, leave):
    compute, learner, policy = tiny_lora
    batch = groups_of(2, 150)
    learner.train(batch)  # The optimizer then has its moments.
    _, needed = peak_of(lambda: learner.train(batch))
    sampling = Sampling(4, 24, 1.0)
    requests = [Request((9 + n,) * 300, tuple(range(n, n + 4))) for n in range(8)]
    engine = compute.policy.engine(policy)
    expected = [[each.tokens for each in made] for made in engine.generate(requests, sampling)]
    for ticket, request in enumerate(requests):
        engine.add(ticket, request, sampling)
    before = counter("allocated").value
    made = engine.advance() | engine.advance()
    cache = counter("allocated").value - before
    leave(needed - cache // 2)
    assert not learner.train(batch)["skipped"]
    leave(None)
    assert (engine.has_cache, learner._backward.limit) == (False, learner._backward.usual_limit)
    while len(made) < len(requests):
        made |= engine.advance()
    assert [[each.tokens for each in made[n]] for n in range(len(requests))] == expected


@pytest.fixture
def tiny_lora(tmp_path):
    source = whole_model("qwen2", tmp_path / "source", width=128, initializer_range=0.05)
    run = Adapted(source, tmp_path / "run", optimizer_steps=1, micro_batch_tokens=150)
    shutil.copy(source / "tokenizer.json", run.lora_spec.base)
    model = Model("", "", "", 0, 300, 128)
    recipe = Recipe(model, "fp32", Sampling(4, 150, 1.0), (), 300, lora=run.lora_spec.lora)
    compute = start_compute(recipe)
    learner = Learner(run.config, run.description, lora_spec=run.lora_spec, host=compute.policy)
    return compute, learner, run.policy(1)
