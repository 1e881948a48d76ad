"""From a validator's prefill to the learner."""

from contextlib import closing
from dataclasses import replace

import pytest

from node.proof.rollouts import write_groups
from node.proof.thresholds import PROFILES
from node.protocol.findings import Finding
from node.protocol.tasks import GroupFile
from tests.support.bench import SIGNAL, Bench
from tests.support.tiny import tiny_config
from trainer.learner.learner import Learner
from trainer.state.database import Database


def test_a_validators_logprobs_are_the_learners_own_until_the_weights_move(tiny):
    groups = [replace(each, rewards=SIGNAL * 4) for each in tiny.groups()]
    file = GroupFile(tiny.assignments(), write_groups(tiny.groups()))
    (findings,) = tiny.compute.checker.validate(tiny.folder, [file], PROFILES["fp32"])
    batch = [replace(groups[0], logprobs=findings[0].logprobs), groups[1]]
    learner = Learner(tiny_config(learning_rate=0.01), tiny.description)
    fresh, stale = learner.train(batch), learner.train(batch)
    share = groups[0].token_count / sum(each.token_count for each in groups)
    assert fresh["sampler_known"] == pytest.approx(share)
    assert fresh["sampler_gap"] < 0.002 < 0.05 < stale["sampler_gap"]  # A policy is in bf16.


@pytest.mark.parametrize(("sent", "kept"), [(b"ab" * 6, True), (b"", False), (b"ab" * 5, False)])
def test_logprobs_of_the_right_size_are_kept_also_through_a_restart(tmp_path, sent, kept):
    bench = Bench()
    bench.submit(bench.join(), 0, 0, SIGNAL, SIGNAL)
    bench.judge(find=lambda _: Finding("accepted", logprobs=sent))
    with closing(Database(tmp_path / "db")) as database:
        bench.restart(database)
    batch, figures = bench.steps.take_batch()
    assert batch[0].submission.logprobs == (dict.fromkeys((0, 1), sent) if kept else {})
    assert (figures["completion_tokens"], figures["truncated"], figures["reward_std"]) == (
        3,
        1,
        0.5,
    )


def test_a_high_async_level_opens_its_steps_with_no_other_key():
    bench = Bench(async_level=8, steps=20)
    bench.join()
    assert bench.open() == dict.fromkeys(range(9), 0)
