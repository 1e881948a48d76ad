import sqlite3

import pytest

from node.errors import UserError
from tests.support.desk import SIGNAL, Desk
from trainer.state.database import Ledger


def test_going_back_keeps_credit_slots_and_slashes_but_forgets_what_was_trained_since(tmp_path):
    desk, ledger = Desk(), Ledger(tmp_path / "ledger")
    worker, cheat = desk.join(), desk.join()
    desk.open()
    desk.submit(cheat, 0, 0, SIGNAL)
    desk.judge("fraud")
    for step in (1, 2):
        desk.train(worker)
        ledger.consume(step, desk.batch)
    desk.open()
    desk.submit(worker, 2, 0, SIGNAL)
    ledger.record(desk.intake.pool, desk.intake.slots)
    ledger.advance(saved=1)

    after = Desk()
    Ledger(tmp_path / "ledger").restore(after.intake.pool, after.intake.slots)
    totals = after.totals(worker)
    assert (totals.credit, totals.trained_on) == (desk.totals(worker).credit, 2)
    assert after.member(worker).invite == desk.member(worker).invite
    assert after.intake.pool.banned == [cheat.public]
    assert [each.outcome for each in after.member(worker).receipts.values()][-1] == "stale"
    after.now += 1
    assert after.submit(worker, 1, 0, SIGNAL, SIGNAL) == "duplicate"


def test_a_newer_or_damaged_ledger_is_refused_and_left_alone(tmp_path):
    sqlite3.connect(tmp_path / "newer").execute("PRAGMA user_version = 2")
    with pytest.raises(UserError, match="format 2, from a newer release"):
        Ledger(tmp_path / "newer")
    (tmp_path / "damaged").write_bytes(b"x" * 999)
    with pytest.raises(UserError, match="restore it from a backup"):
        Ledger(tmp_path / "damaged")
    assert (tmp_path / "damaged").read_bytes() == b"x" * 999
