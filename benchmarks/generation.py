"""The torch engine's speed beside vLLM and `transformers.generate`, and what its proofs cost.

    PYTHONPATH=. python benchmarks/generation.py TRAIN.jsonl

It needs an environment with a build of vLLM for this device. That of `make test-vllm` will not do,
since its kernels are stand-ins. `--peers transformers` does without.

TRAIN.jsonl is GSM8K's training file. Each side makes groups of 8 answers of 256 tokens with
SmolLM2-135M-Instruct, in a process of its own, and the sides take turns. No answer ends early.
Ours runs with the settings of a worker's compute process, and makes its proofs. The peers run with
the same allocator, with threads that spin as long as they like, and with their own samplers.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path
from unittest.mock import patch

import smoke

from node.runtime.child import ENVIRONMENT, SPINNING
from trainer.cli.template import DEFAULT_MODEL

GROUP_SIZE = 8


def prompts_from(folder, path, count):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    questions = [json.loads(line)["question"] for line in path.read_text().splitlines()[:count]]
    chats = [[{"role": "user", "content": each}] for each in questions]
    return tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]


def work_for(prompts, tokens):
    from node.engines.interface import Request
    from node.protocol.run import Sampling

    requests = [
        Request(tuple(prompt), tuple(range(n * GROUP_SIZE, (n + 1) * GROUP_SIZE)))
        for n, prompt in enumerate(prompts)
    ]
    return requests, Sampling(GROUP_SIZE, tokens, 1.0)


@cache
def ours(folder, precision):
    from node.engines.torch.engine import TorchEngine
    from node.model.loading import build_model

    engine = TorchEngine(build_model(folder, precision))
    return lambda prompts, tokens: engine.generate(*work_for(prompts, tokens))


@cache
def transformers(folder, precision):
    import torch
    from transformers import AutoModelForCausalLM

    from node.model.loading import DTYPES

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=DTYPES[precision])

    def generate(prompts, tokens):
        longest = max(map(len, prompts))
        padded = torch.tensor([[-1] * (longest - len(each)) + each for each in prompts])
        options = {
            "do_sample": True,
            "top_k": 0,
            "num_return_sequences": GROUP_SIZE,
            "attention_mask": padded >= 0,
            "eos_token_id": None,
        }
        made = model.generate(padded.clamp(min=0), max_new_tokens=tokens, **options)
        assert made.shape == (len(prompts) * GROUP_SIZE, longest + tokens)

    return generate


@cache
def vllm(folder, precision, eager=True):
    import torch

    from node.engines.vllm.engine import set_environment
    from node.model.loading import DTYPES

    on_cpu = not torch.accelerator.is_available()
    set_environment(on_cpu)
    from vllm import LLM, SamplingParams

    memory = {"kv_cache_memory_bytes": 2 << 30} if on_cpu else {"gpu_memory_utilization": 0.3}
    options = {"max_model_len": 1024, "enforce_eager": eager, "skip_tokenizer_init": True}
    llm = LLM(str(folder), dtype=DTYPES[precision], **options, **memory)

    def generate(prompts, tokens):
        llm.reset_prefix_cache()
        options = SamplingParams(n=GROUP_SIZE, max_tokens=tokens, ignore_eos=True, detokenize=False)
        made = llm.generate(
            [{"prompt_token_ids": each} for each in prompts], options, use_tqdm=False
        )
        assert {len(each.token_ids) for group in made for each in group.outputs} == {tokens}

    return generate


def vllm_compiled(folder, precision):
    """It needs a C++ compiler."""
    return vllm(folder, precision, eager=False)


def seconds_of(side, folder, precision, prompts, tokens):
    generate = side(folder, precision)
    started = time.perf_counter()
    generate(prompts, tokens)
    return time.perf_counter() - started


def cost_of_proofs(folder, precision, prompts, tokens):
    """Two engines draw the same tokens, a step each in turn, and one of them proves nothing."""
    from node.engines.torch import proving
    from node.engines.torch.engine import TorchEngine
    from node.model.loading import build_model

    model = build_model(folder, precision)
    requests, sampling = work_for(prompts, tokens)
    engines = [TorchEngine(model) for _ in range(2)]
    seconds = [0.0, 0.0]
    provers = (proving.prove_chunks, lambda chunks: None)
    for engine in engines:
        engine.generate(*work_for(prompts, 2))
        for ticket, request in enumerate(requests):
            engine.add(ticket, request, sampling)
    for step in range(tokens):
        # The steps that end a proof's chunk must take turns at going first too.
        first = (step // 32 + step) % 2
        for side in (first, 1 - first):
            with patch.object(proving, "prove_chunks", provers[side]):
                started = time.perf_counter()
                engines[side].advance()
                seconds[side] += time.perf_counter() - started
    return seconds[0] / seconds[1] - 1


def start(environment, side, folder, precision, prompts):
    """A side's own process, warmed up."""
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    with patch.dict(os.environ, environment | dict(os.environ)):
        pool.submit(seconds_of, side, folder, precision, prompts, 8).result()
    return pool


def smoke_arguments():
    peers = ["vllm", "transformers"] if smoke.has("vllm") else ["transformers"]
    return [smoke.gsm8k(), "--groups=2", "--tokens=8", "--rounds=1", "--peers", *peers]


def main():
    from node.model.download import find_model

    peers = {each.__name__: each for each in (vllm, vllm_compiled, transformers)}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("tasks", type=Path)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--peers", nargs="*", choices=peers, default=list(peers))
    parser.add_argument("--precision", choices=["fp32", "bf16", "fp16"], default="fp32")
    parser.add_argument("--groups", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args(smoke_arguments() if smoke.IS_ON else None)
    folder = find_model(given.model)
    precision, tokens = given.precision, given.tokens
    prompts = prompts_from(folder, given.tasks, given.groups)
    malloc = {name: value for name, value in SPINNING.items() if name.startswith("MALLOC")}
    sides = {ours: ENVIRONMENT | SPINNING} | {peers[name]: malloc for name in given.peers}
    pools = {
        side: start(environment, side, folder, precision, prompts)
        for side, environment in sides.items()
    }
    times = {side: [] for side in sides}
    for _ in range(given.rounds):
        for side, pool in pools.items():
            timing = pool.submit(seconds_of, side, folder, precision, prompts, tokens)
            times[side].append(timing.result())
    for side, seconds in times.items():
        speed = given.groups * GROUP_SIZE * tokens / statistics.median(seconds)
        ratios = sorted(theirs / own for own, theirs in zip(times[ours], seconds, strict=True))
        line = f"{side.__name__}: {speed:.0f} tokens a second"
        if side is not ours:
            line += f"; ours is {statistics.median(ratios):.2f} times as fast"
            line += f" ({ratios[0]:.2f} to {ratios[-1]:.2f})"
        print(line)
    cost = pools[ours].submit(cost_of_proofs, folder, precision, prompts, tokens).result()
    print(f"proofs add {cost:.1%}")
    for pool in pools.values():
        pool.shutdown()


if __name__ == "__main__":
    main()
