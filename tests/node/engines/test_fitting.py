import re
import shutil

import pytest
import torch
from msgspec.structs import replace

from node.compute.launch import start_compute
from node.compute.policy import LoadedPolicy
from node.engines.choice import EngineChoice
from node.engines.torch.fitting import StreamedEngine, fit_engine
from node.errors import UserError
from node.model.memory import budget as budgets
from node.model.memory.budget import MemoryBudget
from node.model.memory.needs import Needs
from node.proof.thresholds import PROFILES
from node.protocol.run import Sampling
from tests.support.models import random_model

CPU = torch.device("cpu")
LONGEST = 2000
USED = 10**9


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("qwen2")
    random_model("qwen2", path, num_hidden_layers=8)
    return path


@pytest.fixture(scope="module")
def needs(folder):
    return Needs.of(folder, "fp32", CPU, LONGEST)


@pytest.fixture(autouse=True)
def steady_process(monkeypatch):
    monkeypatch.setattr(MemoryBudget, "used", lambda _: USED)


def fit(folder, limit, generates=False):
    return fit_engine(folder, "fp32", MemoryBudget(CPU, limit), LONGEST, generates)


@pytest.mark.parametrize("generates", [False, True])
def test_a_model_is_streamed_only_if_it_does_not_fit_whole(tmp_path, generates):
    random_model(
        "qwen2", folder := tmp_path, width=128, intermediate_size=2048, num_hidden_layers=8
    )
    needs = Needs.of(folder, "fp32", CPU, LONGEST)
    enough = USED + (needs.generating if generates else needs.whole)
    assert not isinstance(fit(folder, enough, generates), StreamedEngine)
    assert isinstance(fit(folder, enough - 1, generates), StreamedEngine)


def test_a_limit_that_is_too_small_is_refused_with_one_that_would_do(folder, needs):
    with pytest.raises(UserError, match=r"too small for one layer .* of 2000 tokens") as refusal:
        fit(folder, USED + needs.streamed - 1)
    advised = float(re.search(r"([\d.]+) would do", str(refusal.value))[1]) * 1e9
    assert advised < USED + needs.streamed + 0.13e9
    fit(folder, int(advised))


def test_the_limit_bounds_a_workers_batch(folder, needs):
    def capacity(caches):
        engine = fit(folder, USED + needs.whole + caches * needs.cache, generates=True)
        return engine.capacity(Sampling(2, LONGEST, 1.0), 0)

    assert capacity(1) == 1
    assert 8 <= capacity(16) <= 16


def test_without_a_limit_a_model_that_the_container_cannot_hold_is_streamed(
    folder, needs, tmp_path, monkeypatch
):
    limit = tmp_path / "memory.max"
    monkeypatch.setattr(budgets, "_CONTAINER_LIMIT", limit)
    for text, streams in (("max", False), (USED + needs.streamed, True), (USED, True)):
        limit.write_text(f"{text}\n")
        assert isinstance(fit(folder, None), StreamedEngine) == streams


def test_a_streamed_policy_generates_and_checks_as_a_whole_one_does(tiny):
    longest = tiny.recipe.longest_prompt + tiny.sampling.max_tokens
    whole = Needs.of(tiny.folder, "fp32", CPU, longest).whole
    compute = start_compute(tiny.recipe, EngineChoice(max_memory=USED + whole - 1))
    groups = tiny.groups()
    assigned = list(zip(tiny.assignments(), groups, strict=True))
    found = [
        each.checker.judge(tiny.folder, assigned, PROFILES["fp32"], tiny.sampling, {0})
        for each in (compute, tiny.compute)
    ]
    assert isinstance(compute.generator._policy.engine(tiny.folder), StreamedEngine)
    assert found[0] == found[1]
    made = compute.generator.make_groups(tiny.folder, tiny.assignments(), tiny.sampling)
    assert [g.rewards for g in made] == [g.rewards for g in groups]


def test_a_limit_need_cover_only_the_prompts_that_come(tiny):
    recipe = replace(tiny.recipe, longest_prompt=8000)
    needs = Needs.of(tiny.folder, "fp32", CPU, 1000)
    policy = LoadedPolicy(recipe, EngineChoice(max_memory=USED + needs.whole + needs.cache))
    policy.expect_prompts(5)
    first = policy.engine(tiny.folder)
    policy.expect_prompts(200)
    assert policy.engine(tiny.folder) is first
    policy.expect_prompts(7000)
    with pytest.raises(UserError, match="a sample of 8040 tokens"):
        policy.engine(tiny.folder)


def test_torch_generates_a_model_that_vllm_was_never_tried_on(tiny, tmp_path):
    random_model("gpt2", tmp_path)
    shutil.copy(tiny.folder / "tokenizer.json", tmp_path)
    policy = LoadedPolicy(tiny.recipe, EngineChoice("vllm", falls_back=True))
    assert policy.engine(tmp_path).model is policy.model(tmp_path)
