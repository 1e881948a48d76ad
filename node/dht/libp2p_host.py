"""py-libp2p 0.8.1, set up safely. Its workarounds are here and in `node.dht.stores`.

The library answers Kademlia requests and keeps the routing table. Its own lookups wait for every
dead peer and stop at a local copy, so `node.dht.lookups` sends the requests through
`Libp2pHost.ask`. Everything in this module runs under trio: the library crashes under asyncio.
"""

import ipaddress
import logging
import socket
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar
from typing import Any, Protocol

import trio
from libp2p import new_host
from libp2p.abc import ISecureTransport
from libp2p.crypto import ed25519, x25519
from libp2p.custom_types import TProtocol
from libp2p.io.trio import TrioTCPStream
from libp2p.kad_dht import common, kad_dht, peer_routing, provider_store, routing_table, value_store
from libp2p.kad_dht.kad_dht import DHTMode, KadDHT
from libp2p.kad_dht.pb.kademlia_pb2 import Message
from libp2p.kad_dht.utils import maybe_consume_signed_record
from libp2p.network.config import ConnectionConfig
from libp2p.peer.id import ID
from libp2p.peer.peerinfo import PeerInfo
from libp2p.peer.peerstore import env_to_send_in_RPC
from libp2p.records.validator import NamespacedValidator
from libp2p.security.noise import transport as noise
from libp2p.transport.tcp.tcp import TCP
from libp2p.utils.varint import encode_varint_prefixed, read_varint_prefixed_bytes_limited
from multiaddr import Multiaddr

from node.dht.entries import NAMESPACE
from node.dht.stores import Records, bound_stores
from node.errors import UserError
from node.protocol.envelope import Key
from node.protocol.fields import KiB
from node.protocol.peer import DhtServer
from node.runtime.addresses import Endpoint, Scope, version_of

# Our own id keeps this DHT from merging with IPFS's. Peers with different ids never meet.
PROTOCOL = TProtocol("/intellect/kad/1.0.0")
MAX_MESSAGE_SIZE = 128 * KiB
_DIAL_SECONDS = 3.0
_STREAM_SECONDS = 10.0
# An address has this long before the peer's next one is dialled beside it.
_HEAD_START_SECONDS = 0.5
_MAX_ADDRESSES = 3
_MAX_STREAMS = 256
_MAX_STREAMS_A_PEER = 16
# A peer id of an Ed25519 key is this prefix and the key itself.
ED25519_ID = bytes.fromhex("002408011220")

# `protocol_prefix=` does not change the id on the wire, which each of these has its own copy of.
for _module in (common, kad_dht, peer_routing, provider_store, routing_table, value_store):
    vars(_module)["PROTOCOL_ID"] = PROTOCOL
vars(kad_dht)["MAX_DHT_MESSAGE_SIZE"] = MAX_MESSAGE_SIZE
# It logs a dead peer, which is routine, as an error with a traceback.
logging.getLogger("libp2p").setLevel(logging.CRITICAL)

_given_by_user = ContextVar("given_by_user", default=False)


def _remote_address(stream: Any) -> tuple[str, int] | None:
    """The library's knows no IPv6 address."""
    with suppress(OSError):
        ip, port, *_ = stream.stream.socket.getpeername()
        return ip.removeprefix("::ffff:").partition("%")[0], port
    return None


setattr(TrioTCPStream, "get_remote_address", _remote_address)  # noqa: B010


def key_of(peer: ID) -> str:
    """Empty if its key is of another kind."""
    return peer.to_bytes()[-32:].hex() if peer.to_bytes()[:-32] == ED25519_ID else ""


def info_of(server: DhtServer) -> PeerInfo:
    address = Multiaddr(str(Endpoint(server.ip, server.port)))
    return PeerInfo(ID(ED25519_ID + bytes.fromhex(server.key)), [address])


class _GatedTcp(TCP):
    """Every dial ends here, after DNS: the library's own pings too."""

    def __init__(self, scope: Scope) -> None:
        super().__init__()
        self.scope = scope
        self.bootstraps_only = False

    async def _dial_resolved(self, maddr: Multiaddr, *more: Any, **named: Any) -> Any:
        ip = str(maddr).split("/")[2]
        if not _given_by_user.get() and (self.bootstraps_only or not self.scope.allows(ip)):
            raise ConnectionError(f"{ip} is not to be dialled")
        connection = await super()._dial_resolved(maddr, *more, **named)
        self.scope.met(ip)
        return connection


