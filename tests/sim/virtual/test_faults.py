import pytest

from sim.virtual.faults import explore
from sim.virtual.spec import load_plan
from trainer.pool.intake import Intake
from trainer.pool.jobs import Jobs
from trainer.pool.members import Pool
from trainer.state.database import Database


def failures(seeds):
    return ((seed, text) for seed, texts in explore(load_plan("friends"), seeds) for text in texts)


@pytest.mark.parametrize("first", [0, 12, 24])
def test_no_schedule_of_faults_does_harm(first):
    assert list(failures(range(first, first + 12))) == []


def forget_waiting_groups(monkeypatch):
    monkeypatch.setattr(Intake, "take_back", lambda *_: None)


def forget_filled_slots(monkeypatch):
    def restore(database, pipeline, *more, restore=Database.restore):
        restore(database, pipeline, *more)
        pipeline.slots._filled.clear()

    monkeypatch.setattr(Database, "restore", restore)
    monkeypatch.setattr(Database, "consume", lambda *_: None)  # Its key would refuse a second use.


def wait_for_any_grader(monkeypatch):
    monkeypatch.setattr(Pool, "_graders_for", lambda _, heartbeat: heartbeat.rewards)
    monkeypatch.setattr(Jobs, "expected", lambda jobs: list(jobs))


def take_a_crash_for_a_marginal_group(monkeypatch):
    monkeypatch.setattr("trainer.pool.review._is_the_validators_fault", lambda _: False)
    monkeypatch.setattr("node.protocol.pool._MARGINAL_CHECKS", ("engine",))


@pytest.mark.parametrize(
    ("put_back", "found"),
    [
        (forget_waiting_groups, "credit lost"),
        (forget_filled_slots, "credited twice"),
        (wait_for_any_grader, "hang"),
        (take_a_crash_for_a_marginal_group, "honest slash"),
    ],
)
def test_it_finds_a_fault_that_is_put_back(monkeypatch, put_back, found):
    plan = load_plan("friends")
    schedules = explore(plan, range(40))
    put_back(monkeypatch)
    assert any(text.startswith(found) for _, texts in schedules for text in texts)
