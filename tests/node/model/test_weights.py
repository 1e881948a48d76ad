"""Each folder must give the tensors that transformers takes from it, or a refusal with a cause."""

import json

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from node.errors import UserError
from node.model import tensors
from node.model.settings import PLAIN_WRAPPERS, read_settings, why_only_torch
from node.model.weights import load_adapter, load_weights
from tests.support.folders import SETTINGS, SIZES, edit_json, edit_tensors, save_model, scrambled

TOKENS = torch.tensor([[5, 9, 200, 31, 7, 7, 120]])
VISION = {
    "gemma3": {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32},
    "qwen3_5": {"depth": 1, "num_heads": 2, "out_hidden_size": 32},
}


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """Embeddings are then read in several stretches of rows, and experts five at a time."""
    monkeypatch.setattr(tensors, "_PIECE_VALUES", 5 * 32 * 32)


def unloaded(folder):
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(**read_settings(folder))).eval()


def loaded(folder):
    model = unloaded(folder)
    load_weights(model, folder)
    return model


def assert_same(ours, theirs):
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("architecture", SETTINGS)
def test_a_sharded_checkpoint_gives_the_model_that_was_saved(architecture, tmp_path):
    saved = save_model(architecture, tmp_path, max_shard_size="30KB")
    assert_same(loaded(tmp_path), saved)


def test_only_the_named_tensors_are_written_and_in_place(tmp_path):
    saved = save_model("glm4_moe", tmp_path).state_dict()
    model = unloaded(tmp_path)
    held = model.state_dict()
    names = {name for name in held if ".layers.1." in name}
    assert "model.layers.1.mlp.gate.e_score_correction_bias" in names
    load_weights(model, tmp_path, names)
    assert {name for name in held if torch.equal(held[name], saved[name])} == names


def test_a_folder_that_was_rewritten_is_read_anew(tmp_path):
    save_model("llama", tmp_path, max_shard_size="30KB")
    model = loaded(tmp_path)
    saved = save_model("llama", tmp_path, initializer_range=1.0)
    load_weights(model, tmp_path)
    assert_same(model, saved)


def test_the_tensors_of_a_base_model_get_its_prefix(tmp_path):
    saved = save_model("gpt2", tmp_path)
    saved.transformer.save_pretrained(tmp_path)
    assert "wte.weight" in load_file(tmp_path / "model.safetensors")
    assert_same(loaded(tmp_path), saved)


@pytest.mark.parametrize("shard_size", ["30KB", "1GB"])
def test_a_file_that_transformers_passes_over_does_not_count(tmp_path, shard_size):
    saved = save_model("llama", tmp_path, shard_size)
    for name in ("backup", "z"):
        save_file({"model.norm.weight": torch.zeros(32)}, tmp_path / f"{name}.safetensors")
    assert_same(loaded(tmp_path), saved)


@pytest.mark.parametrize(
    ("head", "embeddings", "is_tied"),
    [(0, 1, True), (1, 0, True), (1, 1, True), (2, 1, False)],
    ids=["only embeddings", "only a head", "both alike", "both, unlike in the last value"],
)
def test_the_stored_head_decides_on_tying_as_in_transformers(tmp_path, head, embeddings, is_tied):
    save_model("llama", tmp_path, tie_word_embeddings=True)

    def change(stored):
        if head:
            stored["lm_head.weight"] = stored["model.embed_tokens.weight"].clone()
            stored["lm_head.weight"][-1, -1] *= head
        if not embeddings:
            del stored["model.embed_tokens.weight"]

    edit_tensors(tmp_path, change)
    ours = loaded(tmp_path)
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_same(ours, theirs)
    for model in (ours, theirs):
        assert (model.lm_head.weight is model.model.embed_tokens.weight) == is_tied


