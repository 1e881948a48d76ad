"""Each architecture, from its folder to a training step."""

import shutil
from dataclasses import replace
from functools import cached_property

import pytest
import torch
from msgspec.structs import replace as replace_field
from transformers import AutoConfig

from node.engines.interface import Request
from node.engines.replay import measure
from node.engines.torch.engine import TorchEngine
from node.engines.torch.prepacking import PrepackedLinears
from node.errors import UserError
from node.model import attention
from node.model.loading import OUR_ATTENTION, build_model, context_of
from node.model.prefill import Sample, pack, prefill
from node.proof.rollouts import Completion, Group
from node.proof.sampling import Distributions
from node.proof.thresholds import PROFILES, judge
from node.proof.toploc import build_proofs, compare
from node.protocol.run import Sampling
from node.protocol.tasks import Assignment, Task
from tests.support.models import ARCHITECTURES, random_model
from tests.support.tiny import tiny_config
from trainer.learner.learner import Learner

REQUEST = Request(tuple(range(9, 29)), (1, 2, 3))
# Prompts that share a start, samples that are equal, and samples that end at different times.
RAGGED = [
    Request((9, 10, 11), (1, 2, 3, 4)),
    Request((9, 10, 12, 13, 14, 15), (5, 6)),
    Request((20,), (7, 7, 8)),
]
STOPPING = Sampling(4, 44, 1.0, stop=frozenset(range(8)))


class Case:
    def __init__(self, architecture, folder):
        self.folder = folder
        self.reference = random_model(architecture, folder)
        self.model = build_model(folder, "fp32")
        (made,) = TorchEngine(self.model).generate([REQUEST], Sampling(3, 40, 1.0))
        self.group = Group(0, REQUEST.prompt, tuple(made), (1.0, 0.0, 0.0))

    @cached_property
    def ragged(self):
        return TorchEngine(self.model, packs=False).generate(RAGGED, STOPPING)

    def finding(self, group):
        assignment = Assignment(0, 0, Task(REQUEST.prompt, ""), "", REQUEST.seeds)
        (measured,) = measure(self.model, [(assignment, group)], 1.0)
        return judge(measured.statistics, group.token_count, PROFILES["fp32"])

    def logs(self, model, completion):
        logits = model(torch.tensor([REQUEST.prompt + completion.tokens])).logits[0, 19:-1]
        return logits.log_softmax(1)[range(40), completion.tokens]


@pytest.fixture(scope="module", params=ARCHITECTURES)
def case(request, tmp_path_factory):
    return Case(request.param, tmp_path_factory.mktemp("model"))


def test_every_architecture_that_takes_our_attention_is_tested():
    assert set(OUR_ATTENTION) < set(ARCHITECTURES)


def test_greedy_text_is_that_of_transformers(case):
    ((ours, *_),) = TorchEngine(case.model).generate([REQUEST], Sampling(3, 24, 0.0))
    prompt = torch.tensor([REQUEST.prompt])
    theirs = case.reference.generate(prompt, max_new_tokens=24, do_sample=False)
    assert ours.tokens == tuple(theirs[0, 20:].tolist())


@torch.no_grad()
def test_each_completion_is_what_stock_transformers_would_draw(case):
    assert max(len(each.tokens) for result in case.ragged for each in result) > 32
    for request, completions in zip(RAGGED, case.ragged, strict=True):
        first = len(request.prompt) - 1
        for seed, completion in zip(request.seeds, completions, strict=True):
            tokens = torch.tensor([request.prompt + completion.tokens[:-1]])
            output = case.reference(tokens, output_hidden_states=True, use_cache=False)
            hidden = output.hidden_states[-1][0, first:]
            rows = torch.arange(len(hidden))
            seeds = torch.full_like(rows, seed)
            drawn = Distributions(output.logits[0, first:], 1.0).draw(rows, seeds, rows)
            assert tuple(drawn.tolist()) == completion.tokens
            assert len(completion.tokens) == STOPPING.max_tokens or completion.tokens[-1] < 8
            distances = compare(hidden.split(32), completion.proofs)
            assert max(each.mantissa_mean for each in distances) < 0.1


