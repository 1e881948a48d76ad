import sqlite3

import pytest

from node.errors import UserError
from tests.support.bench import SIGNAL, Bench
from trainer.state.database import Database


def test_going_back_keeps_credit_slots_and_slashes_but_forgets_what_was_trained_since(tmp_path):
    bench, database = Bench(), Database(tmp_path / "database")
    worker, cheat = bench.join(), bench.join()
    bench.open()
    bench.submit(cheat, 0, 0, SIGNAL)
    bench.judge("fraud")
    for step in (1, 2):
        bench.train(worker)
        database.consume(step, bench.batch)
    bench.open()
    bench.submit(worker, 2, 0, SIGNAL)
    database.record(bench.pool, bench.slots)
    database.advance(saved=1)

    after = Bench()
    Database(tmp_path / "database").restore(after.pool, after.slots)
    totals = after.totals(worker)
    assert (totals.credit, totals.trained_on) == (bench.totals(worker).credit, 2)
    assert after.member(worker).invite == bench.member(worker).invite
    assert after.pool.banned == [cheat.public]
    assert [each.outcome for each in after.member(worker).receipts.values()][-1] == "stale"
    after.now += 1
    assert after.submit(worker, 1, 0, SIGNAL, SIGNAL) == "duplicate"


def test_a_newer_or_damaged_database_is_refused_and_left_alone(tmp_path):
    sqlite3.connect(tmp_path / "newer").execute("PRAGMA user_version = 2")
    with pytest.raises(UserError, match="format 2, from a newer release"):
        Database(tmp_path / "newer")
    (tmp_path / "damaged").write_bytes(b"x" * 999)
    with pytest.raises(UserError, match="restore it from a backup"):
        Database(tmp_path / "damaged")
    assert (tmp_path / "damaged").read_bytes() == b"x" * 999
