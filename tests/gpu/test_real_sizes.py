"""Random weights in the shapes of a real model. Speeds are reported, and never asserted."""

import gc
import random
import time

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from node.engines.choice import installed_vllm
from node.engines.interface import Request
from node.engines.torch.engine import TorchEngine
from node.engines.vllm.engine import VllmEngine
from node.model.loading import build_model
from node.proof.thresholds import CHECKS, PROFILES, limit
from node.protocol.run import Sampling
from node.runtime.child import Child
from tests.support.devices import DEVICE, IS_REAL_GPU, as_assigned, findings, judgements
from tests.support.outlines import outline

MODEL = "deepseek-ai/DeepSeek-R1-Distill-Qwen-1.5B"
PROMPT = 100
TOKENS = 256
GROUP = 8

pytestmark = pytest.mark.skipif(not IS_REAL_GPU, reason="a model of this size needs a real GPU")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = outline(MODEL, tmp_path_factory.mktemp("real"))
    torch.manual_seed(0)
    with DEVICE:
        config = AutoConfig.from_pretrained(folder)
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return folder


@pytest.fixture(autouse=True)
def _emptied():
    gc.collect()
    torch.get_device_module(DEVICE).empty_cache()


def requests_for(samples):
    rng = random.Random(0)
    return [
        Request(tuple(rng.choices(range(9999), k=PROMPT)), tuple(range(first, first + GROUP)))
        for first in range(0, samples, GROUP)
    ]


def speed_of(generate, samples):
    """Tokens a second, after a short run to warm up. With it comes what `generate` returns."""
    generate(requests_for(samples), Sampling(GROUP, 4, 1.0))
    started = time.perf_counter()
    made = generate(requests_for(samples), Sampling(GROUP, TOKENS, 1.0))
    return samples * TOKENS / (time.perf_counter() - started), made


def speed_of_transformers(folder, samples):
    stock = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float16).to(DEVICE)

    def generate(requests, sampling):
        rows = torch.tensor([r.prompt for r in requests for _ in r.seeds], device=DEVICE)
        options = {"do_sample": True, "top_k": 0, "attention_mask": torch.ones_like(rows)}
        return stock.generate(rows, max_new_tokens=sampling.max_tokens, **options).cpu()

    return speed_of(generate, samples)[0]


@pytest.mark.parametrize("samples", [16, 256])
def test_what_the_engine_makes_at_full_speed_is_accepted(samples, folder, record_property):
    model = build_model(folder, "fp16", DEVICE)
    engine = TorchEngine(model)
    ours, made = speed_of(engine.generate, samples)
    assigned = as_assigned(requests_for(samples), made)
    assert set(judgements(model, assigned, "fp16")) == {"accepted"}
    assert engine.graphs.is_in_use
    del model, engine
    theirs = speed_of_transformers(folder, samples)
    record_property(
        f"Tokens a second: 1.5B in fp16, {samples} samples of {TOKENS}",
        f"{ours:.0f}, which is {ours / theirs:.1f} times transformers.generate's {theirs:.0f}",
    )


@pytest.mark.skipif(not installed_vllm(), reason="vLLM is not installed")
def test_what_vllm_makes_at_full_speed_is_accepted(folder, record_property):
    with Child(VllmEngine, folder, "fp16", PROMPT + TOKENS) as child:
        for samples in (256, 16):
            speed, made = speed_of(child.remote.generate, samples)
            name = f"Tokens a second: 1.5B in fp16, {samples} samples of {TOKENS}, in vLLM"
            record_property(name, f"{speed:.0f}")
    assigned = as_assigned(requests_for(16), made)
    assert set(judgements(build_model(folder, "fp16", DEVICE), assigned, "fp16")) == {"accepted"}


@pytest.mark.parametrize(("precision", "length"), [("fp16", 4000), ("bf16", 1000)])
def test_a_long_honest_group_is_accepted(precision, length, folder, record_property):
    model = build_model(folder, precision, DEVICE)
    requests = requests_for(GROUP)
    made = TorchEngine(model).generate(requests, Sampling(GROUP, length, 1.0))
    (found,) = findings(model, as_assigned(requests, made), precision)
    shares = {
        name: found.statistics[name] / limit(PROFILES[precision], "noise", name, GROUP * length)
        for name in CHECKS
    }
    nearest = max(shares, key=shares.get)
    record_property(
        f"Honest group: 1.5B in {precision}, {GROUP} samples of {length}",
        f"at most {shares[nearest]:.2f} of a limit ({nearest})",
    )
    assert found.judgement == "accepted", found


@pytest.mark.only_on("cuda")
def test_the_engine_survives_another_program_that_fills_the_card(folder):
    model = build_model(folder, "fp16", DEVICE)
    engine = TorchEngine(model)
    sampling = Sampling(GROUP, 40, 1.0)
    before = engine.capacity(sampling, PROMPT)
    other = torch.empty(
        torch.cuda.mem_get_info()[0] - 600_000_000, dtype=torch.uint8, device=DEVICE
    )
    requests = requests_for(256)
    made = engine.generate(requests, sampling)
    del other
    assert engine.capacity(sampling, PROMPT) < before
    assert set(judgements(model, as_assigned(requests, made), "fp16")) == {"accepted"}
