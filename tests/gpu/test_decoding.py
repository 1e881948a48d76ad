"""The torch engine draws on a device what it draws on a CPU, however it is pressed."""

import dataclasses
import math

import pytest
import torch
from transformers import AutoModelForCausalLM

from node.engines.interface import Request
from node.engines.torch.cuda import CudaDecoder
from node.engines.torch.engine import TorchEngine
from node.model.loading import OUR_ATTENTION, build_model
from node.model.memory.needs import cache_bytes_a_token
from node.protocol.run import Sampling
from tests.support.devices import CPU, DEVICE, IS_REAL_GPU, as_assigned, generate, judgements
from tests.support.episodes import assert_plain_episodes, respond

STOPPING = Sampling(4, 45, 1.0, stop=frozenset(range(8)))
# More samples than the smallest bucket has, and a prompt of several splits.
RAGGED = [Request(tuple(range(9, 9 + n)), tuple(range(n, n + 6))) for n in (1, 7, 280)]
# Learned positions, a window, norms of two other kinds, a cap on the scores, and a mixture.
UNLIKE = ["gpt2", "mistral", "olmo2", "gemma3_text", "gemma2", "qwen3_moe"]


def tokens_of(results):
    return [[each.tokens for each in group] for group in results]


def assert_as_on_a_cpu(folder, results, requests=RAGGED, sampling=STOPPING):
    validator = build_model(folder, "fp32", CPU)
    assert tokens_of(results) == tokens_of(TorchEngine(validator).generate(requests, sampling))
    assert set(judgements(validator, as_assigned(requests, results), "fp32")) == {"accepted"}


@pytest.mark.parametrize("architecture", OUR_ATTENTION if IS_REAL_GPU else UNLIKE)
def test_samples_that_end_apart_are_those_of_a_cpu(architecture, folder_of, caplog):
    engine = TorchEngine(build_model(folder_of(architecture), "fp32", DEVICE))
    assert_as_on_a_cpu(folder_of(architecture), engine.generate(RAGGED, STOPPING))
    assert "fused attention" not in caplog.text
    # The experts' kernel waits for the device, which a graph cannot do.
    assert "CUDA graph" not in caplog.text or architecture in ("mixtral", "qwen3_moe")


@pytest.mark.parametrize("architecture", ["qwen2", "qwen3_5_text"])
def test_greedy_text_is_that_of_transformers(architecture, folder_of):
    folder = folder_of(architecture)
    model = build_model(folder, "fp32", DEVICE)
    ((_, group),) = generate(model, RAGGED[1:2], Sampling(6, 20, 0.0))
    stock = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    theirs = stock.generate(torch.tensor([group.prompt]), max_new_tokens=20, do_sample=False)
    assert group.completions[0].tokens == tuple(theirs[0, 7:].tolist())


@pytest.mark.parametrize("room", [None, 300])
def test_episodes_are_drawn_as_one_sequence_in_any_room(room, folder_of):
    model = build_model(folder_of("mistral"), "fp32", DEVICE)
    size = room and room * cache_bytes_a_token(model.config, torch.float32)
    episodes = [dataclasses.replace(each, turn_tokens=12) for each in RAGGED[:2]]
    results = TorchEngine(model, size).generate(episodes, STOPPING, respond)
    assert_plain_episodes(folder_of("mistral"), episodes, results, STOPPING)


def test_a_cache_that_outgrows_what_was_expected_loses_nothing(folder_of):
    engine = TorchEngine(build_model(folder_of("qwen2"), "fp32", DEVICE))
    engine.generate(RAGGED[:1] * 24, Sampling(6, 150, 1.0, stop_unless=frozenset([0])))
    long = Sampling(6, 150, 1.0)
    assert_as_on_a_cpu(folder_of("qwen2"), engine.generate(RAGGED[:1], long), RAGGED[:1], long)


def test_hidden_states_that_overflow_raise_and_leave_the_device_usable(folder_of):
    model = build_model(folder_of("qwen2"), "fp32", DEVICE)
    engine = TorchEngine(model)
    engine.add(0, RAGGED[0], STOPPING)
    engine.advance()
    model.model.norm.weight.fill_(torch.nan)
    with pytest.raises(FloatingPointError):
        engine.advance()
    engine.clear()
    engine.load(folder_of("qwen2"))
    assert_as_on_a_cpu(folder_of("qwen2"), engine.generate(RAGGED[:1], STOPPING), RAGGED[:1])


@pytest.mark.only_on("cuda")
@pytest.mark.parametrize("fault", ["waits", "differs"])
def test_a_graph_that_fails_gives_way_to_the_plain_step(fault, folder_of, monkeypatch, caplog):
    forward = CudaDecoder._forward

    def faulty(decoder, tokens, positions, contexts):
        if fault == "waits":
            tokens.tolist()
        elif torch.cuda.is_current_stream_capturing():
            tokens = torch.zeros_like(tokens)
        return forward(decoder, tokens, positions, contexts)

    monkeypatch.setattr(CudaDecoder, "_forward", faulty)
    engine = TorchEngine(build_model(folder_of("qwen2"), "fp32", DEVICE))
    assert_as_on_a_cpu(folder_of("qwen2"), engine.generate(RAGGED[:1], STOPPING), RAGGED[:1])
    assert caplog.text.count("decoding without a CUDA graph") == 1


@pytest.mark.only_on("cuda")
def test_a_fused_attention_that_has_changed_is_found_and_left_alone(folder_of, monkeypatch, caplog):
    kernel = torch.ops.aten._efficient_attention_forward

    def in_bits(*arguments, **options):
        outputs, masses, *rest = kernel(*arguments, **options)
        return outputs, masses / math.log(2), *rest

    monkeypatch.setattr(torch.ops.aten, "_efficient_attention_forward", in_bits)
    engine = TorchEngine(build_model(folder_of("qwen2"), "fp32", DEVICE))
    assert_as_on_a_cpu(folder_of("qwen2"), engine.generate(RAGGED[:1], STOPPING), RAGGED[:1])
    assert "decoding without torch's fused attention" in caplog.text


@pytest.mark.only_on("cuda")
def test_a_child_that_only_replays_graphs_is_not_taken_for_hung(folder_of, monkeypatch):
    engine = TorchEngine(build_model(folder_of("qwen2"), "fp32", DEVICE))
    engine.add(0, RAGGED[0], Sampling(6, 99, 1.0))
    for _ in range(2):
        engine.advance()
    reports = []
    monkeypatch.setattr("node.engines.torch.cuda.report_progress", lambda: reports.append(1))
    engine.advance()
    assert reports
