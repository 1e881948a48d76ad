"""What is particular to episodes in the torch engine, and their validation and training."""

from dataclasses import replace

import pytest
import torch
from msgspec.structs import replace as replace_field

from node.engines.interface import Request
from node.engines.replay import measure
from node.engines.torch import paged
from node.engines.torch.engine import TorchEngine
from node.model.loading import build_model
from node.model.memory.needs import cache_bytes_a_token
from node.proof.rollouts import Group
from node.proof.thresholds import PROFILES, judge
from node.protocol.observations import Observation
from node.protocol.run import Sampling
from node.protocol.tasks import Assignment, Task
from tests.support.episodes import assert_plain_episodes, own_logits, respond
from tests.support.gradients import last_update
from tests.support.models import random_model
from tests.support.tiny import tiny_config
from trainer.learner.ranks import Ranks

SAMPLING = Sampling(4, 90, 1.0, stop=frozenset(range(8)))
REQUESTS = [Request(tuple(range(9, 79)), (1, 2, 3, 3), 9), Request((20,), (7, 8), 40)]


def play(folder, **options):
    engine = TorchEngine(build_model(folder, "fp32"), **options)
    return engine.generate(REQUESTS, SAMPLING, respond)


# One of each way to continue after an observation: with learned positions, a window, a cap on the
# scores, the library's cache, and a recurrent state.
@pytest.mark.parametrize(
    "architecture", ["gpt2", "mistral", "gemma2", "cohere", "qwen3_5_text", "mamba"]
)
def test_an_episode_is_what_stock_transformers_would_draw(architecture, tmp_path):
    random_model(architecture, tmp_path)
    assert_plain_episodes(tmp_path, REQUESTS, play(tmp_path), SAMPLING)


def test_no_token_goes_through_the_model_twice(tmp_path):
    random_model("llama", tmp_path)
    model = build_model(tmp_path, "fp32")
    counts = []
    model.get_input_embeddings().register_forward_hook(lambda *a: counts.append(a[2].shape[1]))
    results = TorchEngine(model).generate(REQUESTS, SAMPLING, respond)
    episodes = [each for group in results for each in group]
    observed = sum(len(o.tokens) for each in episodes for o in each.observations)
    assert observed > 100
    assert sum(counts) <= 71 + observed + sum(len(each.tokens) for each in episodes)


@pytest.mark.parametrize("room", [1, 150, 400])
def test_a_small_cache_loses_nothing(room, tmp_path):
    config = random_model("llama", tmp_path).config
    results = play(tmp_path, room=room * cache_bytes_a_token(config, torch.float32), packs=False)
    assert_plain_episodes(tmp_path, REQUESTS, results, SAMPLING)


@pytest.mark.parametrize("method", ["step", "extend", "hold"])
def test_running_out_of_memory_between_turns_loses_nothing(method, tmp_path, monkeypatch):
    random_model("llama", tmp_path)
    real = getattr(paged.PagedDecoder, method)
    calls = []

    def cramped(*arguments):
        result = real(*arguments)
        calls.append(result)
        if len(calls) == (12 if method == "step" else 2):
            raise torch.OutOfMemoryError
        return result

    monkeypatch.setattr(paged.PagedDecoder, method, cramped)
    assert_plain_episodes(tmp_path, REQUESTS, play(tmp_path), SAMPLING)
    assert len(calls) > (12 if method == "step" else 2)


def test_draws_that_followed_another_observation_do_not_replay(tmp_path):
    random_model("llama", tmp_path, width=128)
    request = REQUESTS[0]
    altered = tuple(
        replace(c, observations=tuple(Observation(n, (*told, 9)) for n, told in c.observations))
        for c in play(tmp_path)[0]
    )
    group = Group(0, request.prompt, altered, ())
    task = Assignment(0, 0, Task(request.prompt, ""), "", request.seeds)
    (measured,) = measure(build_model(tmp_path, "fp32"), [(task, group)], 1.0)
    assert judge(measured.statistics, group.token_count, PROFILES["fp32"]).judgement == "fraud"


@pytest.mark.parametrize("micro_batch_tokens", [1, 8192])
@pytest.mark.parametrize("loss", ["grpo", "dapo"])
def test_only_the_models_tokens_have_a_loss(loss, micro_batch_tokens, tmp_path):
    stock = random_model("qwen2", tmp_path)
    rewards = torch.tensor([1.0, 0.0, 0.25, 0.5])
    group = Group(0, REQUESTS[0].prompt, tuple(play(tmp_path)[0]), tuple(rewards.tolist()))
    terms = []
    for each, advantage in zip(group.completions, rewards - rewards.mean(), strict=True):
        logs = own_logits(stock, group.prompt, each).log_softmax(1)
        new = logs[range(len(each.tokens)), each.tokens]
        terms.append(-advantage * (new - new.detach()).exp() + 0.01 * (logs.exp() * logs).sum(1))
    expected = torch.cat(terms) if loss == "dapo" else torch.stack([t.mean() for t in terms])
    expected.mean().backward()

    rules = {"groups_per_step": 1, "loss": loss, "scale_rewards": "none", "max_grad_norm": 1e6}
    config = tiny_config(**rules, entropy_coefficient=0.01, micro_batch_tokens=micro_batch_tokens)
    config = replace_field(config, model=str(tmp_path), precision="fp32")
    _, gradients, metrics = last_update(Ranks(), config, tmp_path, None, [group.without_proofs()])
    assert metrics["loss"] == pytest.approx(expected.mean().item(), rel=1e-5)
    ours = torch.cat([each.flatten().cpu() for each in gradients.values()])
    theirs = torch.cat([each.grad.flatten() for each in stock.parameters()])
    assert (ours - theirs).norm() < 1e-5 * theirs.norm()
