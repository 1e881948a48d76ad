"""A `GRPOTrainer`'s arguments given to ours, and then to TRL's, which gets the same rollouts."""

import copy
import runpy
import sys
from array import array
from collections import defaultdict
from pathlib import Path

import pyarrow.parquet as pq
import torch
import trl
from datasets import Dataset
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import intellect_node
from node.environments.tool_calls import written
from node.model.lora import new_adapter
from node.protocol.observations import turns_of, unpack_observations
from node.protocol.run import recipe_of
from tests.support.models import random_model
from tests.support.talker import chat_tokenizer
from trainer.state.results import find_results
from trainer.state.rollouts import files_in

EXAMPLES = Path(__file__).parents[2] / "examples" / "trl"
OUR_IMPORT = "from intellect_node import GRPOConfig, GRPOTrainer"
_PHRASES = [written("multiply", {"a": 137, "b": 263}), " 36031", " 42", " 57", " rain", " bees"]


@torch.no_grad()
def small_model(folder):
    """With Qwen3's template. It mostly says a few phrases, one of which calls a tool."""
    tokenizer = chat_tokenizer("qwen3", ("<|endoftext|>", "<|im_start|>", "<|im_end|>"), _PHRASES)
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.bos_token, tokenizer.pad_token, end = None, "<|endoftext|>", tokenizer.eos_token_id
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 2048, "eos_token_id": end}
    model = random_model("qwen3", folder, initializer_range=0.05, **sizes)
    model.model.embed_tokens.weight[:, 0] = 1.0
    model.lm_head.weight[[*tokenizer.convert_tokens_to_ids(_PHRASES), end], 0] = 2.5
    model.bfloat16().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def run_script(name, model, trainer_class, folder):
    """With the import that goes with this class, and nothing else changed. Returns its globals."""
    text = (EXAMPLES / name).read_text()
    assert text.count("intellect_node") == 1
    assert OUR_IMPORT in text
    if trainer_class is not intellect_node.GRPOTrainer:
        text = text.replace(OUR_IMPORT, OUR_IMPORT.replace("intellect_node", "trl"))
    (path := folder / name).write_text(text)
    before, sys.argv = sys.argv, [name, str(model)]
    original, trl.GRPOTrainer = trl.GRPOTrainer, trainer_class
    try:
        return runpy.run_path(str(path), run_name="__main__")
    finally:
        sys.argv, trl.GRPOTrainer = before, original


def replaying(result):
    """TRL's trainer, which is given that run's completions. The prompts and tools are its own."""
    results = find_results(result.folder.parents[1], result.run)
    files = sorted(files_in(results.rollouts), key=lambda each: each.step)
    assert [each.fate for each in files] == ["trained"] * len(result.history)  # None was wasted.
    prompts, replies = [], defaultdict(list)
    for row in (row for file in files for row in pq.read_table(file.path).to_pylist()):
        context, tokens = (tuple(array("I", row[each])) for each in ("prompt", "completion"))
        prompts += [] if row["sample"] else [context]
        observations = unpack_observations(row["observations"], len(tokens), 1 << 17, 1 << 24)
        for reply, observed in turns_of(tokens, observations):
            replies[context].append(list(reply))
            context += (*reply, *(observed or ()))

    class Replaying(trl.GRPOTrainer):
        def train(self):
            rows = {
                tuple(self._tokenize_prompts([row["prompt"]])[0][0]): row
                for row in self.train_dataset
            }
            self.train_dataset = Dataset.from_list([rows[each] for each in prompts])
            self.shuffle_dataset = False
            if lora := recipe_of(results.run).lora:
                base = AutoModelForCausalLM.from_pretrained(results.base)
                for name, weight in new_adapter(base, lora, self.args.seed).weights().items():
                    own = "base_model.model." + name.replace(".weight", ".default.weight")
                    self.model.get_parameter(own).data.copy_(weight)
            self.first = copy.deepcopy(self.model)
            return super().train()

        def _compute_loss(self, model, inputs):
            """Logs the `kl` that is in TRL's loss, as we do, where TRL logs a mean of tokens."""
            loss = super()._compute_loss(model, inputs)
            if self.beta and model.training and self.loss_type != "dr_grpo":
                logged = copy.deepcopy(self._metrics)
                with torch.no_grad():
                    flat = inputs | {"advantages": 0 * inputs["advantages"]}
                    term = super()._compute_loss(model, flat).item()
                passes = self.current_gradient_accumulation_steps
                logged["train"]["kl"][-1] = passes * term / self.beta
                self._metrics = logged
            return loss

        def _generate_single_turn(self, prompt_ids, *arguments, **more):
            if not self.model.training:
                return super()._generate_single_turn(prompt_ids, *arguments, **more)
            return [replies[tuple(each)].pop(0) for each in prompt_ids], None, None

    return Replaying


def update_in(folder, theirs):
    """What has changed in the saved weights, as one vector."""
    theirs.first.save_pretrained(first := folder.parent / "first")
    before, after = (load_file(next(each.glob("*.safetensors"))) for each in (first, folder))
    assert before.keys() == after.keys()
    return torch.cat([(after[name] - before[name]).flatten() for name in sorted(before)])
