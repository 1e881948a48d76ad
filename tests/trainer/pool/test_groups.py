"""The states that a group passes through."""

from contextlib import closing

import pytest

from tests.support.bench import NONE, SIGNAL, Bench
from trainer.pool.groups import GroupState
from trainer.state.database import Database


def watch(bench):
    """By slot, the names of the states that its group has been in."""
    paths = {}

    def note(_, group, to):
        paths.setdefault(group.slot, []).append(to.name)

    bench.durable.groups.on_move = note
    return paths


def test_a_group_with_signal_ends_in_a_batch_and_one_without_is_only_credited():
    paths = watch(bench := Bench())
    bench.submit(bench.join(), 0, 0, SIGNAL, SIGNAL, NONE)
    bench.judge()
    bench.steps.take_batch()
    assert paths[0] == paths[1] == ["QUEUED", "CHECKING", "ACCEPTED", "WAITING", "BATCHED"]
    assert paths[2] == ["OFFERED", "CHECKING", "ACCEPTED", "UNUSED"]


def test_a_group_that_a_stranger_hands_back_is_offered_to_no_other():
    paths = watch(bench := Bench())
    bench.submit(bench.join(), 0, 0, NONE)
    stranger = bench.join("validator")
    assert bench.take_job(stranger)
    assert bench.take_job(stranger) == []
    bench.judge("inconclusive", "reward")
    assert paths[0] == ["OFFERED", "CHECKING", "QUEUED", "CHECKING", "DROPPED"]


def test_after_a_restart_an_accepted_group_is_not_accepted_again(tmp_path):
    bench = Bench()
    bench.submit(worker := bench.join(), 0, 0, SIGNAL)
    bench.judge()
    with closing(Database(tmp_path / "db")) as database:
        bench.restart(database)
    (waiting,) = bench.batches._waiting
    assert (waiting.submission.states, waiting.validator) == (
        {0: GroupState.WAITING},
        bench.validator.public,
    )
    with pytest.raises(RuntimeError, match="from WAITING to ACCEPTED"):
        bench.durable.groups.move(waiting.submission, [waiting.group], GroupState.ACCEPTED)
    assert bench.totals(worker).accepted == 1
