"""One process that trains, checks, evaluates and generates, on one copy of a LoRA run's base."""

import asyncio
import json
import math
import shutil
import signal
import threading
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import psutil
import pytest
import torch
from msgspec.structs import replace as replace_field

from node.compute.launch import start_compute
from node.compute.sharing import ComputeUser, Priority
from node.errors import Refused
from node.proof.rollouts import Completion, Group, read_groups, write_groups
from node.proof.thresholds import PROFILES
from node.protocol.envelope import Key
from node.protocol.run import Policy
from node.protocol.tasks import GroupFile
from node.runtime.child.turns import Turns
from tests.support.bench import Bench
from tests.support.lora import Adapted
from tests.support.tiny import tiny_config
from tests.support.waiting import wait_for
from trainer.feed import Batch
from trainer.learner.learner import Learner
from trainer.loop import TrainingLoop
from trainer.metrics.events import read_events

RUN = """
model = "tiny"
steps = {steps}
evaluate_every = 2
quantization = "int4"
tasks = {{ source = "tiny", held_out = 20 }}
sampling = {{ group_size = 8, max_tokens = 1 }}
lora = {{ rank = 4 }}
training = {{ groups_per_step = 4, learning_rate = 1e-5, save_every = 1 }}
"""


@pytest.fixture
def device(tiny, tmp_path):
    run = Adapted(tiny.folder, tmp_path, optimizer_steps=1)
    shutil.copy(tiny.folder / "tokenizer.json", run.lora_spec.base)
    compute = start_compute(replace_field(tiny.recipe, lora=run.lora_spec.lora))
    learner = Learner(run.config, run.description, lora_spec=run.lora_spec, host=compute.policy)
    policies = [run.policy(seed, 0.05) for seed in (1, 2)]
    return SimpleNamespace(compute=compute, learner=learner, run=run, policies=policies)


def until_done(generator, count):
    made = {}
    while len(made) < count:
        made |= generator.advance([])
    return [made[ticket] for ticket in range(count)]


def tokens_of(groups):
    return [[each.tokens for each in group.completions] for group in groups]


@pytest.mark.parametrize("free", [math.inf, 0])
def test_samples_outlast_every_other_job_even_if_their_cache_gives_way(
    device, tiny, free, monkeypatch
):
    compute, (old, new) = device.compute, device.policies
    work = tiny.assignments(range(3))
    expected = compute.generator.make_groups(old, work, tiny.sampling)
    others = compute.generator.make_groups(new, work, tiny.sampling)
    assert tokens_of(others) != tokens_of(expected)
    batch = [replace(each, rewards=(1.0, 0.0) * 4) for each in others[:2]]
    alone = Learner(device.run.config, device.run.description, lora_spec=device.run.lora_spec)
    expected_norm = alone.train(batch)["grad_norm"]

    monkeypatch.setattr("node.model.memory.budget.MemoryBudget.free", lambda _: free)
    monkeypatch.setattr("node.model.weights._fill", lambda *_: pytest.fail("the base was read"))
    monkeypatch.setattr("node.compute.generator._TURN_SECONDS", 1e-3)
    engine = compute.policy.engine(old)

    def train():
        assert device.learner.train(batch)["grad_norm"] == pytest.approx(expected_norm)

    def check():
        (found,) = compute.checker.validate(
            new, [GroupFile(work, write_groups(others))], PROFILES["fp32"]
        )
        assert [each.judgement for each in found] == ["accepted"] * 3

    def evaluate():
        compute.evaluator.load(new)
        ended = compute.evaluator.advance([{0: replace(work[0], seeds=(0,))}])
        assert ended or until_done(compute.evaluator, 1)

    compute.generator.load(old)
    made = compute.generator.advance([dict(enumerate(work))])
    for job in (train, check, evaluate):
        while not engine.has_cache:
            made |= compute.generator.advance([])
        job()
        assert engine.has_cache == bool(free)
    while len(made) < 3:
        made |= compute.generator.advance([])
    made = [made[ticket] for ticket in range(3)]
    assert tokens_of(made) == tokens_of(expected)
    (found,) = compute.checker.validate(
        old, [GroupFile(work, write_groups(made))], PROFILES["fp32"]
    )
    assert [each.judgement for each in found] == ["accepted"] * 3
    assert device.learner._policy.model is engine.model is compute.policy.model(new)


def test_the_device_is_free_while_a_check_waits_for_its_graders(tiny, monkeypatch):
    compute = start_compute(tiny.recipe)
    file = GroupFile(tiny.assignments(), write_groups(tiny.groups()))
    graded = threading.Event()
    monkeypatch.setattr(compute.checker, "_check_rewards", lambda *_: graded.wait(60) and None)
    compute.checker.begin(tiny.folder, [file], PROFILES["fp32"])
    assert compute.checker.findings() is None
    assert compute.generator.make_groups(tiny.folder, tiny.assignments(), tiny.sampling)
    graded.set()
    (found,) = wait_for(compute.checker.findings)
    assert [each.judgement for each in found] == ["accepted"] * 2


@pytest.mark.parametrize("highest", [256.0, 1e9])
def test_in_fp16_the_gradient_is_that_of_fp32_even_after_an_overflow(
    tiny, tmp_path, highest, monkeypatch
):
    monkeypatch.setattr("node.model.loss_scaling._HIGHEST", highest)
    # Advantages as small as those of a large batch's tokens, whose gradients fp16 would lose.
    batch = [replace(each, rewards=(0.01, 0.0) * 4) for each in tiny.groups()]
    rules = {"scale_rewards": "none", "kl_coefficient": 0, "entropy_coefficient": 0}
    gradients = []
    for precision in ("fp32", "fp16"):
        run = Adapted(tiny.folder, tmp_path / precision, precision=precision, **rules)
        run.policy(1)
        assert not run.learner.train(batch)["skipped"]
        moments = run.learner._optimizer.state.values()
        gradients.append(torch.cat([each["exp_avg"].flatten() for each in moments]))
    assert run.learner._policy.model.dtype == torch.float16
    assert (gradients[1] - gradients[0]).norm() < 0.005 * gradients[0].norm()


