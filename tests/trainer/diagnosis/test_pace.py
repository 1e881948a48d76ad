import pytest

from node import commands
from node.protocol.diagnosis import Cause
from trainer.diagnosis.pace import Machines, PaceWatch

GENERATION, LEARNER = Cause.GENERATION, Cause.LEARNER


def diagnosed(*steps, workers=1, has_adapter=False):
    watch = PaceWatch()
    for number, step in enumerate(steps):
        watch.note(number, step)
    return watch.diagnosis(Machines(workers, 1, 1, has_adapter))


@pytest.mark.parametrize(
    ("step", "how", "cause", "gain"),
    [
        ({GENERATION: 9, LEARNER: 1}, {}, GENERATION, 2),
        ({GENERATION: 9, LEARNER: 1}, {"workers": 4}, GENERATION, 1.25),
        ({GENERATION: 4, LEARNER: 3, Cause.CHECKING: 3}, {}, GENERATION, 1.67),
        ({LEARNER: 9}, {}, LEARNER, 1),
        ({GENERATION: 4, LEARNER: 6}, {}, LEARNER, 1.67),
        ({GENERATION: 1, LEARNER: 9}, {"has_adapter": True}, LEARNER, 2),
        ({Cause.CHECKING: 9, LEARNER: 1}, {}, Cause.CHECKING, 2),
        ({Cause.GRADING: 9, LEARNER: 1}, {}, Cause.GRADING, 1),
        ({Cause.LINE: 9, LEARNER: 1}, {"has_adapter": True}, Cause.LINE, 1.11),
    ],
)
def test_the_largest_share_is_the_limit_with_what_a_machine_could_gain(step, how, cause, gain):
    found = diagnosed(step, step, step, **how)
    assert (found.cause, found.level, found.figures["gain"]) == (cause, "fine", gain)
    assert ("next to nothing" in found.summary) == (gain == 1)


def test_a_run_that_lets_nobody_in_is_not_told_to_make_a_ticket(monkeypatch):
    monkeypatch.setattr(commands, "invocation", commands.Invocation())
    assert diagnosed({Cause.CHECKING: 9}).command == "intellect-trainer invite --certify"
    commands.invocation.is_open = False
    found = diagnosed({Cause.CHECKING: 9})
    assert (found.command, "friends=True" in found.remedy) == ("", True)


def test_nothing_is_said_of_the_first_moments():
    assert diagnosed({GENERATION: 2}).cause == Cause.UNMEASURED


def test_a_step_of_twenty_minutes_is_not_judged_by_its_first_part():
    step = {GENERATION: 400, LEARNER: 800}
    assert diagnosed(step, step, {GENERATION: 400}).figures["learner_share"] == 0.667


def test_a_step_that_is_overdue_counts_and_old_ones_do_not():
    assert diagnosed(*[{LEARNER: 1}] * 500, {Cause.GRADING: 10}).cause == Cause.GRADING


def test_two_parts_of_nearly_one_share_do_not_take_turns():
    watch, found = PaceWatch(), set()
    for step in range(30):
        more = 2 * (-1) ** (step // 5)
        watch.note(step, {GENERATION: 50 + more, LEARNER: 50 - more})
        found.add(watch.diagnosis(Machines(1, 1, 1, False)).cause)
    assert found == {GENERATION}