@pytest.mark.parametrize(("kind", "text"), [("gemma3", "gemma3_text"), ("qwen3_5", "qwen3_5_text")])
@pytest.mark.parametrize("tied", [False, True])
def test_a_multimodal_checkpoint_gives_its_text_model(tmp_path, kind, text, tied):
    config = AutoConfig.for_model(
        kind,
        text_config=SIZES | SETTINGS[text] | {"tie_word_embeddings": tied},
        vision_config={"hidden_size": 16, "intermediate_size": 16, **VISION[kind]},
        tie_word_embeddings=tied,
    )
    scrambled(AutoModelForImageTextToText.from_config(config)).save_pretrained(tmp_path)
    ours = loaded(tmp_path)
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert ours.config.model_type == text
    torch.testing.assert_close(ours(TOKENS).logits, theirs(TOKENS).logits)
    assert why_only_torch(tmp_path) == "it is multimodal"


@pytest.mark.parametrize("kind", PLAIN_WRAPPERS)
def test_a_plain_wrapper_gives_the_logits_of_its_language_model(tmp_path, kind):
    usual = AutoConfig.for_model(kind)
    text = {"model_type": usual.text_config.model_type, "pad_token_id": 0, **SIZES}
    small = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 16}
    vision = usual.vision_config.to_dict() | small | {"num_attention_heads": 2, "head_dim": 16}
    text |= SETTINGS.get(text["model_type"], {})
    whole = AutoModelForImageTextToText.from_config(
        AutoConfig.for_model(kind, text_config=text, vision_config=vision)
    )
    scrambled(whole).eval().save_pretrained(tmp_path)
    ours = loaded(tmp_path)
    assert ours.config.model_type == text["model_type"]
    torch.testing.assert_close(ours(TOKENS).logits, whole(input_ids=TOKENS).logits)


@pytest.mark.parametrize("kind", VISION)
def test_an_adapter_of_a_multimodal_model_changes_its_language_layers(tmp_path, kind):
    config = AutoConfig.for_model(
        kind,
        text_config=SIZES | SETTINGS[f"{kind}_text"],
        vision_config={"hidden_size": 16, "intermediate_size": 16, **VISION[kind]},
    )
    whole = scrambled(AutoModelForImageTextToText.from_config(config))
    whole.save_pretrained(tmp_path)
    plain = loaded(tmp_path)(TOKENS).logits
    lora = LoraConfig(r=2, target_modules=["q_proj", "qkv", "up_proj"], init_lora_weights=False)
    adapted = get_peft_model(whole, lora).eval()
    adapted.save_pretrained(tmp_path)
    (tmp_path / "adapter.txt").touch()
    expected = adapted(input_ids=TOKENS).logits
    assert not torch.allclose(plain, expected, atol=1e-2)
    beside, merged = loaded(tmp_path), loaded(tmp_path)
    load_adapter(beside, tmp_path)
    load_weights(merged, tmp_path, merges=True)
    for model in (beside, merged):
        torch.testing.assert_close(model(TOKENS).logits, expected, atol=1e-4, rtol=1e-4)


