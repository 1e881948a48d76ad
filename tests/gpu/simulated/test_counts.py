"""What a decode step asks of a device. Launches and waits bound a real one's speed."""

import random
from collections import Counter
from itertools import count

import pytest
import torch
from transformers import AutoModelForCausalLM

from node.engines.interface import Request
from node.engines.replay import measure
from node.engines.torch.cuda import CudaDecoder
from node.engines.torch.engine import TorchEngine
from node.engines.torch.paged import PagedDecoder
from node.model.loading import build_model
from node.protocol.run import Sampling
from tests.support.devices import DEVICE, generate
from tests.support.lora import Adapted
from tests.support.models import random_model
from tests.support.simdev import card

# Qwen2.5-1.5B's layers and heads, as narrow as the kernel takes them.
SHAPE = {"width": 96, "num_attention_heads": 12, "intermediate_size": 16, "vocab_size": 1000}
LAYERS = 28


def requests_of(samples):
    rng = random.Random(0)
    for first in range(0, samples, 8):
        prompt = tuple(rng.choices(range(99, 999), k=rng.randrange(3, 9)))
        yield Request(prompt, tuple(range(first, first + 8)))


def watch(monkeypatch, owner, method):
    """Returns a list that gets the ops and the shapes of each call of this method."""
    real = getattr(owner, method)
    calls = []

    def watched(*arguments):
        card.shapes.clear()
        result = real(*arguments)
        calls.append(frozenset(card.shapes))
        return result

    monkeypatch.setattr(owner, method, watched)
    return calls


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deep")
    random_model("qwen2", folder, num_hidden_layers=LAYERS, **SHAPE)
    return folder


@pytest.fixture(scope="module")
def kernels_of_transformers(deep):
    stock = AutoModelForCausalLM.from_pretrained(deep, dtype=torch.float16).to(DEVICE)
    rows = torch.ones(2, 4, dtype=torch.int64, device=DEVICE)
    totals = []
    for tokens in (2, 4):
        card.reset()
        stock.generate(rows, attention_mask=rows, max_new_tokens=tokens, do_sample=True, top_k=0)
        totals.append(card.launches.total())
    return (totals[1] - totals[0]) / 2


@pytest.mark.only_on("cuda")
@pytest.mark.parametrize(("samples", "stops"), [(16, 0), (256, 0), (16, 50), (256, 10)])
def test_a_plain_step_launches_no_more_than_transformers_and_seldom_waits(
    samples, stops, deep, kernels_of_transformers, monkeypatch, record_property
):
    engine = TorchEngine(build_model(deep, "fp16", DEVICE))
    engine.graphs.is_in_use = False
    for ticket, request in enumerate(requests_of(samples)):
        engine.add(ticket, request, Sampling(8, 512, 1.0, stop=frozenset(range(stops))))
    engine.advance()
    before = len(engine._running)
    steps = watch(monkeypatch, CudaDecoder, "_step")
    card.reset()
    for _ in range(2):
        engine.advance()
    assert (len(engine._running) < before) == bool(stops)
    kernels = card.launches.total() / len(steps)
    waits = card.waits.total() / len(steps)
    record_property(
        f"A plain step of {LAYERS} layers: {samples} samples, {'some' if stops else 'none'} ending",
        f"{kernels:.0f} kernels and {waits} waits; transformers.generate launches "
        f"{kernels_of_transformers:.0f}",
    )
    assert kernels <= kernels_of_transformers
    assert waits <= 2


@pytest.fixture(params=["plain", "with an adapter", "in 4 bits with an adapter"])
def policy(request, folder_of, tmp_path):
    if request.param == "plain":
        return folder_of("qwen2")
    return Adapted(folder_of("qwen2"), tmp_path, in_int4="4 bits" in request.param).policy(1)


@pytest.mark.only_on("cuda")
def test_eight_plain_steps_wait_twice(policy):
    engine = TorchEngine(build_model(policy, "fp16", DEVICE))
    engine.graphs.is_in_use = False
    engine.add(0, Request((9, 10), (1, 2)), Sampling(2, 99, 1.0))
    engine.advance()
    card.reset()
    engine.advance()
    assert (len(engine._running[0][0].tokens), card.waits.total()) == (9, 2)


@pytest.mark.only_on("cuda")
def test_with_its_graph_a_step_is_a_few_launches(policy):
    engine = TorchEngine(build_model(policy, "fp16", DEVICE))
    engine.add(0, Request((9, 10), (1, 2)), Sampling(2, 99, 1.0))
    for _ in range(2):
        engine.advance()
    card.reset()
    engine.advance()
    assert card.launches["graph"] == 8
    assert card.launches.total() <= 6 * 8
    assert card.waits.total() == 2


def test_a_whole_generation_meets_few_shapes(tmp_path, monkeypatch, record_property):
    random_model("qwen2", tmp_path, num_hidden_layers=1, **SHAPE)
    engine = TorchEngine(build_model(tmp_path, "fp16", DEVICE))
    engine.graphs.is_in_use = False
    owner, method = (CudaDecoder, "_step") if DEVICE.type == "cuda" else (PagedDecoder, "step")
    steps = watch(monkeypatch, owner, method)
    made = engine.generate(list(requests_of(256)), Sampling(8, 160, 1.0, stop=frozenset(range(20))))
    assert len({len(each.tokens) for group in made for each in group}) > 64
    # Copies that move a fork's or an ended row's pages are no part of the model's pass.
    passes = {
        frozenset(e for e in step if "index" not in e[0] and "copy" not in e[0]) for step in steps
    }
    record_property("Shapes of a step: 256 samples that end apart", len(passes))
    assert len(passes) <= 64


@pytest.mark.only_on("mps")
def test_the_graphs_of_a_validators_shapes_do_not_pile_up(folder_of, monkeypatch):
    monkeypatch.setattr("node.model.devices._passes", count(1))
    monkeypatch.setattr("node.model.devices._PASSES_KEPT", 2)
    model = build_model(folder_of("qwen2"), "fp32", DEVICE)
    kept = []
    for length in range(3, 11):
        assigned = generate(model, [Request((9,) * length, (1,))], Sampling(1, 1, 1.0))
        measure(model, assigned, 1.0)
        kept.append(len(card.shapes))
    assert max(kept) < 1.5 * kept[0]


@pytest.mark.only_on("cuda")
def test_no_expert_is_copied_for_each_token(folder_of):
    model = build_model(folder_of("qwen3_moe"), "fp16", DEVICE)
    experts = model.model.layers[0].mlp.experts.gate_up_proj.shape
    generate(model, sampling=Sampling(4, 2, 1.0))
    used_by = Counter(op for op, *shapes in card.shapes if experts in shapes)
    assert "index" not in used_by
    assert card.launches["_grouped_mm"]
