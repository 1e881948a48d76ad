import textwrap

import pytest

from node.errors import UserError
from node.protocol.envelope import Key
from node.protocol.tickets import Ticket, read_ticket

ADDRESS = "/dns/example.org/tcp/4600/p2p/12D3KooWDpJ7As7BWAwRMfu1VU2WCqNjvq387JEYKDBj4kx6nXTN"
TICKET = Ticket(Key(bytes(32)).public, (ADDRESS,), bytes(range(16)))
TEXT = TICKET.text()


@pytest.mark.parametrize(
    "pasted", [TEXT, TEXT.upper(), f" {TEXT}\r\n", "\n\xa0".join(textwrap.wrap(TEXT, 72))]
)
def test_a_ticket_is_one_word_that_survives_a_mail(pasted):
    assert TEXT.isalnum()
    assert read_ticket(pasted) == TICKET


def test_a_ticket_that_is_cut_or_mistyped_anywhere_is_refused_and_never_repeated():
    middle = range(len("intellect1"), len(TEXT) - 1)  # The last letter has spare bits.
    mistyped = [TEXT[:n] + ("a" if TEXT[n] != "a" else "b") + TEXT[n + 1 :] for n in middle]
    for text in [*mistyped, *(TEXT[:n] for n in middle), f"{TEXT}é"]:
        with pytest.raises(UserError, match=r"^the ticket is cut short or mistyped; [a-z ]*$"):
            read_ticket(text)
    for text in ("", ADDRESS, TEXT * 100):
        with pytest.raises(UserError, match="that is not a ticket"):
            read_ticket(text)


def test_a_proof_is_for_one_key_one_owner_and_one_secret():
    key = Key().public
    other = Key().public
    tickets = [TICKET, Ticket(other, (), TICKET.secret), Ticket(TICKET.owner, (), bytes(16))]
    assert len({TICKET.proof(other), *(each.proof(key) for each in tickets)}) == 4
    assert repr(TICKET.secret) not in repr(TICKET)
