import asyncio
import socket
import threading
from contextlib import AsyncExitStack, asynccontextmanager

import pytest
import trio
from libp2p import new_host
from libp2p.crypto.ed25519 import create_new_key_pair
from libp2p.peer.peerinfo import info_from_p2p_addr
from libp2p.security.insecure.transport import PLAINTEXT_PROTOCOL_ID, InsecureTransport
from multiaddr import Multiaddr

from node.dht import entries, stores
from node.dht.client import open_dht
from node.dht.libp2p_host import PROTOCOL
from node.dht.multiaddrs import check_bootstraps, choose_endpoint
from node.errors import UserError
from node.nat.dial_back import ask_dial_back
from node.nat.services import NatServices
from node.protocol.envelope import Key
from node.runtime.addresses import Endpoint, Scope
from node.runtime.concurrency import background
from tests.support.network import head_record, node_record
from tests.support.waiting import eventually, refused

ANY_PORT = Endpoint("127.0.0.1", 0)


@asynccontextmanager
async def serving(key, endpoint):
    async with open_dht(key, endpoint, services=NatServices()) as dht:
        await dht.serve([Endpoint(endpoint.host, dht.port)])
        yield dht


@pytest.fixture
async def swarm():
    """Keys, and their nodes, each of which was told of the first node only."""
    keys = [Key() for _ in range(4)]
    async with AsyncExitStack() as stack:
        nodes = [await stack.enter_async_context(serving(key, ANY_PORT)) for key in keys]
        for node in nodes[1:]:
            assert await node.join([nodes[0].address])
        yield keys, nodes


async def test_the_newest_record_wins_over_a_nodes_own_copy(swarm):
    keys, nodes = swarm
    name = entries.node_key(keys[1].public)
    old, new = (keys[1].sign(node_record(sequence)).raw for sequence in (1, 2))
    await nodes[1].put(name, new)
    async with serving(Key(), ANY_PORT) as late:
        await late.put(name, old)
        await late.join([nodes[0].address])
        await late.put(name, old)
        assert await late.get(name) == new
    assert await nodes[2].get(name) == new


async def test_peers_refuse_a_record_that_its_sender_did_not_check(swarm):
    keys, nodes = swarm
    name = entries.node_key(keys[1].public)
    forger = nodes[3].host.kademlia
    forged = keys[3].sign(node_record(9)).raw
    victim = nodes[0].host.libp2p.get_id()
    for key, value in [(name, forged), (name, bytes(5000)), ("/ipns/x", b"x"), ("plain", b"x")]:
        send = forger.value_store._store_at_peer
        assert await nodes[3].call(send, victim, key.encode(), value) is False
    genuine = keys[1].sign(node_record(1)).raw
    await nodes[1].put(name, genuine)
    assert await nodes[0].get(name) == genuine


async def test_providers_beyond_a_nodes_own_list_are_found(swarm):
    keys, nodes = swarm
    await nodes[1].provide("topic")
    async with serving(late_key := Key(), ANY_PORT) as late:
        await late.join([nodes[0].address])
        await late.provide("topic")
        assert set(await late.providers("topic")) == {keys[1].public, late_key.public}


async def test_it_speaks_its_own_protocol_and_not_that_of_ipfs(swarm):
    protocols = swarm[1][0].host.libp2p.get_mux().get_protocols()
    assert [each for each in protocols if each and "kad" in each] == ["/intellect/kad/1.0.0"]


async def test_a_plaintext_peer_is_turned_away(swarm):
    async def dial():
        pair = create_new_key_pair()
        host = new_host(key_pair=pair, sec_opt={PLAINTEXT_PROTOCOL_ID: InsecureTransport(pair)})
        async with host.run([Multiaddr(str(ANY_PORT))]):
            with pytest.raises(Exception, match=r"(?i)unable to connect|security"):
                await host.connect(info_from_p2p_addr(Multiaddr(swarm[1][0].address)))

    await asyncio.to_thread(trio.run, dial)


