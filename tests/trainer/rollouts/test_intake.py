import pytest

from node.protocol.envelope import Key
from node.protocol.pool import Totals
from tests.support.desk import NONE, SIGNAL, Desk
from tests.support.waiting import refused


@pytest.fixture
def desk():
    return Desk()


def test_step_s_is_generated_with_policy_s_minus_two(desk):
    worker = desk.join()
    assert desk.open() == {0: (0, 2), 1: (0, 2), 2: (0, 2)}
    assert [desk.train(worker)["staleness"] for _ in range(4)] == [0, 1, 2, 2]
    assert desk.open() == {4: (2, 2), 5: (3, 2), 6: (4, 2)}


def test_only_accepted_groups_with_signal_fill_a_batch_and_the_step_reopens(desk):
    worker = desk.join()
    desk.open()
    desk.submit(worker, 0, 0, SIGNAL, SIGNAL)
    assert 0 not in desk.open()
    assert not desk.intake.batches.is_full
    desk.judge("inconclusive")
    assert desk.open()[0] == (0, 4)
    desk.submit(worker, 0, 2, SIGNAL, NONE)
    desk.judge()
    assert not desk.intake.batches.is_full
    assert desk.open()[0][1] > 4
    assert desk.totals(worker) == Totals(accepted=2, rejected=2, trained_on=0, credit=12)


def test_a_late_group_trains_until_it_is_too_stale(desk):
    fast = desk.join()
    for _ in range(4):
        desk.train(fast)
    slow = desk.join()
    assert desk.submit(slow, 0, 0, SIGNAL, SIGNAL) == "pending"
    desk.judge()
    assert desk.intake.take_batch()[1]["staleness"] == 4
    assert desk.submit(slow, 1, 0, SIGNAL) == "stale"
    assert desk.totals(slow) == Totals(accepted=2, rejected=1, credit=12)


def test_slots_are_filled_once_and_in_order(desk):
    worker = desk.join()
    desk.open()
    with refused("gap"):
        desk.submit(worker, 0, 1, SIGNAL)
    with refused("not-open"):
        desk.submit(worker, 0, 0, SIGNAL, SIGNAL, SIGNAL)
    with refused("not-invited"):
        desk.submit(Key(), 0, 0, SIGNAL)
    assert [desk.submit(worker, 0, 0, SIGNAL) for _ in range(2)] == ["pending"] * 2
    desk.now += 1
    assert desk.submit(worker, 0, 0, SIGNAL) == "duplicate"
    desk.judge()
    assert desk.totals(worker) == Totals(accepted=1, credit=6)


def test_work_on_an_orphaned_or_unpublished_policy_is_stale(desk):
    worker = desk.join()
    desk.open()
    assert desk.submit(worker, 0, 0, SIGNAL, policy=5) == "stale"
    assert desk.submit(worker, 7, 0, SIGNAL) == "stale"
    assert desk.submit(worker, 0, 0, SIGNAL) == "pending"


def test_without_the_online_filter_every_group_is_checked_and_trains():
    desk = Desk({"proven_after": 0, "spot_check_rate": 0}, online_filter=False)
    worker = desk.join()
    desk.open()
    assert desk.submit(worker, 0, 0, NONE, NONE) == "pending"
    desk.judge()
    assert desk.intake.batches.is_full


@pytest.mark.parametrize("level", range(5))
def test_any_async_level_sets_the_staleness(level):
    desk = Desk(async_level=level)
    worker = desk.join()
    assert [desk.train(worker)["staleness"] for _ in range(6)] == [min(n, level) for n in range(6)]


def test_fraud_throws_out_all_of_that_keys_waiting_groups(desk):
    cheat = desk.join()
    desk.open()
    desk.submit(cheat, 0, 0, SIGNAL, SIGNAL)
    desk.judge()
    desk.submit(cheat, 1, 0, SIGNAL)
    desk.submit(cheat, 2, 0, SIGNAL)
    desk.judge("fraud")
    assert not desk.intake.batches.is_full
    assert (list(desk.intake.jobs), desk.intake.pool.workers()) == ([], [])
    with refused("slashed"):
        desk.submit(cheat, 1, 1, SIGNAL)


def test_a_silent_worker_holds_nobody_up(desk):
    worker, _ = desk.join(), desk.join()
    for step in desk.open():
        desk.submit(worker, step, 0, SIGNAL)
        desk.judge()
    assert desk.open()[0] == (0, 1)
    assert desk.open(idle=True)[0] == (0, 2)


def test_a_validator_that_dies_only_delays_its_job(desk):
    worker = desk.join()
    desk.open()
    desk.submit(worker, 0, 0, SIGNAL)
    assert desk.intake.jobs.assign(worker.public) == []
    (job,) = desk.intake.jobs.assign(desk.validator.public)
    assert desk.intake.jobs.assign(desk.validator.public) == []
    desk.now += 60
    assert desk.intake.jobs.assign(desk.validator.public) == [job]


def test_a_new_key_gets_no_further_than_two_unchecked_submissions(desk):
    worker = desk.join()
    desk.open()
    assert [desk.submit(worker, step, 0, SIGNAL) for step in (0, 1)] == ["pending"] * 2
    with refused("busy"):
        desk.submit(worker, 2, 0, SIGNAL)


def test_a_run_without_signal_stops_instead_of_waiting():
    desk = Desk(max_filtered_groups=2)
    worker = desk.join()
    desk.open()
    desk.submit(worker, 0, 0, NONE, NONE)
    assert not desk.intake.has_run_dry
    desk.judge()
    assert desk.intake.has_run_dry
    assert 0 not in desk.open()


def test_a_cheat_cannot_end_the_run_with_made_up_groups_that_escape_the_spot_check():
    desk = Desk({"proven_after": 0}, max_filtered_groups=2)
    cheat = desk.join()
    desk.intake.slots.allowed[0] = 3
    desk.intake.review._lot = iter([1, 1, 0]).__next__
    desk.submit(cheat, 0, 0, NONE, NONE, NONE)
    assert desk.judge("fraud") == [cheat.public]
    assert not desk.intake.has_run_dry
    assert 0 in desk.open()


def test_the_reward_counts_solved_tasks_even_in_a_step_that_surplus_groups_fill():
    desk = Desk()
    worker = desk.join()
    desk.intake.slots.allowed[0] = 8
    desk.submit(worker, 0, 0, *[SIGNAL, NONE] * 4)
    desk.judge()
    for _ in range(2):
        _, figures = desk.intake.take_batch()
        assert (figures["reward"], figures["filtered"]) == (0.75, 0.5)
