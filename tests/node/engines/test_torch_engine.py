import json
import shutil

import pytest
import torch

from node.engines import prefill as prefill_module
from node.engines import torch_engine
from node.engines.interface import Request
from node.engines.model import ARCHITECTURES, build_model
from node.engines.prefill import pack
from node.engines.torch_engine import TorchEngine
from node.engines.tree import grow_trees
from node.errors import UserError
from node.proof.sampling import Distributions
from node.proof.toploc import compare
from node.protocol.run import Sampling
from tests.support.models import random_model

SAMPLING = Sampling(4, 70, 1.0, stop=frozenset(range(8)))
REQUESTS = [
    Request((9, 10, 11), (1, 2, 3, 4)),
    Request((9, 10, 12, 13, 14, 15), (5, 6)),
    Request((20,), (7, 7, 8)),
]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@torch.no_grad()
def test_each_completion_is_what_stock_transformers_would_draw(architecture, tmp_path):
    reference = random_model(architecture, tmp_path)
    results = TorchEngine(build_model(tmp_path, "fp32")).generate(REQUESTS, SAMPLING)
    assert max(len(each.tokens) for result in results for each in result) > 32
    for request, completions in zip(REQUESTS, results, strict=True):
        for seed, completion in zip(request.seeds, completions, strict=True):
            tokens = torch.tensor([request.prompt + completion.tokens[:-1]])
            hidden = reference.base_model(tokens).last_hidden_state[0, len(request.prompt) - 1 :]
            rows = torch.arange(len(hidden))
            drawn = Distributions(reference.lm_head(hidden), 1.0).draw(rows, rows * 0 + seed, rows)
            assert tuple(drawn.tolist()) == completion.tokens
            assert len(completion.tokens) == 70 or completion.tokens[-1] < 8
            distances = compare(hidden.split(32), completion.proofs)
            assert max(each.mantissa_mean for each in distances) < 0.1


def test_the_batch_size_does_not_change_the_tokens(tmp_path, monkeypatch):
    random_model("llama", tmp_path)
    engine = TorchEngine(build_model(tmp_path, "fp32"))

    def tokens():
        return [[each.tokens for each in group] for group in engine.generate(REQUESTS, SAMPLING)]

    together = tokens()
    monkeypatch.setattr(torch_engine, "_MAX_BATCH_SAMPLES", 3)
    assert tokens() == together


def test_shared_prefixes_are_computed_once():
    (tree,) = grow_trees([(1, 2, 3), (1, 2, 4), (1, 2, 3), (1, 5)])
    assert tree.tokens == [1, 2, 3, 4, 5]
    assert [len(each.tokens) for each in grow_trees([(1,) * 9, (2, 3), (2, 4)], 4)] == [9, 3]


@pytest.mark.parametrize("limits", [(1, 1), (1024, 1024), (1024, 1), (1024, 4)])
def test_a_pack_gives_the_log_probabilities_and_gradients_of_separate_sequences(
    limits, tmp_path, monkeypatch
):
    monkeypatch.setattr(prefill_module, "_SLICE_LOGITS", 600)
    reference = random_model("qwen2", tmp_path)
    model = build_model(tmp_path, "fp32").requires_grad_()
    samples = [((1, 2), (3, 4, 5)), ((1, 2), (3, 6)), ((1, 7, 8), (9,)), ((1, 2), (3, 6))]
    for part in pack(samples, *limits):
        ours = part.run(model).scores(model, 0.5)[0]
        ours.sum().backward()
        for number, own in zip(part.numbers, ours.split(part.lengths), strict=True):
            prompt, completion = samples[number]
            logits = reference(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1]
            theirs = (logits / 0.5).log_softmax(1)[range(len(completion)), completion]
            theirs.sum().backward()
            torch.testing.assert_close(own, theirs)
    for own, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(own.grad, theirs.grad, atol=1e-3, rtol=1e-3)


def test_a_strangers_config_cannot_name_code_to_run(tiny, tmp_path):
    folder = shutil.copytree(tiny.folder, tmp_path / "model")
    settings = json.loads((folder / "config.json").read_text())
    lures = {"auto_map": {"AutoModelForCausalLM": "x.Y"}, "_attn_implementation_internal": "a/b"}
    (folder / "config.json").write_text(json.dumps(settings | lures))
    config = build_model(folder, "fp32").config
    assert not hasattr(config, "auto_map")
    assert config._attn_implementation == "intellect_node"
    (folder / "config.json").write_text(json.dumps(settings | {"model_type": "bert"}))
    with pytest.raises(UserError, match="'bert' is not one of"):
        build_model(folder, "fp32")


def test_running_out_of_memory_halves_the_batch(tmp_path, monkeypatch):
    random_model("llama", tmp_path)
    engine, sizes = TorchEngine(build_model(tmp_path, "fp32")), []
    expected, decode = engine.generate(REQUESTS, SAMPLING), engine._decode

    def cramped(batch, sampling):
        sizes.append(sum(len(request.seeds) for request in batch))
        if sizes[-1] > 3:
            raise torch.OutOfMemoryError
        return decode(batch, sampling)

    monkeypatch.setattr(engine, "_decode", cramped)
    for ours, theirs in zip(engine.generate(REQUESTS, SAMPLING), expected, strict=True):
        assert [each.tokens for each in ours] == [each.tokens for each in theirs]
    assert sizes[:3] == [9, 4, 2]
