"""Hole punches through a real rendezvous server, and requests over their links. On loopback."""

import asyncio
import gc
import secrets
import socket
import time
from contextlib import AsyncExitStack, aclosing
from functools import partial

import aiohttp
import pytest
from msgspec.structs import replace

from node.dht.client import open_dht
from node.errors import Unavailable
from node.nat import hole_puncher as hole_puncher_module
from node.nat import punching
from node.nat.connector import LinkConnector
from node.nat.handshake import connect_reverse
from node.nat.hole_puncher import HolePuncher
from node.nat.link import MAX_STREAMS
from node.nat.punching import binding_request
from node.nat.rendezvous import request_punch, wait_at
from node.nat.services import NatServices
from node.protocol.envelope import Key, verify
from node.protocol.hole_punch import PunchReply, PunchRequest
from node.protocol.peer import Address, DhtServer
from node.runtime.addresses import Endpoint
from node.runtime.concurrency import background
from tests.support.waiting import eventually
from tests.support.weights import checkpoint

ANY_PORT = Endpoint("127.0.0.1", 0)


class Street:
    def __init__(self, loopback, stack, rendezvous, key):
        self.loopback, self.stack, self.rendezvous = loopback, stack, rendezvous
        self.server = DhtServer("127.0.0.1", rendezvous.port, key.public)

    async def node(self, is_owner=False, is_dialled=False, **options):
        """Its record has no address, and names the rendezvous server."""
        enter, made = self.stack.enter_async_context, {}

        async def links(key, server, scope, blocklist):
            dht = await enter(open_dht(key, ANY_PORT))
            hosts = ["127.0.0.1"] if is_dialled else []
            ask = partial(request_punch, dht)
            hole_puncher = HolePuncher(key, server, lambda: hosts, ask, scope, blocklist)
            made.update(dht=dht, hole_puncher=await enter(aclosing(hole_puncher)))
            return LinkConnector(hole_puncher)

        new_node = self.loopback.owner if is_owner else self.loopback.node
        node = await new_node(links=links, **options)
        vars(node).update(made)
        answer = partial(node.hole_puncher.answer, rendezvous=[self.server])
        waiting = asyncio.Event()
        task = asyncio.create_task(wait_at(node.dht, self.server, waiting.set, answer))
        self.stack.push_async_callback(asyncio.wait, [task])
        self.stack.callback(task.cancel)
        await waiting.wait()
        body = replace(node.record.body, hosts=(), behind_nat=True, rendezvous=(self.server,))
        node.record = node.key.sign(body)
        return node

    def request(self, to, seen, key=None, port=None):
        request = PunchRequest(to.key.public, secrets.token_hex(32), seen, "0" * 64, port)
        return (key or Key()).sign(request).raw

    async def refusal(self, node, raw):
        return verify(await node.hole_puncher.answer(raw, [self.server]), PunchReply).body.refusal


@pytest.fixture
async def street(loopback):
    async with AsyncExitStack() as stack:
        key = Key()
        rendezvous = await stack.enter_async_context(
            open_dht(key, ANY_PORT, services=NatServices())
        )
        await rendezvous.serve([Endpoint("127.0.0.1", rendezvous.port)])
        yield Street(loopback, stack, rendezvous, key)


