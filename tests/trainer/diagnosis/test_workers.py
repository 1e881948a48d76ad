import pytest
from msgspec.structs import replace

from node.protocol.diagnosis import Cause, Progress
from node.protocol.envelope import Key, Signed
from tests.support.bench import Bench
from trainer.diagnosis.workers import Workers
from trainer.pool.membership.views import describe_member


def tell(bench, key, like=None, **changes):
    beat = replace(bench.member(like or key).heartbeat, sequence=bench.sequence(), **changes)
    bench.pool.hear(Signed(b"", "", key.public, beat))


@pytest.mark.parametrize(
    ("changes", "cause", "state"),
    [
        ({"phase": "starting"}, Cause.WORKERS_STARTING, "alive"),
        ({"phase": "paused"}, Cause.WORKERS_PAUSED, "paused"),
        ({"phase": "declined", "declines": "no room"}, Cause.WORKERS_DECLINED, "declined"),
        ({"roles": ("relay",), "declines": "no room"}, Cause.WORKERS_DECLINED, "alive"),
        ({"hindrance": "downloading"}, Cause.WORKERS_DOWNLOADING, "alive"),
        ({"hindrance": "crashed"}, Cause.CHILD_CRASHED, "alive"),
        ({"hindrance": "stuck"}, Cause.WORKERS_STUCK, "alive"),
        ({"roles": ("relay",)}, Cause.NO_WORKER, "alive"),
    ],
)
def test_a_lone_workers_word_is_the_cause_and_beside_another_only_a_remark(changes, cause, state):
    bench = Bench()
    key = bench.join()
    assert Workers(bench.pool).diagnosis() is None
    tell(bench, key, name="secret-name", **changes)
    found = Workers(bench.pool).diagnosis()
    assert (found.cause, describe_member(bench.pool, key.public)["state"]) == (cause, state)
    assert ("secret-name" in str(found)) == (cause != Cause.NO_WORKER)
    assert "secret-name" not in str(found.for_members())

    bench.join()
    workers = Workers(bench.pool)
    assert (workers.diagnosis(), len(workers.remarks())) == (None, cause != Cause.NO_WORKER)


def test_a_silent_worker_has_gone_but_one_that_declined_stays_so():
    bench = Bench()
    silent = bench.join()
    bench.now += 60
    assert Workers(bench.pool).diagnosis().cause == Cause.WORKERS_GONE
    tell(bench, silent, phase="declined", declines="no room")
    bench.now += 60
    assert Workers(bench.pool).diagnosis().cause == Cause.WORKERS_DECLINED


def test_of_many_downloads_the_soonest_is_the_figure_and_three_are_named():
    bench = Bench()
    for n in range(9):
        progress = Progress("fetching step 0", 10**9, 16 * 10**9, 3000 + n)
        tell(bench, bench.join(), hindrance="downloading", progress=progress)
    found = Workers(bench.pool).diagnosis()
    assert found.figures == {"workers-downloading": 9, "seconds_left": 3000}
    assert [each.partition(": ")[2] for each in found.details] == [
        "fetching step 0: 1.0 GB of 16.0 GB, 50 min left."
    ] * 3


def test_a_paused_worker_is_given_no_slots_and_one_is_counted_in_the_singular():
    bench = Bench()
    key = bench.join()
    bench.steps.is_awaited = True
    assert bench.steps.activity.endswith("from 1 worker")
    tell(bench, key, phase="paused")
    assert (bench.ask(key), bench.pool.workers()) == ([None], [])


def test_start_with_counts_a_node_only_from_when_it_could_work():
    bench = Bench(pool={"start_with": 3})
    first, second = bench.join(), Key()
    tell(bench, second, like=first, phase="starting")
    assert bench.steps.missing_members == 1
    tell(bench, second, phase="ready")
    tell(bench, second, phase="paused")
    assert bench.steps.missing_members == 0
