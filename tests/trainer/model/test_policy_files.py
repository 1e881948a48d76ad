"""A policy has to be what `save_pretrained` would have written, which is what vLLM reads."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from node.model.loading import build_model
from tests.support.folders import CASES, SETTINGS, edit_tensors, save_model
from trainer.learner.saved_state import export_state, save_state
from trainer.model import policy_files
from trainer.model.starting_model import StartingModel

TOKENS = torch.tensor([[5, 9, 200, 31, 7, 7, 120]])


def stored(folder):
    return {k: v for path in folder.glob("*.safetensors") for k, v in load_file(path).items()}


def publish(start, folder):
    """The weights that a learner would hold, once it has written them to `folder`."""
    for path in (CASES / "turn-end").glob("tokenizer*"):
        shutil.copy(path, start)
    StartingModel(str(start)).describe(description := folder.with_name("description"))
    weights = dict(build_model(start, "fp32").named_parameters())
    shapes, order = {name: each.shape for name, each in weights.items()}, []
    policy_files.write_policy(shapes, lambda n: order.append(n) or weights[n], description, folder)
    assert order == list(weights)  # The other ranks send their parts in this order.
    return weights


@pytest.mark.parametrize("architecture", SETTINGS)
def test_a_policy_has_the_stock_layout_and_logits(architecture, tmp_path, monkeypatch):
    monkeypatch.setattr(policy_files, "_FILE_SIZE", 20_000)
    saved = save_model(architecture, start := tmp_path / "start")
    publish(start, policy := tmp_path / "policy")
    torch.testing.assert_close(stored(policy), stored(start), atol=0, rtol=0, check_dtype=False)
    index = json.loads((policy / "model.safetensors.index.json").read_text())
    assert index["weight_map"].keys() == stored(start).keys()
    loaded = AutoModelForCausalLM.from_pretrained(policy, dtype=torch.float32)
    assert torch.equal(loaded(TOKENS).logits, saved(TOKENS).logits)


def test_an_export_is_the_policy_and_needs_no_starting_model(tmp_path):
    """A router's bias stays in fp32: rounding it would send tokens to other experts."""
    save_model("glm4_moe", start := tmp_path / "start")
    bias = {"model.layers.1.mlp.gate.e_score_correction_bias": 5 + torch.arange(12) / 1000}
    edit_tensors(start, lambda tensors: tensors.update(bias))
    weights = publish(start, tmp_path / "policy")
    save_state(weights, torch.optim.AdamW(weights.values()), tmp_path / "state")
    shutil.rmtree(start)
    export_state(tmp_path / "state", tmp_path / "description", tmp_path / "out")
    exported = stored(tmp_path / "out")
    torch.testing.assert_close(exported, stored(tmp_path / "policy"), atol=0, rtol=0)
    torch.testing.assert_close({key: exported[key] for key in bias}, bias, atol=0, rtol=0)


@pytest.mark.parametrize("case", ["tied-flag", "fp8"])
def test_a_policy_says_plainly_what_its_starting_folder_meant(tmp_path, case):
    weights = publish(shutil.copytree(CASES / case, tmp_path / "start"), tmp_path / "policy")
    config = json.loads((tmp_path / "policy" / "config.json").read_text())
    assert (config["tie_word_embeddings"], config.get("quantization_config")) == (False, None)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "policy").state_dict()
    torch.testing.assert_close(loaded, {name: each.bfloat16() for name, each in weights.items()})
