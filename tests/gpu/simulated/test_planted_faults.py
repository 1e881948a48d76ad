"""Faults that a CPU would not show. Each is put into the code, and must be caught here."""

import importlib
import inspect
import textwrap
from dataclasses import replace
from functools import reduce

import pytest
import torch

from node.engines.replay import measure
from node.model.loading import build_model, empty_model
from node.model.memory.budget import MemoryBudget
from node.model.memory.stream import Stream
from node.protocol.run import Sampling
from tests.support.devices import (
    CPU,
    DEVICE,
    REQUESTS,
    assert_products_are_exact,
    generate,
    judgements,
)
from tests.support.lora import Adapted
from tests.support.simdev import card, kernels

SHORT = Sampling(4, 3, 1.0)


def generating(folder, scratch, precision="bf16"):
    model = build_model(folder, precision, DEVICE)
    assigned = generate(model, REQUESTS[:1], SHORT)
    assert all(each.logprobs for each in measure(model, assigned, 1.0))
    return assigned


def training(folder, scratch):
    ((_, group),) = generate(build_model(folder, "fp32", CPU), REQUESTS[:1], SHORT)
    run = Adapted(folder, scratch, precision="bf16", optimizer_steps=1)
    run.learner.train([replace(group, rewards=(1.0, 0.0, 0.0, 0.5))])
    build_model(run.policy(1), "bf16", DEVICE)


def on_an_old_card(folder, scratch):
    card.properties.major = 7
    generating(folder, scratch)
    training(folder, scratch)


def under_tf32(folder, scratch):
    assert_products_are_exact(folder)


def turning_positions(folder, scratch):
    here, there = (build_model(folder, "fp32", each).model.rotary_emb for each in (DEVICE, CPU))
    assert here.inv_freq.tolist() == there.inv_freq.tolist()


def adapting(folder, scratch):
    generating(Adapted(folder, scratch).policy(1), scratch)


def publishing(folder, scratch):
    ((_, group),) = generate(build_model(folder, "fp32", CPU), REQUESTS[:1], SHORT)
    learner = Adapted(folder, scratch, optimizer_steps=1).learner
    with kernels.slowed():
        learner.publish(scratch / "policy")
        learner.train([replace(group, rewards=(1.0, 0.0, 0.0, 0.5))])
    learner.flush()


def streaming(folder, scratch):
    stream = Stream(
        empty_model(folder, "fp32", CPU).requires_grad_(False), MemoryBudget(DEVICE, None)
    )
    stream.load(folder)
    assigned = generate(build_model(folder, "fp32", CPU), REQUESTS[:1], SHORT)
    with kernels.slowed():
        assert judgements(stream.model, assigned, "fp32") == ["accepted"]


#: By where it goes: the work that meets it, the right text and the wrong one.
FAULTS = {
    "node.model.prefix_tree:Tree.mask": (generating, "mask.to(device, ", 'mask.to("cpu", '),
    "node.model.devices:send": (generating, ".to(device, ", '.to("cpu", '),
    "node.proof.sampling:gumbel": (generating, ", device=seeds.device", ""),
    "node.model.prefill:Pack.spread": (generating, ".to(device)", ""),
    "node.engines.replay:_replay": (generating, "probabilities.cpu()", "probabilities"),
    "node.engines.replay:_replay:empty": (generating, ", device=seed.device", ""),
    "node.model.lora:new_adapter": (
        training,
        "torch.empty(lora.rank, inputs)",
        "torch.empty(lora.rank, inputs, device=model.device)",
    ),
    "node.compute.backward:Backward._accumulate": (
        training,
        ", device=self._weights[0].device",
        "",
    ),
    "node.model.weights:load_adapter": (adapting, ", device=model.device", ""),
    "node.model.loading:empty_model": (
        turning_positions,
        'device if device.type == "meta" else _CPU',
        "device",
    ),
}
FAULTS |= {
    "cuda": {
        "node.model.devices:pin_numerics": (
            under_tf32,
            "torch.backends.cuda.matmul.allow_tf32 = False",
            "pass",
        ),
        "node.model.memory.needs:cache_type": (on_an_old_card, "lacks_bf16(device)", "False"),
        "node.model.attention:_fused": (on_an_old_card, "lacks_bf16(value.device)", "False"),
    },
    "mps": {
        "node.model.devices:send:waits": (generating, 'device.type == "cuda"', "True"),
        "trainer.learner.learner:Learner.publish": (publishing, "not allows_threads", "not "),
        "node.model.memory.stream:Stream._fetch": (streaming, "not allows_threads", "not "),
    },
}[card.KIND]


@pytest.fixture(autouse=True)
def _as_before(monkeypatch):
    monkeypatch.setattr(card.properties, "major", card.properties.major)
    yield
    torch.backends.cuda.matmul.allow_tf32 = False


def run(work, folder, scratch):
    work(folder, scratch)
    assert not card.hazards


@pytest.mark.parametrize("work", dict.fromkeys(work for work, _, _ in FAULTS.values()))
def test_the_code_as_it_is_passes(work, folder_of, tmp_path):
    run(work, folder_of("qwen2"), tmp_path)


@pytest.mark.parametrize("place", FAULTS)
def test_a_planted_fault_is_caught(place, folder_of, tmp_path, monkeypatch):
    work, right, wrong = FAULTS[place]
    name, path, *_ = place.split(":")
    module = importlib.import_module(name)
    function = inspect.unwrap(reduce(getattr, path.split("."), module))
    source = textwrap.dedent(inspect.getsource(function))
    assert right in source
    scope = {}
    exec(source.replace(right, wrong), vars(module), scope)
    monkeypatch.setattr(function, "__code__", inspect.unwrap(scope[function.__name__]).__code__)
    with pytest.raises((RuntimeError, TypeError, AssertionError)):
        run(work, folder_of("qwen2"), tmp_path)
    card.reset()
