"""A new device's first groups, and its later ones in the light of those."""

from contextlib import closing

import msgspec
import numpy as np
import pytest
from msgspec.structs import asdict

from node.errors import Refused, UserError
from node.proof.polynomial import pack_witness
from node.proof.rollouts import Completion, Group
from node.proof.thresholds import PROFILES, judge
from node.protocol.envelope import Key
from node.protocol.fields import encode, short
from node.protocol.findings import Check, Finding
from node.protocol.pool import Totals
from node.protocol.thresholds import Statistics
from tests.support.bench import NONE, SIGNAL, Bench
from trainer.pool.membership.member import Member
from trainer.pool.membership.views import describe_member
from trainer.state.database import Database

TOKENS = 320


@pytest.fixture
def bench():
    return Bench({"thresholds": PROFILES["fp16"]}, groups_per_step=64)


def send(bench, key, count, tokens=TOKENS, rewards=SIGNAL):
    first, samples = bench.slots.filled(key.public, 0), (Completion((1,) * (tokens // 2), ()),) * 2
    return bench.hand_in(key, 0, [Group(first + n, (1,), samples, rewards) for n in range(count)])


def find(bench, mantissa, margin=0.0, by=None):
    """The certified validator measures these statistics in every group that waits."""
    statistics = Statistics(0, mantissa, mantissa, margin, 0)
    return bench.judge(
        by=by, find=lambda g: judge(statistics, g.token_count, bench.practices.thresholds)
    )


def work(bench, key, count, mantissa, **more):
    send(bench, key, count, **more)
    return find(bench, mantissa)


def practise_again(bench, key, mantissa):
    (lease,) = bench.ask(key)
    return work(bench, key, len(lease.slots), mantissa)


def trust(bench, key):
    return describe_member(bench.pool, key.public)["trust"]


def test_practice_earns_nothing_and_is_not_trained_on_or_waited_for(bench):
    key = bench.join(setup="a")
    send(bench, key, 7)
    assert bench.steps.shortfall()[0] == 64
    find(bench, 0.03)
    assert trust(bench, key) == "practising"
    work(bench, key, 1, 0.03)
    assert (trust(bench, key), bench.totals(key)) == ("new", Totals())
    assert [*bench.member(key).receipts.values()][-1].outcome == "practice"
    assert bench.steps.shortfall()[0] == 64
    work(bench, key, 2, 0.03)
    assert (bench.totals(key).accepted, bench.steps.shortfall()[0]) == (2, 62)


def test_one_long_group_is_enough_and_the_next_counts_though_it_was_sent_before_the_verdict(bench):
    key = bench.join(setup="a")
    send(bench, key, 1, tokens=16_000)
    send(bench, key, 1, tokens=16_000)
    find(bench, 0.03)
    assert bench.totals(key) == Totals(accepted=1, credit=16_000)


def test_a_worker_is_given_what_its_practice_lacks_and_then_a_share_by_its_speed(bench):
    key = bench.join(setup="a")
    work(bench, key, 3, 0.03)
    (lease,) = bench.ask(key)
    assert (len(lease.slots), lease.due) == (5, None)
    bench.wait(10)
    send(bench, key, 5)
    assert bench.ask(key) == [None]
    find(bench, 0.03)
    (lease,) = bench.ask(key)
    assert len(lease.slots) == 64
    assert lease.due > bench.now


def test_a_run_that_starts_with_several_waits_until_each_has_passed_or_failed():
    bench = Bench({"thresholds": PROFILES["fp16"]}, {"start_with": 4}, groups_per_step=64)
    quick, slow, unlike = (bench.join(setup="a") for _ in range(3))
    work(bench, quick, 8, 0.03)
    work(bench, unlike, 3, 1.0)
    bench.steps.is_awaited = True
    for_quick, for_slow = bench.ask(quick, slow)
    assert (for_quick, bool(for_slow)) == (None, True)
    assert "1 more member to end practice" in bench.steps.activity
    work(bench, slow, 8, 0.03)
    assert bench.ask(quick) != [None]


def test_only_a_certified_validator_judges_practice(bench):
    key, volunteer = bench.join(setup="a"), bench.join("validator")
    send(bench, key, 8, rewards=NONE)
    assert bench.take_job(volunteer) == []


@pytest.mark.parametrize(
    ("mantissa", "told"),
    [(0.9, "mean mantissa 0.9, limit 0.69"), (3.0, "worst mantissa 3"), (0.6, "over 2065 tokens")],
    ids=["marginal", "beyond gross", "only when pooled"],
)
def test_an_unlike_device_is_turned_away_until_the_owner_widens(
    bench, mantissa, told, caplog, tmp_path
):
    key = bench.join(setup="a")
    assert work(bench, key, 8, mantissa) == bench.strikes == []
    for call in (lambda: bench.join(key=key, setup="a"), lambda: send(bench, key, 1)):
        with pytest.raises(Refused, match=told):
            call()
    assert told in caplog.text
    assert f"intellect-trainer widen {short(key.public)}" in caplog.text
    member = bench.member(key)
    assert (member.slashed, member.trust.score, member.totals) == (None, 0, Totals())
    assert (trust(bench, key), bench.ask(key)) == ("failed practice", [None])

    with closing(Database(tmp_path / "db")) as database:
        bench.restart(database)
        assert trust(bench, key) == "failed practice"
        bench.practices.widen(key.public)
        bench.restart(database)
    bench.join(key=key, setup="a")
    for _ in range(2):
        work(bench, key, 8, mantissa)
    assert bench.totals(key).accepted == 8


def test_wider_thresholds_in_the_config_give_another_try(bench, tmp_path):
    work(bench, key := bench.join(setup="a"), 8, 0.9)
    with closing(Database(tmp_path / "db")) as database:
        database.record(bench.durable)
        wider = Bench({"thresholds": PROFILES["bf16"]})
        wider.restart(database)
    assert trust(wider, key) == "practising"


@pytest.mark.parametrize("found", [Finding("fraud", Check.ASSIGNMENT, "other"), None])
def test_no_thresholds_are_widened_for_what_rounding_cannot_explain(bench, found):
    send(bench, key := bench.join(setup="a"), 8)
    assert (bench.judge(find=lambda _: found) if found else find(bench, 0.03, margin=3.0)) == []
    assert "widen" not in describe_member(bench.pool, key.public)["activity"]
    with pytest.raises(UserError, match="more than rounding explains"):
        bench.practices.widen(key.public)
    assert bench.practices.thresholds == PROFILES["fp16"]


def test_a_marginal_group_only_starts_the_row_again(bench):
    key = bench.join(setup="a")
    for count, mantissa in ((7, 0.03), (1, 0.9), (7, 0.03), (1, 0.9), (7, 0.03)):
        work(bench, key, count, mantissa)
        assert trust(bench, key) == "practising"
    work(bench, key, 1, 0.03)
    assert trust(bench, key) == "new"


def test_another_setup_practises_again_and_a_known_one_does_not(bench):
    work(bench, key := bench.join(setup="a"), 8, 0.03)
    bench.join(key=key, setup="b")
    assert work(bench, key, 8, 3.0) == []
    bench.join(key=key, setup="a")
    work(bench, key, 1, 0.03)
    assert bench.totals(key) == Totals(accepted=1, credit=TOKENS)


def test_another_setup_is_no_escape_from_a_verdict_even_through_a_restart(bench, tmp_path):
    work(bench, key := bench.join(setup="a"), 8, 0.03)
    send(bench, key, 1)
    bench.join(key=key, setup="b")
    send(bench, newcomer := bench.join(setup="a"), 1)
    with closing(Database(tmp_path / "db")) as database:
        bench.restart(database)
    assert find(bench, 30.0) == [key.public]
    assert trust(bench, newcomer) == "failed practice"


def test_a_key_has_only_so_many_setups(bench):
    key = Key()
    for number in range(8):
        bench.join(key=key, setup=f"{number}")
    with pytest.raises(Refused, match="8 other engines or devices"):
        bench.join(key=key, setup="one more")
    bench.join(key=key, setup="0")


def test_a_member_that_was_stored_without_a_practice_has_passed_with_its_first_setup(bench):
    key = bench.join()
    stored = msgspec.msgpack.decode(encode(bench.member(key)))
    del stored["practices"], stored["widened"], stored["heartbeat"]["setup"]
    bench.pool.members[key.public] = msgspec.convert(stored, Member)
    assert trust(bench, key) == "new"
    assert [trust(bench, bench.join(key=key, setup=each)) for each in "ab"] == ["new", "practising"]


def test_a_key_that_the_owner_trusts_needs_no_practice_and_is_not_slashed_for_rounding(bench):
    bench.pool.certify((key := bench.join(setup="a")).public)
    work(bench, key, 1, 0.03)
    assert work(bench, key, 20, 3.0) == []
    assert bench.totals(key) == Totals(accepted=1, rejected=20, credit=TOKENS)


def test_a_pardoned_key_practises_again(bench):
    key = bench.join()
    assert work(bench, key, 1, 3.0) == [key.public]
    bench.pool.pardon(key.public)
    assert work(bench, key, 1, 3.0) == []


def test_no_group_is_trained_on_of_a_cheat_that_behaved_in_practice(bench):
    work(bench, key := bench.join(setup="a"), 8, 0.03)
    for _ in range(20):  # These are within `noise`.
        assert work(bench, key, 3, 0.45) == []
        if trust(bench, key) == "practising":
            work(bench, key, 8, 0.45)  # It made these before it was told, so they set no standard.
            practise_again(bench, key, 0.03)
    assert (bench.totals(key).accepted, bench.steps.shortfall()[0]) == (0, 64)


def test_a_device_whose_rounding_has_changed_practises_again_and_goes_on(bench):
    work(bench, key := bench.join(setup="a"), 8, 0.0)
    work(bench, key, 8, 0.3)
    assert (trust(bench, key), bench.member(key).trust.score) == ("practising", 0)
    practise_again(bench, key, 0.3)
    work(bench, key, 8, 0.3)
    assert bench.totals(key) == Totals(accepted=8, rejected=8, credit=8 * TOKENS)


@pytest.mark.parametrize(("own", "is_slashed"), [(0.03, True), (0.4, False)])
def test_marginal_groups_only_turn_away_a_device_that_was_always_near_the_limit(
    bench, own, is_slashed
):
    work(bench, key := bench.join(setup="a"), 8, own)
    assert bool(work(bench, key, 6, 0.8)) == is_slashed
    if not is_slashed:
        assert trust(bench, key) == "failed practice"
        bench.practices.widen(key.public)
        assert judge(Statistics(0, 0.8, 0.8, 0, 0), TOKENS, bench.practices.thresholds).check == ""


def test_a_certified_validator_slashes_by_statistics_only_a_device_that_it_has_agreed_with(bench):
    work(bench, key := bench.join(setup="a"), 8, 0.03)
    bench.pool.certify((other := bench.join("validator")).public)

    def judged_by_other(count, mantissa):
        send(bench, key, count)
        return find(bench, mantissa, by=other)

    assert judged_by_other(7, 3.0) == judged_by_other(1, 0.03) == []
    assert bench.totals(key) == Totals(accepted=1, rejected=7, credit=TOKENS)
    assert judged_by_other(1, 3.0) == [key.public]


def test_a_new_device_of_the_owner_slashes_nobody(bench):
    worker, volunteer = bench.join(setup="a"), bench.join("validator", setup="a")
    work(bench, worker, 8, 0.03)
    audit(bench, worker, volunteer, 0)
    bench.join("validator", bench.validator, setup="another card")
    assert work(bench, worker, 16, 3.0) == practise_again(bench, worker, 3.0) == []
    assert trust(bench, worker) == "failed practice"
    assert audit(bench, bench.join(), volunteer, 3) == bench.strikes == []
    assert trust(bench, volunteer) == "practising"


def audit(bench, worker, volunteer, error, judgement="accepted"):
    """Of eight groups, in which the volunteer's top values are all off by this much."""

    def shown(error, judgement):
        places = np.arange(128)
        witnesses = (pack_witness(places, np.full(128, 0x3F80 + error)),) * 2
        statistics = asdict(Statistics(0, 0, 0, 0, 0))
        check = "sampling" * (judgement != "accepted")
        return lambda _: Finding(
            judgement, Check(check), statistics=statistics, witnesses=witnesses
        )

    send(bench, worker, 8, rewards=NONE)
    bench.judge(by=volunteer, find=shown(error, judgement))
    return bench.judge(find=shown(0, "accepted"))


@pytest.mark.parametrize("judgement", ["accepted", "inconclusive", "fraud"])
def test_a_new_validator_that_rounds_differently_is_turned_away_and_not_slashed(bench, judgement):
    worker, volunteer = bench.join(), bench.join("validator", setup="a")
    assert audit(bench, worker, volunteer, 3, judgement) == bench.strikes == []
    with pytest.raises(Refused, match="worst mantissa 3"):
        bench.join("validator", volunteer, setup="a")
    send(bench, worker, 1, rewards=NONE)
    assert (bench.take_job(volunteer), bench.totals(worker).accepted) == ([], 8)


def test_a_validator_earns_and_answers_for_its_verdicts_once_it_has_passed(bench):
    worker, volunteer = bench.join(), bench.join("validator", setup="a")
    audit(bench, worker, volunteer, 0)
    assert (trust(bench, volunteer), bench.totals(volunteer).credit) == ("new", 0)
    audit(bench, worker, volunteer, 0)
    assert bench.totals(volunteer).accepted == 8
    assert audit(bench, worker, volunteer, 0, "fraud") == [volunteer.public]