async def test_a_failing_stream_handler_does_not_kill_the_host(swarm):
    keys, nodes = swarm
    kademlia = nodes[0].host.kademlia

    async def fail(stream):
        await stream.reset()
        raise RuntimeError

    working, kademlia.handle_stream = kademlia.handle_stream, fail
    await nodes[1].get(entries.node_key(keys[1].public))
    kademlia.handle_stream = working
    async with serving(Key(), ANY_PORT) as late:
        assert await late.join([nodes[0].address])


async def test_a_bootstrap_that_comes_up_late_is_reached_at_once():
    key = Key()
    async with serving(key, ANY_PORT) as first:
        address = first.address
    async with serving(Key(), ANY_PORT) as node:
        assert not await node.join([address])
        async with serving(key, Endpoint("127.0.0.1", int(address.split("/")[4]))):
            assert await node.join([address])


async def test_a_port_is_not_shared_with_another_daemon(swarm):
    taken = Endpoint("127.0.0.1", int(swarm[1][0].address.split("/")[4]))
    with pytest.raises(UserError, match="already in use"):
        async with serving(Key(), taken):
            pass


def test_only_the_owners_head_may_stand_under_a_runs_key():
    owner, run = Key(), "ab" * 32
    name = entries.head_key(run, owner.public)
    assert entries.sequence_of(name, owner.sign(head_record(5), run).raw) == 5
    with refused("wrong-signer"):
        entries.sequence_of(name, Key().sign(head_record(6), run).raw)


@pytest.mark.parametrize(
    "address",
    [
        "",
        "localhost:80",
        "/ip4/127.0.0.1/tcp/80",
        "/ip4/300.0.0.1/tcp/80/p2p/x",
        "/ip4/127.0.0.1/tcp/80/p2p/x",
    ],
)
def test_a_bad_bootstrap_address_is_named(address):
    with pytest.raises(UserError, match="bad --bootstrap address"):
        check_bootstraps([address])


def test_a_swarm_on_loopback_stays_on_loopback():
    assert choose_endpoint(None, ["/ip4/127.0.0.1/tcp/1/p2p/x"]) == ANY_PORT
    assert choose_endpoint("/ip6/::1/tcp/7", []) == Endpoint("::1", 7)
    with pytest.raises(UserError, match="bad --listen address"):
        choose_endpoint("/ip4/127.0.0.1/tcp/70000", [])


async def test_a_node_that_does_not_serve_can_look_up_and_is_never_advertised(swarm):
    keys, nodes = swarm
    name = entries.node_key(keys[1].public)
    record = keys[1].sign(node_record()).raw
    await nodes[1].put(name, record)
    async with open_dht(Key(), ANY_PORT) as client:
        assert await client.join([nodes[0].address])
        assert await client.get(name) == record
        assert [node.metrics["dht_peers"] for node in nodes] == [3] * 4


async def test_a_frozen_peer_is_not_waited_for(swarm):
    keys, nodes = swarm
    name = entries.node_key(keys[1].public)
    record = keys[1].sign(node_record()).raw
    await nodes[1].put(name, record)
    thawed = threading.Event()
    nodes[3]._token.run_sync_soon(thawed.wait)
    try:
        assert await nodes[2].get(name) == record
        assert nodes[2].metrics["dht_peers"] == 3  # So the request to it has not timed out yet.
    finally:
        thawed.set()


async def test_a_restart_rejoins_through_remembered_peers(swarm):
    async with serving(Key(), ANY_PORT) as gone:
        await gone.join([swarm[1][0].address])
    async with serving(Key(), ANY_PORT) as node:
        assert not await node.join([gone.address])
        assert await node.join([gone.address], remembered=gone.known)


async def test_records_and_providers_are_bounded_and_the_stalest_give_way(swarm, monkeypatch):
    monkeypatch.setattr(stores, "MAX_RECORDS", 2)
    monkeypatch.setattr(stores, "BUCKET_SIZE", 2)
    keys, nodes = swarm
    for key, node in zip(keys[1:], nodes[1:], strict=True):
        await node.put(entries.node_key(key.public), key.sign(node_record()).raw)
        await node.provide("topic")
    assert nodes[0].metrics["dht_records"] == 2
    assert await nodes[0].get(entries.node_key(keys[1].public)) is None
    assert set(await nodes[0].providers("topic")) == {keys[2].public, keys[3].public}


