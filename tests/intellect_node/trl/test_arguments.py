"""What `GRPOTrainer` makes of its arguments, before anything runs."""

import dataclasses
from pathlib import Path

import pytest
import torch
from peft import IA3Config, LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, get_scheduler

from intellect_node import Error, GRPOConfig, GRPOTrainer
from intellect_node._api import _plain
from intellect_node._trl import fields
from intellect_node._trl.models import StartingPoint
from intellect_node._trl.rewards import weighted_functions
from intellect_node._trl.settings import Clock, config_of
from tests.support.models import random_model
from trainer.config_loading import config_from
from trainer.learner.schedule import learning_rate

ROOT = Path(__file__).parents[3]


def args_with(**settings):
    return GRPOConfig("out", **{"use_cpu": True} | settings)


def translated(rows=100, has_friends=False, **settings):
    table = config_of(Clock(args_with(**settings), rows), False, False, has_friends)
    table["tasks"]["source"] = "tiny"
    return config_from(_plain(table | {"model": "tiny"}), Path("config"))


def test_every_field_of_the_installed_config_is_classed_once():
    classed = [*fields.HONOURED, *fields.NO_BEARING, *fields.REFUSED]
    assert sorted(classed) == sorted(each.name for each in dataclasses.fields(GRPOConfig))


def test_every_field_that_is_honoured_is_read():
    folder = ROOT / "intellect_node" / "_trl"
    source = "".join(path.read_text() for path in folder.glob("*.py") if path.stem != "fields")
    # TRL works these into others, `get_warmup_steps` reads one, and `Clock.every` the rest.
    elsewhere = {"per_device_train_batch_size", "vllm_importance_sampling_cap", "warmup_steps"}
    elsewhere |= {f"{a}_{b}" for a in ("logging", "eval", "save") for b in ("strategy", "steps")}
    unread = {n for n in fields.HONOURED if f"args.{n}" not in source and f'"{n}"' not in source}
    assert unread <= elsewhere


@pytest.mark.parametrize("name", fields.REFUSED)
def test_a_refused_field_is_named_once_it_is_set(name):
    args = args_with()
    GRPOTrainer("model", len, args)
    setattr(args, name, "set")
    with pytest.raises(Error, match=f"\n  {name}='set': "):
        GRPOTrainer("model", len, args)


