"""Weights in 4 bits, against compressed-tensors, whose format they have."""

import json

import pytest
import torch
from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32
from compressed_tensors.quantization import QuantizationConfig
from compressed_tensors.quantization.lifecycle.forward import dequantize
from peft import AutoPeftModelForCausalLM, PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, CompressedTensorsConfig

from node.errors import UserError
from node.model import int4
from node.model.loading import DTYPES, build_model, empty_model
from node.model.memory.budget import MemoryBudget
from node.model.memory.stream import Stream
from node.model.prefill import Sample, pack
from tests.support.devices import CPU, generate, judgements
from tests.support.lora import Adapted
from tests.support.models import random_model
from trainer.model.adapter_files import export_adapted
from trainer.model.policy_files import rewrite
from trainer.model.quantising import int4_config

TOKENS = torch.arange(9, 39)[None]
SAMPLE = Sample(tuple(range(9, 19)), tuple(range(19, 39)))


def adapted(root, architecture="qwen2", **options):
    random_model(architecture, root / "source", width=64).bfloat16().save_pretrained(
        root / "source"
    )
    return Adapted(root / "source", root / "run", in_int4=True, **options)


@torch.no_grad()
def ours(model):
    (only,) = pack([SAMPLE], 0)
    return only.run(model).scores(model, 1.0)[0]


@torch.no_grad()
def theirs(model):
    return model(TOKENS).logits[0, 9:-1].log_softmax(1).gather(1, TOKENS[0, 10:, None])[:, 0]


def matrix():
    """With rows from nothing at all to nearly the most that fp16 holds, and an outlier."""
    sizes = torch.cat((torch.zeros(1), torch.logspace(-9, 4, 63)))
    weight = torch.randn(64, 256, generator=torch.Generator().manual_seed(0)) * sizes[:, None]
    weight[40, 7] *= 100
    return weight.bfloat16()


@pytest.mark.parametrize("dtype", DTYPES.values())
def test_the_expansion_is_that_of_compressed_tensors_and_the_same_in_every_type(dtype):
    packed, scales = int4.quantise(weight := matrix())
    scheme = QuantizationConfig.model_validate(int4.quantization_config([])).config_groups[
        "group_0"
    ]
    steps = unpack_from_int32(packed, 4, weight.shape)
    expected = dequantize(steps, scales.to(dtype), args=scheme.weights)
    found = int4.expand(packed, scales.to(dtype))
    assert (found.dtype, expected.dtype) == (dtype, dtype)
    assert torch.equal(found.view(torch.uint8), expected.view(torch.uint8))
    assert torch.equal(found.double(), int4.expand(packed, scales.double()))


def test_the_error_is_under_a_tenth():
    weight = 0.02 * torch.randn(256, 1024, generator=torch.Generator().manual_seed(0))
    assert (int4.expand(*int4.quantise(weight)) - weight).norm() / weight.norm() < 0.09


@pytest.mark.parametrize("value", [torch.nan, torch.inf, 1e5])
def test_a_weight_that_fp16_could_not_hold_is_refused(value):
    with pytest.raises(FloatingPointError):
        int4.quantise(torch.full((1, 32), value))


