import copy
import os
import pickle
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from msgspec.structs import replace as replace_field
from transformers import AutoModelForCausalLM, AutoTokenizer

from node.errors import UserError
from node.model.loading import build_model
from node.model.prefill import Sample, pack
from node.runtime import watchdog
from sim.swarm.processes import torchrun
from tests.support.lora import lora_spec_for
from tests.support.models import random_model
from tests.support.tiny import tiny_config, write
from trainer.config import LoraConfig
from trainer.learner.learner import Learner
from trainer.model import policy_files
from trainer.model.quantising import write_int4
from trainer.model.starting_model import StartingModel

RULES = {"groups_per_step": 4, "optimizer_steps": 2, "kl_coefficient": 0.3}


@pytest.fixture
def batch(tiny):
    return [replace(group, rewards=(1.0, 0.0, 0.0, 0.25) * 2) for group in tiny.groups(range(4))]


@pytest.fixture
def learn(tiny):
    return lambda **rules: Learner(tiny_config(**RULES | rules), tiny.description)


def assert_same_weights(one, other, atol=2e-5):
    for ours, theirs in zip(one, other, strict=True):
        torch.testing.assert_close(ours, theirs, atol=atol, rtol=0)


def test_a_step_is_the_papers_formula_worked_sample_by_sample(batch, learn):
    base = StartingModel("tiny")
    model = AutoModelForCausalLM.from_pretrained(base.folder)
    first = copy.deepcopy(model)
    adam = torch.optim.AdamW(model.parameters(), 0.01, (0.9, 0.99), weight_decay=0)
    losses, norms, ratios = [], [], []
    for part in (batch[0::2], batch[1::2]):
        loss = 0
        for group in part:
            rewards = torch.tensor(group.rewards)
            advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
            for completion, a in zip(group.completions, advantages, strict=True):
                tokens = torch.tensor([group.prompt + completion.tokens])
                now, old = (
                    torch.distributions.Categorical(logits=m(tokens).logits[0, 4:-1])
                    for m in (model, first)
                )
                r = (now.log_prob(tokens[0, 5:]) - old.log_prob(tokens[0, 5:]).detach()).exp()
                objective = torch.min(r.clamp(max=1.5) * a, r.clamp(0.8, 1.2) * a)
                kl = 1 / r + r.log() - 1
                loss += (-objective + 0.3 * kl - 0.05 * now.entropy()).mean() / 16
                ratios += [(int(a > 0), int(x > 0.8) + int(x > 1.2) + int(x > 1.5)) for x in r]
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1).item())
        adam.step()
        adam.zero_grad()
    assert len(set(ratios)) == 8  # Both signs, in every range of the ratio.
    figures = learn(learning_rate=0.01, delta=1.5, entropy_coefficient=0.05).train(batch)
    assert figures["loss"] == pytest.approx(sum(losses) / 2, rel=1e-3)
    assert figures["grad_norm"] == pytest.approx(sum(norms) / 2, rel=1e-3)
    assert figures["clip_ratio"] > 0.05


def test_packed_equals_unpacked_with_or_without_recomputation(batch, learn):
    packed, unpacked = learn(), learn(micro_batch_tokens=1, activation_checkpointing=False)
    ours, theirs = packed.train(batch), unpacked.train(batch)
    for name in ("loss", "kl", "entropy", "grad_norm"):
        assert ours[name] == pytest.approx(theirs[name], rel=1e-3)


