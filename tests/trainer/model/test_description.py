"""A result has its starting model's own files. `make test-transformers` loads it in version 4."""

import json
import shutil

import pytest
from msgspec.structs import replace
from peft import PeftConfig
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from node.cli.app import app as node
from node.errors import UserError
from node.model.traits import is_mixture
from node.runtime.files import hash_file
from node.runtime.portable import make_portable, signed_hash, signed_names
from tests.support.folders import edit_json, save_model
from tests.support.frozen import digest_of_model, thaw
from tests.support.loading import look
from tests.support.outputs import export, says, untrained_result
from tests.support.weights import read_files
from trainer.model.adapter_files import export_adapted, write_adapted
from trainer.model.lora_spec import LoraSpec
from trainer.state.results import find_results


def settings(folder, name="config.json"):
    return json.loads((folder / name).read_text())


@pytest.fixture
def start(tmp_path):
    """In the files of transformers 4.55."""
    return thaw("1afa20d/plugin", tmp_path).folder / "model"


def test_the_starting_models_own_files_come_through(start, tmp_path):
    (start / "merges.txt").write_text("#version: 0.2\n")
    result = untrained_result(start, tmp_path / "run")
    ours, its = read_files(result), read_files(start)
    assert ours.keys() == its.keys()
    for name in ("tokenizer.json", "generation_config.json", "merges.txt"):
        assert ours[name] == its[name]
    for name in ("config.json", "tokenizer_config.json"):
        assert settings(result, name) == settings(start, name)
    assert look(result) == look(start)


def test_no_code_and_no_path_of_the_owners_comes_through(start, tmp_path):
    code, path = {"AutoTokenizer": ["own.Own", None]}, str(tmp_path / "secret")
    edit_json(start / "config.json", auto_map=code, _name_or_path=path, name_or_path=path)
    named = {"name_or_path": path, "special_tokens_map_file": path, "tokenizer_class": "Own"}
    edit_json(start / "tokenizer_config.json", auto_map=code, **named)
    (start / "own.py").write_text("raise SystemExit")
    files = read_files(untrained_result(start, tmp_path / "run"))
    assert "own.py" not in files
    assert [n for n, data in files.items() if b"secret" in data or b"Own" in data] == []


def test_nodes_get_the_tokens_that_only_the_config_adds_and_no_truncation(start, tmp_path):
    rules = Tokenizer.from_file(str(start / "tokenizer.json"))
    rules.enable_truncation(2)
    rules.save(str(start / "tokenizer.json"))
    edit_json(start / "tokenizer_config.json", additional_special_tokens=["<tool>"])
    rules = Tokenizer.from_file(str(untrained_result(start, tmp_path / "run") / "tokenizer.json"))
    assert rules.encode("abc<tool>").tokens == ["a", "b", "c", "<tool>"]


def test_every_chat_template_comes_through(start, tmp_path):
    (start / "chat_template.jinja").write_text("plain")
    (start / "additional_chat_templates").mkdir()
    (start / "additional_chat_templates" / "tool_use.jinja").write_text("tools")
    tokenizer = AutoTokenizer.from_pretrained(untrained_result(start, tmp_path / "run"))
    assert tokenizer.chat_template == {"default": "plain", "tool_use": "tools"}


def test_a_mixture_that_leaves_its_experts_to_the_default_is_still_known_as_one(start, tmp_path):
    save_model("mixtral", start, num_local_experts=8)
    config = {k: v for k, v in settings(start).items() if k != "num_local_experts"}
    (start / "config.json").write_text(json.dumps(config))
    assert is_mixture(settings(untrained_result(start, tmp_path / "run")))


def test_the_tiny_model_is_in_the_words_of_both_versions(tiny):
    config = settings(tiny.folder)
    assert config["rope_theta"] == config["rope_parameters"]["rope_theta"]
    kind = settings(tiny.folder, "tokenizer_config.json")["tokenizer_class"]
    before = read_files(tiny.folder)
    make_portable(tiny.folder)
    assert (kind, read_files(tiny.folder)) == ("PreTrainedTokenizerFast", before)


def test_a_stored_runs_outputs_are_put_right_and_its_policies_stay_as_signed(tmp_path):
    frozen = thaw("0f5df01/finished", tmp_path)
    signed = read_files(frozen.results / "description")
    outputs = [export(frozen, "merged", "--merged"), *frozen.results.glob("checkpoints/*/")]
    for folder in (*outputs, frozen.results / "model", frozen.results / "base"):
        assert settings(folder)["rope_theta"] == 500_000
        kind = settings(folder, "tokenizer_config.json")["tokenizer_class"]
        assert kind == "PreTrainedTokenizerFast"
    write_adapted([], None, find_results(frozen.trainer, None).lora_spec, tmp_path / "policy")
    files = read_files(tmp_path / "policy")
    assert {name: files[name] for name in signed} == signed
    assert signed_names(tmp_path / "policy") == files.keys()


def test_a_copy_that_was_put_right_counts_as_the_checkpoint_until_it_is_edited(tmp_path):
    frozen = thaw("0f5df01/math", tmp_path)
    (evidence,) = frozen.results.glob("evidence/*.evidence")
    (kept,) = frozen.results.glob(f"evidence/{'?' * 64}")
    copy = kept.rename(tmp_path / "copy")
    signed = hash_file(config := copy / "config.json")
    make_portable(copy)
    assert hash_file(config) != signed == signed_hash(config)
    assert says(node, "verify", evidence, "--model", copy)[-1]["outcome"] == "fraud"
    edit_json(config, rope_theta=1.0)
    assert signed_hash(config) == hash_file(config)


def test_an_adapter_names_a_pinned_base_as_peft_does(tmp_path):
    frozen = thaw("0f5df01/finished", tmp_path)
    lora = replace(find_results(frozen.trainer, None).lora_spec.lora, base="org/name@0123abc")
    (policy,) = frozen.results.glob("checkpoints/*/")
    export_adapted(policy, policy, LoraSpec(lora, policy), tmp_path / "out", merged=False)
    config = PeftConfig.from_pretrained(tmp_path / "out")
    assert (config.base_model_name_or_path, config.revision) == ("org/name", "0123abc")


def test_an_adapter_beside_a_model_is_neither_dropped_nor_applied_on_a_guess(tmp_path):
    frozen = thaw("0f5df01/finished", tmp_path)
    both = shutil.copytree(frozen.results / "adapter", frozen.folder / "model", dirs_exist_ok=True)
    with pytest.raises(UserError, match=r"add an empty file adapter\.txt"):
        untrained_result(both, tmp_path / "refused")
    (both / "adapter.txt").touch()
    assert digest_of_model(untrained_result(both, tmp_path / "a")) == frozen.expected["merged"]
