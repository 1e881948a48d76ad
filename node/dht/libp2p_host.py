"""py-libp2p 0.8.1, set up safely. Every workaround for it is here, each with a test.

Everything in this module runs under trio: the library crashes under asyncio.
"""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import trio
from libp2p import new_host
from libp2p.abc import IHost
from libp2p.crypto import ed25519, x25519
from libp2p.custom_types import TProtocol
from libp2p.kad_dht import common, kad_dht, peer_routing, provider_store, routing_table, value_store
from libp2p.kad_dht.kad_dht import DHTMode, KadDHT
from libp2p.peer.id import ID
from libp2p.peer.peerinfo import info_from_p2p_addr
from libp2p.records.validator import NamespacedValidator, Validator
from libp2p.security.noise import transport as noise
from libp2p.tools.anyio_service import background_trio_service
from multiaddr import Multiaddr

from node.dht.addresses import Endpoint
from node.dht.entries import NAMESPACE, sequence_of
from node.errors import Refused, UserError
from node.protocol.envelope import Key

# Our own id keeps this DHT from merging with IPFS's. Peers with different ids never meet.
PROTOCOL = TProtocol("/intellect/kad/1.0.0")
# A peer id of an Ed25519 key is this prefix and the key itself.
_ED25519_ID = bytes.fromhex("002408011220")

log = logging.getLogger(__name__)

# `protocol_prefix=` does not change the id on the wire, which each of these has its own copy of.
for _module in (common, kad_dht, peer_routing, provider_store, routing_table, value_store):
    vars(_module)["PROTOCOL_ID"] = PROTOCOL
# It logs a dead peer, which is routine, as an error with a traceback.
logging.getLogger("libp2p").setLevel(logging.CRITICAL)


class _Records(Validator):
    def validate(self, key: str, value: bytes) -> None:
        try:
            sequence_of(key, value)
        except Refused as refusal:
            log.info("refused a DHT record: %s", refusal)
            raise

    def select(self, key: str, values: list[bytes]) -> int:
        # On a tie the last wins, so that storing a record again renews it.
        return max(range(len(values)), key=lambda index: (sequence_of(key, values[index]), index))


class Host:
    def __init__(self, host: IHost, kademlia: KadDHT, port: int) -> None:
        self._host = host
        self._kademlia = kademlia
        self.port = port
        self.peer_id = str(host.get_id())

    async def connect(self, address: str) -> bool:
        peer = info_from_p2p_addr(Multiaddr(address))
        # After one failed dial the library would refuse to try that peer for a minute.
        self._host.get_network().unblock_peer(peer.peer_id)  # type: ignore[attr-defined]
        await self._host.connect(peer)
        await self._kademlia.routing_table.add_peer(peer, skip_server_mode_check=True)
        return True

    async def explore(self) -> None:
        await self._kademlia.peer_routing.find_closest_peers_network(self._host.get_id().to_bytes())

    async def put(self, key: str, value: bytes) -> None:
        await self._kademlia.put_value(key, value)

    async def get(self, key: str, seconds: float) -> bytes | None:
        """The newest record seen in time. Left alone, the library answers from its own copy."""
        store, name = self._kademlia.value_store, key.encode()
        own = store.get(name)
        store.remove(name)
        try:
            with trio.move_on_after(seconds):
                await self._kademlia.get_value(key, quorum=3)
        finally:
            found = store.get(name)
            if own and (not found or sequence_of(key, own.value) > sequence_of(key, found.value)):
                store.put_record(name, found := own)
        return bytes(found.value) if found else None

    async def provide(self, topic: str) -> None:
        await self._kademlia.provider_store.provide(topic.encode())

    async def providers(self, topic: str, seconds: float) -> list[str]:
        """Public keys. Here too the library's own list would end the search."""
        store, name = self._kademlia.provider_store, topic.encode()
        own = store.providers.pop(name, {})
        try:
            with trio.move_on_after(seconds):
                await store.find_providers(name)
        finally:
            found = store.providers.pop(name, {})
            store.providers[name] = own | store.providers.get(name, {})
            for peer, record in found.items():
                if len(store.providers[name]) < common.BUCKET_SIZE:
                    store.providers[name].setdefault(peer, record)
        ids = [ID.from_base58(peer).to_bytes() for peer in found | own]
        return [each[-32:].hex() for each in ids if each[:-32] == _ED25519_ID]


@asynccontextmanager
async def open_host(key: Key, endpoint: Endpoint) -> AsyncIterator[Host]:
    # The library binds with SO_REUSEPORT, and would silently share a port with another daemon.
    with endpoint.bind() as probe:
        endpoint = Endpoint(endpoint.host, probe.getsockname()[1])
    pair = ed25519.create_new_key_pair(key.seed)
    handshake = noise.Transport(pair, noise_privkey=x25519.create_new_key_pair().private_key)
    host = new_host(
        key_pair=pair,
        sec_opt={noise.PROTOCOL_ID: handshake},  # The default also accepts plaintext peers.
        announce_addrs=[Multiaddr(str(Endpoint(h, endpoint.port))) for h in endpoint.hosts()],
        disable_identify_address_discovery=True,
        enable_mDNS=False,
        enable_upnp=False,
    )
    async with host.run([Multiaddr(str(endpoint))]):
        if not host.get_transport_addrs():
            raise UserError(f"cannot listen on {endpoint}")
        kademlia = KadDHT(
            host,
            DHTMode.SERVER,
            validator=NamespacedValidator({NAMESPACE: _Records()}, strict_validation=True),
            validator_changed=True,  # Or it would store anyone's IPNS records too.
            strict_validation=True,
        )

        async def handle(stream: object) -> None:
            with suppress(Exception):  # One that escapes a stream handler kills the host.
                await kademlia.handle_stream(stream)  # type: ignore[arg-type]

        host.set_stream_handler(PROTOCOL, handle)
        async with background_trio_service(kademlia):
            yield Host(host, kademlia, endpoint.port)
