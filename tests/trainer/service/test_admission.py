"""A private run over HTTPS: what its owner, a relay and a member give to whom."""

import pytest

from node.errors import Unavailable
from node.net.peers import Peer
from node.proof.group_files import GroupFiles
from node.protocol.envelope import RunKey
from node.protocol.fields import encode
from node.protocol.pool import Invite, JobRequest, MemberStatus, Message
from node.protocol.run import Head
from node.protocol.tickets import Join
from node.protocol.version import PROTOCOL
from node.runtime.concurrency import background
from tests.support.bench import Bench
from tests.support.network import RECIPE, heartbeat
from tests.support.waiting import eventually, refused
from tests.support.weights import checkpoint
from trainer.service.admission import Admission
from trainer.service.control import Control
from trainer.service.owner import OwnerService
from trainer.service.relays import build_relays


class Scene:
    def __init__(self, loopback, owner, manifest, **rules):
        self.loopback, self.owner, self.manifest = loopback, owner, manifest
        self.tickets, self.bench = loopback.tickets(), Bench(pool={"public": False} | rules)
        key = RunKey(loopback.key, loopback.run.digest)
        bench, swarm = self.bench, owner.swarm
        admission = Admission(key, swarm.run, swarm.heads, bench.pool, self.tickets)
        self.service = service = OwnerService(
            key, swarm.heads, bench.pipeline, GroupFiles(RECIPE), list, print, admission.answer
        )
        self.relays = build_relays(swarm, bench.pool, service.answer, (), admission.admits_relay)
        self.control = Control(
            bench.pool,
            bench.practices,
            bench.slashing,
            bench.commands,
            service.logs,
            self.tickets,
            service.note_change,
        )
        owner.serve(answer=self.service.answer)

    async def stranger(self, role="inference", key=None):
        node = await self.loopback.node(role, key)
        node.swarm.peers.offer(self.owner.record.raw)
        node.caller = node.new_caller()
        return node

    async def join(self, node, issued=None, protocol=PROTOCOL):
        proof = issued and self.tickets.ticket(issued).proof(node.key.public)
        reply = await node.caller.call(
            node.caller.sign(Join(protocol, "node", proof)), Invite, Head
        )
        node.client.show_invite(reply.need(Invite).raw)
        node.swarm.heads.take(reply.need(Head))
        return reply

    async def member(self, role="inference"):
        await self.join(node := await self.stranger(role), self.tickets.standing())
        return node

    async def ask(self, node, other, path, body=None):
        route = f"runs/{self.loopback.run.digest}/{path}"
        return await node.client.request(Peer(other.record), route, 1 << 22, body)

    async def gets_nothing(self, node, *others):
        digest = self.manifest.digest
        pieces = f"checkpoints/{digest}/shards"
        for other in others:
            for path in ("head", "probe", f"blobs/{digest}", pieces, f"{pieces}/0", "calls"):
                with pytest.raises(Unavailable, match="HTTP 403"):
                    await self.ask(node, other, path)
            with pytest.raises(Unavailable, match="HTTP 403"):
                await self.ask(node, other, "peers", node.record.raw)
            assert node.key.public not in other.swarm.peers


@pytest.fixture
async def scene(loopback):
    loopback.define(RECIPE, is_public=False)
    owner = await loopback.owner()
    return Scene(loopback, owner, await owner.publish(checkpoint(0, 1000), 0))


async def test_a_ticket_gets_a_node_all_and_a_stranger_gets_nothing_from_anyone(scene):
    member, second, stranger = await scene.member(), await scene.member(), await scene.stranger()
    path = f"blobs/{scene.manifest.digest}"
    member.swarm.store.put(await scene.ask(member, scene.owner, path))
    assert await scene.ask(second, member, path) == scene.manifest.raw
    await scene.gets_nothing(stranger, scene.owner, member)
    with refused("ticket"):
        await scene.join(stranger)
    with refused("ticket"):
        await stranger.caller.call(stranger.caller.sign(heartbeat()), Invite, MemberStatus, Head)
    assert stranger.key.public not in scene.bench.pool.members


async def test_a_node_serves_nothing_before_it_has_a_head(scene):
    await scene.gets_nothing(await scene.stranger(), await scene.stranger())


async def test_a_members_invite_or_call_is_of_no_use_to_a_stranger_even_through_a_relay(scene):
    member, relay = await scene.member(), await scene.member("relay")
    relay.serve(rpc_queue=relay.swarm.contact.rpc_queue)
    scene.owner.meets(relay)
    stranger = await scene.stranger()
    stranger.client.show_invite((await scene.join(member)).need(Invite).raw)
    await scene.gets_nothing(stranger, scene.owner, relay)
    calls = {Join(PROTOCOL, ""): "wrong-signer", JobRequest(1): "not-invited"}
    async with background(scene.relays.attend()):
        await eventually(lambda: relay.swarm.contact.rpc_queue.attached)
        for body, reason in calls.items():
            message = encode(Message((member.caller.sign(body).raw,)))
            for route in (scene.owner, relay):
                assert await scene.ask(member, route, "calls", message)
                with pytest.raises(Unavailable, match=reason):
                    await scene.ask(stranger, route, "calls", message)
        with pytest.raises(Unavailable, match="HTTP 413"):
            await scene.ask(stranger, relay, "calls", bytes(100_000))


async def test_a_holder_that_never_sent_a_heartbeat_can_be_banned_and_then_sees_no_more(scene):
    lurker, member = await scene.member("relay"), await scene.member()
    assert member.meets(lurker).swarm.peers.ready("relay")
    await scene.control.act("ban", lurker.key.public[:12])
    scene.owner.publisher.announce(banned=tuple(scene.bench.pool.banned))
    assert not member.meets(scene.owner).swarm.peers.ready("relay")
    await scene.gets_nothing(lurker, scene.owner)
    with refused("slashed"):
        await scene.join(lurker, scene.tickets.standing())
    reply = await lurker.caller.call(lurker.caller.sign(heartbeat()), Invite, MemberStatus, Head)
    assert (reply.need(MemberStatus).body.slashed, reply.get(Head)) == ("banned by the owner", None)
    assert [each.key for each in scene.tickets.holders()] == [member.key.public]


async def test_members_and_their_certification_follow_into_the_next_run(scene):
    node = await scene.stranger()
    await scene.join(node, scene.tickets.issue(certifies=True))
    following = Scene(scene.loopback, scene.owner, scene.manifest)
    assert (await following.join(node)).files == (scene.loopback.run.raw,)
    reply = await node.caller.call(node.caller.sign(heartbeat()), Invite, MemberStatus)
    assert reply.need(Invite).body.certified


async def test_keys_that_the_config_names_need_no_ticket(scene):
    invited, relay, other = [await scene.stranger() for _ in range(3)]
    named = {"invited": (invited.key.public,), "relays": (relay.key.public,)}
    scene = Scene(scene.loopback, scene.owner, scene.manifest, **named)
    assert [bool(await scene.join(each)) for each in (invited, relay)] == [True, True]
    with refused("ticket"):
        await scene.join(other)


async def test_another_protocol_is_refused_before_its_ticket_is_used(scene):
    with refused("upgrade"):
        await scene.join(await scene.stranger(), scene.tickets.issue(uses=1), PROTOCOL + 1)
    assert not scene.tickets.holders()


def test_a_run_that_turns_private_keeps_its_members():
    public, private = Bench(), Bench(pool={"public": False})
    key = public.join()
    private.pool.take_back([public.member(key)])
    assert private.join(key=key)
    with refused("ticket"):
        private.join()
