"""Plans in which certified friends train too."""

import dataclasses
import random
from importlib.resources import files

import pytest
from msgspec.structs import replace

from node.errors import UserError
from sim.virtual.faults import explore
from sim.virtual.forecast import pace_of
from sim.virtual.spec import Friends, Workers, load_plan
from trainer.pool.gradients.friends import Friends as KnownFriends
from trainer.pool.gradients.jobs import GradientJobs
from trainer.pool.gradients.tally import Tally


def equals(cards=5, steps=40):
    plan = load_plan("equals")
    friends = (replace(plan.friends[0], count=cards - 1),) if cards > 1 else ()
    return dataclasses.replace(plan, friends=friends, config=replace(plan.config, steps=steps))


def small(cards=4, steps=8):
    """A step of about 20 s, which is quick to simulate."""
    plan = equals(cards, steps)
    config = replace(plan.config, training=replace(plan.config.training, groups_per_step=8))
    work = replace(plan.work, mean_tokens=300, prompt_tokens=30, adapter_parameters=5e6)
    owner = replace(plan.owner, publish_seconds=0.2, cache_tokens=6000)
    friends = tuple(replace(each, cache_tokens=6000, megabits_up=100) for each in plan.friends)
    return dataclasses.replace(plan, config=config, work=work, owner=owner, friends=friends)


def speedup(plan, seed=0):
    return plan.seconds_alone / pace_of(plan, seed).seconds_per_step


def failures(seeds):
    return [(seed, text) for seed, texts in explore(small(), seeds) for text in texts]


def test_five_equal_cards_pass_what_any_number_could_that_only_generate():
    plan = equals(steps=10)
    assert speedup(plan) > 4 > plan.seconds_alone / plan.batch_seconds


@pytest.mark.soak
@pytest.mark.parametrize(("cards", "least"), [(1, 0.95), (5, 4), (16, 12)])
@pytest.mark.parametrize("seed", range(3))
def test_each_card_adds_nearly_its_whole_speed(cards, least, seed):
    assert least <= speedup(equals(cards), seed) <= 1.1 * cards


def with_one_more(plan, rng):
    """A friend or a stranger, from a laptop on a poor line to a card four times the owner's."""
    speed, line = 10 ** rng.uniform(-2, 0.6), 10 ** rng.uniform(0, 2)
    rates = {"tokens_per_second": 750 * speed, "megabits_up": line, "megabits_down": 5 * line}
    rates["cache_tokens"] = 36000
    if rng.random() < 0.3:
        return dataclasses.replace(plan, workers=(*plan.workers, Workers(**rates)))
    trains = 720 * speed * 2 ** rng.uniform(-1, 1)
    friend = Friends(
        **rates, trains_per_second=trains, checks_per_second=4 * trains, gives_up_cache=True
    )
    return dataclasses.replace(plan, friends=(*plan.friends, friend))


@pytest.mark.soak
@pytest.mark.timeout(900)
@pytest.mark.parametrize("seed", range(3))
def test_no_further_machine_slows_a_plan(seed):
    rng, plan = random.Random(seed), equals(cards=1)
    # Which groups have signal, and how long they are, would differ by more than what is looked for.
    plan = dataclasses.replace(plan, work=replace(plan.work, spread=0, signal=1))
    before = speedup(plan)
    for _ in range(5):
        plan = with_one_more(plan, rng)
        after = speedup(plan)
        assert after > 0.97 * before, plan
        before = after


def test_no_schedule_of_faults_does_harm():
    assert failures(range(4)) == []


@pytest.mark.soak
@pytest.mark.timeout(900)
def test_a_hundred_more_schedules_do_no_harm():
    assert failures(range(4, 104)) == []


def count_whatever_comes(monkeypatch):
    def count(tally, key, places, gradient, count=Tally.count):
        tally._uncounted |= dict.fromkeys(places)
        count(tally, key, places, gradient)

    monkeypatch.setattr(Tally, "count", count)
    monkeypatch.setattr(Tally, "wants", lambda *_: True)


def wait_for_every_job(monkeypatch):
    monkeypatch.setattr(GradientJobs, "_review", lambda *_: None)
    monkeypatch.setattr(GradientJobs, "seconds_to_wait", lambda _: 100.0)
    monkeypatch.setattr(GradientJobs, "ask", ask_and_keep_the_last_job)


def ask_and_keep_the_last_job(jobs, key, failure="", ask=GradientJobs.ask):
    if key not in jobs.issued:
        ask(jobs, key, failure)


def pass_every_audit(monkeypatch):
    def audit(friends, key, found, expected, audit=KnownFriends.audit):
        return audit(friends, key, expected, expected)

    monkeypatch.setattr(KnownFriends, "audit", audit)


@pytest.mark.parametrize(
    ("put_in", "found", "first"),
    [
        (count_whatever_comes, "wrong gradient", 0),
        pytest.param(wait_for_every_job, "hang", 0, marks=pytest.mark.soak),
        (pass_every_audit, "wrong gradient", 0),
    ],
)
def test_it_finds_a_fault_that_is_put_in(monkeypatch, put_in, found, first):
    """It begins with a seed that is known to find it, which only saves time."""
    schedules = explore(small(), range(first, first + 100))
    put_in(monkeypatch)
    assert any(text.startswith(found) for _, texts in schedules for text in texts)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("adapter_parameters = 21.8e6", "friends that train need work.adapter_parameters"),
        ("generates_per_second = 750", "owner.local needs owner.generates_per_second"),
        ("trains_per_second = 720", "trains_per_second"),
    ],
)
def test_a_plan_that_lacks_a_rate_says_which(tmp_path, line, message):
    text = (files("sim.virtual") / "plans" / "equals.toml").read_text()
    (path := tmp_path / "plan.toml").write_text(text.replace(line, ""))
    with pytest.raises(UserError, match=message):
        load_plan(str(path))
