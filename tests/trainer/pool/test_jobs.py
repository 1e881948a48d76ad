import pytest
from msgspec.structs import replace

from node.proof.rollouts import Completion, Group
from node.protocol.findings import Check, Finding
from node.protocol.pool import Totals
from tests.support.bench import SIGNAL, Bench
from tests.support.network import RECIPE

WITH_CODE = replace(RECIPE, sources=(*RECIPE.sources, replace(RECIPE.sources[0], reward="code")))
BOTH = ("number", "code")
CRASH = Finding("inconclusive", Check.ENGINE, "the compute process was killed")


def test_a_validator_that_dies_only_delays_its_job():
    bench = Bench()
    other = bench.join("validator")
    bench.pool.certify(other.public)
    bench.submit(bench.join(), 0, 0, SIGNAL)
    job = bench.take_job()
    assert bench.take_job(other) == []
    bench.now += 46
    assert bench.take_job(bench.join("validator", other)) == job


def test_nobody_checks_their_own_groups():
    bench = Bench()
    bench.pool.certify((worker := bench.join()).public)
    bench.submit(worker, 0, 0, SIGNAL)
    assert bench.take_job(bench.join("validator", worker)) == []
    assert bench.take_job()


def test_an_uncertified_validators_time_goes_by_the_size_of_the_model_and_the_job():
    bench = Bench(recipe=replace(RECIPE, model=replace(RECIPE.model, parameters=32 * 10**9)))
    samples = (Completion(range(32_000), ()),) * 16
    bench.hand_in(bench.join(), 0, [Group(0, (1,), samples, (0.0,) * 16)])
    job = bench.take_job(bench.join("validator"))
    bench.wait(3000)
    assert bench.take_job() == []
    bench.wait(300)
    assert bench.take_job() == job


def test_a_late_verdict_of_a_certified_validator_counts_once():
    bench = Bench()
    worker, other = bench.join(), bench.join("validator")
    bench.pool.certify(other.public)
    bench.submit(worker, 0, 0, SIGNAL)
    job = bench.take_job()
    bench.wait(10)
    assert bench.take_job(other) == job
    for validator in (bench.validator, other):
        bench.answer(job, validator, lambda _: Finding("accepted"))
        assert bench.totals(worker).accepted == 1


def test_a_job_is_about_a_minute_of_its_validators_measured_work():
    bench = Bench()
    worker = bench.join()
    for slot in range(12):
        bench.submit(worker, 0, slot, SIGNAL)
    job = bench.take_job()
    bench.wait(14)
    bench.answer(job, bench.validator, lambda _: Finding("accepted"))
    assert (len(job), len(bench.take_job())) == (1, 4)


@pytest.mark.parametrize("failure", [CRASH, Finding("inconclusive", Check("version"), "upgrade")])
def test_a_validators_crash_is_nobodys_strike_and_another_takes_the_groups(failure):
    bench = Bench({"proven_after": 1})
    worker, other = bench.join(), bench.join("validator")
    bench.train(worker)
    bench.pool.certify(other.public)
    bench.submit(worker, 1, 0, SIGNAL)
    bench.judge(find=lambda _: failure)
    assert (bench.pool.is_proven(worker.public), bench.totals(bench.validator).accepted) == (
        True,
        2,
    )
    bench.judge(by=other)
    assert bench.totals(worker) == Totals(accepted=3, credit=18)


def test_groups_that_crash_every_validator_are_dropped_in_the_end_with_no_strike():
    bench = Bench()
    bench.submit(worker := bench.join(), 0, 0, SIGNAL, SIGNAL)
    bench.judge(find=lambda _: CRASH)
    (receipt,) = bench.member(worker).receipts.values()
    assert (receipt.outcome, bench.totals(worker)) == ("inconclusive", Totals())
    assert "no fault of its own" in receipt.reason
    assert 0 in bench.open()


def test_a_worker_gets_only_the_tasks_that_a_certified_validator_can_check():
    bench = Bench(recipe=WITH_CODE)
    worker = bench.join(rewards=BOTH)
    assert bench.member(worker).invite.rewards == ("number",)
    bench.join("validator", bench.validator, rewards=BOTH)
    bench.join(key=worker, rewards=BOTH)
    assert bench.member(worker).invite.rewards == BOTH
    assert bench.submit(worker, 0, 0, SIGNAL) == "pending"  # It was drawn just before.


def test_groups_that_no_validator_can_check_any_more_hold_nothing_up():
    bench = Bench(recipe=WITH_CODE, groups_per_step=20)
    bench.join("validator", bench.validator, rewards=BOTH)
    worker = bench.join(rewards=BOTH)
    bench.submit(worker, 0, 0, *[SIGNAL] * 20, graders=BOTH)
    bench.join("validator", bench.validator)
    bench.judge()
    assert 0 < bench.jobs.groups == 20 - bench.totals(worker).accepted == bench.steps.shortfall()[0]
    assert bench.ask(worker)[0]


def test_groups_that_went_stale_behind_a_validators_crash_are_not_held_against_the_worker():
    bench = Bench(async_level=0, max_staleness=0)
    bench.submit(unlucky := bench.join(), 0, 0, SIGNAL)
    bench.answer(bench.take_job(), bench.validator, lambda _: CRASH)
    bench.submit(bench.join(), 0, 0, SIGNAL, SIGNAL)
    bench.answer(bench.take_job(), bench.validator, lambda _: Finding("accepted", Check.SAMPLING))
    bench.steps.take_batch()
    (receipt,) = bench.member(unlucky).receipts.values()
    assert (receipt.outcome, bench.totals(unlucky)) == ("stale", Totals())


@pytest.mark.parametrize(("seconds", "checks"), [(0.2, True), (4, False)])
def test_a_friend_far_slower_at_checking_than_another_is_left_to_generate(seconds, checks):
    bench = Bench()
    worker, friend = bench.join(), bench.join()
    bench.pool.certify(friend.public)
    member = bench.member(friend)
    member.heartbeat = replace(member.heartbeat, roles=("inference", "validator"))
    for slot, (validator, taken) in enumerate([(bench.validator, 0.1), (friend, seconds)]):
        bench.submit(worker, 0, slot, SIGNAL)
        job = bench.take_job(validator)
        bench.wait(taken)
        bench.answer(job, validator, lambda _: Finding("accepted"))
    bench.submit(worker, 1, 0, SIGNAL)
    assert bool(bench.take_job(friend)) == checks