@pytest.mark.parametrize("architecture", ["qwen2", "phi3", "gemma3_text", "qwen3_5_text"])
def test_transformers_and_peft_read_a_policy_as_we_do(architecture, tmp_path):
    run = adapted(tmp_path, architecture)
    policy = run.policy(1)
    options = {
        "dtype": torch.float32,
        "quantization_config": CompressedTensorsConfig(dequantize=True),
    }
    expected = theirs(AutoModelForCausalLM.from_pretrained(policy, **options))
    with torch.no_grad():
        of_learner = run.learner._policy(*pack([SAMPLE], 0))[0]
    for found in (of_learner, ours(build_model(policy, "fp32", CPU))):
        torch.testing.assert_close(found.cpu(), expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("checkpoints", [False, True])
def test_the_gradient_is_that_on_the_expanded_base(tiny, tmp_path, checkpoints):
    rules = {"activation_checkpointing": checkpoints, "optimizer_steps": 1}
    run = Adapted(tiny.folder, tmp_path / "int4", in_int4=True, **rules)
    rewrite(run.lora_spec.quantised, run.description, tmp_path / "expanded")
    dense = Adapted(tmp_path / "expanded", tmp_path / "dense", **rules)
    batch = [each for each in tiny.groups(range(8)) if each.has_signal]
    for each in (run, dense):
        each.policy(1)
        each.learner.train(batch)
    assert batch
    torch.testing.assert_close(run.learner.weights, dense.learner.weights)


def test_no_matrix_is_held_expanded_and_a_streamed_model_is_the_whole_one(tmp_path):
    policy = adapted(tmp_path).policy(1)
    whole = build_model(policy, "bf16", CPU)
    dense = empty_model(policy, "bf16", torch.device("meta"), in_int4=False)
    sizes = [sum(p.nbytes for p in each.model.layers.parameters()) for each in (whole, dense)]
    assert sizes[0] < 0.3 * sizes[1]
    stream = Stream(empty_model(policy, "bf16", CPU).requires_grad_(False), MemoryBudget(CPU, None))
    stream.load(policy)
    assert torch.equal(ours(stream.model), ours(whole))
    assert not any(each.is_contiguous() for each in stream.model.model.layers[0].mlp.parameters())


def test_the_16_bit_base_is_a_cheat(tmp_path):
    run = adapted(tmp_path)
    policy, base = (build_model(e, "fp32", CPU) for e in (run.policy(1, 0), run.lora_spec.base))
    assert judgements(policy, generate(policy), "fp32") == ["accepted"] * 2
    assert judgements(policy, generate(base), "fp32") == ["fraud"] * 2


def test_the_result_is_an_adapter_of_the_original_model_and_is_merged_into_that(tmp_path):
    run = adapted(tmp_path)
    policy = run.policy(1, 0.1)
    for name in ("adapter", "merged"):
        export_adapted(policy, run.description, run.lora_spec, tmp_path / name, name == "merged")
    peft = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter", dtype=torch.float32)
    original = AutoModelForCausalLM.from_pretrained(tmp_path / "source", dtype=torch.float32)
    assert torch.equal(
        theirs(peft), theirs(PeftModel.from_pretrained(original, tmp_path / "adapter"))
    )
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged", dtype=torch.bfloat16)
    assert not hasattr(merged.config, "quantization_config")
    torch.testing.assert_close(merged.state_dict(), peft.merge_and_unload().bfloat16().state_dict())


@pytest.mark.parametrize(
    ("architecture", "cause"), [("qwen3_moe", "it is a mixture"), ("gpt2", "no plain linear layer")]
)
def test_a_model_that_cannot_be_quantised_is_told_why(architecture, cause, tmp_path):
    random_model(architecture, tmp_path)
    with pytest.raises(UserError, match=cause):
        int4_config(tmp_path)


@pytest.mark.parametrize(
    ("ending", "damage"),
    [("_scale", None), ("_scale", lambda t: t[:-1]), ("_packed", torch.Tensor.float)],
)
def test_parts_that_do_not_go_together_are_refused(ending, damage, tmp_path):
    path = adapted(tmp_path).lora_spec.quantised / "model.safetensors"
    tensors = load_file(path)
    key = f"model.layers.0.mlp.up_proj.weight{ending}"
    if (tensor := tensors.pop(key)) is not None and damage:
        tensors[key] = damage(tensor)
    save_file(tensors, path)
    with pytest.raises(UserError, match=r"up_proj\.weight_packed .* does not go with its scales"):
        build_model(path.parent, "fp32", CPU)


def test_another_tools_4_bits_are_refused(tmp_path):
    path = adapted(tmp_path).lora_spec.quantised / "config.json"
    settings = json.loads(path.read_text())
    settings["quantization_config"]["config_groups"]["group_0"]["weights"]["group_size"] = 128
    path.write_text(json.dumps(settings))
    with pytest.raises(UserError, match="quantised with compressed-tensors"):
        build_model(path.parent, "fp32", CPU)