def test_prepacked_weights_change_no_token(case, monkeypatch):
    expected = [[each.tokens[:12] for each in group] for group in case.ragged]
    monkeypatch.setattr("node.engines.torch.prepacking.FEWEST_WEIGHTS", 1)
    assert PrepackedLinears(case.model, 1 << 30).size > 0
    made = TorchEngine(case.model).generate(RAGGED, replace_field(STOPPING, max_tokens=12))
    assert [[each.tokens for each in group] for group in made] == expected


def test_an_honest_group_is_accepted_and_a_planted_one_is_not(case):
    assert case.finding(case.group).judgement == "accepted"
    first, *others = case.group.completions
    tokens = (*first.tokens[:30], *range(40, 50))
    (part,) = prefill(case.model, [Sample(REQUEST.prompt, tokens)])
    planted = Completion(tokens, tuple(build_proofs(part.hidden[part.rows])))
    found = case.finding(replace(case.group, completions=(planted, *others)))
    assert (found.judgement, found.check) == ("fraud", "sampling")


def test_a_training_step_follows_the_gradient_that_transformers_gives(case, tmp_path):
    description = tmp_path / "description"
    shutil.copytree(case.folder, description, ignore=lambda *_: ["model.safetensors"])
    config = tiny_config(groups_per_step=1, optimizer_steps=1, kl_coefficient=0.0)
    learner = Learner(replace_field(config, model=str(case.folder)), description)
    metrics = learner.train([case.group])
    rewards = torch.tensor(case.group.rewards)
    advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
    means = torch.stack([case.logs(case.reference, c).mean() for c in case.group.completions])
    (advantages * means).mean().backward()
    gradients = [each.grad for each in case.reference.parameters() if each.grad is not None]
    norm = torch.nn.utils.get_total_norm(gradients).item()
    assert metrics["grad_norm"] == pytest.approx(norm, rel=0.01)
    pairs = zip(learner.weights.values(), case.reference.parameters(), strict=True)
    assert sum(((new - old) * old.grad).sum() for new, old in pairs if old.grad is not None) > 0


@pytest.mark.parametrize("architecture", ["mistral", "gemma2"])
def test_a_long_sequence_is_attended_in_blocks_to_the_same_result(
    architecture, tmp_path, monkeypatch
):
    monkeypatch.setattr(attention, "BLOCK_SCORES", 600)
    case = Case(architecture, tmp_path)
    completion = case.group.completions[0]
    model = case.model.requires_grad_()
    (part,) = pack([Sample(REQUEST.prompt, completion.tokens)], 1024)
    ours = part.run(model).scores(model, 1.0)[0]
    theirs = case.logs(case.reference, completion)
    torch.testing.assert_close(ours, theirs)
    (ours.sum() + theirs.sum()).backward()
    for own, other in zip(model.parameters(), case.reference.parameters(), strict=True):
        torch.testing.assert_close(own.grad, other.grad, atol=1e-3, rtol=1e-3)


def test_a_context_ends_where_a_prefill_and_a_decoder_would_disagree():
    def context(short):
        rope = {"rope_type": "longrope", "short_factor": [short] * 48, "long_factor": [2.0] * 48}
        sizes = {"max_position_embeddings": 131072, "original_max_position_embeddings": 4096}
        return context_of(AutoConfig.for_model("phi3", rope_parameters=rope, **sizes))

    assert (context(1.0), context(2.0)) == (4096, 131072)
    assert context_of(AutoConfig.for_model("mamba")) > 2 * 131072


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ('{"model_type": "t5"}', "'t5' is not a causal language model of transformers 5"),
        ('{"model_type": "xlnet"}', "it is not a causal model"),
        ('{"model_type": "gemma3_text", "use_bidirectional_attention": true}', "not a causal"),
    ],
)
def test_a_model_that_is_not_causal_is_refused_by_its_cause(settings, message, tmp_path):
    (tmp_path / "config.json").write_text(settings)
    with pytest.raises(UserError, match=message):
        build_model(tmp_path, "fp32")
