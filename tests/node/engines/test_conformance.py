"""The conformance suite of engines. `make test-vllm` runs the same tests on real vLLM."""

import dataclasses
import os
from types import SimpleNamespace

import pytest
import torch
from msgspec.structs import replace

from node.engines.interface import Request
from node.engines.replay import measure
from node.engines.vllm.engine import VllmEngine
from node.model.loading import build_model
from node.proof.checks import check_form
from node.proof.logprobs import unpack_logprobs
from node.proof.rollouts import Group
from node.proof.thresholds import PROFILES, judge
from node.protocol.run import CandidateRule, Sampling
from node.protocol.tasks import Assignment, Task
from node.runtime.child import Child
from tests.support import cramped_vllm
from tests.support.devices import as_assigned, as_letters, with_stop_strings
from tests.support.episodes import assert_plain_episodes, respond
from tests.support.in_process import child_in_process
from tests.support.lora import Adapted
from tests.support.models import random_model, torch_engine

SAMPLING = Sampling(4, 70, 1.0, stop=frozenset(range(8)))
REQUESTS = [
    Request((9, 10, 11), (1, 2, 3, 4)),
    Request(tuple(range(10, 290)), (5, 6, (1 << 63) - 1)),
    Request((20,), (7, 7, 8)),
]
# The architecture of each, and whether its head is tied.
MODELS = {
    "torch": ("llama", True),
    "torch-untied": ("qwen2", False),
    "vllm": ("llama", True),
    "vllm-cramped": ("qwen2", False),
}


def start(name, folder, precision="fp32"):
    """vLLM takes over the process that it starts in, so it gets a child."""
    if name == "vllm":
        return Child(VllmEngine, folder, precision, 640)
    if name == "vllm-cramped":  # Too small a budget for one prompt, and too few blocks for a batch.
        return Child(cramped_vllm.start, folder, precision, 640)
    return child_in_process(torch_engine, folder, precision)


@pytest.fixture(
    scope="module",
    params=[
        "torch",
        "torch-untied",
        pytest.param("vllm", marks=pytest.mark.vllm),
        pytest.param("vllm-cramped", marks=pytest.mark.vllm),
    ],
)
def started(request, tmp_path_factory):
    architecture, tied = MODELS[request.param]
    first, second = (tmp_path_factory.mktemp("model") for _ in range(2))
    for seed, folder in enumerate((first, second)):
        model = random_model(architecture, folder, seed, width=128, tie_word_embeddings=tied)
        model.bfloat16().save_pretrained(folder)
    with start(request.param, first) as child:
        yield SimpleNamespace(engine=child.remote, first=first, second=second)


@pytest.fixture
def rig(started):
    started.engine.load(started.first)
    return started


def judgements(folder, results, sampling=SAMPLING, precision="fp32"):
    assigned = [
        (Assignment(0, 0, Task(r.prompt, ""), "", r.seeds), Group(0, r.prompt, tuple(done), ()))
        for r, done in zip(REQUESTS, results, strict=True)
    ]
    assert [check_form(work, group, sampling, as_letters) for work, group in assigned] == [None] * 3
    measured = measure(
        build_model(folder, precision), assigned, sampling.temperature, (), sampling.candidates
    )
    return {
        judge(each.statistics, group.token_count, PROFILES[precision]).judgement
        for each, (_, group) in zip(measured, assigned, strict=True)
    }


@pytest.mark.parametrize("name", ["torch", pytest.param("vllm", marks=pytest.mark.vllm)])
def test_an_adapter_counts_from_the_start_and_after_each_swap(name, tmp_path):
    architecture, tied = MODELS[name]
    random_model(architecture, tmp_path / "source", width=128, tie_word_embeddings=tied)
    run = Adapted(tmp_path / "source", tmp_path / "run")
    first = run.policy(1, 0.005)
    second = run.policy(2, 0.005)
    with start(name, first) as child:
        made = [child.remote.generate(REQUESTS, SAMPLING)]
        child.remote.load(second)
        made.append(child.remote.generate(REQUESTS, SAMPLING))
    for own, other, results in zip((first, second), (second, first), made, strict=True):
        found = [judgements(folder, results) for folder in (own, other, run.lora_spec.base)]
        assert found == [{"accepted"}, {"fraud"}, {"fraud"}]