def test_only_a_trusted_key_may_leave_out_the_proofs(tiny):
    work = [replace(each, is_trusted=True) for each in tiny.assignments()]
    groups = tiny.compute.generator.make_groups(tiny.folder, work, tiny.sampling)
    file = write_groups(groups)
    assert read_groups(file, [0, 1], tiny.recipe, is_trusted=True) == groups
    with pytest.raises(Refused, match="expected exactly the columns"):
        read_groups(file, [0, 1], tiny.recipe)
    first, *others = groups[0].completions
    cut = replace(groups[0], completions=(replace(first, logprobs=first.logprobs[2:]), *others))
    with pytest.raises(Refused, match="bytes are not those of"):
        read_groups(write_groups([cut]), [0], tiny.recipe, is_trusted=True)


def test_the_owners_groups_go_to_no_validator_and_a_strangers_do():
    own = Key()
    bench = Bench(own=[own.public], groups_per_step=2)
    stranger = bench.join()
    bench.join(key=own)
    samples = (Completion((1, 2), (), logprobs=bytes(4)),) * 2
    groups = [Group(0, (1,), samples, (0.0, 1.0)), Group(1, (1,), samples, (0.0, 0.0))]
    assert (bench.pool.goes_unchecked(own.public), bench.pool.is_proven(own.public)) == (True, True)
    assert not bench.pool.goes_unchecked(stranger.public)
    assert bench.hand_in(own, 0, groups) == "accepted"
    assert bench.submit(stranger, 0, 0, (0.0, 1.0)) == "pending"
    assert bench.jobs.groups == 1


async def test_every_evaluation_that_is_due_is_made_though_training_is_quicker():
    evaluated = []

    async def evaluate(policy):
        await asyncio.sleep(0.01)
        evaluated.append(policy.step)

    async def publish(step):
        return Policy(step, ""), 0

    feed = AsyncMock(is_interrupted=False)
    feed.next_batch.side_effect = lambda: Batch([], {"accepted_tokens": 1})
    learning = AsyncMock(skipped_steps=0, publish=publish, metrics=dict)
    learning.learn.return_value = {}
    config = replace_field(tiny_config(steps=7), evaluate_every=2)
    evaluator = SimpleNamespace(of=evaluate)
    await TrainingLoop(config, Policy(0, ""), feed, learning, Mock(), Mock(), evaluator).run()
    assert evaluated == [0, 2, 4, 6, 7]


async def test_an_evaluation_holds_back_generating_except_while_it_only_waits():
    turns = Turns()
    claims = []

    def advance(entering):
        claims.append([*turns._claims])
        return {0: "made"} if len(claims) == 3 else {}

    decoding = iter([True, False, False])
    evaluator = SimpleNamespace(load=Mock(), advance=advance, is_decoding=decoding.__next__)
    claim = Mock(side_effect=lambda: turns.claim(Priority.EVALUATING))
    user = ComputeUser(SimpleNamespace(evaluator=evaluator), claim, Mock())
    assert await user.evaluate(Path(), ["task"]) == ["made"]
    assert (claims, claim.call_count, turns._claims) == ([[Priority.EVALUATING]] * 3, 2, [])


@pytest.mark.slow
def test_the_owner_alone_has_one_child_checks_nothing_and_resumes_after_its_death(commands):
    config = commands.folder / "run.toml"
    config.write_text(RUN.format(steps=100_000))
    trainer, first = commands.start("trainer", "trainer", "start", config, "--local", 1)
    next(line for line in trainer.stdout if '"event": "step", "step": 5' in line)
    children = psutil.Process(trainer.pid).children(recursive=True)
    (child,) = [each for each in children if any("libtorch" in m.path for m in each.memory_maps())]
    child.send_signal(signal.SIGKILL)
    trainer.stdout.read()
    assert trainer.wait(60) == 1
    assert "Traceback" not in commands.log("trainer")
    assert "from the last save: `intellect-trainer start" in commands.log("trainer")

    (folder,) = commands.folder.glob("trainer/results/*")
    saved = max(e["step"] for e in read_events(folder / "metrics.jsonl") if e["event"] == "saved")
    config.write_text(RUN.format(steps=saved + 4))
    trainer, second = commands.start("trainer", "trainer", "start", config, "--local", 1)
    assert second["run"] == first["run"]
    assert second["step"] >= saved
    *_, ending = map(json.loads, trainer.stdout)
    assert trainer.wait(60) == 0
    nodes = {each["name"]: each for each in ending["nodes"]}
    assert (nodes["local-1"]["trained_on"], nodes["own-validator"]["accepted"]) == (
        4 * saved + 16,
        0,
    )
    events = list(read_events(folder / "metrics.jsonl"))
    steps = [each for each in events if each["event"] == "step"]
    assert all(each["sampler_known"] == 1 and each["sampler_gap"] < 0.01 for each in steps)
    assert {0, 2, saved + 4} <= {each["step"] for each in events if each["event"] == "evaluation"}
    kept = [next(folder.glob("checkpoints/*/")), folder / "adapter", folder / "model"]
    options = ("--tasks", "tiny", "--held-out", 5, "--samples", 1, "--max-tokens", 1)
    assert len(commands.json("trainer", "eval", *kept, *options)) == 3
