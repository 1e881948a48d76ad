import random
from dataclasses import replace

import pytest

from node.proof.rollouts import read_groups, write_groups
from node.proof.thresholds import PROFILES
from node.protocol.pool import Finding
from node.protocol.tasks import Check
from sim.cheats.workers import QuantisedWeights
from tests.support.desk import NONE, SIGNAL, Desk
from trainer.pool.trust import Trust


def staffed(**rules):
    desk = Desk(rules, groups_per_step=200)
    worker, volunteer = desk.join(), desk.join("validator")
    desk.open()
    return desk, worker, volunteer


def without_signal(groups):
    return [replace(group, rewards=(0.0,) * 8) for group in groups]


@pytest.fixture
def prefill(tiny):
    """What an honest volunteer's prefill finds, rewards aside."""

    def find(group):
        work = tiny.assignments([group.slot])
        bare = tiny.compute.graded(work[0], group.without_proofs().completions)
        check = Check(work, write_groups([bare]), has_proofs=False)
        return tiny.compute.validate(tiny.folder, [check], PROFILES["fp32"])[0][0]

    tiny.groups()
    return find


def test_a_new_key_is_checked_in_full_and_a_proven_one_by_lot_unless_it_may_be_trained_on():
    desk, worker, _ = staffed(proven_after=4, spot_check_rate=0.25)
    desk.intake.review._lot = random.Random(0).random
    desk.submit(worker, 0, 0, *[NONE] * 4)
    assert desk.totals(worker).accepted == 0
    desk.judge()
    desk.submit(worker, 0, 4, *[NONE] * 160, *[SIGNAL] * 20)
    waiting = {case.for_volunteers: len(case.groups) for case in desk.intake.jobs}
    assert waiting[False] == 20
    assert 25 < waiting[True] < 55
    assert desk.totals(worker).accepted == 4 + 160 - waiting[True]


def test_the_fifth_marginal_group_slashes_and_a_graders_doubt_never_does():
    desk, worker, _ = staffed()
    desk.submit(worker, 0, 0, *[SIGNAL] * 50)
    assert desk.judge("inconclusive", "reward") == []
    desk.submit(worker, 0, 50, *[SIGNAL] * 4)
    assert desk.judge("inconclusive") == []
    desk.submit(worker, 0, 54, SIGNAL)
    assert desk.judge("inconclusive") == [worker.public]
    assert desk.member(worker).slashed.startswith("sequential: ")


@pytest.mark.parametrize(("share", "slashed"), [(0.01, False), (0.25, True)])
def test_the_sequential_test_over_a_long_run(share, slashed):
    rng, trust, broken = random.Random(0), Trust(), False
    for _ in range(200_000):
        trust.doubt(True) if rng.random() < share else trust.confirm()
        broken |= trust.is_broken
    assert broken == slashed


def test_a_volunteer_gets_neither_its_own_work_nor_what_may_be_trained_on():
    desk, worker, volunteer = staffed()
    desk.submit(worker, 0, 0, SIGNAL, NONE)
    assert desk.intake.jobs.assign(worker.public) == []
    (case,) = desk.intake.jobs.assign(volunteer.public)
    assert [group.slot for group in case.groups] == [1]


def test_a_volunteer_that_vanishes_delays_a_group_once():
    desk, worker, volunteer = staffed()
    jobs = desk.intake.jobs
    desk.submit(worker, 0, 0, NONE)
    jobs.idle.add(volunteer.public)
    assert jobs.available(desk.validator.public) == []
    jobs.assign(volunteer.public)
    desk.now += 6
    assert jobs.available(volunteer.public) == []
    desk.judge()
    assert desk.totals(worker).accepted == 1


def test_a_volunteers_word_stands_once_audits_have_proven_it(tiny, prefill):
    desk, worker, volunteer = staffed(proven_after=2, audit_rate=0, spot_check_rate=1)
    desk.hand_in(worker, 0, without_signal(tiny.groups()))
    desk.judge(by=volunteer, find=prefill)
    assert desk.totals(worker).accepted == 0
    assert desk.judge() == []
    desk.hand_in(worker, 0, without_signal(tiny.groups(range(2, 4))))
    desk.judge(by=volunteer, find=prefill)
    assert desk.totals(worker).accepted == desk.totals(volunteer).accepted == 4


def test_witnesses_expose_other_weights_and_the_volunteer_is_not_blamed(tiny, prefill):
    desk, worker, volunteer = staffed(proven_after=0, audit_rate=0, spot_check_rate=1)
    parquet = QuantisedWeights(tiny.recipe).roll_out(tiny.folder, tiny.assignments())
    forged = read_groups(parquet, range(2), tiny.recipe)
    desk.hand_in(worker, 0, without_signal(forged))
    desk.judge(by=volunteer, find=prefill)
    assert desk.totals(worker).accepted == 0
    assert desk.judge("fraud", "toploc") == [worker.public]


@pytest.mark.parametrize(
    ("finding", "reason"),
    [
        (Finding("accepted"), "witness"),
        (Finding("accepted", witnesses=(bytes(768),) * 8), "witness"),
        (Finding("fraud", "sampling"), "false-accusation"),
    ],
)
def test_a_false_verdict_costs_only_its_author_even_if_proven(tiny, finding, reason):
    desk, worker, volunteer = staffed(proven_after=0, audit_rate=0, spot_check_rate=1)
    desk.hand_in(worker, 0, without_signal(tiny.groups()))
    assert desk.judge(by=volunteer, find=lambda _: finding) == []
    assert desk.judge() == [volunteer.public]
    assert desk.member(volunteer).slashed.startswith(reason)
    assert desk.totals(worker).accepted == 2


def test_an_audit_slashes_both_a_cheat_and_the_volunteer_that_approved_it(tiny, prefill):
    desk, worker, volunteer = staffed(audit_rate=1)
    desk.hand_in(worker, 0, without_signal(tiny.groups()))
    desk.judge(by=volunteer, find=prefill)
    assert desk.judge("fraud") == [volunteer.public, worker.public]
