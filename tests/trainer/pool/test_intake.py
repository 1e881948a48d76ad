import random

import pytest

from node.protocol.envelope import Key
from node.protocol.pool import Totals
from tests.support.bench import NONE, SIGNAL, Bench
from tests.support.waiting import refused


@pytest.fixture
def bench():
    return Bench()


def test_step_s_is_generated_with_policy_s_minus_two(bench):
    worker = bench.join()
    assert bench.open() == {0: 0, 1: 0, 2: 0}
    assert [bench.train(worker)["staleness"] for _ in range(4)] == [0, 1, 2, 2]
    assert bench.open() == {4: 2, 5: 3, 6: 4}


def test_only_accepted_groups_with_signal_fill_a_batch_and_the_step_reopens(bench):
    worker = bench.join()
    bench.submit(worker, 0, 0, SIGNAL, SIGNAL)
    assert 0 not in bench.open()
    assert not bench.batches.is_full
    bench.judge("inconclusive")
    assert bench.steps.shortfall()[0] == 2
    bench.submit(worker, 0, 2, SIGNAL, NONE)
    bench.judge()
    assert not bench.batches.is_full
    assert bench.steps.shortfall()[0] == 1
    assert bench.totals(worker) == Totals(accepted=2, rejected=2, trained_on=0, credit=12)


def test_a_late_group_trains_until_it_is_too_stale(bench):
    fast = bench.join()
    for _ in range(4):
        bench.train(fast)
    slow = bench.join()
    assert bench.submit(slow, 0, 0, SIGNAL, SIGNAL) == "pending"
    bench.judge()
    assert bench.steps.take_batch()[1]["staleness"] == 4
    assert bench.submit(slow, 1, 0, SIGNAL) == "stale"
    assert bench.totals(slow) == Totals(accepted=2, rejected=1, credit=12)


def test_slots_are_filled_once_and_in_order(bench):
    worker = bench.join()
    bench.slots.allow(worker.public, 0, 2)
    with refused("gap"):
        bench.submit(worker, 0, 1, SIGNAL)
    with refused("not-open"):
        bench.submit(worker, 0, 0, SIGNAL, SIGNAL, SIGNAL, allow=False)
    with refused("not-invited"):
        bench.submit(Key(), 0, 0, SIGNAL)
    assert [bench.submit(worker, 0, 0, SIGNAL) for _ in range(2)] == ["pending"] * 2
    bench.now += 1
    assert bench.submit(worker, 0, 0, SIGNAL) == "duplicate"
    bench.judge()
    assert bench.totals(worker) == Totals(accepted=1, credit=6)


def test_work_on_an_orphaned_or_unpublished_policy_is_stale(bench):
    worker = bench.join()
    assert bench.submit(worker, 0, 0, SIGNAL, policy=5) == "stale"
    assert bench.submit(worker, 7, 0, SIGNAL) == "stale"
    assert bench.submit(worker, 0, 0, SIGNAL) == "pending"


def test_without_the_online_filter_every_group_is_checked_and_trains():
    bench = Bench({"proven_after": 0, "spot_check_rate": 0}, online_filter=False)
    worker = bench.join()
    assert bench.submit(worker, 0, 0, NONE, NONE) == "pending"
    bench.judge()
    assert bench.batches.is_full


@pytest.mark.parametrize("level", range(5))
def test_any_async_level_sets_the_staleness(level):
    bench = Bench(async_level=level)
    worker = bench.join()
    assert [bench.train(worker)["staleness"] for _ in range(6)] == [min(n, level) for n in range(6)]


def test_fraud_throws_out_all_of_that_keys_waiting_groups(bench):
    cheat = bench.join()
    bench.submit(cheat, 0, 0, SIGNAL, SIGNAL)
    bench.judge()
    bench.submit(cheat, 1, 0, SIGNAL)
    bench.submit(cheat, 2, 0, SIGNAL)
    bench.judge("fraud")
    assert not bench.batches.is_full
    assert (list(bench.jobs), bench.pool.workers()) == ([], [])
    with refused("slashed"):
        bench.submit(cheat, 1, 1, SIGNAL)


def test_a_run_without_signal_stops_instead_of_waiting():
    bench = Bench(max_filtered_groups=2)
    worker = bench.join()
    bench.submit(worker, 0, 0, NONE, NONE)
    assert not bench.steps.has_no_signal
    bench.judge()
    assert bench.steps.has_no_signal
    assert 0 not in bench.open()


@pytest.mark.parametrize("finding", [("fraud", "sampling"), ("inconclusive", "reward")])
def test_a_cheat_cannot_end_the_run_with_made_up_groups_that_escape_the_spot_check(finding):
    """The second finding is what a worker gets that understates its rewards."""
    escapes = 0
    for seed in range(20):
        bench = Bench({"proven_after": 0}, rng=random.Random(seed).random, max_filtered_groups=4)
        cheat = bench.join()
        escapes += bench.submit(cheat, 0, 0, *[NONE] * 4) == "accepted"
        bench.judge(*finding)
        assert not bench.steps.has_no_signal
        assert 0 in bench.open()
    assert escapes > 5


def test_proven_keys_that_find_no_signal_still_end_the_run_soon():
    bench = Bench({"proven_after": 0}, max_filtered_groups=50)
    worker = bench.join()
    for slot in range(0, 100, 10):
        bench.submit(worker, 0, slot, *[NONE] * 10)
        bench.judge()
    assert bench.steps.has_no_signal


def test_the_reward_counts_solved_tasks_even_in_a_step_that_surplus_groups_fill():
    bench = Bench()
    worker = bench.join()
    bench.submit(worker, 0, 0, *[SIGNAL, NONE] * 4)
    bench.judge()
    for _ in range(2):
        _, figures = bench.steps.take_batch()
        assert (figures["reward"], figures["filtered"]) == (0.75, 0.5)


def test_allowed_slots_are_taken_in_however_slow_the_verdicts_are(bench):
    worker = bench.join()
    assert {bench.submit(worker, 0, slot, SIGNAL) for slot in range(20)} == {"pending"}


def test_a_replayed_submission_never_counts_against_its_worker(bench):
    worker, sent = bench.join(), []
    for _ in range(6):
        bench.train(worker)
        sent.append(bench.last)
    late = bench.join()
    assert bench.submit(late, 0, 0, SIGNAL) == "stale"
    for submission in [*sent, bench.last] * 2:
        for key in (worker, late):
            bench.member(key).receipts.clear()  # Only the last few are kept.
        assert bench.intake.screen(submission).outcome in ("stale", "duplicate")
    assert (bench.totals(worker).rejected, bench.totals(late).rejected) == (0, 1)


def test_a_proven_worker_and_an_uncertified_validator_cannot_end_the_run_together():
    bench = Bench({"proven_after": 0, "spot_check_rate": 1, "audit_rate": 0}, max_filtered_groups=2)
    worker, accomplice = bench.join(), bench.join("validator")
    bench.audits.stands = lambda *_: True  # It has done the prefill, and overlooks the rewards.
    for slot in (0, 2):
        bench.submit(worker, 0, slot, NONE, NONE)
        bench.judge(by=accomplice)
    assert bench.totals(worker).accepted == 2
    bench.judge("inconclusive", "reward")
    assert not bench.steps.has_no_signal
