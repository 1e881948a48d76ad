"""A real model's perplexity in our 4 bits, beside 16 bits and bitsandbytes' NF4.

    .venv/bin/python benchmarks/perplexity.py GSM8K.jsonl [--model NAME]

The text is GSM8K's questions with their worked answers, in 32 stretches of 512 tokens. Each way
quantises the same layers, and computes in fp32 on the expanded weights. NF4 has its usual blocks of
64 with a scale in fp32, which takes 4.5 bits a weight, as ours does.
"""

import argparse
import json
import math
from pathlib import Path

import smoke
import torch
from huggingface_hub import constants
from transformers import AutoTokenizer

from node.model import int4
from node.model.download import find_model
from node.model.loading import build_model, empty_model, quantisable
from node.model.prefill import Sample, prefill

STRETCHES, TOKENS = smoke.pick((32, 512), (2, 32))


def in_int4(weight: torch.Tensor) -> torch.Tensor:
    return int4.expand(*int4.quantise(weight))


def in_nf4(weight: torch.Tensor) -> torch.Tensor:
    constants.HF_HUB_OFFLINE = True  # It would ask the hub for a kernel.
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    return dequantize_4bit(*quantize_4bit(weight, blocksize=64, quant_type="nf4"))


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("tasks", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args([smoke.gsm8k()] if smoke.IS_ON else None)
    folder = find_model(arguments.model)
    rows = map(json.loads, arguments.tasks.read_text().splitlines())
    text = "\n\n".join(f"{row['question']}\n{row['answer']}" for row in rows)
    tokens = AutoTokenizer.from_pretrained(folder)(text)["input_ids"]
    stretches = [tuple(tokens[n * TOKENS :][:TOKENS]) for n in range(STRETCHES)]
    samples = [Sample(each[:1], each[1:]) for each in stretches]
    layers = quantisable(empty_model(folder, "fp32", torch.device("meta")))
    ways = {"16 bits": torch.clone, "int4": in_int4}
    if smoke.has("bitsandbytes"):
        ways["NF4"] = in_nf4
    for name, rounded in ways.items():
        model = build_model(folder, "fp32", torch.device("cpu"))
        for layer in map(model.get_submodule, layers):
            layer.weight.copy_(rounded(layer.weight.data))
        logprobs = torch.cat([part.scores(model, 1.0)[0] for part in prefill(model, samples)])
        print(f"{name}: {math.exp(-logprobs.mean()):.3f}", flush=True)


if __name__ == "__main__":
    main()
