import pytest

from node.errors import Refused, Unavailable
from node.protocol.findings import Check
from node.roles import worker
from node.roles.outbox import Outbox
from sim.virtual.faults import explore
from sim.virtual.spec import load_plan
from trainer.pool.intake import Intake
from trainer.pool.jobs import Jobs
from trainer.pool.membership.members import Pool
from trainer.state.database import Database


def failures(seeds):
    return [(seed, text) for seed, texts in explore(load_plan("friends"), seeds) for text in texts]


def test_no_schedule_of_faults_does_harm():
    """In 62, two hedged RPCs wait for a time that is nearer than the clock's resolution."""
    assert failures([0, 1, 2, 62]) == []


@pytest.mark.soak
@pytest.mark.timeout(900)
def test_a_hundred_more_schedules_do_no_harm():
    assert failures(range(3, 103)) == []


def forget_waiting_groups(monkeypatch):
    monkeypatch.setattr(Intake, "take_back", lambda *_: None)


def forget_filled_slots(monkeypatch):
    def resume(database, pipeline, *more, resume=Database.resume):
        resume(database, pipeline, *more)
        pipeline.slots._filled.clear()

    monkeypatch.setattr(Database, "resume", resume)
    monkeypatch.setattr(Database, "consume", lambda *_: None)  # Its key would refuse a second use.


def wait_for_any_grader(monkeypatch):
    monkeypatch.setattr(Pool, "_graders_for", lambda _, heartbeat: heartbeat.rewards)
    monkeypatch.setattr(Jobs, "expected", lambda jobs: list(jobs))


def let_a_validator_blame_its_crash_on_the_group(monkeypatch):
    monkeypatch.setattr("node.roles.validator.Check", type("Check", (), {"ENGINE": Check.TOPLOC}))


def let_a_worker_generate_with_the_policy_that_it_has(monkeypatch):
    def begin(outbox, _, begin=Outbox.begin):
        return [each for policy in outbox.policies for each in begin(outbox, policy)]

    monkeypatch.setattr(Outbox, "begin", begin)


def let_a_worker_end_with_its_engine(monkeypatch):
    async def repeat(_, work):
        while True:
            try:
                await work()
            except (Refused, Unavailable):
                await worker.asyncio.sleep(1)

    monkeypatch.setattr(worker.Worker, "_repeat", repeat)


@pytest.mark.parametrize(
    ("put_back", "found", "first"),
    [
        (forget_waiting_groups, "credit lost", 0),
        (forget_filled_slots, "credited twice", 0),
        (wait_for_any_grader, "hang", 6),
        (let_a_validator_blame_its_crash_on_the_group, "honest slash", 23),
        (let_a_worker_generate_with_the_policy_that_it_has, "honest slash", 0),
        (let_a_worker_end_with_its_engine, "crash", 2),
    ],
)
def test_it_finds_a_fault_that_is_put_back(monkeypatch, put_back, found, first):
    """It begins with a seed that is known to find it, which only saves time."""
    schedules = explore(load_plan("friends"), range(first, first + 100))
    put_back(monkeypatch)
    assert any(text.startswith(found) for _, texts in schedules for text in texts)