@pytest.fixture
def bystander():
    """Its address, and whether anybody has connected to it."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)

        async def was_dialled():
            await asyncio.sleep(0.3)
            try:
                listener.accept()[0].close()
            except BlockingIOError:
                return False
            return True

        yield Address(*listener.getsockname()), was_dialled


def ask(node, other, path="probe", **options):
    return node.swarm.client.ask(node.peer(other), path, 1 << 20, **options)


@pytest.mark.parametrize("is_dialled", [False, True], ids=["punched", "dialled back"])
async def test_an_owner_with_no_address_serves_every_step_after_one_hole_punch(street, is_dialled):
    owner, node = await street.node(is_owner=True), await street.node(is_dialled=is_dialled)
    for step in range(2):
        manifest = await owner.publish(checkpoint(step), step)
        assert await node.meets(owner).get(manifest) == checkpoint(step)
    assert street.rendezvous.metrics["introductions"] == 1
    assert list(owner.hole_puncher.served.links) == [node.key.public]


async def test_a_large_rpc_goes_up_a_link_and_a_small_one_does_not_wait_for_it(street):
    owner, node = await street.node(is_owner=True), await street.node()
    arrived = []

    async def answer(message, subnet):
        arrived.append(len(message))
        return message[::-1][:100_000]

    node.meets(owner.serve(answer=answer))
    await ask(node, owner)
    large = secrets.token_bytes(30 << 20)
    sending = asyncio.create_task(ask(node, owner, "calls", body=large))
    await eventually(lambda: node.uploads.sent > 1 << 20)
    assert await ask(node, owner, "calls", body=b"ab") == b"ba"
    assert await sending == large[::-1][:100_000]
    assert arrived == [2, len(large)]
    await eventually(lambda: owner.swarm.budget.used == 0)


async def test_requests_that_are_given_up_leave_the_link_whole(street):
    owner, node = await street.node(is_owner=True), await street.node()
    await ask(node.meets(owner), owner)
    for _ in range(3):
        polls = (ask(node, owner, "head?after=9", wait=15) for _ in range(MAX_STREAMS - 1))
        async with background(*polls):
            await asyncio.sleep(0.1)
        await asyncio.sleep(0.1)
    assert len(await ask(node, owner)) == 1 << 16
    assert street.rendezvous.metrics["introductions"] == 1


async def test_the_upload_cap_and_bans_hold_on_a_link(street, loopback):
    owner, node = await street.node(is_owner=True, rate=1e6), await street.node()
    await ask(node.meets(owner), owner)
    started = time.monotonic()
    await asyncio.gather(*(ask(node, owner) for _ in range(8)))
    assert time.monotonic() - started > 7 * (1 << 16) / 1e6
    owner.swarm.heads.offer(loopback.head(1, banned=(node.key.public,)))
    with pytest.raises(Unavailable, match="403 blocked"):
        await ask(node, owner)


async def test_a_punched_link_must_show_the_certificate_in_the_record(street):
    owner, node = await street.node(is_owner=True), await street.node()
    owner.record = owner.key.sign(replace(owner.record.body, certificate="0" * 64))
    with pytest.raises(Unavailable):
        await ask(node.meets(owner), owner)
    assert not node.hole_puncher.asked.links


async def test_nobody_can_bring_a_link_that_was_not_asked_for(street):
    node, expected = await street.node(), Key()
    with node.hole_puncher.acceptor.expecting(expected.public) as arrival:
        address = Address("127.0.0.1", node.server.port)
        intruder = await connect_reverse(address, node.server.certificate, Key())
        with pytest.raises((ConnectionError, EOFError)):
            await intruder.reader.readexactly(1)
        assert not arrival.done()
        invited = await connect_reverse(address, node.server.certificate, expected)
        (await arrival).abort()
        invited.abort()


@pytest.mark.parametrize("blocked", ["key", "address"])
async def test_a_blocked_peer_gets_no_hole_punch(street, blocked):
    node = await street.node()
    entry = node.key.public if blocked == "key" else "127.0.0.0/8"
    owner = await street.node(is_owner=True, block=[entry])
    with pytest.raises(Unavailable, match="declined the hole punch: blocked"):
        await ask(node.meets(owner), owner)


async def test_a_pair_that_cannot_be_punched_is_left_alone_until_one_of_them_moves(
    street, monkeypatch
):
    monkeypatch.setattr(punching, "PUNCH_SECONDS", 0.3)
    real = punching.binding_request

    async def through_a_symmetric_router(server):
        return punching.ObservedAddress((await real(server)).own, (await real(server)).seen)

    monkeypatch.setattr(hole_puncher_module, "binding_request", through_a_symmetric_router)
    one, other = await street.node(), await street.node()
    with pytest.raises(Unavailable, match="let no connection through"):
        await ask(one.meets(other), other)
    await eventually(lambda: len(other.hole_puncher.backoff) == 1)
    assert not one.hole_puncher.may_reach(other.record)
    assert other.meets(one).swarm.peers.ready() == []

    monkeypatch.undo()
    other.record = other.key.sign(replace(other.record.body, sequence=2))
    assert await ask(one.meets(other), other)
    assert street.rendezvous.metrics["introductions"] == 2


@pytest.mark.parametrize("https", [False, True])
async def test_a_rendezvous_server_passes_on_no_unseen_address(street, bystander, https):
    (address, was_dialled), node, liar = bystander, await street.node(), await street.node()
    raw = street.request(node, address, liar.key, address.port if https else None)
    assert not await request_punch(liar.dht, street.server, raw)
    assert not await was_dialled()


async def test_a_rendezvous_server_takes_a_request_only_from_its_signer(street):
    node, asker = await street.node(), await street.node()
    seen = (await binding_request(street.server)).seen
    assert not await request_punch(asker.dht, street.server, street.request(node, seen))
    assert await request_punch(asker.dht, street.server, street.request(node, seen, asker.key))


@pytest.mark.parametrize("https", [False, True])
async def test_not_even_a_rendezvous_server_aims_a_node_at_its_own_network(
    street, bystander, https
):
    (address, was_dialled), node = bystander, await street.node()
    request = partial(street.request, node, address, port=address.port if https else None)
    node.scope.met("203.0.113.7")
    assert await street.refusal(node, request()) == "blocked"
    assert not await was_dialled()
    node.scope.is_public = False
    assert await street.refusal(node, request()) == ""
    assert await was_dialled()


async def test_a_node_dials_no_private_rendezvous_once_it_has_met_the_public(street, bystander):
    (address, was_dialled), node, liar = bystander, await street.node(), await street.node()
    aimed = (DhtServer(address.ip, address.port, liar.key.public),)
    liar.record = liar.key.sign(replace(liar.record.body, rendezvous=aimed))
    node.scope.met("203.0.113.7")
    with pytest.raises(Unavailable, match="no rendezvous server that may be dialled"):
        await ask(node.meets(liar), liar)
    assert not await was_dialled()


async def test_punch_requests_cannot_be_replayed_or_redirected_and_are_limited(street, bystander):
    (address, _), node, other = bystander, await street.node(), await street.node()
    first = street.request(node, address)
    assert await street.refusal(other, first) == "replayed"
    assert [await street.refusal(node, first) for _ in range(2)] == ["", "replayed"]
    refusals = [await street.refusal(node, street.request(node, address)) for _ in range(40)]
    assert 14 <= refusals.count("") <= 17
    assert refusals[-1] == "rate-limit"


async def test_a_peer_that_sends_nonsense_down_a_link_loses_it_and_can_punch_again(street):
    owner, node = await street.node(is_owner=True), await street.node()
    await ask(node.meets(owner), owner)
    node.hole_puncher.link_to(owner.record)._connection.writer.write(bytes(100))
    await eventually(
        lambda: not owner.hole_puncher.served.links and not node.hole_puncher.asked.links
    )
    assert await ask(node, owner)


async def test_a_link_that_ends_just_before_a_request_is_a_failed_connection(street):
    owner, node = await street.node(is_owner=True), await street.node()
    connector = LinkConnector(node.hole_puncher)
    async with aiohttp.ClientSession(connector=connector) as session:
        url = await connector.reach(owner.record, is_needed=True)
        node.hole_puncher.link_to(owner.record).close()
        await eventually(lambda: not node.hole_puncher.asked.links)
        gc.collect()
        with pytest.raises(aiohttp.ClientConnectionError, match="the link has closed"):
            await session.get(f"{url}/v1/probe")
        assert await connector.reach(owner.record, is_needed=True) != url


async def test_peers_behind_nat_are_passed_on_only_first_hand(street, loopback):
    owner, (first, second, rumoured) = await loopback.owner(), [await street.node() for _ in "abc"]
    owner.meets(rumoured)
    for node in (first, second):
        await node.meets(owner).swarm.exchange.swap_with(node.peer(owner), node.record)
    assert {peer.key for peer in second.swarm.peers.ready()} == {owner.key.public, first.key.public}
