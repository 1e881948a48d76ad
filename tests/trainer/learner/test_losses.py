"""Each loss beside TRL's, at the second update of a step, where the ratios are no longer 1."""

import os
import pickle
import random
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from msgspec.structs import replace as replace_field
from transformers import AutoModelForCausalLM, get_scheduler

from node.proof.logprobs import pack_logprobs, unpack_logprobs
from node.proof.rollouts import Completion, Group
from node.protocol.episodes import Outcome
from node.protocol.observations import Observation, interleaved
from sim.swarm.processes import torchrun
from tests.support.gradients import last_update
from tests.support.tiny import tiny_config
from trainer.config import LengthConfig, TrainingConfig
from trainer.learner.learner import Learner
from trainer.learner.length import with_overlong_penalty
from trainer.learner.ranks import Ranks
from trainer.learner.schedule import learning_rate
from trainer.model.starting_model import StartingModel

COMMON = {
    "groups_per_step": 4,
    "optimizer_steps": 2,
    "learning_rate": 0.01,
    "max_grad_norm": 1e6,
    "kl_coefficient": 0.1,
    "entropy_coefficient": 0,
    "ratio": "step",
}
# Our keys, and TRL's for the same loss.
LOSSES = {
    "grpo": ({"delta": 1.5}, {"loss_type": "grpo", "delta": 1.5}),
    "dapo": ({"loss": "dapo"}, {"loss_type": "dapo", "epsilon_high": 0.28}),
    "dr_grpo": ({"loss": "dr_grpo"}, {"loss_type": "dr_grpo", "scale_rewards": "none"}),
    "gspo": (
        {"loss": "gspo"},
        {
            "loss_type": "grpo",
            "importance_sampling_level": "sequence",
            "epsilon": 3e-4,
            "epsilon_high": 4e-4,
        },
    ),
    "cispo": ({"loss": "cispo", "epsilon_high": 1.5}, {"loss_type": "cispo", "epsilon_high": 1.5}),
    "masked": (
        {"loss": "dapo", "mask_truncated": True, "scale_rewards": "batch", "epsilon_high": 0.1},
        {"loss_type": "dapo", "scale_rewards": "batch", "epsilon_high": 0.1},
    ),
    "masked grpo": ({"mask_truncated": True}, {"loss_type": "grpo", "delta": 4}),
    "sampler": (
        {"ratio": "sampler"},
        {
            "loss_type": "grpo",
            "delta": 4,
            "vllm_importance_sampling_mode": "token_truncate",
            "vllm_importance_sampling_clip_max": 2.0,
        },
    ),
}