class Libp2pHost:
    """A libp2p host with Kademlia. It is only a client of the DHT until `serve` is called."""

    def __init__(self, host: Any, gate: _GatedTcp, announced: list[Multiaddr], port: int) -> None:
        self.libp2p = host
        self.gate = gate
        self.port = port
        self.peer_id = str(host.get_id())
        #: The bootstraps, which are dialled wherever they are.
        self.entries: dict[ID, PeerInfo] = {}
        self.kademlia = KadDHT(
            host,
            DHTMode.SERVER,
            validator=NamespacedValidator({NAMESPACE: Records()}, strict_validation=True),
            validator_changed=True,  # Or it would store anyone's IPNS records too.
            strict_validation=True,
        )
        bound_stores(self.kademlia)
        # The library's twelve places could all be held by one silent peer.
        self.kademlia._inbound_limiter.total_tokens = _MAX_STREAMS
        host.remove_stream_handler(PROTOCOL)
        self._announced = announced
        self._streams: Counter[ID] = Counter()

    @property
    def addresses(self) -> list[Multiaddr]:
        return list(self._announced)

    @property
    def connections(self) -> int:
        return len(self.libp2p.get_network().get_connections())

    def serve(self, endpoints: Sequence[Endpoint]) -> None:
        self._announced[:] = [Multiaddr(str(each)) for each in endpoints]
        self.handle(PROTOCOL, self._answer)

    def handle(self, protocol: TProtocol, handler: Callable[[Any], Awaitable[None]]) -> None:
        async def guarded(stream: Any) -> None:
            peer = stream.muxed_conn.peer_id
            self._streams[peer] += 1
            with suppress(Exception):  # One that escapes a stream handler kills the host.
                if self._streams[peer] <= _MAX_STREAMS_A_PEER:
                    await handler(stream)
            self._streams -= Counter([peer])
            with trio.move_on_after(1), suppress(Exception):
                await stream.close()

        self.libp2p.set_stream_handler(protocol, guarded)

    async def servers(self) -> list[DhtServer]:
        """For each IP version, an address of each known peer. Bootstraps that answer come first."""
        table = self.kademlia.routing_table
        found: dict[tuple[str, int], DhtServer] = {}
        live = table.get_peer_ids()
        peers = {*live, *self.entries}
        for peer in sorted(peers, key=lambda each: (each not in live, each not in self.entries)):
            given = self.entries[peer].addrs if peer in self.entries else []
            info = table.get_peer_info(peer)
            known = info.addrs if info else []
            record = self.libp2p.get_peerstore().get_peer_record(peer) if given else None
            told = record.record().addrs if record else []
            for address in [*given, *known[:8], *told[:8]]:
                with suppress(Exception):  # Its name may be unknown, or its address of any kind.
                    for resolved in await _resolve(address):
                        _, _, ip, _, port = str(resolved).split("/")
                        is_near = ipaddress.ip_address(ip).is_loopback and address not in known
                        if address in given or (self.gate.scope.allows(ip) and not is_near):
                            server = DhtServer(ip, int(port), key_of(peer))
                            found.setdefault((server.key, server.version), server)
        return [server for server in found.values() if server.key]

    async def connect_over(self, server: DhtServer) -> None:
        """So that the next stream to it goes over this address's IP version."""
        peer = info_of(server)
        ends = [
            each.muxed_conn.get_remote_address()
            for each in self.libp2p.get_network().get_connections(peer.peer_id)
        ]
        if not ends or any(not end or version_of(end[0]) != server.version for end in ends):
            await self.hang_up(peer.peer_id)
            _given_by_user.set(peer.peer_id in self.entries)  # `servers` has judged the address.
            if not await self._dial(peer.addrs[0], peer.peer_id):
                raise ConnectionError(f"cannot reach {peer.peer_id}")

    @asynccontextmanager
    async def stream(self, peer: PeerInfo, protocol: TProtocol) -> AsyncIterator[Any]:
        await self._connect(peer)
        stream = await self.libp2p.new_stream(peer.peer_id, [protocol])
        try:
            yield stream
        finally:
            with (
                trio.CancelScope(deadline=trio.current_time() + 1, shield=True),
                suppress(Exception),
            ):
                await stream.close()

    async def ask(self, peer: PeerInfo, request: Message) -> Message:
        if self._announced:  # This is how the peer learns where to find us.
            request.senderRecord = env_to_send_in_RPC(self.libp2p)[0]
        async with self.stream(peer, PROTOCOL) as stream:
            await stream.write(encode_varint_prefixed(request.SerializeToString()))
            if request.type == Message.MessageType.ADD_PROVIDER:
                with trio.move_on_after(0.5), suppress(Exception):  # Go and JS send no answer.
                    await stream.read(1)
                return Message()
            answer: Message = Message.FromString(
                await read_varint_prefixed_bytes_limited(stream, MAX_MESSAGE_SIZE)
            )
            if peer.peer_id in self.entries and request.type == Message.MessageType.FIND_NODE:
                # This is how a bootstrap's other addresses are learned.
                maybe_consume_signed_record(answer, self.libp2p, peer.peer_id)
            return answer

    async def hang_up(self, peer: ID) -> None:
        """A frozen peer's connection looks open, and would be used again after its restart."""
        with trio.move_on_after(2), suppress(Exception):
            await self.libp2p.get_network().close_peer(peer)

    async def hang_up_all(self) -> None:
        async with trio.open_nursery() as nursery:
            for peer in list(self.libp2p.get_network().connections):
                nursery.start_soon(self.hang_up, peer)

    async def _connect(self, peer: PeerInfo) -> None:
        # The library would try only the first address that it ever stored, retry it for seconds,
        # and then refuse to dial that peer for a minute.
        network = self.libp2p.get_network()
        if any(not each.is_closed for each in network.get_connections(peer.peer_id)):
            return
        given = self.entries[peer.peer_id].addrs if peer.peer_id in self.entries else []
        learned = [each for each in peer.addrs[:_MAX_ADDRESSES] if each not in given]
        reached = []

        async def dial(address: Multiaddr) -> None:
            _given_by_user.set(address in given)
            if await self._dial(address, peer.peer_id):
                reached.append(address)
                nursery.cancel_scope.cancel()

        # One after another, a few silent addresses would use up the request's whole deadline.
        async with trio.open_nursery() as nursery:
            for number, address in enumerate([*given, *learned]):
                await trio.sleep(_HEAD_START_SECONDS if number else 0)
                nursery.start_soon(dial, address)
        if not reached:
            raise ConnectionError(f"cannot reach {peer.peer_id}")
        # The first address is the one that is remembered, and dialled first next time.
        peer.addrs.sort(key=lambda each: each not in reached)

    async def _dial(self, address: Multiaddr, peer: ID) -> bool:
        network = self.libp2p.get_network()
        with trio.move_on_after(_DIAL_SECONDS * _MAX_ADDRESSES), suppress(Exception):
            for resolved in await _resolve(address):
                with trio.move_on_after(_DIAL_SECONDS), suppress(Exception):
                    await network.dial_addr(resolved, peer)
                    network.unblock_peer(peer)
                    self.libp2p.get_peerstore().add_addrs(peer, [resolved], 3600)
                    return True
        return False

    async def _answer(self, stream: Any) -> None:
        peer = stream.muxed_conn.peer_id
        with trio.move_on_after(_STREAM_SECONDS):
            await self.kademlia.handle_stream(stream)
            # It adds a peer before it has read the request, which holds the addresses.
            if record := self.libp2p.get_peerstore().get_peer_record(peer):
                await self.note(PeerInfo(peer, record.record().addrs))

    async def note(self, peer: PeerInfo) -> None:
        """A peer that is known to serve, at these addresses."""
        table = self.kademlia.routing_table
        known = table.get_peer_info(peer.peer_id)
        if known and known.addrs != peer.addrs:
            table.remove_peer(peer.peer_id)
        if peer.addrs:
            await table.add_peer(peer, skip_server_mode_check=True)