async def test_one_peers_flood_of_silent_streams_shuts_nobody_else_out(swarm):
    _, nodes = swarm
    flooder, victim = nodes[3].host.libp2p, nodes[0].host.libp2p.get_id()
    for _ in range(60):
        await nodes[3].call(flooder.new_stream, victim, [PROTOCOL])
    async with open_dht(Key(), ANY_PORT) as late:
        assert await late.join([nodes[0].address])


async def test_a_node_that_has_met_the_public_dials_only_its_own_private_bootstrap(swarm):
    scope = Scope()
    scope.met("203.0.113.7")
    assert not any(
        map(scope.allows, ["10.0.0.1", "127.0.0.1", "169.254.1.1", "::ffff:10.0.0.1", "fd00::1"])
    )
    async with open_dht(Key(), ANY_PORT, scope) as node:
        assert await node.join([swarm[1][0].address])
        assert node.metrics["dht_connections"] == 1


async def test_a_dial_back_must_find_the_askers_own_certificate(swarm, loopback):
    server, node = (await loopback.node()).server, swarm[1][1]
    ports = (server.port, node.port)
    assert await ask_dial_back(node, ports, server.certificate) == (True, "127.0.0.1")
    assert await ask_dial_back(node, ports, "0" * 64) == (False, "127.0.0.1")


@pytest.mark.parametrize(
    ("listen", "named"), [("127.0.0.1", "/dns4/localhost"), ("::1", "/ip6/::1")]
)
async def test_names_and_ipv6_work(listen, named):
    async with (
        serving(Key(), Endpoint(listen, 0)) as first,
        serving(Key(), Endpoint(listen, 0)) as node,
    ):
        assert await node.join([f"{named}/tcp/{first.address.split('/tcp/')[1]}"])
        await eventually(lambda: first.metrics["dht_peers"] == 1)


async def test_a_node_remembers_peers_that_joined_after_it_without_waiting_to_rejoin(
    swarm, monkeypatch
):
    monkeypatch.setattr("node.dht.client._REMEMBER_SECONDS", 0.05)
    _, (entry, early, *later) = swarm
    remembered = set()
    assert early.known == [entry.address]
    async with background(early.stay_joined([entry.address], remembered.update)):
        await eventually(lambda: {each.address for each in later} <= remembered)


@pytest.mark.parametrize("order", ["live refusing", "refusing live", "silent " * 4 + "live"])
async def test_a_bootstrap_is_used_at_whichever_of_its_addresses_answers(order):
    async with serving(key := Key(), ANY_PORT) as entry, AsyncExitStack() as stack:
        name = entries.node_key(key.public)
        raw = key.sign(node_record()).raw
        await entry.put(name, raw)

        def address(kind):
            dead = stack.enter_context(socket.socket())
            dead.bind(("127.0.0.1", 0))
            if kind == "silent":
                dead.listen()
            port = entry.port if kind == "live" else dead.getsockname()[1]
            return entry.address.replace(f"/tcp/{entry.port}/", f"/tcp/{port}/")

        async with open_dht(Key(), ANY_PORT) as node:
            assert await node.join([*map(address, order.split())])
            assert await node.get(name, thorough=False) == raw
            assert node.known == [entry.address]


async def test_a_bootstrap_that_has_moved_is_reached_at_its_remembered_address():
    async with serving(Key(), ANY_PORT) as entry, open_dht(Key(), ANY_PORT) as node:
        with socket.socket() as dead:
            dead.bind(("127.0.0.1", 0))
            old = entry.address.replace(f"/tcp/{entry.port}/", f"/tcp/{dead.getsockname()[1]}/")
            assert await node.join([old], remembered=["damaged", entry.address])


async def test_a_peer_that_is_away_stays_known_behind_those_that_answer():
    async with serving(Key(), ANY_PORT) as away:
        pass
    async with serving(Key(), ANY_PORT) as entry, open_dht(Key(), ANY_PORT) as node:
        assert await node.join([entry.address], remembered=[away.address])
        assert node.known == [entry.address, away.address]