@pytest.mark.parametrize(
    ("architecture", "tied", "precision", "error", "lora"),
    [
        ("qwen3_moe", False, "fp32", 1e-3, None),
        pytest.param("llama", True, "bf16", 0.1, None, marks=pytest.mark.slow),
        pytest.param("llama", True, "bf16", 0.1, LoraConfig(4), marks=pytest.mark.slow),
        ("qwen2", True, "fp32", 1e-3, LoraConfig(4)),
        pytest.param("qwen3_5_text", False, "fp32", 1e-3, None, marks=pytest.mark.slow),
    ],
)
def test_two_ranks_equal_one_and_each_resumes_the_other(
    batch, tmp_path, architecture, tied, precision, error, lora
):
    random_model(architecture, base := tmp_path / "base", tie_word_embeddings=tied)
    description = shutil.copytree(base, tmp_path / "about", ignore=lambda *_: ["model.safetensors"])
    # Small packs, so that the ranks need different numbers of them.
    config = tiny_config(**RULES, micro_batch_tokens=64)
    config = replace_field(config, model=str(base), precision=precision, lora=lora)
    lora_spec = lora_spec_for(config, base)
    if lora and precision == "fp32":
        write_int4(base, description, tmp_path / "int4")
        lora_spec = replace(lora_spec, quantised=tmp_path / "int4")
    one = Learner(config, description, lora_spec=lora_spec)
    one.train(batch)
    one.save(tmp_path / "one")
    before = torch.cat([each.detach().flatten() for each in one.weights.values()])
    expected = one.train(batch)

    (tmp_path / "job").write_bytes(pickle.dumps((config, description, batch, lora_spec)))
    launcher, settings = torchrun(2, tmp_path)
    script = Path(__file__).parents[2] / "support" / "rank.py"
    subprocess.run(
        [sys.executable, *launcher, script, tmp_path], env=os.environ | settings, check=True
    )
    figures = pickle.loads((tmp_path / "figures").read_bytes())
    for name in ("entropy", "kl", "grad_norm", "learning_rate"):
        assert figures[name] == pytest.approx(expected[name], rel=error)

    two = Learner(config, description, lora_spec=lora_spec)
    two.restore(tmp_path / "two")
    moves = [
        torch.cat([w.flatten() for w in each.weights.values()]) - before for each in (one, two)
    ]
    assert (moves[0] - moves[1]).norm() < error * moves[0].norm()
    files = [write(two, tmp_path / "again"), tmp_path / "policy"]
    name = "adapter_model.safetensors" if lora else "model.safetensors"
    assert len({(each / name).read_bytes() for each in files}) == 1


def test_a_resumed_learner_goes_on_exactly_where_it_was(batch, learn, tmp_path):
    straight, resumed = learn(warmup_steps=10), learn(warmup_steps=10)
    straight.train(batch)
    straight.save(tmp_path / "state")
    resumed.restore(tmp_path / "state")
    assert resumed.train(batch)["learning_rate"] == straight.train(batch)["learning_rate"]
    assert_same_weights(straight.weights.values(), resumed.weights.values(), atol=0)
    next((tmp_path / "state").glob("*.distcp")).write_bytes(b"damaged")
    with pytest.raises(UserError, match="cannot load the training state"):
        resumed.restore(tmp_path / "state")


def test_a_loss_that_is_not_finite_never_reaches_the_weights_or_a_policy(batch, learn, tmp_path):
    learner = learn()
    learner._backward._reference = lambda pack: torch.full((sum(pack.lengths),), torch.nan)
    assert learner.train(batch)["skipped"] == 2
    assert_same_weights(learner.weights.values(), learn().weights.values(), atol=0)
    next(iter(learner.weights.values())).data[0, 0] = torch.inf
    with pytest.raises(FloatingPointError):
        write(learner, tmp_path / "policy")
    assert not (tmp_path / "policy").exists()


def test_a_policy_is_that_of_its_own_step_though_it_is_written_during_the_next(
    batch, learn, tmp_path
):
    learner = learn()
    learner.publish(tmp_path / "policy")
    learner.train(batch)
    published = build_model(tmp_path / "policy", "bf16").parameters()
    assert_same_weights(published, (each.bfloat16() for each in learn().weights.values()), atol=0)


def test_a_large_checkpoint_is_split_and_loads_everywhere(learn, tmp_path, monkeypatch):
    monkeypatch.setattr(policy_files, "_FILE_SIZE", 60_000)
    folder = write(learner := learn(), tmp_path / "policy")
    assert len(list(folder.glob("*.safetensors"))) == 3
    for model in (AutoModelForCausalLM.from_pretrained(folder), build_model(folder, "bf16")):
        assert_same_weights((w.bfloat16() for w in learner.weights.values()), model.parameters(), 0)
    assert AutoTokenizer.from_pretrained(folder)("3104=")["input_ids"] == [3, 1, 0, 4, 5]


def test_each_layer_reports_progress_forwards_and_backwards(tiny):
    def reports():
        return watchdog.look_at(os.getpid(), watchdog._own).reports

    model, (each,) = build_model(tiny.folder, "fp32"), pack([Sample((1, 2), (3, 4))], 64)
    before, hidden = reports(), each.run(model.requires_grad_(True)).hidden
    assert reports() == before + 2
    hidden.sum().backward()
    assert reports() == before + 4


@pytest.mark.parametrize("name", ["tokenizer_config.json", "generation_config.json"])
def test_a_deeply_nested_file_of_a_model_gets_one_message(tiny, tmp_path, name):
    folder = shutil.copytree(tiny.folder, tmp_path / "model")
    (folder / name).write_text("[" * 100_000)
    with pytest.raises(UserError, match=r"^cannot (load the tokenizer|read)"):
        StartingModel(str(folder)).describe(tmp_path / "description")
