import random

import pytest

from node.proof.rollouts import Completion, Group
from node.protocol.diagnosis import Cause
from node.protocol.run import Sampling
from tests.support.bench import NONE, SIGNAL, Bench
from trainer.diagnosis.signal import SignalWatch

EOS = 9
ENDED, CUT = (1, EOS), (1, 2, 3, 4)
FLAT, MIXED, SOLVED = (0.0, 0.0), (0.0, 1.0), (1.0, 1.0)


def new_watch(max_tokens=4, limit=320):
    return SignalWatch("abcd1234", Sampling(2, max_tokens, 1.0, stop=(EOS,)), limit)


def causes(watch, rewards, tokens=ENDED):
    """The cause after each of these groups."""
    found = []
    for each in rewards:
        watch.see(Group(0, (1,), (Completion(tokens, ()),) * 2, each))
        found.append(watch.diagnosis() and watch.diagnosis().cause)
    return found


def test_no_signal_is_told_long_before_the_run_would_end_and_one_group_takes_it_back():
    found = causes(new_watch(), [*[FLAT] * 32, MIXED])
    assert found == [*[None] * 31, Cause.NO_SIGNAL, None]


def test_a_run_that_would_end_sooner_is_warned_sooner():
    assert causes(new_watch(limit=10), [FLAT] * 5)[-2:] == [None, Cause.NO_SIGNAL]


@pytest.mark.parametrize("share", [0.1, 0.3, 0.9])
def test_a_run_with_steady_signal_has_no_alarm_but_its_loss_is_seen(share):
    rng, watch = random.Random(0), new_watch()
    causes(watch, [MIXED])  # Until the first, nothing tells rare signal from none.
    assert not any(causes(watch, [MIXED if rng.random() < share else FLAT for _ in range(3000)]))
    assert causes(watch, [SOLVED] * 100)[-1] == Cause.NO_SIGNAL
    assert watch.diagnosis().figures["reward"] == 1


@pytest.mark.parametrize(
    ("rewards", "level"),
    [
        ([*[MIXED] * 40, *[SOLVED] * 32], "fine"),
        ([*[MIXED] * 40, *[FLAT] * 32], "alarm"),
        ([MIXED, *[SOLVED] * 160], "alarm"),
    ],
)
def test_a_model_that_has_learnt_its_tasks_raises_no_alarm(rewards, level):
    assert causes(watch := new_watch(), rewards)[-1] == Cause.NO_SIGNAL
    assert watch.diagnosis().level == level


def test_answers_that_are_all_cut_off_are_the_cause_even_if_one_is_lucky():
    assert causes(new_watch(), [MIXED, *[FLAT] * 31], CUT)[-1] == Cause.CUT_OFF


def test_a_reward_that_tells_unfinished_answers_apart_gets_only_a_remark():
    watch = new_watch()
    assert not any(causes(watch, [*[MIXED] * 32, *[SOLVED] * 31], CUT))
    assert watch.remarks() == ["Every answer is cut off at 4 tokens."]


def test_an_answer_of_one_token_is_not_called_cut_off():
    assert causes(new_watch(max_tokens=1), [FLAT] * 32, (1,))[-1] == Cause.NO_SIGNAL


def test_groups_with_signal_count_while_they_wait_for_their_check():
    bench = Bench({"proven_after": 0, "spot_check_rate": 0}, groups_per_step=64)
    watch = new_watch()
    bench.triage.on_graded = watch.see
    worker = bench.join()
    bench.submit(worker, 0, 0, *[NONE, SIGNAL] * 40)
    assert (bench.totals(worker).accepted, watch.diagnosis()) == (40, None)
    bench.submit(worker, 0, 80, *[NONE] * 40)
    assert watch.diagnosis().cause == Cause.NO_SIGNAL
