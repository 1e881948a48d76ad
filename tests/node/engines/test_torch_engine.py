import json
import random
import shutil

import pytest
import torch

from node.engines.interface import Request
from node.engines.torch.engine import TorchEngine
from node.engines.torch.paged import PagedDecoder
from node.engines.torch.prepacking import PrepackedLinears
from node.errors import UserError
from node.model.loading import OUR_ATTENTION, build_model, logits_of
from node.model.memory.needs import cache_bytes_a_token
from node.model.prefill import Sample, pack, prefill
from node.model.prefix_tree import grow_trees, run_trees
from node.model.weights import load_weights
from node.proof.toploc import compare
from node.protocol.run import Sampling
from tests.support.models import random_model

SAMPLING = Sampling(4, 70, 1.0, stop=frozenset(range(8)))
REQUESTS = [
    Request((9, 10, 11), (1, 2, 3, 4)),
    Request((9, 10, 12, 13, 14, 15), (5, 6)),
    Request((20,), (7, 7, 8)),
]


def tokens_of(results):
    return [[each.tokens for each in group] for group in results]


def assert_proved(model, results, requests=REQUESTS):
    for request, completions in zip(requests, results, strict=True):
        for each in completions:
            (part,) = prefill(model, [Sample(request.prompt, each.tokens)])
            distances = compare(part.hidden[part.rows].split(32), each.proofs)
            assert max(distance.mantissa_mean for distance in distances) < 0.1


