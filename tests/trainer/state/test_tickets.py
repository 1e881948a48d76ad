from contextlib import closing

import pytest

from node.errors import UserError
from node.protocol.envelope import Key
from tests.support.waiting import refused
from trainer.state.tickets import TICKETS_FILE, Tickets

OWNER, FIRST, SECOND, THIRD = (Key().public for _ in range(4))


@pytest.fixture
def store(tmp_path):
    with closing(Tickets(tmp_path, OWNER, lambda: store.now)) as store:
        store.now = 1000.0
        yield store


def redeem(store, issued, key):
    return store.redeem(key, "node", store.ticket(issued).proof(key))


def test_each_key_uses_a_ticket_once_until_it_is_used_up(store):
    issued = store.issue(uses=2)
    assert [redeem(store, issued, key).ticket for key in (FIRST, FIRST, SECOND)] == [issued.id] * 3
    with pytest.raises(Exception, match="ticket: this ticket is used up"):
        redeem(store, issued, THIRD)
    assert [each.key for each in store.holders()] == [FIRST, SECOND]


@pytest.mark.parametrize("state", ["expired", "revoked"])
def test_a_ticket_that_has_ended_lets_in_no_new_key_and_keeps_its_members(store, state):
    issued = store.issue(seconds=60)
    redeem(store, issued, FIRST)
    if state == "expired":
        store.now += 60
    else:
        store.revoke(issued.id)
    with pytest.raises(Exception, match=f"ticket: this ticket is {state}"):
        redeem(store, issued, SECOND)
    assert redeem(store, issued, FIRST).key == FIRST


def test_a_proof_that_was_overheard_is_of_no_use(store):
    with refused("ticket"):
        store.redeem(SECOND, "node", store.ticket(store.standing()).proof(FIRST))


def test_a_certifying_ticket_certifies_one_key_which_a_plain_one_does_not_undo(store):
    plain = store.standing()
    certifying = store.issue(certifies=True)
    shown = [redeem(store, each, FIRST).is_certified for each in (plain, certifying, plain)]
    assert shown == [False, True, True]
    redeem(store, plain, SECOND)
    with refused("ticket"):
        redeem(store, certifying, SECOND)
    assert [bool(each.is_certified) for each in store.holders()] == [True, False]


def test_the_standing_ticket_outlives_a_restart_but_not_its_revocation(store, tmp_path):
    first = store.standing()
    with closing(Tickets(tmp_path, OWNER)) as command:
        assert command.standing() == first
        command.revoke(first.id)
    assert store.standing().secret != first.secret
    assert (tmp_path / TICKETS_FILE).stat().st_mode & 0o777 == 0o600


def test_a_damaged_file_is_named_and_left_alone(tmp_path):
    path = tmp_path / TICKETS_FILE
    damage = b"not a database" * 100
    path.write_bytes(damage)
    with pytest.raises(UserError, match=f"{TICKETS_FILE} is damaged"):
        Tickets(tmp_path, OWNER)
    assert path.read_bytes() == damage