def as_episodes(group, sampling, rng):
    """With observations at a few places. The last token still says which are truncated."""

    def played(sample):
        places = sorted(rng.sample(range(1, len(sample.tokens)), len(sample.tokens) // 4))
        observations = [Observation(n, (*rng.choices(range(7), k=n % 4),)) for n in places]
        outcome = Outcome(is_truncated=sampling.cuts_off(sample.tokens))
        return replace(sample, observations=tuple(observations), outcome=outcome)

    return replace(group, completions=tuple(map(played, group.completions)))


@pytest.fixture(scope="module")
def jobs(tiny):
    """One group has no log-probabilities, as if its validator were too old. Two are episodes."""
    rng, sampling = random.Random(0), replace_field(tiny.sampling, max_tokens=12)
    batch = [
        replace(
            group,
            rewards=tuple(rng.random() * (1 + group.slot) for _ in group.rewards),
            logprobs=pack_logprobs(-4 * np.array([rng.random() for _ in range(group.token_count)]))
            * (group.slot != 1),
        )
        for group in tiny.compute.generator.make_groups(
            tiny.folder, tiny.assignments(range(4)), sampling
        )
    ]
    batch[2:] = [as_episodes(group, sampling, rng) for group in batch[2:]]
    return {
        name: (tiny_config(**COMMON | ours), tiny.description, sampling, batch)
        for name, (ours, _) in LOSSES.items()
    }


@pytest.fixture(scope="module")
def on_two_ranks(jobs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    (folder / "jobs").write_bytes(pickle.dumps([*jobs.values()]))
    launcher, settings = torchrun(2, folder)
    script = Path(__file__).parents[2] / "support" / "gradients.py"
    subprocess.run(
        [sys.executable, *launcher, script, folder], env=os.environ | settings, check=True
    )
    return dict(zip(jobs, pickle.loads((folder / "found").read_bytes()), strict=True))


def by_trl(name, job, folder):
    """A function from weights to the loss and its gradient."""
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    (config, _, sampling, batch), base = job, StartingModel("tiny")
    options = GRPOConfig(
        folder,
        beta=0.1,
        use_bias_correction_kl=False,
        max_completion_length=sampling.max_tokens,
        use_cpu=True,
        bf16=False,
        report_to=[],
        **LOSSES[name][1],
    )
    model = AutoModelForCausalLM.from_pretrained(base.folder, dtype=torch.float32)
    rows = Dataset.from_list([{"prompt": "1"}])
    trainer = GRPOTrainer(model, len, options, rows, processing_class=base.tokenizer)
    trainer.current_gradient_accumulation_steps, trainer.use_vllm = 1, name == "sampler"

    def padded(sequences):
        return torch.nn.utils.rnn.pad_sequence([torch.tensor(each) for each in sequences], True)

    part, rewards = batch[1::2], torch.tensor([group.rewards for group in batch])
    samples = [each.tokens for group in part for each in group.completions]
    whole = [interleaved(c.tokens, c.observations) for group in part for c in group.completions]
    prompts = torch.tensor([group.prompt for group in part for _ in group.completions])
    tokens = padded([sequence for sequence, _ in whole])
    present = padded([[1] * len(sequence) for sequence, _ in whole])
    mask = padded([[int(n in own) for n in range(len(sequence))] for sequence, own in whole])
    assert mask.sum() < present.sum()
    sampler = torch.zeros(tokens.shape)
    sampler[mask > 0] = torch.tensor(
        [x for g in part for x in [*unpack_logprobs(g.logprobs)] or [np.nan] * g.token_count]
    ).float()
    if config.training.mask_truncated:
        mask *= torch.tensor([each[-1] in sampling.stop for each in samples])[:, None]
        assert 0 < mask[:, 0].sum() < len(mask)
    scale = {"group": rewards.std(1, keepdim=True) + 1e-4, "batch": rewards.std() + 1e-4, "none": 1}
    advantages = (rewards - rewards.mean(1, keepdim=True)) / scale[options.scale_rewards]
    with torch.no_grad():
        logits = model(torch.cat([prompts, tokens], 1)).logits[:, prompts.shape[1] - 1 : -1]
        first = logits.log_softmax(2).gather(2, tokens[..., None])[..., 0]
    inputs = {
        "prompt_ids": prompts,
        "prompt_mask": torch.ones_like(prompts),
        "completion_ids": tokens,
        "completion_mask": present,
        "tool_mask": mask,
        "advantages": advantages[1::2].flatten(),
        "old_per_token_logps": first,
        "ref_per_token_logps": first,
        "sampling_per_token_logps": sampler,
        "num_items_in_batch": mask.sum(),
    }

    def at(weights):
        model.load_state_dict(weights)
        model.zero_grad()
        (loss := trainer.compute_loss(model.train(), inputs)).backward()
        return loss.item(), {name: each.grad for name, each in model.named_parameters()}

    return at


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_and_its_gradient_are_trls(name, jobs, on_two_ranks, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    config, *rest = job = jobs[name]
    unpacked = replace_field(config, training=replace_field(config.training, micro_batch_tokens=1))
    ours = [last_update(Ranks(), each, *rest) for each in (config, unpacked)]
    theirs = by_trl(name, job, tmp_path)
    for weights, gradients, figures in (*ours, on_two_ranks[name]):
        loss, expected = theirs(weights)
        a, b = (torch.cat([each[n].flatten() for n in expected]) for each in (gradients, expected))
        assert (a - b).norm() < 1e-5 * b.norm()
        assert figures["loss"] == pytest.approx(loss, rel=1e-5)
        assert 0.02 < figures["clip_ratio"] < 0.98


def test_a_batch_that_is_all_masked_changes_nothing(tiny):
    group = Group(0, (1,), (Completion((1, 2), ()),) * 2, (0.0, 1.0))
    learner = Learner(tiny_config(mask_truncated=True), tiny.description, None, tiny.sampling)
    figures = learner.train([group] * 2)
    assert (figures["loss"], figures["grad_norm"], figures["skipped"]) == (0, 0, 0)


@pytest.mark.parametrize("schedule", ["linear", "cosine"])
def test_the_rate_falls_as_in_transformers(schedule):
    rules = TrainingConfig(schedule=schedule, warmup_steps=4, learning_rate=1, optimizer_steps=2)
    (theirs,) = get_scheduler(schedule, torch.optim.SGD([torch.ones(1)]), 4, 20).lr_lambdas
    rates = [learning_rate(rules, number, steps=10) for number in range(1, 22)]
    assert rates == pytest.approx([0.25, 0.5, 0.75, 1, *map(theirs, range(4, 21))])


def test_betas_and_weight_decay_are_adamws(jobs):
    config, description, _, batch = jobs["grpo"]
    rules = replace_field(config.training, betas=(0.5, 0.6), weight_decay=3.0)
    learner = Learner(replace_field(config, training=rules), description)
    ours = [*learner.weights.values()]
    theirs = [each.detach().clone() for each in ours]
    groups = [{"params": [w], "weight_decay": 3.0 * (w.ndim > 1)} for w in theirs]
    adam = torch.optim.AdamW(groups, 0.01, (0.5, 0.6))

    def follow(*_):
        for own, other in zip(ours, theirs, strict=True):
            other.grad = own.grad.clone()
        adam.step()

    learner._optimizer.register_step_pre_hook(follow)
    learner.train(batch)
    torch.testing.assert_close(ours, theirs, atol=1e-6, rtol=0)


@pytest.mark.parametrize(("soft", "totals"), [(0, (1, 1, 1, -1)), (10, (1, 0, -1, -1))])
def test_the_overlong_penalty_is_dapos(tiny, soft, totals):
    samples = [(1,) * 29 + (6,), (1,) * 34 + (6,), (1,) * 39 + (6,), (1,) * 40]
    group = Group(0, (1,), tuple(Completion(each, ()) for each in samples), (1.0,) * 4)
    rules = LengthConfig(overlong_penalty=2, overlong_tokens=soft)
    assert with_overlong_penalty(group, tiny.sampling, rules).rewards == totals