def quantise(folder, block):
    """Stores each projection in FP8, and returns the values that it then stands for."""
    meant = {}

    def change(stored):
        for key in [key for key in stored if key.endswith("_proj.weight")]:
            weight = stored[key]
            height, width = block or weight.shape
            scales = torch.rand(-(-len(weight) // height), -(-weight.shape[1] // width)) + 0.01
            spread = torch.kron(scales, torch.ones(height, width))[: len(weight), : weight.shape[1]]
            stored[key] = (weight / spread).to(torch.float8_e4m3fn)
            stored[f"{key}_scale_inv"] = scales
            meant[key] = stored[key].float() * spread

    edit_tensors(folder, change)
    method = {"quant_method": "fp8", "weight_block_size": block}
    edit_json(folder / "config.json", quantization_config=method)
    return meant


@pytest.mark.parametrize("block", [None, [16, 16], [20, 7]], ids=str)
@pytest.mark.parametrize("architecture", ["llama", "qwen3_moe"])
def test_fp8_is_read_with_its_scales(tmp_path, architecture, block):
    for name in ("fp8", "plain"):
        save_model(architecture, tmp_path / name, intermediate_size=400)
    meant = quantise(tmp_path / "fp8", block)
    edit_tensors(tmp_path / "plain", lambda stored: stored.update(meant))
    assert_same(loaded(tmp_path / "fp8"), AutoModelForCausalLM.from_pretrained(tmp_path / "plain"))
    reasons = [why_only_torch(tmp_path / name) for name in ("fp8", "plain")]
    assert reasons == ["its weights are in FP8", None]


@pytest.mark.parametrize(
    ("method", "cause"),
    [
        (None, "is quantised .* but config.json has no quantization_config"),
        ({"quant_method": "fp8", "weight_block_size": [8, 8]}, "scales do not fit"),
        ({"quant_method": "fp8", "weight_block_size": [0, "a"]}, "scales do not fit"),
        ({"quant_method": "awq"}, "is quantised with awq"),
        ({"load_in_4bit": True}, "is quantised with bitsandbytes"),
        ([], "is quantised with an unnamed method"),
    ],
)
def test_other_quantised_weights_are_refused_by_name(tmp_path, method, cause):
    save_model("llama", tmp_path)
    quantise(tmp_path, [16, 16])
    edit_json(tmp_path / "config.json", quantization_config=method)
    with pytest.raises(UserError, match=cause):
        loaded(tmp_path)


EXPERT = "model.layers.1.mlp.experts.3.up_proj.weight"


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model.norm.weight": None}, "lacks the tensor model.norm.weight"),
        ({"model.norm.weight": torch.ones(1)}, "model.norm.weight in .* does not have the shape"),
        ({"model.norm.weight": torch.ones(32, dtype=torch.int8)}, r"quantised \(torch.int8\)"),
        ({EXPERT: None}, "layers.1.mlp.experts.gate_up_proj, made of .* does not have the shape"),
        ({EXPERT: torch.ones(2, 2)}, "gate_up_proj, made of .* does not have the shape"),
    ],
)
def test_a_tensor_that_is_absent_or_wrong_is_named(tmp_path, changes, cause):
    save_model("qwen3_moe", tmp_path)
    ((key, value),) = changes.items()
    edit_tensors(tmp_path, lambda each: each.pop(key) if value is None else each.update(changes))
    with pytest.raises(UserError, match=cause):
        loaded(tmp_path)


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("config.json", {"model_type": "gemma3n"}, "is a multimodal 'gemma3n' model"),
        ("config.json", {"model_type": "paligemma"}, "is a multimodal 'paligemma' model"),
        ("config.json", {"model_type": "qwen2_5_vl"}, "is a multimodal 'qwen2_5_vl' model"),
        ("config.json", {"model_type": "llama", "hidden_size": "a"}, "config.json: .*hidden_size"),
        ("config.json", {"transformers_weights": "a.safetensors"}, "in transformers_weights"),
        ("config.json", [], "does not hold a JSON object"),
        ("adapter_config.json", {}, "holds an adapter"),
    ],
)
def test_a_config_that_cannot_be_run_is_refused_by_name(tmp_path, file, content, cause):
    (tmp_path / file).write_text(json.dumps(content))
    with pytest.raises(UserError, match=cause):
        read_settings(tmp_path)


def test_settings_that_name_code_are_dropped_at_any_depth(tmp_path):
    code = {"auto_map": {}, "_attn_implementation": "a/b", "use_kernels": True, "step_kernel": "a"}
    kept = {"model_type": "mamba2", "conv_kernel": 3}
    limit = {"time_step_limit": [0.0, {"__float__": "Infinity"}]}
    (tmp_path / "config.json").write_text(json.dumps(kept | code | limit | {"part": code}))
    assert read_settings(tmp_path) == kept | {"time_step_limit": [0.0, float("inf")], "part": {}}