@pytest.mark.parametrize("architecture", ["gemma2", "qwen3_5_text"])
def test_a_request_enters_while_others_run_and_leaves_as_it_ends(architecture, tmp_path):
    random_model(architecture, tmp_path)
    engine = TorchEngine(build_model(tmp_path, "fp32"))
    sampling = Sampling(4, 40, 1.0)
    alone = [engine.generate([each], sampling)[0] for each in REQUESTS]
    ended = {}
    for step in range(70):
        if step % 15 == 0 and step // 15 < len(REQUESTS):
            engine.add(step // 15, REQUESTS[step // 15], sampling)
        ended |= {ticket: (step, made) for ticket, made in engine.advance().items()}
    assert [step for step, _ in ended.values()] == [39, 54, 69]
    results = [made for _, made in ended.values()]
    assert tokens_of(results) == tokens_of(alone)
    assert_proved(engine.model, results)


@pytest.mark.parametrize("architecture", ["llama", "qwen3_5_text"])
def test_a_full_cache_sets_samples_aside_and_they_go_on_later(architecture, tmp_path):
    random_model(architecture, tmp_path)
    model = build_model(tmp_path, "fp32")
    long = Sampling(4, 70, 1.0)
    expected = TorchEngine(model).generate(REQUESTS, long)
    each = cache_bytes_a_token(model.config, torch.float32)
    engine = TorchEngine(model, room=300 * each)
    assert engine.capacity(long, 3) == 2
    # Short samples lead it to expect short ones, so it takes on more than it can finish at once.
    engine.generate(REQUESTS * 8, Sampling(4, 70, 1.0, stop=frozenset(range(150))))
    assert engine.capacity(long, 3) >= 9
    held = []
    decode = engine._decode

    def watched(resumed, entering):
        branches = [*(branch for branch, _ in engine._running), *entering]
        held.append((sum(len(b.tokens) for b in branches), any(b.tokens for b in entering)))
        return decode(resumed, entering)

    engine._decode = watched
    results = engine.generate(REQUESTS, long)
    assert tokens_of(results) == tokens_of(expected)
    assert_proved(model, results)
    assert 150 < max(tokens for tokens, _ in held) <= 180
    assert any(resumed for _, resumed in held)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@torch.no_grad()
def test_prepacked_weights_follow_each_new_policy(precision, tmp_path):
    for seed in range(2):
        random_model("qwen2", tmp_path / str(seed), seed, width=256)
    model = build_model(tmp_path / "0", precision)
    prepacked = PrepackedLinears(model, 1 << 30)
    hidden = torch.randn(3, 256, dtype=model.dtype)
    assert prepacked.size > 0 == PrepackedLinears(model, prepacked.size - 1).size
    for seed in range(2):
        load_weights(model, tmp_path / str(seed))
        with prepacked.in_use():
            packed = logits_of(model, hidden)
        torch.testing.assert_close(packed, logits_of(model, hidden))
    assert packed.dtype == (torch.bfloat16 if precision == "bf16" else torch.float32)


def test_large_key_biases_do_not_blur_the_scores_in_bf16(tmp_path):
    reference = random_model("qwen2", tmp_path, rope_theta=1e9)
    for layer in reference.model.layers:
        layer.self_attn.k_proj.bias.data.view(2, 2, 4)[:, :, 3] = 300
    reference.save_pretrained(tmp_path)
    model = build_model(tmp_path, "bf16")
    tokens = list(range(10, 74))
    decoder = PagedDecoder(model, 32)
    with torch.inference_mode():
        states = [decoder.enter([(9,)]), *(decoder.step([0], [token]) for token in tokens)]
        prefilled = run_trees(model, list(grow_trees([(9, *tokens)])))
    assert (torch.cat(states) - prefilled).float().abs().mean() < 0.03


def test_shared_prefixes_are_computed_once():
    (tree,) = grow_trees([(1, 2, 3), (1, 2, 4), (1, 2, 3), (1, 5)])
    assert tree.tokens == [1, 2, 3, 4, 5]
    assert [len(each.tokens) for each in grow_trees([(1,) * 9, (2, 3), (2, 4)], 4)] == [9, 3]


def assert_as_separate_sequences(architecture, folder, samples, packs):
    reference = random_model(architecture, folder)
    model = build_model(folder, "fp32", torch.device("cpu")).requires_grad_()
    for part in packs:
        ours = part.run(model).scores(model, 0.5)
        (ours[0] - 0.3 * ours[1]).sum().backward()
        for number, own in zip(part.numbers, ours.split(part.lengths, 1), strict=True):
            prompt, completion, _ = samples[number]
            logits = reference(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1]
            logs = (logits / 0.5).log_softmax(1)
            theirs = logs[range(len(completion)), completion], -(logs.exp() * logs).sum(1)
            (theirs[0] - 0.3 * theirs[1]).sum().backward()
            torch.testing.assert_close(own, torch.stack(theirs), atol=1e-4, rtol=1e-5)
    errors = []
    gradients = []
    for own, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        errors.append((own.grad - theirs.grad).flatten())
        gradients.append(theirs.grad.flatten())
    assert torch.cat(errors).norm() < 1e-5 * torch.cat(gradients).norm()


@pytest.mark.parametrize("limits", [(1,), (4,), (1024,), (1024, 1)])
def test_a_pack_gives_the_log_probabilities_and_gradients_of_separate_sequences(
    limits, tmp_path, monkeypatch
):
    monkeypatch.setattr("node.model.memory.footprint._SLICE_LOGITS", 600)
    samples = [((1, 2), (3, 4, 5)), ((1, 2), (3, 6)), ((1, 7, 8), (9,)), ((1, 2), (3, 6))]
    samples = [Sample(*each) for each in samples]
    assert_as_separate_sequences("qwen2", tmp_path, samples, pack(samples, *limits))


@pytest.mark.parametrize(
    ("architecture", "mask_entries"),
    [*((each, 1 << 20) for each in OUR_ATTENTION), ("llama", 1), ("gemma2", 1)],
)
def test_long_answers_share_their_prompt_and_give_what_separate_sequences_do(
    architecture, mask_entries, tmp_path, monkeypatch
):
    monkeypatch.setattr("node.model.memory.footprint._SLICE_LOGITS", 1 << 14)
    monkeypatch.setattr("node.model.attention._MASK_ENTRIES", mask_entries)
    monkeypatch.setattr("node.model.prefix_tree.TREE_TOKENS", 64)
    rng = random.Random(0)
    prompt = tuple(range(40))
    answers = [(first, *rng.choices(range(300), k=30 + first)) for first in range(4)]
    samples = [Sample(prompt, each) for each in (*answers, answers[0], (*answers[1][:9], 299, 0))]
    (only,) = pack(samples, 1024)
    assert only.size == len(prompt) + sum(len(each) - 1 for each in answers) + 1
    assert_as_separate_sequences(architecture, tmp_path, samples, [only])


def test_a_long_prompt_goes_through_the_model_once_for_each_few_answers():
    samples = [Sample(tuple(range(2000)), (first,) * 501) for first in range(16)]
    assert [each.size for each in pack(samples, 8192)] == [5000, 5000, 4000]


def test_a_strangers_config_cannot_name_code_to_run(tiny, tmp_path):
    folder = shutil.copytree(tiny.folder, tmp_path / "model")
    settings = json.loads((folder / "config.json").read_text())
    lures = {"auto_map": {"AutoModelForCausalLM": "x.Y"}, "_attn_implementation_internal": "a/b"}
    (folder / "config.json").write_text(json.dumps(settings | lures))
    config = build_model(folder, "fp32").config
    assert not hasattr(config, "auto_map")
    assert config._attn_implementation == "intellect_node"
    (folder / "config.json").write_text(json.dumps(settings | {"model_type": "bert"}))
    with pytest.raises(UserError, match="not a causal model"):
        build_model(folder, "fp32")


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError(), RuntimeError("MPS backend out of memory")]
)
def test_running_out_of_memory_shrinks_the_batch_and_loses_nothing(error, tmp_path, monkeypatch):
    random_model("llama", tmp_path)
    engine = TorchEngine(build_model(tmp_path, "fp32"))
    sizes = []
    expected = engine.generate(REQUESTS, SAMPLING)
    step = PagedDecoder.step

    def cramped(decoder, parents, tokens):
        sizes.append(len(parents))
        if len(sizes) > 5 and len(parents) > 3:
            raise error
        return step(decoder, parents, tokens)

    monkeypatch.setattr(PagedDecoder, "step", cramped)
    results = engine.generate(REQUESTS, SAMPLING)
    assert tokens_of(results) == tokens_of(expected)
    assert_proved(engine.model, results)
    assert sizes[5] > 3 >= sizes[-1]
