"""When a hedged request wakes and asks, on a virtual clock."""

import asyncio

import pytest

from node.errors import Busy, Unavailable
from node.net.blocklist import Blocklist
from node.net.hedged_rpc import HedgedRpc, Rpc
from node.net.peers import Peers
from node.protocol.envelope import Key
from node.runtime.concurrency import loop_time
from sim.virtual.loop import Deadlock, run_virtually
from tests.support.network import never, node_record, virtually

RUN = "0" * 64
OWNER, RELAY = Key(), Key()


class Member:
    """It is its own client. `answers` has, for each key, what its next requests come to."""

    def __init__(self, answers, **options):
        self.peers = Peers("own", RUN, OWNER.public, Blocklist(), **options)
        self.answers = {key.public: iter(each) for key, each in answers.items()}
        self.asked = []

    def meets(self, *keys):
        for key in keys:
            role = "trainer" if key is OWNER else "relay"
            self.peers.add(key.sign(node_record(roles=(role,), runs=(RUN,))))
        return self

    async def ask(self, peer, *_):
        self.asked.append((loop_time(), peer.key))
        answer = next(self.answers[peer.key])
        if answer is never:
            await never()
        if answer is Unavailable:
            self.peers.failed(peer)
        if answer in (Busy, Unavailable):
            raise answer("not now")
        return answer

    async def call(self, is_held=False):
        rpc = Rpc(b"message", bytes, "kind", is_held)
        return (await HedgedRpc(rpc, self.peers, self, lambda _: None).run())[1]


@pytest.mark.parametrize("known", [[], [OWNER]], ids=["no route", "a silent one"])
def test_a_request_with_nobody_left_to_ask_sets_no_timer(known):
    with pytest.raises(Deadlock):
        run_virtually(Member({OWNER: [never]}).meets(*known).call())


@virtually
async def test_a_new_route_is_asked_at_the_moment_that_it_is_known():
    member = Member({OWNER: [b"reply"]})
    asyncio.get_running_loop().call_later(7.3, member.meets, OWNER)
    assert (await member.call(), member.asked) == (b"reply", [(7.3, OWNER.public)])


@virtually
async def test_the_second_route_is_asked_when_the_first_is_due():
    member = Member({RELAY: [never], OWNER: [b"reply"]}).meets(OWNER, RELAY)
    await member.call()
    assert member.asked == [(0, RELAY.public), (0.5, OWNER.public)]


@pytest.mark.parametrize(("error", "times"), [(Busy, [0, 0.5, 1]), (Unavailable, [0, 1, 3])])
@virtually
async def test_a_route_is_asked_again_as_soon_as_it_has_rested(error, times):
    member = Member({OWNER: [error, error, b"reply"]}).meets(OWNER)
    await member.call()
    assert [when for when, _ in member.asked] == times


@virtually
async def test_an_owner_that_cannot_be_punched_for_a_while_is_asked_afterwards():
    member = Member({OWNER: [b"reply"]}, may_reach=lambda _: loop_time() >= 600).meets(OWNER)
    await member.call()
    assert member.asked == [(600, OWNER.public)]


@virtually
async def test_a_held_rpc_leaves_a_relay_as_soon_as_that_misses_something_else():
    member = Member({RELAY: [never], OWNER: [b"reply"]}, named_relays=lambda: [RELAY.public])
    ranking = member.meets(OWNER, RELAY).peers.ranking
    ranking.delivered(RELAY.public, "kind")
    asyncio.get_running_loop().call_later(3, ranking.missed, RELAY.public, "another kind")
    await member.call(is_held=True)
    assert member.asked == [(0, RELAY.public), (3, OWNER.public)]
