from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from node.nat.pairs import BUSY_SECONDS, UNPUNCHABLE_SECONDS, LinkTable, PunchBackoff
from node.net.blocklist import Blocklist
from node.net.peers import MAX_PEERS, Peers
from node.protocol.envelope import Key, verify
from node.protocol.hole_punch import PunchRequest
from tests.support.network import node_record
from tests.support.waiting import refused

RUN = "0" * 64


def record(key=None, roles=(), behind_nat=False):
    body = node_record(roles=roles, runs=(RUN,))
    return (key or Key()).sign(replace(body, behind_nat=behind_nat))


def test_the_pause_after_a_failed_punch_is_long_and_doubles():
    now = 0
    pauses = PunchBackoff(lambda: now)
    for seconds in (600, 1200, 2400):
        pauses.failed("peer", 1, UNPUNCHABLE_SECONDS)
        now += seconds - 1
        assert pauses.holds("peer", 1)
        assert not pauses.holds("peer", 2)
        now += 2
        assert not pauses.holds("peer", 1)


def test_a_pair_that_has_had_a_link_gets_one_quick_retry():
    now = 0
    (pauses := PunchBackoff(lambda: now)).worked("peer")
    for is_held in (False, True):
        pauses.failed("peer", 1, UNPUNCHABLE_SECONDS)
        now += BUSY_SECONDS + 1
        assert pauses.holds("peer", 1) == is_held


def test_useless_links_give_way_one_a_minute():
    now, closed = 0, []
    places = LinkTable(2, lambda: now)
    for key, carried in {"idle": 1, "busy": 900, "new": 0}.items():
        assert places.has_room()
        places.put(key, SimpleNamespace(carried=carried, close=lambda key=key: closed.append(key)))
    assert (closed, list(places.links), places.has_room()) == (["idle"], ["busy", "new"], False)
    now += 60
    assert places.has_room()


def test_a_flood_of_behind_nat_keys_pushes_out_no_peer_that_works_and_shuts_none_out():
    peers = Peers("own", RUN, "owner", Blocklist())
    working = [record(), record(behind_nat=True)]
    assert all(map(peers.add, working))
    for peer in peers.ready():
        peers.delivered(peer, 100_000, 1)
    assert all(peers.add(record(behind_nat=True)) for _ in range(2 * MAX_PEERS))
    assert peers.add(late := record())
    assert len(peers) == MAX_PEERS
    assert all(each.signer in peers for each in (*working, late))


def test_an_outbound_only_member_asks_no_worker_while_it_has_another_way():
    owner, relay, both, named = Key(), Key(), Key(), []
    peers = Peers("own", RUN, owner.public, Blocklist(), named_relays=lambda: named)
    peers.keep_to_owner()

    def asked():
        return {peer.key for peer in peers.ready()}

    peers.add(record(roles=("inference",)))
    peers.add(record(relay, ("relay",)))
    peers.add(record(both, ("inference", "relay")))
    assert asked() == {relay.public, both.public}
    peers.add(record(owner, ("trainer",)))
    assert asked() == {relay.public, owner.public}
    named.append(both.public)
    assert asked() == {both.public, owner.public}


def test_an_behind_nat_node_claims_to_pass_pieces_on_only_once_it_has_met_a_peer():
    peers = Peers("own", RUN, (owner := Key()).public, Blocklist())
    peers.own_reach = "met"
    peers.add(record(owner))
    peers.add(other := record(behind_nat=True))
    peers.succeeded(peers.owner()[0])
    assert not peers.has_met_any()
    assert (peers.is_dialled(owner.public), peers.is_dialled(other.signer)) == (True, False)
    peers.offer(other.raw, other.signer)
    assert peers.has_met_any()


def test_an_owners_tunnel_lasts_until_it_can_be_dialled_again():
    peers = Peers("own", RUN, (owner := Key()).public, Blocklist())
    peers.add(stale := record(owner))
    peers.tunnel_to_owner(print)
    behind_nat = record(owner, behind_nat=True).body
    for each in (stale.body, replace(behind_nat, sequence=2)):
        peers.add(owner.sign(each))
        assert peers.owner()[0].tunnel
    peers.add(owner.sign(replace(stale.body, sequence=3)))
    assert not peers.owner()[0].tunnel


@pytest.mark.parametrize(
    "ip", ["localhost", "::ffff:10.0.0.1", "::ffff:a00:1", "1.2.3", "010.0.0.1"]
)
def test_a_meeting_names_nothing_but_a_plain_address(ip):
    meeting = PunchRequest(RUN, RUN, {"ip": ip, "port": 1}, RUN)
    with refused("malformed"):
        verify(Key().sign(meeting).raw, PunchRequest)