class HostServices(Protocol):
    """What a host serves beside the DHT. `node.nat` has the only ones."""

    @property
    def handshakes(self) -> Mapping[str, ISecureTransport]:
        """What it answers in the place of a security handshake, by protocol."""

    @property
    def metrics(self) -> dict[str, float]: ...

    def offer(self, host: Libp2pHost) -> None:
        """Add the stream handlers. It is called under trio, whenever the host begins to serve."""


async def _resolve(address: Multiaddr) -> list[Multiaddr]:
    """With the system's resolver. The library's does not read /etc/hosts."""
    _, kind, name, transport, port, *rest = str(address).split("/")
    if transport != "tcp" or rest[:1] not in ([], ["p2p"]):
        return []
    family = {"4": socket.AF_INET, "6": socket.AF_INET6}.get(kind[-1], socket.AF_UNSPEC)
    found = await trio.socket.getaddrinfo(name, port, family, socket.SOCK_STREAM)
    return [Multiaddr(str(Endpoint(str(each[4][0]), int(port)))) for each in found[:_MAX_ADDRESSES]]


@asynccontextmanager
async def open_host(
    key: Key, endpoint: Endpoint, scope: Scope, max_connections: int, services: HostServices | None
) -> AsyncIterator[Libp2pHost]:
    # The library binds with SO_REUSEPORT, and would silently share a port with another daemon.
    with endpoint.listening() as probes:
        endpoints = [Endpoint(*probe.getsockname()[:2]) for probe in probes]
    pair = ed25519.create_new_key_pair(key.seed)
    handshake = noise.Transport(pair, noise_privkey=x25519.create_new_key_pair().private_key)
    handshakes: dict[TProtocol, ISecureTransport] = {noise.PROTOCOL_ID: handshake}
    if services:
        handshakes |= {TProtocol(name): each for name, each in services.handshakes.items()}
    gate = _GatedTcp(scope)
    announced: list[Multiaddr] = []
    host = new_host(
        key_pair=pair,
        # The default also accepts plaintext peers.
        sec_opt=handshakes,
        transports=[gate],
        addrs_factory=lambda _: list(announced),
        disable_identify_address_discovery=True,
        enable_mDNS=False,
        enable_upnp=False,
        connection_config=ConnectionConfig(
            max_connections=max_connections,
            high_watermark=max_connections * 9 // 10,
            low_watermark=max_connections * 3 // 4,
            min_connections=0,
            auto_connect_interval=1e9,  # It would dial everyone that it has heard of.
        ),
    )
    async with host.run([Multiaddr(str(each)) for each in endpoints]):
        if not host.get_transport_addrs():
            raise UserError(f"cannot listen on {endpoint}")
        yield Libp2pHost(host, gate, announced, endpoints[0].port)
