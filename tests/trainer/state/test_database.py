import sqlite3
from contextlib import closing
from types import SimpleNamespace

import pytest

from node.errors import DiskFull, Unavailable, UserError
from node.protocol.pool import Totals
from node.runtime.disk import waiting_for_room
from tests.support.bench import SIGNAL, Bench
from trainer.state.database import Database


@pytest.fixture
def database(tmp_path):
    with closing(Database(tmp_path / "database")) as opened:
        yield opened


def trained(bench, database, worker, steps):
    for step in range(1, steps + 1):
        bench.train(worker)
        database.consume(step, bench.batch, bench.durable)


def test_going_back_keeps_credit_slots_and_slashes_but_forgets_what_was_trained_since(database):
    bench = Bench()
    worker, cheat = bench.join(), bench.join()
    bench.submit(cheat, 0, 0, SIGNAL)
    bench.judge("fraud")
    trained(bench, database, worker, 2)
    invite = bench.member(worker).invite
    database.advance(saved=1)
    bench.restart(database)
    assert bench.totals(worker) == Totals(accepted=4, trained_on=2, credit=24)
    assert (bench.member(worker).invite, bench.pool.banned) == (invite, [cheat.public])
    bench.now += 1
    assert [bench.submit(worker, step, 0, SIGNAL) for step in (0, 1)] == ["duplicate"] * 2


def test_groups_that_await_a_verdict_a_batch_or_their_line_outlive_a_restart(database):
    bench = Bench(groups_per_step=3)
    worker = bench.join()
    bench.submit(worker, 0, 0, *[SIGNAL] * 4)
    bench.judge()
    database.consume(1, bench.steps.take_batch()[0], bench.durable)
    bench.publish()
    bench.submit(worker, 1, 0, SIGNAL)
    bench.slots.allow(worker.public, 1, 2)
    database.advance(saved=1)
    bench.restart(database)
    assert bench.submit(worker, 1, 1, SIGNAL, policy=0, allow=False) == "pending"
    bench.judge()
    batch, figures = bench.steps.take_batch()
    assert [(each.step, each.group.slot) for each in batch] == [(0, 3), (1, 0), (1, 1)]
    assert (bench.totals(worker).accepted, figures["staleness"]) == (6, 1)
    database.consume(2, batch, bench.durable)
    assert list(database._waiting()) == []


def test_groups_of_an_orphaned_policy_earn_their_credit_and_never_train(database):
    bench = Bench(async_level=0)
    worker = bench.join()
    trained(bench, database, worker, 1)
    bench.submit(worker, 1, 0, SIGNAL, SIGNAL)
    bench.restart(database)
    bench.judge()
    assert bench.totals(worker).accepted == 4
    assert bench.batches._waiting == []


def test_a_call_that_ends_after_the_trainer_gets_no_reply_and_no_traceback(database):
    bench = Bench()
    database.close()
    with pytest.raises(Unavailable, match="the trainer is stopping"):
        database.record(bench.durable)


def test_a_newer_or_damaged_database_is_refused_and_left_alone(tmp_path):
    sqlite3.connect(tmp_path / "newer").execute("PRAGMA user_version = 3")
    with pytest.raises(UserError, match="format 3, from a newer release"):
        Database(tmp_path / "newer")
    (tmp_path / "damaged").write_bytes(b"x" * 999)
    with pytest.raises(UserError, match="restore it from a backup"):
        Database(tmp_path / "damaged")
    assert (tmp_path / "damaged").read_bytes() == b"x" * 999


@pytest.mark.parametrize(("kind", "mode"), [("ext4", "wal"), ("nfs4", "delete")])
def test_a_home_on_a_network_file_system_has_no_write_ahead_log(tmp_path, monkeypatch, kind, mode):
    with closing(Database(tmp_path / "database")) as database:
        database.advance(saved=3)
    mounts = {"/": "lustre", str(tmp_path): kind, str(tmp_path / "data"): "nfs"}
    table = [SimpleNamespace(mountpoint=place, fstype=each) for place, each in mounts.items()]
    monkeypatch.setattr("psutil.disk_partitions", lambda all: table)
    with closing(Database(tmp_path / "database")) as database:
        assert database.progress.saved == 3
    with closing(sqlite3.connect(tmp_path / "database")) as raw:
        assert raw.execute("PRAGMA journal_mode").fetchone() == (mode,)


def test_a_write_waits_for_room_and_none_follows_one_that_was_given_up(database, monkeypatch):
    def allow(pages):
        database._db.execute(f"PRAGMA max_page_count = {pages}")

    pipeline, entry = Bench().pipeline, bytes(100_000)
    allow(1)
    with waiting_for_room(), monkeypatch.context() as patch:
        patch.setattr("node.runtime.disk._LEAST_PAUSE", 0.01)
        patch.setattr("node.runtime.disk.log.warning", lambda *_: allow(1000))
        database.append(0, entry, pipeline.durable)
    allow(1)
    with pytest.raises(DiskFull):
        database.append(1, entry, pipeline.durable)
    allow(1000)
    with pytest.raises(Unavailable, match="is full"):
        database.advance(saved=1)
    assert ([*database.entries()], database.progress.saved) == ([entry], 0)
