"""LoRA in the learner and in the folders that it writes, against PEFT."""

import json
from dataclasses import replace

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

from node.errors import UserError
from node.model.loading import build_model, empty_model
from node.model.memory.budget import MemoryBudget
from node.model.memory.stream import Stream
from node.model.prefill import Sample, pack
from tests.support.lora import Adapted
from tests.support.models import ARCHITECTURES, random_model
from trainer import config
from trainer.model.adapter_files import export_adapted, with_its_base

CPU = torch.device("cpu")
TOKENS = torch.arange(9, 39)[None]
SAMPLE = Sample(tuple(range(9, 19)), tuple(range(19, 39)))


def adapted(architecture, root, **options):
    random_model(architecture, root / "source")
    return Adapted(root / "source", root / "run", **options)


def stock(folder):
    return AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )


@torch.no_grad()
def ours(model):
    (only,) = pack([SAMPLE], 0)
    return only.run(model).scores(model, 1.0)[0]


def theirs(model):
    return model(TOKENS).logits[0, 9:-1].log_softmax(1).gather(1, TOKENS[0, 10:, None])[:, 0]


# PEFT refuses to adapt Mamba's layers.
@pytest.mark.parametrize("architecture", sorted(ARCHITECTURES.keys() - {"mamba"}))
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_the_learner_an_engine_and_peft_compute_the_same(architecture, tmp_path):
    run = adapted(architecture, tmp_path)
    policy = run.policy(1)
    export_adapted(policy, run.description, run.lora_spec, tmp_path / "adapter", merged=False)
    expected = theirs(PeftModel.from_pretrained(stock(run.lora_spec.base), tmp_path / "adapter"))
    assert (expected - theirs(stock(run.lora_spec.base))).abs().max() > 0.05
    with torch.no_grad():
        of_learner = run.learner._policy(*pack([SAMPLE], 0))[0]
    for found in (of_learner, ours(build_model(policy, "fp32"))):
        torch.testing.assert_close(found.cpu(), expected, atol=2e-4, rtol=0)


def test_the_gradient_is_pefts_and_the_base_is_the_reference(tiny, tmp_path):
    rules = {"kl_coefficient": 0.3, "entropy_coefficient": 0, "max_grad_norm": 1e6}
    run = Adapted(tiny.folder, tmp_path / "run", **rules)
    peft = PeftModel.from_pretrained(stock(tiny.folder), run.policy(1, 0.1), is_trainable=True)
    (group,) = tiny.groups([0])
    advantages = torch.tensor([1.0, -1.0] * 4) / torch.tensor([1.0, -1.0] * 4).std()
    losses, kls = [], []
    for completion, advantage in zip(group.completions, advantages, strict=True):
        tokens, start = torch.tensor([group.prompt + completion.tokens]), len(group.prompt)

        def scores(tokens=tokens, start=start):
            logs = peft(tokens).logits[0, start - 1 : -1].log_softmax(1)
            return logs.gather(1, tokens[0, start:, None])[:, 0]

        with torch.no_grad(), peft.disable_adapter():
            reference = scores()
        gap = reference - (new := scores())
        kls.append((gap.exp() - gap - 1).mean())
        losses.append(-advantage * (new - new.detach()).exp().mean() + 0.3 * kls[-1])
    torch.stack(losses).mean().backward()
    norm = torch.cat([p.grad.flatten() for p in peft.parameters() if p.requires_grad]).norm()

    before = (run.lora_spec.base / "model.safetensors").stat()
    figures = run.learner.train([replace(group, rewards=(1.0, 0.0) * 4)])
    assert figures["kl"] == pytest.approx(torch.stack(kls).mean().item(), rel=1e-3)
    assert figures["grad_norm"] == pytest.approx(norm.item(), rel=1e-3)
    after = (run.policy(2) / "model.safetensors").stat()
    assert (after.st_ino, after.st_mtime_ns) == (before.st_ino, before.st_mtime_ns)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_streamed_model_is_the_whole_one(precision, tmp_path, monkeypatch):
    monkeypatch.setattr("node.model.tensors._PIECE_VALUES", 256)
    policy = adapted("gpt2", tmp_path).policy(1)
    stream = Stream(
        empty_model(policy, precision, CPU).requires_grad_(False), MemoryBudget(CPU, None)
    )
    stream.load(policy)
    assert torch.equal(ours(stream.model), ours(build_model(policy, precision, CPU)))