@pytest.mark.parametrize(
    "settings",
    [
        {"loss_type": "sapo"},
        {"importance_sampling_level": "sequence"},
        {"entropy_coef": 0.1, "loss_type": "grpo"},
        {"lr_scheduler_type": "polynomial"},
        {"lr_scheduler_kwargs": {"num_cycles": 2}},
        {"optim": "adamw_8bit"},
        {"steps_per_generation": 3, "gradient_accumulation_steps": 2},
        {"max_steps": 3, "steps_per_generation": 2},
        {"generation_kwargs": {"num_beams": 2}},
        {"report_to": "tensorboard"},
        {"data_seed": 1},
        {"model_init_kwargs": {"rope_theta": 5}},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_so_is_a_value_that_cannot_be_honoured(settings):
    with pytest.raises(Error, match=f"\n  {next(iter(settings))}"):
        GRPOTrainer("model", len, args_with(**settings))


def test_all_other_arguments_that_cannot_be_honoured_are_named_together():
    lora = LoraConfig(lora_dropout=0.05, use_dora=True, target_modules=".*proj")
    with pytest.raises(Error) as refusal:
        GRPOTrainer("model", len, args_with(), peft_config=lora, callbacks=[print], eval_dataset={})
    for name in ("lora_dropout", "use_dora", "target_modules", "callbacks", "eval_dataset"):
        assert name in str(refusal.value)
    with pytest.raises(Error, match="must be a LoraConfig"):
        GRPOTrainer("model", len, args_with(), peft_config=IA3Config())
    GRPOTrainer(
        "model", len, args_with(disable_dropout=True), peft_config=LoraConfig(lora_dropout=0.1)
    )


def test_the_defaults_are_trls():
    config = translated()
    rules = config.training
    assert (config.steps, rules.groups_per_step, config.sampling.group_size) == (300, 1, 8)
    assert (config.sampling.max_tokens, config.precision, config.task_order) == (
        512,
        "bf16",
        "shuffled",
    )
    assert (rules.learning_rate, rules.warmup_steps, rules.schedule) == (1e-6, 0, "linear")
    assert (rules.max_grad_norm, rules.betas) == (1.0, (0.9, 0.999))
    assert (rules.loss, rules.clip_low, rules.clip_high, rules.ratio_cap) == ("dapo", 0.2, 0.2, 1e6)
    assert (rules.kl_coefficient, rules.entropy_coefficient, rules.online_filter) == (0, 0, False)
    assert (rules.staleness_limit, rules.ratio, config.tasks.held_out) == (0, "step", 0)
    with_friends = translated(has_friends=True).training
    assert (with_friends.async_level, with_friends.ratio) == (2, "sampler")


@pytest.mark.parametrize(
    ("kind", "more"),
    [
        ("linear", None),
        ("cosine", None),
        ("constant", None),
        ("constant_with_warmup", None),
        ("cosine_with_min_lr", {"min_lr": 0.2}),
        ("cosine_with_min_lr", {"min_lr_rate": 0.3}),
    ],
)
def test_each_updates_rate_is_that_of_transformers(kind, more):
    schedule = {"lr_scheduler_type": kind, "lr_scheduler_kwargs": more, "warmup_steps": 0.17}
    config = translated(max_steps=20, steps_per_generation=2, learning_rate=1.0, **schedule)
    optimizer = torch.optim.SGD([torch.ones(1)], 1.0)
    (theirs,) = get_scheduler(kind, optimizer, 4, 20, more).lr_lambdas
    rates = [learning_rate(config.training, number + 1, config.steps) for number in range(20)]
    assert rates == pytest.approx([*map(theirs, range(20))])


def keys_of(model, folder, tokenizer=None, lora=None):
    return StartingPoint(model, tokenizer, lora, None, args_with()).keys(folder)


def test_a_model_in_memory_goes_by_its_name_until_it_is_changed(model, tmp_path):
    loaded, tokenizer = (
        AutoModelForCausalLM.from_pretrained(model),
        AutoTokenizer.from_pretrained(model),
    )
    tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token, "left"
    assert keys_of(loaded, tmp_path, tokenizer) == {"model": str(model), "quantization": None}
    adapted = get_peft_model(loaded, LoraConfig(r=2))
    keys = keys_of(adapted, tmp_path)
    assert (keys["model"], keys["lora"]) == (str(model), {"adapter": str(tmp_path / "adapter")})
    loaded.model.norm.weight.data += 1
    written = AutoModelForCausalLM.from_pretrained(keys_of(adapted, tmp_path)["model"])
    assert written.name_or_path != str(model)
    assert written.model.norm.weight.equal(loaded.model.norm.weight)
    assert written.model.layers[0].self_attn.q_proj.weight.equal(
        loaded.model.layers[0].self_attn.q_proj.weight
    )


def test_a_tokenizers_own_template_and_its_own_end_both_count(model, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.chat_template = "{{ messages[0].content }}"
    assert keys_of(str(model), tmp_path, tokenizer)["chat_template"] == tokenizer.chat_template
    tokenizer.eos_token = "<|endoftext|>"
    folder = keys_of(str(model), tmp_path, tokenizer)["model"]
    assert AutoTokenizer.from_pretrained(folder).eos_token == "<|endoftext|>"
    assert Path(folder, "model.safetensors").resolve() == model / "model.safetensors"


def test_an_adapter_has_pefts_defaults(model, tmp_path):
    found = keys_of(str(model), tmp_path, lora=LoraConfig(r=16, use_rslora=True))["lora"]
    assert found == {"rank": 16, "alpha": 32, "targets": ["q_proj", "v_proj"]}


def test_a_reward_model_scores_the_whole_exchange(model, tmp_path):
    from transformers import AutoModelForSequenceClassification

    tokenizer = AutoTokenizer.from_pretrained(model)
    sizes = {"vocab_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id}
    random_model("llama", tmp_path / "judge", **sizes)
    judge = AutoModelForSequenceClassification.from_pretrained(tmp_path / "judge", num_labels=1)
    ((function, weight),) = weighted_functions(
        judge, tokenizer, args_with(reward_weights=[2])
    ).items()
    expected = judge(**tokenizer("1 + 1 = 2", return_tensors="pt")).logits.item()
    assert (function.__name__, weight) == ("judge", 2)
    assert function(["1 + 1 ="], [" 2"]) == [pytest.approx(expected)]
