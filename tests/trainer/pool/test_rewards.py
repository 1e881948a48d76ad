"""What the pool makes of rewards that differ, and of those that the owner gives."""

from contextlib import closing

import pytest
from msgspec.structs import replace

from node.proof.rollouts import Group
from tests.support.bench import NONE, SIGNAL, Bench
from tests.support.network import RECIPE
from trainer.pool.groups import Grading
from trainer.state.database import Database


def bench_for(grader, **training):
    sources = (replace(RECIPE.sources[0], reward=grader),)
    return Bench(recipe=replace(RECIPE, sources=sources), **training)


@pytest.mark.parametrize(
    ("grader", "check", "dropped_for"),
    [
        ("math", "reward", None),
        ("code", "regrading", None),
        ("mine@1", "sampling", None),
        ("mine@1", "regrading", "users-code"),
    ],
)
def test_users_code_is_never_fraud(grader, check, dropped_for):
    bench = bench_for(grader)
    bench.submit(key := bench.join(), 0, 0, *[SIGNAL] * 20)
    slashed = bench.judge("inconclusive" if check == "regrading" else "fraud", check)
    assert slashed == ([] if dropped_for else [key.public])
    assert (bench.totals(key).rejected, bench.steps.is_full) == (20, False)
    (receipt,) = bench.member(key).receipts.values()
    assert receipt.reason.startswith(dropped_for or "")


def grade(bench, *rewards):
    """None stands for a function that failed."""
    (pending,) = bench.jobs.ungraded()
    gradings = [
        Grading(each or (), {} if each is None else {"a": each}, [("rewards/a", 1.0)])
        for each in rewards
    ]
    bench.triage.graded(pending, gradings)


def test_the_owners_rewards_decide_and_a_failed_group_earns_credit_but_ends_no_run():
    bench = bench_for("owner", max_filtered_groups=1)
    worker = bench.join()
    assert bench.submit(worker, 0, 0, NONE, NONE, SIGNAL) == "pending"
    assert (bench.take_job(), bench.steps.shortfall().get(0)) == ([], None)
    grade(bench, (5.0, 7.0), None, None)
    bench.judge()
    assert (bench.totals(worker).accepted, bench.steps.has_no_signal) == (3, False)
    bench.submit(worker, 0, 3, NONE)
    grade(bench, (1.0, 3.0))
    bench.judge()
    batch, metrics = bench.steps.take_batch()
    assert [each.group.rewards for each in batch] == [(5, 7), (1, 3)]
    assert (metrics["reward"], metrics["rewards/a"]) == (4, 1)


def test_groups_with_no_score_earn_credit_and_have_no_signal_and_no_mean_reward():
    bench = bench_for("owner", max_filtered_groups=2)
    bench.submit(worker := bench.join(), 0, 0, NONE, NONE, NONE)
    grade(bench, (), (), (-1.0, -3.0))
    bench.judge()
    assert (bench.totals(worker).accepted, bench.steps.has_no_signal) == (3, True)
    assert bench.batches.metrics.reward == -2


def test_a_group_that_a_worker_could_not_grade_is_dropped_and_both_sides_are_told(caplog):
    bench = bench_for("math")
    failed = [Group(n, (), (), (), failure="it was stopped") for n in range(40)]
    bench.hand_in(worker := bench.join(), 0, failed)
    (receipt,) = bench.member(worker).receipts.values()
    assert (receipt.check, receipt.reason) == ("grading-failed", "grading-failed: it was stopped")
    assert f"dropped a group of node: {receipt.reason}" in caplog.text
    assert (bench.totals(worker).rejected, bench.member(worker).trust.score) == (40, 0)


def test_after_a_restart_waiting_groups_are_graded_again_and_credited_once(tmp_path):
    bench = bench_for("owner")
    worker = bench.join()
    bench.submit(worker, 0, 0, NONE, NONE, NONE)
    grade(bench, SIGNAL, SIGNAL, SIGNAL)
    bench.judge()
    with closing(Database(tmp_path / "db")) as database:
        for _ in range(2):
            bench.restart(database)
    assert not bench.steps.is_full
    grade(bench, (2.0, 3.0), NONE, (4.0, 5.0))
    assert (bench.jobs.groups, bench.totals(worker).accepted) == (0, 3)
    assert [each.group.rewards for each in bench.steps.take_batch()[0]] == [(2, 3), (4, 5)]
