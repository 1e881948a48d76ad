import random
from dataclasses import replace

import pytest

from node.proof.rollouts import read_groups, write_groups
from node.proof.thresholds import PROFILES
from node.protocol.findings import Check, Finding
from node.protocol.tasks import GroupFile
from sim.cheats.workers import QuantisedWeights
from tests.support.bench import NONE, SIGNAL, Bench
from trainer.pool.groups import GroupState
from trainer.pool.membership.trust import Trust


def staffed(**rules):
    bench = Bench(rules, groups_per_step=200)
    worker, uncertified = bench.join(), bench.join("validator")
    return bench, worker, uncertified


def without_signal(groups):
    return [replace(group, rewards=(0.0,) * 8) for group in groups]


@pytest.fixture
def prefill(tiny):
    """What an honest uncertified's prefill finds, rewards aside."""

    def find(group):
        work = tiny.assignments([group.slot])
        bare = tiny.compute.generator.graded(work[0], group.without_proofs().completions)
        check = GroupFile(work, write_groups([bare]), has_proofs=False)
        return tiny.compute.checker.validate(tiny.folder, [check], PROFILES["fp32"])[0][0]

    tiny.groups()
    return find


def test_a_new_key_is_checked_in_full_and_a_proven_one_by_lot_unless_it_may_be_trained_on():
    bench, worker, _ = staffed(proven_after=4, spot_check_rate=0.25)
    bench.submit(worker, 0, 0, *[NONE] * 4)
    assert bench.totals(worker).accepted == 0
    bench.judge()
    bench.submit(worker, 0, 4, *[NONE] * 160, *[SIGNAL] * 20)
    waiting = {pending.state is GroupState.OFFERED: len(pending.groups) for pending in bench.jobs}
    assert waiting[False] == 20
    assert 25 < waiting[True] < 55
    assert bench.totals(worker).accepted == 4 + 160 - waiting[True]


def test_the_fifth_marginal_group_slashes_and_a_graders_doubt_never_does():
    bench, worker, _ = staffed()
    bench.submit(worker, 0, 0, *[SIGNAL] * 50)
    assert bench.judge("inconclusive", "reward") == []
    bench.submit(worker, 0, 50, *[SIGNAL] * 4)
    assert bench.judge("inconclusive") == []
    bench.submit(worker, 0, 54, SIGNAL)
    assert bench.judge("inconclusive") == [worker.public]
    assert bench.member(worker).slashed.startswith("sequential: ")


@pytest.mark.parametrize(("share", "slashed"), [(0.01, False), (0.25, True)])
def test_the_sequential_test_over_a_long_run(share, slashed):
    rng, trust, broken = random.Random(0), Trust(), False
    for _ in range(200_000):
        trust.doubt(True) if rng.random() < share else trust.confirm()
        broken |= trust.is_broken
    assert broken == slashed


def test_an_uncertified_validator_gets_nothing_that_may_be_trained_on():
    bench, worker, uncertified = staffed()
    bench.submit(worker, 0, 0, SIGNAL, NONE)
    (pending,) = bench.take_job(uncertified)
    assert [group.slot for group in pending.groups] == [1]


def test_an_uncertified_validator_that_vanishes_delays_a_group_once():
    bench, worker, uncertified = staffed()
    bench.submit(worker, 0, 0, NONE)
    bench.jobs.ask(uncertified.public)
    assert bench.take_job() == []
    bench.now += 6
    assert bench.take_job(uncertified) == []
    bench.judge()
    assert bench.totals(worker).accepted == 1


def test_an_uncertified_validators_word_stands_once_audits_have_proven_it(tiny, prefill):
    bench, worker, uncertified = staffed(proven_after=2, audit_rate=0, spot_check_rate=1)
    bench.hand_in(worker, 0, without_signal(tiny.groups()))
    bench.judge(by=uncertified, find=prefill)
    assert bench.totals(worker).accepted == 0
    assert bench.judge() == []
    bench.hand_in(worker, 0, without_signal(tiny.groups(range(2, 4))))
    bench.judge(by=uncertified, find=prefill)
    assert bench.totals(worker).accepted == bench.totals(uncertified).accepted == 4


def test_witnesses_expose_other_weights_and_the_validator_is_not_blamed(tiny, prefill):
    bench, worker, uncertified = staffed(proven_after=0, audit_rate=0, spot_check_rate=1)
    parquet = tiny.file_from(tiny.as_a(QuantisedWeights), tiny.assignments())
    forged = read_groups(parquet, range(2), tiny.recipe)
    bench.hand_in(worker, 0, without_signal(forged))
    bench.judge(by=uncertified, find=prefill)
    assert bench.totals(worker).accepted == 0
    assert bench.judge("fraud", "toploc") == [worker.public]


@pytest.mark.parametrize(
    ("finding", "reason"),
    [
        (Finding("accepted"), "witness"),
        (Finding("accepted", witnesses=(bytes(768),) * 8), "witness"),
        (Finding("fraud", Check.SAMPLING), "false-accusation"),
    ],
)
def test_a_false_verdict_costs_only_its_author_even_if_proven(tiny, finding, reason):
    bench, worker, uncertified = staffed(proven_after=0, audit_rate=0, spot_check_rate=1)
    bench.hand_in(worker, 0, without_signal(tiny.groups()))
    assert bench.judge(by=uncertified, find=lambda _: finding) == []
    assert bench.judge() == [uncertified.public]
    assert bench.member(uncertified).slashed.startswith(reason)
    assert bench.totals(worker).accepted == 2


def test_an_audit_slashes_both_a_cheat_and_the_validator_that_approved_it(tiny, prefill):
    bench, worker, uncertified = staffed(audit_rate=1)
    bench.hand_in(worker, 0, without_signal(tiny.groups()))
    bench.judge(by=uncertified, find=prefill)
    assert bench.judge("fraud") == [uncertified.public, worker.public]


def test_each_marginal_submission_is_kept_as_a_strike_until_the_record_is_clean_again():
    bench, worker, _ = staffed()
    seen = []
    for slot, judgement in enumerate(["inconclusive"] * 2 + ["accepted"] * 12 + ["inconclusive"]):
        bench.submit(worker, 0, slot, SIGNAL)
        bench.judge(judgement)
        seen += [(each.slashes, each.is_first) for each in bench.strikes]
    assert seen == [(False, True), (False, False), (False, True)]


@pytest.mark.parametrize(
    ("finding", "is_slashed"),
    [(Finding("inconclusive", Check.REWARD), False), (Finding("fraud", Check.SAMPLING), True)],
)
def test_a_validator_that_has_lost_its_seat_is_still_audited(tiny, finding, is_slashed):
    bench, subnet = Bench(pool={"max_per_subnet": 1}), "203.0.113.0/24"
    uncertified, worker = bench.join("validator", subnet=subnet), bench.join()
    bench.hand_in(worker, 0, without_signal(tiny.groups()))
    bench.judge(by=uncertified, find=lambda _: finding)
    bench.now += 46
    bench.join("validator", bench.validator)
    bench.join(subnet=subnet)
    assert bench.judge() == [uncertified.public] * is_slashed
    assert bench.totals(worker).accepted == 2
