"""One script that goes on from its own adapter, evaluates, resumes, and pushes its result."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard
from peft import PeftModel
from safetensors.torch import load, load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.hub import COMMIT, open_hub

SCRIPT = """
import json
from datasets import Dataset
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM
from intellect_node import GRPOConfig, GRPOTrainer

base = AutoModelForCausalLM.from_pretrained("maker/small")
lora = LoraConfig(r=2, init_lora_weights=False, task_type="CAUSAL_LM")
get_peft_model(base, lora).save_pretrained("first")
model = AutoPeftModelForCausalLM.from_pretrained("first", is_trainable=True)
seen = []

def length(completions, number, **_):
    seen.append(number[0])
    return [len(each) for each in completions]

rows = Dataset.from_list([{"prompt": f"{n}:", "number": n} for n in range(6)])
args = GRPOConfig(
    "out", num_train_epochs=1, num_generations=4, max_completion_length=6, beta=0.1, bf16=False,
    learning_rate=1e-4, logging_steps=1, eval_strategy="steps", eval_steps=2, save_steps=2,
    generation_kwargs={"stop_strings": ["bees"]}, hub_model_id="maker/mine", hub_private_repo=True,
)
trainer = GRPOTrainer(model, length, args, rows, [{"prompt": "9:", "number": 9}])
first = trainer.train()
trained = [each for each in seen[1:] if each != 9]
args.num_train_epochs, args.push_to_hub = 2, True
second = trainer.train(resume_from_checkpoint="out/checkpoint-3")
found = {"trained": trained, "steps": [first.global_step, second.global_step]}
json.dump(found | {"log": trainer.state.log_history}, open("found.json", "w"))
"""


@pytest.mark.slow
def test_from_an_adapter_on_the_hub_and_back_to_it(model, tmp_path):
    with open_hub({"small": {path.name: path.read_bytes() for path in model.iterdir()}}) as hub:
        settings = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "cache"), "HF_TOKEN": "none"}
        settings |= {"HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_XET": "1"}
        subprocess.run([sys.executable, "-c", SCRIPT], env=os.environ | settings, check=True)
    found = json.loads(Path("found.json").read_text())
    assert (sorted(found["trained"]), found["steps"]) == ([*range(6)], [3, 6])
    steps = [each for each in found["log"] if "loss" in each]
    assert [each["step"] for each in steps] == [1, 2, 3, 4, 5, 6]
    assert steps[0]["kl"] == pytest.approx(0, abs=1e-9)  # The reference is the first adapter.
    assert {each["step"] for each in found["log"] if "eval_rewards/length/mean" in each} == {4, 6}
    assert sorted(path.name for path in Path("out").iterdir()) == [
        f"checkpoint-{n}" for n in (2, 3, 4, 6)
    ]

    pushed = hub.repositories["mine"]
    assert hub.created[0].get("private") or hub.created[0].get("visibility") == "private"
    config = json.loads(pushed["adapter_config.json"])
    assert (config["base_model_name_or_path"], config["revision"]) == ("maker/small", COMMIT)
    assert not any(str(tmp_path).encode() in each for each in pushed.values())
    card = ModelCard(pushed["README.md"].decode())
    assert (card.data.base_model, card.data.library_name) == ("maker/small", "peft")
    for part in ("6 tasks", "`length` (weight 1)", "kl_coefficient = 0.1", "| 6 |", "`local-1`"):
        assert part in card.text
    first, last = (
        load_file("first/adapter_model.safetensors"),
        load(pushed["adapter_model.safetensors"]),
    )
    assert all(0 < (last[name] - each).abs().max() < 1e-3 for name, each in first.items())
    assert AutoTokenizer.from_pretrained("out/checkpoint-6").chat_template
    adapted = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(model), "out/checkpoint-6"
    )
    assert adapted(torch.tensor([[1]])).logits.isfinite().all()