def test_the_exports_load_by_themselves(tmp_path):
    run = adapted("qwen3_moe", tmp_path, lora=config.LoraConfig(4, 8, ("self_attn.q_proj",)))
    policy = run.policy(1, 0.2)
    for name in ("adapter", "merged"):
        export_adapted(policy, run.description, run.lora_spec, tmp_path / name, name == "merged")
    expected = PeftModel.from_pretrained(stock(run.lora_spec.base), policy).merge_and_unload()
    merged = build_model(tmp_path / "merged", "bf16", CPU)
    torch.testing.assert_close([*merged.parameters()], [*expected.bfloat16().parameters()])
    assert {path.name for path in (tmp_path / "merged").iterdir()} == {
        "config.json",
        "model.safetensors",
    }
    peft = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter", dtype=torch.float32)
    assert peft.get_nb_trainable_parameters()[1] - merged.num_parameters() == 2 * 4 * (32 + 32)
    assert run.lora_spec.lora.parameters == 2 * 4 * (32 + 32)
    torch.testing.assert_close(theirs(peft), ours(build_model(policy, "fp32", CPU)))


def foreign(tmp_path, **options):
    random_model("llama", tmp_path / "base")
    made = LoraConfig(r=4, init_lora_weights=False, target_modules=["v_proj"], **options)
    (peft := get_peft_model(stock(tmp_path / "base"), made)).save_pretrained(tmp_path / "adapter")
    (tmp_path / "links").mkdir()
    return peft


def build_foreign(tmp_path):
    with_its_base(str(tmp_path / "adapter"), tmp_path / "links")
    return build_model(tmp_path / "links", "fp32", CPU)


@pytest.mark.parametrize("use_rslora", [False, True])
def test_an_adapter_that_peft_wrote_is_run_on_the_base_that_it_names(use_rslora, tmp_path):
    peft = foreign(tmp_path, use_rslora=use_rslora)
    torch.testing.assert_close(ours(build_foreign(tmp_path)), theirs(peft), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("options", "edit", "message"),
    [
        ({"use_dora": True}, {}, "sets use_dora"),
        ({"modules_to_save": ["lm_head"]}, {}, "lm_head.* is not half of a pair"),
        ({}, {"r": 8}, "not half of a pair of rank 8"),
        ({}, {"r": 1 << 40}, "needs an r from 1 to 1024"),
        ({}, {"lora_alpha": "16"}, "and a lora_alpha"),
        ({}, {"peft_type": "IA3"}, "not 'LORA'"),
        ({}, {"base_model_name_or_path": None}, "names no base"),
    ],
)
def test_an_adapter_that_cannot_be_merged_says_why(options, edit, message, tmp_path):
    foreign(tmp_path, **options)
    path = tmp_path / "adapter" / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | edit))
    with pytest.raises(UserError, match=message):
        build_foreign(tmp_path)


def test_an_adapter_that_was_left_beside_merged_weights_is_not_applied_twice(tmp_path):
    foreign(tmp_path).merge_and_unload().save_pretrained(tmp_path / "adapter")
    expected = ours(build_model(tmp_path / "adapter", "fp32", CPU))
    for name in ("adapter_config.json", "adapter_model.safetensors"):
        (tmp_path / "adapter" / name).unlink()
    assert torch.equal(ours(build_model(tmp_path / "adapter", "fp32", CPU)), expected)


@pytest.mark.parametrize("target", ["lm_head", "proj", "experts"])
def test_a_target_that_is_no_linear_layer_gets_the_list_of_those_that_are(target, tmp_path):
    with pytest.raises(UserError, match=f"'{target}'; they have k_proj, o_proj, q_proj, v_proj"):
        adapted("qwen3_moe", tmp_path, lora=config.LoraConfig(4, targets=(target,)))