@pytest.mark.parametrize("name", ["torch", pytest.param("vllm", marks=pytest.mark.vllm)])
def test_a_4_bit_base_is_read_once_and_serves_each_adapter(name, tmp_path):
    random_model("qwen2", tmp_path / "source", width=128, initializer_range=0.05)
    run = Adapted(tmp_path / "source", tmp_path / "run", in_int4=True)
    first, second = run.policy(1, 0.02), run.policy(2, 0.02)
    weights = second / "model.safetensors"
    before, stamp = weights.read_bytes(), weights.stat()
    with start(name, first, "fp16") as child:
        child.remote.clear()  # A child starts at its first call.
        with weights.open("r+b") as file:  # Were it read again, every weight would be 0.
            file.seek(start_of_data := 8 + int.from_bytes(before[:8], "little"))
            file.write(bytes(len(before) - start_of_data))
        os.utime(weights, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
        child.remote.load(second)
        made = child.remote.generate(REQUESTS, SAMPLING)
    weights.write_bytes(before)
    assert [judgements(each, made, precision="fp16") for each in (second, first)] == [
        {"accepted"},
        {"fraud"},
    ]


def test_trusted_work_has_the_validators_logprobs_in_place_of_proofs(rig):
    trusted = [dataclasses.replace(each, is_trusted=True) for each in REQUESTS]
    made = rig.engine.generate([trusted[0], REQUESTS[0], trusted[2]], SAMPLING)
    assert tokens(made)[0] == tokens(made)[1]
    assert all(each.proofs and not each.logprobs for each in made[1])
    for request, own in ((trusted[0], made[0]), (trusted[2], made[2])):
        assert not any(each.proofs for each in own)
        (measured,) = measure(build_model(rig.first, "fp32"), as_assigned([request], [own]), 1.0)
        found = unpack_logprobs(b"".join(each.logprobs for each in own))
        assert found == pytest.approx(unpack_logprobs(measured.logprobs), abs=2e-3)


def tokens(results):
    return [[each.tokens for each in group] for group in results]


@pytest.mark.parametrize(
    "change",
    [
        {},
        {"temperature": 0.6},
        {"stop": frozenset(), "max_tokens": 200},
        {"stop": frozenset(), "max_tokens": 32},
        {"stop": frozenset(), "max_tokens": 33},
        {"stop_unless": frozenset(range(250))},
        {"max_tokens": 1},
        {"candidate_rule": CandidateRule(20, 0.8, 0.05), "temperature": 0.7},
        {"stop_strings": ("ab", "cde")},
    ],
)
def test_a_validator_accepts_what_the_engine_makes(rig, change):
    sampling = replace(SAMPLING, **change)
    results = rig.engine.generate(with_stop_strings(REQUESTS, sampling), sampling)
    assert judgements(rig.first, results, sampling) == {"accepted"}


@pytest.mark.parametrize(
    "rule", [CandidateRule(top_k=20), CandidateRule(top_p=0.9), CandidateRule(min_p=0.1)]
)
def test_a_worker_that_ignores_the_candidates_is_caught(rig, rule):
    results = rig.engine.generate(REQUESTS, SAMPLING)
    assert judgements(rig.first, results, replace(SAMPLING, candidate_rule=rule)) == {"fraud"}


def test_a_sample_depends_on_its_seed_and_not_on_its_batch(rig):
    together = tokens(rig.engine.generate(REQUESTS, SAMPLING))
    assert [tokens(rig.engine.generate([each], SAMPLING))[0] for each in REQUESTS] == together
    assert together[2][0] == together[2][1] != together[2][2]


def test_temperature_zero_is_greedy(rig):
    from transformers import AutoModelForCausalLM

    greedy = replace(SAMPLING, temperature=0, stop=frozenset(), max_tokens=8)
    drawn = tokens(rig.engine.generate(REQUESTS[:1], greedy))[0][0]
    reference = AutoModelForCausalLM.from_pretrained(rig.first, dtype=torch.float32)
    logits = reference(torch.tensor([REQUESTS[0].prompt + drawn])).logits[0, 2:-1]
    assert tuple(logits.argmax(1).tolist()) == drawn


def test_new_weights_take_effect_without_a_restart(rig):
    rig.engine.generate(REQUESTS, SAMPLING)
    rig.engine.load(rig.second)
    results = rig.engine.generate(REQUESTS, SAMPLING)
    assert judgements(rig.second, results) == {"accepted"}
    assert judgements(rig.first, results) == {"fraud"}


EPISODES = [dataclasses.replace(each, turn_tokens=12) for each in REQUESTS]


def test_episodes_are_drawn_and_proved_as_one_sequence(rig):
    results = rig.engine.generate(EPISODES, SAMPLING, respond)
    assert_plain_episodes(rig.first, EPISODES, results, SAMPLING)
    assert max(len(each.observations) for group in results for each in group) >= 3


def test_a_stop_string_ends_a_turn_and_the_episode_goes_on(rig):
    sampling = replace(SAMPLING, stop_strings=("ab", "c"))
    requests = with_stop_strings(EPISODES, sampling)
    assert_plain_episodes(
        rig.first, requests, rig.engine.generate(requests, sampling, respond), sampling
    )


def test_a_sample_that_waits_for_its_observation_holds_up_no_other(rig):
    engine = rig.engine
    ended = {}
    slow = []
    expected = engine.generate(EPISODES, SAMPLING, respond)
    for ticket, request in enumerate(EPISODES):
        engine.add(ticket, request, SAMPLING)
    while len(ended) < len(EPISODES):
        ended |= engine.advance()
        slow += engine.turns()
        for turn in [each for each in slow if each.ticket or len(ended) == 2]:
            slow.remove(turn)
            engine.resume(turn, respond(turn))
    assert list(ended)[-1] == 0
    assert tokens([ended[n] for n in range(3)]) == tokens(expected)
